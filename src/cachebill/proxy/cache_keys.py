"""Which `prompt_cache_key` to send. A client's key may separate its tenants, so it is replaced only on request."""

from enum import Enum, auto
from functools import cache

from cachebill.capture.exchange import LOGGER
from cachebill.core.call import Endpoint, compute_digest
from cachebill.proxy.lru import LruCache

_MIN_SINGLE_USE_KEYS = 4
"""After this many cache keys on one prefix, none of them repeated, the client is assumed to generate one per call."""
_MIN_CONSECUTIVE_MISSES = 4
_KEY_ROUTING_PROVIDERS = ("openai", "x-ai", "mistral")
"""Each documents that requests with one `prompt_cache_key` tend to reach the server that has their prefix."""


class KeyMerging(Enum):
    """Which of the client's keys are replaced by the first key of their prefix."""

    NONE = auto()
    SINGLE_USE = auto()
    ALL = auto()


class CacheKeySelector:
    """The cache keys of one prefix. A recent key is always mapped to the same result."""

    def __init__(self) -> None:
        self._is_single_use = LruCache[int, bool](64)
        self._first_key = ""
        self._request_count = self._key_count = self._miss_count = 0

    def select_key(self, cache_key: str, merging: KeyMerging) -> str:
        """Return the key to send for the client's `cache_key`."""
        self._first_key = self._first_key or cache_key
        self._request_count += 1

        def classify_new_key() -> bool:
            self._key_count += 1
            return self._request_count == self._key_count >= _MIN_SINGLE_USE_KEYS

        is_single_use = self._is_single_use.get_or_create(compute_digest(cache_key), classify_new_key)
        if merging is KeyMerging.NONE:
            if is_single_use:
                _warn_single_use_keys()
            return cache_key
        return self._first_key if is_single_use or merging is KeyMerging.ALL else cache_key

    def add_read(self, read_tokens: int) -> None:
        """Count a call to a best-effort cache. Once a routing key is in use, a hit does not remove it."""
        if self._miss_count < _MIN_CONSECUTIVE_MISSES:
            self._miss_count = 0 if read_tokens else self._miss_count + 1

    def get_routing_key(self, endpoint: Endpoint, prefix_digest: int) -> str:
        """Return the key for a request that has none: empty, unless the prefix keeps missing and a key can help."""
        is_useful = self._miss_count >= _MIN_CONSECUTIVE_MISSES and endpoint.provider in _KEY_ROUTING_PROVIDERS
        return f"cachebill-{prefix_digest % 2**64:016x}" if is_useful and endpoint.api != "anthropic" else ""


@cache
def _warn_single_use_keys() -> None:
    LOGGER.warning(
        "cachebill proxy: requests with one prefix each have a new prompt_cache_key, which prevents cache hits. "
        "If the keys do not separate tenants, send a constant key or pass --optimize --merge-cache-keys."
    )
