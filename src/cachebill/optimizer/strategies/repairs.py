"""Repair strategies, which change the prompt or its routing so that the prefix repeats."""

from collections.abc import Hashable, Iterable, Iterator
from math import ceil
from statistics import median_low

from msgspec.structs import replace

from cachebill.optimizer.evaluator import PolicyEvaluator
from cachebill.optimizer.fixes import FixAction, FixCode
from cachebill.optimizer.rewrites import HistoryRestorer
from cachebill.optimizer.strategies.base import Strategy, create_action_builder
from cachebill.optimizer.volatile import find_volatile_paths
from cachebill.replay.policies import MAX_TRIM_RATIO, Policy

_HISTORY_TRIM_INTERVALS = (8, 4, 16)
_MAX_SINGLE_PATH_PROPOSALS = 4
_PADDING_MARGIN = 1.02
"""Token offsets within a prompt are estimates."""


def _propose_routing(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a policy that sends the workload to one cache, if it uses several cache keys or accounts."""
    label_sets = {evaluator.calls.labels_column[index] for index in evaluator.prompts.as_sent}
    has_several_keys = len({labels.cache_key for labels in label_sets}) > 1
    merge_cache_keys = has_several_keys and evaluator.workload.cache_model.scopes_by_cache_key
    # Accounts that each have their own sessions are customers, not a load balancer.
    merge_accounts = _has_conflicting_values((labels.session, labels.account) for labels in label_sets)
    if merge_cache_keys or merge_accounts:
        yield replace(policy, merge_cache_keys=merge_cache_keys, merge_accounts=merge_accounts)


def _build_routing_action(evaluator: PolicyEvaluator, policy: Policy) -> FixAction:
    return FixAction(FixCode.PIN_ROUTING if policy.merge_accounts else FixCode.STABLE_CACHE_KEY, policy)


def _propose_sorted_tools(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a policy that sorts the tools, if a tool was sent at several indexes."""
    tools = (located for located in evaluator.prompts.located_blocks if located.block.kind == "tool")
    if _has_conflicting_values((located.block.name, located.json_path) for located in tools):
        yield replace(policy, sort_tools=True)


def _propose_sorted_keys(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a policy that sorts JSON keys, if the same JSON was sent in several key orders."""
    blocks = (located.block for located in evaluator.prompts.located_blocks)
    if _has_conflicting_values((block.unordered, block.content) for block in blocks):
        yield replace(policy, sort_keys=True)


def _propose_volatile_moves(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield policies that move all the volatile text, that of the static prefix, and that of one JSON path."""
    prefix_paths, user_paths = find_volatile_paths(evaluator.prompts.variants, len(evaluator.prompts.as_sent))
    single_paths = [(json_path,) for json_path in prefix_paths[:_MAX_SINGLE_PATH_PROPOSALS]]
    for json_paths in dict.fromkeys([(*prefix_paths, *user_paths), tuple(prefix_paths), *single_paths]):
        if json_paths:
            yield replace(policy, volatile_json_paths=json_paths)


def _propose_history_trim_intervals(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield policies that truncate the history less often, if it is a sliding window."""
    prompts = evaluator.prompts
    # A cheap precondition: when turns are dropped from the front, the others reappear at another JSON path.
    responses = (located for located in prompts.located_blocks if located.block.role == "assistant")
    if not _has_conflicting_values((located.block.key, located.json_path) for located in responses):
        return
    tree, restorer = prompts.tree, HistoryRestorer(prompts.tree, trim_interval=1)
    for prompt in prompts.as_sent.values():
        restorer.restore_blocks((), tree.get_keys(prompt.leaf, tree.find_static_end(prompt.leaf)))
        if restorer.has_slid:
            yield from (replace(policy, history_trim_interval=interval) for interval in _HISTORY_TRIM_INTERVALS)
            return


def _propose_padding(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield policies that pad the shared prefix to the minimum cacheable length, if most calls are below it."""
    if not (call_indexes := evaluator.prompts.as_sent):
        return
    shared_tokens = evaluator.get_replay(policy).columns.shared_tokens
    minimum_tokens = evaluator.workload.rules.minimum_tokens
    below_minimum = [shared_tokens[index] for index in call_indexes if 0 < shared_tokens[index] < minimum_tokens]
    if 2 * len(below_minimum) >= len(call_indexes):
        for token_count in dict.fromkeys((median_low(below_minimum), min(below_minimum))):
            yield replace(policy, padding_tokens=ceil(minimum_tokens * _PADDING_MARGIN) - token_count)


def _propose_threshold_trim(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a policy that trims prompts to the long-context threshold, if some are just over it."""
    if threshold := evaluator.rate_card.long_context_threshold:
        prompt_tokens = evaluator.get_replay(policy).columns.prompt_tokens
        if any(threshold < prompt_tokens[index] <= MAX_TRIM_RATIO * threshold for index in evaluator.call_indexes):
            yield replace(policy, trim_to_tokens=threshold)


def _has_conflicting_values(pairs: Iterable[tuple[Hashable, Hashable]]) -> bool:
    """Return whether any key in `pairs` occurs with two different values."""
    distinct_pairs = set(pairs)
    return len(distinct_pairs) > len(dict(distinct_pairs))


ROUTING = Strategy(
    policy_fields=("merge_cache_keys", "merge_accounts"),
    propose_policies=_propose_routing,
    build_action=_build_routing_action,
)
SORT_TOOLS = Strategy(
    policy_fields=("sort_tools",),
    propose_policies=_propose_sorted_tools,
    build_action=create_action_builder(FixCode.SORT_TOOLS),
)
SORT_KEYS = Strategy(
    policy_fields=("sort_keys",),
    propose_policies=_propose_sorted_keys,
    build_action=create_action_builder(FixCode.SORT_KEYS),
)
MOVE_VOLATILE = Strategy(
    policy_fields=("volatile_json_paths",),
    propose_policies=_propose_volatile_moves,
    build_action=create_action_builder(FixCode.MOVE_VOLATILE),
    changes_prompt=True,
)
TRIM_IN_STEPS = Strategy(
    policy_fields=("history_trim_interval",),
    propose_policies=_propose_history_trim_intervals,
    build_action=create_action_builder(FixCode.TRIM_IN_STEPS),
    changes_prompt=True,
)
PAD_PREFIX = Strategy(
    policy_fields=("padding_tokens",),
    propose_policies=_propose_padding,
    build_action=create_action_builder(FixCode.PAD_PREFIX),
    changes_prompt=True,
)
TRIM_UNDER_THRESHOLD = Strategy(
    policy_fields=("trim_to_tokens",),
    propose_policies=_propose_threshold_trim,
    build_action=create_action_builder(FixCode.TRIM_UNDER_THRESHOLD),
    changes_prompt=True,
)
