"""Reordering and shrinking a frame that is too large to be in memory twice.

Most logs leave half of the columns constant. Polars stores such a column as one value, until it is taken from its frame
as a `Series` or concatenated with one that is not stored so.

The functions that reorder consume their argument: they leave it with no columns, so that each column is freed once it
is copied, whoever else refers to the frame. Pass `frame.clone()`, which copies no data, to keep it.
"""

from collections.abc import Iterable, Iterator

import polars as pl

_MIN_COLLAPSED_ROW_COUNT = 10_000


def collapse_constants(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with each column whose rows are all equal stored as one value."""
    if frame.height < _MIN_COLLAPSED_ROW_COUNT:
        return frame
    first_row, flags = frame.head(1), frame.select(pl.all().eq_missing(pl.all().first()).all())
    return frame.with_columns(pl.lit(first_row[flag.name]).first() for flag in flags if flag.item())


def get_column(frame: pl.DataFrame, name: str) -> pl.Series:
    """Return `frame[name]`, but leave a constant column of `frame` as one value."""
    return frame.clone()[name]


def concat_rows(*frames: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `frames` in order. A constant that they share stays one value."""
    return pl.concat([frame for frame in frames if frame.height] or frames)


def detach_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `frame`, in one chunk. Polars would otherwise copy all columns at once to align them."""
    return _join_columns(_pop_columns(frame))


def move_rows(frame: pl.DataFrame, positions: pl.Series) -> pl.DataFrame:
    """Return the rows of `frame` at `positions`."""
    if len(positions) == frame.height and positions.is_sorted():
        return detach_rows(frame)
    return _join_columns(column[positions] for column in _pop_columns(frame))


def sort_rows(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return the rows of `frame` in the order of the column `name`. The sort is stable."""
    if frame[name].is_sorted():
        return detach_rows(frame)
    return move_rows(frame, frame.select(pl.arg_sort_by(name, maintain_order=True)).to_series())


def _pop_columns(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    for name in frame.columns:
        column = frame[[name]]
        frame.drop_in_place(name)
        yield column.rechunk()


def _join_columns(columns: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(columns, how="horizontal")
