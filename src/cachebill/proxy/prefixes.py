"""The prefixes that live requests share, and a model of their cache entries under each candidate policy."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from cachebill.core.prompt import Prompt
from cachebill.core.tree import ROOT
from cachebill.proxy.gate import PendingWrite
from cachebill.proxy.lru import LruCache
from cachebill.proxy.parsing import LivePrompt
from cachebill.rates.cache_models import CacheModel
from cachebill.rates.rules import CacheRules
from cachebill.replay.policies import Anchor

CACHE_COUNT = 9
"""The number of modeled caches: one for each candidate policy, and one for the requests as forwarded."""
FORWARDED_CACHE_INDEX = CACHE_COUNT - 1
_MAX_PREFIXES = 40_000
_MINIMUM_MARGIN = 0.6
"""Token counts are estimates. A breakpoint below the model's minimum is free, so a lower threshold applies."""


class PrefixState(Struct, gc=False):
    is_known: bool = False
    """An earlier request had this prefix."""
    was_extended: bool = False
    end_time: float = 0.0
    """When the latest request whose prompt ends here was sent, or 0."""
    is_branch: bool = False
    """Two requests diverged directly after it."""
    entries: array[float] | None = None
    """For each modeled cache, the expiry time and the seconds by which a read extends it."""
    pending_write: PendingWrite | None = None


class CacheResult(NamedTuple):
    """Token offsets in one prompt: it is read up to the first, and written with each TTL up to the other two."""

    read_end: int
    long_write_end: int
    short_write_end: int


class CacheAccess(Struct, frozen=True):
    """What a forwarded request is expected to read and write."""

    read_fraction: float
    awaited_write: PendingWrite | None
    """An earlier request's write, which this one can read if it waits."""
    own_write: PendingWrite | None
    written_prefixes: list[PrefixState]
    is_best_effort: bool

    def discard_writes(self) -> None:
        """Mark the entries of `written_prefixes` as expired, because the request failed."""
        for state in self.written_prefixes:
            if state.entries:
                state.entries[2 * FORWARDED_CACHE_INDEX] = -1.0


def get_minimum_tokens(rules: CacheRules) -> int:
    """Return the estimated length below which a prefix is certainly not cached."""
    return max(1, int(rules.minimum_tokens * _MINIMUM_MARGIN))


class TrackedPrompt:
    """One prompt, with what is known about each of its prefixes."""

    def __init__(
        self, live: LivePrompt, cache_model: CacheModel, states: dict[int, PrefixState], shared_node: int, time: float
    ) -> None:
        self.live, self.cache_model = live, cache_model
        self._states, self._offsets = states, live.tree.token_offsets
        self._minimum_tokens = get_minimum_tokens(cache_model.rules)
        self._shared_node = shared_node
        self.shared_tokens = self._offsets[shared_node]
        """The length of the longest prefix that an earlier request also sent."""
        self.prompt_tokens = self._offsets[live.prompt.leaf]
        self._written_prefixes = [(node, state.entries) for node, state in reversed(states.items()) if state.entries]
        """Longest first, those that an earlier request wrote in any modeled cache."""
        self._previous_end = next((node for node in reversed(states) if states[node].end_time), ROOT)
        previous_time = states[self._previous_end].end_time if self._previous_end else 0.0
        self.is_follow_up = (
            self._previous_end != live.prompt.leaf and time - previous_time <= cache_model.short_ttl_seconds
        )
        """It extends the whole prompt of a request that was sent within the short TTL."""

    def find_stable_nodes(self) -> list[int]:
        """Return up to two nodes at which other conversations are expected to read this prompt."""
        static_node = self.live.window.resolver.find_node(self.live.prompt, Anchor.STATIC_PREFIX)
        branches = [
            node
            for node, state in self._states.items()
            if state.is_branch and self._offsets[node] >= self._minimum_tokens
        ]
        is_volatile = self.shared_tokens >= self._minimum_tokens and static_node > self._shared_node
        first_nodes = [] if is_volatile else self._select_markable([static_node])
        return sorted({*(first_nodes or self._select_markable(branches[:1])), *self._select_markable(branches[-1:])})

    def find_lookback_nodes(self) -> list[int]:
        """Return at most one node that needs a breakpoint in addition to the last block.

        It is the end of the previous request if that is beyond the lookback. Otherwise it is the block before a final
        question or reminder, which the next request may replace.
        """
        nodes = self.live.nodes
        if self._previous_end and len(nodes) - nodes.index(self._previous_end) > self.cache_model.rules.lookback:
            return self._select_markable([self._previous_end])
        blocks = list(map(self.live.tree.get_block, nodes[-2:]))
        is_appended = len(blocks) > 1 and blocks[-1].kind == "text" and blocks[-2].role in ("user", "tool")
        return self._select_markable(nodes[-2:-1]) if is_appended else []

    def simulate_request(self, prompt: Prompt, cache_index: int, time: float) -> CacheResult:
        """Return what `prompt`, which has this prompt's blocks, reads and writes in one modeled cache. Updates it."""
        model, offsets, states, slot = self.cache_model, self._offsets, self._states, 2 * cache_index
        writes, lookups = self.live.window.resolver.find_cache_positions(prompt, model.rules)
        read_end = 0
        for node, entries in self._written_prefixes:
            if node in lookups and entries[slot] >= time:
                read_end, entries[slot] = offsets[node], max(entries[slot], time + entries[slot + 1])
                break
        long_write_end = short_write_end = read_end
        for node, has_long_ttl in writes:
            if (offset := offsets[node]) < self._minimum_tokens:
                continue
            is_long = has_long_ttl and model.long_ttl_seconds
            ttl_seconds = model.long_ttl_seconds if is_long else model.short_ttl_seconds
            entries = states[node].entries = states[node].entries or array("d", [-1.0]) * (2 * CACHE_COUNT)
            if entries[slot] < time:
                entries[slot] = time + ttl_seconds
                entries[slot + 1] = model.short_ttl_seconds if model.has_fixed_long_ttl else ttl_seconds
            entries[slot] = max(entries[slot], time + entries[slot + 1])
            short_write_end = max(short_write_end, offset)
            long_write_end = short_write_end if is_long else long_write_end
        return CacheResult(read_end, long_write_end, short_write_end)

    def register_forwarded(self, prompt: Prompt, time: float) -> CacheAccess:
        """Return how `prompt` is expected to use the provider's cache, and make it the writer of its cold prefixes."""
        writes, lookups = self.live.window.resolver.find_cache_positions(prompt, self.cache_model.rules)
        pending_writes = (self._states[node].pending_write for node, _ in self._written_prefixes if node in lookups)
        awaited_write = next((write for write in pending_writes if write and write.is_pending(time)), None)
        read_end = self.simulate_request(prompt, FORWARDED_CACHE_INDEX, time).read_end
        # A write of fewer tokens than the minimum is not worth a delay.
        written = [self._states[node] for node, _ in writes if self._offsets[node] - read_end >= self._minimum_tokens]
        own_write = PendingWrite(time) if written else None
        for state in written:
            state.pending_write = own_write
        return CacheAccess(
            read_end / self.prompt_tokens, awaited_write, own_write, written, self.cache_model.is_best_effort
        )

    def _select_markable(self, nodes: Iterable[int]) -> list[int]:
        """Return the nearest node at or above each of `nodes` that takes a marker, if its prefix can be cached."""
        tree, prompt = self.live.tree, self.live.prompt
        markable = (self.cache_model.find_breakpoint_node(tree, node) for node in nodes)
        # A marker on `instructions` would move them into the input, where a stored response keeps them.
        return [
            node
            for node in markable
            if self._offsets[node] >= self._minimum_tokens
            and not (self.cache_model.has_implicit_mode and tree.get_json_path(prompt, node) == "instructions")
        ]


class PrefixIndex:
    """The most recently used prefixes. It holds hashes and no text."""

    def __init__(self) -> None:
        self._states = LruCache[int, PrefixState](_MAX_PREFIXES)

    def add_prompt(self, live: LivePrompt, scope_digest: int, cache_model: CacheModel, time: float) -> TrackedPrompt:
        """Return `live` with the history of its prefixes in the cache scope `scope_digest`, which it joins."""
        digests = live.window.prefix_digests
        keys = [digests[node] ^ scope_digest for node in live.nodes]
        states = dict(zip(live.nodes, self._states.get_or_create_all(keys, PrefixState), strict=True))
        shared_node = next((node for node in reversed(states) if states[node].is_known), ROOT)
        tracked, leaf = TrackedPrompt(live, cache_model, states, shared_node, time), live.prompt.leaf
        if shared_node not in (ROOT, leaf) and states[shared_node].was_extended:
            states[shared_node].is_branch = True
        for node, state in states.items():
            state.is_known = True
            state.was_extended |= node != leaf
        states[leaf].end_time = time
        return tracked
