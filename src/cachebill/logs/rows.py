"""A file of JSON Lines or JSON documents as numbered rows of JSON text."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from typing import Any, NamedTuple

import msgspec

from cachebill.core.problems import BadRowError, CachebillError

MAX_ROW_BYTES = 2**28
"""For a line and for a document. The largest request that any provider accepts is a fraction of this."""
MAX_UNUSABLE_LINES = 100_000
"""A file is abandoned after this many consecutive lines that are blank, or that are not JSON."""
ROW_ERRORS = (BadRowError, msgspec.MsgspecError, UnicodeError, RecursionError)
"""Those with which a reader rejects a row."""
PARQUET_MAGIC = b"PAR1"
WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

type Rows = Iterator[tuple[int, bytes]]

_BLOCK_BYTES = 2**17
_SAMPLE_LINE_COUNT = 20
_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
_UNINDENTED_START = re.compile(rb"\n[{\[]")
_ARRAY_START = re.compile(rb"\s*\[\s*(\{|\]|\Z)")
_JSON_LINE_START = re.compile(rb'\n(\s*\[\s*)?\{\s*"[^",;|\s]')
"""In a cell of a CSV file, a quote is doubled or ends the cell."""
_MAX_TABLE_HEADER_BYTES = 2**15
_SEARCHED_BYTES = 2**12


class RowBatch(NamedTuple):
    """Rows of a table as JSON Lines, which another process can read without Polars."""

    line_numbers: list[int]
    content: bytes

    def iter_rows(self) -> Rows:
        return zip(self.line_numbers, io.BytesIO(self.content), strict=True)


def is_table(stream: io.BufferedReader) -> bool:
    """Return whether `stream` holds anything other than JSON, whose first line may be a fragment. It only peeks."""
    head = stream.peek().removeprefix(codecs.BOM_UTF8)
    if head.startswith((PARQUET_MAGIC, *WORKBOOK_MAGICS)):
        return True
    if head.lstrip()[:1] in (b"", b"{") or _ARRAY_START.match(head):
        return False
    line_bytes = len(head.partition(b"\n")[0].partition(b"\r")[0])
    return line_bytes < _MAX_TABLE_HEADER_BYTES and not _JSON_LINE_START.search(head, 0, line_bytes + _SEARCHED_BYTES)


def read_json_rows(stream: io.BufferedReader) -> tuple[Rows, bool]:
    """Return the rows, and whether they are the file's lines, so that it can be split between them."""
    if stream.peek().startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    lines = iter_lines(stream, reads_ahead=False)
    head = list(islice(lines, 1))
    if head and _ARRAY_START.match(head[0][1]):
        return _read_documents(head, stream), False
    if not head:
        return lines, True
    # A first line that is no object is truncated, or starts an indented document, in which no object starts a line.
    while not _is_object(head[-1][1]):
        if len(head) > _SAMPLE_LINE_COUNT or not (numbered_line := next(lines, None)):
            return _read_documents(head, stream), False
        head.append(numbered_line)
    return chain(head, iter_lines(stream, first_number=head[-1][0] + 1)), True


def iter_lines(
    stream: io.BufferedReader, max_bytes: int = sys.maxsize, first_number: int = 1, *, reads_ahead: bool = True
) -> Rows:
    """Return the lines that start within `max_bytes` and are not blank, with their numbers.

    Without `reads_ahead` it is slower, but the position of `stream` is always the end of the line that was returned.
    """
    return chain.from_iterable(_number_lines(_iter_line_lists(stream, max_bytes, reads_ahead), first_number))


def _iter_line_lists(stream: io.BufferedReader, max_bytes: int, reads_ahead: bool) -> Iterator[list[bytes]]:
    """Yield the lines that end in each block, which are split with no Python call for each."""
    read_block = stream.read if stream.seekable() else stream.read1  # After an error, `read` discards what it has.
    line_parts: list[bytes] = []
    line_bytes = 0
    while max_bytes > 0 or line_parts:
        is_block = reads_ahead and max_bytes > 0
        if not (block := read_block(min(_BLOCK_BYTES, max_bytes)) if is_block else stream.readline(_BLOCK_BYTES)):
            break
        max_bytes -= len(block)
        lines = io.BytesIO(block).readlines()
        if (line_bytes := line_bytes + len(lines[0])) > MAX_ROW_BYTES:
            raise CachebillError(f"a line may hold at most {MAX_ROW_BYTES >> 20} MB")
        line_parts.append(lines[0])
        if lines[0].endswith(b"\n"):
            lines[0] = b"".join(line_parts)
            line_parts = [] if block.endswith(b"\n") else [lines.pop()]
            line_bytes = sum(map(len, line_parts))
            yield lines
    if line_parts:
        yield [b"".join(line_parts)]


def _number_lines(line_lists: Iterable[list[bytes]], number: int) -> Iterator[Iterable[tuple[int, bytes]]]:
    """Yield runs of lines that are not blank, numbered from `number`."""
    blank_count = 0
    for lines in line_lists:
        runs = groupby(lines, bytes.isspace) if any(map(bytes.isspace, lines)) else [(False, lines)]
        for is_blank, run in ((is_blank, list(run)) for is_blank, run in runs):
            blank_count = blank_count + len(run) if is_blank else 0
            if blank_count > MAX_UNUSABLE_LINES:
                raise CachebillError(f"{MAX_UNUSABLE_LINES:,} consecutive lines are blank")
            if not is_blank:
                yield enumerate(run, number)
            number += len(run)


def parse_object(row: bytes) -> dict[str, Any]:
    """Return `row` as a dictionary, which is empty if `row` is not a JSON object."""
    try:
        value = msgspec.json.decode(row)
    except ValueError, RecursionError:
        return parse_object(repaired) if (repaired := repair_json(row)) else {}
    return value if isinstance(value, dict) else {}


def repair_json(row: bytes) -> bytes | None:
    """Return strict JSON for a row that has NaN, a lone surrogate or a byte-order mark; None if that is no repair."""
    try:
        value = json.loads(row.decode("utf-8-sig", "replace"), parse_constant=str)
        repaired = json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace")
    except ValueError, RecursionError:
        return None
    return None if repaired == row else repaired


def _is_object(line: bytes) -> bool:
    return line.startswith(b"{") and line[-64:].rstrip().endswith(b"}")


def _read_documents(head: list[tuple[int, bytes]], stream: io.BufferedReader) -> Rows:
    """Yield the rows of each document in a file whose first lines, `head`, have been read. jq prints several."""
    numbered_pairs = pairwise([(0, b""), *head])
    parts = [b"\n" * (number - previous_number - 1) + text for (previous_number, _), (number, text) in numbered_pairs]
    byte_count = sum(map(len, parts))
    while byte_count <= MAX_ROW_BYTES and (block := stream.read(2**20)):
        parts.append(block)
        byte_count += len(block)
    if byte_count > MAX_ROW_BYTES:
        raise CachebillError(f"a JSON document may hold at most {MAX_ROW_BYTES >> 20} MB; save it as JSON Lines")
    content = b"".join(parts)
    parts.clear()
    starts = (match.start() + 1 for match in _UNINDENTED_START.finditer(content))
    boundaries = [index for index in starts if content[max(0, index - 101) : index].rstrip().endswith((b"}", b"]"))]
    line = head[0][0]
    for start, end in pairwise([0, *boundaries, len(content)]):
        document = content[start:end].lstrip(b"\n")
        yield from split_array(document, line)
        line += document.count(b"\n") if end < len(content) else 0


def split_array(document: bytes, line: int) -> Rows:
    """Yield the elements of `document`, or `document` itself if it is not an array."""
    try:
        elements = _ARRAY_DECODER.decode(document)
    except ValueError, RecursionError:
        repaired = repair_json(document) if document.lstrip().startswith(b"[") else None
        yield from split_array(repaired, line) if repaired else [(line, document)]
        return
    position = document.index(b"[") + 1
    line += document.count(b"\n", 0, position)
    for element in map(bytes, elements):
        start = document.index(element[:1], position)  # Only whitespace and a comma precede it.
        line += document.count(b"\n", position, start)
        yield line, element
        line, position = line + element.count(b"\n"), start + len(element)
