"""Token estimates for each family of models, from a linear model of a prompt's features."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from operator import mul

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from cachebill.core.prompt import Block
from cachebill.tokens.bpe import Encoding, count_bpe_tokens
from cachebill.tokens.estimates import MESSAGE_TOKENS, estimate_token_count

_NOT_DIGITS = bytes(byte for byte in range(256) if not bytes([byte]).isdigit())

type BlockUse = tuple[int, bool, bool, bool]
"""A block's key, and whether it follows the last user turn, is the last block, and is the first tool."""


class TokenFeatures(Struct, frozen=True):
    """The features of a prompt; or, in a `TokenizerProfile`, the tokens per unit of each feature."""

    text: float = 0
    """This and the next five are in o200k tokens."""
    tool_text: float = 0
    tool_traffic: float = 0
    """The arguments and results of tool calls."""
    thinking: float = 0
    """Of the turn in progress."""
    old_thinking: float = 0
    schema: float = 0
    digits: float = 0
    """In the text. o200k takes up to three at a time, and others fewer."""
    requests: float = 0
    messages: float = 0
    tools: float = 0
    tool_preambles: float = 0
    """The hidden instructions that come with any tools."""
    tool_calls: float = 0


class TokenizerProfile(Struct, frozen=True):
    name: str
    costs: TokenFeatures
    request_range: tuple[float, float]
    """As multiples of an estimate, the range that held eight in ten recorded requests; wider where there were few."""
    text_range: tuple[float, float]
    tokenizer: str = ""
    """The `CacheRules.tokenizer` of its models."""
    models: str = ""
    """A pattern for the models of that tokenizer that frame a request in their own way. Empty for the rest."""

    def estimate_tokens(self, features: TokenFeatures) -> float:
        total: float = sum(map(mul, astuple(self.costs), astuple(features)))
        return total

    def estimate_prompt_tokens(self, blocks: Sequence[Block], memo: dict[BlockUse, float] | None = None) -> int:
        """Return the estimated size of a prompt, without loading a tokenizer. `memo` serves prompts in one tree."""
        memo, uses = {} if memo is None else memo, _list_uses(blocks)
        for block, use in zip(blocks, uses, strict=True):
            if use not in memo:
                memo[use] = self._estimate_block(block, estimate_content_tokens(block), use)
        return round(sum(map(memo.__getitem__, uses)))

    def estimate_block_tokens(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[float]:
        """Return the tokens of each block, given its content size in o200k tokens. Media sizes are not scaled."""
        return list(map(self._estimate_block, blocks, sizes, _list_uses(blocks), strict=True))

    def _estimate_block(self, block: Block, size: int, use: BlockUse) -> float:
        media_tokens = size * (block.kind in ("image", "document"))
        return self.estimate_tokens(_extract_block_features(block, size, use)) + media_tokens


@cache
def load_profiles() -> list[TokenizerProfile]:
    """Return the profiles that `python -m benchmarks.estimator --fit` wrote."""
    table = files(__package__).joinpath("profiles.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, list[TokenizerProfile]])["profile"]


@cache
def get_tokenizer_profile(tokenizer: str, model: str = "") -> TokenizerProfile:
    """Return the profile for a `CacheRules.tokenizer`. Its `costs.text` is the tokenizer's size against o200k."""
    candidates = [
        profile
        for profile in load_profiles()
        if profile.tokenizer == tokenizer and re.search(profile.models, model.lower())
    ]
    if not candidates:
        return get_tokenizer_profile("other", model)
    return max(candidates, key=lambda profile: bool(profile.models))


def estimate_content_tokens(block: Block) -> int:
    """Return a block's estimated tokens without message delimiters. Of the settings, only a schema is rendered."""
    if block.kind == "setting":
        return estimate_token_count(block.text or "") if "format" in block.name.lower() else 0
    return max(0, block.tokens - MESSAGE_TOKENS * block.starts_message)


def count_content_tokens(blocks: Sequence[Block], encoding: Encoding = "o200k_base") -> list[int]:
    """Return each block's `estimate_content_tokens`, with text counted by the tokenizer."""
    counts = count_bpe_tokens([(block.text or "") * (block.kind == "text") for block in blocks], encoding)
    return [count or estimate_content_tokens(block) for block, count in zip(blocks, counts, strict=True)]


def count_digits(text: str) -> int:
    return len(text.encode("ascii", "ignore").translate(None, _NOT_DIGITS))


def extract_features(blocks: Sequence[Block], sizes: Sequence[int]) -> list[TokenFeatures]:
    """Return the features of each block. The request's own framing is assigned to the last."""
    return list(map(_extract_block_features, blocks, sizes, _list_uses(blocks), strict=True))


def _list_uses(blocks: Sequence[Block]) -> list[BlockUse]:
    first_tool = next((index for index, block in enumerate(blocks) if block.kind == "tool"), -1)
    last_turn = max((index for index, block in enumerate(blocks) if block.role == "user"), default=0)
    last = len(blocks) - 1
    return [(block.key, index > last_turn, index == last, index == first_tool) for index, block in enumerate(blocks)]


def _extract_block_features(block: Block, size: int, use: BlockUse) -> TokenFeatures:
    _, is_in_last_turn, is_last, is_first_tool = use
    return TokenFeatures(
        text=size * (block.kind == "text"),
        tool_text=size * (block.kind == "tool"),
        tool_traffic=size * (block.kind in ("tool_use", "tool_result", "other")),
        thinking=size * (block.kind == "thinking" and is_in_last_turn),
        old_thinking=size * (block.kind == "thinking" and not is_in_last_turn),
        schema=size * (block.kind == "setting"),
        digits=count_digits(block.text or "") if block.kind == "text" else 0,
        requests=is_last,
        messages=block.starts_message,
        tools=block.kind == "tool",
        tool_preambles=is_first_tool,
        tool_calls=block.kind == "tool_use",
    )
