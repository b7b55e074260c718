"""The proxy's addresses: its one upstream, its listener, the names that it answers to, and the SDKs' base URLs."""

import os
import re
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from cachebill.core.problems import CachebillError
from cachebill.providers.routing import is_provider_address

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
_VERSION_SEGMENT = re.compile(r"/v\d+[a-z\d]*(/|$)")


class Upstream:
    """The base URL to which every request is sent."""

    def __init__(self, address: str) -> None:
        # The messages do not quote `address`, which may hold a credential.
        try:
            url = URL(address.strip())
            self.host = url.raw_host or ""
        except ValueError:
            raise CachebillError("--upstream is not a valid URL. Example: https://api.anthropic.com") from None
        if url.scheme not in ("http", "https") or not self.host:
            raise CachebillError("--upstream must start with https:// or http://. Example: https://api.anthropic.com")
        if "@" in url.raw_authority or url.query_string or url.fragment:
            raise CachebillError("--upstream must have no user, password or query. The client sends the credentials.")
        self.base_url = str(url).rstrip("/")
        self._port = url.port
        self.path = url.raw_path.rstrip("/")
        self.forward_proxy = _find_forward_proxy(url)

    def check_not_listener(self, listener: socket.socket) -> None:
        if is_loopback(self.host) and self._port == listener.getsockname()[1]:
            raise CachebillError("--upstream is the proxy's own address. Name the provider, or another --port.")

    def resolve_target(self, target: str) -> str:
        """Return the upstream URL of `target`, a path and query. `/v1` is not repeated if both have it."""
        has_version_twice = self.path.endswith("/v1") and target.startswith("/v1/")
        return self.base_url + (target.removeprefix("/v1") if has_version_twice else target)


def _find_forward_proxy(upstream_url: URL) -> str | None:
    """Return the URL in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY that the SDKs would use for `upstream_url`, if any."""
    proxies, host = getproxies(), upstream_url.raw_host or ""
    scheme = upstream_url.scheme if upstream_url.scheme in proxies else "all"
    if scheme not in proxies or is_loopback(host) or proxy_bypass(f"{host}:{upstream_url.port}"):
        return None
    address = proxies[scheme].strip()
    with suppress(ValueError):
        url = URL(address if "://" in address else f"http://{address}")
        if url.scheme in ("http", "https") and url.host:
            return str(url)
    raise CachebillError(
        f"{scheme.upper()}_PROXY must be an http:// or https:// URL. Change it, or add {host} to NO_PROXY."
    )


def open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise CachebillError(f"the proxy cannot listen on {host}, port {port}: {reason}.") from None


def get_listener_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return str(URL.build(scheme="http", host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port=port))


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_allowed_host(host_header: str, allowed_hosts: Collection[str]) -> bool:
    """Return whether `host_header` is a loopback address or one of `allowed_hosts`. This prevents DNS rebinding."""
    match = _HOST_HEADER.fullmatch(host_header.lower())
    return bool(match and ((host := match[1] or match[2]) in allowed_hosts or is_loopback(host)))


def is_cross_origin(headers: Mapping[str, str]) -> bool:
    """Return whether a browser sent the request on behalf of a page that the proxy did not serve."""
    own_origin = f"http://{headers.get('Host')}"
    return headers.get("Origin", own_origin) != own_origin or headers.get("Sec-Fetch-Site", "").endswith("-site")


def build_child_environment(environment: Mapping[str, str], upstream: Upstream, proxy_url: str) -> dict[str, str]:
    """Return `environment` with the base URL variables of the SDKs that `upstream` serves.

    Setting another provider's variable would send that provider's key and prompts to this upstream.
    """
    openai_url = proxy_url if _VERSION_SEGMENT.search(upstream.path) else f"{proxy_url}/v1"
    variables_by_sdk = {
        "anthropic": {"ANTHROPIC_BASE_URL": proxy_url, "ANTHROPIC_API_URL": proxy_url},
        "openai": {"OPENAI_BASE_URL": openai_url, "OPENAI_API_BASE": openai_url},
        "google": {"GOOGLE_GEMINI_BASE_URL": proxy_url},
    }
    sdk = _detect_sdk(upstream)
    child_environment = {**environment, "CACHEBILL_PROXY_URL": proxy_url}
    for variables in [variables_by_sdk[sdk]] if sdk else variables_by_sdk.values():
        child_environment |= variables
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        # A forward proxy cannot reach this machine's loopback address.
        exceptions = environment.get("no_proxy") or environment.get("NO_PROXY")
        if exceptions != "*":
            exceptions = ",".join(filter(None, (exceptions, urlsplit(proxy_url).hostname)))
            child_environment |= {"NO_PROXY": exceptions, "no_proxy": exceptions}
    return child_environment


def _detect_sdk(upstream: Upstream) -> str:
    """Return the one SDK that `upstream` is for, or an empty string for a gateway that may serve all of them."""
    if (last_segment := upstream.path.rpartition("/")[2]) in ("anthropic", "openai"):
        return last_segment
    if upstream.host.endswith(".anthropic.com"):
        return "anthropic"
    if upstream.host.endswith(".googleapis.com"):
        return "google"
    return "openai" if is_provider_address(upstream.base_url) else ""
