"""Each command on several partitions, in this process, against the same command on one."""

import io
import json
import pickle
import random
from contextlib import nullcontext
from functools import partial
from uuid import UUID

import pytest

from cachebill.api import partition
from cachebill.core import frames
from cachebill.core.calls import CallTable
from cachebill.core.partitions import Partitions, Scheduler
from cachebill.logs import reading, split_planning
from tests import fault_injection
from tests.builders import build_usage_row
from tests.sources import build_call, build_gen_ai_attributes, build_otlp_document, build_span

START_TIME, DAY_SECONDS = 1_796_000_000, 86_400
MODELS = ("claude-sonnet-5", "claude-opus-5", "claude-haiku-4-5", "gpt-6-sol")
COMMANDS = [
    "bill --by day,team",
    "bill --where region=EU --where model=claude-opus-5 --since 2026-12-03",
    "report --by team",
    "report --where region=eu --since 2026-12-03",
    "explain --by model --client langchain",
    "explain --session s0-",
    "optimize",
    "optimize --model claude-opus-5 --until 2026-12-01",
    "simulate --ttl 1h --by region --calls",
    "simulate --model gpt-6-sol --where team=a",
    "check --max-waste 1 --by team",
    "check --since 2026-12-08 --max-hit-rate-drop 5% --by model",
    "compare --split 2026-12-07 --by region",
]


class CopyingScheduler(Scheduler):
    """Gives each call a copy of its arguments, as a cluster does, and records the sizes of the tables in them."""

    worker_count = 3

    def __init__(self):
        self.table_sizes = []

    def defer_call(self, function, *arguments):
        scheduler = self

        class RecordingPickler(pickle.Pickler):
            def reducer_override(self, value):
                if isinstance(value, CallTable):
                    scheduler.table_sizes.append(len(value))
                return NotImplemented

        RecordingPickler(buffer := io.BytesIO()).dump(arguments)
        return function(*pickle.loads(buffer.getvalue()))

    def submit_calls(self, function, argument_rows, use_threads):
        return [self.defer_call(function, *row) for row in argument_rows]


def generate_rows(rng):
    """Return two weeks of conversations whose times tie. On day 8, team `a` loses its cache on two of the models."""
    rows = []
    for number in range(280):
        model, team, time = rng.choice(MODELS), rng.choice("ab"), START_TIME + number // 4 * DAY_SECONDS // 5
        is_broken = team == "a" and model in MODELS[:2] and time > START_TIME + 8 * DAY_SECONDS
        tags = {"team": team} | ({"region": "eu"} if model == MODELS[1] else {})
        size, read = 9000, 0
        for turn in range(5):
            usage = {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": size - read}
            if model == "gpt-6-sol":
                usage = {"prompt_tokens": size, "prompt_tokens_details": {"cached_tokens": read // 128 * 128}}
            usage["completion_tokens" if "prompt_tokens" in usage else "output_tokens"] = 100
            response = {"id": f"msg_{number}_{turn}", "model": model, "usage": usage}
            session = {} if model == MODELS[2] else {"session": f"s{number}-"}
            rows.append({"timestamp": time, "tags": tags, "response": response} | session)
            gap_seconds = rng.choice((0, 20, 20, 20, 400))
            time, read, size = time + gap_seconds, size * (gap_seconds < 300 and not is_broken), size + 1000
    return sorted(rows, key=lambda row: row["timestamp"])


@pytest.fixture
def run_both(run, monkeypatch):
    """A function that asserts equal output from one partition and from several, and returns the JSON and scheduler."""

    def run_command(*arguments, split_bytes=60_000):
        monkeypatch.setattr(reading, "create_splits", partial(split_planning.create_splits, split_bytes=split_bytes))
        expected, scheduler = run(*arguments, "--format", "json"), CopyingScheduler()
        with monkeypatch.context() as patch:
            patch.setattr(reading, "connect_scheduler", lambda _: nullcontext(scheduler))
            actual = run(*arguments, "--format", "json", "--cluster", "unused")
        assert (actual.exit_code, actual.stderr) == (expected.exit_code, expected.stderr)
        assert actual.stdout.splitlines() == expected.stdout.splitlines()
        return json.loads(actual.stdout) if actual.stdout else actual.stderr, scheduler

    return run_command


@pytest.fixture
def logs(write_log):
    """A chronological file with a bad line, and a newest-first one that repeats 20 of its rows."""
    rows = generate_rows(random.Random(0))
    first = write_log([*rows[:900:2], "not a call", *rows[900::2]], "a.jsonl")
    return first, write_log([*rows[1::2][::-1], *rows[:40:2]], "b.jsonl")


@pytest.mark.parametrize("command", COMMANDS)
def test_partitioned_command_equals_whole(command, logs, run_both):
    result, scheduler = run_both(*command.split(), *logs)
    assert isinstance(result, dict)
    if "--session" not in command and "optimize --model" not in command:
        assert 0 < max(scheduler.table_sizes) < 700


def test_partitioned_report_merges_findings_regressions_and_fixes(logs, run_both):
    report, _ = run_both("report", *logs)
    assert (report["calls"]["priced"], report["calls"]["duplicates"]) == (1400, 20)
    assert {regression["model"] for regression in report["regressions"]} == set(MODELS[:2])
    assert any(len(finding["models"]) > 1 and finding["owner"] for finding in report["findings"])
    assert len({fix["workload"].partition(",")[0] for fix in report["fixes"] if fix["monthly_usd"]}) > 1


@pytest.mark.parametrize("max_concurrent_count", [0, 10_000], ids=["sequential", "concurrent"])
def test_locally_partitioned_report_equals_whole(max_concurrent_count, logs, run, monkeypatch):
    expected = run("report", *logs, "--format", "json").stdout
    monkeypatch.setattr(partition, "_MIN_LOCAL_CALL_COUNT", 1)
    monkeypatch.setattr(partition, "_MAX_CONCURRENT_CALL_COUNT", max_concurrent_count)
    assert run("report", *logs, "--format", "json").stdout == expected


@pytest.mark.parametrize("command", ["report --by team", "simulate --ttl 1h --calls"])
def test_command_is_unchanged_by_collapsed_constants(command, logs, write_log, run, monkeypatch):
    bodies = write_log(fault_injection.add_usage(fault_injection.generate_traffic(3, ["clock", "account"])[0]))
    arguments = *command.split(), bodies, *logs, "--format", "json"
    expected = json.loads(run(*arguments).stdout)
    monkeypatch.setattr(frames, "_MIN_COLLAPSED_ROW_COUNT", 1)
    assert json.loads(run(*arguments).stdout) == expected


@pytest.mark.parametrize("command", ["report", "optimize", "check", "simulate --calls"])
def test_partitioned_command_equals_whole_with_bodies(command, logs, write_log, run_both):
    bodies = write_log(fault_injection.add_usage(fault_injection.generate_traffic(3, ["clock", "account"])[0]))
    assert isinstance(run_both(*command.split(), bodies, logs[0])[0], dict)


@pytest.mark.parametrize("option", ["--where team=c", "--by zone", "--since 2030-01-01"])
def test_partitioned_bill_raises_same_error(option, logs, run_both):
    assert isinstance(run_both("bill", *option.split(), *logs)[0], str)


def test_partitioned_bill_finds_repeated_rows_without_ids(write_log, run_both):
    rows = [row | {"response": row["response"] | {"id": None}} for row in generate_rows(random.Random(1))]
    bill, scheduler = run_both("bill", write_log(rows[:1000], "a.jsonl"), write_log(rows[400:], "b.jsonl"))
    assert "appear to be in two files" in bill["gaps"][0]
    assert max(scheduler.table_sizes) < 1000


def test_partitioned_bill_audits_litellm_costs_and_removes_generated_sessions(write_log, run_both):
    rows = [
        {
            "request_id": f"r{index}",
            "call_type": "acompletion",
            "startTime": START_TIME + index,
            "model": MODELS[index % 2],
            "custom_llm_provider": "anthropic",
            "prompt_tokens": 1000,
            "completion_tokens": 10,
            "spend": index % 3,
            "metadata": {
                "usage_object": {"prompt_tokens": 1000, "cache_read_input_tokens": 0, "completion_tokens": 10}
            },
            "session_id": str(UUID(int=index % 299, version=4)),
        }
        for index in range(300)
    ]
    bill, scheduler = run_both("bill", "--by", "session", write_log(rows), split_bytes=20_000)
    assert [group["calls"]["priced"] for group in bill["groups"]] == [298, 2]
    assert bill["logged_cost"]["calls"] == 300
    assert max(scheduler.table_sizes) < 200


def test_partitioned_bill_joins_traces_across_files(write_log, run_both):
    """Each trace has one call. In every tenth, the call and its wrapper are missing, so the agent's span is skipped."""
    rng, spans_by_file = random.Random(2), [[] for _ in range(6)]
    for number in range(60):
        attributes = build_gen_ai_attributes(build_call(uncached=100, output=1)) | {"gen_ai.response.id": ""}
        spans = [
            build_span("agent", attributes | {"gen_ai.operation.name": "invoke_agent"}),
            build_span("wrapper", attributes, "agent"),
            build_span("retry", {}, "wrapper"),
            build_span("call", attributes, "retry"),
        ]
        for span in spans if number % 10 else spans[:1]:
            file_index = rng.randrange(6) if number % 2 else number % 6
            spans_by_file[file_index].append(span | {"traceId": f"t{number}"})
    paths = [
        write_log(list(map(build_otlp_document, spans)), f"{index}.jsonl") for index, spans in enumerate(spans_by_file)
    ]
    bill, scheduler = run_both("bill", *paths, split_bytes=10_000)
    assert bill["calls"] == {"priced": 54, "unpriced": 0, "duplicates": 108, "skipped": 6}
    assert max(scheduler.table_sizes) < 60


def test_partitioned_bill_reads_file_whole_when_span_is_in_two_ranges(write_log, run_both):
    attributes = build_gen_ai_attributes(build_call(uncached=100, output=1)) | {"gen_ai.response.id": ""}
    rows = [build_otlp_document(build_span(f"call{number % 39}", attributes)) for number in range(40)]
    bill, scheduler = run_both("bill", write_log(rows), split_bytes=10_000)
    assert (bill["calls"]["priced"], bill["calls"]["duplicates"], max(scheduler.table_sizes)) == (39, 1, 39)


def test_partition_by_model_keeps_families_that_share_sessions_together(write_log):
    sessions = [("a", 0), ("a", 1), ("b", 1), ("b", 2), ("c", 3), ("", 0), ("", 3)]
    rows = [
        build_usage_row(time, write=2000, model=MODELS[model_index], session=session)
        for time, (session, model_index) in enumerate(sessions)
    ]
    calls = reading.read_logs(write_log(rows)).calls
    tables = [calls.select_calls(range(start, end)) for start, end in ((0, 1), (1, 3), (3, 7))]
    partitions = partition.partition_by_model(Partitions(tables, CopyingScheduler()))
    assert [table.frame["log_index"].to_list() for table in partitions] == [[0, 1, 2, 3, 5], [4, 6]]
