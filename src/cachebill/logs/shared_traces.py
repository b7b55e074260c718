"""The traces that cross splits, which are all that one split needs of the others to find its duplicate spans."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, compress, groupby
from operator import attrgetter

import polars as pl
from msgspec.structs import replace

from cachebill.core.partitions import Partitions
from cachebill.logs.shuffling import shuffle_rows
from cachebill.logs.span_batches import SpanBatch, can_combine_batches


def gather_shared_traces(batches: Partitions[list[SpanBatch]]) -> Partitions[list[SpanBatch]] | None:
    """Return one partition with the spans of those traces, or None if some file has to be read again as a whole."""
    key, partition_count = pl.col("key"), batches.scheduler.worker_count
    keys = shuffle_rows(batches.map(_list_keys), key % partition_count, partition_count)
    shared_keys = keys.map(lambda rows: rows.filter(key.is_duplicated()).unique()).reduce(pl.concat)
    shared = batches.map(_select_shared_traces, shared_keys).reduce(lambda parts: list(chain.from_iterable(parts)))
    return shared if shared.collect(_can_combine_ranges)[0] else None


def _list_keys(batches: Sequence[SpanBatch]) -> pl.DataFrame:
    """Return the `key` of each span that `batches` have or refer to, once."""
    get_columns = attrgetter("keys", "child_keys", "parent_keys", "tool_keys", "reported_keys")
    keys = set[int]().union(*chain.from_iterable(map(get_columns, batches)))
    return pl.Series("key", list(keys), pl.UInt64).to_frame()


def _select_shared_traces(batches: Sequence[SpanBatch], shared_keys: pl.DataFrame) -> list[SpanBatch]:
    """Return `batches` with only the spans that are connected to one of `shared_keys`, or to a reported span."""
    neighbors: defaultdict[int, list[int]] = defaultdict(list)
    for key, parent_key in chain.from_iterable(
        zip(batch.child_keys, batch.parent_keys, strict=True) for batch in batches
    ):
        neighbors[key].append(parent_key)
        neighbors[parent_key].append(key)
    keys = set(_list_keys(batches).join(shared_keys, "key", "semi")["key"])
    frontier = keys = keys.union(*(batch.reported_keys for batch in batches))
    while frontier := set(chain.from_iterable(map(neighbors.__getitem__, frontier))) - keys:
        keys |= frontier
    return [_select_spans(batch, keys) for batch in batches]


def _select_spans(batch: SpanBatch, keys: set[int]) -> SpanBatch:
    columns: dict[str, array[int]] = {}
    for names in (("keys", "call_ids", "lines", "output_counts"), ("child_keys", "parent_keys")):
        is_selected = list(map(keys.__contains__, getattr(batch, names[0])))
        columns |= {name: array("Q", compress(getattr(batch, name), is_selected)) for name in names}
    flags = bytes(compress(batch.flags, map(keys.__contains__, batch.keys)))
    return replace(batch, flags=flags, tool_keys=batch.tool_keys & keys, **columns)


def _can_combine_ranges(batches: Sequence[SpanBatch]) -> bool:
    batches_by_file = (list(group) for _, group in groupby(batches, attrgetter("file")))
    return all(len(ranges) == 1 or can_combine_batches(ranges) for ranges in batches_by_file)
