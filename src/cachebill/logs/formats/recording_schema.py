"""The on-disk schema of a recording, and its conversion to and from the in-memory types.

Recordings must open forever, so the field names and defaults here never change; a field may be added, with a default.
The in-memory types are free to change, since only the conversion methods refer to them.
"""

from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from cachebill.core.call import Call, Detail, Endpoint, Labels, SubRequest
from cachebill.core.prompt import Block, BreakpointError, Chunk, NodeBreakpoint, Prompt
from cachebill.core.usage import Usage

FORMAT_VERSION = 2
LOSS_MARKER_LINE = b'{"cachebill":1,"lost":1}'
"""Written when calls were lost and no existing line's `lost` flag could be set."""


_Positive = Annotated[int, Meta(ge=1)]


class _Stored(Struct, frozen=True, omit_defaults=True, gc=False):
    """The encoding options of every stored record."""


class StoredEndpoint(_Stored, frozen=True):
    model: str
    provider: str = ""
    api: Literal["", "anthropic", "chat", "responses", "converse", "gemini"] = ""
    tier: str = ""
    fast: bool = False
    region: str = ""
    summed: Literal["", "short", "long", "unknown"] = ""
    band_tokens: int = 0
    endpoint: str = ""
    cache_mode: Literal["", "explicit"] = ""

    @classmethod
    def from_endpoint(cls, endpoint: Endpoint) -> Self:
        return cls(
            model=endpoint.model,
            provider=endpoint.provider,
            api=endpoint.api,
            tier=endpoint.tier,
            fast=endpoint.fast,
            region=endpoint.region,
            summed=endpoint.summed,
            band_tokens=endpoint.band_tokens,
            endpoint=endpoint.service,
            cache_mode=endpoint.cache_mode,
        )

    def to_endpoint(self) -> Endpoint:
        return Endpoint(
            model=self.model,
            provider=self.provider,
            api=self.api,
            tier=self.tier,
            fast=self.fast,
            region=self.region,
            summed=self.summed,
            band_tokens=self.band_tokens,
            service=self.endpoint,
            cache_mode=self.cache_mode,
        )


class StoredUsage(_Stored, frozen=True):
    uncached: int = 0
    read: int = 0
    write_short: int = 0
    write_long: int = 0
    output: int = 0

    @classmethod
    def from_usage(cls, usage: Usage) -> Self:
        return cls(usage.uncached, usage.read, usage.write_short, usage.write_long, usage.output)

    def to_usage(self) -> Usage:
        return Usage(
            uncached=self.uncached,
            read=self.read,
            write_short=self.write_short,
            write_long=self.write_long,
            output=self.output,
        )


class StoredLabels(_Stored, frozen=True):
    session: str = ""
    thread: str = ""
    account: str = ""
    cache_key: str = ""
    client: str = ""
    version: str = ""
    effort: str = ""
    tags: tuple[tuple[str, str], ...] = ()
    upstream: str = ""
    beta_headers: str = ""
    framework: str = ""
    stop_reason: str = ""
    user: str = ""
    project: str = ""

    @classmethod
    def from_labels(cls, labels: Labels) -> Self:
        return cls(
            session=labels.session,
            thread=labels.thread,
            account=labels.account,
            cache_key=labels.cache_key,
            client=labels.client,
            version=labels.version,
            effort=labels.effort,
            tags=labels.tags,
            upstream=labels.upstream,
            beta_headers=labels.beta_headers,
            framework=labels.framework,
            stop_reason=labels.stop_reason,
            user=labels.user,
            project=labels.project,
        )

    def to_labels(self) -> Labels:
        return Labels(
            session=self.session,
            thread=self.thread,
            account=self.account,
            cache_key=self.cache_key,
            client=self.client,
            version=self.version,
            effort=self.effort,
            tags=self.tags,
            upstream=self.upstream,
            beta_headers=self.beta_headers,
            framework=self.framework,
            stop_reason=self.stop_reason,
            user=self.user,
            project=self.project,
        )


class StoredSubRequest(_Stored, frozen=True):
    route: StoredEndpoint
    usage: StoredUsage

    @classmethod
    def from_sub_request(cls, sub_request: SubRequest) -> Self:
        return cls(StoredEndpoint.from_endpoint(sub_request.endpoint), StoredUsage.from_usage(sub_request.usage))

    def to_sub_request(self) -> SubRequest:
        return SubRequest(endpoint=self.route.to_endpoint(), usage=self.usage.to_usage())


class StoredDetail(_Stored, frozen=True):
    passes: tuple[StoredSubRequest, ...] = ()
    units: tuple[tuple[str, int], ...] = ()
    charged_usd: Decimal | None = None
    charged_saving_usd: Decimal | None = None
    logged_usd: Decimal | None = None
    diagnosis: str = ""
    looped: bool = False
    compacted: bool = False
    cut: bool = False
    unknown_fields: tuple[str, ...] = ()
    block_count: int = 0
    as_sent: StoredUsage | None = None
    ping: bool = False

    @classmethod
    def from_detail(cls, detail: Detail, logged_usd: str) -> Self:
        return cls(
            passes=tuple(map(StoredSubRequest.from_sub_request, detail.sub_requests)),
            units=detail.units,
            charged_usd=detail.charged_usd,
            charged_saving_usd=detail.charged_saving_usd,
            logged_usd=Decimal(logged_usd) if logged_usd else None,
            diagnosis=detail.miss_reason,
            looped=detail.has_tool_loop,
            compacted=detail.is_compacted,
            cut=detail.is_truncated,
            unknown_fields=detail.unknown_fields,
            block_count=detail.block_count,
            as_sent=StoredUsage.from_usage(detail.as_sent_usage) if detail.as_sent_usage else None,
            ping=detail.is_ping,
        )

    def to_detail(self) -> Detail:
        return Detail(
            sub_requests=tuple(sub_request.to_sub_request() for sub_request in self.passes),
            units=self.units,
            charged_usd=self.charged_usd,
            charged_saving_usd=self.charged_saving_usd,
            miss_reason=self.diagnosis,
            has_tool_loop=self.looped,
            is_compacted=self.compacted,
            is_truncated=self.cut,
            unknown_fields=self.unknown_fields,
            block_count=self.block_count,
            as_sent_usage=self.as_sent.to_usage() if self.as_sent else None,
            is_ping=self.ping,
        )


class StoredBreakpointError(_Stored, frozen=True):
    where: str
    message: str
    refused: bool


class StoredPrompt(_Stored, frozen=True):
    leaf: int
    markers: tuple[tuple[int, bool], ...] = ()
    """For each breakpoint, its node and whether it has the long TTL."""
    automatic: bool = False
    long: bool = False
    prewarm: bool = False
    flaws: tuple[StoredBreakpointError, ...] = ()
    continues: int = 0
    rented: str = ""
    traced: bool = False
    model: str = ""

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> Self:
        return cls(
            leaf=prompt.leaf,
            markers=tuple((breakpoint.node, breakpoint.has_long_ttl) for breakpoint in prompt.breakpoints),
            automatic=prompt.has_automatic_breakpoint,
            long=prompt.has_long_ttl,
            prewarm=prompt.is_prewarm,
            flaws=tuple(
                StoredBreakpointError(error.json_path, error.message, error.is_refused)
                for error in prompt.breakpoint_errors
            ),
            continues=prompt.previous_response_id,
            rented=prompt.explicit_cache,
            traced=prompt.is_trace,
            model=prompt.model,
        )

    def to_prompt(self) -> Prompt:
        return Prompt(
            leaf=self.leaf,
            breakpoints=tuple(NodeBreakpoint(node=node, has_long_ttl=long) for node, long in self.markers),
            has_automatic_breakpoint=self.automatic,
            has_long_ttl=self.long,
            is_prewarm=self.prewarm,
            breakpoint_errors=tuple(
                BreakpointError(json_path=error.where, message=error.message, is_refused=error.refused)
                for error in self.flaws
            ),
            previous_response_id=self.continues,
            explicit_cache=self.rented,
            is_trace=self.traced,
            model=self.model,
        )


class StoredCall(_Stored, frozen=True):
    route: StoredEndpoint
    usage: StoredUsage
    time: float = 0.0
    labels: StoredLabels = StoredLabels()
    id: int = 0
    request: int = 0
    duration: float = 0.0
    metered: bool = True
    prompt: StoredPrompt | None = None
    detail: StoredDetail | None = None

    @classmethod
    def from_call(cls, call: Call) -> Self:
        """Return `call` without its file and line, which the reader assigns."""
        return cls(
            route=StoredEndpoint.from_endpoint(call.endpoint),
            usage=StoredUsage.from_usage(call.usage),
            time=call.time,
            labels=StoredLabels.from_labels(call.labels),
            id=call.response_id,
            request=call.request_digest,
            duration=call.duration,
            metered=call.has_usage,
            prompt=StoredPrompt.from_prompt(call.prompt) if call.prompt else None,
            detail=StoredDetail.from_detail(call.detail, call.logged_usd) if call.detail else None,
        )

    def to_call(self) -> Call:
        return Call(
            endpoint=self.route.to_endpoint(),
            usage=self.usage.to_usage(),
            time=self.time,
            labels=self.labels.to_labels(),
            response_id=self.id,
            request_digest=self.request,
            duration=self.duration,
            has_usage=self.metered,
            prompt=self.prompt.to_prompt() if self.prompt else None,
            detail=self.detail.to_detail() if self.detail else None,
            logged_usd=str(self.detail.logged_usd) if self.detail and self.detail.logged_usd is not None else "",
        )


class StoredBlock(_Stored, frozen=True):
    """A block whose digests are keyed. `capture.fingerprints` builds it, because that requires the key."""

    key: int
    content: int
    unordered: int
    kind: Literal["setting", "tool", "text", "image", "document", "thinking", "tool_use", "tool_result", "other"]
    role: Literal["", "system", "user", "assistant", "tool"]
    opens: bool
    tokens: int
    name: str = ""
    fields: tuple[tuple[str, int], ...] = ()
    chunks: tuple[tuple[int, int], ...] = ()
    """For each chunk, its digest and character count."""
    text: str | None = None

    def to_block(self) -> Block:
        return Block(
            key=self.key,
            content=self.content,
            unordered=self.unordered,
            kind=self.kind,
            role=self.role,
            starts_message=self.opens,
            tokens=self.tokens,
            name=self.name,
            fields=self.fields,
            chunks=tuple(Chunk(digest, character_count) for digest, character_count in self.chunks),
            text=self.text,
        )


class StoredChain[Item](_Stored, frozen=True):
    """New entries of a tree, numbered from `first`. The first follows `parent`, and each other the one before it."""

    first: _Positive
    parent: int
    items: list[Item]


type StoredKeys = int | tuple[_Positive, _Positive]
"""A block's key; or the number of a node and a count, for the keys of that many nodes from it on."""


class LineHeader(Struct, kw_only=True, omit_defaults=True):
    """The fields that every line may have."""

    cachebill: int
    """The format version."""
    lost: int = 0
    """1 if the recorder failed to write some calls to this file."""
    failed: int = 0
    """The HTTP status of a call that the provider rejected. Nothing else is stored for that call."""
    stream: str = ""
    """The id of a stream that was still open when its block ended. Of the lines with one id, the latest counts."""
    key: str = ""
    """The id of the fingerprint key. Only a `FingerprintLine` has one."""


class TextLine(LineHeader, kw_only=True):
    """The fields that a `text=True` line has in addition to those of the exchange log."""

    redaction_key: str = ""
    """The id of the key with which values in the request were hashed. Empty if none was."""
    framework: str = ""
    beta_headers: str = ""


class FingerprintLine(LineHeader, kw_only=True, omit_defaults=True):
    """A call, and what its prompt adds to the tree that earlier lines from the same `writer` built."""

    writer: str
    call: StoredCall
    blocks: list[StoredBlock] = []
    nodes: list[tuple[int, int, int, str]] = []
    """Only in version 1. For each new node: its number, parent, block key and JSON path."""
    chain: StoredChain[StoredKeys] | None = None
    """The new nodes."""
    path_chain: StoredChain[str] | None = None
    """The new JSON paths, which are a tree of their own: other blocks often have the same paths."""
    path_leaf: int | None = None
    """The number of the prompt's last JSON path. In version 1 it is that of its last node."""
    problems: list[str] = []
    notices: list[str] = []
    lacks_output: bool = False
    """The response has usage and no output count."""

    def iter_version_1_chains(self) -> Iterator[tuple[StoredChain[StoredKeys], StoredChain[str]]]:
        """Yield `nodes` as the values that `chain` and `path_chain` would have."""
        links = enumerate(pairwise(self.nodes), 1)
        starts = [index for index, (previous, node) in links if not node[0] - 1 == node[1] == previous[0]]
        for start, end in pairwise([0, *starts, len(self.nodes)] if self.nodes else ()):
            numbers, parents, keys, json_paths = zip(*self.nodes[start:end], strict=True)
            yield StoredChain(numbers[0], parents[0], [*keys]), StoredChain(numbers[0], parents[0], [*json_paths])
