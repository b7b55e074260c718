"""Strategies that choose the TTL: one for all requests, or the long one only for requests that write little."""

from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import replace

from cachebill.core.call import AGENTS
from cachebill.diagnose.remedies import get_ttl_setting
from cachebill.optimizer.evaluator import PolicyEvaluator
from cachebill.optimizer.fixes import FixAction, FixCode
from cachebill.optimizer.strategies.base import Strategy, create_action_builder
from cachebill.rates.cache_models import TtlIndex
from cachebill.replay.policies import Policy
from cachebill.replay.simulator import NO_CALL

_MAX_GROWTH_FRACTIONS = (0.1, 0.5)
"""For agents, whose turns are small beside their context, and for short chats. The cost varies little in between."""


def _propose_ttls(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a policy for each TTL on the breakpoints as sent, except a TTL that every write already has."""
    cache_model = evaluator.workload.cache_model
    is_configurable = bool(evaluator.prompts.as_sent) or cache_model.has_breakpoints
    if (client := evaluator.workload.client) in AGENTS and cache_model.long_ttl_seconds:
        is_configurable &= bool(get_ttl_setting(client, False, cache_model.get_ttl(TtlIndex.LONG).name))
    if not is_configurable or not cache_model.long_ttl_seconds:
        return
    columns = evaluator.get_replay(policy).columns
    writes = {TtlIndex.SHORT: columns.write_short, TtlIndex.LONG: columns.write_long}
    ttls_in_use = {ttl_index for ttl_index, column in writes.items() if any(column)}
    yield from (replace(policy, ttl_index=ttl_index) for ttl_index in TtlIndex if ttls_in_use != {ttl_index})


def _build_ttl_action(evaluator: PolicyEvaluator, policy: Policy) -> FixAction:
    counts = evaluator.get_replay(policy).counts[: len(evaluator.call_indexes)]
    has_source = counts["source_index"] != NO_CALL
    source_times = evaluator.calls.frame["time"].gather(counts["source_index"].filter(has_source))
    gaps = counts["time"].filter(has_source) - source_times
    is_long_gap = gaps > evaluator.workload.cache_model.short_ttl_seconds
    return FixAction(FixCode.TTL, policy, int(is_long_gap.sum()) / (len(gaps) or 1))


def _propose_adaptive_ttls(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield variants of `policy` if it writes conversations with the long TTL, and the user builds the requests."""
    cache_model = evaluator.workload.cache_model
    if not cache_model.has_breakpoints or cache_model.rebills_ttl_upgrade or evaluator.workload.client in AGENTS:
        return
    last_ttl_index = policy.breakpoints[-1].ttl_index if policy.breakpoints else policy.ttl_index
    if last_ttl_index != TtlIndex.SHORT and any(evaluator.get_replay(policy).columns.write_long):
        yield from (replace(policy, long_ttl_max_growth=fraction) for fraction in _MAX_GROWTH_FRACTIONS)


def _estimate_min_cost(evaluator: PolicyEvaluator, policy: Policy) -> Decimal:
    """Return the training cost if every long-TTL write paid the short rate and no read were lost."""
    fixed_policy, rate_card = replace(policy, long_ttl_max_growth=0.0), evaluator.rate_card
    token_count = sum(evaluator.get_replay(fixed_policy).columns.write_long[: evaluator.holdout_start_index])
    return evaluator.compute_cost(fixed_policy).training - token_count * (rate_card.write_long - rate_card.write_short)


TTL = Strategy(policy_fields=("ttl_index",), propose_policies=_propose_ttls, build_action=_build_ttl_action)
ADAPTIVE_TTL = Strategy(
    policy_fields=("long_ttl_max_growth",),
    propose_policies=_propose_adaptive_ttls,
    build_action=create_action_builder(FixCode.ADAPTIVE_TTL),
    estimate_min_cost=_estimate_min_cost,
)
