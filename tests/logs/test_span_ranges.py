"""A file of spans that is read in byte ranges gives the result of reading it whole."""

import pytest

from cachebill import bill
from cachebill.logs import reading, split_planning, splits
from cachebill.logs.formats.otel import OpenTelemetryReader
from cachebill.logs.reader import ReadSettings
from tests.sources import NOON, build_call, build_gen_ai_attributes, build_langfuse_row, build_otlp_document, build_span

INPUT, READ = "gen_ai.usage.input_tokens", "gen_ai.usage.cache_read.input_tokens"
OUTPUT = "gen_ai.usage.output_tokens"


def build_row(name, parent="", attributes=(), **span_fields):
    call = build_call(uncached=1000, read=9000, output=100)
    attributes = {
        key: value for key, value in (build_gen_ai_attributes(call) | dict(attributes)).items() if value is not None
    }
    return build_otlp_document(build_span(name, attributes, parent, NOON) | span_fields)


NO_USAGE = dict.fromkeys(key for key in build_gen_ai_attributes(build_call()) if "usage" in key)
AGENT = {"gen_ai.operation.name": "invoke_agent"}
SAME_ID = {"gen_ai.response.id": "msg_shared"}
PAIRS = {
    "wrapper": (build_row("child", "parent"), build_row("parent")),
    "wrapper with the call's id": (build_row("child", "parent", SAME_ID), build_row("parent", "", SAME_ID)),
    "agent": (build_row("child", "parent"), build_row("parent", "", AGENT)),
    "agent with a lost call": (build_row("child", "parent"), build_row("parent", "", AGENT | {OUTPUT: 101})),
    "agent without calls": (build_row("other"), build_row("parent", "", AGENT)),
    "failed wrapper": (build_row("child", "parent"), build_row("parent", "", NO_USAGE, status={"code": 2})),
    "failed call": (build_row("other"), build_row("parent", "", NO_USAGE, status={"code": 2})),
}
DEPENDENT_PAIRS = {
    "unknown field in a wrapper": (build_row("child", "parent"), build_row("parent", "", {"mystery_tokens": 5})),
    "updated span": (build_row("twice"), build_row("twice", "", {INPUT: 20_000})),
    "no span ids": (build_row("other"), build_row("", "", {"gen_ai.response.id": None})),
    "exclusive input": tuple(
        build_row(name, "", {"gen_ai.request.model": "gpt-5.6-terra", INPUT: count, READ: 2000})
        for name, count in (("ambiguous", 3000), ("exclusive", 5))
    ),
}


@pytest.fixture
def bill_in_ranges(monkeypatch):
    """Return the bill from ranges of 8 KB, and whether the file was read again."""

    def compute_bill(path):
        reread_splits, read_split = [], splits.read_split
        monkeypatch.setattr(reading, "map_in_processes", lambda _, items, __: map(read_split, items))
        monkeypatch.setattr(reading, "create_splits", lambda *args, **_: split_planning.create_splits(*args, 8192))
        monkeypatch.setattr(splits, "read_split", lambda split: reread_splits.append(split) or read_split(split))
        return bill(path).to_dict(), bool(reread_splits)

    return compute_bill


@pytest.mark.parametrize("name", [*PAIRS, *DEPENDENT_PAIRS])
def test_ranges_give_whole_file_result_when_related_spans_are_far_apart(write_log, bill_in_ranges, name):
    first, last = (PAIRS | DEPENDENT_PAIRS)[name]
    path = write_log([first, *(build_row(f"span-{index}") for index in range(120)), last])
    expected = bill(path).to_dict()
    assert bill_in_ranges(path) == (expected, name in DEPENDENT_PAIRS)


@pytest.mark.parametrize("status_code", [0, 2])
def test_ranges_remove_attempt_whose_wrapper_is_removed_in_other_range(write_log, bill_in_ranges, status_code):
    attempt = build_row("attempt", "parent", NO_USAGE, status={"code": status_code})
    retry_and_wrapper = {"resourceSpans": [row["resourceSpans"][0] for row in PAIRS["wrapper"]]}
    path = write_log([attempt, *(build_row(f"span-{index}") for index in range(120)), retry_and_wrapper])
    expected = bill(path).to_dict()
    assert (expected["complete"], expected["calls"]["priced"], expected["problems"]) == (True, 121, [])
    assert bill_in_ranges(path) == (expected, False)


def test_bill_keeps_call_whose_tool_sums_another_call(write_log):
    tool = build_row("tool", "caller", {"gen_ai.operation.name": "execute_tool"})
    result = bill(write_log([build_row("nested", "tool"), tool, build_row("caller")])).to_dict()
    assert (result["complete"], result["tokens"]["uncached"]) == (True, 2000)


def test_ranges_remove_langfuse_wrapper_in_other_range(write_log, bill_in_ranges):
    rows = [build_langfuse_row(build_call(uncached=1_000_000)) for _ in range(60)]
    rows[-1]["parentObservationId"] = rows[0]["id"]
    result, is_reread = bill_in_ranges(write_log(rows))
    assert (result["tokens"]["uncached"], is_reread) == (59_000_000, False)


def test_otel_file_is_not_split_if_first_spans_exclude_cached_tokens(write_log):
    inclusive, exclusive = (write_log([build_row("a", "", {INPUT: count})], f"{count}.jsonl") for count in (10_000, 5))
    assert OpenTelemetryReader.can_split_file(str(inclusive), ReadSettings())
    assert not OpenTelemetryReader.can_split_file(str(exclusive), ReadSettings())


@pytest.mark.parametrize("is_one_file", [True, False])
@pytest.mark.parametrize(
    ("output_count", "scope", "is_complete"),
    [(100, "sdk", True), (200, "sdk", True), (201, "sdk", False), (300, "strands.telemetry.tracer", True)],
)
def test_bill_is_incomplete_when_agent_span_exceeds_its_calls(write_log, is_one_file, output_count, scope, is_complete):
    agent = build_row("agent", "", AGENT | {OUTPUT: output_count})
    agent["resourceSpans"][0]["scopeSpans"][0]["scope"] = {"name": scope}
    calls = [build_row("first", "agent"), build_row("wrapped", "second"), build_row("second", "agent")]
    result = bill(write_log([*calls, agent]) if is_one_file else [write_log(calls), write_log([agent], "b.jsonl")])
    assert (result.complete, result.tokens.output) == (is_complete, 200)
    assert (result.calls.duplicates, result.calls.skipped) == ((2, 0) if is_complete else (1, 1))
