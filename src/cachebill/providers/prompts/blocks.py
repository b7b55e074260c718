"""Building a `Block` from a tool, a content part or a setting: its identity and its estimated size."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from cachebill.core.call import compute_digest
from cachebill.core.prompt import Block, Kind, Role
from cachebill.providers.fields import Json, get_string
from cachebill.tokens.estimates import IMAGE_TOKENS, MESSAGE_TOKENS, estimate_document_tokens, estimate_token_count

MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")
VERBATIM_FIELDS = frozenset(
    {"input_schema", "inputSchema", "parameters", "parametersJsonSchema", "schema"}
    | {"input", "arguments", "args", "response", "json"}
)
"""Fields that hold the user's own JSON, which is rendered with its keys in the order sent."""

_UNRENDERED_FIELDS = frozenset({*MARKER_FIELDS, "annotations", "logprobs"})
_OPAQUE_FIELDS = frozenset({"signature", "thoughtSignature", "encrypted_content", "encrypted_index", "redactedContent"})
_PAYLOAD_FIELDS = frozenset({"data", "bytes", "file_data"})
_CHARACTERS_PER_ENCRYPTED_TOKEN = 8
_TEXT_PART_FIELDS = (["text", "type"], ["text"])
_TEXT_TYPES = ("", "text", "input_text", "output_text")
_MEDIA_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "document_url", "file", "input_file", "input_audio", "video", "audio"), "document"),
}


def get_media_kind(part: Json) -> Kind | None:
    """Return whether `part` is an image or a document, in any API's format, or None if it is neither."""
    if source := part.get("inlineData") or part.get("fileData"):
        return "image" if get_string(source, "mimeType").startswith("image/") else "document"
    # Converse has no `type`: a part is an object with one field.
    return _MEDIA_KINDS.get(next(iter(part)) if len(part) == 1 and "type" not in part else get_string(part, "type"))


def build_setting_block(name: str, value: Any) -> Block:
    rendered = _Renderer().render_value(value)
    return _build_block("setting", "", _encode_json(rendered), _encode_sorted(rendered), 0, name)


def build_tool_block(tool: Json) -> Block:
    """Return the block of a tool definition, without an MCP server's credentials, which never reach the model."""
    if tool.get("type") == "mcp":
        tool = tool | {"headers": None, "authorization": None}
    rendered = _Renderer().render_value(tool)
    text = _encode_json(rendered)
    definition = next((tool[key] for key in ("function", "custom", "toolSpec") if key in tool), tool)
    name = (
        get_string(definition, "name")
        or get_string(tool, "server_label")
        or get_string(tool, "type")
        or next(iter(tool), "")
    )
    block = _build_block("tool", "", text, _encode_sorted(rendered), estimate_token_count(text), name)
    block.fields = tuple(_iter_field_digests(rendered))
    return block


def build_part_block(part: Json, role: Role, kind: Kind | None = None) -> Block:
    """Return the block of a content part. Text, images and documents are detected; `kind` names any other."""
    renderer = _Renderer()
    rendered = renderer.render_value(part)
    if isinstance(rendered, str):
        return _build_block(kind or "text", role, rendered, _encode_sorted(rendered), estimate_token_count(rendered))
    kind = kind or get_media_kind(part) or ("text" if "text" in part else "other")
    tokens = estimate_token_count(" ".join(renderer.texts)) + renderer.hidden_tokens
    block = _build_block(
        kind, "tool" if kind == "tool_result" else role, _encode_json(rendered), _encode_sorted(rendered), tokens
    )
    if kind == "image":
        block.text = None
    return block


def as_message_start(block: Block) -> Block:
    """Return `block` as the first block of a message."""
    key = compute_block_key(block.content, block.kind, block.role, opens=True)
    return (
        block
        if block.starts_message
        else replace(block, key=key, starts_message=True, tokens=block.tokens + MESSAGE_TOKENS)
    )


def compute_block_key(content: int, kind: Kind, role: Role, opens: bool) -> int:
    return xxh3_64_intdigest(f"{kind} {role} {opens}".encode(), content)


def _build_block(kind: Kind, role: Role, text: str, unordered: str, tokens: int, name: str = "") -> Block:
    content = compute_digest(name + text)
    key = compute_block_key(content, kind, role, opens=False)
    unordered_digest = content if unordered == text else compute_digest(name + unordered)
    return Block(key, content, unordered_digest, kind, role, False, tokens, name, (), (), text)


class _Renderer:
    """Reduces a part to the fields that reach the model, and collects their text and media tokens."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.hidden_tokens = 0
        self._payload = ""

    def render_value(self, value: Any, name: str = "") -> Any:
        if name in VERBATIM_FIELDS:
            self.texts.append(value if isinstance(value, str) else _encode_json(value))
        elif isinstance(value, dict):
            return self._render_object(value)
        elif isinstance(value, list):
            items = [self.render_value(item) for item in value]
            return items[0] if name in ("content", "output") and [*map(type, items)] == [str] else items
        elif isinstance(value, str):
            return self._render_string(value, name)
        return value

    def _render_object(self, part: Json) -> Any:
        names = [name for name in sorted(part) if name not in _UNRENDERED_FIELDS and _is_significant(name, part[name])]
        if names in _TEXT_PART_FIELDS and get_string(part, "type") in _TEXT_TYPES:
            return self.render_value(part["text"])
        rendered = {name: self.render_value(part[name], name) for name in names}
        kind = get_media_kind(part)
        if kind == "image":
            self.hidden_tokens += IMAGE_TOKENS
        elif kind and get_string(part, "source.type") == "text":
            self.texts.append(self._payload)
        elif kind and get_string(part, "source.type") != "content":
            self.hidden_tokens += estimate_document_tokens(self._payload)
        return rendered

    def _render_string(self, text: str, name: str) -> str:
        if name in _PAYLOAD_FIELDS or (name.endswith("url") and text.startswith("data:")):
            self._payload = text
        elif name == "encrypted_content":
            self.hidden_tokens += len(text) // _CHARACTERS_PER_ENCRYPTED_TOKEN
        elif name not in _OPAQUE_FIELDS:
            self.texts.append(text)
            return text
        return f"#{compute_digest(text):016x}"


def _is_significant(name: str, value: Any) -> bool:
    """Return False for a null, an empty list or a flag that is off, which only some SDKs send."""
    return not (value is None or value == [] or (value is False and name in ("is_error", "thought", "defer_loading")))


def _iter_field_digests(tool: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, value in tool.items() if isinstance(tool, dict) else ():
        if name in ("function", "custom", "toolSpec") and not prefix:
            yield from _iter_field_digests(value, f"{name}.")
        else:
            yield prefix + name, compute_digest(_encode_json(value))


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _encode_sorted(rendered: Any) -> str:
    """Return JSON with sorted keys, including the JSON that tool arguments and results carry as a string."""
    if isinstance(rendered, str):
        parsed = _parse_embedded_json(rendered)
        return rendered if parsed is rendered else msgspec.json.encode(parsed, order="sorted").decode()
    return msgspec.json.encode(_parse_embedded_json(rendered), order="sorted").decode()


def _parse_embedded_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _parse_embedded_json(item) for name, item in value.items()}
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return msgspec.json.decode(value)
        except msgspec.DecodeError, RecursionError:
            pass
    return value
