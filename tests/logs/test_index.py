"""The index of parsed files never changes a result, holds no text, and survives whatever happens to it."""

import gzip
import json
import os
import random
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import cachebill
from cachebill.core.problems import CachebillError
from cachebill.logs import file_versions, index, index_store, reading, split_planning, splits
from cachebill.logs.parsing import FileParser
from cachebill.logs.reading import read_logs
from cachebill.rates.catalog import load_catalog
from tests import sources
from tests.logs.agents import test_claude_code, test_claude_requests
from tests.logs.agents import test_readers as agents
from tests.rows import build_assistant_row, build_claude_usage, build_usage_row, encode_json_lines

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sets XDG_CACHE_HOME, and needs status change times")

CANARY = "xylophone"
OPEN_LOGGING_SCRIPT = """
import os, sys
from cachebill.cli import main
def log_open(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".jsonl"):
        os.write(2, f"{arguments[0]}\\n".encode())
sys.addaudithook(log_open)
main()
"""


@pytest.fixture(autouse=True)
def index_path(tmp_path_factory, monkeypatch):
    """Turn the index on in an empty cache directory, and read every split in this process."""
    cache_directory = tmp_path_factory.mktemp("cache ?#%41")
    monkeypatch.delenv(index.DISABLING_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    monkeypatch.setattr(reading, "map_in_processes", lambda function, items, *_: map(function, items))
    return cache_directory / "cachebill" / "index" / "parsed-files.index"


@pytest.fixture
def parsed_files(monkeypatch):
    """The base name of each file, or byte range of one, that was parsed."""
    names, read_file = [], FileParser.read_file

    def record_name(parser, file, byte_range=None):
        names.append(os.path.basename(file.name))
        return read_file(parser, file, byte_range)

    monkeypatch.setattr(FileParser, "read_file", record_name)
    return names


def wait_for_stamps():
    time.sleep(0.06)


def read_snapshot(path, rates=None, **options):
    try:
        log = read_logs(path, load_catalog(rates), **options)
    except CachebillError as error:
        return str(error)
    return list(log.calls), log.problems, log.duplicates, log.skipped, log.failed, log.files, log.notices, log.gaps


def assert_same_without_index(path, **options):
    snapshot = read_snapshot(path, **options)
    assert snapshot == read_snapshot(path, index=False, **options)
    return snapshot


def build_session(call_count, prefix="msg", output=100):
    usage = build_claude_usage(1000, output=output)
    return [build_assistant_row(f"{prefix}_{number}", usage) for number in range(call_count)]


def rewrite_in_place(path, content):
    """Replace the content of `path`, and keep its inode and modification time."""
    status = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def generate_rows(rng, kind):
    count = rng.randrange(1, 12)
    if kind == "codex":
        return sources.build_codex_rollout(agents.build_codex_turns(*rng.choices(range(100, 999), k=count)))
    if kind == "pi":
        return [agents.build_pi_message(rng.randrange(999), cost={"total": 0.5}) for _ in range(count)]
    build_row = build_assistant_row if kind == "claude" else build_usage_row
    usages = [build_claude_usage(rng.randrange(100, 999), output=100) for _ in range(count)]
    if rng.random() < 0.2:
        usages[0]["gadget_tokens"] = 1
    models = ("claude-opus-5", "claude-opus-5", "")
    return [build_row(id=f"msg_{rng.randrange(99)}", usage=usage, model=rng.choice(models)) for usage in usages]


def change_file(rng, path):
    content = path.read_bytes() if path.exists() else b""
    new_content = encode_json_lines(generate_rows(rng, path.stem[:-1]))
    match rng.choice(("append", "append", "rewrite", "rewrite", "rewrite and append", "truncate", "replace", "delete")):
        case "rewrite" | "rewrite and append" as change if b"100" in content:
            position = content.find(b"100", rng.randrange(content.rindex(b"100") + 1)) + 2
            content = content[:position] + b"%d" % rng.randrange(1, 10) + content[position + 1 :]
            rewrite_in_place(path, content + new_content * ("append" in change))
        case "truncate" if content:
            os.truncate(path, rng.randrange(len(content)))
        case "replace":
            path.with_suffix(".new").write_bytes(new_content)
            path.with_suffix(".new").replace(path)
        case "delete":
            path.unlink(missing_ok=True)
        case _:
            with path.open("ab") as file:
                file.write(new_content)


@pytest.mark.parametrize("seed", range(6))
def test_result_with_index_equals_result_without(seed, tmp_path, monkeypatch, parsed_files):
    rng, options, parse_counts = random.Random(seed), {"for_bill": seed % 2 == 0}, [0, 0]
    paths = [tmp_path / f"{name}.jsonl" for name in ("claude1", "claude2", "exchange1", "codex1", "pi1")]
    for path in paths:
        path.write_bytes(encode_json_lines(generate_rows(rng, path.stem[:-1])))
    monkeypatch.setattr(
        reading, "create_splits", partial(split_planning.create_splits, split_bytes=(1000, 2**20)[seed % 3 > 1])
    )
    choices = {
        "for_bill": (True, False),
        "default_model": ("", "claude-sonnet-5", "gpt-4o"),
        "columns": ({}, {"ignore": "gadget_tokens"}),
        "source": ("", "", "claude-code"),
        "timezone": ("UTC", "Asia/Tokyo"),
    }
    set_defaults = FileParser._set_defaults
    for step in range(40):
        if (draw := rng.random()) < 0.75:
            change_file(rng, rng.choice(paths))
        elif draw < 0.9:
            name = rng.choice(list(choices))
            options[name] = rng.choice(choices[name])
        elif draw < 0.95:

            def set_duration(parser, calls, duration=float(step)):
                """Read as a new version does, which gives another result."""
                for call in set_defaults(parser, calls):
                    call.duration = duration
                    yield call

            monkeypatch.setattr(FileParser, "_set_defaults", set_duration)
            monkeypatch.setattr(index, "compute_code_digest", partial(str, step))
        if rng.random() < 0.5:
            wait_for_stamps()
        snapshots = []
        for uses_index in (False, True):
            snapshots.append(read_snapshot(tmp_path, index=uses_index, **options))
            parse_counts[uses_index] += len(parsed_files)
            parsed_files.clear()
        assert snapshots[0] == snapshots[1], step
    assert parse_counts[True] < 0.7 * parse_counts[False]


AGENT_ROWS = {
    "claude-code": [*build_session(2), test_claude_code.build_cost_state(9999, 1)],
    "codex-fork": sources.build_codex_rollout(agents.build_codex_turns(1, 2), forked_from_id="parent"),
    "pi": [agents.build_pi_header(), agents.build_pi_message(cost={"total": 0.5})],
    "opencode": [agents.build_opencode_message()],
    "gemini-cli": agents.build_gemini_rows(),
    "qwen-code": agents.build_qwen_rows(),
    "copilot": [agents.COPILOT_START, agents.build_copilot_shutdown(1, 1)],
    "cline": [agents.build_cline_document(agents.COPILOT_USAGE)],
    "exchange": [build_usage_row(tags={"team": "search"})],
}


@pytest.mark.parametrize("name", [*AGENT_ROWS, *sources.SOURCES])
def test_index_restores_result_of_each_format(name, write_log, tmp_path, parsed_files):
    if name in AGENT_ROWS:
        path = write_log(AGENT_ROWS[name])
    else:
        call = sources.build_call(sources.get_model_for_source(name), uncached=5, read=2000, output=9)
        path = sources.write_rows(tmp_path / name, sources.SOURCES[name]([call]))
    expected = read_snapshot(path, for_bill=True)
    parsed_files.clear()
    assert read_snapshot(path, for_bill=True) == expected
    is_private = any(call.labels.user or call.labels.cache_key or not call.time for call in expected[0])
    is_table = path.suffix in (".csv", ".xlsx", ".parquet")
    assert name.startswith("table.json") or bool(parsed_files) == (is_table or is_private)


@pytest.mark.parametrize("command", ["bill", "report"])
def test_command_opens_only_changed_files(command, write_log, tmp_path):
    def list_opened_files(*flags):
        arguments = [sys.executable, "-c", OPEN_LOGGING_SCRIPT, command, tmp_path, *flags]
        process = subprocess.run(arguments, capture_output=True, text=True, check=True)
        return {Path(line).name for line in process.stderr.splitlines()}

    write_log(build_session(3, "a"), "a.jsonl")
    write_log([build_usage_row(id=f"b_{number}", padding="x" * 50_000) for number in range(60)], "split.jsonl")
    write_log(build_session(3, "c"), "c.jsonl")
    wait_for_stamps()
    assert list_opened_files() == {"a.jsonl", "split.jsonl", "c.jsonl"}
    write_log(build_session(4, "c"), "c.jsonl")
    assert list_opened_files() == {"c.jsonl"}
    assert list_opened_files("--no-index") == {"a.jsonl", "split.jsonl", "c.jsonl"}


def test_index_parses_only_last_ranges_of_file_that_grew(write_log, monkeypatch, parsed_files):
    monkeypatch.setattr(reading, "create_splits", partial(split_planning.create_splits, split_bytes=2000))
    rows = [build_usage_row(id=f"msg_{number}") for number in range(101)]
    read_logs(write_log(rows[:100]))
    assert len(parsed_files) > 8
    parsed_files.clear()
    assert len(read_logs(write_log(rows)).calls) == 101
    assert len(parsed_files) == 1


@pytest.mark.parametrize("resolution_ns", [40_000_000, 2_000_000_000], ids=["clock-tick", "fat"])
def test_index_detects_rewrite_that_leaves_metadata_unchanged(resolution_ns, write_log, monkeypatch):
    path, real_stat = write_log(build_session(2)), os.stat
    times = {"st_ctime_ns": 1_800_000_000 * 10**9 + (resolution_ns < 10**9), "st_mtime_ns": 0}

    def get_frozen_status(name, **options):
        status = real_stat(name, **options)
        return os.stat_result(status, times) if str(name) == str(path) else status

    monkeypatch.setattr(os, "stat", get_frozen_status)
    monkeypatch.setattr(file_versions, "time", SimpleNamespace(time_ns=lambda: times["st_ctime_ns"] + resolution_ns))
    assert cachebill.bill(path).tokens.output == 200
    write_log(build_session(2, output=300))
    assert cachebill.bill(path).tokens.output == 600


def test_index_omits_file_that_changed_while_it_was_read(write_log, monkeypatch):
    monkeypatch.setattr(file_versions, "_MIN_AGE_NS", 10**18)
    path, read_file = write_log(build_session(2)), FileParser.read_file

    def rewrite_and_read(parser, *arguments):
        write_log(build_session(2, output=300))
        return read_file(parser, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FileParser, "read_file", rewrite_and_read)
        assert cachebill.bill(path).tokens.output == 600
    assert cachebill.bill(write_log(build_session(2))).tokens.output == 200


def test_index_detects_change_of_sibling_file(write_log, tmp_path):
    path, sibling = write_log(agents.build_gemini_rows(), "app/chats/session.jsonl"), tmp_path / "app/.project_root"
    for project in (None, "/one", "/two", None):
        sibling.write_text(project) if project else sibling.unlink(missing_ok=True)
        wait_for_stamps()
        assert [call.labels.project for call in read_logs(path).calls] == [project or "abc"]


def test_index_detects_rows_in_write_ahead_log(tmp_path, parsed_files):
    agents.write_database(path := tmp_path / "session-store.db", **agents.build_copilot_tables(1)).close()
    wait_for_stamps()
    assert [len(read_logs(path).calls), len(read_logs(path).calls), len(parsed_files)] == [1, 1, 1]
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for expected_count in (2, 4):
            connection.execute("INSERT INTO assistant_usage_events SELECT * FROM assistant_usage_events")
            wait_for_stamps()
            assert len(read_logs(path).calls) == expected_count


def test_index_follows_rate_file_that_affects_reading(write_log, tmp_path):
    """A logged cost that is not the uncached price is a gap if the row has no cache counts."""
    row = sources.build_litellm_payload(sources.build_call(uncached=1_000_000)) | {"metadata": {}, "response_cost": 7}
    path, rates, has_gap = write_log([row | {"model": "house-1"}]), tmp_path / "rates.toml", []
    for price in (7, 3):
        rates.write_text(f'[[model]]\nname = "house-1"\ninput = {price}\nread = 1\noutput = 9\n')
        has_gap.append(bool(assert_same_without_index(path, rates=rates, for_bill=True)[-1]))
    assert has_gap == [False, True]


def test_code_digest_changes_with_source_of_equal_size_and_time(tmp_path, monkeypatch):
    (source := tmp_path / "some_dependency" / "data" / "rules.py").parent.mkdir(parents=True)
    source.write_text("LIMIT = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(index, "_PACKAGES", ("some_dependency",))
    compute_digest, digests = index.compute_code_digest.__wrapped__, []
    for _ in range(2):
        wait_for_stamps()
        monkeypatch.setattr(index, "_IMPORT_TIME_NS", time.time_ns())
        digests.append(compute_digest())
        wait_for_stamps()
        rewrite_in_place(source, b"LIMIT = 2")
    assert all(digests)
    assert digests[0] != digests[1]
    assert not compute_digest()  # This process may have imported the earlier source.


@pytest.mark.parametrize("for_bill", [True, False])
def test_index_holds_no_text_or_end_user(for_bill, write_log, tmp_path, index_path):
    request = {"model": "claude-opus-5", "system": CANARY, "messages": [{"role": "user", "content": CANARY}]}
    write_log([build_usage_row(request=request)], "body.jsonl")
    write_log([build_usage_row(request={"model": "claude-opus-5", "metadata": {"user_id": CANARY}})], "user.jsonl")
    write_log([build_usage_row(request={"model": "gpt-4o", "prompt_cache_key": CANARY})], "key.jsonl")
    write_log([build_assistant_row(timestamp=CANARY)], "quoted.jsonl")
    write_log([build_assistant_row(usage={"input_tokens": CANARY}), build_assistant_row()], "quoted-count.jsonl")
    write_log([*build_session(1), {"type": "user", "sessionId": "s", "message": {"content": CANARY}}], "agent.jsonl")
    write_log(test_claude_requests.build_session(2), "requests.jsonl")
    (tmp_path / "corrupt.jsonl").write_bytes(encode_json_lines(build_session(1)) + f'{{"a": {CANARY}}}\n'.encode())
    assert CANARY in str(assert_same_without_index(tmp_path, for_bill=for_bill)[1])
    content = index_path.read_bytes()
    assert b"agent.jsonl" in content
    assert b"corrupt.jsonl" in content
    assert CANARY.encode() not in content
    assert test_claude_requests.SYSTEM_TEXT[:20].encode() not in content


@pytest.mark.parametrize("value", [f"{CANARY}@example.com", f"sk-ant-{CANARY}", f"How do I tune a {CANARY} by ear?"])
def test_index_holds_no_label_that_is_address_credential_or_sentence(value, write_log, tmp_path, index_path):
    write_log([build_usage_row(session="run-1", account="eu", tags={"team": "search"})], "names.jsonl")
    for name, label in {"session": value, "account": value, "tags": {"note": value}}.items():
        write_log([build_usage_row(), build_usage_row(**{name: label})], f"{name}.jsonl")
    observation = sources.build_langfuse_row(sources.build_call(uncached=10))
    write_log([observation | {"name": value}], "langfuse.jsonl")
    assert_same_without_index(tmp_path, for_bill=True)
    content = index_path.read_bytes()
    assert b"names.jsonl" in content
    assert CANARY.encode() not in content


def test_index_is_not_created_for_streams_archives_urls_or_when_turned_off(write_log, tmp_path, index_path, run):
    path = write_log(build_session(1))
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.write(path, path.name)
    for source in (tmp_path / "logs.zip", path.as_uri(), build_session(1)):
        assert cachebill.bill(source).calls.priced == 1
    assert run("bill", "-", input=path.read_bytes()).exit_code == 0
    for command in ("bill", "report", "explain", "optimize", "simulate"):
        assert run(command, path, "--no-index").exit_code == 0
    assert run("check", path, "--no-index", "--max-cost", 1).exit_code == 0
    assert run("export", path, "--no-index", "--append", "--out", tmp_path / "history.parquet").exit_code == 0
    assert run("compare", path, write_log(build_session(2), "b.jsonl"), "--no-index").exit_code == 0
    assert not index_path.parent.exists()


def test_index_holds_compressed_file_and_skips_invalid_file_name(tmp_path, parsed_files):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(encode_json_lines(build_session(1, "a"))))
    (tmp_path / "b\udcff.jsonl").write_bytes(encode_json_lines(build_session(1, "b")))
    assert read_snapshot(tmp_path) == read_snapshot(tmp_path)
    assert parsed_files == ["a.jsonl.gz", "b\udcff.jsonl", "b\udcff.jsonl"]


def test_index_is_private_and_is_not_read_as_log(write_log, index_path):
    index_path.parent.mkdir(0o777, parents=True)
    path = write_log(build_session(1))
    assert read_logs([path, index_path.parents[2]]).notices == read_logs([path, index_path.parents[2]]).notices
    assert [stat.S_IMODE(item.stat().st_mode) for item in (index_path.parent, index_path)] == [0o700, 0o600]
    assert os.listdir(index_path.parent) == [index_path.name]


def test_index_evicts_oldest_entries_at_size_limit(write_log, monkeypatch, index_path, parsed_files):
    monkeypatch.setattr(index_store, "MAX_BYTES", 300_000)
    paths = [write_log(build_session(200, f"m{number}"), f"{number}.jsonl") for number in range(25)]
    for path in paths:
        read_logs(path)
        assert index_path.stat().st_size <= 300_000
    parsed_files.clear()
    read_logs([paths[0], paths[-1]])
    assert parsed_files == ["0.jsonl"]


def test_index_drops_entry_of_deleted_log_after_30_days(write_log, monkeypatch, index_path):
    read_logs(write_log(build_session(1), "old.jsonl"))
    assert b"old.jsonl" in index_path.read_bytes()
    monkeypatch.setattr(index_store, "time", SimpleNamespace(time=partial(float, time.time() + 31 * 86_400)))
    read_logs(write_log(build_session(1), "new.jsonl"))
    assert b"old.jsonl" not in index_path.read_bytes()


def test_corrupt_index_changes_no_result_and_is_rebuilt(write_log, tmp_path, index_path, parsed_files):
    for number in range(5):
        write_log(build_session(150, f"m{number}"), f"{number}.jsonl")
    wait_for_stamps()
    rng, expected = random.Random(0), read_snapshot(tmp_path)
    intact = index_path.read_bytes()
    used_positions = [position for position, byte in enumerate(intact) if byte]
    variants = [b"", b"not a database" * 999, intact[: len(intact) // 2], intact[:100] + bytes(len(intact) - 100)]
    for _ in range(25):
        variants.append(content := bytearray(intact))
        for position in rng.sample(used_positions, 5) + rng.sample(used_positions[:500], rng.randrange(2)):
            content[position] ^= 1 << rng.randrange(8)
    for content in variants:
        index_path.write_bytes(content)
        assert read_snapshot(tmp_path) == expected
        read_snapshot(tmp_path)
        parsed_files.clear()
        assert read_snapshot(tmp_path) == expected
        assert not parsed_files


@pytest.mark.parametrize("fault", ["file-for-directory", "directory-for-file", "locked", "deleted-during-run"])
def test_unusable_index_changes_no_result(fault, write_log, index_path, monkeypatch):
    monkeypatch.setattr(index_store, "_LOCK_TIMEOUT_SECONDS", 0.01)
    path = write_log(build_session(2))
    read_logs(path, for_bill=True)
    with closing(sqlite3.connect(index_path)) as connection:
        if fault == "locked":
            connection.execute("BEGIN EXCLUSIVE")
        elif fault == "file-for-directory":
            shutil.rmtree(index_path.parent)
            index_path.parent.touch()
        elif fault == "directory-for-file":
            index_path.unlink()
            index_path.mkdir()
        else:
            monkeypatch.setattr(splits, "_can_index", lambda _: shutil.rmtree(index_path.parent) or True)
        assert len(assert_same_without_index(path)[0]) == 2


def test_index_survives_concurrent_runs_and_kill_in_transaction(write_log, tmp_path, index_path, parsed_files):
    for number in range(40):
        write_log(build_session(100, f"m{number}"), f"{number}.jsonl")
    wait_for_stamps()
    script = f"""
import os, sqlite3
connection = sqlite3.connect({str(index_path)!r})
connection.execute("PRAGMA cache_size = 1")
connection.execute("UPDATE entries SET value = randomblob(99999)")
os.kill(os.getpid(), 9)
"""
    command = [sys.executable, "-m", "cachebill", "bill", tmp_path, "--format", "json"]
    for process in [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]:
        assert json.loads(process.communicate()[0])["tokens"]["output"] == 400_000
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert len(os.listdir(index_path.parent)) == 2
    assert cachebill.bill(tmp_path).tokens.output == 400_000
    assert not parsed_files
