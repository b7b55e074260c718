"""Caching policies, and how a policy changes the breakpoints of one prompt.

Nothing here depends on a log or on a later call, so the same code serves a replay and a live request.
"""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.prompt import NodeBreakpoint, Prompt
from cachebill.core.tree import ROOT, PrefixTree
from cachebill.rates.cache_models import CachePositions, PositionFinder, TtlIndex, get_cache_model
from cachebill.rates.rules import CacheRules

THRESHOLD_MARGIN = 0.1
"""A prompt within this fraction of a long-context threshold could be trimmed to fit under it."""
MAX_TRIM_RATIO = 1 + THRESHOLD_MARGIN
"""`Policy.trim_to_tokens` applies only to a prompt that is at most this many times as long as the limit."""


class Anchor(StrEnum):
    """A breakpoint position that is defined for every prompt. The values are those of a plan file."""

    LAST = "last"
    """The end of the prompt."""
    BEFORE_LAST = "before-last"
    """The block before the last one."""
    PREVIOUS_TURN = "previous-turn"
    """The block before the last response, where the previous call's prompt ended."""
    STATIC_PREFIX = "head"
    """The end of the tools and the system prompt."""


_ANCHORS = frozenset(Anchor)


class Breakpoint(Struct, frozen=True):
    position: str | int
    """An `Anchor`, a JSON path such as `system[0]` or, for a log with no request bodies, a token offset."""
    ttl_index: TtlIndex = TtlIndex.SHORT


class PingTarget(StrEnum):
    """Which entry keep-alive pings refresh. The values are those of a plan file."""

    CONVERSATION = "conversation"
    """The last breakpoint of each conversation."""
    STATIC_PREFIX = "head"
    """The first breakpoint, once for all the conversations that share it."""


class KeepAlive(Struct, frozen=True):
    """Requests that generate no output and refresh an entry while no call uses it."""

    target: PingTarget
    interval_seconds: int
    max_pings: int

    def get_ping_delay(self, sent_ping_count: int) -> float | None:
        """Return the seconds from the latest call or ping to the next ping, or None to let the entry expire."""
        return self.interval_seconds if sent_ping_count < self.max_pings else None


class BlockSplit(Struct, frozen=True):
    """A text block that is sent as two, so that the part before its changing end can take a breakpoint."""

    json_path: str
    """It ends in a list index. A string counts as a list of one block."""
    characters: int
    """The length of the part that does not change."""


class Policy(Struct, frozen=True, kw_only=True, cache_hash=True):
    """How calls use the cache, where that differs from the log. The default changes nothing."""

    breakpoints: tuple[Breakpoint, ...] | None = None
    """In render order; they replace the logged breakpoints. An empty tuple disables caching."""
    ttl_index: TtlIndex | None = None
    """The TTL of every logged breakpoint."""
    long_ttl_max_growth: float = 0.0
    """If not 0, a request in which a larger fraction of the prompt is new gets the short TTL: see `keeps_long_ttl`."""
    keep_alive: KeepAlive | None = None
    prewarm: bool = False
    """Before a call whose first breakpoint has expired, write that prefix and wait for the write to finish."""
    merge_cache_keys: bool = False
    merge_accounts: bool = False
    padding_tokens: int = 0
    """Added at the start of each prompt that has a breakpoint."""
    trim_to_tokens: int = 0

    # These change the blocks of a prompt. A replay reads their result from `Scenario.prompts`.
    block_split: BlockSplit | None = None
    sort_tools: bool = False
    sort_keys: bool = False
    volatile_json_paths: tuple[str, ...] = ()
    """The blocks whose changing text moves to the end of the prompt."""
    history_trim_interval: int = 0
    """Old turns are trimmed only once in this many calls."""

    @property
    def disables_caching(self) -> bool:
        return self.breakpoints == ()

    @property
    def may_shorten_ttl(self) -> bool:
        """Whether an entry that was logged with the long TTL may get the short one."""
        ttl_indexes = (self.ttl_index, *(breakpoint.ttl_index for breakpoint in self.breakpoints or ()))
        return TtlIndex.SHORT in ttl_indexes or bool(self.long_ttl_max_growth)

    def keeps_long_ttl(self, prompt_tokens: int, repeated_tokens: int, idle_seconds: float, rules: CacheRules) -> bool:
        """Return whether `long_ttl_max_growth` allows a request the long TTL after the static prefix.

        `repeated_tokens` were also in the conversation's previous request, `idle_seconds` ago. An entry covers its
        whole prefix and only the tokens after the hit are billed as a write, so a small write extends it cheaply.
        """
        is_small_write = prompt_tokens - repeated_tokens <= self.long_ttl_max_growth * prompt_tokens
        return is_small_write and idle_seconds <= get_cache_model(rules).long_ttl_seconds


AS_SENT = Policy()


class BreakpointResolver:
    """Maps breakpoints to the nodes of one tree. It memoizes, since a search resolves each prompt many times."""

    def __init__(self, tree: PrefixTree) -> None:
        self.tree = tree
        self._nodes: dict[tuple[int | Prompt, str], int] = {}
        self._path_depths: dict[str, dict[int, int]] = {}
        """By JSON path and by the id of a sequence of JSON paths."""
        self._position_finders: dict[CacheRules, PositionFinder] = {}

    def apply_policy(self, prompt: Prompt, policy: Policy, rules: CacheRules) -> Prompt:
        """Return `prompt` with the breakpoints of `policy`, without those whose position is not in the prompt."""
        if policy.breakpoints is None:
            if policy.ttl_index is None:
                return prompt
            is_long = policy.ttl_index == TtlIndex.LONG
            breakpoints = tuple(NodeBreakpoint(breakpoint.node, is_long) for breakpoint in prompt.breakpoints)
            return replace(prompt, breakpoints=breakpoints, has_long_ttl=is_long)
        model, ttl_indexes, automatic_ttl_index = get_cache_model(rules), {}, None
        for breakpoint in reversed(policy.breakpoints):
            if breakpoint.position == Anchor.LAST:
                automatic_ttl_index = breakpoint.ttl_index
            else:
                position = breakpoint.position if isinstance(breakpoint.position, str) else Anchor.STATIC_PREFIX
                node = model.find_breakpoint_node(self.tree, self.find_node(prompt, position))
                ttl_indexes[node] = breakpoint.ttl_index
        # Providers require long-TTL markers to precede short-TTL ones, whatever order the positions have here.
        last_long_node = max((node for node, index in ttl_indexes.items() if index == TtlIndex.LONG), default=ROOT)
        return replace(
            prompt,
            breakpoints=tuple(NodeBreakpoint(node, node <= last_long_node) for node in sorted(ttl_indexes) if node),
            has_automatic_breakpoint=automatic_ttl_index is not None,
            has_long_ttl=automatic_ttl_index == TtlIndex.LONG,
            breakpoint_errors=(),
        )

    def adapt_ttl(
        self, prompt: Prompt, previous_leaf: int, idle_seconds: float, policy: Policy, rules: CacheRules
    ) -> Prompt:
        """Return `prompt`, with the short TTL after its static prefix unless `policy.keeps_long_ttl`.

        `previous_leaf` is where the conversation's previous request ended, or `ROOT`.
        """
        offsets, node = self.tree.token_offsets, self.tree.find_common_ancestor(prompt.leaf, previous_leaf)
        if policy.keeps_long_ttl(offsets[prompt.leaf], offsets[node], idle_seconds, rules):
            return prompt
        prefix_node = self.find_node(prompt, Anchor.STATIC_PREFIX)
        breakpoints = tuple(
            breakpoint if breakpoint.node <= prefix_node else NodeBreakpoint(breakpoint.node)
            for breakpoint in prompt.breakpoints
        )
        return replace(prompt, breakpoints=breakpoints, has_long_ttl=False)

    def find_node(self, prompt: Prompt, position: str) -> int:
        """Return the node of `prompt` at `position`, an `Anchor` or a JSON path, or `ROOT` if there is none."""
        # An anchor depends only on the blocks, but two requests may have the same blocks at different JSON paths.
        if (key := (prompt.leaf if position in _ANCHORS else prompt, position)) not in self._nodes:
            self._nodes[key] = self._search_path(prompt, position)
        return self._nodes[key]

    def find_cache_positions(self, prompt: Prompt, rules: CacheRules) -> CachePositions:
        """Return the nodes that `prompt` writes and looks up in a cache that follows `rules`."""
        if rules not in self._position_finders:
            self._position_finders[rules] = get_cache_model(rules).create_position_finder(self.tree)
        return self._position_finders[rules](prompt)

    def _search_path(self, prompt: Prompt, position: str) -> int:
        tree, leaf = self.tree, prompt.leaf
        match position:
            case Anchor.LAST:
                return leaf
            case Anchor.BEFORE_LAST:
                return tree.parents[leaf]
            case Anchor.STATIC_PREFIX:
                prefix_nodes = tree.iter_ancestors(tree.find_static_end(leaf))
                return next((node for node in prefix_nodes if tree.get_block(node).kind != "setting"), ROOT)
            case Anchor.PREVIOUS_TURN:
                response = next(
                    (node for node in tree.iter_ancestors(leaf) if tree.get_block(node).role == "assistant"), ROOT
                )
                return next(
                    (node for node in tree.iter_ancestors(response) if tree.get_block(node).role != "assistant"), ROOT
                )
        depth = self._find_path_depth(prompt, position)
        return tree.find_ancestor(leaf, tree.get_depth(leaf) - depth) if depth else ROOT

    def _find_path_depth(self, prompt: Prompt, position: str) -> int:
        """Return the depth of the last block at the JSON path `position`, or 0. An earlier result ends the search."""
        # A string is equivalent to a list of one block, and the path of a list selects its last block.
        json_paths, parent_paths = (position, position.removesuffix("[0]")), (f"{position}[", f"{position}.")
        depths, searched_ids, depth = self._path_depths.setdefault(position, {}), list[int](), 0
        for sequence_id, json_path in self.tree.json_paths.iter_reversed(prompt.json_paths_id):
            if sequence_id in depths or json_path in json_paths or json_path.startswith(parent_paths):
                depth = depths.get(sequence_id, self.tree.get_depth(prompt.leaf) - len(searched_ids))
                break
            searched_ids.append(sequence_id)
        depths.update(dict.fromkeys(searched_ids, depth))
        return depth
