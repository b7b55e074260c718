from itertools import permutations

import msgspec
import pytest

from cachebill.core.call import Call, Endpoint
from cachebill.logs import reading
from cachebill.logs.files import find_files
from cachebill.logs.formats.agents.claude_rows import is_plain_tool_result
from cachebill.logs.formats.agents.claude_usage import parse_ordinary_usage
from cachebill.logs.reader import ReadSettings
from cachebill.logs.reading import read_logs
from cachebill.logs.split_planning import create_splits
from cachebill.providers.response import build_call_from_usage
from cachebill.providers.usage import read_usage
from tests.rows import build_assistant_row, build_claude_usage

BOUNDARY = {"type": "system", "subtype": "compact_boundary", "sessionId": "s"}


@pytest.mark.parametrize("request_id", [None, "req_1"])
@pytest.mark.parametrize("outputs", sorted(set(permutations((9, 9, 159)))))
def test_transcript_merges_rows_of_one_message(write_log, outputs, request_id):
    log = read_logs(
        write_log(
            [
                build_assistant_row(usage=build_claude_usage(3, output=output), requestId=request_id)
                for output in outputs
            ]
        )
    )
    assert ([call.usage.output for call in log.calls], log.duplicates) == ([159], 2)


def test_transcript_merges_rows_when_input_grows_within_request(write_log):
    rows = [build_assistant_row(usage=build_claude_usage(size, output=size), requestId="r") for size in (10, 900)]
    assert [call.usage.uncached for call in read_logs(write_log(rows)).calls] == [900]


@pytest.mark.parametrize("copied_read_count", [20, 50_000])
def test_transcript_counts_side_chain_copy_once(write_log, copied_read_count):
    copy = build_assistant_row(
        usage=build_claude_usage(1, copied_read_count), requestId="new", isSidechain=True, agentId="a"
    )
    parent = build_assistant_row(usage=build_claude_usage(1, 20), requestId="old")
    log = read_logs([write_log([copy], "a/subagents/agent-a.jsonl"), write_log([parent], "b.jsonl")])
    assert ([(call.usage.read, call.labels.thread) for call in log.calls], log.duplicates) == ([(20, "")], 1)


def test_transcript_gives_each_sub_agent_a_thread(write_log):
    rows = [
        build_assistant_row("1"),
        build_assistant_row("2", isSidechain=True, agentId="x"),
        build_assistant_row("3", isSidechain=True),
    ]
    assert [call.labels.thread for call in read_logs(write_log(rows)).calls] == ["", "x", "side-chains"]


def test_transcript_ignores_rows_without_usage(write_log):
    others = [
        {"type": "summary"},
        {"type": "user", "message": {"content": "usage"}},
        build_assistant_row("x", model="<synthetic>"),
    ]
    log = read_logs(write_log([*others, build_assistant_row()]))
    assert (len(log.calls), log.problems) == (1, [])


def test_transcript_marks_next_call_of_compacted_thread(write_log):
    rows = [
        build_assistant_row("1"),
        BOUNDARY,
        build_assistant_row("2", agentId="x"),
        build_assistant_row("3"),
        build_assistant_row("4"),
    ]
    marked = [bool(call.detail and call.detail.is_compacted) for call in read_logs(write_log(rows)).calls]
    assert marked == [False, False, True, False]


@pytest.mark.parametrize("split_bytes", [300, 1000, 2500])
def test_transcript_gives_same_calls_when_split(write_log, split_bytes, monkeypatch):
    rows = []
    for number in range(30):
        last = build_assistant_row(f"m{number}", build_claude_usage(number, output=9), requestId="r")
        last["message"]["stop_reason"] = "end_turn"
        rows += [
            build_assistant_row(f"m{number}", build_claude_usage(1), requestId="r"),
            last,
            BOUNDARY if number % 2 else "junk",
        ]
    path = write_log(rows)
    path.write_text(path.read_text().replace('"junk"', '\n{"type": "user", "mess\n'))
    splits = list(create_splits(find_files([str(path)]), ReadSettings(), split_bytes))
    whole = read_logs(path)
    monkeypatch.setattr(reading, "create_splits", lambda *_, **__: splits)
    monkeypatch.setattr(reading, "map_in_processes", lambda function, items, *_: map(function, items))
    cut = read_logs(path)
    assert len(splits) > 3
    assert (list(cut.calls), cut.problems, cut.skipped) == (list(whole.calls), whole.problems, 15)


def build_side_call(usage, model="claude-opus-5", uuid="u1"):
    row = {"sessionId": "s", "agentId": "model-calls", "isSidechain": True, "timestamp": "2026-12-01T12:01:00Z"}
    attachment = {"type": "model_call", "source": "compact"}
    response = {"requestId": f"req_{uuid}", "isAnswered": True, "usage": usage}
    return [
        row | {"type": "attachment", "uuid": uuid, "attachment": attachment | {"sent": {"model": model}}},
        row | {"type": "user", "uuid": f"{uuid}-prompt", "parentUuid": uuid, "message": {"content": "Summarize."}},
        row
        | {
            "type": "attachment",
            "uuid": f"{uuid}-end",
            "parentUuid": f"{uuid}-prompt",
            "attachment": attachment | {"came": response},
        },
    ]


def build_cost_state(input_count, output_count, session="s"):
    usage = {"claude-opus-5": {"inputTokens": input_count, "outputTokens": output_count}}
    return {"type": "cost-state", "sessionId": session, "startTime": 1796126000000, "modelUsage": usage}


def test_side_calls_are_read_when_only_transcript_is_named(write_log):
    first, second = (
        build_side_call(build_claude_usage(7)),
        build_side_call(build_claude_usage(9), "claude-haiku-4-5", "u2"),
    )
    write_log([*first[:2], *second, first[2]], "s/subagents/model-calls/calls.jsonl.record")
    log = read_logs(write_log([build_assistant_row(), build_cost_state(1016, 100)], "s.jsonl"))
    expected = [("claude-haiku-4-5", 9), ("claude-opus-5", 7), ("claude-opus-5", 1000)]
    assert (sorted((call.endpoint.model, call.usage.uncached) for call in log.calls), log.gaps) == (expected, {})


def test_cost_state_reports_gap_when_calls_are_missing(write_log):
    (gap,) = read_logs(write_log([build_assistant_row(), build_cost_state(1500, 100)])).gaps
    assert gap.subject.startswith("500 tokens")


def test_cost_state_reports_no_gap_outside_period(write_log):
    paths = [
        write_log([build_assistant_row(), build_cost_state(1500, 100)]),
        write_log([build_assistant_row("later", sessionId="other", timestamp="2026-12-09T12:00:00Z")], "other.jsonl"),
    ]
    assert not read_logs(paths, since="2026-12-08").gaps


def test_cost_state_reports_no_gap_when_fork_inherits_counter(write_log):
    parent = write_log([build_assistant_row(), build_cost_state(1000, 100)])
    fork = write_log([build_assistant_row("2", sessionId="fork"), build_cost_state(2000, 200, "fork")], "fork.jsonl")
    assert not read_logs([parent, fork]).gaps


@pytest.mark.parametrize(
    ("message_id", "requested_model", "expected"),
    [
        ("msg_1", "eu.anthropic.claude-opus-5[1m]", ("aws", "eu.anthropic.claude-opus-5", "")),
        ("msg_1", "us.anthropic.claude-sonnet-5", ("aws", "us.anthropic.claude-opus-5", "")),
        ("msg_1", "arn:aws:bedrock:us-east-1:1:application-inference-profile/x", ("aws", "claude-opus-5", "unknown")),
        ("msg_bdrk_1", None, ("aws", "claude-opus-5", "unknown")),
        ("msg_vrtx_1", None, ("vertex", "claude-opus-5", "unknown")),
        ("msg_1", "claude-opus-5", ("anthropic", "claude-opus-5", "")),
    ],
)
def test_transcript_takes_host_from_requested_model_or_id(write_log, message_id, requested_model, expected):
    (call,) = read_logs(write_log([build_assistant_row(message_id, requestedModel=requested_model)])).calls
    assert (call.endpoint.provider, call.endpoint.model, call.endpoint.region) == expected


def test_transcript_takes_ttl_from_request_when_usage_omits_it(write_log):
    (call,) = read_logs(
        write_log([build_assistant_row(usage=build_claude_usage(1, write=500), promptCacheRequested="1h")])
    ).calls
    assert (call.usage.write_short, call.usage.write_long) == (0, 500)


def test_transcript_keeps_project_when_working_directory_changes(write_log):
    rows = [build_assistant_row("1", cwd="/projects/my.app"), build_assistant_row("2", cwd="/projects/my.app/src")]
    log = read_logs(write_log(rows, "projects/-projects-my-app/s.jsonl"))
    assert {call.labels.project for call in log.calls} == {"/projects/my.app"}


def test_transcript_keeps_miss_reason_and_stop_reason(write_log):
    last = build_assistant_row()
    last["message"] |= {"stop_reason": "tool_use", "diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}
    (call,) = read_logs(write_log([build_assistant_row(), last])).calls
    assert (call.detail.miss_reason, call.labels.stop_reason) == ("tools_changed", "tool_use")


@pytest.mark.parametrize(
    "row",
    [
        build_assistant_row("2", build_claude_usage(1, hologram_tokens=5)),
        {"type": "new-call", "sessionId": "s", "usage": build_claude_usage(1)},
    ],
)
def test_transcript_reports_gap_for_unknown_usage(write_log, row):
    assert read_logs(write_log([build_assistant_row(), row])).gaps


def test_transcript_skips_call_with_invalid_usage(write_log):
    log = read_logs(write_log([build_assistant_row(), build_assistant_row("2", build_claude_usage(-5))]))
    assert (len(log.calls), [problem.line for problem in log.problems]) == (1, [2])


def build_stream_row(message_id="msg_1", **usage):
    return {
        "type": "assistant",
        "session_id": "s",
        "message": build_assistant_row(message_id, build_claude_usage(**usage))["message"],
    }


def build_result(run_output, total_input, total_output):
    usage = {"claude-opus-5[1m]": {"inputTokens": total_input, "outputTokens": total_output}}
    row = {"type": "result", "subtype": "success", "session_id": "s", "uuid": f"r{total_output}"}
    return row | {"usage": {"output_tokens": run_output}, "modelUsage": usage}


def test_stream_takes_final_output_from_delta_event(write_log):
    delta = {
        "type": "stream_event",
        "session_id": "s",
        "event": {"type": "message_delta", "usage": {"output_tokens": 80}},
    }
    log = read_logs(write_log([build_stream_row(uncached=10, output=1), delta, build_result(80, 10, 80)]))
    assert [(call.usage.uncached, call.usage.output) for call in log.calls] == [(10, 80)]


def test_stream_bills_only_remainder_of_result(write_log):
    log = read_logs(write_log([build_stream_row(uncached=10, output=1), build_result(80, 10, 80)]))
    assert sorted((call.usage.uncached, call.usage.output) for call in log.calls) == [(0, 79), (10, 1)]


def test_stream_adds_nothing_to_its_transcript(write_log):
    stream = write_log([build_stream_row(uncached=1000, output=1), build_result(100, 1000, 100)], "stream.jsonl")
    log = read_logs([stream, write_log([build_assistant_row()])])
    assert [(call.usage.uncached, call.usage.output) for call in log.calls] == [(1000, 100)]


@pytest.mark.parametrize("second_result", [build_result(70, 30, 120), build_result(70, 20, 70)])
def test_results_of_resumed_session_count_once_whether_cumulative_or_not(write_log, second_result):
    log = read_logs([write_log([build_result(50, 10, 50)]), write_log([second_result], "second.json")])
    assert (sum(call.usage.uncached for call in log.calls), sum(call.usage.output for call in log.calls)) == (
        30,
        120,
    )


@pytest.mark.parametrize(
    ("fields", "is_ordinary"),
    [
        ({}, True),
        ({"service_tier": "standard", "speed": "standard", "inference_geo": "global", "fallback_credit": None}, True),
        ({"server_tool_use": {"web_search_requests": 0}, "output_tokens_details": {"thinking_tokens": 40}}, True),
        ({"iterations": [build_claude_usage(3, 20, output=40, type="message")]}, True),
        ({"iterations": [build_claude_usage(3, 20, output=40, type="compaction")]}, False),
        ({"service_tier": "priority"}, False),
        ({"speed": "fast"}, False),
        ({"inference_geo": "us"}, False),
        ({"server_tool_use": {"web_search_requests": 1}}, False),
        ({"cache_creation": None}, False),
        ({"hologram_tokens": 1}, False),
    ],
)
def test_ordinary_usage_equals_normalized_usage_or_is_declined(fields, is_ordinary):
    writes = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200}
    usage, endpoint = (
        build_claude_usage(3, 20, 300, 40, cache_creation=writes) | fields,
        Endpoint("claude-opus-5", api="anthropic"),
    )
    normalized_call = build_call_from_usage(read_usage(usage, endpoint)[1], endpoint, "anthropic")
    counts = parse_ordinary_usage(msgspec.Raw(msgspec.json.encode(usage)))
    assert Call(endpoint, counts) == normalized_call if is_ordinary else counts is None


def test_telemetry_event_is_merged_with_transcript_by_request_id(write_log):
    values = {"event.name": "api_request", "request_id": "req_1", "model": "claude-opus-5", "session.id": "s"}
    values |= {"input_tokens": "1000", "output_tokens": "100", "cache_read_tokens": "0", "cache_creation_tokens": "0"}
    record = {
        "timeUnixNano": "1796126400000000000",
        "body": {"stringValue": "claude_code.api_request"},
        "attributes": [{"key": key, "value": {"stringValue": value}} for key, value in values.items()],
    }
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "claude-code"}}]}
    telemetry = write_log(
        [{"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": [record]}]}]}], "otel.jsonl"
    )
    log = read_logs([telemetry, write_log([build_assistant_row(requestId="req_1")])])
    assert (len(log.calls), log.duplicates) == (1, 1)


def encode_tool_result(size=5000):
    block = {"tool_use_id": "toolu_1", "type": "tool_result", "content": 'say "output_tokens"\n' * (size // 20)}
    return msgspec.json.encode({"sessionId": "s", "type": "user", "message": {"role": "user", "content": [block]}})


def test_long_tool_result_is_plain_though_its_text_names_usage():
    assert is_plain_tool_result(encode_tool_result() + b"\n")


@pytest.mark.parametrize(
    "row",
    [
        encode_tool_result()[:4000],
        encode_tool_result()[:4000] + msgspec.json.encode(build_assistant_row("lost")),
        encode_tool_result()[:4000]
        + msgspec.json.encode({"message": {}, "wireToolInputs": "x" * 9000} | build_assistant_row("lost")),
        encode_tool_result()[:2000] + bytes(512) + encode_tool_result()[2000:],
        msgspec.json.encode(build_assistant_row("lost"))[:150] + encode_tool_result(),
    ],
    ids=[
        "truncated",
        "joined to a call",
        "joined to a call with long tool input",
        "NUL bytes",
        "joined to a truncated call",
    ],
)
def test_transcript_reports_tool_result_that_a_crash_corrupted(tmp_path, row):
    path = tmp_path / "session.jsonl"
    path.write_bytes(b"\n".join([msgspec.json.encode(build_assistant_row()), row, encode_tool_result(), b""]))

    log = read_logs(path)

    assert (len(log.calls), log.skipped, [problem.line for problem in log.problems]) == (1, 1, [2])
