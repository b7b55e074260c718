"""Version 1 of the file that `cachebill export` writes, which `docs/export.md` describes.

The names here are stored in users' files. A new field needs a default, and any other change needs a new version.
"""

import re
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from cachebill.providers.usage.counts import MAX_TOKENS

FORMAT_VERSION = 1
VERSION_COLUMN = "cachebill_export"
ENDPOINT_COLUMNS = ("model", "provider", "tier")
LABEL_COLUMNS = ("session", "thread", "account", "cache_key", "client", "version", "effort", "project")
COUNT_COLUMNS = ("uncached", "read", "write", "write_long", "output")
RESULT_COLUMNS = ("cost", "without_caching", "waste", "cause")
"""These are computed again when an export is read."""
SOURCE_COLUMNS = ("duration", "file", "line", "call_id", "request_digest", "details", VERSION_COLUMN)
COLUMNS = ("time", *ENDPOINT_COLUMNS, *LABEL_COLUMNS, *COUNT_COLUMNS, *RESULT_COLUMNS, *SOURCE_COLUMNS)
"""Any other text column is a tag."""
TAG_PREFIX = "tag:"
DIGEST_PREFIX = "id-"
"""It keeps a spreadsheet from rounding a 64-bit digest."""
CSV_ESCAPES = {"\r": "␍", "\x1e": "␞", "\0": "␀"}
"""The control characters that CSV readers alter, and the Unicode control pictures that stand for them."""
CSV_FORMULA = r"'*\s*[=+\-@\t␍]"
"""A CSV cell that starts like this gets an apostrophe, so that a spreadsheet does not evaluate it."""

_PLAIN_TAG_NAME = re.compile(r"\w([\w .-]*\w)?")

type _Count = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _Stored(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class StoredEndpoint(_Stored, frozen=True):
    """What `ENDPOINT_COLUMNS` lack."""

    api: Literal["", "anthropic", "chat", "responses", "converse", "gemini"] = ""
    fast: bool = False
    region: str = ""
    summed: Literal["", "short", "long", "unknown"] = ""
    band_tokens: _Count = 0
    service: str = ""
    cache_mode: Literal["", "explicit"] = ""


class StoredSubRequestEndpoint(StoredEndpoint, frozen=True):
    model: str = ""
    provider: str = ""
    tier: str = ""


class StoredLabels(_Stored, frozen=True):
    """What `LABEL_COLUMNS` and the tags lack, other than the end user."""

    upstream: str = ""
    beta_headers: str = ""
    framework: str = ""
    stop_reason: str = ""


class StoredUsage(_Stored, frozen=True):
    uncached: _Count = 0
    read: _Count = 0
    write_short: _Count = 0
    write_long: _Count = 0
    output: _Count = 0


class StoredSubRequest(_Stored, frozen=True):
    endpoint: StoredSubRequestEndpoint
    usage: StoredUsage


class StoredGrossUsage(_Stored, frozen=True):
    usage: StoredUsage
    units: tuple[tuple[str, _Count], ...] = ()


class StoredDetail(_Stored, frozen=True):
    sub_requests: tuple[StoredSubRequest, ...] = ()
    units: tuple[tuple[str, _Count], ...] = ()
    charged_usd: Decimal | None = None
    charged_saving_usd: Decimal | None = None
    miss_reason: str = ""
    explicit_cache: str = ""
    has_tool_loop: bool = False
    is_compacted: bool = False
    is_truncated: bool = False
    unknown_fields: tuple[str, ...] = ()
    gross: StoredGrossUsage | None = None
    as_sent_usage: StoredUsage | None = None
    is_ping: bool = False
    block_count: _Count = 0

    def __post_init__(self) -> None:
        for amount in filter(None, (self.charged_usd, self.charged_saving_usd)):
            if not (amount.is_finite() and abs(amount) < MAX_TOKENS):
                raise ValueError(f"expected a charge in dollars, but found {amount}")


class StoredMiss(_Stored, frozen=True):
    """A cache miss that the exported usage cannot show, such as one that was found in a request body."""

    cause: str
    basis: str
    start_token: _Count = 0
    token_count: _Count = 0
    description: str = ""
    json_path: str = ""
    group_key: str = ""
    pattern: str | None = None
    fix_first: tuple[str, ...] | None = None
    is_extrapolated: bool = False
    is_beyond_lookback: bool = False
    divergence_token: _Count | None = None
    change_kind: str | None = None
    character_index: _Count | None = None
    value_type: str | None = None
    other_changes: str = ""
    idle_seconds: float = 0.0
    ttl_seconds: float | None = None
    usd: Decimal | None = None
    """Only for a call with no usage, whose misses cannot be priced again."""


class StoredDetails(_Stored, frozen=True):
    """The JSON object in the `details` column."""

    endpoint: StoredEndpoint = StoredEndpoint()
    labels: StoredLabels = StoredLabels()
    call: StoredDetail | None = None
    misses: tuple[StoredMiss, ...] | None = None
    """None if the call's misses are inferred from usage, which every reading does again."""
    gaps: tuple[str, ...] = ()
    """What the logs that the call came from may have lacked."""


def get_tag_column(tag_name: str) -> str:
    """Return the column of a tag: its name, prefixed if that is one of `COLUMNS` or is unsafe in a header."""
    is_plain = _PLAIN_TAG_NAME.fullmatch(tag_name) and tag_name.lower() not in COLUMNS
    return tag_name if is_plain else TAG_PREFIX + tag_name
