"""The fields of a Claude Code transcript's rows that the reader decodes."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from cachebill.providers.usage.counts import Count

MIN_UNPARSED_BYTES = 2000
"""A shorter row takes less time to parse than to search."""

_END_BYTES = 1200
"""Claude Code writes a response's usage or its type, or both, within about 900 bytes of the end of its row."""
_ABSENT = Raw()
_TOOL_RESULT_START = re.compile(rb'\{"role": ?"user", ?"content": ?\[\{"(?:tool_use_id|type": ?"tool_result)"')


class Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    usage: Raw = _ABSENT
    """Most rows of a call repeat it byte for byte, so it is decoded once for each call."""
    stop_reason: str | None = None
    diagnostics: Any = None


class Attachment(Struct, gc=False):
    type: Any = None
    source: Any = None
    sent: Raw = _ABSENT
    came: Raw = _ABSENT
    usage: Raw = _ABSENT


class ToolResult(Struct, gc=False, rename="camel"):
    agent_id: Any = None
    total_tokens: Any = None


class Row(Struct, gc=False, rename="camel"):
    type: str
    message: Message | str | None = None
    timestamp: Any = None
    session_id: str | None = None
    request_id: str | None = None
    request_ref: str | None = None
    requested_model: str | None = None
    prompt_cache_requested: Any = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    cwd: str | None = None
    version: str | float | None = None
    effort: str | float | None = None
    subtype: Any = None
    is_compact_summary: Any = None
    is_api_error_message: Any = None
    attachment: Attachment | None = None
    tool_use_result: ToolResult | list[Raw] | str | float | bool | None = None
    usage: Raw = _ABSENT


class SideResponse(Message, gc=False, rename={"request_id": "requestId", "is_answered": "isAnswered"}):
    request_id: str | None = None
    is_answered: bool = False


class _ModelCounts(Struct, gc=False, rename="camel"):
    input_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens: Count = None


class CostState(Struct, gc=False, rename="camel"):
    model_usage: dict[str, _ModelCounts] = {}
    start_time: float = 0


class _RowLinks(Struct, gc=False, rename="camel"):
    uuid: str = ""
    parent_uuid: str | None = None


decode_row = msgspec.json.Decoder(Row, strict=False).decode
decode_usage = msgspec.json.Decoder(dict[str, Any] | None).decode
decode_links = msgspec.json.Decoder(_RowLinks).decode


def is_plain_tool_result(row: bytes) -> bool:
    """Return whether `row` is a whole tool result with no usage, which is most of a transcript and needs no parsing.

    A crash can truncate a row, join the next one to it, or fill it with NUL bytes. A row that may so have lost or
    gained a call is not plain.
    """
    message_index = row.find(b"{", 1)  # Only scalars precede the message, and a joined row would start with a brace.
    return (
        _TOOL_RESULT_START.match(row, message_index) is not None
        and row.endswith((b"}\n", b"}\r\n"))
        and row.find(b'okens"', -_END_BYTES) < 0  # `output_tokens`, or a sub-agent's `totalTokens`.
        and row.find(b'"assistant"', -_END_BYTES) < 0
        and 0 not in row
    )
