"""Batch files of OpenAI, Anthropic, Gemini, Vertex and Bedrock.

The first three keep requests and results in separate files, which are joined by `custom_id` or `key`. Vertex and
Bedrock repeat each request beside its result.
"""

from collections.abc import Iterable

from cachebill.core.call import Call, Labels, compute_digest
from cachebill.core.problems import BadRowError, FailedCallError
from cachebill.core.symbols import get_constant, opaque
from cachebill.logs.exchanges import build_exchange_call, digest_id, encode_json
from cachebill.logs.records.cells import to_text
from cachebill.logs.records.nesting import Record, get_object
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.specialization import specialize

_LABELS = Labels(client="batch")
_ANTHROPIC_URL = "https://api.anthropic.com/v1/messages"
_ID_KEYS = ("custom_id", "recordId", "key")
_GOOGLE_KEYS = frozenset(("key", "request", "response", "error", "status", "metadata"))


class BatchReader(RecordReader):
    signature_keys = (
        *(f"custom_id {name}" for name in ("body", "params", "result", "response", "request")),
        *("modelInput modelOutput", "modelInput recordId", "processed_time request status"),
    )

    @classmethod
    def matches_format(cls, row: Record) -> bool:
        return super().matches_format(row) or _is_gemini_row(row)

    @specialize
    def read_record(self, record: Record) -> Iterable[Call]:
        if record.keys().isdisjoint((*_ID_KEYS, "processed_time", "modelInput")) and not _is_gemini_row(record):
            raise BadRowError("expected a batch request or result, but the row has no custom_id or key")
        request_id = digest_id("batch/" + next((to_text(record[key]) for key in _ID_KEYS if key in record), ""))
        request = next(
            filter(None, (get_object(record, key) for key in ("params", "body", "request", "modelInput"))), {}
        )
        response = _get_response(record)
        has_failed = not response and (not request or record.get("error") or to_text(record.get("status")))
        if has_failed:
            self.context.joins.batch_results.add_result(request_id, self._get_row_id(request_id), None)
            raise FailedCallError("the request failed, expired or was cancelled, so nothing was billed or cached")
        body = encode_json(request) if request else None
        call = build_exchange_call(
            self.context,
            body,
            response or None,
            url_or_provider=_get_endpoint(record, response or request),
            tier="batch",
            time=record.get("processed_time"),
            labels=_LABELS,
        )
        if response:
            call.response_id = call.response_id or self._get_row_id(request_id)
            self.context.joins.batch_results.add_result(request_id, call.response_id, call.endpoint.model)
        else:
            call.response_id, call.request_digest = request_id, _digest_parts(body)
        return (call,)

    def _get_row_id(self, request_id: int) -> int:
        return _digest_parts(self.context.file, self.context.line, request_id)


@opaque
def _digest_parts(*parts: object) -> int:
    return compute_digest("/".join(map(str, parts)))


def _is_gemini_row(row: Record) -> bool:
    """Return whether `row` is from a Gemini or Vertex batch, and not an exchange that has a `key` or a `status`."""
    if not row.keys() <= _GOOGLE_KEYS:
        return False
    response = get_object(row, "response")
    is_gemini = "contents" in get_object(row, "request") or "usageMetadata" in response or "usage_metadata" in response
    if "key" in row or "key" in get_object(row, "metadata"):  # An inlined result has its key in `metadata`.
        return is_gemini or "code" in get_object(row, "error") or "code" in get_object(row, "status")
    return is_gemini and row.get("status") == ""


def _get_response(record: Record) -> Record:
    """Return the response body of a result that succeeded, or an empty object."""
    response = get_object(record, "response")
    if "body" in response or "status_code" in response:
        return get_object(response, "body") if to_text(response.get("status_code") or 200)[:1] == "2" else {}
    return response or get_object(record, "result", "message") or get_object(record, "modelOutput")


def _get_endpoint(record: Record, body: Record) -> str:
    """Return a URL or a provider's name. Other hosts copy OpenAI's file layout, and no file names its host."""
    if "modelInput" in record:
        return "aws"
    if "params" in record or "result" in record:
        return _ANTHROPIC_URL
    if "request" in record and ("status" in record or "custom_id" in record):
        return "vertex"
    is_openai_model = to_text(body.get("model")).startswith(("gpt", "o", "ft:", "text-"))
    return f"https://api.openai.com{get_constant(to_text(record.get('url')))}" if is_openai_model else ""
