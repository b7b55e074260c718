"""The transport, against an upstream that each test scripts. Both run in the test's event loop."""

import asyncio
import gzip
import json
from compression import zstd
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import wraps
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

import cachebill
from cachebill.proxy import server as server_module
from cachebill.proxy.addresses import Upstream, get_listener_url, open_listener
from cachebill.proxy.bodies import BodyBudget, BodyCopy
from cachebill.proxy.request import Rewrite
from cachebill.proxy.server import ProxyServer, ProxySettings

BODY = b'{ "messages":[{"role":"user","content":"caf\\u00e9 marmalade"}],\n"model" : "claude-sonnet-5", "n":1.50}'
CHANGED_BODY = BODY.replace(b"1.50", b"2")
USAGE = {"input_tokens": 100, "cache_read_input_tokens": 1900, "output_tokens": 7}
MESSAGE = {"type": "message", "model": "claude-sonnet-5", "usage": USAGE}
FIRST_EVENT = b"event: message_start\ndata: %s\n\n" % json.dumps({"type": "message_start", "message": MESSAGE}).encode()
LAST_EVENT = b'event: message_delta\ndata: {"type": "message_delta", "usage": {"output_tokens": 9}}\n\n'


@pytest.fixture(autouse=True)
def _set_fingerprint_key(monkeypatch):
    monkeypatch.setenv("CACHEBILL_KEY", "test")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.jsonl"


def run_in_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(asyncio.wait_for(test(**arguments), 30)))


async def respond_with_message(request):
    return web.json_response(MESSAGE)


async def start_stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(FIRST_EVENT)
    return response


@asynccontextmanager
async def start_proxy(respond=respond_with_message, path=None, **settings):
    """Yield a `client` for the proxy, the `requests` that reached the upstream, and the upstream's `runner`."""
    requests = []

    async def handle_request(request):
        requests.append(SimpleNamespace(target=request.raw_path, headers=request.headers, body=await request.read()))
        return await respond(request)

    runner = web.ServerRunner(web.Server(handle_request, handler_cancellation=True, auto_decompress=False))
    await runner.setup()
    with open_listener("127.0.0.1", 0) as upstream_listener, open_listener("127.0.0.1", 0) as listener:
        await web.SockSite(runner, upstream_listener).start()
        upstream, url = Upstream(get_listener_url(upstream_listener)), get_listener_url(listener)
        server = ProxyServer(ProxySettings(upstream, recording_path=path and str(path), **settings))
        try:
            async with server.serve(listener), aiohttp.ClientSession(url, auto_decompress=False) as client:
                yield SimpleNamespace(client=client, requests=requests, runner=runner, url=url)
        finally:
            await runner.cleanup()


async def post_body(proxy, body=BODY, target="/v1/messages", **options):
    async with proxy.client.post(URL(target, encoded=True), data=body, allow_redirects=False, **options) as response:
        return SimpleNamespace(status=response.status, headers=response.headers, body=await response.read())


def read_calls(path):
    return [json.loads(line)["call"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("body", [BODY, b'{"model": "m", "messages": [', b"\xff\x00"])
@pytest.mark.parametrize("target", ["/v1/messages?beta=true&a=%2F+b", "/v1/files/a%2Fb", "//v1/messages"])
@run_in_loop
async def test_proxy_forwards_target_and_body_unchanged(body, target, path):
    async with start_proxy(path=path) as proxy:
        response = await post_body(proxy, body, proxy.url + target)
    assert [(request.target, request.body) for request in proxy.requests] == [(target, body)]
    assert (response.status, response.body) == (200, json.dumps(MESSAGE).encode())


@run_in_loop
async def test_proxy_forwards_only_end_to_end_headers():
    headers = {"x-api-key": "dummy", "x-cachebill-session": "a", "connection": "x-hop", "x-hop": "1"}
    async with start_proxy() as proxy:
        await post_body(
            proxy,
            headers=headers | {"accept-encoding": "br, gzip"},
            skip_auto_headers=["accept", "user-agent", "content-type"],
        )
    received = {name.lower(): value for name, value in proxy.requests[0].headers.items()}
    assert received.pop("host") != proxy.url.removeprefix("http://")
    assert received == {"x-api-key": "dummy", "accept-encoding": "gzip", "content-length": str(len(BODY))}


@pytest.mark.parametrize("status", [307, 400, 429, 529])
@run_in_loop
async def test_proxy_relays_error_without_retry_or_cookie(status):
    headers = {"retry-after": "7", "location": "/elsewhere", "set-cookie": "id=1"}

    async def respond(request):
        return web.Response(status=status, body=b"no", headers=headers)

    async with start_proxy(respond) as proxy:
        response, _ = await post_body(proxy), await post_body(proxy)
    assert (response.status, response.body) == (status, b"no")
    assert {name: response.headers[name] for name in headers} == headers
    assert ["cookie" in request.headers for request in proxy.requests] == [False, False]


@run_in_loop
async def test_proxy_keeps_content_length_of_head_response():
    async with start_proxy() as proxy, proxy.client.head("/v1/models") as response:
        assert response.headers["content-length"] == str(len(json.dumps(MESSAGE)))


@run_in_loop
async def test_proxy_relays_event_before_stream_ends(path):
    was_received = asyncio.Event()

    async def respond(request):
        response = await start_stream(request)
        await was_received.wait()
        await response.write(LAST_EVENT)
        return response

    async with start_proxy(respond, path) as proxy, proxy.client.post("/v1/messages", data=BODY) as response:
        assert await response.content.readexactly(len(FIRST_EVENT)) == FIRST_EVENT
        was_received.set()
        assert await response.content.read() == LAST_EVENT
    assert read_calls(path)[0]["usage"] == {"uncached": 100, "read": 1900, "output": 9}


@run_in_loop
async def test_proxy_disconnects_client_when_upstream_disconnects(path):
    async def respond(request):
        response = await start_stream(request)
        request.transport.close()
        return response

    async with start_proxy(respond, path) as proxy:
        with pytest.raises(aiohttp.ClientPayloadError):
            await post_body(proxy)
    assert read_calls(path)[0]["usage"]["read"] == 1900


@run_in_loop
async def test_proxy_disconnects_upstream_when_client_disconnects(path):
    was_cancelled = asyncio.Event()

    async def respond(request):
        await start_stream(request)
        try:
            await asyncio.Event().wait()
        finally:
            was_cancelled.set()

    async with start_proxy(respond, path) as proxy:
        async with proxy.client.post("/v1/messages", data=BODY) as response:
            await response.content.readany()
        await was_cancelled.wait()
    assert read_calls(path)[0]["usage"]["read"] == 1900
    assert not cachebill.bill(path).complete


@run_in_loop
async def test_proxy_records_open_stream_at_shutdown(path, monkeypatch):
    monkeypatch.setattr(server_module, "_SHUTDOWN_TIMEOUT_SECONDS", 0.01)

    async def respond(request):
        await start_stream(request)
        await asyncio.Event().wait()

    async with aiohttp.ClientSession() as client, start_proxy(respond, path) as proxy:
        response = await client.post(f"{proxy.url}/v1/messages", data=BODY)
        await response.content.readany()
    assert read_calls(path)[0]["usage"]["read"] == 1900


@run_in_loop
async def test_proxy_returns_502_without_query_when_upstream_is_down(path):
    async with start_proxy(path=path) as proxy:
        await next(iter(proxy.runner.sites)).stop()
        response = await post_body(proxy, target="/v1/messages?key=dummy-secret")
    assert response.status == 502
    assert json.loads(response.body)["error"]["message"] == "cachebill proxy: 127.0.0.1 failed: ClientConnectorError."
    assert json.loads(path.read_text())["failed"] == 502


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
@run_in_loop
async def test_proxy_records_compressed_bodies_and_relays_them_compressed(encoding, compress, path):
    request_body, response_body = compress(BODY), compress(json.dumps(MESSAGE).encode())

    async def respond(request):
        return web.Response(body=response_body, headers={"content-encoding": encoding})

    async with start_proxy(respond, path) as proxy:
        response = await post_body(proxy, request_body, headers={"content-encoding": encoding})
    assert (proxy.requests[0].body, response.body) == (request_body, response_body)
    [call] = read_calls(path)
    assert call["prompt"]
    assert call["usage"]["read"] == 1900


@run_in_loop
async def test_proxy_relays_websocket_messages_and_close_code():
    async def respond(request):
        websocket = web.WebSocketResponse(protocols=["realtime"])
        await websocket.prepare(request)
        await websocket.send_bytes((await websocket.receive_str()).upper().encode())
        await websocket.close(code=4001)
        return websocket

    async with start_proxy(respond) as proxy:
        options = {"protocols": ["realtime"], "headers": {"authorization": "Bearer dummy"}}
        async with proxy.client.ws_connect("/v1/realtime", **options) as websocket:
            await websocket.send_str("hello")
            assert (websocket.protocol, await websocket.receive_bytes()) == ("realtime", b"HELLO")
            assert (await websocket.receive()).data == 4001
    assert proxy.requests[0].headers["authorization"] == "Bearer dummy"


@run_in_loop
async def test_recording_has_labels_and_no_text_or_credential(path):
    async with start_proxy(path=path) as proxy:
        own_headers = {"x-cachebill-session": "ours", "x-cachebill-tags": "team=search, canary"}
        await post_body(proxy, headers={"x-api-key": "secret-1", "session_id": "theirs"} | own_headers)
        await post_body(proxy, headers={"x-api-key": "secret-1", "x-claude-code-session-id": "theirs"})
        await post_body(proxy, target="/v1/messages?key=secret-2")
        await post_body(proxy, target="/v1/messages/count_tokens")
    first, second, third = (call["labels"] for call in read_calls(path))
    assert (first["session"], first["tags"]) == ("ours", [["canary", "true"], ["team", "search"]])
    assert second["session"] == "theirs"
    assert first["account"] == second["account"] != third["account"]
    assert "secret" not in path.read_text()
    assert "marmalade" not in path.read_text()


@run_in_loop
async def test_proxy_appends_to_recording_of_earlier_run(path):
    for _ in range(2):
        async with start_proxy(path=path) as proxy:
            await post_body(proxy, headers={"x-api-key": "dummy"})
    first, second = read_calls(path)
    assert first["labels"]["account"] == second["labels"]["account"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"host": "example.test"}, 403),
        ({"host": "localhost.example.test"}, 403),
        ({"host": "127.0.0.1@example.test"}, 403),
        ({"origin": "https://example.test"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "localhost:1234", "sec-fetch-mode": "cors"}, 200),
        ({"host": "[::1]:1234"}, 200),
        ({"host": "Sidecar:1234"}, 200),
    ],
)
@run_in_loop
async def test_proxy_checks_host_and_origin(headers, expected_status):
    async with start_proxy(allowed_hosts=frozenset(["sidecar"])) as proxy:
        assert (await post_body(proxy, headers=headers)).status == expected_status
        async with proxy.client.get("/_cachebill/metrics", headers=headers) as response:
            assert response.status == expected_status
    assert len(proxy.requests) == (expected_status == 200)


@pytest.mark.parametrize(
    ("head", "expected_status"),
    [
        ("GET {url}/v1/models HTTP/1.1", b"403"),
        ("GET /v1/models HTTP/1.1\r\nx-api-key: dummy-secret\x01", b"400"),
        ("POST /v1/messages HTTP/1.1\r\ncontent-length: 64000001\r\nexpect: 100-continue", b"413"),
        ("POST /v1/messages HTTP/1.1\r\ncontent-length: 64000000\r\nexpect: 100-continue", b"100"),
    ],
)
@run_in_loop
async def test_proxy_answers_request_head_without_logging_it(head, expected_status, caplog, capsys):
    async with start_proxy() as proxy:
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(proxy.url).port)
        writer.write(f"{head.format(url=proxy.url)}\r\nhost: localhost\r\n\r\n".encode())
        assert (await reader.readline()).split()[1] == expected_status
        writer.close()
    assert (proxy.requests, caplog.text, capsys.readouterr().err) == ([], "", "")


@pytest.mark.parametrize("is_chunked", [None, True])
@run_in_loop
async def test_proxy_refuses_body_over_limit(is_chunked):
    async with start_proxy(max_body_bytes=len(BODY)) as proxy:
        assert (await post_body(proxy, BODY + b" ", chunked=is_chunked)).status == 413
        assert (await post_body(proxy, BODY, chunked=is_chunked)).status == 200
    assert [request.body for request in proxy.requests] == [BODY]


@run_in_loop
async def test_proxy_returns_503_while_body_budget_is_used(monkeypatch):
    monkeypatch.setattr(server_module, "BodyBudget", lambda limit: BodyBudget(len(BODY), len(BODY)))
    was_refused = asyncio.Event()

    async def respond(request):
        response = await start_stream(request)
        await was_refused.wait()
        return response

    async with start_proxy(respond) as proxy:
        async with proxy.client.post("/v1/messages", data=BODY) as response:
            assert (await post_body(proxy)).status == 503
            was_refused.set()
            await response.read()
        assert (await post_body(proxy)).status == 200


def test_body_copy_keeps_first_and_last_events_of_long_stream():
    copy = BodyCopy({"Content-Type": "text/event-stream"})
    for chunk in (FIRST_EVENT, *[b'data: {"text": "%s"}\n\n' % (b"x" * 10_000)] * 4000, LAST_EVENT):
        copy.append_chunk(chunk)
    assert len(copy.data) <= 8_000_000
    assert copy.data.startswith(FIRST_EVENT)
    assert copy.data.endswith(LAST_EVENT)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
@pytest.mark.parametrize("chunk_size", [1, 1000])
def test_body_copy_decompresses_consecutive_frames(encoding, compress, chunk_size):
    copy, body = BodyCopy({"Content-Encoding": encoding}), compress(FIRST_EVENT) + compress(LAST_EVENT)
    for offset in range(0, len(body), chunk_size):
        copy.append_chunk(body[offset : offset + chunk_size])
    assert copy.data == FIRST_EVENT + LAST_EVENT


@pytest.mark.parametrize("chunk", [gzip.compress(b"x" * 1001), b"not gzip"], ids=["oversized", "corrupt"])
def test_body_copy_discards_unusable_body(chunk):
    copy = BodyCopy({"Content-Encoding": "gzip"}, max_bytes=1000)
    copy.append_chunk(chunk)
    assert copy.decode_text() == ""


@pytest.fixture
def hook_calls(monkeypatch):
    """Replace the optimizer with one that sends CHANGED_BODY, and return the names of the hooks that were called."""
    names = []

    class ScriptedOptimizer:
        def __init__(self, *_, **__):
            pass

        def rewrite(self, request):
            if request.labels.session == "raise":
                raise ValueError(request.body)
            return Rewrite(CHANGED_BODY)

        def __getattr__(self, name):
            return lambda *_: names.append(name)

    monkeypatch.setattr(server_module, "OnlineOptimizer", ScriptedOptimizer)
    return names


@pytest.mark.parametrize(
    ("statuses", "expected_bodies", "is_reported"),
    [
        ([200], [CHANGED_BODY], False),
        ([429], [CHANGED_BODY], False),
        ([500], [CHANGED_BODY], False),
        ([400, 200], [CHANGED_BODY, BODY], True),
        ([422, 200], [CHANGED_BODY, BODY], True),
        ([400, 400], [CHANGED_BODY, BODY], False),
    ],
)
@run_in_loop
async def test_proxy_sends_original_once_if_change_is_invalid(statuses, expected_bodies, is_reported, hook_calls, path):
    remaining_statuses = iter(statuses)

    async def respond(request):
        return web.json_response(MESSAGE, status=next(remaining_statuses))

    async with start_proxy(respond, path, optimizes=True) as proxy:
        assert (await post_body(proxy)).status == statuses[-1]
    assert [request.body for request in proxy.requests] == expected_bodies
    assert ("report_rejection" in hook_calls) == is_reported
    assert hook_calls[-2:] == ["release_writer", "observe"]
    assert len(path.read_text().splitlines()) == 1


@pytest.mark.parametrize("headers", [{"x-cachebill-session": "raise"}, {"content-digest": "sha-256=:a:"}])
@run_in_loop
async def test_proxy_sends_original_if_optimizer_raises_or_body_is_signed(headers, hook_calls, caplog):
    async with start_proxy(optimizes=True) as proxy:
        assert (await post_body(proxy, headers=headers)).status == 200
    assert proxy.requests[0].body == BODY
    assert "marmalade" not in caplog.text


@run_in_loop
async def test_ping_has_headers_of_its_call_and_skips_subscription(monkeypatch):
    senders = []

    class CollectingScheduler:
        def __init__(self, *_, **__):
            pass

        def observe(self, request, entry, send_ping, planned):
            senders.append(send_ping)

        async def close(self):
            pass

    monkeypatch.setattr(server_module, "KeepAliveScheduler", CollectingScheduler)
    async with start_proxy(keep_alive_budget=Decimal(1)) as proxy:
        await post_body(proxy, headers={"authorization": "Bearer sk-ant-oat01-dummy"})
        await post_body(proxy, headers={"authorization": "Bearer dummy", "chatgpt-account-id": "1"})
        await post_body(proxy, headers={"x-api-key": "dummy", "idempotency-key": "1"})
        [send_ping] = senders
        exchange = await send_ping(CHANGED_BODY)
    ping = proxy.requests[-1]
    assert (ping.body, ping.headers["x-api-key"], ping.headers.get("idempotency-key")) == (CHANGED_BODY, "dummy", None)
    assert (exchange.status, json.loads(exchange.response)) == (200, MESSAGE)
