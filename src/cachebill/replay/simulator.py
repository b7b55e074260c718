"""The cache simulator: entries that are written, read, refreshed and expire. It counts tokens, never dollars."""

from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from math import inf
from typing import Any

from msgspec import Struct

from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.rules import CacheRules

NO_CALL = -1
"""In an array of call indexes, the absence of a call."""

type CachePoint = tuple[int, int, bool]
"""A position at which a request uses the cache: the entry id, its token offset, and whether the request writes it.

An entry id stands for one prefix in one cache scope. Id 0 is never used.
"""


class EntryState(IntEnum):
    """The state of the longest entry that a request found among its points."""

    READABLE = 0
    """Also when it found none."""
    EXPIRED = 1
    IN_FLIGHT = 2
    """The call that writes it had not been answered yet."""
    BELOW_MINIMUM = 3


class CacheRequest(Struct, gc=False):
    """What one call or ping asks of the cache. Each token count is an offset from the start of the prompt."""

    call_index: int
    rules: CacheRules
    time: float
    prompt_tokens: int
    points: Sequence[CachePoint]
    """Longest prefix first."""
    first_breakpoint_tokens: int
    last_breakpoint_tokens: int
    long_breakpoint_tokens: int
    """The last breakpoint that has the long TTL."""
    shared_tokens: int
    """The prefix that an earlier call in the same scope also sent."""
    duration: float
    """The seconds until the entries that this request writes can be read."""
    min_read_tokens: int = 0
    """A read that the logged usage proves, whether or not the log shows the call that wrote the entry."""
    answered_call_index: int = NO_CALL
    """The call whose response is part of this prompt, and which therefore cannot still be in flight."""
    is_ping: bool = False
    """A request that a policy adds on behalf of `call_index`."""


class PredictionColumns:
    """The simulator's results. Row `i` is call `i`, and pings are appended after the calls."""

    def __init__(self, call_count: int) -> None:
        zeros = array("I", [0]) * call_count
        self.prompt_tokens, self.read, self.write_short, self.write_long = zeros, zeros[:], zeros[:], zeros[:]
        self.shared_tokens = zeros[:]
        self.unread_entry_tokens = zeros[:]
        """The length of the entry that `entry_state` describes, when that is not `READABLE`."""
        self.forced_read_tokens = zeros[:]
        """The part of `read` that only `CacheRequest.min_read_tokens` accounts for."""
        self.entry_state = array("B", bytes(call_count))
        self.source_index = array("i", [NO_CALL]) * call_count
        """The call that last used the longest entry that the request found."""
        self.ping_call_indexes, self.ping_times = array("I"), array("d")

    def append_ping(self, ping: CacheRequest) -> int:
        """Return the index of a new row for `ping`."""
        self.ping_call_indexes.append(ping.call_index)
        self.ping_times.append(ping.time)
        for column in (self.prompt_tokens, self.read, self.write_short, self.write_long, self.shared_tokens):
            column.append(0)
        for column in (self.unread_entry_tokens, self.forced_read_tokens, self.source_index):
            column.append(0)
        self.entry_state.append(EntryState.READABLE)
        return len(self.prompt_tokens) - 1


class CacheState:
    """The entries of a cache, by entry id. It starts empty, and can be carried from one simulation to the next."""

    def __init__(self, entry_count: int) -> None:
        # A memoryview stores a number in a third of the time that an array takes.
        self.expiry_times: Any = memoryview(array("d", [-inf]) * entry_count)
        self.long_expiry_times: Any = memoryview(array("d", [-inf]) * entry_count)
        self.last_users = memoryview(array("i", [NO_CALL]) * entry_count)
        self.ready_times: dict[int, float] = {}
        """When an entry becomes readable, if that is after its writer started."""

    def clear_entry(self, entry: int) -> None:
        """Make `entry` unwritten, so that its id can stand for another prefix."""
        self.expiry_times[entry] = self.long_expiry_times[entry] = -inf
        self.last_users[entry] = NO_CALL
        self.ready_times.pop(entry, None)


def simulate_cache(requests: Iterable[CacheRequest], cache: CacheState, columns: PredictionColumns) -> None:  # noqa: C901
    """Apply `requests`, which are in time order, to `cache`, and fill `columns` with the result.

    Every call of every replay passes through this loop, so its three steps are not split into functions.
    """
    expiry_times, long_expiry_times = cache.expiry_times, cache.long_expiry_times
    last_users, ready_times = cache.last_users, cache.ready_times
    sizes, reads, short_writes = columns.prompt_tokens, columns.read, columns.write_short
    shared_sizes, sources = columns.shared_tokens, columns.source_index
    rules: CacheRules | None = None
    for request in requests:
        if request.rules is not rules:
            rules = request.rules
            model = get_cache_model(rules)
            short_ttl, long_ttl, minimum = model.short_ttl_seconds, model.long_ttl_seconds, rules.minimum_tokens or 1
            is_best_effort, rebills_upgrade = model.is_best_effort, model.rebills_ttl_upgrade
            bills_writes, read_refreshes_long_ttl = model.bills_writes, not model.has_fixed_long_ttl
            marker_upgrades_ttl = not bills_writes or rules.long_marker_extends
        call_index, time, prompt_tokens = request.call_index, request.time, request.prompt_tokens
        row = columns.append_ping(request) if request.is_ping else call_index
        points = request.points if short_ttl else ()
        last_breakpoint = request.last_breakpoint_tokens
        long_breakpoint = request.long_breakpoint_tokens if long_ttl else 0

        # 1. Find the longest readable entry, and record why a longer one was not readable.
        hit_tokens = hit_entry = 0
        source_index = NO_CALL
        for entry, tokens, _ in points:
            last_user = last_users[entry]
            if last_user < 0 or not tokens:
                continue
            if tokens < minimum:
                state = EntryState.BELOW_MINIMUM
            elif expiry_times[entry] < time:
                state = EntryState.EXPIRED
            elif entry in ready_times and ready_times[entry] > time and last_user != request.answered_call_index:
                state = EntryState.IN_FLIGHT
            else:
                hit_tokens, hit_entry = tokens if tokens < prompt_tokens else prompt_tokens, entry
                source_index = last_user if source_index < 0 else source_index
                break
            if source_index < 0:
                source_index, columns.unread_entry_tokens[row], columns.entry_state[row] = last_user, tokens, state

        # 2. Divide the prompt into reads, long-TTL writes and short-TTL writes.
        read, write_long = hit_tokens, 0
        if is_best_effort:
            read -= read % rules.step_tokens
            if last_breakpoint and read < rules.preamble_tokens:
                read = min(rules.preamble_tokens, prompt_tokens)
        if request.min_read_tokens > read:
            columns.forced_read_tokens[row], read = request.min_read_tokens - read, request.min_read_tokens
        if short_ttl and bills_writes and last_breakpoint >= minimum:
            if long_breakpoint >= minimum:
                is_upgrade = (
                    rebills_upgrade and hit_entry and long_expiry_times[hit_entry] < time and hit_tokens == read
                )
                prepaid = _find_long_entry_tokens(points, long_expiry_times, time, minimum) if is_upgrade else read
                columns.write_long[row] = write_long = long_breakpoint - prepaid if long_breakpoint > prepaid else 0
                read = (read if read > long_breakpoint else long_breakpoint) - write_long
            if last_breakpoint > read + write_long:
                short_writes[row] = last_breakpoint - read - write_long
        sizes[row], reads[row] = prompt_tokens, read
        shared_sizes[row], sources[row] = request.shared_tokens, source_index

        # 3. Create or refresh the entry that was read and those that are written.
        short_expiry, has_write_delay = time + short_ttl, request.duration and not rules.readable_in_flight
        for entry, tokens, is_write in points:
            if not is_write and entry != hit_entry:
                continue
            is_new, long_expiry = expiry_times[entry] < time, long_expiry_times[entry]
            if long_breakpoint and is_write and tokens <= long_breakpoint:
                is_paid = tokens > hit_tokens or (rebills_upgrade and write_long)
                if is_paid or marker_upgrades_ttl or (read_refreshes_long_ttl and long_expiry >= time):
                    long_expiry_times[entry] = long_expiry = time + long_ttl
                elif is_new and long_expiry_times[hit_entry] >= time:
                    # A breakpoint inside the prefix that was read is free, and expires with the entry that was read.
                    long_expiry_times[entry] = long_expiry = long_expiry_times[hit_entry]
            elif long_expiry >= time and not rebills_upgrade:
                long_expiry_times[entry] = long_expiry = time + long_ttl
            if has_write_delay:
                if is_new or ready_times.get(entry, time) > time + request.duration:
                    ready_times[entry] = time + request.duration
            elif entry in ready_times:
                del ready_times[entry]
            expiry_times[entry] = short_expiry if short_expiry > long_expiry else long_expiry
            last_users[entry] = call_index


def _find_long_entry_tokens(
    points: Sequence[CachePoint], long_expiry_times: Sequence[float], time: float, minimum_tokens: int
) -> int:
    """Return the length of the longest entry among `points` that has the long TTL at `time`, or 0."""
    live_lengths = (tokens for entry, tokens, _ in points if long_expiry_times[entry] >= time)
    return next((tokens for tokens in live_lengths if tokens >= minimum_tokens), 0)
