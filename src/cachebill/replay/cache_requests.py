"""Turning calls into the requests that the simulator takes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from cachebill.core.chunks import get_chunks
from cachebill.core.node_values import NodeValues
from cachebill.core.prompt import Block, Prompt
from cachebill.core.tree import VisitedNodes
from cachebill.rates.cache_models import CachePositions, get_cache_model
from cachebill.rates.rules import CacheRules
from cachebill.replay.linking import LinkedCalls
from cachebill.replay.policies import Anchor, Breakpoint, Policy
from cachebill.replay.radix_tree import PathCompressor, RadixTree
from cachebill.replay.scope_state import InferredTree
from cachebill.replay.simulator import NO_CALL, CachePoint, CacheRequest
from cachebill.replay.token_offsets import PromptMeasurer

_DEFAULT_DURATION_SECONDS = 0.2
"""With no logged duration, two calls overlap only when no model could have started to respond between them."""
_UNKNOWN_OFFSET = -1
LOOKBACK_TURNS = 4
"""The turns that are assumed to fit in a breakpoint's lookback window, where the log does not show their blocks."""
_MAX_SIBLINGS = 4
"""A new block is compared with this many of the latest blocks that had the same parent."""
_MAX_OBSERVED_READ_ERROR = 0.1
"""An earlier call's logged read replaces the estimate of a shared prefix if they differ by less than this fraction."""


def iter_radix_requests(
    tree: RadixTree,
    calls: LinkedCalls,
    call_indexes: Iterable[int],
    rules_column: Sequence[CacheRules],
    policy: Policy,
    *,
    is_rerouted: bool = False,
    durations: Sequence[float] = (),
) -> Iterator[CacheRequest]:
    """Yield the requests of calls in a radix tree: usage alone, a trace, or bodies sent to a best-effort cache."""
    parents, token_offsets, ancestor_points = tree.parents, tree.token_offsets, tree.ancestor_points
    leaf_entries, branch_entries, prompt_sizes = tree.leaf_entries, tree.branch_entries, tree.prompt_tokens
    last_breakpoints, long_breakpoints = tree.last_breakpoint_tokens, tree.long_breakpoint_tokens
    times, breakpoints, ttl_index = calls.get_column("time"), policy.breakpoints, policy.ttl_index
    min_reads = _get_min_reads(tree, calls, policy, is_rerouted) if isinstance(tree, InferredTree) else ()
    burst_durations = tree.burst_durations if isinstance(tree, InferredTree) else {}
    lookup_only_entries = tree.lookup_only_entries
    learned_entries: set[int] = set()  # For a cache that stores a prefix only after two prompts have diverged there.
    rules: CacheRules | None = None
    for index in call_indexes:
        if rules_column[index] is not rules:
            rules = rules_column[index]
            model = get_cache_model(rules)
            is_best_effort, learns_prefixes = model.is_best_effort, rules.learns_prefixes
            # A request that finds its entry needs an earlier one only to tell which tokens have the long TTL.
            live_seconds = -1 if model.rebills_ttl_upgrade else model.short_ttl_seconds
        leaf, branch, prompt_tokens = leaf_entries[index], branch_entries[index], prompt_sizes[index]
        shared_tokens, leaf_tokens = token_offsets[branch], token_offsets[leaf]
        end_tokens = leaf_tokens if leaf_tokens < prompt_tokens else prompt_tokens
        last, long, min_read = last_breakpoints[index], long_breakpoints[index], min_reads[index] if min_reads else 0
        if is_best_effort:
            last, shared_tokens = end_tokens, shared_tokens + tree.extra_shared_tokens[index]
        first = last
        if breakpoints is not None:
            first, last, long = _resolve_breakpoints(breakpoints, end_tokens)
        elif ttl_index is not None:
            long = last if ttl_index else 0

        points: list[CachePoint] = []
        entry = leaf
        while entry != branch:
            points.append((entry, token_offsets[entry], True))
            entry = parents[entry]
        if branch:
            points.append((branch, shared_tokens, branch not in lookup_only_entries or branch == leaf))
            points += ancestor_points[branch]
        if is_best_effort and lookup_only_entries:
            points = [(entry, tokens, True) for entry, tokens, _ in points]
        if policy.long_ttl_max_growth:
            previous = calls.predecessors[index]
            repeated_tokens = 0 if previous == NO_CALL else min(shared_tokens, prompt_sizes[previous])
            idle_seconds = 0.0 if previous == NO_CALL else times[index] - times[previous]
            is_long = policy.keeps_long_ttl(end_tokens, repeated_tokens, idle_seconds, rules)
            long = long if is_long else min(long, first if first < last else 0)
            is_live = previous != NO_CALL and branch == leaf_entries[previous] and idle_seconds <= live_seconds
            points = points if is_live else _add_lookback_points(points, tree, branch)
        if last < end_tokens:
            points, min_read = [point for point in points if point[1] <= last], min(min_read, last)
        if learns_prefixes:
            points = [(entry, tokens if entry in learned_entries else 0, True) for entry, tokens, _ in points]
            learned_entries.update((leaf, branch))
        duration = durations[index] if durations else burst_durations.get(index, 0.0)
        yield CacheRequest(
            index, rules, times[index], prompt_tokens, points, first, last, long, shared_tokens, duration, min_read
        )


def _add_lookback_points(points: list[CachePoint], tree: RadixTree, entry: int) -> list[CachePoint]:
    """Return `points` and lookups of the turns before `entry`, which can outlive it only where TTLs differ by call."""
    lookups = [(entry := tree.parents[entry], tree.token_offsets[entry], False) for _ in range(LOOKBACK_TURNS)]
    return sorted([*points, *filter(itemgetter(0), lookups)], key=itemgetter(1), reverse=True)


def _get_min_reads(tree: InferredTree, calls: LinkedCalls, policy: Policy, is_rerouted: bool) -> Sequence[int]:
    """Return, by call, the read that the replay must give, since the tree was inferred from reads that happened.

    On another endpoint or under a shorter TTL, the logged reads prove only the entries from before the log.
    """
    reads = calls.get_column("read")
    if not is_rerouted and not (policy.may_shorten_ttl and tree.long_ttl_endpoint_ids):
        return reads
    return [
        tree.preexisting_tokens.get(index, 0) if is_rerouted or endpoint_id in tree.long_ttl_endpoint_ids else read
        for index, (endpoint_id, read) in enumerate(zip(calls.get_column("endpoint_id"), reads, strict=True))
    ]


def _resolve_breakpoints(breakpoints: Sequence[Breakpoint], end_tokens: int) -> tuple[int, int, int]:
    """Return the token offsets of the first breakpoint, the last one, and the last one with the long TTL."""
    first = last = long = 0
    for breakpoint in breakpoints:
        if isinstance(breakpoint.position, int):
            last = min(breakpoint.position, end_tokens)
        elif breakpoint.position == Anchor.LAST:
            last = end_tokens
        first, long = first or last, last if breakpoint.ttl_index else long
    return first, last, long


class BodyCall(NamedTuple):
    """A call with a request body, as a scenario sends it."""

    call_index: int
    prompt: Prompt
    rules: CacheRules
    scope: object
    positions: CachePositions | None
    """None for a cache with no breakpoints."""

    def get_layout(self) -> Hashable:
        """Return all that its request depends on within one table, endpoint and tree, except for the TTLs."""
        writes, lookups = self.positions or ((), ())
        return self.prompt.leaf, self.scope, *dict(writes), frozenset(lookups)


class BodyRequests:
    """The requests of some calls with bodies. Policies that differ only in TTLs and pings can share them."""

    def __init__(self, measurer: PromptMeasurer, calls: Iterable[BodyCall]) -> None:
        self.measurer = measurer
        self.breakpoint_builder, self.tree_builder = BreakpointRequestBuilder(measurer), BodyTreeBuilder(measurer)
        for index, prompt, rules, scope, positions in calls:
            if positions:
                self.breakpoint_builder.add_call(index, prompt, rules, scope, positions)
            else:
                self.tree_builder.add_call(index, prompt, rules, scope)

    def copy_requests(self, calls: Iterable[BodyCall]) -> Iterator[CacheRequest]:
        """Yield the requests of `breakpoint_builder` with the TTLs of `calls`, which have the same layouts."""
        all_writes = (call.positions.writes for call in calls if call.positions)
        for request, writes in zip(self.breakpoint_builder.requests, all_writes, strict=True):
            offsets = (tokens for _, tokens, is_write in request.points if is_write)
            offsets_by_node = dict(zip(sorted(dict(writes), reverse=True), offsets, strict=True))
            long_offsets = (offsets_by_node[node] for node, is_long in writes if is_long)
            yield replace(request, long_breakpoint_tokens=max(long_offsets, default=0))


class BreakpointRequestBuilder:
    """Builds requests from bodies, for a cache that has entries only at breakpoints."""

    def __init__(self, measurer: PromptMeasurer) -> None:
        self._measurer, self._calls, self._tree = measurer, measurer.calls, measurer.tree
        self._resolver = self._calls.get_resolver(self._tree)
        self._times, self._durations = map(self._calls.get_column, ("time", "duration"))
        self._entries_by_scope: dict[object, NodeValues] = defaultdict(lambda: NodeValues(measurer.tree))
        self._seen_nodes_by_scope: dict[object, VisitedNodes] = defaultdict(lambda: VisitedNodes(measurer.tree))
        self.entry_count = 1
        self.requests: list[CacheRequest] = []
        self.stored_tokens: dict[int, int] = {}
        """By call, the length of the longest entry ever written on its path, whether or not it looks that entry up."""

    def add_call(self, index: int, prompt: Prompt, rules: CacheRules, scope: object, positions: CachePositions) -> None:
        """Append the request of call `index`, sent as `prompt` to a cache with `rules`."""
        entries, estimator = self._entries_by_scope[scope], self._measurer.get_estimator(index)
        logged_rules, usage = self._calls.rules_column[index], self._calls.get_logged_usage(index)
        writes, lookups = positions
        branch_node = self._seen_nodes_by_scope[scope].add_path(prompt.leaf)
        stored_node = entries.find_nearest(branch_node)
        written_nodes = dict(writes).keys()
        nodes = sorted(written_nodes | (lookups & entries.keys()), reverse=True)

        prompt_tokens = self._measurer.get_prompt_tokens(index, prompt, usage.prompt)
        logged_prompt, logged_writes = self._calls.get_prompt(index), []
        if prompt_tokens and prompt.leaf == logged_prompt.leaf:
            is_as_sent = prompt is logged_prompt and rules is logged_rules
            logged_writes = (
                writes if is_as_sent else self._resolver.find_cache_positions(logged_prompt, logged_rules)[0]
            )
        leaf_offset = estimator.get_leaf_offset(prompt_tokens, logged_rules)
        measured_nodes = [*nodes, *dict(logged_writes), branch_node, stored_node]
        offsets = estimator.estimate_offsets(prompt.leaf, leaf_offset, measured_nodes)
        estimator.store_offsets(offsets, [*written_nodes, prompt.leaf])
        if logged_writes:
            # This changes the offsets of later calls only: a call's own cache counts never enter its prediction.
            estimator.calibrate_offsets(offsets, logged_writes, usage, logged_rules.minimum_tokens)

        for node in written_nodes:
            if node not in entries:
                entries[node], self.entry_count = self.entry_count, self.entry_count + 1
        self.stored_tokens[index] = offsets[stored_node]
        breakpoints, time = [offsets[node] for node in written_nodes], self._times[index]
        request = CacheRequest(
            index,
            rules,
            time,
            prompt_tokens=prompt_tokens or offsets[prompt.leaf] + estimator.get_trailing_tokens(logged_rules),
            points=[(entries[node], offsets[node], node in written_nodes) for node in nodes],
            first_breakpoint_tokens=min((size for size in breakpoints if size >= rules.minimum_tokens), default=0),
            last_breakpoint_tokens=max(breakpoints, default=0),
            long_breakpoint_tokens=max((offsets[node] for node, is_long in writes if is_long), default=0),
            shared_tokens=offsets[branch_node],
            duration=(self._durations[index] or _DEFAULT_DURATION_SECONDS) if time else 0.0,
            answered_call_index=self._find_answered_call(index),
        )
        self.requests.append(request)

    def _find_answered_call(self, index: int) -> int:
        """Return the predecessor if it seems to be in flight although call `index` contains its response."""
        predecessor = self._calls.predecessors[index]
        if predecessor == NO_CALL or self._times[index] > self._times[predecessor] + self._durations[predecessor] + 1:
            return NO_CALL
        tree, predecessor_leaf = self._tree, self._calls.get_prompt(predecessor).leaf
        node = tree.find_child(predecessor_leaf, self._calls.get_prompt(index).leaf)
        is_response = node and tree.parents[node] == predecessor_leaf and tree.get_block(node).role == "assistant"
        return predecessor if is_response else NO_CALL


class BodyTreeBuilder:
    """Builds the radix tree of bodies that are sent to a cache with no breakpoints."""

    def __init__(self, measurer: PromptMeasurer) -> None:
        self._measurer, self._calls, self._prefix_tree = measurer, measurer.calls, measurer.tree
        self.tree = RadixTree(len(self._calls))
        self.call_indexes: list[int] = []
        self._compressor = PathCompressor(measurer.tree, self.tree)
        self._output_tokens_by_entry: dict[int, int] = {}
        self._leaves_by_scope: dict[object, VisitedNodes] = defaultdict(lambda: VisitedNodes(measurer.tree))
        self._later_children: dict[tuple[object, int], list[int]] = defaultdict(list)
        """By scope and node, the children other than that in the first prompt which had the node."""
        self._observed_reads: dict[int, int] = {}
        """By branch entry, the logged read of the latest call that diverged there."""

    def add_call(self, index: int, prompt: Prompt, rules: CacheRules, scope: object) -> None:
        """Insert call `index`, sent as `prompt` to a cache with `rules`."""
        tree, prefix_tree, end_nodes = self.tree, self._prefix_tree, self._compressor.end_nodes
        estimator, usage = self._measurer.get_estimator(index), self._calls.get_logged_usage(index)
        leaf, branch = self._compressor.insert_prompt(scope, prompt.leaf)
        tree.token_offsets.extend(_UNKNOWN_OFFSET if node else 0 for node in end_nodes[len(tree.token_offsets) :])
        branch_node = end_nodes[branch]
        new_node = prefix_tree.find_child(branch_node, prompt.leaf)
        self._leaves_by_scope[scope].add_path(prompt.leaf, prompt.leaf)
        prompt_tokens = self._measurer.get_prompt_tokens(index, prompt, usage.prompt)
        offsets = estimator.estimate_offsets(prompt.leaf, prompt_tokens, [branch_node, new_node or branch_node])
        estimator.store_offsets(offsets, (prompt.leaf, branch_node))
        for entry, node in ((leaf, prompt.leaf), (branch, branch_node)):
            if tree.token_offsets[entry] == _UNKNOWN_OFFSET:
                tree.token_offsets[entry] = offsets[node]
        tree.leaf_entries[index], tree.branch_entries[index] = leaf, branch
        tree.prompt_tokens[index] = tree.last_breakpoint_tokens[index] = offsets[prompt.leaf]
        tree.long_breakpoint_tokens[index] = offsets[prompt.leaf] if prompt.has_long_ttl else 0

        first_new_block = prefix_tree.get_block(new_node) if new_node else None
        if first_new_block and first_new_block.role == "assistant" and branch in self._output_tokens_by_entry:
            tree.extra_shared_tokens[index] = self._output_tokens_by_entry[branch] if rules.caches_output else 0
        elif first_new_block:
            first_child = prefix_tree.find_child(branch_node, self._leaves_by_scope[scope].get_value(branch_node))
            children = [first_child, *self._later_children[scope, branch_node][-_MAX_SIBLINGS:]][-_MAX_SIBLINGS:]
            siblings = map(prefix_tree.get_block, filter(None, children))
            fraction = max((_get_common_fraction(first_new_block, sibling) for sibling in siblings), default=0.0)
            shared_tokens = offsets[branch_node] + int(fraction * (offsets[new_node] - offsets[branch_node]))
            observed_read = self._observed_reads.get(branch, 0)
            if abs(observed_read - shared_tokens) < _MAX_OBSERVED_READ_ERROR * shared_tokens:
                shared_tokens = observed_read
            tree.extra_shared_tokens[index] = shared_tokens - tree.token_offsets[branch]
            if usage.read and rules == self._calls.rules_column[index]:
                self._observed_reads[branch] = usage.read
        if new_node:
            self._later_children[scope, branch_node].append(new_node)
        self._output_tokens_by_entry[leaf] = usage.output
        self.call_indexes.append(index)


def _get_common_fraction(block: Block, other_block: Block) -> float:
    """Return the fraction of `block` that is a common prefix with `other_block`."""
    if (block.kind, block.role) != (other_block.kind, other_block.role):
        return 0.0
    chunks = get_chunks(block)
    common_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(chunks, get_chunks(other_block), strict=False))
    return sum(chunk.characters for chunk, _ in common_pairs) / (sum(chunk.characters for chunk in chunks) or 1)
