"""Dividing the input files into splits of about equal work."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from math import log2

from msgspec.structs import replace

from cachebill.core.executor import can_fork
from cachebill.core.problems import CachebillError
from cachebill.logs.detection import SAMPLE_ROW_COUNT, sample_rows
from cachebill.logs.documents import MAX_RANGE_BYTES, ByteRange, is_document, split_document
from cachebill.logs.files import LogFile, Selection, open_log_file
from cachebill.logs.formats import detect_file_format, get_reader_class
from cachebill.logs.index import Computed, Index, Lookup, fetch_values
from cachebill.logs.reader import ReadSettings
from cachebill.logs.rows import (
    MAX_ROW_BYTES,
    is_table,
    iter_lines,
    read_json_rows,
)
from cachebill.logs.splits import InputSplit

SPLIT_BYTES = 2**25
_MIN_SPLIT_BYTES = 2**21
_MIN_SPLIT_COUNT = 8
"""An input of less than this many times `SPLIT_BYTES` gets smaller splits, so that every core has work."""
_INDEXED_FILE_BYTES = 2**12
"""What a file that is in the index adds to the size of its split."""


def create_splits(
    files: Sequence[LogFile], settings: ReadSettings, split_bytes: int = SPLIT_BYTES, *, index: Index | None = None
) -> Iterator[InputSplit]:
    """Yield splits in the order of `files`. A batch of small files has half the size, to balance the workers."""
    max_split_bytes = split_bytes
    if can_fork():  # A spawned worker takes longer to start than a small split takes to read.
        share_bytes = max(_MIN_SPLIT_BYTES, sum(file.size for file in files) // _MIN_SPLIT_COUNT)
        split_bytes = min(split_bytes, 2 ** round(log2(share_bytes)))  # Rounded, so that ranges stay as files grow.
    ranges_by_name = _split_long_files(files, settings, split_bytes, max_split_bytes, index)
    indexed_names = index.find_unchanged_files(files) if index else ()
    batch: list[LogFile] = []
    size = 0
    for file in files:
        ranges = ranges_by_name.get(file.name) if file.size > split_bytes else None
        file_size = min(file.size, _INDEXED_FILE_BYTES) if file.name in indexed_names else file.size
        if batch and (ranges or size + file_size > split_bytes // 2):
            yield InputSplit(tuple(batch), settings, size, index=index)
            batch, size = [], 0
        if ranges:
            for part in ranges:
                yield InputSplit((file,), settings, part.size, part.start, part.format, index, part.envelope)
        else:
            batch.append(file)
            size += file_size
    if batch:
        yield InputSplit(tuple(batch), settings, size, index=index)


def _split_long_files(
    files: Sequence[LogFile], settings: ReadSettings, split_bytes: int, max_split_bytes: int, index: Index | None
) -> dict[str, list[ByteRange]]:
    """Return the byte ranges of each file that exceeds `split_bytes`, by name."""
    # Hashing a file that has no stamp would take longer than splitting it.
    long_files = [replace(file, stamp=file.stamp or None) for file in files if file.size > split_bytes]
    lookups = [Lookup(file, f"ranges of {split_bytes} or {max_split_bytes}") for file in long_files]

    def split_file(lookup: Lookup) -> Computed[list[ByteRange]]:
        with suppress(OSError, CachebillError):  # It is reported when the file is read.
            return _split_file(lookup.file, settings, split_bytes, max_split_bytes), []
        return [], None

    ranges = fetch_values(index, lookups, list[ByteRange], split_file)
    return {file.name: file_ranges for file, file_ranges in zip(long_files, ranges, strict=True)}


def _split_file(file: LogFile, settings: ReadSettings, split_bytes: int, max_split_bytes: int) -> list[ByteRange]:
    """Return the byte ranges of `file`, or none if it must be read whole."""
    if "://" in file.path or file.error or file.selection is Selection.PROBED:
        return []
    with open_log_file(file) as stream:
        if not stream.seekable() or is_table(stream) or detect_file_format(file.path, stream.peek(), settings):
            return []
        if is_document(stream):
            return split_document(stream, file.size, settings, min(split_bytes, MAX_RANGE_BYTES))
        stream.seek(0)
        if not (name := sample_rows(read_json_rows(stream)[0], settings).format):
            return []
        reader_class = get_reader_class(name)
        split_bytes = split_bytes if reader_class.has_independent_rows else max_split_bytes
        if file.size <= split_bytes or not reader_class.can_split_file(file.path, settings):
            return []
        ranges, start = [], 0
        while start < file.size:
            stream.seek(start + split_bytes)
            stream.readline(MAX_ROW_BYTES)
            for _, line in islice(iter_lines(stream, reads_ahead=False), SAMPLE_ROW_COUNT):
                if reader_class.can_end_split(line):
                    break
            ranges.append(ByteRange(name, start, min(stream.tell(), file.size) - start))
            start = stream.tell()
        return ranges
