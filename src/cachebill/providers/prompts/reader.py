"""Detecting the API of a request body, and inserting its prompt into the prefix tree."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from cachebill.core.call import Api, Endpoint
from cachebill.core.json_paths import NO_JSON_PATHS
from cachebill.core.prompt import MAX_PROMPT_TOKENS, Prompt
from cachebill.core.tree import ROOT, PrefixTree
from cachebill.providers.fields import Json, get_objects, get_string
from cachebill.providers.prompts import anthropic, chat, converse, gemini, responses
from cachebill.providers.prompts.bodies import Body, MalformedRequestError, decode
from cachebill.providers.prompts.elements import ElementCache, Feature, Section
from cachebill.providers.prompts.markers import LocatedMarker, ParsedRequest, RequestContext, resolve_markers
from cachebill.rates.catalog import Catalog, load_catalog

_PARSERS: dict[Api, Callable[[Body, RequestContext, ElementCache], ParsedRequest]] = {
    "anthropic": anthropic.parse_request,
    "chat": chat.parse_request,
    "converse": converse.parse_request,
    "gemini": gemini.parse_request,
    "responses": responses.parse_request,
}
_MAX_TEXT_CHARACTERS = 64_000_000
_MAX_MEMOIZED_SECTIONS = 50_000
_MAX_NEW_ELEMENTS = 24
"""A section that adds more than this many elements to every earlier one is inserted from its start."""


class _SectionMemo:
    """The end of each recent section, so that a section which extends one is inserted from there."""

    def __init__(self) -> None:
        self._ends: dict[tuple[Hashable, int], int] = {}

    def find_end(
        self,
        hashes: list[bytes],
        start: int,
        get_context: Callable[[int], Hashable],
        extend: Callable[[int, int, int], int],
    ) -> int:
        """Return the end of the elements that have `hashes` and follow `start`.

        `get_context(count)` is whatever else the end of the first `count` elements depends on.
        `extend(end, count, new_count)` returns the end of the first `new_count`, given that of the first `count`.
        """
        view, keys, element_count = memoryview(b"".join(hashes)), [], len(hashes)
        if len(self._ends) >= _MAX_MEMOIZED_SECTIONS:
            self._ends.clear()
        for known_count in range(element_count, max(0, element_count - _MAX_NEW_ELEMENTS - 1), -1):
            keys.append((get_context(known_count), xxh3_64_intdigest(view, start)))
            if (end := self._ends.get(keys[-1])) is not None:
                break
            view = view[: len(view) - len(hashes[known_count - 1])]
        else:
            end, known_count = start, element_count - 1
            if known_count:
                # The next request may have the same history and another last message.
                end = self._ends[keys[1]] = extend(start, 0, known_count)
        if known_count < element_count:
            end = self._ends[keys[0]] = extend(end, known_count, element_count)
        return end


class PromptReader:
    """Reads request bodies into one tree. A message seen before is hashed, and never parsed again.

    Requests are interpreted by today's rules. Once `text_characters` of text have been kept, further blocks keep
    only their chunks.
    """

    def __init__(
        self, tree: PrefixTree, catalog: Catalog | None = None, text_characters: int = _MAX_TEXT_CHARACTERS
    ) -> None:
        self.tree = tree
        self._catalog = catalog or load_catalog()
        self._elements = ElementCache(tree.blocks, text_characters)
        self._contexts: dict[Endpoint, RequestContext] = {}
        self._end_nodes, self._json_paths_ids = _SectionMemo(), _SectionMemo()

    def read(self, body: Body, endpoint: Endpoint) -> Prompt:
        """Return the prompt of a request to `endpoint.api`, or to the API detected from `body` if that is empty.

        Raises `MalformedRequestError`, and nothing else, for a body that is no such request.
        """
        context = self._get_context(endpoint if endpoint.api else replace(endpoint, api=detect_api(body)))
        request = self._parse_request(body, context)
        node, json_paths_id, markers = ROOT, NO_JSON_PATHS, list[LocatedMarker]()
        for section in request.sections:
            if section.elements:
                if not context.cache_rules.keeps_thinking and Feature.THINKING in section.get_features():
                    section = anthropic.strip_earlier_thinking(section, self._elements)
                node, json_paths_id = self._add_blocks(node, section), self._add_json_paths(json_paths_id, section)
                markers += self._locate_markers(section, node)
        if self.tree.token_offsets[node] > MAX_PROMPT_TOKENS:
            raise MalformedRequestError(f"the request body has more than {MAX_PROMPT_TOKENS:,} tokens")
        options = request.options
        breakpoints, errors = resolve_markers(markers, options, node, context.request_rules)
        return Prompt(
            leaf=node,
            json_paths_id=json_paths_id,
            breakpoints=breakpoints,
            has_automatic_breakpoint=options.is_automatic,
            has_long_ttl=options.has_long_ttl,
            is_prewarm=request.is_prewarm,
            breakpoint_errors=errors,
            previous_response_id=request.previous_response_digest,
            explicit_cache=request.explicit_cache_name,
        )

    def _get_context(self, endpoint: Endpoint) -> RequestContext:
        if (context := self._contexts.get(endpoint)) is None:
            rules = self._catalog.get_request_rules(endpoint), self._catalog.get_cache_rules(endpoint, 0)
            context = self._contexts[endpoint] = RequestContext(endpoint, *rules)
        return context

    def _parse_request(self, body: Body, context: RequestContext) -> ParsedRequest:
        if not context.endpoint.api:
            raise MalformedRequestError("the request body has no `messages`, `input` or `contents`")
        try:
            return _PARSERS[context.endpoint.api](body, context, self._elements)
        except MalformedRequestError:
            raise
        except (ValueError, RecursionError) as error:
            raise MalformedRequestError(f"the request body cannot be read: {error}") from None

    def _add_blocks(self, parent: int, section: Section) -> int:
        """Return the node at which `section` ends, if it follows `parent`."""

        def extend(node: int, known_count: int, end_count: int) -> int:
            keys = array("Q", b"".join(block_keys[known_count:end_count]))
            return self.tree.add_keys(node, keys)[-1][-1] if keys else node

        block_keys = [element.block_keys for element in section.elements]
        return self._end_nodes.find_end(block_keys, parent, lambda _: 0, extend)

    def _add_json_paths(self, start_id: int, section: Section) -> int:
        """Return the id of the JSON paths `start_id` followed by those of `section`."""

        def get_context(known_count: int) -> Hashable:
            return hash((section.json_path, section.indexes and section.indexes[:known_count]))

        def extend(json_paths_id: int, known_count: int, end_count: int) -> int:
            for position, element in enumerate(section.elements[known_count:end_count], known_count):
                json_paths = map(section.get_json_path(position).__add__, element.json_paths)
                json_paths_id = self.tree.json_paths.extend(json_paths_id, json_paths)
            return json_paths_id

        hashes = [element.json_paths_hash for element in section.elements]
        return self._json_paths_ids.find_end(hashes, start_id, get_context, extend)

    def _locate_markers(self, section: Section, node: int) -> list[LocatedMarker]:
        """Return the markers of `section`, which ends at `node`. Most are near its end, so the search starts there."""
        located, elements, end = [], section.elements, len(section.elements)
        for position in [position for position, element in enumerate(elements) if element.markers][::-1]:
            element, later_elements = elements[position], elements[position + 1 : end]
            node = self.tree.find_ancestor(node, sum([len(later.blocks) for later in later_elements]))
            for marker in reversed(element.markers):
                marked_node = self.tree.find_ancestor(node, len(element.blocks) - marker.after)
                located.append(LocatedMarker(marker, marked_node, section.get_json_path(position) + marker.json_path))
            end = position + 1
        return located[::-1]


def detect_api(body: Body) -> Api:
    """Return the API for which `body` was written, or "" if it is not a request."""
    try:
        request = decode(body, dict[str, Any])
    except MalformedRequestError, RecursionError:
        return ""
    if gemini.matches_request(request):
        return "gemini"
    if isinstance(request.get("messages"), list):
        return _detect_messages_api(request)
    return "responses" if responses.matches_request(request) else ""


def _detect_messages_api(request: Json) -> Api:
    """Return which of the three APIs that have `messages` the request is for."""
    messages = get_objects(request["messages"])
    parts = [part for message in messages for part in get_objects(message.get("content"))]
    fields = {name for holder in (request, *get_objects(request.get("tools")), *messages, *parts) for name in holder}
    if fields & converse.DISTINCTIVE_FIELDS:
        return "converse"
    if fields & chat.DISTINCTIVE_FIELDS:
        return "chat"
    if converse.has_untyped_parts(parts):
        return "converse"
    if fields & anthropic.DISTINCTIVE_FIELDS:
        return "anthropic"
    # Anthropic takes its system prompt apart from the messages, and gateways put the vendor before a slash.
    model = get_string(request, "model").lower()
    starts_with_system = bool(messages) and get_string(messages[0], "role") in ("system", "developer")
    is_claude = ("claude" in model and "/" not in model) or (not model and "cache_control" in fields)
    return "anthropic" if is_claude and not starts_with_system else "chat"
