"""The pass-or-fail check for CI and cron jobs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Unpack

import polars as pl
from msgspec.structs import replace

from cachebill.api.analysis import AnalysisOptions, analyze_partitions
from cachebill.api.check_config import CheckConfig, LimitName, LimitValue, load_project_config, parse_check_config
from cachebill.api.check_limits import CheckedGroup, LimitResult, check_groups, evaluate_limits, iter_all_limits
from cachebill.api.check_periods import open_periods
from cachebill.api.check_rules import (
    UNSTABLE_PREFIX_CAUSES,
    CheckedFinding,
    Status,
    assign_statuses,
)
from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset, open_dataset
from cachebill.api.partition import partition_by_model
from cachebill.billing.bill import ZERO, CallCounts
from cachebill.billing.ledger import Ledger
from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import CallTable
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.formatting import format_count
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError, Problem
from cachebill.core.result import Result
from cachebill.diagnose.causes import Basis, Cause
from cachebill.diagnose.classifier import classify_misses, count_warnings, describe_warnings
from cachebill.diagnose.findings import Finding, build_findings, sum_waste
from cachebill.diagnose.lint import find_current_timestamps, lint_request
from cachebill.diagnose.misses import IS_WASTE
from cachebill.diagnose.mocks import has_mock_usage, remove_responses
from cachebill.logs.assembly import Log, LogSummary, partition_as_whole
from cachebill.logs.reader import MIXED_KEYS_GAP
from cachebill.logs.reading import Paths
from cachebill.logs.times import is_relative_time
from cachebill.rates.catalog import Catalog
from cachebill.replay.linking import link_conversations, transform_cache_rules
from cachebill.replay.open_questions import find_open_questions
from cachebill.replay.predictions import Replay
from cachebill.replay.scenario import replay_as_sent

_MOCK_NOTICE = "The logged usage does not fit the requests, as with a mock, so it was ignored. --trust-usage keeps it."
_SIMULATED_NOTICE = "Figures for calls with no usable usage are simulated from their requests, and exclude output."
_NOT_COMPARED_NOTICE = "No request shares a prefix with another, so the check cannot show that the prefix is stable."


class Check(Result, frozen=True, kw_only=True):
    """The field names are JSON keys, which `docs/check.md` describes."""

    passed: bool
    calls: CallCounts
    failed_calls: int
    findings: tuple[CheckedFinding, ...] = ()
    limits: tuple[LimitResult, ...] = ()
    by: tuple[str, ...]
    groups: tuple[CheckedGroup, ...] = ()
    errors: tuple[str, ...]
    evidence: Basis = Basis.BILLED
    waste: Decimal = ZERO
    waste_evidence: Basis = Basis.BILLED
    compared: bool = False
    notices: tuple[str, ...]
    problems: tuple[Problem, ...]

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert cachebill.check(...)` can fail."""
        return self.passed


class _Outcome(NamedTuple):
    findings: tuple[CheckedFinding, ...]
    has_shared_prefix: bool
    notices: Sequence[str]
    is_simulated: bool = False
    """The limits apply to simulated usage."""


def check(
    paths: Paths = (),
    *,
    min_hit_rate: LimitValue | None = None,
    max_waste: LimitValue | None = None,
    max_cost: LimitValue | None = None,
    max_hit_rate_drop: LimitValue | None = None,
    baseline: str | None = None,
    min_calls: int | None = None,
    by: str | Iterable[str] = (),
    model: str | None = None,
    waive: str | Iterable[str] = (),
    config: str | os.PathLike[str] | None = None,
    trust_usage: bool | None = None,
    variants: bool | None = None,
    allow_incomplete: bool = False,
    show_text: bool = False,
    **options: Unpack[DatasetOptions],
) -> Check:
    """Return whether some logs have stable prefixes and valid breakpoints, and are within their limits.

    Limits and waivers add to those in `config`, by default the nearest pyproject.toml. The limits apply to each group
    of `by`. `max_hit_rate_drop` compares with the `baseline` period before `since`, by default `7d`, and a ratio over
    fewer than `min_calls` calls is not checked. The requests decide which findings fail, and the usage decides the
    limits unless it comes from a mock; `trust_usage` makes one of the two decide both. `variants` allows a few stable
    versions of a prompt, as in an A/B test. `model` is for calls whose log names none. Raises `CachebillError` if
    there is nothing to check.
    """
    settings = parse_check_config(
        waive,
        defaults=load_project_config(config),
        baseline=baseline,
        min_calls=min_calls,
        min_hit_rate=min_hit_rate,
        max_hit_rate_drop=max_hit_rate_drop,
        max_waste=max_waste,
        max_cost=max_cost,
    )
    options |= {"default_model": model}
    since, has_drop_limit = options.get("since"), LimitName.MAX_HIT_RATE_DROP in settings.limits
    if (baseline is not None or max_hit_rate_drop is not None) and not (since and has_drop_limit):
        raise CachebillError("a comparison with a baseline needs both --since and --max-hit-rate-drop")
    settings = replace(
        settings,
        trust_usage=trust_usage,
        variants=variants,
        allow_incomplete=allow_incomplete,
        by=parse_dimension_names(by),
        is_alert=bool(since) and (has_drop_limit or is_relative_time(str(since))),
    )
    if not since:
        with open_dataset(paths, _partition_checked_calls, **options) as dataset:
            return check_dataset(dataset, settings, show_text=show_text)
    with open_periods(paths, _partition_checked_calls, settings, options) as periods:
        if periods.current:
            return check_dataset(periods.current, settings, periods.baseline, show_text=show_text)
        if not settings.is_alert:
            raise CachebillError("the logs hold calls, but none in the period that --since and --until give")
        return _check_idle_period(periods.earlier, settings)


def check_log(log: Log, catalog: Catalog, config: CheckConfig, *, show_text: bool = False) -> Check:
    return check_dataset(PartitionedDataset.from_dataset(Dataset.from_log(log, catalog)), config, show_text=show_text)


def check_dataset(
    dataset: PartitionedDataset,
    config: CheckConfig,
    baseline: PartitionedDataset | None = None,
    *,
    show_text: bool = False,
) -> Check:
    log, tables = dataset.log, dataset.partitions.map(lambda part: part.calls)
    has_prompts = any(tables.collect(lambda calls: bool(calls.prompts)))
    if not (has_prompts or config.limits or config.is_alert or sum(tables.collect(_count_calls_with_usage)) > 1):
        raise CachebillError(
            "nothing to check: the logs have no request and no two calls with usage, and no limit is set"
        )
    if len(tables) > 1 or _is_usage_only(tables):
        outcome, misses = _check_usage(dataset, config)
    else:
        checked = dataset.partitions.compute(partial(_check_requests, config=config, show_text=show_text))
        (outcome,), misses = checked.collect(itemgetter(0)), checked.map(itemgetter(1))
        dataset = dataset.replace_partitions(checked.map(itemgetter(2)))
    findings, bill = outcome.findings, dataset.bill
    waste = sum_waste(finding for finding in findings if finding.status is not Status.WAIVED)
    baseline_bill = baseline.compute_bill() if baseline else None
    limits = () if config.by else evaluate_limits(bill, waste, baseline_bill, config)
    groups = tuple(check_groups(dataset, misses.map(partial(_exclude_waived, config=config)), baseline, config))
    errors = tuple(_find_errors(log))
    has_failed_finding = any(finding.status is Status.FAILED for finding in findings)
    # Equal requests that a mock answered with one id are duplicates.
    has_unstable_prefix = any(finding.cause in UNSTABLE_PREFIX_CAUSES for finding in findings)
    is_compared = bool(log.duplicates) or has_unstable_prefix or outcome.has_shared_prefix
    notices = [*_describe_unchecked_input(log), *outcome.notices]
    if has_prompts and not is_compared:
        notices.append(_NOT_COMPARED_NOTICE)
    evidence = Basis.SIMULATED if outcome.is_simulated else Basis.BILLED
    is_inferred = not has_prompts or any(misses.collect(_has_inferred_waste))
    return Check(
        passed=not (errors or has_failed_finding) and all(limit.passed for limit in iter_all_limits(limits, groups)),
        calls=bill.calls,
        failed_calls=bill.failed_calls,
        findings=findings,
        limits=limits,
        by=config.by,
        groups=groups,
        errors=errors,
        evidence=evidence,
        waste=waste,
        waste_evidence=Basis.INFERRED if is_inferred and not outcome.is_simulated else evidence,
        compared=is_compared,
        notices=(*notices, *(bill.notices if config.limits else log.notices)),
        problems=bill.problems,
    )


def _partition_checked_calls(tables: Partitions[CallTable]) -> Partitions[CallTable]:
    """Return one partition if there are requests, since whether the usage is a mock's is decided for them all."""
    return partition_by_model(tables) if _is_usage_only(tables) else partition_as_whole(tables)


def _is_usage_only(tables: Partitions[Any]) -> bool:
    flags = tables.collect(lambda calls: (bool(calls.prompts), calls.frame["has_usage"].any()))
    has_prompts, has_usage = map(any, zip(*flags, strict=True))
    return has_usage and not has_prompts


def _check_idle_period(earlier: PartitionedDataset, config: CheckConfig) -> Check:
    """Return the result for a period with no call. As in any period, a dollar limit needs complete logs."""
    log = earlier.log
    last_time = datetime.fromtimestamp(earlier.overview.time_range[-1], log.zone)
    unchecked_input = tuple(_describe_unchecked_input(log))
    has_dollar_limit = not config.limits.keys().isdisjoint((LimitName.MAX_COST, LimitName.MAX_WASTE))
    errors = unchecked_input if has_dollar_limit and not config.allow_incomplete else ()
    return Check(
        passed=not errors,
        calls=CallCounts(0, 0, skipped=log.skipped),
        failed_calls=log.failed,
        errors=errors,
        notices=(
            f"The period has no call. The last one was at {last_time:%Y-%m-%d %H:%M %Z}.",
            *(() if errors else unchecked_input),
        ),
        problems=tuple(log.problems),
        by=config.by,
    )


def _check_usage(dataset: PartitionedDataset, config: CheckConfig) -> tuple[_Outcome, Partitions[pl.DataFrame]]:
    """Return the outcome, and the misses that the costs of its findings come from."""
    analysis, total = analyze_partitions(dataset, AnalysisOptions()), dataset.bill.cost.total
    findings = analysis.summarize_misses(
        lambda calls, misses: tuple(assign_statuses(build_findings(calls, misses), misses, None, config, total))
    )
    has_shared_prefix = any(analysis.partitions.collect(lambda part: (part.outcomes["shared_tokens"] > 0).any()))
    return _Outcome(findings, has_shared_prefix, analysis.list_notices()), analysis.misses


def _check_requests(dataset: Dataset, config: CheckConfig, show_text: bool) -> tuple[_Outcome, pl.DataFrame, Dataset]:
    """Return what `_check_usage` does, and the calls with the usage that the limits apply to, logged or simulated."""
    calls = dataset.calls
    is_mocked = bool(calls.prompts) and (
        has_mock_usage(calls) if config.trust_usage is None else not config.trust_usage
    )
    logged_replay = (
        None if is_mocked or not calls.frame["has_usage"].any() else replay_as_sent(link_conversations(calls))
    )
    replay = logged_replay if logged_replay and config.trust_usage else _replay_requests(calls, logged_replay)
    limited = dataset if logged_replay else _simulate_usage(dataset, replay)

    # Fingerprints cannot show whether a test's few conversations differ by design or by a timestamp.
    allow_variants = not (is_mocked and _lacks_text(calls)) if config.variants is None else config.variants
    diagnosis = classify_misses(
        replay.calls,
        replay,
        requests_only=replay is not logged_replay,
        allow_variants=allow_variants,
        keep_text=show_text,
    )
    misses = priced_misses = dataset.select_rows(diagnosis.misses)
    billed_findings = None
    if logged_replay and logged_replay is not replay and (LimitName.MAX_WASTE in config.limits or config.by):
        priced_misses = dataset.select_rows(
            classify_misses(logged_replay.calls, logged_replay, keep_text=show_text).misses
        )
        billed_findings = build_findings(calls, priced_misses)
    unchecked_findings = _add_lint_findings(dataset, replay, build_findings(replay.calls, misses), show_text)
    findings = tuple(assign_statuses(unchecked_findings, misses, billed_findings, config, limited.bill.cost.total))

    notices = list(_describe_assumptions(replay, findings))
    if config.limits and not logged_replay and calls.prompts:
        notices += [_MOCK_NOTICE] if is_mocked and config.trust_usage is None else []
        notices.append(_SIMULATED_NOTICE)
    notices += describe_warnings(count_warnings(dataset.select_rows(diagnosis.warnings)), len(calls))
    outcome = _Outcome(findings, any(replay.columns.shared_tokens), notices, is_simulated=not logged_replay)
    return outcome, priced_misses, limited


def _replay_requests(calls: RatedCalls, logged_replay: Replay | None) -> Replay:
    """Return the replay of the requests alone, under any cache rule that `logged_replay` resolved from real usage."""
    requests = remove_responses(calls)
    if logged_replay:
        resolved_rules = dict(zip(calls.cache_rules, logged_replay.calls.cache_rules, strict=True))
        requests = transform_cache_rules(requests, lambda rules: resolved_rules.get(rules, rules))
    return replay_as_sent(link_conversations(requests))


def _add_lint_findings(dataset: Dataset, replay: Replay, findings: list[Finding], show_text: bool) -> list[Finding]:
    """Return `findings` plus the problems that a test run is too short to show as misses."""
    calls, reported = replay.calls, {(finding.cause, finding.where) for finding in findings}
    lint_findings = build_findings(calls, dataset.select_rows(find_current_timestamps(calls, show_text)))
    if len(calls) == 1:
        request_findings = lint_request(replay, 0, show_text)
        if all(finding.cause is not Cause.BELOW_MINIMUM for finding in request_findings):
            lint_findings += [finding for finding in request_findings if finding.cause is Cause.CACHING_OFF]
    return findings + [finding for finding in lint_findings if (finding.cause, finding.where) not in reported]


def _simulate_usage(dataset: Dataset, replay: Replay) -> Dataset:
    """Return the same selection of calls as `dataset`, with the usage that `replay` predicts."""
    calls = replay.calls.with_columns(
        *Ledger(replay.calls, replay.baseline_usage).rows.select(replay.calls.frame.columns)
    )
    return Dataset(dataset.log, calls, pl.col("call_index").is_in(dataset.ledger.rows["call_index"].implode()))


def _has_inferred_waste(misses: pl.DataFrame) -> bool:
    return not misses.filter(IS_WASTE, basis=Basis.INFERRED).is_empty()


def _exclude_waived(misses: pl.DataFrame, config: CheckConfig) -> pl.DataFrame:
    locations = misses.select("cause", "json_path").unique()
    is_waived = pl.Series(values=[config.is_waived(*location) for location in locations.iter_rows()], dtype=pl.Boolean)
    return misses.join(locations.filter(is_waived), locations.columns, "anti")


def _find_errors(log: LogSummary) -> Iterator[str]:
    """Yield the reasons why the check cannot pass, whatever its findings are."""
    if MIXED_KEYS_GAP in log.gaps:
        yield f"The logs include {MIXED_KEYS_GAP.subject}. {MIXED_KEYS_GAP.remedy}"


def _describe_unchecked_input(log: LogSummary) -> Iterator[str]:
    if unread_count := log.skipped - log.failed:
        yield f"Not checked: {format_count(unread_count, 'row')} that could not be read."
    for gap in sorted(log.gaps.keys() - {MIXED_KEYS_GAP}):
        yield f"Not checked: {gap.subject}."


def _describe_assumptions(replay: Replay, findings: Sequence[CheckedFinding]) -> Iterator[str]:
    if any(finding.cause is Cause.BREAKPOINT_MISPLACED and finding.status is Status.FAILED for finding in findings):
        for question in find_open_questions(replay):
            if question.setting == "writes_opening_run":
                yield f"Assumed, because sources differ: {question.answer}"


def _lacks_text(calls: RatedCalls) -> bool:
    return not any(block.text for block in calls.tree.blocks.values() if block.kind == "text")


def _count_calls_with_usage(calls: RatedCalls) -> int:
    is_single_call = calls.map_endpoints(lambda endpoint: not endpoint.summed, pl.Boolean)
    return calls.frame.filter("has_usage", is_single_call).height
