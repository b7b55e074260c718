"""Block-hash traces, which give each prompt as the hashes of its equal-sized blocks and hold no text or cache counts.

Their clocks start at zero, so they are placed at the start of today, in UTC.
"""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from cachebill.core.call import Call, Endpoint, Labels, compute_digest
from cachebill.core.problems import BadRowError
from cachebill.core.prompt import Prompt
from cachebill.core.usage import Usage
from cachebill.logs.reader import ParseContext, Reader

_MOST_TOKENS = 100_000_000
_Tokens = Annotated[int, Meta(ge=0, le=_MOST_TOKENS)]
_Hashes = list[int]
_Offset = Annotated[float, Meta(ge=0, le=1e13)]
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048)
_UNIX_MILLISECONDS = 1e12
_get_endpoint = lru_cache(64)(Endpoint)


class _TraceReader(Reader):
    is_splittable = False

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self.start = time.time() // 86400 * 86400

    def build_prompt(self, hashes: list[int], block_tokens: int, tokens: int) -> Prompt | None:
        if (len(hashes) - 1) * block_tokens > _MOST_TOKENS:
            raise BadRowError(f"{len(hashes):,} blocks of {block_tokens:,} tokens are more than any prompt holds")
        if not self.context.settings.reads_prompts:
            return None
        try:
            return Prompt(self.context.tree.add_hashes(hashes, block_tokens, tokens), is_trace=True)
        except OverflowError:
            raise BadRowError("expected hash_ids from 0 to 2**64 - 1") from None


class _MooncakeRow(Struct, gc=False):
    timestamp: _Offset
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: _Hashes
    model: str = ""
    block_size: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None


class MooncakeReader(_TraceReader):
    avoids_forked_workers = True
    _decode = msgspec.json.Decoder(_MooncakeRow, strict=False).decode
    _block_tokens = _BLOCK_SIZES[0]

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        return "hash_ids" in row and "input_length" in row

    def read(self, row: bytes) -> Iterable[Call]:
        request = self._decode(row)
        tokens, blocks = request.input_length, len(request.hash_ids)
        if request.block_size or abs(blocks * self._block_tokens - tokens) >= self._block_tokens:
            self._block_tokens = request.block_size or _infer_block_size(tokens, blocks)
        start_time = request.timestamp / 1000 + (self.start if request.timestamp < _UNIX_MILLISECONDS else 0)
        prompt = self.build_prompt(request.hash_ids, self._block_tokens, tokens)
        usage = Usage(tokens, 0, 0, 0, request.output_length)
        return (Call(_get_endpoint(request.model), usage, start_time, has_usage=False, prompt=prompt),)


def _infer_block_size(tokens: int, blocks: int) -> int:
    """Return the tokens in a block. The format does not name this size, and converters use several."""
    for size in _BLOCK_SIZES:
        if abs(blocks * size - tokens) < size:
            return size
    raise BadRowError(f"{blocks:,} hash_ids do not cover an input_length of {tokens:,} at any usual block size")


class _Request(Struct, gc=False):
    t: _Offset
    model: str = ""
    input: _Tokens = field(default=0, name="in")
    output: _Tokens = field(default=0, name="out")
    hash_ids: _Hashes = []
    agent_id: str = ""
    requests: list[_Request] | None = None
    """A sub-agent's calls, timed from its own start."""


class _Conversation(Struct, gc=False):
    id: str
    block_size: Annotated[int, Meta(ge=1, le=1_000_000)]
    requests: list[_Request]
    hash_id_scope: str = "local"


class KvCacheTesterReader(_TraceReader):
    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        return "block_size" in row and isinstance(row.get("requests"), list)

    def read(self, row: bytes) -> Iterable[Call]:
        conversation = msgspec.json.decode(row, type=_Conversation, strict=False)
        return list(self._iter_calls(conversation, conversation.requests, self.start, Labels(session=conversation.id)))

    def _iter_calls(
        self, trace: _Conversation, requests: list[_Request], start: float, labels: Labels
    ) -> Iterator[Call]:
        for request in requests:
            if request.requests is not None:
                agent = Labels(session=trace.id, thread=request.agent_id)
                yield from self._iter_calls(trace, request.requests, start + request.t, agent)
                continue
            if request.hash_ids and trace.hash_id_scope == "local":
                # A node is known by its whole path, so changing the first hash keeps files apart.
                request.hash_ids[0] ^= compute_digest(trace.id)
            prompt = self.build_prompt(request.hash_ids, trace.block_size, request.input)
            usage = Usage(request.input, output=request.output)
            yield Call(_get_endpoint(request.model), usage, start + request.t, labels, has_usage=False, prompt=prompt)
