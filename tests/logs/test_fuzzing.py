"""Damage to a gateway's row raises no unexpected exception, and loses no tokens without a report."""

import json
import os
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachebill import bill
from cachebill.core.calls import encode_calls
from cachebill.logs.files import LogFile
from cachebill.logs.reader import ReadSettings
from cachebill.logs.reading import read_logs
from cachebill.logs.splits import InputSplit, read_split
from tests.gateway_logs import ROW_BUILDERS, generate_calls, generate_rows
from tests.mutation import DELETED, KEYS, VALUES, list_paths, set_path
from tests.sources import write_rows

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", "3"))
NAMES = [name for name in ROW_BUILDERS if name not in ("litellm-spend.json", "litellm-spend.parquet", "langfuse.csv")]
JSON_VALUES = st.sampled_from((*VALUES, DELETED)) | st.recursive(
    st.integers() | st.floats() | st.text(st.characters(), max_size=12),
    lambda members: st.lists(members, max_size=2) | st.dictionaries(st.sampled_from(KEYS), members, max_size=2),
    max_leaves=3,
)
INVALID_COUNTS = (-5, "-5", 10**15 + 1, 2**64, 1e300, 2.5, "many", True, [7])


def read_lines(lines):
    """Return the tokens billed for `lines`, and whether anything was reported."""
    content = "".join(f"{line}\n" for line in lines).encode()
    file = LogFile("log.jsonl", len(content), is_pipe=True, content=content)
    result = read_split(InputSplit((file,), ReadSettings(for_bill=True), len(content)))
    calls = encode_calls(result.buffer)
    has_report = result.skipped or result.gaps or result.omitted_files or not all(call.has_usage for call in calls)
    return sum(call.usage.prompt + call.usage.output for call in calls), bool(has_report)


def build_rows(name):
    """Return two rows, the second with distinct nonzero counts, and the paths of those counts."""
    calls = list(generate_calls(name, 30, seed=5))
    call = next(call for call in calls[1:] if call.spec.read and call.spec.short and call.spec.uncached > 9)
    row, spec = ROW_BUILDERS[name](call), call.spec
    counts = {str(count) for count in (spec.uncached, spec.read, spec.short, spec.prompt, spec.output)}
    return ROW_BUILDERS[name](calls[0]), row, [path for path, value in list_paths(row) if str(value) in counts]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=EXAMPLE_COUNT, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_bill_raises_no_unexpected_exception_for_mutated_rows(tmp_path_factory, name, data):
    rows = list(generate_rows(name, 40, seed=4))
    for index, row in enumerate(rows[1:], 1):
        path, _ = data.draw(st.sampled_from(list_paths(row)))
        rows[index] = set_path(row, path, data.draw(JSON_VALUES))
    assert bill(write_rows(tmp_path_factory.mktemp("fuzz") / "log.jsonl", rows)).calls.priced >= 1


@pytest.mark.parametrize("name", NAMES)
def test_reader_reports_invalid_count_or_loses_no_tokens(name):
    first_row, row, count_paths = build_rows(name)
    expected_tokens, has_report = read_lines(map(json.dumps, (first_row, row)))
    assert count_paths
    assert not has_report
    for path in count_paths:
        for value in INVALID_COUNTS:
            tokens, has_report = read_lines(map(json.dumps, (first_row, set_path(row, path, value))))
            assert has_report or tokens == expected_tokens, (path, value)


@pytest.mark.parametrize("name", NAMES)
def test_reader_reports_truncated_row(name):
    first_line, line = map(json.dumps, build_rows(name)[:2])
    for length in range(1, len(line), len(line) // 12):
        assert read_lines((first_line, line[:length]))[1], length


@pytest.mark.parametrize("name", ["otlp.jsonl", "jaeger.json"])
def test_reader_reports_invalid_list_of_spans_or_attributes(name):
    first_row, row, (count_path, *_) = build_rows(name)
    list_paths_to_count = [count_path[:index] for index, key in enumerate(count_path) if isinstance(key, int)]
    for path in list_paths_to_count:
        for value in (5, "text", '[{"key": "gen_ai.usa', [5]):
            assert read_lines(map(json.dumps, (first_row, set_path(row, path, value))))[1], (path, value)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "openrouter.csv"])  # Its charge covers any field.
def test_reader_reports_unknown_field_beside_any_count(name):
    first_row, row, count_paths = build_rows(name)
    for *parent, key in count_paths:
        if key in ("value", "intValue"):  # An attribute in a list.
            path, value = (*parent[: len(parent) - (key == "intValue")], "key"), "gen_ai.usage.mystery_tokens"
        else:
            path, value = (*parent, f"{key.rpartition('.')[0]}.mystery_tokens".lstrip(".")), 55
        assert read_lines(map(json.dumps, (first_row, set_path(row, path, value))))[1], path


def test_helicone_reports_response_without_output_count():
    first_row, row, _ = build_rows("helicone.jsonl")
    row = set_path(row, ("response_body", "usage", "output_tokens"), DELETED)
    assert read_lines(map(json.dumps, (first_row, row)))[1]


@pytest.mark.parametrize("charge", [None, "", "n/a"])
def test_openrouter_reports_row_without_charge(charge):
    first_row, row, _ = build_rows("openrouter.csv")
    assert read_lines(map(json.dumps, (first_row, row | {"cost_total": charge})))[1]


@pytest.mark.parametrize("cell", ["-0.25", "\u22120.25", "(0.25)", "0.25-"])
def test_openrouter_reads_negative_cache_cost_in_each_notation(cell):
    (call,) = read_logs([build_rows("openrouter.csv")[1] | {"cost_cache": cell}]).calls
    assert call.detail.charged_saving_usd == Decimal("0.25")
