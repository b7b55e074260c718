"""One endpoint's rates and rules over time."""

import math
import time as clock
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from cachebill.core.call import UNKNOWN_REGION, Endpoint
from cachebill.rates.card import RateCard, Unpriced
from cachebill.rates.effective_rates import EffectiveRates
from cachebill.rates.hosts import load_host_table, match_host_rules
from cachebill.rates.names import get_colloquial_name, normalize_model_name, normalize_to_family
from cachebill.rates.peak_hours import get_rate_interval
from cachebill.rates.price_lists import ModelPrices, find_model_prices, get_host_id, get_price_list_id, get_vendor
from cachebill.rates.rules import CacheRules
from cachebill.rates.schema import AliasRule, ModelRule, RateRule, load_builtin_files

RuleSelector = Callable[[tuple[str, ...], str], Sequence[RateRule]]
"""Returns the rules for a provider, under any of its ids, and an API."""
Card = RateCard | Unpriced
Span = tuple[float, float, list[int], list[Card], CacheRules]
"""A start time, an end time, and the `RateTiers` between them. A flat tuple, since it is unpacked for every call."""

MAX_RATE_AGE = timedelta(days=90)
"""A call this long after the built-in rates were checked gets a notice."""

_API_DIALECTS = ("openai", "anthropic")
"""Loggers give these names to any provider with a compatible API. Neither serves another vendor's models."""
_DEFAULT_BAND_TOKENS = 200_000
_AFTER_ZERO = math.ulp(0)
_UNDATED_OMISSION = "any off-peak discount, since calls with no logged time are priced at the peak rate"


class RateTiers(NamedTuple):
    """The cards and cache rules of one endpoint at one time."""

    thresholds: list[int]
    cards: list[Card]
    """One more than there are thresholds."""
    rules: CacheRules

    def get_card(self, prompt_tokens: int) -> Card:
        """Return the card for a prompt of `prompt_tokens`."""
        return self.cards[bisect_left(self.thresholds, prompt_tokens)]


class Schedule:
    """Resolves an endpoint once, and builds its cards on demand. Threads that race get the same cards."""

    def __init__(self, endpoint: Endpoint, aliases: Sequence[AliasRule], select_rules: RuleSelector) -> None:
        name, host = endpoint.model.strip().lower(), endpoint.provider.lower()
        logged_name = normalize_model_name(name)
        if alias := next(
            (alias for alias in reversed(aliases) if normalize_model_name(alias.name) == logged_name), None
        ):
            name, host = alias.model.lower(), alias.provider.lower() or host
        host_id = _resolve_host(host, name)
        provider = get_price_list_id(host_id) or get_vendor(name)
        self.endpoint = replace(
            endpoint, region=endpoint.region or match_host_rules(load_host_table().model, name).region
        )
        name, self.model_prices = _find_list_prices(name, provider, self.endpoint.region)
        self.model = self.model_prices.id if self.model_prices else alias.model if alias else endpoint.model

        names = {logged_name, normalize_to_family(self.model), get_colloquial_name(self.model)}
        names.update(map(normalize_model_name, (name, name.rpartition("/")[2], self.model)))
        unknown_host = "" if host_id or host in _API_DIALECTS else host
        hosts = normalize_model_name(provider), normalize_model_name(host_id or unknown_host)
        self._rules = [rule for rule in select_rules(hosts, endpoint.api) if rule.matches_model(names, self.endpoint)]
        is_priced = self.model_prices or any(map(_gives_input_rate, self._rules))
        self.provider = provider if host_id or is_priced else ""
        self._has_unknown_host = bool(host) and get_price_list_id(host) != provider
        self._host_omission = ""
        if unknown_host and provider in load_host_table().open_weight_vendors:
            self._host_omission = (
                f"any difference between the rates of {provider} and those of {unknown_host}, which are not known. "
                "A --rates file can give them in [[model]], or name the provider behind a gateway in [[alias]]"
            )

        edges = {edge for rule in self._rules for edge in rule.get_period()}
        edges |= self.model_prices.get_change_times() if self.model_prices else set()
        self.change_times = sorted({-math.inf, math.inf, _get_stale_time(), *edges})
        """The times at which the rates, the rules or the notices change."""
        self._rates_by_period: dict[int, EffectiveRates] = {}
        self._tiers: dict[tuple[int, bool], RateTiers] = {}

    def get_effective_rates(self, time: float) -> EffectiveRates:
        """Return the rates and rules in force at `time`; 0 means now."""
        time = time or clock.time()
        period = bisect_right(self.change_times, time)
        if rates := self._rates_by_period.get(period):
            return rates
        rules = [rule for rule in self._rules if rule.get_period()[0] <= time < rule.get_period()[1]]
        rates = EffectiveRates(
            endpoint=self.endpoint,
            model=self.model,
            provider=self.provider,
            model_prices=self.model_prices,
            rate_rules=rules,
            time=time,
            notices=self._build_notices(rules, time),
            omission="" if _has_user_rates(rules) else self._host_omission,
        )
        return self._rates_by_period.setdefault(period, rates)

    def get_span(self, time: float) -> Span:
        """Return the interval around `time` in which nothing changes. Time 0 has an interval of its own."""
        if not time:
            return 0, _AFTER_ZERO, *self._get_undated_tiers(time)
        period = bisect_right(self.change_times, time)
        start, end, is_peak = max(self.change_times[period - 1], _AFTER_ZERO), self.change_times[period], True
        if (peak_hours := self.get_effective_rates(time).peak_hours) and not self.endpoint.summed:
            hours_start, hours_end, is_peak = get_rate_interval(peak_hours, time)
            start, end = max(start, hours_start), min(end, hours_end)
        return start, end, *self.get_rate_tiers(time, is_peak)

    def get_rate_tiers(self, time: float, is_peak: bool = True) -> RateTiers:
        """Return the cards and rules on the date of `time`: those for peak hours if `is_peak`."""
        rates = self.get_effective_rates(time)
        key = bisect_right(self.change_times, rates.time), is_peak
        if key not in self._tiers:
            thresholds, cards = (
                _build_summary_cards(rates) if self.endpoint.summed else _build_call_cards(rates, is_peak)
            )
            self._tiers.setdefault(key, RateTiers(thresholds, cards, rates.rules))
        return self._tiers[key]

    def get_current_span(self) -> Span:
        """Return the peak rates in force now, with the interval for which they stay in force."""
        now = clock.time()
        period = bisect_right(self.change_times, now)
        return self.change_times[period - 1], self.change_times[period], *self._get_undated_tiers(now)

    def _get_undated_tiers(self, now: float) -> RateTiers:
        """Return the peak rates at `now`. Where the hour matters, the cards make a total incomplete."""
        tiers = self.get_rate_tiers(now)
        cards = [
            replace(card, omission=card.omission or _UNDATED_OMISSION)
            if isinstance(card, RateCard) and card.off_peak
            else card
            for card in tiers.cards
        ]
        return tiers._replace(cards=cards)

    def _build_notices(self, rules: Sequence[RateRule], time: float) -> tuple[str, ...]:
        if _has_user_rates(rules):
            return ()
        notices = []
        vendor = self.model_prices.provider if self.model_prices else self.provider
        if self._has_unknown_host or vendor != self.provider:
            notices.append(
                f"{self.model} on {self.endpoint.provider or self.provider} is priced at the rates of {vendor}."
            )
        if time >= _get_stale_time():
            notices.append(
                f"The rates were last checked on {_get_checked_date()}, more than {MAX_RATE_AGE.days} days before "
                "some calls. Upgrade cachebill and genai-prices, or give current rates with --rates."
            )
        return tuple(notices)


def _resolve_host(host: str, model: str) -> str:
    """Return the id of the provider that served `model`, from the logged `host` or the model's prefix; else ""."""
    host_id = get_host_id(host)
    if host_id in _API_DIALECTS and get_vendor(model) not in (host_id, ""):
        host_id = ""
    if host_id or (host and not get_host_id(host)) or "/" not in model:
        return host_id
    prefix_id = get_host_id(model.partition("/")[0])
    return prefix_id if get_price_list_id(prefix_id) == get_vendor(model) else ""


def _find_list_prices(model: str, provider: str, region: str) -> tuple[str, ModelPrices | None]:
    """Return the id by which to price `model`, and its list prices. An unknown Bedrock region takes the global id."""
    prices = find_model_prices(model, provider)
    if provider == "aws" and region == UNKNOWN_REGION and model.startswith("claude"):
        model = f"global.anthropic.{model}"
        prices = find_model_prices(model, provider) or prices
    return model, prices


def _gives_input_rate(rule: RateRule) -> bool:
    return isinstance(rule, ModelRule) and rule.input is not None


def _has_user_rates(rules: Sequence[RateRule]) -> bool:
    return any(
        all(rule not in file.model for file in load_builtin_files()) for rule in filter(_gives_input_rate, rules)
    )


def _get_checked_date() -> date:
    return min(file.checked for file in load_builtin_files() if file.checked)


def _get_stale_time() -> float:
    return datetime.combine(_get_checked_date() + MAX_RATE_AGE, datetime.min.time(), UTC).timestamp()


def _build_call_cards(rates: EffectiveRates, is_peak: bool) -> tuple[list[int], list[Card]]:
    """Return the long-context thresholds, and the card below, between and above them."""
    thresholds = rates.get_thresholds()
    return thresholds, [rates.build_card(size, is_peak) for size in (0, *(threshold + 1 for threshold in thresholds))]


def _build_summary_cards(rates: EffectiveRates) -> tuple[list[int], list[Card]]:
    """Return the thresholds and cards for rows that sum many calls, whose own sizes and times are not logged."""
    endpoint, thresholds = rates.endpoint, rates.get_thresholds()
    if endpoint.summed == "unknown" and thresholds:
        notice = (
            f"Rows that sum many {rates.model} calls are priced below its long-context threshold of "
            f"{thresholds[0]:,} tokens."
        )
        rates, thresholds = replace(rates, notices=(*rates.notices, notice)), []
    if endpoint.summed == "long":
        lower, upper = endpoint.band_tokens or max(thresholds, default=0), math.inf
    else:
        lower, upper = 0, endpoint.band_tokens or _DEFAULT_BAND_TOKENS
    card = rates.build_card(lower + 1, is_peak=False)
    if isinstance(card, Unpriced):
        return [], [card]
    if rates.peak_hours:
        card = replace(card, omission="the peak-hour surcharge, since a row that sums calls does not show their times")
    # xAI's threshold of 199,999 is the end of the band 0-200k, not inside it.
    spanned = [threshold for threshold in thresholds if lower < threshold < upper - 1]
    if not spanned:
        return [], [card]
    # A row whose calls total no more than the threshold has no call above it.
    omission = (
        f"the surcharge on any prompts over {spanned[0]:,} tokens, which the row's context band does not separate"
    )
    return spanned[:1], [card, replace(card, omission=omission)]
