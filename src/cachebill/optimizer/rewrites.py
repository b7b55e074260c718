"""Prompt rewrites: the prompts that a workload would send if its program were changed as a policy says."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from cachebill.core.json_paths import NO_JSON_PATHS
from cachebill.core.pages import get_pages
from cachebill.core.prompt import Block, NodeBreakpoint, Prompt, is_static_block
from cachebill.core.tree import ROOT, PrefixTree, VisitedNodes
from cachebill.optimizer.splitting import get_list_path, split_blocks
from cachebill.optimizer.volatile import MOVED_JSON_PATH, LocatedBlock, VolatileTextMover, collect_variants
from cachebill.replay.policies import AS_SENT, BlockSplit, BreakpointResolver, Policy

_RESTORED_JSON_PATH = "restored"


class WorkloadPrompts:
    """The prompts of one workload, as sent and as rewritten. Rewritten prompts are stored in `overlay`."""

    def __init__(self, tree: PrefixTree, prompts: Mapping[int, Prompt]) -> None:
        self.tree = tree
        self.as_sent = prompts
        """By call index, for the calls that have a request body."""
        self._rewritten: dict[Policy, dict[int, Prompt]] = {}

    @cached_property
    def overlay(self) -> PrefixTree:
        return self.tree.create_overlay()

    @cached_property
    def located_blocks(self) -> list[LocatedBlock]:
        """Each distinct block as sent, at its first JSON path and, if it has moved, at one other."""
        tree, first_paths, other_paths = self.tree, dict[int, str](), dict[int, str]()
        located_pages, moved_pages = set[tuple[bytes, int]](), set[bytes]()
        for prompt, parent in self._iter_branches():
            paths_id = prompt.json_paths_id
            for page in reversed(get_pages(tree, tree.get_keys(prompt.leaf, parent), tree.get_depth(parent))):
                if page.keys not in moved_pages and (page.keys, paths_id) not in located_pages:
                    json_paths = tree.json_paths.get_paths(paths_id, len(page.blocks))
                    for block, json_path in zip(page.blocks, json_paths, strict=True):
                        if first_paths.setdefault(block.key, json_path) != json_path:
                            other_paths[block.key] = json_path
                    located_pages.add((page.keys, paths_id))
                    if all(block.key in other_paths for block in page.blocks):
                        moved_pages.add(page.keys)
                paths_id = tree.json_paths.drop_paths(paths_id, len(page.blocks))
        return [LocatedBlock(tree.blocks[key], path) for key, path in (*first_paths.items(), *other_paths.items())]

    @cached_property
    def variants(self) -> dict[str, list[Block]]:
        """By JSON path, the distinct blocks that were sent there before the first assistant turn."""
        return collect_variants(self.tree, self._iter_branches())

    def _iter_branches(self) -> Iterator[tuple[Prompt, int]]:
        """Yield each prompt with the deepest of its nodes that an earlier one has."""
        visited = VisitedNodes(self.tree)
        return ((prompt, visited.add_path(prompt.leaf)) for prompt in self.as_sent.values())

    def rewrite_prompts(self, policy: Policy) -> tuple[PrefixTree, Mapping[int, Prompt]]:
        """Return the prompts under `policy` by call index, and the tree that holds them."""
        key = Policy(
            block_split=policy.block_split,
            sort_tools=policy.sort_tools,
            sort_keys=policy.sort_keys,
            volatile_json_paths=policy.volatile_json_paths,
            history_trim_interval=policy.history_trim_interval,
        )
        if key == AS_SENT or not self.as_sent:
            return self.tree, self.as_sent
        if key not in self._rewritten:
            rewriter = _PromptRewriter(self.tree, self.overlay, key, self.variants if key.volatile_json_paths else {})
            self._rewritten[key] = {index: rewriter.rewrite_prompt(prompt) for index, prompt in self.as_sent.items()}
        return self.overlay, self._rewritten[key]


class _PromptRewriter:
    """Applies one policy to a workload's prompts in time order.

    Only the opening blocks are rewritten one by one. The history after those is carried over by its keys, and from
    where an earlier call left off, so that a long conversation does not take a step for each block of each call.
    """

    def __init__(
        self, tree: PrefixTree, overlay: PrefixTree, policy: Policy, variants: Mapping[str, Sequence[Block]]
    ) -> None:
        self._tree, self._overlay, self._policy = tree, overlay, policy
        self._resolver = BreakpointResolver(tree)
        split_paths = [get_list_path(policy.block_split)] if policy.block_split else []
        self._changed_paths = (*policy.volatile_json_paths, *split_paths)
        self._normalizer = _KeyOrderNormalizer(tree)
        self._mover = VolatileTextMover(policy.volatile_json_paths, variants)
        self._restorer = HistoryRestorer(tree, policy.history_trim_interval) if policy.history_trim_interval else None
        self._histories: dict[tuple[int, int], tuple[int, int, int]] = {}
        """By parent node and first key, the last node, the length and the hash of the latest history."""

    def rewrite_prompt(self, prompt: Prompt) -> Prompt:
        """Return `prompt` after the rewrites.

        A breakpoint keeps its JSON path, or moves to the nearest above. That of a split block goes to its first part.
        """
        tree, overlay = self._tree, self._overlay
        changed_nodes = [self._resolver.find_node(prompt, json_path) for json_path in self._changed_paths]
        end_node = max([tree.find_static_end(prompt.leaf), *changed_nodes])
        depth, history = tree.get_depth(end_node), tree.get_keys(prompt.leaf, end_node)
        old_paths_id = tree.json_paths.drop_paths(prompt.json_paths_id, len(history))
        sent_blocks = list(map(LocatedBlock, tree.get_blocks(end_node), tree.json_paths.get_paths(old_paths_id)))
        blocks, history = self._rewrite_blocks(sent_blocks, history)
        indexes_by_path, split_index = {located.json_path: index for index, located in enumerate(blocks)}, None
        if self._policy.block_split:
            blocks, split_index = split_blocks(blocks, self._policy.block_split)
        moved = blocks.pop() if MOVED_JSON_PATH in indexes_by_path else None
        nodes = overlay.add_blocks(ROOT, [located.block for located in blocks])
        leaf = self._add_history((ROOT, *nodes)[-1], history)
        new_paths_id = overlay.json_paths.extend(NO_JSON_PATHS, [located.json_path for located in blocks])
        json_paths_id = overlay.json_paths.replace_beginning(prompt.json_paths_id, old_paths_id, new_paths_id)

        def find_new_node(node: int) -> int:
            if node > end_node:
                return overlay.find_ancestor(leaf, depth + len(history) - tree.get_depth(node))
            json_paths = (sent.json_path for sent in reversed(sent_blocks[: tree.get_depth(node)]))
            index = next((indexes_by_path[path] for path in json_paths if path in indexes_by_path), None)
            return ROOT if index is None else nodes[index + (split_index is not None and index > split_index)]

        breakpoints = tuple(
            NodeBreakpoint(node, breakpoint.has_long_ttl)
            for breakpoint in prompt.breakpoints
            if (node := find_new_node(breakpoint.node))
        )
        if moved:
            leaf = overlay.add_block(leaf, moved.block)
            json_paths_id = overlay.json_paths.append(json_paths_id, moved.json_path)
        return replace(prompt, leaf=leaf, json_paths_id=json_paths_id, breakpoints=breakpoints)

    def _rewrite_blocks(self, blocks: list[LocatedBlock], history: array[int]) -> tuple[list[LocatedBlock], array[int]]:
        """Return the opening `blocks` and the keys of the `history` after them, under all of the policy but a split."""
        if self._policy.sort_tools:
            blocks = sort_tools(blocks)
        if self._policy.sort_keys:
            normalize_block = self._normalizer.normalize_block
            blocks = [LocatedBlock(normalize_block(located.block), located.json_path) for located in blocks]
            history = self._normalizer.normalize_keys(history, len(blocks))
        blocks = self._mover(blocks)
        if self._restorer:
            start = sum(1 for _ in takewhile(_is_static, blocks))
            turns = [located.block for located in blocks[start:] if located.json_path != MOVED_JSON_PATH]
            restored = self._restorer.restore_blocks(turns, history)
            blocks[start:start] = [LocatedBlock(block, _RESTORED_JSON_PATH) for block in restored]
        return blocks, history

    def _add_history(self, parent: int, keys: array[int]) -> int:
        """Return the node at which `keys` end below `parent`."""
        if not keys:
            return parent
        node, length, digest = self._histories.get((parent, keys[0]), (parent, 0, 0))
        if xxh3_64_intdigest(memoryview(keys)[:length]) != digest:
            node, length = parent, 0
        leaf = self._overlay.add_keys(node, keys[length:])[-1][-1] if length < len(keys) else node
        self._histories[parent, keys[0]] = leaf, len(keys), xxh3_64_intdigest(keys)
        return leaf


def _is_static(located: LocatedBlock) -> bool:
    return is_static_block(located.block) and located.json_path != MOVED_JSON_PATH


def split_prompt(tree: PrefixTree, prompt: Prompt, split: BlockSplit) -> Prompt:
    """Return `prompt` after `split`, with its nodes added to `tree`; or itself if no longer text block is there."""
    result = _PromptRewriter(tree, tree, Policy(block_split=split), {}).rewrite_prompt(prompt)
    return prompt if result.leaf == prompt.leaf else result


def sort_tools(blocks: list[LocatedBlock]) -> list[LocatedBlock]:
    """Return `blocks` with the tools in order of name."""
    tools = iter(
        sorted((located.block for located in blocks if located.block.kind == "tool"), key=lambda block: block.name)
    )
    return [
        LocatedBlock(next(tools), located.json_path) if located.block.kind == "tool" else located for located in blocks
    ]


class _KeyOrderNormalizer:
    """Replaces each block with the first that differed from it only in the order of JSON keys."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._first_blocks: dict[tuple[int, str, bool], Block] = {}
        self._keys_by_page: dict[bytes, array[int]] = {}

    def normalize_block(self, block: Block) -> Block:
        return self._first_blocks.setdefault((block.unordered, block.role, block.starts_message), block)

    def normalize_keys(self, keys: array[int], start_depth: int) -> array[int]:
        normalized = array("Q")
        for page in get_pages(self._tree, keys, start_depth):
            if page.keys not in self._keys_by_page:
                self._keys_by_page[page.keys] = array("Q", [self.normalize_block(block).key for block in page.blocks])
            normalized += self._keys_by_page[page.keys]
        return normalized


class _HistoryWindow(Struct, frozen=True):
    """The history of one call."""

    leaf: int
    """The history as sent, in the restorer's own tree."""
    restored_blocks: list[Block]
    """Those dropped from the front since the last truncation."""
    slide_count: int


class HistoryRestorer:
    """Restores the turns that a sliding window dropped, and truncates only on every `trim_interval`th slide."""

    def __init__(self, tree: PrefixTree, trim_interval: int) -> None:
        self._trim_interval, self._tree = trim_interval, PrefixTree()
        self._tree.blocks = tree.blocks.copy()
        self._windows_by_last_keys: dict[tuple[int, ...], _HistoryWindow] = {}
        self.has_slid = False
        """Whether any prompt so far dropped turns from the front of its history."""

    def restore_blocks(self, first_turns: Sequence[Block], later_keys: array[int]) -> list[Block]:
        """Return the blocks to restore before the next call's history, which is `first_turns` and then `later_keys`."""
        keys = array("Q", [block.key for block in first_turns]) + later_keys
        restored, slide_count = self._find_dropped_blocks(keys)
        node = (ROOT, *self._tree.add_blocks(ROOT, first_turns))[-1]
        leaf = self._tree.add_keys(node, later_keys)[-1][-1] if later_keys else node
        self._windows_by_last_keys[tuple(keys[-2:])] = _HistoryWindow(leaf, restored, slide_count)
        return restored

    def _find_dropped_blocks(self, keys: array[int]) -> tuple[list[Block], int]:
        """Return the blocks to restore before the history `keys`, and the slides since the last truncation."""
        for overlap in range(len(keys) - 1, 0, -1):
            previous = self._windows_by_last_keys.get(tuple(keys[max(0, overlap - 2) : overlap]))
            if previous and (previous_keys := self._tree.get_keys(previous.leaf))[-overlap:] == keys[:overlap]:
                dropped = [self._tree.blocks[key] for key in previous_keys[:-overlap]]
                self.has_slid |= bool(dropped)
                slide_count = previous.slide_count + bool(dropped)
                if slide_count < self._trim_interval:
                    return previous.restored_blocks + dropped, slide_count
                break
        return [], 0
