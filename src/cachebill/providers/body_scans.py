"""One scan of a long request body, which its settings, its digest and its prompt all use."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

PROMPT_LISTS = ("tools", "functions", "system", "messages", "input", "contents")
_MIN_SCANNED_BYTES = 8192
_FIELDS_DECODER = msgspec.json.Decoder(dict[str, list[Raw] | dict[str, Any] | str | int | float | bool | None])


class RawList(list[Raw]):
    """The JSON text of each element of a list."""

    @cached_property
    def hashes(self) -> list[int]:
        return [*map(xxh3_64_intdigest, self)]


class BodyScan(Struct, frozen=True):
    body: bytes | Raw
    outline: bytes | Raw
    """The body with each of `lists` that is in `PROMPT_LISTS` emptied."""
    fields: dict[str, Any] = {}
    """Empty for a body that is short or is no valid object."""
    lists: dict[str, RawList] = {}
    """The fields that are lists."""


_last_scan = BodyScan(b"", b"")


def scan_body(body: bytes | Raw) -> BodyScan:
    """Return the fields of `body`. The last result is reused for the same object."""
    global _last_scan
    if (scan := _last_scan).body is body:
        return scan
    if len(body) >= _MIN_SCANNED_BYTES:
        with suppress(ValueError, RecursionError):  # The caller's own decoding reports it.
            fields = _FIELDS_DECODER.decode(body)
            lists = {name: RawList(value) for name, value in fields.items() if isinstance(value, list)}
            outline = msgspec.json.encode(fields | {name: () for name in PROMPT_LISTS if name in lists})
            scan = _last_scan = BodyScan(body, outline, fields, lists)
            return scan
    return BodyScan(body, body)
