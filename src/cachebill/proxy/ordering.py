"""A stable order for tools and JSON keys. A client that is already stable is not changed."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from cachebill.providers.fields import Json, get_objects
from cachebill.providers.prompts.blocks import MARKER_FIELDS
from cachebill.proxy.lru import LruCache
from cachebill.proxy.parsing import LivePrompt, decode_request

_MAX_TOOL_BYTES = 16_000_000
_TOOL_OVERHEAD_BYTES = 1000
_MAX_DIGESTS = 10_000
_CHECKED_TOOL_CALL_COUNT = 4


class _Tool(NamedTuple):
    position: int
    """The index in `tools`."""
    digest: int
    """It ignores markers and the order of keys."""
    encoded: bytes


class OrderNormalizer:
    """Restores the order in which each set of tools, and the keys of their schemas, were first sent."""

    def __init__(self) -> None:
        self._tool_lists = LruCache[Hashable, list[_Tool]](
            _MAX_TOOL_BYTES,
            lambda tools: sum(len(tool.encoded) for tool in tools) + _TOOL_OVERHEAD_BYTES * (len(tools) + 1),
        )
        """By the bytes of a request's `tools`, their list; and by a set of tools, the list that was sent first."""
        self._first_tool_calls = LruCache[Hashable, int](_MAX_DIGESTS)

    def normalize_body(self, live: LivePrompt, raw_tools: Raw, route_key: Hashable, *, sorts_arguments: bool) -> bytes:
        """Return the body in a stable order. `sorts_arguments` also sorts the keys of earlier tool calls."""
        get_tools = self._tool_lists.get_or_create
        tools = get_tools((route_key, xxh3_64_intdigest(raw_tools)), lambda: _list_tools(live, raw_tools))
        tool_set = route_key, "set", hash(tuple(sorted(tool.digest for tool in tools)))
        first_tools = get_tools(tool_set, lambda: tools)
        if tools == first_tools and not sorts_arguments:
            return live.body
        request = decode_request(live.body)
        original = msgspec.json.encode(request)
        if tools != first_tools:
            _restore_tool_order(request["tools"], tools, first_tools)
        if sorts_arguments:
            _sort_arguments(request)
        return live.body if (body := msgspec.json.encode(request)) == original else body

    def has_reordered_arguments(self, live: LivePrompt, route_key: Hashable) -> bool:
        """Return whether one of the latest tool calls was sent before with its keys in another order."""
        tool_calls = [block for block in live.blocks if block.kind == "tool_use"][-_CHECKED_TOOL_CALL_COUNT:]
        first_contents = [
            self._first_tool_calls.get_or_create((route_key, block.unordered), block.content.__int__)
            for block in tool_calls
        ]
        return first_contents != [block.content for block in tool_calls]


def _list_tools(live: LivePrompt, raw_tools: Raw) -> list[_Tool]:
    """Return the `tools` that are part of the prefix, in request order. A deferred tool is not."""
    digests = {
        int(json_path.removeprefix("tools[").partition("]")[0]): live.tree.get_block(node).unordered
        for node, json_path in live.tree.iter_json_paths(live.prompt)
        if json_path.startswith("tools[")
    }
    definitions = msgspec.json.decode(raw_tools, type=list[Raw]) if digests else ()
    return [_Tool(index, digests[index], bytes(raw)) for index, raw in enumerate(definitions) if index in digests]


def _restore_tool_order(definitions: list[Json], tools: Sequence[_Tool], first_tools: Sequence[_Tool]) -> None:
    """Reorder `definitions` in place. A marker keeps its index, so that it still covers the same number of tools."""
    markers, equivalents = [], defaultdict(list)
    for tool in tools:
        definition = definitions[tool.position]
        markers.append({field: definition[field] for field in MARKER_FIELDS if field in definition})
        equivalents[tool.digest].append(definition)
    for tool, marker, first in zip(tools, markers, first_tools, strict=True):
        definition = equivalents[first.digest].pop(0)
        unmarked = {key: value for key, value in definition.items() if key not in MARKER_FIELDS}
        definitions[tool.position] = _order_keys(unmarked | marker, decode_request(first.encoded))


def _order_keys(value: Any, template: Any) -> Any:
    """Return a value equal to `value`, with the keys of each object in the order that they have in `template`."""
    if isinstance(value, dict) and isinstance(template, dict):
        return {key: _order_keys(value[key], template.get(key)) for key in template | value if key in value}
    if isinstance(value, list) and isinstance(template, list) and len(value) == len(template):
        return list(map(_order_keys, value, template))
    return value


def _sort_arguments(request: Json) -> None:
    """Sort, in place, the keys of each `tool_use` input. The other APIs send arguments as text."""
    for message in get_objects(request.get("messages")):
        for part in get_objects(message.get("content")):
            if part.get("type") == "tool_use" and "input" in part:
                part["input"] = msgspec.Raw(msgspec.json.encode(part["input"], order="sorted"))
