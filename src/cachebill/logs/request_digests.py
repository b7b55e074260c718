"""The digest that tells two requests with one response id apart."""

from itertools import compress, count
from operator import not_

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from cachebill.providers.body_scans import RawList, scan_body

_MAX_MEMOIZED_BYTES = 12_000_000
_ENTRY_BYTES = 150


class _ElementEncoder:
    """Encodes each list element once, since most of a long body repeats an earlier one. Threads may share it."""

    def __init__(self) -> None:
        self._encoded_elements: dict[int, Raw] = {}
        self._memoized_bytes = 0

    def encode_elements(self, elements: RawList) -> list[Raw]:
        if self._memoized_bytes > _MAX_MEMOIZED_BYTES:
            self._encoded_elements, self._memoized_bytes = {}, 0
        encoded, keys = self._encoded_elements, elements.hashes
        for index in compress(count(), map(not_, map(encoded.__contains__, keys))):
            element = encoded[keys[index]] = Raw(_encode_compact(elements[index]))
            self._memoized_bytes += _ENTRY_BYTES + len(element)
        return [*map(encoded.__getitem__, keys)]


_ENCODER = _ElementEncoder()


def hash_request(body: bytes | Raw) -> int:
    """Return the digest of `body`, a JSON object, in compact form: a logger's spacing and escaping do not matter.

    Exports and recordings store it, so its value never changes.
    """
    if not (scan := scan_body(body)).fields:
        return xxh3_64_intdigest(_encode_compact(body))
    lists = {name: _ENCODER.encode_elements(elements) for name, elements in scan.lists.items()}
    return xxh3_64_intdigest(msgspec.json.encode(scan.fields | lists))


def _encode_compact(value: bytes | Raw) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(value))
