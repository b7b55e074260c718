"""The bill of the same traffic in a replay: as sent, or with another TTL, model or plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from operator import attrgetter
from typing import Unpack

import polars as pl
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from cachebill.api.bill import Group, build_groups
from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset, open_dataset
from cachebill.api.partition import can_run_concurrently, partition_by_model
from cachebill.api.scenarios import (
    TTL_OFF,
    Changes,
    Range,
    assign_generic_cache,
    compute_total_range,
    create_scenario_ledger,
    replay_changes,
)
from cachebill.billing.bill import Bill
from cachebill.billing.ledger import Ledger
from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import look_up, to_sequence
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.formatting import format_count, format_percent
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError
from cachebill.diagnose.causes import Basis
from cachebill.logs.reading import Paths
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.catalog import load_catalog
from cachebill.replay.accuracy import Accuracy, ErrorCounts, count_errors
from cachebill.replay.linking import GUESSED_LINKS_NOTICE, Evidence, link_conversations
from cachebill.replay.open_questions import OpenQuestion, find_open_questions
from cachebill.replay.predictions import Replay
from cachebill.replay.scenario import replay_as_sent
lazy from cachebill.optimizer.plan import PlanSource, load_plan


class CallUsage(Struct, frozen=True, gc=False):
    uncached: int
    read: int
    write: int
    write_long: int
    """The part of `write` that has the long TTL."""
    logged_read: int | None
    file: str
    line: int


class BestEffortEstimate(Struct, frozen=True):
    """The likely total for best-effort caches, whose replayed reads are an upper bound."""

    hit_rate: float
    """The logged reads as a fraction of those that the cache rules allow."""
    total: Decimal


class Simulation(Bill, frozen=True, kw_only=True):
    evidence: Basis
    """`inferred` if any call has usage alone, and otherwise `simulated`."""
    scenario: str
    observed: Bill
    fidelity: Accuracy
    reusable_share: float
    """The fraction of the input that repeats an earlier prompt: the highest cache hit rate that any TTL could give."""
    estimate: BestEffortEstimate | None
    range: Range | None
    """The likely range of the total, if it depends on guessed links."""
    open_questions: tuple[OpenQuestion, ...]
    by: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    """The predicted bill of each group."""
    per_call: tuple[CallUsage, ...] | UnsetType = UNSET


class _PartitionSums(Struct, frozen=True):
    counts: Counter[str]
    """Of rows and tokens, by the names in `_count_rows`."""
    errors: ErrorCounts
    open_questions: set[OpenQuestion]
    notices: set[str]
    refusals: set[str]
    is_ttl_offered: bool


class _PartitionResult(Struct, frozen=True):
    """The simulation of one partition, for its calls that `--where` selects."""

    usage: pl.DataFrame
    """The rows of `ChangedUsage.rows`, with `is_best_effort`."""
    unguessed_usage: pl.DataFrame
    """The rows of `ChangedUsage.rows` with no guessed links."""
    sums: _PartitionSums


def simulate(
    paths: Paths = (),
    *,
    ttl: str | None = None,
    model: str | None = None,
    plan: PlanSource | None = None,
    calls: bool = False,
    by: str | Iterable[str] = (),
    **options: Unpack[DatasetOptions],
) -> Simulation:
    """Return the bill of the calls in `paths` as a replay predicts it, beside the logged bill.

    `ttl` is a TTL such as `5m` or `12h`, `off` or `forever`. Every call is sent to `model`, if it is given. `plan`
    comes from `optimize`. With `calls`, the result lists each call's predicted usage. `by` is as in `bill`.
    """
    if ttl and plan is not None:
        raise CachebillError("a plan sets its own TTLs: give either --plan or --ttl")
    endpoint = load_catalog(options.get("rates")).resolve_endpoint(model) if model else None
    loaded_plan = None if plan is None else load_plan(plan)
    with open_dataset(paths, partition_by_model, **options) as dataset:
        changes = Changes(ttl.strip().lower() if ttl else None, endpoint, loaded_plan)
        return _simulate_dataset(dataset, changes, parse_dimension_names(by), calls)


def _simulate_dataset(
    dataset: PartitionedDataset, changes: Changes, dimension_names: tuple[str, ...], lists_calls: bool
) -> Simulation:
    tables = dataset.partitions.map(partial(_prepare_table, ttl=changes.ttl))
    results = tables.compute(
        partial(_simulate_partition, changes), use_threads=can_run_concurrently(dataset.overview.call_count)
    )
    sums: list[_PartitionSums] = results.collect(attrgetter("sums"))
    refusals = sorted(set().union(*(part.refusals for part in sums)))
    if refusals and not any(part.is_ttl_offered for part in sums):
        raise CachebillError(" ".join(refusals))

    def create_ledgers(get_usage: Callable[[_PartitionResult], pl.DataFrame]) -> Partitions[Ledger]:
        return tables.map(lambda table, part: create_scenario_ledger(table, changes.endpoint, get_usage(part)), results)

    ledgers, counts = create_ledgers(attrgetter("usage")), sum((part.counts for part in sums), Counter[str]())
    bill, total_range, estimate = dataset.add_log_context(dataset.compute_bill(ledgers)), None, None
    if counts["guesses"]:
        unguessed_total = dataset.compute_bill(create_ledgers(attrgetter("unguessed_usage"))).cost.total
        total_range = compute_total_range(bill.cost.total, unguessed_total, counts["guesses"])
    if not changes.endpoint and changes.ttl != TTL_OFF and counts["best_effort_allowed"]:
        hit_rate = min(1.0, counts["best_effort_logged"] / counts["best_effort_allowed"])
        likely_bill = dataset.compute_bill(create_ledgers(lambda part: _scale_best_effort_reads(part.usage, hit_rate)))
        estimate = BestEffortEstimate(round(hit_rate, 4), likely_bill.cost.total)
    notices = (
        *sorted(set().union(refusals, *(part.notices for part in sums))),
        *([GUESSED_LINKS_NOTICE] if counts["guesses"] else []),
        *_describe_counts(counts),
    )
    return Simulation(
        **asdict(replace(bill, notices=(*notices, *bill.notices))),
        evidence=Basis.INFERRED if counts["usage_only"] else Basis.SIMULATED,
        scenario=changes.describe_scenario(),
        observed=dataset.bill,
        fidelity=sum((part.errors for part in sums), ErrorCounts()).compute_accuracy(),
        reusable_share=round(counts["shared_tokens"] / (counts["prompt_tokens"] or 1), 4),
        estimate=estimate,
        range=total_range,
        open_questions=tuple(sorted(set().union(*(part.open_questions for part in sums)))),
        by=dimension_names,
        groups=build_groups(dataset, dimension_names, ledgers),
        per_call=_list_call_usage(tables.collect(_select_call_usage, results)) if lists_calls else UNSET,
    )


def _prepare_table(dataset: Dataset, ttl: str | None) -> RatedCalls:
    is_selected = pl.lit(True) if dataset.predicate is None else dataset.predicate.fill_null(False)
    return assign_generic_cache(dataset.calls, ttl).with_columns(is_selected=is_selected)


def _simulate_partition(changes: Changes, rated_calls: RatedCalls) -> _PartitionResult:
    baseline = replay_as_sent(link_conversations(rated_calls))
    calls, is_selected = baseline.calls, baseline.calls.frame["is_selected"]
    selected_indexes = None if is_selected.all() else to_sequence(is_selected.arg_true())
    changed = unguessed = replay_changes(calls, changes, baseline)
    if guess_count := 0 if changes == Changes() or changes.ttl == TTL_OFF else calls.guess_count:
        unguessed = replay_changes(link_conversations(calls, allow_guesses=False), changes, baseline)
    is_best_effort = (get_cache_model(rules).is_best_effort for rules in calls.cache_rules)
    baseline_rows = calls.frame.select(
        "evidence",
        "has_usage",
        logged_read="read",
        is_best_effort=look_up(is_best_effort, pl.Boolean, pl.col("rate_period_id")),
    ).hstack(baseline.call_counts["prompt_tokens", "shared_tokens", "read"])
    usage, unguessed_usage = (
        rows.filter(is_selected.gather(rows["call_index"])) for rows in (changed.rows, unguessed.rows)
    )
    sums = _PartitionSums(
        counts=_count_rows(usage, baseline_rows.filter(is_selected)) + Counter(guesses=guess_count),
        errors=count_errors(baseline, selected_indexes),
        open_questions=set().union(*map(find_open_questions, changed.replays)),
        notices=changed.notices.union(*map(_describe_assumptions, changed.replays)),
        refusals=changed.refusals,
        is_ttl_offered=changed.is_ttl_offered,
    )
    return _PartitionResult(
        usage.with_columns(baseline_rows["is_best_effort"].gather(usage["call_index"])), unguessed_usage, sums
    )


def _count_rows(usage: pl.DataFrame, baseline: pl.DataFrame) -> Counter[str]:
    """Return the sums over the changed `usage`, and over `baseline`, which has the replay as sent of each call."""
    evidence, has_usage = pl.col("evidence"), pl.col("has_usage")
    is_comparable = pl.col("is_best_effort") & has_usage & evidence.is_in([Evidence.USAGE, Evidence.BODY])
    baseline_sums = (
        baseline.lazy()
        .cast({pl.Int32: pl.Int64})
        .select(
            pl.sum("prompt_tokens", "shared_tokens"),
            usage_only=(evidence == Evidence.USAGE).sum(),
            estimated=(~has_usage & (evidence == Evidence.BODY)).sum(),
            opaque=(has_usage & (evidence == Evidence.OPAQUE)).sum(),
            best_effort_logged=pl.min_horizontal("logged_read", "shared_tokens").filter(is_comparable).sum(),
            best_effort_allowed=pl.col("read").filter(is_comparable).sum(),
        )
        .collect()
    )
    usage_sums = usage.select(unchanged=pl.sum("is_unchanged"), pings=pl.sum("is_ping"))
    return Counter(baseline_sums.row(0, named=True) | usage_sums.row(0, named=True))


def _scale_best_effort_reads(usage: pl.DataFrame, hit_rate: float) -> pl.DataFrame:
    """Return `usage` with the predicted reads of best-effort caches scaled by `hit_rate`, and the rest uncached."""
    is_scaled = pl.col("is_best_effort") & pl.col("is_predicted") & ~pl.col("is_ping")
    lost_tokens = pl.when(is_scaled).then((pl.col("read") * (1 - hit_rate)).round().cast(pl.Int64)).otherwise(0)
    return usage.with_columns(pl.col("read") - lost_tokens, pl.col("uncached") + lost_tokens)


def _describe_assumptions(result: Replay) -> Iterator[str]:
    """Yield a notice for each assumption about the tokenizer and the cache."""
    for rules, ratio in set(zip(result.calls.rules_column, result.token_ratios, strict=False)):
        if ratio == 1:
            yield "Token counts are kept as logged: the tokenizer is assumed to be the same."
        else:
            difference = f"{format_percent(abs(ratio - 1))} {'more' if ratio > 1 else 'fewer'} tokens for the same text"
            yield f"The new model's tokenizer differs from {rules.tokenizer}'s: an estimated {difference}."
    used_rules = map(result.rated_calls.cache_rules.__getitem__, result.rated_calls.frame["rate_period_id"].unique())
    if any(get_cache_model(rules).is_best_effort and rules.tokenizer for rules in used_rules):
        yield "Automatic caching is best effort: the replayed cache reads are an upper bound, with perfect routing."


def _describe_counts(counts: Counter[str]) -> Iterator[str]:
    """Yield a notice for each kind of row whose counts are not the plain result of the scenario."""
    if unchanged_count := counts["unchanged"]:
        yield f"The plan leaves {format_count(unchanged_count, 'call')} unchanged."
    if ping_count := counts["pings"]:
        yield f"The bill includes {format_count(ping_count, 'ping')}."
    if count := counts["estimated"]:
        yield (
            f"For {format_count(count, 'request')} with no usage, the input is an estimate and the output is left out."
        )
    if count := counts["opaque"]:
        yield (
            f"{format_count(count, 'row')} kept the logged counts: "
            "a sum of calls or a hidden prompt cannot be replayed."
        )


def _select_call_usage(calls: RatedCalls, result: _PartitionResult) -> pl.DataFrame:
    """Return the fields of `CallUsage`, and the call's position in the log as `order`."""
    order = pl.coalesce(pl.col("^log_index$"), "call_index")
    logged_rows = calls.frame.select(
        "call_index", "file", "line", order=order, logged_read=pl.when("has_usage").then("read")
    )
    rows = result.usage.filter(~pl.col("is_ping")).join(logged_rows, on="call_index")
    return rows.with_columns(write=pl.col("write_short") + pl.col("write_long")).select(
        *CallUsage.__struct_fields__, "order"
    )


def _list_call_usage(frames: Iterable[pl.DataFrame]) -> tuple[CallUsage, ...]:
    return tuple(CallUsage(*row) for row in pl.concat(frames).sort("order").drop("order").iter_rows())
