"""Line items: what a bill is the sum of. A call is one, and its sub-requests, fees and charge are more."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import add

from msgspec import Struct
from msgspec.structs import astuple, replace

from cachebill.billing.cost import (
    NO_COST,
    CostBreakdown,
    compute_token_costs,
    compute_unit_costs,
    get_token_rates,
    scale_to_charge,
)
from cachebill.core.call import Call, Detail, Endpoint
from cachebill.core.money import UNITS_PER_USD, to_cost
from cachebill.core.usage import Usage
from cachebill.rates.card import RateCard, Unpriced
from cachebill.rates.catalog import Catalog
from cachebill.rates.schedule import Card

PROVIDER_BILLED_BY_CHARGE = "openrouter"
"""Its price follows the upstream host that served the call, which no catalog can know."""

CHARGE_TOLERANCE = UNITS_PER_USD // 10**9
_MAX_CHARGE_ERROR_RATIO = 100
_NO_USAGE = Usage()


class ProviderCharge(Struct, frozen=True, gc=False):
    """What a provider says that it charged for some calls, and our price for them."""

    provider: str
    reported: int
    computed: int
    call_count: int
    differing_count: int


class LineItem(Struct, frozen=True, gc=False):
    """Quantities on one rate card."""

    card: Card
    usage: Usage = _NO_USAGE
    call_count: int = 0
    units: tuple[tuple[str, int], ...] = ()
    """Searches, storage and media tokens."""
    adjustment: CostBreakdown[int] | None = None
    """What the calls cost beyond the card's price, where the provider's charge is the bill."""
    adjusted_count: int = 0
    """The number of those calls."""
    charge: ProviderCharge | None = None
    omission: str = ""
    """Billed work whose quantity is unknown."""
    endpoint: Endpoint | None = None
    """That of a sub-request, which may be to another model than its call."""

    def compute_costs(self) -> CostBreakdown[int]:
        """Return the costs of this item. An unpriced card gives none."""
        costs = NO_COST
        if isinstance(self.card, RateCard):
            if self.call_count or self.usage is not _NO_USAGE:
                costs = compute_token_costs(get_token_rates(self.card), astuple(self.usage), self.call_count)
            if self.units:
                costs = costs.add(compute_unit_costs(self.card, dict(self.units)))
        return costs.add(self.adjustment) if self.adjustment else costs


def validate_card(card: Card, *, has_reads: bool, has_usage: bool = True) -> Card:
    """Return `card`, or the reason why it cannot price a call."""
    if not has_usage:
        return Unpriced(card.model, "no usage in the log")
    if has_reads and isinstance(card, RateCard) and card.read is None:
        return Unpriced(card.model, "cache reads on a model with no cache read rate")
    return card


def sum_usage_by_card(items: Iterable[LineItem]) -> dict[RateCard, Usage]:
    """Return the calls' own tokens on each priced card, without those of sub-requests."""
    usage_by_card: dict[RateCard, Usage] = {}
    for item in items:
        if item.call_count and isinstance(card := item.card, RateCard):
            usage_by_card[card] = Usage(*map(add, astuple(usage_by_card.get(card, _NO_USAGE)), astuple(item.usage)))
    return usage_by_card


def sum_line_items(items: Iterable[LineItem]) -> list[LineItem]:
    """Return items with the same bill as `items`, in which those that differ only in their quantities are summed."""
    groups: dict[object, list[LineItem]] = defaultdict(list)
    for item in items:
        units = tuple(dict(item.units))
        is_linear = not (units and any(unit.startswith("cache_") for unit in units))  # See `compute_unit_costs`.
        kind = item.card, item.endpoint, item.omission, item.charge and item.charge.provider, item.adjustment is None
        groups[(kind, units) if is_linear else len(groups)].append(item)
    return [_sum_group(group) if len(group) > 1 else group[0] for group in groups.values()]


def _sum_group(items: Sequence[LineItem]) -> LineItem:
    first = items[0]
    unit_counts = _sum_rows([count for _, count in item.units] for item in items)
    charge_sums = _sum_rows(astuple(item.charge)[1:] for item in items if item.charge)
    adjustment_sums = _sum_rows(item.adjustment for item in items if item.adjustment)
    return replace(
        first,
        usage=Usage(*_sum_rows(astuple(item.usage) for item in items)),
        call_count=sum(item.call_count for item in items),
        units=tuple((unit, count) for (unit, _), count in zip(first.units, unit_counts, strict=True)),
        adjustment=CostBreakdown._make(adjustment_sums) if first.adjustment else None,
        adjusted_count=sum(item.adjusted_count for item in items),
        charge=first.charge and ProviderCharge(first.charge.provider, *charge_sums),
    )


def _sum_rows(rows: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip(*rows, strict=True)))


def itemize_call(call: Call, catalog: Catalog) -> list[LineItem]:
    """Return all the line items of `call`, its own tokens first."""
    card = catalog.get_card(call.endpoint, call.time, call.usage.prompt)
    call_item = LineItem(validate_card(card, has_reads=call.usage.read > 0, has_usage=call.has_usage), call.usage, 1)
    if call.detail is None:
        return [call_item]
    return [call_item, *itemize_detail(call_item, call.detail, call.endpoint, call.time, catalog)]


def compute_call_cost(call: Call, catalog: Catalog) -> int:
    """Return the cost of all the priced line items of `call`."""
    return sum(item.compute_costs().total for item in itemize_call(call, catalog))


def has_line_items(detail: Detail) -> bool:
    """Return whether `itemize_detail` has anything to yield for `detail`."""
    return bool(detail.sub_requests or detail.units or detail.is_truncated) or detail.charged_usd is not None


def itemize_detail(
    call_item: LineItem, detail: Detail, endpoint: Endpoint, time: float, catalog: Catalog, *, use_charge: bool = True
) -> Iterator[LineItem]:
    """Yield what a call is billed beside `call_item`, its own tokens."""
    card = call_item.card
    for sub_request in detail.sub_requests:
        usage = sub_request.usage
        sub_request_card = validate_card(
            catalog.get_card(sub_request.endpoint, time, usage.prompt), has_reads=usage.read > 0
        )
        yield LineItem(sub_request_card, usage, endpoint=sub_request.endpoint)
    if detail.is_truncated:
        yield LineItem(card, omission="output after a stream was truncated")
    if not use_charge or detail.charged_usd is None:
        if detail.units:
            yield LineItem(card, units=detail.units)
        return
    reported, computed = to_cost(detail.charged_usd), LineItem(card, call_item.usage, 1, detail.units).compute_costs()
    charge = adjustment = None
    if isinstance(card, RateCard):
        is_different = abs(reported - computed.total) > CHARGE_TOLERANCE
        charge = ProviderCharge(endpoint.provider or card.provider, reported, computed.total, 1, int(is_different))
    if endpoint.provider == PROVIDER_BILLED_BY_CHARGE:
        charged = scale_to_charge(computed, reported)
        if detail.charged_saving_usd is not None:
            charged = charged._replace(without_caching=reported + to_cost(detail.charged_saving_usd))
        adjustment = charged.subtract(computed)
    is_disputed = charge and not adjustment and abs(reported - computed.total) * _MAX_CHARGE_ERROR_RATIO > reported
    omission = "the difference, over 1%, from the provider's own charge" if is_disputed else ""
    yield LineItem(
        card,
        units=detail.units,
        adjustment=adjustment,
        adjusted_count=int(bool(adjustment)),
        charge=charge,
        omission=omission,
    )
