"""Calls in time order, whatever the order of their files and of the rows in them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import polars as pl
from msgspec.structs import astuple

from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, CallTable, look_up, renumber_calls
from cachebill.core.frames import move_rows, sort_rows
from cachebill.core.partitions import Partitions
from cachebill.logs.shuffling import shuffle_calls, shuffle_rows

_TIME, _FILE = pl.col("time"), pl.col("file")
_SAMPLE_SIZE = 100


def sort_partitions(tables: Partitions[CallTable], start_time: float, end_time: float) -> Partitions[CallTable]:
    """Return consecutive ranges of the calls in [`start_time`, `end_time`), by time, with undated calls first.

    Undated calls are in file order, as are those with equal times from one chronological file. Between other calls with
    equal times, their content decides. It consumes `tables`.
    """
    tables = tables.map(partial(_select_times, start_time=start_time, end_time=end_time))
    unordered_files = _find_unordered_files(tables)
    if len(tables) > 1:
        boundaries = _choose_time_boundaries(tables)
        tables = shuffle_calls(tables, lambda _: pl.lit(boundaries).search_sorted(_TIME, "right"), len(tables))
    return tables.compute(partial(_sort_calls, unordered_files=unordered_files))


def _select_times(calls: CallTable, start_time: float, end_time: float) -> CallTable:
    positions = calls.frame["time"].is_between(start_time, end_time, closed="left").arg_true()
    return replace(calls, frame=move_rows(calls.frame, positions))


def _choose_time_boundaries(tables: Partitions[CallTable]) -> pl.Series:
    """Return the times that divide a sample of the calls into as many equal ranges as there are `tables`."""
    samples = tables.collect(lambda calls: calls.frame["time"].gather_every(len(calls) // _SAMPLE_SIZE + 1))
    times: pl.Series = pl.concat(samples).sort()
    return times[[len(times) * number // len(tables) for number in range(1, len(tables))]] if len(times) else times


def _sort_calls(calls: CallTable, unordered_files: pl.Series) -> CallTable:
    rows = sort_rows(calls.frame, "time").with_columns(call_index=pl.row_index())
    is_in_unordered_file = _FILE.is_in(unordered_files.implode())
    is_ambiguous = (_TIME > 0) & (_TIME.diff() == 0) & (_FILE.ne(_FILE.shift()) | is_in_unordered_file)
    tied_rows = rows.filter(_TIME.is_in(rows.select(_TIME.filter(is_ambiguous).unique())["time"].implode()))
    if tied_rows.height:
        # A conversation's prompt grows, and a cache write precedes its read.
        tie_order = tied_rows.sort(
            "time",
            PROMPT_TOKENS.alias("prompt_tokens"),
            "read",
            *(name for name in USAGE_COLUMNS if name != "read"),
            rank_records(calls.endpoints, "endpoint_id"),
            *calls.labels.get_sort_keys(),
            "response_id",
            "request_digest",
            maintain_order=True,
        )
        rows = move_rows(rows, rows["call_index"].clone().scatter(tied_rows["call_index"], tie_order["call_index"]))
    return renumber_calls(calls, rows)


def _find_unordered_files(tables: Partitions[CallTable]) -> pl.Series:
    """Return the files in which time decreases about as often as it increases, or more, as in a newest-first export."""
    rows = tables.map(lambda calls: calls.frame.select("call_index", "file", "time").filter(_TIME > 0))
    if len(rows) > 1:
        range_size = max(rows.collect(lambda part: part.select(pl.max("call_index")).item() or 0)) // len(rows) + 1
        rows = shuffle_rows(rows, pl.col("call_index") // range_size, len(rows)).map(
            lambda part: part.sort("call_index")
        )
    counts, first_rows, last_rows = zip(
        *rows.collect(lambda part: (_count_steps(part), part.head(1), part.tail(1))), strict=True
    )
    edges = pairwise(edge for edge in zip(first_rows, last_rows, strict=True) if edge[0].height)
    boundary_counts = (_count_steps(pl.concat([last_row, first_row])) for (_, last_row), (first_row, _) in edges)
    totals = pl.concat([*counts, *boundary_counts]).group_by("file").sum()
    return totals.filter(2 * pl.col("falls") > pl.col("rises"))["file"]


def _count_steps(rows: pl.DataFrame) -> pl.DataFrame:
    """Return by file how often the time `falls` and `rises` from one of `rows` to the next."""
    steps = rows.select("file", step=pl.when(_FILE.eq(_FILE.shift())).then(_TIME.diff()))
    return steps.group_by("file").agg(falls=(pl.col("step") < 0).sum(), rises=(pl.col("step") > 0).sum())


def rank_records(records: Sequence[Any], id_column: str) -> pl.Expr:
    """Return an expression that orders rows by the value of their record, since ids depend on the order of files."""
    ranks = {record: rank for rank, record in enumerate(sorted(records, key=astuple))}
    return look_up(map(ranks.__getitem__, records), pl.UInt32, pl.col(id_column)).alias(f"{id_column}_rank")
