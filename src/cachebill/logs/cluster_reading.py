"""Reading splits on a cluster, where their calls stay."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import NamedTuple

import polars as pl

from cachebill.core.call_buffer import CallBuffer
from cachebill.core.calls import CallTable, encode_calls
from cachebill.core.partitions import Partitions, Scheduler
from cachebill.logs.assembly import (
    PartitionedLog,
    ReadScope,
    add_join_outcome,
    assemble_partitioned_log,
    assemble_whole_log,
    has_independent_calls,
    remove_rows,
)
from cachebill.logs.joins import Joins
from cachebill.logs.shared_traces import gather_shared_traces
from cachebill.logs.span_batches import SpanBatch
from cachebill.logs.splits import InputSplit, ReadResult, merge_read_results, read_split


class _SplitSummary(NamedTuple):
    header: ReadResult
    call_count: int
    is_independent: bool
    has_spans: bool


class _Offsets(NamedTuple):
    """What the splits before one have: calls, and lines of the same file."""

    call_count: int
    line_count: int


def read_on_cluster(
    splits: Sequence[InputSplit],
    scheduler: Scheduler,
    scope: ReadScope,
    report_progress: Callable[[int, int], None] | None,
) -> PartitionedLog:
    """Return the log in `splits`. One worker assembles it, unless it can be partitioned by response id."""
    results = Partitions[InputSplit](splits, scheduler).compute(read_split)
    summaries: list[_SplitSummary] = []
    read_byte_counts = list(accumulate(split.size for split in splits))
    for summary, read_bytes in zip(results.map(_summarize_split), read_byte_counts, strict=True):
        summaries.append(summary)
        if report_progress:
            report_progress(read_bytes, read_byte_counts[-1])
    can_partition = len(splits) > 1 and all(summary.is_independent for summary in summaries)
    shared_traces: Partitions[list[SpanBatch]] | None = Partitions([[]], scheduler) if can_partition else None
    if can_partition and any(summary.has_spans for summary in summaries):
        shared_traces = gather_shared_traces(results.map(attrgetter("joins.span_batches")))
    if shared_traces is None:
        merged = results.reduce(lambda parts: merge_read_results(zip(splits, parts, strict=True)))
        del results  # The workers then release each split once it is used.
        return assemble_whole_log(merged, scope)
    joined = results.compute(_join_split, Partitions(_iter_offsets(splits, summaries), scheduler), shared_traces)
    del results
    headers = [*map(attrgetter("header"), summaries), *joined.collect(itemgetter(1))]
    header = merge_read_results(zip([*splits, *splits], headers, strict=True))
    row_count, tables = sum(summary.call_count for summary in summaries), [joined.map(itemgetter(0))]
    del joined
    return assemble_partitioned_log(tables.pop(), row_count, header, scope)


def _summarize_split(result: ReadResult) -> _SplitSummary:
    calls = encode_calls(result.buffer)
    is_independent = has_independent_calls(result, calls) and not result.needs_whole_file
    return _SplitSummary(remove_rows(result), len(calls), is_independent, bool(result.joins.span_batches))


def _iter_offsets(splits: Sequence[InputSplit], summaries: Sequence[_SplitSummary]) -> Iterator[_Offsets]:
    call_count = line_count = 0
    for split, summary in zip(splits, summaries, strict=True):
        line_count = line_count if split.start else 0
        yield _Offsets(call_count, line_count)
        call_count, line_count = call_count + summary.call_count, line_count + summary.header.line_count


def _join_split(result: ReadResult, offsets: _Offsets, shared_traces: list[SpanBatch]) -> tuple[CallTable, ReadResult]:
    """Return the calls of `result`, numbered as in the whole log, and a header that counts the spans left out."""
    buffer, joins, header = CallBuffer(), Joins(), ReadResult(CallBuffer())
    buffer.merge(result.buffer, offsets.line_count)
    joins.merge_joins(result.joins, offsets.line_count)
    calls = encode_calls(buffer).with_columns(pl.col("call_index") + offsets.call_count)
    add_join_outcome(header, outcome := joins.join_calls(calls, shared_traces))
    return outcome.calls, header
