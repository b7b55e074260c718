"""The one conversion from counts as logged to `Usage`, in which each token is in exactly one bucket."""

from collections.abc import Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from cachebill.core.call import Endpoint
from cachebill.core.usage import Usage
from cachebill.providers.routing import STANDARD_SPEEDS
from cachebill.providers.usage.counts import Counts, Iteration, compute_uncached_input

_FEE_UNITS = ("web_searches", "social_searches", "storage_searches", "code_executions")
_MEDIA_UNITS = tuple(
    unit
    for medium in ("audio", "image", "video")
    for unit in (f"input_{medium}_tokens", f"cache_{medium}_read_tokens", f"output_{medium}_tokens")
)
_UNITS = (*_MEDIA_UNITS, *_FEE_UNITS)
_get_unit_counts = attrgetter(*_UNITS)
_SHORT_TTLS, _LONG_TTLS = ("5m", "30m", "300", "1800"), ("1h", "12h", "3600", "43200")
_INFERENCE_GEOS = {"global": "", "us": "us", "eu": "eu"}
MIN_IMAGE_TOKENS = 700
"""No generated image takes fewer output tokens."""
_MODELS_WITHOUT_OUTPUT = ("embed", "rerank", "moderation")
_MODELS_WITH_THINKING_RATE = ("qwen-plus", "qwen-turbo")


class ParsedUsage(Struct, gc=False):
    """The normalized usage of one call."""

    usage: Usage
    unknown_ttl_tokens: int = 0
    """Write tokens whose TTL is not logged. `usage` has them as short-TTL writes."""
    conflicts: Sequence[str] = ()
    tier: str | None = None
    fast: bool | None = None
    region: str | None = None
    """`tier`, `fast` and `region` are None or empty where the usage does not give them, and the request's apply."""
    unknown_fields: Sequence[str] = ()
    has_tool_loop: bool = False
    sub_requests: tuple[tuple[str, Usage], ...] = ()
    """By model, which is empty for the call's own model."""
    units: tuple[tuple[str, int], ...] = ()
    charged_usd: Decimal | None = None
    cache_mode: Literal["", "explicit"] = ""
    has_output_count: bool = True


def normalize_counts(
    counts: Counts, endpoint: Endpoint, input_includes_cache: bool, output_excludes_reasoning: bool = False
) -> ParsedUsage:
    """Return the usage that `counts` stands for.

    `input_includes_cache` says that the input count includes cached tokens, and `output_excludes_reasoning` that the
    output count excludes reasoning. Gateways convert between conventions and keep the field names, so a logged total
    overrides both.
    """
    conflicts, unknown_fields = [*counts.conflicts], counts.unknown_fields
    read, long, total = counts.read or 0, counts.write_long, counts.total
    written, split = counts.write or 0, counts.write_short + long
    if split > written:
        if counts.write is not None:
            conflicts.append(
                f"the usage gives {written} written tokens but parts that sum to {split}, which was billed"
            )
        written = split
    unknown_ttl_tokens = written - split
    if unknown_ttl_tokens and counts.ttl:
        if counts.ttl in _LONG_TTLS:
            long, unknown_ttl_tokens = long + unknown_ttl_tokens, 0
        elif counts.ttl in _SHORT_TTLS:
            unknown_ttl_tokens = 0
        else:
            unknown_fields = (*unknown_fields, "cache_ttl")
    output = (
        compute_output_tokens(counts, output_excludes_reasoning)
        if counts.reasoning or counts.thoughts
        else counts.output or 0
    )
    if counts.uncached is None:
        uncached = compute_uncached_input(
            counts.input or 0, read + written, output, total, input_includes_cache=input_includes_cache
        )
    else:
        uncached = _reconcile_uncached(counts, counts.uncached, conflicts)
    if total and total - output - uncached not in (0, read + written) and not counts.iterations:
        billed = uncached + read + written + output
        if total > billed and not (counts.thoughts or unknown_fields) and _omits_thoughts(endpoint):
            output += total - billed
        else:
            conflicts.append(f"the total is {total}, but its parts, which were billed, sum to {billed}")
            unknown_fields = unknown_fields or (("total_tokens",) if total > billed else ())
    parsed_usage = ParsedUsage(
        Usage(uncached, read, written - long, long, output),
        unknown_ttl_tokens,
        conflicts,
        counts.tier,
        counts.speed == "fast" if counts.speed else None,
        _INFERENCE_GEOS.get(counts.region),
        unknown_fields,
        counts.tool_input + counts.server_tool_calls > 0,
    )
    _add_units_and_settings(parsed_usage, counts, endpoint)
    if counts.iterations:
        _apply_iterations(parsed_usage, counts, endpoint)
    return parsed_usage


def _add_units_and_settings(parsed_usage: ParsedUsage, counts: Counts, endpoint: Endpoint) -> None:
    """Add to `parsed_usage` what has a rate of its own, and what has a rate that the usage does not show."""
    if counts.speed not in STANDARD_SPEEDS and counts.speed != "fast" and counts.speed.isalpha():
        parsed_usage.unknown_fields = (*parsed_usage.unknown_fields, "speed")
    if counts.region not in _INFERENCE_GEOS and counts.region.isalpha():  # Otherwise it was redacted.
        parsed_usage.unknown_fields = (*parsed_usage.unknown_fields, "inference_geo")
    if any(unit_counts := _get_unit_counts(counts)):
        parsed_usage.units = tuple((unit, count) for unit, count in zip(_UNITS, unit_counts, strict=True) if count)
        parsed_usage.has_tool_loop |= any(unit_counts[len(_MEDIA_UNITS) :])
    if counts.output is None and not counts.total:
        parsed_usage.has_output_count = any(map(endpoint.model.count, _MODELS_WITHOUT_OUTPUT))
    # No card has a rate for these two units, so they make the total incomplete.
    if "-image" in endpoint.model and (counts.output or 0) >= MIN_IMAGE_TOKENS and not counts.output_image_tokens:
        parsed_usage.units += (("outputs_of_unknown_modality", 1),)
    if counts.reasoning and any(map(endpoint.model.count, _MODELS_WITH_THINKING_RATE)):
        parsed_usage.units += (("outputs_in_thinking_mode", 1),)
    if counts.cache_type == "ephemeral" or ("qwen" in endpoint.model and parsed_usage.usage.write):
        parsed_usage.cache_mode = "explicit"  # Qwen's implicit cache reports no writes, and reads at another rate.


def compute_output_tokens(counts: Counts, output_excludes_reasoning: bool = False) -> int:
    """Return all tokens billed as output. The total, if logged, decides whether the output count includes reasoning."""
    output, reasoning = counts.output or 0, counts.thoughts or counts.reasoning
    if not reasoning:
        return output
    is_separate = output_excludes_reasoning or bool(counts.thoughts) or reasoning > output
    candidates = (output + reasoning, output) if is_separate else (output, output + reasoning)
    remainder = (counts.total or 0) - (counts.input or counts.uncached or 0)
    return next((count for count in candidates if remainder - count in (0, counts.cached)), candidates[0])


def _omits_thoughts(endpoint: Endpoint) -> bool:
    """Return whether the model's reasoning may appear only in the total, as Gemini's does in other APIs' formats."""
    return "gemini" in endpoint.model or endpoint.provider == "google"


def _reconcile_uncached(counts: Counts, uncached: int, conflicts: list[str]) -> int:
    """Return the uncached tokens of a row that logs them. Some loggers include the writes in that count."""
    logged_input, cached = counts.input, counts.cached
    if logged_input is None or logged_input == uncached + cached or logged_input == uncached < cached:
        return uncached
    if logged_input < cached or logged_input != uncached + (counts.read or 0):
        billed = logged_input - cached if logged_input >= cached and not uncached else uncached
        conflicts.append(
            f"the input count of {logged_input} is not the sum of its parts; {billed} was billed as uncached"
        )
        return billed
    return logged_input - cached


def find_main_iteration(iterations: Sequence[Iteration]) -> int | None:
    """Return the index of the iteration that is billed as the call's own usage, or None if there is none."""
    types = [iteration.type for iteration in iterations]
    return next((types.index(name) for name in ("fallback_message", "message") if name in types), None)


def _apply_iterations(parsed_usage: ParsedUsage, counts: Counts, endpoint: Endpoint) -> None:
    """Bill each iteration. The top-level counts sum the `message` ones, and omit advisors, compaction and failures."""
    iterations = counts.iterations
    types = [iteration.type for iteration in iterations]
    if types == ["message"] and counts.has_input and parsed_usage.usage.prompt:
        return
    if not all(iteration.counts.has_input for iteration in iterations):
        parsed_usage.unknown_fields = (*parsed_usage.unknown_fields, "iterations.input_tokens")
    has_only_long_writes = parsed_usage.usage.write_long and not parsed_usage.usage.write_short
    sub_requests = []
    for iteration in iterations:
        if has_only_long_writes:
            iteration.counts.ttl = _LONG_TTLS[0]
        sub_requests.append(
            (iteration.model, normalize_counts(iteration.counts, endpoint, input_includes_cache=False).usage)
        )
    if (main_index := find_main_iteration(iterations)) is not None:
        _, parsed_usage.usage = sub_requests.pop(main_index)
        parsed_usage.unknown_ttl_tokens = min(parsed_usage.unknown_ttl_tokens, parsed_usage.usage.write_short)
    parsed_usage.sub_requests = tuple(sub_requests)
    parsed_usage.has_tool_loop |= types.count("message") > 1 or "compaction" in types
