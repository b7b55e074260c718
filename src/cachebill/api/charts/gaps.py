"""A histogram of the gaps between calls, against the TTLs on offer."""

from itertools import pairwise
from math import inf

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from cachebill.api.analysis import Analysis
from cachebill.diagnose.causes import Cause

_BIN_EDGES_SECONDS = (10, 60, 300, 900, 3600, 4 * 3600, 86400, inf)


class GapBin(Struct, frozen=True):
    """The calls whose gap was above `min_seconds` and at most `max_seconds`."""

    min_seconds: float
    max_seconds: float
    call_count: int
    expired_count: int
    ttls_seconds: tuple[float, ...]
    """The TTLs that span this bin's gaps, and not the next bin's."""


def build_gap_histogram(analysis: Analysis) -> list[GapBin]:
    """Return the bins, or none if no dated call follows another.

    The gap of a call that opens a conversation is the time since its prefix was last used.
    """
    calls = analysis.calls
    ttls = {ttl.seconds for rules in calls.cache_rules for ttl in rules.ttls}
    edges = sorted({*_BIN_EDGES_SECONDS, *ttls})
    earlier_time = pl.col("time").gather(pl.coalesce("predecessor_index", analysis.outcomes["source_index"]))
    gaps = calls.frame.select("call_index", gap=pl.when(earlier_time > 0).then(pl.col("time") - earlier_time))
    expiries = analysis.misses.filter(pl.col("cause") == Cause.EXPIRED).unique("call_index", keep="last")
    counts = (
        analysis.dataset.select_rows(gaps)
        .join(expiries.select("call_index", "idle_seconds"), on="call_index", how="left")
        .select("idle_seconds", gap=pl.coalesce("idle_seconds", "gap"))
        .drop_nulls("gap")
        .with_columns(bin_index=pl.lit(pl.Series(edges, dtype=pl.Float64)).search_sorted(pl.col("gap"), side="left"))
        .group_by("bin_index")
        .agg(pl.len(), pl.col("idle_seconds").count())
    )
    counts_by_bin = {bin_index: bin_counts for bin_index, *bin_counts in counts.iter_rows()}
    bins: list[GapBin] = []
    for bin_index, (min_seconds, max_seconds) in enumerate(pairwise([0, *edges]) if counts_by_bin else ()):
        call_count, expired_count = counts_by_bin.get(bin_index, (0, 0))
        ending_ttls = (max_seconds,) if max_seconds in ttls else ()
        if call_count or (ending_ttls and not bins):
            bins.append(GapBin(min_seconds, max_seconds, call_count, expired_count, ending_ttls))
        elif ending_ttls:
            bins[-1] = replace(bins[-1], ttls_seconds=bins[-1].ttls_seconds + ending_ttls)
    return bins
