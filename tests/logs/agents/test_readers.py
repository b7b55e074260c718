"""The readers of every coding agent but Claude Code. Counts are given as (uncached, read, write, output)."""

import json
import os
import random
import sqlite3
from compression import zstd
from contextlib import closing

import pytest

from cachebill.core.calls import encode_calls
from cachebill.logs import specialization
from cachebill.logs.files import find_files
from cachebill.logs.formats.agents.base import UsageParser, get_endpoint
from cachebill.logs.reader import ReadSettings
from cachebill.logs.reading import read_logs
from cachebill.logs.split_planning import create_splits
from cachebill.logs.splits import read_split
from tests import sources
from tests.logs.agents import test_claude_code, test_claude_requests
from tests.rows import NOON, build_assistant_row

NOON_MS = 1_796_126_400_000


def list_counts(log):
    return [(call.usage.uncached, call.usage.read, call.usage.write, call.usage.output) for call in log.calls]


def sum_counts(log):
    return tuple(map(sum, zip(*list_counts(log), strict=True)))


def write_database(path, **rows_by_table):
    """Write a database in WAL mode, and return its open connection, so that the rows stay in the write-ahead log."""
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA journal_mode=WAL")
    for table, rows in rows_by_table.items():
        connection.execute(f"CREATE TABLE {table} ({', '.join(rows[0])})")
        connection.executemany(f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in rows[0])})", rows)
    connection.commit()
    return connection


def build_pi_header(session="s"):
    return {"type": "session", "version": 3, "id": session, "timestamp": NOON, "cwd": "/projects/app"}


def build_pi_message(offset_ms=0, model="claude-sonnet-5", **usage):
    usage = {"input": 10, "cacheRead": 200, "cacheWrite": 30, "output": 4} | usage
    message = {"role": "assistant", "provider": "anthropic", "model": model, "usage": usage, "stopReason": "toolUse"}
    return {"type": "message", "id": "e", "timestamp": NOON, "message": message | {"timestamp": NOON_MS + offset_ms}}


def build_opencode_message(key="msg_1", session="ses_1", offset_ms=0, **tokens):
    return {
        "id": key,
        "sessionID": session,
        "role": "assistant",
        "providerID": "anthropic",
        "modelID": "claude-sonnet-5",
        "time": {"created": NOON_MS + offset_ms, "completed": NOON_MS + offset_ms + 900},
        "tokens": {"input": 10, "output": 4, "cache": {"read": 200, "write": 30}} | tokens,
    }


def build_opencode_tables(*messages, sessions=(("ses_1", None, 0),)):
    return {
        "session": [
            {
                "id": key,
                "parent_id": parent,
                "directory": "/projects/app",
                "version": "1",
                "time_created": NOON_MS + offset,
            }
            for key, parent, offset in sessions
        ],
        "message": [
            {
                "id": message.pop("id"),
                "session_id": message.pop("sessionID"),
                "time_created": 0,
                "data": json.dumps(message),
            }
            for message in messages
        ],
    }


def build_gemini_rows(**tokens):
    tokens = {"input": 210, "cached": 200, "output": 3, "thoughts": 1, "tool": 0} | tokens
    message = {"id": "m1", "type": "gemini", "timestamp": NOON, "model": "gemini-2.5-pro", "tokens": tokens}
    return [
        {"sessionId": "s", "projectHash": "abc"},
        message,
        {"$set": {"lastUpdated": NOON}},
        message | {"toolCalls": [{}]},
    ]


def build_qwen_rows(prompt_id="s########0", **counts):
    """Return the assistant row and the telemetry row of one call."""
    row = {"uuid": "u", "sessionId": "s", "timestamp": NOON, "cwd": "/projects/app"}
    usage = {"promptTokenCount": 210, "cachedContentTokenCount": 200, "candidatesTokenCount": 4}
    event = {"event.name": "qwen-code.api_response", "model": "gpt-4.1", "prompt_id": prompt_id}
    event |= {"input_token_count": 210, "cached_content_token_count": 200, "output_token_count": 4} | counts
    return [
        row | {"type": "assistant", "model": "gpt-4.1", "message": {"parts": []}, "usageMetadata": usage},
        row | {"type": "system", "subtype": "ui_telemetry", "systemPayload": {"uiEvent": event}},
    ]


def build_copilot_event(event_type, second=0, **data):
    return {"type": event_type, "id": f"e{second}", "timestamp": f"2026-12-01T12:00:{second:02}Z", "data": data}


COPILOT_START = build_copilot_event("session.start", sessionId="s", context={"cwd": "/projects/app"})
COPILOT_USAGE = {"inputTokens": 240, "cacheReadTokens": 200, "cacheWriteTokens": 30, "outputTokens": 4}


def build_copilot_shutdown(second, call_count):
    usage = {name: count * call_count for name, count in COPILOT_USAGE.items()}
    return build_copilot_event("session.shutdown", second, modelMetrics={"gpt-5-mini": {"usage": usage}})


def build_copilot_tables(call_count):
    counts = {"input_tokens": 240, "cache_read_tokens": 200, "cache_write_tokens": 30, "output_tokens": 4}
    record = {"session_id": "s", "model": "gpt-5-mini", "created_at": NOON} | counts
    return {"assistant_usage_events": [record] * call_count, "sessions": [{"id": "s", "cwd": "/projects/app"}]}


def build_cline_document(*metrics):
    model = {"id": "claude-sonnet-5", "provider": "anthropic"}
    messages = [
        {"id": f"m{index}", "role": "assistant", "ts": NOON_MS + index, "modelInfo": model, "metrics": metric}
        for index, metric in enumerate(metrics)
    ]
    return {"version": 1, "updated_at": NOON, "agent": "lead", "sessionId": "s", "messages": messages}


def test_pi_splits_writes_by_ttl_and_keeps_own_cost(write_log):
    path = write_log([build_pi_header(), build_pi_message(cacheWrite1h=20, cost={"total": 0.5})])
    (call,) = read_logs(path, for_bill=True).calls
    assert (call.usage.write_short, call.usage.write_long, call.logged_usd) == (10, 20, "0.5")
    assert (call.labels.client, call.labels.project, call.labels.stop_reason) == ("pi", "/projects/app", "tool_use")


def test_pi_bills_pings_and_compaction(write_log):
    ping = {"type": "usage", "kind": "cache_warm", "timestamp": "2026-12-01T12:04:00Z", "model": "claude-sonnet-5"}
    compaction = {"type": "compaction", "timestamp": "2026-12-01T12:05:00Z", "usage": {"input": 900, "output": 50}}
    rows = [build_pi_message(), ping | {"usage": {"input": 0, "cacheRead": 230}}, compaction, build_pi_message(400_000)]
    log = read_logs(write_log([build_pi_header(), *rows]))
    assert list_counts(log) == [(10, 200, 30, 4), (0, 230, 0, 0), (900, 0, 0, 50), (10, 200, 30, 4)]
    assert [bool(call.detail and call.detail.is_compacted) for call in log.calls] == [False, False, False, True]


def test_pi_counts_history_of_fork_once(write_log):
    parent = write_log([build_pi_header(), build_pi_message()])
    fork = write_log([build_pi_header("fork"), build_pi_message(), build_pi_message(5000)], "fork.jsonl")
    assert len(read_logs([parent, fork]).calls) == 2


def test_openclaw_reads_reset_sessions_and_skips_mirrors_and_trajectories(write_log, tmp_path):
    write_log([build_pi_header(), build_pi_message(), build_pi_message(1, "delivery-mirror")], ".openclaw/a.jsonl")
    write_log([build_pi_header("b"), build_pi_message(2)], ".openclaw/b.jsonl.reset.2026-12-01T12-00-00.000Z")
    write_log([{"traceSchema": "x", "input_tokens": 5}], ".openclaw/a.trajectory.jsonl")
    log = read_logs(tmp_path)
    assert ([call.labels.client for call in log.calls], log.gaps) == (["openclaw"] * 2, {})


def test_openclaw_reads_plain_and_compressed_database_events(tmp_path):
    plain, compressed = json.dumps(build_pi_message()), zstd.compress(json.dumps(build_pi_message(1)).encode())
    events = [
        {"session_id": "s", "seq": 1, "event_json": plain, "event_zstd": None},
        {"session_id": "s", "seq": 2, "event_json": None, "event_zstd": compressed},
    ]
    write_database(tmp_path / "agent.sqlite", transcript_events=events).close()
    assert list_counts(read_logs(tmp_path)) == [(10, 200, 30, 4)] * 2


@pytest.mark.parametrize(("total", "expected_output"), [(244, 4), (247, 7)])
def test_opencode_takes_reasoning_convention_from_total(write_log, total, expected_output):
    path = write_log([build_opencode_message(reasoning=3, total=total)])
    assert list_counts(read_logs(path)) == [(10, 200, 30, expected_output)]


def test_opencode_reads_committed_rows_while_agent_writes(tmp_path):
    path = tmp_path / "opencode.db"
    with closing(write_database(path, **build_opencode_tables(build_opencode_message()))) as writer:
        writer.execute("INSERT INTO message SELECT 'msg_2', session_id, 0, data FROM message")
        content = path.read_bytes()
        assert list_counts(read_logs(tmp_path)) == [(10, 200, 30, 4)]
        assert path.read_bytes() == content
        writer.commit()
        assert len(read_logs(path).calls) == 2


def test_reading_idle_database_creates_no_file(tmp_path):
    write_database(tmp_path / "a #1?.db", **build_opencode_tables(build_opencode_message())).close()
    assert (len(read_logs(tmp_path).calls), os.listdir(tmp_path)) == (1, ["a #1?.db"])


def test_opencode_counts_fork_once_and_identical_sub_agents_twice(tmp_path):
    messages = [
        build_opencode_message(),
        build_opencode_message("msg_copy", "ses_fork"),
        *(build_opencode_message(f"msg_{name}", f"ses_{name}", 5000) for name in "ab"),
    ]
    sessions = [("ses_1", None, 0), ("ses_fork", None, 9000), ("ses_a", "ses_1", 4000), ("ses_b", "ses_1", 4000)]
    write_database(tmp_path / "opencode.db", **build_opencode_tables(*messages, sessions=sessions)).close()
    assert sorted(call.labels.thread for call in read_logs(tmp_path).calls) == ["", "ses_a", "ses_b"]


def test_opencode_counts_migrated_message_once(tmp_path, write_log):
    write_log([build_opencode_message()], "storage/message/ses_1/msg_1.json")
    write_database(tmp_path / "opencode.db", **build_opencode_tables(build_opencode_message())).close()
    assert list_counts(read_logs(tmp_path)) == [(10, 200, 30, 4)]


def test_opencode_reads_version_2_messages_and_compaction(tmp_path):
    data = {"model": {"id": "gpt-5", "providerID": "openai"}, "tokens": {"input": 10, "output": 4, "reasoning": 3}}
    rows = [
        {
            "id": kind,
            "session_id": "ses_1",
            "type": kind,
            "time_created": 0,
            "data": json.dumps(data | {"time": {"created": NOON_MS + index}}),
        }
        for index, kind in enumerate(("compaction", "assistant"))
    ]
    write_database(tmp_path / "opencode.db", session_message=rows).close()
    log = read_logs(tmp_path)
    assert (list_counts(log), log.calls.get_call(1).detail.is_compacted) == ([(10, 0, 0, 7)] * 2, True)


def test_opencode_skips_only_invalid_record(tmp_path):
    tables = build_opencode_tables(build_opencode_message(), build_opencode_message("msg_2"))
    tables["message"][0]["data"] = "{broken"
    write_database(tmp_path / "opencode.db", **tables).close()
    log = read_logs(tmp_path)
    assert (len(log.calls), [problem.line for problem in log.problems]) == (1, [1])


def test_corrupt_database_is_reported_as_gap(tmp_path, write_log):
    (tmp_path / "opencode.db").write_bytes(b"SQLite format 3\0" + b"x" * 500)
    write_log([build_assistant_row()])
    log = read_logs(tmp_path)
    assert log.gaps
    assert "SQLite" in log.problems[0].message


def test_gemini_counts_rewritten_message_once_with_thoughts(write_log, tmp_path):
    path = write_log(build_gemini_rows(), "app/chats/session.jsonl")
    (tmp_path / "app/.project_root").write_text("/projects/app")
    log = read_logs(path)
    assert list_counts(log) == [(10, 200, 0, 4)]
    assert (log.calls.get_call(0).labels.project, log.calls.get_call(0).labels.stop_reason) == (
        "/projects/app",
        "tool_use",
    )


def test_gemini_counts_document_and_its_conversion_once(write_log):
    header, message, *_ = rows = build_gemini_rows()
    log = read_logs([write_log([header | {"messages": [message]}], "session.json"), write_log(rows)])
    assert (list_counts(log), len(log.files)) == ([(10, 200, 0, 4)], 2)


def test_qwen_joins_rows_with_telemetry_file_and_keeps_sub_agents(write_log):
    row, event = build_qwen_rows()
    write_log([event, event, build_qwen_rows("s#explorer#0", output_token_count=9)[1]], "s.telemetry.json")
    log = read_logs(write_log([row, row], "s.jsonl"))
    assert sorted((call.labels.thread, call.usage.output) for call in log.calls) == [
        ("", 4),
        ("", 4),
        ("explorer", 9),
    ]


def test_qwen_bills_background_calls_from_usage_record(write_log):
    counts = {"requests": 2, "inputTokens": 710, "cachedTokens": 200, "outputTokens": 24}
    record = {"sessionId": "s", "timestamp": NOON_MS + 9000, "durationMs": 9000, "models": {"gpt-4.1": counts}}
    log = read_logs([write_log(build_qwen_rows()), write_log([record], "usage_record.jsonl")])
    assert list_counts(log) == [(10, 200, 0, 4), (500, 0, 0, 20)]


def test_copilot_counts_database_events_and_shutdown_once(write_log, tmp_path):
    record = build_copilot_event("session.usage_record", usage=COPILOT_USAGE | {"model": "gpt-5-mini"})
    write_log([COPILOT_START, record, record, build_copilot_shutdown(5, 2)], "session-state/s/events.jsonl")
    write_database(tmp_path / "session-store.db", **build_copilot_tables(2)).close()
    assert list_counts(read_logs(tmp_path)) == [(10, 200, 30, 4)] * 2


@pytest.mark.parametrize("second_total_call_count", [2, 3])
def test_copilot_sums_shutdowns_whether_cumulative_or_not(write_log, second_total_call_count):
    message, resume = build_copilot_event("assistant.message", outputTokens=4), build_copilot_event("session.resume")
    rows = [COPILOT_START, message, build_copilot_shutdown(1, 1), resume, message, message]
    log = read_logs(write_log([*rows, build_copilot_shutdown(2, second_total_call_count)]))
    assert (sum_counts(log), log.gaps) == ((30, 600, 90, 12), {})


@pytest.mark.parametrize(("nano_credits", "expected_provider"), [(5000, "github-copilot"), (None, "")])
def test_copilot_rates_apply_only_to_calls_charged_in_credits(tmp_path, nano_credits, expected_provider):
    tables = build_copilot_tables(1)
    tables["assistant_usage_events"][0]["total_nano_aiu"] = nano_credits
    write_database(tmp_path / "session-store.db", **tables).close()
    assert read_logs(tmp_path).calls.get_call(0).endpoint.provider == expected_provider


def test_copilot_reports_gap_after_crash_unless_database_has_calls(write_log, tmp_path):
    message = build_copilot_event("assistant.message", 2, outputTokens=4)
    path = write_log([COPILOT_START, message, build_copilot_shutdown(1, 1), message])
    write_database(tmp_path / "session-store.db", **build_copilot_tables(2)).close()
    assert read_logs(path).gaps
    assert not read_logs(tmp_path).gaps


def test_cline_infers_writes_from_next_read_and_reports_gap(write_log):
    metrics = [
        {"inputTokens": 5002, "outputTokens": 4},
        {"inputTokens": 5300, "cacheReadTokens": 5000, "outputTokens": 0},
    ]
    log = read_logs(write_log([build_cline_document(*metrics)]))
    assert (list_counts(log), len(log.gaps)) == ([(2, 0, 5000, 4), (300, 5000, 0, 0)], 1)


def test_cline_keeps_logged_writes(write_log):
    log = read_logs(write_log([build_cline_document(COPILOT_USAGE, COPILOT_USAGE | {"cacheReadTokens": 205})]))
    assert (list_counts(log), log.gaps) == ([(10, 200, 30, 4), (5, 205, 30, 4)], {})


@pytest.mark.parametrize(
    ("fields", "expected_output", "has_gap"), [({}, 4, True), ({"reasoningTokenCount": 3}, 7, False)]
)
def test_cline_reports_gap_when_reasoning_is_not_logged(write_log, fields, expected_output, has_gap):
    document = build_cline_document(COPILOT_USAGE | fields) | {"origin": {"version": "3.0.76"}}
    document["messages"][0]["content"] = [{"type": "thinking"}]
    log = read_logs(write_log([document]))
    assert (log.calls.get_call(0).usage.output, bool(log.gaps)) == (expected_output, has_gap)


def build_codex_turns(*input_counts):
    return [sources.build_call("gpt-5.6-terra", uncached=count) for count in input_counts]


def build_exec_rows(*input_totals):
    turns = ({"type": "turn.completed", "usage": {"input_tokens": total, "output_tokens": 0}} for total in input_totals)
    return [{"type": "thread.started", "thread_id": "thread-1"}, *turns]


def test_codex_counts_history_of_absent_parent_once(write_log, tmp_path):
    for name, input_count in (("a", 7), ("b", 9)):
        rows = sources.build_codex_rollout(build_codex_turns(60, 40, input_count), name, forked_from_id="absent")
        write_log(rows, f"{name}.jsonl")
    assert sum_counts(read_logs(tmp_path))[0] == 60 + 40 + 7 + 9


def test_codex_exec_bills_increase_of_running_total_with_default_model(write_log):
    log = read_logs(write_log(build_exec_rows(100, 250)), default_model="gpt-5.6-sol")
    assert sorted((call.usage.uncached, call.endpoint.model, call.endpoint.summed) for call in log.calls) == [
        (100, "gpt-5.6-sol", "unknown"),
        (150, "gpt-5.6-sol", "unknown"),
    ]


def test_codex_exec_adds_nothing_to_its_rollout(write_log):
    paths = [
        write_log(build_exec_rows(100)),
        write_log(sources.build_codex_rollout(build_codex_turns(60, 40)), "rollout.jsonl"),
    ]
    assert sorted(call.usage.uncached for call in read_logs(paths).calls) == [40, 60]


@pytest.mark.parametrize(
    "rows",
    [
        [build_pi_header(), build_pi_message(hologramTokens=5)],
        [build_opencode_message(hologram=5)],
        build_gemini_rows(hologram=5),
        build_qwen_rows(hologram_token_count=5)[1:],
        [build_copilot_event("session.usage_record", usage=COPILOT_USAGE | {"model": "m", "hologramTokens": 5})],
        [build_cline_document(COPILOT_USAGE | {"hologramTokens": 5})],
        [{"type": "turn.completed", "usage": {"input_tokens": 1, "output_tokens": 1, "hologram_tokens": 5}}],
    ],
)
def test_reader_reports_gap_for_unknown_count(write_log, rows):
    (gap,) = read_logs(write_log(rows)).gaps
    assert "hologram" in gap.subject


@pytest.mark.parametrize("first_index", range(7))
def test_concatenated_logs_lose_no_call(write_log, first_index):
    logs = [
        [build_assistant_row()],
        [build_pi_header(), build_pi_message()],
        [build_opencode_message()],
        build_gemini_rows(),
        build_qwen_rows("q########0"),
        [COPILOT_START | {"data": {"sessionId": "c"}}, build_copilot_shutdown(1, 1)],
        [build_cline_document(COPILOT_USAGE)],
    ]
    logs.insert(0, logs.pop(first_index))
    log = read_logs(write_log([row for rows in logs for row in rows]))
    assert (len(log.calls), sum_counts(log), log.problems) == (7, (1060, 1200, 120, 124), [])


@pytest.mark.parametrize(
    ("variable", "path", "client"),
    [
        ("HOME", ".pi/agent/sessions/app/s.jsonl", "pi"),
        ("PI_CODING_AGENT_DIR", "sessions/app/s.jsonl", "pi"),
        ("PI_CODING_AGENT_SESSION_DIR", "s.jsonl", "pi"),
        ("HOME", ".openclaw/agents/main/sessions/s.jsonl", "openclaw"),
        ("HOME", ".local/share/opencode/opencode-beta.db", "opencode"),
        ("XDG_DATA_HOME", "kilo/kilo.db", "kilo"),
        ("GEMINI_CLI_HOME", ".gemini/tmp/app/chats/s.jsonl", "gemini-cli"),
        ("QWEN_HOME", "projects/app/chats/s.jsonl", "qwen-code"),
        ("COPILOT_HOME", "session-store.db", "copilot"),
        ("CLINE_DIR", "data/sessions/s/s.messages.json", "cline"),
    ],
)
def test_default_directories_include_agent(write_log, tmp_path, monkeypatch, variable, path, client):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "empty")} | {variable: str(tmp_path / "root")})
    if path.endswith(".db"):
        tables = build_copilot_tables(1) if client == "copilot" else build_opencode_tables(build_opencode_message())
        write_database(tmp_path / "root" / path, **tables).close()
    else:
        rows = {
            "gemini-cli": build_gemini_rows(),
            "qwen-code": build_qwen_rows(),
            "cline": [build_cline_document(COPILOT_USAGE)],
        }
        write_log(rows.get(client, [build_pi_header(), build_pi_message()]), f"root/{path}")
    assert [call.labels.client for call in read_logs().calls] == [client]


def iter_mutations(value):
    """Yield copies of a JSON value in which one nested value is replaced by one of another type or range."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            for replacement in (None, "7", -1, 1e300, [[]], {"a": {}}, *iter_mutations(child)):
                copy = value.copy()
                copy[key] = replacement
                yield copy


@pytest.mark.parametrize(
    "rows",
    [
        [*test_claude_code.build_side_call({"input_tokens": 1}), test_claude_code.build_cost_state(1, 1)],
        [test_claude_code.build_stream_row(uncached=1), test_claude_code.build_result(1, 1, 1)],
        [test_claude_requests.build_shape("a", ["Bash"]), *test_claude_requests.build_turn(0, 0, 9)],
        [build_pi_header(), build_pi_message(cost={"total": 0.5})],
        [{"info": {"id": "ses_1", "time": {"created": NOON_MS}}, "messages": [{"info": build_opencode_message()}]}],
        build_gemini_rows()[:2],
        [*build_qwen_rows(), {"sessionId": "s", "durationMs": 1, "models": {"m": {"inputTokens": 1}}}],
        [COPILOT_START, build_copilot_event("session.usage_record", usage=COPILOT_USAGE | {"duration": 5})],
        [build_copilot_event("assistant.message", outputTokens=4), build_copilot_shutdown(1, 1)],
        [build_cline_document(COPILOT_USAGE)],
        [*sources.build_codex_rollout(build_codex_turns(1), forked_from_id="parent"), *build_exec_rows(1)],
    ],
)
def test_reader_raises_nothing_for_invalid_field(write_log, rows):
    for index, mutated_rows in enumerate(iter_mutations(rows)):
        write_log(mutated_rows, f"{index}.jsonl")
    directory, settings = write_log(rows).parent, ReadSettings(input_includes_cache=True)
    for split in create_splits(find_files([str(directory)]), settings):
        reading = read_split(split)
        calls = reading.session_facts.add_remainders(encode_calls(reading.buffer))
        reading.session_facts.find_gaps(calls, 0, NOON_MS)
        assert calls
        assert all(call.duration >= 0 and 0 <= call.time < NOON_MS for call in calls)


def test_compiled_usage_parser_equals_its_method(monkeypatch):
    monkeypatch.setattr(specialization, "WARM_UP_ROW_COUNT", 1)
    parse_usage, rng = UsageParser.parse_usage, random.Random(0)
    parse_usage.specializer.reset()
    layouts = ("input cacheRead cacheWrite output", "input_tokens cached_input_tokens output_tokens gadget_tokens")
    for _ in range(3000):
        usage = {name: rng.choice((0, 5, 70, 900)) for name in rng.choice(layouts).split()}
        usage[next(iter(usage))] += 2000
        arguments = UsageParser(), usage, get_endpoint("openai", "gpt-5"), rng.random() < 0.5, False
        assert parse_usage(*arguments) == parse_usage.__wrapped__(*arguments)
    assert parse_usage.specializer.uncovered_row_count < 2500
