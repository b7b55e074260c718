"""The cost of each miss, and the long-context and peak-hour surcharges. Each is a difference between two bills."""

from collections.abc import Callable
from operator import attrgetter

import polars as pl

from cachebill.billing.cost import TokenRates, compute_token_costs, get_token_rates
from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import DataType, look_up
from cachebill.core.frames import concat_rows
from cachebill.diagnose.causes import Basis, Cause
from cachebill.diagnose.misses import IS_WASTE, NO_MISSES, select_misses
from cachebill.rates.card import RateCard
from cachebill.replay.policies import MAX_TRIM_RATIO


def add_miss_costs(calls: RatedCalls, observations: pl.DataFrame, misses: pl.DataFrame) -> pl.DataFrame:
    """Return `misses` with `cost`: what was billed for the tokens, minus what reading them would have cost.

    A write that is never read is compared with uncached input instead, and is dropped if it had no premium.
    """
    usage = observations.select("read", "write_short", "write_long", "rate_card_id")[misses["call_index"]]
    start_token, token_count, rates = pl.col("start_token"), pl.col("token_count"), calls.get_rates()
    uncached, write_short, write_long = _split_range_by_rate(start_token, start_token + token_count)
    is_never_read = pl.col("cause") == Cause.NEVER_READ
    optimal_cost = (
        pl.when(is_never_read)
        .then(_compute_cost(rates, (token_count, 0, 0, 0, 0)))
        .otherwise(_compute_cost(rates, (0, token_count, 0, 0, 0)))
    )
    cost = (
        pl.when(cause=Cause.COLD_START)
        .then(0)
        .when(calls.has_read_rate())
        .then(_compute_cost(rates, (uncached, 0, write_short, write_long, 0)) - optimal_cost)
    )
    priced = misses.hstack(usage).lazy().with_columns(cost=cost).select(misses.columns)
    return priced.remove(is_never_read, pl.col("cost") <= 0).collect()


def compute_read_saving(calls: RatedCalls, token_count: pl.Expr) -> pl.Expr:
    """Return an expression for the cost of `token_count` uncached tokens, minus that of reading them."""
    rates = calls.get_rates()
    saving = _compute_cost(rates, (token_count, 0, 0, 0, 0)) - _compute_cost(rates, (0, token_count, 0, 0, 0))
    return pl.when(calls.has_read_rate()).then(saving)


def find_surcharges(calls: RatedCalls, observations: pl.DataFrame, misses: pl.DataFrame) -> pl.DataFrame:
    """Return a priced row for each call that was just over a long-context threshold, and each one in peak hours.

    Tokens that `misses` already accounts for are priced as cache reads, so that no cost is counted twice.
    """
    card_id, lower_card_id, prompt_tokens = pl.col("rate_card_id"), pl.col("lower_card_id"), pl.col("prompt_tokens")
    threshold = _map_cards(
        calls, lambda card: card.long_context_threshold if card.is_long_context else None, pl.Int64, card_id
    )
    is_just_over = prompt_tokens <= MAX_TRIM_RATIO * threshold
    is_peak = _map_cards(calls, lambda card: card.off_peak is not None, pl.Boolean, card_id) & (pl.col("time") > 0)
    if (rows := observations.filter("is_single_prompt", is_just_over | is_peak)).is_empty():
        return NO_MISSES
    lost_tokens = (
        misses.filter(IS_WASTE, pl.col("cause") != Cause.NEVER_READ)
        .group_by("call_index")
        .agg(lost_tokens=pl.sum("token_count"))
    )
    rows = rows.join(lost_tokens, "call_index", "left").with_columns(
        lower_card_id=pl.when(is_just_over).then(calls.select_rate_card(threshold)).otherwise(card_id),
        basis=pl.col("basis").replace(Basis.INFERRED, Basis.BILLED),
    )
    uncached, write_short, write_long = _split_range_by_rate(
        pl.col("read") + pl.col("lost_tokens").fill_null(0), prompt_tokens
    )
    usage = uncached, prompt_tokens - uncached - write_short - write_long, write_short, write_long, pl.col("output")
    # Peak hours are priced below the threshold, so that the two surcharges do not overlap.
    lower_cost = _compute_cost(calls.get_rates(lower_card_id), usage)
    long_context = select_misses(
        rows.filter(is_just_over),
        cause=Cause.PRICE_CLIFF,
        token_count=prompt_tokens,
        description=_map_cards(calls, _describe_threshold, pl.String, card_id),
        cost=_compute_cost(calls.get_rates(), usage) - lower_cost,
    )
    peak_hours = select_misses(
        rows.filter(is_peak),
        cause=Cause.PEAK_HOURS,
        token_count=prompt_tokens,
        description=_map_cards(calls, "the call ran during the peak hours of {0.model}".format, pl.String, card_id),
        cost=lower_cost - _compute_cost(_get_off_peak_rates(calls, lower_card_id), usage),
    )
    return concat_rows(long_context, peak_hours)


def _split_range_by_rate(start_token: pl.Expr, end_token: pl.Expr) -> tuple[pl.Expr, pl.Expr, pl.Expr]:
    """Return the uncached, short-TTL write and long-TTL write token counts in [`start_token`, `end_token`).

    A prompt is billed in this order: cache reads, long-TTL writes, short-TTL writes, uncached input.
    """
    long_end = pl.col("read") + pl.col("write_long")
    short_end = long_end + pl.col("write_short")
    write_long = (pl.min_horizontal(end_token, long_end) - start_token).clip(0)
    write_short = (pl.min_horizontal(end_token, short_end) - pl.max_horizontal(start_token, long_end)).clip(0)
    return (end_token - start_token).clip(0) - write_long - write_short, write_short, write_long


def _compute_cost(rates: TokenRates[pl.Expr], usage: tuple[pl.Expr | int, ...]) -> pl.Expr:
    return compute_token_costs(rates, usage, call_count=0).total


def _get_off_peak_rates(calls: RatedCalls, card_id: pl.Expr) -> TokenRates[pl.Expr]:
    def map_rate(name: str) -> pl.Expr:
        return _map_cards(
            calls, lambda card: attrgetter(name)(get_token_rates(card.off_peak or card)), pl.Int128, card_id
        )

    return TokenRates._make(map(map_rate, TokenRates._fields))


def _map_cards(calls: RatedCalls, function: Callable[[RateCard], object], dtype: DataType, card_id: pl.Expr) -> pl.Expr:
    """Return an expression for `function` of each row's rate card, which is null where the call is unpriced."""
    return look_up(
        (function(card) if isinstance(card, RateCard) else None for card in calls.rate_cards), dtype, card_id
    )


def _describe_threshold(card: RateCard) -> str:
    threshold = f"the long-context threshold of {card.long_context_threshold or 0:,} tokens"
    return f"the prompt was just over {threshold}, which raises the rates for the whole request"
