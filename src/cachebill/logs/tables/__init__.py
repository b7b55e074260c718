"""CSV, Excel and Parquet files as Polars frames. Import this package lazily, and never in a forked process.

A frame has the table's named columns, `LINE`, and `ERROR_COLUMN`, which says why a row cannot be used or is null.
"""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import msgspec
import polars as pl
import polars.selectors as cs

from cachebill.core.problems import CachebillError
from cachebill.logs.formats.export import ExportReader
from cachebill.logs.records.cells import ERROR_COLUMN
from cachebill.logs.rows import PARQUET_MAGIC, WORKBOOK_MAGICS, RowBatch, Rows
from cachebill.logs.tables.cleaning import LINE, format_times, mark_totals_rows, normalize_dates
from cachebill.logs.tables.delimited import read_csv_frames
from cachebill.logs.tables.workbooks import read_workbook_frames

__all__ = ["LINE", "encode_batches", "encode_rows", "read_frames", "read_raw_frames"]

_ENCODED_ROW_COUNT = 8192
_JSON_TYPES = (pl.String, pl.Boolean, pl.Null, pl.Float64, pl.Int64, pl.Int32, pl.UInt64, pl.UInt32)
_PARQUET_BATCH_ROW_COUNT = 100_000


def read_raw_frames(stream: io.BufferedReader) -> Iterator[pl.DataFrame]:
    """Return the rows of the table in `stream` as they are written, in batches, none of them empty."""
    magic = stream.peek(4)[:4]
    if magic == PARQUET_MAGIC:
        frames = _read_parquet_frames(stream.read())
    elif magic in WORKBOOK_MAGICS:
        frames = read_workbook_frames(stream if stream.seekable() else io.BytesIO(stream.read()))
    else:
        frames = read_csv_frames(stream)
    return filter(len, frames)


def read_frames(stream: io.BufferedReader, day_first: bool | None = None) -> Iterator[pl.DataFrame]:
    """Yield the batches of `read_raw_frames`, with ISO dates and with totals rows marked."""
    frames = read_raw_frames(stream)
    first_frames = list(islice(frames, 1))
    frames = chain(first_frames, frames)
    # The tags in our own export are only text.
    if not any(ExportReader.matches_format(dict.fromkeys(frame.columns)) for frame in first_frames):
        frames = normalize_dates(map(mark_totals_rows, frames), day_first)
    yield from _prefetch(frames)


def encode_rows(frame: pl.DataFrame) -> Rows:
    """Return the line number and the JSON object of each row, which is how a `Reader` takes it."""
    return chain.from_iterable(map(RowBatch.iter_rows, encode_batches(frame)))


def encode_batches(frame: pl.DataFrame) -> Iterator[RowBatch]:
    for rows in format_times(frame).iter_slices(_ENCODED_ROW_COUNT):
        content = io.BytesIO()
        if rows[ERROR_COLUMN].is_null().all() and all(map(_is_json_type, rows.dtypes)):
            rows.drop(LINE, ERROR_COLUMN).write_ndjson(content)
        else:
            for row in rows.drop(LINE).iter_rows(named=True):
                if row[ERROR_COLUMN] is None:
                    del row[ERROR_COLUMN]
                content.write(msgspec.json.encode(row) + b"\n")
        yield RowBatch(rows[LINE].to_list(), content.getvalue())


def _is_json_type(dtype: object) -> bool:
    """Return whether JSON has values of `dtype`, so that Polars and msgspec write them alike."""
    if isinstance(dtype, pl.Struct):
        return all(_is_json_type(field.dtype) for field in dtype.fields)
    return _is_json_type(dtype.inner) if isinstance(dtype, pl.List) else dtype in _JSON_TYPES


def _prefetch(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield `frames`, reading each in a thread while the caller works on the previous one."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, frames, None)
        while (frame := future.result()) is not None:
            future = executor.submit(next, frames, None)
            yield frame


def _read_parquet_frames(content: bytes) -> Iterator[pl.DataFrame]:
    try:
        table = pl.scan_parquet(content).with_columns(cs.date().dt.to_string(), cs.categorical().cast(pl.String))
        table = table.with_row_index(LINE, 1).with_columns(pl.lit(None, pl.String).alias(ERROR_COLUMN))
        yield from table.collect_batches(chunk_size=_PARQUET_BATCH_ROW_COUNT)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise CachebillError(f"not a valid Parquet file ({str(error).splitlines()[0]})") from None
