"""Which headers are forwarded, and what a request's headers say about its account, session and tags."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from multidict import CIMultiDict, CIMultiDictProxy

from cachebill.core.call import Labels
from cachebill.logs.labels import Fields, build_labels, parse_request_headers, select_listed_tags, select_tags

_HOP_BY_HOP_HEADERS = frozenset(
    ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection")
) | {"te", "trailer", "transfer-encoding", "upgrade"}
_REGENERATED_HEADERS = frozenset(("host", "content-length", "expect"))
_OWN_HEADER_PREFIX = "x-cachebill-"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")

_CREDENTIAL_HEADER = re.compile(
    r"auth|secret|passw|credential|jwt|token$|^key$|(?<!idempotency)[-_]key$|apikey"
    r"|organization|project$|workspace|account-id"
)
"""Matches a gateway's credentials too, and the headers that select an account for a credential."""
_CREDENTIAL_PARAMETER = re.compile(r"(?:^|&)((?:key|api[-_]?key|access_token|subscription-key)=[^&]*)")
_SUBSCRIPTION_TOKEN = re.compile(r"sk-ant-(oat|sid)|(?i:bearer) +(eyJ|ya29\.|gh[ou]_|tid=)")
"""Matches Claude's login tokens, and the OAuth tokens of ChatGPT, Google and Copilot."""

_SESSION_HEADERS = (
    "x-cachebill-session",
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-id",
    "x-session-affinity",
    "x-opencode-session",
    "x-litellm-session-id",
    "helicone-session-id",
    "x-grok-conv-id",
)
"""In order of precedence."""
_HELICONE_PROPERTY_PREFIX = "helicone-property-"
_MAX_LABEL_LENGTH, _MAX_TAG_COUNT = 200, 20


class Credential(NamedTuple):
    digest: str
    is_subscription: bool


def remove_control_characters(text: str) -> str:
    """Return `text` without the characters that aiohttp accepts in a response's head and refuses to send."""
    return text if text.isprintable() else _CONTROL_CHARACTER.sub("", text)


def filter_response_headers(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """Return `headers` without those that describe one connection."""
    listed = headers.get("Connection", "").lower().replace(" ", "").split(",")
    excluded = _HOP_BY_HOP_HEADERS.union(listed)
    return CIMultiDict(
        [(name, remove_control_characters(value)) for name, value in headers.items() if name.lower() not in excluded]
    )


def filter_request_headers(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """Return the `headers` to send upstream."""
    forwarded = filter_response_headers(headers)
    for name in map(str.lower, headers):
        if name in _REGENERATED_HEADERS or name.startswith(_OWN_HEADER_PREFIX):
            forwarded.popall(name, None)
    return forwarded


def hash_credential(headers: Mapping[str, str], query: str, key: bytes) -> Credential:
    """Return a hash under `key` of everything in a request that selects the provider's account."""
    parts = sorted(f"{name.lower()}:{value}" for name, value in headers.items() if _is_credential_header(name))
    parts += _CREDENTIAL_PARAMETER.findall(query)
    # Providers set cookies that change often, so a cookie counts only when nothing else authenticates the request.
    text = "\n".join(parts) or headers.get("Cookie", "")
    digest = blake2b(text.encode(errors="surrogateescape"), key=key, digest_size=16).hexdigest()
    return Credential(digest, "chatgpt-account-id" in headers or bool(_SUBSCRIPTION_TOKEN.search(text)))


def parse_labels(headers: Mapping[str, str], credential: Credential) -> Labels:
    """Return the labels in the case-insensitive `headers`. The account defaults to the credential's hash."""
    fields = parse_request_headers(headers) | _parse_tags(headers)
    fields["session"] = next(filter(None, map(headers.get, _SESSION_HEADERS)), "")
    # A login token is replaced every few hours, and its cache is not.
    default_account = "" if credential.is_subscription else f"#{credential.digest[:12]}"
    fields["account"] = headers.get("x-cachebill-account") or default_account
    return build_labels({_clean_label(name): _clean_label(value) for name, value in fields.items()})


def _parse_tags(headers: Mapping[str, str]) -> Fields:
    """Return our own tags as given, and those meant for other gateways if they are safe to print."""
    properties = {
        name.lower().removeprefix(_HELICONE_PROPERTY_PREFIX): value
        for name, value in headers.items()
        if name.lower().startswith(_HELICONE_PROPERTY_PREFIX)
    }
    fields = select_tags(properties) | select_listed_tags(_split_list(headers.get("x-litellm-tags", "")))
    for tag in _split_list(headers.get("x-cachebill-tags", "")):
        name, _, value = tag.partition("=")
        fields[f"tag.{name.strip()}"] = value.strip() or "true"
    return fields


def _split_list(value: str) -> Iterable[str]:
    return filter(None, map(str.strip, value.split(",")[:_MAX_TAG_COUNT]))


def _clean_label(text: str) -> str:
    """Return `text` truncated, and without the surrogates that stand for a header's non-UTF-8 bytes."""
    return text[:_MAX_LABEL_LENGTH].encode(errors="replace").decode()


@lru_cache(maxsize=512)
def _is_credential_header(name: str) -> bool:
    return _CREDENTIAL_HEADER.search(name.lower()) is not None
