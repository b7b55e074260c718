"""The ways to divide the `calls` table for a command. Each takes and returns `Partitions` of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

lazy import polars as pl

from cachebill.core.call import AGENTS
from cachebill.core.partitions import Partitions
from cachebill.rates.names import normalize_to_family
lazy from cachebill.core.calls import CallTable
lazy from cachebill.logs.shuffling import regroup_calls, shuffle_rows

type Partitioner = Callable[[Partitions[CallTable]], Partitions[CallTable]]
"""Its argument is consecutive ranges of the calls in time order."""

_MIN_LOCAL_CALL_COUNT = 200_000
"""With fewer calls and no cluster, partitions cost more time than they save."""
_MAX_CONCURRENT_CALL_COUNT = 3_000_000
"""With more calls and no cluster, the partitions are analyzed one after another, which lowers the peak memory."""
_MAX_PARTITIONS = 64
"""Smaller groups of families are bundled, since each partition has a fixed cost."""


def partition_by_time(tables: Partitions[CallTable]) -> Partitions[CallTable]:
    """Return `tables` as they were read, which is enough for a sum over calls."""
    return tables


def partition_by_model(tables: Partitions[CallTable]) -> Partitions[CallTable]:
    """Return partitions that no cache entry, conversation or workload crosses, the largest first.

    A partition is a union of model families. Without a cluster a small log stays in one.
    """
    if not tables.scheduler.worker_count and sum(tables.collect(len)) < _MIN_LOCAL_CALL_COUNT:
        return tables
    groups = _group_families(tables)
    numbers = {family: number for number, families in enumerate(groups) for family in families}
    return regroup_calls(
        tables,
        lambda calls: calls.map_endpoints(lambda endpoint: numbers.get(normalize_to_family(endpoint.model)), pl.UInt8),
        len(groups),
    )


def can_run_concurrently(call_count: int) -> bool:
    """Return whether this machine should analyze the partitions of a log of `call_count` calls at the same time."""
    return call_count <= _MAX_CONCURRENT_CALL_COUNT


def _group_families(tables: Partitions[CallTable]) -> list[set[str]]:
    """Return the model families of each partition."""
    call_counts = sum(tables.collect(_count_families), Counter[str]())
    groups = {family: {family} for family in sorted(call_counts)}
    keys = shuffle_rows(tables.map(_list_shared_keys), pl.col("key") % len(tables), len(tables))
    for families in chain.from_iterable(keys.collect(_list_linked_families)):
        merged = set[str]().union(*map(groups.__getitem__, families))
        groups |= dict.fromkeys(merged, merged)

    def count_calls(families: Iterable[str]) -> int:
        return sum(map(call_counts.__getitem__, families))

    partitions: list[set[str]] = []
    for group in sorted({min(group): group for group in groups.values()}.values(), key=count_calls, reverse=True):
        if partitions and count_calls(partitions[-1]) * _MAX_PARTITIONS < call_counts.total():
            partitions[-1] |= group
        else:
            partitions.append(group)
    return partitions


def _count_families(calls: CallTable) -> Counter[str]:
    counts = Counter[str]()
    for endpoint_id, call_count in calls.frame["endpoint_id"].value_counts().iter_rows():
        counts[normalize_to_family(calls.endpoints[endpoint_id].model)] += call_count
    return counts


def _list_shared_keys(calls: CallTable) -> pl.DataFrame:
    """Return pairs of `key` and `family`. Families with one key must be in one partition."""
    keys = (
        calls.hash_label("session"),
        calls.map_details(lambda detail: detail.explicit_cache or None, pl.String).pipe(
            lambda name: pl.when(name.is_not_null()).then(name.hash())
        ),
        # A prompt is compared with those sent to any model, and an agent has one TTL setting for all its models.
        pl.when(pl.col("prompt_id").is_not_null()).then(0),
        pl.when(calls.map_shared_labels(lambda labels: labels.client in AGENTS, pl.Boolean)).then(1),
    )
    family = calls.map_endpoints(lambda endpoint: normalize_to_family(endpoint.model), pl.Categorical)
    return pl.concat(calls.frame.select("endpoint_id", key=key.cast(pl.UInt64)).drop_nulls() for key in keys).select(
        "key", family=family
    )


def _list_linked_families(pairs: pl.DataFrame) -> Sequence[tuple[str, str]]:
    """Return pairs of families that connect all those with one key. Sorting takes less memory than grouping."""
    key, family = pl.col("key"), pl.col("family")
    neighbors = pairs.sort(key).select(family, other=family.shift(), is_linked=key == key.shift())
    return neighbors.filter("is_linked", family != pl.col("other")).select(family, "other").unique().rows()
