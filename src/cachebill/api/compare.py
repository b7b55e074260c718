"""What moved the bill between two periods."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import date
from decimal import Decimal
from enum import StrEnum
from typing import Unpack

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict

from cachebill.api.analysis import AnalysisOptions, analyze_partitions
from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset, open_dataset
from cachebill.api.groups import WasteGroup, build_waste_groups
from cachebill.api.partition import partition_by_model
from cachebill.billing.bill import ZERO, Bill, CallCounts, Cost, Tokens
from cachebill.billing.cost_change import Effects, decompose_cost_change
from cachebill.billing.dimensions import get_model_family, resolve_dimension
from cachebill.billing.ledger import GroupKey
from cachebill.billing.line_items import LineItem
from cachebill.billing.summary import build_bill
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.formatting import format_count, format_timestamp
from cachebill.core.money import to_usd
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError, Problem
from cachebill.core.result import Result
from cachebill.diagnose.causes import Cause
from cachebill.logs.reading import Paths
from cachebill.logs.times import parse_bound
from cachebill.rates.catalog import Catalog

_BY_TOKENS_NOTICE = (
    "Aggregate rows have no call counts, so volume is measured in tokens, and size is only their composition."
)


class CauseStatus(StrEnum):
    APPEARED = "appeared"
    GONE = "gone"
    STAYED = "stayed"


class CauseCost(Struct, frozen=True):
    calls: int = 0
    usd: Decimal = ZERO


class CauseChange(Struct, frozen=True):
    cause: str
    status: CauseStatus
    before: CauseCost
    after: CauseCost
    where: str | None


class ModelChange(Struct, frozen=True):
    model: str
    before: Decimal
    after: Decimal


class GroupChange(WasteGroup, frozen=True, kw_only=True):
    """The inherited figures are those of the later period."""

    before: WasteGroup
    change: Decimal
    effects: Effects


class Comparison(Result, frozen=True, kw_only=True):
    change: Decimal
    effects: Effects
    """They sum to `change` exactly."""
    causes: tuple[CauseChange, ...]
    """The largest change first."""
    models: tuple[ModelChange, ...]
    by: tuple[str, ...]
    groups: tuple[GroupChange, ...]
    before: Bill
    after: Bill
    complete: bool
    skipped: int
    """Rows that could not be billed. Requests that failed cost nothing, and are not among them."""
    notices: tuple[str, ...]
    problems: tuple[Problem, ...]


type _CauseCosts = dict[str, tuple[CauseCost, str | None]]
"""By cause, with the most common JSON path."""


def compare(
    before: Paths,
    after: Paths | None = None,
    *,
    split: str | date | None = None,
    by: str | Iterable[str] = (),
    model: str | None = None,
    **options: Unpack[DatasetOptions],
) -> Comparison:
    """Return the change from one log to another, or within one log at the time `split`, as five effects.

    `by` and `model` are as in `bill`.
    """
    if (after is None) == (split is None):
        raise CachebillError("compare takes two logs, BEFORE and AFTER, or logs and --split WHEN")
    options |= {"default_model": model}
    with ExitStack() as stack:
        logs = (paths for paths in (before, after) if paths is not None)
        datasets = [stack.enter_context(open_dataset(paths, partition_by_model, **options)) for paths in logs]
        return _compare_datasets(datasets, split, parse_dimension_names(by))


def _compare_datasets(
    datasets: Sequence[PartitionedDataset], split: str | date | None, dimension_names: tuple[str, ...]
) -> Comparison:
    # A log is diagnosed whole, so that a conversation that runs across the split does not start cold.
    analyses = [analyze_partitions(dataset, AnalysisOptions()) for dataset in datasets]
    periods = datasets if split is None else _split_dataset(datasets[0], split)
    old, new = periods
    for name, period in (("before", old), ("after", new)):
        if not period.bill.calls.priced:
            reason = f"no call {name} has a known price, so there is no bill."
            raise CachebillError(" ".join([reason, *period.bill.notices]))
    has_sums = any(any(dataset.partitions.collect(_has_sums)) for dataset in datasets)
    notices = [_BY_TOKENS_NOTICE] * has_sums + [notice for analysis in analyses for notice in analysis.list_notices()]
    if split is not None and (undated_count := datasets[0].overview.undated_count):
        notices.append(f"Left out of both periods, because no time is logged: {format_count(undated_count, 'call')}.")
    old_items, new_items = (period.itemize_by(lambda calls: {"model": get_model_family(calls)}) for period in periods)
    misses = [
        period.partitions.map(Dataset.select_rows, analysis.misses)
        for period, analysis in ((old, analyses[0]), (new, analyses[-1]))
    ]
    return Comparison(
        change=new.bill.cost.total - old.bill.cost.total,
        effects=decompose_cost_change(old_items, new_items, by_tokens=has_sums),
        causes=_compare_causes(*map(_sum_causes, misses)),
        by=dimension_names,
        groups=_compare_groups(periods, misses, dimension_names, has_sums) if dimension_names else (),
        models=_compare_models(old_items, new_items, old.catalog),
        before=old.bill,
        after=new.bill,
        complete=old.bill.complete and new.bill.complete,
        skipped=sum(dataset.log.skipped - dataset.log.failed for dataset in datasets),
        notices=tuple(dict.fromkeys([*old.bill.gaps, *new.bill.gaps, *notices, *old.bill.notices, *new.bill.notices])),
        problems=tuple(problem for dataset in datasets for problem in dataset.log.problems),
    )


def _has_sums(dataset: Dataset) -> bool:
    return any(endpoint.summed for endpoint in dataset.calls.endpoints)


def _split_dataset(dataset: PartitionedDataset, split: str | date) -> Sequence[PartitionedDataset]:
    """Return the dated calls before `split`, and those from it on."""
    split_time, _ = parse_bound("--split", str(split), dataset.log.zone)
    time, dated = pl.col("time"), dataset.narrow(lambda _: pl.col("time") > 0)
    periods = dated.narrow(lambda _: time < split_time), dated.narrow(lambda _: time >= split_time)
    if not all(period.overview.selected_count for period in periods):
        times = dataset.overview.time_range
        span = f"run from {format_timestamp(times[0])} to {format_timestamp(times[-1])}" if times else "are undated"
        raise CachebillError(f"--split {split} leaves no calls on one side: they {span}")
    return periods


def _compare_groups(
    periods: Sequence[PartitionedDataset],
    misses: Sequence[Partitions[pl.DataFrame]],
    dimension_names: Sequence[str],
    has_sums: bool,
) -> tuple[GroupChange, ...]:
    # A tag that one of the logs lacks is empty there, and not an unknown name.
    tag_names = set[str]().union(*(period.list_tag_names() for period in periods))
    periods = [period.add_tag_names(tag_names) for period in periods]
    old_groups, new_groups = (
        {tuple(group.key.values()): group for group in build_waste_groups(period, dimension_names, period_misses)}
        for period, period_misses in zip(periods, misses, strict=True)
    )
    old_items, new_items = (_itemize_groups(period, dimension_names) for period in periods)
    changes = []
    for key in sorted(old_groups | new_groups):
        empty_group = _build_empty_group(dict(zip(dimension_names, key, strict=True)))
        old, new = old_groups.get(key, empty_group), new_groups.get(key, empty_group)
        change = new.cost.total - old.cost.total
        if old.calls.priced and new.calls.priced:
            effects = decompose_cost_change(old_items[key], new_items[key], by_tokens=has_sums)
        else:
            effects = Effects(change, ZERO, ZERO, ZERO, ZERO)
        changes.append(GroupChange(**asdict(new), before=old, change=change, effects=effects))
    return tuple(changes)


def _itemize_groups(
    period: PartitionedDataset, dimension_names: Sequence[str]
) -> dict[GroupKey, dict[tuple[str], list[LineItem]]]:
    """Return the line items by group, then by model family."""
    zone = period.log.zone
    all_items = period.itemize_by(
        lambda calls: (
            {name: resolve_dimension(calls, name, zone) for name in dimension_names} | {"": get_model_family(calls)}
        )
    )
    groups: dict[GroupKey, dict[tuple[str], list[LineItem]]] = defaultdict(dict)
    for key, items in all_items.items():
        groups[key[:-1]][(key[-1],)] = items
    return groups


def _build_empty_group(key: dict[str, str]) -> WasteGroup:
    return WasteGroup(
        key=key,
        calls=CallCounts(0, 0),
        tokens=Tokens(),
        cost=Cost(),
        without_caching=ZERO,
        saved=ZERO,
        hit_rate=0.0,
        complete=True,
        waste=ZERO,
        top_cause=None,
        waste_by_cause={},
    )


def _compare_models(
    old_items: dict[GroupKey, list[LineItem]], new_items: dict[GroupKey, list[LineItem]], catalog: Catalog
) -> tuple[ModelChange, ...]:
    all_bills = (
        {key: build_bill(items, catalog) for key, items in groups.items()} for groups in (old_items, new_items)
    )
    old, new = ({key[0]: bill.cost.total for key, bill in bills.items() if bill.calls.priced} for bills in all_bills)
    changes = [ModelChange(model, old.get(model, ZERO), new.get(model, ZERO)) for model in sorted(old | new)]
    return tuple(sorted(changes, key=lambda change: -abs(change.after - change.before)))


def _sum_causes(misses: Partitions[pl.DataFrame]) -> _CauseCosts:
    row_count, is_first = pl.col("row_count"), pl.struct("cause", "call_index").is_first_distinct()
    partial_sums = misses.collect(
        lambda rows: (
            rows.filter(pl.col("cause") != Cause.COLD_START)
            .with_columns(call_count=is_first)
            .group_by("cause", "json_path")
            .agg(pl.sum("call_count", "cost"), row_count=pl.len())
        )
    )
    sums = (
        pl.concat(partial_sums)
        .group_by("cause", "json_path")
        .sum()
        .group_by("cause")
        .agg(pl.sum("call_count", "cost"), pl.col("json_path").filter(row_count == row_count.max()).min())
    )
    return {
        cause: (CauseCost(call_count, to_usd(cost)), json_path or None)
        for cause, call_count, cost, json_path in sums.iter_rows()
    }


def _compare_causes(before: _CauseCosts, after: _CauseCosts) -> tuple[CauseChange, ...]:
    changes = []
    for cause in sorted(before | after):
        (old, old_path), (new, new_path) = (costs.get(cause, (CauseCost(), None)) for costs in (before, after))
        status = CauseStatus.APPEARED if not old.calls else CauseStatus.STAYED if new.calls else CauseStatus.GONE
        changes.append(CauseChange(cause, status, old, new, new_path or old_path))
    return tuple(sorted(changes, key=lambda change: -abs(change.after.usd - change.before.usd)))
