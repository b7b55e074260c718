"""The behavior of each caching mechanism. No other module compares `CacheRules.mechanism`."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, override

from cachebill.core.call import Endpoint, Labels
from cachebill.core.prompt import Block, NodeBreakpoint, Prompt
from cachebill.core.tree import ROOT, PrefixTree
from cachebill.rates.rules import CacheRules, Ttl

_MAX_MEMOIZED_NODES = 20_000
"""A policy search replays the same few thousand prompts many times."""


class TtlIndex(IntEnum):
    """Which of `CacheRules.ttls` an entry has. Where a cache offers one TTL, both indexes select it."""

    SHORT = 0
    LONG = 1


class ScopeKey(NamedTuple):
    """Two calls can read each other's cache entries only if their keys are equal."""

    model: str
    provider: str
    upstream: str
    region: str
    account: str
    cache_key: str
    tier: str


class CachePositions(NamedTuple):
    """The prefix tree nodes at which one request uses the cache."""

    writes: list[tuple[int, bool]]
    """In render order: each node that is written, and whether it has the long TTL."""
    lookups: set[int]


type PositionFinder = Callable[[Prompt], CachePositions]


class CacheModel:
    """A caching mechanism under one set of rules. The defaults describe a cache that takes no breakpoints."""

    description: ClassVar[str]
    lookback_unit: ClassVar[str] = ""
    """What `CacheRules.lookback` counts."""
    default_ttl_names: ClassVar[tuple[str, str]] = ("automatic", "automatic")
    """The names under which a bill shows short-TTL and long-TTL writes, where the rules give none."""
    is_enabled: ClassVar[bool] = True
    is_best_effort: ClassVar[bool] = False
    """Any shared prefix may be read, but the provider promises no hit."""
    has_breakpoints: ClassVar[bool] = False
    """The request says where entries are written."""
    has_implicit_mode: ClassVar[bool] = False
    """The last breakpoint is a request-level mode, on by default, and needs no marker."""
    marks_last_block: ClassVar[bool] = False
    """An automatic breakpoint is placed on the last block, whatever its role."""
    scopes_by_cache_key: ClassVar[bool] = False
    """Each cache key and service tier has its own entries. Elsewhere a key only steers routing."""
    rebills_ttl_upgrade: ClassVar[bool] = False
    """Tokens in a short-TTL entry are billed as a new write when they get the long TTL."""
    may_log_writes_as_uncached: ClassVar[bool] = False
    """Loggers older than this provider's write premium count written tokens as uncached input."""
    prewarms_with_any_setting: ClassVar[bool] = False
    """No request setting, such as a thinking budget, makes the provider refuse a prewarm request."""

    def __init__(self, rules: CacheRules) -> None:
        self.rules = rules
        ttl_seconds = [ttl.seconds for ttl in rules.ttls] if self.is_enabled else []
        self.short_ttl_seconds = ttl_seconds[0] if ttl_seconds else 0.0
        self.long_ttl_seconds = ttl_seconds[-1] if len(ttl_seconds) > 1 else 0.0
        """0 when the cache offers no second TTL."""
        self.longest_ttl_seconds = self.long_ttl_seconds or self.short_ttl_seconds

    @property
    def has_fixed_long_ttl(self) -> bool:
        """Whether the long TTL runs from the write, so that a read does not extend it."""
        return False

    @property
    def bills_writes(self) -> bool:
        """Whether newly stored tokens are billed as cache writes, and not as uncached input."""
        return self.has_breakpoints or self.rules.bills_writes

    def get_ttl(self, ttl_index: int) -> Ttl:
        """Return the TTL that `ttl_index` selects."""
        return self.rules.ttls[-1 if ttl_index else 0]

    def get_scope_key(self, endpoint: Endpoint, labels: Labels) -> ScopeKey:
        """Return the key of the cache that a call reaches."""
        cache_key, tier = (labels.cache_key, endpoint.tier) if self.scopes_by_cache_key else ("", "")
        return ScopeKey(
            endpoint.model, endpoint.provider, labels.upstream, endpoint.region, labels.account, cache_key, tier
        )

    def accepts_breakpoint(self, block: Block) -> bool:
        """Return whether `block` can carry a marker."""
        return block.kind not in ("thinking", "setting") and block.text != ""

    def find_breakpoint_node(self, tree: PrefixTree, node: int) -> int:
        """Return the nearest node at or above `node` that can carry a marker, or `ROOT`."""
        while node and not self.accepts_breakpoint(tree.get_block(node)):
            node = tree.parents[node]
        return node

    def create_position_finder(self, tree: PrefixTree) -> PositionFinder:
        """Return a memoized function from a prompt in `tree` to the nodes that it writes and looks up."""
        return lambda prompt: CachePositions([], set())

    def get_request_markers(self, tree: PrefixTree, prompt: Prompt) -> list[NodeBreakpoint]:
        """Return the markers that a request must carry to have the breakpoints of `prompt`."""
        return []

    def get_marker_field(self, api: str) -> str:
        """Return the name of the JSON field that sets a breakpoint, or "" if there is none."""
        return ""

    def get_ttl_field(self, api: str) -> str:
        """Return the name of the JSON field that holds the TTL."""
        return self.get_marker_field(api)

    def build_marker(self, api: str, ttl_index: int) -> dict[str, Any]:
        """Return the fields that mark a block or, in the Converse API, the block that follows it."""
        return {}

    def build_ttl_fields(self, ttl_index: int) -> dict[str, Any]:
        """Return the top-level request fields that select a TTL. They are empty where each marker has its own."""
        return {}

    def build_mode_fields(self, is_implicit: bool, ttl_index: int) -> dict[str, Any]:
        """Return the top-level request fields that turn the implicit breakpoint on or off."""
        return {}

    def build_prewarm_fields(self) -> dict[str, Any]:
        """Return the top-level fields that make a request write its prefix and generate nothing, if there are any."""
        return {}


class DisabledCache(CacheModel):
    """A model that has no cache read rate."""

    description = "It has no cache read rate, so caching saves nothing."
    is_enabled = False


class AutomaticCache(CacheModel):
    """The best-effort caches of GPT before 5.6, DeepSeek, xAI, Gemini and others."""

    description = "It caches automatically and guarantees no cache hit; the TTL is an assumption."
    is_best_effort = True

    @override
    def get_ttl_field(self, api: str) -> str:
        return self.rules.ttl_field

    @override
    def build_ttl_fields(self, ttl_index: int) -> dict[str, Any]:
        if not self.long_ttl_seconds:
            return {}
        field, name = self.rules.ttl_field, self.get_ttl(ttl_index).name
        return {field: {"ttl": name} if field == "prompt_cache_options" else name}


class MarkerCache(CacheModel):
    """Anthropic's cache, on any host: an entry at each marker, and a short lookback from each."""

    description = "It caches only up to the breakpoints that you set, and each read refreshes the TTL."
    lookback_unit = "blocks from each breakpoint"
    default_ttl_names = ("5m", "1h")
    has_breakpoints = marks_last_block = True

    @override
    def create_position_finder(self, tree: PrefixTree) -> PositionFinder:
        find_window = _LookbackFinder(tree, self.rules.lookback, _is_block_end).find_window

        def find_positions(prompt: Prompt) -> CachePositions:
            writes = {breakpoint.node: breakpoint.has_long_ttl for breakpoint in prompt.breakpoints}
            if prompt.has_automatic_breakpoint and (last_node := self.find_breakpoint_node(tree, prompt.leaf)):
                writes.setdefault(last_node, prompt.has_long_ttl)
            return CachePositions(sorted(writes.items()), set().union(*map(find_window, writes)))

        return find_positions

    @override
    def get_request_markers(self, tree: PrefixTree, prompt: Prompt) -> list[NodeBreakpoint]:
        markers, last_node = list(prompt.breakpoints), self.find_breakpoint_node(tree, prompt.leaf)
        last_marked_node = max((breakpoint.node for breakpoint in markers), default=ROOT)
        if prompt.has_automatic_breakpoint and last_node > last_marked_node:
            # Every host accepts a marker on the last block, but not every host accepts the top-level one.
            markers.append(NodeBreakpoint(last_node, prompt.has_long_ttl))
        return markers[-self.rules.max_writes :]

    @override
    def get_marker_field(self, api: str) -> str:
        return "cachePoint" if api == "converse" else "cache_control"

    @override
    def build_marker(self, api: str, ttl_index: int) -> dict[str, Any]:
        # Some models that offer only the default TTL refuse a `ttl` field.
        ttl_fields = {"ttl": self.get_ttl(ttl_index).name} if ttl_index and self.long_ttl_seconds else {}
        return {self.get_marker_field(api): {"type": "default" if api == "converse" else "ephemeral", **ttl_fields}}

    @override
    def build_prewarm_fields(self) -> dict[str, Any]:
        return {"max_tokens": 0, "stream": False} if self.rules.prewarm else {}


class BoundaryCache(CacheModel):
    """OpenAI's cache from GPT-5.6 on: entries at a few breakpoints, looked up only at markers and message ends."""

    description = "It caches up to the last message, or up to the breakpoints that you set."
    lookback_unit = "message ends"
    default_ttl_names = ("30m", "12h")
    has_breakpoints = has_implicit_mode = scopes_by_cache_key = True
    rebills_ttl_upgrade = may_log_writes_as_uncached = prewarms_with_any_setting = True

    @property
    @override
    def has_fixed_long_ttl(self) -> bool:
        return not self.rules.long_read_restarts

    @override
    def accepts_breakpoint(self, block: Block) -> bool:
        return block.role in ("system", "user", "tool") and block.kind != "other"

    @override
    def create_position_finder(self, tree: PrefixTree) -> PositionFinder:
        rules, find_window = self.rules, _LookbackFinder(tree, 1 + self.rules.lookback, _is_message_end).find_window

        @lru_cache(_MAX_MEMOIZED_NODES)
        def find_opening_end(static_end: int) -> int:
            """Return the last node of the opening developer messages, or `ROOT`."""
            return next((node for node in tree.iter_ancestors(static_end) if tree.get_block(node).role), ROOT)

        def find_positions(prompt: Prompt) -> CachePositions:
            markers = [(breakpoint.node, breakpoint.has_long_ttl) for breakpoint in prompt.breakpoints]
            lookups = {node for node, _ in markers[: rules.first_markers] + markers[-rules.latest_markers :]}
            if not prompt.has_automatic_breakpoint:
                return CachePositions(markers[-rules.max_writes :], lookups)
            static_end = tree.find_static_end(prompt.leaf)
            opening_end, message_ends = find_opening_end(static_end), find_window(prompt.leaf, static_end)
            writes = dict(markers[1 - rules.max_writes :])
            for node in (*message_ends[:1], opening_end if rules.writes_opening_run or not message_ends else ROOT):
                if node:
                    writes[node] = writes.get(node, False) or prompt.has_long_ttl
            lookups.update(message_ends, (opening_end,))
            lookups.discard(ROOT)
            return CachePositions(sorted(writes.items()), lookups)

        return find_positions

    @override
    def get_request_markers(self, tree: PrefixTree, prompt: Prompt) -> list[NodeBreakpoint]:
        return list(prompt.breakpoints)

    @override
    def get_marker_field(self, api: str) -> str:
        return "prompt_cache_breakpoint"

    @override
    def get_ttl_field(self, api: str) -> str:
        return "prompt_cache_options"

    @override
    def build_marker(self, api: str, ttl_index: int) -> dict[str, Any]:
        return {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": self.get_ttl(ttl_index).name}}

    @override
    def build_ttl_fields(self, ttl_index: int) -> dict[str, Any]:
        return {"prompt_cache_options": {"ttl": self.get_ttl(ttl_index).name}}

    @override
    def build_mode_fields(self, is_implicit: bool, ttl_index: int) -> dict[str, Any]:
        mode = "implicit" if is_implicit else "explicit"
        return {"prompt_cache_options": {"mode": mode, "ttl": self.get_ttl(ttl_index).name}}

    @override
    def build_prewarm_fields(self) -> dict[str, Any]:
        return {"prompt_cache_options": {"prewarm": True}} if self.rules.prewarm else {}


_MODEL_CLASSES: dict[str, type[CacheModel]] = {
    "markers": MarkerCache,
    "boundaries": BoundaryCache,
    "automatic": AutomaticCache,
    "none": DisabledCache,
}


@cache
def get_cache_model(rules: CacheRules) -> CacheModel:
    """Return the model of the cache that `rules` describe."""
    return _MODEL_CLASSES[rules.mechanism](rules)


def _is_block_end(block: Block, next_block: Block | None) -> bool:
    """Return whether the end of `block` is looked up. Consecutive tool calls, or tool results, count as one block."""
    is_continued = next_block and next_block.kind == block.kind and block.kind in ("tool_use", "tool_result")
    return block.kind != "setting" and not is_continued


def _is_message_end(block: Block, next_block: Block | None) -> bool:
    """Return whether `block` ends a user message or a run of tool results."""
    if block.role == "user":
        return not next_block or next_block.starts_message or not next_block.role
    return block.role == "tool" and not (next_block and next_block.role == "tool")


class _LookbackFinder:
    """Finds the nodes that a breakpoint looks up. A search ends at any node from which an earlier one started."""

    def __init__(self, tree: PrefixTree, size: int, is_lookup: Callable[[Block, Block | None], bool]) -> None:
        self._tree, self._size, self._is_lookup = tree, size, is_lookup
        self._lookups_above: dict[int, list[int]] = {}

    def find_window(self, start_node: int, end_node: int = ROOT) -> list[int]:
        """Return the first `size` nodes from `start_node` upward that `is_lookup` accepts: none from `end_node` on."""
        if start_node <= end_node:
            return []
        tree, known, block = self._tree, self._lookups_above, self._tree.get_block(start_node)
        window = [start_node] if self._is_lookup(block, None) else []
        if (lookups := known.get(start_node)) is None:
            if len(known) >= _MAX_MEMOIZED_NODES:
                known.clear()
            lookups, node = [], start_node
            while node not in known and len(lookups) < self._size and (node := tree.parents[node]) > end_node:
                block, next_block = tree.get_block(node), block
                if self._is_lookup(block, next_block):
                    lookups.append(node)
            lookups = known[start_node] = (lookups + known.get(node, []))[: self._size]
        return (window + lookups)[: self._size]
