"""The unit of reading: several whole files or a byte range of a long one, read to a result that can be pickled."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, repeat

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.call_buffer import CallBuffer, CallChunk
from cachebill.core.executor import map_in_processes
from cachebill.core.problems import Gap, Problem
from cachebill.logs.documents import ByteRange, Envelope
from cachebill.logs.files import LogFile
from cachebill.logs.index import Computed, Index, Lookup, fetch_values
from cachebill.logs.joins import Joins
from cachebill.logs.labels import has_private_labels
from cachebill.logs.parsing import FileParser, FilePart, TableInWorkerError
from cachebill.logs.reader import MAX_PROBLEMS, Page, ParseContext, ReadSettings, format_item_prefix
from cachebill.logs.rows import (
    RowBatch,
)
from cachebill.logs.sessions import SessionFacts
from cachebill.logs.span_batches import can_combine_batches
lazy from cachebill.core.calls import unpack_chunks

_MAX_PACKED_CALLS = 2**18
_SPAN_FORMATS = ("otel", "langfuse")
_UNINDEXED_FORMATS = frozenset(("export", "kv-cache-tester", "mooncake"))
_TEXT_FREE_PROBLEM = re.compile(
    r"the JSON is truncated; [a-z ]+|not valid JSON: [^\"]{1,40} \(byte \d+\)"
    r"|the call failed( \((\d+|[a-z]+(_[a-z]+)+)\))?, so nothing was billed or cached"
    r"|the running total has [\d,]+ input tokens from calls not in this file"
)
"""The common messages that are known to quote no value. Any other may, since a field can hold misplaced text."""


class InputSplit(Struct, frozen=True):
    files: tuple[LogFile, ...]
    settings: ReadSettings
    size: int
    start: int = 0
    format: str = ""
    """Set for a byte range of one file, which is `size` bytes from `start`."""
    index: Index | None = None
    envelope: Envelope | None = None
    """Set for a byte range of a JSON document."""


class ReadResult(Struct):
    """The content of a split, with lines numbered from its start; or of several. See `ParseContext` for the fields."""

    buffer: CallBuffer
    problems: list[Problem] = []
    problem_count: int = 0
    skipped: int = 0
    failed: int = 0
    duplicates: int = 0
    notices: set[str] = set()
    formats: dict[str, str] = {}
    """By file; empty for a file that is not a log."""
    line_count: int = 0
    links: list[tuple[int, int]] = []
    joins: Joins = msgspec.field(default_factory=Joins)
    gaps: dict[Gap, tuple[str, int]] = {}
    pages: dict[Page, str] = {}
    fingerprint_keys: dict[str, tuple[str, int]] = {}
    omitted_files: list[str] = []
    session_facts: SessionFacts = msgspec.field(default_factory=SessionFacts)
    file_part: FilePart | None = None

    @property
    def needs_whole_file(self) -> bool:
        return bool(self.file_part and not self.file_part.is_valid)


def read_split(split: InputSplit, accepts_tables: bool = True) -> ReadResult:
    """Return the content of `split`."""
    byte_range = ByteRange(split.format, split.start, split.size, split.envelope) if split.format else None
    context = ParseContext(split.settings)

    def parse_file(lookup: Lookup) -> Computed[ReadResult]:
        # Each file has its own result, but all share one tree, and the prompt reader that fills it.
        vars(context).update(vars(ParseContext(split.settings.select_file(lookup.file.name), context.tree)))
        parser = FileParser(context, accepts_tables)
        result = _build_result(parser.read_file(lookup.file, byte_range), parser)
        is_indexed = split.index and not parser.has_used_polars and _can_index(result)
        return result, parser.list_dependencies() if is_indexed else None

    lookups = [_build_lookup(file, byte_range) for file in split.files]
    results = fetch_values(split.index, lookups, ReadResult, parse_file)
    return results[0] if byte_range else merge_read_results(zip(repeat(split), results))


def read_table_split(split: InputSplit) -> ReadResult:
    """Return the content of a `split` that has a table. If that is long and alone, workers read most of its rows."""
    if len(split.files) > 1:
        return read_split(split)
    file, settings = split.files[0], split.settings.select_file(split.files[0].name)
    parts: list[ReadResult] = []

    def delegate_batches(name: str, batches: Iterator[RowBatch]) -> None:
        parts.extend(map_in_processes(partial(_read_batch, file, settings, name), batches))

    parser = FileParser(ParseContext(settings), True, delegate_batches)
    parts.insert(0, result := _build_result(parser.read_file(file), parser))
    if not parser.has_delegated:
        return result
    if result.omitted_files or not _can_combine(parts):
        parts.clear()
        return read_split(split)
    return merge_read_results(_gather_problems([(split, part) for part in parts]))


def _read_batch(file: LogFile, settings: ReadSettings, name: str, batch: RowBatch) -> ReadResult:
    parser = FileParser(ParseContext(settings), accepts_tables=True)
    return _build_result(parser.read_batch(file, name, batch), parser)


def read_split_in_worker(split: InputSplit) -> ReadResult | None:
    """Return the content of `split`, or None if it holds a table, since Polars is not safe in a forked process."""
    try:
        return read_split(split, accepts_tables=False)
    except TableInWorkerError:
        return None


def merge_read_results(results: Iterable[tuple[InputSplit, ReadResult]], *, unpacks: bool = False) -> ReadResult:
    """Return the concatenation of `results`, with lines numbered from the start of each file. Duplicates remain.

    `unpacks` turns a long log's chunks into tables as they arrive, so that it is never whole in both forms.
    """
    packed_count = 0
    merged, line_offset = ReadResult(CallBuffer()), 0
    for split, result in _reread_dependent_ranges(results):
        line_offset = line_offset if split.start else 0
        merged.buffer.merge(result.buffer, line_offset)
        if unpacks and (packed_count := packed_count + len(result.buffer)) > _MAX_PACKED_CALLS:
            merged.buffer.chunks, packed_count = [*unpack_chunks(merged.buffer)], 0
        for problem in result.problems[: MAX_PROBLEMS - len(merged.problems)]:
            merged.problems.append(replace(problem, line=problem.line and problem.line + line_offset))
        for gap, (file, line) in result.gaps.items():
            merged.gaps.setdefault(gap, (file, line and line + line_offset))
        for key_id, (file, line) in result.fingerprint_keys.items():
            merged.fingerprint_keys.setdefault(key_id, (file, line + line_offset))
        merged.joins.merge_joins(result.joins, line_offset)
        line_offset += result.line_count
        merged.problem_count += result.problem_count
        merged.skipped += result.skipped
        merged.failed += result.failed
        merged.duplicates += result.duplicates
        merged.notices |= result.notices
        merged.formats |= result.formats
        merged.links += result.links
        for page, file in result.pages.items():
            merged.pages.setdefault(page, file)
        merged.omitted_files += result.omitted_files
        merged.session_facts.merge_facts(result.session_facts)
    return merged


def _reread_dependent_ranges(
    results: Iterable[tuple[InputSplit, ReadResult]],
) -> Iterator[tuple[InputSplit, ReadResult]]:
    """Yield `results`, but read a file again as a whole if its byte ranges prove to depend on each other."""
    for file, group in groupby(results, lambda pair: _get_dependent_file(pair[0])):
        if file:
            yield from _reread_if_dependent(file, list(group))
        else:
            yield from group


def _get_dependent_file(split: InputSplit) -> LogFile | None:
    return split.files[0] if split.format in _SPAN_FORMATS or split.envelope else None


def _reread_if_dependent(
    file: LogFile, results: list[tuple[InputSplit, ReadResult]]
) -> list[tuple[InputSplit, ReadResult]]:
    if len(results) == 1 or _can_combine([result for _, result in results]):
        return _gather_problems(results) if results[0][0].envelope else results
    split = replace(results[0][0], size=file.size, format="", envelope=None)
    return [(split, read_split(split))]


def _can_combine(parts: Sequence[ReadResult]) -> bool:
    """Return whether the `parts` of a file give the result of reading it whole."""
    batches = [batch for part in parts for batch in part.joins.span_batches]
    return not any(part.needs_whole_file for part in parts) and can_combine_batches(batches)


def _gather_problems(results: list[tuple[InputSplit, ReadResult]]) -> list[tuple[InputSplit, ReadResult]]:
    """Return `results` with all the problems in the first, numbered and ordered as in the whole file."""
    row_problems: list[Problem] = []
    later_problems: list[Problem] = []
    item_offset = line_offset = 0
    for split, result in results:
        part, line_offset = result.file_part or FilePart(), line_offset if split.start else 0
        for index, problem in enumerate(result.problems):
            message = problem.message
            if number := part.items.skipped_numbers.get(index):
                message = format_item_prefix(number + item_offset) + message.removeprefix(format_item_prefix(number))
            problems = row_problems if index < part.row_problem_count else later_problems
            problems.append(replace(problem, line=problem.line and problem.line + line_offset, message=message))
        item_offset, line_offset = item_offset + part.items.count, line_offset + result.line_count
    return [
        (split, replace(result, problems=[] if index else row_problems + later_problems))
        for index, (split, result) in enumerate(results)
    ]


def _build_result(buffer: CallBuffer, parser: FileParser) -> ReadResult:
    context = parser.context
    return ReadResult(
        buffer=buffer,
        problems=context.problems,
        problem_count=context.problem_count,
        skipped=context.skipped,
        failed=context.failed,
        duplicates=context.duplicates,
        notices=context.notices,
        formats=parser.formats,
        line_count=context.line,
        links=context.links,
        joins=context.joins,
        gaps=context.gaps,
        pages=context.pages,
        fingerprint_keys=context.fingerprint_keys,
        omitted_files=context.omitted_files,
        session_facts=context.session_facts,
        file_part=parser.file_part,
    )


def _build_lookup(file: LogFile, byte_range: ByteRange | None) -> Lookup:
    if byte_range and byte_range.envelope:  # The result depends on the whole file, which is too long to hash for each.
        return Lookup(replace(file, stamp=file.stamp or None), repr(byte_range))
    return Lookup(file, byte_range.format, byte_range.start, byte_range.size) if byte_range else Lookup(file)


def _can_index(result: ReadResult) -> bool:
    """Return whether `result` has no text and no end user's id, and would be the same on another day.

    An I/O error may not recur. A trace starts today, and an undated row is checked against today's rates.
    """
    return (
        bool(result.formats)
        and not result.omitted_files
        and _UNINDEXED_FORMATS.isdisjoint(result.formats.values())
        and all(_TEXT_FREE_PROBLEM.fullmatch(problem.message) for problem in result.problems)
        and all(
            isinstance(chunk, CallChunk)
            and not (chunk.prompts or has_private_labels(chunk))
            and all(memoryview(chunk.columns["time"]).cast("d"))
            for chunk in result.buffer.chunks
        )
    )
