"""Moving rows between partitions, so that those which one step must see together are in one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import polars as pl

from cachebill.core.calls import CallTable, compact_calls, concat_calls
from cachebill.core.frames import detach_rows, sort_rows
from cachebill.core.partitions import Partitions
from cachebill.core.tree import PrefixTree


def shuffle_calls(
    tables: Partitions[CallTable], get_partition_number: Callable[[CallTable], pl.Expr], partition_count: int
) -> Partitions[CallTable]:
    """Return the same calls in `partition_count` tables, each sorted by `call_index`, which is kept.

    All calls with a prompt must be in one of `tables`, and go to one partition. It consumes `tables`.
    """
    if len(tables) == partition_count == 1:
        return tables

    def split_calls(calls: CallTable) -> list[CallTable]:
        frames = _split_rows(calls.frame, get_partition_number(calls), partition_count)
        parts = (compact_calls(calls, rows) for rows in frames)
        return [part if part.prompts else replace(part, tree=PrefixTree()) for part in parts]

    return tables.shuffle(split_calls, _merge_calls, partition_count)


def regroup_calls(
    tables: Partitions[CallTable], get_partition_number: Callable[[CallTable], pl.Expr], partition_count: int
) -> Partitions[CallTable]:
    """Return `shuffle_calls` of tables that are each numbered from 0. `log_index` is a call's position in them all."""
    if len(tables) == partition_count == 1:
        return tables
    offsets = Partitions[int](accumulate(tables.collect(len)[:-1], initial=0), tables.scheduler)
    tables = tables.map(_offset_calls, offsets)
    return shuffle_calls(tables, get_partition_number, partition_count).map(
        lambda calls: calls.with_columns(log_index=pl.col("call_index"), call_index=pl.row_index())
    )


def shuffle_rows(
    frames: Partitions[pl.DataFrame], partition_number: pl.Expr, partition_count: int
) -> Partitions[pl.DataFrame]:
    """Return the same rows in `partition_count` frames. It consumes `frames`."""
    if len(frames) == partition_count == 1:
        return frames
    return frames.shuffle(lambda rows: _split_rows(rows, partition_number, partition_count), pl.concat, partition_count)


def _offset_calls(calls: CallTable, offset: int) -> CallTable:
    return replace(calls, frame=detach_rows(calls.frame).with_columns(pl.col("call_index") + offset))


def _split_rows(rows: pl.DataFrame, partition_number: pl.Expr, partition_count: int) -> list[pl.DataFrame]:
    """Return the rows of each partition. Each column of `rows` is freed once it is copied."""
    if rows.is_empty():
        return [rows] * partition_count
    groups = rows.select(pl.row_index(), number=partition_number).partition_by("number", as_dict=True)
    positions: list[pl.Series | list[int]] = [
        groups[number,]["index"] if (number,) in groups else [] for number in range(partition_count)
    ]
    columns = (rows.drop_in_place(name).rechunk() for name in rows.columns)
    parts_by_column = [list(map(column.gather, positions)) for column in columns]
    return [pl.DataFrame(list(part)) for part in zip(*parts_by_column, strict=True)]


def _merge_calls(parts: Sequence[CallTable]) -> CallTable:
    calls = parts[0] if len(parts) == 1 else concat_calls(parts)
    return replace(calls, frame=sort_rows(calls.frame, "call_index"))
