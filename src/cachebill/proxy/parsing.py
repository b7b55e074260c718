"""Parsing live requests once, for the optimizer, the ledger and the recording, in bounded memory."""

from array import array
from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from itertools import islice
from sys import getsizeof
from typing import Any, override

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from cachebill.capture.exchange import Exchange
from cachebill.capture.writer import LineSeries
from cachebill.core.call import Call, Endpoint
from cachebill.core.prompt import Block, Prompt
from cachebill.core.tree import ROOT, PrefixTree, VisitedNodes
from cachebill.logs.exchanges import build_exchange_call
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.rows import repair_json
from cachebill.providers.fields import Json
from cachebill.providers.prompts import PromptReader
from cachebill.providers.prompts.bodies import Body
from cachebill.rates.catalog import Catalog
from cachebill.replay.policies import BreakpointResolver
from cachebill.replay.token_offsets import TokenOffsetEstimator

_MAX_RETAINED_BYTES = 40_000_000
_BLOCK_BYTES, _NODE_BYTES, _PROMPT_BYTES, _WINDOW_BYTES = 1000, 500, 2500, 30_000
"""Estimates of the memory that is retained beside the text."""
_DECODER = msgspec.json.Decoder(dict[str, Any], float_hook=msgspec.Raw)


def decode_request(body: bytes) -> Json:
    """Return the JSON of `body`. A float stays as it was written, so that encoding it again loses no digit."""
    return _DECODER.decode(body)


class LivePrompt(Struct, frozen=True):
    body: bytes
    prompt: Prompt
    nodes: list[int]
    """In render order."""
    window: PromptWindow

    @property
    def tree(self) -> PrefixTree:
        return self.window.tree

    @property
    def blocks(self) -> list[Block]:
        return self.tree.get_blocks(self.prompt.leaf)


class _MemoizingReader(PromptReader):
    """Parses a body once for all endpoints with the same rules, such as a model's alias and its snapshot."""

    def __init__(self, tree: PrefixTree, catalog: Catalog) -> None:
        super().__init__(tree, catalog)
        self.prefix_digests = array("q", [ROOT])
        self.retained_bytes = _WINDOW_BYTES
        self._prompts_by_body: dict[Hashable, Prompt] = {}
        self._hash_rules = cache(
            lambda endpoint: hash((catalog.get_request_rules(endpoint), catalog.get_cache_rules(endpoint, 0)))
        )

    @override
    def read(self, body: Body, endpoint: Endpoint) -> Prompt:
        key = xxh3_64_intdigest(body), endpoint.api, self._hash_rules(endpoint)
        if prompt := self._prompts_by_body.get(key):
            return prompt
        self.retained_bytes += _PROMPT_BYTES + len(body)  # An invalid body leaves its valid elements in the cache.
        tree, digests, block_count = self.tree, self.prefix_digests, len(self.tree.blocks)
        prompt = self._prompts_by_body[key] = super().read(body, endpoint)
        new_blocks = islice(reversed(tree.blocks.values()), len(tree.blocks) - block_count)
        self.retained_bytes += sum(_BLOCK_BYTES + getsizeof(block.text) for block in new_blocks) - len(body)
        self.retained_bytes += _NODE_BYTES * (len(tree) - len(digests))
        for node in range(len(digests), len(tree)):
            digests.append(hash((digests[tree.parents[node]], tree.keys[node])))
        return prompt


class PromptWindow:
    """The prefix tree of one credential's recent requests, and the state that refers to its nodes.

    State that must outlive a window is keyed by `prefix_digests`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._context = context = ParseContext(ReadSettings(catalog=catalog))
        context.hashes_requests = False
        context.prompt_reader = self._reader = _MemoizingReader(context.tree, catalog)
        self.tree, self.resolver, self.line_series = context.tree, BreakpointResolver(context.tree), LineSeries(context)
        self.prefix_digests = self._reader.prefix_digests
        """By node, a digest of the blocks up to it."""
        self.estimators: dict[str, TokenOffsetEstimator] = {}
        """By model."""
        self.visited_nodes: dict[Hashable, VisitedNodes] = defaultdict(lambda: VisitedNodes(context.tree))
        """By cache scope."""
        self.latest_prompts: dict[Hashable, dict[Hashable, Prompt]] = {}
        """By cache scope, and then by session or by session and last block."""
        self._call_count = 0

    @property
    def retained_bytes(self) -> int:
        return self._reader.retained_bytes + self._call_count * _PROMPT_BYTES

    def parse_body(self, body: bytes, endpoint: Endpoint) -> LivePrompt:
        """Return the prompt of `body`. Raises `MalformedRequestError` if it is not a request to `endpoint.api`."""
        prompt = self._reader.read(body, endpoint)
        return LivePrompt(body, prompt, self.tree.get_path(prompt.leaf), self)

    def parse_prompt(self, body: bytes, endpoint: Endpoint) -> Prompt:
        """Return the `prompt` of `parse_body`, without the cost of listing its nodes."""
        return self._reader.read(body, endpoint)

    def parse_exchange(self, exchange: Exchange) -> Call:
        """Return the call, with its prompt in `tree`. An invalid response raises `BadRowError`, or a decoding error."""
        self._call_count += 1
        try:
            call = self._build_call(exchange, exchange.request)
        except RecursionError:
            call = self._build_call(exchange, b"")
        if not call.prompt and (repaired := repair_json(exchange.request)):
            call = self._build_call(exchange, repaired)
        call.time, call.duration = exchange.time, exchange.first_byte_seconds or exchange.duration
        # It keeps apart, in a recording, the calls to which a gateway gave one response id.
        call.request_digest = xxh3_64_intdigest(exchange.request) if call.response_id else 0
        return call

    def _build_call(self, exchange: Exchange, body: bytes) -> Call:
        context = self._context
        context.problems, context.notices, context.gaps = [], set(), {}
        return build_exchange_call(
            context, body, exchange.response, url_or_provider=exchange.url, labels=exchange.labels
        )


class WindowPool:
    """A window for each credential. The least recently used ones are discarded when all exceed the memory budget."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._windows: dict[str, PromptWindow] = {}

    def get_window(self, account: str) -> PromptWindow:
        """Return the window of `account`. Do not keep it across an `await`, which would defeat the budget."""
        windows = self._windows
        if account in windows:
            windows[account] = windows.pop(account)
        excess_bytes = sum(window.retained_bytes for window in windows.values()) - _MAX_RETAINED_BYTES
        while excess_bytes > 0:
            excess_bytes -= windows.pop(next(iter(windows))).retained_bytes
        if account not in windows:
            windows[account] = PromptWindow(self.catalog)
        return windows[account]
