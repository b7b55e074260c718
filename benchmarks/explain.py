"""`explain`: how many injected faults it reports, and its speed on 100 MB of bodies beside promptcachelint."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import cachebill
from benchmarks.bodies import FAULT_CAUSES, Shape, generate_rows, write_rows
from benchmarks.harness import CACHEBILL, SCALE, SEED, install_python_peer, measure_command, print_comparison
from tests import fault_injection

_MIN_RATIO = 15
_SHAPES = {
    "one conversation": Shape(300, 170, has_responses=False),
    "one conversation with a clock": Shape(300, 170, fault="clock", has_responses=False),
    "tool calls, responses and escaped text": Shape(300, 160, has_tool_calls=True, prefix="“Déjà vu” "),
    "Chat, 50 conversations": Shape(40, 130, conversation_count=50, api="chat"),
    "Responses, 120 tools": Shape(10, 60, conversation_count=115, api="responses", tool_count=120),
    "1,550 short conversations": Shape(4, 100, conversation_count=1550),
}
"""Each is about 100 MB."""


def measure_accuracy(directory):
    reported, false_positive_count, log_count = [], 0, max(10, round(300 * SCALE))
    for number in range(log_count):
        is_healthy = number % 5 == 0
        rows, faults = fault_injection.generate_traffic(SEED + number, [] if is_healthy else None)
        path = write_rows(directory / "faults.jsonl", fault_injection.add_usage(rows) if number % 2 else rows)
        findings = cachebill.explain(path).to_dict()["findings"]
        reported += [fault_injection.is_reported(fault, findings) for fault in faults]
        false_positive_count += is_healthy and any(finding["usd"] != "0" for finding in findings)
    reported_count, healthy_count = sum(reported), len(range(0, log_count, 5))
    print(
        f"Injected faults reported with cause and JSON path: {reported_count} of {len(reported)} "
        f"({reported_count / len(reported):.1%}; target 95%). "
        f"Healthy logs with a priced finding: {false_positive_count} of {healthy_count}. Seed {SEED}."
    )
    assert sum(reported) >= 0.95 * len(reported)
    assert not false_positive_count


def measure_speed(directory, name, shape):
    size_field = "conversation_count" if shape.conversation_count > 1 else "word_count"
    shape = replace(shape, **{size_field: round(getattr(shape, size_field) * SCALE) or 1})
    path = write_rows(directory / "bodies.jsonl", generate_rows(shape, SEED))
    own_timing = measure_command([CACHEBILL, "explain", path, "--format", "json"])
    findings = json.loads(own_timing.stdout)["findings"]
    call_counts = {finding["cause"]: finding["calls"] for finding in findings if finding["waste"]}
    assert call_counts == ({FAULT_CAUSES[shape.fault]: shape.turn_count - 1} if shape.fault else {}), call_counts
    provider = "anthropic" if shape.api == "anthropic" else "openai"
    records = (
        {"provider": provider, "at": row["timestamp"], "body": row["request"]} for row in generate_rows(shape, SEED)
    )
    peer = install_python_peer("promptcachelint==0.1.0") / "promptcachelint"
    peer_timing = measure_command(
        [peer, "report", write_rows(directory / "peer.jsonl", records)], repeats=0, exit_codes=(0, 1)
    )
    label = f"explain, {path.stat().st_size / 1e6:.0f} MB, {name} (target {_MIN_RATIO}x)"
    print_comparison(label, own_timing, "promptcachelint", peer_timing)


def main():
    with tempfile.TemporaryDirectory() as directory:
        measure_accuracy(Path(directory))
        for name, shape in _SHAPES.items():
            measure_speed(Path(directory), name, shape)


if __name__ == "__main__":
    main()
