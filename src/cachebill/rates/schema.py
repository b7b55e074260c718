"""Version 1 of the rate file. Each attribute here is a key of the stored format, and is never renamed.

The built-in rules in `data/` are rate files too. The user's file is read after them.
"""

import math
import re
from collections.abc import Collection, Iterable
from datetime import UTC, date, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from cachebill.core.call import Endpoint
from cachebill.rates.hosts import DATA_DIRECTORY
from cachebill.rates.names import normalize_model_name
from cachebill.rates.price_lists import get_host_id

Name = Annotated[str, Meta(max_length=300)]
Patterns = Name | Annotated[tuple[Name, ...], Meta(min_length=1)]
TokenCount = Annotated[int, Meta(ge=0, le=100_000_000)]
PositiveCount = Annotated[int, Meta(ge=1, le=100_000)]
Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
TimeRange = Annotated[str, Meta(pattern=r"^([01][0-9]|2[0-3]):[0-5][0-9]-(([01][0-9]|2[0-3]):[0-5][0-9]|24:00)\Z")]
ServiceTier = Literal[
    "batch",
    "flex",
    "priority",
    "ultrafast",
    "offpeak",
    "provisioned_throughput",
    "reserved",
    "2h background",
    "8h background",
]

WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)
SERVICE_TIERS: tuple[ServiceTier, ...] = get_args(ServiceTier)


class RateRule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The calls to which an entry applies. Where entries overlap, the later one takes precedence."""

    name: Patterns = "*"
    """Model names, as glob patterns."""
    provider: Patterns = "*"
    api: Patterns = "*"
    region: Patterns = "*"
    endpoint: Patterns = "*"
    cache_mode: Patterns = "*"
    start: Any = field(default=None, name="from")
    until: Any = None
    """With `from`, a date or a time, in UTC unless it has an offset. `until` is exclusive."""
    source: str = ""

    def matches_provider(self, providers: Collection[str], api: str) -> bool:
        """Return whether the rule applies to `api` on any of `providers`, which are normalized ids or host names."""
        patterns = tuple(
            pattern if pattern == "*" else get_host_id(pattern) or pattern for pattern in as_tuple(self.provider)
        )
        return _matches_patterns(patterns, providers) and _matches_patterns(self.api, (api,))

    def matches_model(self, models: Collection[str], endpoint: Endpoint) -> bool:
        """Return whether the rule applies to any of the normalized names in `models`, on `endpoint`."""
        return (
            _matches_patterns(self.name, models)
            and _matches_patterns(self.region, (endpoint.region,))
            and _matches_patterns(self.endpoint, (endpoint.service,))
            and _matches_patterns(self.cache_mode, (endpoint.cache_mode,))
        )

    def get_period(self) -> tuple[float, float]:
        """Return the start and the exclusive end of the rule's validity, in Unix seconds."""
        start = -math.inf if self.start is None else _to_timestamp(self.start)
        return start, math.inf if self.until is None else _to_timestamp(self.until)


class ModelRule(RateRule, frozen=True):
    """Dollars per million tokens, or multiples of the input rate. An omitted cache rate keeps its multiple."""

    input: Decimal | None = None
    read: Decimal | None = None
    write: Decimal | None = None
    write_long: Decimal | None = None
    output: Decimal | None = None
    read_times: Decimal | None = None
    write_times: Decimal | None = None
    write_long_times: Decimal | None = None
    storage: Decimal | None = None
    """Per million token-hours in an explicit cache."""
    web_search: Decimal | None = None
    """Per thousand searches."""
    unless_listed: bool = False
    """Supply only the rates that genai-prices lacks."""
    unpriced: str = ""
    """The reason why these calls have no rate. A later `input` overrides it."""
    omits: str = ""
    """The cost that these rates may leave out, which makes a total incomplete. A later `input` overrides it."""
    note: str = ""
    """A warning about these rates, shown with them."""
    write_long_note: str = ""
    """A warning about the long-TTL write rate, shown where it is used."""


class AliasRule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Name
    model: Name
    provider: str = ""
    source: str = ""


class DiscountRule(RateRule, frozen=True):
    """A multiplier of every token rate: for one tier, for fast mode, for regional processing, or for all calls."""

    times: Decimal
    when: Literal["always", "fast", "regional", ServiceTier] = "always"
    spares_reads: bool = False
    omits: str = ""
    """The cost that `times` may leave out, which makes a total incomplete."""
    unless_listed: bool = False


class PeakHoursRule(RateRule, frozen=True):
    """The peak hours, in UTC. The model's rates apply during them, and a multiple of those rates at other times."""

    hours: list[TimeRange]
    days: tuple[Weekday, ...] = WEEKDAYS
    holidays: str = ""
    """The country whose public holidays are off-peak all day."""
    off_peak_times: Decimal | None = None
    """If omitted, the off-peak prices of genai-prices apply."""


class LongContextRule(RateRule, frozen=True):
    """A prompt of more than `above` tokens reprices the whole request."""

    above: TokenCount
    input_times: Decimal
    output_times: Decimal
    extends: bool = False
    """Add a threshold to those of earlier entries, instead of replacing them."""


class TtlEntry(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    seconds: Annotated[float, Meta(gt=0, le=1e9)]


class CacheBehaviorRule(RateRule, frozen=True):
    """Overrides of the `CacheRules` fields that have these encoded names."""

    mechanism: Literal["markers", "boundaries", "automatic", "none"] | None = None
    lifetimes: Annotated[tuple[TtlEntry, ...], Meta(min_length=1, max_length=2)] | None = None
    minimum_tokens: TokenCount | None = None
    tokenizer: str | None = None
    max_writes: PositiveCount | None = None
    lookback: PositiveCount | None = None
    first_markers: TokenCount | None = None
    latest_markers: PositiveCount | None = None
    trailing_tokens: TokenCount | None = None
    step_tokens: PositiveCount | None = None
    preamble_tokens: TokenCount | None = None
    caches_output: bool | None = None
    learns_prefixes: bool | None = None
    keeps_thinking: bool | None = None
    caches_instructions: bool | None = None
    prewarm: bool | None = None
    writes_opening_run: bool | None = None
    long_read_restarts: bool | None = None
    readable_in_flight: bool | None = None
    long_marker_extends: bool | None = None
    max_cached_tokens: TokenCount | None = None
    bills_writes: bool | None = None
    ttl_field: Literal["prompt_cache_retention", "prompt_cache_options"] | None = None


class RequestFormatRule(RateRule, frozen=True):
    """Overrides of the `RequestRules` fields that have these encoded names."""

    marker_field: Literal["", "cache_control", "cachePoint", "prompt_cache_breakpoint"] | None = None
    translates_markers: bool | None = None
    max_markers: TokenCount | None = None
    long_ttl_first: bool | None = None
    accepted_ttls: tuple[Name, ...] | None = None
    top_level_marker: Literal["read", "ignored", "refused"] | None = None
    caches_unmarked: bool | None = None
    anthropic_order: bool | None = None
    default_effort: Name | None = None


class RateFile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    checked: date | None = None
    """When the figures were last verified against their sources."""
    main: list[str] = []
    """The models that `cachebill models` shows when given no name."""
    model: list[ModelRule] = []
    alias: list[AliasRule] = []
    discount: list[DiscountRule] = []
    window: list[PeakHoursRule] = []
    cliff: list[LongContextRule] = []
    cache: list[CacheBehaviorRule] = []
    request: list[RequestFormatRule] = []

    def list_rules(self) -> list[RateRule]:
        """Return every entry except the aliases."""
        return [*self.model, *self.discount, *self.window, *self.cliff, *self.cache, *self.request]

    def list_priced_endpoints(self) -> list[Endpoint]:
        """Return an endpoint for each model to which the file gives an input rate by its exact name."""
        return [
            Endpoint(name, as_tuple(rule.provider)[0].replace("*", ""))
            for rule in self.model
            if rule.input is not None
            for name in as_tuple(rule.name)
            if "*" not in name
        ]


SECTIONS: dict[str, type[Struct]] = {
    "model": ModelRule,
    "alias": AliasRule,
    "discount": DiscountRule,
    "window": PeakHoursRule,
    "cliff": LongContextRule,
    "cache": CacheBehaviorRule,
    "request": RequestFormatRule,
}


@cache
def load_builtin_files() -> tuple[RateFile, ...]:
    """Return the rate files that ship with the package."""
    paths = (DATA_DIRECTORY / name for name in ("caches.toml", "requests.toml", "prices.toml"))
    return tuple(msgspec.toml.decode(path.read_bytes(), type=RateFile) for path in paths)


def merge_rules[T](rules: Iterable[RateRule], result_type: type[T]) -> T:
    """Return a `result_type` in which each field has the last value that `rules` give for its encoded name."""
    values = {key: value for rule in rules for key, value in msgspec.to_builtins(rule).items() if value is not None}
    return msgspec.convert(values, result_type)


def as_tuple(patterns: Patterns) -> tuple[str, ...]:
    """Return `patterns`, which may be one string, as a tuple."""
    return (patterns,) if isinstance(patterns, str) else patterns


def _matches_patterns(patterns: Patterns, names: Collection[str]) -> bool:
    """Return whether any of `patterns` matches any of `names`."""
    if patterns == "*":
        return True
    literals, globs = _parse_patterns(patterns)
    if not literals.isdisjoint(names):
        return True
    # Testing for the substring first leaves most globs uncompiled, which shortens start-up.
    for glob, substring in globs:
        for name in names:
            if substring in name and fnmatchcase(name, glob):
                return True
    return False


@cache
def _parse_patterns(patterns: Patterns) -> tuple[frozenset[str], list[tuple[str, str]]]:
    """Return the literal patterns, and each glob with a substring that all its matches contain."""
    fragments = {name: re.split(r"[*?]|\[.*", name) for name in map(normalize_model_name, as_tuple(patterns))}
    literals = frozenset(name for name, parts in fragments.items() if len(parts) == 1)
    return literals, [(name, max(parts, key=len)) for name, parts in fragments.items() if name not in literals]


def _to_timestamp(value: date | str) -> float:
    parsed = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else value)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
