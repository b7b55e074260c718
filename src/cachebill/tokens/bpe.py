"""Exact counts for OpenAI's tokenizers. The only module that imports toktok."""

import re
from collections.abc import Sequence
from typing import Literal

Encoding = Literal["o200k_base", "cl100k_base"]

_CHUNK_CHARACTERS = 1 << 18
_TOKEN_BOUNDARY = re.compile(r"[a-z] (?=[a-z])")
"""Both encodings end a token between a word and the space that leads the next one."""
_CL100K = re.compile(r"gpt-3\.?5|gpt-4(?![o.\d])|text-embedding")


def get_encoding(model: str) -> Encoding:
    """Return the encoding that `model` uses."""
    return "cl100k_base" if _CL100K.search(model) else "o200k_base"


def count_bpe_tokens(texts: Sequence[str], encoding: Encoding = "o200k_base") -> list[int]:
    """Return the token count of each text, treating special tokens as text. Long texts are counted in parallel."""
    import toktok

    chunks = [_split_text(text) for text in texts]
    counts = iter(toktok.batch_count([chunk for text_chunks in chunks for chunk in text_chunks], encoding))
    return [sum(next(counts) for _ in text_chunks) for text_chunks in chunks]


def _split_text(text: str) -> list[str]:
    chunks, start = [], 0
    while boundary := _TOKEN_BOUNDARY.search(text, start + _CHUNK_CHARACTERS):
        chunks.append(text[start : boundary.start() + 1])
        start = boundary.start() + 1
    return [*chunks, text[start:]]
