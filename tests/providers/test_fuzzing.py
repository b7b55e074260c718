"""Damaged request bodies, recordings and documents: a result or a located problem, and never a traceback.

`FUZZ_FACTOR=100 pytest tests/providers/test_fuzzing.py` tries that many times more examples, with a new seed.
"""

import base64
import io
import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import docx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cachebill
from cachebill.core.call import Endpoint
from cachebill.core.problems import CachebillError
from cachebill.core.tree import PrefixTree
from cachebill.providers.prompts import MalformedRequestError, PromptReader
from cachebill.tokens.documents import read_document
from tests.mutation import DELETED, VALUES, list_paths, set_path
from tests.pdfs import build_pdf

FUZZ_FACTOR = int(os.environ.get("FUZZ_FACTOR", "1"))
SAMPLES = Path(__file__).parents[1] / "capture" / "samples"
MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TEXT = "Answer in the words of the manual, and cite its section. " * 120
FUNCTION = {"name": "find", "description": "Finds", "parameters": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "aGk="}}
BODIES = {
    "anthropic": {
        "model": "claude-sonnet-5",
        "tools": [{"name": "find", "input_schema": {}, **MARKER}, {"type": "web_search_20250305"}],
        "mcp_servers": [{"name": "files"}],
        "system": [{"type": "text", "text": TEXT, **MARKER}],
        "thinking": {"type": "enabled"},
        "output_config": {"effort": "low", "format": {"schema": {}}},
        "max_tokens": 9,
        "messages": [
            {"role": "user", "content": [IMAGE, {"type": "document", "source": {"type": "text", "data": "a"}}]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": [IMAGE], **MARKER}]},
            {"role": "user", "content": "Go on"},
        ],
    },
    "chat": {
        "model": "gpt-6-sol",
        "tools": [{"type": "function", "function": FUNCTION}],
        "response_format": {"type": "json_object"},
        "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": TEXT, "prompt_cache_breakpoint": {"ttl": "30m"}}]},
            {"role": "user", "name": "a", "content": [{"type": "image_url", "image_url": {"url": "data:,aGk="}}]},
            {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": {"arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "Found"},
        ],
    },
    "responses": {
        "model": "gpt-6-sol",
        "instructions": TEXT,
        "tools": [{"type": "function", **FUNCTION}, {"type": "mcp", "server_label": "files"}],
        "reasoning": {"effort": "low"},
        "conversation": None,
        "input": [
            {"role": "user", "content": [{"type": "input_file", "file_data": "JVBERi0="}]},
            {"type": "reasoning", "encrypted_content": "abc"},
            {"type": "function_call", "arguments": "[]"},
            {"type": "function_call_output", "output": [{"type": "input_text", "text": "Found"}]},
        ],
    },
    "converse": {
        "modelId": "anthropic.claude-sonnet-5",
        "toolConfig": {"tools": [{"toolSpec": {"name": "find"}}, {"cachePoint": {}}], "toolChoice": {"any": {}}},
        "system": [{"text": TEXT}, {"cachePoint": {"type": "default", "ttl": "1h"}}],
        "additionalModelRequestFields": {"thinking": {"type": "enabled"}},
        "messages": [
            {"role": "assistant", "content": [{"reasoningContent": {}}, {"toolUse": {"input": {}}}]},
            {"role": "user", "content": [{"toolResult": {"content": [{"image": {"source": {"bytes": "aGk="}}}]}}]},
        ],
    },
    "gemini": {
        "model": "gemini-3-pro",
        "tools": [{"function_declarations": [FUNCTION]}, {"googleSearch": {}}],
        "systemInstruction": {"parts": [{"text": TEXT}]},
        "cachedContent": None,
        "contents": [
            {"role": "user", "parts": [{"inline_data": {"mime_type": "image/png", "data": "aGk="}}]},
            {"role": "model", "parts": [{"text": "a", "thought": True}, {"functionCall": {"args": {}}}]},
        ],
    },
}
NUMBERS = st.integers(-2, 50) | st.sampled_from([2**31, 2**32, 10**15, 2**63, 2**64 - 1])
SPECIAL_VALUES = st.sampled_from([*VALUES, "\ud83d", json.loads("[" * 300 + "]" * 300)]) | st.text(max_size=3)


def fuzz(example_count):
    return settings(
        max_examples=example_count * FUZZ_FACTOR,
        derandomize=FUZZ_FACTOR == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def mutate_json(draw, document):
    """Return `document` with some members deleted, or replaced by a special value or by another of its members."""
    for _ in range(draw(st.integers(1, 3))):
        if not (members := [(path, value) for path, value in list_paths(document) if len(path) < 12]):
            break
        path, old_value = draw(st.sampled_from(members))
        other_members = st.sampled_from(members).map(lambda member: member[1])
        values = st.one_of(st.just(DELETED), SPECIAL_VALUES, other_members)
        document = set_path(
            document, path, draw(NUMBERS if type(old_value) is int and draw(st.integers(0, 3)) else values)
        )
    return document


@st.composite
def mutate_bytes(draw, data):
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.sampled_from([0, 1, 4, 100])) :]
    return data


def assert_commands_locate_problems(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for command in (cachebill.explain, cachebill.report):
        problems = command(path).problems
        assert all(problem.file == str(path) and 0 < problem.line <= len(rows) for problem in problems)


@pytest.mark.parametrize("api", BODIES)
@fuzz(30)
@given(data=st.data())
def test_prompt_reader_returns_consistent_prompt_or_rejects_body(api, data):
    documents = mutate_json(BODIES[api]).map(lambda body: json.dumps(body).encode())
    body = data.draw(documents | mutate_bytes(json.dumps(BODIES[api]).replace(TEXT, "a").encode()))
    tree, model = PrefixTree(), data.draw(st.sampled_from(["claude-sonnet-5", "claude-sonnet-4", "gpt-6-sol"]))
    for endpoint in (Endpoint(model, api=api), Endpoint(model), Endpoint(model, "openrouter", api)):
        with suppress(MalformedRequestError):
            prompt = PromptReader(tree).read(body, endpoint)
            assert len(tree.get_json_paths(prompt)) == len(tree.get_blocks(prompt.leaf))
            assert all(tree.get_json_path(prompt, breakpoint.node) for breakpoint in prompt.breakpoints)
    with suppress(CachebillError):
        assert cachebill.count([("request.json", body)], model="claude-sonnet-5").tokens >= 0


@pytest.mark.parametrize("api", BODIES)
@fuzz(2)
@given(data=st.data())
def test_commands_locate_problems_in_log_of_damaged_bodies(tmp_path, api, data):
    bodies = [BODIES[api], *data.draw(st.lists(mutate_json(BODIES[api]), min_size=12, max_size=12)), BODIES[api]]
    rows = [{"timestamp": 1_798_000_000 + 20 * index, "request": body} for index, body in enumerate(bodies)]
    assert_commands_locate_problems(tmp_path / "calls.jsonl", rows)


@pytest.mark.parametrize("name", ["1-fingerprints.jsonl", "2-fingerprints.jsonl"])
@fuzz(8)
@given(data=st.data())
def test_commands_locate_problems_in_damaged_recording(tmp_path, name, data):
    rows = [json.loads(line) for line in (SAMPLES / name).read_text().splitlines()]
    index = data.draw(st.integers(0, len(rows) - 1))
    damaged_row = data.draw(mutate_json(rows[index]))
    assert_commands_locate_problems(tmp_path / "calls.jsonl", [*rows[:index], damaged_row, *rows[index + 1 :]])


def test_reader_refuses_recording_whose_references_multiply_a_prompt(tmp_path):
    first_row = json.loads((SAMPLES / "2-fingerprints.jsonl").read_text().splitlines()[0])
    bomb = first_row | {"chain": {"first": 23, "parent": 0, "items": [[1, 22]] * 30_000}}
    path = tmp_path / "calls.jsonl"
    path.write_text(f"{json.dumps(first_row)}\n{json.dumps(bomb)}\n")
    (problem,) = cachebill.explain(path).problems
    assert (problem.line, "at most 500,000 blocks" in problem.message) == (2, True)


@pytest.mark.parametrize(("block_tokens", "problem_count"), [(0, 0), (10**9, 1)])
def test_report_accepts_or_locates_extreme_block_sizes_without_usage(tmp_path, block_tokens, problem_count):
    row = json.loads((SAMPLES / "2-fingerprints.jsonl").read_text().splitlines()[0])
    row["call"] |= {"usage": {}, "metered": False, "route": {"model": "gpt-4.1", "provider": "openai", "api": "chat"}}
    damaged_row = row | {"blocks": [block | {"tokens": block_tokens} for block in row["blocks"]]}
    path = tmp_path / "calls.jsonl"
    path.write_text(f"{json.dumps(damaged_row)}\n{json.dumps({'request': BODIES['chat']})}\n")
    assert [problem.line for problem in cachebill.report(path).problems] == [1] * problem_count


def test_prompt_reader_refuses_document_with_too_many_pages():
    pdf = base64.b64encode(b"%PDF" + b"/Type/Page " * 400_000).decode()
    body = {"messages": [{"role": "user", "content": [{"type": "document", "source": {"data": pdf}}]}]}
    with pytest.raises(MalformedRequestError, match="more than 500,000,000 tokens"):
        PromptReader(PrefixTree()).read(json.dumps(body).encode(), Endpoint("claude-sonnet-5", api="anthropic"))


def build_docx_parts():
    document, file = docx.Document(), io.BytesIO()
    document.add_paragraph("One").add_run().add_break()
    document.add_table(1, 1).cell(0, 0).text = "Two"
    document.save(file)
    archive = zipfile.ZipFile(file)
    return {name: archive.read(name) if "styles" not in name else b"<styles/>" for name in archive.namelist()}


@st.composite
def mutate_docx(draw, parts):
    """Return a Word file with damage in one of its parts, or in the archive itself."""
    name = draw(st.sampled_from(["", "[Content_Types].xml", "_rels/.rels", "word/document.xml"]))
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for part_name, content in parts.items():
            archive.writestr(
                zipfile.ZipInfo(part_name), draw(mutate_bytes(content)) if part_name == name else content, 8
            )
    return file.getvalue() if name else draw(mutate_bytes(file.getvalue()))


@fuzz(30)
@given(mutate_bytes(build_pdf("One", None, "Two", image_size=(500, 700))) | mutate_docx(build_docx_parts()))
def test_read_document_returns_text_or_rejects_damaged_file(content):
    with suppress(CachebillError):
        assert all(isinstance(page, str) for page in read_document(content).pages)
