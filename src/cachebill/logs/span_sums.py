"""The check that the calls below an agent's span add up to its usage. An exporter may drop or sample spans."""

from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter

import polars as pl

from cachebill.logs.span_batches import HAS_USAGE, IS_REMOVED, IS_SUM, MAX_TRACE_DEPTH, SpanBatch

_SUM_FLAGS = (IS_SUM | HAS_USAGE, IS_SUM | HAS_USAGE | IS_REMOVED)


def find_short_sums(batches: Sequence[SpanBatch], duplicate_keys: Collection[int]) -> set[int]:
    """Return the keys of the sums in `batches` that have more output tokens than the calls below them.

    Input counts are not compared, since a sum and its calls may differ in whether they include cached tokens.
    """
    if not any(flags in batch.flags for batch in batches for flags in _SUM_FLAGS):
        return set()
    spans = _build_frame(batches, key="keys", flags="flags", output="output_counts").unique("key", keep="first")
    parents = _build_frame(batches, key="child_keys", parent="parent_keys").unique("key", keep="first")
    is_duplicate = pl.col("key").is_in(pl.Series(list(duplicate_keys), dtype=pl.UInt64).implode())
    level = spans.filter(pl.col("flags") == HAS_USAGE, ~is_duplicate).select("key", "output")
    levels = [level.clear()]
    while level.height and len(levels) <= MAX_TRACE_DEPTH:  # A corrupt file may have a cycle.
        level = level.join(parents, "key").group_by(key="parent").agg(pl.sum("output"))
        levels.append(level)
    descendants = pl.concat(levels).group_by("key").agg(descendant_output=pl.sum("output"))
    sums = spans.filter(pl.col("flags").is_in(_SUM_FLAGS)).join(descendants, "key", "left")
    return set(sums.filter(pl.col("output") > pl.col("descendant_output").fill_null(0))["key"])


def _build_frame(batches: Sequence[SpanBatch], **attributes: str) -> pl.DataFrame:
    """Return a column for each of `attributes`, with the values of all `batches`."""
    return pl.DataFrame(
        {name: list(chain.from_iterable(map(attrgetter(field), batches))) for name, field in attributes.items()},
        dict.fromkeys(attributes, pl.UInt64),
    )
