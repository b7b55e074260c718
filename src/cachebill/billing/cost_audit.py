"""A logger's own cost column against our price, with the likely reason for each difference."""

from collections.abc import Iterable, Iterator
from dataclasses import replace as replace_fields
from decimal import Decimal
from enum import StrEnum

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from cachebill.billing.cost import TokenRates, compute_token_costs
from cachebill.billing.ledger import Ledger
from cachebill.billing.rating import RatedCalls, assign_rates
from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS
from cachebill.core.money import DECIMAL_PLACES, UNITS_PER_USD, to_usd

_FLOAT_ERROR = UNITS_PER_USD // 10**9
_TIE_TOLERANCE = _FLOAT_ERROR // 1000
"""Known errors are compared as floats, so two that give the same cost may differ by rounding."""
_MIN_DECIMAL_PLACES = 2
_RATES: TokenRates[pl.Expr] = TokenRates._make(pl.col(f"{name}_rate") for name in TokenRates._fields)


class LoggerError(StrEnum):
    COUNTED_TWICE = "counted-twice"
    LONG_AS_SHORT = "long-as-short"
    MISSING_RATE = "missing-rate"
    MISSING_CACHE_RATE = "missing-cache-rate"
    MISSING_MULTIPLIER = "missing-multiplier"
    OTHER_RATES = "other-rates"


_NO_ERROR, _UNDECIDABLE = "none", "undecidable"
_REASON_TYPE = pl.Enum([_NO_ERROR, _UNDECIDABLE, *map(str, LoggerError)])


class CostDifference(Struct, frozen=True):
    reason: LoggerError
    calls: int
    usd: Decimal
    """The logged cost less our price."""
    models: tuple[str, ...]


class CostAudit(Struct, frozen=True):
    """Over the calls that both the log and we have a price for."""

    calls: int
    logged: Decimal
    computed: Decimal
    gap: Decimal
    differences: tuple[CostDifference, ...]
    """Largest first. They make up the gap, apart from the log's rounding."""


def sum_logged_costs(ledger: Ledger) -> pl.DataFrame | None:
    """Return the sums by reason and model for `audit_logged_costs`, or None if no call has a logged cost."""
    if "logged_cost" not in ledger.rows.columns or ledger.rows.is_empty():
        return None
    sums = pl.concat(map(_sum_by_reason, ledger.iter_slices())).filter(pl.col("reason") != _UNDECIDABLE)
    model = ledger.calls.map_endpoints(lambda endpoint: endpoint.model, pl.String)
    return sums.select("reason", "len", "logged", "cost", model=model)


def audit_logged_costs(partial_sums: Iterable[pl.DataFrame | None]) -> CostAudit | None:
    """Return the audit of each partition's `sum_logged_costs`, or None if no logged cost can be checked."""
    if not (frames := [frame for frame in partial_sums if frame is not None]):
        return None
    sums = pl.concat(frames).group_by("reason").agg(pl.sum("len", "logged", "cost"), pl.col("model").unique().sort())
    if sums.is_empty():
        return None
    differences = [
        CostDifference(LoggerError(reason), call_count, to_usd(logged - cost), tuple(models))
        for reason, call_count, logged, cost, models in sums.iter_rows()
        if reason != _NO_ERROR
    ]
    differences.sort(key=lambda difference: (-abs(difference.usd), difference.reason))
    call_count, logged, cost = sums.select(pl.col("len", "logged", "cost").sum()).row(0)
    return CostAudit(call_count, to_usd(logged), to_usd(cost), to_usd(logged - cost), tuple(differences))


def _sum_by_reason(ledger: Ledger) -> pl.DataFrame:
    rows = (
        ledger.rows.select(
            "time", "endpoint_id", "rate_period_id", "rate_card_id", *USAGE_COLUMNS, pl.col("^logged_.*$")
        )
        .with_columns(ledger.get_call_costs()["cost"], ledger.calls.get_rates().output.alias("output_rate"))
        .rename({"logged_cost": "logged"})
        .drop_nulls(["logged", "cost", "output_rate"])
        .with_columns(difference=(pl.col("logged") - pl.col("cost")).cast(pl.Float64))
    )
    reasons = pl.repeat(_NO_ERROR, rows.height, dtype=_REASON_TYPE, eager=True)
    if len(indexes := (rows["difference"].abs() > _FLOAT_ERROR).arg_true()):
        reasons = reasons.scatter(indexes, _classify_differences(replace_fields(ledger.calls, frame=rows[indexes])))
    return rows.with_columns(reason=reasons).group_by("reason", "endpoint_id").agg(pl.len(), pl.sum("logged", "cost"))


def _compute_standard_costs(calls: RatedCalls) -> pl.Series:
    """Return each call's token cost as a float, with no tier, region or long-context rate."""
    endpoints = [replace(endpoint, tier="", fast=False, region="") for endpoint in calls.endpoints]
    if endpoints != calls.endpoints:
        calls = assign_rates(replace_fields(calls, endpoints=endpoints), calls.catalog)
    rows = _attach_float_rates(calls.with_columns(calls.select_rate_card(PROMPT_TOKENS * 0)))
    return rows.select(compute_token_costs(_RATES, tuple(map(pl.col, USAGE_COLUMNS))).total).to_series()


def _attach_float_rates(calls: RatedCalls) -> pl.DataFrame:
    """Return the rows of `calls` with the columns of `_RATES`, and with those and the counts as floats."""
    rates = zip(calls.get_rates(dtype=pl.Float64), _RATES, strict=True)
    return calls.frame.with_columns(
        pl.col(USAGE_COLUMNS).cast(pl.Float64), *(rate.alias(column.meta.output_name()) for rate, column in rates)
    )


def _classify_differences(calls: RatedCalls) -> pl.Series:
    """Return the known error that comes closest to each logged cost, if it is within the log's rounding."""
    decimal_places = pl.col("logged_decimal_places").cast(pl.Int32)
    half_last_digit = 10.0 ** (DECIMAL_PLACES - decimal_places.clip(lower_bound=_MIN_DECIMAL_PLACES)) / 2
    tolerance = half_last_digit + _FLOAT_ERROR
    reasons, token_costs = zip(*_iter_known_errors(calls), strict=True)
    distances = [pl.col(f"distance_{index}") for index in range(len(reasons))]
    closest_reason = pl.coalesce(
        pl.when(distance <= pl.col("min_distance") + _TIE_TOLERANCE).then(pl.lit(str(reason), _REASON_TYPE))
        for reason, distance in zip(reasons, distances, strict=True)
    )
    is_missing = (pl.col("logged") == 0) & (
        (decimal_places < _MIN_DECIMAL_PLACES) | (-pl.col("difference") > tolerance)
    )
    return (
        _attach_float_rates(calls)
        .with_columns(logged_token_cost=pl.col("difference") + token_costs[0])
        .with_columns(
            (pl.col("logged_token_cost") - token_cost).abs().alias(distance.meta.output_name())
            for token_cost, distance in zip(token_costs, distances, strict=True)
        )
        .with_columns(min_distance=pl.min_horizontal(distances))
        .select(
            pl.when(is_missing)
            .then(pl.lit(LoggerError.MISSING_RATE.value, _REASON_TYPE))
            .when(pl.col("min_distance") <= tolerance)
            .then(closest_reason)
            .otherwise(pl.lit(LoggerError.OTHER_RATES.value, _REASON_TYPE))
        )
        .to_series()
    )


def _iter_known_errors(calls: RatedCalls) -> Iterator[tuple[str, pl.Expr]]:
    """Yield each error with the token cost that it would give, the likeliest first."""
    uncached, read, write_short, write_long, output = map(pl.col, USAGE_COLUMNS)
    write, zero = write_short + write_long, pl.lit(0.0)

    def compute_cost(*input_counts: pl.Expr) -> pl.Expr:
        return compute_token_costs(_RATES, (*input_counts, output)).total

    yield _NO_ERROR, compute_cost(uncached, read, write_short, write_long)
    yield LoggerError.LONG_AS_SHORT, compute_cost(uncached, read, write, zero)
    # The logger may know of a long TTL that its log does not state.
    yield _UNDECIDABLE, compute_cost(uncached, read, zero, write)
    for repeated in (read + write, read, write):
        yield LoggerError.COUNTED_TWICE, compute_cost(uncached + repeated, read, write_short, write_long)
        yield LoggerError.COUNTED_TWICE, compute_cost(uncached + repeated, read, write, zero)
    for writes_as_input, *writes in ((zero, write_short, write_long), (write, zero, zero), (zero, zero, zero)):
        for reads_as_input, reads in ((zero, read), (read, zero), (zero, zero)):
            input_count = uncached + writes_as_input + reads_as_input
            yield LoggerError.MISSING_CACHE_RATE, compute_cost(input_count, reads, *writes)
    yield LoggerError.MISSING_MULTIPLIER, pl.lit(_compute_standard_costs(calls))
