"""The output of `claude -p --output-format stream-json` or `json`, and the messages of the Claude Agent SDK.

An assistant row has the usage at the start of its response. The final output count is in a `message_delta` event, if
partial messages were enabled, and in the session total of the `result` row.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cachebill.core.call import Call, Labels
from cachebill.logs.formats.agents.claude_code import ClaudeCodeReader
from cachebill.logs.formats.agents.claude_labels import get_claude_endpoint
from cachebill.logs.formats.agents.claude_rows import Message, Row, decode_usage
from cachebill.logs.reader import ParseContext
from cachebill.logs.sessions import SessionTotal
from cachebill.providers.fields import get_string
from cachebill.providers.usage.counts import Count, Counts, parse_counts

_ROW_TYPES = ("system", "assistant", "user", "stream_event", "rate_limit_event", "result")


class _Event(Struct, gc=False):
    type: str = ""
    message: Message | None = None
    delta: Any = None
    usage: dict[str, Any] | None = None


class _ModelUsage(Struct, gc=False, rename="camel"):
    input_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    long_write_tokens: Count = msgspec.field(default=None, name="cacheCreationEphemeral1hInputTokens")
    output_tokens: Count = None
    web_search_requests: Count = None


class _StreamRow(Struct, gc=False, rename={"model_usage": "modelUsage"}):
    type: str
    subtype: Any = None
    uuid: str = ""
    session_id: str | None = None
    parent_tool_use_id: str | None = None
    timestamp: Any = None
    message: Message | str | None = None
    event: _Event | None = None
    cwd: str | None = None
    model: str | None = None
    claude_code_version: str | None = None
    usage: dict[str, Any] | None = None
    model_usage: dict[str, _ModelUsage] | None = None


_decode_row = msgspec.json.Decoder(_StreamRow, strict=False).decode


class ClaudeCodeStreamReader(ClaudeCodeReader):
    is_splittable = False

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._init_row = _StreamRow("system")
        self._last_rows: dict[str | None, tuple[Row, Message]] = {}
        """The latest response of each thread."""
        self._last_timestamp: object = None

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        has_payload = "subtype" in row or "uuid" in row or isinstance(row.get("message"), dict)
        return "session_id" in row and "sessionId" not in row and row.get("type") in _ROW_TYPES and has_payload

    def read(self, row: bytes) -> Iterable[Call]:
        entry = _decode_row(row)
        self._last_timestamp = entry.timestamp or self._last_timestamp
        if not entry.session_id:
            self.reject_foreign_row(row)
        if entry.type == "assistant" and isinstance(entry.message, Message):
            return self._add_message(entry, entry.message)
        if entry.event and entry.event.type == "message_start" and entry.event.message:
            return self._add_message(entry, entry.event.message)
        if entry.event and entry.event.usage and (last := self._last_rows.get(entry.parent_tool_use_id)):
            start_usage = decode_usage(last[1].usage) if last[1].usage else None
            final_usage = {name: value for name, value in entry.event.usage.items() if value is not None}
            usage = Raw(msgspec.json.encode((start_usage or {}) | final_usage))
            message = replace(last[1], usage=usage, stop_reason=get_string(entry.event.delta, "stop_reason"))
            return self._add_message(entry, message)
        if entry.type == "result":
            self._add_total(entry)
        elif entry.subtype == "init":
            self._init_row = entry
        elif entry.subtype == "compact_boundary":
            self.mark_compaction(self._convert_row(entry))
        return ()

    def _convert_row(self, entry: _StreamRow) -> Row:
        init = self._init_row
        return Row(
            "assistant",
            timestamp=entry.timestamp,
            session_id=entry.session_id,
            requested_model=init.model,
            agent_id=entry.parent_tool_use_id,
            cwd=init.cwd,
            version=init.claude_code_version,
        )

    def _add_message(self, entry: _StreamRow, message: Message) -> Iterable[Call]:
        row = self._convert_row(entry)
        row.request_id = message.id  # Within one stream, a message id is never reused.
        self._last_rows[entry.parent_tool_use_id] = row, message
        return self.add_response(row, message)

    def _add_total(self, entry: _StreamRow) -> None:
        """Record the session total. `modelUsage` includes sub-agents and earlier runs, and `usage` neither."""
        init, run_usage = self._init_row, entry.usage or {}
        run_counts = parse_counts(run_usage)
        usage_by_model = {
            model: _convert_usage(counts, run_counts) for model, counts in (entry.model_usage or {}).items()
        }
        last_response = self._last_rows.get(None, (None, Message()))[1]
        if not usage_by_model:
            model = last_response.model or init.model or ""
            usage_by_model = {model: {name: value for name, value in run_usage.items() if name != "iterations"}}
        version = init.claude_code_version or ""
        labels = Labels(entry.session_id or "", client="claude-code", version=version, project=init.cwd or "")
        identity = f"{entry.session_id}/{entry.uuid}/{usage_by_model}"
        calls = []
        for model, usage in usage_by_model.items():
            endpoint = replace(get_claude_endpoint(model, model, (last_response.id or "")[:9]), summed="unknown")
            call = self.build_call(usage, endpoint, labels, self._last_timestamp, identity, input_includes_cache=False)
            call.file = self.context.file
            calls.append(call)
        self.context.session_facts.totals.append(SessionTotal(tuple(calls), run_counts.output or 0))


def _convert_usage(counts: _ModelUsage, run_counts: Counts) -> dict[str, Any]:
    """Return `counts` as a Messages API usage object. Only `run_counts` has the speed, and at times the TTL."""
    write_count, long_count = counts.cache_creation_input_tokens or 0, counts.long_write_tokens
    is_main_model = (counts.output_tokens or 0) >= (run_counts.output or 0)
    if long_count is None:
        long_count = min(write_count, run_counts.write_long) if is_main_model else 0
    return {
        "input_tokens": counts.input_tokens or 0,
        "cache_read_input_tokens": counts.cache_read_input_tokens,
        "cache_creation_input_tokens": write_count,
        "cache_creation": {"ephemeral_1h_input_tokens": long_count},
        "output_tokens": counts.output_tokens,
        "server_tool_use": {"web_search_requests": counts.web_search_requests},
        "speed": run_counts.speed if is_main_model else None,
    }
