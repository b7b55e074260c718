"""Anthropic's Messages API: direct, on Bedrock and on Vertex."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from cachebill.core.call import compute_digest
from cachebill.core.prompt import BreakpointError, Kind
from cachebill.providers.fields import Json, get_path, get_string
from cachebill.providers.prompts.bodies import NULL, Body, decode_request, require_object, split_parts
from cachebill.providers.prompts.elements import (
    ElementCache,
    Feature,
    RequestElement,
    Section,
    get_role,
    omit_default,
    parse_system,
    parse_tool,
)
from cachebill.providers.prompts.markers import ParsedRequest, RequestContext, parse_top_level_marker

DISTINCTIVE_FIELDS = frozenset({"system", "anthropic_version", "input_schema", "tool_use_id", "source"})
"""Fields of the body, a tool, a message or a part that Chat lacks."""


class _Request(Struct):
    messages: list[Raw]
    system: Raw = NULL
    tools: list[Raw] | None = None
    mcp_servers: list[Json] | None = None
    cache_control: Json | None = None
    tool_choice: Any = None
    thinking: Json | None = None
    output_config: Any = None
    output_format: Any = None
    speed: Any = None
    thread: Any = None
    max_tokens: Any = None
    stream: Any = None


def parse_request(body: Body, context: RequestContext, cache: ElementCache) -> ParsedRequest:
    """Return a Messages request in render order: tools, system prompt, messages."""
    request, rules = decode_request(body, _Request), context.request_rules
    tools = cache.parse_list("tools", request.tools, parse_tool)
    messages = cache.parse_list("messages", request.messages, _parse_message)
    features = messages.get_features()
    # Enabling or disabling web search rewrites the system prompt, and leaves the other tools cached.
    search_indexes = [index for index, tool in enumerate(tools.elements) if tool.features is Feature.WEB_SEARCH]
    other_indexes = (index for index in range(len(tools.elements)) if index not in search_indexes)
    system_settings = {
        "speed": omit_default(request.speed, "standard"),
        "citations": Feature.CITATIONS in features or None,
        "output_config.format": get_path(request.output_config, "format") or request.output_format,
    }
    default_tool_choices = {"type": "auto"}, {"type": "auto", "disable_parallel_tool_use": False}
    message_settings = {
        "tool_choice": omit_default(request.tool_choice, *default_tool_choices),
        **get_thinking_settings(request.thinking, request.output_config, rules.default_effort),
        "images": Feature.IMAGE in features or None,
    }
    servers = [server | {"authorization_token": None} for server in request.mcp_servers or ()]
    options = parse_top_level_marker(request.cache_control, rules)
    is_prewarm = request.max_tokens == 0 and bool(rules.marker_field)
    if is_prewarm:
        options = replace(options, errors=(*options.errors, *_validate_prewarm(request, context.endpoint.tier)))
    return ParsedRequest(
        sections=[
            tools.select_elements(other_indexes) if search_indexes else tools,
            *cache.parse_settings({"mcp_servers": servers}),
            tools.select_elements(search_indexes),
            *cache.parse_settings(system_settings),
            cache.parse_value("system", request.system, parse_system),
            *cache.parse_settings(message_settings),
            messages,
        ],
        options=options,
        is_prewarm=is_prewarm,
        previous_response_digest=compute_digest(get_string(request.thread, "previous_message_id")),
    )


def get_thinking_settings(thinking: Any, output_config: Any, default_effort: str, prefix: str = "") -> dict[str, Any]:
    """Return the thinking settings that are part of the prefix, by JSON path. `thinking.display` is not one."""
    config = thinking | {"display": None} if isinstance(thinking, dict) else thinking
    return {
        f"{prefix}thinking": None if get_string(thinking, "type") == "disabled" else config,
        f"{prefix}output_config.effort": omit_default(get_path(output_config, "effort"), default_effort),
    }


def strip_earlier_thinking(messages: Section, cache: ElementCache) -> Section:
    """Return `messages` without the thinking blocks before the last user turn that is not only tool results."""
    elements = messages.elements
    user_turns = (
        index
        for index in reversed(range(len(elements)))
        if any(block.role == "user" for block in elements[index].blocks)
    )
    last_turn = next(user_turns, 0)
    earlier = [
        element.without_thinking or _strip_thinking(element, cache) if Feature.THINKING in element.features else element
        for element in elements[:last_turn]
    ]
    return replace(messages, elements=[*earlier, *elements[last_turn:]])


def _strip_thinking(element: RequestElement, cache: ElementCache) -> RequestElement:
    stripped = element.without_thinking = RequestElement()
    for block, json_path in zip(element.blocks, element.json_paths, strict=True):
        if block.kind != "thinking":
            stripped.add_block(json_path, block)
    stripped.markers = [
        replace(marker, after=sum(block.kind != "thinking" for block in element.blocks[: marker.after]))
        for marker in element.markers
    ]
    return cache.intern_blocks(stripped)


def _parse_message(value: Any) -> RequestElement:
    message, element = require_object(value, "each message"), RequestElement()
    role = get_role(message)
    # A system message changes the effort from its own position on, so the prefix before it stays cached.
    if effort := get_path(message, "output_config.effort"):
        element.add_part(".output_config.effort", {"effort": effort}, role, "other")
    for json_path, part in split_parts(message.get("content"), ".content"):
        element.add_part(json_path, part, role, _get_block_kind(get_string(part, "type")))
    return element


def _get_block_kind(part_type: str) -> Kind | None:
    if part_type.endswith("thinking"):
        return "thinking"
    return "tool_use" if part_type.endswith("tool_use") else "tool_result" if part_type == "tool_result" else None


def _validate_prewarm(request: _Request, tier: str) -> Iterator[BreakpointError]:
    conflicts = {
        "streaming": request.stream,
        "thinking enabled": get_string(request.thinking, "type") == "enabled",
        "an output format": get_path(request.output_config, "format"),
        "a forced tool_choice": get_string(request.tool_choice, "type") in ("any", "tool"),
        "batch processing": tier == "batch",
    }
    for conflict in filter(conflicts.get, conflicts):
        yield BreakpointError(
            "max_tokens", f"a prewarm (max_tokens 0) cannot be combined with {conflict}", is_refused=True
        )
