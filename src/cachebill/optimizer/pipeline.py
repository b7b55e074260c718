"""The optimizer's entry point: search and validate a policy for each workload of a table of calls."""

from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from typing import Self

import polars as pl
from msgspec import Struct, field
from msgspec.structs import replace

from cachebill.core.call import AGENTS
from cachebill.core.money import to_usd
from cachebill.optimizer.costs import price_replay, price_usage
from cachebill.optimizer.decisions import Decision, find_decisions
from cachebill.optimizer.evaluator import PolicyEvaluator
from cachebill.optimizer.lower_bound import compute_joint_max_savings, compute_max_savings, compute_workload_max_savings
from cachebill.optimizer.sampling import MAX_CALLS_FOR_EXACT_BOUND, compute_sample_size, sample_calls
from cachebill.optimizer.search import find_cheapest_policy
from cachebill.optimizer.strategies.ttls import TTL
from cachebill.optimizer.validation import ValidatedFix, build_fix, validate_policy
from cachebill.optimizer.workloads import Workload, detect_workloads
from cachebill.replay.accuracy import measure_accuracy
from cachebill.replay.linking import Evidence, LinkedCalls
from cachebill.replay.policies import AS_SENT, Policy
from cachebill.replay.predictions import Replay

_MAX_ERROR_PERCENT = 20
"""However poorly a replay predicts the reads, its fixes stand if its error is at most this much of their saving."""
_ESTIMATE_STEP = 10**9
"""In cost units, which is 1e-9 USD."""
_COST_CHANGES_SCHEMA = {"call_index": pl.UInt32, "plan": pl.Int128, "all_fixes": pl.Int128, "same_prompt": pl.Int128}
_SAVINGS_SCHEMA = {"call_index": pl.UInt32, "saving": pl.Int128}


class WorkloadResult(Struct, frozen=True, kw_only=True):
    """The outcome of one workload's search. Amounts are kept by call, so that they can be filtered and grouped."""

    workload: Workload
    call_indexes: pl.Series
    policy: Policy = AS_SENT
    fixes: tuple[ValidatedFix, ...] = ()
    """The replayed fixes, in the order in which they were validated."""
    fault_fixes: tuple[ValidatedFix, ...] = ()
    """The fixes that are priced from misses. They are not in `policy`, and may cover calls of other workloads."""
    current_cost: int = 0
    """Of all the workload's calls, in the units of `core.money`."""
    call_cost_changes: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_COST_CHANGES_SCHEMA))
    """By `call_index`, the new cost less the current cost: under the `plan`, and with the best `same_prompt` policy.

    `all_fixes` is `plan` without what `fault_fixes` also save.
    """
    losing_ttls: tuple[WorkloadResult, ...] = ()
    """For an agent, the result of each TTL that costs more here, and that its one setting may yet impose."""
    same_prompt_policy: Policy = AS_SENT
    call_max_savings: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_SAVINGS_SCHEMA))
    """By `call_index`, the current cost less the lower bound."""
    is_replay_accurate: bool = True
    """If False, the replay does not reproduce the logged reads: `fixes` are suggestions, and `policy` omits them."""
    has_guessed_links: bool = False
    """Some calls have neither a request body nor a session id."""
    decisions: tuple[Decision, ...] = ()
    searched_call_count: int = 0
    """If the policy was selected on a sample, its size."""
    is_bound_estimated: bool = False
    """`call_max_savings` is scaled from that sample, and is in units of `_ESTIMATE_STEP`."""

    @property
    def priced_fixes(self) -> tuple[ValidatedFix, ...]:
        return (*self.fixes, *self.fault_fixes) if self.is_replay_accurate else self.fault_fixes

    @property
    def unproven_fixes(self) -> tuple[ValidatedFix, ...]:
        return self.fixes if self.has_unexplained_error else ()

    @property
    def has_unexplained_error(self) -> bool:
        """Whether the replay is inaccurate, and no fault that has a priced fix accounts for that."""
        return not (self.is_replay_accurate or any(fix.saving for fix in self.fault_fixes))

    @property
    def cost_change(self) -> Decimal:
        """In USD, the cost with `priced_fixes` less the current cost."""
        return to_usd(int(self.call_cost_changes["all_fixes"].sum())) - sum(fix.saving for fix in self.fault_fixes)

    @property
    def cost_change_without_prompt_changes(self) -> Decimal:
        if not any(fix.changes_prompt and fix.saving for fix in self.priced_fixes):
            return self.cost_change
        fault_saving = sum((fix.saving for fix in self.fault_fixes if not fix.changes_prompt), Decimal(0))
        return min(to_usd(int(self.call_cost_changes["same_prompt"].sum())), -fault_saving)

    @property
    def max_saving(self) -> Decimal:
        """In USD, the most that TTLs, breakpoints and pings could save with hindsight."""
        saving = int(self.call_max_savings["saving"].sum()) * (_ESTIMATE_STEP if self.is_bound_estimated else 1)
        return max(to_usd(saving), -self.cost_change_without_prompt_changes)

    def map_call_indexes(self, new_indexes: pl.Series) -> Self:
        """Return this result with each call index `i` replaced by `new_indexes[i]`."""
        return self.map_frames(lambda frame: frame.with_columns(call_index=new_indexes.gather(frame["call_index"])))

    def keep_fixes(self, fix_count: int) -> Self:
        """Return this result with only the first `fix_count` of `fixes`."""
        kept, dropped = self.fixes[:fix_count], self.fixes[fix_count:]
        if not kept:
            return replace(self, policy=AS_SENT, fixes=(), call_cost_changes=self.call_cost_changes.clear())
        change = pl.sum_horizontal("plan", *(pl.lit(fix.call_savings["saving"]) for fix in dropped))
        names = ["plan", "all_fixes"] + ([] if any(fix.changes_prompt for fix in kept) else ["same_prompt"])
        changes = self.call_cost_changes.with_columns(**dict.fromkeys(names, change))
        return replace(self, policy=kept[-1].actions[-1].policy, fixes=kept, call_cost_changes=changes)

    def map_frames(self, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> Self:
        """Return this result with `transform`, such as a filter, applied to each frame that has `call_index`."""

        def map_savings[T: (ValidatedFix, Decision)](items: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(replace(item, call_savings=transform(item.call_savings)) for item in items)

        return replace(
            self,
            call_indexes=transform(self.call_indexes.to_frame()).to_series(),
            fixes=map_savings(self.fixes),
            fault_fixes=map_savings(self.fault_fixes),
            decisions=map_savings(self.decisions),
            call_cost_changes=transform(self.call_cost_changes),
            call_max_savings=transform(self.call_max_savings),
            losing_ttls=tuple(losing.map_frames(transform) for losing in self.losing_ttls),
        )


def search_policies(
    calls: LinkedCalls, baseline: Replay, *, total_call_count: int | None = None, with_decisions: bool = False
) -> list[WorkloadResult]:
    """Return a result for each workload in `calls` that has a price.

    `baseline` is the replay of `calls` as sent, or as sent to another endpoint. Where `calls` is one partition of a
    log, `total_call_count` is the size of the whole log, so that sample sizes do not depend on the partitioning.
    """
    endpoint, total_call_count = baseline.scenario.endpoint, total_call_count or len(calls)
    workloads = detect_workloads(calls, endpoint)
    workload_counts = Counter(workload.id.model for workload, _ in workloads)
    current_usage = get_current_usage(baseline)
    current_costs = price_usage(baseline.rated_calls, current_usage).rechunk()
    get_as_sent_costs = cache(lambda: price_replay(baseline))
    samples = [_select_sample(calls, call_indexes, total_call_count) for _, call_indexes in workloads]
    is_large = total_call_count > MAX_CALLS_FOR_EXACT_BOUND
    unsampled = [indexes for (_, indexes), sample in zip(workloads, samples, strict=True) if sample is indexes]
    max_savings = None
    if not is_large or len(unsampled) == len(workloads):
        max_savings = compute_max_savings(baseline, current_usage)
    elif unsampled:
        max_savings = compute_joint_max_savings(baseline, current_usage, pl.concat(unsampled).sort())
    results = []
    for (workload, call_indexes), sample_indexes in zip(workloads, samples, strict=True):
        if not workload.rate_card:
            continue
        is_sampled = sample_indexes is not call_indexes
        # The baseline is also the workload's own replay, unless another workload shares its cache.
        has_baseline = is_sampled and workload_counts[workload.id.model] == 1
        as_sent_costs = _select_rows(get_as_sent_costs(), call_indexes) if has_baseline else None
        evaluator = PolicyEvaluator(workload, calls, call_indexes, endpoint, as_sent_costs)
        sample = PolicyEvaluator(workload, calls, sample_indexes, endpoint) if is_sampled else evaluator
        result = _search_workload(evaluator, sample, baseline, _select_rows(current_costs, call_indexes))
        if is_estimated := is_large and is_sampled:
            sample_savings = compute_workload_max_savings(sample, result.same_prompt_policy, current_usage, None)
            savings = _scale_savings(sample_savings, current_usage, sample_indexes, call_indexes)
        else:
            savings = compute_workload_max_savings(evaluator, result.same_prompt_policy, current_usage, max_savings)
        has_decisions = with_decisions and result.is_replay_accurate
        result = replace(
            result,
            decisions=tuple(find_decisions(sample, evaluator, result.policy)) if has_decisions else (),
            call_max_savings=pl.DataFrame({"call_index": call_indexes, "saving": savings}),
            searched_call_count=len(sample_indexes) * is_sampled,
            is_bound_estimated=is_estimated,
        )
        results.append(result)
    return results


def get_current_usage(baseline: Replay) -> pl.DataFrame:
    """Return the usage that fixes are measured against: as logged, or as predicted where no logged usage applies."""
    return baseline.predicted_usage if baseline.scenario.endpoint else baseline.baseline_usage


def _search_workload(
    evaluator: PolicyEvaluator, sample: PolicyEvaluator, baseline: Replay, current_costs: pl.Series
) -> WorkloadResult:
    """Return the result of a search on `sample`, validated on all the calls of `evaluator`."""
    policy, fixes = validate_policy(evaluator, sample, find_cheapest_policy(sample, allow_prompt_changes=True))
    evaluator.evict_replays()
    result = WorkloadResult(
        workload=evaluator.workload,
        call_indexes=evaluator.call_index_column,
        current_cost=int(current_costs.sum()),
        is_replay_accurate=_is_replay_accurate(evaluator, baseline, current_costs, fixes),
        has_guessed_links=_has_guessed_links(baseline.calls, evaluator.call_index_column),
    )
    if not result.is_replay_accurate:
        return replace(result, fixes=fixes)

    @cache
    def get_cost_changes(policy: Policy) -> pl.Series:
        return (current_costs if policy == AS_SENT else evaluator.compute_call_costs(policy)) - current_costs

    def apply_policy(policy: Policy, fixes: tuple[ValidatedFix, ...], same_prompt_policy: Policy) -> WorkloadResult:
        changes, same_prompt_changes = map(get_cost_changes, (policy, same_prompt_policy))
        columns = result.call_indexes, changes, changes, same_prompt_changes
        frame = pl.DataFrame(dict(zip(_COST_CHANGES_SCHEMA, columns, strict=True)))
        return replace(
            result, policy=policy, fixes=fixes, call_cost_changes=frame, same_prompt_policy=same_prompt_policy
        )

    if evaluator.workload.client in AGENTS:
        other_ttls = (ttl_policy for ttl_policy in TTL.propose_policies(evaluator, AS_SENT) if ttl_policy != policy)
        ttl_fixes = {ttl_policy: build_fix(evaluator, [TTL], AS_SENT, ttl_policy) for ttl_policy in other_ttls}
        losses = tuple(
            apply_policy(ttl_policy, (fix,), ttl_policy) for ttl_policy, fix in ttl_fixes.items() if fix.saving < 0
        )
        result = replace(result, losing_ttls=losses)
    # A replay starts with a cold cache and the real traffic may not have, so a policy can lose to the real bill.
    if not fixes or int(evaluator.compute_call_costs(policy).sum()) >= result.current_cost:
        return result
    same_prompt_policy = policy
    if any(fix.changes_prompt for fix in fixes):
        same_prompt_policy, _ = validate_policy(
            evaluator, sample, find_cheapest_policy(sample, allow_prompt_changes=False)
        )
    return apply_policy(policy, fixes, same_prompt_policy)


def _is_replay_accurate(
    evaluator: PolicyEvaluator, baseline: Replay, current_costs: pl.Series, fixes: Sequence[ValidatedFix]
) -> bool:
    """Return whether the replay as sent is close enough to the log for `fixes` to be priced.

    A fault can leave so few reads that one wrong prediction is most of them, and yet costs little beside the saving.
    """
    if evaluator.endpoint or not measure_accuracy(baseline, evaluator.call_index_column).poor:
        return True
    error = to_usd(int((evaluator.compute_call_costs(AS_SENT) - current_costs).abs().sum())) if fixes else 1
    return 100 * error <= _MAX_ERROR_PERCENT * sum(fix.saving for fix in fixes)


def _select_rows(column: pl.Series, call_indexes: pl.Series) -> pl.Series:
    """Return the values of `call_indexes`, without a copy if those are all the calls."""
    return column if len(call_indexes) == len(column) else column.gather(call_indexes)


def _select_sample(calls: LinkedCalls, call_indexes: pl.Series, total_call_count: int) -> pl.Series:
    """Return the calls on which a workload is searched: `call_indexes` itself if they are few enough."""
    has_bodies = calls.evidence_column[call_indexes[0]] == Evidence.BODY
    sample_size = compute_sample_size(len(call_indexes), total_call_count, has_bodies)
    sample = sample_calls(call_indexes, calls.frame["conversation_id"], sample_size)
    return sample if len(sample) < len(call_indexes) else call_indexes


def _scale_savings(savings: pl.Series, usage: pl.DataFrame, sample: pl.Series, call_indexes: pl.Series) -> pl.Series:
    """Return an estimate in `_ESTIMATE_STEP` for each of `call_indexes`: equal for each token that is not read.

    `savings` are those of `sample`.
    """
    tokens = pl.sum_horizontal("uncached", "write_short", "write_long")
    ratio = int(savings.sum()) / (usage[sample].select(tokens.sum()).item() or 1) / _ESTIMATE_STEP
    return _select_rows(usage.lazy().select((tokens * ratio).cast(pl.Int64)).collect().to_series(), call_indexes)


def _has_guessed_links(calls: LinkedCalls, call_indexes: pl.Series) -> bool:
    return not calls.frame["is_link_known"].gather(call_indexes).all()
