"""The prefix tree, in which prompts that begin alike share nodes.

A *chain* is a range of nodes in which each is the child of the one before it. A prompt's new nodes are one chain, so
whatever is kept or done for each chain grows with the number of calls, and not with the number of nodes.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from itertools import chain, pairwise

from msgspec.structs import replace

from cachebill.core.json_paths import JsonPathStore
from cachebill.core.node_store import NodeColumn, NodeStore, accumulate_tokens, get_common_prefix_length, shift_values
from cachebill.core.prompt import Block, NodeBreakpoint, Prompt, is_static_block

ROOT = 0
MAX_STEPS_WITHOUT_SHORTCUT = 8


class _Parents(dict[int, int]):
    """By node, its parent. Only that of a chain's first node is stored."""

    def __missing__(self, node: int) -> int:
        return node - 1


class PrefixTree:
    """A node is a number that stands for (parent, block). A parent's number is lower than its children's.

    Only readers add nodes. After loading, a stage that needs more of them adds them to an overlay.
    """

    def __init__(self) -> None:
        self._nodes = NodeStore()
        self.keys: NodeColumn = self._nodes.keys
        self.token_offsets: NodeColumn = self._nodes.token_offsets
        """Estimated tokens from the start of the prompt to the end of each node."""
        self.parents = _Parents({ROOT: ROOT})
        self.blocks: dict[int, Block] = {}
        self.json_paths = JsonPathStore()
        """What `Prompt.json_paths_id` refers to."""
        self._chain_starts, self._chain_depths = [ROOT], [0]
        self._branches: dict[int, int] = {}
        """By `parent << 64 | key` of its first node, the index of each chain but the first."""
        self._resized_keys: set[int] = set()
        """The blocks whose size in some node is not that in `blocks`. A log that shows no text only estimates it."""
        self._shortcuts: dict[tuple[int, int], int] = {}
        """By a chain's index and a depth far above it, the index of the chain that has its ancestor at that depth."""
        self._static_ends: dict[int, int] = {}
        """By a chain's first node, the deepest node in or above it that is known to be in the static prefix."""

    def __len__(self) -> int:
        return self.keys.node_count

    def get_block(self, node: int) -> Block:
        return self.blocks[self.keys[node]]

    def get_depth(self, node: int) -> int:
        """Return the number of blocks up to and including `node`."""
        index = bisect_right(self._chain_starts, node) - 1
        return self._chain_depths[index] + node - self._chain_starts[index]

    def get_chain_start(self, node: int) -> int:
        """Return the first node of the chain that has `node`."""
        return self._chain_starts[bisect_right(self._chain_starts, node) - 1]

    def iter_chains(self, node: int, ancestor: int = ROOT) -> Iterator[range]:
        """Yield the nodes from below `ancestor` to `node` as ascending ranges, of which the last comes first."""
        starts, parents = self._chain_starts, self.parents
        while node > ancestor:
            start = starts[bisect_right(starts, node) - 1]
            yield range(start if start > ancestor else ancestor + 1, node + 1)
            node = parents[start]

    def iter_ancestors(self, node: int) -> Iterator[int]:
        """Yield `node` and its ancestors, without the root."""
        return chain.from_iterable(map(reversed, self.iter_chains(node)))

    def get_path(self, leaf: int, ancestor: int = ROOT) -> list[int]:
        """Return the nodes from below `ancestor` to `leaf`, in render order."""
        return [*chain.from_iterable([*self.iter_chains(leaf, ancestor)][::-1])]

    def get_keys(self, leaf: int, ancestor: int = ROOT) -> array[int]:
        """Return the key of each node of `get_path`."""
        keys = array("Q")
        for nodes in [*self.iter_chains(leaf, ancestor)][::-1]:
            keys += self.keys.get_range(nodes.start, nodes.stop)
        return keys

    def get_blocks(self, leaf: int, ancestor: int = ROOT) -> list[Block]:
        """Return the block of each node of `get_path`."""
        return [*map(self.blocks.__getitem__, self.get_keys(leaf, ancestor))]

    def find_ancestor(self, node: int, distance: int) -> int:
        """Return the node that is `distance` blocks before `node`, or `ROOT` if there is none."""
        starts, depths = self._chain_starts, self._chain_depths
        index = first_index = bisect_right(starts, node) - 1
        depth, step_count = max(0, depths[index] + node - starts[index] - distance), 0
        while depths[index] > depth:
            shortcut, step_count = self._shortcuts.get((index, depth)), step_count + 1
            index = bisect_right(starts, self.parents[starts[index]]) - 1 if shortcut is None else shortcut
        if step_count > MAX_STEPS_WITHOUT_SHORTCUT:
            self._shortcuts[first_index, depth] = index
        return starts[index] + depth - depths[index]

    def find_common_ancestor(self, node: int, other_node: int) -> int:
        """Return the deepest node that is on the paths to both."""
        while (start := self.get_chain_start(max(node, other_node))) > min(node, other_node):
            node, other_node = self.parents[start], min(node, other_node)
        return min(node, other_node)

    def find_static_end(self, leaf: int) -> int:
        """Return the last node before the first turn on the path to `leaf`, or `ROOT`."""
        known_ends, chains, end = self._static_ends, [], ROOT
        for nodes in self.iter_chains(leaf):
            chains.append(nodes)
            if nodes.start in known_ends:
                end = min(known_ends[nodes.start], nodes[-1])
                break
        for nodes in reversed(chains):
            for node in range(max(end + 1, nodes.start), nodes.stop) if end >= self.parents[nodes.start] else ():
                if not is_static_block(self.get_block(node)):
                    break
                end = node
            known_ends[nodes.start] = max(end, known_ends.get(nodes.start, ROOT))
        return end

    def is_on_path(self, node: int, leaf: int) -> bool:
        """Return whether `node` is one of the nodes of `get_path(leaf)`."""
        if not ROOT < node <= leaf:
            return False
        return self.find_ancestor(leaf, max(0, self.get_depth(leaf) - self.get_depth(node))) == node

    def find_child(self, node: int, leaf: int) -> int:
        """Return the child of `node` on the path to `leaf`, or `ROOT` if `node` is not above `leaf`."""
        child = ROOT
        for nodes in self.iter_chains(leaf, node):
            child = nodes.start
        return child

    def iter_json_paths(self, prompt: Prompt) -> Iterator[tuple[int, str]]:
        """Yield each node of `prompt` from the last to the first, with its JSON path in that request."""
        json_paths = self.json_paths.iter_reversed(prompt.json_paths_id)
        for node, (_, json_path) in zip(self.iter_ancestors(prompt.leaf), json_paths, strict=False):
            yield node, json_path

    def get_json_path(self, prompt: Prompt, node: int) -> str:
        """Return where the block of `node` is in the request of `prompt`, such as `messages[3].content[0]`."""
        if not self.is_on_path(node, prompt.leaf):
            return ""
        return self.json_paths.get_path(prompt.json_paths_id, self.get_depth(prompt.leaf) - self.get_depth(node))

    def get_json_paths(self, prompt: Prompt) -> list[str]:
        """Return the JSON path of each node of `prompt`, in render order."""
        return self.json_paths.get_paths(prompt.json_paths_id)

    def create_overlay(self) -> PrefixTree:
        """Return a tree with the same node numbers, to which nodes can be added without changing this one."""
        overlay = PrefixTree()
        vars(overlay).update({name: copy(value) for name, value in vars(self).items() if type(value) is not NodeColumn})
        overlay.keys, overlay.token_offsets = overlay._nodes.keys, overlay._nodes.token_offsets
        return overlay

    def add_block(self, parent: int, block: Block) -> int:
        """Return the node for `block` after `parent`, which is added if it is new."""
        self.blocks.setdefault(block.key, block)
        return self._find_child_chain(parent, block.key)[1] or self.add_blocks(parent, [block])[0]

    def add_blocks(self, parent: int, blocks: Sequence[Block]) -> list[int]:
        """Return the nodes for consecutive `blocks` after `parent`."""
        self._register_blocks(blocks)
        keys = array("Q", [block.key for block in blocks])
        path, node, depth = self._match_keys(parent, keys)
        if new_keys := keys[depth:]:
            is_resized = self._has_resized_block(new_keys)
            offsets = accumulate_tokens(self.token_offsets[node], blocks[depth:]) if is_resized else None
            path.append(self._append_chain(node, new_keys, offsets))
        return [*chain.from_iterable(path)]

    def add_keys(self, parent: int, keys: array[int]) -> list[range]:
        """Return the nodes after `parent` for the `keys` of blocks that are in `blocks`."""
        path, node, depth = self._match_keys(parent, keys)
        if new_keys := keys[depth:]:
            path.append(self._append_chain(node, new_keys))
        return path

    def add_hashes(self, keys: list[int], block_tokens: int, prompt_tokens: int) -> int:
        """Return the leaf for a prompt that is known only by the hashes of its equal-sized blocks."""
        hashes, key_count = array("Q"), len(keys)
        hashes.fromlist(keys)
        _, node, depth = self._match_keys(ROOT, hashes)
        if depth == key_count:
            return node
        offsets = _get_multiples(block_tokens, key_count.bit_length())[depth + 1 : key_count + 1]
        offsets[0] = self.token_offsets[node] + block_tokens
        if prompt_tokens < key_count * block_tokens:
            offsets[-1] = prompt_tokens
        self._start_chain(node, depth, keys[depth])
        self._nodes.append_unshared(hashes[depth:], offsets)
        return self.keys.node_count - 1

    def merge_tree(self, other: PrefixTree) -> NodeNumbers:
        """Add the nodes of `other`, and return the number in this tree of each of them."""
        self._register_blocks(other.blocks.values())
        self.json_paths.merge(other.json_paths)
        return self._copy_chains(other, pairwise([*other._chain_starts, len(other)]))

    def select_paths(self, leaves: Iterable[int]) -> tuple[PrefixTree, NodeNumbers]:
        """Return a tree of only the paths to `leaves`, and the number there of each of their nodes."""
        tree, visited, used_keys = PrefixTree(), VisitedNodes(self), set[int]()
        for leaf in leaves:
            visited.add_path(leaf)
        chains = visited.get_chains()
        for start, end in chains if self.blocks else ():
            used_keys.update(self.keys.get_range(start, end))
        if used_keys := used_keys & self.blocks.keys():
            tree.blocks, tree.json_paths = {key: self.blocks[key] for key in used_keys}, self.json_paths
        return tree, tree._copy_chains(self, chains)

    def _copy_chains(self, source: PrefixTree, chains: Iterable[tuple[int, int]]) -> NodeNumbers:
        node_numbers = NodeNumbers()
        self._resized_keys |= source._resized_keys
        for start, end in chains:
            start = start or 1
            keys = source.keys.get_range(start, end)
            path, node, depth = self._match_keys(node_numbers[source.parents[start]], keys)
            if new_keys := keys[depth:]:
                offsets = None
                if new_keys[0] not in self.blocks or self._has_resized_block(new_keys):
                    shift = self.token_offsets[node] - source.token_offsets[source.parents[start + depth]]
                    offsets = shift_values(source.token_offsets.get_range(start + depth, end), shift)
                path.append(self._append_chain(node, new_keys, offsets))
            node_numbers.add_path(start, path)
        return node_numbers

    def _register_blocks(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if self.blocks.setdefault(block.key, block).tokens != block.tokens:
                self._resized_keys.add(block.key)

    def _has_resized_block(self, keys: array[int]) -> bool:
        return bool(self._resized_keys) and not self._resized_keys.isdisjoint(keys)

    def _match_keys(self, node: int, keys: array[int]) -> tuple[list[range], int, int]:
        """Return the existing nodes for a prefix of `keys` after `node`, the last of them, and their count."""
        path: list[range] = []
        depth, key_count, starts, node_keys = 0, len(keys), self._chain_starts, self.keys
        if not keys:
            return path, node, depth
        index, child = self._find_child_chain(node, keys[0])
        while child:
            length = (starts[index + 1] if index + 1 < len(starts) else node_keys.node_count) - child
            if length > key_count - depth:
                length = key_count - depth
            if length == 1 or node_keys[child + 1] != keys[depth + 1]:
                length = 1
            elif (stored := node_keys.get_range(child, child + length)) != (expected := keys[depth : depth + length]):
                # The last block of a trace's prompt is partly filled, so it is often the only one that differs.
                length = length - 1 if stored[:-1] == expected[:-1] else get_common_prefix_length(stored, expected)
            path.append(range(child, child + length))
            node, depth = child + length - 1, depth + length
            # This chain has ended or differs, so only another one can match further.
            index = self._branches.get(node << 64 | keys[depth], 0) if depth < key_count else 0
            child = starts[index]
        return path, node, depth

    def _find_child_chain(self, parent: int, key: int) -> tuple[int, int]:
        """Return the index of a chain and its node that is the child of `parent` with `key`, or else 0 and `ROOT`."""
        if index := self._branches.get(parent << 64 | key):
            return index, self._chain_starts[index]
        child = parent + 1
        if child == self.keys.node_count or child in self.parents or self.keys[child] != key:
            return 0, ROOT
        return bisect_right(self._chain_starts, child) - 1 if parent else 0, child

    def _start_chain(self, parent: int, parent_depth: int, key: int) -> None:
        """Make the next node, which has `key`, a child of `parent`."""
        if (node := self.keys.node_count) != parent + 1:
            self.parents[node], self._branches[parent << 64 | key] = parent, len(self._chain_starts)
            self._chain_depths.append(parent_depth + 1)
            self._chain_starts.append(node)

    def _append_chain(self, parent: int, keys: array[int], token_offsets: array[int] | None = None) -> range:
        """Return the new nodes. Without `token_offsets`, their sizes are those in `blocks`."""
        node = self.keys.node_count
        self._start_chain(parent, self.get_depth(parent), keys[0])
        if token_offsets is None:
            self._nodes.append_nodes(keys, self.token_offsets[parent], self.blocks)
        else:
            self._nodes.append_unshared(keys, token_offsets)
        return range(node, node + len(keys))


class VisitedNodes:
    """A set of paths from the root. Each node has the value of the first path that had it."""

    def __init__(self, tree: PrefixTree, root_value: int = 0) -> None:
        self._tree = tree
        self._visits = {ROOT: [(ROOT, root_value)]}
        """By a chain's first node: the last node and the value of each path that went further down it."""

    def __contains__(self, node: int) -> bool:
        visits = self._visits.get(self._tree.get_chain_start(node))
        return visits is not None and visits[-1][0] >= node

    def add_path(self, leaf: int, value: int = 0) -> int:
        """Add the nodes up to `leaf`, and return the deepest of them that was already there."""
        node, starts, parents = leaf, self._tree._chain_starts, self._tree.parents
        while (visits := self._visits.get(start := starts[bisect_right(starts, node) - 1])) is None:
            self._visits[start], node = [(node, value)], parents[start]
        last_node = visits[-1][0]
        if last_node >= node:
            return node
        visits.append((node, value))
        return last_node

    def find_deepest(self, leaf: int) -> int:
        """Return the deepest node up to `leaf` that is in the set."""
        while (visits := self._visits.get(start := self._tree.get_chain_start(leaf))) is None:
            leaf = self._tree.parents[start]
        return min(leaf, visits[-1][0])

    def get_value(self, node: int) -> int:
        """Return the value of `node`, which must be in the set."""
        starts = self._tree._chain_starts
        visits = self._visits[starts[bisect_right(starts, node) - 1]]
        return visits[bisect_left(visits, (node,)) if len(visits) > 1 else 0][1]

    def get_chains(self) -> list[tuple[int, int]]:
        """Return the start and the end of each range of nodes in the set, in order."""
        return sorted((start, visits[-1][0] + 1) for start, visits in self._visits.items())


class NodeNumbers:
    """A mapping from the nodes of one tree to those of another, stored by range."""

    def __init__(self) -> None:
        self._starts, self._ranges = [ROOT], [range(ROOT, ROOT + 1)]

    def __getitem__(self, node: int) -> int:
        """Return the number of `node`. Raises `LookupError` if it has none."""
        if node < ROOT:
            raise KeyError(node)
        index = bisect_right(self._starts, node) - 1
        return self._ranges[index][node - self._starts[index]]

    def add_path(self, first_node: int, path: Iterable[range]) -> None:
        """Map consecutive nodes from `first_node` on to those of `path`."""
        for nodes in path:
            index = bisect_right(self._starts, first_node)
            self._starts.insert(index, first_node)
            self._ranges.insert(index, nodes)
            first_node += len(nodes)


def renumber_prompt(prompt: Prompt, node_numbers: NodeNumbers | Mapping[int, int]) -> Prompt:
    """Return the same prompt in another tree, given the number there of each of its nodes."""
    breakpoints = tuple(
        NodeBreakpoint(node_numbers[breakpoint.node], breakpoint.has_long_ttl) for breakpoint in prompt.breakpoints
    )
    return replace(prompt, leaf=node_numbers[prompt.leaf], breakpoints=breakpoints)


@lru_cache(16)
def _get_multiples(step: int, bit_count: int) -> array[int]:
    """Return the first `2**bit_count` multiples of `step`. Slicing these is many times faster than a new array."""
    return array("q", range(0, step << bit_count, step))
