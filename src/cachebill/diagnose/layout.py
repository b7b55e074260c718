"""The sections of a prompt: settings, tools, system prompt and conversation turns.

A long history is compared as arrays, which are joined from memoized pages, so that no call takes a step for each block.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, override

from cachebill.core.pages import get_pages
from cachebill.core.prompt import Block, Prompt
from cachebill.core.tree import ROOT, PrefixTree


class NodeSpan(Sequence[int]):
    """Consecutive nodes on the path to `leaf`, each of which is found only when it is read."""

    def __init__(self, tree: PrefixTree, leaf: int, indexes: range) -> None:
        self._tree, self._leaf, self.indexes = tree, leaf, indexes
        """Negative, so that -1 is `leaf`."""

    @override
    def __len__(self) -> int:
        return len(self.indexes)

    @override
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return NodeSpan(self._tree, self._leaf, self.indexes[index])
        return self._tree.find_ancestor(self._leaf, -1 - self.indexes[index])

    @override
    def __iter__(self) -> Iterator[int]:
        return iter(self._tree.get_path(self[-1], self._tree.parents[self[0]]) if self.indexes else ())


class PromptLayout:
    """The prefix tree nodes of one prompt, by section and in render order.

    What it has in common with `similar`, another layout, is copied from there.
    """

    static_prefix: list[int]
    """The nodes before the first turn."""
    settings: list[int]
    tools: list[int]
    system: list[int]

    def __init__(self, tree: PrefixTree, prompt: Prompt, similar: PromptLayout | None = None) -> None:
        self.tree, self.prompt = tree, prompt
        self.static_end = tree.find_static_end(prompt.leaf)
        self.static_prefix_tokens = tree.token_offsets[self.static_end]
        if similar and similar.static_end == self.static_end:
            self.static_prefix = similar.static_prefix
            self.settings, self.tools, self.system = similar.settings, similar.tools, similar.system
            shared_node = tree.find_common_ancestor(similar.prompt.leaf, prompt.leaf)
            shared_keys = similar._turn_keys[: tree.get_depth(shared_node) - len(self.static_prefix)]
        else:
            self.static_prefix = tree.get_path(self.static_end)
            static_blocks = list(zip(self.static_prefix, tree.get_blocks(self.static_end), strict=True))
            self.settings = [node for node, block in static_blocks if block.kind == "setting"]
            self.tools = [node for node, block in static_blocks if block.kind == "tool"]
            self.system = [node for node, block in static_blocks if block.kind not in ("setting", "tool")]
            shared_node, shared_keys = self.static_end, array("Q")
        self._turn_keys: array[int] = shared_keys + tree.get_keys(prompt.leaf, shared_node)
        self.turns = NodeSpan(tree, prompt.leaf, range(-len(self._turn_keys), 0))
        pages = get_pages(tree, self._turn_keys, len(self.static_prefix))
        self.turn_digests = array("Q", b"".join([page.digests for page in pages]))
        self._assistant_flags = b"".join([page.assistant_flags for page in pages])
        self.assistant_block_count = sum([page.assistant_block_count for page in pages])

    @cached_property
    def path(self) -> list[int]:
        return self.tree.get_path(self.prompt.leaf)

    @property
    def last_assistant_node(self) -> int:
        """The end of the history, or `ROOT` if the prompt has no assistant turn."""
        return self.turns[self._assistant_flags.rindex(1)] if self.assistant_block_count else ROOT

    def get_keys(self, nodes: Sequence[int]) -> Sequence[int]:
        """Return the keys of `nodes`, which are in this prompt."""
        if isinstance(nodes, NodeSpan):
            return self._turn_keys[nodes.indexes.start : nodes.indexes.stop or None]
        return [self.tree.keys[node] for node in nodes]

    def count_assistant_blocks(self, nodes: Sequence[int]) -> int:
        """Return how many of `nodes`, a slice of `turns`, are the assistant's."""
        assert isinstance(nodes, NodeSpan)
        return self._assistant_flags.count(1, nodes.indexes.start, nodes.indexes.stop or None) if nodes else 0

    def get_json_path(self, node: int) -> str:
        return self.tree.get_json_path(self.prompt, node)


def get_blocks(tree: PrefixTree, nodes: Iterable[int]) -> list[Block]:
    blocks, keys = tree.blocks, tree.keys
    return [blocks[keys[node]] for node in nodes]


def get_start_offset(tree: PrefixTree, node: int) -> int:
    """Return the estimated number of tokens before `node`."""
    return tree.token_offsets[tree.parents[node]]
