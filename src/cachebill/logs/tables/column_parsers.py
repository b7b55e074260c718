"""The row reader's parsers of cells, for whole columns. Each gives null for a cell that it leaves to the row reader."""

from collections.abc import Callable
from typing import Any

import polars as pl
from xxhash import xxh3_64_intdigest

from cachebill.core.problems import BadRowError
from cachebill.logs.formats.table import MIN_UNIQUE_ID_LENGTH, RESPONSE_ID_PREFIXES, ROW_NUMBER, qualify_id
from cachebill.logs.records.cells import BLANKS, PLACEHOLDER_IDS, normalize_time_cell, parse_count
from cachebill.logs.times import MAX_TIME, MIN_TIME, has_time_of_day, parse_time

_ISO_TIME = (
    r"^20[0-9]{2}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]{1,9})?"
    r"(Z| UTC| ?[-+][0-9]{2}(:?[0-9]{2})?)?$"
)
_ISO_SECONDS_LENGTH = len("2027-01-31 12:00:00")
_REFERENCE_TIME = "2020-01-01T00:00:00"
_UNIX_TIME = r"^1[0-9]{9}(\.[0-9]+|[0-9]{3}|[0-9]{6})?$"
_AMOUNT = r"^([0-9]{1,6}(\.[0-9]+)?([eE]-[0-9]{1,2})?)?$"
_MAX_COUNT = 2**32 - 1
_MAX_BLANK_LENGTH = max(map(len, BLANKS))


def to_text(column: pl.Series) -> pl.Series:
    """Return `column` as the text that the row reader gets, which is empty for a null."""
    if column.dtype == pl.Datetime:
        column = column.dt.to_string("iso:strict")
    return column.cast(pl.String).fill_null("")


def parse_counts(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the counts in `column`, which are null for blank cells, and whether each cell is a count or blank."""
    if column.dtype.is_integer():
        return column.cast(pl.Int64, strict=False), column.is_between(0, _MAX_COUNT).fill_null(True)
    text = to_text(column)
    counts = text.cast(pl.UInt32, strict=False)
    if counts.has_nulls():  # pandas writes a column that has a null as floats.
        counts = text.str.strip_suffix(".0").cast(pl.UInt32, strict=False)
    return counts.cast(pl.Int64), (counts.is_not_null() & ~text.str.starts_with("+")) | (text == "")


def parse_formatted_counts(column: pl.Series) -> pl.Series:
    """Return `parse_count` of each cell, such as `1,234`, or null where it raises."""
    counts, is_valid = parse_counts(column)
    if len(indexes := (~is_valid).arg_true()):
        counts = counts.scatter(indexes, _map_distinct(column[indexes], parse_count).cast(pl.Int64))
    return counts


def parse_amounts(column: pl.Series) -> pl.Series:
    """Return the text of costs or durations in a notation that Polars can cast. It is empty for a blank cell."""
    text = to_text(column)
    if (is_plain := text.str.contains(_AMOUNT)).all():
        return text
    return text.set(~is_plain, None).set(parse_identifiers(text).eq_missing(""), "")


def parse_identifiers(column: pl.Series) -> pl.Series:
    """Return `cells.to_text` of a column of sessions or users."""
    text = to_text(column).str.strip_chars()
    if (is_short := text.str.len_bytes() <= _MAX_BLANK_LENGTH).any():
        text = text.set(is_short & text.str.to_lowercase().is_in(list(BLANKS)), "")
    if column.dtype.is_integer():
        return text
    # Only Python strips the first kind, and the two write booleans and large floats differently.
    return text.set(text.str.contains(r"[\x1c-\x1f]" if column.dtype == pl.String else "[eE]"), None)


def parse_times(column: pl.Series) -> pl.Series:
    """Return Unix seconds for the cells that have a date and a time of day."""
    if column.dtype == pl.Datetime:
        times = divide_exactly(column.dt.epoch("us"), 1e6)
    else:
        text = to_text(column)
        times = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
        for parse in (_parse_iso_times, _parse_unix_times, _parse_other_times):
            if len(indexes := times.is_null().arg_true()):
                times = parse(text) if len(indexes) == len(text) else times.scatter(indexes, parse(text[indexes]))
    return times.set(~times.is_between(MIN_TIME, MAX_TIME, closed="left"), None)


def digest_ids(ids: pl.Series, times: pl.Series) -> pl.Series:
    """Return the digest of `qualify_id` for each of `ids`, as `parse_identifiers` gives them."""
    is_verbatim = pl.select(
        pl.any_horizontal(ids.str.starts_with(prefix) for prefix in RESPONSE_ID_PREFIXES)
    ).to_series()
    if not is_verbatim.all():
        ids = ids.set(ids.str.contains(f"^(?:{ROW_NUMBER.pattern})$") | ids.is_in(list(PLACEHOLDER_IDS)), "")
        is_long = ids.str.len_chars() >= MIN_UNIQUE_ID_LENGTH
        is_verbatim |= (ids == "") | (is_long & ids.str.contains("[0-9]") & ~ids.str.contains(" ", literal=True))
    if len(indexes := (~is_verbatim).arg_true()):
        time_texts = to_text(times[indexes]).str.strip_chars()
        ids = ids.clone().scatter(indexes, list(map(qualify_id, ids[indexes].to_list(), time_texts.to_list())))
    indexes = (ids != "").arg_true()
    digests = pl.Series(list(map(xxh3_64_intdigest, ids[indexes].cast(pl.Binary).to_list())), dtype=pl.UInt64)
    return pl.zeros(len(ids), pl.UInt64, eager=True).scatter(indexes, digests)


def divide_exactly(numbers: pl.Series, divisor: float) -> pl.Series:
    """Return the quotients as Python rounds them. Given a scalar `divisor`, Polars multiplies by its reciprocal."""
    return numbers / (numbers * 0 + divisor)


def _parse_iso_times(text: pl.Series) -> pl.Series:
    """Parse the seconds, the fraction and the offset apart, since Polars is fast only on formats of a fixed width."""
    if not (is_iso := text.str.contains(_ISO_TIME)).all():
        text = text.set(~is_iso, None)
    head, tail = text.str.head(_ISO_SECONDS_LENGTH), text.str.slice(_ISO_SECONDS_LENGTH)
    head = head.str.replace("T", " ", literal=True)
    microseconds = head.str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us", strict=False, cache=False).dt.epoch("us")
    zone = tail.str.strip_chars_start(".0123456789")
    fraction = tail.str.strip_suffix(zone).str.head(len(".000000")).cast(pl.Float64, strict=False).fill_null(0)
    offset = _map_distinct(zone, lambda zone: parse_time(_REFERENCE_TIME + zone) - parse_time(_REFERENCE_TIME))
    return divide_exactly(microseconds + ((fraction + offset) * 1e6).round().cast(pl.Int64), 1e6)


def _parse_unix_times(text: pl.Series) -> pl.Series:
    numbers = text.cast(pl.Float64, strict=False).set(~text.str.contains(_UNIX_TIME), None)
    for ticks_per_second in (1e6, 1e3):
        numbers = divide_exactly(numbers, ticks_per_second).zip_with(numbers >= MIN_TIME * ticks_per_second, numbers)
    return numbers


def _parse_other_times(text: pl.Series) -> pl.Series:
    return _map_distinct(
        text.str.strip_chars(), lambda cell: parse_time(normalize_time_cell(cell)) if has_time_of_day(cell) else None
    )


def _map_distinct(column: pl.Series, parse: Callable[[Any], float | None]) -> pl.Series:
    """Return `parse` of each cell, or null where it raises `BadRowError`. It is called once for each distinct cell."""
    cells = column.drop_nulls().unique()
    numbers: list[float | None] = []
    for cell in cells.to_list():
        try:
            numbers.append(parse(cell))
        except BadRowError:
            numbers.append(None)
    return column.replace_strict(cells, pl.Series(numbers, dtype=pl.Float64), default=None, return_dtype=pl.Float64)
