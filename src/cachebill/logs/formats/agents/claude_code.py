"""Claude Code transcripts. A call is written as one row for each block of its response, each with the usage so far."""

import mmap
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from cachebill.core.call import MIN_COUNTED_BLOCKS, Call, Endpoint
from cachebill.core.problems import BadRowError
from cachebill.core.usage import Usage
from cachebill.logs.exchanges import (
    UNKNOWN_TTL_NOTICE,
    parse_created_time,
    parse_time_or_warn,
    report_missing_output,
    report_usage,
)
from cachebill.logs.formats.agents.base import NO_USAGE, AgentReader, set_detail
from cachebill.logs.formats.agents.claude_labels import get_endpoint_and_labels
from cachebill.logs.formats.agents.claude_rows import (
    MIN_UNPARSED_BYTES,
    Attachment,
    CostState,
    Message,
    Row,
    SideResponse,
    ToolResult,
    decode_links,
    decode_row,
    decode_usage,
    is_plain_tool_result,
)
from cachebill.logs.formats.agents.claude_usage import parse_ordinary_usage
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.sessions import SessionCheck
from cachebill.providers.fields import get_string
from cachebill.providers.response import build_call_from_usage
from cachebill.providers.usage import read_usage
lazy from cachebill.logs.formats.agents.claude_requests import RequestLog

SIDE_CHAINS = "side-chains"
"""The thread of sub-agents that the transcript does not distinguish."""

_TYPES_WITHOUT_SESSION = ("summary", "file-history-snapshot")
_REQUEST_TYPES = frozenset(("api-request", "api-request-shape", "api-request-blob"))
_SIDE_CALL_AGENT = "model-calls"
_MAX_BUFFERED_RESPONSES = 10_000
_STOP_REASON = re.compile(rb'"stop_reason":\s*"')
_HOST_ID_PREFIXES = ("msg_bdrk_", "msg_vrtx_")
_INPUT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Response(Struct, gc=False):
    """The rows of one call, merged."""

    row: Row
    message: Message
    """That of the row with the most output."""
    line: int
    ordinary_usage: Usage | None
    """The counts of `message`, if they need no normalization."""
    compacted: bool = False
    block_count: int = 1
    """Each row holds one content block."""


class ClaudeCodeReader(AgentReader):
    is_splittable = True

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._responses: dict[object, Response] = {}
        self._compacted_threads: set[tuple[str | None, str]] = set()
        self._side_requests: dict[str | None, tuple[Row, dict[str, Any]]] = {}
        """The request of each side call, by the `uuid` of every row that descends from it."""
        self._cost_states: dict[str, bytes] = {}
        self._last_times: dict[str, float] = {}

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        row_type = row.get("type")
        if row_type in ("user", "assistant") and isinstance(row.get("message"), dict):
            return True
        # Langfuse's rows and some tables have a type and a session too.
        has_session = "sessionId" in row and "traceId" not in row and "model" not in row
        return isinstance(row_type, str) and (has_session or row_type in _TYPES_WITHOUT_SESSION)

    @classmethod
    def can_split_file(cls, path: str, settings: ReadSettings) -> bool:
        if not cls.is_splittable or path.endswith(".record"):
            return False
        if not settings.reads_prompts:
            return True
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b'"api-request-shape"') < 0  # A request refers to rows at any distance before it.

    @staticmethod
    def can_end_split(row: bytes) -> bool:
        return bool(_STOP_REASON.search(row))

    def read(self, row: bytes) -> Iterable[Call]:
        if len(row) >= MIN_UNPARSED_BYTES and not self._side_requests and is_plain_tool_result(row):
            return ()
        entry = decode_row(row)
        message = entry.message
        if type(message) is Message and (message.usage or entry.type == "assistant"):
            if not (entry.session_id and message.usage):
                self.reject_foreign_row(row)
            return self.add_response(entry, message)
        is_side_call = entry.agent_id == _SIDE_CALL_AGENT
        if entry.type != "user" or not entry.session_id or entry.is_compact_summary or is_side_call:
            self._read_other_row(entry, row, is_side_call)
        elif type(result := entry.tool_use_result) is ToolResult and result.agent_id and result.total_tokens:
            time = parse_created_time(entry.timestamp)  # The sub-agent's calls are in a file of its own.
            self.context.session_facts.sub_agents.append((str(result.agent_id), time, self.context.file))
        return ()

    def _read_other_row(self, entry: Row, row: bytes, is_side_call: bool) -> None:
        """Read a row that is neither a response nor a user's ordinary message."""
        if not entry.session_id and entry.type not in _TYPES_WITHOUT_SESSION:
            self.reject_foreign_row(row)
        if is_side_call or entry.attachment:
            self._read_side_call(entry, row)
        elif entry.is_compact_summary or entry.subtype == "compact_boundary":
            self.mark_compaction(entry)
        elif entry.type in _REQUEST_TYPES:
            if self.context.settings.reads_prompts:
                self._requests.add_row(entry.type, row)
        elif entry.type == "cost-state":
            self._cost_states[entry.session_id or ""] = row
        elif entry.type == "assistant":
            raise BadRowError("expected a message in an assistant row, but found none")
        elif entry.usage or entry.subtype == "ui_telemetry":
            self.reject_foreign_row(row)
            self.context.report_gap(f"the usage in Claude Code rows of type {entry.type[:40]!r}")

    def flush_calls(self) -> Iterable[Call]:
        calls = self.flush_responses()
        for session, row in self._cost_states.items():
            try:
                state = msgspec.json.decode(row, type=CostState, strict=False)
            except msgspec.ValidationError as error:
                self.context.report_problem(f"the cost-state row is ignored: {error}", 0)
                continue
            counts = (count or 0 for usage in state.model_usage.values() for count in msgspec.structs.astuple(usage))
            end_time = self._last_times.get(session, 0)
            check = SessionCheck(session, sum(counts), state.start_time / 1000, end_time, self.context.file)
            self.context.session_facts.checks.append(check)
        return calls

    def mark_compaction(self, entry: Row) -> None:
        self._compacted_threads.add((entry.session_id, _get_thread(entry)))

    def add_response(self, entry: Row, message: Message) -> Iterable[Call]:
        """Buffer a row of a response, and return any calls that had to leave the buffer."""
        if message.model == "<synthetic>" or (entry.is_api_error_message and not _get_usage(message)):
            return ()  # Text that Claude Code generated itself, such as an error notice.
        key = (message.id, entry.request_id, message.model) if message.id else object()
        if (response := self._responses.get(key)) and _merge_row(response, entry, message):
            self.context.duplicates += 1
            response.block_count += 1
            return ()
        calls = self.flush_responses() if response or len(self._responses) >= _MAX_BUFFERED_RESPONSES else ()
        message.usage = message.usage.copy()  # A view would keep its whole line in memory.
        response = self._responses[key] = Response(
            entry, message, self.context.line, parse_ordinary_usage(message.usage)
        )
        if self._compacted_threads and (thread := (entry.session_id, _get_thread(entry))) in self._compacted_threads:
            self._compacted_threads.remove(thread)
            response.compacted = True
        return calls

    def flush_responses(self) -> list[Call]:
        responses, self._responses, calls = self._responses, {}, []
        for response in responses.values():
            try:
                calls.append(self._build_response_call(response))
            except (BadRowError, msgspec.MsgspecError, UnicodeError) as error:
                self.context.skip_row(f"invalid usage: {error}", response.line)
        if calls:
            self._last_times[calls[-1].labels.session] = calls[-1].time
        return calls

    @cached_property
    def _requests(self) -> RequestLog:
        return RequestLog(self.context)

    def _read_side_call(self, entry: Row, row: bytes) -> None:
        """Read a row of a compaction or other side call, whose request and response are linked by `parentUuid`."""
        attachment = entry.attachment or Attachment()
        if attachment.usage and "output_tokens" in (decode_usage(attachment.usage) or ()):
            self.context.report_gap(f"the usage in Claude Code attachments of type {str(attachment.type)[:40]!r}")
        if attachment.type != "model_call" and entry.agent_id != _SIDE_CALL_AGENT:
            return
        links = decode_links(row)
        if attachment.sent:
            self._side_requests[links.uuid] = entry, decode_usage(attachment.sent) or {}
        elif links.parent_uuid in self._side_requests:
            self._side_requests[links.uuid] = self._side_requests[links.parent_uuid]
        if attachment.came:
            message = msgspec.json.decode(attachment.came, type=SideResponse)
            request_row, request = self._side_requests.get(links.uuid, (entry, {}))
            if _get_usage(message) or message.is_answered:
                entry.timestamp, entry.requested_model = request_row.timestamp, get_string(request, "model")
                entry.effort = get_string(request, "output_config.effort")
                # Side calls do not extend one another's prompts, so each is a thread.
                entry.agent_id = f"{attachment.source}/{links.uuid[:8]}"
                message.id, message.model = message.request_id or links.uuid, message.model or entry.requested_model
                self._responses[object()] = Response(entry, message, self.context.line, None)

    def _build_response_call(self, response: Response) -> Call:
        entry, message, context = response.row, response.message, self.context
        message_id, line = message.id or "", response.line
        endpoint, labels = get_endpoint_and_labels(
            message.model,
            entry.requested_model,
            message_id[:9] if message_id.startswith(_HOST_ID_PREFIXES) else "",
            entry.session_id,
            entry.agent_id or (SIDE_CHAINS if entry.is_sidechain else ""),  # `_get_thread`, inlined.
            entry.version,
            entry.effort,
            message.stop_reason,
            entry.cwd,
            context.file,
        )
        response_id = xxh3_64_intdigest(message_id.encode()) if message_id else 0  # `compute_digest`, inlined.
        if response.ordinary_usage and not message.diagnostics:
            time = parse_time_or_warn(context, entry.timestamp, line)
            call = Call(endpoint, response.ordinary_usage, time, labels, "", line, response_id)
        else:
            call = self._normalize_usage(response, endpoint)
            call.time, call.line = parse_time_or_warn(context, entry.timestamp, line), line
            call.labels, call.response_id = labels, response_id
        if entry.request_id and response_id:
            aliases = context.session_facts.request_aliases
            aliases.append(xxh3_64_intdigest(entry.request_id.encode()))
            aliases.append(response_id)
        if response.compacted:
            set_detail(call, is_compacted=True)
        if response.block_count >= MIN_COUNTED_BLOCKS:
            set_detail(call, block_count=response.block_count)
        if entry.request_ref and context.settings.reads_prompts:
            call.prompt = self._requests.build_prompt(entry.request_ref, call)
        return call

    def _normalize_usage(self, response: Response, endpoint: Endpoint) -> Call:
        entry, message = response.row, response.message
        if not (parsed := (fields := _get_usage(message)) and read_usage(fields, endpoint)):
            return Call(endpoint, NO_USAGE, has_usage=False)
        parsed_usage = parsed[1]
        if parsed_usage.unknown_ttl_tokens and entry.prompt_cache_requested == "1h":
            usage, token_count = parsed_usage.usage, parsed_usage.unknown_ttl_tokens
            short, long = usage.write_short - token_count, usage.write_long + token_count
            parsed_usage.usage = replace(usage, write_short=short, write_long=long)
        elif parsed_usage.unknown_ttl_tokens and not entry.prompt_cache_requested:
            self.context.notices.add(UNKNOWN_TTL_NOTICE)
        reason = get_string(message.diagnostics, "cache_miss_reason.type")
        call = build_call_from_usage(parsed_usage, endpoint, "anthropic", reason if reason.endswith("_changed") else "")
        report_usage(self.context, call, parsed_usage.conflicts, response.line)
        if not parsed_usage.has_output_count:
            report_missing_output(self.context, response.line)
        return call


def _merge_row(response: Response, entry: Row, message: Message) -> bool:
    """Merge a further row into `response`. Return False if it is another call that reuses the message id."""
    previous = response.message
    if message.usage != previous.usage:
        old_usage, new_usage = response.ordinary_usage, parse_ordinary_usage(message.usage)
        if not (is_later := entry.request_id and old_usage and new_usage and new_usage.output > old_usage.output):
            old_counts, new_counts = _get_counts(previous, old_usage), _get_counts(message, new_usage)
            # Input grows during a response when a server tool runs, but only a request id tells that from a reused id.
            if not entry.request_id and old_counts and new_counts and old_counts[1:] != new_counts[1:]:
                return False
            is_later = new_counts >= old_counts
        if is_later:
            previous.usage, response.ordinary_usage = message.usage.copy(), new_usage
    if message.stop_reason:
        previous.stop_reason = message.stop_reason
    if message.diagnostics:
        previous.diagnostics = message.diagnostics
    # Claude Code writes every time in one UTC format, so the strings sort as the times do.
    if str(entry.timestamp) < str(response.row.timestamp):
        response.row.timestamp = entry.timestamp
    return True


def _get_usage(message: Message) -> dict[str, Any] | None:
    return decode_usage(message.usage) if message.usage else None


def _get_counts(message: Message, ordinary_usage: Usage | None) -> tuple[int, ...]:
    """Return the output count and then the input counts, for comparing the rows of one call; none without usage."""
    if counts := ordinary_usage:
        return counts.output, counts.uncached, counts.read, counts.write_short + counts.write_long
    if not (usage := _get_usage(message)):
        return ()
    try:
        return tuple([int(usage.get(name) or 0) for name in ("output_tokens", *_INPUT_FIELDS)])
    except TypeError, ValueError, OverflowError:
        raise BadRowError("expected each token count in the usage to be an integer") from None


def _get_thread(entry: Row) -> str:
    return entry.agent_id or (SIDE_CHAINS if entry.is_sidechain else "")
