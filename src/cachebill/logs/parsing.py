"""Reading one file to calls: choosing its format, and turning errors into problems with a location."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace
lazy import polars as pl

from cachebill.core.call import Call
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.problems import BadRowError, CachebillError
from cachebill.logs.detection import Sample, has_token_count, sample_rows
from cachebill.logs.documents import ByteRange, Envelope, read_array, read_envelope
from cachebill.logs.file_versions import MISSING_FILE_STAMP, FileVersion
from cachebill.logs.files import LogFile, Selection, open_log_file, provide_local_path
from cachebill.logs.formats import detect_file_format, detect_row_format, get_reader_class
from cachebill.logs.formats.agents.base import AgentReader
from cachebill.logs.reader import FileReader, Items, ParseContext, Reader, ReadSettings
from cachebill.logs.rows import (
    MAX_UNUSABLE_LINES,
    ROW_ERRORS,
    RowBatch,
    Rows,
    is_table,
    iter_lines,
    parse_object,
    read_json_rows,
    repair_json,
    split_array,
)
lazy from cachebill.logs.tables import LINE, encode_batches, encode_rows, read_frames

_SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_LOCAL_TABLE_BYTES = 2**24
"""As JSON. So many rows take about as long to read as a worker takes to start."""
_TRUNCATED_JSON = "the JSON is truncated; the file may still be being written"


class TableInWorkerError(Exception):
    """A parser that does not accept tables found one."""


class FilePart(Struct):
    """What it takes to combine the byte ranges of a JSON document, or the batches of a table."""

    is_valid: bool = True
    """False if the range is not whole elements or is rejected as a row. The document must then be read whole."""
    items: Items = msgspec.field(default_factory=Items)
    """Those that the next range continues. Empty if the elements are rows."""
    row_problem_count: int = 0
    """The later problems are of buffered calls, and follow the problems of all the file's rows."""


class FileParser:
    """Reads the calls in one file, and reports everything else to `context`.

    `delegate_batches` is given the format and the remaining rows of a long table, if those are independent.
    """

    def __init__(
        self,
        context: ParseContext,
        accepts_tables: bool,
        delegate_batches: Callable[[str, Iterator[RowBatch]], None] | None = None,
    ) -> None:
        self.context, self.accepts_tables, self._delegate_batches = context, accepts_tables, delegate_batches
        self.formats: dict[str, str] = {}
        """By file; empty for a file that is not a log."""
        self.readers: dict[str, Reader] = {}
        """By format. Concatenated logs have more than one."""
        self.has_used_polars = self.has_delegated = False
        self.file_part: FilePart | None = None
        self._journal_versions: list[FileVersion] = []

    def read_file(self, file: LogFile, byte_range: ByteRange | None = None) -> CallBuffer:
        """Return the calls in `file`, or in `byte_range` of it."""
        self.context.file, self.context.path = file.name, file.path
        if file.error:
            self.context.omit_file(file.error)
            return CallBuffer(tree=self.context.tree)
        return self._collect_calls(self._read_until_error(file, byte_range))

    def read_batch(self, file: LogFile, name: str, batch: RowBatch) -> CallBuffer:
        """Return the calls in a `batch` of the table `file`, whose format is `name`."""
        self.context.file, self.context.path = file.name, file.path
        return self._collect_calls(self._read_batches(name, iter([batch])))

    def _collect_calls(self, calls: Iterable[Call]) -> CallBuffer:
        buffer = CallBuffer(self._set_defaults(chain(calls, self._flush_readers())), self.context.tree)
        for reader in self.readers.values():
            reader.add_tables(buffer)
        return buffer

    def list_dependencies(self) -> list[FileVersion]:
        """Return the versions of the other files that reading depended on."""
        agent_readers = (reader for reader in self.readers.values() if isinstance(reader, AgentReader))
        return self._journal_versions + [version for reader in agent_readers for version in reader.sibling_versions]

    def _set_defaults(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Yield `calls` with the current file and line, and the default model, in the fields that are empty."""
        context, default_model = self.context, self.context.settings.default_model
        for call in calls:
            call.file, call.line = call.file or context.file, call.line or context.line
            if default_model and not call.endpoint.model:
                call.endpoint = replace(call.endpoint, model=default_model)
            yield call

    def _flush_readers(self) -> Iterator[Call]:
        for reader in self.readers.values():
            yield from reader.flush_calls()

    def _read_until_error(self, file: LogFile, byte_range: ByteRange | None) -> Iterator[Call]:
        try:
            with open_log_file(file) as stream:
                if byte_range and byte_range.envelope:
                    yield from self._read_document_range(stream, byte_range, byte_range.envelope)
                elif byte_range:
                    stream.seek(byte_range.start)
                    yield from self._read_rows(byte_range.format, iter_lines(stream, byte_range.size))
                elif file.selection is Selection.PROBED:
                    self._probe_file(file, stream)
                else:
                    yield from self._read_whole_file(file, stream)
        except (OSError, CachebillError) as error:
            line = self.context.line + 1 if self.context.line or (byte_range and byte_range.start) else 0
            summary = "cannot be read from here on" if line else "cannot be read"
            if file.selection is not Selection.PROBED:
                self.context.omit_file(f"{summary}: {getattr(error, 'strerror', None) or error}", line)

    def _read_document_range(
        self, stream: io.BufferedReader, byte_range: ByteRange, envelope: Envelope
    ) -> Iterator[Call]:
        context, (head, tail), name = self.context, read_envelope(stream, envelope), byte_range.format
        self.formats[context.file], context.line = name, 1
        try:
            array = read_array(stream, byte_range, envelope)
            if head:
                yield from self._get_reader(name).read(b"".join((head, array, tail)))
            else:
                yield from self._read_rows(name, split_array(array, 1))
        except ROW_ERRORS:
            self.file_part = FilePart(is_valid=False)
        else:
            self.file_part = FilePart(True, context.items if head else Items(), context.problem_count)
            context.line = 0 if head else array.count(b"\n")

    def _probe_file(self, file: LogFile, stream: io.BufferedReader) -> None:
        if file.is_archive:
            self.context.omit_file(
                "only a zip archive is read, and not within another; extract it if it holds logs, or else move it"
            )
        elif b"tok" in stream.peek().lower() and self._sample_content(stream, ReadSettings())[0].format:
            self.context.omit_file(
                "is a log, but its name does not end in .jsonl, .csv or the like; name it to read it"
            )

    def _read_whole_file(self, file: LogFile, stream: io.BufferedReader) -> Iterator[Call]:
        settings, header = self.context.settings, stream.peek()
        is_database = header.startswith(_SQLITE_MAGIC)
        if is_database:
            # A journal's metadata does not show whether its last transaction is committed, so none may exist.
            paths = (os.path.realpath(file.path) + suffix for suffix in ("-wal", "-journal"))
            self._journal_versions = [FileVersion(path, MISSING_FILE_STAMP) for path in paths]
        if is_database or stream.seekable():
            with provide_local_path(file, stream) as path:
                if name := detect_file_format(path, header, settings):
                    self.formats[file.name] = name
                    yield from cast("FileReader", self._get_reader(name)).read_file(path)
                    return
        if is_database:
            self._reject_file(file, "an SQLite database with no known schema; export it as CSV", b"_tokens" in header)
            return
        sample, read_content = self._sample_content(stream, settings)
        if name := sample.format or (self._choose_fallback_format(file, sample) if sample.rows else ""):
            yield from read_content(name)
        elif not sample.rows and has_token_count(header):  # Lines of text that were all taken for a table's header.
            self.context.omit_file(sample.describe_unknown_format())

    def _choose_fallback_format(self, file: LogFile, sample: Sample) -> str:
        """Return the format in which to read a file that matches none, or else reject it and return an empty string."""
        first_row, may_hold_usage = sample.rows[0][1].lstrip(), sample.may_hold_usage()
        if len(sample.rows) == 1 and first_row.startswith((b"{", b"[")) and _is_truncated(first_row):
            self.context.omit_file(_TRUNCATED_JSON)
            return ""
        if _may_be_log(file, may_hold_usage):
            if self.context.settings.columns.keys() - {"ignore"}:
                return "table"
            if not (sample.get_first_object() or first_row.startswith((b'"', b"["))):
                return "exchange"  # Each invalid row is then reported with its own line and reason.
        self._reject_file(file, sample.describe_unknown_format(), may_hold_usage)
        return ""

    def _sample_content(
        self, stream: io.BufferedReader, settings: ReadSettings
    ) -> tuple[Sample, Callable[[str], Iterable[Call]]]:
        """Return the first rows of `stream`, and a function that reads all of it in a given format."""
        if not is_table(stream):
            rows, _ = read_json_rows(stream)
            sample = sample_rows(rows, settings)
            return sample, partial(self._read_rows, rows=chain(sample.rows, rows))
        self._require_polars()
        frames = read_frames(stream, settings.day_first)
        first_frames = list(islice(frames, 1))
        sample = sample_rows(chain.from_iterable(map(encode_rows, first_frames)), settings)
        return sample, partial(self._read_frames, frames=chain(first_frames, frames))

    def _read_frames(self, name: str, frames: Iterable[pl.DataFrame]) -> Iterator[Call]:
        self.formats[self.context.file] = name
        if (reader := self._get_reader(name)).is_splittable and reader.has_independent_rows:
            yield from self._read_batches(name, chain.from_iterable(map(encode_batches, frames)))
            return
        for frame in frames:
            for rows in reader.read_frame(frame):
                yield from self._read_rows(name, encode_rows(rows))
            self.context.line = frame[LINE][-1]

    def _read_batches(self, name: str, batches: Iterator[RowBatch]) -> Iterator[Call]:
        byte_count = 0
        for batch in batches:
            needs_whole_file = any(spans.needs_whole_file for spans in self.context.joins.span_batches)
            if self._delegate_batches and byte_count > _MAX_LOCAL_TABLE_BYTES and not needs_whole_file:
                self.has_delegated = True
                self._delegate_batches(name, chain([batch], batches))
                break
            yield from self._read_rows(name, batch.iter_rows())
            byte_count += len(batch.content)
        self.file_part = FilePart(row_problem_count=self.context.problem_count)

    def _reject_file(self, file: LogFile, reason: str, may_hold_usage: bool) -> None:
        if _may_be_log(file, may_hold_usage):
            self.context.omit_file(reason)
        else:
            self.formats[file.name] = ""

    def _get_reader(self, name: str) -> Reader:
        if get_reader_class(name).avoids_forked_workers:
            self._require_polars()
        return self.readers.get(name) or self.readers.setdefault(name, get_reader_class(name)(self.context))

    def _require_polars(self) -> None:
        if not self.accepts_tables:
            raise TableInWorkerError
        self.has_used_polars = True

    def _read_rows(self, name: str, rows: Rows) -> Iterator[Call]:
        context, reader = self.context, self._get_reader(name)
        self.formats[context.file] = name
        read_row, invalid_run_length, last_invalid_line = reader.read, 0, 0
        for context.line, row in rows:
            try:
                if not (calls := read_row(row)):
                    continue
                calls = tuple(calls)
            except ROW_ERRORS as error:
                calls = self._retry_row(row, error, reader)
                if not calls and _is_syntax_error(error):
                    invalid_run_length = invalid_run_length + 1 if context.line <= last_invalid_line + 2 else 1
                    last_invalid_line = context.line
                if invalid_run_length > MAX_UNUSABLE_LINES:
                    raise CachebillError(f"{MAX_UNUSABLE_LINES:,} consecutive lines are not JSON") from None
            yield from calls

    def _retry_row(self, row: bytes, error: Exception, reader: Reader) -> Sequence[Call]:
        """Return the calls of a row that is non-standard JSON or in another format, or else skip the row."""
        settings, is_syntax_error = self.context.settings, _is_syntax_error(error)
        retried_row = repair_json(row) if is_syntax_error else None
        if not settings.source and (retried_row or not is_syntax_error):
            name = detect_row_format(parse_object(row), settings)
            if name and self._get_reader(name) is not reader:
                reader, retried_row = self._get_reader(name), retried_row or row
        if retried_row:
            try:
                return tuple(reader.read(retried_row))
            except ROW_ERRORS as retry_error:
                error = retry_error
        self.context.skip_row(_describe_row_error(error))
        return ()


def _may_be_log(file: LogFile, may_hold_usage: bool) -> bool:
    return may_hold_usage or file.selection is Selection.NAMED or ".jsonl" in file.name


def _is_syntax_error(error: Exception) -> bool:
    return not isinstance(error, BadRowError | msgspec.ValidationError)


def _is_truncated(document: bytes) -> bool:
    try:
        msgspec.json.decode(document, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return _describe_row_error(error) == _TRUNCATED_JSON
    return False


def _describe_row_error(error: Exception) -> str | Exception:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if not _is_syntax_error(error):
        return error
    if "truncated" in str(error):
        return _TRUNCATED_JSON
    return f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}"
