import gzip
import io
import random

import polars as pl
import pytest

from cachebill import bill
from cachebill.logs import rows
from tests.gateway_logs import generate_rows
from tests.sources import write_rows


@pytest.mark.parametrize("reads_ahead", [True, False])
def test_iter_lines_equals_readline_at_any_block_size_and_limit(reads_ahead, monkeypatch):
    rng = random.Random(0)
    for _ in range(500):
        monkeypatch.setattr(rows, "_BLOCK_BYTES", rng.randrange(1, 20))
        content = b"".join(rng.choices([b"\n", b"\r\n", b" ", b"a", b"long text"], k=rng.randrange(30)))
        max_bytes, lines = rng.randrange(1, len(content) + 9), io.BytesIO(content).readlines()
        expected = [
            (number, line)
            for number, line in enumerate(lines, 1)
            if line.strip() and sum(map(len, lines[: number - 1])) < max_bytes
        ]
        stream = io.BufferedReader(io.BytesIO(content))
        assert list(rows.iter_lines(stream, max_bytes, reads_ahead=reads_ahead)) == expected


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("fragment_bytes", [100, 4095, 5000, 40_000, 2**16 - 1, 2**16 - 2, 200_000])
def test_bill_reads_json_lines_when_first_line_is_fragment(tmp_path, fragment_bytes, compress):
    path = write_rows(tmp_path / "log.jsonl", generate_rows("exchange.jsonl", 3, seed=1))
    fragment = (b"word, " * fragment_bytes)[: fragment_bytes - 2] + b'"}'
    path.write_bytes(compress(fragment + b"\n" + path.read_bytes()))
    result = bill(path)
    assert (result.calls.priced, [problem.line for problem in result.problems], result.complete) == (3, [1], False)


@pytest.mark.parametrize("text", ['JSON:\n{"a": 1}', 'JSON:\n{\n  "a": 1\n}', 'List:\n[\n  {"a": 1}]', "To do:\n[ ] a"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_bill_reads_table_when_line_of_cell_is_json(tmp_path, suffix, text):
    frame = pl.DataFrame({"model": ["gpt-4o"], "input_tokens": [10], "output_tokens": [5], "reply": [text]})
    if (path := tmp_path / f"log{suffix}").suffix == ".csv":
        frame.write_csv(path)
    else:
        frame.write_parquet(path, compression="uncompressed")
    assert bill(path).calls.priced == 1


def test_bill_reads_table_when_header_is_long(tmp_path):
    names = [f"attribute_{index}" for index in range(1000)]
    path = tmp_path / "log.csv"
    path.write_text(f"model,input_tokens,output_tokens,{','.join(names)}\ngpt-4o,10,5{',' * len(names)}\n")
    assert bill(path).calls.priced == 1
