"""Whether the checked calls, or each group of them, meet the limits."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict, replace

from cachebill.api.bill import Group, build_groups
from cachebill.api.check_config import CheckConfig, Limit, LimitName
from cachebill.api.dataset import PartitionedDataset
from cachebill.api.groups import WasteGroup, build_waste_groups
from cachebill.billing.bill import Bill
from cachebill.core.formatting import format_count
from cachebill.core.partitions import Partitions

DEFAULT_MIN_CALLS = 10
"""With fewer calls, one cold start moves a hit rate by more than 10 points."""


class LimitResult(Struct, frozen=True):
    """The field names are JSON keys, which `docs/check.md` describes."""

    limit: LimitName
    bound: Decimal
    is_share: bool
    value: Decimal | None
    complete: bool
    broken: bool
    passed: bool
    baseline: Decimal | None = None
    """For `max-hit-rate-drop`, the hit rate of the baseline period."""
    skipped: str | None = None
    """Why the limit was not applied."""


class CheckedGroup(WasteGroup, frozen=True, kw_only=True):
    limits: tuple[LimitResult, ...]
    passed: bool


def check_groups(
    dataset: PartitionedDataset,
    misses: Partitions[pl.DataFrame],
    baseline: PartitionedDataset | None,
    config: CheckConfig,
) -> Iterator[CheckedGroup]:
    """Yield each group of `config.by` with its limits. `misses` are those that count toward `max-waste`."""
    baseline_groups = build_groups(baseline, config.by) if baseline else ()
    baselines = {tuple(group.key.values()): group for group in baseline_groups}
    is_log_complete = not dataset.log.gaps and dataset.log.skipped == dataset.log.failed
    for group in build_waste_groups(dataset, config.by, misses):
        group = replace(group, complete=group.complete and is_log_complete)
        limits = evaluate_limits(group, group.waste, baselines.get(tuple(group.key.values())), config)
        yield CheckedGroup(**asdict(group), limits=limits, passed=all(limit.passed for limit in limits))


def evaluate_limits(
    bill: Bill | Group, waste: Decimal, baseline: Bill | Group | None, config: CheckConfig
) -> tuple[LimitResult, ...]:
    """Return whether `bill` meets each limit. `baseline` is None if the baseline period has no call."""
    return tuple(_evaluate_limit(limit, bill, waste, baseline, config) for limit in config.limits.values())


def iter_all_limits(limits: Sequence[LimitResult], groups: Sequence[CheckedGroup]) -> Iterator[LimitResult]:
    yield from limits
    for group in groups:
        yield from group.limits


def _evaluate_limit(
    limit: Limit, bill: Bill | Group, waste: Decimal, baseline: Bill | Group | None, config: CheckConfig
) -> LimitResult:
    # A ratio is valid for a sample of the calls, while a sum needs all of them.
    is_complete, baseline_rate = True, None
    if limit.name is LimitName.MIN_HIT_RATE:
        value = _compute_hit_rate(bill)
        is_violated = value is not None and value < limit.bound
    elif limit.name is LimitName.MAX_HIT_RATE_DROP:
        rate, baseline_rate = _compute_hit_rate(bill), _compute_hit_rate(baseline) if baseline else None
        value = None if rate is None or baseline_rate is None else baseline_rate - rate
        is_violated = value is not None and value > 0 and value >= limit.bound
    else:
        amount, is_complete = bill.cost.total if limit.name is LimitName.MAX_COST else waste, bill.complete
        value = _compute_ratio(amount, bill.cost.total) if limit.is_fraction else amount
        value = value if bill.calls.priced or bill.cost.total else None
        is_violated = value is not None and value > limit.bound
    skipped = _find_skip_reason(limit, bill, waste, baseline, config)
    has_passed = bool(skipped) or (value is not None and not is_violated and (is_complete or config.allow_incomplete))
    is_broken = is_violated and not skipped
    return LimitResult(
        limit.name, limit.bound, limit.is_fraction, value, is_complete, is_broken, has_passed, baseline_rate, skipped
    )


def _find_skip_reason(
    limit: Limit, bill: Bill | Group, waste: Decimal, baseline: Bill | Group | None, config: CheckConfig
) -> str | None:
    """Return why a ratio would be noise. A dollar limit always applies."""
    min_calls = DEFAULT_MIN_CALLS if config.min_calls is None else config.min_calls
    is_drop = limit.name is LimitName.MAX_HIT_RATE_DROP
    if is_drop and not (baseline and baseline.tokens.prompt):
        return "the baseline period has no call with usage"
    if is_drop and baseline and baseline.calls.total < min_calls:
        return f"the baseline period has only {format_count(baseline.calls.total, 'call')}"
    # An alert on a few calls that lost nothing to a miss would only report their cold starts.
    needs_sample = is_drop or config.min_calls is not None or (config.is_alert and bill.calls.priced and not waste)
    if limit.is_fraction and needs_sample and bill.calls.total < min_calls:
        return f"the period has only {format_count(bill.calls.total, 'call')}"
    return None


def _compute_hit_rate(bill: Bill | Group) -> Decimal | None:
    return _compute_ratio(Decimal(bill.tokens.read), Decimal(bill.tokens.prompt))


def _compute_ratio(numerator: Decimal, denominator: Decimal) -> Decimal | None:
    return numerator / denominator if denominator else None
