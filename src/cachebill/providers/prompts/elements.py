"""The elements of a request's lists, each parsed once however many requests repeat it."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntFlag, auto
from functools import reduce
from itertools import compress, count
from operator import not_, or_
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import decode as decode_json
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from cachebill.core.chunks import split_into_chunks
from cachebill.core.prompt import Block, Kind, Role
from cachebill.providers.body_scans import RawList
from cachebill.providers.fields import Json, get_objects, get_path, get_string
from cachebill.providers.prompts.blocks import (
    MARKER_FIELDS,
    as_message_start,
    build_part_block,
    build_setting_block,
    build_tool_block,
    get_media_kind,
)
from cachebill.providers.prompts.bodies import require_object, split_parts

ATTRIBUTION_PREFIX = "x-anthropic-billing-header"
"""Starts a system block that differs in each request, and that Anthropic excludes from the cached prefix."""
_MAX_CACHED_ELEMENTS = 200_000
_RAW_MARKER_FIELDS = (*MARKER_FIELDS, "cachePoint")
_PLAIN_TEXT_FIELDS = frozenset({"type", "text", "name", *MARKER_FIELDS})
"""A text part that has only these fields holds no nested part, image or citation."""
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Feature(IntFlag):
    """Content of an element that changes how the rest of the prompt is rendered."""

    NONE = 0
    IMAGE = auto()
    CITATIONS = auto()
    THINKING = auto()
    WEB_SEARCH = auto()


class RawMarker(Struct, frozen=True, gc=False):
    """A marker as it was written, whether or not the provider reads it."""

    field: str
    ttl: str
    after: int
    """The number of the element's blocks that precede it."""
    json_path: str
    unmarkable: str = ""
    """A description of its block, if that cannot carry a marker."""


class RequestElement(Struct, eq=False, gc=False):
    """A tool, a message or a system prompt. JSON paths are relative to the element's own."""

    blocks: list[Block] = []
    json_paths: list[str] = []
    markers: list[RawMarker] = []
    features: Feature = Feature.NONE
    block_keys: bytes = b""
    json_paths_hash: bytes = bytes(8)
    """Bytes, since those of a long list are joined several times faster than integers are packed."""
    without_thinking: RequestElement | None = None
    """Set when it is first needed."""

    def add_block(self, json_path: str, block: Block) -> None:
        block = as_message_start(block) if block.role and not self.blocks else block
        self.blocks.append(block)
        self.json_paths.append(json_path)
        self.json_paths_hash = xxh3_64_digest(self.json_paths_hash + json_path.encode())

    def add_part(self, json_path: str, part: Json, role: Role, kind: Kind | None = None) -> None:
        """Add a content part. A marker inside a tool result counts as one at its end."""
        block = build_part_block(part, role, kind)
        self.add_block(json_path, block)
        if kind == "thinking":
            self.features |= Feature.THINKING
        unmarkable = "a thinking block" if kind == "thinking" else "empty text" if block.text == "" else ""
        if part.keys() <= _PLAIN_TEXT_FIELDS and block.kind == "text":
            self.add_markers(json_path, part, unmarkable)
            return
        nested = part.get("content") or part.get("output") or get_path(part, "toolResult.content")
        for holder in (*get_objects(nested), part):
            self.add_markers(json_path, holder, unmarkable)
            if get_media_kind(holder) == "image":
                self.features |= Feature.IMAGE
            if get_path(holder, "citations.enabled"):
                self.features |= Feature.CITATIONS

    def add_markers(self, json_path: str, holder: Json, unmarkable: str = "") -> None:
        """Record the markers among the fields of `holder`, after the blocks added so far."""
        for field in _RAW_MARKER_FIELDS:
            if holder.get(field) is not None:
                self.markers.append(
                    RawMarker(field, get_string(holder[field], "ttl"), len(self.blocks), json_path, unmarkable)
                )


class Section(Struct, frozen=True):
    """Elements that are rendered consecutively."""

    json_path: str
    elements: Sequence[RequestElement]
    indexes: range | tuple[int, ...] | None = None
    """The index of each element in the request's list; None if `json_path` holds one element and no list."""

    def get_json_path(self, position: int) -> str:
        return self.json_path if self.indexes is None else f"{self.json_path}[{self.indexes[position]}]"

    def get_features(self) -> Feature:
        return reduce(or_, {element.features for element in self.elements} or [Feature.NONE])

    def select_elements(self, positions: Iterable[int]) -> Section:
        positions = list(positions)
        indexes = self.indexes and tuple(map(self.indexes.__getitem__, positions))
        return Section(self.json_path, [self.elements[position] for position in positions], indexes)


ElementParser = Callable[[Any], RequestElement]


class ElementCache:
    """Caches each element by the hash of its bytes, and keeps the text of blocks up to `text_characters`."""

    def __init__(self, blocks: dict[int, Block], text_characters: int) -> None:
        self._blocks = blocks
        self._remaining_characters = text_characters
        self._elements: dict[ElementParser, dict[int, RequestElement]] = defaultdict(dict)

    def parse_list(self, json_path: str, raws: Sequence[Raw] | None, parse: ElementParser) -> Section:
        """Return the section for a list in the request."""
        cached, raws = self._elements[parse], raws or ()
        if len(cached) > _MAX_CACHED_ELEMENTS:
            cached.clear()
        keys = raws.hashes if isinstance(raws, RawList) else [*map(xxh3_64_intdigest, raws)]
        elements: list[Any] = [*map(cached.get, keys)]
        for index in compress(count(), map(not_, elements)):
            key = keys[index]
            elements[index] = cached[key] = cached.get(key) or self.intern_blocks(parse(decode_json(raws[index])))
        return Section(json_path, elements, range(len(elements)))

    def parse_value(self, json_path: str, raw: Raw, parse: ElementParser) -> Section:
        return Section(json_path, self.parse_list(json_path, [raw], parse).elements)

    def parse_settings(self, values: dict[str, Any]) -> list[Section]:
        """Return a section for each setting that has a value. Callers pass None for a default."""
        return [
            self.parse_value(name, Raw(msgspec.json.encode([name, value])), _parse_setting)
            for name, value in values.items()
            if value is not None and value not in ("", {}, [])
        ]

    def intern_blocks(self, element: RequestElement) -> RequestElement:
        """Return `element`, which is complete, with its `block_keys` and the tree's own blocks."""
        element.blocks = [self._blocks.get(block.key) or self._register_block(block) for block in element.blocks]
        element.block_keys = array("Q", [block.key for block in element.blocks]).tobytes()
        return element

    def _register_block(self, block: Block) -> Block:
        if block.text and block.kind != "setting" and len(block.text) > self._remaining_characters:
            block.chunks, block.text = split_into_chunks(block.text), None
        self._remaining_characters -= len(block.text or "")
        self._blocks[block.key] = block
        return block


def omit_default(value: Any, *defaults: Any) -> Any:
    """Return `value`, or None if it is one of `defaults`."""
    return None if value in defaults else value


def get_role(message: Json) -> Role:
    return _ROLES.get(get_string(message, "role"), "user")


def parse_tool(value: Any) -> RequestElement:
    """Return the element of a tool. A deferred tool has no block, since it is not in the prefix."""
    tool, element = require_object(value, "each tool"), RequestElement()
    deferred = tool.get("defer_loading") or get_path(tool, "function.defer_loading")
    if not deferred and "cachePoint" not in tool:
        element.add_block("", build_tool_block(tool))
    if get_string(tool, "type").startswith("web_search"):
        element.features = Feature.WEB_SEARCH
    for holder in get_objects([tool, tool.get("function")]):
        element.add_markers("", holder, "a deferred tool" if deferred else "")
    return element


def parse_system(content: Any) -> RequestElement:
    element = RequestElement()
    for json_path, part in split_parts(content, ""):
        if "cachePoint" in part and "text" not in part:
            element.add_markers(json_path, part)
        elif not _is_attribution(part):
            element.add_part(json_path, part, "system")
    return element


def _is_attribution(part: Json) -> bool:
    text = get_string(part, "text")
    return text.startswith(ATTRIBUTION_PREFIX) and "\n" not in text.rstrip()


def _parse_setting(pair: Any) -> RequestElement:
    element = RequestElement()
    element.add_block("", build_setting_block(*pair))
    return element
