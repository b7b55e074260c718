"""The tails of conversations in a log with usage alone: the prefix that each call left in the cache."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, islice
from typing import Any

import polars as pl
from msgspec import Struct

from cachebill.core.calls import to_array
from cachebill.core.frames import get_column
from cachebill.replay.radix_tree import RadixTree
from cachebill.replay.simulator import NO_CALL
from cachebill.replay.usage_chains import SCOPE_KEY_FACTOR


class StaticPrefix(Struct, gc=False):
    """A prefix that several conversations may start with, such as a system prompt."""

    entry: int
    tokens: int
    expiry_time: float = 0.0
    ttl_seconds: float = 0.0
    hit_count: int = 0
    """The conversations that started by reading this prefix."""
    miss_count: int = 0
    """The conversations that started without it, although it was live."""

    def refresh_entry(self, time: float, ttl_seconds: float) -> None:
        expiry_time = time + (ttl_seconds if ttl_seconds > self.ttl_seconds else self.ttl_seconds)
        if expiry_time > self.expiry_time:
            self.expiry_time = expiry_time


class Successor(Struct, frozen=True, gc=False):
    """A call that was assumed to continue a tail, although it did not read it.

    It is not a `ConversationTail`, because a chain of references as long as a session overflows the stack when freed.
    """

    call_index: int
    scope_id: int
    tokens: int


class Sibling(Struct, frozen=True, gc=False):
    """A call that missed the live entry before it, and may extend the expired prompt of `predecessor_index` instead."""

    call_index: int
    read_tokens: int
    predecessor_index: int


class Fork(Struct, frozen=True, gc=False):
    """An expired tail that one call has continued, and that other calls may extend too.

    A side request, a regenerated response and a rewritten last block all give such siblings. None can read the entry
    that another wrote, but under a longer TTL each would read the expired one. A prefix that changes on every call
    has the same usage, so siblings are linked only when a later call reads one of them.
    """

    call_index: int
    tokens: int
    first_entry: int
    end_time: float
    """No later call is a sibling."""
    siblings: list[Sibling]
    """Those not linked yet, including those of the conversation's earlier forks."""


class ConversationTail(Struct, gc=False, eq=False):
    """The end of the prefix that one call cached."""

    call_index: int
    scope_id: int
    tokens: int
    output_tokens: int
    time: float
    ttl_seconds: float = -1.0
    """Negative when the call cached nothing."""
    entry: int = 0
    first_entry: int = 0
    """The entry of the conversation's first call."""
    static_prefix: StaticPrefix | None = None
    live_miss_count: int = 0
    """The consecutive calls, up to this one, that missed most of an entry that had not expired."""
    successor: Successor | None = None
    fork: Fork | None = None
    """Set if this call continued an expired tail, or may be a sibling of one that did."""
    is_consumed: bool = False
    is_expired: bool = False
    """With `is_consumed`, set only for a call with no session id."""

    def is_live_at(self, time: float) -> bool:
        return time <= self.time + self.ttl_seconds

    def set_successor(self, call: ConversationTail) -> None:
        self.successor = Successor(call.call_index, call.scope_id, call.tokens)

    def get_required_tokens(self, time: float) -> int:
        """Return the size of the prefix that a call at `time` must contain to be this call's successor or sibling."""
        return self.fork.tokens if self.fork and time <= self.fork.end_time else self.tokens

    def create_fork(self, end_time: float) -> Fork:
        """Return a fork at this tail. It takes over the siblings that no read has confirmed yet."""
        if self.fork and self.fork.siblings:
            return Fork(self.call_index, self.tokens, self.fork.first_entry, end_time, self.fork.siblings)
        return Fork(self.call_index, self.tokens, self.first_entry, end_time, [])

    def add_sibling(self, call: ConversationTail, read_tokens: int, has_session: bool) -> bool:
        """Return whether `call`, which did not read this tail, may share its fork, and record that if so."""
        fork = self.fork
        if not (fork and call.scope_id == self.scope_id and call.time <= fork.end_time):
            return False
        # Without a session id, a call that reads most of a prompt more likely starts another conversation.
        if not (read_tokens if has_session else 2 * read_tokens) < fork.tokens <= call.tokens:
            return False
        if call.tokens > self.tokens and not is_small_growth(self.tokens, self.output_tokens, call.tokens):
            return False
        fork.siblings.append(Sibling(call.call_index, read_tokens, fork.call_index))
        call.fork = fork
        return True


def is_small_growth(earlier_tokens: Any, earlier_output: Any, tokens: Any) -> Any:
    """Return whether a prompt of `tokens` could be the turn after an earlier call. It takes numbers or expressions."""
    return (earlier_tokens <= tokens) & (tokens <= 1.25 * earlier_tokens + earlier_output + 2000)


class TailTable:
    """The tail of any earlier call, which is built from columns only when it is looked up."""

    def __init__(self, rows: pl.DataFrame, tree: RadixTree) -> None:
        """`rows` is the result of `find_chains`."""
        names = "scope_id", "tokens", "output", "time", "ttl_seconds", "start_index", "writer_index"
        columns = [to_array(get_column(rows, name)) for name in names]
        self._scope_ids, self.tokens, self._outputs, self.times, self.ttls, self._starts, self._writers = columns
        self._rows, self._leaf_entries = rows, tree.leaf_entries
        self.first_entries = array("I", [0]) * rows.height
        """By the first call of a chain, as is `static_prefixes`."""
        self.static_prefixes: list[StaticPrefix | None] = [None] * rows.height
        self._latest_calls: dict[int, int] = {}
        self._indexed_call_count = 0

    def get_entry(self, call_index: int) -> int:
        writer_index: int = self._writers[call_index]
        return self._leaf_entries[writer_index]

    def get_tail(self, call_index: int) -> ConversationTail:
        start_index = self._starts[call_index]
        return ConversationTail(
            call_index,
            self._scope_ids[call_index],
            self.tokens[call_index],
            self._outputs[call_index],
            self.times[call_index],
            self.ttls[call_index],
            self._leaf_entries[self._writers[call_index]],
            self.first_entries[start_index],
            self.static_prefixes[start_index],
        )

    def find_live_previous_call(self, call: ConversationTail) -> int:
        """Return the index of the latest call before `call` in its scope, or `NO_CALL` if its entry has expired."""
        index = self._previous_indexes[call.call_index]
        return index if index != NO_CALL and call.time <= self.times[index] + self.ttls[index] else NO_CALL

    def find_tail_of_size(self, call: ConversationTail, tokens: int) -> ConversationTail | None:
        """Return the latest tail of `tokens` before `call` in its scope. Calls must be passed in time order."""
        self._latest_calls.update(islice(self._keyed_calls, call.call_index - self._indexed_call_count))
        self._indexed_call_count = call.call_index
        call_index = self._latest_calls.get(call.scope_id * SCOPE_KEY_FACTOR + tokens)
        return None if call_index is None else self.get_tail(call_index)

    @cached_property
    def next_indexes(self) -> Sequence[int]:
        """By call, the next call of its chain. It is 0 for the last."""
        links = self._rows.select("predecessor_index", "call_index").drop_nulls()
        return to_array(pl.repeat(0, self._rows.height, dtype=pl.UInt32, eager=True).scatter(*links))

    @cached_property
    def _keyed_calls(self) -> Iterator[tuple[int, int]]:
        """The calls that are not in `_latest_calls` yet, each after its key there."""
        key = pl.col("scope_id").cast(pl.Int64) * SCOPE_KEY_FACTOR + pl.col("tokens")
        return zip(to_array(self._rows.select(key).to_series()), count())

    @cached_property
    def _previous_indexes(self) -> Sequence[int]:
        previous_index = pl.col("call_index").cast(pl.Int32).shift(fill_value=NO_CALL).over("scope_id", "is_selected")
        return to_array(self._rows.select(previous_index).to_series())
