"""The CPU time of alerts, metrics, exports, timelines, reconciliation and uploads at two sizes, beside `report`."""

import random
import re
import resource
import subprocess
import tempfile
from datetime import timedelta
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import polars as pl

from benchmarks.harness import CACHEBILL, SCALE, SEED, measure_command
from benchmarks.tables import generate_calls, write_table

_ROW_COUNTS = (round(100_000 * SCALE), round(400_000 * SCALE))


def write_inputs(calls, directory):
    """Return the arguments of each command by title, after writing the files that they read."""
    log, last_day, daily = (directory / f"{name}.csv" for name in ("calls", "last-day", "daily"))
    since = calls["timestamp"].max() - timedelta(days=1)
    write_table(calls, log)
    write_table(calls.filter(pl.col("timestamp") >= since), last_day)
    sums = calls.group_by("model", date=pl.col("timestamp").dt.date()).agg(pl.sum("^.*_tokens$"), requests=pl.len())
    sums.rename({"input_tokens": "uncached_input_tokens"}).write_csv(daily)
    parquet, json_lines = directory / "export.parquet", directory / "export.jsonl"
    return {
        "report": ("report", log),
        "report --by team --format prometheus": ("report", log, "--by", "team", "--format", "prometheus"),
        "report --by user --format prometheus": ("report", log, "--by", "user", "--format", "prometheus"),
        "check --baseline": ("check", log, "--since", since.isoformat(), "--by", "team", "--max-hit-rate-drop", "20%"),
        "explain --session": ("explain", log, "--session", calls["session_id"][calls.height // 2]),
        "bill --reconcile": ("bill", log, "--reconcile", daily),
        "export to Parquet": ("export", log, "--out", parquet),
        "export --append of a day, to Parquet": ("export", last_day, "--out", parquet, "--append"),
        "export to JSON Lines": ("export", log, "--out", json_lines),
        "export --append of a day, to JSON Lines": ("export", last_day, "--out", json_lines, "--append"),
    }


def upload_log(log):
    """Post `log` to the Report page of a new server."""
    command = [CACHEBILL, "serve", "--port", "0", "--no-browser"]
    part = b'--boundary\r\nContent-Disposition: form-data; name="files"; filename="calls.csv"\r\n\r\n'
    body = part + log.read_bytes() + b"\r\n--boundary--\r\n"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            [address] = re.findall(r"http://[\d.:]+", process.stdout.readline())
            request = Request(f"{address}/report", body, {"Content-Type": "multipart/form-data; boundary=boundary"})
            assert b" calls cost " in build_opener(ProxyHandler({})).open(request).read()
        finally:
            process.terminate()


def run_command(arguments):
    measure_command([CACHEBILL, *arguments], {"CACHEBILL_NO_INDEX": "1"}, repeats=0, exit_codes=(0, 1))


def measure_cpu_seconds(function, argument):
    """Return the user and system time of the processes that `function` runs."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    function(argument)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


def main():
    timings = {}
    for row_count in _ROW_COUNTS:
        with tempfile.TemporaryDirectory() as name:
            commands = write_inputs(generate_calls(row_count, random.Random(SEED)), Path(name))
            runs = {title: (run_command, arguments) for title, arguments in commands.items()}
            for title, run in (runs | {"upload to serve": (upload_log, commands["report"][1])}).items():
                timings.setdefault(title, []).append(measure_cpu_seconds(*run))
    print(f"CPU time on {_ROW_COUNTS[0]:,} and {_ROW_COUNTS[1]:,} rows of CSV:")
    for title, (small, large) in timings.items():
        print(f"{title}: {small:.1f} s and {large:.1f} s; {large / timings['report'][1]:.1f} times report")


if __name__ == "__main__":
    main()
