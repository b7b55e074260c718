"""What fixes save on each group of calls, as sums from which their owners, ranges and monthly savings follow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import polars as pl
from msgspec import Struct

from cachebill.diagnose.owners import Owners
from cachebill.optimizer.projection import SavingProjector

_MAX_BATCH_ROWS = 500_000
"""Small fixes are summed together, since each query has a fixed cost. This bounds the memory that they take."""


class FixCalls(NamedTuple):
    """The calls of a fix. It has several parts where one setting or habit covers several workloads."""

    call_savings: Sequence[pl.DataFrame]
    """By part: `call_index`, `saving` and perhaps `low` and `high`."""
    workload_indexes: Sequence[pl.Series]
    """By part, all the calls of its workload."""
    is_sporadic: bool


class LabelSetSums(NamedTuple):
    """Of the calls that have one set of labels."""

    label_set_id: int
    call_count: int
    saving: int
    positive_saving: float


class SavingSums(Struct):
    """What one fix saves on one group of calls, in the units of `core.money`."""

    parts: dict[int, tuple[int, int]] = {}
    """By the index of each part that has a call in the group, its saving and its call count."""
    label_sets: list[LabelSetSums] = []
    low: int = 0
    high: int = 0
    monthly_usd: Decimal | None = None


def sum_savings(
    fixes: Sequence[FixCalls], owners: Owners, projector: SavingProjector, group_ids: pl.Series | None = None
) -> dict[tuple[int, int], SavingSums]:
    """Return the sums by index in `fixes` and group. `group_ids` is by call; without it, every call is in group 0."""
    sums: dict[tuple[int, int], SavingSums] = defaultdict(SavingSums)
    call_index, saving = pl.col("call_index"), pl.col("saving")
    key = pl.col("key") if group_ids is None else pl.col("key") + pl.lit(group_ids).gather(call_index)
    for batch in _iter_batches(fixes):
        parts, timelines = list[pl.LazyFrame](), list[pl.LazyFrame]()
        for index in batch:
            frames, keyed = fixes[index].call_savings, pl.lit(index << 32, pl.UInt64).alias("key")
            parts += (frame.lazy().with_columns(keyed, part=part) for part, frame in enumerate(frames))
            timelines.append(_add_other_calls(fixes[index]).lazy().with_columns(keyed))
        rows = pl.concat(parts, how="diagonal").collect()
        bounds = (
            pl.coalesce(name, saving).sum() if name in rows else pl.lit(0).alias(name) for name in ("low", "high")
        )
        totals = rows.group_by(key, "part", owners.label_set_ids.gather(rows["call_index"])).agg(
            pl.len(), saving.sum(), saving.cast(pl.Float64).clip(0).sum().alias("positive_saving"), *bounds
        )
        for number, part, label_set_id, call_count, total, positive, low, high in totals.sort(
            "key", "part"
        ).iter_rows():
            entry = sums[divmod(number, 1 << 32)]
            part_saving, part_call_count = entry.parts.get(part, (0, 0))
            entry.parts[part] = part_saving + total, part_call_count + call_count
            entry.label_sets.append(LabelSetSums(label_set_id, call_count, total, positive))
            entry.low, entry.high = entry.low + low, entry.high + high
        timeline = pl.concat(timelines).with_columns(key)
        monthly = projector.project_monthly_savings(timeline, lambda number: fixes[number >> 32].is_sporadic)
        for number in totals["key"].unique():
            sums[divmod(number, 1 << 32)].monthly_usd = None if monthly is None else monthly.get(number, Decimal(0))
    return dict(sums)


def _iter_batches(fixes: Sequence[FixCalls]) -> Iterator[range]:
    start = row_count = 0
    for index, fix in enumerate(fixes, 1):
        row_count += sum(map(len, fix.workload_indexes))
        if row_count >= _MAX_BATCH_ROWS or index == len(fixes):
            yield range(start, index)
            start, row_count = index, 0


def _add_other_calls(fix: FixCalls) -> pl.DataFrame:
    """Return `call_index` and `saving` in order, with a saving of 0 for the workloads' calls that have none."""
    savings = pl.concat(frame[["call_index", "saving"]] for frame in fix.call_savings)
    if len(fix.call_savings) == 1 and savings["call_index"].equals(fix.workload_indexes[0]):
        return savings
    others = pl.concat(fix.workload_indexes).unique().to_frame().join(savings, "call_index", "anti")
    return pl.concat([savings, others.with_columns(saving=pl.lit(0, pl.Int128))]).sort(
        "call_index", maintain_order=True
    )
