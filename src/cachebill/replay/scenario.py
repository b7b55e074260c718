"""Replaying calls through the cache simulator, as they were sent or with something changed."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from cachebill.core.call import Endpoint
from cachebill.core.prompt import Prompt
from cachebill.core.tree import ROOT, PrefixTree
from cachebill.rates.cache_models import CachePositions, get_cache_model
from cachebill.rates.rules import CacheRules
from cachebill.replay import transforms
from cachebill.replay.accuracy import count_errors
from cachebill.replay.cache_requests import BodyCall, BodyRequests, iter_radix_requests
from cachebill.replay.linking import Evidence, LinkedCalls, enable_opening_run_writes, transform_cache_rules
from cachebill.replay.policies import AS_SENT, Policy
from cachebill.replay.predictions import Replay
from cachebill.replay.radix_tree import RadixTree
from cachebill.replay.simulator import NO_CALL, CacheRequest, CacheState, simulate_cache
lazy from cachebill.replay.columnar.pings import iter_batches
lazy from cachebill.replay.columnar.requests import RequestBuilder
lazy from cachebill.replay.columnar.simulator import simulate_batches

MIN_COLUMNAR_CALLS = 8000
"""For fewer calls, the sequential simulator takes less time than the fixed cost of the columnar one."""


class Scenario(Struct, frozen=True, kw_only=True):
    """What differs from the log. The default is the traffic as sent."""

    policy: Policy = AS_SENT
    endpoint: Endpoint | None = None
    """Every call is sent here."""
    prompts: Mapping[int, Prompt] = {}
    """Rewritten prompts, by call index."""
    tree: PrefixTree | None = None
    """The overlay of the table's tree that holds the nodes of `prompts`."""
    call_indexes: Sequence[int] | None = None
    """Only these calls are replayed. They are in ascending order."""
    transform_rules: Callable[[CacheRules], CacheRules] | None = None
    body_requests: dict[Hashable, BodyRequests] | None = None
    """Keeps requests for reuse by scenarios that differ only in `policy`, `prompts` and `tree`."""


_UNCHANGED = Scenario()


def replay(calls: LinkedCalls, scenario: Scenario = _UNCHANGED) -> Replay:
    """Return what the providers' caches would do with `calls` under `scenario`, starting empty."""
    result = Replay(calls, scenario)
    columnar_evidence = _replay_columnar(result) if len(result.call_indexes) >= MIN_COLUMNAR_CALLS else None
    for evidence in (Evidence.USAGE, Evidence.TRACE):
        if evidence != columnar_evidence and (call_indexes := _select_calls(result, evidence)):
            tree = _get_radix_tree(calls, evidence)
            requests = iter_radix_requests(
                tree, calls, call_indexes, result.rules_column, scenario.policy, is_rerouted=bool(scenario.endpoint)
            )
            _simulate_requests(requests, len(tree.parents), result, evidence)
    if call_indexes := _select_calls(result, Evidence.BODY):
        _replay_bodies(call_indexes, result)
    return result


def replay_as_sent(calls: LinkedCalls) -> Replay:
    """Return the replay of `calls` as they were sent. Its `calls` have the cache rules that fit the log best.

    OpenAI does not document whether implicit mode also writes the opening developer messages, but a log may show it.
    """
    result = replay(calls)
    if not _has_unexplained_implicit_read(result):
        return result
    alternative = replay(transform_cache_rules(calls, enable_opening_run_writes))
    return alternative if count_errors(alternative).exact_calls > count_errors(result).exact_calls else result


def _select_calls(result: Replay, evidence: Evidence) -> Iterable[int]:
    """Return the replayed calls that have `evidence`. The result is false if there are none."""
    call_indexes = result.calls.filter_by_evidence(evidence, among=result.scenario.call_indexes)
    return call_indexes if result.scenario.call_indexes is None else array("I", call_indexes)


def _get_radix_tree(calls: LinkedCalls, evidence: Evidence) -> RadixTree:
    return calls.inferred_tree if evidence == Evidence.USAGE else calls.trace_tree


def _replay_columnar(result: Replay) -> Evidence | None:
    """Replay the calls with usage alone, or else those of a trace, and return their evidence; or None if none were."""
    policy, kinds = result.policy, result.calls.frame["evidence"].gather(result.call_index_column)
    for evidence in (Evidence.USAGE, Evidence.TRACE):
        call_indexes = result.call_index_column.filter(kinds == evidence.value)
        if len(call_indexes) < MIN_COLUMNAR_CALLS:
            continue
        builder = RequestBuilder(_get_radix_tree(result.calls, evidence), result, call_indexes)
        # No search proposes these for a radix tree. Only a plan that was made from other traffic can have them.
        if policy.padding_tokens or (policy.long_ttl_max_growth and builder.has_rule(attrgetter("is_best_effort"))):
            continue
        counts = simulate_batches(builder, iter_batches(builder, _prewarms_only_bursts(policy, evidence)))
        if counts is not None:
            result.set_counts(counts)
            return evidence
    return None


def _prewarms_only_bursts(policy: Policy, evidence: Evidence) -> bool:
    return evidence == Evidence.USAGE and policy.breakpoints is None


def _has_unexplained_implicit_read(result: Replay) -> bool:
    calls = result.calls
    return any(
        calls.get_column("read")[index] > result.columns.read[index]
        and result.columns.shared_tokens[index]
        and get_cache_model(calls.rules_column[index]).has_implicit_mode
        for index in calls.filter_by_evidence(Evidence.BODY)
    )


def _iter_body_calls(call_indexes: Iterable[int], result: Replay) -> Iterator[BodyCall]:
    calls, policy, resolver = result.calls, result.policy, result.calls.get_resolver(result.scenario.tree)
    times, has_usage = calls.get_column("time"), calls.get_column("has_usage")
    for index in call_indexes:
        prompt, rules, scope = result.get_prompt(index), result.rules_column[index], result.get_scope(index)
        if not get_cache_model(rules).has_breakpoints:
            yield BodyCall(index, prompt, rules, scope, None)
            continue
        prompt = resolver.apply_policy(prompt, policy, rules)
        if policy.long_ttl_max_growth:
            previous = calls.predecessors[index]
            has_previous = previous != NO_CALL and calls.evidence_column[previous] == Evidence.BODY
            previous_leaf = result.get_prompt(previous).leaf if has_previous else ROOT
            prompt = resolver.adapt_ttl(prompt, previous_leaf, times[index] - times[previous], policy, rules)
        is_refused = not has_usage[index] and prompt.refusal
        positions = CachePositions([], set()) if is_refused else resolver.find_cache_positions(prompt, rules)
        yield BodyCall(index, prompt, rules, scope, positions)


def _replay_bodies(call_indexes: Iterable[int], result: Replay) -> None:
    calls, policy, memo = result.calls, result.policy, result.scenario.body_requests
    if memo is None:
        built = BodyRequests(result.measurer, _iter_body_calls(call_indexes, result))
        requests: Iterable[CacheRequest] = built.breakpoint_builder.requests
    else:
        body_calls = list(_iter_body_calls(call_indexes, result))
        key = result.measurer.tree, *map(BodyCall.get_layout, body_calls)
        built = memo.get(key) or memo.setdefault(key, BodyRequests(result.measurer, body_calls))
        requests = built.copy_requests(body_calls)
    result.measurer, result.stored_tokens = built.measurer, built.breakpoint_builder.stored_tokens
    _simulate_requests(requests, built.breakpoint_builder.entry_count, result, Evidence.BODY)
    if (tree_builder := built.tree_builder).call_indexes:
        tree, durations = tree_builder.tree, calls.get_column("duration")
        requests = iter_radix_requests(
            tree, calls, tree_builder.call_indexes, result.rules_column, policy, durations=durations
        )
        _simulate_requests(requests, len(tree.parents), result, Evidence.BODY)


def _simulate_requests(requests: Iterable[CacheRequest], entry_count: int, result: Replay, evidence: Evidence) -> None:
    """Apply the scenario's transforms to `requests`, and add the simulator's results to `result`."""
    policy = result.policy
    if result.token_ratios:
        requests = transforms.scale_token_counts(requests, result.token_ratios)
    if policy.padding_tokens:
        requests = transforms.pad_prompts(requests, policy.padding_tokens)
    if policy.trim_to_tokens:
        requests = transforms.trim_prompts(requests, policy.trim_to_tokens, result.calls.predecessors)
    if any(rules.max_cached_tokens for rules in result.rated_calls.cache_rules):
        requests = transforms.limit_cached_prefixes(requests)
    if policy.prewarm:
        requests = transforms.add_prewarm_pings(requests, _prewarms_only_bursts(policy, evidence))
    if policy.keep_alive:
        requests = transforms.add_keep_alive_pings(requests, policy.keep_alive, result.calls.conversation_ids)
    simulate_cache(requests, CacheState(entry_count), result.get_writable_columns())
