"""The `calls` table gives back the calls that went into it, however they were batched."""

import pickle
import random

import polars as pl
import pytest
from msgspec.structs import replace

from cachebill.core import call_buffer, calls, record_ids
from cachebill.core.call import Call, Detail, Endpoint, Labels
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.calls import build_call_table, encode_calls, replace_calls
from cachebill.core.chunk_frames import parse_logged_cost
from cachebill.core.usage import Usage
from cachebill.logs import split_planning, splits
from cachebill.logs.reading import read_logs
from tests.builders import build_usage_row


def generate_calls(count):
    rng = random.Random(0)
    return [
        Call(
            Endpoint(rng.choice("abc")),
            Usage(index, 2, 3, 4, 5),
            time=1e9 + index,
            labels=Labels(session=rng.choice(["", "é\0", f"s{index}"]), user=rng.choice(["", "u"]), client="c"),
            file=rng.choice(["a.jsonl", "b.jsonl"]),
            line=index + 1,
            response_id=2**64 - 1 - index,
            detail=rng.choice([None, Detail(miss_reason="tools")]),
        )
        for index in range(count)
    ]


@pytest.fixture
def _use_small_batches(monkeypatch):
    monkeypatch.setattr(call_buffer, "_CHUNK_SIZE", 7)
    monkeypatch.setattr(calls, "_MERGED_ROW_COUNT", 20)
    monkeypatch.setattr(record_ids, "_MAX_HASHED_COUNT", 3)
    monkeypatch.setattr(splits, "_MAX_PACKED_CALLS", 5)


@pytest.mark.usefixtures("_use_small_batches")
def test_encode_calls_returns_each_call_and_each_distinct_label_once():
    expected = generate_calls(100)
    table = encode_calls(pickle.loads(pickle.dumps(CallBuffer(expected))))
    assert list(table) == expected
    assert list(table.labels) == list(dict.fromkeys(call.labels for call in expected))
    assert table.labels.shared == [Labels(client="c")]


def test_replace_calls_removes_and_replaces_rows_in_place():
    first, second, third = generate_calls(3)
    added = replace(second, endpoint=Endpoint("new"), labels=Labels(session="new"))
    table = replace_calls(build_call_table(CallBuffer([first, second, third])), [0, 1], {1: added})
    assert list(table) == [added, third]
    assert table.frame["call_index"].to_list() == [1, 2]
    assert set(table.labels) == {added.labels, third.labels}


def test_hash_label_is_null_only_for_empty_label():
    first, *_ = generate_calls(1)
    table = build_call_table(CallBuffer(replace(first, labels=Labels(session=name)) for name in ("a", "", "b", "a")))
    hashes = table.frame.select(table.hash_label("session")).to_series()
    assert hashes[1] is None
    assert hashes[0] == hashes[3] != hashes[2]


@pytest.mark.parametrize(
    ("text", "cost", "decimal_places"),
    [("0.50", 5 * 10**17, 2), ("3", 3 * 10**18, 0), ("1.5e-05", 15 * 10**12, 6), ("2.5E-18", 2, 18), ("", None, None)],
)
def test_parse_logged_cost_keeps_precision_of_text(text, cost, decimal_places):
    assert pl.select(parse_logged_cost(pl.lit(text))).row(0) == (cost, decimal_places)


def test_read_logs_gives_same_calls_when_log_is_unpacked_in_parts(write_log, request):
    paths = [
        write_log([build_usage_row(10 * index + row, 10, session=f"s{row}") for row in range(9)], f"{index}.jsonl")
        for index in range(6)
    ]
    expected = list(read_logs(paths).calls)
    request.getfixturevalue("_use_small_batches")
    request.getfixturevalue("monkeypatch").setattr(split_planning, "_MIN_SPLIT_BYTES", 1000)
    assert list(read_logs(paths).calls) == expected
