"""Relations between rows across files: spans of a trace, batch requests and results, forked sessions."""

from array import array
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import astuple, replace
lazy import polars as pl

from cachebill.core.problems import Problem
from cachebill.logs.span_batches import HAS_FAILED, HAS_USAGE, IS_REMOVED, IS_SUM, SpanBatch, find_duplicates_across
from cachebill.providers.response import build_failed_call_error
from cachebill.rates.names import normalize_to_family
lazy from cachebill.core.calls import USAGE_COLUMNS, CallTable, replace_calls
lazy from cachebill.core.record_ids import replace_surrogates
lazy from cachebill.logs.span_sums import find_short_sums

_MAX_CHAIN_LENGTH = 100
_UNMATCHED_SUM = "an agent's span sums model calls that are not in these logs"


class BatchResult(NamedTuple):
    call_id: int
    model: str | None
    """None if the request failed."""


class BatchResults(Struct):
    """Results by column, since a log may hold millions, most often without their requests."""

    request_ids: array[int] = field(default_factory=lambda: array("Q"))
    """The id that the reader gives to the requests with the result's `custom_id`."""
    call_ids: array[int] = field(default_factory=lambda: array("Q"))
    models: list[str | None] = []

    def __len__(self) -> int:
        return len(self.models)

    def add_result(self, request_id: int, call_id: int, model: str | None) -> None:
        self.request_ids.append(request_id)
        self.call_ids.append(call_id)
        self.models.append(model)


class JoinOutcome(NamedTuple):
    calls: "CallTable"  # noqa: UP037 - NamedTuple evaluates an unquoted annotation, which would import Polars.
    duplicate_count: int
    links: list[tuple[int, int]]
    """As `ParseContext.links`."""
    skipped_spans: list[Problem]
    failed_count: int
    """The number of `skipped_spans` that were not billed."""


class Joins(Struct):
    """What readers record for the joins that need every file."""

    span_batches: list[SpanBatch] = []
    batch_results: BatchResults = field(default_factory=BatchResults)

    def merge_joins(self, other: Joins, line_offset: int = 0) -> None:
        """Add the content of `other`. `line_offset` is for a byte range of JSON Lines."""
        self.span_batches += [
            replace(batch, line_offset=batch.line_offset + line_offset) for batch in other.span_batches
        ]
        self.batch_results.request_ids += other.batch_results.request_ids
        self.batch_results.call_ids += other.batch_results.call_ids
        self.batch_results.models += other.batch_results.models

    def join_calls(self, calls: CallTable, other_batches: Sequence[SpanBatch] = ()) -> JoinOutcome:
        """Return `calls` without the wrapper spans and batch requests that a row in another file accounts for.

        If these joins are of one split, `other_batches` has its traces' spans in the whole log.
        """
        calls, links, request_indexes = self._join_batches(calls) if self.batch_results else (calls, [], [])
        removed_indexes, duplicate_count, problems, failed_count = [*request_indexes], len(request_indexes), [], 0
        wrappers = []
        all_batches = [*self.span_batches, *other_batches]
        duplicate_keys = find_duplicates_across(all_batches)
        short_keys = find_short_sums(all_batches, duplicate_keys) if self.span_batches else set()
        for batch, index, is_duplicate in _iter_unbilled_spans(self.span_batches, duplicate_keys, short_keys):
            flags, line = batch.flags[index], batch.lines[index] + batch.line_offset
            if is_duplicate:
                wrappers.append((batch.call_ids[index], replace_surrogates(batch.file), line))
                duplicate_count += flags & HAS_USAGE
            else:
                message = str(build_failed_call_error()) if flags & HAS_FAILED else _UNMATCHED_SUM
                problems.append(Problem(batch.file, line, message))
                failed_count += bool(flags & HAS_FAILED)
                duplicate_count -= bool(flags & IS_REMOVED)  # Its reader counted it as a duplicate.
        if wrappers:
            schema = {"response_id": pl.UInt64, "file": pl.Categorical, "line": pl.UInt32}
            wrapper_rows = calls.frame.join(pl.DataFrame(wrappers, schema, orient="row"), list(schema), "semi")
            removed_indexes += wrapper_rows["call_index"].to_list()
        if removed_indexes:
            calls = replace_calls(calls, removed_indexes, {})
        return JoinOutcome(calls, duplicate_count, links, problems, failed_count)

    def _join_batches(self, calls: CallTable) -> tuple[CallTable, list[tuple[int, int]], list[int]]:
        """Return `calls` with the ids to link, links from requests to results, and the indexes of requests to remove.

        Batches reuse `custom_id`s. A request is linked only if it and its result are the only ones with their id and
        model. Otherwise each result accounts for one request, whose prompt is dropped, and the rest stay unpriced.
        """
        if calls.frame["has_usage"].all():  # A request has none.
            return calls, [], []
        request_ids = pl.Series(self.batch_results.request_ids, dtype=pl.UInt64)
        if not (rows := calls.frame.filter(pl.col("response_id").is_in(request_ids.implode()))).height:
            return calls, [], []
        results: defaultdict[int, set[BatchResult]] = defaultdict(set)
        for request_id, *result in zip(*astuple(self.batch_results), strict=True):
            results[request_id].add(BatchResult(*result))
        requests: defaultdict[tuple[int, str], dict[int, list[int]]] = defaultdict(dict)
        ids, models = calls.frame["response_id"].to_list(), [endpoint.model for endpoint in calls.endpoints]
        for index, endpoint_id, digest in rows.select("call_index", "endpoint_id", "request_digest").iter_rows():
            requests[ids[index], normalize_to_family(models[endpoint_id])].setdefault(digest, []).append(index)
        links, removed_indexes = [], []
        for (request_id, model), indexes_by_digest in sorted(requests.items()):
            candidates = results[request_id]
            successes = [
                candidate
                for candidate in candidates
                if candidate.model is not None and model in ("", normalize_to_family(candidate.model))
            ]
            failures = [candidate for candidate in candidates if candidate.model is None]
            matches = (successes + failures)[: len(indexes_by_digest)]
            candidates.difference_update(matches)
            if len(indexes_by_digest) == len(successes) == 1 and not failures:
                joined_id = request_id ^ successes[0].call_id  # Another model's request may have the same id.
                links.append((joined_id, successes[0].call_id))
                for index in next(iter(indexes_by_digest.values())):
                    ids[index] = joined_id
            else:
                for _, indexes in sorted(indexes_by_digest.items())[: len(matches)]:
                    removed_indexes += indexes
        return calls.with_columns(pl.Series("response_id", ids, pl.UInt64)), links, removed_indexes


def _iter_unbilled_spans(
    batches: Sequence[SpanBatch], duplicate_keys: Container[int], short_keys: Container[int]
) -> Iterator[tuple[SpanBatch, int, bool]]:
    """Yield the batch and index of each span that is a duplicate, a sum or a failure, and whether it is a duplicate."""
    for batch in batches:
        for index, (key, flags) in enumerate(zip(batch.keys, batch.flags, strict=True)):
            if key in short_keys:
                yield batch, index, False
            elif (flags & (IS_SUM | HAS_FAILED) or key in duplicate_keys) and not flags & IS_REMOVED:
                yield batch, index, key in duplicate_keys


def follow_links(calls: CallTable, links: Sequence[tuple[int, int]]) -> CallTable:
    """Return `calls` with each row that has a link's first id made a duplicate of the call with its second.

    A row stays a separate call if the log holds no such call, or more than one.
    """
    ids = calls.frame["response_id"]
    if not links or not ids.is_in(pl.Series([row_id for row_id, _ in links], dtype=pl.UInt64).implode()).any():
        return calls
    target_ids: defaultdict[int, set[int]] = defaultdict(set)
    for row_id, call_id in links:
        target_ids[row_id].add(call_id)
    indexes_by_id = {call_id: index for index, call_id in enumerate(ids.to_list())}

    @cache
    def resolve_id(row_id: int, depth: int = 0) -> int:
        next_ids = target_ids.get(row_id, ()) if depth < _MAX_CHAIN_LENGTH else ()
        resolved_ids = {resolve_id(next_id, depth + 1) for next_id in next_ids} & indexes_by_id.keys()
        return resolved_ids.pop() if len(resolved_ids) == 1 else row_id

    linked_ids = [row_id for row_id in target_ids.keys() & indexes_by_id.keys() if resolve_id(row_id) != row_id]
    target_indexes = ids.replace_strict(
        pl.Series(linked_ids, dtype=pl.UInt64),
        pl.Series([indexes_by_id[resolve_id(row_id)] for row_id in linked_ids], dtype=pl.UInt32),
        default=None,
    )
    return calls.with_columns(
        pl.col("response_id", "endpoint_id", *USAGE_COLUMNS).gather(pl.coalesce(target_indexes, pl.row_index())),
        pl.col("has_usage") | target_indexes.is_not_null(),
    )
