"""The diff of one block's text."""

import random

import pytest

from cachebill.core.chunks import split_into_chunks
from cachebill.core.node_store import get_common_prefix_length
from cachebill.core.prompt import Block
from cachebill.diagnose.text_diff import diff_blocks
from tests.fault_injection import generate_prose


def build_block(text, fingerprinted=False):
    content = {"chunks": split_into_chunks(text)} if fingerprinted else {"text": text}
    return Block(0, 0, 0, "text", "system", True, 1, **content)


def splice_text(rng, text):
    index = rng.randint(0, len(text))
    added = rng.choice(["", "7", "é☃", generate_prose(rng, rng.choice([10, 400]))])
    return text[:index] + added + text[index + rng.choice([0, 1, 900]) :]


@pytest.mark.parametrize("seed", range(4))
def test_diff_blocks_returns_ordered_ranges_and_first_difference(seed):
    rng = random.Random(seed)
    for _ in range(100):
        new = old = rng.choice([generate_prose(rng, rng.choice([10, 200, 3000])), "ab " * rng.randint(1, 4000)])
        for _ in range(rng.randint(0, 3)):
            new = splice_text(rng, new) or "?"
        for fingerprinted in (True, False):
            diff = diff_blocks(build_block(old, fingerprinted), build_block(new, fingerprinted))
            boundaries = [0, *(edge for span in diff.common_ranges for edge in span), 1]
            assert boundaries == sorted(boundaries)
            assert bool(diff.edits) == (old != new)
        if old != new:
            assert diff.edits[0].character_index == get_common_prefix_length(old, new)


@pytest.mark.parametrize("length", [0, 1, 255, 256, 257, 512, 1000])
def test_get_common_prefix_length_handles_stride_boundaries(length):
    same = "x" * length
    assert get_common_prefix_length(same + "a" * 300, same + "b" * 300) == length
    for first, second in ((same, same + "b"), (same + "a", same), (same, same)):
        assert get_common_prefix_length(first, second) == length
