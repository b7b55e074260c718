import gzip
import json
import os
import socket
import subprocess
import sys
from compression import zstd

import polars as pl
import pytest

from cachebill import CachebillError
from cachebill.logs.files import find_files
from cachebill.logs.reader import ReadSettings
from cachebill.logs.reading import read_logs
from cachebill.logs.split_planning import create_splits
from cachebill.logs.splits import read_split_in_worker
from tests.rows import build_assistant_row, build_claude_usage, build_usage_row, encode_json_lines

ROWS = [build_usage_row(build_claude_usage(size)) for size in (1, 2, 3)]
PLAIN = encode_json_lines(ROWS)


def get_prompt_sizes(log):
    return sorted(call.usage.prompt for call in list(log.calls))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.rstrip(),
        b"\xef\xbb\xbf" + PLAIN.replace(b"\n", b"\r\n \r\n"),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode(),
        "\n".join(json.dumps(row, indent="\t") for row in ROWS).encode(),
        encode_json_lines([ROWS[:2], ROWS[2:]]),
        gzip.compress(encode_json_lines(ROWS[:1])) + gzip.compress(encode_json_lines(ROWS[1:])),
        zstd.compress(PLAIN),
        encode_json_lines([row["response"] for row in ROWS]),
        encode_json_lines([row | {"response": json.dumps(row["response"])} for row in ROWS]),
        encode_json_lines(
            [row | {"request": {"user": "half an emoji \ud83d", "temperature": float("nan")}} for row in ROWS]
        ),
        encode_json_lines(
            [build_assistant_row(usage=build_claude_usage(1)), ROWS[1], ROWS[2]["response"] | {"type": "message"}]
        ),
        PLAIN.decode().replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace(b"\n", b"\r"),
    ],
    ids=range(14),
)
def test_read_logs_gives_same_calls_for_any_encoding(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    log = read_logs(tmp_path / "log")
    assert (get_prompt_sizes(log), log.problems) == ([1, 2, 3], [])


def test_bare_request_has_prompt_and_no_usage(tmp_path):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
    (tmp_path / "a.json").write_text(json.dumps(body, indent=2))
    (call,) = list(read_logs(tmp_path / "a.json").calls)
    assert (call.has_usage, call.endpoint.api, bool(call.prompt)) == (False, "chat", True)


def test_array_element_is_reported_by_line(tmp_path):
    (tmp_path / "a.json").write_text(f"[\n{json.dumps(ROWS[0])},\n\n7\n]")
    assert [problem.line for problem in read_logs(tmp_path / "a.json").problems] == [4]


def test_find_files_reads_each_file_once(write_log, tmp_path):
    path = write_log(ROWS, "logs/deep/calls.jsonl.1")
    write_log([{"name": "not a log"}], "logs/package.json")
    (tmp_path / "logs/loop").symlink_to(tmp_path / "logs")
    (tmp_path / "alias.jsonl").symlink_to(path)
    log = read_logs([tmp_path / "logs", path, f"{tmp_path}/*.jsonl"])
    assert (get_prompt_sizes(log), log.problems) == ([1, 2, 3], [])
    assert "package.json" in log.notices[0]


def test_bill_reads_stdin(run):
    assert json.loads(run("bill", "-", "--format", "json", input=gzip.compress(PLAIN)).stdout)["calls"]["priced"] == 3


def test_unknown_format_error_lists_known_formats(write_log):
    with pytest.raises(CachebillError, match=r"found rows with no token counts\. Known formats: .*claude-code"):
        read_logs(write_log([{"colour": "red", "size": 1}]))


def test_source_option_overrides_detection(write_log):
    log = read_logs(write_log([build_assistant_row(), *ROWS]), source="exchange")
    assert (get_prompt_sizes(log), log.skipped) == ([1, 2, 3], 1)


def test_read_logs_reads_default_directories_without_path(write_log, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    with pytest.raises(CachebillError, match="no logs were named"):
        read_logs()
    write_log([build_assistant_row()], "claude/projects/app/s.jsonl")
    assert read_logs().notices == [f"Read 1 file in {tmp_path}/claude/projects."]
    with pytest.raises(CachebillError, match="empty"):
        read_logs([])


def test_read_logs_opens_gs_url_through_fsspec(monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem
    from fsspec.registry import _registry

    class Bucket(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    monkeypatch.setitem(_registry, "gs", Bucket)
    Bucket().pipe("bucket/day/calls.jsonl", PLAIN)
    assert get_prompt_sizes(read_logs("gs://bucket")) == [1, 2, 3]


def test_bill_reads_s3_from_local_server():
    import boto3
    from moto.server import ThreadedMotoServer

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server, endpoint = ThreadedMotoServer("127.0.0.1", port, verbose=False), f"http://127.0.0.1:{port}"
    settings = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}

    def compute_bill(*urls):
        command = [sys.executable, "-m", "cachebill", "bill", *urls, "--format", "json"]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=60)

    server.start()
    try:
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="test", aws_secret_access_key="test"
        )
        s3.create_bucket(Bucket="logs")
        s3.put_object(Bucket="logs", Key="dec/1.jsonl.gz", Body=gzip.compress(encode_json_lines(ROWS[:2])))
        s3.put_object(Bucket="logs", Key="dec/2.jsonl", Body=encode_json_lines(ROWS[2:]))
        found, missing = (
            compute_bill("s3://logs/dec/", "s3://logs/*/2.*", "s3://logs/dec/2.jsonl"),
            compute_bill("s3://logs/jan"),
        )
    finally:
        server.stop()
    assert json.loads(found.stdout)["tokens"]["uncached"] == 1 + 2 + 3
    assert (missing.returncode, "no such file" in missing.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "content", "is_gap"),
    [
        ("b.json", json.dumps(ROWS, indent=2).encode()[:-9], True),
        ("b.json", json.dumps(ROWS[0], indent=2).encode()[:20], True),
        ("b.jsonl.gz", gzip.compress(PLAIN)[:30], True),
        ("b.parquet", b"PAR1 truncated", True),
        ("b.json", b'{"run": {"tokensSpent": {"inputTokens": 5}}}', True),
        ("b.csv", b"Motor;Rein;Raus\ngpt-4o;1000;10\n", True),
        ("b.jsonl.bak", PLAIN, True),
        ("b.txt", b"model\tinput_tokens\toutput_tokens\ngpt-4o\t1\t1\n", True),
        ("b.zip", b"PK", True),
        ("package.json", b'{"name": "app", "port": 8080}', False),
        ("prices.csv", b"item,price\ntea,4\n", False),
        ("server.log", b"started\nlistening\n", False),
        ("notes.txt", b"Count the input_tokens.\n", False),
        ("app.py", b"input_tokens = 5\n", False),
    ],
    ids=range(14),
)
def test_unread_file_in_directory_is_gap_if_it_may_be_log(tmp_path, name, content, is_gap):
    (tmp_path / "a.jsonl").write_bytes(PLAIN)
    (tmp_path / name).write_bytes(content)
    log = read_logs(tmp_path)
    assert [gap.subject for gap in log.gaps] == ["1 file that could not be read"] * is_gap
    assert (len(log.calls), log.skipped) == (3, 0)


@pytest.mark.parametrize("options", [{}, {"source": "table"}, {"columns": {"input": "x"}}])
@pytest.mark.parametrize("text", ["KEY=hunter2\nMODEL=gpt-4o\n", "root,hunter2\nguest,123\n", '{"hunter2": 1}'])
def test_error_does_not_quote_file_that_is_not_log(write_csv, text, options):
    with pytest.raises(CachebillError) as error:
        read_logs(write_csv(text), **options)
    assert "hunter2" not in str(error.value)


def test_read_logs_accepts_rows_and_frame():
    frame = pl.DataFrame({"model": ["gpt-4o"] * 3, "input_tokens": [1, 2, 3], "output_tokens": [0] * 3})
    for rows in (ROWS, iter(ROWS), frame, frame.to_dicts()):
        assert get_prompt_sizes(read_logs(rows)) == [1, 2, 3]


def test_worker_leaves_table_to_parent_process(write_csv, write_log):
    for path, is_left in ((write_csv("model,input_tokens\ngpt-4o,1\n", "log"), True), (write_log(ROWS), False)):
        (split,) = create_splits(find_files([str(path)]), ReadSettings())
        assert (read_split_in_worker(split) is None) == is_left


def test_parsing_json_does_not_import_polars(write_log):
    script = """
import sys
from cachebill.logs import reading
(split,) = reading.create_splits(reading.find_files(sys.argv[1:]), reading.ReadSettings())
print(len(reading.read_split_in_worker(split).buffer), "polars" in sys.modules)
"""
    path = write_log([{"model": "gpt-4o", "input_tokens": 1, "output_tokens": 1}])
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert process.stdout == "1 False\n"


def test_create_splits_divides_short_file_only_when_rows_are_independent(write_log, monkeypatch):
    monkeypatch.setattr("cachebill.logs.split_planning.can_fork", lambda: True)
    monkeypatch.setattr("cachebill.logs.split_planning._MIN_SPLIT_BYTES", 1000)

    def count_splits(rows):
        return len(list(create_splits(find_files([str(write_log(rows))]), ReadSettings())))

    message = {"id": "msg_1", "model": "claude-sonnet-5", "stop_reason": "end_turn", "usage": {"input_tokens": 1}}
    assert 6 <= count_splits([{"response": message}] * 200) <= 12  # An eighth each, rounded to a power of two.
    assert count_splits([{"type": "assistant", "sessionId": "s", "message": message}] * 200) == 1


@pytest.mark.skipif(os.name != "posix", reason="Windows resolves `..` before it follows a link")
def test_read_logs_opens_named_file_when_path_has_parent_of_symbolic_link(tmp_path):
    (tmp_path / "volume" / "project").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "volume" / "project")
    (tmp_path / "volume" / "calls.jsonl").write_bytes(PLAIN)
    (tmp_path / "calls.jsonl").write_bytes(encode_json_lines(ROWS[:1]))
    assert len(read_logs(f"{tmp_path}/link/../calls.jsonl").calls) == 3
