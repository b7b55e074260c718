"""Why calls missed the cache: in a log, between two requests, or in a single request."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Literal, Unpack

from msgspec import Struct
from msgspec.structs import replace
lazy import polars as pl

from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset
from cachebill.api.demo import open_dataset_or_demo
from cachebill.api.groups import WasteGroup, build_waste_groups
from cachebill.api.partition import Partitioner, partition_by_model
from cachebill.api.report import summarize_fixes
from cachebill.api.requests import RequestBody, RequestSource, read_requests
from cachebill.billing.bill import ZERO, CallCounts
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.problems import CachebillError, Problem
from cachebill.core.prompt import Prompt
from cachebill.core.result import Result
from cachebill.core.tree import ROOT
from cachebill.diagnose.causes import Cause
from cachebill.logs.assembly import partition_as_whole
from cachebill.logs.reading import Paths, is_frame
from cachebill.optimizer.recipes.clients import resolve_client_name
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.catalog import load_catalog
lazy from cachebill.api.advice import Fix
lazy from cachebill.api.analysis import AnalysisOptions, PartitionedAnalysis, analyze_partitions
lazy from cachebill.api.timeline import TimelineEntry, build_timeline, select_calls
lazy from cachebill.billing.rating import RatedCalls
lazy from cachebill.diagnose.classifier import classify_misses
lazy from cachebill.diagnose.findings import Finding, build_findings, sum_waste
lazy from cachebill.diagnose.layout import PromptLayout
lazy from cachebill.diagnose.lint import lint_request
lazy from cachebill.diagnose.prompt_diff import diff_prompts
lazy from cachebill.diagnose.sections import PromptSection, build_outline
lazy from cachebill.replay.linking import link_conversations
lazy from cachebill.replay.predictions import Replay
lazy from cachebill.replay.scenario import replay_as_sent

_NO_MODEL_NOTICE = "Calls that name no model have no price and no known cache rules. Choose a model with --model."


class PairComparison(Struct, frozen=True):
    """How much of the first request's prefix the second would read. The field names are JSON keys."""

    prompt: int
    read: int
    shared_through: str | None
    parts_at: str | None
    difference: str | None


class Explanation(Result, frozen=True, kw_only=True):
    """The field names are JSON keys, which `docs/explain.md` describes."""

    subject: Literal["log", "calls", "pair", "request"]
    calls: CallCounts
    failed_calls: int = 0
    complete: bool
    waste: Decimal
    total: Decimal | None = None
    findings: tuple[Finding, ...]
    by: tuple[str, ...] = ()
    groups: tuple[WasteGroup, ...] = ()
    fixes: tuple[Fix, ...] = ()
    timeline: tuple[TimelineEntry, ...] = ()
    verdict: PairComparison | None = None
    outline: tuple[PromptSection, ...] = ()
    notices: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()


def explain(
    first: Paths | RequestBody = (),
    second: RequestSource | None = None,
    *,
    by: str | Iterable[str] = (),
    call: str | None = None,
    session: str | None = None,
    model: str | None = None,
    client: str | None = None,
    demo: bool = False,
    show_text: bool = False,
    **options: Unpack[DatasetOptions],
) -> Explanation:
    """Return the cause, JSON path and cost of each cache miss in some logs, by default those of the coding agents.

    Two requests are compared, and a single one is linted. A request is a JSON file, or a body as a dict or bytes.
    `model` is for a body or trace that names none. `call` (a response id, or FILE:LINE) and `session` select the calls
    of a timeline. `by` is as in `bill`. With `client`, an SDK or framework, the result has `fixes` with code for it.
    """
    client_name, dimension_names = resolve_client_name(client), parse_dimension_names(by)
    is_log, has_timeline = bool(call or session or demo), call is not None or session is not None
    partition = partition_as_whole if has_timeline else partition_by_model
    with _open_input(first, second, model, is_log, demo, partition, options) as (dataset, has_requests):
        if has_requests and (dimension_names or options.get("where")):
            raise CachebillError("--by and --where apply to logs, and not to request bodies")
        if has_requests:
            (explanation,) = dataset.partitions.collect(lambda part: _explain_requests(part, show_text))
            if not client_name:
                return explanation
        selection = dataset.narrow(lambda part: select_calls(part.calls, call, session)) if has_timeline else dataset
        analysis = analyze_partitions(selection, AnalysisOptions(search_fixes=bool(client_name), keep_text=show_text))
        if not has_requests:
            explanation = _explain_log(dataset, analysis, dimension_names, has_timeline)
        return (
            replace(explanation, fixes=summarize_fixes(analysis, ZERO, client_name).fixes)
            if client_name
            else explanation
        )


@contextmanager
def _open_input(
    first: Any,
    second: RequestSource | None,
    model: str | None,
    is_log: bool,
    demo: bool,
    partition: Partitioner,
    options: DatasetOptions,
) -> Iterator[tuple[PartitionedDataset, bool]]:
    """Yield the dataset, and whether it is one request or two rather than a log."""
    inputs, is_single = first, isinstance(first, str | os.PathLike | dict | bytes)
    if not is_frame(first):
        sources: list[Any] = [first] if is_single else list(first)
        sources += [] if second is None else [second]
        # Dicts in a list may be the rows of a log. Anywhere else, a dict or bytes must be a request.
        dicts_are_requests = second is not None or (isinstance(first, dict) and not first.get("response"))
        catalog = load_catalog(options.get("rates"))
        if not is_log and (log := read_requests(sources, model, catalog, dicts_are_requests)):
            yield PartitionedDataset.from_dataset(Dataset.from_log(log, catalog)), True
            return
        # The empty tuple selects the default log directories, while an empty list is an error.
        inputs = sources or (() if first == () else [])
    with open_dataset_or_demo(inputs, partition, demo, options | {"default_model": model}) as dataset:
        is_request = dataset.overview.call_count == 1 and all(dataset.partitions.collect(_starts_with_request))
        if is_request and len(inputs) == 2 and dataset.log.problems:
            raise CachebillError(f"only one of the two requests can be read. {dataset.log.problems[0]}")
        yield dataset, is_request


def _starts_with_request(dataset: Dataset) -> bool:
    first_call = dataset.calls.get_call(0)
    return first_call.prompt is not None and not first_call.has_usage


def _check_selected_calls(dataset: Dataset) -> tuple[bool, bool]:
    """Return whether all the selected calls name a model, and whether all have usage."""
    endpoints, rows = dataset.calls.endpoints, dataset.rows
    return all(endpoints[endpoint_id].model for endpoint_id in rows["endpoint_id"].unique()), rows["has_usage"].all()


def _explain_log(
    dataset: PartitionedDataset, analysis: PartitionedAnalysis, dimension_names: tuple[str, ...], has_timeline: bool
) -> Explanation:
    """Return the explanation of the calls that `analysis` selects from `dataset`."""
    bill, findings = dataset.bill, analysis.summarize_misses(build_findings)
    has_models, has_usage = map(all, zip(*dataset.partitions.collect(_check_selected_calls), strict=True))
    has_total = not has_timeline and bill.calls.priced and has_usage
    return Explanation(
        subject="calls" if has_timeline else "log",
        calls=bill.calls,
        failed_calls=bill.failed_calls,
        complete=bill.complete,
        waste=sum_waste(findings),
        total=bill.cost.total if has_total else None,
        findings=tuple(findings),
        by=dimension_names,
        groups=build_waste_groups(analysis.dataset, dimension_names, analysis.misses),
        timeline=analysis.partitions.collect(build_timeline)[0] if has_timeline else (),
        notices=(*([] if has_models else [_NO_MODEL_NOTICE]), *bill.notices, *analysis.list_notices()),
        problems=bill.problems,
    )


def _explain_requests(dataset: Dataset, show_text: bool) -> Explanation:
    """Return the explanation of a dataset that has one request or two."""
    replay = replay_as_sent(link_conversations(dataset.calls))
    calls, last_index = replay.calls, len(replay.calls) - 1
    if calls.prompt_column[last_index] is None:
        raise CachebillError("the request continues a response that was not given, so its prompt is unknown")
    if is_pair := last_index > 0:
        misses = classify_misses(calls, replay, requests_only=True, keep_text=show_text).misses
        findings = build_findings(calls, misses.remove(pl.col("cause").is_in([Cause.COLD_START, Cause.NEVER_READ])))
    else:
        findings = lint_request(replay, last_index, show_text)
    return Explanation(
        subject="pair" if is_pair else "request",
        calls=CallCounts(0, len(calls)),
        complete=not (dataset.log.gaps or any(finding.unpriced for finding in findings)),
        waste=sum_waste(findings),
        findings=tuple(findings),
        verdict=_compare_pair(replay) if is_pair else None,
        outline=tuple(build_outline(replay, last_index)),
        notices=(_describe_assumed_rules(calls, last_index),),
        problems=tuple(dataset.log.problems),
    )


def _describe_assumed_rules(calls: RatedCalls, call_index: int) -> str:
    model = calls.endpoint_column[call_index].model
    if not model:
        return "The request names no model, so its API's default cache rules were assumed. Name one with --model."
    if not get_cache_model(calls.rules_column[call_index]).is_enabled:
        return f"No prompt cache is known for {model}."
    return f"Token counts are estimates, and cache reads are simulated with the rules for {model}."


def _compare_pair(replay: Replay) -> PairComparison:
    first, second = (PromptLayout(replay.calls.tree, prompt or Prompt(ROOT)) for prompt in replay.calls.prompt_column)
    diff, usage = diff_prompts(first, second), replay.get_usage(1)
    return PairComparison(
        prompt=usage.prompt,
        read=usage.read,
        shared_through=second.get_json_path(diff.shared_node) if diff.shared_node != ROOT else None,
        parts_at=next((second.get_json_path(node) for node in second.path if node > diff.shared_node), None),
        difference=diff.divergences[0].description if diff.divergences else None,
    )
