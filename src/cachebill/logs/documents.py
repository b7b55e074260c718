"""Splitting a JSON document between the objects of its long array, without parsing all of it.

A byte range of those objects is read inside the document's envelope, as a shorter document of the same shape. The
offsets are found by a heuristic, and each range is validated when it is read.
"""

import codecs
import io
import re
from itertools import islice, pairwise
from typing import NamedTuple

import msgspec

from cachebill.logs.detection import sample_rows
from cachebill.logs.formats import get_reader_class
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.rows import ROW_ERRORS, read_json_rows, split_array

MAX_RANGE_BYTES = 2**22
"""Decoded, a range takes about six times its size, and should stay in the processor's cache."""
_MAX_WINDOW_COUNT = 64
"""The search for the end of a range stops after this many windows, each a quarter of a range."""
_MAX_HEAD_WINDOW_COUNT = 4
"""The text before the second element is scanned once for each array that encloses it."""
_BLOCK_BYTES = 2**17
_SEPARATOR = re.compile(rb'\}\s{0,200}(,)\s{0,200}(?=\{\s{0,200}")')
_ERROR_OFFSET = re.compile(r"\(byte (\d+)\)")
_RAW_DECODER = msgspec.json.Decoder(msgspec.Raw)


class Envelope(NamedTuple):
    """What a document has around the elements of its long array."""

    array_start: int
    """The offset after the opening bracket."""
    array_end: int
    """The offset of the closing bracket."""


class ByteRange(NamedTuple):
    """Whole lines of a file whose format is already known, or with an `envelope`, whole elements of an array."""

    format: str
    start: int
    size: int
    envelope: Envelope | None = None


def is_document(stream: io.BufferedReader) -> bool:
    """Return whether the JSON in the seekable `stream` has one line, or has lines that are not its rows."""
    while (block := stream.readline(_BLOCK_BYTES)) and not block.endswith(b"\n"):
        pass
    is_one_line = not stream.peek().strip()
    stream.seek(0)
    return is_one_line or not read_json_rows(stream)[1]


def split_document(stream: io.BufferedReader, size: int, settings: ReadSettings, range_bytes: int) -> list[ByteRange]:
    """Return ranges of about `range_bytes` for a document of `size` bytes, or none if it must be read whole."""
    window_bytes = range_bytes // 4
    if not (array_start := _find_array_start(stream, window_bytes)):
        return []
    starts = [0]
    while start := _find_element(stream, max(starts[-1], array_start) + range_bytes, window_bytes):
        starts.append(start)
    if len(starts) == 1 or size - starts[-1] > _MAX_WINDOW_COUNT * window_bytes:
        return []
    last_array = b"[" + _read_bytes(stream, starts[-1])
    array_end = starts[-1] + last_array.rfind(b"]", 0, _measure_array(last_array) or None) - 1
    envelope = Envelope(array_start, array_end)
    ranges = [ByteRange("", start, end - start, envelope) for start, end in pairwise([*starts, array_end])]
    try:
        name = array_end > starts[-1] and _detect_splittable_format(stream, ranges[0], envelope, settings)
    except ROW_ERRORS:
        return []
    return [byte_range._replace(format=name) for byte_range in ranges] if name else []


def read_envelope(stream: io.BufferedReader, envelope: Envelope) -> tuple[bytes, bytes]:
    """Return the text before the array's opening bracket, and that after its closing bracket."""
    head = _read_bytes(stream, 0, envelope.array_start - 1).removeprefix(codecs.BOM_UTF8)
    return head, _read_bytes(stream, envelope.array_end + 1)


def read_array(stream: io.BufferedReader, byte_range: ByteRange, envelope: Envelope) -> bytes:
    """Return `byte_range` as an array with all its lines. Raises a msgspec error if it is not whole elements."""
    start = max(byte_range.start, envelope.array_start)
    elements = _read_bytes(stream, start, byte_range.start + byte_range.size - start)
    end = len(elements) if start + len(elements) == envelope.array_end else elements.rfind(b",")
    array = b"".join((b"[", memoryview(elements)[:end], elements[end + 1 :], b"]"))
    _RAW_DECODER.decode(array)
    return array


def _detect_splittable_format(
    stream: io.BufferedReader, first_range: ByteRange, envelope: Envelope, settings: ReadSettings
) -> str:
    """Return the document's format, or an empty string unless its reader takes each element as an item of its own."""
    (head, tail), array = read_envelope(stream, envelope), read_array(stream, first_range, envelope)
    if head[:1].isspace():
        return ""
    _RAW_DECODER.decode(head + b"[]" + tail)
    name = sample_rows(iter([(1, head + array + tail)]) if head else split_array(array, 1), settings).format
    if not name or not (reader_class := get_reader_class(name)).is_splittable or not reader_class.has_independent_rows:
        return ""
    elements = [element for _, element in islice(split_array(array, 1), 2)]

    def read_elements(count: int) -> ParseContext:
        reader = reader_class(ParseContext(settings))
        for row in [b"%b[%b]%b" % (head, b",".join(elements[:count]), tail)] if head else elements[:count]:
            list(reader.read(row))
        return reader.context

    empty, single, double = map(read_elements, range(3))
    has_items = not head or (empty.items.count == 0 < single.items.count and single.pages == double.pages)
    return name if has_items and not any(batch.needs_whole_file for batch in double.joins.span_batches) else ""


def _find_array_start(stream: io.BufferedReader, window_bytes: int) -> int:
    """Return the offset after the opening bracket of the first array of objects that is longer than a window, or 0."""
    head = _read_bytes(stream, 0, _find_element(stream, 0, window_bytes, _MAX_HEAD_WINDOW_COUNT))
    head = head.rstrip().removesuffix(b",") + b"]"
    starts = (match.start() for match in re.finditer(rb"\[\s*\{", head))
    return next((start + 1 for start in starts if _measure_array(memoryview(head)[start:]) == 0), 0)


def _find_element(
    stream: io.BufferedReader, offset: int, window_bytes: int, window_count: int = _MAX_WINDOW_COUNT
) -> int:
    """Return the start of the first object after `offset` whose array continues for `window_bytes`, or 0."""
    for block_start in range(offset, offset + window_count * window_bytes, window_bytes):
        block, position = bytearray(_read_bytes(stream, block_start, 2 * window_bytes)), 0
        while match := _SEPARATOR.search(block, position, len(block) - window_bytes):
            block[comma := match.start(1)] = ord("[")
            if (array_size := _measure_array(memoryview(block)[comma : comma + window_bytes])) is None:
                return block_start + match.end()
            position = max(match.end(), comma + array_size - 1)
    return 0


def _measure_array(content: bytes | memoryview) -> int | None:
    """Return the offset at which `content` stops being one array: 0 if it is just that, and None if it ends first."""
    try:
        _RAW_DECODER.decode(content)
    except (msgspec.DecodeError, RecursionError) as error:
        return int(match[1]) if (match := _ERROR_OFFSET.search(str(error))) else None
    return 0


def _read_bytes(stream: io.BufferedReader, start: int, size: int = -1) -> bytes:
    stream.seek(start)
    return stream.read(size)
