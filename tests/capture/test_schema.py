"""The on-disk schema. Each sample was written by the code of its version, and must never be regenerated."""

from decimal import Decimal
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from cachebill.core.call import Call, Detail, Endpoint, Labels, SubRequest
from cachebill.core.prompt import Block, BreakpointError, Chunk, NodeBreakpoint, Prompt
from cachebill.core.usage import Usage
from cachebill.logs.formats.recording_schema import (
    FingerprintLine,
    StoredCall,
    StoredDetail,
    StoredEndpoint,
    StoredLabels,
    StoredPrompt,
    StoredUsage,
)
from cachebill.logs.reading import read_logs

EVERY_FIELD_SAMPLE = Path(__file__).with_name("samples") / "1-every-field.jsonl"
VERSION_1_CALL = Call(
    endpoint=Endpoint("claude-sonnet-5", "aws", "anthropic", "priority", True, "us", "long"),
    usage=Usage(1, 2, 3, 4, 5),
    time=1790000000.5,
    labels=Labels("session-1", "thread-1", "account-1", "#cache-key", "client-1", "1.2.3", "high", (("build", "7"),)),
    response_id=11,
    request_digest=12,
    duration=1.5,
    has_usage=False,
    prompt=Prompt(
        leaf=2,
        breakpoints=(NodeBreakpoint(1, True),),
        has_automatic_breakpoint=True,
        has_long_ttl=True,
        is_prewarm=True,
        breakpoint_errors=(BreakpointError("system[0]", "a breakpoint error", True),),
        previous_response_id=13,
        explicit_cache="#explicit-cache",
        is_trace=True,
        model="sonnet-alias",
    ),
    detail=Detail(
        sub_requests=(
            SubRequest(
                Endpoint("claude-haiku-4-5", "google", "chat", "flex", True, "eu", "short"), Usage(6, 7, 8, 9, 10)
            ),
        ),
        units=(("web_searches", 2),),
        charged_usd=Decimal("0.25"),
        miss_reason="tools_changed",
        has_tool_loop=True,
        is_compacted=True,
        is_truncated=True,
    ),
    logged_usd="0.50",
)


def test_reader_restores_every_version_1_field():
    log = read_logs(EVERY_FIELD_SAMPLE)
    (call,), tree = log.calls, log.calls.tree
    expected_detail = replace(VERSION_1_CALL.detail, explicit_cache="#explicit-cache")
    assert replace(call, file="", line=0, prompt=replace(call.prompt, json_paths_id=0)) == replace(
        VERSION_1_CALL, detail=expected_detail
    )
    assert [
        (tree.get_json_path(call.prompt, node), tree.get_block(node)) for node in tree.get_path(call.prompt.leaf)
    ] == [
        (
            "tools[0]",
            Block(
                21,
                22,
                23,
                "tool",
                "system",
                True,
                24,
                "#tool-name",
                (("description", 25),),
                (Chunk(26, 27),),
                "stored text",
            ),
        ),
        ("messages[0]", Block(31, 32, 33, "text", "user", True, 34)),
    ]
    assert log.problems[0].message == "a stored problem"
    assert "HTTP 429" in log.problems[1].message
    assert "A stored notice." in log.notices


def test_writer_encodes_every_version_1_field():
    original = EVERY_FIELD_SAMPLE.read_bytes().splitlines()[0]
    line = msgspec.json.decode(original, type=FingerprintLine)
    line.call = StoredCall.from_call(line.call.to_call())
    expected = msgspec.json.decode(original)
    del expected["call"]["file"], expected["call"]["line"]
    expected["blocks"][1] = {name: value for name, value in expected["blocks"][1].items() if value}
    assert msgspec.json.decode(msgspec.json.encode(line)) == expected


@pytest.mark.parametrize(
    ("core_type", "stored_type", "excluded"),
    [
        (Call, StoredCall, {"file", "line", "logged_usd"}),
        (Endpoint, StoredEndpoint, set()),
        (Usage, StoredUsage, set()),
        (Labels, StoredLabels, set()),
        (Detail, StoredDetail, {"explicit_cache", "gross", "origin"}),  # Set when logs are read, not when recording.
        (Prompt, StoredPrompt, {"json_paths_id"}),
    ],
)
def test_schema_has_one_field_for_each_core_field(core_type, stored_type, excluded):
    """A new core field must be stored or excluded. Counts are compared, because the core names may change."""
    stored_fields = set(stored_type.__struct_fields__) - {"logged_usd"}  # A field of the call, stored in its detail.
    assert len(stored_fields) == len(set(core_type.__struct_fields__) - excluded)


def test_conversion_preserves_fields_added_after_first_release():
    labels = Labels(upstream="a", beta_headers="b", framework="c", stop_reason="d", user="e")
    endpoint = Endpoint("model", band_tokens=200_000, service="mantle", cache_mode="explicit")
    call = replace(VERSION_1_CALL, endpoint=endpoint, labels=labels, detail=Detail(unknown_fields=("video_tokens",)))
    encoded = msgspec.json.encode(StoredCall.from_call(call))
    assert msgspec.json.decode(encoded, type=StoredCall).to_call() == call


@pytest.mark.parametrize("name", ["1-fingerprints.jsonl", "1-text.jsonl"])
def test_reader_opens_version_1_recording(name):
    log = read_logs(EVERY_FIELD_SAMPLE.with_name(name))
    first, second = log.calls
    assert (first.usage, first.labels.session, log.skipped) == (Usage(10, 0, 2000, 0, 5), "sample", 1)
    tree = log.calls.tree
    assert tree.parents[second.prompt.leaf] == first.prompt.leaf
    assert [tree.get_json_path(second.prompt, breakpoint.node) for breakpoint in second.prompt.breakpoints] == [
        "system[0]"
    ]


def test_reader_opens_version_2_recording():
    """Its calls have 20, 22 and 24 messages. The clock changes in the second, which refers to the first's nodes."""
    log = read_logs(EVERY_FIELD_SAMPLE.with_name("2-fingerprints.jsonl"))
    tree, prompts = log.calls.tree, [call.prompt for call in log.calls]
    first, second, third = (list(tree.get_keys(prompt.leaf)) for prompt in prompts)
    assert (log.problems, [call.usage for call in log.calls]) == ([], [Usage(10, 0, 2000, 0, 5)] * 3)
    assert [index for index, key in enumerate(first) if key != second[index]] == [1]
    assert (len(set(third)), third[:-2]) == (26, second)
    assert tree.get_json_paths(prompts[2]) == ["tools[0]", "system[0]", *(f"messages[{n}].content" for n in range(24))]
    assert [tree.get_json_path(prompt, prompt.breakpoints[0].node) for prompt in prompts] == ["system[0]"] * 3


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"cachebill":1', '"cachebill":3', "upgrade"), ('"read":0', '"read":-1', "altered")]
)
def test_reader_skips_invalid_line_with_reason(path, old, new, message):
    first, second, _ = EVERY_FIELD_SAMPLE.with_name("1-fingerprints.jsonl").read_text().splitlines()
    path.write_text(f"{first}\n{second.replace(old, new)}\n")
    (problem,) = read_logs(path).problems
    assert (problem.line, message in problem.message) == (2, True)
