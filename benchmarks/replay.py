"""`simulate`: a block-hash trace compared with kvcache-simulator, and request bodies at two sizes."""

import json
import random
import tempfile
from itertools import count, islice, pairwise
from pathlib import Path

from benchmarks.bodies import write_rows
from benchmarks.harness import (
    CACHEBILL,
    SCALE,
    SEED,
    install_python_peer,
    measure_command,
    measure_interleaved,
    print_comparison,
)
from tests import fault_injection

_BLOCK_TOKENS = 512


def generate_trace(request_count, rng):
    """Yield the rows of conversations that share their first block, each with its count of repeated blocks."""
    hash_ids, open_prompts = count(1), []
    for index in range(request_count):
        prefix = (
            open_prompts.pop(rng.randrange(len(open_prompts))) if len(open_prompts) > 200 * rng.random() + 50 else [0]
        )
        hashes = [*prefix, *islice(hash_ids, 1 + int(rng.expovariate(1 / 11)))]
        if rng.random() < 0.62 and len(hashes) < 200:
            open_prompts.append(hashes)
        row = {
            "timestamp": 300 * index,
            "input_length": _BLOCK_TOKENS * len(hashes),
            "output_length": 300,
            "hash_ids": hashes,
        }
        yield row, len(prefix) * bool(index)


def benchmark_trace(directory):
    rows, repeated_counts = zip(*generate_trace(round(100_000 * SCALE), random.Random(SEED)), strict=True)
    path = write_rows(directory / "trace.jsonl", rows)
    peer = [
        install_python_peer("kvcache-simulator==0.1.3") / "kvcache-simulator",
        "run",
        "--trace",
        path,
        "--no-progress",
    ]
    peer += ["--model", "deepseek-v3", "--block-size", _BLOCK_TOKENS]
    commands = {
        "cachebill": [CACHEBILL, "simulate", path, "--format", "json"],
        "sweep": peer,
        "one cache": [*peer, "--policies", "lru", "--budgets-gib", "1024"],
    }
    cachebill_run, sweep, one_cache = measure_interleaved(commands).values()
    assert json.loads(cachebill_run.stdout)["tokens"]["read"] == _BLOCK_TOKENS * sum(repeated_counts)
    title = f"simulate, trace of {len(rows):,} requests"
    print_comparison(title, cachebill_run, "kvcache-simulator", sweep)
    print_comparison(title, cachebill_run, "kvcache-simulator, one policy and size", one_cache)


def benchmark_bodies(directory):
    """The bytes of a conversation grow with the square of its turns."""
    for turn_count in (300, 950):
        app = fault_injection.App(random.Random(SEED), "anthropic")
        path = write_rows(
            directory / "long.jsonl",
            app.generate_conversation(fault_injection.START_TIME, turn_count, words=round(170 * SCALE)),
        )
        cachebill_run = measure_command([CACHEBILL, "simulate", path, "--calls", "--format", "json"], repeats=1)
        calls = json.loads(cachebill_run.stdout)["per_call"]
        assert all(call["read"] == previous["read"] + previous["write"] for previous, call in pairwise(calls))
        size_mb = path.stat().st_size / 1e6
        print(f"simulate, {size_mb:,.0f} MB of bodies: {cachebill_run.seconds:.2f} s, {cachebill_run.peak_mb:.0f} MB")


def main():
    with tempfile.TemporaryDirectory() as directory:
        benchmark_trace(Path(directory))
        benchmark_bodies(Path(directory))


if __name__ == "__main__":
    main()
