"""The main command: the bill, what caching saved, what misses cost, and the best fixes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Unpack

from msgspec.structs import asdict, replace
lazy import polars as pl

from cachebill.api.bill import Group, build_groups
from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset
from cachebill.api.demo import open_dataset_or_demo
from cachebill.api.groups import WasteGroup, build_waste_groups
from cachebill.api.partition import Partitioner, partition_by_model
from cachebill.billing.bill import ZERO, Bill
from cachebill.billing.proxy_saving import ProxySaving, sum_proxy_saving
from cachebill.core.call import AGENTS
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.money import to_cost, to_usd
from cachebill.logs.assembly import partition_as_whole
from cachebill.logs.reading import Paths
from cachebill.optimizer.recipes.clients import resolve_client_name
lazy from cachebill.api.advice import (
    Candidate,
    Fix,
    FixSummary,
    PartitionAdvice,
    list_advice,
    list_group_fixes,
    merge_advice,
    select_best_fix,
)
lazy from cachebill.api.analysis import Analysis, AnalysisOptions, PartitionedAnalysis, analyze_partitions
lazy from cachebill.billing.ledger import GroupKey
lazy from cachebill.core.record_ids import number_distinct_values
lazy from cachebill.diagnose.findings import Finding, build_findings, sum_waste
lazy from cachebill.diagnose.regressions import Regression
lazy from cachebill.optimizer.projection import LogSpan


class ReportGroup(WasteGroup, frozen=True, kw_only=True):
    fix_saving: Decimal
    """What all fixes together would save on the group's calls."""
    best_fix: Fix | None = None


class Report(Bill, frozen=True, kw_only=True):
    fixes: tuple[Fix, ...]
    """Best first. Their savings add up to `baseline_total` less `optimized_total`."""
    baseline_total: Decimal
    """The workloads that the fixes change as replayed, and the others as billed."""
    optimized_total: Decimal
    total_without_prompt_changes: Decimal
    lower_bound_total: Decimal
    by: tuple[str, ...]
    groups: tuple[ReportGroup, ...]
    decisions: tuple[Fix, ...]
    """Savings that depend on more than cost. They are outside the totals."""
    models: tuple[Group, ...]
    agents: tuple[WasteGroup, ...]
    projects: tuple[WasteGroup, ...]
    """With `agents`, empty unless a coding agent made a call."""
    waste: Decimal
    """What misses cost: the sum of the findings that are waste."""
    findings: tuple[Finding, ...]
    regressions: tuple[Regression, ...]
    proxy: ProxySaving | None = None
    """What `cachebill proxy` saved. None unless it changed the usage of a call or sent a ping."""
    demo: bool = False
    """The traffic is invented."""


def report(
    paths: Paths = (),
    *,
    by: str | Iterable[str] = (),
    model: str | None = None,
    client: str | None = None,
    demo: bool = False,
    show_text: bool = False,
    **options: Unpack[DatasetOptions],
) -> Report:
    """Return what caching saved in some logs, what misses cost and why, and what to change.

    With no paths, the coding agents' default directories are read; with `demo`, invented traffic. `model` is for calls
    whose log names none. `client` is the SDK or framework for which the code of each fix is written. `by` is as
    in `bill`.
    """
    with open_report(paths, by=by, model=model, client=client, demo=demo, show_text=show_text, **options) as (
        result,
        _,
    ):
        return result


def build_report(paths: Paths = (), **options: Any) -> tuple[Report, Analysis]:
    """Return `report`, and the tables behind it in this process, from which the HTML page's charts are built."""
    with open_report(paths, partition_as_whole, **options) as (result, partitioned):
        (analysis,) = partitioned.partitions
        return result, analysis


@contextmanager
def open_report(
    paths: Paths,
    partition: Partitioner = partition_by_model,
    *,
    by: str | Iterable[str] = (),
    model: str | None = None,
    client: str | None = None,
    demo: bool = False,
    show_text: bool = False,
    **options: Unpack[DatasetOptions],
) -> Iterator[tuple[Report, PartitionedAnalysis]]:
    """Yield `report`, and the tables behind it."""
    client_name = resolve_client_name(client)
    with open_dataset_or_demo(paths, partition, demo, options | {"default_model": model}) as dataset:
        yield _report_dataset(dataset, parse_dimension_names(by), client_name, demo, show_text)


def _report_dataset(
    dataset: PartitionedDataset, dimension_names: tuple[str, ...], client_name: str, demo: bool, show_text: bool
) -> tuple[Report, PartitionedAnalysis]:
    dataset.validate_dimensions(dimension_names)
    analysis = analyze_partitions(dataset, AnalysisOptions(search_fixes=True, keep_text=show_text))
    advice = summarize_fixes(analysis, dataset.compute_bill(analysis.current_ledgers).cost.total, client_name)
    groups = build_report_groups(analysis, dimension_names, client_name)
    has_agents = dataset.overview.has_agent_calls and any(dataset.partitions.collect(_selects_agent_calls))
    findings = analysis.summarize_misses(build_findings)
    notices = dict.fromkeys((*dataset.bill.notices, *analysis.list_notices(), *advice.notices))
    result = Report(
        **asdict(replace(dataset.bill, notices=tuple(notices))),
        fixes=advice.fixes,
        decisions=advice.decisions,
        baseline_total=advice.baseline_total,
        optimized_total=advice.optimized_total,
        total_without_prompt_changes=advice.total_without_prompt_changes,
        lower_bound_total=advice.lower_bound_total,
        by=dimension_names,
        groups=groups,
        models=build_groups(dataset, ("model",)),
        agents=build_waste_groups(dataset, ["client"] * has_agents, analysis.misses),
        projects=build_waste_groups(dataset, ["project"] * has_agents, analysis.misses),
        waste=sum_waste(findings),
        findings=tuple(findings),
        regressions=tuple(analysis.list_regressions()),
        proxy=_compute_proxy_saving(dataset),
        demo=demo,
    )
    return result, analysis


def _selects_agent_calls(dataset: Dataset) -> bool:
    is_agent = dataset.calls.map_shared_labels(lambda labels: labels.client in AGENTS, pl.Boolean)
    return bool(dataset.rows.select(is_agent.any()).item())


def _compute_proxy_saving(dataset: PartitionedDataset) -> ProxySaving | None:
    if not (parts := list(filter(None, dataset.partitions.collect(_sum_proxy_saving)))):
        return None
    saved, ping_cost = (to_usd(sum(to_cost(getattr(part, name)) for part in parts)) for name in ("saved", "ping_cost"))
    total, ping_count = dataset.bill.cost.total + saved, sum(part.pings for part in parts)
    return ProxySaving(saved=saved, as_sent_total=total, pings=ping_count, ping_cost=ping_cost)


def _sum_proxy_saving(dataset: Dataset) -> ProxySaving | None:
    calls = dataset.calls
    is_affected = calls.map_details(lambda detail: bool(detail.as_sent_usage or detail.is_ping), pl.Boolean)
    rows = dataset.rows.filter(is_affected)
    return (
        sum_proxy_saving(map(calls.decode_row, rows.iter_rows(named=True)), calls.catalog, ZERO)
        if rows.height
        else None
    )


def summarize_fixes(analysis: PartitionedAnalysis, total: Decimal, client_name: str) -> FixSummary:
    """Return the fixes with their savings on the selected calls, whose current cost is `total`."""
    span = analysis.span
    parts = analysis.partitions.collect(
        lambda part: list_selected_advice(part, part.dataset, span, client_name).remove_call_savings()
    )
    return merge_advice(parts, total, analysis.dataset.overview.call_count)


def list_selected_advice(
    analysis: Analysis, selection: Dataset, span: LogSpan | None, client_name: str
) -> PartitionAdvice:
    """Return the advice of one partition, with its savings on the calls of `selection`."""
    workloads = [workload.map_frames(selection.select_rows) for workload in analysis.workloads]
    return list_advice(workloads, analysis.calls, span, client_name)


def build_report_groups(
    analysis: PartitionedAnalysis, dimension_names: Sequence[str], client_name: str
) -> tuple[ReportGroup, ...]:
    """Return the groups, each with the figures that `--where` gives for it."""
    if not dimension_names:
        return ()
    span, candidates = analysis.span, defaultdict[GroupKey, list[Candidate]](list)
    for fixes in analysis.partitions.collect(lambda part: _list_group_fixes(part, dimension_names, span, client_name)):
        for key, group_candidates in fixes.items():
            candidates[key] += group_candidates
    return tuple(
        ReportGroup(
            **asdict(group),
            fix_saving=to_usd(sum(to_cost(item.fix.usd or ZERO) for item in candidates[tuple(group.key.values())])),
            best_fix=select_best_fix(candidates[tuple(group.key.values())]),
        )
        for group in build_waste_groups(analysis.dataset, dimension_names, analysis.misses)
    )


def _list_group_fixes(
    analysis: Analysis, dimension_names: Sequence[str], span: LogSpan | None, client_name: str
) -> dict[GroupKey, list[Candidate]]:
    dataset = analysis.dataset
    keys = dataset.calls.frame.select(**dataset.resolve_dimensions(dimension_names))
    group_ids, first_indexes = number_distinct_values(keys.hash_rows())
    workloads = [workload.map_frames(dataset.select_rows) for workload in analysis.workloads]
    fixes, key_rows = (
        list_group_fixes(workloads, analysis.calls, span, client_name, group_ids),
        keys[first_indexes].rows(),
    )
    return {key_rows[group_id]: group_fixes for group_id, group_fixes in fixes.items()}
