"""OpenRouter's charges by column: what `line_items.itemize_detail` gives for one call, for the usual calls of a table.

Every row of its logs has a charge of its own, so itemizing them one by one takes longer than reading them.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import sub
from typing import Any

import polars as pl

from cachebill.billing.cost import CostBreakdown
from cachebill.billing.line_items import CHARGE_TOLERANCE, PROVIDER_BILLED_BY_CHARGE, LineItem, ProviderCharge
from cachebill.billing.rating import RatedCalls
from cachebill.core.call import Detail
from cachebill.core.money import UNITS_PER_USD, to_cost

ADJUSTMENT = CostBreakdown[pl.Expr]._make(pl.col(f"adjustment_{name}") for name in CostBreakdown._fields)
"""The columns of `compute_adjustments` that hold `LineItem.adjustment`."""

_MAX_COST = 10 * UNITS_PER_USD
"""The product of two such costs fits in 128 bits."""


def compute_adjustments(calls: RatedCalls, rows: pl.DataFrame) -> pl.DataFrame | None:
    """Return those of `rows` that are priced, and billed by their charge alone; or None if there can be none.

    The result also has `row_index`, `reported`, `computed` and the columns of `ADJUSTMENT`.
    """
    if (
        all(endpoint.provider != PROVIDER_BILLED_BY_CHARGE for endpoint in calls.endpoints)
        or not rows["is_logged"].any()
    ):
        return None
    reported, total, max_cost = pl.col("reported"), pl.col("computed"), pl.lit(_MAX_COST, pl.Int128)
    costs = calls.get_token_costs()
    rows = (
        rows.with_row_index("row_index")
        .filter(
            calls.map_endpoints(lambda endpoint: endpoint.provider == PROVIDER_BILLED_BY_CHARGE, pl.Boolean),
            pl.col("is_logged") & pl.col("has_usage") & ((pl.col("read") == 0) | calls.has_read_rate()),
        )
        .with_columns(reported=calls.map_details(_get_only_charge, pl.Int128), computed=costs.total)
        .filter(reported >= 0, reported < max_cost, total > 0, total < max_cost, costs.without_caching < max_cost)
    )
    computed = rows.select(**costs._asdict())
    # As in `scale_to_charge`, the remainder of the divisions goes to the first of the largest parts.
    *parts, without_caching = (cost * rows["reported"] // rows["computed"] for cost in computed)
    largest, remainder = pl.DataFrame(parts).max_horizontal(), reduce(sub, parts, rows["reported"])
    for index, part in enumerate(parts):
        share = remainder * (part == largest).cast(pl.Int128)
        parts[index], remainder = part + share, remainder - share
    saving = calls.map_details(_get_saving, pl.Int128)
    charged = *map(pl.lit, parts), pl.coalesce(reported + saving, without_caching)
    return rows.with_columns(
        (charge - cost).alias(f"adjustment_{cost.name}") for charge, cost in zip(charged, computed, strict=True)
    )


def itemize_adjustments(
    calls: RatedCalls, rows: pl.DataFrame, keys: Mapping[str, pl.Expr]
) -> Iterator[tuple[tuple[Any, ...], LineItem]]:
    """Yield the values of `keys` and one item for each group and rate card of `rows`, from `compute_adjustments`."""
    is_different = (pl.col("reported") - pl.col("computed")).abs() > CHARGE_TOLERANCE
    sums = (
        rows.with_columns(**keys)
        .group_by(*keys, "rate_card_id")
        .agg(
            pl.len(),
            is_different.sum().alias("differing"),
            pl.sum("reported", "computed"),
            *map(pl.Expr.sum, ADJUSTMENT),
        )
    )
    for row in sums.iter_rows():
        card_id, count, differing_count, reported, computed, *costs = row[len(keys) :]
        charge = ProviderCharge(PROVIDER_BILLED_BY_CHARGE, reported, computed, count, differing_count)
        item = LineItem(
            calls.rate_cards[card_id], adjustment=CostBreakdown(*costs), adjusted_count=count, charge=charge
        )
        yield row[: len(keys)], item


def _get_only_charge(detail: Detail) -> int | None:
    """Return the charge in `detail`, or None if it has none or has other line items too."""
    if detail.charged_usd is None or detail.sub_requests or detail.units or detail.is_truncated:
        return None
    return to_cost(detail.charged_usd)


def _get_saving(detail: Detail) -> int | None:
    return None if detail.charged_saving_usd is None else to_cost(detail.charged_saving_usd)
