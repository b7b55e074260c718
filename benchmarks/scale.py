"""`report` on usage rows: a million beside the first release, and each shape at two sizes.

`python -m benchmarks.scale --ten-million` instead measures ten million rows that each have their own session.
"""

import csv
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import CACHEBILL, SCALE, SEED, install_release, measure_command, print_comparison
from benchmarks.usage_shapes import (
    SHAPES,
    UsageRow,
    generate_conversations,
    generate_single_calls,
    generate_single_misses,
)

_GROWTH_ROW_COUNTS = 20_000, 200_000
_TEN_MILLION_SHAPES = {
    "three models": ("sessions.csv", generate_single_calls),
    "one model, a miss on every tenth row": ("sessions.jsonl", partial(generate_single_misses, interval=10)),
    "one model, a miss on every row": ("sessions.csv", generate_single_misses),
}
_EXCHANGE_LINE = (
    '{"timestamp":%.3f,"provider":"anthropic","session":"%s","response":{"id":"msg_%d","model":"%s","usage":{'
    '"input_tokens":%d,"cache_read_input_tokens":%d,"cache_creation_input_tokens":%d,"output_tokens":%d}}}\n'
)


def write_rows(path, rows):
    """Return the count of `rows` and the tokens that they read, written to `path` as CSV or as an exchange log."""
    row_count = read_tokens = 0
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        if is_csv := path.suffix == ".csv":
            writer.writerow(("id", *UsageRow._fields))
        for row_count, row in enumerate(rows, 1):
            if is_csv:
                writer.writerow((f"msg_{row_count}", *row))
            else:
                file.write(_EXCHANGE_LINE % (row.timestamp, row.session, row_count, row.model, *row[3:7]))
            read_tokens += row.cache_read_input_tokens
    return row_count, read_tokens


def write_usage(path, row_count, rng):
    """Return the tokens read in a month of conversations, written to `path`."""
    return write_rows(path, generate_conversations(row_count, rng))[1]


def measure_report(command, path, expected_totals, repeats=0):
    # The release must not import this checkout.
    env = {} if command == CACHEBILL else {"PYTHONPATH": ""}
    run = measure_command([command, "report", path, "--format", "json"], env, repeats)
    result = json.loads(run.stdout)
    assert (result["calls"]["priced"], result["tokens"]["read"]) == expected_totals
    return run


def compare_with_release(directory):
    for name in ("usage.csv", "usage.jsonl"):
        path = directory / name
        totals = write_rows(path, generate_conversations(round(1e6 * SCALE), random.Random(SEED)))
        run, release = measure_report(CACHEBILL, path, totals, 1), measure_report(install_release(), path, totals)
        assert json.loads(run.stdout)["fixes"]
        print_comparison(f"report, {totals[0]:,} rows in {name}", run, "the first release", release)


def measure_growth(directory):
    """Print the ratios between the two sizes. They include the fixed costs, so linear growth gives less than 10."""
    path, row_counts = directory / "shape.csv", [round(row_count * SCALE) for row_count in _GROWTH_ROW_COUNTS]
    print(f"report, {row_counts[0]:,} and {row_counts[1]:,} rows:")
    for name, generate_rows in SHAPES.items():
        small, large = (
            measure_report(CACHEBILL, path, write_rows(path, generate_rows(row_count, random.Random(SEED))))
            for row_count in row_counts
        )
        seconds = f"{small.seconds:.1f} and {large.seconds:.1f} s ({large.seconds / small.seconds:.1f}x)"
        print(f"  {name}: {seconds}, {small.peak_mb:.0f} and {large.peak_mb:.0f} MB", flush=True)


def measure_ten_million(directory):
    for name, (file_name, generate_rows) in _TEN_MILLION_SHAPES.items():
        path = directory / file_name
        totals = write_rows(path, generate_rows(round(1e7 * SCALE), random.Random(SEED)))
        run = measure_report(CACHEBILL, path, totals)
        figures = f"{run.seconds:.1f} s, {run.peak_mb:,.0f} MB"
        print(f"report, {totals[0]:,} rows with a new session on each, {name}: {figures}", flush=True)
        path.unlink()


def main():
    steps = [measure_ten_million] if "--ten-million" in sys.argv else [compare_with_release, measure_growth]
    with tempfile.TemporaryDirectory() as directory:
        for step in steps:
            step(Path(directory))


if __name__ == "__main__":
    main()
