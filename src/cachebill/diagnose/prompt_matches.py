"""Each prompt matched with the most similar earlier prompt, and which of their differences caused a miss."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import replace

from cachebill.core.call import AGENTS
from cachebill.core.prompt import is_static_block
from cachebill.core.tree import ROOT, PrefixTree
from cachebill.diagnose.causes import NOISE_TOKENS, SCOPE_CAUSES, Cause, Pattern
from cachebill.diagnose.divergence import ChangeKind, Divergence
from cachebill.diagnose.layout import PromptLayout, get_start_offset
from cachebill.diagnose.metadata_changes import find_scope_change, get_routing_key
from cachebill.diagnose.observations import BodyCall
from cachebill.diagnose.prompt_diff import PromptDiff, diff_prompts
from cachebill.diagnose.prompt_index import PromptIndex, SimilarPrompt
from cachebill.diagnose.text_diff import ValueType
from cachebill.replay.predictions import MissReason, Replay

_MIN_RELATED_TOKENS = 1024
_MIN_REPEATED_FRACTION = 0.9
"""If this much of the earlier prompt recurs, its own token count is more exact than positions in the new prompt."""
_MAX_TEXT_VARIANTS = 4
"""How many stable versions of a text count as variants, as in an A/B test. More are a volatile value."""
_MAX_VALUE_VARIANTS = 2
"""The same limit where the difference is a short value, such as a name."""
_SUMMARY_PATTERN = re.compile(r"\bsummary\b|conversation so far|(previous|earlier) conversation", re.IGNORECASE)
_SUMMARY_SEARCH_LENGTH = 200


class PromptMatch:
    """A call and the earlier call whose prompt is most similar.

    An *offset* is in the prefix tree's estimated tokens. A *token* position is scaled to the call's own usage.
    """

    def __init__(self, replay: Replay, calls: Mapping[int, BodyCall], call: BodyCall, similar: SimilarPrompt) -> None:
        self._replay, self._tree, self.call = replay, replay.calls.tree, call
        self.earlier_index, self.is_reversion = similar.call_index, similar.is_reversion
        self.earlier = None if similar.call_index is None else calls[similar.call_index]
        self.is_extension = self.earlier is not None and similar.diff is None
        """Whether the prompt repeats the whole earlier prompt, and possibly appends to it."""
        shared_node = self.earlier.prompt.leaf if self.earlier and self.is_extension else ROOT
        diff = similar.diff or PromptDiff(
            (), shared_node, ((0, self._tree.token_offsets[shared_node]),), self.is_extension, 0
        )
        self.shared_node, self.is_continuation = diff.shared_node, diff.is_continuation
        self._common_ranges, self._static_prefix_tokens = diff.common_ranges, diff.static_prefix_tokens
        self._end_tokens = {ROOT: 0}
        self.is_variant = False
        """Whether this is the first use of one of a few stable prompts, which is a cold start and not a miss."""
        self.heartbeat: tuple[int, Divergence] | None = None
        """A call that would have refreshed the earlier call's entry, and the difference that prevented it."""
        self.divergences: list[Divergence] = []
        if self.earlier and self._is_related(diff.divergences):
            divergences = self._select_divergences(diff.divergences)
            if not (diff.divergences or self.is_extension):
                predecessor = None if call.predecessor_index is None else calls.get(call.predecessor_index)
                divergences += self._detect_compaction(predecessor)
            self.divergences = [*self._detect_scope_change(self.earlier), *divergences]
        else:
            self._common_ranges = ()

    def get_token_position(self, offset: float) -> int:
        if offset <= 0:
            return 0
        if offset == self._tree.token_offsets[self.shared_node]:
            return self._get_end_token(self.shared_node)
        tree, node = self._tree, self._find_node(offset)
        start, end = self._get_end_token(tree.parents[node]), self._get_end_token(node)
        return round(
            start + (end - start) * (offset - get_start_offset(tree, node)) / (tree.get_block(node).tokens or 1)
        )

    def count_common_tokens(self, start_token: int, end_token: int) -> int:
        """Return how many tokens in [`start_token`, `end_token`) the earlier prompt also had."""
        overlaps = (max(0, min(end_token, high) - max(start_token, low)) for low, high in self._common_token_ranges)
        # Positions are estimates, so the ranges can overlap each other.
        return min(max(0, end_token - start_token), sum(overlaps))

    def find_last_matching_node(self) -> int:
        """Return the node in which the matching prefix ends, even partway through it, or `ROOT` if nothing matches."""
        end = self._common_ranges[-1][1] if self._common_ranges else 0
        return (
            self._find_node(end)
            if end - self._tree.token_offsets[self.shared_node] >= NOISE_TOKENS
            else self.shared_node
        )

    @cached_property
    def _common_token_ranges(self) -> list[tuple[int, int]]:
        ranges = [(self.get_token_position(start), self.get_token_position(end)) for start, end in self._common_ranges]
        earlier, call = self.earlier, self.call
        if not (earlier and self.divergences and self.is_continuation and earlier.is_single_prompt):
            return ranges
        repeated_fraction = min(1, self._sum_common_after(0) / (self._tree.token_offsets[earlier.prompt.leaf] or 1))
        is_comparable = earlier.basis is call.basis and earlier.record.endpoint.model == call.record.endpoint.model
        if is_comparable and repeated_fraction >= _MIN_REPEATED_FRACTION:
            missing_tokens = round(repeated_fraction * earlier.prompt_tokens) - sum(high - low for low, high in ranges)
            ranges[-1] = ranges[-1][0], ranges[-1][1] + missing_tokens
        return ranges

    def _find_node(self, offset: float) -> int:
        """Return the first node of the prompt that ends at `offset` or later, or else its last."""
        offsets, node = self._tree.token_offsets, self.call.prompt.leaf
        for nodes in self._tree.iter_chains(node):
            if offsets[nodes.start] < offset:
                index = bisect_left(nodes, offset, key=offsets.__getitem__)
                return nodes[index] if index < len(nodes) else node
            node = nodes.start
        return node

    def _get_end_token(self, node: int) -> int:
        if node not in self._end_tokens:
            end_token = self._replay.get_token_offset(self.call.call_index, node)
            self._end_tokens[node] = min(end_token, self.call.prompt_tokens)
        return self._end_tokens[node]

    def _sum_common_after(self, offset: float) -> float:
        return sum(max(0, high - max(low, offset)) for low, high in self._common_ranges)

    def _is_related(self, differences: Sequence[Divergence]) -> bool:
        """Return whether one prompt derives from the other. Two applications can share a tool or a sentence."""
        static_tokens = self._static_prefix_tokens
        required_tokens = min(
            _MIN_RELATED_TOKENS, (static_tokens or self._tree.token_offsets[self.call.prompt.leaf]) / 2
        )
        return (
            self.is_continuation
            or any(difference.has_generated_value and difference.offset < static_tokens for difference in differences)
            or self._sum_common_after(0) >= required_tokens
        )

    def _select_divergences(self, differences: Sequence[Divergence]) -> list[Divergence]:
        """Return the differences that invalidate reusable content. If none does, nothing after them is reusable."""
        divergences = list(filter(self._invalidates_content, differences))
        if differences and not divergences:
            offset = differences[0].offset
            self._common_ranges = tuple((low, min(high, offset)) for low, high in self._common_ranges if low < offset)
        return divergences

    def _invalidates_content(self, difference: Divergence) -> bool:
        """Return False for changed text with no stable content around it, which only starts the call's own input."""
        if difference.cause is not Cause.VOLATILE_PREFIX:
            return True
        tree, cache_model, static_tokens = self._tree, self.call.cache_model, self._static_prefix_tokens
        # A best-effort cache reads up to the change without a breakpoint, so the end of a long block is safe.
        if cache_model.is_best_effort and difference.offset >= max(1, cache_model.rules.minimum_tokens):
            return self._sum_common_after(difference.offset) >= NOISE_TOKENS or self._has_history()
        start = get_start_offset(tree, difference.new_nodes[0]) if difference.new_nodes else difference.offset
        stable_tokens = self._sum_common_after(start)
        if stable_tokens >= NOISE_TOKENS:
            return True
        # The rest is for the small prompts of tests. A change after a breakpoint is in the right position.
        if any(tree.token_offsets[breakpoint.node] <= start for breakpoint in self.call.prompt.breakpoints):
            return False
        is_small_edit = difference.change_kind is ChangeKind.EDITED and stable_tokens >= static_tokens / 4
        return self._has_history() or (start < static_tokens and (difference.has_generated_value or is_small_edit))

    def _has_history(self) -> bool:
        blocks = map(self._tree.get_block, self._tree.iter_ancestors(self.call.prompt.leaf))
        return self.is_continuation and any(block.role == "assistant" for block in blocks)

    def _detect_scope_change(self, earlier: BodyCall) -> Iterator[Divergence]:
        old, new = earlier.record, self.call.record
        if old.endpoint is new.endpoint and old.labels == new.labels:
            return
        if change := find_scope_change(old, new, self.call.cache_model):
            # `earlier` is the best match in any scope, but the call's own scope may have held as long a prefix.
            matching_tokens = self.get_token_position(self._tree.token_offsets[self.shared_node])
            is_longer_match = matching_tokens - self.call.shared_tokens >= min(NOISE_TOKENS, matching_tokens / 2) > 0
            if is_longer_match or (self.is_continuation and not self.is_extension):
                yield change

    def _detect_compaction(self, predecessor: BodyCall | None) -> Iterator[Divergence]:
        """Yield a compaction that kept no turn. Only the log or a session id tells it from a new conversation."""
        tree, prompt, detail = self._tree, self.call.prompt, self.call.record.detail
        shared_offset, is_logged = tree.token_offsets[self.shared_node], detail is not None and detail.is_compacted
        new_tokens = tree.token_offsets[prompt.leaf] - shared_offset
        has_halved = (
            predecessor is not None and tree.token_offsets[predecessor.prompt.leaf] - shared_offset > 2 * new_tokens
        )
        if not (is_logged or has_halved):
            return
        node = tree.find_child(self.shared_node, prompt.leaf)
        if node and (is_logged or _SUMMARY_PATTERN.search(tree.get_block(node).text or "", 0, _SUMMARY_SEARCH_LENGTH)):
            description = "the history was replaced by a summary"
            yield Divergence(Cause.COMPACTED, tree.get_json_path(prompt, node), description, shared_offset, (node,))


def match_prompts(
    replay: Replay, calls: Mapping[int, BodyCall], index: PromptIndex, allow_variants: bool
) -> list[PromptMatch]:
    """Return a match for each of `calls`, which are in time order, and add their prompts to `index`."""
    matches = {
        call_index: PromptMatch(replay, calls, call, index.add_prompt(call_index, call.prompt, call.predecessor_index))
        for call_index, call in calls.items()
    }
    _mark_new_agent_threads(matches.values())
    if allow_variants:
        _mark_variants(replay.calls.tree, index, list(matches.values()))
    _reclassify_repeated_edits(matches)
    _find_heartbeats(replay.calls.tree, matches.values())
    return list(matches.values())


def _mark_new_agent_threads(matches: Iterable[PromptMatch]) -> None:
    """Remove the divergences between a coding agent's threads, each of which has its own tools and system prompt."""
    for match in matches:
        labels = match.call.record.labels
        if labels.client in AGENTS and match.earlier and not match.is_continuation:
            earlier_labels = match.earlier.record.labels
            if (labels.session, labels.thread) != (earlier_labels.session, earlier_labels.thread):
                match.is_variant, match.divergences = True, []


def _mark_variants(tree: PrefixTree, index: PromptIndex, matches: Sequence[PromptMatch]) -> None:
    """Remove the divergences of new conversations that use one of a few reused prompts, models or accounts."""
    starts = [match for match in matches if match.earlier and not (match.is_continuation or match.is_variant)]
    divergence_counts = Counter(
        (divergence.cause, divergence.json_path) for match in starts for divergence in match.divergences
    )
    branch_counts = Counter(match.shared_node for match in starts)
    has_scope_change = any(cause in SCOPE_CAUSES for cause, _ in divergence_counts)
    scope_counts = Counter(
        get_routing_key(match.call.record, match.call.cache_model) for match in matches if has_scope_change
    )

    def is_variant(call: BodyCall, divergence: Divergence) -> bool:
        is_text = all(edit.value_type is ValueType.TEXT for edit in divergence.edits)
        variant_count = 1 + divergence_counts[divergence.cause, divergence.json_path]
        max_variants = _MAX_TEXT_VARIANTS if is_text else _MAX_VALUE_VARIANTS
        if divergence.is_reordering or divergence.has_generated_value or variant_count > max_variants:
            return False
        if divergence.cause in SCOPE_CAUSES:
            return scope_counts[get_routing_key(call.record, call.cache_model)] > 1
        return index.is_branch_reused(call.call_index)

    for match in starts:
        call = match.call
        if _is_ping(call):
            continue  # A keep-alive ping must match the prompt that it warms, so it is never a variant.
        divergences = [divergence for divergence in match.divergences if not is_variant(call, divergence)]
        has_own_static_prefix = (
            index.is_branch_reused(call.call_index)
            and is_static_block(tree.get_block(index.get_first_new_node(call.call_index)))
            and branch_counts[match.shared_node] < _MAX_TEXT_VARIANTS
        )
        match.is_variant = not divergences and (has_own_static_prefix or bool(match.divergences))
        match.divergences = divergences


def _find_heartbeats(tree: PrefixTree, matches: Iterable[PromptMatch]) -> None:
    """Set `heartbeat` where a conversation's entry expired although calls with its history spanned the gap."""
    matches_by_conversation: dict[object, list[PromptMatch]] = defaultdict(list)
    conversation_keys: dict[int, object] = {}
    for match in matches:
        call, earlier, labels = match.call, match.earlier, match.call.record.labels
        key: object = (labels.session, labels.thread) if labels.session else call.call_index
        if earlier and not labels.session and (match.is_continuation or _is_ping(call)):
            key = conversation_keys[earlier.call_index]
        conversation_keys[call.call_index], conversation = key, matches_by_conversation[key]
        if earlier and match.is_extension and call.miss_reason is MissReason.EXPIRED:
            between = conversation[bisect_right(conversation, earlier.call_index, key=attrgetter("call.call_index")) :]
            times = [earlier.record.time, *(other.call.record.time for other in (*between, match))]
            if between and max(end - start for start, end in pairwise(times)) <= earlier.expiry_time - times[0]:
                match.heartbeat = _diff_heartbeat(tree, earlier, between[0].call)
            for other in between if match.heartbeat else ():
                other.divergences = [replace(divergence, pattern=Pattern.HEARTBEAT) for divergence in other.divergences]
        conversation.append(match)


def _diff_heartbeat(tree: PrefixTree, earlier: BodyCall, call: BodyCall) -> tuple[int, Divergence] | None:
    """Return the first difference that kept `call` from reading the entry of `earlier`, if it was meant to read it."""
    diff = diff_prompts(PromptLayout(tree, earlier.prompt), PromptLayout(tree, call.prompt))
    first = find_scope_change(earlier.record, call.record, call.cache_model) or next(iter(diff.divergences), None)
    if first is None or not (diff.is_continuation or _is_ping(call)):
        return None
    description = f"{first.description} in the heartbeats between two turns, so they did not refresh the cache entry"
    return call.call_index, replace(first, description=description, pattern=Pattern.HEARTBEAT)


def _is_ping(call: BodyCall) -> bool:
    return call.prompt.is_prewarm or call.record.usage.output == 1


def _reclassify_repeated_edits(matches: Mapping[int, PromptMatch]) -> None:
    """Reclassify a message that changes on consecutive calls as volatile content, such as retrieved text."""

    def get_edited_paths(match: PromptMatch) -> set[str]:
        return {
            divergence.json_path
            for divergence in match.divergences
            if divergence.cause is Cause.HISTORY_EDITED and divergence.new_nodes and divergence.old_nodes
        }

    volatile_paths: set[str] = set()
    for match in matches.values():
        if match.divergences and match.earlier:
            volatile_paths |= get_edited_paths(match) & get_edited_paths(matches[match.earlier.call_index])
    for match in matches.values():
        match.divergences = [
            replace(divergence, cause=Cause.VOLATILE_PREFIX)
            if divergence.cause is Cause.HISTORY_EDITED and divergence.json_path in volatile_paths
            else divergence
            for divergence in match.divergences
        ]
