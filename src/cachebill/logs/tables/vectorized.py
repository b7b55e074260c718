"""Reading the regular rows of a table by columns.

The row reader stays the only authority on meaning. It reads one row for each set of labels, and one for each endpoint
and shape of counts. Other rows of that shape follow it, and every row that is not plainly regular is left to it.
"""

from collections.abc import Iterator
from dataclasses import replace as replace_fields
from typing import Any, NamedTuple

import polars as pl
from msgspec.structs import replace

from cachebill.core.call import Call, Detail, Endpoint, Labels
from cachebill.core.call_buffer import CallBuffer, remove_ids
from cachebill.core.calls import (
    PROMPT_TOKENS,
    USAGE_COLUMNS,
    CallTable,
    append_batch,
    build_batch,
    chain_calls,
    look_up,
    unpack_chunks,
)
from cachebill.core.chunk_frames import parse_logged_cost
from cachebill.core.frames import sort_rows
from cachebill.core.problems import BadRowError
from cachebill.core.record_ids import number_distinct_values, replace_surrogates
from cachebill.core.usage import Usage
from cachebill.logs.formats.table import TableReader
from cachebill.logs.records.cells import ERROR_COLUMN
from cachebill.logs.records.nesting import Record
from cachebill.logs.records.sums import get_context_tokens
from cachebill.logs.records.unmapped import SAMPLE_SIZE
from cachebill.logs.tables.cleaning import LINE, format_times, get_column
from cachebill.logs.tables.regular_rows import is_supported, parse_regular_rows

_STEP_ROW_COUNT = 200
"""Until the table's conventions are settled, the row reader is given this many rows at a time."""
_MAX_STEP_COUNT = 60
"""A rare model's convention is inferred only at the end of the file, and must not hold up the rows of the others."""


class _UsageRule(NamedTuple):
    """What the row reader made of one endpoint and shape of counts."""

    endpoint: Endpoint
    subtracts_cached: bool
    max_prompt_tokens: int


_NO_RULE = _UsageRule(Endpoint(""), subtracts_cached=False, max_prompt_tokens=-1)


class VectorizedReader:
    """Reads frames on behalf of `table`, once its first rows have settled the file's conventions."""

    def __init__(self, table: TableReader) -> None:
        self.table = table
        self._label_probe = table.create_probe()
        self._templates: dict[int, Call | None] = {}
        """A call without usage, by the hash of a row's label cells. None means that the row reader must read it."""
        self._rules: dict[tuple[int, int], _UsageRule | None] = {}
        """By the hash of an endpoint, and the shape."""
        self._batches: list[CallTable] = []
        self._step_count = _MAX_STEP_COUNT

    def read_frame(self, frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Store the calls in the regular rows of `frame`, and yield the other rows."""
        table = self.table
        names = dict.fromkeys(name for name in frame.columns if name not in (LINE, ERROR_COLUMN))
        layout = table.aliases.get_layout(table.drop_ignored(names))
        while frame.height and (not table.is_settled(layout) or (table.conventions.is_buffering and self._step_count)):
            self._step_count = max(self._step_count - 1, 0)
            yield frame.head(_STEP_ROW_COUNT)
            frame = frame.slice(_STEP_ROW_COUNT)
        if not (frame.height and is_supported(layout, frame)):
            yield frame
            return
        self._rules = {key: rule for key, rule in self._rules.items() if rule}  # A convention may be known by now.
        rows, labels, endpoints = self._apply_rules(frame, parse_regular_rows(frame, layout))
        table.labeled_input_tokens += int(rows["logged_input"].sum())
        for name in table.unmapped_columns.list_unsampled(layout):
            if frame.schema[name].is_nested():
                continue
            column = frame.lazy().filter(pl.col(ERROR_COLUMN).is_null()).select(LINE, value=get_column(frame, name))
            sample = column.filter(pl.col("value").is_first_distinct()).head(SAMPLE_SIZE)
            for line, value in sample.collect().rows():
                table.unmapped_columns.add_cell(name, line, value)
        if rows.height:
            append_batch(self._batches, build_batch(self._complete_rows(rows), endpoints, labels))
        yield frame.filter(pl.repeat(True, frame.height, eager=True).scatter(rows["index"], False))

    def add_tables(self, buffer: CallBuffer) -> None:
        """Merge the stored calls with those in `buffer`, in the order of their lines."""
        if self._batches:
            calls, self._batches = chain_calls([*unpack_chunks(buffer), *self._batches]), []
            buffer.chunks = [replace_fields(calls, frame=sort_rows(calls.frame, "line"))]

    def _apply_rules(
        self, frame: pl.DataFrame, rows: pl.DataFrame
    ) -> tuple[pl.DataFrame, list[Labels], list[Endpoint]]:
        """Return the `rows` that a rule covers, and the records that their `shared_id` and `endpoint_id` refer to."""
        shared_ids, first_indexes = number_distinct_values(rows["label_key"])
        indexes_by_key = dict(rows.select("label_key", "index")[first_indexes].iter_rows())
        new_keys = [label_key for label_key in indexes_by_key if label_key not in self._templates]
        records = _iter_records(frame, [indexes_by_key[label_key] for label_key in new_keys])
        self._templates.update(zip(new_keys, map(self._probe_labels, records), strict=True))
        templates = [self._templates[label_key] for label_key in indexes_by_key]
        endpoint_hashes = (template and hash(template.endpoint) for template in templates)
        rows = rows.with_columns(shared_id=shared_ids, endpoint=look_up(endpoint_hashes, pl.Int64, pl.lit(shared_ids)))
        rule_ids, first_indexes = number_distinct_values(rows.select("endpoint", "shape").hash_rows())
        rules = []
        for endpoint, shape, index, *counts in rows[
            first_indexes, ["endpoint", "shape", "index", *USAGE_COLUMNS]
        ].rows():
            if endpoint is not None and (endpoint, shape) not in self._rules:
                self._rules[endpoint, shape] = self._probe_usage(next(_iter_records(frame, [index])), Usage(*counts))
            rules.append(self._rules.get((endpoint, shape)) or _NO_RULE)
        subtracts_cached = look_up((rule.subtracts_cached for rule in rules), pl.Int64, pl.lit(rule_ids))
        max_prompt_tokens = look_up((rule.max_prompt_tokens for rule in rules), pl.Int64, pl.lit(rule_ids))
        cached = PROMPT_TOKENS - pl.col("uncached")
        rows = rows.with_columns(pl.col("uncached") - subtracts_cached * cached, endpoint_id=rule_ids)
        labels = [remove_ids(template.labels) if template else Labels() for template in templates]
        return rows.filter(max_prompt_tokens >= PROMPT_TOKENS), labels, [rule.endpoint for rule in rules]

    def _complete_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` with the remaining columns that `build_batch` takes."""
        context = self.table.context
        has_costs = context.settings.for_bill and (rows["cost"] != "").any()
        return rows.drop("logged_input").with_columns(
            *(parse_logged_cost(pl.col("cost")) if has_costs else ()),
            file=pl.lit(replace_surrogates(context.file), pl.Categorical),
            request_digest=pl.lit(0, pl.UInt64),
            has_usage=True,
            detail_id=pl.lit(None, pl.UInt32),
        )

    def _probe_labels(self, record: Record) -> Call | None:
        """Return the call for `record` without its usage, or None if the row reader would report a problem."""
        probe = self._label_probe
        probe.context.problem_count = 0
        call = probe.build_row_call(*probe.read_fields(probe.drop_ignored(record)))
        return None if probe.context.problem_count else call

    def _probe_usage(self, record: Record, logged_usage: Usage) -> _UsageRule | None:
        """Return the rule for rows like `record`, if the row reader's result is `logged_usage` or its uncached part."""
        probe = self.table.create_probe()
        try:
            calls = list(probe.read_record(record))
        except BadRowError:
            return None
        if len(calls) != 1 or probe.context.problem_count or probe.context.gaps:
            return None
        (call,) = calls
        if call.detail not in (None, Detail()):
            return None
        uncached, cached = call.usage.uncached, logged_usage.read + logged_usage.write
        expected_usage = replace(logged_usage, uncached=uncached)
        if call.usage != expected_usage or logged_usage.uncached - uncached not in (0, cached) or call.endpoint.summed:
            return None
        self.table.context.notices |= probe.context.notices
        max_prompt_tokens = get_context_tokens(call.endpoint, probe.context.settings.catalog)
        return _UsageRule(call.endpoint, uncached != logged_usage.uncached, max_prompt_tokens)


def _iter_records(frame: pl.DataFrame, indexes: list[int]) -> Iterator[dict[str, Any]]:
    rows = frame[pl.Series(indexes, dtype=pl.UInt32)]
    return format_times(rows).drop(LINE, ERROR_COLUMN).iter_rows(named=True)
