"""OpenAI's Responses API, and the cache options that Chat shares with it."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from cachebill.core.call import compute_digest
from cachebill.providers.fields import Json, get_path, get_string
from cachebill.providers.prompts.bodies import NULL, Body, decode_request, require_object, split_parts
from cachebill.providers.prompts.elements import (
    ElementCache,
    RequestElement,
    get_role,
    omit_default,
    parse_system,
    parse_tool,
)
from cachebill.providers.prompts.markers import (
    LONG_TTLS,
    CacheOptions,
    ParsedRequest,
    RequestContext,
    parse_top_level_marker,
    validate_ttl,
)
from cachebill.rates.rules import MarkerField


class OpenAIRequest(Struct):
    """The fields that Chat and Responses share."""

    tools: list[Raw] | None = None
    parallel_tool_calls: Any = None
    reasoning: Any = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: Any = None
    cache_control: Json | None = None


class _Request(OpenAIRequest):
    input: str | list[Raw] | None = None
    instructions: Raw = NULL
    prompt: Json | None = None
    text: Any = None
    image: Any = None
    context_management: Any = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None


def matches_request(request: Json) -> bool:
    """Return whether a body with no `messages` has the fields of a Responses request."""
    return bool(
        request.keys() & {"input", "previous_response_id"} and request.keys() & {"model", "instructions", "tools"}
    )


def parse_request(body: Body, context: RequestContext, cache: ElementCache) -> ParsedRequest:
    """Return a Responses request in render order: settings, tools, instructions, input."""
    request = decode_request(body, _Request)
    settings = {
        "reasoning.effort": omit_default(get_path(request.reasoning, "effort"), context.request_rules.default_effort),
        "text.verbosity": omit_default(get_path(request.text, "verbosity"), "medium"),
        "text.format": omit_default(get_path(request.text, "format"), {"type": "text"}),
        "parallel_tool_calls": omit_default(request.parallel_tool_calls, True),
        "context_management": request.context_management,
        "image.context_compression": omit_default(get_path(request.image, "context_compression"), "auto"),
    }
    if isinstance(request.input, str):
        history = cache.parse_value("input", Raw(msgspec.json.encode(request.input)), _parse_input_item)
    else:
        history = cache.parse_list("input", request.input, _parse_input_item)
    instructions = cache.parse_value("instructions", request.instructions, parse_system)
    # A stored conversation is history that the body does not show, like a previous response that is not in the log.
    conversation_id = (
        request.conversation if isinstance(request.conversation, str) else get_string(request.conversation, "id")
    )
    return ParsedRequest(
        sections=[
            *cache.parse_settings(settings),
            cache.parse_list("tools", request.tools, parse_tool),
            *cache.parse_settings({"prompt": request.prompt}),
            # Instructions that are not cached go last, after every breakpoint.
            *((instructions, history) if context.cache_rules.caches_instructions else (history, instructions)),
        ],
        options=parse_cache_options(request, context),
        is_prewarm=bool(get_path(request.prompt_cache_options, "prewarm")),
        previous_response_digest=compute_digest(request.previous_response_id or conversation_id),
    )


def parse_cache_options(request: OpenAIRequest, context: RequestContext) -> CacheOptions:
    """Return what the top-level fields of a Chat or Responses request ask of the cache."""
    rules = context.request_rules
    options = parse_top_level_marker(request.cache_control, rules)
    if rules.marker_field is not MarkerField.PROMPT_CACHE_BREAKPOINT:
        return options
    ttl = get_string(request.prompt_cache_options, "ttl")
    ttl_errors = validate_ttl(ttl, "prompt_cache_options.ttl", rules)
    # From GPT-5.6 on, `24h` retention is only an upper limit, and does not select the long TTL.
    uses_retention = not ttl and context.cache_rules.ttl_field == "prompt_cache_retention"
    return CacheOptions(
        is_automatic=options.is_automatic and get_string(request.prompt_cache_options, "mode") != "explicit",
        has_long_ttl=request.prompt_cache_retention == "24h" if uses_retention else ttl in LONG_TTLS and not ttl_errors,
        errors=(*ttl_errors, *options.errors),
    )


def _parse_input_item(value: Any) -> RequestElement:
    element = RequestElement()
    if isinstance(value, str):
        element.add_part("", {"text": value}, "user")
        return element
    item = require_object(value, "each input item")
    item_type = get_string(item, "type") or ("message" if "content" in item else "item_reference")
    if item_type == "message":
        for json_path, part in split_parts(item.get("content"), ".content"):
            element.add_part(json_path, part, get_role(item))
        element.add_markers("", item)
        return element
    # An id is not rendered, but it alone distinguishes the items whose content the server stores.
    is_reference = item_type == "item_reference" or (item_type == "reasoning" and not item.get("encrypted_content"))
    item = item | {"status": None} | ({} if is_reference else {"id": None})
    if item_type.endswith("_output"):
        element.add_part("", item, "tool", "tool_result")
    elif item_type.endswith("_call"):
        element.add_part("", item, "assistant", "tool_use")
    else:
        element.add_part("", item, "assistant", "thinking" if item_type == "reasoning" else "other")
    return element
