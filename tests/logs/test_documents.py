"""A JSON document that is read in byte ranges gives the result of reading it whole."""

import codecs
import json
import random

import pytest

from cachebill import bill
from cachebill.logs import reading, rows, split_planning, splits
from tests import sources
from tests.gateway_logs import generate_rows
from tests.mutation import mutate_row

ROW_COUNT = 120
RANGE_BYTES = 2**14


def generate_records(name):
    return list(generate_rows(name, ROW_COUNT, seed=3))


def list_batches():
    return [row["resourceSpans"][0] for row in generate_records("otlp.jsonl")]


def list_har_entries():
    return [sources.build_har_entry(sources.build_call(uncached=index + 1)) for index in range(ROW_COUNT)]


SHAPES = {
    "array of exchanges": (lambda: generate_records("exchange.jsonl"), list),
    "array of observations": (lambda: generate_records("langfuse.jsonl"), list),
    "page": (
        lambda: generate_records("litellm-payloads.jsonl"),
        lambda items: {"filters": [{"a": 1}, {"b": 2}], "data": items, "page": 1, "total_pages": 2},
    ),
    "trace after its observations": (
        lambda: generate_records("langfuse.jsonl"),
        lambda items: {"observations": items, "trace": {"tags": ["feature:export"]}},
    ),
    "jaeger": (lambda: generate_records("jaeger.json"), lambda items: {"data": items, "total": 0, "limit": 0}),
    "otlp batches": (list_batches, lambda items: {"resourceSpans": items}),
    "otlp spans": (
        lambda: [span for batch in list_batches() for span in batch["scopeSpans"][0]["spans"]],
        lambda items: sources.build_otlp_document(*items),
    ),
    "har": (list_har_entries, lambda items: {"log": {"version": "1.2", "entries": items}}),
}
"""The function that returns the elements of the long array, and the one that returns the document around them."""


@pytest.fixture
def compare_bills(tmp_path, monkeypatch):
    """Return the bill of a document, asserted to be equal in ranges, and whether the ranges gave it."""

    def compute_bill(content):
        (path := tmp_path / "log.json").write_bytes(content.encode() if isinstance(content, str) else content)
        expected, read_splits, read_split = bill(path, by="tag", index=False).to_dict(), [], splits.read_split
        with monkeypatch.context() as patch:
            patch.setattr(reading, "map_in_processes", lambda _, items, *__: map(splits.read_split, items))
            patch.setattr(reading, "create_splits", lambda *args, **_: split_planning.create_splits(*args, RANGE_BYTES))
            patch.setattr(splits, "read_split", lambda split, **_: read_splits.append(split) or read_split(split))
            assert bill(path, by="tag").to_dict() == expected
        return expected, len(read_splits) > 2 and all(split.envelope for split in read_splits)

    return compute_bill


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_ranges_give_whole_document_result(compare_bills, shape, indent):
    list_elements, build_document = SHAPES[shape]
    content = json.dumps(build_document(list_elements()), indent=indent)
    result, is_split = compare_bills(codecs.BOM_UTF8 + content.encode() + b"\n")
    assert (result["calls"]["priced"], is_split) == (ROW_COUNT, True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_ranges_give_whole_document_result_for_mutated_elements(compare_bills, shape, seed):
    (list_elements, build_document), rng = SHAPES[shape], random.Random(seed)
    elements = list_elements()
    elements[2:] = [mutate_row(element, rng) if rng.random() < 0.1 else element for element in elements[2:]]
    result, _ = compare_bills(json.dumps(build_document(elements), indent=rng.choice([None, 0, 2])))
    assert result["calls"]["priced"] > ROW_COUNT // 2


def test_ranges_number_items_and_lines_from_start_of_document(compare_bills):
    records = generate_records("litellm-spend.json")
    records[100]["prompt_tokens"] = -1
    page, is_page_split = compare_bills(json.dumps({"data": records}, indent=1))
    array, is_array_split = compare_bills("[\n" + ",\n".join(map(json.dumps, records)) + "\n]")
    assert (is_page_split, is_array_split) == (True, True)
    assert [(problem["line"], problem["message"][:10]) for problem in page["problems"]] == [(1, "item 101: ")]
    assert [problem["line"] for problem in array["problems"]] == [102]


def test_ranges_list_problems_of_buffered_spans_last(compare_bills):
    observations = generate_records("langfuse.jsonl")
    observations[5]["usageDetails"] = {"input": 10}
    observations[110]["usageDetails"]["input"] = -1
    result, is_split = compare_bills(json.dumps({"observations": observations}))
    assert ([problem["message"][:9] for problem in result["problems"]], is_split) == (["item 111:", "no output"], True)


@pytest.mark.parametrize(
    "build_content",
    [
        lambda records: json.dumps({"data": records[:60], "discarded": records[60:]}),
        lambda records: json.dumps({"discarded": records[1:], "data": records[:1]}),
        lambda records: json.dumps({"data": records, "total_count": ROW_COUNT + 1}),
        lambda records: json.dumps({"data": records[:60]}, indent=1) + "\n" + json.dumps(records[60:], indent=1),
        lambda records: json.dumps([*records[:60], records[60] | {"spend": float("nan")}, *records[61:]]),
        lambda records: json.dumps({"data": records}).replace(records[60]["request_id"], "\\ud800"),
        lambda records: json.dumps(records[0] | {"messages": records[1:]}),
    ],
    ids=["two arrays", "other array", "total count", "two documents", "NaN", "lone surrogate", "one call"],
)
def test_document_is_read_whole_if_ranges_would_differ(compare_bills, build_content):
    _, is_split = compare_bills(build_content(generate_records("litellm-spend.json")))
    assert not is_split


def test_bill_reads_document_longer_than_row_limit(tmp_path, monkeypatch):
    path = sources.write_rows(tmp_path / "log.json", {"data": generate_records("litellm-spend.json")})
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 4 * RANGE_BYTES)
    monkeypatch.setattr(reading, "create_splits", lambda *args, **_: split_planning.create_splits(*args, RANGE_BYTES))
    assert path.stat().st_size > rows.MAX_ROW_BYTES
    assert bill(path).calls.priced == ROW_COUNT
