"""The packed columns of `CallChunk` as Polars columns, at no cost in Python for each call."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import polars as pl

from cachebill.core.call_buffer import TERMINATOR, TYPE_CODES, CallChunk
from cachebill.core.labels import LabelTable
from cachebill.core.money import DECIMAL_PLACES
from cachebill.core.record_ids import replace_surrogates

_DATA_TYPES = {"B": pl.UInt8, "I": pl.UInt32, "q": pl.Int64, "Q": pl.UInt64, "d": pl.Float64}
_ID_BYTES = 4
_MAX_DECIMAL_DIGITS = 38


def unpack_rows(chunks: Sequence[CallChunk]) -> pl.DataFrame:
    """Return the rows of `chunks`. Their ids refer to the concatenation of the chunks' records, or prompts."""
    row_counts = [chunk.row_count for chunk in chunks]
    rows = pl.DataFrame(
        {
            name: _unpack_numbers([chunk.columns[name] for chunk in chunks], sum(row_counts), type_code)
            for name, type_code in TYPE_CODES.items()
        }
    )
    chunk_indexes = _repeat_indexes(row_counts)

    def offset_ids(name: str, record_counts: Iterable[int]) -> pl.Expr:
        return pl.col(name) + _get_offsets(record_counts).gather(chunk_indexes)

    files = pl.Series([replace_surrogates(file) for chunk in chunks for file in chunk.files], dtype=pl.Categorical)
    rows = rows.with_columns(
        offset_ids("endpoint_id", (len(chunk.endpoints) for chunk in chunks)),
        offset_ids("labels_id", (len(chunk.shared_ids) // _ID_BYTES for chunk in chunks)),
        offset_ids("detail_id", (len(chunk.details) for chunk in chunks)),
        pl.col("line") + pl.Series([chunk.line_offset for chunk in chunks], dtype=pl.UInt32).gather(chunk_indexes),
        pl.col("has_usage").cast(pl.Boolean),
        file=pl.lit(files).gather(offset_ids("file", (len(chunk.files) for chunk in chunks))),
        prompt_id=_number_prompts(chunks),
    )
    if any(chunk.logged_costs for chunk in chunks):
        costs = _unpack_strings(chunk.logged_costs or TERMINATOR.encode() * chunk.row_count for chunk in chunks)
        rows = rows.hstack(costs.to_frame("usd").select(parse_logged_cost(pl.col("usd"))))
    return rows


def unpack_labels(chunks: Sequence[CallChunk]) -> LabelTable:
    """Return the concatenation of the labels of `chunks`."""
    label_counts = [len(chunk.shared_ids) // _ID_BYTES for chunk in chunks]
    offsets = _get_offsets(len(chunk.shared_labels) for chunk in chunks).gather(_repeat_indexes(label_counts))
    columns = {
        "shared_id": _unpack_numbers([chunk.shared_ids for chunk in chunks], sum(label_counts), "I") + offsets,
        "session": _unpack_strings(chunk.sessions for chunk in chunks),
        "user": _unpack_strings(chunk.users for chunk in chunks),
    }
    return LabelTable(pl.DataFrame(columns), [labels for chunk in chunks for labels in chunk.shared_labels])


def parse_logged_cost(usd: pl.Expr) -> list[pl.Expr]:
    """Return `logged_cost` and `logged_decimal_places` for text such as `0.25` or `1.5e-05`. Empty text gives nulls."""
    cost = usd.cast(pl.Decimal(_MAX_DECIMAL_DIGITS, DECIMAL_PLACES), strict=False).to_physical()
    exponent_index = usd.str.find("[eE]")
    exponent = usd.str.slice(exponent_index + 1).cast(pl.Int32, strict=False).fill_null(0)
    fraction_length = exponent_index.fill_null(usd.str.len_bytes()) - usd.str.find(".", literal=True) - 1
    decimal_places = (fraction_length.fill_null(0).cast(pl.Int32) - exponent).clip(0, DECIMAL_PLACES).cast(pl.Int8)
    return [cost.alias("logged_cost"), pl.when(usd != "").then(decimal_places).alias("logged_decimal_places")]


def _unpack_numbers(parts: Sequence[bytes], count: int, type_code: str) -> pl.Series:
    if not count:
        return pl.Series(dtype=_DATA_TYPES[type_code])
    return pl.Series([b"".join(parts)]).bin.reinterpret(dtype=pl.Array(_DATA_TYPES[type_code], count)).explode()


def _unpack_strings(parts: Iterable[bytes]) -> pl.Series:
    return pl.Series([b"".join(parts)]).cast(pl.String).str.split(TERMINATOR).explode().head(-1)


def _repeat_indexes(counts: Sequence[int]) -> pl.Series:
    """Return each index of `counts` as many times as its count, which must be positive."""
    indexes = pl.DataFrame({"count": counts}, {"count": pl.UInt32}).with_row_index()
    return indexes.select(pl.col("index").repeat_by("count").explode()).to_series()


def _get_offsets(counts: Iterable[int]) -> pl.Series:
    return pl.Series(list(accumulate(counts, initial=0)), dtype=pl.UInt32)


def _number_prompts(chunks: Sequence[CallChunk]) -> pl.Expr:
    if not any(chunk.prompts for chunk in chunks):
        return pl.lit(None, pl.UInt32)
    flags = [bytes(map(bool, chunk.prompts)) or bytes(chunk.row_count) for chunk in chunks]
    has_prompt = pl.lit(_unpack_numbers(flags, sum(map(len, flags)), "B").cast(pl.Boolean))
    return pl.when(has_prompt).then(has_prompt.cum_sum() - 1)
