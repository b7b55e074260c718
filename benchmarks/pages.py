"""How quickly the calculator answers, and the size and time of the HTML report for a million calls."""

import json
import random
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.harness import CACHEBILL, SCALE, SEED
from cachebill.api.charts.chart_data import build_chart_data
from cachebill.api.report import build_report
from cachebill.core.formatting import format_usd
from cachebill.render.html.report import render_report_page
from cachebill.web.inputs import PRESETS
from tests.builders import build_usage_row

_MODELS = ("claude-sonnet-5", "claude-opus-5", "gpt-6-sol", "gemini-3.8-flash", "deepseek-flash")
_DAYS = 365


def benchmark_calculator(rng):
    """Time whole requests over loopback, each with inputs that the server has not seen."""
    command, times = [CACHEBILL, "serve", "--port", "0", "--no-browser"], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            [address] = re.findall(r"http://([\d.:]+)", process.stdout.readline())
            with closing(HTTPConnection(address)) as connection:
                for _ in range(201):
                    calls = rng.randint(50, 50_000)
                    query = rng.choice([*PRESETS.values()]) | {"model": rng.choice(_MODELS), "per_day": calls}
                    start_time = time.perf_counter()
                    connection.request("GET", f"/?{urlencode(query)}")
                    page = connection.getresponse().read().decode()
                    times.append(1000 * (time.perf_counter() - start_time))
                    assert f"<p>{calls:,} calls a day" in page
        finally:
            process.terminate()
    first, *rest = times
    print(
        f"calculator, {len(rest)} requests: median {statistics.median(rest):.0f} ms, slowest {max(rest):.0f} ms "
        f"(target 100 ms: {'met' if max(rest) < 100 else 'MISSED'}); the first, during start-up, {first:.0f} ms"
    )


def generate_conversations(rng, calls):
    """Yield a year of usage rows on Sonnet 5, in which one call in twenty follows an expiry."""
    while calls:
        timestamp, size, turns = -rng.uniform(0, _DAYS * 86400), 0, min(calls, rng.randint(1, 400))
        for _ in range(turns):
            is_expired, new_tokens = rng.random() < 0.05, rng.randint(100, 600) if size else rng.randint(5000, 20_000)
            timestamp += rng.uniform(400, 5000) if is_expired else rng.uniform(2, 200)
            read, size = 0 if is_expired else size, size + new_tokens
            yield build_usage_row(timestamp, 0, read, size - read, session=f"s{calls}"), read, size - read
        calls -= turns


def benchmark_report(rng, directory):
    calls, total, log = round(1_000_000 * SCALE), 0, directory / "calls.jsonl"
    with log.open("w", encoding="utf-8") as file:
        for row, read, write in generate_conversations(rng, calls):
            file.write(json.dumps(row) + "\n")
            total += 2 * read + 25 * write + 100 * 50  # Dollars for ten million tokens
    start_time = time.perf_counter()
    result, analysis = build_report(log, index=False)
    analysis_end_time = time.perf_counter()
    page = render_report_page(result, build_chart_data(result, analysis))
    page_seconds, report_seconds = time.perf_counter() - analysis_end_time, analysis_end_time - start_time
    assert f"{calls:,} calls cost {format_usd(Decimal(total) / 10**7)}" in page
    megabytes = len(page.encode()) / 1e6
    print(
        f"report --html, {calls:,} calls: {megabytes:.2f} MB (target 2 MB: {'met' if megabytes < 2 else 'MISSED'}); "
        f"{page_seconds:.1f} s for the page, after {report_seconds:.1f} s for the report. Seed {SEED}."
    )


def main():
    benchmark_calculator(random.Random(SEED))
    with tempfile.TemporaryDirectory() as directory:
        benchmark_report(random.Random(SEED), Path(directory))


if __name__ == "__main__":
    main()
