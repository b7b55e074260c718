"""Long conversations in which the start of the prompt changes on every call."""

import pickle
import random
from array import array
from difflib import SequenceMatcher
from itertools import permutations

import pytest

import cachebill
from benchmarks.bodies import FAULT_CAUSES, Shape, generate_rows, write_rows
from cachebill.core import pages
from cachebill.diagnose import prompt_index
from cachebill.diagnose.layout import PromptLayout
from cachebill.diagnose.prompt_diff import _align_digests, compute_max_common_tokens, diff_prompts
from cachebill.logs.reading import read_logs
from cachebill.replay.response_chains import join_response_chains
from tests.fault_injection import START_TIME, generate_prose

SYSTEM = generate_prose(random.Random(0), 1500)


@pytest.mark.parametrize("seed", range(40))
def test_align_digests_equals_sequence_matcher_on_distinct_blocks(seed):
    rng = random.Random(seed)
    old = list(range(rng.randrange(60)))
    new = old.copy()
    for edit in range(rng.randrange(4)):
        start = rng.randint(0, len(new))
        new[start : start + rng.randrange(5)] = range(100 + 10 * edit, 100 + 10 * edit + rng.randrange(5))
    opcodes = SequenceMatcher(None, old, new).get_opcodes()
    expected = [(tag == "equal", slice(*bounds[:2]), slice(*bounds[2:])) for tag, *bounds in opcodes]
    assert list(_align_digests(array("Q", old), array("Q", new))) == expected


def test_explain_finds_only_changed_id_when_every_turn_is_the_same(tmp_path):
    def build_row(turn):
        first_message = {"role": "user", "content": f"Request {turn:05}abc. {SYSTEM}"}
        history = [{"role": "assistant", "content": "Done. " * 40}, {"role": "user", "content": "Continue."}] * turn
        request = {"model": "claude-sonnet-5", "cache_control": {"type": "ephemeral"}}
        return {"timestamp": START_TIME + 10 * turn, "request": request | {"messages": [first_message, *history]}}

    findings = cachebill.explain(write_rows(tmp_path / "calls.jsonl", map(build_row, range(120, 126)))).findings
    assert [(finding.cause, finding.calls) for finding in findings if finding.waste] == [("volatile-prefix", 5)]


def test_joined_response_chain_is_linear_in_turns_when_instructions_change(tmp_path):
    def build_row(turn):
        request = {"model": "gpt-5.6-terra", "instructions": f"Step {turn}.", "input": f"Question {turn}"}
        return {
            "url": "https://api.openai.com/v1/responses",
            "request": request | {"previous_response_id": f"resp_{turn - 1}" if turn else None},
            "response": {"id": f"resp_{turn}", "usage": {"input_tokens": 20 * turn + 9, "output_tokens": 9}},
        }

    def measure_bytes(turn_count):
        rows = map(build_row, range(turn_count))
        calls = join_response_chains(read_logs(write_rows(tmp_path / f"{turn_count}.jsonl", rows)).calls)
        assert len(calls.tree) > turn_count**2
        return len(pickle.dumps(calls.tree))

    assert measure_bytes(400) < 5 * measure_bytes(100)


@pytest.mark.parametrize("fault", FAULT_CAUSES)
def test_report_does_not_depend_on_page_size(tmp_path, monkeypatch, fault):
    path = write_rows(tmp_path / "calls.jsonl", generate_rows(Shape(16, 120, 2, fault=fault), seed=1))
    expected = cachebill.report(path).to_dict()
    for module in (pages, prompt_index):
        monkeypatch.setattr(module, "PAGE_BLOCKS", 5)
    assert cachebill.report(path).to_dict() == expected


@pytest.mark.parametrize("fault", FAULT_CAUSES)
def test_max_common_tokens_bounds_diff_and_separates_conversations(tmp_path, fault):
    calls = read_logs(write_rows(tmp_path / "calls.jsonl", generate_rows(Shape(6, 60, 2, fault=fault), seed=1))).calls
    layouts = [PromptLayout(calls.tree, prompt) for prompt in calls.prompt_column]
    for old, new in permutations(layouts, 2):
        assert diff_prompts(old, new).common_tokens <= compute_max_common_tokens(old, new) + 1e-6
    previous_turn, other_conversation, new = layouts[-3:]
    assert compute_max_common_tokens(other_conversation, new) < compute_max_common_tokens(previous_turn, new)
