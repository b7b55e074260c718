"""Decoding a request body, and rejecting one that has the wrong structure."""

import json
from typing import Any

import msgspec

from cachebill.providers.body_scans import PROMPT_LISTS, scan_body
from cachebill.providers.fields import Json

Body = bytes | msgspec.Raw

NULL = msgspec.Raw(b"null")


class MalformedRequestError(ValueError):
    """The body is not a request of the API that it was sent to. The message never quotes it."""


def decode[T](body: Body, schema: type[T]) -> T:
    """Return `body` decoded as `schema`. Raises `MalformedRequestError` if it does not fit."""
    try:
        try:
            return msgspec.json.decode(body, type=schema)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Text truncated in the middle of an emoji leaves a lone surrogate, which only the standard library accepts.
            repaired = json.dumps(json.loads(bytes(body)), ensure_ascii=False).encode(errors="replace")
            return msgspec.json.decode(repaired, type=schema)
    except ValueError as error:
        raise MalformedRequestError(f"the request body cannot be read: {error}") from None


def decode_request[T](body: Body, schema: type[T]) -> T:
    """Return `decode` of a request, in whose `schema` each field of `PROMPT_LISTS` is a `Raw` or a list of them."""
    scan = scan_body(body)
    request = decode(scan.outline, schema)
    for name, elements in scan.lists.items():
        if name in PROMPT_LISTS and (empty := getattr(request, name, None)) is not None:
            setattr(request, name, elements if isinstance(empty, list) else msgspec.Raw(msgspec.json.encode(elements)))
    return request


def require_object(value: Any, description: str) -> Json:
    if not isinstance(value, dict):
        raise MalformedRequestError(f"the request body cannot be read: {description} should be a JSON object")
    return value


def split_parts(content: Any, json_path: str) -> list[tuple[str, Json]]:
    """Return each part of `content` with its JSON path. A string stands for one text part."""
    if isinstance(content, list):
        return [(f"{json_path}[{index}]", _to_part(part)) for index, part in enumerate(content)]
    return [] if content is None or content == "" else [(json_path, _to_part(content))]


def _to_part(part: Any) -> Json:
    return {"type": "text", "text": part} if isinstance(part, str) else require_object(part, "each part of the content")
