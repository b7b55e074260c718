"""Deduplication: one call for each request that was made, however many log rows describe it."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from math import inf
from typing import Any

import polars as pl
from msgspec.structs import astuple, replace

from cachebill.core.call import Call, Detail, Labels, compute_digest
from cachebill.core.calls import USAGE_COLUMNS, CallTable, replace_calls, replace_rows
from cachebill.core.labels import ID_FIELDS
from cachebill.core.record_ids import find_repeated_values
from cachebill.logs.history import drop_exported_copies
from cachebill.logs.records.cells import PLACEHOLDER_IDS
from cachebill.rates.names import normalize_to_family

_MISSING_IDS = [
    compute_digest(convert(name)) for name in PLACEHOLDER_IDS for convert in (str.lower, str.upper, str.title)
]

type _CountedCall = tuple[Call, int]
"""A call and the number of rows that describe it."""


def deduplicate_calls(calls: CallTable, start_time: float = 0, end_time: float = inf) -> tuple[CallTable, int]:
    """Return `calls` with duplicates merged, and the number of duplicates in [`start_time`, `end_time`)."""
    calls, copy_times = drop_exported_copies(calls)
    duplicate_count = int(copy_times.is_between(start_time, end_time, closed="left").sum())
    if (positions := _find_repeated_ids(calls.frame["response_id"])).is_empty():
        return calls, duplicate_count
    merged_rows, rows = _merge_equivalent_rows(calls, calls.frame[positions])
    in_period = merged_rows.filter(pl.col("time").is_between(start_time, end_time, closed="left"))
    duplicate_count += int(in_period["row_count"].sum()) - in_period.height
    calls = replace_rows(calls, positions, pl.concat([merged_rows.drop("row_count"), rows]))
    if rows.is_empty():
        return calls, duplicate_count
    merged_calls: dict[int, Call] = {}
    for _, group in groupby(_iter_indexed_calls(calls, rows), key=lambda pair: pair[1].response_id):
        call_indexes, duplicates = zip(*group, strict=True)
        for call_index, (call, row_count) in zip(call_indexes, _find_distinct_calls(duplicates), strict=False):
            merged_calls[call_index] = call
            duplicate_count += (row_count - 1) * (start_time <= call.time < end_time)
    return replace_calls(calls, rows["call_index"], merged_calls), duplicate_count


def _find_repeated_ids(ids: pl.Series) -> pl.Series:
    """Return the positions of the `ids` that occur more than once, and that are not placeholders."""
    return (
        find_repeated_values(ids) & ~ids.is_in(pl.Series(values=_MISSING_IDS, dtype=pl.UInt64).implode())
    ).arg_true()


def _merge_equivalent_rows(calls: CallTable, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return one row, with a `row_count`, for each id whose `rows` are equivalent; and the other rows, sorted by id.

    Rows are equivalent if none has a count, a detail or a label that another lacks, as in a log that was given twice or
    a resumed session. `_merge_rows` would then return the original, so it is selected by columns.
    """
    content = pl.struct(
        *("endpoint_id", *USAGE_COLUMNS, "has_usage", "request_digest"),
        *(calls.get_label(name) != "" for name in ID_FIELDS),
        pl.col("^logged_cost$"),
        detail=pl.col("detail_id"),
        labels=calls.map_shared_labels(lambda labels: hash(tuple(map(bool, astuple(labels)))), pl.Int64),
    ).hash()
    rows = rows.with_columns(content=content).with_columns(
        is_equivalent=(pl.col("content").min() == pl.col("content").max()).over("response_id")
    )
    merged_rows = (
        rows.filter("is_equivalent")
        .sort(
            (pl.col("time") == 0).alias("is_undated"),
            "time",
            *calls.labels.get_sort_keys(),
            pl.col("file").cast(pl.String),
            "line",
        )
        .group_by("response_id")
        .agg(
            pl.exclude("call_index", "duration", "prompt_id").first(),
            pl.col("call_index").min(),
            pl.col("duration").max(),
            pl.col("prompt_id").first(ignore_nulls=True),
            row_count=pl.len(),
        )
    )
    other_rows = rows.filter(~pl.col("is_equivalent")).sort("response_id", "call_index")
    return merged_rows.select(*calls.frame.columns, "row_count"), other_rows.select(calls.frame.columns)


def _iter_indexed_calls(calls: CallTable, rows: pl.DataFrame) -> Iterator[tuple[int, Call]]:
    for row in rows.iter_rows(named=True):
        yield row["call_index"], calls.decode_row(row)


def _find_distinct_calls(rows: tuple[Call, ...]) -> list[_CountedCall]:
    """Return the calls that `rows`, which share an id, describe, in the order of their first rows."""
    groups: list[list[Call]] = []
    # A mock gives a million calls one id, so a row finds its group by key and not by comparison with each.
    groups_by_key: dict[object, list[Call]] = {}
    for call in sorted(rows, key=_rank_row):
        model, usage = normalize_to_family(call.endpoint.model), call.usage
        exact_counts = call.endpoint.model, usage.uncached, usage.read, usage.write
        if call.has_usage:
            group = groups_by_key.get((exact_counts, call.request_digest))
            # Loggers differ in how much of the model name and of the split they keep, so across two the size decides.
            similar = groups_by_key.get((model, usage.prompt, call.request_digest))
            group = group or (similar if similar and _get_logger(similar[0]) != _get_logger(call) else None)
            if group is None and call.request_digest and _is_truncated(call):
                # A server tool adds input during a stream, so a row written before its end may have other counts.
                final = groups_by_key.get((model, call.request_digest))
                group = final if final and not _is_truncated(final[0]) else None
        else:
            group = groups_by_key.get((model, call.request_digest)) or groups_by_key.get((model, "no request"))
        if group is None:
            groups.append(group := [])
        group.append(call)
        for request in {call.request_digest, 0}:
            for key in ((exact_counts, request), (model, usage.prompt, request), (model, request)):
                groups_by_key.setdefault(key, group)
        if not group[0].request_digest:
            groups_by_key.setdefault((model, "no request"), group)
    distinct_calls = [(_merge_rows(group), len(group)) for group in groups]
    if len(distinct_calls) == 1:
        return distinct_calls
    return sorted(_drop_sidechain_copies(distinct_calls), key=lambda pair: (pair[0].file, pair[0].line))


def _drop_sidechain_copies(calls: list[_CountedCall]) -> list[_CountedCall]:
    """Return `calls` without those that a sidechain copied from its parent, even with different counts."""
    parent_indexes = {call.endpoint.model: index for index, (call, _) in enumerate(calls) if not call.labels.thread}
    for index, (call, row_count) in enumerate(calls):
        if call.labels.thread and (parent_index := parent_indexes.get(call.endpoint.model)) is not None:
            parent, parent_row_count = calls[parent_index]
            calls[parent_index], calls[index] = (parent, parent_row_count + row_count), (call, 0)
    return [pair for pair in calls if pair[1]]


def _rank_row(call: Call) -> tuple[Any, ...]:
    """Return a sort key that puts the most complete row first, and then an original before its copies."""
    usage = call.usage
    completeness = not call.has_usage, not call.request_digest, -usage.output, usage.uncached, -usage.write_long
    content = usage.prompt, usage.read, call.endpoint, call.labels, call.request_digest
    return completeness, bool(call.labels.thread), call.time or inf, content, call.file, call.line


def _is_truncated(call: Call) -> bool:
    return bool(call.detail and call.detail.is_truncated)


def _get_logger(call: Call) -> tuple[str, str]:
    """Return what identifies the log's writer. A gateway's row may share an agent's `client`, but has a `framework`."""
    return call.labels.client, call.labels.framework


def _merge_rows(rows: list[Call]) -> Call:
    if len(rows) == 1:
        return rows[0]
    best = rows[0]
    usage = min(
        rows, key=lambda row: (not row.has_usage, _is_truncated(row), row.usage.uncached, -row.usage.write_long)
    ).usage
    original = min(rows, key=lambda row: (bool(row.labels.thread), row.time or inf))
    detail = _merge_details(rows)
    logged_usd = (
        "" if detail and detail.unknown_fields else next((row.logged_usd for row in rows if row.logged_usd), "")
    )
    return replace(
        best,
        usage=replace(usage, output=max(row.usage.output for row in rows)),
        time=min((row.time for row in rows if row.time), default=0.0),
        labels=_merge_labels(original.labels, *(row.labels for row in rows)),
        file=original.file,
        line=original.line,
        duration=max(row.duration for row in rows),
        prompt=next((row.prompt for row in rows if row.prompt), None),
        detail=detail,
        logged_usd=logged_usd,
    )


def _merge_details(rows: list[Call]) -> Detail | None:
    """Return the fullest detail of `rows`, the best of which is first. A row of a log supersedes an export's gaps."""
    details = [row.detail for row in rows if row.detail and (row is rows[0] or not row.detail.is_truncated)]
    fullest = max(details, key=lambda detail: sum(map(bool, astuple(detail))) - bool(detail.origin), default=None)
    if not (origins := [row.detail.origin for row in rows if row.detail and row.detail.origin]):
        return fullest
    origin = next((candidate for candidate in origins if candidate.misses is not None), origins[0])
    if len(origins) == len(rows):
        return replace(fullest or Detail(), origin=origin)
    keeps_misses = origin.misses is not None and not any(row.prompt for row in rows)
    return replace(fullest or Detail(), origin=replace(origin, gaps=()) if keeps_misses else None)


@lru_cache(maxsize=1024)
def _merge_labels(original: Labels, *others: Labels) -> Labels:
    """Return `original` with its empty fields, except `thread`, filled from `others`."""
    values_by_field = zip(*map(astuple, (original, *others)), strict=True)
    merged = Labels(*(next(filter(None, values), values[0]) for values in values_by_field))
    return replace(merged, thread=original.thread)
