"""A gateway's copy of a request, which is used only if it is still what was sent."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from cachebill.core.call import Api, Call
from cachebill.core.symbols import opaque
from cachebill.logs.exchanges import apply_request
from cachebill.logs.labels import Fields
from cachebill.logs.reader import ParseContext
from cachebill.logs.records.cells import to_text
from cachebill.logs.records.nesting import get_object, parse_objects

_ALTERED_BODIES = "Some logged bodies are truncated or have had their keys sorted, so only their usage is used."
_TRUNCATION_MARKER = re.compile(
    rb"litellm_truncated|truncated by litellm|redacted-by-litellm|base64_data truncated|helicone-asset|heliconeMessage"
    rb'|\.\.\. ?[\[(]truncated[^"]{0,40}"'
)
_SORT_KEYS: tuple[Callable[[str], Any], ...] = (str, lambda name: (len(name), name))
"""By name, and by length as PostgreSQL's jsonb sorts."""
_RATE_SETTINGS = {"service_tier": "tier", "speed": "speed", "inference_geo": "region"}
_MIN_KEYS_TO_DETECT_SORTING = 4


def apply_logged_request(
    context: ParseContext, call: Call, body: dict[str, Any], unknown_ttl_tokens: int, api: Api = ""
) -> None:
    """Add the request `body` to `call`. Its breakpoints give the TTL of `unknown_ttl_tokens` written tokens."""
    is_needed = body and (context.settings.reads_prompts or unknown_ttl_tokens)
    request = _encode_unaltered_body(body) if is_needed else None
    if is_needed and not request:
        context.notices.add(_ALTERED_BODIES)
    if request and api:
        call.endpoint = replace(call.endpoint, api=api)
    if request or unknown_ttl_tokens:
        apply_request(context, call, request, unknown_ttl_tokens)
    call.request_digest = 0  # A copy need not match another logger's, and must not prevent the two from being merged.


def find_rate_settings(*holders: object) -> Fields:
    """Return the `tier`, `speed` and `region` fields from the first of `holders`, objects or JSON, that has each."""
    fields: Fields = {}
    for holder in map(get_object, filter(None, holders)):
        for key, field in _RATE_SETTINGS.items():
            if value := to_text(holder.get(key)):
                fields.setdefault(field, value)
    return fields


@opaque
def _encode_unaltered_body(body: dict[str, Any]) -> bytes | None:
    request = msgspec.json.encode(body)
    may_have_marker = b"truncated" in request or b"litellm" in request or b"helicone" in request  # The search is slow.
    return None if (may_have_marker and _TRUNCATION_MARKER.search(request)) or _has_sorted_keys(body) else request


def _has_sorted_keys(body: dict[str, Any]) -> bool:
    parts = [body, *parse_objects(body.get("messages")), *parse_objects(body.get("tools"))]
    return len(body) >= _MIN_KEYS_TO_DETECT_SORTING and any(
        all(list(part) == sorted(part, key=sort_key) for part in parts) for sort_key in _SORT_KEYS
    )
