"""Chats of Gemini CLI, and of Qwen Code, which is a fork of it. Input includes the cache.

Gemini CLI appends a message again each time it changes. Qwen Code logs a call of the main conversation both as an
assistant row and as a telemetry event, which may be in another file, and the calls of sub-agents only as events.
"""

import os
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from cachebill.core.call import Call, Labels, compute_digest
from cachebill.logs.formats.agents.base import (
    AgentReader,
    extend_labels,
    get_endpoint,
    identify_by_content,
    is_empty,
    set_detail,
)
from cachebill.logs.reader import ParseContext
from cachebill.logs.sessions import SessionTotal
from cachebill.providers.fields import Json, get_path, get_string


class _GeminiRow(Struct, gc=False, rename="camel"):
    """A session header, a message, an update of the session, or a whole session as one document."""

    id: str = ""
    type: str = ""
    timestamp: Any = None
    model: str | None = None
    tokens: Json | None = None
    tool_calls: list[Raw] | None = None
    session_id: str | None = None
    project_hash: str | None = None
    kind: str | None = None
    messages: list[_GeminiRow] | None = None
    update: _GeminiRow | None = field(default=None, name="$set")


_decode_gemini_row = msgspec.json.Decoder(_GeminiRow, strict=False).decode


class GeminiCliReader(AgentReader):
    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._labels = Labels(client="gemini-cli")
        self._calls: dict[object, Call] = {}
        self._last_tokens: tuple[str, Json | None] = "", None

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        is_update = len(row) == 1 and not row.keys().isdisjoint(("$set", "$patch", "$rewindTo"))
        return is_update or {"sessionId", "projectHash"} <= row.keys() or (row.get("type") == "gemini" and "id" in row)

    def read(self, row: bytes) -> Iterable[Call]:
        entry = _decode_gemini_row(row)
        if entry.project_hash:
            self._read_header(entry)
        elif entry.type != "gemini" and not entry.update:
            self.reject_foreign_row(row, entry.type)
        for message in (entry.update or entry).messages or (entry,):
            if message.tokens:
                self._add_message(message)
        return ()

    def flush_calls(self) -> Iterable[Call]:
        return self._calls.values()

    def _read_header(self, header: _GeminiRow) -> None:
        """Set the labels. A chat is in `PROJECT/chats/`, and a sub-agent's in `PROJECT/chats/PARENT_SESSION/`."""
        session, thread, project_directory = header.session_id or "", "", ".."
        directory, name = os.path.split(os.path.dirname(self.context.file))
        if os.path.basename(directory) == "chats":
            session, thread, project_directory = name, session, "../.."
        elif header.kind == "subagent":
            thread = session
        project = self.read_sibling_text(f"{project_directory}/.project_root").strip()
        self._labels = Labels(session, thread, client="gemini-cli", project=project or (header.project_hash or "")[:12])

    def _add_message(self, message: _GeminiRow) -> None:
        labels = extend_labels(self._labels, "tool_use" if message.tool_calls else "end_turn")
        previous_tokens, self._last_tokens = self._last_tokens, (message.id, message.tokens)
        if previous_tokens == self._last_tokens and message.id in self._calls:
            self._calls[message.id].labels = labels
            self.context.duplicates += 1
            return
        endpoint, identity = get_endpoint("google", message.model), message.id and f"{message.id}/{message.timestamp}"
        call = self.build_call(
            message.tokens,
            endpoint,
            labels,
            message.timestamp,
            identity,
            input_includes_cache=True,
            output_excludes_reasoning=True,
        )
        if not is_empty(call):
            self.context.duplicates += message.id in self._calls
            self._calls[message.id or object()] = call


class _QwenPart(Struct, gc=False, rename="camel"):
    function_call: Raw = Raw()


class _QwenMessage(Struct, gc=False):
    parts: list[_QwenPart] | None = None


class _QwenPayload(Struct, gc=False, rename="camel"):
    ui_event: Json | None = None


class _QwenRow(Struct, gc=False, rename="camel"):
    session_id: str
    type: str = ""
    subtype: str | None = None
    timestamp: Any = None
    cwd: str | None = None
    project: str | None = None
    version: Any = None
    agent_id: str | None = None
    model: str | None = None
    message: _QwenMessage | None = None
    usage_metadata: Json | None = None
    system_payload: _QwenPayload | None = None
    forked_from: Json | None = None
    models: dict[str, Json] | None = None
    run_scoped: bool = False


_decode_qwen_row = msgspec.json.Decoder(_QwenRow, strict=False).decode

_EVENT_FIELDS = {
    "input_token_count": "promptTokenCount",
    "cached_content_token_count": "cachedContentTokenCount",
    "output_token_count": "candidatesTokenCount",
    "thoughts_token_count": "thoughtsTokenCount",
    "tool_token_count": "toolUsePromptTokenCount",
    "total_token_count": "totalTokenCount",
}
_TOTAL_FIELDS = {
    "inputTokens": "promptTokenCount",
    "cachedTokens": "cachedContentTokenCount",
    "outputTokens": "candidatesTokenCount",
    "thoughtsTokens": "thoughtsTokenCount",
    "totalTokens": "totalTokenCount",
}


class QwenCodeReader(AgentReader):
    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._row_occurrences: dict[str, int] = {}
        self._event_occurrences: dict[str, int] = {}
        self._is_compacted = False

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        is_chat_row = "systemPayload" in row or "usageMetadata" in row or get_path(row, "message.parts") is not None
        return "sessionId" in row and ((is_chat_row and "uuid" in row) or {"models", "durationMs"} <= row.keys())

    def read(self, row: bytes) -> Iterable[Call]:
        entry = _decode_qwen_row(row)
        event = entry.system_payload and entry.system_payload.ui_event
        if entry.usage_metadata:
            has_tool_call = any(part.function_call for part in (entry.message and entry.message.parts) or ())
            labels = extend_labels(_get_labels(entry), "tool_use" if has_tool_call else "end_turn")
            call = self._build_qwen_call(entry, entry.usage_metadata, entry.model, labels, self._row_occurrences)
            if self._is_compacted:
                set_detail(call, is_compacted=True)
            self._is_compacted = False
            return () if is_empty(call) else (call,)
        if event and event.get("event.name") == "qwen-code.api_response":
            labels = extend_labels(_get_labels(entry), None, thread=_get_event_thread(event))
            usage = _rename_counts(event, _EVENT_FIELDS)
            call = self._build_qwen_call(entry, usage, get_string(event, "model"), labels, self._event_occurrences)
            return () if is_empty(call) else (call,)
        if entry.models:
            self._add_total(entry, entry.models)
        elif entry.subtype == "chat_compression":
            self._is_compacted = True
        elif entry.type in ("", "assistant"):
            self.reject_foreign_row(row)
        return ()

    def _build_qwen_call(
        self, entry: _QwenRow, usage: Json, model: str | None, labels: Labels, occurrences: dict[str, int]
    ) -> Call:
        endpoint = get_endpoint(None, model)
        call = self.build_call(usage, endpoint, labels, entry.timestamp, "", input_includes_cache=True)
        # An assistant row has no response id, so only the counts match it with its event.
        call.response_id = compute_digest(identify_by_content(occurrences, labels.session, call.usage))
        return call

    def _add_total(self, entry: _QwenRow, counts_by_model: dict[str, Json]) -> None:
        """Record a row of `usage_record.jsonl`, which also counts background calls that no chat has."""
        calls, identity = [], f"qwen-code/{entry.session_id}/{entry.timestamp}"
        for model, counts in counts_by_model.items():
            usage, endpoint = _rename_counts(counts, _TOTAL_FIELDS), get_endpoint(None, model, summed=True)
            call = self.build_call(
                usage, endpoint, _get_labels(entry), entry.timestamp, identity, input_includes_cache=True
            )
            calls.append(replace(call, file=self.context.file))
        new_output_tokens = sum(call.usage.output for call in calls) if entry.run_scoped else 0
        self.context.session_facts.totals.append(SessionTotal(tuple(calls), new_output_tokens))


def _get_labels(entry: _QwenRow) -> Labels:
    session, project = get_string(entry.forked_from, "sessionId") or entry.session_id, entry.cwd or entry.project or ""
    return Labels(session, entry.agent_id or "", client="qwen-code", version=str(entry.version or ""), project=project)


def _get_event_thread(event: Json) -> str:
    """Return the thread in `prompt_id`: `SESSION########TURN` in the main conversation, else `SESSION#AGENT#TURN`."""
    prompt_id = get_string(event, "prompt_id")
    return prompt_id.split("#")[1] if "#" in prompt_id else prompt_id


def _rename_counts(record: Json, names: dict[str, str]) -> Json:
    """Return the token counts of `record` under the Gemini API's names. An unknown count keeps its name."""
    return {names.get(name, name): value for name, value in record.items() if name.endswith(("_token_count", "Tokens"))}
