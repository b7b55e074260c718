"""Usage objects of any API or framework: `spellings` names the fields, and this module says what includes what."""

from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from cachebill.core.call import Api, Endpoint
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import opaque
from cachebill.providers.fields import get_member
from cachebill.providers.usage.counts import Counts, parse_counts
from cachebill.providers.usage.normalization import (
    ParsedUsage,
    compute_output_tokens,
    find_main_iteration,
    normalize_counts,
)


class Dialect(NamedTuple):
    """The convention of the usage objects that have an `input_keys` key and, if any are listed, a `marker_keys` key."""

    name: str
    api: Api
    input_includes_cache: bool | None
    """None where it depends on the provider that answered."""
    input_keys: str
    marker_keys: str = ""


_ANTHROPIC_KEYS = "cache_read_input_tokens cache_creation_input_tokens cache_creation iterations"
_OPENAI_KEYS = "input_tokens_details cached_input_tokens cached_tokens cache_write_input_tokens"
_DIALECTS = (
    Dialect("openai", "chat", True, "prompt_tokens prompt_cache_miss_tokens"),
    Dialect("langchain", "", True, "input_tokens", "input_token_details"),
    Dialect("pydantic-ai", "", True, "input_tokens", "cache_audio_read_tokens input_audio_tokens"),
    Dialect("openai", "responses", True, "input_tokens", _OPENAI_KEYS),
    Dialect("anthropic", "anthropic", False, f"input_tokens {_ANTHROPIC_KEYS}", _ANTHROPIC_KEYS),
    Dialect("plain", "", None, "input_tokens"),
    Dialect("ai-sdk", "", True, "inputTokens", "inputTokenDetails"),
    Dialect("ai-sdk-5", "", None, "inputTokens promptTokens", "cachedInputTokens reasoningTokens promptTokens"),
    Dialect("bedrock", "converse", False, "inputTokens inputTokenCount"),
    Dialect("gemini", "gemini", True, "promptTokenCount prompt_token_count total_input_tokens"),
)
"""The first match applies. The fields decide, not the URL, since any API may be served at any address."""
_UNKNOWN_DIALECT = Dialect("unknown", "", None, "")
_MAX_USD = 1e12


def read_usage(
    fields: dict[str, Any],
    endpoint: Endpoint,
    input_includes_cache: bool | None = None,
    output_excludes_reasoning: bool = False,
) -> tuple[Api, ParsedUsage] | None:
    """Return the API that the usage object `fields` is from and its normalized usage, or None if it has no input count.

    Pass `input_includes_cache` (the input count includes cached tokens) and `output_excludes_reasoning` (the output
    count excludes reasoning) where a logger fixes the convention. By default the object's own keys decide.
    """
    counts = parse_counts(fields)
    dialect = _detect_dialect(tuple(fields))
    if dialect.api == "chat" and fields.get("prompt_tokens") is None:
        dialect = _detect_dialect(tuple(name for name, value in fields.items() if value is not None))
    if counts.input is None and counts.uncached is None:
        if dialect.api == "anthropic" and (counts.cached or counts.iterations):
            _report_missing_input(counts)
        elif names := [name for name in counts.unknown_fields if "token" in name.lower()]:
            raise BadRowError(f"expected an input count in the usage, but found {', '.join(names[:5])[:100]}")
        else:
            return None
    api = dialect.api
    if dialect.name == "plain":
        api = (
            "anthropic"
            if (endpoint.api == "anthropic" if endpoint.api else "claude" in endpoint.model)
            else "responses"
        )
    if api != "anthropic":
        counts.write = counts.write or None  # Beside a split by TTL, a zero sum means that it was not filled in.
    if input_includes_cache is not None:
        return api, normalize_counts(counts, endpoint, input_includes_cache, output_excludes_reasoning)
    if (input_includes_cache := dialect.input_includes_cache) is None:
        input_includes_cache = _infer_convention(counts, dialect, endpoint)
    if dialect.name in ("openai", "plain"):
        # Grok's Chat API excludes reasoning from the completion count.
        output_excludes_reasoning = api == "chat" and "grok" in endpoint.model and endpoint.provider in ("", "x-ai")
        if input_includes_cache and (counts.read or counts.write) and counts.cached > (counts.input or 0):
            input_includes_cache = _repair_excess_cache(counts, output_excludes_reasoning)
        parsed_usage = normalize_counts(counts, endpoint, input_includes_cache, output_excludes_reasoning)
        if "cost" in fields or "cost_in_usd_ticks" in fields:
            parsed_usage.charged_usd = get_charge(fields)
            parsed_usage.has_output_count |= parsed_usage.charged_usd is not None  # The charge accounts for it.
        return api, parsed_usage
    return api, normalize_counts(counts, endpoint, input_includes_cache, output_excludes_reasoning)


@lru_cache(maxsize=1024)
def _detect_dialect(keys: tuple[str, ...]) -> Dialect:
    present = frozenset(keys)
    for dialect in _DIALECTS:
        has_marker = not dialect.marker_keys or not present.isdisjoint(dialect.marker_keys.split())
        if has_marker and not present.isdisjoint(dialect.input_keys.split()):
            return dialect
    return _UNKNOWN_DIALECT


def _report_missing_input(counts: Counts) -> None:
    """Mark `counts`, which has no input count, as incomplete unless its iterations or its total stand in for one."""
    if not (find_main_iteration(counts.iterations) is not None if counts.iterations else counts.total):
        counts.conflicts = (*counts.conflicts, "the usage gives no count of uncached input, so none was billed")
        counts.unknown_fields = (*counts.unknown_fields, "input_tokens")


def _infer_convention(counts: Counts, dialect: Dialect, endpoint: Endpoint) -> bool:
    """Return whether the input count includes cached tokens, for a dialect that does not fix it."""
    if not counts.cached or counts.uncached is not None:
        return True
    if dialect.name == "ai-sdk-5":
        # This version passes the provider's input count on, and its total is that count plus the output.
        if "claude" in endpoint.model or endpoint.provider == "aws":
            counts.total = None
            return False
        return True
    if counts.total or counts.cached > (counts.input or 0):
        return False
    raise BadRowError(
        f"cannot tell whether the input count ({counts.input:,}) includes the cached tokens ({counts.cached:,}); "
        "log total_tokens too"
    )


def _repair_excess_cache(counts: Counts, output_excludes_reasoning: bool) -> bool:
    """Return whether an input count that is smaller than its cached tokens includes them; if so, cap them to fit."""
    logged_input, cached = counts.input or 0, counts.cached
    remainder = (counts.total or -1) - logged_input - compute_output_tokens(counts, output_excludes_reasoning)
    if counts.input is None or remainder == cached:
        return False
    if remainder:
        conflict = f"{cached} cached tokens exceed the input count of {logged_input}, so it was taken as uncached"
    else:
        # Grok on Azure counts a hidden preamble as read, and OpenRouter counts Gemini's writes as reads too.
        conflict = f"{cached} cached tokens exceed the prompt of {logged_input}; only the prompt was billed"
        counts.read, counts.write = min(counts.read or 0, logged_input), None
        counts.write_short = counts.write_long = 0
    counts.conflicts = (*counts.conflicts, conflict)
    return not remainder


@opaque
def get_charge(fields: dict[str, Any]) -> Decimal | None:
    """Return the provider's own charge in dollars: xAI's ticks, or OpenRouter's or Perplexity's cost."""
    if ticks := _parse_usd(fields.get("cost_in_usd_ticks"), _MAX_USD**2):
        return ticks.scaleb(-10)
    cost = fields.get("cost")
    charge = _parse_usd(get_member(cost, "total_cost") if isinstance(cost, dict) else cost)
    if charge is not None and fields.get("is_byok"):
        # With the user's own key, OpenRouter charges only its fee and the upstream host charges the rest.
        upstream_charge = _parse_usd(get_member(fields.get("cost_details"), "upstream_inference_cost"))
        return None if upstream_charge is None else charge + upstream_charge
    return charge


def _parse_usd(amount: object, limit: float = _MAX_USD) -> Decimal | None:
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        return None
    return Decimal(repr(amount)) if 0 <= amount < limit else None
