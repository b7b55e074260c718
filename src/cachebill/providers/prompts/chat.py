"""OpenAI's Chat Completions API, and the providers and gateways that are compatible with it."""

from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from cachebill.core.prompt import BreakpointError
from cachebill.providers.fields import get_path, get_string
from cachebill.providers.prompts.anthropic import get_thinking_settings
from cachebill.providers.prompts.bodies import Body, decode_request, require_object, split_parts
from cachebill.providers.prompts.elements import (
    ElementCache,
    Feature,
    RequestElement,
    Section,
    get_role,
    omit_default,
    parse_tool,
)
from cachebill.providers.prompts.markers import ParsedRequest, RequestContext
from cachebill.providers.prompts.responses import OpenAIRequest, parse_cache_options
from cachebill.rates.rules import MarkerField

DISTINCTIVE_FIELDS = frozenset(
    {"tool_calls", "tool_call_id", "function", "image_url", "max_completion_tokens", "prompt_cache_options"}
)
"""Fields of the body, a tool, a message or a part that the other APIs with `messages` lack."""

_PREWARM_ERROR = BreakpointError(
    "prompt_cache_options.prewarm", "prewarm exists only in the Responses API", is_refused=True
)


class _Request(OpenAIRequest, kw_only=True):
    messages: list[Raw]
    functions: list[Raw] | None = None
    tool_choice: Any = None
    reasoning_effort: Any = None
    thinking: Any = None
    verbosity: Any = None
    response_format: Any = None


def parse_request(body: Body, context: RequestContext, cache: ElementCache) -> ParsedRequest:
    """Return a Chat request in the render order of the model that serves it."""
    request, rules = decode_request(body, _Request), context.request_rules
    tools = [
        cache.parse_list("tools", request.tools, parse_tool),
        cache.parse_list("functions", request.functions, parse_tool),
    ]
    messages = cache.parse_list("messages", request.messages, _parse_message)
    options = parse_cache_options(request, context)
    if rules.marker_field is MarkerField.PROMPT_CACHE_BREAKPOINT and get_path(request.prompt_cache_options, "prewarm"):
        options = replace(options, errors=(*options.errors, _PREWARM_ERROR))
    if rules.anthropic_order:
        return ParsedRequest(sections=[*tools, *_order_for_anthropic(request, messages, cache)], options=options)
    settings = {
        "reasoning_effort": omit_default(request.reasoning_effort, rules.default_effort),
        "reasoning.effort": omit_default(get_path(request.reasoning, "effort"), rules.default_effort),
        "verbosity": omit_default(request.verbosity, "medium"),
        "response_format": omit_default(request.response_format, {"type": "text"}),
        "parallel_tool_calls": omit_default(request.parallel_tool_calls, True),
    }
    return ParsedRequest(sections=[*cache.parse_settings(settings), *tools, messages], options=options)


def _order_for_anthropic(request: _Request, messages: Section, cache: ElementCache) -> list[Section]:
    """Return the sections after the tools. A gateway converts the leading system messages to Anthropic's `system`."""
    message_count = len(messages.elements)
    turns = (index for index, element in enumerate(messages.elements) if not _is_system_message(element))
    first_turn = next(turns, message_count)
    message_settings = {
        "tool_choice": omit_default(request.tool_choice, "auto"),
        "parallel_tool_calls": omit_default(request.parallel_tool_calls, True),
        # A gateway enables thinking for any effort, so naming the model's default is a change too.
        "reasoning": request.reasoning,
        "reasoning_effort": request.reasoning_effort,
        **get_thinking_settings(request.thinking, None, ""),
        "images": Feature.IMAGE in messages.get_features() or None,
    }
    return [
        *cache.parse_settings({"response_format": omit_default(request.response_format, {"type": "text"})}),
        messages.select_elements(range(first_turn)),
        *cache.parse_settings(message_settings),
        messages.select_elements(range(first_turn, message_count)),
    ]


def _is_system_message(element: RequestElement) -> bool:
    return all(block.role == "system" for block in element.blocks)


def _parse_message(value: Any) -> RequestElement:
    message, element = require_object(value, "each message"), RequestElement()
    role = get_role(message)
    if role == "tool":
        result = {name: message.get(name) for name in ("tool_call_id", "content")}
        element.add_part(".content", result, role, "tool_result")
    else:
        for name in ("reasoning_content", "reasoning"):
            if reasoning := get_string(message, name):
                element.add_part(f".{name}", {"text": reasoning}, role, "thinking")
        for json_path, part in split_parts(message.get("content"), ".content"):
            element.add_part(json_path, part if element.blocks else part | {"name": message.get("name")}, role)
        for name in ("tool_calls", "function_call"):
            for json_path, call in split_parts(message.get(name), f".{name}"):
                element.add_part(json_path, call | {"index": None}, role, "tool_use")
    element.add_markers("", message)
    return element
