"""CSV, with whichever separator gives the most likely header."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import polars as pl

from cachebill.core.formatting import format_count
from cachebill.core.problems import CachebillError
from cachebill.logs.records.cells import ERROR_COLUMN
from cachebill.logs.tables.cleaning import LINE, drop_filler_rows
from cachebill.logs.tables.headers import HEADER_SEARCH_ROW_COUNT, HeaderScore, find_header, get_column_names

MAX_ROW_CHARACTERS = 2**26
MAX_EMPTY_ROWS = 2**20
"""Consecutive. It is the height of an Excel sheet, all of which a stray format can put in a file."""

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 2**16
"""Less than the default `csv.field_size_limit`, which is process-wide and so is never changed."""
_BLOCK_CHARACTERS = 2**19
"""Text is prepared in blocks that fit in the processor's cache, and parsed in larger batches."""
_BATCH_BYTES = 2**23
_MAX_BATCH_CELLS = 2**24
_EXTRA_COLUMN_COUNT = 4
"""The columns that are parsed past the header's, to find a row with too many cells."""
_ROW_END = "\x1e"
"""Appended to each line as a cell, since Polars does not distinguish a missing cell from an empty one."""


class _Header(NamedTuple):
    score: HeaderScore
    separator: str
    cells: list[str]
    last_line: int


def read_csv_frames(stream: io.BufferedReader) -> Iterator[pl.DataFrame]:
    """Yield the rows below the header in batches. Each row has the line on which it starts."""
    with io.TextIOWrapper(stream, "utf-8-sig", "replace") as text:
        yield from _read_text_frames(text)


def _read_text_frames(text: io.TextIOWrapper) -> Iterator[pl.DataFrame]:
    head = text.read(_HEAD_CHARACTERS)
    header = max((_find_csv_header(head, separator) for separator in _SEPARATORS), key=lambda header: header.score)
    names = get_column_names(header.cells)
    if not names:
        return
    pending = "".join(io.StringIO(head).readlines()[header.last_line :])
    line = last_row_line = header.last_line + 1
    max_line_count = _MAX_BATCH_CELLS // max(len(header.cells), 16)
    blocks: list[bytes] = []
    line_count, at_end = 0, False
    while not at_end:
        more = text.read(max(min(_BLOCK_CHARACTERS, max_line_count), len(pending)))
        at_end = not more
        rows, pending = _split_complete_rows(pending + (more or "\n" * bool(pending)), header.separator)
        blocks.append(rows.replace(_ROW_END, " ").encode().replace(b"\n", _get_line_end(header.separator).encode()))
        line_count += rows.count("\n")
        is_too_long = len(pending) > MAX_ROW_CHARACTERS
        is_full = line_count >= max_line_count or sum(map(len, blocks)) >= _BATCH_BYTES
        if line_count and (is_full or at_end or is_too_long):
            frame = _parse_rows(blocks, header.separator, names, range(line, line + line_count))
            blocks, line, line_count = [], line + line_count, 0
            yield frame
            last_row_line = frame[LINE][-1] if frame.height else last_row_line
            if line - last_row_line > MAX_EMPTY_ROWS:
                raise CachebillError(f"{MAX_EMPTY_ROWS:,} consecutive rows are empty")
        if is_too_long:
            raise CachebillError(f"a row of a table may hold at most {MAX_ROW_CHARACTERS >> 20} MB")
    if pending:
        consumed = format_count(pending.strip().count("\n"), "line")
        yield pl.DataFrame(
            {LINE: [line], ERROR_COLUMN: [f"a quote is not closed, so its cell took in the next {consumed}"]}
        )


def _find_csv_header(head: str, separator: str) -> _Header:
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    rows = [(cells, reader.line_num) for cells in islice(reader, HEADER_SEARCH_ROW_COUNT)] or [([], 0)]
    score, index = find_header([cells for cells, _ in rows])
    return _Header(score, separator, *rows[index])


def _split_complete_rows(text: str, separator: str) -> tuple[str, str]:
    """Return the complete rows of `text` with standard quoting, which Polars requires, and the remaining text."""
    if '"' not in text or _has_standard_quoting(text, separator):
        end = text.rfind("\n") + 1
        is_in_quotes = text.count('"', 0, end) % 2
        while is_in_quotes:
            row_start = text.rfind("\n", 0, text.rfind('"', 0, end)) + 1
            is_in_quotes, end = is_in_quotes ^ text.count('"', row_start, end) % 2, row_start
        return text[:end], text[end:]
    delimiters, quoted = re.escape(separator) + r"\n", r'"(?:[^"]++|"")*+"'
    any_cell = rf'(?> *{quoted}|(?! *"))[^{delimiters}]*+'
    standard_cell = rf'(?>{quoted}|[^"{delimiters}]*+)[{delimiters}]'
    end = next(re.finditer(rf"(?:(?:{any_cell}{re.escape(separator)})*+{any_cell}\n)*+", text)).end()
    rows = re.sub(rf"((?:{standard_cell})*+)(?:({any_cell})([{delimiters}])|\Z)", _requote_cell, text[:end])
    return rows, text[end:]


def _has_standard_quoting(text: str, separator: str) -> bool:
    """Return whether quotes only enclose whole cells of `text`, whose last cell may be incomplete."""
    delimiters, open_cell = separator + r"\n", r'"(?:[^"]|"")*'
    pattern = rf'\A(?:(?:{open_cell}"|[^"{delimiters}]*)[{delimiters}])*(?:{open_cell}"?|[^"{delimiters}]*)\z'
    return bool(pl.Series([text]).str.contains(pattern).item())


def _requote_cell(match: re.Match[str]) -> str:
    """Return the match with its last cell, which has a stray quote or spaces around its quotes, quoted as a whole."""
    standard_cells, cell, delimiter = match.groups("")
    if quoted := re.fullmatch(r' *"((?:[^"]++|"")*+)"(.*)', cell):
        cell = quoted[1].replace('""', '"') + quoted[2]
    return standard_cells + (delimiter and '"' + cell.replace('"', '""') + '"' + delimiter)


def _get_line_end(separator: str) -> str:
    return f"{separator}{_ROW_END}\n"


def _parse_rows(blocks: list[bytes], separator: str, names: dict[int, str], lines: range) -> pl.DataFrame:
    width, line_end = max(names) + 1, _get_line_end(separator)
    cells = [pl.nth(index) for index in range(width + _EXTRA_COLUMN_COUNT)]
    numbered_header = separator.join(map(str, range(len(cells)))) + "\n"
    frame = pl.read_csv(
        b"".join([numbered_header.encode(), *blocks]),
        separator=separator,
        infer_schema=False,
        empty_string_is_null=False,
        truncate_ragged_lines=True,
    )
    line = pl.int_range(lines.start, lines.start + frame.height)
    if frame.height != len(lines):  # Some quoted cells have line breaks.
        frame = frame.select(pl.all().str.replace_all(line_end, "\n", literal=True))
        line += pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True)).cum_sum().shift(fill_value=0)
    row_error = pl.lit(None, pl.String)
    if not frame.select((cells[width] == _ROW_END).all()).item():
        cell_count = pl.coalesce(pl.when(cell == _ROW_END).then(index) for index, cell in enumerate(cells))
        has_extra_cell = pl.any_horizontal(~cell.str.strip_chars(" ").is_in(["", _ROW_END]) for cell in cells[width:])
        message = f"expected {width} cells as in the header, found {{}}; is a separator unquoted, or the row truncated?"
        frame = frame.with_columns(
            pl.when(pl.all() != _ROW_END).then(pl.all()).otherwise(pl.lit("")),
            row_error=pl.when((cell_count < width) | has_extra_cell).then(
                pl.format(message, cell_count.cast(pl.String).fill_null("more"))
            ),
        )
        row_error = pl.col("row_error")
    named_cells = (cells[index].alias(name) for index, name in names.items())
    return drop_filler_rows(frame.select(*named_cells, line.alias(LINE), row_error.alias(ERROR_COLUMN)))
