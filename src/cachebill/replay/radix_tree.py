"""Prompts reduced to the points at which they end or diverge, for a cache that can be read at any shared prefix."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import polars as pl

from cachebill.core.calls import CallTable, from_array
from cachebill.core.tree import ROOT, PrefixTree, VisitedNodes
from cachebill.replay.simulator import CachePoint

MAX_NEAREST_BRANCHES, MAX_FIRST_BRANCHES = 24, 4
"""A call refreshes only these of the branches above it, so that its cost does not grow with its conversation."""


class RadixTree:
    """A tree of cache entries, and the position of each call in it. Entry 0 is the root."""

    def __init__(self, call_count: int) -> None:
        self.parents, self.token_offsets = array("I", [0]), array("i", [0])
        """By entry. After a split, a parent has a higher id than its child."""
        zeros = array("i", [0]) * call_count
        self.leaf_entries = zeros
        """By call, as are the other arrays."""
        self.branch_entries = zeros[:]
        """The deepest entry that the call shares with an earlier one."""
        self.prompt_tokens, self.last_breakpoint_tokens, self.long_breakpoint_tokens = zeros[:], zeros[:], zeros[:]
        self.extra_shared_tokens = zeros[:]
        """What a best-effort cache also holds after the branch entry: the earlier response, or part of a block."""
        self.fork_entries: set[int] = set()
        """Entries that several calls look up, even if those calls have one prompt."""
        self.lookup_only_entries: set[int] = set()
        """Entries at which longer prompts have no breakpoint, so that they can read them but do not write them."""

    def add_entry(self, parent: int, token_offset: int) -> int:
        """Return the id of a new entry below `parent`."""
        self.parents.append(parent)
        self.token_offsets.append(token_offset)
        return len(self.parents) - 1

    @cached_property
    def ancestor_points(self) -> list[tuple[CachePoint, ...]]:
        """By entry, the branches above it, deepest first. Read it only when the tree is complete.

        Entries that lie between the same two branches share one tuple.
        """
        parents, is_branch = self.parents, self.branch_flags.to_list()
        points: list[Any] = [(), *repeat(None, len(parents) - 1)]

        @cache
        def get_points_below(branch: int) -> tuple[CachePoint, ...]:
            nearest_points = points[branch][:-MAX_FIRST_BRANCHES][: MAX_NEAREST_BRANCHES - 1]
            point = branch, self.token_offsets[branch], branch not in self.lookup_only_entries
            return point, *nearest_points, *points[branch][-MAX_FIRST_BRANCHES:]

        for entry, parent in enumerate(parents):
            if points[parent] is None:
                unresolved = [parent]
                while points[parents[unresolved[-1]]] is None:
                    unresolved.append(parents[unresolved[-1]])
                for ancestor in reversed(unresolved):
                    above = parents[ancestor]
                    points[ancestor] = get_points_below(above) if is_branch[above] else points[above]
            points[entry] = get_points_below(parent) if is_branch[parent] else points[parent]
        return points

    @cached_property
    def branch_flags(self) -> pl.Series:
        """By entry, whether prompts diverge there or a prompt that ends there is repeated. For a complete tree."""
        parents, leaves, branches = (
            from_array(column, pl.UInt32) for column in (self.parents, self.leaf_entries, self.branch_entries)
        )
        forks = pl.Series(values=list(self.fork_entries), dtype=pl.UInt32)
        entries = pl.concat([parents.filter(~parents.is_first_distinct()), leaves.filter(leaves == branches), forks])
        return pl.repeat(False, len(parents), eager=True).scatter(entries.filter(entries > 0).unique().sort(), True)

    def find_first_branches(self) -> pl.Series:
        """Return, by entry, the branch above it that is nearest to the root, or the entry itself if there is none."""
        parents = from_array(self.parents, pl.UInt32)
        entries = pl.int_range(len(parents), dtype=pl.UInt32, eager=True)
        above = find_roots(entries.zip_with(self.branch_flags, parents)).gather(parents)
        return find_roots(above.zip_with(above > 0, entries))


def find_roots(parents: pl.Series) -> pl.Series:
    """Return the root of each node of a forest in which `parents` is by node, and a root is its own parent."""
    # Pointer jumping: each pass doubles the distance covered.
    while not (grandparents := parents.gather(parents)).equals(parents):
        parents = grandparents
    return parents


class PathCompressor:
    """Builds the entries of a `RadixTree` from a prefix tree: one for each path that has no branch."""

    def __init__(self, prefix_tree: PrefixTree, radix_tree: RadixTree) -> None:
        self._prefix_tree, self._entry_parents = prefix_tree, radix_tree.parents
        self._entries_by_scope: dict[object, VisitedNodes] = {}
        self.end_nodes = array("I", [ROOT])
        """By entry, the prefix tree node at which it ends."""

    def insert_prompt(self, scope: object, leaf: int) -> tuple[int, int]:
        """Return the leaf entry and the branch entry of the prompt that ends at node `leaf`."""
        entry_parents, end_nodes = self._entry_parents, self.end_nodes
        if (entries := self._entries_by_scope.get(scope)) is None:
            entries = self._entries_by_scope[scope] = VisitedNodes(self._prefix_tree, self._add_entry(0, ROOT))
        new_entry = len(end_nodes)
        node = entries.add_path(leaf, new_entry)
        branch_entry = entries.get_value(node)
        while (parent := entry_parents[branch_entry]) and end_nodes[parent] >= node:
            branch_entry = parent
        if node != leaf:
            entry_parents.append(branch_entry)
            end_nodes.append(leaf)
        if end_nodes[branch_entry] != node:
            entry_parents[branch_entry] = self._add_entry(entry_parents[branch_entry], node)
            branch_entry = entry_parents[branch_entry]
            if node != leaf:
                entry_parents[new_entry] = branch_entry
        return (branch_entry if node == leaf else new_entry), branch_entry

    def _add_entry(self, parent: int, end_node: int) -> int:
        self._entry_parents.append(parent)
        self.end_nodes.append(end_node)
        return len(self.end_nodes) - 1


def build_trace_tree(calls: CallTable, call_indexes: Iterable[int], scope_ids: Sequence[int]) -> RadixTree:
    """Return the tree of a block-hash trace. It has no markers, so every shared prefix counts as a breakpoint."""
    tree, node_offsets = RadixTree(len(calls)), calls.tree.token_offsets
    compressor = PathCompressor(calls.tree, tree)
    prompts, logged_tokens = calls.prompt_column, calls.get_column("uncached")
    leaf_entries, branch_entries = memoryview(tree.leaf_entries), memoryview(tree.branch_entries)
    prompt_sizes, last_breakpoints = memoryview(tree.prompt_tokens), memoryview(tree.last_breakpoint_tokens)
    for index in call_indexes:
        prompt, prompt_tokens = prompts[index], logged_tokens[index]
        assert prompt
        leaf_entries[index], branch_entries[index] = compressor.insert_prompt(scope_ids[index], prompt.leaf)
        prompt_sizes[index], last_breakpoints[index] = prompt_tokens, min(prompt_tokens, node_offsets[prompt.leaf])
    tree.token_offsets = array("i", map(node_offsets.__getitem__, compressor.end_nodes))
    return tree
