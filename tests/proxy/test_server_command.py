"""`cachebill proxy` as a command: its options, its child's environment, signals and exit codes."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cachebill.proxy.addresses import Upstream, build_child_environment, get_listener_url, open_listener
from tests.loopback import start_loopback_server

PROXY_URL = "http://127.0.0.1:8378"
POST_SCRIPT = """
import http.client, os
connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"), timeout=60)
connection.request("POST", "/v1/messages", '{"model": "claude-sonnet-5", "messages": []}')
print(connection.getresponse().status, flush=True)
"""


@pytest.fixture
def upstream_url(monkeypatch):
    monkeypatch.setenv("CACHEBILL_KEY", "test")
    with start_loopback_server() as server:
        yield server.url


def build_command(upstream_url, script, *options):
    child_command = [sys.executable, "-u", "-c", script]
    return [sys.executable, "-m", "cachebill", "proxy", "--upstream", upstream_url, *options, "--", *child_command]


@contextmanager
def start_process(command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_proxy_records_command_and_returns_its_exit_code(upstream_url, tmp_path):
    command = build_command(upstream_url, f"{POST_SCRIPT}raise SystemExit(7)", "--record", tmp_path / "calls.jsonl")
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (7, "200\n")
    assert '"read":1900' in (tmp_path / "calls.jsonl").read_text()


@pytest.mark.parametrize(("number", "expected_exit_code"), [(signal.SIGINT, 3), (signal.SIGTERM, 143)])
def test_proxy_forwards_signal_and_serves_until_command_exits(number, expected_exit_code, upstream_url):
    script = (
        "import signal, time\n"
        f"signal.signal(signal.SIGINT, lambda *_: (exec({POST_SCRIPT!r}, {{}}), exit(3)))\n"
        "print('ready'); time.sleep(60)"
    )
    with start_process(build_command(upstream_url, script), start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.communicate()[0] == ("200\n" if number == signal.SIGINT else "")
    assert process.returncode == expected_exit_code


def test_command_receives_terminal_interrupt_once(upstream_url):
    script = (
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]); print('ready'); signal.sigwait([signal.SIGINT])\n"
        f"{POST_SCRIPT}print(signal.SIGINT in signal.sigpending())"
    )
    acquire_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", acquire_terminal, *build_command(upstream_url, script)]
    controller, terminal = pty.openpty()
    with (
        open(controller, "wb", 0) as keyboard,
        start_process(command, stdin=terminal, start_new_session=True) as process,
    ):
        os.close(terminal)
        assert process.stdout.readline() == "ready\n"
        keyboard.write(b"\x03")
        assert process.communicate()[0] == "200\nFalse\n"


def test_command_is_still_served_after_proxy_is_killed(upstream_url):
    with start_process(build_command(upstream_url, f"{POST_SCRIPT}input(){POST_SCRIPT}")) as process:
        assert process.stdout.readline() == "200\n"
        process.kill()
        process.wait()
        # This returns only after the standby process has exited too, because it shares stderr.
        stdout, stderr = process.communicate("\n", timeout=60)
    assert stdout == "200\n"
    assert "not recorded" in stderr


def test_proxy_raises_its_open_file_limit_and_not_its_commands(upstream_url):
    script = (
        "import os, resource, socket\n"
        "print(resource.getrlimit(resource.RLIMIT_NOFILE)[0]); resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))\n"
        "port = int(os.environ['CACHEBILL_PROXY_URL'].rpartition(':')[2])\n"
        f"idle_connections = [socket.create_connection(('127.0.0.1', port)) for _ in range(100)]{POST_SCRIPT}"
    )
    command = ["sh", "-c", 'ulimit -Sn 50 && exec "$@"', "sh", *build_command(upstream_url, script)]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "50\n200\n"


def test_proxy_reports_missing_command(upstream_url, tmp_path):
    command = [sys.executable, "-m", "cachebill", "proxy", "--upstream", upstream_url, "--", tmp_path / "missing"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr == f"Error: {tmp_path / 'missing'} cannot be run: No such file or directory.\n"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--upstream localhost", "must start with https://"),
        ("--upstream http://user:dummy-secret@127.0.0.1", "no user, password or query"),
        ("--upstream {url}?key=dummy-secret", "no user, password or query"),
        ("--upstream http://127.0.0.1:99999", "not a valid URL"),
        ("--upstream {url} --port {port}", "Address already in use"),
        ("--upstream {url} --record {directory}", "cannot be written: Is a directory"),
        ("--upstream {url} --record --optimize", "needs a file name"),
        ("--upstream {url} --plan {directory}/missing.json", "missing.json"),
        ("--upstream {url} --merge-cache-keys", "needs --optimize"),
        ("--upstream {url} --keep-alive-budget 2", "needs --keep-alive"),
        ("--upstream {url} --keep-alive --keep-alive-budget nan", "expected an amount"),
    ],
)
def test_proxy_refuses_bad_option(options, expected_message, upstream_url, run, tmp_path):
    options = options.format(url=upstream_url, port=upstream_url.rpartition(":")[2], directory=tmp_path)
    result = run("proxy", *options.split())
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "dummy-secret" not in result.stderr


def test_proxy_names_plan_keys_that_it_cannot_apply(upstream_url, tmp_path):
    (plan := tmp_path / "plan.json").write_text('{"version": 1, "workloads": [{"model": "m", "pad_tokens": 9}]}')
    process = subprocess.run(build_command(upstream_url, "", "--plan", plan), capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stderr.startswith("Warning: the plan's pad_tokens for 'm' is not applied: it changes message text.")


def test_proxy_refuses_to_append_to_other_file(upstream_url, run, tmp_path):
    path = tmp_path / "package.json"
    path.write_text('{"name": "app"}')
    assert "is not a recording" in run("proxy", "--upstream", upstream_url, "--record", path).stderr
    assert path.read_text() == '{"name": "app"}'


def test_proxy_refuses_itself_as_upstream(run):
    with open_listener("127.0.0.1", 0) as listener:
        url, port = get_listener_url(listener), listener.getsockname()[1]
    assert "the proxy's own address" in run("proxy", "--upstream", url, "--port", port).stderr


@pytest.mark.parametrize(
    ("address", "expected_prefixes"),
    [
        ("https://api.anthropic.com", {"ANTHROPIC"}),
        ("https://api.openai.com/v1", {"OPENAI"}),
        ("https://api.deepseek.com", {"OPENAI"}),
        ("https://api.deepseek.com/anthropic", {"ANTHROPIC"}),
        ("https://generativelanguage.googleapis.com", {"GOOGLE"}),
        ("https://gateway.example.test", {"ANTHROPIC", "OPENAI", "GOOGLE"}),
    ],
)
def test_child_environment_redirects_only_sdks_that_upstream_serves(address, expected_prefixes):
    environment = build_child_environment({}, Upstream(address), PROXY_URL)
    assert {name.partition("_")[0] for name in environment} == {"CACHEBILL", *expected_prefixes}


@pytest.mark.parametrize(
    ("address", "expected_base_url"),
    [
        ("https://api.openai.com", "https://api.openai.com/v1"),
        ("https://api.openai.com/v1/", "https://api.openai.com/v1"),
        ("https://openrouter.ai/api", "https://openrouter.ai/api/v1"),
        ("https://example.test/v1beta/openai", "https://example.test/v1beta/openai"),
    ],
)
def test_openai_base_url_resolves_to_upstream_api(address, expected_base_url):
    upstream = Upstream(address)
    base_path = build_child_environment({}, upstream, PROXY_URL)["OPENAI_BASE_URL"].removeprefix(PROXY_URL)
    assert upstream.resolve_target(f"{base_path}/responses") == f"{expected_base_url}/responses"


def test_resolve_target_does_not_repeat_version():
    assert Upstream("https://example.test/v1").resolve_target("/v1/messages") == "https://example.test/v1/messages"


def test_child_environment_exempts_proxy_from_forward_proxy():
    environment = {"HTTP_PROXY": "http://example.test", "NO_PROXY": "internal.test"}
    child_environment = build_child_environment(environment, Upstream("https://api.anthropic.com"), PROXY_URL)
    assert child_environment["NO_PROXY"] == child_environment["no_proxy"] == "internal.test,127.0.0.1"
