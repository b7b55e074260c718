"""The exchange log: a request, its response or both on each line.

A bare response, request or framework result is read too, as are bodies inside HTTP envelopes.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from cachebill.core.call import Call, Labels, compute_digest
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant, opaque, replace_fields
from cachebill.logs.exchanges import build_exchange_call, encode_json, get_first_string
from cachebill.logs.http import HttpExchange, parse_http_exchange
from cachebill.logs.labels import build_labels, names_end_user
from cachebill.logs.reader import Reader
from cachebill.logs.rows import parse_object
from cachebill.logs.specialization import specialize
from cachebill.providers.events import USAGE_KEYS
from cachebill.providers.response import is_openrouter_response
from cachebill.providers.routing import normalize_tier
from cachebill.providers.usage.counts import parse_counts
from cachebill.providers.usage.spellings import is_unbilled
from cachebill.rates.schema import SERVICE_TIERS

_RESPONSE_KEYS = ("choices", "candidates", "stop_reason", "stopReason", "response_metadata")
_CALL_KEYS = frozenset(("model", "modelVersion", "error", "lc", *USAGE_KEYS, *_RESPONSE_KEYS))
_PROMPT_KEYS = ("messages", "contents")
_MAX_DURATION_SECONDS = 30 * 86400
_Seconds = Annotated[float, Meta(ge=0, le=_MAX_DURATION_SECONDS)]


class _Line(Struct, gc=False):
    request: Raw = Raw()
    response: Any = None
    usage: Raw = Raw()
    model: Any = None
    timestamp: Any = None
    url: str | None = None
    provider: Any = None
    headers: Any = None
    session: Any = None
    account: Any = None
    duration: Any = None
    tags: Any = None
    base_url: Any = None
    api_base: Any = None
    modelId: Any = None  # noqa: N815
    model_id: Any = None
    model_name: Any = None
    service_tier: Any = None
    tier: Any = None
    batch: Any = None
    speed: Any = None
    inference_geo: Any = None
    cache_ttl: Any = None
    cached_tokens: Any = None
    cache_read_tokens: Any = None
    cache_read_input_tokens: Any = None
    cache_write_tokens: Any = None
    cache_creation_tokens: Any = None
    cache_creation_input_tokens: Any = None


class _HttpRequest(Struct, gc=False):
    """The envelope in which interceptors such as claude-trace store a request."""

    url: str
    method: str = "POST"
    headers: dict[str, Any] | None = None
    body: Raw = Raw()
    timestamp: Any = None
    messages: None = None
    input: None = None
    contents: None = None
    """These three reject a bare body at the start of its prompt, and not after a scan of all of it."""


_LINE_DECODER = msgspec.json.Decoder(_Line)
_HTTP_REQUEST_DECODER = msgspec.json.Decoder(_HttpRequest)
_parse_object = opaque(parse_object)
_convert = opaque(msgspec.convert)
_decode_json = opaque(msgspec.json.decode)


class ExchangeReader(Reader):
    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        bodies = row.get("request"), row.get("response")
        if any(isinstance(body, dict) for body in bodies):
            return True
        has_text_body = any(
            isinstance(body, str) and body.lstrip().startswith(("{", "data:", "event:", ":")) for body in bodies
        )
        has_events = isinstance(bodies[1], list) and any(isinstance(event, dict) for event in bodies[1])
        return has_text_body or has_events or _is_response(row) or _is_request(row)

    def read(self, row: bytes) -> Iterable[Call]:
        line = _LINE_DECODER.decode(row)
        # Reading a prompt cannot be compiled, so sampling such a line would only waste time.
        has_prompt = line.request and self.context.settings.reads_prompts
        return self._read_line(line, row) if has_prompt else self._read_compiled_line(line, row)

    def _read_line(self, line: _Line, row: bytes) -> Iterable[Call]:
        request, response = _unquote_body(line.request) if line.request else None, line.response
        url_or_provider = line.url or get_first_string(line.base_url, line.api_base, line.provider)
        lacks_response = not response or (isinstance(response, dict) and _CALL_KEYS.isdisjoint(response))
        if lacks_response and request and (http_request := _parse_http_request(request)):
            return parse_http_exchange(self.context, _build_http_exchange(http_request, line), _parse_labels(line))
        if lacks_response and request and response and (body := response.get("body")) and isinstance(body, dict | str):
            response = body
        elif lacks_response and (line.usage or not request):
            fields = _parse_object(row)
            if _is_response(fields):
                response = _move_counts_into_usage(fields)
                if is_openrouter_response(fields):
                    url_or_provider = line.url or ""  # Its `provider` is the upstream host.
            elif response and not request:
                raise BadRowError("expected a model or a usage in the response, but it has neither")
            elif _is_request(fields):
                request = row
            elif not request:
                raise BadRowError("expected a request, a response or a usage, but the row has none")
        if line.usage or line.speed or line.inference_geo or line.cache_ttl:
            response = _complete_usage(response, line)
        call = build_exchange_call(
            self.context,
            request,
            response,
            url_or_provider=url_or_provider,
            model=get_first_string(line.model, line.modelId, line.model_id, line.model_name),
            tier=_parse_tier(line) if line.service_tier or line.tier or line.batch else "",
            time=line.timestamp,
            duration=self._parse_duration(line.duration) if line.duration else 0.0,
            labels=_parse_labels(line),
            headers=line.headers if isinstance(line.headers, dict) else None,
        )
        if not lacks_response and _has_cache_counts(line) and call.usage.prompt == call.usage.uncached > 0:
            self.context.report_gap("the cache counts beside `response`", "Move them into the response's `usage`.")
        if isinstance(response, dict) and isinstance(row_id := response.get("id"), str) and row_id.isdecimal():
            call.response_id = _digest_counter(row_id, call.time)
        return (call,)

    _read_compiled_line = specialize(_read_line)

    def _parse_duration(self, duration: object) -> float:
        try:
            return _convert(duration, _Seconds, strict=False)
        except msgspec.ValidationError:
            self.context.report_problem(
                f"expected a duration in seconds, but found {str(duration)[:40]!r}; it is ignored"
            )
            return 0.0


@opaque
def _digest_counter(row_id: str, time: float) -> int:
    """Return the digest of an id that is a counter, which another file starts again."""
    return compute_digest(f"{row_id}@{time}" if time else row_id)


@opaque
def _unquote_body(body: Raw) -> bytes | Raw | None:
    """Return the JSON text of a body, which a logger may have stored as a string."""
    if not body or body == Raw(b"null"):
        return None
    return msgspec.json.decode(body, type=str).encode() if memoryview(body)[0] == ord('"') else body


def _parse_http_request(request: bytes | Raw) -> _HttpRequest | None:
    try:
        return _HTTP_REQUEST_DECODER.decode(request)
    except msgspec.DecodeError:
        return None


def _build_http_exchange(request: _HttpRequest, line: _Line) -> HttpExchange:
    response = line.response if isinstance(line.response, dict) else {}
    start, end, headers = request.timestamp, response.get("timestamp"), response.get("headers")
    duration = end - start if isinstance(start, int | float) and isinstance(end, int | float) else 0.0
    return HttpExchange(
        method=request.method,
        url=request.url,
        request_headers=request.headers or {},
        request_body=_unquote_body(request.body) or b"",
        status=str(response.get("status_code") or response.get("status") or ""),
        response_headers=headers if isinstance(headers, dict) else {},
        response_body=response.get("body") or response.get("body_raw"),
        time=start or line.timestamp,
        duration=duration if 0 < duration < _MAX_DURATION_SECONDS else 0.0,
    )


def _is_response(row: dict[str, Any]) -> bool:
    if "lc" in row and isinstance(row.get("kwargs"), dict):
        row = row["kwargs"]
    return any(isinstance(row.get(name), dict) for name in USAGE_KEYS) or any(name in row for name in _RESPONSE_KEYS)


def _is_request(row: dict[str, Any]) -> bool:
    return any(isinstance(row.get(name), list) for name in _PROMPT_KEYS) or ("model" in row and "input" in row)


def _parse_tier(line: _Line) -> str:
    """Return the tier that the line gives beside its response. A `tier` of another kind, such as a plan, is ignored."""
    if line.batch is True:
        return "batch"
    tier = normalize_tier(get_constant(get_first_string(line.service_tier, line.tier)))
    return tier if line.service_tier or tier in SERVICE_TIERS else ""


def _complete_usage(response: Any, line: _Line) -> Any:
    """Return `response` with the usage and the rate settings that the line gives beside it, where it has none."""
    if not isinstance(response, dict):
        return response
    if line.usage and not any(map(response.get, USAGE_KEYS)):
        response = response | {"usage": _decode_json(line.usage)}
    if not (line.speed or line.inference_geo or line.cache_ttl) or not isinstance(usage := response.get("usage"), dict):
        return response
    settings = {"speed": line.speed, "inference_geo": line.inference_geo, "cache_ttl": line.cache_ttl}
    return response | {"usage": {name: value for name, value in settings.items() if isinstance(value, str)} | usage}


def _has_cache_counts(line: _Line) -> bool:
    """Return whether `line` counts cache reads or writes outside its response."""
    reads = line.cached_tokens or line.cache_read_tokens or line.cache_read_input_tokens
    writes = line.cache_write_tokens or line.cache_creation_tokens or line.cache_creation_input_tokens
    return bool(reads or writes or (line.usage and _has_cached_tokens(line.usage)))


@opaque
def _has_cached_tokens(usage_json: Raw) -> bool:
    try:
        return bool(parse_counts(msgspec.json.decode(usage_json, type=dict[str, Any])).cached)
    except msgspec.ValidationError, BadRowError:
        return False


def _move_counts_into_usage(row: dict[str, Any]) -> dict[str, Any]:
    """Return `row` with the token counts that a logger wrote beside its `usage` object inside that object."""
    if not (names := _find_count_keys(tuple(row))) or not isinstance(usage := row.get("usage"), dict):
        return row
    return row | {"usage": usage | {f"usage.{name}": row[name] for name in names if row[name].__class__ is int}}


@lru_cache(maxsize=256)
def _find_count_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if "token" in key.lower() and not is_unbilled(key))


def _parse_labels(line: _Line) -> Labels:
    session, account = _format_label(line.session), _format_label(line.account)
    if not line.tags:
        return Labels(session, account=account)
    return replace_fields(_parse_tags(encode_json(line.tags)), session=session, account=account)


@opaque
@lru_cache(maxsize=4096)
def _parse_tags(tags_json: bytes) -> Labels:
    fields = {}
    for key, value in _iter_tags(msgspec.json.decode(tags_json)):
        if not names_end_user(key, value):
            fields[f"tag.{key}"] = value
        elif "user" in key.lower():
            fields["user"] = value
    return build_labels(fields)


def _iter_tags(tags: object) -> Iterable[tuple[str, str]]:
    """Yield keys and values. Outside an object, `key:value` is a pair and a bare name has the value `true`."""
    if isinstance(tags, dict):
        return ((key, _format_label(value)) for key, value in tags.items() if value is not None)
    parts = (_format_label(tag).partition(":") for tag in (tags if isinstance(tags, list) else [tags]))
    return ((key, value.strip() or "true") for key, _, value in parts)


def _format_label(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else encode_json(value).decode()
