"""The fixes and totals that `report` and `optimize` share, built from the result of each workload's search."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Any

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from cachebill.api.scenarios import Range
from cachebill.billing.rating import RatedCalls
from cachebill.core.call import AGENTS
from cachebill.core.formatting import format_count
from cachebill.core.money import to_usd
from cachebill.diagnose.causes import Basis
from cachebill.diagnose.owners import Owner, format_owner, get_owners
from cachebill.optimizer.decisions import Decision, DecisionCode
from cachebill.optimizer.evaluator import MIN_CALLS_FOR_HOLDOUT
from cachebill.optimizer.fixes import format_summary
from cachebill.optimizer.pipeline import WorkloadResult
from cachebill.optimizer.plan import WorkloadId
from cachebill.optimizer.prefix_ids import SUB_AGENTS_PREFIX_ID, is_size_id
from cachebill.optimizer.projection import LogSpan, SavingProjector
from cachebill.optimizer.recipes.rendering import render_recipe
from cachebill.optimizer.savings import FixCalls, LabelSetSums, SavingSums, sum_savings
from cachebill.optimizer.validation import ValidatedFix
from cachebill.replay.linking import GUESSED_LINKS_NOTICE
from cachebill.replay.policies import AS_SENT

_MAX_OWNERS_IN_NAME = 3
_NO_SAVINGS = pl.DataFrame()


class Fix(Struct, frozen=True):
    """The field names are JSON keys, which `docs/optimize.md` describes."""

    fix: str
    """A permanent code. Changes that save money only together are joined by `+`."""
    usd: Decimal | None
    """Over the period of the log. None where the replay does not reproduce the logged reads."""
    changes_prompt: bool
    workload: str
    calls: int
    summary: str
    lines: str = ""
    """Code or settings to paste."""
    confirmed: bool = False
    """It was selected on the training calls, and also saved money on the holdout calls."""
    monthly_usd: Decimal | None = None
    requires: tuple[str, ...] = ()
    """The codes of the fixes without which this one does not save `usd`."""
    owner: Owner = {}
    evidence: Basis = Basis.SIMULATED
    range: Range | None = None


class FixSummary(Struct, frozen=True, kw_only=True):
    fixes: tuple[Fix, ...]
    """Best first. The savings add up to `baseline_total` less `optimized_total`."""
    call_savings: tuple[pl.DataFrame, ...]
    """For each of `fixes`, what it saves on each call."""
    baseline_total: Decimal
    """The workloads that the fixes change as replayed, and the others as billed."""
    optimized_total: Decimal
    total_without_prompt_changes: Decimal
    lower_bound_total: Decimal
    """No choice of TTLs, breakpoints and pings costs less. Never above `total_without_prompt_changes`."""
    unproven: tuple[Fix, ...]
    """For workloads whose replay is inaccurate. They have no saving, and are outside the totals."""
    decisions: tuple[Fix, ...]
    """Outside the totals."""
    notices: tuple[str, ...]


class _Advice(Struct, frozen=True):
    """A fix or a decision, with the result of its workload."""

    source: ValidatedFix | Decision
    result: WorkloadResult
    workload_key: tuple[WorkloadId, int]


class Candidate(Struct, frozen=True):
    """A fix that is not yet ranked."""

    fix: Fix
    workload_key: tuple[WorkloadId, int]
    """It identifies the first workload of the fix, and sorts as `sort_results` does."""
    call_savings: pl.DataFrame


class _WorkloadSums(Struct, frozen=True):
    """What the totals and notices need of a `WorkloadResult`."""

    model: str
    cost_change: Decimal
    cost_change_without_prompt_changes: Decimal
    max_saving: Decimal
    has_calls: bool
    has_unexplained_error: bool
    confirmations: tuple[bool, ...]
    """Whether each replayed fix that saves money is confirmed."""
    depends_on_guessed_links: bool
    is_saving_best_effort: bool
    searched_call_count: int
    is_bound_estimated: bool


class PartitionAdvice(Struct, frozen=True):
    """The advice for one partition of a log."""

    fixes: list[Candidate]
    unproven: list[Candidate]
    decisions: list[Candidate]
    workloads: list[_WorkloadSums]

    def remove_call_savings(self) -> PartitionAdvice:
        """Return the advice with no row for any call, so that its size does not grow with the log."""
        fixes, unproven, decisions = (
            [replace(candidate, call_savings=_NO_SAVINGS) for candidate in candidates]
            for candidates in (self.fixes, self.unproven, self.decisions)
        )
        return PartitionAdvice(fixes, unproven, decisions, self.workloads)


class _FixBuilder:
    """Names and words the advice for one partition."""

    def __init__(
        self, results: Sequence[WorkloadResult], calls: RatedCalls, span: LogSpan | None, client_name: str
    ) -> None:
        self._results, self._client_name, self._owners = sort_results(results), client_name, get_owners(calls)
        self._projector = SavingProjector(calls.frame["time"], span)
        self._workload_ids: dict[str, list[WorkloadId]] = defaultdict(list)
        for result in self._results:
            self._workload_ids[result.workload.id.model].append(result.workload.id)
        self._wordings: dict[int, dict[str, Any]] = {}

    def build_candidates(
        self,
        get_sources: Callable[[WorkloadResult], Iterable[ValidatedFix | Decision]],
        group_ids: pl.Series | None = None,
    ) -> dict[int, list[Candidate]]:
        """Return the fixes of each group. With no `group_ids` the only group is 0, and has the savings of each call."""
        members_by_key: dict[object, list[_Advice]] = defaultdict(list)
        for index, result in enumerate(self._results):
            for source in get_sources(result):
                item = _Advice(source, result, (_get_sort_key(result.workload.id), index))
                members_by_key[_get_agent_setting_key(item) or len(members_by_key)].append(item)
        fixes = list(members_by_key.values())
        fix_calls = [
            FixCalls(
                [member.source.call_savings for member in members],
                [member.result.call_indexes for member in members],
                is_sporadic=members[0].result.workload.client in AGENTS,
            )
            for members in fixes
        ]
        candidates: dict[int, list[Candidate]] = defaultdict(list)
        for (index, group_id), sums in sum_savings(fix_calls, self._owners, self._projector, group_ids).items():
            savings = pl.concat(fix_calls[index].call_savings, how="diagonal") if group_ids is None else _NO_SAVINGS
            workload_key = fixes[index][min(sums.parts)].workload_key
            candidates[group_id].append(Candidate(self._build_fix(fixes[index], sums), workload_key, savings))
        return candidates

    def _build_fix(self, members: Sequence[_Advice], sums: SavingSums) -> Fix:
        """Return one fix for `members`, which are several where a setting or a habit covers several models."""
        main, present = members[max(sums.parts, key=sums.parts.__getitem__)], [members[part] for part in sums.parts]
        savings = [to_usd(saving) for saving, _ in sums.parts.values()]
        is_decision = isinstance(main.source, Decision)
        saving = sum((round(saving, 8) for saving in savings) if is_decision else savings, Decimal(0))
        has_range = any("low" in member.source.call_savings for member in present)
        owner = self._identify_owner(sums.label_sets)
        return Fix(
            usd=saving,
            workload=self._format_workload_name(present, owner, sums.label_sets),
            calls=sum(call_count for _, call_count in sums.parts.values()),
            monthly_usd=sums.monthly_usd if saving else None,
            owner=owner,
            range=Range(round(to_usd(sums.low), 8), round(to_usd(sums.high), 8)) if has_range else None,
            **self._wordings.get(id(main.source)) or self._wordings.setdefault(id(main.source), self._word_fix(main)),
        )

    def _word_fix(self, advice: _Advice) -> dict[str, Any]:
        """Return the fields of `Fix` that are the same for any group of calls."""
        source, result = advice.source, advice.result
        if isinstance(source, Decision):
            return {"fix": str(source.code), "changes_prompt": False, "summary": source.summary}
        summaries = (format_summary(action, result.workload.cache_model) for action in source.actions)
        recipes = [
            render_recipe(action, result.workload, result.policy, self._client_name) for action in source.actions
        ]
        notes = (recipe.note for recipe in recipes if recipe.note)
        return {
            "fix": source.code,
            "changes_prompt": source.changes_prompt,
            "summary": " ".join([source.summary or " ".join(summaries), *notes]),
            "lines": "\n\n".join(recipe.snippet for recipe in recipes if recipe.snippet),
            "confirmed": source.is_confirmed,
            "requires": source.requires,
            "evidence": source.basis,
        }

    def _identify_owner(self, label_sets: Sequence[LabelSetSums]) -> Owner:
        """Return the owner of most of the saving or, if no call saves money, of most of the calls."""
        is_weighted, weights = any(sums.positive_saving for sums in label_sets), defaultdict[int, float](float)
        for sums in label_sets:
            weights[sums.label_set_id] += sums.positive_saving if is_weighted else sums.call_count
        return self._owners.identify_weighted_owner(weights)

    def _format_workload_name(
        self, members: Sequence[_Advice], owner: Owner, label_sets: Sequence[LabelSetSums]
    ) -> str:
        """Return the model or the agent, and then the owner or whatever else distinguishes the workload."""
        workload = members[0].result.workload
        model, prefix_id = workload.id.model, workload.id.prefix_id
        if workload.client in AGENTS:
            is_sub_agent = all(member.result.workload.id.prefix_id == SUB_AGENTS_PREFIX_ID for member in members)
            name = f"{workload.client} sub-agents" if is_sub_agent else workload.client
            owner = {label: value for label, value in owner.items() if label != "client"}
            return f"{name}, {format_owner(owner)}" if owner else name
        owners = [owner] if owner else self._list_owners(label_sets)
        if owners and all(owners):
            return f"{model}, {' and '.join(map(format_owner, owners))}"
        siblings = self._workload_ids[model]
        if len(siblings) == 1:
            return model
        if is_size_id(prefix_id):
            return f"{model}, prefix of {prefix_id}"
        return f"{model}, workload {siblings.index(workload.id) + 1}"

    def _list_owners(self, label_sets: Sequence[LabelSetSums]) -> list[Owner]:
        """Return the first label of each owner whose calls save money, most first, unless they are too many."""
        parts: dict[object, list[LabelSetSums]] = defaultdict(list)
        for sums in sorted(label_sets):
            parts[self._owners.get_split_key(sums.label_set_id)].append(sums)
        savings = {key: saving for key, part in parts.items() if (saving := sum(sums.saving for sums in part)) > 0}
        keys = sorted(savings, key=lambda key: -savings[key]) if len(savings) <= _MAX_OWNERS_IN_NAME else []
        return [dict(list(self._identify_owner(parts[key]).items())[:1]) for key in keys]


def list_advice(
    results: Sequence[WorkloadResult], calls: RatedCalls, span: LogSpan | None, client_name: str = ""
) -> PartitionAdvice:
    """Return the advice in `results`, which are of the partition `calls` of a log with `span`."""
    builder = _FixBuilder(results, calls, span, client_name)
    fixes, unproven, decisions = (
        builder.build_candidates(attrgetter(name)).get(0, [])
        for name in ("priced_fixes", "unproven_fixes", "decisions")
    )
    return PartitionAdvice(fixes, unproven, decisions, list(map(_sum_workload, results)))


def list_group_fixes(
    results: Sequence[WorkloadResult], calls: RatedCalls, span: LogSpan | None, client_name: str, group_ids: pl.Series
) -> dict[int, list[Candidate]]:
    """Return, for each value of `group_ids`, which is by call, the fixes that `list_advice` gives for its calls."""
    return _FixBuilder(results, calls, span, client_name).build_candidates(attrgetter("priced_fixes"), group_ids)


def select_best_fix(candidates: Iterable[Candidate]) -> Fix | None:
    """Return the first of the ranked `candidates` that saves money or has a range."""
    return next((item.fix for item in _rank_candidates(candidates) if (item.fix.usd or 0) > 0 or item.fix.range), None)


def merge_advice(parts: Sequence[PartitionAdvice], current_total: Decimal, call_count: int) -> FixSummary:
    """Return the fixes in `parts`, ranked. `current_total` is the cost of their calls with nothing changed."""
    ranked, unproven, decisions = (
        _rank_candidates(candidate for part in parts for candidate in getattr(part, name))
        for name in ("fixes", "unproven", "decisions")
    )
    fixes, workloads = tuple(map(attrgetter("fix"), ranked)), [sums for part in parts for sums in part.workloads]
    optimized_total = current_total + sum(sums.cost_change for sums in workloads)
    same_prompt_total = max(
        optimized_total, current_total + sum(sums.cost_change_without_prompt_changes for sums in workloads)
    )
    return FixSummary(
        fixes=fixes,
        call_savings=tuple(map(attrgetter("call_savings"), ranked)),
        baseline_total=optimized_total + sum(fix.usd or 0 for fix in fixes),
        optimized_total=optimized_total,
        total_without_prompt_changes=same_prompt_total,
        lower_bound_total=current_total - sum(sums.max_saving for sums in workloads),
        unproven=tuple(replace(item.fix, usd=None, monthly_usd=None, confirmed=False) for item in unproven),
        decisions=tuple(map(attrgetter("fix"), decisions)),
        notices=tuple(_build_notices(workloads, bool(fixes), call_count)),
    )


def sort_results(results: Iterable[WorkloadResult]) -> list[WorkloadResult]:
    """Return `results` by model, provider and API. The workloads of each keep their order, which decides matching."""
    return sorted(results, key=lambda result: _get_sort_key(result.workload.id))


def _get_sort_key(workload_id: WorkloadId) -> WorkloadId:
    return replace(workload_id, prefix_id="")


def _rank_candidates(unranked: Iterable[Candidate]) -> list[Candidate]:
    """Return the best from now on first, each after those that it requires."""
    candidates = sorted(
        unranked, key=lambda item: (-(item.fix.monthly_usd or 0), -(item.fix.usd or 0), item.workload_key)
    )
    ranked: dict[int, Candidate] = {}
    indexes_by_workload: dict[tuple[WorkloadId, int], list[int]] = defaultdict(list)
    for index, candidate in enumerate(candidates):
        indexes_by_workload[candidate.workload_key].append(index)

    def add_candidate(index: int, dependents: frozenset[int]) -> None:
        candidate = candidates[index]
        for other_index in indexes_by_workload[candidate.workload_key]:
            if candidates[other_index].fix.fix in candidate.fix.requires and other_index not in dependents:
                add_candidate(other_index, dependents | {index})
        ranked.setdefault(index, candidate)

    for index in range(len(candidates)):
        add_candidate(index, frozenset())
    return list(ranked.values())


def _sum_workload(result: WorkloadResult) -> _WorkloadSums:
    is_changed = result.policy != AS_SENT
    return _WorkloadSums(
        model=result.workload.id.model,
        cost_change=result.cost_change,
        cost_change_without_prompt_changes=result.cost_change_without_prompt_changes,
        max_saving=result.max_saving,
        has_calls=not result.call_indexes.is_empty(),
        has_unexplained_error=result.has_unexplained_error,
        confirmations=tuple(fix.is_confirmed for fix in result.fixes if is_changed and fix.saving > 0),
        depends_on_guessed_links=is_changed and result.has_guessed_links,
        is_saving_best_effort=bool(result.priced_fixes) and result.workload.cache_model.is_best_effort,
        searched_call_count=result.searched_call_count,
        is_bound_estimated=result.is_bound_estimated,
    )


def _get_agent_setting_key(advice: _Advice) -> tuple[str, ...] | None:
    """Return what identifies the setting or habit of an agent, which is the same for all its models."""
    workload, source = advice.result.workload, advice.source
    if workload.client not in AGENTS or source.code in (DecisionCode.CHEAPER_MODEL, DecisionCode.OFF_PEAK):
        return None
    if isinstance(source, ValidatedFix) and not source.summary:
        return workload.id.prefix_id, str(source.actions[0].policy)
    return workload.client, source.code


def _build_notices(workloads: Sequence[_WorkloadSums], has_fixes: bool, call_count: int) -> Iterator[str]:
    workloads = [sums for sums in workloads if sums.has_calls]
    if models := _format_models(sums for sums in workloads if sums.has_unexplained_error):
        yield f"The replay reproduces the logged cache reads of {models} poorly, so no saving is claimed for them."
    fix_counts = Counter(is_confirmed for sums in workloads for is_confirmed in sums.confirmations)
    if fix_counts[False]:
        subject = f"{fix_counts[False]} of the fixes" if fix_counts.total() > 1 else "the replayed fix"
        yield f"The log is too short to confirm that {subject} will also save money on later traffic."
    elif not has_fixes and call_count < MIN_CALLS_FOR_HOLDOUT:
        yield f"With {format_count(call_count, 'call')}, the log is too short for a reliable search."
    if any(sums.depends_on_guessed_links for sums in workloads):
        yield GUESSED_LINKS_NOTICE
    if models := _format_models(sums for sums in workloads if sums.is_saving_best_effort):
        yield f"Caching is best effort for {models}, so the saving there is an upper bound."
    if sample_size := sum(sums.searched_call_count for sums in workloads):
        notice = f"Large workloads were searched on a sample of {sample_size:,} calls. Each saving is of all the calls"
        is_estimated = any(sums.is_bound_estimated for sums in workloads)
        yield f"{notice}, but the lower bound is estimated from the sample." if is_estimated else f"{notice}."


def _format_models(workloads: Iterable[_WorkloadSums]) -> str:
    return ", ".join(sorted({sums.model for sums in workloads}))
