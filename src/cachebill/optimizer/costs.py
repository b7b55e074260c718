"""The cost of each call of a replay, with its pings: in Polars or, for a small workload, in one Python loop.

Both give what `Ledger.get_call_costs` does, which takes too long for every policy of a search. An unpriced call costs
0, as it does in a total. Storage is omitted, since no policy changes it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import chain
from math import gcd

import polars as pl

from cachebill.billing.cost import TokenRates, compute_token_costs, get_token_rates
from cachebill.billing.ledger import Ledger
from cachebill.billing.line_items import has_line_items
from cachebill.billing.rating import RatedCalls
from cachebill.core.call import Detail
from cachebill.core.calls import USAGE_COLUMNS, look_up
from cachebill.rates.card import RateCard
from cachebill.rates.schedule import Card
from cachebill.replay.predictions import Replay

_NO_RATES = TokenRates(0, 0, 0, 0, 0, 0)
_SLICE_ROW_COUNT = 200_000
_MAX_INT64_RATE = 2**30
"""With rates below this, the cost of a call that is small enough to replay fits in 64 bits."""


def price_replay(result: Replay) -> pl.Series:
    """Return the cost of each replayed call."""
    costs = pl.concat(price_usage(result.rated_calls, usage) for usage in result.iter_predicted_usage())
    if not result.ping_count:
        return costs
    call_count = len(result.call_indexes)
    pings = pl.DataFrame([result.counts["call_index"][call_count:], costs[call_count:]]).group_by("call_index").sum()
    rows, costs = result.call_index_column.search_sorted(pings["call_index"]), costs[:call_count].rechunk()
    return costs.scatter(rows, costs.gather(rows) + pings["cost"])


def price_usage(calls: RatedCalls, usage: pl.DataFrame) -> pl.Series:
    """Return the cost of each row of `usage`, which is in the form of `Replay.predicted_usage`."""
    if usage.height > _SLICE_ROW_COUNT:
        return pl.concat(price_usage(calls, part) for part in usage.iter_slices(_SLICE_ROW_COUNT))
    all_rates = list(map(_get_rates, calls.rate_cards))
    # Rates are multiples of a large unit, in which they can be multiplied ten times as fast as 128-bit integers.
    unit = gcd(*chain.from_iterable(all_rates)) or 1
    dtype = pl.Int64 if max(map(max, all_rates)) < _MAX_INT64_RATE * unit else pl.Int128
    rates = TokenRates[pl.Expr]._make(
        look_up((rate // unit for rate in column), dtype, pl.col("rate_card_id"))
        for column in zip(*all_rates, strict=True)
    )
    is_priced = pl.col("has_usage") & ((pl.col("read") == 0) | calls.has_read_rate())
    total = compute_token_costs(rates, tuple(map(pl.col, USAGE_COLUMNS))).total
    rows = usage.hstack(calls.frame[["rate_period_id", "detail_id"]][usage["call_index"]])
    costs, has_items = rows.with_columns(calls.select_rate_card()).select(
        cost=pl.when(is_priced).then(total).otherwise(0).cast(pl.Int128) * pl.lit(unit, pl.Int128),
        has_items=calls.map_details(has_line_items if "is_logged" in usage else _has_side_costs, pl.Boolean)
        & ~pl.col("is_ping"),
    )
    if has_items.any():
        itemized = Ledger(calls, usage.filter(has_items), include_storage=False).get_call_costs()
        costs = costs.scatter(has_items.arg_true(), itemized["cost"].fill_null(0))
    return costs


def can_price_directly(calls: RatedCalls, call_indexes: Sequence[int]) -> bool:
    """Return whether these calls are billed only for the tokens that a replay predicts."""
    details = filter(None, map(calls.detail_column.__getitem__, call_indexes))
    return not any(detail.has_tool_loop or _has_side_costs(detail) for detail in details)


def price_directly(result: Replay, max_reads: Iterable[int] | None = None) -> list[int]:
    """Return the cost of the predicted tokens of each replayed call.

    With `max_reads`, it is the cost if the first calls read that much of their prompts, and wrote nothing.
    """
    calls, columns, ratios, call_indexes = result.rated_calls, result.columns, result.token_ratios, result.call_indexes
    sizes, reads, short_writes, long_writes = (
        columns.prompt_tokens,
        columns.read,
        columns.write_short,
        columns.write_long,
    )
    period_ids: Sequence[int] = calls.get_column("rate_period_id")
    outputs = calls.get_column("output")
    periods: list[tuple[Sequence[int], list[tuple[TokenRates[int], bool]]]] = [
        (thresholds, [(_get_rates(card), isinstance(card, RateCard) and card.read is not None) for card in cards])
        for thresholds, cards, _ in calls.rate_periods
    ]

    def price_row(index: int, size: int, read: int, write_short: int, write_long: int, output: int) -> int:
        thresholds, cards = periods[period_ids[index]]
        (uncached_rate, read_rate, short_rate, long_rate, output_rate, fee), has_read_rate = cards[
            bisect_left(thresholds, size)
        ]
        if read and not has_read_rate:
            return 0
        input_cost = uncached_rate * (size - read - write_short - write_long) + read_rate * read
        return input_cost + short_rate * write_short + long_rate * write_long + output_rate * output + fee

    if ratios:
        outputs = [round(output * ratio) for output, ratio in zip(outputs, ratios, strict=True)]
    if max_reads is not None:
        pairs = zip(call_indexes, max_reads, strict=False)
        return [price_row(i, sizes[i], min(read, sizes[i]), 0, 0, outputs[i]) for i, read in pairs]
    costs = [price_row(i, sizes[i], reads[i], short_writes[i], long_writes[i], outputs[i]) for i in call_indexes]
    for row, index in enumerate(columns.ping_call_indexes, len(calls)):
        cost = price_row(index, sizes[row], reads[row], short_writes[row], long_writes[row], 0)
        costs[bisect_left(call_indexes, index)] += cost
    return costs


def _get_rates(card: Card) -> TokenRates[int]:
    return get_token_rates(card) if isinstance(card, RateCard) else _NO_RATES


def _has_side_costs(detail: Detail) -> bool:
    """Return whether a call whose usage is predicted costs more than its tokens."""
    return bool(detail.sub_requests or detail.units)
