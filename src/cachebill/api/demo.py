"""Two weeks of synthetic traffic from four programs, each with a common fault.

The requests are read like any log's. Their usage is then what the replay predicts, since no provider ever saw them.
"""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace
lazy import polars as pl

from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset, load_dataset, open_dataset
from cachebill.api.partition import Partitioner
from cachebill.core.problems import CachebillError
from cachebill.logs.reading import Paths
from cachebill.rates.catalog import load_catalog
lazy from cachebill.billing.rating import assign_rates
lazy from cachebill.replay.linking import link_conversations
lazy from cachebill.replay.scenario import replay_as_sent

type Row = dict[str, Any]

DEMO_NOTICE = "This traffic is synthetic, to show what a report looks like."
_FILE_NAME = "demo.jsonl"
_SEED, _DAY_COUNT, _BAD_RELEASE_DAY = 7, 14, 9
_START_TIME = datetime(2026, 12, 7, tzinfo=UTC).timestamp()
_HOUR_SECONDS = 3600
_MARKER = {"cache_control": {"type": "ephemeral"}}
_WORDS = "order refund policy customer check before after invoice price address return window team answer record status"


def open_dataset_or_demo(
    paths: Paths, partition: Partitioner, demo: bool, options: DatasetOptions
) -> AbstractContextManager[PartitionedDataset]:
    """Return the context of `open_dataset`, or with `demo` one of synthetic calls."""
    if demo:
        return nullcontext(PartitionedDataset.from_dataset(_generate_dataset(paths, options)))
    return open_dataset(paths, partition, **options)


def _generate_dataset(paths: Paths, options: DatasetOptions) -> Dataset:
    if paths:
        raise CachebillError("--demo invents its own traffic: give it or logs, not both")
    generator = _TrafficGenerator()
    rows = (row for day in range(_DAY_COUNT) for row in generator.generate_day(day))
    requests = load_dataset(sorted(rows, key=lambda row: row["timestamp"]), **(options | {"where": ()}))
    predicted_usage = replay_as_sent(link_conversations(assign_rates(requests.calls, load_catalog()))).predicted_usage
    calls = requests.log.calls.with_columns(
        *predicted_usage.select("uncached", "read", "write_short", "write_long", "has_usage"),
        output=pl.Series([generator.random.randint(150, 500) for _ in range(len(requests.calls))]),
        file=pl.lit(_FILE_NAME, pl.Categorical),
    )
    log = replace(
        requests.log, calls=calls, files={_FILE_NAME: "exchange"}, notices=[DEMO_NOTICE], calls_with_context=None
    )
    return Dataset.from_log(log, requests.calls.catalog, options.get("where", ()))


class _TrafficGenerator:
    def __init__(self) -> None:
        self.random = random.Random(_SEED)
        self._sentences = [" ".join(self.random.choices(_WORDS.split(), k=9)).capitalize() + "." for _ in range(500)]
        self._handbook, self._guide, self._brief, self._rubric = map(self._generate_text, (4500, 6000, 2500, 5000))
        self._tools = [
            (name, self._generate_text(400)) for name in ("search", "fetch", "summarise", "cite", "save_note")
        ]

    def generate_day(self, day: int) -> Iterator[Row]:
        midnight = _START_TIME + day * 24 * _HOUR_SECONDS
        for number in range(2):
            yield from self._generate_support_chat(
                midnight + 10 * _HOUR_SECONDS + 100 * number, f"support-{day}-{number}", day
            )
        if day % 2:
            yield from self._generate_coding_session(midnight + 14 * _HOUR_SECONDS, f"coding-{day}")
        if day % 3 == 1:
            yield from self._generate_research_run(midnight + 16 * _HOUR_SECONDS, f"research-{day}")
        if day % 5 == 0:
            yield from self._generate_grading_job(midnight + 2 * _HOUR_SECONDS)

    def _generate_support_chat(self, time: float, session: str, day: int) -> Iterator[Row]:
        """Yield a chat that is healthy until a release puts a timestamp above its handbook."""
        has_timestamp, messages = day >= _BAD_RELEASE_DAY, list[Row]()
        for _ in range(3):
            timestamp_text = (
                f" The time is {datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}." if has_timestamp else ""
            )
            messages.append(self._build_message("user", 60))
            request = _build_claude_request(
                "claude-sonnet-5", f"You are a support assistant.{timestamp_text}\n{self._handbook}", messages
            )
            yield _build_row(
                time, "anthropic", request, session, app="support", release="r42" if has_timestamp else "r41"
            )
            messages.append(self._build_message("assistant", 150))
            time += self.random.uniform(20, 90)

    def _generate_coding_session(self, time: float, session: str) -> Iterator[Row]:
        """Yield a session in which some gaps exceed five minutes."""
        messages: list[Row] = []
        for turn in range(8):
            messages.append(self._build_message("user", 600))
            yield _build_row(
                time, "anthropic", _build_claude_request("claude-opus-5", self._guide, messages), session, app="coding"
            )
            messages.append(self._build_message("assistant", 200))
            time += self.random.uniform(400, 1500) if turn % 4 == 2 else self.random.uniform(10, 120)

    def _generate_research_run(self, time: float, session: str) -> Iterator[Row]:
        """Yield a run that builds its tool list from a set, whose order differs from worker to worker."""
        items = [{"role": "developer", "content": self._brief}]
        for _ in range(5):
            items.append({"role": "user", "content": self._generate_text(500)})
            order = self.random.sample(self._tools, len(self._tools)) if self.random.random() < 0.5 else self._tools
            tools = [{"type": "function", "name": name, "description": text} for name, text in order]
            yield _build_row(
                time, "openai", {"model": "gpt-6-sol", "tools": tools, "input": items[:]}, session, app="research"
            )
            items.append({"role": "assistant", "content": self._generate_text(200)})
            time += self.random.uniform(10, 60)

    def _generate_grading_job(self, time: float) -> Iterator[Row]:
        """Yield a nightly job that sends parallel calls to a cold cache."""
        for number in range(6):
            request = _build_claude_request("claude-opus-5", self._rubric, [self._build_message("user", 80)])
            yield _build_row(time + number / 20, "anthropic", request, "", app="grading")

    def _build_message(self, role: str, tokens: int) -> Row:
        return {"role": role, "content": self._generate_text(tokens)}

    def _generate_text(self, tokens: int) -> str:
        return " ".join(self.random.choices(self._sentences, k=tokens // 10))


def _build_claude_request(model: str, system: str, messages: list[Row]) -> Row:
    system_blocks = [{"type": "text", "text": system, **_MARKER}]
    return {"model": model, "max_tokens": 1024, "system": system_blocks, "messages": messages[:], **_MARKER}


def _build_row(time: float, provider: str, request: Row, session: str, **tags: str) -> Row:
    return {
        "timestamp": time,
        "provider": provider,
        "request": request,
        "session": session,
        "duration": 4,
        "tags": tags,
    }
