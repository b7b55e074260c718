"""The groups of `--by`: each one's bill, and what its cache misses cost."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import asdict
lazy import polars as pl

from cachebill.api.bill import Group, build_groups
from cachebill.api.dataset import Dataset, PartitionedDataset
from cachebill.billing.bill import ZERO
from cachebill.core.money import to_usd
from cachebill.core.partitions import Partitions
from cachebill.diagnose.causes import Cause
lazy from cachebill.billing.ledger import GroupKey
lazy from cachebill.diagnose.misses import IS_WASTE


class WasteGroup(Group, frozen=True, kw_only=True):
    waste: Decimal
    top_cause: Cause | None
    waste_by_cause: dict[Cause, Decimal]
    """The most expensive cause first."""


def build_waste_groups(
    dataset: PartitionedDataset, dimension_names: Sequence[str], misses: Partitions[pl.DataFrame]
) -> tuple[WasteGroup, ...]:
    """Return the bill and the waste of each group, in the order of the keys. `misses` is of the selected calls."""
    if not dimension_names:
        return ()
    rows = misses.map(lambda part: part.filter(IS_WASTE))
    totals = sum_by_group(dataset, dimension_names, rows, ["cost", "max_cost", "token_count"], "cause").sort(
        "cost", "max_cost", "token_count", "cause", descending=[True, True, True, False]
    )
    waste: dict[GroupKey, dict[Cause, Decimal]] = defaultdict(dict)
    for key, cause, cost, *_ in totals.iter_rows():
        waste[tuple(key)][Cause(cause)] = to_usd(cost)
    return tuple(
        WasteGroup(
            **asdict(group),
            waste_by_cause=(costs := waste[tuple(group.key.values())]),
            waste=sum(costs.values(), ZERO),
            top_cause=next(iter(costs), None),
        )
        for group in build_groups(dataset, dimension_names)
    )


def sum_by_group(
    dataset: PartitionedDataset,
    dimension_names: Sequence[str],
    frames: Partitions[pl.DataFrame],
    columns: Sequence[str],
    *other_keys: str,
) -> pl.DataFrame:
    """Return `group`, `other_keys` and the sums of `columns` over `frames`, which have `call_index`.

    `group` is the list of a call's values of `dimension_names`.
    """
    keys, sums = ("group", *other_keys), pl.sum(*columns)

    def sum_partition(part: Dataset, frame: pl.DataFrame) -> pl.DataFrame:
        group = pl.concat_list(part.resolve_dimensions(dimension_names).values())
        return frame.hstack(part.calls.frame[frame["call_index"]].select(group=group)).group_by(keys).agg(sums)

    return pl.concat(dataset.partitions.collect(sum_partition, frames)).group_by(keys).agg(sums)
