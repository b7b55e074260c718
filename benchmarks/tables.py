"""`bill` and `report` on a million rows of CSV and Parquet, beside the first release and a bare Polars script."""

import heapq
import json
import random
import sys
import tempfile
import uuid
from pathlib import Path

import polars as pl

from benchmarks.harness import (
    CACHEBILL,
    SCALE,
    SEED,
    install_release,
    measure_command,
    measure_interleaved,
    print_comparison,
)

_START_TIME = 1_796_000_000
_PERIOD_SECONDS = 30 * 86400
_MODELS = {"claude-sonnet-5": 9000, "claude-opus-5": 14_000, "claude-haiku-5-5": 5000, "gpt-6-sol": 7000}
"""With the size of the static prefix that each one's conversations share."""
_TEAMS = ("search", "support", "billing", "growth", "platform", "Research, EMEA")
_COUNT_COLUMNS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
_COLUMNS = ("timestamp", "response_id", "model", "session_id", "user_id", "team", *_COUNT_COLUMNS, "latency_ms")
_POLARS_SCRIPT = f"""
import sys
import polars as pl

path, counts = sys.argv[1], {_COUNT_COLUMNS}
rows = pl.scan_parquet(path) if path.endswith(".parquet") else pl.scan_csv(path, infer_schema=False)
rows = (
    rows.with_columns(pl.col(counts).cast(pl.Int64, strict=False))
    .with_columns(pl.col("timestamp") if path.endswith(".parquet") else pl.col("timestamp").str.to_datetime("%+"))
    .filter(pl.all_horizontal(pl.col(counts) >= 0))
    .unique("response_id")
    .sort("timestamp")
    .with_columns(gap=pl.col("timestamp").diff().over("session_id"))
)
sums = rows.group_by("model", pl.col("timestamp").dt.date()).agg(pl.col(counts).sum(), pl.max("gap")).collect()
print(sums["cache_read_tokens"].sum())
"""


def generate_calls(row_count, rng):
    """Return a month of conversations of about twelve calls, with the cost that a logger would compute."""
    pending, time, rows = [], _START_TIME, []
    for _ in range(row_count):
        if pending and pending[0][0] < time:
            now, session, user, team, model, cached, is_live = heapq.heappop(pending)
        else:
            session, user = str(uuid.UUID(int=rng.getrandbits(128))), f"user-{rng.randrange(20_000)}"
            now, team, model = time, rng.choice(_TEAMS), rng.choice(list(_MODELS))
            cached, is_live, time = _MODELS[model], True, time + rng.expovariate(row_count / 12 / _PERIOD_SECONDS)
        read, size = cached if is_live else _MODELS[model], cached + rng.randint(400, 3000)
        counts = rng.randint(1, 40), read, size - read, rng.randint(50, 400)
        response_id = f"msg_{rng.getrandbits(96):024x}"
        rows.append((round(now * 1000), response_id, model, session, user, team, *counts, rng.randint(300, 9000)))
        if rng.random() > 1 / 12 and size < 90_000:
            gap_seconds = rng.uniform(310, 1500) if rng.random() < 1 / 8 else rng.uniform(3, 200)
            heapq.heappush(pending, (now + gap_seconds, session, user, team, model, size, gap_seconds < 300))
    uncached, read, write, output = map(pl.col, _COUNT_COLUMNS)
    return pl.DataFrame(rows, _COLUMNS, orient="row").with_columns(
        pl.col("timestamp").cast(pl.Datetime("ms", "UTC")),
        cost_usd=((2 * uncached + 0.2 * read + 2.5 * write + 10 * output) / 1e6).round(7),
    )


def add_faults(calls):
    """Return `calls` with one row in 100 logged twice, and with one more row in 2,000 that has a negative count."""
    invalid = calls.gather_every(2000, 7).with_columns(pl.col("response_id") + "x", output_tokens=pl.lit(-1, pl.Int64))
    return pl.concat([calls, calls.gather_every(100), invalid]).sort("timestamp", maintain_order=True)


def write_table(rows, path):
    if path.suffix == ".csv":
        rows.write_csv(path, datetime_format="%Y-%m-%dT%H:%M:%S%.3fZ")
    else:
        rows.write_parquet(path)


def write_unique_sessions(calls, copy_count, path):
    """Write `copy_count` consecutive months of `calls` as CSV, with a new session and id on each row."""
    with path.open("wb") as file:
        for index in range(copy_count):
            calls.with_columns(
                pl.col("timestamp") - pl.duration(seconds=_PERIOD_SECONDS * (copy_count - 1 - index)),
                pl.col("response_id") + str(index),
                session_id=pl.col("response_id").str.replace("msg_", f"session-{index:03}-"),
            ).write_csv(file, include_header=not index, datetime_format="%Y-%m-%dT%H:%M:%S%.3fZ")


def check_bill(run, calls, copy_count=1):
    bill = json.loads(run.stdout)
    assert bill["calls"]["priced"] == copy_count * calls.height
    assert bill["tokens"]["read"] == copy_count * calls["cache_read_tokens"].sum()


def measure_release(arguments):
    return measure_command([install_release(), *arguments], {"PYTHONPATH": ""}, repeats=0)


def main():
    calls = generate_calls(round(1e6 * SCALE), random.Random(SEED))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for path in (directory / "usage.csv", directory / "usage.parquet"):
            write_table(add_faults(calls), path)
            title, arguments = f"bill, {calls.height:,} rows of {path.suffix[1:]}", ("bill", path, "--format", "json")
            runs = measure_interleaved(
                {"ours": [CACHEBILL, *arguments], "script": [sys.executable, "-c", _POLARS_SCRIPT, path]}
            )
            check_bill(runs["ours"], calls)
            assert int(runs["script"].stdout) == calls["cache_read_tokens"].sum()
            print_comparison(title, runs["ours"], "a Polars script", runs["script"])
            print_comparison(title, runs["ours"], "042be86", measure_release(arguments))

        arguments = ("report", directory / "usage.csv", "--format", "json")
        run = measure_command([CACHEBILL, *arguments], repeats=1)
        check_bill(run, calls)
        print_comparison("report, the same CSV", run, "042be86", measure_release(arguments))

        for path in (directory / "export.csv", directory / "export.parquet"):
            export = measure_command([CACHEBILL, "export", directory / "usage.parquet", "--out", path], repeats=0)
            run = measure_command([CACHEBILL, "bill", path, "--format", "json"], repeats=1)
            check_bill(run, calls)
            print(f"export to {path.suffix[1:]}: {export.seconds:.1f} s; its bill: {run.seconds:.2f} s", flush=True)

        write_unique_sessions(calls, 10, path := directory / "sessions.csv")
        run = measure_command([CACHEBILL, "bill", path, "--format", "json"], repeats=0)
        check_bill(run, calls, 10)
        print(f"bill, {10 * calls.height:,} rows with a session each: {run.seconds:.1f} s, {run.peak_mb:,.0f} MB")


if __name__ == "__main__":
    main()
