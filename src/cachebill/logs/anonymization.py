"""Labels without the end user's id, as exports and pages show them."""

import re
from hashlib import blake2b

from msgspec.structs import replace
lazy import polars as pl

from cachebill.core.call import Labels
from cachebill.core.call_buffer import remove_ids
from cachebill.core.keys import load_key
from cachebill.logs.formats.export_schema import DIGEST_PREFIX
lazy from cachebill.core.labels import LabelTable

_EMAIL_ADDRESS = re.compile(r"[^\s@]@[^\s@]+\.[A-Za-z]{2}")
_IDENTIFYING_FIELDS = ("session", "thread", "account", "cache_key")


def remove_end_user(labels: Labels) -> Labels:
    """Return `labels` without the end user's id, and with a hash for each label that includes it or an address."""
    digests = {
        name: _hash_text(value)
        for name in _IDENTIFYING_FIELDS
        if (value := getattr(labels, name)) and (_includes_id(value, labels.user) or _EMAIL_ADDRESS.search(value))
    }
    tags = tuple((key, _hash_text(value) if _EMAIL_ADDRESS.search(value) else value) for key, value in labels.tags)
    return replace(labels, user="", tags=tags, **digests)


def remove_end_users(table: LabelTable) -> LabelTable:
    """Return `remove_end_user` of each row of `table`. A record is built only where an id or an address may occur."""
    users, shared = table.frame["user"], list(map(remove_end_user, table.shared))
    may_identify = table.frame["session"].str.contains("@", literal=True)
    if (users != "").any():
        for name in _IDENTIFYING_FIELDS:
            may_identify |= (users != "") & table.get_column(name).str.contains(pl.lit(users), literal=True)
    frame = table.frame.with_columns(user=pl.lit(""))
    if len(labels_ids := may_identify.arg_true()):
        records = list(map(remove_end_user, table.select_labels(labels_ids)))
        frame = frame.with_columns(
            frame["session"].clone().scatter(labels_ids, [labels.session for labels in records]),
            frame["shared_id"].clone().scatter(labels_ids, range(len(shared), len(shared) + len(records))),
        )
        shared += map(remove_ids, records)
    return LabelTable(frame, shared)


def _hash_text(text: str) -> str:
    """Return a hash that cannot confirm a guess at `text`, such as one from a list of addresses, without the key."""
    digest = blake2b(text.encode(errors="surrogatepass"), key=load_key(None), digest_size=8).digest()
    return f"{DIGEST_PREFIX}{int.from_bytes(digest)}"


def _includes_id(text: str, user: str) -> bool:
    """Return whether `user` is a whole part of `text`. A short id such as 7 is also a substring of any UUID."""
    before, match, after = text.partition(user) if user else ("", "", "")
    return bool(match) and not (before[-1:].isalnum() or after[:1].isalnum())
