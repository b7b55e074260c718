"""`export` and `load_calls`: the rows, the file as a log, and the history."""

import csv
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import cachebill
from cachebill.api import call_rows
from cachebill.billing import ledger
from cachebill.core.call import Detail, Endpoint, Labels
from cachebill.diagnose.misses import Miss
from cachebill.logs.default_directories import get_history_path
from cachebill.logs.formats import export_schema as schema
from tests import fault_injection
from tests.builders import START_TIME, build_claude_request, build_request_rows, build_turns, build_usage_row
from tests.logs.agents.test_claude_code import build_cost_state, build_result, build_stream_row
from tests.rows import build_assistant_row, build_claude_usage
from tests.sources import build_anthropic_console_row, build_call, build_exchange_row

SAMPLES = Path(__file__).parent / "samples"
each_extension = pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl"])


@pytest.fixture(autouse=True)
def _use_temporary_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)


def build_varied_rows():
    """Return calls that need more than token counts to be priced."""
    search, regional, advised, charged, cached = (build_usage_row(n, 1_000_000, session=f"s{n}") for n in range(5))
    search["response"]["usage"] |= {"server_tool_use": {"web_search_requests": 2}, "service_tier": "batch"}
    regional["response"]["usage"]["inference_geo"] = "us"
    advised["response"]["usage"]["iterations"] = [
        {"type": "message", "input_tokens": 1_000_000, "output_tokens": 50},
        {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 1000, "output_tokens": 100},
    ]
    charged["url"] = "https://openrouter.ai/api/v1/chat/completions"
    charged["response"]["usage"] = {"prompt_tokens": 100, "completion_tokens": 5, "cost": 0.125}
    cached["url"] = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-pro:generateContent"
    cached["request"] = {"cachedContent": "cachedContents/a", "contents": [{"parts": [{"text": "Hello"}]}]}
    cached["response"] = {"usageMetadata": {"promptTokenCount": 100_000, "cachedContentTokenCount": 100_000}}
    undated = build_usage_row(0, long=1000, session="undated") | {"timestamp": None}
    return [search, regional, advised, charged, cached, undated, build_usage_row(9, 10, model="unknown-model")]


def summarize_bill(paths):
    bill = cachebill.bill(paths)
    return bill.cost, bill.tokens, bill.without_caching, bill.calls.priced, bill.calls.unpriced, bill.complete


def list_findings(paths, **options):
    return [
        (finding.cause, finding.where, finding.calls, finding.usd, finding.fix)
        for finding in cachebill.explain(paths, **options).findings
    ]


def count_calls(paths):
    return cachebill.bill(paths).calls.total


def test_load_calls_returns_cost_waste_and_cause_of_each_call():
    rows = [build_usage_row(seconds, write=100_000, tags={"team": "a"}) for seconds in (0, 600)]
    frame = cachebill.load_calls([*rows, build_usage_row(700, 10, model="unknown-model", session="t")])
    # 100,000 x $2.50 + 50 x $10 per million. A read would have cost $0.20.
    assert frame.select("team", "write", "cost", "waste", "line").rows() == [
        ("a", 100_000, Decimal("0.2505"), 0, 1),
        ("a", 100_000, Decimal("0.2505"), Decimal("0.23"), 2),
        (None, 0, None, None, 3),
    ]
    assert frame["cause"][:2].to_list() == ["cold-start", "expired"]
    assert frame["time"][0].timestamp() == START_TIME


@each_extension
def test_export_gives_same_bill_alone_and_beside_its_log(write_log, extension):
    log, out = write_log(build_varied_rows()), f"out.{extension}"
    result = cachebill.export(log, out=out)
    assert summarize_bill(out) == summarize_bill([out, log]) == summarize_bill(log)
    assert cachebill.load_calls(out)["cost"].sum() == result.cost


@each_extension
def test_stored_version_1_export_is_read_whole(extension):
    path = SAMPLES / f"export-1.{extension}"
    # Batch with 2 searches, US-only, an advisor, OpenRouter's charge, 100,000 tokens read at $0.075 per
    # million and stored for an hour at $4.50, and two 100,000-token writes.
    expected = ["1.02025", "2.20055", "2.008", "0.125", "0.4575", "0.2505", "0.2505"]
    assert cachebill.load_calls(path)["cost"].to_list() == list(map(Decimal, expected))
    assert ("volatile-prefix", "system[0]") in [finding[:2] for finding in list_findings(path)]
    assert not cachebill.bill(path).complete


def test_export_schema_covers_every_field():
    def list_unstored(record, stored, *columns):
        return set(record.__struct_fields__) - {*stored.__struct_fields__, *columns}

    assert not list_unstored(Endpoint, schema.StoredEndpoint, *schema.ENDPOINT_COLUMNS)
    assert list_unstored(Labels, schema.StoredLabels, *schema.LABEL_COLUMNS) == {"tags", "user"}
    assert list_unstored(Detail, schema.StoredDetail) == {"origin"}
    links, costs = ("call_index", "compared_call_index", "is_continuation"), ("cost", "max_cost")
    assert list_unstored(Miss, schema.StoredMiss, *links, *costs) == {"old_text", "new_text"}


@pytest.mark.parametrize("has_usage", [True, False])
def test_export_keeps_causes_from_bodies_without_their_text(write_log, has_usage):
    rows, _ = fault_injection.generate_traffic(3, ["clock", "edited-tool", "pause"])
    log = write_log(fault_injection.add_usage(rows) if has_usage else rows)
    cachebill.export(log, out="out.csv")
    assert list_findings("out.csv") == list_findings(log)
    assert "volatile-prefix" in [finding[0] for finding in list_findings("out.csv")]
    assert not any(word in Path("out.csv").read_text() for word in ("refund", "invoice", "shipping"))


def test_export_omits_end_user_id():
    user = "customer-4711"
    request = build_claude_request(build_turns(1), metadata={"user_id": user})
    (row,) = build_request_rows([request], session=f"{user}/7", account="ada@example.com", tags={"user": user})
    cachebill.export([row], out="out.jsonl")
    assert not any(text in Path("out.jsonl").read_text() for text in (user, "ada@"))
    cachebill.export([row], out="out.jsonl", append=True)
    assert count_calls("out.jsonl") == 1


def test_export_hashes_address_with_key_and_appends_once_under_another_key(monkeypatch):
    row = build_usage_row(0, 10, session="ada@example.com", tags={"team": "a"})
    row["response"].pop("id", None)
    cachebill.export([row], out="out.csv")
    monkeypatch.setenv("CACHEBILL_KEY", "another key")
    assert cachebill.load_calls([row])["session"].item() not in Path("out.csv").read_text()
    cachebill.export([row], out="out.csv", append=True)
    assert count_calls("out.csv") == 1


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace(",12000,", ",12.000,"),
        lambda text: text.replace(",12000,", ',"12,000",'),
        lambda text: text.replace("cache_key", "Cache Key").replace("cachebill_export", "CACHEBILL EXPORT"),
        lambda text: "".join(line.replace(",", ", ", 25) for line in text.splitlines(True)).replace(",1\n", ", 1\n"),
        lambda text: text + "Total" + "," * text.splitlines()[0].count(",") + "2\n",
    ],
    ids=["thousands-points", "thousands-commas", "header-words", "space-after-separator", "totals-row"],
)
def test_export_gives_same_bill_after_spreadsheet_saves_it(reformat):
    cachebill.export([build_usage_row(seconds, 12_000) for seconds in (0, 60)], out="out.csv")
    Path("saved.csv").write_text(reformat(Path("out.csv").read_text()))
    assert Path("saved.csv").read_text() != Path("out.csv").read_text()
    assert summarize_bill("saved.csv") == summarize_bill("out.csv")


@each_extension
def test_export_round_trips_awkward_tags(extension):
    values = ["=1+1", "'=x", "-5", "@a", " +b", 'a,"b"\nc\r\nd', "007", "03/04/2027", "Total", "null", "é😀", "\x1e"]
    names = ["model", "Cost", "tag:x", "^a.*$", "*", "=sum", "day", "a,b", "index"]
    rows = [build_usage_row(n, 10, tags=dict.fromkeys(names, value)) for n, value in enumerate(values)]
    expected = cachebill.load_calls(rows)
    assert expected["tag:model"].to_list() == values
    cachebill.export(rows, out=f"out.{extension}")
    assert cachebill.load_calls(f"out.{extension}").equals(expected)


def test_export_writes_no_formula_to_csv():
    cachebill.export([build_usage_row(0, 10, session="=A1", model="@m", tags={"+t": "\t=1", "u": "-2"})], out="out.csv")
    cells = [cell for row in csv.reader(Path("out.csv").read_text().splitlines()) for cell in row]
    assert "'=A1" in cells
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize("name", ["bill", "report", "explain", "optimize", "simulate", "check", "compare"])
def test_library_function_accepts_filtered_frame(name):
    rows = [build_usage_row(600 * n, write=9000, session=team, tags={"team": team}) for n in range(3) for team in "ab"]
    frame, options = cachebill.load_calls(rows).filter(team="a"), {"ttl": "1h"} if name == "simulate" else {}
    results = [
        getattr(cachebill, name)(*[paths] * (2 if name == "compare" else 1), **options).to_dict()
        for paths in (frame, frame.to_dicts())
    ]
    assert results[0] == results[1]
    assert cachebill.bill(frame).cost.total == 3 * Decimal("0.023")


def test_export_stays_incomplete_until_its_calls_are_exported_from_complete_log(write_log):
    log = write_log([build_usage_row(0, 10)])
    complete_text = log.read_text()
    log.write_text(complete_text + '{"response": {"us')
    cachebill.export(log, out="out.parquet")
    assert "1 row that could not be read" in cachebill.bill("out.parquet").gaps[0]
    log.write_text(complete_text)
    assert cachebill.export(log, out="out.parquet", append=True).complete
    assert cachebill.bill("out.parquet").complete


def test_export_subtracts_logged_calls_from_usage_report_once(write_log):
    logs = [
        write_log([build_exchange_row(build_call(uncached=10**6))]),
        write_log([build_anthropic_console_row(build_call(uncached=3 * 10**6))], "u"),
    ]
    for append in (False, True):
        cachebill.export(logs, out="out.csv", append=append)
        assert cachebill.bill("out.csv").cost.total == 6
    write_log([build_anthropic_console_row(build_call(uncached=4 * 10**6))], "u")
    assert cachebill.export(logs[1], out="out.csv", append=True).cost == 8


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("name", ["calls.jsonl", "other.jsonl", "notes.csv", "table.parquet", "out.txt", "no/out.csv"])
def test_export_refuses_other_file(run, write_log, tmp_path, name, append):
    log = write_log([build_usage_row(0, 10, tags={"a": "cachebill_export"})])
    shutil.copy(log, "other.jsonl")
    Path("notes.csv").write_text("a,b\n1,2\n")
    pl.DataFrame({"a": [1]}).write_parquet("table.parquet")
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run("export", log, "--out", name, *["--append"] * append).exit_code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.stat().st_size} == expected


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
def test_export_in_slices_equals_whole(extension, monkeypatch):
    rows = fault_injection.add_usage(fault_injection.generate_traffic(3, ["clock", "account"])[0])
    read_file = pl.read_parquet if extension == "parquet" else lambda name: pl.Series([Path(name).read_text()])
    whole = cachebill.export(rows, out=f"whole.{extension}")
    monkeypatch.setattr(ledger, "_SLICE_ROW_COUNT", len(rows) // 3)
    sliced = cachebill.export(rows, out=f"sliced.{extension}")
    assert read_file(sliced.file).equals(read_file(whole.file))
    assert sliced.waste == cachebill.load_calls(rows)["waste"].sum() > 0


def test_export_writes_no_parquet_file_when_later_slice_fails(monkeypatch):
    def iter_failing_slices(*arguments):
        yield from call_rows.iter_call_rows(*arguments)
        raise OSError("no memory")

    monkeypatch.setattr("cachebill.api.export.iter_call_rows", iter_failing_slices)
    with pytest.raises(cachebill.CachebillError, match="no memory"):
        cachebill.export(build_varied_rows(), out="calls.parquet")
    assert not Path("calls.parquet").exists()


def test_export_keeps_file_when_writing_fails(monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(28, "No space left on device")

    cachebill.export([build_usage_row(0, 10)], out="out.csv")
    monkeypatch.setattr("os.fsync", fail_to_sync)
    with pytest.raises(cachebill.CachebillError, match="No space left"):
        cachebill.export([build_usage_row(1, 10), build_usage_row(2, 10)], out="out.csv")
    assert (count_calls("out.csv"), len(list(Path().iterdir()))) == (1, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",123,", ",12.5,", "uncached cell"),
        (",1\n", ",2\n", "cachebill_export cell"),
        ('""api""', '""x""', "details cell"),
    ],
)
def test_append_refuses_export_with_unreadable_row(write_log, old, new, message):
    cachebill.export([build_usage_row(0, 123), build_usage_row(1, 5)], out="out.csv")
    Path("out.csv").write_text(damaged := Path("out.csv").read_text().replace(old, new, 1))
    with pytest.raises(cachebill.CachebillError, match=message):
        cachebill.export(write_log([build_usage_row(2, 5)]), out="out.csv", append=True)
    assert Path("out.csv").read_text() == damaged


def test_export_reader_rejects_newer_version_and_renamed_columns():
    frame = cachebill.load_calls([build_usage_row(0, 10)])
    with pytest.raises(cachebill.CachebillError, match="upgrade cachebill"):
        cachebill.bill(frame.with_columns(cachebill_export=2))
    with pytest.raises(cachebill.CachebillError, match="lacks the columns"):
        cachebill.bill(frame.rename({"uncached": "input"}))


@pytest.mark.parametrize("options", [{}, {"source": "exchange"}])
def test_append_counts_equal_calls_with_no_id_once_each(write_log, options):
    row = build_usage_row(0, 10)
    for rows, expected_count in (([row] * 2, 2), ([row] * 3, 3), ([row], 3), ([build_usage_row(0, 11)], 4)):
        cachebill.export(write_log(rows), out="out.csv", append=True, **options)
        assert count_calls("out.csv") == expected_count


@pytest.mark.parametrize("response_id", [None, "msg_1"])
def test_append_replaces_call_that_was_still_streaming(write_log, response_id):
    row = build_usage_row(0, 10)
    for output_count, expected_count in ((1, 1), (500, 500), (1, 500)):
        row["response"] |= {"id": response_id, "usage": build_claude_usage(10, output=output_count)}
        cachebill.export(write_log([row]), out="out.parquet", append=True)
        assert pl.read_parquet("out.parquet")["output"].to_list() == [expected_count]


def test_append_does_not_filter_stored_calls(write_log):
    cachebill.export([build_usage_row(-9000, 10, tags={"team": "a"})], out="out.csv")
    log = write_log([build_usage_row(n, 10, tags={"team": team}) for n, team in ((-8000, "b"), (1, "a"), (2, "b"))])
    cachebill.export(log, out="out.csv", append=True, since=str(int(START_TIME)), where="team=b")
    assert cachebill.load_calls("out.csv")["team"].to_list() == ["a", "b"]


def test_append_keeps_calls_of_concurrent_runs(write_log):
    cachebill.export([build_usage_row(0, 10)], out="out.parquet")
    command = [sys.executable, "-m", "cachebill", "export", "--append", "--out", "out.parquet"]
    logs = [write_log([build_usage_row(n, 10)], f"{n}.jsonl") for n in (1, 2)]
    processes = [subprocess.Popen([*command, log], stdout=subprocess.DEVNULL) for log in logs]
    assert ([process.wait() for process in processes], count_calls("out.parquet")) == ([0, 0], 3)


def test_history_is_read_with_live_logs_and_after_they_are_deleted(run, write_log):
    transcript = write_log([build_assistant_row("msg_1")], ".claude/projects/app/a.jsonl")
    assert run("export").exit_code == 2
    assert run("export", "--append").exit_code == 0
    other = write_log([build_assistant_row("msg_2", sessionId="t")], ".claude/projects/app/b.jsonl")
    assert count_calls(()) == 2
    transcript.unlink()
    assert run("export", "--append").exit_code == 0
    assert run("export", "--out", get_history_path()).exit_code == 2
    shutil.rmtree(other.parents[2])
    assert count_calls(()) == 2


@pytest.mark.parametrize(("total_input", "is_complete"), [(2000, True), (2500, False)])
def test_session_total_counts_history_and_live_calls_once(write_log, total_input, is_complete):
    cachebill.export(write_log([build_assistant_row("msg_1"), build_assistant_row("msg_2")]), out="out.parquet")
    live = write_log([build_assistant_row("msg_2"), build_cost_state(total_input, 200)])
    assert cachebill.bill([live, "out.parquet"]).complete == is_complete


def test_append_recomputes_remainder_of_session_total(write_log):
    stream = write_log([build_stream_row(uncached=10, output=1), build_result(80, 10, 80)], "stream.jsonl")
    cachebill.export(stream, out="out.parquet")
    transcript = write_log([build_assistant_row("msg_1", build_claude_usage(10, output=80), sessionId="s")])
    cachebill.export([stream, transcript], out="out.parquet", append=True)
    assert pl.read_parquet("out.parquet")["output"].to_list() == [80]
