"""Sampling of a large workload, so that the search can replay it many times."""

from random import Random

import polars as pl

SEARCH_CALL_BUDGET = 18_000
"""The calls that are searched in a whole log. The selected policies are then validated on all calls."""
MIN_SAMPLE_CALLS = 1500
MAX_CALLS_FOR_EXACT_BOUND = 100_000
"""In a larger log, the lower bound of a workload that is searched on a sample is estimated from that sample."""
_BODY_COST_FACTOR = 12
"""A call with a request body takes about this many times as long to replay as one with usage only."""
_WINDOW_COUNT = 3
"""Kept small, because each window starts with a cold cache, which penalizes the long TTL."""


def compute_sample_size(workload_call_count: int, total_call_count: int, has_bodies: bool) -> int:
    """Return a workload's part of `SEARCH_CALL_BUDGET`."""
    budget = SEARCH_CALL_BUDGET * workload_call_count // total_call_count
    return max(MIN_SAMPLE_CALLS, budget // (_BODY_COST_FACTOR if has_bodies else 1))


def sample_calls(call_indexes: pl.Series, conversation_ids: pl.Series, sample_size: int) -> pl.Series:
    """Return about `sample_size` of `call_indexes`, in order. `conversation_ids` is indexed by call.

    The sample is whole conversations from the entire time range. A conversation longer than `sample_size` contributes
    its middle.
    """
    if len(call_indexes) <= sample_size:
        return call_indexes
    rows = pl.DataFrame([call_indexes, conversation_ids.gather(call_indexes)])
    conversations = rows["conversation_id"].unique(maintain_order=True)
    if 2 * len(conversations) > len(call_indexes):
        return _sample_windows(call_indexes, sample_size)
    conversation_count = max(1, round(len(conversations) * sample_size / len(call_indexes)))
    selected = conversations.gather(Random(0).sample(range(len(conversations)), conversation_count))
    position = pl.int_range(pl.len()) - (pl.len().cast(pl.Int64) - sample_size).clip(0) // 2
    rows = rows.filter(pl.col("conversation_id").is_in(selected.implode()))
    sample = rows.filter(position.is_between(0, sample_size, "left").over("conversation_id"))["call_index"]
    return _slice_middle(sample if 4 * len(sample) >= sample_size else call_indexes, 2 * sample_size)


def _sample_windows(call_indexes: pl.Series, sample_size: int) -> pl.Series:
    """Return contiguous runs of calls.

    Single-turn calls hit only on each other's entries, so a random sample would lengthen the gaps between them.
    """
    step = len(call_indexes) // _WINDOW_COUNT
    windows = (call_indexes[start : start + step] for start in range(0, step * _WINDOW_COUNT, step))
    return pl.concat(_slice_middle(window, sample_size // _WINDOW_COUNT) for window in windows)


def _slice_middle(call_indexes: pl.Series, length: int) -> pl.Series:
    return call_indexes.slice(max(0, (len(call_indexes) - length) // 2), length)
