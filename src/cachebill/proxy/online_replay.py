"""Replaying each call as it completes, both as it was forwarded and as the client sent it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.call import Call
from cachebill.core.prompt import Prompt, is_static_block
from cachebill.core.usage import Usage
from cachebill.diagnose.causes import NOISE_TOKENS
from cachebill.proxy.parsing import PromptWindow
from cachebill.rates.cache_models import CacheModel, CachePositions, get_cache_model
from cachebill.rates.catalog import Catalog
from cachebill.replay.simulator import CacheRequest, CacheState, EntryState, PredictionColumns, simulate_cache
from cachebill.replay.token_offsets import TokenOffsetEstimator
from cachebill.replay.transforms import limit_cached_prefixes
from cachebill.tokens.profiles import get_tokenizer_profile

MAX_ENTRIES = 32_768
_BEST_EFFORT_TAIL_BLOCKS = 8
"""A best-effort cache is simulated with entries at this many final blocks, and at those before the messages."""
_MAX_BEST_EFFORT_STATIC_BLOCKS = 256
_MIN_WAIT_SECONDS = 0.002
"""A shorter wait at the burst gate is the time of the check itself."""


class Prediction(Struct, frozen=True):
    usage: Usage
    entry_state: EntryState
    unread_entry_tokens: int
    """The length of the entry that `entry_state` describes."""


class ReplayedCall(Struct, frozen=True):
    """A call as it was forwarded, and what the simulator makes of it."""

    call: Call
    prompt: Prompt
    cache_model: CacheModel
    scope: Hashable
    positions: CachePositions
    estimator: TokenOffsetEstimator
    offsets: dict[int, int]
    """The token offset of the last block, and of each node that is written or has an entry."""
    prediction: Prediction


class _Lookup(NamedTuple):
    """The nodes at which one request uses one `_SimulatedCache`."""

    writes: list[tuple[int, bool]]
    keys: dict[int, int]
    """By node, the key of each entry that is written, or is looked up and exists."""


class _SimulatedCache:
    """The simulator's state, with at most `max_entries` entries. The least recently used one is evicted."""

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._state = CacheState(max_entries + 1)
        self._entry_ids: OrderedDict[int, int] = OrderedDict()
        self._entry_tokens: dict[int, int] = {}

    def find_entries(self, window: PromptWindow, scope: Hashable, positions: CachePositions) -> _Lookup:
        digests, scope_digest = window.prefix_digests, hash(scope)
        keys = {node: key for node in positions.lookups if (key := digests[node] ^ scope_digest) in self._entry_ids}
        return _Lookup(positions.writes, keys | {node: digests[node] ^ scope_digest for node, _ in positions.writes})

    def get_stored_offsets(self, lookup: _Lookup) -> dict[int, int]:
        """Return, by node, the token offset with which each existing entry was last used."""
        ids = self._entry_ids
        return {node: self._entry_tokens[ids[key]] for node, key in lookup.keys.items() if key in ids}

    def simulate_call(self, call: Call, model: CacheModel, lookup: _Lookup, offsets: Mapping[int, int]) -> Prediction:
        """Return the predicted usage of `call`, and apply its reads and writes."""
        written_nodes, points = dict(lookup.writes), []
        for node in sorted(lookup.keys, reverse=True):
            entry = self._allocate_entry(lookup.keys[node])
            self._entry_tokens[entry] = offsets[node]
            points.append((entry, offsets[node], node in written_nodes))
        request = CacheRequest(
            0,
            model.rules,
            call.time,
            call.usage.prompt,
            points,
            first_breakpoint_tokens=0,
            last_breakpoint_tokens=max((offsets[node] for node in written_nodes), default=0),
            long_breakpoint_tokens=max((offsets[node] for node, is_long in lookup.writes if is_long), default=0),
            shared_tokens=0,
            duration=call.duration,
        )
        columns = PredictionColumns(1)
        simulate_cache(limit_cached_prefixes([request]), self._state, columns)
        cache_counts = columns.read[0], columns.write_short[0], columns.write_long[0]
        usage = Usage(call.usage.prompt - sum(cache_counts), *cache_counts, call.usage.output)
        return Prediction(usage, EntryState(columns.entry_state[0]), columns.unread_entry_tokens[0])

    def _allocate_entry(self, key: int) -> int:
        ids = self._entry_ids
        if key in ids:
            ids.move_to_end(key)
        elif len(ids) < self._max_entries:
            ids[key] = len(ids) + 1
        else:
            ids[key] = ids.popitem(last=False)[1]
            self._state.clear_entry(ids[key])
        return ids[key]


class OnlineReplay:
    """Two simulated caches: the provider's, and the one that there would be without the proxy."""

    def __init__(self, catalog: Catalog, max_entries: int = MAX_ENTRIES) -> None:
        self._catalog = catalog
        self._forwarded_cache, self._as_sent_cache = _SimulatedCache(max_entries), _SimulatedCache(max_entries)

    def replay_forwarded(self, window: PromptWindow, account: str, call: Call) -> ReplayedCall | None:
        """Return the replay of `call`, or None if its usage is not that of the one prompt in its request."""
        prompt, usage = call.prompt, call.usage
        if not prompt or not prompt.leaf or not usage.prompt or prompt.previous_response_id or prompt.explicit_cache:
            return None
        if call.detail and call.detail.has_tool_loop:
            return None
        model = get_cache_model(self._catalog.get_cache_rules(call.endpoint, call.time))
        scope, positions = _get_scope(account, call, model), _find_positions(window, prompt, model)
        lookup = self._forwarded_cache.find_entries(window, scope, positions)
        if not (estimator := window.estimators.get(call.endpoint.model)):
            tokenizer = get_tokenizer_profile(model.rules.tokenizer, call.endpoint.model)
            estimator = window.estimators[call.endpoint.model] = TokenOffsetEstimator(window.tree, tokenizer)
        stored_offsets = self._forwarded_cache.get_stored_offsets(lookup)
        estimator.store_offsets(stored_offsets, stored_offsets)
        offsets = _estimate_offsets(estimator, prompt, usage, model, lookup.keys)
        if model.has_breakpoints and positions.writes:
            estimator.calibrate_offsets(offsets, positions.writes, usage, model.rules.minimum_tokens)
            offsets = _estimate_offsets(estimator, prompt, usage, model, lookup.keys)
        estimator.store_offsets(offsets, offsets)
        prediction = self._forwarded_cache.simulate_call(call, model, lookup, offsets)
        return ReplayedCall(call, prompt, model, scope, positions, estimator, offsets, prediction)

    def replay_as_sent(
        self, window: PromptWindow, account: str, forwarded: ReplayedCall, original: Call | None, wait_seconds: float
    ) -> Usage:
        """Return the usage that the call would have had without the proxy. `original` is None if it was not changed.

        Where the proxy cannot have made a difference, that is the real usage: a replay error is not a saving.
        """
        call, model, positions, scope = forwarded.call, forwarded.cache_model, forwarded.positions, forwarded.scope
        prompt = original and original.prompt
        if original and prompt:
            scope = _get_scope(account, original, model)
            positions = _find_positions(window, prompt, model)
        lookup = self._as_sent_cache.find_entries(window, scope, positions)
        offsets = _map_offsets(window, forwarded, (prompt or forwarded.prompt).leaf, lookup.keys)
        has_waited = wait_seconds >= _MIN_WAIT_SECONDS
        arrival_time = call.time - wait_seconds * has_waited
        usage = self._as_sent_cache.simulate_call(replace(call, time=arrival_time), model, lookup, offsets).usage
        predicted = forwarded.prediction.usage
        if has_waited:
            return usage  # Its real read is no evidence: the call that it waited for may not have completed yet.
        if usage == predicted and (not original or model.is_best_effort):
            return call.usage
        if call.usage.read > predicted.read + NOISE_TOKENS:
            # The provider had an entry from before the proxy started, or kept one beyond its TTL.
            last_breakpoint = max((offsets[node] for node, _ in lookup.writes), default=0)
            return _extend_read(usage, min(call.usage.read, last_breakpoint))
        return usage

    def estimate_as_sent_usage(self, call: Call, original: Call | None) -> Usage:
        """Return the as-sent usage of a call that cannot be replayed: uncached if it had no breakpoint, else real."""
        model = get_cache_model(self._catalog.get_cache_rules(call.endpoint, call.time))
        if original and original.prompt and model.has_breakpoints and not original.prompt.has_breakpoint:
            return Usage(call.usage.prompt, output=call.usage.output)
        return call.usage


def _get_scope(account: str, call: Call, model: CacheModel) -> Hashable:
    """Return the key of the cache that `call` reaches. Only the credential identifies an account, not a label."""
    return model.get_scope_key(call.endpoint, call.labels)._replace(account=account)


def _find_positions(window: PromptWindow, prompt: Prompt, model: CacheModel) -> CachePositions:
    if not model.is_best_effort:
        return window.resolver.find_cache_positions(prompt, model.rules)
    path = window.tree.get_path(prompt.leaf)
    opening_nodes = path[:_MAX_BEST_EFFORT_STATIC_BLOCKS]
    static_nodes = [node for node in opening_nodes if is_static_block(window.tree.get_block(node))]
    written_nodes = sorted({*static_nodes, *path[-_BEST_EFFORT_TAIL_BLOCKS:]})
    return CachePositions([(node, prompt.has_long_ttl) for node in written_nodes], set(path))


def _estimate_offsets(
    estimator: TokenOffsetEstimator, prompt: Prompt, usage: Usage, model: CacheModel, nodes: Iterable[int]
) -> dict[int, int]:
    offsets = estimator.estimate_offsets(prompt.leaf, estimator.get_leaf_offset(usage.prompt, model.rules), nodes)
    return {node: min(offset, usage.prompt) for node, offset in offsets.items()}


def _map_offsets(window: PromptWindow, forwarded: ReplayedCall, leaf: int, nodes: Iterable[int]) -> dict[int, int]:
    """Return the token offsets of `nodes`, on the path to `leaf`, from those of the forwarded prompt.

    Reordering tools or keys gives other nodes and the same sizes, so a node takes the offset of the nearest in size.
    """
    forwarded_leaf, counterparts = forwarded.prompt.leaf, {node: node for node in nodes}
    if leaf != forwarded_leaf:
        path, sizes = window.tree.get_path(forwarded_leaf), window.tree.token_offsets
        for node in counterparts:
            index = bisect_left(path, sizes[node], key=sizes.__getitem__)
            neighbors = path[max(index - 1, 0) : index + 1]
            counterparts[node] = min((abs(sizes[neighbor] - sizes[node]), neighbor) for neighbor in neighbors)[1]
    offsets = forwarded.offsets
    if not offsets.keys() >= set(counterparts.values()):
        offsets = forwarded.estimator.estimate_offsets(forwarded_leaf, offsets[forwarded_leaf], counterparts.values())
    return {node: min(offsets[other], forwarded.call.usage.prompt) for node, other in counterparts.items()}


def _extend_read(usage: Usage, read: int) -> Usage:
    """Return `usage` with at least its first `read` tokens read from the cache."""
    return (
        replace(slice_usage(usage, read, usage.prompt), read=read, output=usage.output) if read > usage.read else usage
    )


def slice_usage(usage: Usage, start_token: int, end_token: int) -> Usage:
    """Return the input token counts in [`start_token`, `end_token`).

    A prompt is billed in this order: cache reads, long-TTL writes, short-TTL writes, uncached input.
    """
    counts, offset = [], 0
    for count in (usage.read, usage.write_long, usage.write_short, usage.uncached):
        counts.append(max(0, min(end_token, offset + count) - max(start_token, offset)))
        offset += count
    read, write_long, write_short, uncached = counts
    return Usage(uncached, read, write_short, write_long)
