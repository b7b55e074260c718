"""Validation of a policy: its division into fixes whose savings add up, each the difference between two replays."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain, combinations

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.money import to_usd
from cachebill.diagnose.causes import Basis
from cachebill.optimizer.evaluator import PolicyEvaluator
from cachebill.optimizer.fixes import FixAction
from cachebill.optimizer.strategies import ALL_STRATEGIES, REPAIR_STRATEGIES
from cachebill.optimizer.strategies.base import Strategy
from cachebill.replay.policies import AS_SENT, Policy

_MAX_REPAIR_HOLDOUT_LOSS = Decimal("0.1")
"""The fraction of its saving that a repair may lose on the holdout calls, which may not contain its fault."""
_MIN_STANDALONE_FRACTION = Decimal("0.97")
"""A fix does not require the others if it saves this fraction of its stated saving without them."""

_Step = Sequence[Strategy]
"""The strategies of one fix."""


class ValidatedFix(Struct, frozen=True):
    """A change of policy that saves money: one strategy's, or that of several that save money only together."""

    actions: tuple[FixAction, ...]
    call_savings: pl.DataFrame
    """`call_index` and `saving`, given the workload's earlier fixes. A ping counts against the call that caused it."""
    changes_prompt: bool
    is_confirmed: bool
    """It also saves money on the holdout calls, which were not used to select it."""
    is_repair: bool = False
    """It makes the prefix repeat, and does not only choose what to cache."""
    requires: tuple[str, ...] = ()
    """The codes of the workload's other fixes without which it does not save `saving`."""
    summary: str = ""
    """Set for a fix that is priced from misses. That of a replayed fix is formatted from `actions`."""
    basis: Basis = Basis.SIMULATED

    @property
    def code(self) -> str:
        return "+".join(action.code for action in self.actions)

    @property
    def saving(self) -> Decimal:
        """In USD."""
        return to_usd(int(self.call_savings["saving"].sum()))


def validate_policy(
    evaluator: PolicyEvaluator, sample: PolicyEvaluator, target: Policy
) -> tuple[Policy, tuple[ValidatedFix, ...]]:
    """Return the part of `target` that saves money and passes on the holdout calls, and the fixes that lead to it.

    Changes that leave the prompt alone go first, so that their savings do not depend on a prompt change. Which
    earlier fixes a fix requires is tested on `sample`.
    """
    policy, fixes = AS_SENT, dict[_Step, ValidatedFix]()
    pending = [strategy for strategy in ALL_STRATEGIES if strategy.is_used_in(target)]
    pending.sort(key=lambda strategy: strategy.changes_prompt)
    while step := _find_next_step(evaluator, policy, target, pending):
        strategies, next_policy = step
        fix = build_fix(evaluator, strategies, policy, next_policy)
        prerequisites = _find_prerequisites(sample, policy, next_policy, strategies, list(fixes))
        fixes[strategies] = replace(fix, requires=tuple(fixes[prerequisite].code for prerequisite in prerequisites))
        policy, pending = next_policy, [strategy for strategy in pending if strategy not in strategies]
    return policy, tuple(fixes.values())


def _find_next_step(
    evaluator: PolicyEvaluator, current: Policy, target: Policy, pending: Sequence[Strategy]
) -> tuple[Sequence[Strategy], Policy] | None:
    """Return the fewest `pending` strategies whose fields in `target` improve on `current`, and the new policy."""
    for size in range(1, len(pending) + 1):
        for strategies in combinations(pending, size):
            policy = _apply_strategies(strategies, target, current)
            if _is_improvement(evaluator, strategies, current, policy):
                return strategies, policy
    return None


def _find_prerequisites(
    evaluator: PolicyEvaluator, current: Policy, target: Policy, step: _Step, earlier_steps: Sequence[_Step]
) -> Sequence[_Step]:
    """Return the fewest of `earlier_steps` after which `step` saves about what it does after all, or more."""
    saving = evaluator.compute_cost(current).total - evaluator.compute_cost(target).total
    for size in range(len(earlier_steps)):
        for steps in combinations(earlier_steps, size):
            before = _apply_strategies(chain.from_iterable(steps), target, AS_SENT)
            cost_after = evaluator.compute_cost(_apply_strategies(step, target, before)).total
            if evaluator.compute_cost(before).total - cost_after >= _MIN_STANDALONE_FRACTION * saving:
                return steps
    return earlier_steps


def _apply_strategies(strategies: Iterable[Strategy], source: Policy, policy: Policy) -> Policy:
    """Return `policy` with the fields of `strategies` taken from `source`."""
    for strategy in strategies:
        policy = strategy.copy_fields(source, policy)
    return policy


def _is_improvement(evaluator: PolicyEvaluator, strategies: Sequence[Strategy], before: Policy, after: Policy) -> bool:
    cost_before, cost_after = evaluator.compute_cost(before), evaluator.compute_cost(after)
    saving = cost_before.total - cost_after.total
    is_repair = all(strategy in REPAIR_STRATEGIES for strategy in strategies)
    max_holdout_loss = saving * _MAX_REPAIR_HOLDOUT_LOSS if is_repair else 0
    return saving > evaluator.min_saving and cost_after.holdout - cost_before.holdout <= max_holdout_loss


def build_fix(
    evaluator: PolicyEvaluator, strategies: Sequence[Strategy], before: Policy, after: Policy
) -> ValidatedFix:
    actions = tuple(strategy.build_action(evaluator, after) for strategy in strategies)
    costs_after, costs_before = evaluator.compute_call_costs(after), evaluator.compute_call_costs(before)
    return ValidatedFix(
        actions=actions,
        call_savings=pl.DataFrame({"call_index": evaluator.call_index_column, "saving": costs_before - costs_after}),
        changes_prompt=any(strategy.changes_prompt for strategy in strategies),
        is_repair=any(strategy in REPAIR_STRATEGIES for strategy in strategies),
        is_confirmed=evaluator.compute_cost(after).holdout < evaluator.compute_cost(before).holdout,
    )
