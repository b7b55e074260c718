"""Strategies that choose what is cached: the breakpoints with their TTLs, a block split, or no caching."""

from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import repeat
from math import ceil

from msgspec.structs import replace

from cachebill.core.call import AGENTS
from cachebill.core.prompt import Prompt
from cachebill.core.tree import VisitedNodes
from cachebill.optimizer.evaluator import MIN_SAVING_FRACTION, PolicyEvaluator
from cachebill.optimizer.fixes import FixAction, FixCode
from cachebill.optimizer.splitting import find_block_split
from cachebill.optimizer.strategies.base import Strategy, create_action_builder
from cachebill.rates.cache_models import TtlIndex
from cachebill.replay.linking import Evidence
from cachebill.replay.policies import Anchor, Breakpoint, Policy
from cachebill.replay.simulator import EntryState

_Layout = tuple[str | int, ...]
"""Breakpoint positions in render order."""
_CONVERSATION_LAYOUTS: tuple[_Layout, ...] = (
    (Anchor.LAST,),
    (Anchor.BEFORE_LAST,),
    (Anchor.PREVIOUS_TURN,),
    (Anchor.PREVIOUS_TURN, Anchor.LAST),
)
_MAX_PREFIX_BREAKPOINTS = 3
_MAX_MIXED_TTL_LAYOUTS = 2
_MIN_SUFFIX_FRACTION = 0.5
"""Offsets within a request body are estimates. What follows one is taken to be at least this much of its estimate."""


def _propose_breakpoints(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield no caching if caching loses money, and then each layout with the short TTL, the long TTL, and a mix."""
    workload = evaluator.workload
    if not workload.cache_model.has_breakpoints or workload.client in AGENTS:
        return
    no_reads = repeat(0, len(evaluator.training_indexes))
    if evaluator.compute_min_cost(policy, no_reads) <= evaluator.compute_cost(policy).training:
        yield replace(policy, breakpoints=())

    has_bodies = bool(evaluator.prompts.as_sent)
    prefix_layout = _find_branch_paths(evaluator, policy) if has_bodies else _find_branch_offsets(evaluator)
    layouts = _build_layouts(evaluator, policy, prefix_layout, _CONVERSATION_LAYOUTS[:1])
    if has_bodies and _has_uncached_reuse(evaluator, _set_layout(policy, layouts[-1])):
        layouts = _build_layouts(evaluator, policy, prefix_layout, _CONVERSATION_LAYOUTS)
    # Only the layouts that end in the static prefix have a bound, and they come first.
    best_cost = min(evaluator.compute_cost(known).training for known in (policy, _set_layout(policy, layouts[-1])))
    max_cost, prefix_count = best_cost + evaluator.min_saving, len(prefix_layout)
    while prefix_count and _compute_prefix_bound(evaluator, policy, prefix_layout[prefix_count - 1]) <= max_cost:
        prefix_count -= 1
    del layouts[:prefix_count]
    short_ttl_policies = [_set_layout(policy, layout) for layout in layouts]
    yield from short_ttl_policies
    # The long TTL helps only where entries expire.
    if workload.cache_model.long_ttl_seconds and any(
        EntryState.EXPIRED in evaluator.get_entry_states(candidate) for candidate in short_ttl_policies
    ):
        yield from _propose_long_ttls(evaluator, policy, layouts)


def _compute_prefix_bound(evaluator: PolicyEvaluator, policy: Policy, position: str | int) -> Decimal:
    """Return a lower bound on the training cost with no breakpoint after `position`, under any TTLs and pings."""
    if isinstance(position, int):
        ratios = evaluator.get_replay(policy).token_ratios
        offsets = (ceil(position * ratios[index]) if ratios else position for index in evaluator.training_indexes)
        return evaluator.compute_min_cost(policy, offsets)
    tree, prompts = evaluator.prompts.rewrite_prompts(policy)
    resolver, sizes = evaluator.calls.get_resolver(tree), evaluator.get_replay(policy).columns.prompt_tokens

    def estimate_max_read(index: int) -> int:
        if not (prompt := prompts.get(index)):
            return sizes[index]
        fraction = tree.token_offsets[resolver.find_node(prompt, position)] / (tree.token_offsets[prompt.leaf] or 1)
        return ceil(sizes[index] * (1 - _MIN_SUFFIX_FRACTION * (1 - fraction)))

    return evaluator.compute_min_cost(policy, map(estimate_max_read, evaluator.training_indexes))


def _propose_long_ttls(evaluator: PolicyEvaluator, policy: Policy, layouts: Sequence[_Layout]) -> Iterator[Policy]:
    """Yield each layout with the long TTL throughout, and the cheapest layouts with both TTLs."""

    def compute_best_uniform_cost(layout: _Layout) -> Decimal:
        return min(evaluator.compute_cost(_set_layout(policy, layout, count)).training for count in (0, len(layout)))

    yield from (_set_layout(policy, layout, len(layout)) for layout in layouts)
    mixable = sorted((layout for layout in layouts if len(layout) > 1), key=compute_best_uniform_cost)
    for layout in mixable[:_MAX_MIXED_TTL_LAYOUTS]:
        yield from (_set_layout(policy, layout, long_count) for long_count in range(1, len(layout)))


def _set_layout(policy: Policy, layout: _Layout, long_ttl_count: int = 0) -> Policy:
    """Return `policy` with breakpoints at `layout`. Those with the long TTL come first, as Anthropic requires."""
    breakpoints = tuple(
        Breakpoint(position, TtlIndex.LONG if index < long_ttl_count else TtlIndex.SHORT)
        for index, position in enumerate(layout)
    )
    return replace(policy, breakpoints=breakpoints)


def _build_layouts(
    evaluator: PolicyEvaluator, policy: Policy, prefix_layout: _Layout, conversation_layouts: Sequence[_Layout]
) -> list[_Layout]:
    """Return the candidate layouts, fewest breakpoints first.

    A breakpoint above the last costs nothing to write, so a layout has as many of `prefix_layout` as fit.
    """
    max_writes = evaluator.workload.rules.max_writes
    layouts = [prefix_layout[: count + 1] for count in range(len(prefix_layout))]
    layouts += [(*prefix_layout[: max_writes - len(ending)], *ending) for ending in conversation_layouts]
    if policy.volatile_json_paths and evaluator.workload.cache_model.marks_last_block:
        # The last block is then the volatile text.
        layouts = [
            tuple(Anchor.BEFORE_LAST if position == Anchor.LAST else position for position in layout)
            for layout in layouts
        ]
    return list(dict.fromkeys(layouts))


def _has_uncached_reuse(evaluator: PolicyEvaluator, policy: Policy) -> bool:
    """Return whether the calls repeat tokens for which `policy` leaves no entry within the lookback window."""
    columns, call_indexes = evaluator.get_replay(policy).columns, evaluator.call_indexes
    uncached_reuse = sum(
        columns.shared_tokens[index] - max(columns.read[index], columns.unread_entry_tokens[index])
        for index in call_indexes
    )
    return uncached_reuse > MIN_SAVING_FRACTION * sum(columns.prompt_tokens[index] for index in call_indexes)


def _find_branch_paths(evaluator: PolicyEvaluator, policy: Policy) -> _Layout:
    """Return the JSON paths after which the training prompts diverge most often, weighted by the tokens above."""
    tree, prompts = evaluator.prompts.rewrite_prompts(policy)
    resolver, visited_nodes, leaves = evaluator.calls.get_resolver(tree), VisitedNodes(tree), set()
    branch_counts: Counter[int] = Counter()
    first_prompts: dict[int, Prompt] = {}
    for index, prompt in prompts.items():
        if index >= evaluator.holdout_start_index and branch_counts:
            break
        branch_node = visited_nodes.add_path(prompt.leaf)
        branch_counts[branch_node] += branch_node not in leaves
        leaves.add(prompt.leaf)
        prefix_node = resolver.find_node(prompt, Anchor.STATIC_PREFIX)
        branch_counts[prefix_node] = max(branch_counts[prefix_node], 2)
        first_prompts.setdefault(branch_node, prompt)
        first_prompts.setdefault(prefix_node, prompt)
    weights: Counter[str] = Counter()
    token_offsets: dict[str, int] = {}
    for branch_node, count in branch_counts.items():
        if count > 1 and (node := evaluator.workload.cache_model.find_breakpoint_node(tree, branch_node)):
            json_path = tree.get_json_path(first_prompts[branch_node], node)
            weights[json_path] += count * tree.token_offsets[node]
            token_offsets[json_path] = tree.token_offsets[node]
    json_paths = [json_path for json_path, _ in weights.most_common(_MAX_PREFIX_BREAKPOINTS)]
    return tuple(sorted(json_paths, key=token_offsets.__getitem__))


def _find_branch_offsets(evaluator: PolicyEvaluator) -> _Layout:
    """Return, for calls with no body, the token offset of the shared prefix from which new conversations read most."""
    calls, workload_indexes = evaluator.calls, set(evaluator.call_indexes)
    weights: Counter[int] = Counter()
    for evidence in (Evidence.USAGE, Evidence.TRACE):
        for index in calls.filter_by_evidence(evidence, among=evaluator.training_indexes):
            if calls.predecessors[index] in workload_indexes and calls.extends_predecessor(index):
                continue
            token_offset = calls.get_branch_tokens(index) or 0
            weights[token_offset] += token_offset if token_offset >= evaluator.workload.rules.minimum_tokens else 0
    return tuple(token_offset for token_offset, weight in weights.most_common(1) if weight)


def _propose_block_split(evaluator: PolicyEvaluator, policy: Policy) -> Iterator[Policy]:
    """Yield a policy that splits a block whose end changes, so that a breakpoint can precede the change."""
    if evaluator.workload.cache_model.has_breakpoints and (split := find_block_split(evaluator.prompts.variants)):
        yield replace(policy, block_split=split)


def _build_breakpoints_action(evaluator: PolicyEvaluator, policy: Policy) -> FixAction:
    return FixAction(FixCode.CACHING_OFF if policy.disables_caching else FixCode.BREAKPOINTS, policy)


BREAKPOINTS = Strategy(
    policy_fields=("breakpoints",), propose_policies=_propose_breakpoints, build_action=_build_breakpoints_action
)
SPLIT_BLOCK = Strategy(
    policy_fields=("block_split",),
    propose_policies=_propose_block_split,
    build_action=create_action_builder(FixCode.SPLIT_BLOCK),
)
