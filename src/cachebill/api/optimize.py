"""`cachebill.optimize`: the cheapest way to run the same traffic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from typing import Unpack

import polars as pl
from msgspec.structs import asdict, replace

from cachebill.api.advice import Fix, sort_results
from cachebill.api.analysis import Analysis, AnalysisOptions, PartitionedAnalysis, analyze_partitions
from cachebill.api.dataset import Dataset, DatasetOptions, open_dataset
from cachebill.api.partition import partition_by_model
from cachebill.api.report import ReportGroup, build_report_groups, summarize_fixes
from cachebill.api.scenarios import Range, estimate_plan_range
from cachebill.billing.bill import Bill
from cachebill.core.call import Endpoint
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.money import to_usd
from cachebill.core.problems import CachebillError
from cachebill.diagnose.causes import Basis
from cachebill.logs.assembly import partition_as_whole
from cachebill.logs.reading import Paths
from cachebill.optimizer.pipeline import WorkloadResult
from cachebill.optimizer.plan import FORMAT_VERSION, Plan, StoredWorkload
from cachebill.optimizer.recipes.clients import resolve_client_name
from cachebill.replay.accuracy import Accuracy
from cachebill.replay.policies import AS_SENT

MAX_CALLS_FOR_RANGE = 250_000
"""A range links and replays the whole log again. For a larger log, `simulate --plan` gives it."""


class Optimization(Bill, frozen=True, kw_only=True):
    """The current bill, with predicted usage where none is logged, and the fixes that lower it."""

    fixes: tuple[Fix, ...]
    """Best first. The savings add up to `baseline_total` less `optimized_total`."""
    baseline_total: Decimal
    """The workloads that the plan changes as replayed, and the others as billed."""
    optimized_total: Decimal
    total_without_prompt_changes: Decimal
    lower_bound_total: Decimal
    by: tuple[str, ...]
    groups: tuple[ReportGroup, ...]
    evidence: Basis = Basis.SIMULATED
    fidelity: Accuracy
    unproven: tuple[Fix, ...]
    """For workloads whose replay is inaccurate. They have no saving."""
    decisions: tuple[Fix, ...]
    """Outside the totals and the plan."""
    plan: Plan
    plan_total: Decimal
    """What a replay of `plan` costs: `optimized_total` without the fixes that are priced from misses."""
    range: Range | None
    """Around `optimized_total`, where it depends on guessed links."""


def optimize(
    paths: Paths = (),
    *,
    by: str | Iterable[str] = (),
    model: str | None = None,
    client: str | None = None,
    **options: Unpack[DatasetOptions],
) -> Optimization:
    """Return the fixes that lower the bill, with code for `client`. With `model`, as if all calls went to it.

    `by` is as in `report`.
    """
    client_name, dimension_names = resolve_client_name(client), parse_dimension_names(by)
    if model and dimension_names:
        raise CachebillError("groups show the logged bill, so give either --by or --model. --where works with both.")
    # On one endpoint, calls to different models share workloads.
    with open_dataset(paths, partition_as_whole if model else partition_by_model, **options) as dataset:
        dataset.validate_dimensions(dimension_names)
        endpoint = dataset.catalog.resolve_endpoint(model) if model else None
        if not (endpoint or any(dataset.partitions.collect(_names_model))):
            raise CachebillError("these calls name no model, so they have no price. Choose one with --model.")
        analysis = analyze_partitions(
            dataset, AnalysisOptions(search_fixes=True, price_alternatives=True, endpoint=endpoint)
        )
        return _build_optimization(analysis, endpoint, bool(options.get("where")), dimension_names, client_name)


def _names_model(dataset: Dataset) -> bool:
    return any(endpoint.model for endpoint in dataset.calls.endpoints)


def _build_optimization(
    analysis: PartitionedAnalysis,
    endpoint: Endpoint | None,
    is_subset: bool,
    dimension_names: tuple[str, ...],
    client_name: str,
) -> Optimization:
    dataset = analysis.dataset
    bill = dataset.add_log_context(dataset.compute_bill(analysis.current_ledgers))
    summary = summarize_fixes(analysis, bill.cost.total, client_name)
    partial_results, cost_changes = zip(*analysis.partitions.collect(_summarize_results), strict=True)
    results = sort_results(chain.from_iterable(partial_results))
    plan, plan_total = _build_plan(results), bill.cost.total + to_usd(sum(cost_changes))
    total_range, supports_range = None, not is_subset and dataset.overview.call_count <= MAX_CALLS_FOR_RANGE
    if plan.workloads and supports_range and any(result.has_guessed_links for result in results):
        bounds = estimate_plan_range(dataset.partitions.map(attrgetter("calls")), plan, endpoint, plan_total)
        offset = summary.optimized_total - plan_total
        total_range = bounds and Range(bounds.low + offset, bounds.high + offset)
    summary_fields = asdict(replace(summary, notices=(*summary.notices, *bill.notices)))
    del summary_fields["call_savings"]
    return Optimization(
        **asdict(bill) | summary_fields,
        by=dimension_names,
        groups=build_report_groups(analysis, dimension_names, client_name),
        fidelity=analysis.compute_accuracy(),
        plan=plan,
        plan_total=plan_total,
        range=total_range,
    )


def _summarize_results(analysis: Analysis) -> tuple[list[WorkloadResult], int]:
    """Return the results with no row for any call, and what their plan changes in the cost of the selected calls."""
    changes = (analysis.dataset.select_rows(result.call_cost_changes)["plan"] for result in analysis.workloads)
    results = [result.map_frames(pl.DataFrame.clear) for result in analysis.workloads]
    return results, sum(int(change.sum()) for change in changes)


def _build_plan(results: Sequence[WorkloadResult]) -> Plan:
    """Return the plan for `results`.

    A changed model's unchanged workloads are listed too, so that their calls do not match a changed one.
    """
    changed_models = {result.workload.id.model for result in results if result.policy != AS_SENT}
    workloads = tuple(
        StoredWorkload.from_policy(result.workload.id, result.policy, result.workload.rules)
        for result in results
        if result.workload.id.model in changed_models
    )
    return Plan(FORMAT_VERSION, workloads)
