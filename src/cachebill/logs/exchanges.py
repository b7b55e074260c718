"""A request and its response as one call, for every format that stores bodies."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cachebill.core.call import Api, Call, Detail, Endpoint, Labels, compute_digest
from cachebill.core.problems import BadRowError, FailedCallError, Gap
from cachebill.core.prompt import Prompt
from cachebill.core.symbols import get_constant, opaque, replace_fields
from cachebill.core.tree import PrefixTree
from cachebill.core.usage import Usage
from cachebill.logs.labels import join_beta_headers, parse_request_headers
from cachebill.logs.reader import ParseContext
from cachebill.logs.request_digests import hash_request
from cachebill.logs.times import parse_time
from cachebill.providers.body_scans import scan_body
from cachebill.providers.content import find_stop_reason
from cachebill.providers.response import ParsedResponse, read_response
from cachebill.providers.routing import apply_rate_settings, normalize_tier, parse_endpoint, set_completion_window
from cachebill.providers.usage.spellings import normalize_field_name

UNKNOWN_TTL_NOTICE = "Some cache writes are logged without their TTL, and are priced at the provider's default TTL."
MISSING_OUTPUT_GAP = Gap("the output of calls with no output count", "Log it, or name it with --map output=COLUMN.")

_TOKEN_COUNTING_PATHS = ("/count_tokens", ":countTokens", "/count-tokens", "/responses/input_tokens")
_REQUESTABLE_TIERS = ("flex", "priority", "fast", "ultrafast")
_FINAL_EVENT_COUNT = 5
"""A stream's stop reason is within this many events of its end."""
_NO_LABELS = Labels()
_ABSENT = Raw()
UNREADABLE_PROMPT_SUFFIX = "; the call is kept without its prompt"


digest_id = opaque(compute_digest)
encode_json = opaque(msgspec.json.encode)
_parse_time = opaque(parse_time)


class _RequestSettings(Struct, gc=False):
    """The request fields that the bill needs. The prompt reader parses the rest."""

    model: Any = None
    modelId: Any = None  # noqa: N815
    prompt_cache_key: Any = None
    reasoning: Any = None
    reasoning_effort: Any = None
    output_config: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    background_options: Any = None
    anthropic_beta: Any = None
    cachedContent: Any = None  # noqa: N815
    messages: Raw = _ABSENT
    contents: Raw = _ABSENT
    input: Raw = _ABSENT


_hash_request = opaque(hash_request)
_SETTINGS_DECODER = msgspec.json.Decoder(_RequestSettings)
_NO_SETTINGS = _RequestSettings()


def build_exchange_call(
    context: ParseContext,
    request: bytes | Raw | None,
    response: object,
    *,
    url_or_provider: str = "",
    model: str = "",
    tier: str = "",
    time: object = None,
    duration: float = 0.0,
    labels: Labels = _NO_LABELS,
    headers: Mapping[str, Any] | None = None,
) -> Call:
    """Return the call for `request`, a body's JSON text, and `response`, anything that `read_response` accepts.

    Either may be None. `url_or_provider` is a URL or a provider's name, `model` applies when neither body names one,
    `tier` is for batch files, and `headers` are the request's. Raises `FailedCallError` for a call that failed.
    """
    url_or_provider, model = get_constant(url_or_provider), get_constant(model)
    if url_or_provider and url_or_provider.partition("?")[0].endswith(_TOKEN_COUNTING_PATHS):
        raise FailedCallError("this request only counted tokens, which is free and touches no cache")
    settings = _parse_settings(context, request, is_required=not response) if request else _NO_SETTINGS
    request = None if settings is _NO_SETTINGS else request
    if request:
        model = get_constant(get_first_string(settings.model, settings.modelId, model))
    endpoint = parse_endpoint(url_or_provider, model)
    if tier or settings.service_tier in _REQUESTABLE_TIERS:  # A tier in the response overrides the request's.
        endpoint = replace(endpoint, tier=tier or normalize_tier(get_constant(settings.service_tier)))
    if settings.speed or settings.inference_geo:
        endpoint = apply_rate_settings(endpoint, get_constant(settings.speed), get_constant(settings.inference_geo))
    parsed = read_response(response or {}, endpoint)
    call = parsed.call
    call.response_id = digest_id(parsed.id) if isinstance(parsed.id, str) else 0
    call.time = parse_time_or_warn(context, time) or parse_created_time(parsed.created)
    call.duration = duration
    call.labels = add_response_labels(_add_header_labels(labels, headers) if headers else labels, parsed)
    if parsed.conflicts or call.detail:
        report_usage(context, call, parsed.conflicts)
    if not parsed.has_output_count:
        report_missing_output(context)
    if isinstance(settings.background_options, dict):
        call.endpoint = set_completion_window(call.endpoint, settings.background_options.get("completion_window"))
    if request and not endpoint.api and (api := _detect_api(request, settings, call.endpoint)) != call.endpoint.api:
        call.endpoint = replace(call.endpoint, api=api)
    _apply_request(context, call, request, settings, parsed.unknown_ttl_tokens)
    return call


def apply_request(context: ParseContext, call: Call, request: bytes | Raw | None, unknown_ttl_tokens: int = 0) -> None:
    """Add the prompt and settings of `request` to `call`, and set the TTL of `unknown_ttl_tokens` written tokens."""
    _apply_request(context, call, request, _parse_settings(context, request), unknown_ttl_tokens)


def add_response_labels(labels: Labels, parsed: ParsedResponse) -> Labels:
    """Return `labels` with the response's stop reason and, from OpenRouter, its upstream host."""
    stop_reason = find_stop_reason(parsed.events[-_FINAL_EVENT_COUNT:] or (parsed.body,))
    upstream = get_first_string(parsed.body.get("provider")) if parsed.call.endpoint.provider == "openrouter" else ""
    return _fill_labels(labels, stop_reason=stop_reason, upstream=upstream) if stop_reason or upstream else labels


def report_usage(context: ParseContext, call: Call, conflicts: Sequence[str] = (), line: int | None = None) -> None:
    """Warn of `conflicts`, and report a gap for each unknown usage field of `call` that `--map ignore=` does not name.

    Either casts doubt on the computed cost, so the logger's own cost is then dropped and not audited.
    """
    for conflict in conflicts:
        context.report_problem(conflict, line)
        call.logged_usd = ""
    if not (detail := call.detail) or not detail.unknown_fields:
        return
    names = tuple(name for name in detail.unknown_fields if not is_ignored(context, name))
    for name in names:
        remedy = f"If it bills nothing, pass --map {shlex.quote(f'ignore={name}')}."
        if call.labels.client == "table":
            remedy += " If it is a count, name it with --map, as in --map read=COLUMN."
        context.report_gap(f"the usage field {name!r}", remedy, line)
        call.logged_usd = ""
    call.detail = replace_fields(detail, unknown_fields=names)


def report_missing_output(context: ParseContext, line: int | None = None) -> None:
    """Report a gap for a call whose usage has no output count."""
    context.report_gap(MISSING_OUTPUT_GAP.subject, MISSING_OUTPUT_GAP.remedy, line)


def is_ignored(context: ParseContext, name: str) -> bool:
    """Return whether `--map ignore=NAME,NAME` declares that the field `name` bills nothing."""
    ignored_names = context.settings.columns.get("ignore")
    return bool(ignored_names and normalize_field_name(name) in map(normalize_field_name, ignored_names.split(",")))


def parse_time_or_warn(context: ParseContext, value: object, line: int | None = None) -> float:
    """Return `value` in Unix seconds. An invalid time gives 0 and a warning, so that its row is still billed."""
    try:
        return _parse_time(value)
    except BadRowError as error:
        context.report_problem(f"{error}; the time is ignored", line)
        return 0.0


def parse_created_time(created: object) -> float:
    """Return a response's `created` field in Unix seconds, or 0 for the placeholder of a scrubbed recording."""
    try:
        return _parse_time(created)
    except BadRowError:
        return 0.0


@opaque
def _decode_settings(request: bytes | Raw) -> _RequestSettings:
    return _SETTINGS_DECODER.decode(scan_body(request).outline)


def _parse_settings(context: ParseContext, request: bytes | Raw | None, is_required: bool = False) -> _RequestSettings:
    try:
        return _decode_settings(request) if request else _NO_SETTINGS
    except msgspec.DecodeError:
        if is_required:
            raise BadRowError("expected the request to be a JSON object") from None
        context.report_problem("the request is not a complete JSON object, so only the usage is read")
        return _NO_SETTINGS


def _apply_request(
    context: ParseContext, call: Call, request: bytes | Raw | None, settings: _RequestSettings, unknown_ttl_tokens: int
) -> None:
    request = None if settings is _NO_SETTINGS else request
    if settings.cachedContent and (cache_name := get_first_string(settings.cachedContent)):
        call.detail = replace(call.detail or Detail(), explicit_cache=cache_name)
    if request:
        call.labels = _add_request_labels(call.labels, settings)
        call.request_digest = _hash_request(request) if call.response_id and context.hashes_requests else 0
        has_prompt = settings.messages or settings.input or settings.contents
        call.prompt = (
            _parse_prompt(context, request, call.endpoint) if context.settings.reads_prompts and has_prompt else None
        )
    if call.prompt and isinstance(settings.model, str) and settings.model != call.endpoint.model:
        call.prompt = replace(call.prompt, model=settings.model)
    if unknown_ttl_tokens:
        _assign_write_ttls(context, call, request, unknown_ttl_tokens)


def get_first_string(*values: object) -> str:
    """Return the first of `values` that is a non-empty string, or an empty one."""
    for value in values:
        if value and isinstance(value, str):
            return value
    return ""


def _add_request_labels(labels: Labels, settings: _RequestSettings) -> Labels:
    configs = settings.reasoning, settings.output_config
    effort = get_first_string(
        settings.reasoning_effort, *(config.get("effort") for config in configs if isinstance(config, dict))
    )
    cache_key = get_first_string(settings.prompt_cache_key)
    betas = join_beta_headers(settings.anthropic_beta) if settings.anthropic_beta else ""
    if not (cache_key or effort or betas):
        return labels
    return _fill_labels(labels, cache_key=cache_key, effort=effort, beta_headers=betas)


@opaque
def _add_header_labels(labels: Labels, headers: Mapping[str, Any]) -> Labels:
    return replace(labels, **parse_request_headers(headers))


def _fill_labels(labels: Labels, **values: str) -> Labels:
    """Return `labels` with the non-empty `values`."""
    return replace_fields(labels, **{name: value for name, value in values.items() if value})


def _detect_api(request: bytes | Raw, settings: _RequestSettings, endpoint: Endpoint) -> Api:
    """Return the API of a request with no URL. `endpoint.api` is the API that the usage resembles."""
    if settings.contents or settings.input:
        return "gemini" if settings.contents else "responses"
    if endpoint.api in ("anthropic", "chat", "converse"):
        return endpoint.api
    from cachebill.providers.prompts import detect_api

    return get_constant(opaque(detect_api)(request))


def _parse_prompt(context: ParseContext, request: bytes | Raw, endpoint: Endpoint) -> Prompt | None:
    try:
        return context.prompt_reader.read(request, endpoint)
    except ValueError as error:
        context.report_problem(f"{error}{UNREADABLE_PROMPT_SUFFIX}")
        return None


def _assign_write_ttls(context: ParseContext, call: Call, request: bytes | Raw | None, unknown_ttl_tokens: int) -> None:
    """Give `unknown_ttl_tokens` write tokens the TTL that the request's breakpoints set."""
    if not request:
        context.notices.add(UNKNOWN_TTL_NOTICE)
        return
    if call.prompt and not (call.prompt.has_long_ttl or any(point.has_long_ttl for point in call.prompt.breakpoints)):
        return
    if not _mentions_long_ttl(request):
        return
    body, usage = bytes(request), call.usage
    prompt_context = context if call.prompt else ParseContext(context.settings)
    if prompt := call.prompt or _parse_prompt(prompt_context, body, call.endpoint):
        long_prefix = _count_long_ttl_tokens(prompt, prompt_context.tree, usage)
        long_writes = min(unknown_ttl_tokens, max(0, long_prefix - usage.read - usage.write_long))
        call.usage = replace(
            usage, write_short=usage.write_short - long_writes, write_long=usage.write_long + long_writes
        )


@opaque
def _mentions_long_ttl(request: bytes | Raw) -> bool:
    body = bytes(request)
    return b'"1h"' in body or b'"12h"' in body


def _count_long_ttl_tokens(prompt: Prompt, tree: PrefixTree, usage: Usage) -> int:
    """Return the tokens up to the last long-TTL breakpoint: exact if all TTLs are long, and proportional if mixed."""
    breakpoints = [(tree.token_offsets[breakpoint.node], breakpoint.has_long_ttl) for breakpoint in prompt.breakpoints]
    if prompt.has_automatic_breakpoint or not breakpoints:
        breakpoints.append((tree.token_offsets[prompt.leaf], prompt.has_long_ttl))
    last_size = max(size for size, _ in breakpoints)
    last_long_size = max((size for size, is_long in breakpoints if is_long), default=0)
    return (usage.read + usage.write) * last_long_size // max(last_size, 1)
