"""A `Bill` from line items."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from msgspec.structs import replace

from cachebill.billing.bill import Bill, CallCounts, Charges, Cost, Fee, Omission, Tokens, Writes
from cachebill.billing.cost import NO_COST, get_token_rates, is_fee
from cachebill.billing.line_items import PROVIDER_BILLED_BY_CHARGE, LineItem, ProviderCharge
from cachebill.core.formatting import format_count, format_usd
from cachebill.core.money import to_usd
from cachebill.rates.card import STORAGE, RateCard, Unpriced
from cachebill.rates.catalog import Catalog

_TIER_REMEDY = " Give it with --rates, or pass --map ignore=COLUMN if that column of a table is not a service tier."
_STORAGE_NOTICE = "Each explicit cache pays for storage from its first use to its last, and for at least an hour."


def build_bill(items: Sequence[LineItem], catalog: Catalog) -> Bill:
    """Return the sum of `items`, with notices of what it assumes and leaves out."""
    costs = NO_COST
    uncached = read = write = output = call_count = 0
    writes: dict[str, tuple[int, int]] = {}
    priced_items: list[tuple[RateCard, LineItem]] = []
    has_only_tokens = True
    for item in items:
        card, usage, item_costs = item.card, item.usage, item.compute_costs()
        costs = item_costs if costs is NO_COST else costs.add(item_costs)
        uncached, read, write = uncached + usage.uncached, read + usage.read, write + usage.write
        output, call_count = output + usage.output, call_count + item.call_count
        if not isinstance(card, RateCard):
            has_only_tokens = False
            continue
        if card.omission or item.omission or item.units or item.charge:
            has_only_tokens = False
        priced_items.append((card, item))
        if usage.write_short or item_costs.write_short:
            _add_writes(writes, card.ttl_names[0], usage.write_short, item_costs.write_short)
        if usage.write_long or item_costs.write_long:
            _add_writes(writes, card.ttl_names[1], usage.write_long, item_costs.write_long)
    write_cost, total = costs.write_short + costs.write_long, costs.total
    bill = Bill(
        calls=CallCounts(call_count, 0),
        tokens=Tokens(uncached, read, write, output),
        cost=Cost(*map(to_usd, (costs.uncached, costs.read, write_cost, costs.output, costs.other, total))),
        without_caching=to_usd(costs.without_caching),
        saved=to_usd(costs.without_caching - total),
        writes=_list_writes(writes),
        headline_discount=_compute_headline_discount(priced_items),
        rates_checked=catalog.checked_date,
        notices=_describe_cards(priced_items),
    )
    return bill if has_only_tokens else _add_fees_and_omissions(bill, items, priced_items)


def _add_fees_and_omissions(
    bill: Bill, items: Sequence[LineItem], priced_items: Sequence[tuple[RateCard, LineItem]]
) -> Bill:
    """Return `bill` with its fees, the providers' own charges, and what it leaves out."""
    unpriced_counts, charged_counts = _count_unpriced_calls(items)
    unpriced_count = sum(unpriced_counts.values())
    omissions, fees, charges = _list_omissions(items, unpriced_counts), _sum_fees(priced_items), _sum_charges(items)
    gaps = tuple(map(_describe_omission, omissions))
    return replace(
        bill,
        calls=CallCounts(bill.calls.priced - unpriced_count, unpriced_count),
        complete=not omissions,
        gaps=gaps,
        notices=(*gaps, *_describe_totals(charged_counts, charges, fees), *bill.notices),
        fees=fees,
        omissions=omissions,
        charges=charges,
    )


def _add_writes(writes: dict[str, tuple[int, int]], ttl_name: str, token_count: int, cost: int) -> None:
    previous_count, previous_cost = writes.get(ttl_name, (0, 0))
    writes[ttl_name] = previous_count + token_count, previous_cost + cost


def _list_writes(writes: dict[str, tuple[int, int]]) -> tuple[Writes, ...]:
    """Return a line for each TTL, those in minutes first."""
    ttl_names = sorted(writes, key=lambda name: (name[-1:] != "m", len(name), name)) if len(writes) > 1 else writes
    return tuple([Writes(name, writes[name][0], to_usd(writes[name][1])) for name in ttl_names])


def _count_unpriced_calls(items: Sequence[LineItem]) -> tuple[dict[Unpriced, int], dict[str, int]]:
    """Return the calls that have no price, by reason; and by model, those whose only price is the provider's charge."""
    unpriced_counts: dict[Unpriced, int] = {}
    charged_counts: dict[str, int] = {}
    sub_request_cards = set()
    for item in items:
        if isinstance(card := item.card, Unpriced):
            unpriced_counts[card] = unpriced_counts.get(card, 0) + item.call_count - item.adjusted_count
            if item.adjusted_count:
                charged_counts[card.model] = charged_counts.get(card.model, 0) + item.adjusted_count
            if item.endpoint:
                sub_request_cards.add(card)
    call_counts = {card: count for card, count in unpriced_counts.items() if count or card in sub_request_cards}
    return call_counts, charged_counts


def _list_omissions(items: Sequence[LineItem], unpriced_counts: dict[Unpriced, int]) -> tuple[Omission, ...]:
    omissions = {Omission(card.model, card.reason, call_count) for card, call_count in unpriced_counts.items()}
    unrated_fees: dict[tuple[str, str], int] = defaultdict(int)
    for item in items:
        for reason in filter(None, (item.omission, item.card.omission if isinstance(item.card, RateCard) else "")):
            omissions.add(Omission(item.card.model, reason, 0))
        if item.units and isinstance(item.card, RateCard) and not item.adjustment:
            for unit, count in item.units:
                if is_fee(unit) and unit not in dict(item.card.unit_rates):
                    unrated_fees[item.card.model, unit.replace("_", " ")] += count
    omissions.update(
        Omission(model, f"no rate for its {unit} ({count:,})", 0) for (model, unit), count in unrated_fees.items()
    )
    return tuple(sorted(omissions, key=lambda omission: (-omission.calls, omission.model, omission.reason)))


def _sum_fees(priced_items: Sequence[tuple[RateCard, LineItem]]) -> tuple[Fee, ...]:
    fees: dict[str, Fee] = {}
    for card, item in priced_items:
        for unit, count in item.units:
            if is_fee(unit) and (rate := dict(card.unit_rates).get(unit)) is not None:
                previous = fees.get(unit, Fee(unit, 0, Decimal(0)))
                fees[unit] = Fee(unit, previous.count + count, previous.usd + count * rate)
    return tuple(fees[unit] for unit in sorted(fees))


def _sum_charges(items: Sequence[LineItem]) -> tuple[Charges, ...]:
    by_provider: dict[str, list[ProviderCharge]] = defaultdict(list)
    for item in items:
        if item.charge:
            by_provider[item.charge.provider].append(item.charge)
    return tuple(
        Charges(
            provider=provider,
            calls=sum(charge.call_count for charge in charges),
            differing=sum(charge.differing_count for charge in charges),
            charged=to_usd(sum(charge.reported for charge in charges)),
            computed=to_usd(sum(charge.computed for charge in charges)),
        )
        for provider, charges in sorted(by_provider.items())
    )


def _compute_headline_discount(priced_items: Sequence[tuple[RateCard, LineItem]]) -> Decimal | None:
    """Return the advertised discount on a cache read, weighted by the value of each card's input."""
    input_cost = read_cost = 0
    for card, item in priced_items:
        if card.read is not None:
            rates, prompt_tokens = get_token_rates(card), item.usage.prompt
            input_cost += rates.uncached * prompt_tokens
            read_cost += rates.read * prompt_tokens
    return 1 - Decimal(read_cost) / input_cost if input_cost else None


def _describe_omission(omission: Omission) -> str:
    subject = f"{format_count(omission.calls, 'call')} to" if omission.calls else "some work by"
    if not omission.model:
        return f"The total leaves out {subject} an unnamed model. Name it with --model."
    remedy = _TIER_REMEDY if omission.reason.endswith(" processing") else ""
    return f"The total leaves out {subject} {omission.model}: {omission.reason}.{remedy}"


def _describe_totals(charged_counts: dict[str, int], charges: Sequence[Charges], fees: Sequence[Fee]) -> Iterator[str]:
    if charged_counts:
        calls, models = format_count(sum(charged_counts.values()), "call"), ", ".join(sorted(charged_counts))
        yield f"For {calls} to {models}, only the logged charge is known, not what caching saved."
    for charge in charges:
        if charge.differing:
            basis = "its charge" if charge.provider == PROVIDER_BILLED_BY_CHARGE else "our price"
            yield (
                f"{charge.provider} charged {format_usd(charge.charged)} "
                f"for {format_count(charge.calls, 'call')} that we price at "
                f"{format_usd(charge.computed)}; {charge.differing:,} of them differ. The bill uses {basis}."
            )
    if any(fee.unit == STORAGE for fee in fees):
        yield _STORAGE_NOTICE


def _describe_cards(priced_items: Sequence[tuple[RateCard, LineItem]]) -> tuple[str, ...]:
    """Return each notice of the cards once, with all the model names that were priced as another in one paragraph."""
    notices: set[str] = set()
    alias_notices = set()
    for card, item in priced_items:
        notices.update(card.notices)
        if card.alias_notice:
            alias_notices.add(card.alias_notice)
        if item.usage.write_long and card.long_write_warning:
            notices.add(card.long_write_warning)
    if not alias_notices:
        return tuple(sorted(notices))
    return *sorted(notices - alias_notices), " ".join(sorted(alias_notices))
