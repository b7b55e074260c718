"""One request to a model, as every reader reports it."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from cachebill.core.prompt import Prompt
from cachebill.core.usage import Usage

Api = Literal["", "anthropic", "chat", "responses", "converse", "gemini"]
AGENTS = ("claude-code", "codex", "opencode", "kilo", "pi", "openclaw", "gemini-cli", "qwen-code", "copilot", "cline")
"""Coding agents, as `Labels.client`. Their users do not build the requests."""
MIN_COUNTED_BLOCKS = 10
"""A response of this many tool calls adds, with their results, as many blocks as a cache's lookback covers."""
UNKNOWN_REGION = "unknown"
"""The region of a Bedrock or Vertex call whose log does not say whether it was global or regional."""


class Endpoint(Struct, frozen=True, order=True, gc=False, cache_hash=True):
    """Everything but time and prompt size that picks a rate card. An empty field means the default, or not logged."""

    model: str
    provider: str = ""
    """A genai-prices provider id, or the host name when we know of none. Empty means the model's vendor."""
    api: Api = ""
    tier: str = ""
    """batch, flex, priority or ultrafast."""
    fast: bool = False
    """Anthropic's fast mode, which stacks with the tier."""
    region: str = ""
    """Set only where processing was pinned to a region, which may cost more; or to `UNKNOWN_REGION`."""
    summed: Literal["", "short", "long", "unknown"] = ""
    """Set on a row that sums many calls, to its context band. Such a row shows no miss, and its size selects no
    long-context rate.
    """
    band_tokens: int = 0
    """The prompt size that bounds the context band: 200,000 for both `0-200k` and `200k-1M`. 0 means not logged."""
    service: str = ""
    """One of a provider's endpoints that has its own rules, such as Bedrock's `mantle`."""
    cache_mode: Literal["", "explicit"] = ""
    """`explicit` where the provider prices a cache that the request created apart from its implicit one (DashScope)."""


class Labels(Struct, frozen=True, order=True, gc=False, cache_hash=True):
    """Who made a call, and from where. Empty means not logged."""

    session: str = ""
    thread: str = ""
    """A conversation within the session, such as a sub-agent."""
    account: str = ""
    cache_key: str = ""
    client: str = ""
    """The program that wrote the log, such as claude-code or codex."""
    version: str = ""
    effort: str = ""
    tags: tuple[tuple[str, str], ...] = ()
    upstream: str = ""
    """The host to which a router such as OpenRouter sent the call. Each upstream host has its own cache."""
    beta_headers: str = ""
    """The request's `anthropic-beta` values, sorted and joined by commas."""
    framework: str = ""
    """The SDK or framework that built the request, such as langchain, pydantic-ai or anthropic-python."""
    stop_reason: str = ""
    """`tool_use` when the response ended in a tool call, and `end_turn` when it ended in any other way."""
    user: str = ""
    """The end user's id. It is not a tag, because it must be printed only when it is asked for by name."""
    project: str = ""
    """The directory in which a coding agent ran."""


class SubRequest(Struct, frozen=True, gc=False):
    """Billed work inside a call beside its own prompt: an advisor, a compaction, an attempt that fell back."""

    endpoint: Endpoint
    usage: Usage


class GrossUsage(Struct, frozen=True, gc=False):
    """A row of a provider's usage export, before the calls of other logs were subtracted from it."""

    usage: Usage
    units: tuple[tuple[str, int], ...] = ()


class ExportOrigin(Struct, frozen=True, gc=False):
    """The output of `cachebill export` that a call was read from. `Call.file` is still the original log."""

    file: str
    gaps: tuple[str, ...] = ()
    """The subjects of the original logs' gaps."""
    misses: bytes | None = None
    """The JSON of the misses that the request body showed. None if the call had no body."""


class Detail(Struct, frozen=True, gc=False):
    """The fields that most calls lack, kept apart so that those calls stay small."""

    sub_requests: tuple[SubRequest, ...] = ()
    units: tuple[tuple[str, int], ...] = ()
    """Counts with a rate of their own, by genai-prices usage key: web_searches, input_audio_tokens and so on."""
    charged_usd: Decimal | None = None
    """The provider's own charge."""
    miss_reason: str = ""
    """The provider's own reason for a miss."""
    explicit_cache: str = ""
    """The name of the explicit cache that the call read, whose storage is billed: Gemini's `cachedContent`."""
    has_tool_loop: bool = False
    """Server tools ran, so the usage sums several internal calls and is not the size of one prompt."""
    is_compacted: bool = False
    """The log says that the history was summarized just before this call."""
    is_truncated: bool = False
    """Its stream stops early, so more output may have been billed than the usage shows."""
    unknown_fields: tuple[str, ...] = ()
    """Nonzero usage fields that were not understood. Any such field makes the call's cost incomplete."""
    charged_saving_usd: Decimal | None = None
    """What caching took off `charged_usd`, by the provider's own figure. It is negative if a write cost more."""
    gross: GrossUsage | None = None
    origin: ExportOrigin | None = None
    block_count: int = 0
    """The content blocks of the response, if there are at least `MIN_COUNTED_BLOCKS`; otherwise 0."""
    as_sent_usage: Usage | None = None
    """The replayed usage of the request as the client sent it, where the proxy made the real usage differ."""
    is_ping: bool = False
    """The proxy sent this call to refresh a cache entry."""


class Call(Struct, gc=False):
    """One row of the `calls` table, as a reader produces it."""

    endpoint: Endpoint
    usage: Usage
    time: float = 0.0
    """When the request started, in Unix seconds; 0 when the log does not say."""
    labels: Labels = Labels()
    file: str = ""
    line: int = 0
    response_id: int = 0
    """The `compute_digest` of the response id; 0 when there is none."""
    request_digest: int = 0
    """A digest of the request, which keeps apart calls that reuse an id; 0 when there is none."""
    duration: float = 0.0
    has_usage: bool = True
    """False when the log has no usage: the zeros in `usage` then mean unknown."""
    prompt: Prompt | None = None
    detail: Detail | None = None
    logged_usd: str = ""
    """The cost that a gateway or logger computed, as decimal text such as `0.25` or `1.5e-05`. Empty if not logged."""


def compute_digest(text: str) -> int:
    """Return an 8-byte hash of an id, so that ten million of them fit in memory."""
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")) if text else 0
