"""Bedrock's Converse API, where a marker is a `cachePoint` block that follows what it marks."""

from typing import Any

from msgspec import Raw, Struct, field

from cachebill.core.prompt import Kind
from cachebill.providers.fields import Json, get_path
from cachebill.providers.prompts.anthropic import get_thinking_settings
from cachebill.providers.prompts.bodies import NULL, Body, decode_request, require_object, split_parts
from cachebill.providers.prompts.elements import (
    ElementCache,
    Feature,
    RequestElement,
    get_role,
    omit_default,
    parse_system,
    parse_tool,
)
from cachebill.providers.prompts.markers import ParsedRequest, RequestContext, parse_top_level_marker

DISTINCTIVE_FIELDS = frozenset(
    {"modelId", "inferenceConfig", "toolConfig", "toolSpec", "cachePoint", "toolUse", "toolResult"}
)
"""Fields of the body, a tool, a message or a part that the other APIs with `messages` lack."""

_BLOCK_KINDS: dict[str, Kind] = {"toolUse": "tool_use", "toolResult": "tool_result", "reasoningContent": "thinking"}


class _ToolConfig(Struct, rename="camel"):
    tools: list[Raw] | None = None
    tool_choice: Any = None


class _Request(Struct, rename="camel"):
    messages: list[Raw]
    system: Raw = NULL
    tool_config: _ToolConfig | None = None
    output_config: Any = None
    additional_model_request_fields: Any = None
    cache_control: Any = field(default=None, name="cache_control")


def has_untyped_parts(parts: list[Json]) -> bool:
    """Return whether these content parts have no `type`, as only those of Converse do."""
    return bool(parts) and not any("type" in part for part in parts)


def parse_request(body: Body, context: RequestContext, cache: ElementCache) -> ParsedRequest:
    """Return a Converse request in render order: tools, system prompt, messages."""
    request, rules = decode_request(body, _Request), context.request_rules
    tool_config, model_fields = request.tool_config or _ToolConfig(), request.additional_model_request_fields
    messages = cache.parse_list("messages", request.messages, _parse_message)
    thinking, output_config = get_path(model_fields, "thinking"), get_path(model_fields, "output_config")
    message_settings = {
        "toolConfig.toolChoice": omit_default(tool_config.tool_choice, {"auto": {}}),
        **get_thinking_settings(thinking, output_config, rules.default_effort, "additionalModelRequestFields."),
        "outputConfig.effort": omit_default(get_path(request.output_config, "effort"), rules.default_effort),
        "images": Feature.IMAGE in messages.get_features() or None,
    }
    sections = [
        cache.parse_list("toolConfig.tools", tool_config.tools, parse_tool),
        *cache.parse_settings({"outputConfig.textFormat": get_path(request.output_config, "textFormat")}),
        cache.parse_value("system", request.system, parse_system),
        *cache.parse_settings(message_settings),
        messages,
    ]
    return ParsedRequest(sections=sections, options=parse_top_level_marker(request.cache_control, rules))


def _parse_message(value: Any) -> RequestElement:
    message, element = require_object(value, "each message"), RequestElement()
    for json_path, part in split_parts(message.get("content"), ".content"):
        if part.keys() == {"cachePoint"}:
            element.add_markers(json_path, part)
        else:
            kind = next((_BLOCK_KINDS[name] for name in part if name in _BLOCK_KINDS), None)
            element.add_part(json_path, part, get_role(message), kind)
    return element
