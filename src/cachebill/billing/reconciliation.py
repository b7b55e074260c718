"""Logs against the provider's usage export, by UTC day and model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, date
from decimal import Decimal
from typing import NamedTuple

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict, astuple

from cachebill.billing.bill import ZERO, Tokens
from cachebill.billing.cost import get_token_rates
from cachebill.billing.dimensions import get_model_family, resolve_dimension
from cachebill.billing.ledger import GroupKey, Ledger, merge_line_items
from cachebill.billing.line_items import LineItem, sum_usage_by_card
from cachebill.billing.summary import build_bill
from cachebill.core.call import Endpoint
from cachebill.core.formatting import format_count
from cachebill.core.money import to_usd
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError
from cachebill.rates.card import RateCard

_TOKEN_KINDS = ("uncached", "read", "write", "write", "output")
"""For the counts of `Usage`. A log that does not state the TTL has the same writes at another rate."""

type _TokensByRate = Counter[tuple[str, int]]
"""Token counts, by kind and by the rate that they paid."""


class Discrepancy(Struct, frozen=True, kw_only=True):
    export: Decimal
    logs: Decimal
    gap: Decimal
    """The export less the logs: the sum of the next three."""
    not_logged: Decimal
    """Tokens that the export has beyond those of the logs."""
    rates: Decimal
    """The same tokens at another price: a tier, TTL or context band, or the export's own cost."""
    unexplained: Decimal
    """Tokens that only the logs have, or that the two count as different kinds; and fees."""


class DailyDiscrepancy(Discrepancy, frozen=True, kw_only=True):
    day: date
    model: str
    export_tokens: Tokens
    logged_tokens: Tokens


class Reconciliation(Discrepancy, frozen=True, kw_only=True):
    days: tuple[DailyDiscrepancy, ...]
    notices: tuple[str, ...]


class _KindDifference(NamedTuple):
    surplus_tokens: int
    """The export's tokens less those of the logs."""
    surplus_cost: int
    """What the export paid for them, if it has more."""
    rate_cost: int
    """What it paid beyond the logs for the tokens that both have."""


def reconcile(logs: Partitions[Ledger], export: Ledger, export_skipped_rows: int) -> Reconciliation:
    """Return the discrepancies. Only calls to the export's provider, and within its days, are compared with it."""
    export_keys = _get_keys(export)
    days, models = export.rows.select(**export_keys)
    if "" in days or "" in models:
        raise CachebillError("--reconcile needs a day and a model on each row of the export; group it by model")
    providers = export.rows.select(_get_billing_provider(export)).to_series().unique().to_list()
    first_day, last_day = pl.lit(days.min()), pl.lit(days.max())

    def itemize_covered_calls(ledger: Ledger) -> tuple[dict[GroupKey, list[LineItem]], int]:
        keys = _get_keys(ledger)
        covered = ledger.filter(
            keys["day"].is_between(first_day, last_day) & _get_billing_provider(ledger).is_in(providers)
        )
        return covered.itemize_by(keys), ledger.rows.height - covered.rows.height

    partial_items, uncovered_counts = zip(*logs.collect(itemize_covered_calls), strict=True)
    logged_items, export_items = merge_line_items(partial_items), export.itemize_by(export_keys)
    reported_costs, catalog = _sum_reported_costs(export, export_keys), export.calls.catalog
    daily = []
    for key in sorted(logged_items | export_items):
        logged, exported = logged_items.get(key, []), export_items.get(key, [])
        daily.append(
            DailyDiscrepancy(
                **asdict(_explain_discrepancy(logged, exported, reported_costs.get(key))),
                day=date.fromisoformat(key[0]),
                model=key[1],
                export_tokens=build_bill(exported, catalog).tokens,
                logged_tokens=build_bill(logged, catalog).tokens,
            )
        )
    totals = {name: sum((getattr(day, name) for day in daily), ZERO) for name in Discrepancy.__struct_fields__}
    unpriced_models = {model for (_, model), items in export_items.items() if build_bill(items, catalog).calls.unpriced}
    uncovered_count, has_costs = sum(uncovered_counts), len(reported_costs) == len(export_items)
    notices = _describe_limits(uncovered_count, unpriced_models, export_skipped_rows, has_costs)
    return Reconciliation(**totals, days=tuple(daily), notices=tuple(notices))


def _get_keys(ledger: Ledger) -> dict[str, pl.Expr]:
    return {"day": resolve_dimension(ledger.calls, "day", UTC), "model": get_model_family(ledger.calls)}


def _get_billing_provider(ledger: Ledger) -> pl.Expr:
    """Return whose price list has each row's endpoint. For a call through a gateway, that is the model's vendor."""

    def get_provider(endpoint: Endpoint) -> str:
        card = ledger.calls.catalog.get_card(endpoint, 0, 0)
        return card.provider if isinstance(card, RateCard) else endpoint.provider

    return ledger.calls.map_endpoints(get_provider, pl.String)


def _sum_reported_costs(export: Ledger, keys: dict[str, pl.Expr]) -> dict[GroupKey, int]:
    """Return what the export says that each group cost, for the groups in which every row says so."""
    if "logged_cost" not in export.rows.columns:
        return {}
    rows = export.rows.select(**keys, cost="logged_cost").filter(~pl.col("cost").has_nulls().over(*keys))
    return {row[:-1]: row[-1] for row in rows.group_by(*keys).sum().iter_rows()}


def _explain_discrepancy(
    logged: Sequence[LineItem], exported: Sequence[LineItem], reported_cost: int | None
) -> Discrepancy:
    logged_tokens, export_tokens = _count_tokens_by_rate(logged), _count_tokens_by_rate(exported)
    *inputs, output = (
        _compare_kind(logged_tokens - export_tokens, export_tokens - logged_tokens, kind)
        for kind in dict.fromkeys(_TOKEN_KINDS)
    )
    # Input that is only counted as another kind is no missing call, and a missing call would have had input.
    not_logged = 0
    if (missing_tokens := sum(kind.surplus_tokens for kind in inputs)) > 0:
        surplus_tokens = sum(max(kind.surplus_tokens, 0) for kind in inputs)
        not_logged = _prorate_cost(sum(kind.surplus_cost for kind in inputs), missing_tokens, surplus_tokens)
        not_logged += output.surplus_cost
    logged_cost, list_cost = (sum(item.compute_costs().total for item in items) for items in (logged, exported))
    export_cost = list_cost if reported_cost is None else reported_cost
    rate_cost = sum(kind.rate_cost for kind in (*inputs, output)) + export_cost - list_cost
    gap = export_cost - logged_cost
    return Discrepancy(
        export=to_usd(export_cost),
        logs=to_usd(logged_cost),
        gap=to_usd(gap),
        not_logged=to_usd(not_logged),
        rates=to_usd(rate_cost),
        unexplained=to_usd(gap - not_logged - rate_cost),
    )


def _count_tokens_by_rate(items: Sequence[LineItem]) -> _TokensByRate:
    tokens: _TokensByRate = Counter()
    for card, usage in sum_usage_by_card(items).items():
        for kind, rate, token_count in zip(_TOKEN_KINDS, get_token_rates(card), astuple(usage), strict=False):
            tokens[kind, rate] += token_count
    return tokens


def _compare_kind(only_logged: _TokensByRate, only_exported: _TokensByRate, kind: str) -> _KindDifference:
    (logged_tokens, logged_cost), (export_tokens, export_cost) = (
        _sum_kind(tokens, kind) for tokens in (only_logged, only_exported)
    )
    matched = min(logged_tokens, export_tokens)
    return _KindDifference(
        surplus_tokens=export_tokens - logged_tokens,
        surplus_cost=_prorate_cost(export_cost, export_tokens - matched, export_tokens),
        rate_cost=_prorate_cost(export_cost, matched, export_tokens)
        - _prorate_cost(logged_cost, matched, logged_tokens),
    )


def _sum_kind(tokens: _TokensByRate, kind: str) -> tuple[int, int]:
    """Return the count and the cost of one kind of token."""
    counts_by_rate = {rate: count for (token_kind, rate), count in tokens.items() if token_kind == kind}
    return sum(counts_by_rate.values()), sum(rate * count for rate, count in counts_by_rate.items())


def _prorate_cost(cost: int, token_count: int, total_tokens: int) -> int:
    return cost * token_count // total_tokens if token_count else 0


def _describe_limits(
    uncovered_count: int, unpriced_models: set[str], skipped_rows: int, has_costs: bool
) -> Iterator[str]:
    if uncovered_count:
        calls = format_count(uncovered_count, "call")
        yield f"Not compared: {calls} to other providers, undated or outside the export's days."
    if unpriced_models:
        yield f"The export's rows for {', '.join(sorted(unpriced_models))} have no known price."
    if skipped_rows:
        yield f"The export's figures leave out {format_count(skipped_rows, 'row')} that could not be read."
    if not has_costs:
        yield "The export has tokens but no dollars, so both sides are at our rates."
