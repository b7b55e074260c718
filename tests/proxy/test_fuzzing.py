"""Generated requests and responses through the whole proxy, on raw sockets. FUZZ_SCALE multiplies their number."""

import asyncio
import gzip
import json
import logging
import os
import re
import zlib
from compression import zstd
from contextlib import AsyncExitStack, suppress
from copy import deepcopy
from decimal import Decimal
from functools import reduce
from logging.handlers import BufferingHandler
from operator import getitem
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cachebill
from cachebill.proxy.addresses import Upstream, get_listener_url, open_listener
from cachebill.proxy.pipeline import log_failure
from cachebill.proxy.server import ProxyServer, ProxySettings
from tests.clients.provider import ENDPOINTS, Usage
from tests.proxy.mock_provider import encode_stream
from tests.proxy.proxy_process import API_PATHS
from tests.proxy.test_optimizer import generate_random_requests, normalize_content

fuzz = settings(
    max_examples=40 * int(os.environ.get("FUZZ_SCALE", "1")),
    derandomize="FUZZ_SCALE" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
REQUESTS = {api: [body for _, body in generate_random_requests(Random(1), api)][:4] for api in API_PATHS}
RESPONSES = {
    api: build_response(1, "Café", None, Usage(10, 2000, {"5m": 500}, 7))
    for api, build_response in ENDPOINTS.values()
    if api in API_PATHS
}
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
FIELD_NAMES = """cache_control prompt_cache_breakpoint prompt_cache_options prompt_cache_key service_tier speed system
    instructions input messages tools functions content output text type role ttl model usage thinking reasoning thread
    previous_response_id conversation mcp_servers tool_choice output_config background_options anthropic_beta function
    inference_geo max_tokens source data error id iterations cost server_tool_use defer_loading cachePoint""".split()  # noqa: SIM905
WORDS = ["", "text", "1h", "user", "system", "tool_use", "tool_result", "image", "document", "priority", "\ud83d", "{"]
NUMBERS = [0, -1, 1.5, 2**31, 2**64, 10**30, 1e308, float("nan"), float("inf")]
json_values = st.recursive(
    st.sampled_from([None, True, False, *WORDS, *NUMBERS]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(FIELD_NAMES), children, max_size=2)
    ),
    max_leaves=3,
)
apis = st.sampled_from(list(API_PATHS))
header_values = st.binary(max_size=12).map(lambda value: re.sub(rb"[\r\n]", b"", value))


def iter_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_paths(item, (*path, key))


def mutate_json(data, value):
    """Return a copy of `value` in which one or two fields are replaced by, or gain, a value of any type."""
    holder = [deepcopy(value)]
    for _ in range(data.draw(st.integers(1, 2))):
        *parent_path, key = data.draw(st.sampled_from(list(iter_paths(holder[0], (0,)))))
        parent = reduce(getitem, parent_path, holder)
        if isinstance(parent[key], dict) and data.draw(st.integers(0, 3)):
            parent, key = parent[key], data.draw(st.sampled_from(FIELD_NAMES))
        parent[key] = data.draw(json_values)
    return holder[0]


def mutate_bytes(data, content):
    """Return `content` truncated, or with a few bytes replaced."""
    index = data.draw(st.integers(0, len(content)))
    return content[:index] + data.draw(st.just(b"") | st.binary(max_size=3).map(lambda new: new + content[index + 1 :]))


def encode_json(value):
    return json.dumps(value).encode()


def build_message(first_line, body, headers=b""):
    return b"%b\r\nconnection: close\r\ncontent-length: %d\r\n%b\r\n%b" % (first_line, len(body), headers, body)


def build_request(api, body=None, headers=b""):
    first_line = b"POST %b HTTP/1.1\r\nhost: localhost" % API_PATHS[api].encode()
    return build_message(first_line, encode_json(REQUESTS[api][0]) if body is None else body, headers)


def build_response(body, headers=b""):
    return build_message(b"HTTP/1.1 200 OK", body, headers)


class Harness:
    """The proxy with every option, and an upstream that answers with the bytes that a test gives it."""

    async def start(self, stack, path):
        self.path, self.log = path, BufferingHandler(10**6)
        upstream = await stack.enter_async_context(await asyncio.start_server(self._respond, "127.0.0.1", 0))
        listener = stack.enter_context(open_listener("127.0.0.1", 0))
        self._port, url = listener.getsockname()[1], get_listener_url(upstream.sockets[0])
        options = {"recording_path": str(path), "optimizes": True, "keep_alive_budget": Decimal(0)}
        self.server = ProxyServer(ProxySettings(Upstream(url), **options))
        await stack.enter_async_context(self.server.serve(listener))

    async def _respond(self, reader, writer):
        with suppress(asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)\r\ncontent-length: (\d+)", head)
            self.received.append((head, await reader.readexactly(int(length[1]) if length else 0)))
            writer.write(self._response)
        writer.close()

    async def _send(self, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request)
        try:
            return await asyncio.wait_for(reader.read(), 20)
        finally:
            writer.close()

    def exchange(self, request, response):
        """Return the status and the body that the client gets, after checking that each call was recorded."""
        self._response, self.received, self._sequence = response, [], self._sequence + 1
        self.log.flush()
        log_failure.cache_clear()
        call_count, start_offset = self.server.ledger.totals.calls.total(), self.path.stat().st_size
        # A new credential in every few requests keeps the loss guard from turning the optimizer off.
        request = request.replace(b"\r\n", b"\r\nx-api-key: dummy-%d\r\n" % (self._sequence // 3), 1)
        head, _, body = self.runner.run(self._send(request)).partition(b"\r\n\r\n")
        with self.path.open("rb") as file:
            file.seek(start_offset)
            self.new_lines = file.readlines()
        assert [record.getMessage() for record in self.log.buffer] == []
        assert len(self.new_lines) == self.server.ledger.totals.calls.total() - call_count
        return int(head.split()[1]), body

    _sequence = 0


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEBILL_KEY", "test")
    harness, stack = Harness(), AsyncExitStack()
    with asyncio.Runner() as harness.runner:
        harness.runner.run(harness.start(stack, tmp_path / "calls.jsonl"))
        monkeypatch.setattr(logging.getLogger("cachebill"), "handlers", [harness.log])
        yield harness
        harness.runner.run(stack.aclose())
    assert harness.server.ledger.render_metrics()
    assert cachebill.report(harness.path).calls.priced


def check_relayed(proxy, api, request_body, response_body, request_headers=b"", response_headers=b""):
    request, response = (
        build_request(api, request_body, request_headers),
        build_response(response_body, response_headers),
    )
    assert proxy.exchange(request, response) == (200, response_body)


def describe_request(body):
    """Return `body` as JSON without cache settings, with its tools and keys sorted."""
    request = json.loads(body)
    if isinstance(request.get("tools"), list):
        request["tools"].sort(key=lambda tool: json.dumps(normalize_content(tool), sort_keys=True))
    return json.dumps(normalize_content(request), sort_keys=True)


@fuzz
@given(data=st.data(), api=apis)
def test_proxy_keeps_content_of_request_with_field_of_any_type(proxy, data, api):
    body = encode_json(mutate_json(data, data.draw(st.sampled_from(REQUESTS[api]))))
    check_relayed(proxy, api, body, encode_json(RESPONSES[api]))
    [(_, forwarded)] = proxy.received
    assert forwarded == body or describe_request(forwarded) == describe_request(body)


@fuzz
@given(data=st.data(), api=apis, encoding=st.sampled_from([None, *COMPRESSORS]))
def test_proxy_forwards_corrupt_request(proxy, data, api, encoding):
    body = mutate_bytes(data, COMPRESSORS.get(encoding, bytes)(encode_json(REQUESTS[api][0])))
    headers = f"content-encoding: {encoding}\r\n".encode() if encoding else b""
    check_relayed(proxy, api, body, encode_json(RESPONSES[api]), headers)
    [(_, forwarded)] = proxy.received
    assert forwarded == body or describe_request(forwarded) == describe_request(body)


@fuzz
@given(data=st.data(), api=apis, is_stream=st.booleans())
def test_proxy_records_response_with_field_of_any_type(proxy, data, api, is_stream):
    body = encode_json(mutate_json(data, RESPONSES[api]))
    if is_stream:
        events = [json.loads(event) for event in re.findall(rb"data: (\{.*)", build_stream(api))]
        body = b"".join(b"data: %b\n\n" % encode_json(event) for event in [*events, mutate_json(data, events[-1])])
    check_relayed(proxy, api, None, body)
    assert len(proxy.new_lines) == 1


def build_stream(api):
    return b"".join(encode_stream({"stream_options": {"include_usage": True}}, RESPONSES[api]))


@fuzz
@given(data=st.data(), api=apis, encoding=st.sampled_from([None, *COMPRESSORS]))
def test_proxy_records_stream_that_is_cut_or_corrupt(proxy, data, api, encoding):
    body = mutate_bytes(data, COMPRESSORS.get(encoding, bytes)(build_stream(api)))
    headers = f"content-type: text/event-stream\r\ncontent-encoding: {encoding or 'identity'}\r\n".encode()
    check_relayed(proxy, api, None, body, response_headers=headers)
    assert len(proxy.new_lines) == 1


HEADER_NAMES = """x-cachebill-session x-cachebill-tags x-cachebill-account x-litellm-tags helicone-property-team cookie
    user-agent anthropic-beta authorization accept-encoding content-encoding content-type expect x-other""".split()  # noqa: SIM905


@fuzz
@given(api=apis, name=st.sampled_from(HEADER_NAMES), value=header_values, is_in_response=st.booleans())
def test_proxy_relays_or_refuses_header_with_any_bytes(proxy, api, name, value, is_in_response):
    header, body = b"%b: %b\r\n" % (name.encode(), value), encode_json(RESPONSES[api])
    request_headers, response_headers = (b"", header) if is_in_response else (header, b"")
    result = proxy.exchange(build_request(api, None, request_headers), build_response(body, response_headers))
    is_invalid = re.search(rb"[\x00-\x08\x0a-\x1f\x7f]", value)
    assert result == (200, body) or (is_invalid and result[0] == (502 if is_in_response else 400))


def test_proxy_relays_response_with_control_characters_in_head(proxy):
    body = encode_json(RESPONSES["chat"])
    response = build_message(b"HTTP/1.1 200 \x00K", body, b"x-other: \x01\r\n")
    assert proxy.exchange(build_request("chat"), response) == (200, body)


def test_proxy_records_stream_that_is_cut_at_each_byte_of_its_final_usage(proxy):
    stream = build_stream("anthropic")
    start, end = stream.index(b"event: message_delta"), stream.index(b"event: message_stop")
    for length in range(start, end):
        head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        _, body = proxy.exchange(build_request("anthropic"), b"%b%x\r\n%b" % (head, len(stream), stream[:length]))
        assert not body.endswith(b"\r\n0\r\n\r\n")
    assert proxy.server.ledger.totals.calls == {"priced": end - start}


@fuzz
@given(data=st.data(), api=apis)
def test_proxy_never_returns_500_for_corrupt_response_head(proxy, data, api):
    head, separator, body = build_response(encode_json(RESPONSES[api])).partition(b"\r\n\r\n")
    proxy.exchange(build_request(api), head + separator + body)
    status, _ = proxy.exchange(build_request(api), mutate_bytes(data, head) + separator + body)
    assert status != 500
    assert len(proxy.new_lines) == 1


@pytest.mark.parametrize("api", API_PATHS)
def test_proxy_records_response_with_lone_surrogate_in_any_field(proxy, api):
    for *parent_path, key in list(iter_paths(RESPONSES[api]))[1:]:
        response = deepcopy(RESPONSES[api])
        reduce(getitem, parent_path, response)[key] = "\ud83d"
        check_relayed(proxy, api, None, encode_json(response))
        assert len(proxy.new_lines) == 1


@pytest.mark.parametrize("depth", [990, 300_000])
@pytest.mark.parametrize("api", API_PATHS)
def test_proxy_records_deeply_nested_json(proxy, api, depth):
    nested = b"[" * depth + b"]" * depth
    request, response = encode_json(REQUESTS[api][0]), encode_json(RESPONSES[api])
    check_relayed(proxy, api, request, response)
    check_relayed(proxy, api, request.replace(b'"string"', nested, 1), response)
    check_relayed(proxy, api, b'{"x":%b,%b' % (nested, request[1:]), response)
    assert proxy.server.ledger.totals.calls == {"priced": 3}
    check_relayed(proxy, api, request, b'{"x":%b,%b' % (nested, response[1:]))


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\nzz\r\n",
        b"GET /v1/realtime HTTP/1.1\r\nhost: localhost\r\nupgrade: websocket\r\nconnection: close\r\n\r\n",
        b"GET /\xff%zz?\xfe HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n",
        b"GET /v1/models HTTP/1.0\r\nhost: localhost\r\n\r\n",
    ],
)
def test_proxy_never_returns_500_for_unusual_request_head(proxy, request_bytes):
    response = build_response(encode_json(RESPONSES["chat"]))
    proxy.exchange(build_request("chat"), response)
    assert proxy.exchange(request_bytes, response)[0] in (200, 400, 502)
