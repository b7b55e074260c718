"""Savings that depend on more than cost, and so stay outside the plan: off-peak hours, a cheaper model."""

from collections.abc import Iterator
from decimal import Decimal
from enum import StrEnum

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from cachebill.billing.ledger import Ledger
from cachebill.core.call import Endpoint
from cachebill.core.money import to_cost, to_usd
from cachebill.optimizer.costs import price_replay
from cachebill.optimizer.evaluator import PolicyEvaluator, WorkloadReplayer
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.card import RateCard
from cachebill.rates.names import normalize_to_family
from cachebill.replay.policies import Policy

MIN_DECISION_SAVING = Decimal("0.01")


class DecisionCode(StrEnum):
    """The values are part of the JSON output, and never change."""

    OFF_PEAK = "off-peak"
    CHEAPER_MODEL = "cheaper-model"
    COMPACT_WHEN_COLD = "compact-when-cold"


class Decision(Struct, frozen=True):
    code: DecisionCode
    summary: str
    call_savings: pl.DataFrame
    """`call_index` and `saving`, with `low` and `high` if the saving depends on an assumption."""

    @property
    def saving(self) -> Decimal:
        """In USD."""
        return round(to_usd(int(self.call_savings["saving"].sum())), 8)


def find_decisions(sample: PolicyEvaluator, workload: PolicyEvaluator, policy: Policy) -> Iterator[Decision]:
    """Yield the decisions that save money under `policy`. Each is priced on `sample` and scaled to `workload`."""
    sample_cost = sample.compute_cost(policy).total
    alternatives = [(DecisionCode.OFF_PEAK, "Run these calls outside peak hours.", _price_off_peak(sample, policy))]
    if endpoint := _find_cheaper_endpoint(sample):
        summary = f"Use {endpoint.model}, if the quality of its responses is sufficient."
        alternatives.append((DecisionCode.CHEAPER_MODEL, summary, _price_on_endpoint(sample, policy, endpoint)))
    for code, summary, cost in alternatives:
        if sample_cost - cost > sample.min_saving:
            saving = round((1 - cost / sample_cost) * workload.compute_cost(policy).total, 8)
            if saving >= MIN_DECISION_SAVING:
                call_saving = pl.lit(to_cost(saving) // len(workload.call_indexes), pl.Int128)
                yield Decision(code, summary, workload.call_index_column.to_frame().with_columns(saving=call_saving))


def _price_off_peak(evaluator: PolicyEvaluator, policy: Policy) -> Decimal:
    """Return the cost under `policy` if every dated call paid the off-peak rate, where there is one."""
    result = evaluator.get_replay(policy)
    if not any(isinstance(card, RateCard) and card.off_peak for card in result.rated_calls.rate_cards):
        return evaluator.compute_cost(policy).total
    groups = Ledger(result.rated_calls, result.predicted_usage, include_storage=False).itemize_by(
        {"is_dated": pl.col("time") > 0}
    )
    items = (
        replace(item, card=item.card.off_peak)
        if is_dated and isinstance(item.card, RateCard) and item.card.off_peak
        else item
        for (is_dated,), group in groups.items()
        for item in group
    )
    return to_usd(sum(item.compute_costs().total for item in items))


def _price_on_endpoint(evaluator: PolicyEvaluator, policy: Policy, endpoint: Endpoint) -> Decimal:
    result = WorkloadReplayer(
        evaluator.calls, pl.Series(evaluator.call_indexes, dtype=pl.UInt32), endpoint
    ).replay_policy(policy)
    return to_usd(int(price_replay(result).sum()))


def _find_cheaper_endpoint(evaluator: PolicyEvaluator) -> Endpoint | None:
    """Return the most expensive current model that is cheaper, from the same provider and with the same mechanism."""
    workload, catalog = evaluator.workload, evaluator.calls.catalog
    time = evaluator.calls.get_column("time")[evaluator.call_indexes[0]]
    candidates = [
        (card.input + card.output, endpoint)
        for endpoint in catalog.list_main_endpoints()
        if isinstance(card := catalog.get_card(endpoint, time, 0), RateCard)
        and card.provider == evaluator.rate_card.provider
        and card.input < evaluator.rate_card.input
        and normalize_to_family(endpoint.model) != normalize_to_family(workload.endpoint.model)
        and type(get_cache_model(catalog.get_cache_rules(endpoint, time))) is type(workload.cache_model)
    ]
    return max(candidates)[1] if candidates else None
