"""Block-level diff of two prompts: every divergence, and all the content that they have in common."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from heapq import nsmallest
from itertools import compress, pairwise
from operator import ne
from typing import NamedTuple

from msgspec import Struct

from cachebill.core.formatting import format_count
from cachebill.core.node_store import get_common_prefix_length
from cachebill.diagnose.causes import NOISE_TOKENS, Cause, Pattern
from cachebill.diagnose.divergence import (
    ChangeKind,
    Divergence,
    build_key_order_divergence,
    diff_settings,
    diff_tools,
)
from cachebill.diagnose.layout import PromptLayout, get_blocks, get_start_offset
from cachebill.diagnose.text_diff import (
    FractionRange,
    TextDiff,
    TextEdit,
    ValueType,
    diff_blocks,
)

type OffsetRange = tuple[float, float]
"""A range in the prefix tree's estimated tokens from the start of a prompt."""

_VOLATILE_VALUE_TYPES = (ValueType.TIME, ValueType.DATE, ValueType.ID, ValueType.COUNTER)
_MIN_EDIT_SIMILARITY = 0.5
"""The fraction of a block that must be unchanged for it to be an edit of the old block, not a replacement."""
_MIN_COMMON_TOKENS = 32
"""A replacement block that shares fewer tokens with the old block shares them by coincidence."""
_MAX_TRIED_OCCURRENCES = 8
_MAX_PROBED_BLOCKS = 8
_MIN_STEP_TURNS = 4
"""Dropping this many turns at once is truncation in steps, and not a window that slides on every turn."""


class PromptDiff(Struct, frozen=True):
    divergences: tuple[Divergence, ...]
    """In render order. Empty if the new prompt extends the old one, or if nothing after the first difference recurs."""
    shared_node: int
    """The last node of the common prefix."""
    common_ranges: tuple[OffsetRange, ...]
    """All content that the old prompt also has, before and after the divergences."""
    is_continuation: bool
    """Whether the new prompt continues or repeats the old prompt's conversation."""
    static_prefix_tokens: int
    """The estimated size of the new prompt's tools and system prompt."""

    @property
    def common_tokens(self) -> float:
        return sum(end - start for start, end in self.common_ranges)


def diff_prompts(old: PromptLayout, new: PromptLayout) -> PromptDiff:
    """Return the differences from `old` to `new`, which must be in the same prefix tree."""
    builder = _DiffBuilder(old, new)
    builder.add_tools()
    builder.add_system()
    builder.add_turns()
    return PromptDiff(
        tuple(sorted([*diff_settings(old, new), *builder.divergences], key=lambda divergence: divergence.offset)),
        new.tree.find_common_ancestor(old.prompt.leaf, new.prompt.leaf),
        _merge_adjacent_ranges(builder.common_ranges),
        builder.is_continuation,
        new.static_prefix_tokens,
    )


def compute_max_common_tokens(old: PromptLayout, new: PromptLayout) -> int:
    """Return an upper bound on the `common_tokens` of their diff, from the last few blocks of `new`.

    Of consecutive blocks that `old` lacks, only the first can count as an edit of one that it has.
    """
    digests, keys = old.turn_digests.tobytes(), new.get_keys(new.turns[-_MAX_PROBED_BLOCKS:])
    blocks = [new.tree.blocks[key] for key in keys]
    is_missing = [digests.rfind(block.unordered.to_bytes(8, sys.byteorder)) < 0 for block in blocks]
    replaced_blocks = compress(blocks[1:], map(all, pairwise(is_missing)))
    return new.tree.token_offsets[new.prompt.leaf] - sum(block.tokens for block in replaced_blocks)


class _Hunk(NamedTuple):
    """Consecutive nodes of the old prompt, and the nodes that are aligned with them in the new prompt."""

    is_equal: bool
    """Ignores key order and message boundaries."""
    old_nodes: Sequence[int]
    new_nodes: Sequence[int]


class _DiffBuilder:
    """Collects divergences and common ranges, one section at a time in render order."""

    def __init__(self, old: PromptLayout, new: PromptLayout) -> None:
        self._old, self._new, self._tree = old, new, new.tree
        self._offset = 0
        """The end of the last node processed in the new prompt."""
        self.divergences: list[Divergence] = []
        self.common_ranges: list[OffsetRange] = []
        self.is_continuation = False

    def add_tools(self) -> None:
        tree, new_tools = self._tree, self._new.tools
        if new_tools and new_tools == self._old.tools and _is_consecutive(self._new, new_tools):
            self.common_ranges.append((get_start_offset(tree, new_tools[0]), tree.token_offsets[new_tools[-1]]))
        else:
            old_names = {tree.get_block(node).name for node in self._old.tools}
            self.divergences += diff_tools(self._old, self._new)
            common_tools = (node for node in new_tools if tree.get_block(node).name in old_names)
            self.common_ranges += map(self._get_range, common_tools)
        self._offset = tree.token_offsets[new_tools[-1]] if new_tools else 0

    def add_system(self) -> None:
        old, new = self._old.system, self._new.system
        old_digests, new_digests = (
            array("Q", [block.unordered for block in get_blocks(self._tree, nodes)]) for nodes in (old, new)
        )
        for is_equal, old_nodes, new_nodes in _align_blocks(old, old_digests, new, new_digests):
            if is_equal:
                self._add_equal(old_nodes, new_nodes)
            elif len(old_nodes) == len(new_nodes):
                for old_node, new_node in zip(old_nodes, new_nodes, strict=True):
                    self._add_replacement(Cause.VOLATILE_PREFIX, [old_node], [new_node])
            else:
                self._add_replacement(Cause.VOLATILE_PREFIX, old_nodes, new_nodes)

    def add_turns(self) -> None:
        hunks = list(_align_blocks(self._old.turns, self._old.turn_digests, self._new.turns, self._new.turn_digests))
        self.is_continuation = self._detect_continuation(hunks)
        for index, (is_equal, old_nodes, new_nodes) in enumerate(hunks):
            if is_equal:
                self._add_equal(old_nodes, new_nodes)
            elif self._replaces_suffix_with_reply(hunks[index:]):
                break
            elif index < len(hunks) - 1:
                self._add_changed_turns(old_nodes, new_nodes)
            elif old_nodes and new_nodes:
                self._add_different_ending(old_nodes[0], new_nodes[0])
            if not (self.is_continuation or is_equal) and self._new.count_assistant_blocks(new_nodes):
                break

    def _replaces_suffix_with_reply(self, hunks: Sequence[_Hunk]) -> bool:
        """Return whether a reply starts where the old prompt had only text for that one call, such as the time.

        Text that is appended to each request and kept out of the history is not an edit of the history.
        """
        old_suffix = (self._tree.get_block(node) for hunk in hunks for node in hunk.old_nodes)
        return (
            self.is_continuation
            and sum(len(hunk.old_nodes) for hunk in hunks) < len(self._old.turns)
            and self._new.count_assistant_blocks(hunks[0].new_nodes[:1]) > 0
            and all(block.kind == "text" and block.role != "assistant" for block in old_suffix)
        )

    def _detect_continuation(self, hunks: Sequence[_Hunk]) -> bool:
        old, new = self._old, self._new
        common_count = sum(len(hunk.new_nodes) for hunk in hunks if hunk.is_equal)
        if common_count == len(old.turns):
            return common_count > 0
        added_replies = sum(self._new.count_assistant_blocks(hunk.new_nodes) for hunk in hunks if not hunk.is_equal)
        common_replies = new.assistant_block_count - added_replies
        has_last_turn = any(hunk.is_equal and hunk.old_nodes[-1] == old.turns[-1] for hunk in hunks)
        # A reply such as "Done." can occur in any conversation, so a third of the replies must be in common.
        comparable_replies = min(old.assistant_block_count, new.assistant_block_count - 1)
        if common_count > common_replies > 0 and 3 * common_replies >= comparable_replies:
            # Few-shot examples also look like history, but the question after them is replaced and gets no reply.
            return added_replies > 0 or has_last_turn
        return added_replies > 0 and has_last_turn and old.assistant_block_count > 0

    def _add_changed_turns(self, old_nodes: Sequence[int], new_nodes: Sequence[int]) -> None:
        """Record turns that changed before other turns that did not."""
        roles = {self._tree.get_block(node).role.replace("tool", "user") for node in old_nodes}
        has_whole_turns = {"user", "assistant"} <= roles
        history = f"{format_count(len(old_nodes), 'block')} of history"
        if not self.is_continuation:
            self._add_replacement(Cause.VOLATILE_PREFIX, old_nodes, new_nodes)
        elif has_whole_turns and not new_nodes:
            message_roles = [block.role for block in get_blocks(self._tree, old_nodes) if block.starts_message]
            turn_count = message_roles.count("user") or message_roles.count("assistant")
            pattern = Pattern.STEP_TRUNCATION if turn_count >= _MIN_STEP_TURNS else None
            self._add_divergence(Cause.HISTORY_TRUNCATED, old_nodes, new_nodes, f"{history} dropped", pattern=pattern)
        elif (
            has_whole_turns
            and len(new_nodes) <= 2 < len(old_nodes)
            and self._count_tokens(new_nodes) < self._count_tokens(old_nodes)
        ):
            description = f"{history} replaced by {format_count(len(new_nodes), 'block')}"
            self._add_divergence(Cause.COMPACTED, old_nodes, new_nodes, description)
        else:
            self._add_replacement(Cause.HISTORY_EDITED, old_nodes, new_nodes)

    def _add_different_ending(self, old_node: int, new_node: int) -> None:
        """Record the first block of the final hunk: a new question, unless much of its text recurs after an edit."""
        diff = diff_blocks(self._tree.get_block(old_node), self._tree.get_block(new_node))
        fraction_after_edit = sum(end - start for start, end in diff.common_ranges if start > 0)
        if fraction_after_edit * self._tree.get_block(new_node).tokens >= NOISE_TOKENS:
            self._add_replacement(Cause.VOLATILE_PREFIX, [old_node], [new_node])
        elif diff.common_prefix_fraction:
            self._add_common_fractions(new_node, diff.common_ranges[:1])

    def _add_replacement(self, cause: Cause, old_nodes: Sequence[int], new_nodes: Sequence[int]) -> None:
        tree, diff = self._tree, TextDiff()
        if old_nodes and new_nodes:
            diff = diff_blocks(tree.get_block(old_nodes[0]), tree.get_block(new_nodes[0]))
        is_similar = diff.common_fraction >= _MIN_EDIT_SIMILARITY
        if diff.edits and (is_similar or diff.edits[0].value_type is not ValueType.TEXT):
            value_type, (start, end) = diff.edits[0].value_type, self._get_range(new_nodes[0])
            divergence = Divergence(
                Cause.VOLATILE_PREFIX if value_type in _VOLATILE_VALUE_TYPES else cause,
                self._new.get_json_path(new_nodes[0]),
                f"{value_type.noun_phrase} changed",
                start + diff.common_prefix_fraction * (end - start),
                tuple(new_nodes),
                tuple(old_nodes),
                diff.edits,
                ChangeKind.EDITED,
            )
            self.divergences.append(divergence)
        else:
            description = self._describe_replacement(old_nodes, new_nodes)
            self._add_divergence(cause, old_nodes, new_nodes, description, diff.edits)
        if new_nodes:
            if is_similar or diff.common_fraction * self._count_tokens(new_nodes[:1]) >= _MIN_COMMON_TOKENS:
                self._add_common_fractions(new_nodes[0], diff.common_ranges)
            self._offset = tree.token_offsets[new_nodes[-1]]

    def _add_divergence(
        self,
        cause: Cause,
        old_nodes: Sequence[int],
        new_nodes: Sequence[int],
        description: str,
        edits: tuple[TextEdit, ...] = (),
        pattern: Pattern | None = None,
    ) -> None:
        json_path = self._new.get_json_path(new_nodes[0]) if new_nodes else self._old.get_json_path(old_nodes[0])
        self.divergences.append(
            Divergence(
                cause, json_path, description, self._offset, tuple(new_nodes), tuple(old_nodes), edits, None, pattern
            )
        )

    def _describe_replacement(self, old_nodes: Sequence[int], new_nodes: Sequence[int]) -> str:
        old_kind, new_kind = (
            self._tree.get_block(nodes[0]).kind.replace("_", " ") if nodes else "" for nodes in (old_nodes, new_nodes)
        )
        if old_kind == new_kind:
            return f"the {new_kind} block was replaced"
        if old_kind and new_kind:
            return f"{old_kind} was replaced by {new_kind}"
        blocks = format_count(len(old_nodes or new_nodes), f"{old_kind or new_kind} block")
        return f"{blocks} {'dropped' if old_nodes else 'inserted'}"

    def _add_equal(self, old_nodes: Sequence[int], new_nodes: Sequence[int]) -> None:
        tree, old_keys, new_keys = self._tree, self._old.get_keys(old_nodes), self._new.get_keys(new_nodes)
        self._offset = tree.token_offsets[new_nodes[-1]]
        self.common_ranges.append((get_start_offset(tree, new_nodes[0]), self._offset))
        if old_keys == new_keys:
            return
        for old_node, new_node in compress(zip(old_nodes, new_nodes, strict=True), map(ne, old_keys, new_keys)):
            if tree.get_block(old_node).content != tree.get_block(new_node).content:
                self.divergences.append(build_key_order_divergence(self._new, old_node, new_node))
            else:
                json_path, offset = self._new.get_json_path(new_node), get_start_offset(tree, new_node)
                description = "the same content moved to another message"
                self.divergences.append(
                    Divergence(Cause.HISTORY_EDITED, json_path, description, offset, (new_node,), (old_node,))
                )

    def _add_common_fractions(self, node: int, fractions: Sequence[FractionRange]) -> None:
        start, end = self._get_range(node)
        self.common_ranges += [(start + low * (end - start), start + high * (end - start)) for low, high in fractions]

    def _get_range(self, node: int) -> OffsetRange:
        return get_start_offset(self._tree, node), self._tree.token_offsets[node]

    def _count_tokens(self, nodes: Sequence[int]) -> int:
        return sum(block.tokens for block in get_blocks(self._tree, nodes))


def _is_consecutive(layout: PromptLayout, nodes: Sequence[int]) -> bool:
    return layout.tree.get_depth(nodes[-1]) - layout.tree.get_depth(nodes[0]) == len(nodes) - 1


def _merge_adjacent_ranges(ranges: Iterable[OffsetRange]) -> tuple[OffsetRange, ...]:
    """Return `ranges` sorted and merged, since each boundary later costs one conversion to billed tokens."""
    merged: list[OffsetRange] = []
    for start, end in sorted(ranges):
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, end))
    return tuple(merged)


def _align_blocks(
    old_nodes: Sequence[int], old_digests: array[int], new_nodes: Sequence[int], new_digests: array[int]
) -> Iterator[_Hunk]:
    prefix_length = get_common_prefix_length(old_digests, new_digests)
    if prefix_length:
        yield _Hunk(True, old_nodes[:prefix_length], new_nodes[:prefix_length])
    old_nodes, new_nodes = old_nodes[prefix_length:], new_nodes[prefix_length:]
    for is_equal, old_slice, new_slice in _align_digests(old_digests[prefix_length:], new_digests[prefix_length:]):
        yield _Hunk(is_equal, old_nodes[old_slice], new_nodes[new_slice])


def _align_digests(
    old: array[int], new: array[int], old_start: int = 0, new_start: int = 0
) -> Iterator[tuple[bool, slice, slice]]:
    """Yield whether each hunk is equal, and its indexes, counted from `old_start` and `new_start`.

    `SequenceMatcher` takes the longest match and then aligns what is on each side of it, in up to quadratic time.
    After a change near the start of a long history, that match is most of the history, and is found directly.
    """
    old_index, new_index, length = _find_majority_match(old, new) if old and new else (0, 0, 0)
    if length:
        old_end, new_end = old_index + length, new_index + length
        yield from _align_digests(old[:old_index], new[:new_index], old_start, new_start)
        yield True, slice(old_start + old_index, old_start + old_end), slice(new_start + new_index, new_start + new_end)
        yield from _align_digests(old[old_end:], new[new_end:], old_start + old_end, new_start + new_end)
    elif not set(old).isdisjoint(new):
        for tag, old_low, old_high, new_low, new_high in SequenceMatcher(None, [*old], [*new]).get_opcodes():
            old_slice = slice(old_start + old_low, old_start + old_high)
            yield tag == "equal", old_slice, slice(new_start + new_low, new_start + new_high)
    elif old or new:
        yield False, slice(old_start, old_start + len(old)), slice(new_start, new_start + len(new))


def _find_majority_match(old: array[int], new: array[int]) -> tuple[int, int, int]:
    """Return the indexes and the length of a match that covers over half of `old`, or a length of 0.

    Such a match has the middle of `old`. Where that digest recurs, the nearest few occurrences are tried.
    """
    middle, best = len(old) // 2, (0, 0, 0)
    occurrences = sorted(_iter_occurrences(new.tobytes(), old[middle : middle + 1].tobytes(), middle))
    for index in nsmallest(_MAX_TRIED_OCCURRENCES, occurrences, key=lambda index: abs(index - middle)):
        before = get_common_prefix_length(old[:middle][::-1], new[:index][::-1])
        length = before + get_common_prefix_length(old[middle:], new[index:])
        if length > max(best[2], middle):
            best = middle - before, index - before, length
    return best


def _iter_occurrences(items: bytes, item: bytes, index: int) -> Iterator[int]:
    """Yield the indexes of the nearest few occurrences of `item` on each side of `index`."""
    start = end = index * len(item)
    for _ in range(_MAX_TRIED_OCCURRENCES):
        if (end := items.rfind(item, 0, end)) < 0:
            break
        yield end // len(item)
    for _ in range(_MAX_TRIED_OCCURRENCES):
        if (start := items.find(item, start)) < 0:
            break
        yield start // len(item)
        start += len(item)
