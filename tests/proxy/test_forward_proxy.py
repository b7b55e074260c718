"""Reaching the upstream through HTTPS_PROXY. Every server is on loopback, as is any name under `localhost`."""

import base64
import os
import select
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cachebill.core.problems import CachebillError
from cachebill.proxy.addresses import Upstream
from tests.proxy.proxy_process import post_request, run_proxy

HOST = "provider.localhost"
BODY = {"model": "claude-sonnet-5", "messages": []}


class Handler(BaseHTTPRequestHandler):
    """An upstream for POST, and for CONNECT a forward proxy that tunnels to the server's `tunnel_port`."""

    def do_POST(self):
        self.server.requests.append((self.requestline, self.headers))
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def do_CONNECT(self):
        self.server.requests.append((self.requestline, self.headers))
        if not self.server.tunnel_port:
            self.send_error(407)
            return
        with socket.create_connection(("127.0.0.1", self.server.tunnel_port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {upstream: self.connection, self.connection: upstream}
            while chunk := (source := select.select(peers, [], [])[0][0]).recv(65_536):
                peers[source].sendall(chunk)

    def log_message(self, *arguments):
        pass


@contextmanager
def run_server(tls_context=None, tunnel_port=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.tunnel_port = [], tunnel_port
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def _clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def tls_context(tmp_path, monkeypatch):
    """Return a server's context with a new certificate for `HOST`, which child processes trust."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out certificate.pem"
    names = ["-subj", f"/CN={HOST}", "-addext", f"subjectAltName=DNS:{HOST}"]
    subprocess.run(["openssl", "req", *options.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    return context


def test_proxy_tunnels_through_https_proxy_and_keeps_each_credential_to_its_hop(tls_context, monkeypatch):
    with run_server(tls_context) as upstream, run_server(tunnel_port=upstream.server_port) as forward_proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"user:dummy@127.0.0.1:{forward_proxy.server_port}")
        with run_proxy(f"https://{HOST}:{upstream.server_port}") as proxy:
            response = post_request(proxy.url, "anthropic", BODY)
    assert (response.status, response.body) == (200, b"{}")
    [(connect_line, connect_headers)], [(_, headers)] = forward_proxy.requests, upstream.requests
    assert connect_line == f"CONNECT {HOST}:{upstream.server_port} HTTP/1.1"
    assert connect_headers["proxy-authorization"] == f"Basic {base64.b64encode(b'user:dummy').decode()}"
    assert (connect_headers["x-api-key"], headers["x-api-key"], headers["proxy-authorization"]) == (None, "dummy", None)


def test_proxy_returns_502_without_password_when_https_proxy_refuses(monkeypatch):
    with run_server() as forward_proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:dummy-secret@127.0.0.1:{forward_proxy.server_port}")
        with run_proxy(f"https://{HOST}:{forward_proxy.server_port}") as proxy:
            response = post_request(proxy.url, "anthropic", BODY)
    assert (response.status, len(forward_proxy.requests)) == (502, 1)
    assert "dummy-secret" not in response.body.decode() + proxy.summary


@pytest.mark.parametrize(
    ("variables", "upstream_url", "expected"),
    [
        ({"ALL_PROXY": "http://localhost:1"}, f"https://{HOST}", "http://localhost:1"),
        ({"ALL_PROXY": "socks5://localhost:1", "https_proxy": "localhost:2"}, f"https://{HOST}", "http://localhost:2"),
        ({"HTTP_PROXY": "http://localhost:1"}, f"https://{HOST}", None),
        ({"HTTP_PROXY": "http://localhost:1"}, "http://127.0.0.1:2", None),
        ({"HTTPS_PROXY": "http://localhost:1", "NO_PROXY": "other, .localhost"}, f"https://{HOST}", None),
        ({"HTTPS_PROXY": "http://localhost:1", "NO_PROXY": f"{HOST}:8443"}, f"https://{HOST}:8443", None),
    ],
)
def test_upstream_selects_forward_proxy_from_environment(monkeypatch, variables, upstream_url, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Upstream(upstream_url).forward_proxy == expected


@pytest.mark.parametrize("address", ["socks5://user:dummy-secret@localhost:1", "user:dummy-secret@localhost:99999"])
def test_upstream_refuses_unusable_forward_proxy_without_quoting_it(monkeypatch, address):
    monkeypatch.setenv("HTTPS_PROXY", address)
    with pytest.raises(CachebillError, match="HTTPS_PROXY must be") as error:
        Upstream(f"https://{HOST}")
    assert "dummy-secret" not in str(error.value)
