"""The bill of a table of usage, logged or predicted: whole, by group or by call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any, Self

import polars as pl

from cachebill.billing.bill import Bill
from cachebill.billing.charges import ADJUSTMENT, compute_adjustments, itemize_adjustments
from cachebill.billing.cost import CostBreakdown
from cachebill.billing.line_items import LineItem, has_line_items, itemize_detail, sum_line_items, validate_card
from cachebill.billing.rating import RatedCalls
from cachebill.billing.summary import build_bill
from cachebill.core.calls import USAGE_COLUMNS
from cachebill.core.usage import Usage
from cachebill.rates.card import STORAGE

type GroupKey = tuple[Any, ...]

_SECONDS_PER_HOUR = 3600
_SLICE_ROW_COUNT = 2**17


class Ledger:
    """Rows of usage, and a side table of their sub-requests, fees and charges.

    Both have the columns of `calls`, so one expression filters or groups them. A sub-request has its own `endpoint_id`.
    """

    def __init__(self, calls: RatedCalls, usage: pl.DataFrame | None = None, *, include_storage: bool = True) -> None:
        """`usage` replaces the logged usage, and has `call_index` and the five counts of `Usage`.

        It may also have `has_usage` (default true), `is_ping`, and `is_logged`, which marks rows whose counts are the
        logged ones, so that the provider's own charge still applies.
        """
        self.calls = calls
        self.rows = calls.frame.with_columns(is_logged=True) if usage is None else _attach_calls(calls, usage)
        self._adjustments = compute_adjustments(calls, self.rows)
        indexed_items = list(self._itemize_details())
        if include_storage:
            indexed_items += self._itemize_storage()
        self._side_items = [item for _, item in indexed_items]
        endpoint_ids = {endpoint: endpoint_id for endpoint_id, endpoint in enumerate(calls.endpoints)}
        sub_request_ids = [item.endpoint and endpoint_ids.get(item.endpoint) for item in self._side_items]
        self._side_rows = (
            self.rows[pl.Series([row_index for row_index, _ in indexed_items], dtype=pl.UInt32)]
            .with_columns(endpoint_id=pl.coalesce(pl.Series(sub_request_ids, dtype=pl.UInt32), "endpoint_id"))
            .with_row_index("item_index")
        )

    def filter(self, predicate: pl.Expr) -> Self:
        """Return the ledger of the rows that match `predicate`."""
        return self._select_rows(self.rows.filter(predicate), predicate)

    def iter_slices(self) -> Iterator[Self]:
        """Yield ledgers of consecutive logged calls, few enough that work on all their columns takes little memory."""
        for rows in self.rows.iter_slices(_SLICE_ROW_COUNT):
            call_indexes = rows["call_index"]
            yield self._select_rows(rows, pl.col("call_index").is_between(call_indexes[0], call_indexes[-1]))

    def compute_bill(self) -> Bill:
        """Return the bill of all rows."""
        return build_bill(self.itemize_by({}).get((), []), self.calls.catalog)

    def itemize_by(self, keys: Mapping[str, pl.Expr]) -> dict[GroupKey, list[LineItem]]:
        """Return the line items of each group: one sum for each rate card, then the sums of the side table."""
        key_columns = {f"key_{index}": expression for index, expression in enumerate(keys.values())}
        sums = (
            self.rows.lazy()
            .with_columns(**key_columns, has_reads=pl.col("read") > 0)
            .group_by(*key_columns, "rate_card_id", "has_reads", "has_usage")
            .agg(pl.len(), pl.col(USAGE_COLUMNS).sum())
            .collect()
        )
        groups: dict[GroupKey, list[LineItem]] = defaultdict(list)
        for row in sums.iter_rows():
            card_id, has_reads, has_usage, call_count, *counts = row[len(keys) :]
            card = validate_card(self.calls.rate_cards[card_id], has_reads=has_reads, has_usage=has_usage)
            groups[row[: len(keys)]].append(LineItem(card, Usage(*counts), call_count))
        if self._adjustments is not None:
            for group_key, item in itemize_adjustments(self.calls, self._adjustments, key_columns):
                groups[group_key].append(item)
        side_items: dict[GroupKey, list[LineItem]] = defaultdict(list)
        for item_index, *key in self._side_rows.select("item_index", **key_columns).iter_rows():
            side_items[tuple(key)].append(self._side_items[item_index])
        for group_key, items in side_items.items():
            groups[group_key] += sum_line_items(items)
        return {key: groups[key] for key in sorted(groups)}

    def get_call_costs(self) -> pl.DataFrame:
        """Return `call_index`, `cost` and `cost_without_caching` for each call, with its pings, sub-requests and fees.

        The costs are null for a call of which no part has a price.
        """
        is_priced = pl.col("has_usage") & ((pl.col("read") == 0) | self.calls.has_read_rate())
        token_costs = self.calls.get_token_costs()
        costs = self.rows.select(
            "call_index",
            cost=pl.when(is_priced).then(token_costs.total),
            cost_without_caching=pl.when(is_priced).then(token_costs.without_caching),
        )
        if self._adjustments is not None:
            adjustments = self._adjustments.select(
                "call_index", cost=ADJUSTMENT.total, cost_without_caching=ADJUSTMENT.without_caching
            )
            costs = pl.concat([costs, adjustments])
        side_costs = [
            (call_index, item_costs.total, item_costs.without_caching)
            for call_index, item_costs in self._iter_side_costs()
            if any(item_costs)
        ]
        if not side_costs and (costs["call_index"].cast(pl.Int64).diff() > 0).all():
            return costs
        cost_columns = pl.col("cost", "cost_without_caching")
        return (
            pl.concat([costs, pl.DataFrame(side_costs, schema=costs.schema, orient="row")])
            .group_by("call_index")
            .agg(pl.when(pl.col("cost").count() > 0).then(cost_columns.sum()))
            .sort("call_index")
        )

    def _select_rows(self, rows: pl.DataFrame, predicate: pl.Expr) -> Self:
        """Return the ledger of `rows`, which are those that match `predicate`."""
        ledger = copy(self)
        ledger.rows, ledger._side_rows = rows, self._side_rows.filter(predicate)
        ledger._adjustments = None if self._adjustments is None else self._adjustments.filter(predicate)
        return ledger

    def _iter_side_costs(self) -> Iterator[tuple[int, CostBreakdown[int]]]:
        for call_index, item_index in self._side_rows.select("call_index", "item_index").iter_rows():
            yield call_index, self._side_items[item_index].compute_costs()

    def _itemize_details(self) -> Iterator[tuple[int, LineItem]]:
        """Yield the side items of each row that is not in `_adjustments`, with the row's position."""
        calls = self.calls
        if not any(map(has_line_items, calls.details)):
            return
        rows = self.rows.with_row_index("row_index").filter(calls.map_details(has_line_items, pl.Boolean))
        if self._adjustments is not None:
            rows = rows.join(self._adjustments, "row_index", "anti", maintain_order="left")
        columns = "row_index", "detail_id", "endpoint_id", "time", "rate_card_id", "has_usage", "is_logged"
        for row in rows.select(*columns, *USAGE_COLUMNS).iter_rows():
            row_index, detail_id, endpoint_id, time, card_id, has_usage, is_logged, *counts = row
            usage, detail, endpoint = Usage(*counts), calls.details[detail_id], calls.endpoints[endpoint_id]
            card = validate_card(calls.rate_cards[card_id], has_reads=usage.read > 0, has_usage=has_usage)
            own_item = LineItem(card, usage, 1)
            for item in itemize_detail(own_item, detail, endpoint, time, calls.catalog, use_charge=is_logged):
                yield row_index, item

    def _itemize_storage(self) -> Iterator[tuple[int, LineItem]]:
        """Yield the storage of explicit caches, which no response shows. Each call pays for the time since the last."""
        if not any(detail.explicit_cache for detail in self.calls.details):
            return
        cache_name = self.calls.map_details(lambda detail: detail.explicit_cache or None, pl.String)
        elapsed_hours = (pl.col("time") - pl.col("time").min()) / _SECONDS_PER_HOUR
        token_hours = (pl.col("read").max() * elapsed_hours.clip(lower_bound=1)).round().cast(pl.Int64)
        uses = (
            self.rows.select("time", "read", "rate_card_id", cache_name=cache_name)
            .with_row_index("row_index")
            .drop_nulls("cache_name")
            .with_columns(token_hours=(token_hours - token_hours.shift(fill_value=0)).over("cache_name"))
            .filter(pl.col("token_hours") > 0)
        )
        for row_index, card_id, count in uses.select("row_index", "rate_card_id", "token_hours").iter_rows():
            yield row_index, LineItem(self.calls.rate_cards[card_id], units=((STORAGE, count),))


def merge_line_items(parts: Iterable[Mapping[GroupKey, list[LineItem]]]) -> dict[GroupKey, list[LineItem]]:
    """Return the items of each group in all of `parts`, in the order of the keys."""
    groups: dict[GroupKey, list[LineItem]] = defaultdict(list)
    for part in parts:
        for key, items in part.items():
            groups[key] += items
    return {key: groups[key] for key in sorted(groups)}


def _attach_calls(calls: RatedCalls, usage: pl.DataFrame) -> pl.DataFrame:
    """Return the row of `calls` for each row of `usage`, with the counts of `usage` and the rate card for them."""
    defaults = {"has_usage": True, "is_logged": False, "is_ping": False}
    flags = [usage[name] if name in usage.columns else pl.lit(value).alias(name) for name, value in defaults.items()]
    rows = calls.frame[usage["call_index"]].with_columns(*usage.select(pl.col(USAGE_COLUMNS).cast(pl.Int64)), *flags)
    return rows.with_columns(calls.select_rate_card(), detail_id=pl.when(~pl.col("is_ping")).then("detail_id"))
