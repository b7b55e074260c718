"""Helicone's request exports and API pages.

Its `prompt_tokens` and `total_tokens` exclude cached tokens, its `completion_tokens` excludes reasoning, and audio is
counted apart. The provider's own response, where it was exported, takes precedence over those columns.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from cachebill.core.call import Call, Detail
from cachebill.logs.exchanges import add_response_labels, digest_id, report_missing_output, report_usage
from cachebill.logs.labels import select_tags
from cachebill.logs.records.bodies import apply_logged_request, find_rate_settings
from cachebill.logs.records.cells import parse_flag, to_text
from cachebill.logs.records.counts import apply_counts
from cachebill.logs.records.nesting import Record, get_object, normalize_keys
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.specialization import specialize
from cachebill.providers.response import ParsedResponse, build_failed_call_error, read_response
from cachebill.providers.usage.counts import Counts
from cachebill.providers.usage.normalization import compute_output_tokens

_NIL_UUID = "00000000-0000-0000-0000-000000000000"


class HeliconeReader(RecordReader):
    client = "helicone"
    column_names = {  # noqa: RUF012
        "model": "response_model model model_override request_model",
        "url": "target_url",
        "time": "request_created_at",
        "milliseconds": "delay_ms latency",
        "id": "response_id request_id",
        "user": "request_user_id",
        "status": "response_status",
        "cache_reference": "cache_reference_id",
        "cache_enabled": "cache_enabled",
    }
    signature_keys = ("request_created_at response_status", "request_created_at response_id")

    @specialize
    def read_record(self, record: Record) -> Iterable[Call]:
        fields, counts = self.read_fields(record)
        if fields.get("status", "").startswith(("4", "5")):
            raise build_failed_call_error()
        if parse_flag(fields.get("cache_enabled")) and fields.get("cache_reference", _NIL_UUID) != _NIL_UUID:
            self.skip_cached_response("Helicone")
            return ()
        row = normalize_keys(record)
        if properties := get_object(row, "requestproperties") or get_object(row, "properties"):
            fields |= select_tags(properties)
            if session := to_text(normalize_keys(properties).get("heliconesessionid")):
                fields["session"] = session
        if fields.get("provider", "").lower() == "custom":
            del fields["provider"]
        request = get_object(row, "requestbody")
        call = self.build_call(find_rate_settings(request) | fields, counts)
        parsed = read_response(response, call.endpoint) if (response := get_object(row, "responsebody")) else None
        if parsed and parsed.call.has_usage:
            unknown_ttl_tokens = self._apply_response(call, parsed, counts)
        else:
            unknown_ttl_tokens = self._apply_columns(call, counts)
            if counts.read is None:
                self.report_missing_cache_counts(call, fields, "Export the cache columns or the response bodies too.")
        apply_logged_request(self.context, call, request, unknown_ttl_tokens)
        return (call,)

    def _apply_response(self, call: Call, parsed: ParsedResponse, counts: Counts) -> int:
        """Set the usage of `call` from the provider's response, and return its write tokens of unknown TTL."""
        call.endpoint, call.usage = parsed.call.endpoint, parsed.call.usage
        call.response_id = (
            digest_id(to_text(parsed.id)) or call.response_id
        )  # The column has Helicone's own id, which no other log has.
        call.labels = add_response_labels(call.labels, parsed)
        if parsed.call.detail or counts.unknown_fields:
            detail = parsed.call.detail or Detail()
            call.detail = replace(detail, unknown_fields=(*detail.unknown_fields, *counts.unknown_fields))
        report_usage(self.context, call, parsed.conflicts)
        if not parsed.has_output_count:
            report_missing_output(self.context)
        return parsed.unknown_ttl_tokens

    def _apply_columns(self, call: Call, counts: Counts) -> int:
        """Set the usage of `call` from Helicone's columns, and return its write tokens of unknown TTL."""
        if counts.output is not None:
            # The total shows whether reasoning is separate. It omits cached tokens, so it shows nothing about them.
            counts.output = compute_output_tokens(counts, output_excludes_reasoning=True)
            counts.reasoning, counts.thoughts, counts.total = 0, 0, None
            counts.output += counts.output_audio_tokens
        if counts.input is not None:
            counts.input += counts.input_audio_tokens
        return apply_counts(call, counts, self.context, input_includes_cache=False)
