"""The projection of a fix's saving to the next 30 days, from the rate at which it saves at the end of the log."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import accumulate
from math import inf, sqrt
from typing import NamedTuple

import polars as pl

from cachebill.calculator.workload import DAYS_PER_MONTH
from cachebill.core.money import UNITS_PER_USD
from cachebill.rates.peak_hours import DAY_SECONDS

MIN_LOG_DAYS = 6
"""A log has to span most of a week to be projected to a month."""
_DAYS_PER_WEEK = 7
_MAX_HISTORY_DAYS = 91
_MAX_IDLE_SECONDS = 4 * DAY_SECONDS
"""A long weekend. A longer gap can separate outlying calls from the rest, or show that a workload has ended."""
_MAX_OUTLIER_FRACTION = 0.02
_STOP_RATIO, _MIN_CALLS_AFTER_STOP = 3, 20
"""Something has stopped if it has been absent for this multiple of its longest earlier absence."""
_MIN_CHANGE_SCORE, _MIN_CHANGE_RATIO = 5, 1.5
"""The saving per call has changed if it moved by this many standard errors, and by this factor."""


_TIME = pl.col("time")


class _Timeline(NamedTuple):
    """Some calls in time order, and the positions among them of those that save money."""

    start_time: float
    end_time: float
    max_gap_seconds: float
    call_count: int
    saving_count: int
    first_position: int
    last_position: int
    max_position_step: int


class _DailySaving(NamedTuple):
    age_days: int
    """The 24-hour window, counted back from the end of the log."""
    usd: float
    call_count: int


class LogSpan(NamedTuple):
    """The dated calls of a log, without outliers."""

    start_time: float
    end_time: float
    earlier_call_counts: Sequence[int]
    """Item `i` counts the calls that are at least `i` days older than the last, for up to two weeks."""


def measure_log_span(times: pl.Series) -> LogSpan | None:
    """Return the span of the calls at `times`, in ascending order and 0 if undated, or None if too short to project."""
    times = times.to_frame("time").filter(_TIME > 0).filter(_is_inlier())["time"]
    if times.is_empty() or times[-1] - times[0] < MIN_LOG_DAYS * DAY_SECONDS:
        return None
    bounds = pl.Series([times[-1] - age_days * DAY_SECONDS for age_days in range(2 * _DAYS_PER_WEEK + 1)])
    return LogSpan(times[0], times[-1], times.search_sorted(bounds, "right").to_list())


class SavingProjector:
    """Projects savings on the calls of one log, whose last call stands for the present."""

    def __init__(self, times: pl.Series, span: LogSpan | None) -> None:
        """`times` has the time of each call, and `span` is that of the whole log."""
        self._times, self._span = times, span

    def project_monthly_savings(
        self, call_savings: pl.LazyFrame, is_sporadic: Callable[[int], bool]
    ) -> dict[int, Decimal] | None:
        """Return, by `key`, the saving in USD in the next 30 days unless it is 0; or None if the log is too short.

        For each `key`, `call_savings` has `call_index` and `saving` for every call of a workload, in order, also where
        the saving is 0. If the cause `is_sporadic`, as a person's habit is, a run of calls without it does not show
        that it has stopped.
        """
        if (span := self._span) is None:
            return None
        rows = call_savings.select(
            "key", time=pl.lit(self._times).gather("call_index"), usd=pl.col("saving").cast(pl.Float64) / UNITS_PER_USD
        ).collect()
        rows = rows.filter(_TIME > 0, span.end_time >= _TIME)
        timelines = _summarize_timelines(rows)
        if any(timeline.max_gap_seconds > _MAX_IDLE_SECONDS for timeline in timelines.values()):
            timelines = _summarize_timelines(rows := rows.filter(_is_inlier().over("key")))
        age_days = ((span.end_time - _TIME) / DAY_SECONDS).cast(pl.UInt32).alias("age_days")
        totals = rows.group_by("key", age_days).agg(pl.sum("usd"), pl.len()).sort("age_days", descending=True)
        days: dict[int, list[_DailySaving]] = defaultdict(list)
        for key, *day in totals.filter(pl.col("age_days") < _MAX_HISTORY_DAYS).iter_rows():
            days[key].append(_DailySaving(*day))
        savings = {}
        for key, timeline in timelines.items():
            if not (_has_workload_ended(timeline, span) or (not is_sporadic(key) and _has_fault_stopped(timeline))):
                daily_saving = _estimate_daily_saving(days[key], timeline.start_time, span)
                saving = round(Decimal(max(0, daily_saving * DAYS_PER_MONTH)), 6)
                savings[key] = round(saving, 2) or saving
        return savings


def _summarize_timelines(rows: pl.DataFrame) -> dict[int, _Timeline]:
    positions = (pl.col("usd") > 0).arg_true()
    values = (
        *(_TIME.first(), _TIME.last(), _TIME.diff().max(), pl.len()),
        *(positions.len(), positions.first(), positions.last(), positions.diff().max()),
    )
    totals = rows.group_by("key").agg(value.alias(name) for name, value in zip(_Timeline._fields, values, strict=True))
    return {key: _Timeline(*fields) for key, *fields in totals.fill_null(0).iter_rows()}


def _estimate_daily_saving(days: Sequence[_DailySaving], start_time: float, span: LogSpan) -> float:
    """Return the mean USD a day since the saving per call last changed, over whole weeks if there are any."""
    span_days = min((span.end_time - start_time) / DAY_SECONDS, _MAX_HISTORY_DAYS)
    while change_index := _find_change(days):
        days = days[change_index:]
        # The change may lie anywhere in its day, so that day counts only if it is the last with calls.
        span_days = days[0].age_days + (len(days) == 1)
    if span_days >= _DAYS_PER_WEEK:
        window_days = int(span_days // _DAYS_PER_WEEK * _DAYS_PER_WEEK)
        return sum(day.usd for day in days if day.age_days < window_days) / window_days
    # Rounding up takes the night before a workload's first call as part of its first day.
    window_days = max(1, -int(-span_days // 1))
    usd = sum(day.usd for day in days if day.age_days < window_days)
    return usd / _count_average_days(span, window_days)


def _count_average_days(span: LogSpan, day_count: int) -> float:
    """Return the length in average days of the last `day_count` days, at most 7, going by the calls a week earlier."""
    if span.start_time > span.end_time - (day_count + _DAYS_PER_WEEK - 1) * DAY_SECONDS:
        return day_count
    first, middle, last = (
        span.earlier_call_counts[age] for age in (day_count + _DAYS_PER_WEEK, _DAYS_PER_WEEK, day_count)
    )
    return day_count if middle - first < _MIN_CALLS_AFTER_STOP else _DAYS_PER_WEEK * (middle - first) / (last - first)


def _is_inlier() -> pl.Expr:
    """Return, for rows that are sorted by `time`, False for the few at either end that a long gap cuts off."""
    index, max_count = pl.int_range(pl.len()), (_MAX_OUTLIER_FRACTION * pl.len()).floor().clip(1)
    run_start = pl.when(_TIME.diff() > _MAX_IDLE_SECONDS).then(index)
    start = pl.when(run_start <= max_count).then(run_start).max().fill_null(0)
    end = pl.when(run_start > start, pl.len() - run_start <= max_count).then(run_start).min().fill_null(pl.len())
    return index.is_between(start, end, "left")


def _has_workload_ended(timeline: _Timeline, span: LogSpan) -> bool:
    return span.end_time - timeline.end_time > max(_MAX_IDLE_SECONDS, _STOP_RATIO * timeline.max_gap_seconds)


def _has_fault_stopped(timeline: _Timeline) -> bool:
    """Return whether the latest calls, unlike earlier ones, have nothing to save."""
    if not timeline.saving_count:
        return True
    # A rare fault shows its usual interval in the calls before its first occurrence too.
    is_rare = timeline.saving_count < _MIN_CALLS_AFTER_STOP
    longest_run = max(timeline.max_position_step, timeline.first_position if is_rare else 0)
    return timeline.call_count - timeline.last_position > max(_MIN_CALLS_AFTER_STOP, _STOP_RATIO * longest_run)


def _find_change(days: Sequence[_DailySaving]) -> int:
    """Return the index of the first day after the clearest change in the saving per call, or 0 if there is none."""
    if len(days) <= 3:
        return 0
    usd, call_counts = list(accumulate(day.usd for day in days)), list(accumulate(day.call_count for day in days))
    sum_of_squares, scores = sum(day.usd**2 / day.call_count for day in days), [0.0]
    for old_usd, old_count in zip(usd[:-1], call_counts, strict=False):
        new_usd, new_count = usd[-1] - old_usd, call_counts[-1] - old_count
        old_rate, new_rate = old_usd / old_count, new_usd / new_count
        # The score is the t-statistic of the difference in saving per call, or 0 if the difference is small.
        squared_error = max(0, sum_of_squares - old_rate * old_usd - new_rate * new_usd)
        standard_error = sqrt(squared_error / (len(days) - 2) * (1 / old_count + 1 / new_count))
        is_large = max(old_rate, new_rate) > _MIN_CHANGE_RATIO * max(0, min(old_rate, new_rate))
        scores.append(0 if not is_large else abs(new_rate - old_rate) / standard_error if standard_error else inf)
    return scores.index(max(scores)) if max(scores) >= _MIN_CHANGE_SCORE else 0
