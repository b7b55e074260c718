"""Dictionary encoding: columns of ids that refer to a list of distinct records."""

from collections.abc import Sequence
from typing import cast

import polars as pl

_MAX_HASHED_COUNT = 2**18
"""With more distinct values, sorting takes less time and memory than a hash table."""


def number_distinct_values(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return an id for each of `values`, in the order of first occurrence, and the index of the first with each id."""
    if len(values) > _MAX_HASHED_COUNT and cast("int", values.approx_n_unique()) > _MAX_HASHED_COUNT:
        return _number_by_sorting(values)
    first_indexes = values.arg_unique()
    ids = values.gather(first_indexes).to_frame("value").with_row_index("id")
    return values.to_frame("value").join(ids, "value", "left", maintain_order="left")["id"], first_indexes


def _number_by_sorting(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    repeated = values.filter(is_repeated := find_repeated_values(values))
    indexes = pl.int_range(len(values), dtype=pl.UInt32, eager=True)
    repeats = pl.DataFrame({"value": repeated, "index": indexes.filter(is_repeated)})
    first_indexes = repeats.select(pl.first("index").over("value")).to_series()
    first_index_by_row = indexes.clone().scatter(repeats["index"], first_indexes)
    is_first = first_index_by_row == indexes
    return (is_first.cum_sum() - 1).gather(first_index_by_row), is_first.arg_true()


def find_repeated_values(values: pl.Series) -> pl.Series:
    """Return whether each of `values` occurs more than once, with less memory than `is_duplicated` takes."""
    ordered = values.sort()
    return values.is_in(ordered.tail(-1).filter(ordered.tail(-1) == ordered.head(-1)).unique().implode())


def compact_ids(ids: pl.Series, record_count: int) -> tuple[pl.Series, pl.Series]:
    """Return `ids` renumbered from 0 in the same order, and the old id for each new one."""
    if 16 * len(ids) < record_count:  # A few rows of a large table must not take time for each of its records.
        return ids.rank("dense") - 1, ids.drop_nulls().unique().sort()
    is_used = pl.repeat(False, record_count, eager=True).scatter(ids.drop_nulls(), True)
    used_ids = is_used.arg_true()
    return ids if len(used_ids) == record_count else (is_used.cum_sum() - 1).gather(ids).alias(ids.name), used_ids


def compact_records[T](rows: pl.DataFrame, id_column: str, records: Sequence[T]) -> tuple[pl.DataFrame, list[T]]:
    """Return `rows` with `id_column` renumbered from 0, and the records that it then refers to."""
    ids, used_ids = compact_ids(rows[id_column], len(records))
    return rows.with_columns(ids), list(map(records.__getitem__, used_ids.to_list()))


def replace_surrogates(text: str) -> str:
    """Return `text` as valid Unicode. JSON and file names may hold lone surrogates, which a table cannot."""
    return text.encode(errors="replace").decode()
