"""A response of any API as a call: its endpoint, its usage, and what else the provider said that affects the bill."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.call import MIN_COUNTED_BLOCKS, Api, Call, Detail, Endpoint, SubRequest
from cachebill.core.problems import FailedCallError
from cachebill.core.symbols import get_constant
from cachebill.core.usage import Usage
from cachebill.providers.content import count_server_tools, get_miss_reason
from cachebill.providers.events import BEDROCK_METRICS, is_truncated, merge_stream_events, parse_response
from cachebill.providers.fields import Json, get_fields, get_member, get_string_member
from cachebill.providers.routing import normalize_tier
from cachebill.providers.usage import read_usage
from cachebill.providers.usage.normalization import ParsedUsage
from cachebill.rates.names import BEDROCK_ID

_TRUNCATED = "the stream ends before its final usage, so its output is billed only as far as it was counted"


class ParsedResponse(Struct, gc=False):
    """A parsed response."""

    call: Call
    id: object
    created: object
    """The response's own id and time, unparsed."""
    body: Json
    events: Sequence[object]
    """Empty unless the response was streamed."""
    unknown_ttl_tokens: int = 0
    """Write tokens whose TTL is not logged. The call has them as short-TTL writes."""
    conflicts: Sequence[str] = ()
    has_output_count: bool = True


def read_response(response: object, endpoint: Endpoint) -> ParsedResponse:
    """Return the call for a body, an SDK's or a framework's object, a stream's text or a list of its events.

    `endpoint` is what else is known of the call. A response with no usage gives a call that has no usage. An error
    response raises `FailedCallError`: it was not billed, and it wrote to no cache.
    """
    body, events = (response, ()) if isinstance(response, dict) else _parse_body(response)
    if "response_metadata" in body or "providerMetadata" in body or "lc" in body:
        body = _unwrap_framework_result(body)
    get = body.get
    model = get("model") or get("modelVersion") or get("model_version")
    endpoint = _set_model(endpoint, get_constant(model)) if isinstance(model, str) else endpoint
    usage = get("usage") or get("usageMetadata") or get("usage_metadata") or get(BEDROCK_METRICS)
    usage = usage if not usage or isinstance(usage, dict) else get_fields(usage, "usage")
    if usage and ("totalUsage" in body or "raw" in usage or "requests" in usage):
        usage, endpoint = _select_framework_usage(body, usage, endpoint)
    parsed = usage and read_usage(usage, endpoint)
    response_id = get("id") or get("responseId") or get("response_id")
    created = get("created") or get("created_at") or get("createTime") or get("create_time")
    if not parsed:
        if error := get("error") or get("__type") or get("Error"):
            raise build_failed_call_error(_get_error_code(error))
        return ParsedResponse(Call(endpoint, Usage(), has_usage=False), response_id, created, body, events)
    api, parsed_usage = parsed
    if parsed_usage.charged_usd is not None and not endpoint.provider and is_openrouter_response(body):
        endpoint = replace(endpoint, provider="openrouter")
    if tier := get("service_tier") or get("serviceTier"):
        parsed_usage.tier = get_string_member(tier, "type")
    if api == "converse" and get_string_member(get("performanceConfig"), "latency") == "optimized":
        parsed_usage.tier = "latency-optimized"
    if api != "chat":
        count_server_tools(body, api, endpoint, parsed_usage)
    if events and api == "converse" and "openai." in endpoint.model:
        parsed_usage.usage = _exclude_cached_tokens(parsed_usage.usage)
    miss_reason = get_miss_reason(body) if "diagnostics" in body or "prompt_cache_diagnostics" in body else ""
    call = build_call_from_usage(parsed_usage, endpoint, endpoint.api or api, miss_reason)
    if isinstance(content := get("content"), list) and len(content) >= MIN_COUNTED_BLOCKS:
        call.detail = replace(call.detail or Detail(), block_count=len(content))
    if events and is_truncated(events, call.usage.output):
        call.detail, parsed_usage.conflicts = (
            replace(call.detail or Detail(), is_truncated=True),
            (*parsed_usage.conflicts, _TRUNCATED),
        )
    return ParsedResponse(
        call,
        response_id,
        created,
        body,
        events,
        parsed_usage.unknown_ttl_tokens,
        parsed_usage.conflicts,
        parsed_usage.has_output_count,
    )


def build_call_from_usage(parsed_usage: ParsedUsage, endpoint: Endpoint, api: Api, miss_reason: str = "") -> Call:
    """Return the call with `parsed_usage`, on `endpoint` as the usage's tier, speed and region amend it."""
    endpoint = _amend_endpoint(
        endpoint, api, parsed_usage.tier, parsed_usage.fast, parsed_usage.region, parsed_usage.cache_mode
    )
    has_detail = (
        parsed_usage.sub_requests
        or parsed_usage.units
        or parsed_usage.has_tool_loop
        or parsed_usage.unknown_fields
        or miss_reason
    )
    if not has_detail and parsed_usage.charged_usd is None:
        return Call(endpoint, parsed_usage.usage)
    # An advisor on another model does not run in the fast mode of the model that called it.
    sub_requests = tuple(
        SubRequest(replace(endpoint, model=model, fast=False) if model and model != endpoint.model else endpoint, usage)
        for model, usage in parsed_usage.sub_requests
    )
    # OpenRouter's charge is the bill, so it covers any field that is not understood.
    is_charged = endpoint.provider == "openrouter" and parsed_usage.charged_usd is not None
    detail = Detail(
        sub_requests,
        parsed_usage.units,
        parsed_usage.charged_usd,
        miss_reason=miss_reason,
        has_tool_loop=parsed_usage.has_tool_loop,
        unknown_fields=() if is_charged else tuple(dict.fromkeys(parsed_usage.unknown_fields)),
    )
    return Call(endpoint, parsed_usage.usage, detail=detail)


def build_failed_call_error(code: str = "") -> FailedCallError:
    """Return the error for a call that failed with `code`."""
    return FailedCallError(f"the call failed{f' ({code})' if code else ''}, so nothing was billed or cached")


def is_openrouter_response(body: Json) -> bool:
    return isinstance(response_id := body.get("id"), str) and response_id.startswith("gen-")


def _parse_body(response: object) -> tuple[Json, Sequence[object]]:
    """Return the body of `response`, and its events if it was streamed."""
    if isinstance(response, bytes):
        response = response.decode(errors="replace")
    if isinstance(response, str):
        response = parse_response(response)
    return (
        (merge_stream_events(response), response)
        if isinstance(response, list)
        else (get_fields(response, "response"), ())
    )


def _exclude_cached_tokens(usage: Usage) -> Usage:
    """Return `usage` without the cached tokens that ConverseStream includes in an OpenAI model's input count."""
    cached = usage.read + usage.write
    return replace(usage, uncached=usage.uncached - cached) if usage.uncached >= cached else usage


def _select_framework_usage(result: Json, usage: Json, endpoint: Endpoint) -> tuple[Json, Endpoint]:
    """Return the usage that covers all of a framework's `result`, and `endpoint`, marked if that usage sums calls.

    The AI SDK's `usage` is that of the last step, and keeps the provider's own object, with the TTLs, as `raw`.
    """
    total, request_count = result.get("totalUsage"), usage.get("requests")
    if isinstance(total, dict) and total.get("inputTokens") != usage.get("inputTokens"):
        return total, replace(endpoint, summed="unknown")
    if isinstance(request_count, int) and request_count > 1:
        return usage, replace(endpoint, summed="unknown")
    if "inputTokens" in usage and isinstance(raw := usage.get("raw"), dict):
        if "cache_creation_input_tokens" in raw and raw.get("input_tokens") is not None:
            return raw | {"output_tokens": usage.get("outputTokens")}, endpoint
        return (raw if read_usage(raw, endpoint) else usage), endpoint
    return usage, endpoint


def _unwrap_framework_result(result: Json) -> Json:
    """Return a LangChain message or an AI SDK result as a body, with the provider's own usage where it was kept."""
    if isinstance(result.get("kwargs"), dict):
        result = result["kwargs"]
    if isinstance(metadata := result.get("response_metadata"), dict):
        get = metadata.get
        # `usage` is Anthropic's own object, which has the tier, the TTLs and the iterations. The id is a run's, not the
        # response's, unless the metadata has it.
        usage = get("usage") if get_member(get("usage"), "input_tokens") is not None else None
        return result | {
            "model": get("model_name") or get("model") or get("model_id") or result.get("model"),
            "id": get("id") or result.get("id"),
            "service_tier": get("service_tier"),
            "usage": usage or result.get("usage_metadata") or get("token_usage") or result.get("usage"),
        }
    providers, usage = result.get("providerMetadata"), result.get("usage")
    anthropic = get_member(providers, "anthropic")
    writes: Any = get_member(anthropic, "cacheCreationInputTokens") or get_member(
        get_member(get_member(providers, "bedrock"), "usage"), "cacheWriteInputTokens"
    )
    if writes and isinstance(usage, dict) and "inputTokenDetails" not in usage:
        usage = usage | {"cacheWriteTokens": writes}
    return result | {
        "model": result.get("model") or get_member(result.get("response"), "modelId"),
        "id": result.get("id") or get_member(result.get("response"), "id"),
        "service_tier": get_member(get_member(providers, "openai"), "serviceTier"),
        "usage": get_member(anthropic, "usage") or usage,
    }


@lru_cache(maxsize=4096)
def _set_model(endpoint: Endpoint, model: str) -> Endpoint:
    """Return `endpoint` with the model. On Bedrock the requested id stays, since it selects a regional price."""
    return (
        endpoint
        if endpoint.model and (endpoint.provider == "aws" or BEDROCK_ID.match(endpoint.model))
        else replace(endpoint, model=model.removeprefix("models/"))
    )


@lru_cache(maxsize=4096)
def _amend_endpoint(
    endpoint: Endpoint,
    api: Api,
    tier: str | None,
    fast: bool | None,
    region: str | None,
    cache_mode: Literal["", "explicit"],
) -> Endpoint:
    """Return `endpoint` with the API, tier, speed, region and cache mode of a usage.

    Cached so that calls share one endpoint, whose hash is computed once. A batch's responses do not say `batch`.
    """
    tier = endpoint.tier if endpoint.tier == "batch" or not tier else normalize_tier(tier)
    endpoint = replace(endpoint, cache_mode=cache_mode) if cache_mode else endpoint
    fast = endpoint.fast if fast is None else fast
    # `inference_geo` is Anthropic's own setting, and does not undo the region of a cloud provider's endpoint.
    if region is None or (not region and endpoint.provider in ("aws", "vertex")):
        region = endpoint.region
    return replace(endpoint, api=api, tier=tier, fast=fast, region=region)


def _get_error_code(error: object) -> str:
    """An error's message may quote the prompt, so only its code is returned."""
    code = next(filter(None, (get_member(error, name) for name in ("type", "status", "code", "Code"))), None)
    return str(code) if code and str(code).replace("_", "").isalnum() else ""
