"""Gemini's generateContent, which accepts every field in camelCase and in snake_case."""

import re
from typing import Any

from msgspec import Raw, Struct, field

from cachebill.core.prompt import Kind, Role
from cachebill.providers.fields import Json
from cachebill.providers.prompts.blocks import VERBATIM_FIELDS, build_tool_block
from cachebill.providers.prompts.bodies import NULL, Body, decode, decode_request, require_object, split_parts
from cachebill.providers.prompts.elements import ElementCache, RequestElement, get_role
from cachebill.providers.prompts.markers import CacheOptions, ParsedRequest, RequestContext

_BLOCK_KINDS: dict[str, Kind] = {"functionCall": "tool_use", "functionResponse": "tool_result", "thought": "thinking"}
_SNAKE_CASE_BOUNDARY = re.compile(r"_([a-z])")


class _Request(Struct):
    contents: Raw
    tools: Raw = NULL
    system_instruction: Raw = NULL
    camel_system: Raw = field(default=NULL, name="systemInstruction")
    cached_content: str | None = None
    camel_cached: str | None = field(default=None, name="cachedContent")


def matches_request(request: Json) -> bool:
    """Return whether a body has the fields of a generateContent request."""
    return isinstance(request.get("contents"), list | dict) or ("contents" in request and "model" in request)


def parse_request(body: Body, context: RequestContext, cache: ElementCache) -> ParsedRequest:
    """Return a generateContent request in render order: explicit cache, tools, system instruction, contents."""
    request = decode_request(body, _Request)
    cache_name = request.camel_cached or request.cached_content or ""
    is_list = memoryview(request.contents)[0] == ord("[")
    sections = [
        *cache.parse_settings({"cachedContent": cache_name}),
        cache.parse_value("tools", request.tools, _parse_tools),
        cache.parse_value("systemInstruction", request.camel_system, _parse_system),
        cache.parse_value("system_instruction", request.system_instruction, _parse_system),
        cache.parse_list(
            "contents", decode(request.contents, list[Raw]) if is_list else [request.contents], _parse_content
        ),
    ]
    options = CacheOptions(is_automatic=context.request_rules.caches_unmarked)
    return ParsedRequest(sections=sections, options=options, explicit_cache_name=cache_name)


def _parse_tools(tools: Any) -> RequestElement:
    element = RequestElement()
    for json_path, tool in split_parts(tools, ""):
        for name, value in tool.items():
            if name in ("functionDeclarations", "function_declarations"):
                for declaration_path, declaration in split_parts(value, f"{json_path}.{name}"):
                    element.add_block(declaration_path, build_tool_block(_to_camel_case(declaration)))
            elif value is not None:
                element.add_block(f"{json_path}.{name}", build_tool_block(_to_camel_case({name: value})))
    return element


def _parse_system(instruction: Any) -> RequestElement:
    return _parse_content(instruction, "system") if instruction else RequestElement()


def _parse_content(value: Any, role: Role = "") -> RequestElement:
    element = RequestElement()
    content = {"parts": value} if isinstance(value, str | list) else require_object(value, "each content")
    for json_path, part in split_parts(content.get("parts"), ".parts" if content is value else ""):
        fields = _to_camel_case(part)
        kind = next((kind for name, kind in _BLOCK_KINDS.items() if fields.get(name)), None)
        element.add_part(json_path, fields, role or get_role(content), kind)
    return element


def _to_camel_case(value: Any) -> Any:
    """Return `value` with the API's own fields in camelCase, and the user's JSON unchanged."""
    if not isinstance(value, dict):
        return list(map(_to_camel_case, value)) if isinstance(value, list) else value
    renamed = {_SNAKE_CASE_BOUNDARY.sub(lambda match: match[1].upper(), name): item for name, item in value.items()}
    return {name: item if name in VERBATIM_FIELDS else _to_camel_case(item) for name, item in renamed.items()}
