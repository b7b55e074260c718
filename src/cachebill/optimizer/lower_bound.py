"""A lower bound on the cost of calls under any choice of TTLs, breakpoints and pings, made with hindsight.

Each edge of the radix tree, a range of tokens that the same calls send, is solved on its own by dynamic programming
over the times of those calls. A real request cannot treat its edges independently, so no schedule costs less than the
sum. A cost is a cache read of every cacheable token plus a premium, which pays for writes, uncached input and pings.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil, inf
from typing import NamedTuple

import polars as pl

from cachebill.billing.cost import compute_token_costs, get_token_rates
from cachebill.billing.rating import RatedCalls, RatePeriod
from cachebill.core.calls import PROMPT_TOKENS, look_up
from cachebill.optimizer.evaluator import PolicyEvaluator, WorkloadReplayer
from cachebill.optimizer.strategies import REPAIR_STRATEGIES
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.card import RateCard
from cachebill.replay.linking import Evidence
from cachebill.replay.policies import AS_SENT, Policy
from cachebill.replay.predictions import Replay
from cachebill.replay.radix_tree import PathCompressor, RadixTree
from cachebill.replay.simulator import EntryState

_PREMIUM_STEP = 10**6
"""Premiums are summed as floats and then rounded to this many cost units, which is 1e-12 USD."""
_MIN_PROVEN_READ_FRACTION = 0.9
"""A logged read of this fraction of an entry, whose size may be an estimate, proves that the entry had not expired."""


class _BestTerms(NamedTuple):
    """The lowest rates and the most lenient rules of one model. A premium is a rate less the read rate."""

    read_rate: float
    uncached_premium: float
    short_premium: float
    long_premium: float
    short_ttl_seconds: float
    long_ttl_seconds: float
    minimum_tokens: float
    max_cached_tokens: float


type _Run = tuple[float, float, int, float, float, float]
"""Calls with no gap above the short TTL: the start time, the end time, the number of calls, and then the lowest premium
for one token from this run on, if at its start the token is not cached, has the short TTL, and has the long TTL.
"""


def compute_workload_max_savings(
    evaluator: PolicyEvaluator, policy: Policy, current_usage: pl.DataFrame, max_savings: pl.Series | None
) -> pl.Series:
    """Return the most that each call of `evaluator` could save: as sent, or more after the repairs in `policy`.

    `current_usage` covers the whole table, as does `max_savings`, the result for the calls as sent if it is known.
    `policy` must not change what the model sees.
    """
    call_indexes, repairs = evaluator.call_index_column, AS_SENT
    for strategy in REPAIR_STRATEGIES:
        repairs = strategy.copy_fields(policy, repairs)

    def compute_savings(candidate: Policy) -> pl.Series:
        if candidate == AS_SENT and max_savings is not None:
            return max_savings.gather(call_indexes)
        result = evaluator.get_replay(candidate)
        return compute_max_savings(result, current_usage[call_indexes].with_columns(result.call_index_column))

    return max(map(compute_savings, dict.fromkeys((AS_SENT, repairs))), key=lambda column: int(column.sum()))


def compute_joint_max_savings(baseline: Replay, current_usage: pl.DataFrame, call_indexes: pl.Series) -> pl.Series:
    """Return `compute_max_savings` for the whole table of `baseline`, as if it had only `call_indexes`."""
    result = WorkloadReplayer(baseline.calls, call_indexes, baseline.scenario.endpoint).replay_policy(AS_SENT)
    savings = compute_max_savings(result, current_usage[call_indexes].with_columns(result.call_index_column))
    return savings.clear(len(baseline.calls)).scatter(call_indexes, savings)


def compute_max_savings(replay: Replay, current_usage: pl.DataFrame) -> pl.Series:
    """Return, for each call of `replay`, its cost with `current_usage` less its part of the lower bound.

    `replay` supplies the prompts, cache scopes and token offsets. The premium of a shared prefix goes to the first call
    that sends it. A call that cannot be replayed or priced saves 0.
    """
    calls, solver = replay.rated_calls, _PremiumSolver(replay)
    for tree, tree_call_indexes in _iter_trees(replay):
        solver.solve_tree(tree, tree_call_indexes)
    call_indexes = current_usage["call_index"]
    ratio = pl.lit(pl.Series(replay.token_ratios).gather(call_indexes)) if replay.token_ratios else pl.lit(1.0)
    leaf_tokens, earlier_tokens, premium, shared_tokens = (
        pl.lit(pl.Series(column, dtype=pl.Float64).gather(call_indexes))
        for column in (solver.leaf_tokens, solver.earlier_tokens, solver.premiums, replay.columns.shared_tokens)
    )
    predicted = replay.predicted_usage[: len(call_indexes)]

    def get_term(name: str) -> pl.Expr:
        return look_up((getattr(terms, name) for terms in solver.terms), pl.Float64, pl.col("endpoint_id"))

    # What a provider holds beyond the tree costs no premium: an entry from before the log, or a cached response.
    shared_tokens = pl.when(shared_tokens >= get_term("minimum_tokens")).then(shared_tokens)
    prepaid_tokens = pl.max_horizontal(earlier_tokens * ratio, shared_tokens, "read", predicted["read"])
    rows = current_usage.with_columns(calls.frame[call_indexes, ["rate_period_id", "endpoint_id"]].iter_columns())
    rows = rows.with_columns(prepaid_tokens=pl.min_horizontal(prepaid_tokens, PROMPT_TOKENS)).with_columns(
        calls.select_rate_card(),
        first_card_id=calls.select_rate_card(pl.col("prepaid_tokens") + 1),
        cached_tokens=pl.min_horizontal(pl.max_horizontal(leaf_tokens * ratio, "prepaid_tokens"), PROMPT_TOKENS).ceil(),
    )
    # The first call to send a token pays at least the premium of its own time, tier and context size.
    rates = calls.get_rates(pl.col("first_card_id"))
    surcharge = pl.min_horizontal(
        (rates.uncached - rates.read).cast(pl.Float64) - get_term("uncached_premium"),
        (pl.min_horizontal(rates.write_short, rates.write_long) - rates.read).cast(pl.Float64)
        - get_term("short_premium"),
    )
    premium = premium * ratio - (pl.col("prepaid_tokens") - earlier_tokens * ratio) * get_term("short_premium")
    premium = premium.clip(0) + (pl.col("cached_tokens") - pl.col("prepaid_tokens")) * surcharge.fill_null(0).clip(0)
    read = pl.col("cached_tokens").cast(pl.Int64)
    read_cost = compute_token_costs(calls.get_rates(), (PROMPT_TOKENS - read, read, 0, 0, pl.col("output"))).total
    saving = (
        calls.get_token_costs().total - read_cost - (premium / _PREMIUM_STEP).round().cast(pl.Int128) * _PREMIUM_STEP
    )
    is_bounded = pl.lit(predicted["is_predicted"]) & calls.has_read_rate()
    return rows.select(saving=pl.when(is_bounded).then(saving).fill_null(0)).to_series()


class _PremiumSolver:
    """Fills three columns by call, in the tokens of the logged model."""

    def __init__(self, replay: Replay) -> None:
        self._replay, zeros = replay, array("d", [0.0]) * len(replay.calls)
        self.terms = _find_best_terms(replay.rated_calls)
        """By `endpoint_id`."""
        self.leaf_tokens = zeros
        """The prefix that the call can cache."""
        self.earlier_tokens = zeros[:]
        """The part of it that an earlier call can have cached."""
        self.premiums = zeros[:]
        """The lowest premium, over this call and all later ones, for the tokens between those two."""

    def solve_tree(self, tree: RadixTree, call_indexes: Sequence[int]) -> None:
        """Solve each edge at its first call. Going back in time, all the other calls below it are known by then."""
        parents, offsets, leaf_entries = tree.parents, tree.token_offsets, tree.leaf_entries
        times, endpoint_ids = self._replay.calls.get_column("time"), self._replay.rated_calls.get_column("endpoint_id")
        proven_since, new_edge_counts = self._find_proven_uses(), self._count_new_edges(tree, call_indexes)
        runs_by_entry: dict[int, list[_Run]] = {}
        for index in reversed(call_indexes):
            if not (end_tokens := self.leaf_tokens[index]):
                continue
            terms, entry, time = self.terms[endpoint_ids[index]], leaf_entries[index], times[index]
            runs, premium = runs_by_entry.pop(entry, []), 0.0
            _add_run(runs, proven_since.get(index, time), time, 1, terms)
            start_tokens = self.earlier_tokens[index]
            for remaining_count in range(new_edge_counts[index], 0, -1):
                entry = parents[entry]
                offset = min(offsets[entry], end_tokens) if remaining_count > 1 else start_tokens
                premium, end_tokens = premium + (end_tokens - offset) * runs[-1][3], offset
                if entry in runs_by_entry:
                    runs = _merge_runs(runs, runs_by_entry.pop(entry), terms)
            self.premiums[index] = premium
            if start_tokens:
                runs_by_entry[entry] = runs

    def _count_new_edges(self, tree: RadixTree, call_indexes: Sequence[int]) -> Sequence[int]:
        """Return, by call, the edges that it is the first to send, and fill `leaf_tokens` and `earlier_tokens`.

        A prefix below the minimum is read only as part of a longer one, so it counts as part of the edge after it.
        """
        parents, offsets, leaf_entries = tree.parents, tree.token_offsets, tree.leaf_entries
        ratios, endpoint_ids = self._replay.token_ratios, self._replay.rated_calls.get_column("endpoint_id")
        is_seen, counts = bytearray(len(parents)), array("I", [0]) * len(self.premiums)
        for index in call_indexes:
            terms, entry, count = self.terms[endpoint_ids[index]], leaf_entries[index], 0
            minimum, limit = terms.minimum_tokens, terms.max_cached_tokens
            if ratios:
                minimum, limit = minimum / ratios[index], limit / ratios[index]
            if (tokens := offsets[entry]) >= minimum:
                self.leaf_tokens[index] = tokens if tokens < limit else limit
                while tokens >= minimum and not is_seen[entry]:
                    is_seen[entry], entry, count = True, parents[entry], count + 1
                    tokens = offsets[entry]
                counts[index] = count
                if tokens >= minimum:
                    self.earlier_tokens[index] = tokens if tokens < limit else limit
        return counts

    def _find_proven_uses(self) -> dict[int, float]:
        """Return, by call that was billed for reading an entry past its TTL, the time of that entry's previous use."""
        replay, columns = self._replay, self._replay.columns
        times, reads = replay.calls.get_column("time"), replay.calls.get_column("read")
        is_expired = replay.call_counts["entry_state"] == EntryState.EXPIRED
        return {
            index: times[columns.source_index[index]]
            for index in (() if replay.scenario.endpoint else is_expired.arg_true())
            if reads[index] >= _MIN_PROVEN_READ_FRACTION * columns.unread_entry_tokens[index]
        }


def _add_run(runs: list[_Run], start: float, end: float, call_count: int, terms: _BestTerms) -> None:
    """Insert a run into `runs`, which are latest first, and solve it and those before it again."""
    read_rate, uncached_premium, short_premium, long_premium, short_ttl, long_ttl, _, _ = terms
    earlier_runs = []
    while runs and runs[-1][0] - end <= short_ttl:
        run = runs.pop()
        if start - run[1] > short_ttl:
            earlier_runs.append(run)
        else:
            start, end, call_count = min(start, run[0]), max(end, run[1]), call_count + run[2]
    while True:
        uncached = short = long = 0.0
        if runs:
            next_start, _, _, uncached, short, long = runs[-1]
            short = min(uncached, short + read_rate * (ceil((next_start - end) / short_ttl) - 1))
            long = min(uncached, long + read_rate * (ceil((next_start - end) / long_ttl) - 1))
        uncached = min(uncached + call_count * uncached_premium, short + short_premium, long + long_premium)
        runs.append((start, end, call_count, uncached, short, long))
        if not earlier_runs:
            return
        start, end, call_count, *_ = earlier_runs.pop()


def _merge_runs(runs: list[_Run], other_runs: list[_Run], terms: _BestTerms) -> list[_Run]:
    """Return the runs of both lists' calls. It reuses the longer list, and solves only its overlapping part again."""
    if len(runs) < len(other_runs):
        runs, other_runs = other_runs, runs
    latest_start = other_runs[0][0]
    while runs and runs[-1][0] < latest_start:
        other_runs.append(runs.pop())
    for start, end, call_count, *_ in sorted(other_runs, reverse=True):
        _add_run(runs, start, end, call_count, terms)
    return runs


def _find_best_terms(calls: RatedCalls) -> list[_BestTerms]:
    """Return the terms of each endpoint. They are equal for one model and provider, which may be one cache."""
    periods: dict[tuple[str, str], list[RatePeriod]] = defaultdict(list)
    keys = [(endpoint.model, endpoint.provider) for endpoint in calls.endpoints]
    for endpoint_id, period_id in calls.frame.select("endpoint_id", "rate_period_id").unique().iter_rows():
        periods[keys[endpoint_id]].append(calls.rate_periods[period_id])
    terms = {key: _combine_periods(periods[key]) for key in set(keys)}
    return [terms[key] for key in keys]


def _combine_periods(periods: Sequence[RatePeriod]) -> _BestTerms:
    """Return the best terms in `periods`. A ping may be shorter than its call and off-peak, so every card counts."""
    cards = [card for period in periods for card in period.cards if isinstance(card, RateCard)]
    rates = [
        get_token_rates(variant)
        for card in cards
        for variant in (card, card.off_peak)
        if variant and variant.read is not None
    ]
    models = [model for period in periods if (model := get_cache_model(period.cache_rules)).short_ttl_seconds]
    if not rates or not models:
        return _BestTerms(0.0, 0.0, 0.0, 0.0, inf, inf, minimum_tokens=inf, max_cached_tokens=inf)
    uncached_premium = min(token_rates.uncached - token_rates.read for token_rates in rates)
    short_premium = min(
        min(token_rates.write_short, token_rates.write_long) - token_rates.read for token_rates in rates
    )
    long_premium = min(token_rates.write_long - token_rates.read for token_rates in rates)
    if not all(model.bills_writes for model in models):
        short_premium = long_premium = min(short_premium, uncached_premium)
    elif not all(model.rebills_ttl_upgrade for model in models):
        # A long-TTL write of the last few tokens extends the whole prefix, so its extra cost can be close to 0.
        long_premium = short_premium
    return _BestTerms(
        read_rate=float(min(token_rates.read for token_rates in rates)),
        uncached_premium=float(uncached_premium),
        short_premium=float(short_premium),
        long_premium=float(long_premium),
        short_ttl_seconds=max(model.short_ttl_seconds for model in models),
        long_ttl_seconds=max(model.long_ttl_seconds or model.short_ttl_seconds for model in models),
        minimum_tokens=min(model.rules.minimum_tokens or 1 for model in models),
        max_cached_tokens=max(model.rules.max_cached_tokens or inf for model in models),
    )


def _iter_trees(replay: Replay) -> Iterator[tuple[RadixTree, Sequence[int]]]:
    """Yield the radix tree of each kind of evidence in `replay`, with its calls."""
    calls = replay.calls
    for evidence in (Evidence.USAGE, Evidence.TRACE, Evidence.BODY):
        if call_indexes := array("I", calls.filter_by_evidence(evidence, among=replay.scenario.call_indexes)):
            if evidence == Evidence.BODY:
                yield _build_body_tree(replay, call_indexes), call_indexes
            else:
                yield calls.inferred_tree if evidence == Evidence.USAGE else calls.trace_tree, call_indexes


def _build_body_tree(replay: Replay, call_indexes: Sequence[int]) -> RadixTree:
    """Return the radix tree of request bodies, with the token offsets that `replay` has calibrated."""
    tree = RadixTree(len(replay.calls))
    compressor = PathCompressor(replay.measurer.tree, tree)
    for index in call_indexes:
        leaf = replay.get_prompt(index).leaf
        tree.leaf_entries[index], _ = compressor.insert_prompt(replay.get_scope(index), leaf)
        if new_nodes := compressor.end_nodes[len(tree.token_offsets) :]:
            estimator, rules = replay.measurer.get_estimator(index), replay.calls.rules_column[index]
            ratio = replay.token_ratios[index] if replay.token_ratios else 1.0
            leaf_offset = estimator.get_leaf_offset(round(replay.columns.prompt_tokens[index] / ratio), rules)
            offsets = estimator.estimate_offsets(leaf, leaf_offset, new_nodes)
            tree.token_offsets.extend(map(offsets.__getitem__, new_nodes))
    return tree
