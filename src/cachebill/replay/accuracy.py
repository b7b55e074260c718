"""How well a replay of the traffic as sent reproduces the cache reads that were billed."""

from collections.abc import Sequence
from operator import add

import polars as pl
from msgspec import Struct
from msgspec.structs import astuple

from cachebill.replay.linking import Evidence
from cachebill.replay.predictions import Replay

_TOLERANCE = 0.02
_MAX_READ_ERROR = 0.25
_SLICE_ROW_COUNT = 500_000


class Accuracy(Struct, frozen=True):
    calls: int
    """The calls that have a logged read to compare with, not counting the `warm` ones."""
    exact: int
    """The calls whose predicted read is within 2% of the logged one."""
    read_error: float
    """The sum of the absolute errors, as a fraction of the tokens that were read."""
    warm: int
    """The calls that read an entry from before the log, which no replay can predict."""
    poor: bool
    """The error is too large for a saving to be promised."""


class ErrorCounts(Struct, frozen=True):
    """The sums from which an `Accuracy` is computed. Those of disjoint sets of calls can be added."""

    compared_calls: int = 0
    exact_calls: int = 0
    warm_calls: int = 0
    error_tokens: int = 0
    logged_read_tokens: int = 0
    predicted_read_tokens: int = 0
    prompt_tokens: int = 0

    def __add__(self, other: ErrorCounts) -> ErrorCounts:
        return ErrorCounts(*map(add, astuple(self), astuple(other)))

    def compute_accuracy(self) -> Accuracy:
        read_error = self.error_tokens / (self.logged_read_tokens or self.predicted_read_tokens or 1)
        is_poor = read_error > _MAX_READ_ERROR and self.error_tokens > _TOLERANCE * self.prompt_tokens
        return Accuracy(self.compared_calls, self.exact_calls, round(read_error, 4), self.warm_calls, is_poor)


def measure_accuracy(replay: Replay, call_indexes: Sequence[int] | pl.Series | None = None) -> Accuracy:
    """Return the accuracy of `replay` on `call_indexes`, by default on all calls."""
    return count_errors(replay, call_indexes).compute_accuracy()


def count_errors(replay: Replay, call_indexes: Sequence[int] | pl.Series | None = None) -> ErrorCounts:
    """Return the errors of `replay` on `call_indexes`. A read that was copied from the log is not a prediction."""
    columns = replay.call_counts["read", "forced_read_tokens", "prompt_tokens"]
    rows = replay.calls.frame["has_usage", "evidence", "detail_id"].hstack(
        [*columns, replay.calls.frame["read"].alias("logged"), replay.preexisting_tokens.alias("preexisting_tokens")]
    )
    indexes = replay.calls.frame["call_index"] if call_indexes is None else pl.Series(call_indexes, dtype=pl.UInt32)
    slices = (rows[indexes.slice(start, _SLICE_ROW_COUNT)] for start in range(0, len(indexes), _SLICE_ROW_COUNT))
    return sum((_count_row_errors(replay, part) for part in slices), ErrorCounts())


def _count_row_errors(replay: Replay, rows: pl.DataFrame) -> ErrorCounts:
    logged, predicted = pl.col("logged"), (pl.col("read") - pl.col("forced_read_tokens")).cast(pl.Int64)
    error, is_warm = (logged - predicted).abs(), (logged > predicted) & (pl.col("preexisting_tokens") > 0)
    is_comparable = pl.col("has_usage") & (pl.col("evidence") != Evidence.TRACE) & replay.map_is_predicted()
    is_compared = pl.col("is_compared")
    sums = rows.with_columns(is_compared=is_comparable & ~is_warm).select(
        compared_calls=is_compared.sum(),
        exact_calls=(is_compared & (error <= _TOLERANCE * logged)).sum(),
        warm_calls=(is_comparable & is_warm).sum(),
        error_tokens=error.filter(is_compared).sum(),
        logged_read_tokens=logged.filter(is_compared).sum(),
        predicted_read_tokens=predicted.filter(is_compared).sum(),
        prompt_tokens=pl.col("prompt_tokens").filter(is_compared).cast(pl.Int64).sum(),
    )
    return ErrorCounts(**sums.row(0, named=True))
