"""`bill` and `report` beside ccusage and tokenbill, on Claude Code transcripts: a first run, and a repeated one."""

import json
import tempfile
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from benchmarks.harness import (
    CACHEBILL,
    REPOSITORY,
    SCALE,
    SEED,
    Measurement,
    install_npm_peer,
    install_python_peer,
    measure_command,
    measure_interleaved,
    print_comparison,
)
from benchmarks.transcripts import ExpectedTotals, copy_transcripts, write_transcripts

REAL_TRANSCRIPTS = REPOSITORY.parent / "shared" / "data" / "logs" / "claude-code"
REAL_CALL_COUNT, REAL_USD = 197, Decimal("2.81752335")
APPEND_AND_RUN = 'cat "$1" >> "$2"; export XDG_CACHE_HOME="$3"; shift 3; exec "$@"'


def compare_with_ccusage(
    home: Path, expected: ExpectedTotals, logs: str, names: tuple[str, ...] = ("bill",)
) -> dict[str, Measurement]:
    """Print and return the times of the commands `names`, and of ccusage's native program without npm's launcher.

    A first run has an empty home directory, and writes the index. A repeated run has the index of the run before it,
    after which rows were appended to the largest file. They are the same rows each time, so they are billed once.
    """
    (program,) = install_npm_peer("ccusage@20.0.24").glob("@ccusage/*/bin/ccusage*")
    program.chmod(0o755)
    added = write_transcripts(home / "added", 1e-6, SEED + 1)
    (added_path,) = (home / "added").rglob("*.jsonl")
    projects = home / "projects"
    growing_path = max(projects.rglob("*.jsonl"), key=lambda path: path.stat().st_size)
    commands = {}
    for name in names:
        command = [CACHEBILL, name, projects, "--format", "json", *["--by", "day"] * (name == "bill")]
        repeated = ["sh", "-c", APPEND_AND_RUN, "sh", added_path, growing_path, home / "cache", *command]
        commands |= {f"{name}, repeated": repeated, f"{name}, first run": command}
    commands["ccusage"] = [program, "claude", "daily", "--offline", "--json"]
    runs = measure_interleaved(
        commands, {"CLAUDE_CONFIG_DIR": str(home), "XDG_CACHE_HOME": "", "CACHEBILL_NO_INDEX": ""}
    )
    ccusage = runs.pop("ccusage")
    for name in names:
        # Memory was sampled in the run that filled the index, so it is sampled again.
        last_run = measure_command(commands[f"{name}, repeated"], repeats=0)
        runs[f"{name}, repeated"] = replace(last_run, seconds=runs[f"{name}, repeated"].seconds)
    for title, run in sorted(runs.items()):
        result = json.loads(run.stdout)
        totals = result["calls"]["priced"], Decimal(result["cost"]["total"])
        assert totals == (expected.calls + added.calls, expected.usd + added.usd), title
        print_comparison(f"{title}, {logs}, {totals[0]:,} calls", run, "ccusage", ccusage)
    if (read_count := json.loads(ccusage.stdout)["totals"]["cacheReadTokens"]) != result["tokens"]["read"]:
        print(f"ccusage counts {read_count:,} tokens read, where there are {result['tokens']['read']:,}.")
    return runs


def benchmark_real_copies(home: Path) -> None:
    if not REAL_TRANSCRIPTS.is_dir():
        print("Copies of real transcripts: skipped, the public data is not in ../shared/data.")
        return
    copy_count = copy_transcripts(REAL_TRANSCRIPTS, home, 500 * SCALE)
    expected = ExpectedTotals(copy_count * REAL_CALL_COUNT, copy_count * REAL_USD)
    compare_with_ccusage(home, expected, f"{500 * SCALE:,.0f} MB of copies of real transcripts")


def benchmark_report(home: Path) -> None:
    expected, logs = write_transcripts(home, 500 * SCALE, SEED), f"{500 * SCALE:,.0f} MB in many files"
    runs = compare_with_ccusage(home, expected, logs, ("bill", "report"))
    tokenbill = install_python_peer("tokenbill==0.2.0") / "tokenbill"
    scan = measure_command([tokenbill, "scan", "--claude-dir", home / "projects", "--jobs", 2], repeats=0)
    print_comparison(f"report, first run, {logs}", runs["report, first run"], "tokenbill", scan)


def benchmark_one_file(home: Path) -> None:
    expected = write_transcripts(home, 2000 * SCALE, SEED, one_file=True)
    compare_with_ccusage(home, expected, f"{2000 * SCALE:,.0f} MB in one file")


def benchmark_many_files(home: Path) -> None:
    compare_with_ccusage(home, write_transcripts(home, 2000 * SCALE, SEED), f"{2000 * SCALE:,.0f} MB in many files")


def benchmark_long_tool_output(home: Path) -> None:
    expected = write_transcripts(home, 2000 * SCALE, SEED, result_bytes=12_000)
    compare_with_ccusage(home, expected, f"{2000 * SCALE:,.0f} MB with five times the tool output for each call")


def main() -> None:
    benchmarks = benchmark_many_files, benchmark_long_tool_output, benchmark_real_copies, benchmark_one_file
    for benchmark in (*benchmarks, benchmark_report):
        with tempfile.TemporaryDirectory() as directory:
            benchmark(Path(directory))


if __name__ == "__main__":
    main()
