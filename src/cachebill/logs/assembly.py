"""From the calls that the readers found to a log: joined, deduplicated and sorted, in one partition or several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, tzinfo
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
lazy import polars as pl

from cachebill.core.call_buffer import CallBuffer
from cachebill.core.formatting import format_count
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError, Gap, Problem
from cachebill.logs.joins import JoinOutcome, Joins, follow_links
from cachebill.logs.reader import MAX_PROBLEMS, MIXED_KEYS_GAP, ReadSettings
from cachebill.logs.sessions import SessionFacts
from cachebill.logs.splits import ReadResult
from cachebill.rates.peak_hours import DAY_SECONDS
lazy from cachebill.core.calls import CallTable, encode_calls, renumber_calls
lazy from cachebill.logs.deduplication import deduplicate_calls
lazy from cachebill.logs.formats.litellm import remove_generated_sessions
lazy from cachebill.logs.history import find_exported_gaps
lazy from cachebill.logs.ordering import sort_partitions
lazy from cachebill.logs.overlap import remove_overlap
lazy from cachebill.logs.plausibility import find_repeated_rows, mark_oversized_calls
lazy from cachebill.logs.shuffling import regroup_calls, shuffle_calls

CONTEXT_SECONDS = DAY_SECONDS
"""The longest TTL. The calls of this long before a period decide which of its calls are misses and not cold starts."""
_PARTITION_ROW_COUNT = 1_000_000
_MAX_PARTITIONS_PER_WORKER = 4
"""A shuffle has a task for each pair of partitions."""


class LogSummary(Struct, kw_only=True):
    """What reading showed, apart from the calls."""

    problems: list[Problem] = []
    """The first `MAX_PROBLEMS`."""
    duplicates: int = 0
    skipped: int = 0
    files: dict[str, str] = {}
    """The format of each file that was read."""
    notices: list[str] = []
    zone: tzinfo = UTC
    failed: int = 0
    """The number of skipped rows that describe a request that was not billed."""
    gaps: dict[Gap, tuple[str, int]] = {}
    """The file and line at which each gap was first seen. Any gap makes a total incomplete."""


class Log(LogSummary):
    calls: CallTable
    """Each call once, in time order."""
    calls_with_context: CallTable | None = None
    """The calls of the `CONTEXT_SECONDS` before `since`, followed by `calls`. None if there are no such calls."""


class PartitionedLog(NamedTuple):
    summary: LogSummary
    tables: Partitions[CallTable]
    """Consecutive ranges of the calls in time order, with the context before `start_time`."""
    start_time: float

    def build_logs(self, partition: Callable[[Partitions[CallTable]], Partitions[CallTable]]) -> Partitions[Log]:
        """Return a log for each result of `partition` that has a call in the period."""
        summary, start_time = self.summary, self.start_time
        fields: dict[str, Any] = {name: getattr(summary, name) for name in LogSummary.__struct_fields__}

        def build_log(calls: CallTable) -> Log:
            period_calls = _select_period(calls, start_time)
            return Log(period_calls, None if period_calls is calls else calls, **fields)

        return (
            partition(self.tables).filter(lambda calls: calls and calls.frame["time"][-1] >= start_time).map(build_log)
        )


class ReadScope(NamedTuple):
    """What the user asked to read."""

    names: Sequence[str]
    default_directories: Sequence[str]
    """Empty unless no input was named."""
    settings: ReadSettings
    start_time: float
    end_time: float


class _CleaningOutcome(NamedTuple):
    duplicate_count: int
    undated_count: int
    notices: list[str]
    gaps: dict[Gap, tuple[str, int]]


def assemble_whole_log(result: Partitions[ReadResult], scope: ReadScope) -> PartitionedLog:
    """Return the log in `result`, which has one partition with all the files."""
    joined = result.compute(partial(_join_rows, scope=scope))
    (header,), tables = joined.collect(itemgetter(1)), [joined.map(itemgetter(0))]
    del result, joined  # No variable may keep the calls of a stage that is done.
    return _finish_log(tables.pop(), header, scope)


def assemble_partitioned_log(
    tables: Partitions[CallTable], row_count: int, header: ReadResult, scope: ReadScope
) -> PartitionedLog:
    """Return the log in `tables`, whose `call_index` runs through all of them, and which `has_independent_calls`."""
    worker_count = tables.scheduler.worker_count
    partition_count = min(
        max(worker_count, row_count // _PARTITION_ROW_COUNT), _MAX_PARTITIONS_PER_WORKER * worker_count
    )
    position = pl.col("call_index").cast(pl.UInt64)
    if files := _list_litellm_files(header):
        tables = shuffle_calls(
            tables, lambda calls: calls.hash_label("session").fill_null(position) % partition_count, partition_count
        ).compute(lambda calls: remove_generated_sessions(calls, files))
    key = pl.when(response_id=0).then(position).otherwise("response_id")
    stage = [shuffle_calls(tables, lambda _: key % partition_count, partition_count)]
    del tables
    return _finish_log(stage.pop(), header, scope)


def partition_as_whole(tables: Partitions[CallTable]) -> Partitions[CallTable]:
    """Return one partition with all the calls."""
    return regroup_calls(tables, lambda _: pl.lit(0), 1)


def has_independent_calls(result: ReadResult, calls: CallTable) -> bool:
    """Return whether only response ids and traces relate `calls`, the table of `result`, to other splits."""
    return not (
        result.links
        or result.joins.batch_results
        or result.session_facts != SessionFacts()
        or calls.prompts
        or any(endpoint.summed for endpoint in calls.endpoints)
        or any(detail.origin or detail.explicit_cache for detail in calls.details)
    )


def remove_rows(result: ReadResult) -> ReadResult:
    """Return the header of `result`: the fields that do not grow with its calls."""
    return replace(result, buffer=CallBuffer(), links=[], joins=Joins(), session_facts=SessionFacts())


def add_join_outcome(header: ReadResult, outcome: JoinOutcome) -> None:
    """Add the duplicates and the skipped spans of `outcome` to `header`."""
    header.duplicates += outcome.duplicate_count
    header.skipped += len(outcome.skipped_spans)
    header.failed += outcome.failed_count
    header.problem_count += len(outcome.skipped_spans)
    header.problems += outcome.skipped_spans[: MAX_PROBLEMS - len(header.problems)]


def _join_rows(result: ReadResult, scope: ReadScope) -> tuple[CallTable, ReadResult]:
    """Return the calls of `result` with the relations across files applied, and the rest of `result`."""
    outcome = result.joins.join_calls(encode_calls(result.buffer))
    calls, session_facts, header = outcome.calls, result.session_facts, remove_rows(result)
    add_join_outcome(header, outcome)
    if files := _list_litellm_files(header):
        calls = remove_generated_sessions(calls, files)
    links = [*result.links, *outcome.links, *session_facts.iter_links(calls, header.formats.values())]
    calls = session_facts.add_remainders(follow_links(calls, links))
    header.gaps |= session_facts.find_gaps(calls, scope.start_time, scope.end_time)
    return calls, header


def _finish_log(tables: Partitions[CallTable], header: ReadResult, scope: ReadScope) -> PartitionedLog:
    """Return the log in `tables`, in which the rows with one response id are in one partition."""
    formats, start_time = {file: name for file, name in header.formats.items() if name}, scope.start_time
    notices = _list_notices(header, scope.default_directories, len(formats))
    if not any(tables.collect(len)):
        messages = [f"found no calls in {', '.join(scope.names[:5])}", *map(str, header.problems[:10]), *notices]
        raise CachebillError("\n".join(messages))
    cleaned = tables.compute(partial(_clean_calls, scope=scope))
    outcomes, tables = cleaned.collect(itemgetter(1)), cleaned.map(itemgetter(0))
    del cleaned
    notices = list(dict.fromkeys(chain(notices, *map(attrgetter("notices"), outcomes))))
    if undated_count := sum(outcome.undated_count for outcome in outcomes):
        notices.append(
            f"Excluded from the period because no time is logged: {format_count(undated_count, 'row')}."
            if start_time
            else f"No time is logged for {format_count(undated_count, 'call')}, so today's rates and file order apply."
        )
    has_context = start_time > CONTEXT_SECONDS and not scope.settings.for_bill
    tables = sort_partitions(tables, start_time - CONTEXT_SECONDS * has_context, scope.end_time)
    period_tables = tables.map(partial(_select_period, start_time=start_time))
    if not any(period_tables.collect(len)):
        raise CachebillError("the logs hold calls, but none in the period that --since and --until give")
    gaps = _collect_gaps(header) | find_repeated_rows(period_tables)
    for other_gaps in (*map(attrgetter("gaps"), outcomes), *period_tables.collect(find_exported_gaps)):
        gaps |= other_gaps
    summary = LogSummary(
        problems=header.problems,
        duplicates=header.duplicates + sum(outcome.duplicate_count for outcome in outcomes),
        skipped=header.skipped,
        files=formats,
        notices=notices,
        zone=scope.settings.zone,
        failed=header.failed,
        gaps=gaps,
    )
    return PartitionedLog(summary, tables, start_time)


def _clean_calls(calls: CallTable, scope: ReadScope) -> tuple[CallTable, _CleaningOutcome]:
    """Return `calls` with each counted once, and what that showed."""
    calls, duplicate_count = deduplicate_calls(calls, scope.start_time, scope.end_time)
    calls = mark_oversized_calls(calls, scope.settings.catalog, notices := list[str]())
    overlap = remove_overlap(calls)  # Before filtering, so that an export's row is the same in every period.
    undated_count = int((overlap.calls.frame["time"] == 0).sum())
    return overlap.calls, _CleaningOutcome(
        duplicate_count + overlap.duplicate_count, undated_count, [*notices, *overlap.notices], overlap.gaps
    )


def _select_period(calls: CallTable, start_time: float) -> CallTable:
    """Return the calls from `start_time` on, which is `calls` itself if it has no earlier ones."""
    if not calls or calls.frame["time"][0] >= start_time:
        return calls
    return renumber_calls(calls, calls.frame.filter(pl.col("time") >= start_time))


def _list_litellm_files(header: ReadResult) -> set[str]:
    return {file for file, name in header.formats.items() if name == "litellm"}


def _list_notices(header: ReadResult, directories: Sequence[str], file_count: int) -> list[str]:
    locations = directories if len(directories) < 6 else [*directories[:4], f"{len(directories) - 4} other locations"]
    notices = [f"Read {format_count(file_count, 'file')} in {' and '.join(locations)}."] if directories else []
    notices += sorted(header.notices)
    if others := [file for file, name in header.formats.items() if not name]:
        notices.append(f"Skipped {format_count(len(others), 'file')} with no token counts, such as {others[0]}.")
    if header.problem_count > MAX_PROBLEMS:
        notices.append(f"Only the first {MAX_PROBLEMS:,} of {header.problem_count:,} problems are listed.")
    return notices


def _collect_gaps(header: ReadResult) -> dict[Gap, tuple[str, int]]:
    """Return the gaps that the readers reported, and those that only all the inputs together show."""
    gaps = dict(header.gaps)
    for page, file in sorted(header.pages.items()):
        if page.lacks_successor(header.pages):
            gaps.setdefault(Gap(f"the next page of {page.series}", "Save every page and name them all."), (file, 0))
    if len(header.fingerprint_keys) > 1:
        gaps[MIXED_KEYS_GAP] = [*header.fingerprint_keys.values()][1]
    if files := list(dict.fromkeys(header.omitted_files)):
        gap = Gap(f"{format_count(len(files), 'file')} that could not be read", "The listed problems say why.")
        gaps[gap] = files[0], 0
    return gaps
