"""Whether a missing breakpoint would pay for itself. Where it would not, leaving it out is the right choice."""

import polars as pl

from cachebill.diagnose.causes import Cause, Pattern
from cachebill.diagnose.observations import map_ttl_seconds
from cachebill.rates.cache_models import TtlIndex
from cachebill.replay.linking import LinkedCalls

_MIN_COLD_STARTS = 20
"""Fewer unrepeated prompts than this, as in a test suite, do not show how often a prompt repeats in production."""


def mark_unprofitable_breakpoints(calls: LinkedCalls, observations: pl.DataFrame, misses: pl.DataFrame) -> pl.DataFrame:
    """Return `misses` with `Pattern.UNPROFITABLE` on the missing breakpoints that would save nothing under any TTL.

    The misses of one cause on one endpoint are evaluated together, since one change fixes them all.
    """
    cause, token_count = pl.col("cause"), pl.col("token_count")
    is_missing = cause.is_in([Cause.CACHING_OFF, Cause.BREAKPOINT_MISPLACED]) & ~pl.col("is_beyond_lookback")
    if not misses.select((is_missing & (token_count > 0)).any()).item():
        return misses
    columns = "time", "conversation_id", "uncached", "endpoint_id", "rate_period_id", "rate_card_id"
    rows = misses.hstack(observations.select(columns)[misses["call_index"]])
    # Every call of the compared call's conversation would have refreshed a prefix that conversations share.
    compared = observations.select("conversation_id", end_time=pl.max("time").over("conversation_id"))
    conversation_id, end_time = (pl.lit(column).gather("compared_call_index") for column in compared)
    idle_seconds = (
        pl.when(conversation_id != pl.col("conversation_id")).then(pl.col("time") - end_time).otherwise("idle_seconds")
    )
    group = "endpoint_id", "cause", "group_key", "is_beyond_lookback"
    cold_start_count = ((cause == Cause.COLD_START) & (pl.col("uncached") >= token_count)).sum().over("endpoint_id")
    rows = rows.with_columns(
        unread_count=pl.when(cold_start_count >= _MIN_COLD_STARTS, cause=Cause.CACHING_OFF)
        .then(cold_start_count)
        .otherwise(0)
    )
    rates, savings = calls.get_rates(), []
    for ttl_index, write_rate in ((TtlIndex.SHORT, rates.write_short), (TtlIndex.LONG, rates.write_long)):
        premium = ((write_rate - rates.uncached).clip(0) * pl.min_horizontal(token_count, "uncached")).cast(pl.Float64)
        is_hit = idle_seconds <= map_ttl_seconds(calls, ttl_index)
        saving = pl.when(is_hit).then(pl.col("cost").cast(pl.Float64)).otherwise(-premium)
        savings.append((saving - premium * pl.col("unread_count") / pl.len().over(group)).alias(ttl_index.name))
    is_unprofitable = pl.all_horizontal(pl.sum(*TtlIndex.__members__).over(group) <= 0) & (
        (pl.col("cost") > 0).any().over(group)
    )
    pattern = pl.when(is_missing, is_unprofitable).then(pl.lit(Pattern.UNPROFITABLE)).otherwise("pattern")
    return misses.with_columns(rows.with_columns(savings).select(pattern=pattern.cast(misses.schema["pattern"])))
