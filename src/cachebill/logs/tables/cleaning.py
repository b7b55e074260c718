"""Undoing what spreadsheets add to a table: empty rows, repeated headers, totals rows and local date formats."""

import re
from collections.abc import Iterable, Iterator

import polars as pl
import polars.selectors as cs

from cachebill.core.problems import AmbiguousDateError
from cachebill.logs.records.cells import ERROR_COLUMN, TOTALS_LABEL, TOTALS_NOTICE

LINE = " line"
"""The leading space keeps it apart from a table's own columns, whose names are stripped."""

_TEXT_COLUMNS = cs.string() - cs.by_name(ERROR_COLUMN)
_KEY_COLUMN = re.compile(r"model|date|time|day|month", re.IGNORECASE)
_DATE = r"^\s*(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T,]+\d.*)?|1\d{9}[\d.]*|.*\d:\d\d.*)\s*$"
_YEAR_LAST_DATE = r"^\s*(?<first>[0-9]{1,2})[-/](?<second>[0-9]{1,2})[-/](?<year>(?:[0-9]{2}){1,2})\b(?<clock>.*)$"
_DATE_CHARACTERS = r"([-0-9/: ]{1,20})"
_DATE_SEARCH_ROW_COUNT = 100


def drop_filler_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, whose cells are text, without empty rows, repetitions of its header and Markdown fences."""
    cells = {
        name: pl.nth(index).str.strip_chars()
        for index, name in enumerate(frame.columns)
        if name not in (LINE, ERROR_COLUMN)
    }
    first_name, first_cell = next(iter(cells.items()))
    may_be_filler = (first_cell == "") | first_cell.str.contains_any([first_name.strip(), "```"])
    if not frame.select(may_be_filler.any()).item():
        return frame
    is_empty = pl.all_horizontal(cell == "" for cell in cells.values())
    is_header = pl.all_horizontal(cell.str.strip_prefix("\ufeff") == name.strip() for name, cell in cells.items())
    is_code_fence = pl.first().str.contains(r"^```\w*$")
    return frame.lazy().filter(~is_empty, ~is_header, ~is_code_fence).collect()


def mark_totals_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with `TOTALS_NOTICE` as the error of each row that sums other rows.

    Such a row has a label like `Total` as its model or date, or else as its first cell, and then has no date.
    """
    names = [name for name, dtype in frame.schema.items() if dtype in (pl.String, pl.Datetime) and name != ERROR_COLUMN]
    if not names:
        return frame
    cells = [_get_text(frame, name) for name in names]
    key_cells = [cell for name, cell in zip(names, cells, strict=True) if _KEY_COLUMN.search(name)]
    first_cell = pl.coalesce(pl.when(cell != "").then(cell) for cell in cells)
    if frame.select((cells[0].fill_null("") != "").all()).item():
        first_cell = pl.lit("") if _KEY_COLUMN.search(names[0]) else cells[0]
    has_total_key = pl.any_horizontal(pl.lit(False), *(cell.str.contains(TOTALS_LABEL) for cell in key_cells))
    starts_with_total = first_cell.str.contains(TOTALS_LABEL)
    if not frame.select((has_total_key | starts_with_total).any()).item():
        return frame
    has_date = pl.any_horizontal(cell.str.contains(_DATE) for cell in cells).fill_null(False)
    is_total = has_total_key | (starts_with_total & ~has_date)
    return frame.with_columns(pl.when(is_total).then(pl.lit(TOTALS_NOTICE)).otherwise(ERROR_COLUMN).alias(ERROR_COLUMN))


def normalize_dates(frames: Iterable[pl.DataFrame], day_first: bool | None = None) -> Iterator[pl.DataFrame]:
    """Yield `frames` with dates like 03/04/2027 as ISO dates, buffering them until a number over 12 shows the order.

    `day_first` is the order if none does.
    """
    buffered_frames: list[pl.DataFrame] = []
    is_day_first: bool | None = None
    ambiguous_date, ambiguous_line = "", 0
    for frame in frames:
        buffered_frames.append(frame)
        for name in _find_date_columns(frame) if is_day_first is None else ():
            cell = get_column(frame, name)
            parts = cell.str.extract_groups(_YEAR_LAST_DATE).struct
            dates = frame.select(LINE, text=cell, first=parts["first"].cast(int), second=parts["second"].cast(int))
            if (decisive := dates.filter(pl.max_horizontal("first", "second") > 12)).height:
                is_day_first = decisive["first"][0] > 12
            elif not ambiguous_date and (ambiguous := dates.filter(pl.col("first") != pl.col("second"))).height:
                ambiguous_date = ambiguous["text"].str.extract(_DATE_CHARACTERS)[0].strip()
                ambiguous_line = ambiguous[LINE][0]
        if is_day_first is not None or not ambiguous_date:
            yield from (_reorder_dates(buffered, bool(is_day_first)) for buffered in buffered_frames)
            buffered_frames.clear()
    if buffered_frames and day_first is None:
        raise AmbiguousDateError(ambiguous_date, ambiguous_line)
    yield from (_reorder_dates(buffered, bool(day_first)) for buffered in buffered_frames)


def _find_date_columns(frame: pl.DataFrame) -> list[str]:
    """Return the columns in which at least half of the first nonempty cells are dates with the year last."""
    head = frame.head(_DATE_SEARCH_ROW_COUNT).select(_TEXT_COLUMNS)
    is_date = (2 * pl.all().str.contains(_YEAR_LAST_DATE).sum() >= (pl.all() != "").sum().clip(1)).name.keep()
    return [column.name for column in head.select(is_date) if column.item()]


def _reorder_dates(frame: pl.DataFrame, is_day_first: bool) -> pl.DataFrame:
    for name in _find_date_columns(frame):
        cell = get_column(frame, name)
        parts = cell.str.extract_groups(_YEAR_LAST_DATE).struct
        day, month = (parts["first"], parts["second"]) if is_day_first else (parts["second"], parts["first"])
        year = pl.when(parts["year"].str.len_chars() == 2).then("20" + parts["year"]).otherwise(parts["year"])
        date = pl.concat_str(year, month.str.zfill(2), day.str.zfill(2), separator="-") + parts["clock"]
        frame = frame.with_columns(date.fill_null(cell).alias(name))
    return frame


def _get_text(frame: pl.DataFrame, name: str) -> pl.Expr:
    """Return the column `name`, with one constant for every value of a `Datetime` column, which is slow to format."""
    cell = get_column(frame, name)
    return cell if frame.schema[name] == pl.String else pl.when(cell.is_not_null()).then(pl.lit("2001-01-01"))


def format_times(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with its `Datetime` columns as the text that the row reader takes."""
    return frame.with_columns(cs.datetime().dt.to_string("iso:strict"))


def get_column(frame: pl.DataFrame, name: str) -> pl.Expr:
    """Return the column `name` by position, since Polars reads names like `*` and `^a$` as patterns."""
    return pl.nth(frame.get_column_index(name))
