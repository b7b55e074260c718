import pytest

import cachebill
from cachebill.logs.files import find_files
from cachebill.logs.reader import ReadSettings
from cachebill.logs.reading import read_logs
from cachebill.logs.split_planning import create_splits
from tests.rows import build_assistant_row, build_claude_usage

SYSTEM_TEXT = "Follow the repository's conventions and run the tests. " * 400


def build_shape(shape_hash, tool_names=("Bash", "Edit"), attribution=""):
    tools = [{"name": name, "description": f"Runs {name}. " * 100, "input_schema": {}} for name in tool_names]
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {attribution}", SYSTEM_TEXT)]
    shape = {"system": system, "tools": tools}
    return {"type": "api-request-shape", "sessionId": "s", "shapeHash": shape_hash, "shape": shape}


def build_turn(index, read_count, write_count, shape_hash="a", **fields):
    """Return the request and response rows of a turn that adds two messages, neither of which has a blob."""
    request = {
        "type": "api-request",
        "sessionId": "s",
        "id": f"r{index}",
        "shapeHash": shape_hash,
        "params": {"model": "claude-opus-5", "max_tokens": 1000},
        "base": f"r{index - 1}",
        "keep": 2 * index,
        "tail": [f"m{2 * index}", f"m{2 * index + 1}"],
    } | fields
    paths = (["system", 1], ["messages", request["keep"] + len(request["tail"]) - 1, "content", 0])
    request["cacheControl"] = [{"path": path, "value": {"type": "ephemeral"}} for path in paths]
    usage, timestamp = (
        build_claude_usage(3, read_count, write_count, 50),
        f"2026-12-01T12:{index // 60:02}:{index % 60:02}Z",
    )
    return [
        request,
        build_assistant_row(
            f"msg_{index}", usage, requestRef=f"r{index}", timestamp=timestamp, promptCacheRequested="5m"
        ),
    ]


def build_session(turn_count):
    rows = [build_shape("a"), *build_turn(0, 0, 8000)]
    for index in range(1, turn_count):
        rows += build_turn(index, 6000 + 2000 * index, 2000)
    return rows


def list_findings(path):
    return [(finding.cause, finding.where) for finding in cachebill.explain(path).findings if finding.usd]


def test_explain_finds_nothing_in_healthy_session(write_log):
    assert list_findings(write_log(build_session(30))) == []


def test_explain_locates_added_mcp_tool(write_log):
    shape = build_shape("b", ("Bash", "mcp__tracker__search", "Edit"))
    path = write_log([*build_session(3), shape, *build_turn(3, 0, 14_400, "b")])
    assert list_findings(path) == [("tools-changed", "tools[1]")]
    assert "mcp__tracker__search" in cachebill.explain(path).findings[0].evidence


def test_explain_locates_edited_message(write_log):
    turn = build_turn(5, 6000, 12_000, keep=2, tail=["edited", *(f"m{index}" for index in range(3, 12))])
    assert list_findings(write_log([*build_session(5), *turn])) == [("history-edited", "messages[2]")]


def test_prompt_ignores_attribution_block(write_log):
    rows = [*build_session(1), build_shape("b", attribution="cch=2"), *build_turn(1, 8000, 2000, "b")]
    log = read_logs(write_log(rows))
    first, second = (call.prompt for call in log.calls)
    assert first.leaf in log.calls.tree.get_path(second.leaf)
    assert first.breakpoints[0] == second.breakpoints[0]


def test_message_has_one_identity_with_and_without_blob(write_log):
    blob = {"type": "api-request-blob", "sessionId": "s", "hash": "m1", "message": {"role": "user", "content": "Hi"}}
    resumed = [build_shape("a"), blob, *build_turn(1, 8000, 2000, keep=0, tail=["m0", "m1", "m2", "m3"])]
    log = read_logs([write_log(build_session(1)), write_log(resumed, "resumed.jsonl")])
    first, second = (call.prompt for call in log.calls)
    assert first.leaf in log.calls.tree.get_path(second.leaf)


def test_prompt_extends_base_request_that_failed(write_log):
    log = read_logs(write_log([*build_session(1), build_turn(1, 0, 0)[0], *build_turn(2, 8000, 4000)]))
    assert log.calls.tree.get_json_paths(log.calls.get_call(1).prompt)[-1] == "messages[5]"


@pytest.mark.parametrize("fields", [{"base": "absent"}, {"base": "r1"}, {"keep": 9}, {"shapeHash": "absent"}])
def test_call_has_no_prompt_when_request_cannot_be_resolved(write_log, fields):
    log = read_logs(write_log([*build_session(1), *build_turn(1, 8000, 2000, **fields)]))
    assert [bool(call.prompt) for call in log.calls] == [True, False]


def test_transcript_with_requests_is_split_only_for_bill(write_log):
    files = find_files([str(write_log(build_session(200)))])
    assert len(list(create_splits(files, ReadSettings(), 5000))) == 1
    assert len(list(create_splits(files, ReadSettings(for_bill=True), 5000))) > 1


def test_explain_finds_nothing_when_sub_agent_has_other_tools(write_log):
    request, response = build_turn(4, 0, 7000, "b", keep=0, tail=["task"])
    sub_agent = write_log([build_shape("b", ("Bash", "Read")), request, response | {"agentId": "a1"}], "agent.jsonl")
    assert list_findings([write_log(build_session(3)), sub_agent]) == []
