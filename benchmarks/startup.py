"""Each command on a small input, as a whole process."""

import json
import tempfile
from pathlib import Path

from benchmarks.bodies import write_rows
from benchmarks.harness import CACHEBILL, SEED, measure_command
from tests import fault_injection


def main():
    with tempfile.TemporaryDirectory() as directory:
        rows = fault_injection.add_usage(fault_injection.generate_traffic(SEED, ["clock"])[0])
        log, request = write_rows(Path(directory, "calls.jsonl"), rows), Path(directory, "request.json")
        request.write_text(json.dumps(rows[0]["request"]))
        workload = ("--prefix", "12k", "--input", "200", "--output", "400", "--per-day", "500")
        commands = {
            "--help": ("--help",),
            **{name: (name, log) for name in ("bill", "report", "simulate", "explain", "optimize", "check")},
            "report --demo": ("report", "--demo"),
            "report --html": ("report", log, "--html", Path(directory, "report.html")),
            "export": ("export", log, "--out", Path(directory, "calls.parquet")),
            "compare": ("compare", log, log),
            "estimate": ("estimate", "--model", "gpt-5.6-terra", *workload),
            "models": ("models",),
            "models --all": ("models", "--all"),
            "count": ("count", request, "--model", "gpt-5.6-terra"),
        }
        print(f"A log of {len(rows)} calls with bodies, {log.stat().st_size / 1e6:.1f} MB:")
        for name, arguments in commands.items():
            seconds = measure_command(
                [CACHEBILL, *arguments], repeats=5, exit_codes=(0, 1) if name == "check" else (0,)
            ).seconds
            print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
