"""The HTTP server: which requests it refuses, answers itself, passes through, or treats as model calls."""

import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Struct

from cachebill.capture.exchange import is_model_endpoint, is_model_request
from cachebill.capture.writer import Destination, RecordingWriter
from cachebill.core.keys import load_key
from cachebill.core.problems import CachebillError
from cachebill.optimizer.plan import Plan
from cachebill.proxy.addresses import Upstream, is_allowed_host, is_cross_origin
from cachebill.proxy.bodies import BodyBudget, BodyReader, RefusedRequestError
from cachebill.proxy.forwarding import MAX_HEADER_BYTES, UPSTREAM_ERRORS, UpstreamClient, relay_response
from cachebill.proxy.headers import filter_request_headers, hash_credential, parse_labels
from cachebill.proxy.keep_alive import KeepAliveScheduler
from cachebill.proxy.ledger import ProxyLedger
from cachebill.proxy.optimizer import OnlineOptimizer
from cachebill.proxy.parsing import WindowPool
from cachebill.proxy.pipeline import Pipeline, log_failure
from cachebill.proxy.request import ClientRequest
from cachebill.rates.catalog import load_catalog
from cachebill.rates.price_lists import load_price_lists

_OWN_PATH_PREFIX = "/_cachebill/"
_METRICS_PATH = f"{_OWN_PATH_PREFIX}metrics"
_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SHUTDOWN_TIMEOUT_SECONDS = 2.5
"""aiohttp waits this long twice for requests in flight, and then cancels them."""
_LISTEN_BACKLOG = 1024
_SILENT_LOGGER = logging.Logger("cachebill.proxy.http", logging.CRITICAL + 1)
"""aiohttp's log of a malformed request quotes its headers, credentials included."""


class ProxySettings(Struct, frozen=True):
    upstream: Upstream
    max_body_bytes: int = 64_000_000
    allowed_hosts: frozenset[str] = frozenset()
    """Names in a Host header that are accepted, beside loopback addresses."""
    recording_path: str | None = None
    rates_path: str | None = None
    optimizes: bool = False
    merges_cache_keys: bool = False
    plan: Plan | None = None
    keep_alive_budget: Decimal | None = None
    """In US dollars. None sends no pings."""


class ProxyServer:
    """Create it inside the event loop."""

    def __init__(self, settings: ProxySettings) -> None:
        windows = WindowPool(load_catalog(settings.rates_path))
        load_price_lists()  # Otherwise the first call would wait for them.
        self._settings, self._body_budget = settings, BodyBudget(settings.max_body_bytes)
        writer = _open_recording(settings.recording_path) if settings.recording_path else None
        # The recording's key gives an account the same label in every run.
        self._credential_key = writer.destination.key if writer else secrets.token_bytes(32)
        self.ledger = ledger = ProxyLedger(windows, writer)
        optimizer = None
        if settings.optimizes or settings.plan:
            optimizer = OnlineOptimizer(
                windows,
                is_losing=ledger.is_losing,
                plan=settings.plan,
                learns=settings.optimizes,
                merges_keys=settings.merges_cache_keys,
            )
        budget = settings.keep_alive_budget
        self._scheduler = None if budget is None else KeepAliveScheduler(ledger, budget)
        self._client = UpstreamClient(settings.upstream)
        self._pipeline = Pipeline(self._client, ledger, optimizer, self._scheduler)

    @asynccontextmanager
    async def serve(self, listener: socket.socket) -> AsyncIterator[None]:
        """Accept requests on `listener` inside the block. At its end, every call has reached the ledger."""
        server = web.Server(
            self._handle_request,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            access_log=None,
            logger=_SILENT_LOGGER,
        )
        runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=_LISTEN_BACKLOG).start()
            yield
        finally:
            await runner.cleanup()
            if self._scheduler:
                await self._scheduler.close()
            await self._client.close()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._check_sender(request)
            if request.raw_path.startswith(_OWN_PATH_PREFIX):
                return self._serve_metrics(request)
            with self._body_budget.open_reader() as reader:
                return await self._forward_request(request, reader)
        except RefusedRequestError as error:
            return _build_error_response(error.status, str(error))
        except aiohttp.WSServerHandshakeError as error:
            status = error.status if error.status >= 400 else 502
            return _build_error_response(status, f"the upstream answered the WebSocket handshake with {error.status}.")
        except web.HTTPBadRequest:
            return _build_error_response(400, "the WebSocket handshake is invalid.")
        except UPSTREAM_ERRORS as error:
            # The exception's message may quote the URL's query, which may hold a key.
            return _build_error_response(502, f"{self._settings.upstream.host} failed: {type(error).__name__}.")
        except Exception as error:
            log_failure("ProxyServer", type(error).__name__)
            raise

    def _check_sender(self, request: web.BaseRequest) -> None:
        if not is_allowed_host(request.headers.get("Host", ""), self._settings.allowed_hosts):
            raise RefusedRequestError(403, "the Host header is not a loopback address. See --allow-host.")
        if is_cross_origin(request.headers):
            raise RefusedRequestError(403, "requests from web pages are refused.")
        if not request.raw_path.startswith("/"):
            raise RefusedRequestError(403, "this is not a forward proxy. Use its address as the SDK's base URL.")

    def _serve_metrics(self, request: web.BaseRequest) -> web.Response:
        if request.path != _METRICS_PATH:
            raise RefusedRequestError(404, f"the only path under {_OWN_PATH_PREFIX} is {_METRICS_PATH}.")
        return web.Response(body=self.ledger.render_metrics(), headers={"Content-Type": _METRICS_CONTENT_TYPE})

    async def _forward_request(self, request: web.BaseRequest, reader: BodyReader) -> web.StreamResponse:
        url, headers = self._settings.upstream.resolve_target(request.raw_path), filter_request_headers(request.headers)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await self._client.relay_websocket(request, url, headers, self._settings.max_body_bytes)
        body = await reader.read_body(request)
        endpoint_url, _, query = url.partition("?")
        if request.method == "POST" and is_model_endpoint(endpoint_url):
            encoding = headers.get("Content-Encoding")
            content = reader.decompress_body(body, encoding) if encoding else body
            if is_model_request(endpoint_url, content):
                credential = hash_credential(request.headers, query, self._credential_key)
                labels = parse_labels(request.headers, credential)
                client_request = ClientRequest(
                    credential.digest, endpoint_url, content, labels, time.time(), credential.is_subscription
                )
                return await self._pipeline.forward_call(request, client_request, url, headers, body)
        return await relay_response(request, await self._client.send_request(request.method, url, headers, body))


def _open_recording(path: str) -> RecordingWriter:
    writer = RecordingWriter(Destination(os.path.abspath(os.path.expanduser(path)), load_key(None), stores_text=False))
    try:
        writer.create_file()
    except OSError as error:
        raise CachebillError(f"{path} cannot be written: {error.strerror}.") from None
    return writer


def _build_error_response(status: int, message: str) -> web.Response:
    """Return an error in a shape from which the Anthropic, OpenAI and Google SDKs all show `message`."""
    error = {"type": "proxy_error", "code": status, "message": f"cachebill proxy: {message}"}
    body = msgspec.json.encode({"type": "error", "error": error})
    return web.Response(status=status, body=body, content_type="application/json")
