import random
from itertools import permutations

import pytest

from cachebill.logs import deduplication
from cachebill.logs.reading import read_logs
from tests.rows import build_assistant_row, build_claude_usage, build_usage_row


def build_request(text):
    return {"model": "claude-opus-5", "messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("rows", "calls"),
    [
        ([build_usage_row(id="a"), build_usage_row(id="a")], 1),
        ([build_usage_row(), build_usage_row()], 2),
        ([build_usage_row(id="N/A"), build_usage_row(id="N/A")], 2),
        ([build_usage_row(id="a"), build_usage_row(id="a", model="claude-sonnet-5")], 2),
        ([build_usage_row(id="a"), build_usage_row(build_claude_usage(400, 600, 0, 100), id="a")], 2),
        (
            [
                build_usage_row(id="a", request=build_request("one")),
                build_usage_row(id="a", request=build_request("one ")),
            ],
            2,
        ),
        (
            [
                build_usage_row(id="a", request=build_request("one")),
                build_usage_row(id="a"),
                build_usage_row(id="a", request=build_request("two")),
            ],
            2,
        ),
        ([build_usage_row(id="a"), build_usage_row({}, id="a")], 1),
    ],
)
def test_deduplication_merges_only_matching_rows(write_log, rows, calls):
    log = read_logs(write_log(rows))
    assert (len(log.calls), log.duplicates) == (calls, len(rows) - calls)


def test_deduplication_keeps_largest_output_and_earliest_time(write_log):
    rows = [
        build_usage_row(build_claude_usage(5, output=output), id="a", timestamp=1_795_000_000 + output)
        for output in (9, 159)
    ]
    (call,) = list(read_logs(write_log(rows)).calls)
    assert (call.usage.output, call.time) == (159, 1_795_000_009)


def test_deduplication_ignores_json_spacing_and_escapes(write_log, tmp_path):
    spaced = write_log([build_usage_row(id="a", request=build_request("é"))])
    tight = tmp_path / "tight.jsonl"
    tight.write_text(spaced.read_text().replace(" ", "").replace("\\u00e9", "é"), encoding="utf-8")
    assert len(read_logs([spaced, tight]).calls) == 1


def test_deduplication_combines_fields_of_two_sources(write_log):
    recorded = write_log([build_usage_row(id="msg_1", request=build_request("Hi"), account="team")])
    (call,) = list(read_logs([recorded, write_log([build_assistant_row("msg_1")], "transcript.jsonl")]).calls)
    assert (call.labels.account, call.labels.session, bool(call.prompt)) == ("team", "s", True)


def test_ordering_breaks_ties_by_content_across_files_and_by_line_within(write_log):
    small, large = build_usage_row(build_claude_usage(1)), build_usage_row(build_claude_usage(2))
    for first, second in permutations([small, large]):
        traffic = list(read_logs([write_log([first], "a.jsonl"), write_log([second], "b.jsonl")]).calls)
        assert [call.usage.prompt for call in traffic] == [1, 2]
    assert [call.usage.prompt for call in list(read_logs(write_log([large, small])).calls)] == [2, 1]


@pytest.mark.parametrize("sizes", [(4, 3, 2, 1), (3, 4, 1, 2)])
def test_ordering_breaks_ties_by_content_in_newest_first_file(write_log, sizes):
    rows = [build_usage_row(build_claude_usage(size), timestamp=1_795_000_000 + 60 * (size > 2)) for size in sizes]
    assert read_logs(write_log(rows)).calls.frame["uncached"].to_list() == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(3))
def test_deduplication_by_columns_matches_deduplication_by_rows(write_log, monkeypatch, seed):
    choose = random.Random(seed).choice
    rows = [
        build_usage_row(
            build_claude_usage(5, output=choose([9] * 5 + [20])),
            id=f"msg_{choose(range(60))}",
            timestamp=choose([None, 1_795_000_000, 1_795_000_060]),
            session=choose(["a", "a", "b", "b", "c", ""]),
            duration=choose([1, 2]),
        )
        for _ in range(150)
    ]
    paths = [write_log(rows[:75], "a.jsonl"), write_log(rows[75:], "b.jsonl")]
    by_columns = read_logs(paths)

    def merge_no_rows(_, rows):
        return rows.clear().with_row_index("row_count").select(*rows.columns, "row_count"), rows.sort(
            "response_id", "call_index"
        )

    monkeypatch.setattr(deduplication, "_merge_equivalent_rows", merge_no_rows)
    by_rows = read_logs(paths)
    assert list(by_columns.calls) == list(by_rows.calls)
    assert by_columns.duplicates == by_rows.duplicates == len(rows) - len(by_rows.calls)


@pytest.mark.parametrize("order", [1, -1])
def test_merging_takes_final_row_of_stream_whose_input_grew(order):
    message = {"id": "msg_1", "model": "claude-opus-5", "usage": {"input_tokens": 10, "output_tokens": 1}}
    final_usage = {"input_tokens": 900, "output_tokens": 300}
    responses = [{"type": "message_start", "message": message}], message | {"usage": final_usage}
    rows = [{"request": build_request("Search."), "response": response} for response in responses]

    (call,) = read_logs(rows[::order]).calls

    assert (call.usage.uncached, call.usage.output, call.detail) == (900, 300, None)
