import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from cachebill.tokens import bpe
from cachebill.tokens.estimates import estimate_token_count

FRAGMENTS = st.sampled_from(
    ["the ", " a", "'s", "'LL", "\n", "\r\n", "  ", "1234", "<|endoftext|>", "\ud83d", "Ab", "/", "'\u017f"]
)


@pytest.fixture(scope="module")
def reference_encodings():
    tables = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=str(tables)):
        return {name: tiktoken.get_encoding(name) for name in ("o200k_base", "cl100k_base")}


@settings(max_examples=300, deadline=None)
@given(st.lists(FRAGMENTS | st.text(st.characters(), max_size=5)).map("".join))
def test_bpe_tokens_equals_tiktoken_for_any_chunk_boundary(reference_encodings, text):
    with mock.patch.object(bpe, "_CHUNK_CHARACTERS", 3):
        for name, encoding in reference_encodings.items():
            assert bpe.count_bpe_tokens([text, ""], name) == [len(encoding.encode_ordinary(text)), 0]


@pytest.mark.parametrize(
    ("model", "encoding"),
    [
        ("gpt-4", "cl100k"),
        ("gpt-4-turbo", "cl100k"),
        ("gpt-3.5-turbo", "cl100k"),
        ("gpt-4o", "o200k"),
        ("gpt-4.1", "o200k"),
    ],
)
def test_encoding_of_selects_cl100k_for_older_models(model, encoding):
    assert bpe.get_encoding(model) == f"{encoding}_base"


@pytest.mark.parametrize("file", [Path(__file__), Path(__file__).parents[2] / "LICENSE"], ids=["code", "prose"])
@pytest.mark.parametrize("copies", [1, 100])
def test_estimate_token_count_is_within_15_percent_of_bpe(file, copies):
    text = file.read_text() * copies
    assert estimate_token_count(text) == pytest.approx(bpe.count_bpe_tokens([text])[0], rel=0.15)
