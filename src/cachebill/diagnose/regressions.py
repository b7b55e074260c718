"""Regressions: when a workload's cache hit rate dropped, whose calls they were, and what changed at that time."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, tzinfo
from decimal import Decimal
from functools import partial
from operator import attrgetter

import polars as pl
from msgspec import Struct

from cachebill.billing.dimensions import map_local_times
from cachebill.billing.rating import RatedCalls
from cachebill.core.call import Labels
from cachebill.core.calls import PROMPT_TOKENS
from cachebill.core.money import to_usd
from cachebill.core.partitions import Partitions
from cachebill.diagnose.causes import Cause
from cachebill.diagnose.hit_rate_drops import DailySums, Drop, compute_hit_rate, find_drop, sum_clusters
from cachebill.diagnose.misses import IS_WASTE
from cachebill.diagnose.observations import map_models
from cachebill.diagnose.owners import Owner, Owners, get_owners
from cachebill.logs.labels import names_end_user

_CLUSTERS_PER_AGGREGATE_ROW = 3
_CALLS_PER_CLUSTER = 20
"""A conversation with more calls than this on one day counts as several towards the minimum number of clusters."""
_TOLERANCE_CLUSTERS = 3
"""Fewer clusters than this do not show that a regression has ended."""
_NEW_CAUSE_FACTOR = 10
"""A new cause begins where its misses exceed their later rate divided by this."""
_MIN_LABEL_INCREASE = 0.4
"""A label is named if the fraction of calls that have it rose by this much when the regression began."""
_BATCH_ROW_COUNT = 500_000
_WORKLOAD = ("model", "client", "owner_id")
_HIT_RATE = (pl.sum("read") / pl.sum("prompt")).round(4)


class Regression(Struct, frozen=True, kw_only=True):
    """The field names are JSON keys, which `docs/report.md` describes."""

    model: str
    client: str
    owner: Owner
    day: date
    ended: date | None
    hit_rate_before: float
    hit_rate_after: float
    changed: tuple[str, ...]
    calls: int
    cause: Cause | None
    usd: Decimal


class RegressedCalls(Struct, frozen=True):
    regression: Regression
    call_indexes: pl.Series
    baseline_call_indexes: pl.Series


class _Search(Struct, frozen=True):
    """The state of the search in one partition."""

    rows: pl.DataFrame
    """The calls that no regression in `results` has, as affected calls or in its baseline."""
    results: list[RegressedCalls] = []
    days_by_workload: dict[tuple[object, ...], list[DailySums]] = {}


def find_regressions(
    tables: Partitions[RatedCalls], misses: Partitions[pl.DataFrame], timezone: tzinfo
) -> Partitions[list[RegressedCalls]]:
    """Return the most significant drop of each workload, the most expensive first. `tables` need `conversation_id`.

    A workload is a model, a client and an owner. Teams are tested, then the apps of each team, then all teams together.
    """
    misses = misses.map(lambda rows: rows.filter(IS_WASTE))
    searches = tables.compute(lambda calls, rows: _Search(_build_rows(calls, rows, timezone)), misses)
    days = set().union(*searches.collect(lambda search: search.rows["day"].unique()))
    levels = tables.collect(_list_levels)[0] if len(days) > 1 else []
    for owner_names in levels:
        searches = searches.compute(partial(_group_by_owner, names=owner_names), tables)
        day_count = sum(searches.collect(lambda search: sum(map(len, search.days_by_workload.values()))))
        searches = searches.compute(partial(_test_workloads, tested_day_count=day_count * len(levels)), tables, misses)
    return searches.compute(lambda search: sorted(search.results, key=lambda found: rank_regression(found.regression)))


def rank_regression(regression: Regression) -> tuple[Decimal, int, str]:
    """Return a sort key that puts the most expensive regression first."""
    return -regression.usd, -regression.calls, regression.model


def _list_levels(calls: RatedCalls) -> list[tuple[str, ...]]:
    """Return the names of the labels that tell the owners apart at each level, without a level that repeats another."""
    owners = get_owners(calls)
    return list({owners.count_owners(names): names for names in (owners.names[:count] for count in (1, 2, 0))}.values())


def _group_by_owner(search: _Search, calls: RatedCalls, names: tuple[str, ...]) -> _Search:
    owners, call_indexes = get_owners(calls), search.rows["call_index"]
    rows = search.rows.with_columns(
        owners.get_owner_ids(names).gather(call_indexes), team_id=owners.get_owner_ids().gather(call_indexes)
    )
    return _Search(rows, search.results, _sum_days(rows))


def _test_workloads(search: _Search, calls: RatedCalls, misses: pl.DataFrame, tested_day_count: int) -> _Search:
    rows, results = search.rows, []
    for workload, days in search.days_by_workload.items():
        if drop := find_drop(days, tested_day_count):
            workload_rows = rows.filter(**dict(zip(_WORKLOAD, workload, strict=True)))
            before, after, ended = _locate_drop(workload_rows, drop, misses)
            if (ended is None or after["day"].n_unique() > 1) and _is_drop_within_teams(before, after):
                regression = _describe_regression(before, after, ended, misses, get_owners(calls), calls.labels.shared)
                results.append(RegressedCalls(regression, after["call_index"], before["call_index"]))
    for result in results:
        affected_calls = pl.concat([result.baseline_call_indexes, result.call_indexes]).implode()
        rows = rows.remove(pl.col("call_index").is_in(affected_calls))
    return _Search(rows, [*search.results, *results])


def _build_rows(calls: RatedCalls, misses: pl.DataFrame, timezone: tzinfo) -> pl.DataFrame:
    """Return a row for each dated call that has input tokens."""
    # The misses are in call order, so running totals give each call's sum, in a fraction of a hash table's memory.
    is_last = pl.col("call_index").ne_missing(pl.col("call_index").shift(-1))
    totals = misses.select("call_index", total=pl.col("token_count").cum_sum()).filter(is_last)
    missed = totals.with_columns(pl.col("total") - pl.col("total").shift(fill_value=0))
    rows = calls.frame.select(
        *("call_index", "read"),
        shared_id=calls.get_shared_labels_id(),
        conversation_id=pl.coalesce("conversation_id", "call_index"),
        model=map_models(calls),
        client=calls.map_shared_labels(attrgetter("client"), pl.Categorical),
        day=map_local_times(calls, datetime.date, pl.Date, timezone),
        is_aggregate=calls.map_endpoints(lambda endpoint: bool(endpoint.summed), pl.Boolean),
        prompt=PROMPT_TOKENS,
        missed=pl.repeat(0, len(calls), dtype=pl.Int64, eager=True).scatter(*missed),
    )
    return rows.filter(calls.frame["has_usage"], pl.col("day").is_not_null(), pl.col("prompt") > 0)


def _sum_days(rows: pl.DataFrame) -> dict[tuple[object, ...], list[DailySums]]:
    """Return the sums of each workload by day. Conversations are grouped in batches, which bounds the hash table."""
    batch_count = rows.height // _BATCH_ROW_COUNT + 1
    batch_indexes = rows["conversation_id"] % batch_count
    batches = (_build_clusters(rows.filter(batch_indexes == index)) for index in range(batch_count))
    sums = pl.concat(sum_clusters(clusters, *_WORKLOAD) for clusters in batches)
    days_by_workload = defaultdict(list)
    for row in sums.group_by(*_WORKLOAD, "day").sum().sort(*_WORKLOAD, "day").iter_rows():
        days_by_workload[row[: len(_WORKLOAD)]].append(DailySums(*row[len(_WORKLOAD) :]))
    return days_by_workload


def _build_clusters(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for the calls of each conversation in one workload on one day."""
    cluster_count = (
        pl.when("is_aggregate").then(_CLUSTERS_PER_AGGREGATE_ROW).otherwise(pl.col("len") / _CALLS_PER_CLUSTER)
    )
    return (
        rows.group_by(*_WORKLOAD, "day", "conversation_id", maintain_order=True)
        .agg(pl.sum("read", "prompt", "missed"), pl.len(), pl.col("is_aggregate").any())
        .with_columns(cluster_count=cluster_count.clip(1))
    )


def _locate_drop(
    rows: pl.DataFrame, drop: Drop, misses: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame, date | None]:
    """Return the baseline's rows, the affected rows, and the day on which the hit rate recovered.

    The cumulative sum of the reads above the midpoint of the two hit rates peaks where the drop begins, and has its
    minimum after that where the drop ends.
    """
    day, days = pl.col("day"), [*drop.before, *drop.after]
    midpoint = (compute_hit_rate(drop.before) + compute_hit_rate(drop.after)) / 2
    cluster_tokens = sum(sums.prompt for sums in days) / sum(sums.cluster_count for sums in days)
    tolerance_tokens = _TOLERANCE_CLUSTERS * cluster_tokens
    rows = rows.filter(day >= days[0].day).with_columns(excess=(pl.col("read") - midpoint * pl.col("prompt")).cum_sum())
    window = rows.filter(day <= days[-1].day)
    if (start := _locate_new_cause(window, drop, misses)) is None:
        start = min((window["excess"].arg_max() or 0) + 1, rows.height - 1)
        is_first_day = day == rows["day"][start]
        rest_of_day = rows[start:].filter(is_first_day)
        if rest_of_day["prompt"].sum() < min(cluster_tokens, rows.filter(is_first_day)["prompt"].sum() / 2):
            start += rest_of_day.height
    before, after = rows[:start], rows[start:]
    end = (after["excess"].arg_min() or 0) + 1
    if after[end:]["prompt"].sum() < tolerance_tokens:
        return before, after, None
    return before, after[:end], after["day"][end]


def _locate_new_cause(rows: pl.DataFrame, drop: Drop, misses: pl.DataFrame) -> int | None:
    """Return the index of the row at which a cause that accounts for the drop appears, if the baseline hardly has it.

    That dates a regression more exactly than the hit rate, which cold starts and expiries also lower.
    """
    rows = rows.with_columns(is_after=pl.col("day") >= drop.after[0].day)
    misses = misses.join(rows.select("call_index", "is_after"), "call_index")
    totals = misses.filter("is_after").group_by("cause").agg(pl.sum("token_count")).sort("token_count", "cause")
    size = compute_hit_rate(drop.before) - compute_hit_rate(drop.after)
    old_tokens, new_tokens = (sum(day.prompt for day in days) for days in (drop.before, drop.after))
    for cause, token_count in totals.reverse().iter_rows():
        threshold = token_count / new_tokens / _NEW_CAUSE_FACTOR
        tokens = misses.filter(cause=cause).group_by("call_index").agg(pl.sum("token_count"))
        joined = rows.join(tokens, "call_index", "left", maintain_order="left").fill_null(0)
        old_rate = int(joined.remove("is_after")["token_count"].sum()) / old_tokens
        if token_count / new_tokens >= size / 3 and old_rate < 2 * threshold:
            index = ((threshold * joined["prompt"] - joined["token_count"]).cum_sum().arg_max() or 0) + 1
            first = rows[min(index, rows.height - 1)]
            # The first miss follows a cold start in the same conversation.
            return ((rows["conversation_id"] == first["conversation_id"]) & (rows["day"] == first["day"])).arg_max()
    return None


def _is_drop_within_teams(before: pl.DataFrame, after: pl.DataFrame) -> bool:
    """Return whether most of the drop remains when the mix of teams is held constant."""
    rows = after.join(before.group_by("team_id").agg(old_rate=_HIT_RATE), "team_id")
    if rows.is_empty():
        return False
    lost_tokens = (rows["old_rate"] * rows["prompt"] - rows["read"]).sum()
    return bool(2 * lost_tokens > before.select(_HIT_RATE).item() * after["prompt"].sum() - after["read"].sum() > 0)


def _describe_regression(
    before: pl.DataFrame,
    after: pl.DataFrame,
    ended: date | None,
    misses: pl.DataFrame,
    owners: Owners,
    labels: Sequence[Labels],
) -> Regression:
    old_costs, new_costs = (
        dict(misses.join(rows, "call_index", "semi").group_by("cause").agg(pl.sum("cost")).iter_rows())
        for rows in (before, after)
    )
    old_tokens, new_tokens = (int(rows["prompt"].sum()) for rows in (before, after))
    increases = {
        Cause(cause): new_costs.get(cause, 0) - old_costs.get(cause, 0) * new_tokens // old_tokens
        for cause in sorted(old_costs | new_costs)
    }
    cause = max((cause for cause in increases if increases[cause] > 0), key=increases.__getitem__, default=None)
    hit_rate_before = before.select(_HIT_RATE).item()
    # Later releases inherit the regression, so the owner and the labels are those of its first day.
    first_calls = after.filter(day=after["day"][0]).with_columns(
        lost=hit_rate_before * pl.col("prompt") - pl.col("read")
    )
    return Regression(
        model=after["model"][0],
        client=after["client"][0],
        owner=owners.identify_owner(first_calls, "lost"),
        day=after["day"][0],
        ended=ended,
        hit_rate_before=hit_rate_before,
        hit_rate_after=after.select(_HIT_RATE).item(),
        changed=_find_new_labels(labels, before, first_calls),
        calls=after.height,
        cause=cause,
        usd=round(to_usd(max(0, sum(increases.values()))), 8),
    )


def _find_new_labels(labels: Sequence[Labels], before: pl.DataFrame, after: pl.DataFrame) -> tuple[str, ...]:
    """Return the client version and tags that are much more common `after` than in the last days `before`."""
    increases: dict[str, float] = defaultdict(float)
    recent_rows = before.filter(pl.col("day").rank("dense", descending=True) <= 2)
    for sign, rows in ((-1, recent_rows), (1, after)):
        for shared_id, call_count in rows["shared_id"].value_counts().sort("shared_id").iter_rows():
            version, tags = labels[shared_id].version, labels[shared_id].tags
            tag_names = ("=".join(tag) for tag in tags if not names_end_user(*tag))
            for name in [*([f"version {version}"] if version else []), *tag_names]:
                increases[name] += sign * call_count / rows.height
    return tuple(sorted(name for name, increase in increases.items() if increase >= _MIN_LABEL_INCREASE))
