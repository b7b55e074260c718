"""Codex rollouts, and the output of `codex exec --json`. Input includes reads and writes; output includes reasoning.

A rollout logs a call as a `token_count` with the running total, and in later versions also as a `token_usage_record`
with the response id. A fork or sub-agent may begin with a copy of its parent's counts.
"""

from collections.abc import Iterable
from enum import Enum, auto
from operator import sub
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.call import Call, Endpoint, Labels, compute_digest
from cachebill.logs.formats.agents.base import AgentReader, extend_labels, set_detail
from cachebill.logs.reader import ParseContext
from cachebill.logs.sessions import SessionTotal
from cachebill.providers.fields import Json, get_path, get_string
from cachebill.providers.routing import normalize_tier, parse_endpoint
from cachebill.providers.usage.counts import Count

_ROLLOUT_TYPES = ("session_meta", "turn_context", "event_msg", "response_item", "token_usage_record", "compacted")
_EXEC_TYPES = ("thread.started", "turn.started", "turn.completed")
_TOOL_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call")
_COUNT_FIELDS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")

type _Counts = tuple[int, ...]
"""The values of `_COUNT_FIELDS`."""

_ZERO_COUNTS: _Counts = (0, 0, 0, 0)


class _Tokens(Struct, gc=False):
    input_tokens: Count = None
    cached_input_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_write_input_tokens: Count = None
    output_tokens: Count = None


class _Info(Struct, gc=False):
    total_token_usage: Json | None = None
    last_token_usage: Json | None = None
    model_context_window: Count = None
    model: str | None = None


class _Payload(Struct, gc=False):
    type: Any = None
    info: _Info | None = None
    usage: Json | None = None
    response_id: Any = None


class _Row(Struct, gc=False):
    type: str
    payload: _Payload | None = None
    timestamp: Any = None
    ordinal: int | None = None
    thread_id: str | None = None
    usage: Json | None = None


class _RowKind(Enum):
    TOKEN_COUNT = auto()
    USAGE_RECORD = auto()


class _UsageRow(NamedTuple):
    kind: _RowKind
    counts: _Counts
    call_id: int


_decode_row = msgspec.json.Decoder(_Row, strict=False).decode


class CodexReader(AgentReader):
    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._endpoint, self._labels = Endpoint("", "openai", "responses"), Labels(client="codex")
        self._start_thread(context.file, "", 0)

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        row_type = row.get("type")
        return row_type in _EXEC_TYPES or (row_type in _ROLLOUT_TYPES and isinstance(row.get("payload"), dict))

    def read(self, row: bytes) -> Iterable[Call]:
        entry = _decode_row(row)
        if not (payload := entry.payload):
            self._read_exec_event(entry, row)
        elif payload.type == "token_count":
            return self._read_token_count(entry, payload.info) if payload.info else ()
        elif entry.type == "token_usage_record":
            return self._read_usage_record(entry, payload)
        elif entry.type == "response_item":
            self._has_tool_call |= payload.type in _TOOL_CALL_TYPES
        elif entry.type == "compacted":
            self._is_compacted = True
        elif entry.type == "session_meta":
            self._read_session_meta(msgspec.json.decode(row)["payload"])
        elif entry.type == "turn_context" or payload.type == "thread_settings_applied":
            settings = msgspec.json.decode(row)["payload"]
            thread_settings = settings.get("thread_settings")
            self._apply_settings(thread_settings if isinstance(thread_settings, dict) else settings)
        elif payload.usage:
            self.context.report_gap(f"the usage in Codex rows of type {str(payload.type or entry.type)[:40]!r}")
        return ()

    def _read_exec_event(self, entry: _Row, row: bytes) -> None:
        """Read an event of `codex exec --json`, in which a completed turn has the running total of its thread."""
        if entry.type == "thread.started":
            self._labels = Labels(entry.thread_id or "", client="codex")
        elif entry.type == "turn.completed":
            labels = replace(self._labels, session=self._labels.session or f"{self.context.file}:{self.context.line}")
            endpoint, identity = replace(self._endpoint, summed="unknown"), f"{labels.session}/{entry.usage}"
            endpoint = replace(endpoint, model=endpoint.model or self.context.settings.default_model)
            call = self.build_call(entry.usage, endpoint, labels, entry.timestamp, identity, input_includes_cache=True)
            call.file = self.context.file
            self.context.session_facts.totals.append(SessionTotal((call,)))
        else:
            self.reject_foreign_row(row, entry.type)

    def _start_thread(self, thread: str, parent: str, copied_row_count: int) -> None:
        self._thread, self._parent, self._copied_row_count = thread, parent, copied_row_count
        self._total: _Counts | None = None
        self._unpaired_row: _UsageRow | None = None
        """The last usage row, until a row of the other kind repeats its call."""
        self._is_compacted = self._has_tool_call = False

    def _read_session_meta(self, meta: Json) -> None:
        thread = get_string(meta, "id")
        if self._labels.session and (thread in (self._thread, self._parent) or (self._parent and self._total is None)):
            return  # The same thread was resumed, or this is the header of the history that a fork copied.
        spawner = get_string(meta, "parent_thread_id") or get_string(
            meta, "source.subagent.thread_spawn.parent_thread_id"
        )
        ordinal = get_path(meta, "subagent_history_start_ordinal")
        parent = get_string(meta, "forked_from_id") or spawner
        self._start_thread(thread or self.context.file, parent, ordinal if type(ordinal) is int else 0)
        session = (get_string(meta, "session_id") or spawner) if spawner else self._thread
        version, project = get_string(meta, "cli_version"), get_string(meta, "cwd")
        self._labels = Labels(session, thread if spawner else "", client="codex", version=version, project=project)
        self._endpoint = replace(
            self._endpoint, provider=parse_endpoint(get_string(meta, "model_provider") or "openai").provider
        )

    def _apply_settings(self, settings: Json) -> None:
        tier = (
            normalize_tier(get_string(settings, "service_tier")) if "service_tier" in settings else self._endpoint.tier
        )
        self._endpoint = replace(self._endpoint, model=get_string(settings, "model") or self._endpoint.model, tier=tier)
        effort = get_string(settings, "effort") or get_string(settings, "reasoning_effort")
        self._labels = replace(self._labels, effort=effort, project=self._labels.project or get_string(settings, "cwd"))

    def _read_token_count(self, entry: _Row, info: _Info) -> Iterable[Call]:
        previous_total, usage = self._total, info.last_token_usage
        total = _parse_counts(info.total_token_usage) if info.total_token_usage else None
        if total and total == previous_total:
            self.context.duplicates += 1
            return ()
        self._total = total or previous_total
        increase = tuple(map(sub, total, previous_total or _ZERO_COUNTS)) if total else _ZERO_COUNTS
        # A total that decreased was reset.
        counts = _parse_counts(usage) if usage else total if total and min(increase) < 0 else increase
        if counts == _ZERO_COUNTS:
            return ()
        if increase[0] > counts[0] and not self._parent and not self._has_unpaired_record(counts):
            self.context.report_problem(
                f"the running total has {increase[0] - counts[0]:,} input tokens from calls not in this file"
            )
            if previous_total:  # Otherwise the session was resumed, and its earlier calls have their own file.
                self.context.report_gap("calls that are in a Codex running total and not in its log")
        if info.model:
            self._endpoint = replace(self._endpoint, model=info.model)
        # These identify a call within its thread, and within any fork that copied it.
        identity = total or entry.timestamp, counts if usage else ()
        usage = usage or dict(zip(_COUNT_FIELDS, counts, strict=True))
        call = self._build_rollout_call(entry, usage, f"{self._thread}/{identity}")
        if not info.last_token_usage or counts[0] > (info.model_context_window or counts[0]):
            call.endpoint = replace(call.endpoint, summed="unknown")
        if self._parent:
            inherited_id = compute_digest(f"{self._parent}/{identity}")
            self.context.links.append((call.response_id, inherited_id))
            if entry.ordinal is not None and entry.ordinal < self._copied_row_count:
                call.response_id = inherited_id
            elif not self._copied_row_count:
                self.context.session_facts.fork_calls.append((self._parent, inherited_id, call.response_id))
        return self._pair_rows(_UsageRow(_RowKind.TOKEN_COUNT, counts, call.response_id), call)

    def _read_usage_record(self, entry: _Row, payload: _Payload) -> Iterable[Call]:
        if not payload.usage:
            return ()
        counts = _parse_counts(payload.usage)
        identity = str(payload.response_id or f"{self._thread}/{entry.timestamp}/{counts}")
        call = self._build_rollout_call(entry, payload.usage, identity)
        return self._pair_rows(_UsageRow(_RowKind.USAGE_RECORD, counts, call.response_id), call)

    def _has_unpaired_record(self, counts: _Counts) -> bool:
        row = self._unpaired_row
        return bool(row and row.kind is _RowKind.USAGE_RECORD and row.counts != counts)

    def _pair_rows(self, row: _UsageRow, call: Call) -> Iterable[Call]:
        """Return `call` unless it repeats a usage record, which is preferred because it has the response id."""
        previous, self._unpaired_row = self._unpaired_row, row
        if not previous or previous.kind is row.kind or previous.counts != row.counts:
            return (call,)
        self._unpaired_row = None
        if row.kind is _RowKind.USAGE_RECORD:
            self.context.links.append((previous.call_id, call.response_id))
            return (call,)
        self.context.links.append((call.response_id, previous.call_id))
        self.context.duplicates += 1
        return ()

    def _build_rollout_call(self, entry: _Row, usage: Json, identity: str) -> Call:
        # Output always includes reasoning here, so neither field may amend it.
        usage.pop("reasoning_output_tokens", None)
        usage.pop("total_tokens", None)
        labels = extend_labels(self._labels, "tool_use" if self._has_tool_call else "end_turn")
        call = self.build_call(usage, self._endpoint, labels, entry.timestamp, identity, input_includes_cache=True)
        if self._is_compacted:
            set_detail(call, is_compacted=True)
        self._is_compacted = self._has_tool_call = False
        return call


def _parse_counts(usage: Json) -> _Counts:
    tokens = msgspec.convert(usage, _Tokens, strict=False)
    read_count = tokens.cached_input_tokens or tokens.cache_read_input_tokens
    return tokens.input_tokens or 0, read_count or 0, tokens.cache_write_input_tokens or 0, tokens.output_tokens or 0
