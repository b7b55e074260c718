"""A test for a lasting drop in a daily cache hit rate, beyond the traffic's own variation.

The hit rate is a ratio estimator over clusters, a cluster being one conversation's calls on one day. Its variance has
two components: between clusters, and between days beyond what the clusters explain.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import accumulate, product
from operator import attrgetter
from statistics import NormalDist
from typing import NamedTuple

import polars as pl

_BASELINE_DAYS = 14
_WINDOW_DAYS = (3, 7, 14)
_FALSE_ALARM_PROBABILITY = 0.01
"""For a whole log: it is divided among all the days, windows and workloads that are tested."""
_MIN_DROP = 0.05
_STEEP_DROP = 0.2
_MIN_DROP_ON_FIRST_WEEKEND = 0.4
_MIN_CLUSTERS = 3
_PRIOR_DAY_DEVIATION = 0.05
"""The standard deviation between days that is assumed, with the weight of one day, before the baseline shows it."""
_SATURDAY = 5


class DailySums(NamedTuple):
    """Sums over one day's clusters. `read`, `prompt` and `missed` are a cluster's token counts."""

    day: date
    cluster_count: float
    read: float
    prompt: float
    missed: float
    read_squared: float
    read_times_prompt: float
    prompt_squared: float


class Drop(NamedTuple):
    t_statistic: float
    before: Sequence[DailySums]
    after: Sequence[DailySums]


def sum_clusters(clusters: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Return `keys` and the fields of `DailySums`, from a row for each cluster."""
    read, prompt = pl.col("read").cast(pl.Float64), pl.col("prompt").cast(pl.Float64)
    return (
        clusters.group_by(*keys, "day")
        .agg(
            pl.sum("cluster_count", "read", "prompt", "missed"),
            read_squared=(read * read).sum(),
            read_times_prompt=(read * prompt).sum(),
            prompt_squared=(prompt * prompt).sum(),
        )
        .sort(*keys, "day")
    )


def find_drop(days: Sequence[DailySums], tested_day_count: int) -> Drop | None:
    """Return the most significant drop in `days`. `tested_day_count` is over all workloads."""
    z = -NormalDist().inv_cdf(_FALSE_ALARM_PROBABILITY / (tested_day_count * len(_WINDOW_DAYS)))
    return max(_iter_significant_drops(days, z), key=lambda drop: drop.t_statistic, default=None)


def compute_hit_rate(days: Sequence[DailySums]) -> float:
    return sum(day.read for day in days) / sum(day.prompt for day in days)


def _iter_significant_drops(days: Sequence[DailySums], z: float) -> Iterator[Drop]:
    reads, prompts = (list(accumulate(map(attrgetter(name), days), initial=0)) for name in ("read", "prompt"))
    for index, window_days in product(range(1, len(days)), _WINDOW_DAYS):
        start, end = max(0, index - _BASELINE_DAYS), min(len(days), index + window_days)
        old_rate = (reads[index] - reads[start]) / (prompts[index] - prompts[start])
        size = old_rate - (reads[end] - reads[index]) / (prompts[end] - prompts[index])
        if size < _MIN_DROP or not _is_lasting(before := days[start:index], after := days[index:end], size):
            continue
        cluster_variance = _compute_cluster_variance(before)
        day_variance = _compute_day_variance(before, cluster_variance)
        # Where every call now misses, the clusters after have no variance, and the baseline's is the one to test with.
        variance = _compute_variance(before, cluster_variance, day_variance) + _compute_variance(
            after, max(cluster_variance, _compute_cluster_variance(after)), day_variance
        )
        t_statistic = size / math.sqrt(variance)
        # The first Cornish-Fisher term of Student's t quantile, since the variance is estimated from few days.
        if t_statistic >= z * (1 + (z * z + 1) / (4 * (len(before) + 2))):
            yield Drop(t_statistic, before, after)


def _is_lasting(before: Sequence[DailySums], after: Sequence[DailySums], size: float) -> bool:
    """Return whether most days `after` show the drop, and neither weekends nor shorter conversations explain it."""
    if min(sum(day.cluster_count for day in days) for days in (before, after)) < _MIN_CLUSTERS:
        return False
    low_day_count = 0
    for day in after:
        is_weekend = day.day.weekday() >= _SATURDAY
        similar_days = [other for other in before if (other.day.weekday() >= _SATURDAY) == is_weekend]
        min_drop = size / 2 if similar_days else max(size / 2, _MIN_DROP_ON_FIRST_WEEKEND)
        low_day_count += compute_hit_rate(similar_days or before) - day.read / day.prompt >= min_drop
    old_miss_rate, new_miss_rate = (
        sum(day.missed for day in days) / sum(day.prompt for day in days) for days in (before, after)
    )
    # Aggregate rows and calls with no session id may show no misses, so a steep drop needs none.
    return 2 * low_day_count > len(after) and (size >= _STEEP_DROP or new_miss_rate - old_miss_rate >= size / 3)


def _compute_cluster_variance(days: Sequence[DailySums]) -> float:
    """Return the variance of a cluster's hit rate, weighted by its squared size."""
    rate = compute_hit_rate(days)
    residual = sum(day.read_squared - 2 * rate * day.read_times_prompt + rate**2 * day.prompt_squared for day in days)
    return max(0.0, residual) / sum(day.prompt_squared for day in days)


def _compute_day_variance(days: Sequence[DailySums], cluster_variance: float) -> float:
    """Return the method-of-moments estimate of the variance between days."""
    rate, prompt, day_count = compute_hit_rate(days), sum(day.prompt for day in days), len(days)
    observed = sum(day.prompt * (day.read / day.prompt - rate) ** 2 for day in days) / prompt
    expected = sum(cluster_variance * day.prompt_squared / day.prompt for day in days) / prompt
    return (max(0.0, observed * day_count - expected * (day_count - 1)) + _PRIOR_DAY_DEVIATION**2) / day_count


def _compute_variance(days: Sequence[DailySums], cluster_variance: float, day_variance: float) -> float:
    """Return the variance of the hit rate of `days`."""
    weighted = sum(cluster_variance * day.prompt_squared + day_variance * day.prompt**2 for day in days)
    return weighted / sum(day.prompt for day in days) ** 2
