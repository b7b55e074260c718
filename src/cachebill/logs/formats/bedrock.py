"""Bedrock's model invocation logs, from S3 or wrapped in CloudWatch events. The input count excludes cached tokens."""

from collections.abc import Iterable
from urllib.parse import quote

from msgspec.structs import replace

from cachebill.core.call import Call, Detail
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant
from cachebill.logs.exchanges import build_exchange_call, digest_id, encode_json, report_usage
from cachebill.logs.labels import select_tags
from cachebill.logs.records.cells import to_text
from cachebill.logs.records.counts import set_call_usage
from cachebill.logs.records.fields import build_record_labels
from cachebill.logs.records.nesting import Record, get_object, parse_objects
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.specialization import specialize
from cachebill.providers.response import build_failed_call_error
from cachebill.providers.usage.counts import is_nonzero_number

_CLOUDWATCH_KEYS = frozenset(("events", "logEvents", "message", "@message"))


class BedrockReader(RecordReader):
    signature_keys = ("schemaType modelId", "modelId operation input requestId")

    @staticmethod
    def list_records(row: Record) -> list[Record]:
        if _CLOUDWATCH_KEYS.isdisjoint(row):
            return [row]
        events = parse_objects(row.get("events") or row.get("logEvents")) or [row]
        return [get_object(event, "message") or get_object(event, "@message") or event for event in events]

    @specialize
    def read_record(self, record: Record) -> Iterable[Call]:
        if not (model := get_constant(to_text(record.get("modelId")))):
            raise BadRowError("expected a Bedrock invocation, but the row has no modelId")
        logged_input, logged_output = get_object(record, "input"), get_object(record, "output")
        if record.get("errorCode") and not logged_output.get("outputTokenCount"):
            raise build_failed_call_error()
        # Bodies over 100 KB are kept in files of their own, and only the counts are here.
        request, response = get_object(logged_input, "inputBodyJson"), logged_output.get("outputBodyJson")
        action = "converse" if to_text(record.get("operation")).startswith("Converse") else "invoke"
        region = get_constant(to_text(record.get("region")))
        account_id = to_text(record.get("accountId"))
        fields = select_tags(get_object(record, "requestMetadata"))
        fields["account"] = account_id + f"/{region}" if account_id and region else account_id or region
        call = build_exchange_call(
            self.context,
            encode_json(request) if request else None,
            response if isinstance(response, dict | list) else None,
            url_or_provider=f"https://bedrock-runtime.{quote(region, safe='')}.amazonaws.com"
            f"/model/{quote(model)}/{action}",
            model=to_text(get_object(response).get("model")),
            time=record.get("timestamp"),
            labels=build_record_labels(fields, "bedrock"),
        )
        call.response_id, call.request_digest = call.response_id or digest_id(to_text(record.get("requestId"))), 0
        if not call.has_usage:
            _, counts = self.read_fields(logged_input | logged_output)
            call.has_usage = True
            set_call_usage(call, counts, self.context, input_includes_cache=False)
        else:
            self._report_unknown_counts(call, logged_input | logged_output)
        return (call,)

    def _report_unknown_counts(self, call: Call, logged: Record) -> None:
        """Report the unknown counts that Bedrock logged beside the response, which gave the usage."""
        if names := tuple(name for name in self.aliases.get_layout(logged).unread if is_nonzero_number(logged[name])):
            detail = call.detail or Detail()
            call.detail = replace(detail, unknown_fields=(*detail.unknown_fields, *names))
            report_usage(self.context, call)
