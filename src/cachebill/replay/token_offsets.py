"""Where each block of a prompt ends, in the model's own tokens."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from cachebill.core.node_values import NodeValues
from cachebill.core.prompt import Prompt
from cachebill.core.tree import ROOT, PrefixTree
from cachebill.core.usage import Usage
from cachebill.rates.rules import CacheRules
from cachebill.tokens.profiles import BlockUse, TokenizerProfile, get_tokenizer_profile
lazy from cachebill.replay.linking import LinkedCalls

_MAX_TRAILING_TOKENS = 16
_MAX_OPENING_BLOCKS = 48
_MAX_RELATIVE_ERROR = 0.25
"""A logged count calibrates a node only if the estimate for that node is within this fraction of it."""


class TokenOffsetEstimator:
    """The token offsets of nodes for one model. Models differ in their tokenizers and in the hidden text they add.

    A block has only an estimated size, so an offset is interpolated between the nearest known offsets above and below
    it. It is then stored, so that later prompts agree with it, and is replaced when logged usage shows its real value.
    """

    def __init__(self, tree: PrefixTree, tokenizer: TokenizerProfile) -> None:
        self._tree, self._tokenizer = tree, tokenizer
        self._offsets = NodeValues(tree)
        self._offsets[ROOT] = 0
        self._calibrated_nodes = {ROOT}
        self._block_tokens: dict[BlockUse, float] = {}
        self._markers_were_dropped = False
        self._observed_trailing_tokens: int | None = None

    def get_trailing_tokens(self, rules: CacheRules) -> int:
        """Return the number of tokens after a prompt's last block: as observed, or else as `rules` give it."""
        return rules.trailing_tokens if self._observed_trailing_tokens is None else self._observed_trailing_tokens

    def get_leaf_offset(self, prompt_tokens: int | None, rules: CacheRules) -> int | None:
        """Return the offset of the last block's end in a prompt of `prompt_tokens`, or None if that is unknown."""
        return prompt_tokens and max(0, prompt_tokens - self.get_trailing_tokens(rules))

    def estimate_offsets(self, leaf: int, leaf_offset: int | None, nodes: Iterable[int]) -> dict[int, int]:
        """Return the offsets of `leaf` and of `nodes` on its path. `leaf_offset` is None when no size was logged."""
        sizes, known_offsets = self._tree.token_offsets, self._offsets
        if leaf_offset is None:
            leaf_offset = self._estimate_leaf_offset(leaf)
        elif leaf in self._calibrated_nodes and abs(known_offsets[leaf] - leaf_offset) <= _MAX_TRAILING_TOKENS:
            leaf_offset = known_offsets[leaf]
        offsets, descendant, ancestor = {leaf: leaf_offset}, leaf, leaf
        for node in sorted(set(nodes) - {leaf}, reverse=True):
            if (offset := known_offsets.get(node)) is None:
                ancestor = known_offsets.find_nearest(node) if ancestor >= node else ancestor
                fraction = (sizes[node] - sizes[ancestor]) / ((sizes[descendant] - sizes[ancestor]) or 1)
                offset = known_offsets[ancestor] + round(fraction * (offsets[descendant] - known_offsets[ancestor]))
            offsets[node], descendant = offset if offset < offsets[descendant] else offsets[descendant], node
        return offsets

    def store_offsets(self, offsets: dict[int, int], nodes: Iterable[int]) -> None:
        """Store the offset of each of `nodes` that has none yet."""
        for node in nodes:
            self._offsets.setdefault(node, offsets[node])

    def calibrate_offsets(
        self, offsets: dict[int, int], writes: Sequence[tuple[int, bool]], usage: Usage, minimum_tokens: int
    ) -> None:
        """Correct stored offsets from the `usage` of a call whose breakpoints were `writes`, in render order."""
        last_node, cached_tokens = writes[-1][0], usage.read + usage.write
        is_leaf = last_node == max(offsets)
        if not cached_tokens:
            # The prefix was below the minimum or, if its estimate is far above that, a gateway dropped the markers.
            self._markers_were_dropped |= offsets[last_node] >= minimum_tokens * (1 + _MAX_RELATIVE_ERROR)
            if not self._markers_were_dropped and not is_leaf and offsets[last_node] >= minimum_tokens:
                self._offsets[last_node] = minimum_tokens - 1
            return
        if not usage.write and not _is_close(offsets[last_node], cached_tokens):
            return
        self._set_offset(last_node, cached_tokens)
        if is_leaf and usage.uncached <= _MAX_TRAILING_TOKENS:
            self._observed_trailing_tokens = usage.uncached
        if usage.write_long and usage.write_short and (long_nodes := [node for node, is_long in writes if is_long]):
            self._set_offset(long_nodes[-1], usage.read + usage.write_long)
        if usage.read and usage.write:
            read_node = min(offsets, key=lambda node: abs(offsets[node] - usage.read))
            if read_node not in self._calibrated_nodes and _is_close(offsets[read_node], usage.read):
                self._set_offset(read_node, usage.read)

    def _set_offset(self, node: int, offset: int) -> None:
        self._offsets[node] = offset
        self._calibrated_nodes.add(node)

    def _estimate_leaf_offset(self, leaf: int) -> int:
        tree, ancestor = self._tree, self._offsets.find_nearest(leaf)
        if not (offset := self._offsets[ancestor]):
            # A provider adds its hidden text to the opening blocks, which the profile accounts for. Its estimate
            # skips settings, so it stops at one that has tokens: text that a fix moved is stored as a setting.
            depth = tree.get_depth(leaf)
            opening_blocks = tree.get_blocks(tree.find_ancestor(leaf, max(0, depth - _MAX_OPENING_BLOCKS)))
            blocks = list(takewhile(lambda block: block.kind != "setting" or not block.tokens, opening_blocks))
            ancestor = tree.find_ancestor(leaf, depth - len(blocks))
            offset = self._tokenizer.estimate_prompt_tokens(blocks, self._block_tokens)
        return offset + round((tree.token_offsets[leaf] - tree.token_offsets[ancestor]) * self._tokenizer.costs.text)


class PromptMeasurer:
    """The sizes of the prompts in one tree, from the logged usage and a `TokenOffsetEstimator` for each model."""

    def __init__(self, calls: LinkedCalls, tree: PrefixTree) -> None:
        self.calls, self.tree = calls, tree
        self._estimators: dict[str, TokenOffsetEstimator] = {}

    def get_estimator(self, call_index: int) -> TokenOffsetEstimator:
        """Return the estimator for the model to which a call was really sent."""
        if (model := self.calls.endpoint_column[call_index].model) not in self._estimators:
            tokenizer = get_tokenizer_profile(self.calls.rules_column[call_index].tokenizer, model)
            self._estimators[model] = TokenOffsetEstimator(self.tree, tokenizer)
        return self._estimators[model]

    def get_prompt_tokens(self, call_index: int, prompt: Prompt, logged_tokens: int) -> int | None:
        """Return `logged_tokens`, scaled if `prompt` is a rewrite, or None if they are not the size of one prompt."""
        if not logged_tokens or ((detail := self.calls.detail_column[call_index]) and detail.has_tool_loop):
            return None
        offsets = self.tree.token_offsets
        old_size, new_size = offsets[self.calls.get_prompt(call_index).leaf], offsets[prompt.leaf]
        return logged_tokens if old_size == new_size else round(logged_tokens * new_size / (old_size or 1))


def _is_close(estimated_tokens: int, logged_tokens: int) -> bool:
    return abs(estimated_tokens - logged_tokens) <= _MAX_RELATIVE_ERROR * logged_tokens
