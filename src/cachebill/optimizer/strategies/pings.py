"""Strategies that add requests: a prewarm before parallel calls, and keep-alive pings that refresh the TTL."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from math import ceil, inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from cachebill.optimizer.evaluator import PolicyEvaluator
from cachebill.optimizer.fixes import FixCode
from cachebill.optimizer.strategies.base import Strategy, create_action_builder
from cachebill.rates.cache_models import TtlIndex
from cachebill.replay.linking import Evidence
from cachebill.replay.policies import KeepAlive, PingTarget, Policy
from cachebill.replay.predictions import Replay
from cachebill.replay.simulator import EntryState

MAX_PINGS = 60
_PING_TTL_FRACTION = 0.95
"""A ping is sent after this fraction of the TTL."""
_RUNNER_UP_FRACTION = 0.9
"""The second-best ping count is replayed if its estimated saving is within this fraction of the best."""
_ESTIMATE_MARGIN = Decimal("1.3")
"""A keep-alive policy is replayed only if it would win by saving this multiple of its estimate."""


class _IdleGap(NamedTuple):
    seconds: float
    ping_tokens: int
    """What each ping during the gap would read."""
    expired_tokens: int
    """What the call after the gap lost to expiry."""


_ESTIMATES = WeakKeyDictionary[PolicyEvaluator, dict[tuple[Policy, PingTarget], tuple[int, list[float]]]]()


def _propose_prewarm(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a prewarm policy, if parallel calls miss an entry that is still being written."""
    if evaluator.can_ping and EntryState.IN_FLIGHT in evaluator.get_entry_states(policy):
        yield replace(policy, prewarm=True)


def _propose_keep_alive(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield keep-alive policies for each target, with the ping counts that are estimated to save most."""
    if not (evaluator.can_ping and evaluator.rate_card.read):
        return
    if EntryState.EXPIRED not in evaluator.get_entry_states(policy):
        return
    for target in PingTarget:
        ttl_index = _get_ttl_index(evaluator.get_replay(policy), target)
        if ttl_index is TtlIndex.LONG and evaluator.workload.cache_model.has_fixed_long_ttl:
            continue
        interval_seconds, savings = _estimate_savings(evaluator, policy, target)
        for max_pings in _select_ping_counts(savings):
            yield replace(policy, keep_alive=KeepAlive(target, interval_seconds, max_pings))


def _estimate_min_cost(evaluator: PolicyEvaluator, policy: Policy) -> Decimal:
    keep_alive, without_pings = policy.keep_alive, replace(policy, keep_alive=None)
    assert keep_alive
    _, savings = _estimate_savings(evaluator, without_pings, keep_alive.target)
    saving = Decimal(savings[keep_alive.max_pings]) * (evaluator.rate_card.read or 0)
    return evaluator.compute_cost(without_pings).training - _ESTIMATE_MARGIN * saving


def _get_ttl_index(replay: Replay, target: PingTarget) -> TtlIndex:
    """Return the TTL of the entry that `target` pings.

    Long breakpoints come first, so the static prefix is long if any write is, and a conversation if all writes are.
    """
    columns = replay.columns
    is_long = any(columns.write_long) if target is PingTarget.STATIC_PREFIX else not any(columns.write_short)
    return TtlIndex.LONG if is_long else TtlIndex.SHORT


def _estimate_savings(evaluator: PolicyEvaluator, policy: Policy, target: PingTarget) -> tuple[int, list[float]]:
    """Return the ping interval in seconds, and the estimated saving on the training calls for each `max_pings`.

    The unit of a saving is the price of reading one token.
    """
    estimates = _ESTIMATES.setdefault(evaluator, {})
    if (policy, target) in estimates:
        return estimates[policy, target]
    rate_card, replay = evaluator.rate_card, evaluator.get_replay(policy)
    assert rate_card.read
    ttl_index = _get_ttl_index(replay, target)
    ttl_seconds = evaluator.workload.cache_model.get_ttl(ttl_index).seconds
    interval_seconds = max(1, int(_PING_TTL_FRACTION * ttl_seconds))
    write_rate = rate_card.write_long if ttl_index is TtlIndex.LONG else rate_card.write_short
    saving_per_token = float(write_rate / rate_card.read - 1)
    find_gaps = _find_prefix_gaps if target is PingTarget.STATIC_PREFIX else _find_conversation_gaps
    marginal_savings, tokens_by_ping_count = [0.0] * MAX_PINGS, [0] * (MAX_PINGS + 1)
    for seconds, ping_tokens, expired_tokens in find_gaps(evaluator, replay):
        tokens_by_ping_count[int(min(seconds / interval_seconds, MAX_PINGS))] += ping_tokens
        if expired_tokens > 0 and ttl_seconds < seconds <= ttl_seconds + MAX_PINGS * interval_seconds:
            required_pings = ceil((seconds - ttl_seconds) / interval_seconds)
            marginal_savings[required_pings - 1] += expired_tokens * saving_per_token
    for ping_index, ping_tokens in zip(
        reversed(range(MAX_PINGS)), accumulate(reversed(tokens_by_ping_count)), strict=False
    ):
        marginal_savings[ping_index] -= ping_tokens
    estimates[policy, target] = interval_seconds, list(accumulate(marginal_savings, initial=0.0))
    return estimates[policy, target]


def _select_ping_counts(savings: Sequence[float]) -> list[int]:
    """Return the ping count with the highest saving, and the second best if it is close."""
    improving = [count for count in range(1, len(savings)) if savings[count] > max(0, savings[count - 1])]
    best_counts = sorted(improving, key=lambda count: -savings[count])[:2]
    return [count for count in best_counts if savings[count] > _RUNNER_UP_FRACTION * max(savings)]


def _find_conversation_gaps(evaluator: PolicyEvaluator, replay: Replay) -> Iterator[_IdleGap]:
    """Yield the gap after each training call in its conversation. The gap after the last call is infinite."""
    times, conversation_ids = evaluator.calls.get_column("time"), evaluator.calls.conversation_ids
    columns, holdout_start_index = replay.columns, evaluator.holdout_start_index
    min_seconds = _PING_TTL_FRACTION * evaluator.workload.cache_model.short_ttl_seconds - 1
    latest_calls: dict[int, int] = {}
    for index in evaluator.call_indexes:
        previous = latest_calls.get(conversation_ids[index])
        latest_calls[conversation_ids[index]] = index
        if previous is not None and previous < holdout_start_index and times[index] - times[previous] > min_seconds:
            expired_tokens = columns.unread_entry_tokens[index] - columns.read[index]
            yield _IdleGap(times[index] - times[previous], _count_cached_tokens(replay, previous), expired_tokens)
    for index in latest_calls.values():
        if index < holdout_start_index:
            yield _IdleGap(inf, _count_cached_tokens(replay, index), 0)


def _find_prefix_gaps(evaluator: PolicyEvaluator, replay: Replay) -> Iterator[_IdleGap]:
    """Yield the long gaps after training calls in the whole workload. The smallest loss is taken as the prefix."""
    times, unread_entry_tokens = evaluator.calls.get_column("time"), replay.columns.unread_entry_tokens
    min_seconds = evaluator.workload.cache_model.short_ttl_seconds / 2
    gaps = [
        (times[index] - times[previous], unread_entry_tokens[index])
        for previous, index in pairwise(evaluator.call_indexes)
        if previous < evaluator.holdout_start_index and times[index] - times[previous] > min_seconds
    ]
    prefix_tokens = min((expired_tokens for _, expired_tokens in gaps if expired_tokens), default=0)
    yield from (_IdleGap(seconds, prefix_tokens, expired_tokens) for seconds, expired_tokens in gaps)
    if replay.policy.breakpoints is None and not evaluator.prompts.as_sent:
        # With no request body, a call's only known breakpoint is its last, so each distinct prompt gets its own pings.
        calls = evaluator.calls
        is_usage = calls.evidence_column[evaluator.call_indexes[0]] == Evidence.USAGE
        leaf_entries = (calls.inferred_tree if is_usage else calls.trace_tree).leaf_entries
        for index in {leaf_entries[index]: index for index in evaluator.call_indexes}.values():
            if index < evaluator.training_indexes[-1]:
                yield _IdleGap(inf, _count_cached_tokens(replay, index), 0)


def _count_cached_tokens(replay: Replay, index: int) -> int:
    return replay.columns.read[index] + replay.columns.write_short[index] + replay.columns.write_long[index]


PREWARM = Strategy(
    policy_fields=("prewarm",), propose_policies=_propose_prewarm, build_action=create_action_builder(FixCode.PREWARM)
)
KEEP_ALIVE = Strategy(
    policy_fields=("keep_alive",),
    propose_policies=_propose_keep_alive,
    build_action=create_action_builder(FixCode.KEEP_ALIVE),
    estimate_min_cost=_estimate_min_cost,
)
