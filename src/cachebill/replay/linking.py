"""Each call's cache scope and predecessor. They are inferred here once, for every replay and diagnosis."""

import dataclasses
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import compress, count
from typing import Any, Self, override

import polars as pl
from msgspec.structs import replace

from cachebill.billing.rating import RatedCalls, assign_rates
from cachebill.core.call import Endpoint, Labels
from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, from_array, to_array, to_sequence
from cachebill.core.frames import collapse_constants
from cachebill.core.prompt import Prompt
from cachebill.core.record_ids import number_distinct_values
from cachebill.core.tree import PrefixTree, VisitedNodes
from cachebill.core.usage import Usage
from cachebill.rates.cache_models import ScopeKey, get_cache_model
from cachebill.rates.rules import CacheRules
from cachebill.replay.conversation_tails import is_small_growth as is_small_growth
from cachebill.replay.policies import BreakpointResolver
from cachebill.replay.radix_tree import RadixTree, build_trace_tree, find_roots
from cachebill.replay.response_chains import join_response_chains
from cachebill.replay.scope_state import InferredTree
from cachebill.replay.simulator import NO_CALL as NO_CALL
from cachebill.replay.usage_inference import infer_usage_links

GUESSED_LINKS_NOTICE = (
    "Calls with no request body and no session id are linked by their sizes: equal writes are assumed to be one "
    "prefix, and some cache misses may not be detected. Log a session id."
)
_MAX_REPLAYED_TOKENS = 500_000_000
"""Far above any context window, and small enough for the simulator's 32-bit counts."""
_MAX_RESOLVERS = 2
_MIN_GROWTH_RUN_CALLS, _MIN_GROWTH_FRACTION, _MAX_STALLED_READ_GROWTH_TOKENS = 4, 0.75, 128


class Evidence(IntEnum):
    """What the log holds of a call's prompt."""

    OPAQUE = 0
    """Nothing that can be replayed, as for a sum of calls or an explicit cache. The call keeps its logged usage."""
    USAGE = 1
    TRACE = 2
    """Block hashes."""
    BODY = 3


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LinkedCalls(RatedCalls):
    """Calls with whole prompts and these columns.

    evidence           the value of `Evidence`
    scope_id           equal for calls that can read each other's cache entries
    predecessor_index  the previous call of the conversation, or null
    conversation_id    the index of the conversation's first call
    is_link_known      a session id or a prompt places the call, and not its size alone
    is_growth_link     no read links the call, but the prompts of its sender grow as one conversation's do
    """

    inferred_tree: InferredTree

    @cached_property
    def evidence_column(self) -> bytes:
        return to_array(self.frame["evidence"]).tobytes()

    @cached_property
    def predecessors(self) -> Sequence[int]:
        """By call, `predecessor_index` or `NO_CALL`."""
        return to_sequence(self.frame["predecessor_index"].cast(pl.Int32).fill_null(NO_CALL))

    @property
    def conversation_ids(self) -> Sequence[int]:
        return self.get_column("conversation_id")

    @property
    def scope_ids(self) -> Sequence[int]:
        return self.get_column("scope_id")

    @cached_property
    def trace_tree(self) -> RadixTree:
        return build_trace_tree(self, self.filter_by_evidence(Evidence.TRACE), self.scope_ids)

    @property
    def guess_count(self) -> int:
        """The links that a replay depends on and that were inferred from prompt sizes alone."""
        return self.inferred_tree.guess_count

    def filter_by_evidence(self, *kinds: Evidence, among: Iterable[int] | None = None) -> Iterable[int]:
        """Return the call indexes, of all or `among` some, that have one of `kinds`: `()` if no call has."""
        is_selected = _build_evidence_mask(self.evidence_column, *kinds)
        if 1 not in is_selected:
            return ()
        return compress(count(), is_selected) if among is None else filter(is_selected.__getitem__, among)

    def get_prompt(self, call_index: int) -> Prompt:
        """Return the prompt of a call whose evidence is `TRACE` or `BODY`."""
        prompt = self.prompt_column[call_index]
        assert prompt
        return prompt

    def get_logged_usage(self, call_index: int) -> Usage:
        return Usage(*[column[call_index] for column in self._usage_columns])

    @cached_property
    def static_prefix_tokens(self) -> pl.Series:
        """By call with usage alone, the size of the prefix that it shares with other conversations, or 0."""
        tree = self.inferred_tree
        entries = tree.find_first_branches().gather(from_array(tree.leaf_entries, pl.UInt32))
        is_static = entries.is_in(pl.Series(list(tree.static_prefix_entries), dtype=pl.UInt32).implode())
        return from_array(tree.token_offsets, pl.Int32).gather(entries) * is_static

    def get_branch_tokens(self, call_index: int) -> int | None:
        """Return the size of the prefix that a call shares with earlier ones, or None unless it is usage or a trace."""
        if (evidence := self.evidence_column[call_index]) not in (Evidence.USAGE, Evidence.TRACE):
            return None
        tree = self.inferred_tree if evidence == Evidence.USAGE else self.trace_tree
        return tree.token_offsets[tree.branch_entries[call_index]]

    def extends_predecessor(self, call_index: int) -> bool:
        """Return whether a call has a predecessor and, if it has usage alone, contains all that the other cached."""
        tree, predecessor = self.inferred_tree, self.predecessors[call_index]
        if predecessor == NO_CALL or self.evidence_column[call_index] != Evidence.USAGE:
            return predecessor != NO_CALL
        return tree.branch_entries[call_index] == tree.leaf_entries[predecessor]

    def get_resolver(self, tree: PrefixTree | None = None) -> BreakpointResolver:
        """Return the resolver for `tree`, an overlay, or by default for the table's own tree."""
        tree, resolvers = self.tree if tree is None else tree, self._resolvers
        resolvers[tree] = resolvers.pop(tree) if tree in resolvers else BreakpointResolver(tree)
        if len(resolvers) > _MAX_RESOLVERS:
            del resolvers[next(iter(resolvers))]
        return resolvers[tree]

    def get_rerouted_calls(self, endpoint: Endpoint) -> RatedCalls:
        """Return `reroute_calls` of this table, which is computed once for each `endpoint`."""
        if endpoint not in self._rerouted_calls:
            self._rerouted_calls[endpoint] = reroute_calls(self, endpoint)
        return self._rerouted_calls[endpoint]

    def add_links(self, predecessors: Mapping[int, int]) -> Self:
        """Return the calls with these `predecessors`, by call, for calls that have none and no session id."""
        indexes = sorted(predecessors)
        links = (
            self.frame["predecessor_index"]
            .clear(len(self))
            .scatter(indexes, [predecessors[index] for index in indexes])
        )
        is_allowed = (pl.col("call_index") > links) & self.hash_label("session").is_null()
        return _add_conversation_ids(
            self.with_columns(pl.col("predecessor_index").fill_null(pl.when(is_allowed).then(links)))
        )

    @override
    def select_calls(self, call_indexes: Sequence[int] | pl.Series) -> LinkedCalls:
        """Return only these calls, linked again as if the log held no others."""
        return link_conversations(super().select_calls(call_indexes))

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without the memoized values, some of which cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def _usage_columns(self) -> list[Sequence[int]]:
        return list(map(self.get_column, USAGE_COLUMNS))

    @cached_property
    def _resolvers(self) -> dict[PrefixTree, BreakpointResolver]:
        return {}

    @cached_property
    def _rerouted_calls(self) -> dict[Endpoint, RatedCalls]:
        return {}


def link_conversations(calls: RatedCalls, *, allow_guesses: bool = True) -> LinkedCalls:
    """Return `calls` with their scopes and predecessors. Without `allow_guesses`, no link depends on sizes alone."""
    calls = join_response_chains(calls)
    calls = calls.with_columns(evidence=_classify_evidence(calls), scope_id=_assign_scope_ids(calls))
    evidence, predecessor_index = pl.col("evidence"), pl.col("predecessor_index")
    is_usage, has_prompt = evidence == Evidence.USAGE, evidence > Evidence.USAGE
    if calls.frame.select(is_usage.any()).item():
        tree, predecessors = infer_usage_links(calls, is_usage, allow_guesses)
    else:
        tree, predecessors = InferredTree(len(calls)), pl.repeat(None, len(calls), dtype=pl.UInt32, eager=True)
    if calls.frame.select(has_prompt.any()).item():
        predecessors = predecessors.fill_null(_link_prompts(calls, calls.frame.select(has_prompt).to_series()))
    calls = calls.with_columns(
        is_link_known=has_prompt | (is_usage & calls.hash_label("session").is_not_null()),
        predecessor_index=predecessors,
    )
    growth_links = pl.lit(_find_growth_links(calls) if allow_guesses else predecessors.clear(len(calls)))
    calls = calls.with_columns(predecessor_index.fill_null(growth_links), is_growth_link=growth_links.is_not_null())
    values = {field.name: getattr(calls, field.name) for field in dataclasses.fields(RatedCalls)}
    values["frame"] = collapse_constants(calls.frame)
    return _add_conversation_ids(LinkedCalls(**values, inferred_tree=tree))


def reroute_calls(calls: RatedCalls, endpoint: Endpoint) -> RatedCalls:
    """Return `calls` with the rates and cache rules that they would have on `endpoint`."""
    endpoints = [replace(endpoint, summed=logged.summed, band_tokens=logged.band_tokens) for logged in calls.endpoints]
    rerouted = assign_rates(dataclasses.replace(calls, endpoints=endpoints), calls.catalog)
    writes_opening_run = any(rules.writes_opening_run for rules in calls.cache_rules)
    return transform_cache_rules(rerouted, enable_opening_run_writes) if writes_opening_run else rerouted


def transform_cache_rules[Table: RatedCalls](calls: Table, transform: Callable[[CacheRules], CacheRules]) -> Table:
    """Return `calls` with `transform` applied to their cache rules. Rates and links are unchanged."""
    periods = [period._replace(cache_rules=transform(period.cache_rules)) for period in calls.rate_periods]
    return dataclasses.replace(calls, rate_periods=periods)


def enable_opening_run_writes(rules: CacheRules) -> CacheRules:
    """Return `rules` in which implicit mode, where there is one, also writes the opening developer messages."""
    return replace(rules, writes_opening_run=get_cache_model(rules).has_implicit_mode)


def _classify_evidence(calls: RatedCalls) -> pl.Expr:
    def classify_prompt(prompt: Prompt) -> Evidence | None:
        if not prompt.leaf:
            return None
        return Evidence.TRACE if prompt.is_trace else Evidence.OPAQUE if prompt.explicit_cache else Evidence.BODY

    is_sum = calls.map_endpoints(lambda endpoint: bool(endpoint.summed), pl.Boolean)
    is_too_large = pl.max_horizontal(PROMPT_TOKENS, "output") > _MAX_REPLAYED_TOKENS
    has_tool_loop = calls.map_details(lambda detail: detail.has_tool_loop, pl.Boolean).fill_null(False)
    uses_explicit_cache = calls.map_details(lambda detail: bool(detail.explicit_cache), pl.Boolean).fill_null(False)
    return pl.coalesce(
        pl.when(is_sum | is_too_large | uses_explicit_cache).then(Evidence.OPAQUE.value),
        calls.map_prompts(classify_prompt, pl.UInt8),
        pl.when((PROMPT_TOKENS > 0) & ~has_tool_loop).then(Evidence.USAGE.value),
        Evidence.OPAQUE.value,
    ).cast(pl.UInt8)


def _build_evidence_mask(evidence: bytes, *kinds: Evidence) -> bytes:
    """Return, by call, 1 if its `evidence` is one of `kinds` and otherwise 0."""
    return evidence.translate(bytes(kind in kinds for kind in Evidence).ljust(256))


def _assign_scope_ids(calls: RatedCalls) -> pl.Series:
    senders = calls.frame.select("rate_period_id", "endpoint_id", shared_id=calls.get_shared_labels_id())
    sender_ids, first_indexes = number_distinct_values(senders.hash_rows())
    models, labels = list(map(get_cache_model, calls.cache_rules)), calls.labels.shared
    scope_ids: dict[ScopeKey, int] = defaultdict(count().__next__)
    scope_ids_by_sender = [
        scope_ids[models[period_id].get_scope_key(calls.endpoints[endpoint_id], labels[shared_id])]
        for period_id, endpoint_id, shared_id in senders[first_indexes].iter_rows()
    ]
    return pl.Series(scope_ids_by_sender, dtype=pl.UInt32).gather(sender_ids)


def _link_prompts(calls: RatedCalls, is_selected: pl.Series) -> pl.Series:
    """Return, by call, the one whose whole prompt it extends, or else the latest call of its session, or null."""
    predecessors = array("i", [NO_CALL]) * len(calls)
    parents, labels, visited = calls.tree.parents, calls.labels_column, VisitedNodes(calls.tree)
    open_calls_by_leaf: dict[int, int] = {}
    latest_calls_by_thread: dict[tuple[str, str], int] = {}
    for index, prompt in compress(enumerate(calls.prompt_column), is_selected.to_list()):
        assert prompt
        leaf, session, thread = prompt.leaf, labels[index].session, labels[index].thread
        branch_node = visited.add_path(leaf)
        predecessor = open_calls_by_leaf.pop(branch_node, NO_CALL) if branch_node != leaf or session else NO_CALL
        if session and (predecessor == NO_CALL or labels[predecessor].session != session):
            predecessor = latest_calls_by_thread.get((session, thread), NO_CALL)
        predecessors[index] = predecessor
        latest_calls_by_thread[session, thread] = open_calls_by_leaf[leaf] = index
        if prompt.is_trace and (parent := parents.get(leaf, leaf - 1)) > branch_node:
            # The last block of a trace is partly filled, so its hash changes when the conversation grows.
            open_calls_by_leaf[parent] = index
    # The cast turns `NO_CALL`, which is negative, into null.
    return pl.Series(predecessors, dtype=pl.Int32).cast(pl.UInt32, strict=False)


def _find_growth_links(calls: RatedCalls) -> pl.Series:
    """Return a predecessor for each call that nothing else links and whose sender's prompts grow steadily, or null."""
    is_unlinked = (
        (pl.col("evidence") == Evidence.USAGE) & ~pl.col("is_link_known") & pl.col("predecessor_index").is_null()
    )
    predecessors = pl.repeat(None, len(calls), dtype=pl.UInt32, eager=True)
    if (rows := calls.frame.filter(is_unlinked)).is_empty():
        return predecessors
    sender_ids: dict[Labels, int] = defaultdict(count().__next__)
    sender_id = calls.map_shared_labels(lambda labels: sender_ids[replace(labels, stop_reason="")], pl.UInt32)
    sender, tokens = ("endpoint_id", "sender_id", "user"), PROMPT_TOKENS
    # Equal writes may be different documents of one size. Equal uncached prompts deserve a breakpoint in any case.
    is_next_turn = (
        ((tokens > tokens.shift()) | (tokens == pl.col("uncached")))
        & is_small_growth(tokens.shift(), pl.col("output").shift(), tokens)
        & (pl.col("read").diff() <= _MAX_STALLED_READ_GROWTH_TOKENS)
    )
    is_steady = (pl.len() >= _MIN_GROWTH_RUN_CALLS) & (is_next_turn.mean() >= _MIN_GROWTH_FRACTION)
    rows = rows.with_columns(calls.hash_label("user"), sender_id=sender_id)
    links = rows.select(pl.when(is_steady.over(sender)).then(pl.col("call_index").shift().over(sender))).to_series()
    return predecessors.scatter(rows["call_index"], links)


def _add_conversation_ids[Table: LinkedCalls](calls: Table) -> Table:
    parents = calls.frame.select(pl.coalesce("predecessor_index", "call_index")).to_series()
    return calls.with_columns(conversation_id=find_roots(parents))
