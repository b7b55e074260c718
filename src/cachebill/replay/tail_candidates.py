"""Which tail of an open conversation a call with usage alone most likely continues."""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import islice
from math import exp, inf
from operator import attrgetter

from msgspec import Struct

from cachebill.replay.conversation_tails import ConversationTail, TailTable

_MAX_TAILS_PER_SESSION = 32
_MAX_EXPIRED_CANDIDATES, _MAX_LIVE_CANDIDATES = 48, 128
_MAX_IDLE_SECONDS, _SWEEP_INTERVAL_SECONDS = 24 * 3600, 3600
_MAX_SHRINK_RATIO = 1.02
"""A tail this much longer than a prompt may still be its conversation, edited near the end."""

# The terms of a negative log likelihood, fitted to the kv-cache-tester conversations.
_TYPICAL_GROWTH_TOKENS, _TYPICAL_IDLE_SECONDS = 300, 300.0
_GROWTH_WEIGHT, _IDLE_WEIGHT, _SHRINK_PENALTY = 1.5, 0.8, 1.5
_MAX_ANONYMOUS_SCORE, _ANONYMOUS_LIVE_PENALTY = 8.0, 1.0
"""With no session id, a call may start a conversation, and a live tail's next turn would most likely have read it."""
# Scores are compared as exp(score / _IDLE_WEIGHT) times a constant, which needs one power and no logarithm.
_GROWTH_EXPONENT = _GROWTH_WEIGHT / _IDLE_WEIGHT
_SHRINK_FACTOR, _ANONYMOUS_LIVE_FACTOR = (
    exp(term / _IDLE_WEIGHT) for term in (_SHRINK_PENALTY, _ANONYMOUS_LIVE_PENALTY)
)
_MIN_SCORE = _TYPICAL_GROWTH_TOKENS**_GROWTH_EXPONENT * _TYPICAL_IDLE_SECONDS
_ANONYMOUS_SCORE_LIMIT = _MIN_SCORE * exp(_MAX_ANONYMOUS_SCORE / _IDLE_WEIGHT)

_get_tokens = attrgetter("tokens")


def find_best_predecessor(
    tails: Iterable[ConversationTail], call: ConversationTail, max_score: float = inf, live_factor: float = 1.0
) -> ConversationTail | None:
    """Return the tail with the lowest score, if that is at most `max_score`.

    The score is low when the prompt adds little to the tail and its response, and when the idle time is short.
    """
    best_tail, tokens, time = None, call.tokens, call.time
    for tail in tails:
        growth = tokens - tail.tokens
        if growth or tail.entry != tail.first_entry:
            growth -= tail.output_tokens
        idle_seconds = time - tail.time
        score = idle_seconds if idle_seconds > _TYPICAL_IDLE_SECONDS else _TYPICAL_IDLE_SECONDS
        if growth >= 0:
            score *= (_TYPICAL_GROWTH_TOKENS + growth) ** _GROWTH_EXPONENT
        else:
            # A prompt may grow by less than the response, since thinking is dropped, but that is the rarer case.
            score *= (_TYPICAL_GROWTH_TOKENS - growth) ** _GROWTH_EXPONENT * _SHRINK_FACTOR
        if score <= max_score and (score := score * live_factor if tail.is_live_at(time) else score) <= max_score:
            best_tail, max_score = tail, score
    return best_tail


class SessionCandidates:
    """The tails of the calls that share a session id. There can be several, since sub-agents run concurrently."""

    def __init__(self) -> None:
        self._tails: list[ConversationTail] = []

    def add_tail(self, tail: ConversationTail) -> None:
        self._tails.append(tail)
        if len(self._tails) > _MAX_TAILS_PER_SESSION:
            del self._tails[0]

    def consume_tail(self, tail: ConversationTail) -> None:
        self._tails.remove(tail)

    def consume_exact_match(self, read_tokens: int, scope_id: int) -> ConversationTail | None:
        """Remove and return the latest tail that ends exactly at `read_tokens`."""
        for tail in reversed(self._tails):
            if tail.tokens == read_tokens and tail.scope_id == scope_id:
                self._tails.remove(tail)
                return tail
        return None

    def guess_predecessor(self, call: ConversationTail, read_tokens: int) -> ConversationTail | None:
        """Return the tail that `call` most likely continues, given that it read none of them exactly."""
        max_tokens = call.tokens * _MAX_SHRINK_RATIO
        candidates = [
            tail
            for tail in self._tails
            # A much shorter successor may have been a side request, which leaves the conversation open.
            if not (tail.successor and 2 * tail.successor.tokens > tail.tokens)
            and tail.get_required_tokens(call.time) <= max_tokens
            and (tail.scope_id == call.scope_id or 2 * tail.tokens >= call.tokens)
        ]
        return candidates[0] if len(candidates) == 1 else find_best_predecessor(candidates, call)

    def find_latest_tail(self, scope_id: int) -> ConversationTail | None:
        """Return the latest tail in `scope_id` that has no successor."""
        return next((tail for tail in reversed(self._tails) if tail.scope_id == scope_id and not tail.successor), None)


class Chain(Struct, order=True, gc=False):
    """Calls with no session id that each read exactly the one before. The last has not been reached yet."""

    end_index: int
    end_tail: ConversationTail
    step_tokens: int | None
    current_index: int
    """A call of the chain that has been reached."""
    current_tail: ConversationTail | None = None
    """Of `current_index`, once it has been a candidate."""


class AnonymousCandidates:
    """The tails of the calls in one cache scope that have no session id."""

    def __init__(self, tails: TailTable) -> None:
        self._tails = tails
        self._live_tails: deque[tuple[ConversationTail, Iterable[int]]] = deque()
        """Oldest first, each with the read sizes that would identify its next turn."""
        self._tails_by_read_size: dict[int, list[ConversationTail]] = {}
        """Oldest first. A list is deleted when its last tail expires."""
        self._expired_tails: list[ConversationTail] = []
        """Sorted by size."""
        self._open_chains: list[Chain] = []
        """A heap."""
        self._last_sweep_time = 0.0
        self._match_count = self._min_match_count = 0

    def advance_to_call(self, call_index: int, min_match_count: int) -> None:
        """Make the tails before `call_index` candidates. Guesses for it need `min_match_count` exact matches."""
        self._min_match_count, open_chains = min_match_count, self._open_chains
        while open_chains and open_chains[0].end_index < call_index:
            chain = heappop(open_chains)
            tail, step_tokens = chain.end_tail, chain.step_tokens
            read_sizes: Iterable[int] = (tail.tokens,)
            if step_tokens:
                read_sizes = {size - size % step_tokens for size in (tail.tokens, tail.tokens + tail.output_tokens)}
            self._live_tails.append((tail, read_sizes))
            for size in read_sizes:
                self._tails_by_read_size.setdefault(size, []).append(tail)
            self._expire_tails(tail.time)

    def add_chain(self, start_index: int, end_tail: ConversationTail, step_tokens: int | None) -> None:
        """`step_tokens` is set for a best-effort cache, which reads whole steps of a prompt and maybe its response."""
        heappush(self._open_chains, Chain(end_tail.call_index, end_tail, step_tokens, start_index))

    def consume_tail(self, tail: ConversationTail) -> None:
        tail.is_consumed = True

    def consume_exact_match(self, read_tokens: int, scope_id: int) -> ConversationTail | None:
        """Remove and return the latest live tail that ends exactly at `read_tokens`."""
        tails = self._tails_by_read_size.get(read_tokens)
        while tails:
            if not ((tail := tails.pop()).is_consumed or tail.is_expired):
                self._match_count += 1
                tail.is_consumed = True
                return tail
        return None

    def guess_predecessor(self, call: ConversationTail, read_tokens: int) -> ConversationTail | None:
        """Return the tail that `call` most likely continues, given that it read none of them exactly."""
        self._expire_tails(call.time)
        if self._match_count < self._min_match_count:
            return None
        max_tokens = int(call.tokens * _MAX_SHRINK_RATIO)
        end_index = bisect_right(self._expired_tails, max_tokens, key=_get_tokens)
        tails = self._expired_tails[max(0, end_index - _MAX_EXPIRED_CANDIDATES) : end_index]
        tails += self._find_chain_tails(call.call_index, read_tokens, max_tokens)
        tails += [tail for tail, _ in islice(reversed(self._live_tails), _MAX_LIVE_CANDIDATES) if not tail.is_consumed]
        tails = [
            tail
            for tail in tails
            if not (tail.is_consumed or tail.successor) and read_tokens < tail.tokens <= max_tokens
        ]
        return find_best_predecessor(tails, call, _ANONYMOUS_SCORE_LIMIT, _ANONYMOUS_LIVE_FACTOR)

    def _find_chain_tails(self, call_index: int, min_tokens: int, max_tokens: int) -> list[ConversationTail]:
        """Return the latest tail before `call_index` of each open chain, if its size is in the range."""
        next_indexes, tokens, tails = self._tails.next_indexes, self._tails.tokens, []
        for chain in self._open_chains[:_MAX_LIVE_CANDIDATES]:
            index = chain.current_index
            while next_indexes[index] < call_index:
                index = chain.current_index = next_indexes[index]
                chain.current_tail = None
            if min_tokens < tokens[index] <= max_tokens:
                chain.current_tail = chain.current_tail or self._tails.get_tail(index)
                tails.append(chain.current_tail)
        return tails

    def _expire_tails(self, time: float) -> None:
        live_tails, tails_by_read_size = self._live_tails, self._tails_by_read_size
        while live_tails and live_tails[0][0].time + live_tails[0][0].ttl_seconds < time:
            tail, read_sizes = live_tails.popleft()
            tail.is_expired = True
            for size in read_sizes:
                if not (tails := tails_by_read_size.get(size)) or tails[-1].is_expired:
                    tails_by_read_size.pop(size, None)
            if not tail.is_consumed and tail.ttl_seconds > 0:
                insort(self._expired_tails, tail, key=_get_tokens)
        if time > self._last_sweep_time + _SWEEP_INTERVAL_SECONDS:
            self._last_sweep_time = time
            self._expired_tails = [
                tail for tail in self._expired_tails if not tail.is_consumed and tail.time > time - _MAX_IDLE_SECONDS
            ]
