"""Reading one or two request bodies as a log, in the order given."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cachebill.core.call import Call
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.problems import CachebillError
from cachebill.logs.assembly import Log
from cachebill.logs.exchanges import UNREADABLE_PROMPT_SUFFIX, build_exchange_call
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.providers.routing import parse_endpoint
from cachebill.rates.catalog import Catalog
lazy from cachebill.core.calls import build_call_table

type RequestBody = dict[str, Any] | bytes
type RequestSource = str | os.PathLike[str] | RequestBody

_MAX_REQUEST_BYTES = 64_000_000
_PROMPT_FIELDS = ("messages", "contents", "input")


def read_requests(
    sources: Sequence[RequestSource], model: str | None, catalog: Catalog, dicts_are_requests: bool
) -> Log | None:
    """Return the log of `sources`, or None if they are not one request each and may be logs or rows of a log."""
    must_be_requests = any(
        isinstance(source, bytes) or (dicts_are_requests and isinstance(source, dict)) for source in sources
    )
    if not 0 < len(sources) <= 2:
        if must_be_requests:
            raise CachebillError(f"expected one request or two, but found {len(sources)}")
        return None
    exchanges = []
    for default_name, source in zip("AB", sources, strict=False):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else default_name
        try:
            exchanges.append((name, _load_exchange(source)))
        except (ValueError, OSError, RecursionError) as error:
            if must_be_requests:
                raise CachebillError(f"request {name} cannot be read: {error}") from None
            return None
    context = ParseContext(ReadSettings(catalog=catalog))
    calls = [_parse_call(context, name, exchange, model, catalog) for name, exchange in exchanges]
    return Log(build_call_table(CallBuffer(calls, context.tree)), problems=context.problems)


def _load_exchange(source: RequestSource) -> dict[str, Any]:
    """Return `source`, a bare body or an exchange with no response, as a row of an exchange log."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.is_file() or path.suffix.lower() == ".jsonl" or path.stat().st_size > _MAX_REQUEST_BYTES:
            raise ValueError("expected a JSON file")
        source = path.read_bytes()
    value = json.loads(source) if isinstance(source, bytes) else source
    exchange = value if isinstance(value, dict) and "request" in value else {"request": value}
    body = exchange["request"]
    if exchange.get("response") or not isinstance(body, dict) or "usage" in body or not body.keys() & _PROMPT_FIELDS:
        raise ValueError("expected a request body, with `messages`, `input` or `contents`")
    return exchange


def _parse_call(
    context: ParseContext, name: str, exchange: dict[str, Any], model: str | None, catalog: Catalog
) -> Call:
    """Return the call of `exchange`. `model` applies only if neither its body nor its URL names one."""
    context.file, body = name, exchange["request"]
    url_or_provider = str(exchange.get("url") or exchange.get("provider") or "")
    endpoint = catalog.resolve_endpoint(model) if model else None
    if endpoint and not (body.get("model") or body.get("modelId") or parse_endpoint(url_or_provider).model):
        body, url_or_provider = body | {"model": endpoint.model}, url_or_provider or endpoint.provider
    headers = exchange["headers"] if isinstance(exchange.get("headers"), dict) else None
    call = build_exchange_call(
        context, json.dumps(body).encode(), None, url_or_provider=url_or_provider, headers=headers
    )
    if call.prompt is None:
        raise CachebillError(str(context.problems[-1]).removesuffix(UNREADABLE_PROMPT_SUFFIX))
    return replace(call, file=name)
