"""Inferring the tree of cache entries, and each call's predecessor, from usage alone.

A call that reads exactly what an earlier one cached continues it. A call that reads less, after an idle time longer
than the TTL, most likely continues it too, and so do its siblings. A read that starts a conversation gives the size
of a static prefix. `usage_chains` makes the links that need no choice, and the rest are made here.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import polars as pl

from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import from_array, to_array
from cachebill.core.frames import get_column
from cachebill.replay.conversation_tails import ConversationTail, Fork, TailTable
from cachebill.replay.scope_state import InferredTree, ScopeState
from cachebill.replay.simulator import NO_CALL
from cachebill.replay.tail_candidates import AnonymousCandidates, SessionCandidates
from cachebill.replay.usage_chains import SCOPE_KEY_FACTOR, find_chains, select_usage

BURST_MIN_CALLS, BURST_SECONDS = 3, 2.0
"""This many writes of exactly one size within this many seconds are assumed to be parallel writes of one prefix."""
_EPSILON_SECONDS = 0.001
_MIN_HITS_PER_LIVE_MISS = 10
"""Where live entries are missed more often than this, a miss after a gap is assumed to be a changed prefix too."""
_START_COLUMNS = (
    *("call_index", "scope_id", "rate_period_id", "thread_id", "is_anonymous", "is_sub_agent", "time", "tokens"),
    *("read", "cached", "write_short", "write_long", "output", "end_index", "run_end_index", "next_writer_index"),
    *("ends_thread", "ends_scope", "resumed_count", "hit_count", "min_match_count"),
)
_SLICE_ROW_COUNT = 100_000


def infer_usage_links(calls: RatedCalls, is_selected: pl.Expr, allow_guesses: bool) -> tuple[InferredTree, pl.Series]:
    """Return the tree of the selected `calls`, which have `scope_id`, and each call's predecessor or null."""
    linker = _UsageLinker(calls, find_chains(calls, select_usage(calls, is_selected)), allow_guesses)
    linker.link_chains()
    return linker.tree, linker.finish_tree()


class _UsageLinker:
    """Builds an `InferredTree`, in which entry `i + 1` is reserved for call `i`, by linking chains to one another."""

    def __init__(self, calls: RatedCalls, rows: pl.DataFrame, allow_guesses: bool) -> None:
        """`rows` is the result of `find_chains`."""
        self._calls, self._rows, self._allow_guesses = calls, rows, allow_guesses
        self.tree = _create_chain_tree(calls, rows)
        self._tails = TailTable(rows, self.tree)
        self._predecessors = to_array(get_column(rows, "predecessor_index").cast(pl.Int32).fill_null(NO_CALL))
        self._fork_flags = to_array(rows["is_fork"].cast(pl.UInt8))
        self._first_calls_of_bursts: dict[int, int] = {}
        if allow_guesses:
            self._register_bursts()

    def link_chains(self) -> None:  # noqa: C901
        """Link the first call of each chain.

        A log of single calls passes every row through this loop, so its steps are not split into functions.
        """
        tree, tails, cache_rules = self.tree, self._tails, self._calls.cache_rules
        parents, token_offsets = tree.parents, tree.token_offsets
        leaf_entries, branch_entries = memoryview(tree.leaf_entries), memoryview(tree.branch_entries)
        times, ttls, first_entries, prefixes = tails.times, tails.ttls, tails.first_entries, tails.static_prefixes
        scopes: dict[int, ScopeState] = {}
        sessions: dict[int, SessionCandidates] = {}
        resumed_runs = _iter_rows(self._rows.select("start_index", "run_end_index"), self._rows["is_resumed"])
        refreshed_count = 0
        candidates: SessionCandidates | AnonymousCandidates | None
        # fmt: off
        for (
            index, scope_id, period_id, thread_id, is_anonymous, is_sub_agent, time, tokens,
            read, cached, write_short, write_long, output, end_index, run_end_index, next_writer_index,
            ends_thread, ends_scope, resumed_count, hit_count, min_match_count,
        ) in _iter_rows(self._rows.select(_START_COLUMNS), self._rows["is_start"]):
        # fmt: on
            # 1. Account for the calls since the previous iteration.
            if resumed_count > refreshed_count:
                for start_index, last_index in islice(resumed_runs, resumed_count - refreshed_count):
                    if prefix := prefixes[start_index]:
                        prefix.refresh_entry(times[last_index], ttls[last_index])
                refreshed_count = resumed_count
            if not (scope := scopes.get(scope_id)):
                scope = scopes[scope_id] = ScopeState(tree, tails, self._allow_guesses)
            if scope.rules is not (rules := cache_rules[period_id]):
                scope.set_rules(rules)
            scope.chained_hit_count = hit_count
            if is_anonymous:
                candidates = scope.anonymous_candidates = scope.anonymous_candidates or AnonymousCandidates(tails)
                candidates.advance_to_call(index, min_match_count)
            else:
                candidates = sessions.pop(thread_id, None)

            # 2. Find the tail that the call continues, and its branch entry.
            call = ConversationTail(index, scope_id, tokens, output, time)
            if not candidates:
                tail, branch_entry = None, self._infer_first_branch(scope, call, read, True)
            elif read and (tail := candidates.consume_exact_match(read, scope_id)):
                scope.hit_count += 1
                self._predecessors[index] = self._resolve_successor(tail, call) if tail.successor else tail.call_index
                if tail.fork:
                    self._link_siblings(scope, tail, tail.fork, not is_anonymous)
                branch_entry = tail.entry
            else:
                tail, branch_entry = self._infer_branch(candidates, scope, call, read, is_sub_agent, cached > 0)

            # 3. Attach the chain there.
            if token_offsets[branch_entry] < tokens:
                entry = index + 1
                parents[entry] = branch_entry
            else:
                entry = branch_entry
                if next_writer_index:
                    parents[next_writer_index + 1] = entry
            call.entry = call.first_entry = leaf_entries[index] = entry
            branch_entries[index] = branch_entry
            if tail:
                call.first_entry, call.static_prefix = tail.first_entry, call.static_prefix or tail.static_prefix
                if rules.caches_output:
                    tree.extra_shared_tokens[index] = tail.output_tokens
            if cached or scope.is_best_effort:
                is_long = not write_short and (write_long or (tail and tail.ttl_seconds > scope.short_ttl_seconds))
                ttls[index] = call.ttl_seconds = scope.longest_ttl_seconds if is_long else scope.short_ttl_seconds
            if write_long:
                self._register_long_write(scope, call, read + write_long)
            first_entries[index] = call.first_entry
            if prefix := call.static_prefix:
                prefixes[index] = prefix
                prefix.refresh_entry(times[run_end_index], ttls[run_end_index])

            # 4. Offer the end of the chain to later calls.
            if is_anonymous or not ends_thread:
                end_tail = call if end_index == index else self._get_end_tail(scope, end_index)
                if isinstance(candidates, AnonymousCandidates):
                    candidates.add_chain(index, end_tail, scope.step_tokens)
                else:
                    session = sessions[thread_id] = candidates or SessionCandidates()
                    session.add_tail(end_tail)
            if ends_scope:
                del scopes[scope_id]

    def finish_tree(self) -> pl.Series:
        """Give each chained call its entries, which depend on its chain's first call. Return the predecessors."""
        tree, rows = self.tree, self._rows
        leaves = from_array(tree.leaf_entries, pl.Int32).gather(rows["writer_index"])
        branches = leaves.gather(rows["predecessor_index"]).fill_null(from_array(tree.branch_entries, pl.Int32))
        tree.leaf_entries, tree.branch_entries = to_array(leaves), to_array(branches)
        # The cast turns `NO_CALL`, which is negative, into null.
        return from_array(self._predecessors, pl.Int32).cast(pl.UInt32, strict=False)

    def _get_end_tail(self, scope: ScopeState, call_index: int) -> ConversationTail:
        tail = self._tails.get_tail(call_index)
        if self._fork_flags[call_index]:
            expired_tail = self._tails.get_tail(self._predecessors[call_index])
            tail.fork = expired_tail.create_fork(tail.time + scope.short_ttl_seconds)
        return tail

    def _resolve_successor(self, tail: ConversationTail, call: ConversationTail) -> int:
        """Return the predecessor of `call`, which continues `tail`, and unlink a successor that proved wrong."""
        if successor := tail.successor:
            # A conversation that went to another model or account and came back passed through that call.
            if successor.scope_id != tail.scope_id and successor.tokens <= call.tokens:
                return successor.call_index
            if self._predecessors[successor.call_index] == tail.call_index:
                self._predecessors[successor.call_index] = NO_CALL
        return tail.call_index

    def _link_siblings(self, scope: ScopeState, tail: ConversationTail, fork: Fork, has_session: bool) -> None:
        """Link the siblings of `fork` to their predecessors, since a read of `tail` shows a stable prefix."""
        tree, siblings = self.tree, fork.siblings[:]
        fork.siblings.clear()
        if not siblings or (scope.live_miss_count - len(siblings)) * _MIN_HITS_PER_LIVE_MISS > scope.count_hits():
            return
        scope.live_miss_count -= len(siblings)
        tail.first_entry = self._tails.first_entries[tail.call_index] = fork.first_entry
        tree.guess_count += 0 if has_session else len(siblings)
        for sibling in siblings:
            index, entry = sibling.call_index, self._tails.get_entry(sibling.predecessor_index)
            leaf_entry = tree.leaf_entries[index]
            if leaf_entry != tree.branch_entries[index] and tree.token_offsets[leaf_entry] > tree.token_offsets[entry]:
                self._predecessors[index] = sibling.predecessor_index
                tree.parents[leaf_entry] = tree.branch_entries[index] = entry
            tree.fork_entries.add(entry)
            # The sibling's read shows that the call before it had no breakpoint between that read and the fork.
            while tree.token_offsets[entry] > sibling.read_tokens and not (
                entry in tree.lookup_only_entries or entry in tree.static_prefix_entries
            ):
                tree.lookup_only_entries.add(entry)
                entry = tree.parents[entry]

    def _infer_branch(
        self,
        candidates: SessionCandidates | AnonymousCandidates,
        scope: ScopeState,
        call: ConversationTail,
        read_tokens: int,
        is_sub_agent: bool,
        has_cached_tokens: bool,
    ) -> tuple[ConversationTail | None, int]:
        """Return the tail that `call` continues, if any, and its branch entry, for a call with no exact read."""
        tail, has_session = candidates.guess_predecessor(call, read_tokens), isinstance(candidates, SessionCandidates)
        if tail and has_cached_tokens and tail.add_sibling(call, read_tokens, has_session):
            scope.live_miss_count += 1
            call.live_miss_count = tail.live_miss_count + 1
        elif tail and tail.scope_id == call.scope_id and tail.tokens <= call.tokens:
            is_expired = not tail.is_live_at(call.time)
            # Where live entries are missed too, a miss after a gap does not show that a longer TTL would help.
            is_unstable = tail.live_miss_count > 1 or (scope.live_miss_count > 0 and not scope.count_hits())
            is_certain = has_session and (tail.tokens <= read_tokens or not has_cached_tokens or scope.is_best_effort)
            if is_certain or (is_expired and not is_unstable and (has_session or self._allow_guesses)):
                self._predecessors[call.call_index] = self._resolve_successor(tail, call)
                self.tree.guess_count += not has_session
                candidates.consume_tail(tail)
                if not is_certain:
                    call.fork = tail.create_fork(call.time + scope.short_ttl_seconds)
                if 0 < read_tokens < tail.tokens and not scope.is_best_effort:
                    scope.split_path(tail, read_tokens, call)
                return tail, tail.entry
            if 2 * read_tokens < tail.tokens:
                scope.live_miss_count += not is_expired
                call.live_miss_count = tail.live_miss_count + (not is_expired)
            else:
                scope.hit_count += 1
        if isinstance(candidates, SessionCandidates):
            # In a sub-agent's thread, a shorter prompt is assumed to be the next sub-agent.
            if tail := tail or (None if is_sub_agent else candidates.find_latest_tail(call.scope_id)):
                self._predecessors[call.call_index] = tail.call_index
                tail.set_successor(call)
                if tail.scope_id == call.scope_id and 0 < read_tokens < tail.tokens:
                    return tail, scope.split_path(tail, read_tokens, call)
        elif tail:
            # The evidence is too weak for a link, but the tail is closed so that no later call is linked to it.
            tail.set_successor(call)
            if 2 * read_tokens > tail.tokens:
                return tail, scope.split_path(tail, read_tokens, call)
        return None, self._infer_first_branch(scope, call, read_tokens, has_session)

    def _infer_first_branch(
        self, scope: ScopeState, call: ConversationTail, read_tokens: int, has_session: bool
    ) -> int:
        """Return the branch entry of a call that continues no tail."""
        if read_tokens:
            return scope.find_read_entry(call, read_tokens)
        if call.call_index in self._first_calls_of_bursts:
            self.tree.guess_count += 1
            return self._tails.get_entry(self._first_calls_of_bursts[call.call_index])
        return scope.find_expired_entry(call, has_session)

    def _register_long_write(self, scope: ScopeState, call: ConversationTail, breakpoint_tokens: int) -> None:
        tree = self.tree
        if tree.token_offsets[tree.parents[call.entry]] < breakpoint_tokens < call.tokens:
            scope.split_path(call, breakpoint_tokens, call)
        if call.static_prefix:
            call.static_prefix.ttl_seconds = scope.longest_ttl_seconds

    def _register_bursts(self) -> None:
        """All that is known of the first response is that it started after the last call of its burst."""
        times = self._tails.times
        for call_indexes in _iter_bursts(self._calls, self._rows):
            response_time = times[call_indexes[-1]] + _EPSILON_SECONDS
            self.tree.burst_durations |= {index: response_time - times[index] for index in call_indexes}
            self._first_calls_of_bursts |= dict.fromkeys(call_indexes[1:], call_indexes[0])


def _create_chain_tree(calls: RatedCalls, rows: pl.DataFrame) -> InferredTree:
    """Return the tree of `rows`, which is the result of `find_chains`, in which no chain is attached to another yet."""
    call_index, writer_index, predecessor_index = (
        pl.col("call_index"),
        pl.col("writer_index"),
        pl.col("predecessor_index"),
    )
    is_writer, caches_output = call_index == writer_index, calls.map_cache_models("rules.caches_output", pl.Boolean)
    tree = InferredTree(0)
    for name, column in {
        "leaf_entries": pl.when("is_selected").then(call_index + 1),
        "branch_entries": pl.repeat(0, pl.len()),
        "prompt_tokens": pl.col("prompt_tokens"),
        "last_breakpoint_tokens": pl.when("is_best_effort").then("tokens").otherwise("cached"),
        "long_breakpoint_tokens": pl.when(pl.col("write_long") > 0).then(pl.col("read") + pl.col("write_long")),
        "extra_shared_tokens": pl.when(caches_output).then(pl.col("output").gather(predecessor_index)),
    }.items():
        setattr(tree, name, to_array(rows.select(column.fill_null(0).cast(pl.Int32)).to_series()))
    parents = pl.when(is_writer).then(writer_index.gather(predecessor_index) + 1).fill_null(0)
    tree.parents += to_array(rows.select(parents).to_series())
    tree.token_offsets += to_array(rows["tokens"])
    tree.long_ttl_endpoint_ids.update(
        calls.frame[["endpoint_id"]].filter(get_column(rows, "write_long") > 0).to_series().unique()
    )
    return tree


def _iter_bursts(calls: RatedCalls, rows: pl.DataFrame) -> Iterator[list[int]]:
    """Yield the call indexes of each burst: calls that each wrote one prefix, since none could read it yet."""
    time, key = pl.col("time"), pl.col("key")
    is_cold_write = (pl.col("read") == 0) & (pl.col("cached") > 0) & (time > 0)
    has_write_delay = calls.map_cache_models("has_breakpoints", pl.Boolean) & ~calls.map_cache_models(
        "rules.readable_in_flight", pl.Boolean
    )
    is_near_previous = ((key == key.shift()) & (time <= time.shift() + BURST_SECONDS)).fill_null(False)
    writes = (
        rows.lazy()
        .filter(is_cold_write, has_write_delay)
        .select("call_index", "time", key=pl.col("scope_id").cast(pl.Int64) * SCOPE_KEY_FACTOR + pl.col("cached"))
        .sort("key", maintain_order=True)
        .filter(is_near_previous | is_near_previous.shift(-1))
    )
    burst, burst_key, end_time = list[int](), -1, 0.0
    for call_index, write_time, write_key in writes.collect().iter_rows():
        if write_key != burst_key or write_time > end_time:
            if len(burst) >= BURST_MIN_CALLS:
                yield burst
            burst, burst_key, end_time = [], write_key, write_time + BURST_SECONDS
        burst.append(call_index)
    if len(burst) >= BURST_MIN_CALLS:
        yield burst


def _iter_rows(frame: pl.DataFrame, is_selected: pl.Series) -> Iterator[tuple[Any, ...]]:
    """Return the selected rows of a frame of numbers and flags, several times faster than `DataFrame.iter_rows`."""
    parts = (
        frame.slice(start, _SLICE_ROW_COUNT).filter(is_selected.slice(start, _SLICE_ROW_COUNT))
        for start in range(0, frame.height, _SLICE_ROW_COUNT)
    )
    return chain.from_iterable(zip(*map(to_array, part.cast({pl.Boolean: pl.UInt8})), strict=True) for part in parts)
