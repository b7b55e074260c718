"""The rate card and cache rules of each call, as columns of the `calls` table."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import polars as pl

from cachebill.billing.cost import CostBreakdown, TokenRates, compute_token_costs, get_token_rates
from cachebill.billing.label_counts import LabelCounts
from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, CallTable, DataType, look_up
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.card import RateCard
from cachebill.rates.catalog import Catalog
from cachebill.rates.rules import CacheRules
from cachebill.rates.schedule import Card

_PERIOD_STARTS_SCHEMA = {"endpoint_id": pl.UInt32, "time": pl.Float64, "rate_period_id": pl.UInt32}


class RatePeriod(NamedTuple):
    """What applies to one endpoint for as long as no price, rule or peak hour changes."""

    long_context_thresholds: tuple[int, ...]
    cards: tuple[Card, ...]
    """One more than there are thresholds."""
    cache_rules: CacheRules


@dataclass(frozen=True, kw_only=True, eq=False)
class RatedCalls(CallTable):
    """Calls with the columns `rate_period_id` and `rate_card_id`."""

    catalog: Catalog
    rate_periods: Sequence[RatePeriod]
    other_tag_names: frozenset[str] = frozenset()
    """Tags that are dimensions even if no call here has them, such as those of the log's other partitions."""
    label_counts: LabelCounts | None = None
    """That of the whole log, if this is one partition of it."""

    @cached_property
    def rate_cards(self) -> Sequence[Card]:
        """By `rate_card_id`."""
        return [card for period in self.rate_periods for card in period.cards]

    @cached_property
    def cache_rules(self) -> Sequence[CacheRules]:
        """By `rate_period_id`."""
        return [period.cache_rules for period in self.rate_periods]

    @cached_property
    def rules_column(self) -> Sequence[CacheRules]:
        return list(map(self.cache_rules.__getitem__, self.get_column("rate_period_id")))

    def map_cache_models(self, attribute: str, dtype: DataType) -> pl.Expr:
        """Return an expression for an attribute of each row's cache model, such as `rules.minimum_tokens`."""
        values = map(attrgetter(attribute), map(get_cache_model, self.cache_rules))
        return look_up(values, dtype, pl.col("rate_period_id"))

    def select_rate_card(self, prompt_tokens: pl.Expr = PROMPT_TOKENS) -> pl.Expr:
        """Return the `rate_card_id` for a prompt of this size, on rows that have a `rate_period_id`."""
        period_id = pl.col("rate_period_id")
        first_card_ids = accumulate((len(period.cards) for period in self.rate_periods), initial=0)
        card_id = look_up(first_card_ids, pl.UInt32, period_id)
        all_thresholds = [period.long_context_thresholds for period in self.rate_periods]
        for rank in range(max(map(len, all_thresholds), default=0)):
            thresholds = (thresholds[rank] if rank < len(thresholds) else None for thresholds in all_thresholds)
            card_id += (prompt_tokens > look_up(thresholds, pl.Int64, period_id)).fill_null(False).cast(pl.UInt32)
        return card_id.alias("rate_card_id")

    def get_rates(self, card_id: pl.Expr | None = None, dtype: DataType = pl.Int128) -> TokenRates[pl.Expr]:
        """Return expressions for the rates of a card, by default `rate_card_id`. They are null where it is unpriced."""
        card_id = pl.col("rate_card_id") if card_id is None else card_id
        return TokenRates._make(pl.lit(column.cast(dtype)).gather(card_id) for column in self._rate_table)

    def has_read_rate(self) -> pl.Expr:
        """Return whether each row's card is priced and has a rate for cache reads."""
        flags = (isinstance(card, RateCard) and card.read is not None for card in self.rate_cards)
        return look_up(flags, pl.Boolean, pl.col("rate_card_id"))

    def get_token_costs(self) -> CostBreakdown[pl.Expr]:
        """Return expressions for the token costs of rows that have the five counts of `Usage`."""
        return compute_token_costs(self.get_rates(), tuple(map(pl.col, USAGE_COLUMNS)))

    @cached_property
    def _rate_table(self) -> pl.DataFrame:
        no_rates = (None,) * len(TokenRates._fields)
        rows = [tuple(get_token_rates(card)) if isinstance(card, RateCard) else no_rates for card in self.rate_cards]
        return pl.DataFrame(rows, schema=dict.fromkeys(TokenRates._fields, pl.Int128), orient="row")


def assign_rates(calls: CallTable, catalog: Catalog) -> RatedCalls:
    """Return `calls` with the rates and cache rules in force at each call's own time."""
    period_ids: dict[RatePeriod, int] = {}
    period_starts = []
    times_by_endpoint = calls.frame.group_by("endpoint_id", maintain_order=True).agg("time")
    for endpoint_id, times in zip(times_by_endpoint["endpoint_id"], times_by_endpoint["time"], strict=True):
        schedule, index = catalog.get_schedule(calls.endpoints[endpoint_id]), 0
        while index < len(times):
            _, end_time, thresholds, cards, cache_rules = schedule.get_span(times[index])
            period_id = period_ids.setdefault(RatePeriod(tuple(thresholds), tuple(cards), cache_rules), len(period_ids))
            period_starts.append((endpoint_id, times[index], period_id))
            index = times.search_sorted(end_time)
    periods = pl.DataFrame(period_starts, schema=_PERIOD_STARTS_SCHEMA, orient="row")
    frame = calls.frame.drop("rate_period_id", strict=False)
    frame = frame.join_asof(periods, on="time", by="endpoint_id", check_sortedness=False)
    table_fields: dict[str, Any] = {field.name: getattr(calls, field.name) for field in fields(CallTable)}
    table_fields["frame"] = frame
    rated_calls = RatedCalls(**table_fields, catalog=catalog, rate_periods=list(period_ids))
    return rated_calls.with_columns(rated_calls.select_rate_card())
