"""Parsing the rows of a table in which every cell is in a common notation, and whose counts are consistent."""

from collections import defaultdict

import polars as pl

from cachebill.core.labels import ID_FIELDS
from cachebill.logs.records.cells import ERROR_COLUMN
from cachebill.logs.records.columns import Layout
from cachebill.logs.records.nesting import flatten_record
from cachebill.logs.records.sums import HOUR_SECONDS
from cachebill.logs.tables.cleaning import LINE
from cachebill.logs.tables.column_parsers import (
    digest_ids,
    parse_amounts,
    parse_counts,
    parse_identifiers,
    parse_times,
    to_text,
)
from cachebill.providers.usage.normalization import MIN_IMAGE_TOKENS

_COUNT_FIELDS = ("input", "uncached", "read", "write", "write_short", "write_long", "output", "reasoning", "total")
_AMOUNT_FIELDS = ("seconds", "milliseconds", "cost")
_PER_CALL_FIELDS = ("time", "date", "end", "id", *ID_FIELDS, *_AMOUNT_FIELDS)
_MAX_DURATION_SECONDS = HOUR_SECONDS - 2
"""A row whose `end` is later may sum the calls of an hour."""

type _Columns = dict[str, list[pl.Series]]
"""The columns of each field, in order of precedence."""


def is_supported(layout: Layout, frame: pl.DataFrame) -> bool:
    """Return whether `parse_regular_rows` takes `frame`."""
    described_fields = {field for field, _ in layout.text_columns}
    counted_fields = [column.field for column in layout.count_columns]
    known_names = [*(name for _, name in layout.text_columns), *(column.name for column in layout.count_columns)]
    known_dtypes = [frame.schema[name] for name in (*known_names, *layout.unread)]
    return (
        not described_fields.isdisjoint(("time", "date"))
        and "ttl" not in described_fields
        and len(set(counted_fields)) == len(counted_fields)
        and all(dtype in (pl.String, pl.Boolean, pl.Null, pl.Datetime) or dtype.is_numeric() for dtype in known_dtypes)
        and pl.Struct not in frame.dtypes
    )


def parse_regular_rows(frame: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Return the regular rows' `index` in `frame`, their values, and the `label_key` and `shape` that group them."""
    columns: _Columns = defaultdict(list)
    for field, name in layout.text_columns:
        columns[field if field in _PER_CALL_FIELDS else "labels"].append(frame.get_column(name))
    conditions = [frame[ERROR_COLUMN].is_null()]
    values = {"line": frame[LINE].cast(pl.UInt32), "label_key": _hash_cells(columns["labels"], frame.height)}
    values |= _parse_counts(frame, layout, conditions) | _parse_fields(columns, frame.height, conditions)
    for name in layout.names:
        if frame.schema[name] == pl.String and name not in flatten_record({name: '{"tokens":1}'}):
            conditions.append(~to_text(frame.get_column(name)).str.contains("{", literal=True))
    return _derive_usage(
        pl.DataFrame(values).with_row_index().lazy(), pl.select(pl.all_horizontal(conditions)).to_series()
    )


def _hash_cells(columns: list[pl.Series], row_count: int) -> pl.Series:
    hashes = pl.zeros(row_count, pl.UInt64, eager=True)
    for seed, column in enumerate(columns):
        hashes ^= to_text(column).hash(seed).hash(seed)
    return hashes


def _parse_counts(frame: pl.DataFrame, layout: Layout, conditions: list[pl.Series]) -> dict[str, pl.Series]:
    """Return each of `_COUNT_FIELDS`, and append to `conditions` that they are valid and any other count is zero."""
    counts = dict.fromkeys(_COUNT_FIELDS, pl.repeat(None, frame.height, dtype=pl.Int64, eager=True))
    fields = {column.name: column.field for column in layout.count_columns} | dict.fromkeys(layout.unread, "")
    for name, field in fields.items():
        numbers, is_valid = parse_counts(frame.get_column(name))
        conditions.append(is_valid if field in counts else is_valid & (numbers.fill_null(0) == 0))
        if field in counts:
            counts[field] = numbers
    return counts


def _parse_fields(columns: _Columns, row_count: int, conditions: list[pl.Series]) -> dict[str, pl.Series]:
    """Return the values that differ from call to call, and append to `conditions` that they are valid."""
    no_text = pl.repeat("", row_count, eager=True)
    parsers = dict.fromkeys(("id", *ID_FIELDS), parse_identifiers) | dict.fromkeys(_AMOUNT_FIELDS, parse_amounts)
    texts = {field: _coalesce_cells(list(map(parse, columns[field])) or [no_text]) for field, parse in parsers.items()}
    conditions += [text.is_not_null() for text in texts.values()]
    time_column = (columns["time"] or columns["date"])[0]
    times = parse_times(time_column)
    if times.has_nulls() and columns["time"] and columns["date"]:
        is_clock = to_text(time_column).str.contains(r"^[0-9]{1,2}:[0-9]{2}")
        times = times.fill_null(
            parse_times((to_text(columns["date"][0]) + " " + to_text(time_column)).set(~is_clock, ""))
        )
    conditions.append(times.is_not_null())
    seconds = texts["seconds"].cast(pl.Float64, strict=False)
    durations = [seconds.set(seconds == 0, None)]
    if columns["milliseconds"]:
        durations.append((texts["milliseconds"] + "e-3").cast(pl.Float64, strict=False))
        conditions.append(durations[-1].is_not_null() | (texts["milliseconds"] == ""))
    durations.append(seconds)
    if columns["end"]:
        durations.append(parse_times(columns["end"][0]) - times)
        conditions.append(durations[-1].is_between(0, _MAX_DURATION_SECONDS))
    return {
        "time": times,
        "duration": pl.select(pl.coalesce(*durations, 0.0)).to_series(),
        "response_id": digest_ids(texts["id"].fill_null(""), time_column),
        **{field: texts[field] for field in ("cost", *ID_FIELDS)},
    }


def _coalesce_cells(texts: list[pl.Series]) -> pl.Series:
    """Return each row's first cell that is not blank. A null stands for a cell that only the row reader can read."""
    text = texts.pop()
    for preferred in reversed(texts):
        text = text.zip_with(preferred.eq_missing(""), preferred)
    return text


def _derive_usage(rows: pl.LazyFrame, is_regular: pl.Series) -> pl.DataFrame:
    """Return the rows whose counts are consistent, with their buckets and their shape.

    The shape holds what the normalizer decides by: which counts are absent or zero, and how they add up.
    """
    logged_input, uncached, read, write, short, long, output, reasoning, total = (
        pl.col(field).fill_null(0) for field in _COUNT_FIELDS
    )
    has_input, has_uncached, has_total = (pl.col(field).is_not_null() for field in ("input", "uncached", "total"))
    written = pl.max_horizontal(write, short + long)
    cached, base_input = read + written, pl.coalesce("uncached", "input")
    total_adds, total_includes = total == base_input + cached + output, has_input & (total == logged_input + output)
    flags = [pl.col(field).is_null() for field in _COUNT_FIELDS]
    flags += [pl.col(field).fill_null(0) == 0 for field in _COUNT_FIELDS]
    flags += [total_adds, total_includes, logged_input < cached, write > short + long, write < short + long]
    flags.append(output >= MIN_IMAGE_TOKENS)
    return (
        rows.filter(
            is_regular,
            has_input | has_uncached,
            ~(has_input & has_uncached) | (logged_input == uncached + cached),
            ~has_total | total_adds | total_includes,
            reasoning <= output,
        )
        .select(
            pl.exclude(_COUNT_FIELDS),
            pl.sum_horizontal(flag.cast(pl.UInt32) * 2**bit for bit, flag in enumerate(flags)).alias("shape"),
            base_input.alias("uncached"),
            read,
            (written - long).alias("write_short"),
            long,
            output,
            pl.when(logged_input > 0).then(logged_input).otherwise(uncached).alias("logged_input"),
        )
        .collect(engine="in-memory")
    )
