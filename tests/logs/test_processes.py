import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from cachebill.cli import main
from cachebill.core.call_buffer import CallBuffer
from tests.rows import build_usage_row

# As in a user's script or notebook cell, there is no `__main__` guard.
READ_SCRIPT = """
import os, sys, cachebill
from cachebill.core.executor import map_in_processes
from cachebill.logs import split_planning
split_planning.create_splits.__defaults__ = (2000,)
os.register_at_fork(after_in_child=lambda: os.write(1, b"forked "))
exec(sys.argv[2])
print(*map_in_processes(abs, [-1, -2, -3]), flush=True)
print(cachebill.bill(sys.argv[1]).cost.total.normalize())
"""
START_THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def start_python(*arguments):
    """Return a Python process with two cores and the default SIGINT handler, which a background job lacks."""
    # A handler, unlike SIG_IGN, is reset to the default in the child.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, *arguments], env=os.environ | {"PYTHON_CPU_COUNT": "2"}, **pipes)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def run_python(*arguments):
    """Return stdout, stderr and the exit code. The output ends only when the workers, which share it, have exited."""
    with start_python(*arguments) as process:
        try:
            return *process.communicate(timeout=120), process.returncode
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(
    ("setup", "expected_output"),
    [("", b"forked forked 1 2 3\n"), (START_THREAD, b"1 2 3\n"), ("import polars", b"1 2 3\n")],
    ids=["single-threaded", "python-thread", "native-threads"],
)
def test_unguarded_script_forks_only_without_threads(write_log, tmp_path, setup, expected_output):
    (tmp_path / "script.py").write_text(READ_SCRIPT)
    arguments = "-Werror", tmp_path / "script.py", write_log([build_usage_row()] * 100), setup
    stdout, stderr, exit_code = run_python(*arguments)
    assert (stderr, exit_code) == (b"", 0)
    assert stdout.startswith(expected_output)
    assert stdout.endswith(b"0.75\n")


@requires_posix
@pytest.mark.parametrize("function", ["time.sleep", "bytes"], ids=["busy", "sending-results"])
def test_map_in_processes_terminates_workers_on_interrupt(function):
    script = f"""
import os, signal, time
from contextlib import closing
from cachebill.core.executor import map_in_processes
try:
    with closing(map_in_processes({function}, [0, 0, 0, *[50_000_000] * 50])) as results:
        for _ in zip(range(3), results):
            time.sleep(0.03)
        signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("stopped")
"""
    assert run_python("-c", script) == (b"stopped\n", b"", 0)


@requires_posix
@pytest.mark.parametrize("setup", ["", START_THREAD], ids=["fork", "spawn"])
def test_workers_exit_when_parent_is_killed(setup):
    script = f"""
import os, time
from cachebill.core.executor import map_in_processes
{setup}
for _ in map_in_processes(time.sleep, [0, 0, 200, 200]):
    os.kill(os.getpid(), 9)
"""
    stdout, _, exit_code = run_python("-c", script)
    assert (stdout, exit_code) == (b"", -signal.SIGKILL)


def test_map_in_processes_reports_dead_worker():
    script = "import os; from cachebill.core.executor import map_in_processes; list(map_in_processes(os._exit, [1, 1]))"
    assert b"CachebillError: a worker process died" in run_python("-c", script)[1]


def test_cli_reports_memory_error_without_traceback(write_log, monkeypatch):
    monkeypatch.setattr(CallBuffer, "merge", Mock(side_effect=MemoryError))
    result = CliRunner().invoke(main, ["check", str(write_log([build_usage_row()]))])
    assert result.exit_code == 2
    assert result.stderr.startswith("Error: out of memory.")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_cli_reports_full_disk_without_traceback(write_log):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "cachebill", "bill", write_log([build_usage_row()])]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr) == (2, "Error: the result cannot be written: No space left on device.\n")


@requires_posix
def test_cli_prints_no_error_on_closed_pipe(write_log):
    with start_python("-m", "cachebill", "bill", write_log([build_usage_row()])) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@requires_posix
def test_cli_exits_quietly_on_interrupt_while_reading(write_log):
    with start_python("-m", "cachebill", "bill", "-") as process:
        # More than a pipe holds, so the command is reading by the time that this returns.
        process.stdin.write(write_log([build_usage_row()] * 2000).read_bytes())
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(timeout=120), process.returncode) == (b"", b"", 130)
