"""One long conversation whose prompt changes near its start: time, memory and the recording's size, by turn count."""

import json
import tempfile
from pathlib import Path

from benchmarks.bodies import FAULT_CAUSES, Shape, generate_rows, record_rows, write_rows
from benchmarks.harness import CACHEBILL, SCALE, SEED, measure_command


def measure_growth(directory, fault, turn_counts, commands):
    first_seconds = {}
    for turn_count in turn_counts:
        shape = Shape(round(turn_count * SCALE), 10, fault=fault)
        paths = {"recording": record_rows(directory / f"{fault}-{turn_count}.jsonl", generate_rows(shape, SEED))}
        if len(commands) > 1:
            paths["bodies"] = write_rows(directory / "bodies.jsonl", generate_rows(shape, SEED))
        for name, path in paths.items():
            runs = {
                command: measure_command([CACHEBILL, command, path, "--format", "json"], repeats=0)
                for command in (commands if name == "recording" else ["explain"])
            }
            causes = [finding["cause"] for finding in json.loads(runs["explain"].stdout)["findings"]]
            assert FAULT_CAUSES[fault] in causes, causes
            growth = {
                command: run.seconds / first_seconds.setdefault((name, command), run.seconds)
                for command, run in runs.items()
            }
            results = "; ".join(
                f"{command} {run.seconds:.2f} s ({growth[command]:.1f}x), {run.peak_mb:.0f} MB"
                for command, run in runs.items()
            )
            print(f"{fault}, {shape.turn_count} turns, {name} of {path.stat().st_size / 1e6:.2f} MB: {results}")


def main():
    with tempfile.TemporaryDirectory() as directory:
        measure_growth(Path(directory), "clock", (500, 2000), ["explain", "report", "optimize", "simulate"])
        for fault in [fault for fault in FAULT_CAUSES if fault != "clock"]:
            measure_growth(Path(directory), fault, (250, 1000), ["explain"])


if __name__ == "__main__":
    main()
