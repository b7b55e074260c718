"""A model request as the client sent it, and as the proxy forwards it."""

from collections.abc import Awaitable, Callable, Hashable

from msgspec import Struct

from cachebill.capture.exchange import Exchange
from cachebill.core.call import Labels
from cachebill.optimizer.plan import StoredKeepAlive
from cachebill.proxy.prefixes import CacheAccess

type SendPing = Callable[[bytes], Awaitable[Exchange]]
"""Posts a body with the URL and headers of an earlier request. A failure is an exchange with status 0."""


class ClientRequest(Struct, frozen=True):
    account: str
    """A keyed hash of the credential. No state is shared between two accounts."""
    url: str
    """The upstream URL, without the query."""
    body: bytes
    labels: Labels
    time: float
    is_subscription: bool = False


class Rewrite(Struct, frozen=True):
    body: bytes
    """The bytes to send upstream: the same object as the request's body if nothing changed."""
    prefix_key: Hashable = None
    """Identifies the account, model and stable prefix that the policy was chosen for."""
    cache_access: CacheAccess | None = None
    as_sent_cache_key: str | None = None
    """The client's `prompt_cache_key`, if `body` has another."""
    planned_pings: StoredKeepAlive | None = None
