"""Checks of the calls table, whatever formats it was read from: rows too large for one call, and repeated rows."""

import polars as pl
from msgspec.structs import replace

from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, CallTable, replace_calls
from cachebill.core.partitions import Partitions
from cachebill.core.problems import Gap
from cachebill.logs.records.sums import BASE_CONTEXT_TOKENS, OVERSIZED_NOTICE, get_context_tokens
from cachebill.rates.catalog import Catalog

_KEYS = ("time", "endpoint_id", "labels_id")
_IS_UNIDENTIFIED = (
    (pl.col("response_id") == 0) & (pl.col("request_digest") == 0) & (pl.col("time") > 0) & pl.col("has_usage")
)
REPEATED_ROWS_GAP = Gap(
    "rows with no id that appear to be in two files, and may count twice",
    "Name one file for each period, log the response id, or bill the files separately.",
)


def mark_oversized_calls(calls: CallTable, catalog: Catalog | None, notices: list[str]) -> CallTable:
    """Return `calls` with the rows that exceed their model's context window marked as sums, and add to `notices`."""
    rows = calls.frame.filter(PROMPT_TOKENS > BASE_CONTEXT_TOKENS, pl.col("request_digest") == 0, "has_usage")
    if rows.is_empty():
        return calls
    limits = calls.map_endpoints(
        lambda endpoint: None if endpoint.summed else get_context_tokens(endpoint, catalog), pl.Int64
    )
    rows = rows.filter(limits < PROMPT_TOKENS)
    if rows.is_empty():
        return calls
    if OVERSIZED_NOTICE not in notices:
        notices.append(OVERSIZED_NOTICE)
    sums = (replace(call, endpoint=replace(call.endpoint, summed="unknown")) for call in calls.decode_rows(rows))
    return replace_calls(calls, rows["call_index"], dict(zip(rows["call_index"], sums, strict=True)))


def find_repeated_rows(tables: Partitions[CallTable]) -> dict[Gap, tuple[str, int]]:
    """Return a gap if two files appear to cover the same calls, and no id can merge their rows.

    Calls with one time must be in one of `tables`.
    """
    files = tables.collect(lambda calls: calls.frame.select(pl.col("file").filter(_IS_UNIDENTIFIED).unique()))
    if pl.concat(files).n_unique() < 2:
        return {}
    rows = tables.map(_select_unidentified_rows)
    locations = [*_find_identical_ranges(rows), *_find_shared_boundaries(rows.map(lambda part: part.filter("is_sum")))]
    return {REPEATED_ROWS_GAP: max(locations)} if locations else {}


def _select_unidentified_rows(calls: CallTable) -> pl.DataFrame:
    is_sum = calls.map_endpoints(lambda endpoint: bool(endpoint.summed), pl.Boolean)
    rows = calls.frame.lazy().filter(_IS_UNIDENTIFIED)
    return rows.select(*_KEYS, *USAGE_COLUMNS, "file", "line", is_sum=is_sum).collect()


def _find_identical_ranges(rows: Partitions[pl.DataFrame]) -> list[tuple[str, int]]:
    """Return where each period starts in which most rows of a file are in another file too.

    Replicas may log the same counts in the same second, but only for a small part of their rows.
    """
    time, file = pl.col("time"), pl.col("file")
    range_columns = pl.min("start"), pl.max("end"), pl.sum("count"), pl.min("first_line")
    partial_ranges = rows.collect(
        lambda part: (
            part.filter(time.is_duplicated())
            .filter(file.n_unique().over(*_KEYS, *USAGE_COLUMNS) > 1)
            .select(file, start=time, end=time, count=1, first_line="line")
            .group_by(file)
            .agg(range_columns)
        )
    )
    ranges = pl.concat(partial_ranges).group_by(file).agg(range_columns).filter(pl.col("start") < pl.col("end"))
    keys = "file", "first_line", "count"
    row_counts = rows.collect(
        lambda part: part.join(ranges, on="file").filter(time.is_between("start", "end")).group_by(keys).len()
    )
    totals: pl.DataFrame = pl.concat(row_counts).group_by(keys).sum()
    return totals.filter(2 * pl.col("count") > pl.col("len")).select("file", "first_line").rows()


def _find_shared_boundaries(sums: Partitions[pl.DataFrame]) -> list[tuple[str, int]]:
    """Return the rows that sum the last period of one file, if another file that ends later starts with that period."""
    time, bound_columns = pl.col("time"), (pl.min("start"), pl.max("end"))
    partial_bounds = sums.collect(
        lambda part: part.select("file", start=time, end=time).group_by("file").agg(bound_columns)
    )
    bounds = pl.concat(partial_bounds).group_by("file").agg(bound_columns).filter(pl.col("start") < pl.col("end"))

    def find_rows(part: pl.DataFrame) -> list[tuple[str, int]]:
        rows = part.join(bounds, on="file")
        last_rows, first_rows = (rows.filter(time == pl.col(name)) for name in ("end", "start"))
        return last_rows.join(first_rows, on=_KEYS, how="semi").select("file", "line").rows()

    return [location for locations in sums.collect(find_rows) for location in locations]
