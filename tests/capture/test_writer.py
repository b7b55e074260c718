"""The recording file: sharing, rotation and write failures."""

import json
import os
import stat
import subprocess
import sys

import httpx
import pytest
from msgspec.structs import replace

import cachebill
from cachebill.capture.exchange import Exchange
from cachebill.capture.writer import Destination, RecordingWriter
from cachebill.core.call import Labels
from cachebill.logs.exchanges import MISSING_OUTPUT_GAP
from cachebill.logs.formats.recording import LOST_CALLS_GAP
from cachebill.logs.reading import read_logs
from tests.capture.helpers import REPOSITORY_ROOT, URL, build_request, read_leaves, run_script, send_request

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, limits or devices")


def test_processes_share_file_and_default_key(path):
    source = (
        "import sys, cachebill; from tests.capture.helpers import *\n"
        "cachebill.record(sys.argv[1]).start()\n"
        "for turn_count in range(1, 11): send_request(build_request(turn_count))"
    )
    processes = [subprocess.Popen([sys.executable, "-c", source, path], cwd=REPOSITORY_ROOT) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert (len(read_leaves(path)), len(set(read_leaves(path)))) == (20, 10)


@requires_posix
def test_writer_makes_new_and_existing_files_private(path):
    path.touch(0o644)
    with cachebill.record(path), cachebill.record(path.with_name("new")):
        send_request()
    assert {stat.S_IMODE(file.stat().st_mode) for file in (path, path.with_name("new"))} == {0o600}


def test_writer_warns_once_and_resumes_after_full_disk(path, monkeypatch, caplog):
    original_write = os.write

    def write_partially(descriptor, data):
        original_write(descriptor, data[:10])
        raise OSError(28, "No space left on device")

    with cachebill.record(path):
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", write_partially)
            assert send_request().status_code == send_request().status_code == 200
        send_request()
    assert ["No space left" in message for message in caplog.messages] == [True]
    assert [bool(leaf) for leaf in read_leaves(path)] == [True]
    assert [*read_logs(path).gaps] == [LOST_CALLS_GAP]


@requires_posix
@pytest.mark.parametrize("mode", ["fingerprints", "text"])
@pytest.mark.parametrize("existing_content", ["", '{"cachebill":1,"failed":429}\n'])
def test_writer_marks_loss_when_disk_stays_full_until_exit(path, mode, existing_content):
    source = """
import logging, os, resource
logging.disable()
cachebill.record("calls.jsonl", text=sys.argv[1] == "text").start()
send_request()
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("calls.jsonl"),) * 2)
send_request()
os._exit(0)
"""
    path.write_text(existing_content)
    run_script(path.parent, source, mode)
    assert (len(read_leaves(path)), [*read_logs(path).gaps]) == (1, [LOST_CALLS_GAP])
    assert not cachebill.bill(path).complete


def test_writer_marks_loss_when_path_becomes_writable(path, caplog):
    path.mkdir()
    with cachebill.record(path):
        assert send_request().status_code == 200
        path.rmdir()
        send_request()
    assert "cannot record" in caplog.text
    log = read_logs(path)
    assert (len(log.calls), log.skipped, [*log.gaps]) == (1, 0, [LOST_CALLS_GAP])


@pytest.mark.parametrize(
    "rotate",
    [
        lambda path: path.rename(f"{path}.1"),
        lambda path: path.write_text(""),
        lambda path: path.write_text(path.read_text().partition("\n")[0] + "\n"),
    ],
    ids=["renamed", "emptied", "truncated"],
)
def test_writer_restarts_tree_after_rotation(path, rotate):
    with cachebill.record(path):
        send_request()
        send_request(build_request(2))
        rotate(path)
        send_request(build_request(3))
    assert all(read_leaves(path))


def test_writer_restarts_tree_when_other_process_refills_emptied_file(path):
    with cachebill.record(path):
        send_request()
        path.write_text("")
        run_script(path.parent, "with cachebill.record('calls.jsonl'): send_request(build_request(20))")
        send_request(build_request(2))
    assert [bool(leaf) for leaf in read_leaves(path)] == [True, True]


def test_reader_keeps_usage_and_warns_when_first_line_is_missing(path):
    with cachebill.record(path):
        send_request()
        send_request(build_request(2))
    path.write_text(path.read_text().partition("\n")[2])
    log = read_logs(path)
    assert (log.calls.get_call(0).usage.write, log.calls.get_call(0).prompt) == (2000, None)
    assert "not in this file" in log.problems[0].message


def test_line_length_does_not_grow_with_conversation(path):
    for turn_count in range(1, 101):
        with cachebill.record(path):
            send_request(build_request(turn_count))
    lines = path.read_text().splitlines()
    assert len(lines[99]) < 1.2 * len(lines[1])


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(
    ("lost_bytes", "padding", "call_count", "is_complete"),
    [(1, b"", 4, True), (50, b"", 3, False), (0, bytes(512), 4, False), (50, bytes(512), 3, False)],
    ids=["no-newline", "killed", "zero-filled", "zero-filled-line"],
)
def test_reader_keeps_recording_after_unterminated_line(path, text, lost_bytes, padding, call_count, is_complete):
    contents = []
    for clock in ("09:00", "10:00"):
        with cachebill.record(path, text=text):
            for turn_count in (1, 2):
                send_request(build_request(turn_count, clock))
        contents.append(path.read_bytes())
        path.unlink()
    path.write_bytes(contents[0][: -lost_bytes or None] + padding + contents[1])
    log = read_logs(path)
    assert [bool(call.prompt) for call in log.calls] == [True] * call_count
    assert cachebill.bill(path).complete == is_complete


@pytest.mark.parametrize("text", [False, True])
def test_bill_is_incomplete_when_recorded_response_has_no_output_count(path, text):
    response = {"model": "gpt-6-sol", "usage": {"prompt_tokens": 900}, "choices": [{"message": {"content": "Yes."}}]}
    with cachebill.record(path, text=text):
        send_request(url="http://127.0.0.1/v1/chat/completions", handler=lambda _: httpx.Response(200, json=response))
    assert list(read_logs(path).gaps) == [MISSING_OUTPUT_GAP]


@pytest.mark.parametrize("text", [False, True])
def test_reader_keeps_final_line_of_stream_when_older_copy_follows(path, text):
    writer = RecordingWriter(Destination(str(path), b"key", text))
    for duration, output in ((0.5, 1), (4.0, 300)):
        response = json.dumps({"model": "claude-sonnet-5", "usage": {"input_tokens": 10, "output_tokens": output}})
        request = json.dumps(build_request()).encode()
        writer.append_exchange(Exchange(URL, request, response, 200, 1.79e9, duration, Labels(), "stream-1"))
    content = path.read_bytes()
    path.write_bytes(content + content.splitlines(keepends=True)[0])
    assert [call.usage.output for call in read_logs(path).calls] == [300]


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("final_fields", [{}, {"id": "msg_1"}])
@pytest.mark.parametrize("has_partial_usage", [False, True])
def test_reader_counts_stream_once_when_file_is_rotated_while_it_is_open(path, text, final_fields, has_partial_usage):
    writer, request = RecordingWriter(Destination(str(path), b"key", text)), json.dumps(build_request()).encode()
    partial, final = (
        {"model": "claude-sonnet-5", "usage": {"input_tokens": 10, "output_tokens": output}} for output in (1, 300)
    )
    exchange = Exchange(URL, request, json.dumps(partial) * has_partial_usage, 200, 1.79e9, 0.5, Labels(), "stream-1")
    writer.append_exchange(exchange)
    rotated_path = path.rename(f"{path}.1")
    writer.append_exchange(replace(exchange, response=json.dumps(final | final_fields), duration=4.0))
    assert [call.usage.output for call in read_logs([path, rotated_path]).calls] == [300]
    result = cachebill.bill([path, rotated_path])
    assert (result.calls.priced, result.calls.duplicates, result.complete) == (1, 1, True)
