"""Recordings of long conversations in which the start of the prompt changes."""

import pytest

import cachebill
from benchmarks.bodies import FAULT_CAUSES, Shape, generate_rows, record_rows, write_rows
from tests.capture.helpers import read_tree_structure


@pytest.mark.parametrize("fault", FAULT_CAUSES)
def test_recording_size_is_linear_in_turns(path, fault):
    record_rows(path, generate_rows(Shape(160, 10, fault=fault), seed=1))
    line_sizes = [len(line) for line in path.read_bytes().splitlines()]
    assert sum(line_sizes[120:]) < 1.2 * sum(line_sizes[20:60])


@pytest.mark.parametrize("fault", FAULT_CAUSES)
def test_recording_has_same_prompts_and_cause_as_bodies(path, fault):
    rows = list(generate_rows(Shape(40, 30, conversation_count=2, fault=fault, has_tool_calls=True), seed=2))
    record_rows(path, rows)
    log_path = write_rows(path.with_name("bodies.jsonl"), rows)
    assert read_tree_structure(path) == read_tree_structure(log_path)
    assert cachebill.explain(path).findings[0].cause == FAULT_CAUSES[fault]
