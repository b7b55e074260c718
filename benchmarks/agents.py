"""The speed of `bill` on a large log of each coding agent, beside ccusage's. Name some agents to time only those."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import CACHEBILL, SCALE, SEED, install_npm_peer

CALL_COUNT = 50_000
SESSION_CALL_COUNT = 200
START_TIME_MS = 1_796_126_400_000
TEXT = "The function returns early when the list is empty, so the loop never runs. " * 27


class Turn(NamedTuple):
    id: str
    time_ms: int
    uncached: int
    read: int
    output: int

    @property
    def timestamp(self) -> str:
        return datetime.fromtimestamp(self.time_ms / 1000, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


type Sessions = dict[str, tuple[Turn, ...]]


def write_rows(path: Path, rows: Iterable[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def write_table(path: Path, table: str, records: list[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"CREATE TABLE {table} ({', '.join(records[0])})")
        connection.executemany(f"INSERT INTO {table} VALUES (:{', :'.join(records[0])})", records)


def write_codex(home: Path, sessions: Sessions) -> None:
    for session, turns in sessions.items():
        total = Counter[str]()
        rows = [
            {"timestamp": turns[0].timestamp, "type": "session_meta", "payload": {"id": session, "cwd": "/app"}},
            {"timestamp": turns[0].timestamp, "type": "turn_context", "payload": {"model": "gpt-5"}},
        ]
        for turn in turns:
            usage = {"input_tokens": turn.uncached + turn.read, "cached_input_tokens": turn.read}
            usage |= {"output_tokens": turn.output, "reasoning_output_tokens": turn.output // 2}
            total.update(usage := usage | {"total_tokens": turn.uncached + turn.read + turn.output})
            info = {"total_token_usage": dict(total), "last_token_usage": usage, "model_context_window": 272_000}
            payloads = (
                ("response_item", {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": turn.id}),
                ("response_item", {"type": "function_call_output", "call_id": turn.id, "output": TEXT}),
                ("event_msg", {"type": "token_count", "info": info}),
            )
            rows += [{"timestamp": turn.timestamp, "type": kind, "payload": payload} for kind, payload in payloads]
        write_rows(home / f".codex/sessions/2026/12/01/rollout-{session}.jsonl", rows)


def write_pi(home: Path, sessions: Sessions) -> None:
    for session, turns in sessions.items():
        rows = [{"type": "session", "version": 3, "id": session, "timestamp": turns[0].timestamp, "cwd": "/app"}]
        for turn in turns:
            usage = {"input": turn.uncached, "output": turn.output, "cacheRead": turn.read, "cacheWrite": 0}
            message = {
                "role": "assistant",
                "provider": "openai",
                "model": "gpt-4.1",
                "usage": usage,
                "stopReason": "stop",
            }
            entry = {"type": "message", "id": turn.id, "timestamp": turn.timestamp}
            rows.append(entry | {"message": {"role": "user", "content": TEXT}})
            rows.append(entry | {"message": message | {"timestamp": turn.time_ms}})
        write_rows(home / f".pi/agent/sessions/app/{session}.jsonl", rows)


def write_opencode(home: Path, sessions: Sessions) -> None:
    records = []
    for session, turns in sessions.items():
        for turn in turns:
            tokens = {"input": turn.uncached, "output": turn.output, "cache": {"read": turn.read, "write": 0}}
            data = {"role": "assistant", "providerID": "openai", "modelID": "gpt-4.1", "tokens": tokens}
            data |= {"time": {"created": turn.time_ms}, "path": {"cwd": "/app"}}
            records.append(
                {"id": turn.id, "session_id": session, "time_created": turn.time_ms, "data": json.dumps(data)}
            )
    write_table(home / ".local/share/opencode/opencode.db", "message", records)


def write_gemini(home: Path, sessions: Sessions) -> None:
    for session, turns in sessions.items():
        rows: list[dict] = [{"sessionId": session, "projectHash": "app", "kind": "main"}]
        for turn in turns:
            tokens = {"input": turn.uncached + turn.read, "cached": turn.read, "output": turn.output}
            message = {"id": turn.id, "timestamp": turn.timestamp, "type": "gemini", "model": "gemini-2.5-flash"}
            message |= {"tokens": tokens}
            rows += [message, {"$set": {"lastUpdated": turn.timestamp}}, message | {"toolCalls": [{"result": TEXT}]}]
        write_rows(home / f".gemini/tmp/app/chats/session-{session}.jsonl", rows)


def write_qwen(home: Path, sessions: Sessions) -> None:
    for session, turns in sessions.items():
        rows = []
        for turn in turns:
            row = {"uuid": turn.id, "sessionId": session, "timestamp": turn.timestamp, "cwd": "/app"}
            usage = {"promptTokenCount": turn.uncached + turn.read, "cachedContentTokenCount": turn.read}
            usage |= {"candidatesTokenCount": turn.output}
            rows.append(row | {"type": "user", "message": {"parts": [{"text": TEXT}]}})
            rows.append(row | {"type": "assistant", "model": "gpt-4.1", "usageMetadata": usage})
        write_rows(home / f".qwen/projects/app/chats/{session}.jsonl", rows)


def write_copilot(home: Path, sessions: Sessions) -> None:
    records = [
        {"session_id": session, "model": "gpt-5-mini", "created_at": turn.timestamp, "output_tokens": turn.output}
        | {"input_tokens": turn.uncached + turn.read, "cache_read_tokens": turn.read}
        for session, turns in sessions.items()
        for turn in turns
    ]
    write_table(home / ".copilot/session-store.db", "assistant_usage_events", records)


def write_cline(home: Path, sessions: Sessions) -> None:
    for session, turns in sessions.items():
        messages = [
            {"id": turn.id, "role": "assistant", "ts": turn.time_ms, "content": [{"type": "text", "text": TEXT}]}
            | {"modelInfo": {"id": "gpt-4.1", "provider": "openai"}}
            | {
                "metrics": {
                    "inputTokens": turn.uncached + turn.read,
                    "cacheReadTokens": turn.read,
                    "outputTokens": turn.output,
                }
            }
            for turn in turns
        ]
        document = {"version": 1, "updated_at": turns[-1].timestamp, "sessionId": session, "messages": messages}
        write_rows(home / f".cline/data/sessions/{session}/{session}.messages.json", [document])


WRITERS = {
    "codex": write_codex,
    "pi": write_pi,
    "opencode": write_opencode,
    "gemini": write_gemini,
    "qwen": write_qwen,
    "copilot": write_copilot,
    "cline": write_cline,
}
READ_BY_CCUSAGE = ("codex", "pi", "opencode", "gemini", "qwen")


def time_command(command: list[object], home: str) -> tuple[float, dict]:
    """Return the best wall time of three runs of `command`, and its JSON output."""
    times, environment = [], {"HOME": home, "PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    for _ in range(3):
        start_time = time.perf_counter()
        process = subprocess.run(list(map(str, command)), env=environment, capture_output=True, check=True)
        times.append(time.perf_counter() - start_time)
    return min(times), json.loads(process.stdout)


def main() -> None:
    rng = random.Random(SEED)
    turns = [
        Turn(
            f"msg_{index}",
            START_TIME_MS + 5000 * index,
            rng.randrange(1, 900),
            rng.randrange(60_000),
            rng.randrange(1, 900),
        )
        for index in range(int(SCALE * CALL_COUNT))
    ]
    sessions = {f"ses_{index}": batch for index, batch in enumerate(batched(turns, SESSION_CALL_COUNT, strict=False))}
    expected = {name: sum(getattr(turn, name) for turn in turns) for name in ("uncached", "read", "output")}
    for agent in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as home:
            WRITERS[agent](Path(home), sessions)
            size_mb = sum(path.stat().st_size for path in Path(home).rglob("*") if path.is_file()) / 1e6
            seconds, result = time_command([CACHEBILL, "bill", "--format", "json", "--no-index"], home)
            repeated_seconds, repeated_result = time_command([CACHEBILL, "bill", "--format", "json"], home)
            assert repeated_result == result
            if {name: result["tokens"][name] for name in expected} != expected:
                raise SystemExit(f"{agent}: counted {result['tokens']}, expected {expected} (seed {SEED})")
            line = f"{agent}, {len(turns):,} calls in {size_mb:.0f} MB: {seconds:.2f} s"
            line += f", or {repeated_seconds:.2f} s from the index"
            if agent in READ_BY_CCUSAGE:
                ccusage = install_npm_peer("ccusage@20.0.24") / ".bin/ccusage"
                seconds, result = time_command([ccusage, agent, "daily", "--offline", "--json"], home)
                ratio = result["totals"]["totalTokens"] / sum(expected.values())
                line += f"; ccusage {seconds:.2f} s, and {ratio:.2f} times the tokens"
        print(line, flush=True)


if __name__ == "__main__":
    main()
