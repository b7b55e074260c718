"""Sending a request upstream, and relaying the response to the client as it arrives."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from cachebill.capture.exchange import Exchange, suppress_and_log
from cachebill.proxy.addresses import Upstream
from cachebill.proxy.bodies import BodyCopy
from cachebill.proxy.headers import filter_response_headers, remove_control_characters
from cachebill.proxy.request import ClientRequest

MAX_HEADER_BYTES = 65_536
UPSTREAM_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_CONNECT_TIMEOUT_SECONDS = 30
_IDLE_CONNECTION_SECONDS = 4
"""Shorter than any common server's idle timeout, so that a request is not sent on a connection that is closing."""
_UNSENT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class UpstreamClient:
    """Adds no header, keeps no cookie, follows no redirect, and leaves response timeouts to the client."""

    def __init__(self, upstream: Upstream) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECONDS),
            proxy=upstream.forward_proxy,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def send_request(
        self, method: str, url: str, headers: CIMultiDict[str], body: bytes
    ) -> aiohttp.ClientResponse:
        """Return the response once its headers have arrived."""
        return await self._session.request(
            method, URL(url, encoded=True), headers=headers, data=body or None, allow_redirects=False
        )

    async def relay_websocket(
        self, request: web.BaseRequest, url: str, headers: CIMultiDict[str], max_message_bytes: int
    ) -> web.StreamResponse:
        """Return the client's WebSocket after relaying messages both ways until either side closes."""
        protocols = [name.strip() for name in headers.get("Sec-WebSocket-Protocol", "").split(",") if name]
        headers = CIMultiDict([item for item in headers.items() if not item[0].lower().startswith("sec-websocket-")])
        async with self._session.ws_connect(
            URL(url, encoded=True), headers=headers, protocols=protocols, max_msg_size=max_message_bytes
        ) as upstream_socket:
            selected = [upstream_socket.protocol] if upstream_socket.protocol else []
            client_socket = web.WebSocketResponse(protocols=selected, max_msg_size=max_message_bytes)
            await client_socket.prepare(request)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_relay_messages(client_socket, upstream_socket))
                tasks.create_task(_relay_messages(upstream_socket, client_socket))
        return client_socket

    async def close(self) -> None:
        await self._session.close()


class ModelCall:
    """One attempt at a model request, with a copy of as much of its response as has arrived."""

    def __init__(self, request: ClientRequest, body: bytes, on_first_byte: Callable[[], None] | None = None) -> None:
        self._request, self._body, self._on_first_byte = request, body, on_first_byte
        self._first_byte_seconds: float | None = None
        self._timestamp, self._monotonic_start = time.time(), time.monotonic()
        self._copy: BodyCopy | None = None
        self._status = 0

    async def send_request(
        self, client: UpstreamClient, url: str, headers: CIMultiDict[str], encoded_body: bytes
    ) -> aiohttp.ClientResponse:
        try:
            response = await client.send_request("POST", url, headers, encoded_body)
        except _UNSENT_ERRORS:
            self._status = 502  # After any other error the call may have been billed.
            raise
        self._status = response.status
        self._copy = BodyCopy(response.headers) if response.status < 300 else None
        return response

    def append_chunk(self, chunk: bytes) -> None:
        if not self._copy:
            return
        self._copy.append_chunk(chunk)
        if self._first_byte_seconds is None:
            self._first_byte_seconds = self._get_elapsed_seconds()
            if self._on_first_byte:
                self._on_first_byte()

    def build_exchange(self) -> Exchange:
        duration, response = self._get_elapsed_seconds(), ""
        with suppress_and_log():
            response = self._copy.decode_text() if self._copy else ""
        return Exchange(
            url=self._request.url,
            request=self._body,
            response=response,
            status=self._status,
            time=self._timestamp,
            duration=duration,
            labels=self._request.labels,
            first_byte_seconds=self._first_byte_seconds or 0,
        )

    def _get_elapsed_seconds(self) -> float:
        return round(time.monotonic() - self._monotonic_start, 6)


async def relay_response(
    request: web.BaseRequest, source: aiohttp.ClientResponse, observe_chunk: Callable[[bytes], object] = len
) -> web.StreamResponse:
    """Return the response after sending it to the client. If either side disconnects, so does the other."""
    headers = filter_response_headers(source.headers)
    # One write serves a response that arrived whole.
    is_whole = source.content.is_eof() and not source.content.exception() and "Content-Length" in headers
    response_type = web.Response if is_whole else web.StreamResponse
    response = response_type(
        status=source.status, reason=remove_control_characters(source.reason or ""), headers=headers
    )
    try:
        if isinstance(response, web.Response):
            response.body = body = source.content.read_nowait()
            observe_chunk(body)
        await response.prepare(request)
        while chunk := await source.content.readany():
            observe_chunk(chunk)
            await response.write(chunk)
        await response.write_eof()
    except UPSTREAM_ERRORS:
        # Ending the response normally would make a truncated stream look complete.
        if request.transport:
            request.transport.close()
    finally:
        source.release()  # Closes the connection unless the response was read to its end.
    return response


async def _relay_messages(
    source: web.WebSocketResponse | aiohttp.ClientWebSocketResponse,
    destination: web.WebSocketResponse | aiohttp.ClientWebSocketResponse,
) -> None:
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            data = message.data
            await (destination.send_str(data) if isinstance(data, str) else destination.send_bytes(data))
        if message.type is aiohttp.WSMsgType.CLOSE:
            await destination.close(code=message.data or aiohttp.WSCloseCode.OK, message=(message.extra or "").encode())
    await destination.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
