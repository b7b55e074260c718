"""Polars slows start-up and starts threads, so only the code that reads logs may import it."""

import subprocess
import sys

import pytest

import cachebill
from tests.loopback import start_loopback_server

RESPONSE = {"model": "claude-opus-5", "usage": {"input_tokens": 10, "output_tokens": 5}}


def imports_polars(code, directory):
    script = f"import sys, cachebill\nfrom cachebill.cli import main\n{code}\nprint('polars' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], cwd=directory, input="", capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.endswith("True\n")


def test_price_does_not_import_polars(tmp_path):
    assert not imports_polars(f"cachebill.price({RESPONSE}).to_dict()", tmp_path)


def test_record_does_not_import_polars(tmp_path):
    with start_loopback_server() as server:
        request = {"model": "claude-sonnet-5", "messages": [{"role": "user", "content": "Hello"}]}
        call = f"httpx.post('{server.url}/v1/messages', json={request}, trust_env=False)"
        assert not imports_polars(f"import httpx\nwith cachebill.record('calls.jsonl', key='test'): {call}", tmp_path)
    assert "claude-sonnet-5" in (tmp_path / "calls.jsonl").read_text()


@pytest.mark.parametrize(
    "command", ["--help", "estimate --model gpt-5.6-terra --prefix 12k --at 2026-12-15", "models", "count"]
)
def test_command_does_not_import_polars(command, tmp_path):
    assert not imports_polars(f"main({command.split()}, standalone_mode=False)", tmp_path)


def test_import_check_detects_polars_when_log_is_read(tmp_path):
    assert imports_polars(f"cachebill.bill([{RESPONSE}])", tmp_path)


@pytest.mark.parametrize(
    "command", ["bill", "report", "report --html a.html", "explain", "simulate", "optimize", "check --max-cost 1"]
)
def test_command_does_not_import_polars_before_readers_are_forked(command, write_log, tmp_path):
    write_log([RESPONSE])
    code = (
        "import cachebill.logs.reading as reading\n"
        "reading.create_splits = lambda *_, **__: sys.exit(print('polars' in sys.modules))\n"
        f"main({[*command.split(), 'calls.jsonl']}, standalone_mode=False)"
    )
    assert not imports_polars(code, tmp_path)


@pytest.mark.parametrize(
    "call", ["report_html('calls.jsonl')", "export('calls.jsonl', out='history.parquet', append=True)"]
)
def test_function_does_not_import_polars_before_readers_are_forked(call, write_log, tmp_path):
    cachebill.export(write_log([RESPONSE]), out=tmp_path / "history.parquet")
    code = (
        "import cachebill.logs.reading as reading\n"
        "reading.create_splits = lambda *_, **__: sys.exit(print('polars' in sys.modules))\n"
        f"cachebill.{call}"
    )
    assert not imports_polars(code, tmp_path)


def test_proxy_passes_no_allocator_setting_to_command(monkeypatch):
    monkeypatch.delenv("_RJEM_MALLOC_CONF", raising=False)
    child = [sys.executable, "-c", "import os; print('_RJEM_MALLOC_CONF' in os.environ)"]
    command = [sys.executable, "-m", "cachebill", "proxy", "--upstream", "http://127.0.0.1:9", "--", *child]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "False\n"
