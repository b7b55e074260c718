"""The breakpoint policies that the proxy compares, and the selection of the cheapest on recent requests."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from cachebill.core.prompt import NodeBreakpoint, Prompt
from cachebill.proxy.prefixes import TrackedPrompt
from cachebill.rates.cache_models import CacheModel, TtlIndex
from cachebill.rates.card import RateCard

_WINDOW_REQUESTS = 128
_SELECTION_INTERVAL_SECONDS = 1.0
"""Once the window is full, the candidates are compared at most this often."""
_MAX_UNSETTLED_REQUESTS = 64
"""The short-TTL write premium of this many requests counts as recoverable until the entries expire."""
_MAX_TRIAL_REQUESTS = 3
"""A policy may cost more than the client's own by the write premium of this many requests."""
_SWITCH_MARGIN = 0.01
_CLIENT_MARGIN = 0.05
"""The fraction of the input cost that a policy must save to replace the client's own breakpoints."""
_RISK_FACTOR = 2
"""A switch that costs a miss or a rewrite if it is wrong must have saved this many times that cost."""
_RATE_SCALE = 1000
"""Rates are integer thousandths of the input rate, so that equal costs compare equal."""


class Candidate(NamedTuple):
    """The TTLs of the stable prefix and of the rest of the prompt. None means no breakpoint."""

    prefix_ttl: TtlIndex | None
    tail_ttl: TtlIndex | None
    follow_ups_only: bool = False
    """Any other request gets no breakpoint. This suits traffic in which most calls have no successor."""

    @property
    def ttls(self) -> tuple[TtlIndex | None, TtlIndex | None]:
        return self.prefix_ttl, self.tail_ttl


_FOLLOW_UPS_ONLY, _NO_CACHING = Candidate(TtlIndex.SHORT, TtlIndex.SHORT, follow_ups_only=True), Candidate(None, None)
CANDIDATES = (
    None,
    Candidate(TtlIndex.SHORT, TtlIndex.SHORT),
    Candidate(TtlIndex.SHORT, None),
    Candidate(TtlIndex.LONG, TtlIndex.SHORT),
    Candidate(TtlIndex.LONG, None),
    Candidate(TtlIndex.LONG, TtlIndex.LONG),
    _FOLLOW_UPS_ONLY,
    _NO_CACHING,
)
"""In order of preference at equal cost. None is the request as sent. No long TTL follows a short one."""
_AS_SENT_INDEX, _DEFAULT_INDEX = 0, 1


class RequestCosts(NamedTuple):
    """The input cost of one request under each of `CANDIDATES`."""

    time: float
    totals: Sequence[int]
    short_premiums: Sequence[int]
    """The part of the total that is the write premium on tokens that no earlier request sent."""
    long_premiums: Sequence[int]
    read_premiums: Sequence[int]
    """What it would cost to write the tokens that are read with the long TTL, beyond the short one."""
    miss_cost: int
    """What it costs to send the shared prefix uncached, beyond reading it."""
    upgrade_cost: int
    """What it costs to write the prompt again with the long TTL, beyond reading it."""


def build_candidate_prompts(tracked: TrackedPrompt) -> list[Prompt]:
    """Return the prompt under each of `CANDIDATES`. None has more than four breakpoints."""
    stable_nodes, lookback_nodes = tracked.find_stable_nodes(), tracked.find_lookback_nodes()
    as_sent, has_long_ttl = tracked.live.prompt, bool(tracked.cache_model.long_ttl_seconds)

    def build_prompt(candidate: Candidate) -> Prompt:
        if candidate.follow_ups_only and not tracked.is_follow_up:
            candidate = _NO_CACHING
        is_prefix_long, is_tail_long = (has_long_ttl and ttl == TtlIndex.LONG for ttl in candidate.ttls)
        nodes = {
            *(() if candidate.prefix_ttl is None else stable_nodes),
            *(() if candidate.tail_ttl is None else lookback_nodes),
        }
        long_end = max(stable_nodes, default=0) if is_prefix_long else 0
        return replace(
            as_sent,
            breakpoints=tuple(NodeBreakpoint(node, is_tail_long or node <= long_end) for node in sorted(nodes)),
            has_automatic_breakpoint=candidate.tail_ttl is not None,
            has_long_ttl=is_tail_long,
        )

    return [build_prompt(candidate) if candidate else as_sent for candidate in CANDIDATES]


def simulate_costs(tracked: TrackedPrompt, prompts: Sequence[Prompt], card: RateCard, time: float) -> RequestCosts:
    """Return the cost of each of `prompts` in its own modeled cache."""
    _, read_rate, short_rate, long_rate, _ = (round(rate * _RATE_SCALE / card.input) for rate in card.rates)
    totals, short_premiums, long_premiums, read_premiums = [], [], [], []
    for cache_index, prompt in enumerate(prompts):
        read_end, long_end, short_end = tracked.simulate_request(prompt, cache_index, time)
        totals.append(
            read_end * read_rate
            + (long_end - read_end) * long_rate
            + (short_end - long_end) * short_rate
            + (tracked.prompt_tokens - short_end) * _RATE_SCALE
        )
        # That an earlier single call sent the same prefix does not show that a follow-up's write is wasted.
        new_start = 0 if CANDIDATES[cache_index] is _FOLLOW_UPS_ONLY else tracked.shared_tokens
        short_premiums.append(max(0, short_end - max(long_end, new_start)) * (short_rate - _RATE_SCALE))
        read_premiums.append(read_end * (long_rate - short_rate))
        long_premiums.append(max(0, long_end - tracked.shared_tokens) * (long_rate - _RATE_SCALE))
    miss_cost = tracked.shared_tokens * (_RATE_SCALE - read_rate)
    upgrade_cost = tracked.prompt_tokens * (long_rate - read_rate)
    return RequestCosts(time, totals, short_premiums, long_premiums, read_premiums, miss_cost, upgrade_cost)


class CandidateSelector:
    """Follows the candidate that would have cost least on the latest requests of one workload.

    The premium of a first write is not counted while a read may still recover it. Otherwise the first turns of
    concurrent conversations would disable caching just before their second turns.
    """

    def __init__(self, cache_model: CacheModel, *, has_client_breakpoints: bool) -> None:
        self._cache_model = cache_model
        self._window: deque[RequestCosts] = deque(maxlen=_WINDOW_REQUESTS)
        """Latest first."""
        self._selection_time = 0.0
        self._has_client_breakpoints = has_client_breakpoints
        self._index = self.initial_index = _AS_SENT_INDEX if has_client_breakpoints else _DEFAULT_INDEX

    @property
    def request_count(self) -> int:
        """The number of requests in the window."""
        return len(self._window)

    def add_costs(self, costs: RequestCosts) -> None:
        self._window.appendleft(costs)

    def select_index(self, time: float) -> int:
        """Return the index in `CANDIDATES` of the policy for a request at `time`."""
        if self.request_count == _WINDOW_REQUESTS and 0 <= time - self._selection_time < _SELECTION_INTERVAL_SECONDS:
            return self._index
        self._selection_time = time
        short_live, long_live = (
            [costs for costs in self._window if time - costs.time <= ttl_seconds]
            for ttl_seconds in (self._cache_model.short_ttl_seconds, self._cache_model.long_ttl_seconds)
        )
        totals = _sum_columns(costs.totals for costs in self._window)
        trial_long = _sum_columns(costs.long_premiums for costs in islice(long_live, _MAX_TRIAL_REQUESTS))
        trial_short = _sum_columns(costs.short_premiums for costs in islice(short_live, _MAX_TRIAL_REQUESTS))
        unsettled = _sum_columns(costs.short_premiums for costs in islice(short_live, _MAX_UNSETTLED_REQUESTS))
        # The client may know of idle periods that the window does not show yet.
        trial_long[_AS_SENT_INDEX] = sum(costs.long_premiums[_AS_SENT_INDEX] for costs in long_live)
        trial_costs = [total - long - short for total, long, short in zip(totals, trial_long, trial_short, strict=True)]
        scores = {
            index: totals[index] - trial_long[index] - unsettled[index]
            for index, trial_cost in enumerate(trial_costs)
            if trial_cost <= trial_costs[_AS_SENT_INDEX]
        }
        # At equal cost, a request that was sent with no breakpoint is the last choice.
        best_index = min(scores, key=lambda index: (scores[index], not (index or self._has_client_breakpoints)))
        current_cost = scores.get(self._index)
        if current_cost is None or current_cost - scores[best_index] > self._get_threshold(best_index, current_cost):
            self._index = best_index
        return self._index

    def _get_threshold(self, new_index: int, current_cost: int) -> float:
        """Return the saving on the window that justifies a switch to `new_index`."""
        latest, new, current = self._window[0], CANDIDATES[new_index], CANDIDATES[self._index]
        new_ttls, current_ttls = new.ttls if new else (), current.ttls if current else ()
        is_client_policy = self._index == _AS_SENT_INDEX and self._has_client_breakpoints
        margin = current_cost * (_CLIENT_MARGIN if is_client_policy else _SWITCH_MARGIN)
        if self._cache_model.rebills_ttl_upgrade and TtlIndex.LONG in (*new_ttls, *current_ttls):
            return margin + _RISK_FACTOR * latest.upgrade_cost
        if is_client_policy and new in (_FOLLOW_UPS_ONLY, _NO_CACHING):
            return max(margin, _RISK_FACTOR * latest.miss_cost)
        if TtlIndex.LONG in new_ttls:
            # The entry that the new policy reads in its model does not exist, so this request would write it.
            return margin + max(0, latest.read_premiums[new_index] - latest.read_premiums[self._index])
        return margin


def _sum_columns(rows: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip([0] * len(CANDIDATES), *rows, strict=True)))
