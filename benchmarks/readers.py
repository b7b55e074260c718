"""`bill` on each gateway and span format, beside the first release. `BENCH_SCALE=10` gives a million rows.

Name some logs to time only those: any of `tests.sources`, or `varied/NAME` for one of `tests.gateway_logs`, in which
users, tags and bodies differ by row. `varied` names all of the latter. The first release refuses a JSON document of
over 256 MB, so a longer one is timed alone, and compared at the most rows that fit.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import batched
from pathlib import Path

import msgspec

from benchmarks.harness import CACHEBILL, SCALE, SEED, install_release, measure_command, print_comparison
from tests import gateway_logs
from tests.sources import NOON, SOURCES, CallSpec, get_model_for_source, write_rows

ROW_COUNT = round(100_000 * SCALE)
MAX_WORKBOOK_ROW_COUNT = 100_000
"""A workbook takes long to write."""
MAX_RELEASE_DOCUMENT_BYTES = 250 * 2**20
GATEWAYS = ("litellm", "langfuse", "helicone", "openrouter", "otlp", "openinf", "jaeger", "phoenix", "bedrock", "batch")
DOCUMENT_SUFFIXES = (".json", ".har")


def generate_calls(model: str, row_count: int) -> Iterator[CallSpec]:
    rng = random.Random(SEED)
    for number in range(row_count):
        uncached, read, short = 1 + rng.getrandbits(10), rng.getrandbits(16), rng.getrandbits(11)
        cost = compute_expected_cost(model, uncached, read, short, 200) / 1e8
        yield CallSpec(model, uncached, read, short, 0, 200, NOON + number, f"msg_{number}", cost)


def compute_expected_cost(model: str, uncached: int, read: int, write: int, output: int) -> int:
    """Return the cost in millionths of a cent."""
    return 200 * uncached + 20 * read + 250 * write + (1000 if "claude" in model else 1200) * output


def write_log(name: str, path: Path, row_count: int) -> Counter[str]:
    """Return the sums of the counts that were written to `path`. Only a Parquet file's rows are ever all in memory."""
    totals = Counter[str]()

    def count_call(call: CallSpec) -> CallSpec:
        totals["uncached"] += call.uncached
        totals["read"] += call.read
        totals["write"] += call.write
        totals["output"] += call.output
        return call

    if name in SOURCES:
        calls, build_rows = map(count_call, generate_calls(get_model_for_source(name), row_count)), SOURCES[name]
    else:
        calls = (call for call in gateway_logs.generate_calls(path.name, row_count, SEED) if count_call(call.spec))
        build_rows = partial(map, gateway_logs.ROW_BUILDERS[path.name])
    if path.suffix in DOCUMENT_SUFFIXES:
        write_document(path, build_rows, calls)
    elif path.suffix == ".jsonl":
        with path.open("wb") as file:  # With the spaces that `json.dumps` writes, in a fifth of its time.
            file.writelines(encode_json(row, indent=0) + b"\n" for row in build_rows(calls))
    else:
        write_rows(path, build_rows(calls))
    return totals


def write_document(path: Path, build_document: Callable, calls: Iterable[object]) -> None:
    """Write the document of all `calls`, from the elements of the documents of a thousand at a time."""
    head, _, tail = encode_json(build_document([]), indent=1).rpartition(b"[]")
    with path.open("wb") as file:
        for index, batch in enumerate(batched(calls, 1000, strict=False)):
            elements = encode_json(build_document(batch), indent=1).removeprefix(head + b"[").removesuffix(b"]" + tail)
            file.write((b"," if index else head + b"[") + elements.rstrip())
        file.write(b"\n]" + tail)


def encode_json(value: object, indent: int) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=list), indent=indent)


def check_bill(name: str, result: dict, row_count: int, totals: Counter[str]) -> None:
    tokens = result["tokens"]
    assert result["calls"]["priced"] == row_count, (name, SEED)
    assert (sum(tokens.values()), tokens["read"]) == (totals.total(), totals["read"]), (name, SEED)
    if name in SOURCES:  # The others mix models.
        expected = Decimal(compute_expected_cost(get_model_for_source(name), **totals)).scaleb(-8)
        assert Decimal(result["cost"]["total"]) == expected / (2 if name == "batch.jsonl" else 1), (name, SEED)


def measure_log(name: str, row_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        totals = write_log(name, path := Path(directory) / Path(name).name, row_count)
        byte_count, arguments = path.stat().st_size, ["bill", path, "--format", "json"]
        title = f"{name}, {row_count:,} rows in {byte_count / 1e6:.0f} MB"
        run = measure_command([CACHEBILL, *arguments], repeats=1)
        check_bill(name, json.loads(run.stdout), row_count, totals)
        if path.suffix not in DOCUMENT_SUFFIXES or byte_count <= MAX_RELEASE_DOCUMENT_BYTES:
            release_run = measure_command([install_release(), *arguments], {"PYTHONPATH": ""}, repeats=0)
            print_comparison(title, run, "first release", release_run)
            return
    print(f"{title}: {run.seconds:.2f} s, {run.peak_mb:.0f} MB; the first release refuses it", flush=True)
    measure_log(name, row_count * MAX_RELEASE_DOCUMENT_BYTES // byte_count // 1000 * 1000)


def main() -> None:
    names = sys.argv[1:] or [name for name in SOURCES if name.startswith(GATEWAYS)]
    if names == ["varied"]:
        names = [f"varied/{name}" for name in gateway_logs.ROW_BUILDERS]
    for name in names:
        measure_log(name, min(ROW_COUNT, MAX_WORKBOOK_ROW_COUNT) if name.endswith(".xlsx") else ROW_COUNT)


if __name__ == "__main__":
    main()
