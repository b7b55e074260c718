"""Splitting a text block whose end changes, so that the part before the change can be cached. No text is altered."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile

from cachebill.core.call import compute_digest
from cachebill.core.chunks import get_chunks
from cachebill.core.prompt import Block
from cachebill.optimizer.volatile import LocatedBlock
from cachebill.replay.policies import BlockSplit

SPLITTABLE_PATH_PATTERN = r"^(system|(?:messages|input)\[\d+\]\.content)\[(\d+)\]$"
"""The JSON paths at which every API that has breakpoints accepts a list of text blocks."""
_MIN_STATIC_TOKENS = 200
_MAX_LINE_CHARACTERS = 400
"""A split moves back by at most this much to reach the start of a line."""


def find_block_split(variants: Mapping[str, Sequence[Block]]) -> BlockSplit | None:
    """Return a split for the first JSON path whose `variants` begin with the same text, if there is one."""
    for json_path, blocks in variants.items():
        indexed_path = _index_json_path(json_path)
        if len(blocks) < 2 or not re.match(SPLITTABLE_PATH_PATTERN, indexed_path):
            continue
        chunk_lists = [chunks for block in blocks if block.kind == "text" and (chunks := get_chunks(block))]
        for first_chunk, count in Counter(chunks[0] for chunks in chunk_lists).most_common(1):
            similar = [chunks for chunks in chunk_lists if chunks[0] == first_chunk]
            common = takewhile(lambda column: len(set(column)) == 1, zip(*similar, strict=False))
            split = BlockSplit(indexed_path, sum(column[0].characters for column in common))
            parts = (parts for block in blocks if (parts := _split_block(block, split.characters)))
            if count > 1 and any(first.tokens >= _MIN_STATIC_TOKENS for first, _ in parts):
                return split
    return None


def split_blocks(blocks: Sequence[LocatedBlock], split: BlockSplit) -> tuple[list[LocatedBlock], int | None]:
    """Return `blocks` after `split`, and the index of the first part, or None if no longer text block is there."""
    indexes = (index for index, located in enumerate(blocks) if _index_json_path(located.json_path) == split.json_path)
    if (index := next(indexes, None)) is None or not (parts := _split_block(blocks[index].block, split.characters)):
        return list(blocks), None

    def increment_index(located: LocatedBlock) -> LocatedBlock:
        match = re.match(SPLITTABLE_PATH_PATTERN, located.json_path)
        is_sibling = match and match[1] == get_list_path(split)
        return LocatedBlock(located.block, f"{match[1]}[{int(match[2]) + 1}]") if match and is_sibling else located

    first, rest = (LocatedBlock(part, split.json_path) for part in parts)
    return [*blocks[:index], first, *map(increment_index, (rest, *blocks[index + 1 :]))], index


def get_list_path(split: BlockSplit) -> str:
    """Return the JSON path of the list, or the string, that `split` adds a block to."""
    return split.json_path.rpartition("[")[0]


def split_text(text: str, characters: int) -> tuple[str, str]:
    """Return `text` in two parts, divided at the last line or else word that starts within its first `characters`."""
    start = max(1, characters - _MAX_LINE_CHARACTERS)
    end = text.rfind("\n", start, characters) + 1 or text.rfind(" ", start, characters) + 1 or characters
    return text[:end], text[end:]


def _index_json_path(json_path: str) -> str:
    """Return `json_path`, with `[0]` appended if it names a string."""
    return json_path if json_path.endswith("]") else f"{json_path}[0]"


def _split_block(block: Block, characters: int) -> tuple[Block, Block] | None:
    """Return blocks for the chunks within the first `characters` of `block` and for the rest, if neither is blank.

    A recording has chunks and no text, so the result has sizes and identities only.
    """
    chunks = get_chunks(block) if block.kind == "text" else ()
    ends = list(accumulate(chunk.characters for chunk in chunks))
    chunk_count = sum(end <= characters for end in ends)
    if not chunk_count or ends[-1] <= characters:
        return None
    if block.text and not all(part.strip() for part in split_text(block.text, characters)):
        return None
    first_key = compute_digest(f"first {block.role} {block.starts_message} {chunks[:chunk_count]}")
    rest_key = compute_digest(f"rest {block.key} {chunk_count}")
    token_count = block.tokens * ends[chunk_count - 1] // ends[-1]
    return (
        Block(first_key, first_key, first_key, "text", block.role, block.starts_message, token_count),
        Block(rest_key, rest_key, rest_key, "text", block.role, False, block.tokens - token_count),
    )
