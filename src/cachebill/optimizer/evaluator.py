"""The cost of a workload under a policy: a replay, priced apart for the training calls and the holdout calls."""

from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property

import polars as pl
from msgspec import Struct

from cachebill.billing.line_items import LineItem
from cachebill.core.call import AGENTS, Endpoint
from cachebill.core.calls import to_array
from cachebill.core.money import to_usd
from cachebill.core.prompt import Block
from cachebill.core.usage import Usage
from cachebill.optimizer.costs import can_price_directly, price_directly, price_replay
from cachebill.optimizer.plan import Plan
from cachebill.optimizer.rewrites import WorkloadPrompts
from cachebill.optimizer.sampling import SEARCH_CALL_BUDGET
from cachebill.optimizer.workloads import Workload, match_workloads
from cachebill.rates.card import RateCard
from cachebill.replay.cache_requests import BodyRequests
from cachebill.replay.linking import Evidence, LinkedCalls
from cachebill.replay.policies import AS_SENT, Policy
from cachebill.replay.predictions import Replay
from cachebill.replay.scenario import Scenario, replay
from cachebill.replay.simulator import EntryState
from cachebill.replay.subsets import extract_calls

TRAINING_FRACTION = 2 / 3
"""A policy is selected on this first fraction of a workload's calls, and confirmed on the rest, the holdout."""
MIN_CALLS_FOR_HOLDOUT = 12
"""With fewer calls a holdout could confirm nothing, so all are training calls."""
MIN_SAVING_FRACTION = Decimal("0.003")
"""A change has to save this fraction of its workload's cost."""
MAX_CACHED_REPLAY_CALLS = 400_000
"""Replays are kept for reuse until together they hold this many calls."""
MAX_CACHED_BODY_REQUESTS = 10_000
"""The same for the requests that are built from bodies, which take a few kilobytes each."""
MIN_CALLS_TO_EXTRACT = 1000
"""In a table of more calls, a small workload gets a table of its own."""


class PolicyCost(Struct, frozen=True):
    """In USD, pings included."""

    training: Decimal
    holdout: Decimal

    @property
    def total(self) -> Decimal:
        return self.training + self.holdout


class WorkloadReplayer:
    """Replays the calls `call_indexes` under one policy after another. With `endpoint`, as if they were sent there."""

    def __init__(self, calls: LinkedCalls, call_indexes: pl.Series, endpoint: Endpoint | None) -> None:
        self.call_index_column = call_indexes
        """In the table that was given. `self.calls` and `self.call_indexes` may be of a smaller one."""
        # Each replay takes some time for every call of its table. Only a search has enough of them to repay much.
        max_count = len(calls) // (2 if len(call_indexes) <= 2 * SEARCH_CALL_BUDGET else 8)
        if len(calls) > MIN_CALLS_TO_EXTRACT and len(call_indexes) < max_count:
            calls, call_indexes = extract_calls(calls, call_indexes)
        self.calls, self.endpoint = calls, endpoint
        self.call_indexes: Sequence[int] = to_array(call_indexes)
        body_indexes = calls.filter_by_evidence(Evidence.BODY, among=self.call_indexes)
        self.prompts = WorkloadPrompts(calls.tree, {index: calls.get_prompt(index) for index in body_indexes})
        self._body_requests: dict[Hashable, BodyRequests] = {}

    def replay_policy(self, policy: Policy) -> Replay:
        tree, prompts = self.prompts.rewrite_prompts(policy)
        body_count = len(self.prompts.as_sent)
        if len(self._body_requests) * body_count > MAX_CACHED_BODY_REQUESTS:
            self._body_requests.clear()
        scenario = Scenario(
            policy=policy,
            endpoint=self.endpoint,
            prompts=prompts,
            tree=tree,
            call_indexes=self.call_indexes,
            body_requests=self._body_requests if body_count <= MAX_CACHED_BODY_REQUESTS // 2 else None,
        )
        return replay(self.calls, scenario)


class PolicyEvaluator(WorkloadReplayer):
    """Replays and prices one workload under many policies, and memoizes the results."""

    def __init__(
        self,
        workload: Workload,
        calls: LinkedCalls,
        call_indexes: pl.Series,
        endpoint: Endpoint | None = None,
        as_sent_costs: pl.Series | None = None,
    ) -> None:
        """`workload` must have a rate card. With `endpoint`, the calls are replayed as if they were sent there.

        `as_sent_costs`, the result of `compute_call_costs(AS_SENT)` if it is known, saves one replay.
        """
        super().__init__(calls, call_indexes, endpoint)
        assert workload.rate_card
        self.workload = workload
        self.rate_card: RateCard = workload.rate_card
        self.has_holdout = len(call_indexes) >= MIN_CALLS_FOR_HOLDOUT
        training_count = int(len(call_indexes) * TRAINING_FRACTION) if self.has_holdout else len(call_indexes)
        self.training_indexes = self.call_indexes[:training_count]
        self.holdout_start_index = self.training_indexes[-1] + 1
        self._call_costs = {} if as_sent_costs is None else {AS_SENT: as_sent_costs}
        self._replays: dict[Policy, Replay] = {}
        self._costs: dict[Policy, PolicyCost] = {}
        self._entry_states: dict[Policy, set[EntryState]] = {}

    @cached_property
    def _can_price_directly(self) -> bool:
        return can_price_directly(self.calls, self.call_indexes)

    @cached_property
    def can_ping(self) -> bool:
        """Whether the user's own program makes the calls, and the provider accepts a request for no output."""
        workload, cache_model = self.workload, self.workload.cache_model
        if not cache_model.build_prewarm_fields() or workload.endpoint.tier == "batch" or workload.client in AGENTS:
            return False
        blocks = (located.block for located in self.prompts.located_blocks)
        return cache_model.prewarms_with_any_setting or not any(map(_conflicts_with_prewarm, blocks))

    @cached_property
    def min_saving(self) -> Decimal:
        """What a change has to save, in USD.

        With no holdout it includes the premium on the last write, which calls after the end of the log may repay.
        """
        min_saving = MIN_SAVING_FRACTION * self.compute_cost(AS_SENT).total
        if self.has_holdout:
            return min_saving
        usage = self.get_replay(AS_SENT).get_usage(self.call_indexes[-1])
        last_write = Usage(write_short=usage.write_short, write_long=usage.write_long)
        costs = LineItem(self.rate_card, last_write).compute_costs()
        return min_saving + to_usd(costs.total - costs.without_caching)

    def get_replay(self, policy: Policy) -> Replay:
        """Return the replay under `policy`, which is run again only if it has been evicted."""
        if policy not in self._replays:
            self.evict_replays()
            self._replays[policy] = self.replay_policy(policy)
        return self._replays[policy]

    def evict_replays(self) -> None:
        """Release the cached replays if they hold more than `MAX_CACHED_REPLAY_CALLS`."""
        if len(self._replays) * len(self.calls) > MAX_CACHED_REPLAY_CALLS:
            self._replays.clear()

    def get_entry_states(self, policy: Policy) -> set[EntryState]:
        """Return the states in which calls find their cache entries under `policy`."""
        if policy not in self._entry_states:
            self._entry_states[policy] = set(map(EntryState, set(self.get_replay(policy).columns.entry_state)))
        return self._entry_states[policy]

    def compute_cost(self, policy: Policy) -> PolicyCost:
        if policy not in self._costs:
            costs, count = self.compute_call_costs(policy), len(self.training_indexes)
            self._costs[policy] = PolicyCost(to_usd(int(costs[:count].sum())), to_usd(int(costs[count:].sum())))
        return self._costs[policy]

    def compute_call_costs(self, policy: Policy) -> pl.Series:
        """Return the cost of each of `call_indexes` under `policy`, with the pings that were sent for it."""
        if policy not in self._call_costs:
            result = self.get_replay(policy)
            if result.is_columnar or not self._can_price_directly:
                self._call_costs[policy] = price_replay(result)
            else:
                self._call_costs[policy] = pl.Series(price_directly(result), dtype=pl.Int128)
        return self._call_costs[policy]

    def compute_min_cost(self, policy: Policy, max_reads: Iterable[int]) -> Decimal:
        """Return the least that the training calls could cost with the prompts of `policy`, given each one's read."""
        return to_usd(sum(price_directly(self.get_replay(policy), max_reads)))


def replay_plan(plan: Plan, calls: LinkedCalls, endpoint: Endpoint | None) -> list[tuple[Replay, pl.Series]]:
    """Return each workload that `plan` changes: its replay, perhaps of a smaller table, and its indexes in `calls`."""
    return [
        (WorkloadReplayer(calls, call_indexes, endpoint).replay_policy(policy), call_indexes)
        for stored, workload, call_indexes in match_workloads(calls, endpoint, plan.workloads)
        if (policy := stored.to_policy(workload.rules)) != AS_SENT
    ]


def _conflicts_with_prewarm(block: Block) -> bool:
    """Return whether `block` is a setting with which Anthropic refuses `max_tokens: 0`."""
    if block.kind != "setting":
        return False
    if block.name == "thinking":
        return "adaptive" not in (block.text or "")
    return "format" in block.name or block.name == "tool_choice"
