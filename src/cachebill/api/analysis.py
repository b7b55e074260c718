"""The `calls`, `predictions` and `misses` tables of a dataset, of which the commands are views."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import Self

import polars as pl
from msgspec import Struct

from cachebill.api.dataset import Dataset, PartitionedDataset
from cachebill.api.partition import can_run_concurrently
from cachebill.billing.label_counts import LabelCounts, count_labels, merge_label_counts
from cachebill.billing.ledger import Ledger
from cachebill.billing.rating import RatedCalls, assign_rates
from cachebill.core.call import Endpoint
from cachebill.core.calls import USAGE_COLUMNS, concat_calls
from cachebill.core.partitions import Partitions
from cachebill.diagnose.classifier import classify_misses, count_warnings, describe_warnings
from cachebill.diagnose.regressions import RegressedCalls, Regression, find_regressions, rank_regression
from cachebill.replay.accuracy import Accuracy, ErrorCounts, count_errors
from cachebill.replay.linking import link_conversations
from cachebill.replay.scenario import Scenario, replay, replay_as_sent
lazy from cachebill.api.scenarios import create_scenario_ledger
lazy from cachebill.optimizer.agents import add_compaction_decisions, unify_agent_ttls
lazy from cachebill.optimizer.faults import add_fault_fixes
lazy from cachebill.optimizer.pipeline import WorkloadResult, search_policies
lazy from cachebill.optimizer.projection import LogSpan, measure_log_span
lazy from cachebill.optimizer.regressions import add_regression_fixes

_MISS_INDEXES = pl.col("call_index", "compared_call_index")


class AnalysisOptions(Struct, frozen=True, kw_only=True):
    search_fixes: bool = False
    """It also finds the regressions, which some fixes address."""
    price_alternatives: bool = False
    """The search also prices off-peak hours and a cheaper model."""
    endpoint: Endpoint | None = None
    """The replay and the search are as if every call were sent here. The dataset must have one partition."""
    keep_text: bool = False
    """`misses` may hold the prompt text around each change."""


class _Tables(Struct, frozen=True):
    """What the slow stages add to a dataset."""

    links: pl.DataFrame
    outcomes: pl.DataFrame
    predicted_usage: pl.DataFrame | None
    misses: pl.DataFrame
    warning_counts: Counter[str]
    workloads: list[WorkloadResult]
    error_counts: ErrorCounts


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Analysis:
    """The tables of a dataset, or of one partition of it."""

    dataset: Dataset
    calls: RatedCalls
    """Every call, with `predecessor_index` and `conversation_id`."""
    outcomes: pl.DataFrame
    """`shared_tokens` and `source_index` of each call in the replay as sent, or as sent to `endpoint`."""
    predicted_usage: pl.DataFrame | None
    """Of the same replay. None if no total needs it: there is no `endpoint`, and every call has logged usage."""
    endpoint: Endpoint | None
    all_misses: pl.DataFrame
    warning_counts: Counter[str]
    error_counts: ErrorCounts
    workloads: Sequence[WorkloadResult] = ()
    """The advice for all calls."""
    all_regressions: Sequence[RegressedCalls] = ()

    @cached_property
    def misses(self) -> pl.DataFrame:
        """The misses of the selected calls."""
        return self.dataset.select_rows(self.all_misses)

    @property
    def accuracy(self) -> Accuracy:
        return self.error_counts.compute_accuracy()

    def list_regressions(self) -> list[Regression]:
        """Return the regressions that affect a selected call. Their baselines and figures are of all calls."""
        return [
            regressed.regression
            for regressed in self.all_regressions
            if self.dataset.select_rows(regressed.call_indexes.to_frame()).height
        ]

    def build_current_ledger(self) -> Ledger:
        """Return the ledger of the selected calls, with the predicted usage of those that have no logged usage."""
        if self.predicted_usage is None:
            return self.dataset.ledger
        if self.endpoint:
            return create_scenario_ledger(self.calls, self.endpoint, self.dataset.select_rows(self.predicted_usage))
        is_logged = self.calls.frame["has_usage"]
        counts = (pl.when(is_logged).then(self.calls.frame[name]).otherwise(name) for name in USAGE_COLUMNS)
        usage = self.predicted_usage.select("call_index", "has_usage", *counts, is_logged=is_logged)
        return Ledger(self.calls, self.dataset.select_rows(usage))


@dataclasses.dataclass(frozen=True, eq=False)
class PartitionedAnalysis:
    """The analysis of each partition of `dataset`, and the sums over them."""

    dataset: PartitionedDataset
    partitions: Partitions[Analysis]

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self:
        return cls(PartitionedDataset.from_dataset(analysis.dataset), Partitions([analysis]))

    @property
    def misses(self) -> Partitions[pl.DataFrame]:
        return self.partitions.map(attrgetter("misses"))

    @property
    def current_ledgers(self) -> Partitions[Ledger]:
        """What fixes are measured against."""
        return self.partitions.map(Analysis.build_current_ledger)

    @cached_property
    def span(self) -> LogSpan | None:
        times = self.dataset.partitions.map(lambda part: part.calls.frame["time"])
        (span,) = times.reduce(lambda parts: measure_log_span(pl.concat(parts).sort()))
        return span

    def list_notices(self) -> list[str]:
        """Return what the classifier could not see or trust."""
        counts = sum(self.partitions.collect(attrgetter("warning_counts")), Counter[str]())
        return describe_warnings(counts, self.dataset.overview.call_count)

    def compute_accuracy(self) -> Accuracy:
        return sum(self.partitions.collect(attrgetter("error_counts")), ErrorCounts()).compute_accuracy()

    def list_regressions(self) -> list[Regression]:
        return sorted(chain.from_iterable(self.partitions.collect(Analysis.list_regressions)), key=rank_regression)

    def summarize_misses[R](self, summarize: Callable[[RatedCalls, pl.DataFrame], R]) -> R:
        """Return `summarize` of all the selected misses, and a table that has at least the calls that they refer to."""
        if len(self.partitions) == 1:
            return self.partitions.collect(lambda part: summarize(part.calls, part.misses))[0]
        (summary,) = self.partitions.map(_select_missed_calls).reduce(lambda parts: summarize(*_concat_misses(parts)))
        return summary


def analyze(dataset: Dataset, options: AnalysisOptions) -> Analysis:
    """Return the tables of a dataset that is in this process."""
    (analysis,) = analyze_partitions(PartitionedDataset.from_dataset(dataset), options).partitions
    return analysis


def analyze_partitions(dataset: PartitionedDataset, options: AnalysisOptions) -> PartitionedAnalysis:
    """Return the tables of `dataset`, which is partitioned by model. The sums do not depend on its partitions."""
    datasets, zone = dataset.partitions, dataset.log.zone
    build_tables = partial(_build_tables, options=options, total_call_count=dataset.overview.call_count)
    tables = datasets.compute(build_tables, use_threads=can_run_concurrently(dataset.overview.call_count))
    label_counts = Partitions[LabelCounts | None]([None])
    if len(datasets) > 1:
        label_counts = datasets.map(lambda part: count_labels(part.calls)).reduce(merge_label_counts)
    analyses = datasets.map(partial(_assemble_analysis, endpoint=options.endpoint), tables, label_counts)
    if options.search_fixes:
        regressions = find_regressions(analyses.map(attrgetter("calls")), analyses.map(attrgetter("all_misses")), zone)
        analyses = analyses.map(lambda part, found: dataclasses.replace(part, all_regressions=found), regressions)
        workloads = analyses.compute(_complete_workloads)
        analyses = analyses.map(lambda part, results: dataclasses.replace(part, workloads=results), workloads)
    return PartitionedAnalysis(dataset, analyses)


def _build_tables(dataset: Dataset, *, options: AnalysisOptions, total_call_count: int) -> _Tables:
    baseline = replay_as_sent(link_conversations(dataset.calls))
    linked_calls = baseline.calls
    diagnosis = classify_misses(linked_calls, baseline, keep_text=options.keep_text)
    # The prompt diff follows a conversation across a broken prefix, which ends a link in the prefix tree.
    continuations = diagnosis.misses.filter("is_continuation").select("call_index", "compared_call_index").drop_nulls()
    links = linked_calls.add_links(dict(continuations.iter_rows())) if continuations.height else linked_calls
    current = replay(linked_calls, Scenario(endpoint=options.endpoint)) if options.endpoint else baseline
    workloads = []
    if options.search_fixes:
        workloads = search_policies(
            linked_calls, current, total_call_count=total_call_count, with_decisions=options.price_alternatives
        )
    has_context, is_all_logged = dataset.log.calls_with_context is not None, linked_calls.frame["has_usage"].all()
    return _Tables(
        links=links.frame.select("predecessor_index", "conversation_id"),
        outcomes=current.call_counts.select("shared_tokens", pl.col("source_index").cast(pl.UInt32, strict=False)),
        predicted_usage=None if is_all_logged and not options.endpoint else current.predicted_usage,
        misses=_classify_in_context(dataset, options) if has_context else diagnosis.misses,
        warning_counts=count_warnings(dataset.select_rows(diagnosis.warnings)),
        workloads=workloads,
        error_counts=count_errors(baseline),
    )


def _classify_in_context(dataset: Dataset, options: AnalysisOptions) -> pl.DataFrame:
    """Return the misses of a period that `--since` starts, in which a conversation in progress is not a cold start.

    Only the classifier sees the earlier calls. The search must not propose a fix for a fault that ended before.
    """
    calls = assign_rates(dataset.log.calls_with_context or dataset.calls, dataset.calls.catalog)
    baseline = replay_as_sent(link_conversations(calls))
    misses = classify_misses(baseline.calls, baseline, keep_text=options.keep_text).misses
    offset = len(calls) - len(dataset.calls)
    misses = misses.filter(pl.col("call_index") >= offset)
    return misses.with_columns(pl.when(offset <= _MISS_INDEXES).then(_MISS_INDEXES - offset))


def _assemble_analysis(
    dataset: Dataset, tables: _Tables, label_counts: LabelCounts | None, *, endpoint: Endpoint | None
) -> Analysis:
    return Analysis(
        dataset=dataset,
        calls=dataclasses.replace(dataset.calls.with_columns(*tables.links), label_counts=label_counts),
        outcomes=tables.outcomes,
        predicted_usage=tables.predicted_usage,
        endpoint=endpoint,
        all_misses=tables.misses,
        warning_counts=tables.warning_counts,
        error_counts=tables.error_counts,
        workloads=tables.workloads,
    )


def _complete_workloads(analysis: Analysis) -> list[WorkloadResult]:
    """Return the results of the search, with the advice that only the misses and regressions show."""
    results, calls, misses = analysis.workloads, analysis.calls, analysis.all_misses
    # The logged misses say nothing of what the same calls would cost on another model.
    if results and not analysis.endpoint:
        results = add_fault_fixes(results, calls, misses, analysis.all_regressions)
        results = add_regression_fixes(results, analysis.dataset.calls, analysis.all_regressions)
        results = list(add_compaction_decisions(results, calls, misses))
    return unify_agent_ttls(results)


def _select_missed_calls(analysis: Analysis) -> tuple[RatedCalls, pl.DataFrame]:
    """Return the calls that the misses refer to, and the misses with each call's `log_index` as its index."""
    calls, misses = analysis.calls, analysis.misses
    call_indexes = pl.concat(misses.select(_MISS_INDEXES)).drop_nulls().unique()
    return calls.select_calls(call_indexes), _map_miss_indexes(misses, pl.lit(calls.frame["log_index"]).gather)


def _concat_misses(parts: Sequence[tuple[RatedCalls, pl.DataFrame]]) -> tuple[RatedCalls, pl.DataFrame]:
    """Return the results of `_select_missed_calls` as one table of calls and one of misses, in the log's order."""
    tables, all_misses = zip(*parts, strict=True)
    calls = concat_calls(tables)
    calls = dataclasses.replace(calls, frame=calls.frame.sort("log_index").with_columns(call_index=pl.row_index()))
    rated_calls = dataclasses.replace(assign_rates(calls, tables[0].catalog), label_counts=tables[0].label_counts)
    misses, log_indexes = pl.concat(all_misses).sort("call_index", maintain_order=True), calls.frame["log_index"]
    return rated_calls, _map_miss_indexes(
        misses, lambda index: pl.when(index.is_not_null()).then(pl.lit(log_indexes).search_sorted(index))
    )


def _map_miss_indexes(misses: pl.DataFrame, function: Callable[[pl.Expr], pl.Expr]) -> pl.DataFrame:
    return misses.with_columns(function(pl.col(name)).alias(name) for name in ("call_index", "compared_call_index"))
