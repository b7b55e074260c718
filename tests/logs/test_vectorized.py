"""Reading a table by columns gives what reading it by rows gives."""

import random
from datetime import UTC, datetime

import polars as pl
import pytest

from cachebill.logs.formats.table import TableReader
from cachebill.logs.reader import Reader
from cachebill.logs.reading import read_logs
from cachebill.logs.records import conventions
from cachebill.logs.tables import delimited, vectorized

ROW_COUNT = 900
FIRST_BATCH_ROW_COUNT = 200
TIME_FORMATS = (
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%dT%H:%M:%S+09:00", "%Y-%m-%d %H:%M", "%Y/%m/%d %I:%M %p"),
    *("%Y-%m-%d %H:%M:%S.%f789-0330", "%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%d %H:%M:%S+00"),
)
INDEX = pl.int_range(ROW_COUNT)
START_TIME = pl.datetime(2026, 12, 1) + pl.duration(microseconds=(INDEX + 1) * 61_000_123)
ODD_CELLS = (
    *("", "0", "-", "N/A", "1,234", "12.0", "7", "3000000", "Total", "2026-02-30 10:00:00", "{}", "+5", " 5 "),
    *("NULL", "\x1fa", "2026-12-01", "2026-12-01 10:00:00+99:00", "$0.50", "1E-7", 'a "b"\nc'),
)


def build_row(generator, index, count_names):
    model = generator.choice(["gpt-4o", "gpt-5.6-terra", "claude-sonnet-5"])
    uncached, output = generator.randrange(1, 500), generator.choice([0, 50, 900])
    read, short, long = (generator.choice([0, generator.randrange(1000, 300_000)]) for _ in range(3))
    long *= "write_1h" in count_names
    prompt = uncached + read + short + long
    counts = {
        "input": uncached if "claude" in model and "uncached" not in count_names else prompt,
        "uncached": uncached,
        "cache_read": read,
        "cache_write": short + long,
        "write_5m": short,
        "write_1h": long,
        "output": output,
        "reasoning": output // 2,
        "total": prompt + output,
        "output_audio": generator.choice([0] * 9 + [output]),
    }
    seconds = 1_797_000_000.25 + index * 61
    time = datetime.fromtimestamp(seconds, UTC)
    row = {
        "timestamp": generator.choice(
            [*map(time.strftime, TIME_FORMATS), str(int(seconds)), str(seconds), f"{seconds * 1000:.0f}"]
        ),
        "id": generator.choice(
            [f"msg_{index}", f"r{index}", str(index), "", f"{index:032x}", f"row {index}", "not-a-real-id-of-a-call"]
        ),
        "model": model,
        "session": f"s{index // 50}",
        "conversation_id": f"c{index}",
        "user": generator.choice(["", "none", f" u{index % 7}"]),
        "team": generator.choice(["search", "a, b"]),
        "metadata": '{"retry": 1}',
        "latency_ms": str(generator.randrange(9000)),
        "cost": generator.choice(["", "0.25", "1e-05"]),
        "Other": "0" if index < ROW_COUNT // 2 else "4096",
    } | {f"{name}_tokens": str(counts[name]) for name in count_names.split()}
    if index > FIRST_BATCH_ROW_COUNT and generator.random() < 0.2:
        row[generator.choice([name for name in row if name != "model"])] = generator.choice(ODD_CELLS)
    return row


def summarize_log(log):
    return log.calls.decode_rows(log.calls.frame), sorted(log.problems), log.notices, log.gaps, log.skipped


def assert_readers_agree(path, monkeypatch):
    """Assert that most rows are read by columns, and that reading them all by rows gives the same log."""
    row_reads, read_row = [], TableReader.read
    monkeypatch.setattr(TableReader, "read", lambda reader, row: row_reads.append(row) or read_row(reader, row))
    by_columns = summarize_log(read_logs(path, for_bill=True))
    assert len(row_reads) < 0.6 * ROW_COUNT
    monkeypatch.setattr(TableReader, "read_frame", Reader.read_frame)
    assert by_columns == summarize_log(read_logs(path, for_bill=True))


@pytest.mark.parametrize(
    ("count_names", "file_name"),
    [
        ("input cache_read cache_write output total", "a.csv"),
        ("input cache_read cache_write write_5m write_1h output reasoning total output_audio", "a.csv"),
        ("input uncached cache_read write_5m write_1h output total", "a.csv"),
        ("uncached cache_read cache_write output total", "a.parquet"),
    ],
)
def test_vectorized_reader_matches_row_reader(tmp_path, monkeypatch, count_names, file_name):
    monkeypatch.setattr(conventions, "_SAMPLE_ROW_COUNT", FIRST_BATCH_ROW_COUNT - 20)
    generator, path = random.Random(0), tmp_path / file_name
    frame = pl.DataFrame([build_row(generator, index, count_names) for index in range(ROW_COUNT)])
    (frame.write_csv if path.suffix == ".csv" else frame.write_parquet)(path)
    assert_readers_agree(path, monkeypatch)


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": START_TIME},
        {
            "timestamp": START_TIME.cast(pl.Datetime("ns")).dt.replace_time_zone("Asia/Tokyo"),
            "id": pl.format("r{}", INDEX),
        },
        {"start_time": START_TIME, "end_time": START_TIME + pl.duration(seconds=INDEX * 5)},
        {"date": START_TIME.dt.date(), "time": START_TIME.dt.to_string("%H:%M:%S")},
        {"date": START_TIME, "requests": 1 + INDEX // 800, "labels": pl.concat_list(INDEX, INDEX)},
        {"ts": START_TIME.dt.epoch("ms"), "id": INDEX, "user": pl.when(INDEX % 3 > 0).then(INDEX * 1.0)},
        {"ts": START_TIME.dt.epoch("us") / 1e6, "session": INDEX // 9, "cost": INDEX / 3e7},
    ],
)
def test_vectorized_reader_matches_row_reader_on_typed_columns(tmp_path, monkeypatch, columns):
    counts = {"input_tokens": 100 + INDEX, "output_tokens": pl.when(INDEX % 50 > 0).then(INDEX - 20.0)}
    frame = pl.DataFrame(height=ROW_COUNT).select(model=pl.lit("gpt-4o"), **counts, **columns)
    frame.write_parquet(path := tmp_path / "usage.parquet")
    assert_readers_agree(path, monkeypatch)


def test_vectorized_reader_takes_other_rows_while_rare_model_is_undecided(tmp_path, monkeypatch):
    monkeypatch.setattr(conventions, "_SAMPLE_ROW_COUNT", 50)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(delimited, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(delimited, "_HEAD_CHARACTERS", 1000)
    monkeypatch.setattr(vectorized, "_MAX_STEP_COUNT", 6)
    model = pl.when(INDEX == 300).then(pl.lit("deepseek-chat")).otherwise(pl.lit("claude-sonnet-5"))
    counts = {"input_tokens": 5, "cache_read_tokens": 2000 + INDEX, "output_tokens": 9}
    frame = pl.DataFrame(height=ROW_COUNT).select(timestamp=START_TIME, model=model, note=pl.lit('a\n"b"'), **counts)
    frame.write_csv(path := tmp_path / "usage.csv")
    assert_readers_agree(path, monkeypatch)


@pytest.mark.parametrize(("model", "reasoning"), [("gemini-2.5-flash-image", 0), ("qwen-plus", 10)])
def test_vectorized_reader_keeps_unpriced_unit_in_late_row(tmp_path, monkeypatch, model, reasoning):
    monkeypatch.setattr(vectorized, "_STEP_ROW_COUNT", 5)
    rows = [f"{1_797_000_000 + index},msg_{index},{model},100,20,0" for index in range(10)]
    rows.append(f"1797000100,msg_last,{model},100,5000,{reasoning}")
    path = tmp_path / "usage.csv"
    path.write_text("\n".join(["timestamp,id,model,input_tokens,output_tokens,reasoning_tokens", *rows]))
    assert [bool(call.detail and call.detail.units) for call in read_logs(path).calls] == [False] * 10 + [True]
