"""Cline's `ID.messages.json`: one document for each session or sub-agent. Input includes the cache."""

import os
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.call import Call, Labels
from cachebill.core.problems import BadRowError
from cachebill.logs.formats.agents.base import (
    AgentReader,
    extend_labels,
    get_endpoint,
    is_empty,
    set_detail,
)
from cachebill.logs.rows import parse_object
from cachebill.providers.fields import Json, get_string


class _Part(Struct, gc=False):
    type: Any = None


class _Message(Struct, gc=False, rename="camel"):
    id: str = ""
    ts: Any = None
    content: list[_Part] | str | None = None
    model_info: Json | None = None
    metrics: Json | None = None
    metadata: Any = None


class _Document(Struct, gc=False, rename="camel"):
    session_id: str
    messages: list[_Message]
    agent: str = "lead"
    origin: Any = None
    """Present in the versions that subtract reasoning from the output count."""


_decode_document = msgspec.json.Decoder(_Document, strict=False).decode


class ClineReader(AgentReader):
    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        return {"sessionId", "updated_at"} <= row.keys() and isinstance(row.get("messages"), list)

    def read(self, row: bytes) -> Iterable[Call]:
        document = _decode_document(row)
        labels, calls, is_compacted = self._get_labels(document), [], False
        for index, message in enumerate(document.messages):
            is_compacted |= get_string(message.metadata, "kind") == "compaction_summary"
            if not message.metrics:
                continue
            try:
                call = self._build_message_call(message, message.metrics, labels, bool(document.origin))
            except BadRowError as error:
                self.context.skip_row(f"messages[{index}]: {error}")
                continue
            if not is_empty(call):
                if is_compacted:
                    set_detail(call, is_compacted=True)
                calls.append(call)
                is_compacted = False
        self._infer_unlogged_writes([call for call in calls if "claude" in call.endpoint.model])
        return calls

    def _get_labels(self, document: _Document) -> Labels:
        """Return the labels. The directory is named after the root session, and holds its manifest, `ID.json`."""
        directory_name = os.path.basename(os.path.dirname(self.context.file))
        manifest = parse_object(self.read_sibling_text(f"{directory_name}.json").encode())
        session, thread = document.session_id, ""
        if document.agent != "lead":
            session, thread = session.partition("__")[0], os.path.basename(self.context.file).partition(".")[0]
        return Labels(
            session,
            thread,
            client="cline",
            project=get_string(manifest, "workspace_root") or get_string(manifest, "cwd"),
        )

    def _build_message_call(
        self, message: _Message, metrics: Json, labels: Labels, output_excludes_reasoning: bool
    ) -> Call:
        cost_usd = metrics.pop("cost", None)
        endpoint = get_endpoint(get_string(message.model_info, "provider"), get_string(message.model_info, "id"))
        part_types = [part.type for part in message.content] if isinstance(message.content, list) else []
        labels = extend_labels(labels, "tool_use" if "tool_use" in part_types else "end_turn")
        identity = message.id and f"cline/{message.id}/{message.ts}"
        call = self.build_call(
            metrics,
            endpoint,
            labels,
            message.ts,
            identity,
            input_includes_cache=True,
            output_excludes_reasoning=output_excludes_reasoning,
        )
        may_have_reasoned = "thinking" in part_types or "claude" not in endpoint.model  # Others reason without a block.
        if output_excludes_reasoning and may_have_reasoned and "reasoningTokenCount" not in metrics:
            self.context.report_gap("any reasoning tokens of Cline's calls", "This version of Cline does not log them.")
        else:
            self.set_logged_cost(call, cost_usd)
        return call

    def _infer_unlogged_writes(self, claude_calls: list[Call]) -> None:
        """Move to writes the input that the next call read. Claude reads only what a call paid to write."""
        if any(call.usage.write for call in claude_calls):
            return
        for call, next_call in pairwise(claude_calls):
            usage = call.usage
            write_count = min(usage.uncached, next_call.usage.read - usage.read)
            if write_count > 0 and call.endpoint == next_call.endpoint:
                call.usage = replace(usage, uncached=usage.uncached - write_count, write_short=write_count)
        if any(call.usage.write for call in claude_calls):
            remedy = "Cline logged 0 writes. Those that the next call read are billed; others are billed as uncached."
            self.context.report_gap("the premium on cache writes that no later call read", remedy)
            for call in claude_calls:
                call.logged_usd = ""
