"""The steps of one model call: rewrite, forward, fall back to the original, and account for it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from aiohttp import web
from msgspec.structs import replace
from multidict import CIMultiDict

from cachebill.capture.exchange import LOGGER, Exchange
from cachebill.proxy.bodies import restrict_encodings
from cachebill.proxy.forwarding import UPSTREAM_ERRORS, ModelCall, UpstreamClient, relay_response
from cachebill.proxy.keep_alive import KeepAliveScheduler
from cachebill.proxy.ledger import ProxyLedger
from cachebill.proxy.optimizer import OnlineOptimizer
from cachebill.proxy.request import ClientRequest, Rewrite

_INVALID_REQUEST_STATUSES = (400, 413, 422)
_PING_TIMEOUT_SECONDS = 120
_BODY_INTEGRITY_HEADERS = ("Content-Encoding", "Content-MD5", "Content-Digest", "Digest", "Signature", "X-Amz-Date")
"""With any of these, a changed body would no longer match its headers."""


class Pipeline:
    """An exception in the optimizer, the ledger or the scheduler never fails the client's request."""

    def __init__(
        self,
        client: UpstreamClient,
        ledger: ProxyLedger,
        optimizer: OnlineOptimizer | None,
        scheduler: KeepAliveScheduler | None,
    ) -> None:
        self._client, self._ledger, self._optimizer, self._scheduler = client, ledger, optimizer, scheduler

    async def forward_call(
        self, http_request: web.BaseRequest, request: ClientRequest, url: str, headers: CIMultiDict[str], body: bytes
    ) -> web.StreamResponse:
        """Return the relayed response. `body` is `request.body` as it arrived, which may be compressed."""
        if accept_encoding := headers.get("Accept-Encoding"):
            headers["Accept-Encoding"] = restrict_encodings(accept_encoding)
        is_mutable = not any(name in headers for name in _BODY_INTEGRITY_HEADERS)
        optimization = _Optimization(self._optimizer if is_mutable else None, request)
        sent, call = optimization.rewrite, None
        try:
            wait_seconds = await optimization.wait_for_writer()
            is_changed = sent.body is not request.body
            call = ModelCall(request, sent.body, optimization.release_writer)
            response = await call.send_request(self._client, url, headers, sent.body if is_changed else body)
            if is_changed and response.status in _INVALID_REQUEST_STATUSES:
                response.release()
                sent, call = Rewrite(request.body), ModelCall(request, request.body, optimization.release_writer)
                response = await call.send_request(self._client, url, headers, body)
                if response.status < 300:
                    optimization.report_rejection()
            return await relay_response(http_request, response, call.append_chunk)
        finally:
            optimization.release_writer()
            if not call:  # The client disconnected at the gate, so the expected write never happens.
                optimization.report_outcome(ModelCall(request, sent.body).build_exchange())
            else:
                exchange = call.build_exchange()
                entry = _run_hook(self._ledger.add, request, sent, exchange, wait_seconds)
                optimization.report_outcome(exchange)
                if self._scheduler and is_mutable and not request.is_subscription:
                    # Without its body, so that the scheduler's limit on stored bytes holds.
                    send_ping = partial(self._send_ping, replace(request, body=b""), url, headers)
                    _run_hook(self._scheduler.observe, request, entry, send_ping, sent.planned_pings)

    async def _send_ping(self, request: ClientRequest, url: str, headers: CIMultiDict[str], body: bytes) -> Exchange:
        headers = headers.copy()
        headers.popall("Idempotency-Key", None)  # The provider would replay the earlier response.
        call = ModelCall(request, body)
        with suppress(*UPSTREAM_ERRORS):
            async with asyncio.timeout(_PING_TIMEOUT_SECONDS):
                async with await call.send_request(self._client, url, headers, body) as response:
                    async for chunk in response.content.iter_any():
                        call.append_chunk(chunk)
        return call.build_exchange()


class _Optimization:
    """The optimizer's part in one request. If there is no optimizer, or it raises, the request is unchanged."""

    def __init__(self, optimizer: OnlineOptimizer | None, request: ClientRequest) -> None:
        rewrite = _run_hook(optimizer.rewrite, request) if optimizer else None
        self._optimizer, self._request = optimizer if rewrite else None, request
        self.rewrite = rewrite or Rewrite(request.body)

    async def wait_for_writer(self) -> float:
        """Return the seconds for which the request waited for another's cache write."""
        if not (self._optimizer and self.rewrite.cache_access and self.rewrite.cache_access.awaited_write):
            return 0
        start_time = time.monotonic()
        await self._optimizer.wait_for_writer(self.rewrite)
        return time.monotonic() - start_time

    def release_writer(self) -> None:
        if self._optimizer:
            _run_hook(self._optimizer.release_writer, self.rewrite)

    def report_rejection(self) -> None:
        if self._optimizer:
            _run_hook(self._optimizer.report_rejection, self._request, self.rewrite)

    def report_outcome(self, exchange: Exchange) -> None:
        if self._optimizer:
            _run_hook(self._optimizer.observe, self._request, self.rewrite, exchange)


def _run_hook[**P, R](hook: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R | None:
    """Return the result of `hook`, or None if it raises."""
    try:
        return hook(*args, **kwargs)
    except Exception as error:
        log_failure(hook.__qualname__, type(error).__name__)
        return None


@cache
def log_failure(function_name: str, error_name: str) -> None:
    """Log a warning, once. It omits the exception's message, which may quote a prompt or a credential."""
    LOGGER.warning("cachebill proxy: %s raised %s on a request. Please report this bug.", function_name, error_name)
