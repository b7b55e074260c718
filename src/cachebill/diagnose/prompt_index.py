"""An index that finds, for each prompt, the most similar earlier prompt in any cache scope."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from cachebill.core.chunks import get_chunks
from cachebill.core.pages import PAGE_BLOCKS, Page, get_pages
from cachebill.core.prompt import Block, Prompt
from cachebill.core.tree import ROOT, PrefixTree, VisitedNodes
from cachebill.diagnose.causes import NOISE_TOKENS
from cachebill.diagnose.layout import PromptLayout
from cachebill.diagnose.prompt_diff import PromptDiff, compute_max_common_tokens, diff_prompts
from cachebill.replay.simulator import NO_CALL

_MAX_SKETCHED_BLOCKS = 3
_LAYOUT_CACHE_SIZE = 64
"""A prompt that diverged is likely to be compared again, as the old prompt."""
_SIMILARITY_STEP_TOKENS = 32
"""Candidates are ranked by common tokens rounded to this step, so that near ties go to the other criteria."""


class SimilarPrompt(Struct, frozen=True, gc=False):
    call_index: int | None
    """None if no earlier prompt has anything in common with the new one."""
    diff: PromptDiff | None = None
    """None if the new prompt repeats or extends the whole earlier prompt."""
    is_reversion: bool = False
    """Whether the new prompt reverts to a prefix that its conversation had stopped using."""


class _DigestSenders:
    """By block or chunk digest, the last call that sent it. A page that is sent again is recorded as a whole."""

    def __init__(self) -> None:
        self._calls: dict[int, int] = {}
        self._page_calls: dict[bytes, int] = {}
        """By the keys of a full page, the last call that sent it."""
        self._key_blocks: dict[bytes, list[Block]] = {}
        """By the keys of a page that was sent twice."""
        self._repeated_pages: dict[int, list[bytes]] = defaultdict(list)
        """By digest, the pages in `_key_blocks` that have it."""

    def __contains__(self, digest: int) -> bool:
        return digest in self._calls

    def get_call(self, digest: int) -> int:
        """Return the last call that sent `digest`, or `NO_CALL`."""
        page_calls = map(self._page_calls.__getitem__, self._repeated_pages.get(digest, ()))
        return max([self._calls.get(digest, NO_CALL), *page_calls])

    def get_blocks(self, pages: Iterable[Page]) -> list[Block]:
        """Return the blocks of `pages` that are not settings. Of a page that was sent twice, only the key blocks."""
        blocks = []
        for page in pages:
            blocks += self._key_blocks.get(page.keys) or _drop_settings(page.blocks)
        return blocks

    def add_call(self, call_index: int, pages: Iterable[Page], sketch: Iterable[int]) -> None:
        self._calls.update(dict.fromkeys(sketch, call_index))
        for page in pages:
            if page.keys not in self._key_blocks and (blocks := _drop_settings(page.blocks)):
                self._calls |= (calls := {block.unordered: call_index for block in blocks})
                if page.keys in self._page_calls:
                    self._key_blocks[page.keys] = _select_key_blocks(blocks)
                    for digest in calls:
                        self._repeated_pages[digest].append(page.keys)
            if len(page.blocks) == PAGE_BLOCKS:
                self._page_calls[page.keys] = call_index


class PromptIndex:
    """Prompts are added in time order. Adding one takes time proportional to the pages that it is first to send."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._layouts: dict[Prompt, PromptLayout] = {}
        """In order of use."""
        self._prompts: dict[int, Prompt] = {}
        self._unextended_calls: dict[int, int] = {}
        """By leaf, the call that ended there. It is removed once extended, since a second extension may be an edit."""
        self._first_calls, self._repeated_nodes = VisitedNodes(tree, NO_CALL), VisitedNodes(tree)
        """The nodes of one prompt or more, with the call that first sent each; and those of two or more."""
        self._last_calls: dict[int, int] = {}
        """By node, the last call that branched from it or repeated a prompt that ends there."""
        self._senders = _DigestSenders()
        """Of each call's new nodes."""
        self._first_new_nodes: dict[int, int] = {}

    def add_prompt(self, call_index: int, prompt: Prompt, predecessor_index: int | None) -> SimilarPrompt:
        """Return the most similar prompt added so far. `predecessor_index` is an additional candidate."""
        tree, branch_node = self._tree, self._first_calls.add_path(prompt.leaf, call_index)
        self._repeated_nodes.add_path(branch_node)
        pages = get_pages(tree, tree.get_keys(prompt.leaf, branch_node), tree.get_depth(branch_node))
        new_blocks = self._senders.get_blocks(pages)
        extended_index = self._unextended_calls.pop(branch_node, None)
        if extended_index is None:
            sketch = list(_compute_sketch(new_blocks))
            last_index = self._last_calls.get(branch_node, self._first_calls.get_value(branch_node))
            candidates = {last_index, *self._find_candidates(new_blocks, sketch)}
            if predecessor_index is not None:
                candidates.add(predecessor_index)
            similar = self._select_most_similar(prompt, candidates)
        else:
            sketch, similar = [], self._match_extension(prompt, branch_node, extended_index, new_blocks)
        self._prompts[call_index], self._first_new_nodes[call_index] = prompt, tree.find_child(branch_node, prompt.leaf)
        self._unextended_calls[prompt.leaf] = self._last_calls[branch_node] = call_index
        self._senders.add_call(call_index, pages, sketch)
        return similar

    def get_first_new_node(self, call_index: int) -> int:
        """Return the call's first node that no earlier call sent, or `ROOT` if there is none."""
        return self._first_new_nodes[call_index]

    def is_branch_reused(self, call_index: int) -> bool:
        """Return whether a later prompt contains the call's first new node."""
        node = self._first_new_nodes[call_index]
        return node != ROOT and node in self._repeated_nodes

    def find_last_shared_node(self, call_index: int) -> int:
        """Return the deepest node of the call's prompt that another prompt also contains."""
        return self._repeated_nodes.find_deepest(self._prompts[call_index].leaf)

    def _match_extension(
        self, prompt: Prompt, branch_node: int, extended_index: int, new_blocks: Sequence[Block]
    ) -> SimilarPrompt:
        """Return the extended call, unless its conversation has since continued under a different prefix."""
        if branch_node != ROOT:
            last_sender = self._senders.get_call(self._tree.get_block(branch_node).unordered)
            if last_sender > extended_index:
                best = self._select_most_similar(prompt, {extended_index, *self._find_candidates(new_blocks, ())})
                if best.call_index != extended_index and best.diff and best.diff.is_continuation:
                    return SimilarPrompt(best.call_index, best.diff, is_reversion=True)
        return SimilarPrompt(extended_index)

    def _find_candidates(self, blocks: Sequence[Block], sketch: Sequence[int]) -> set[int]:
        """Return the calls that sent the last two known blocks, the largest known block, and most of `sketch`."""
        senders = self._senders
        known_blocks = [block for block in blocks if block.unordered in senders]
        key_blocks = [*known_blocks[-2:], max(known_blocks, key=attrgetter("tokens"))] if known_blocks else []
        votes = Counter(senders.get_call(digest) for digest in sketch if digest in senders)
        return {senders.get_call(block.unordered) for block in key_blocks} | {*dict(votes.most_common(1))}

    def _get_layout(self, prompt: Prompt, similar: PromptLayout | None = None) -> PromptLayout:
        layouts = self._layouts
        layouts[prompt] = layout = layouts.pop(prompt, None) or PromptLayout(self._tree, prompt, similar)
        if len(layouts) > _LAYOUT_CACHE_SIZE:
            del layouts[next(iter(layouts))]
        return layout

    def _select_most_similar(self, prompt: Prompt, candidates: set[int]) -> SimilarPrompt:
        layouts = {index: self._get_layout(self._prompts[index]) for index in candidates & self._prompts.keys()}
        if not layouts:
            return SimilarPrompt(None)
        new = self._get_layout(prompt, layouts[max(layouts)])
        # A diff with another long conversation takes a step for each block, so the bounds first rule those out.
        bounds = {
            index: compute_max_common_tokens(old, new) if len(layouts) > 1 else 0 for index, old in layouts.items()
        }
        best, best_rank = SimilarPrompt(None), (-1, False, 0, 0)
        for index in sorted(bounds, key=bounds.__getitem__, reverse=True):
            if (bounds[index] + 1) / _SIMILARITY_STEP_TOKENS + 0.5 < best_rank[0]:
                break
            diff = diff_prompts(layouts[index], new)
            similarity = round(diff.common_tokens / _SIMILARITY_STEP_TOKENS)
            if (rank := (similarity, diff.is_continuation, -len(diff.divergences), index)) > best_rank:
                best, best_rank = SimilarPrompt(index, diff), rank
        return best


def _drop_settings(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if block.kind != "setting"]


def _select_key_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Return, in order, all of `blocks` that `_find_candidates` and `_compute_sketch` can use if each one is known."""
    sizes = [block.tokens for block in blocks]
    long_indexes = (index for index, block in enumerate(blocks) if _is_long_text(block))
    indexes = {*islice(long_indexes, _MAX_SKETCHED_BLOCKS), sizes.index(max(sizes)), *range(len(blocks))[-2:]}
    return [blocks[index] for index in sorted(indexes)]


def _is_long_text(block: Block) -> bool:
    return block.kind == "text" and block.tokens >= NOISE_TOKENS


def _compute_sketch(blocks: Sequence[Block]) -> Iterator[int]:
    """Yield a few chunk digests of the first long text blocks, which identify those blocks after an edit."""
    for block in islice(filter(_is_long_text, blocks), _MAX_SKETCHED_BLOCKS):
        digests = [chunk.digest for chunk in get_chunks(block)]
        yield from (*digests[:1], *digests[-1:], *sorted(digests)[:3])
