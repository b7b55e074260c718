"""The `calls` table: a row for each call, and the records that its id columns refer to."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import groupby, takewhile
from os import SEEK_END
from typing import Any, Self

import polars as pl

from cachebill.core.call import Call, Detail, Endpoint, Labels
from cachebill.core.call_buffer import TYPE_CODES, CallBuffer, CallChunk, intern_records
from cachebill.core.chunk_frames import unpack_labels, unpack_rows
from cachebill.core.frames import detach_rows, move_rows
from cachebill.core.labels import ID_FIELDS, LabelTable, concat_labels
from cachebill.core.money import DECIMAL_PLACES
from cachebill.core.prompt import Prompt
from cachebill.core.record_ids import compact_ids, compact_records, replace_surrogates
from cachebill.core.tree import PrefixTree, renumber_prompt
from cachebill.core.usage import Usage

type DataType = pl.DataType | type[pl.DataType]

USAGE_COLUMNS = Usage.__struct_fields__
PROMPT_TOKENS = pl.col("uncached") + pl.col("read") + pl.col("write_short") + pl.col("write_long")

_TYPE_CODES: dict[DataType, str] = {
    pl.UInt8: "B",
    pl.Int32: "i",
    pl.UInt32: "I",
    pl.Int64: "q",
    pl.UInt64: "Q",
    pl.Float64: "d",
}
_SLICE_ROW_COUNT = 2**17
"""A multiple of 64, so that `to_array` pads only the last slice."""
_MERGED_ROW_COUNT = 2**21
_MIN_STREAMED_ROW_COUNT = 10_000
_NO_DETAIL = Detail()


@dataclass(frozen=True, kw_only=True, eq=False)
class CallTable:
    """Calls in time order, undated ones first. `call_index` equals the row's position.

    Other columns: `time` (0 if undated), `endpoint_id`, `labels_id`, the five counts of `Usage`, `file`, `line`,
    `response_id`, `request_digest`, `duration`, `has_usage`, and `prompt_id` and `detail_id`, which may be null.
    If any call has a logger's cost, there are also `logged_cost` and `logged_decimal_places`.
    """

    frame: pl.DataFrame
    endpoints: Sequence[Endpoint]
    """Those of sub-requests too."""
    labels: LabelTable
    prompts: Sequence[Prompt]
    details: Sequence[Detail]
    tree: PrefixTree

    def __len__(self) -> int:
        return self.frame.height

    def __iter__(self) -> Iterator[Call]:
        return iter(self.decode_rows(self.frame))

    def with_columns(self, *columns: pl.Expr | pl.Series, **named_columns: pl.Expr | pl.Series) -> Self:
        """Return the same calls with columns added or replaced."""
        return replace(self, frame=self.frame.with_columns(*columns, **named_columns))

    def select_calls(self, call_indexes: Sequence[int] | pl.Series) -> Self:
        """Return a table of only these calls, renumbered, with only the records and tree nodes that they use."""
        rows = self.frame[pl.Series(values=call_indexes, dtype=pl.UInt32)]
        rows, labels = _compact_labels(rows, self.labels)
        rows, details = compact_records(rows, "detail_id", self.details)
        rows, prompts = compact_records(rows, "prompt_id", self.prompts)
        tree, node_numbers = self.tree.select_paths(prompt.leaf for prompt in prompts)
        return replace(
            self,
            frame=rows.drop("call_index").with_row_index("call_index"),
            labels=labels,
            details=details,
            prompts=[renumber_prompt(prompt, node_numbers) for prompt in prompts],
            tree=tree,
        )

    def map_endpoints(self, function: Callable[[Endpoint], object], dtype: DataType) -> pl.Expr:
        """Return an expression for `function` of each row's endpoint. It is called once for each distinct one."""
        return look_up(map(function, self.endpoints), dtype, pl.col("endpoint_id"))

    def get_label(self, name: str) -> pl.Expr:
        """Return an expression for a text field of each row's labels, which is empty where it is not logged."""
        if name in ID_FIELDS:
            return pl.lit(self.labels.frame[name]).gather(pl.col("labels_id"))
        return self.map_shared_labels(lambda labels: getattr(labels, name), pl.String).alias(name)

    def hash_label(self, name: str) -> pl.Expr:
        """Return an expression for a 64-bit hash of `get_label`, which is null where the label is empty."""
        values = self.labels.get_column(name)
        hashes = pl.select(pl.when(values != "").then(values.hash())).to_series()
        return pl.lit(hashes).gather(pl.col("labels_id")).alias(name)

    def get_shared_labels_id(self) -> pl.Expr:
        """Return an expression for the index of each row's labels in `labels.shared`."""
        return pl.lit(self.labels.frame["shared_id"]).gather(pl.col("labels_id"))

    def map_shared_labels(self, function: Callable[[Labels], object], dtype: DataType) -> pl.Expr:
        """Return an expression for `function` of each row's labels, in which `session` and `user` are empty."""
        return look_up(map(function, self.labels.shared), dtype, self.get_shared_labels_id())

    def map_prompts(self, function: Callable[[Prompt], object], dtype: DataType) -> pl.Expr:
        """Return an expression for `function` of each row's prompt, which is null where it has none."""
        return look_up(map(function, self.prompts), dtype, pl.col("prompt_id"))

    def map_details(self, function: Callable[[Detail], object], dtype: DataType) -> pl.Expr:
        """Return an expression for `function` of each row's detail, which is null where it has none."""
        return look_up(map(function, self.details), dtype, pl.col("detail_id"))

    def get_column(self, name: str) -> Sequence[Any]:
        """Return a column in a form that a Python loop can index quickly. It is converted once."""
        if name not in self._converted_columns:
            self._converted_columns[name] = to_sequence(self.frame[name])
        return self._converted_columns[name]

    @cached_property
    def endpoint_column(self) -> Sequence[Endpoint]:
        return list(map(self.endpoints.__getitem__, self.get_column("endpoint_id")))

    @cached_property
    def labels_column(self) -> Sequence[Labels]:
        return list(map(list(self.labels).__getitem__, self.get_column("labels_id")))

    @cached_property
    def prompt_column(self) -> Sequence[Prompt | None]:
        return _decode_optional_records(self.frame["prompt_id"], self.prompts)

    @cached_property
    def detail_column(self) -> Sequence[Detail | None]:
        return _decode_optional_records(self.frame["detail_id"], self.details)

    def get_call(self, call_index: int) -> Call:
        """Return one row as a record."""
        return self.decode_row(self.frame.row(call_index, named=True))

    def decode_rows(self, rows: pl.DataFrame) -> list[Call]:
        """Return the records for `rows`, a subset of the rows of `frame`."""
        return list(map(self.decode_row, rows.iter_rows(named=True)))

    def decode_row(self, row: dict[str, Any]) -> Call:
        """Return the record for a row of `frame`."""
        logged_usd = ""
        if (logged_cost := row.get("logged_cost")) is not None:
            decimal_places = row["logged_decimal_places"]
            logged_usd = str(Decimal(f"{logged_cost // 10 ** (DECIMAL_PLACES - decimal_places)}e-{decimal_places}"))
        return Call(
            endpoint=self.endpoints[row["endpoint_id"]],
            usage=Usage(*(row[name] for name in USAGE_COLUMNS)),
            time=row["time"],
            labels=self.labels[row["labels_id"]],
            file=row["file"],
            line=row["line"],
            response_id=row["response_id"],
            request_digest=row["request_digest"],
            duration=row["duration"],
            has_usage=row["has_usage"],
            prompt=None if row["prompt_id"] is None else self.prompts[row["prompt_id"]],
            detail=None if row["detail_id"] is None else self.details[row["detail_id"]],
            logged_usd=logged_usd,
        )

    @cached_property
    def _converted_columns(self) -> dict[str, Sequence[Any]]:
        return {}


def build_call_table(buffer: CallBuffer) -> CallTable:
    """Return the table of the calls in `buffer`, sorted by time. Calls with equal times keep their order."""
    calls = encode_calls(buffer)
    return renumber_calls(calls, calls.frame.sort("time", maintain_order=True))


def encode_calls(buffer: CallBuffer) -> CallTable:
    """Return the table of the calls in `buffer`, in order, and empty it. Only reading uses an unsorted table."""
    calls, buffer.chunks = chain_calls(unpack_chunks(buffer) or [_unpack_table([], buffer.tree)]), []
    return replace(_intern_calls(calls).with_columns(call_index=pl.row_index()), tree=buffer.tree)


def unpack_chunks(buffer: CallBuffer) -> list[CallTable]:
    """Return the chunks of `buffer`, with a table in place of each run of packed ones."""
    tables: list[CallTable] = []
    for is_packed, chunks in groupby(buffer.chunks, lambda chunk: isinstance(chunk, CallChunk)):
        run: list[Any] = list(chunks)
        if is_packed:
            append_batch(tables, _unpack_table(run, buffer.tree))
        else:
            tables += run
    return tables


def concat_calls(tables: Sequence[CallTable]) -> CallTable:
    """Return the rows of `tables` in order, with one id for equal records. `call_index` is not renumbered."""
    return _intern_calls(chain_calls(tables))


def _intern_calls(calls: CallTable) -> CallTable:
    """Return `calls`, which it consumes, with one id for equal records."""
    detail_ids, details = _intern_details(calls.details)
    sub_request_endpoints = [sub_request.endpoint for detail in details for sub_request in detail.sub_requests]
    endpoint_ids, endpoints = intern_records([*calls.endpoints, *sub_request_endpoints])
    labels_ids, labels = calls.labels.deduplicate()
    calls = replace(calls, frame=detach_rows(calls.frame)).with_columns(
        endpoint_id=look_up(endpoint_ids, pl.UInt32, pl.col("endpoint_id")),
        labels_id=pl.lit(labels_ids).gather(pl.col("labels_id")),
        detail_id=look_up(detail_ids, pl.UInt32, pl.col("detail_id")),
    )
    return replace(calls, endpoints=endpoints, labels=labels, details=details)


def chain_calls(tables: Sequence[CallTable]) -> CallTable:
    """Return the rows of `tables` in order, and their records with any repetitions. All prompts must be in one tree."""
    frames = []
    offsets = dict.fromkeys(("endpoint_id", "labels_id", "prompt_id", "detail_id"), 0)
    for table in tables:
        frames.append(
            table.frame.with_columns(table.frame[name] + offset for name, offset in offsets.items() if offset)
        )
        for name, records in zip(offsets, (table.endpoints, table.labels, table.prompts, table.details), strict=True):
            offsets[name] += len(records)
    return CallTable(
        frame=pl.concat(frames, how="diagonal"),
        endpoints=[endpoint for table in tables for endpoint in table.endpoints],
        labels=concat_labels([table.labels for table in tables]),
        prompts=[prompt for table in tables for prompt in table.prompts],
        details=[detail for table in tables for detail in table.details],
        tree=next((table.tree for table in tables if table.prompts), tables[0].tree),
    )


def append_batch(batches: list[CallTable], batch: CallTable) -> None:
    """Append `batch`, and merge the small batches at the end once they are many.

    The allocator returns the memory of small buffers late, so merging them all at the end would hold the log twice.
    """
    batches.append(batch)
    small_count = len(list(takewhile(lambda table: len(table) < _MERGED_ROW_COUNT, reversed(batches))))
    if small_count and sum(map(len, batches[-small_count:])) >= _MERGED_ROW_COUNT:
        calls, batches[-small_count:] = chain_calls(batches[-small_count:]), []
        labels = replace(calls.labels, frame=detach_rows(calls.labels.frame))
        batches.append(replace(calls, frame=detach_rows(calls.frame), labels=labels))


def build_batch(
    rows: pl.DataFrame, endpoints: Sequence[Endpoint], shared_labels: Sequence[Labels], details: Sequence[Detail] = ()
) -> CallTable:
    """Return a table for `CallBuffer.chunks` of calls that were read by columns, and have no prompts.

    In place of `labels_id`, `rows` has the columns of `LabelTable`.
    """
    frame = rows.drop("shared_id", *ID_FIELDS).with_columns(
        call_index=pl.row_index(), labels_id=pl.row_index(), prompt_id=pl.lit(None, pl.UInt32)
    )
    labels = LabelTable(rows.select("shared_id", *ID_FIELDS), shared_labels)
    frame = frame.select("call_index", *TYPE_CODES, "prompt_id", pl.col("^logged_.*$"))
    return CallTable(frame=frame, endpoints=endpoints, labels=labels, prompts=[], details=details, tree=PrefixTree())


def replace_calls(calls: CallTable, call_indexes: Iterable[int], replacements: Mapping[int, Call]) -> CallTable:
    """Return `calls` without the rows at `call_indexes`, and with each of `replacements` at its `call_index`.

    It consumes `calls`, as `move_rows` does.
    """
    is_removed = calls.frame["call_index"].is_in(pl.Series(values=list(call_indexes), dtype=pl.UInt32).implode())
    added = encode_calls(CallBuffer(replacements.values(), calls.tree))
    added = added.with_columns(pl.Series("call_index", list(replacements), pl.UInt32))
    # Only the labels with a replacement's session can equal its labels, so the others are not interned again.
    labels = calls.labels
    old_ids = labels.frame["session"].is_in(added.labels.frame["session"].implode()).arg_true()
    candidates = replace(calls, frame=calls.frame.clear(), labels=replace(labels, frame=labels.frame[old_ids]))
    added = concat_calls([candidates, added])
    new_labels = added.labels.frame[len(old_ids) :]
    ids = pl.concat([old_ids, pl.int_range(len(labels), len(labels) + len(new_labels), dtype=pl.UInt32, eager=True)])
    added_rows = added.frame.with_columns(labels_id=ids.gather(added.frame["labels_id"]))
    labels = LabelTable(pl.concat([labels.frame, new_labels]), added.labels.shared)
    calls = replace_rows(replace(added, frame=calls.frame, labels=labels), is_removed.arg_true(), added_rows)
    return compact_calls(calls, calls.frame)


def replace_rows(calls: CallTable, positions: pl.Series, rows: pl.DataFrame) -> CallTable:
    """Return `calls` without the rows at `positions`, and with `rows` in the order of `call_index`.

    It consumes `calls`, as `move_rows` does.
    """
    frame = pl.concat([detach_rows(calls.frame), rows])
    is_kept = pl.repeat(True, frame.height, eager=True).scatter(positions, False)
    order = is_kept.arg_true().gather(frame["call_index"].filter(is_kept).arg_sort())
    return replace(calls, frame=move_rows(frame, order))


def replace_label(calls: CallTable, name: str, value: pl.Expr) -> CallTable:
    """Return `calls` with `value` as each row's label `name`, which is one of `ID_FIELDS`."""
    by_row = calls.labels.frame[calls.frame["labels_id"]].with_columns(calls.frame.select(value.alias(name)))
    labels_ids, labels = LabelTable(by_row, calls.labels.shared).deduplicate()
    return replace(calls.with_columns(labels_id=labels_ids), labels=labels)


def renumber_calls(calls: CallTable, rows: pl.DataFrame) -> CallTable:
    """Return `compact_calls`, with each row's position as its `call_index`."""
    return compact_calls(calls, rows.drop("call_index").with_row_index("call_index"))


def compact_calls(calls: CallTable, rows: pl.DataFrame) -> CallTable:
    """Return a table of `rows`, a subset or permutation of the rows of `calls`, with only the records that they use."""
    rows, endpoints = compact_records(rows, "endpoint_id", calls.endpoints)
    rows, labels = _compact_labels(rows, calls.labels)
    rows, prompts = compact_records(rows, "prompt_id", calls.prompts)
    rows, details = compact_records(rows, "detail_id", calls.details)
    endpoints += [sub_request.endpoint for detail in details for sub_request in detail.sub_requests]
    return replace(
        calls,
        frame=rows,
        endpoints=list(dict.fromkeys(endpoints)),
        labels=labels,
        prompts=prompts,
        details=details,
    )


def look_up(values: Iterable[object], dtype: DataType, indexes: pl.Expr) -> pl.Expr:
    """Return an expression for `values[index]`, which is null where the index is."""
    values = list(values)
    if dtype in (pl.String, pl.Categorical) and any(values):
        values = [replace_surrogates(value) if isinstance(value, str) else value for value in values]
    return pl.lit(pl.Series(values=values, dtype=dtype)).gather(indexes)


def to_sequence(column: pl.Series) -> Sequence[Any]:
    """Return `column` as an array if it holds only numbers, and otherwise as a list."""
    return to_array(column) if column.dtype in _TYPE_CODES and not column.has_nulls() else column.to_list()


def to_array(column: pl.Series) -> array[Any]:
    """Return a copy of a numeric `column` that has no nulls.

    Without NumPy, Polars exposes a column's memory only as an Arrow IPC stream. The values are its last buffer, which
    is padded to at most a multiple of 64 bytes and followed by an 8-byte marker.
    """
    values: array[Any] = array(_TYPE_CODES[column.dtype])
    for start in range(0, len(column), _SLICE_ROW_COUNT):
        part = column.slice(start, _SLICE_ROW_COUNT)
        padded = part.extend_constant(0, -len(part) % 64).rechunk()
        stream = padded.to_frame().write_ipc_stream(None, compression="uncompressed").getbuffer()
        values.frombytes(stream[-8 - len(padded) * values.itemsize :][: len(part) * values.itemsize])
    return values


def from_array(values: array[Any], dtype: DataType) -> pl.Series:
    """Return `values` as a column, by the reverse of `to_array`. `pl.Series` would convert each to a Python object."""
    if len(values) < _MIN_STREAMED_ROW_COUNT:
        return pl.Series(values, dtype=dtype)
    column = pl.Series(dtype=dtype)
    stored_type = next(key for key, code in _TYPE_CODES.items() if code == values.typecode)
    for start in range(0, len(values), _SLICE_ROW_COUNT):
        part = values[start : start + _SLICE_ROW_COUNT]
        zeros = pl.zeros(len(part) + -len(part) % 64, stored_type, eager=True).alias("")
        stream = zeros.rechunk().to_frame().write_ipc_stream(None, compression="uncompressed")
        stream.seek(-8 - len(zeros) * values.itemsize, SEEK_END)
        stream.write(part)
        column.append(pl.read_ipc_stream(stream.getvalue()).to_series()[: len(part)].cast(dtype))
    return column.rechunk()


def _unpack_table(chunks: Sequence[CallChunk], tree: PrefixTree) -> CallTable:
    labels_ids, labels = unpack_labels(chunks).deduplicate()
    rows = unpack_rows(chunks).with_columns(labels_id=pl.lit(labels_ids).gather(pl.col("labels_id")))
    return CallTable(
        frame=rows.with_row_index("call_index"),
        endpoints=[endpoint for chunk in chunks for endpoint in chunk.endpoints],
        labels=labels,
        prompts=[prompt for chunk in chunks for prompt in filter(None, chunk.prompts)],
        details=[detail or _NO_DETAIL for chunk in chunks for detail in chunk.details],
        tree=tree,
    )


def _intern_details(details: Sequence[Detail]) -> tuple[list[int | None], list[Detail]]:
    """Return the id of each of `details`, which is None for an empty one, and the distinct details by id."""
    ids, distinct_details = intern_records([_NO_DETAIL, *details])
    return [detail_id - 1 if detail_id else None for detail_id in ids[1:]], distinct_details[1:]


def _decode_optional_records[T](ids: pl.Series, records: Sequence[T]) -> list[T | None]:
    return list(map([*records, None].__getitem__, to_sequence(ids.fill_null(len(records)))))


def _compact_labels(rows: pl.DataFrame, labels: LabelTable) -> tuple[pl.DataFrame, LabelTable]:
    labels_ids, used_ids = compact_ids(rows["labels_id"], len(labels))
    return rows.with_columns(labels_ids), labels if len(used_ids) == len(labels) else labels.select_labels(used_ids)
