"""The report, on one screen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import PureWindowsPath

from msgspec.structs import replace

from cachebill.api.advice import Fix
from cachebill.api.demo import DEMO_NOTICE
from cachebill.api.report import Report, ReportGroup
from cachebill.billing.bill import ZERO
from cachebill.billing.proxy_saving import format_proxy_saving
from cachebill.core.call import AGENTS
from cachebill.core.formatting import format_count, format_percent, format_usd
from cachebill.diagnose.causes import Basis, Cause
from cachebill.diagnose.classifier import AGGREGATE_ROW_NOTICE
from cachebill.diagnose.findings import Finding
from cachebill.diagnose.owners import format_owner
from cachebill.diagnose.regressions import Regression
from cachebill.render.bill import build_cost_table, format_headline, list_gaps, list_notes
from cachebill.render.document import Bullets, Cell, Code, NextStep, Part, Table, UsdRange, build_notes
from cachebill.render.explain import UNKNOWN_MISSES, format_cost_range, get_cost_cell
from cachebill.render.groups import WASTE_COLUMNS, Columns, build_bill_table, build_table, format_hit_rate
from cachebill.render.optimize import format_fix_line, format_lower_bound, is_comparable_with_lower_bound

_MAX_GROUPS = 5
_MAX_AGENT_GROUPS = 3
_MAX_CAUSES = 4
_MAX_REGRESSIONS = 2
_MAX_CHANGED_LABELS = 3
_SURCHARGE_NAMES = {Cause.PRICE_CLIFF: "Long-context rates", Cause.PEAK_HOURS: "Peak-hour rates"}
_MAX_FIXES = 3


def build_document(result: Report, show_code: bool = False) -> Iterator[Part]:
    """Yield the report. With `show_code`, each listed fix is followed by its code or settings."""
    yield format_report_headline(result)
    if result.proxy:
        yield format_proxy_saving(result.proxy)
    yield from list_gaps(result)
    if result.groups:
        yield build_report_groups_table(result)
    elif result.agents:
        yield from build_agent_tables(result, _MAX_AGENT_GROUPS)
        yield build_bill_table(result.models, max_rows=_MAX_AGENT_GROUPS)
    elif result.tokens.prompt:
        yield build_cost_table(result)
        yield build_bill_table(result.models, max_rows=_MAX_GROUPS)
    yield from _build_miss_parts(result)
    if result.regressions:
        yield " ".join(list_regressions(result, _MAX_REGRESSIONS))
    yield from _build_fix_parts(result, show_code)
    has_lower_bound = any(fix.usd for fix in result.fixes) and is_comparable_with_lower_bound(result)
    notes = [note for note in list_notes(result) if note != DEMO_NOTICE]  # The headline says it.
    yield from build_notes([format_lower_bound(result), *notes] if has_lower_bound else notes)
    if result.demo:
        yield NextStep("Next: `cachebill explain --demo` for the evidence, or `cachebill report YOUR_LOGS`.")
    elif result.fixes or any(finding.waste for finding in result.findings):
        yield NextStep("Next: `cachebill explain` gives the evidence, and `cachebill optimize` the lines to change.")


def build_report_groups_table(result: Report, max_rows: int | None = None) -> Table:
    columns: Columns[ReportGroup] = {
        **WASTE_COLUMNS,
        "Best fix": lambda group: group.best_fix.fix if group.best_fix else "",
        "Saves": lambda group: _get_saving_cell(group.best_fix) if group.best_fix else None,
    }
    total_cells = result.calls.total, format_hit_rate(result), result.cost.total, result.waste, "", "", ""
    return build_table(result.groups, columns, max_rows, total_cells)


def _get_saving_cell(fix: Fix) -> Cell:
    return UsdRange(None, fix.range.high) if fix.range and not fix.usd else fix.usd


def build_agent_tables(result: Report, max_rows: int) -> Iterator[Table]:
    """Yield the table of all coding agents and, if the logs name any, that of `max_rows` of their projects."""
    yield build_table([replace(group, key={"agent": group.key["client"]}) for group in result.agents], WASTE_COLUMNS)
    names = [PureWindowsPath(group.key["project"]).name for group in result.projects]
    if any(names):
        projects = [
            replace(group, key={"project": name}) if name and names.count(name) == 1 else group
            for group, name in zip(result.projects, names, strict=True)
        ]
        yield build_table(projects, WASTE_COLUMNS, max_rows)


def list_regressions(result: Report, max_count: int) -> Iterator[str]:
    yield from map(_format_regression, result.regressions[:max_count])
    if omitted := result.regressions[max_count:]:
        yield f"--format json lists {format_count(len(omitted), 'more regression')}."


def _format_regression(regression: Regression) -> str:
    owner = {
        name: value
        for name, value in regression.owner.items()
        if not {f"{name}={value}", f"{name} {value}"} & set(regression.changed)
    }
    if regression.client in AGENTS:
        owner = {"client": regression.client} | owner
    workload = f"{format_owner(owner)} ({regression.model})" if owner else regression.model
    changed = f", with {' and '.join(regression.changed[:_MAX_CHANGED_LABELS])}" if regression.changed else ""
    rates = f"{format_percent(regression.hit_rate_before)} to {format_percent(regression.hit_rate_after)}"
    ended = f" until {regression.ended}" if regression.ended else ""
    cost = f", which cost {format_usd(regression.usd)} ({regression.cause})" if regression.usd else ""
    return (
        f"Caching got worse for {workload} on {regression.day}{changed}: the hit rate fell from {rates}{ended}{cost}."
    )


def format_waste_fraction(result: Report) -> str:
    """Return the waste as a fraction of the bill, unless it is simulated: the bill excludes calls with no usage."""
    bases = {finding.basis for finding in result.findings if finding.waste and finding.usd}
    if Basis.SIMULATED in bases:
        return "partly simulated" if len(bases) > 1 else "simulated"
    bound = "at least " if any(finding.max_usd for finding in result.findings) else ""
    return f"{bound}{format_percent(result.waste, result.cost.total)} of the bill"


def format_report_headline(result: Report) -> str:
    if result.baseline_total and not result.tokens.prompt:
        calls = format_count(result.calls.unpriced, "request")
        return f"No usage is logged. In a replay, the input of {calls} would cost {format_usd(result.baseline_total)}."
    return f"Demo, on synthetic traffic: {format_headline(result)}" if result.demo else format_headline(result)


def _build_fix_parts(result: Report, show_code: bool) -> Iterator[Part]:
    fixes = [fix for fix in result.fixes if fix.usd]
    if fixes:
        opening = "One fix takes" if len(fixes) == 1 else f"{len(fixes)} fixes take"
        totals = f"from {format_usd(result.baseline_total)} to {format_usd(result.optimized_total)}"
        yield f"{opening} the bill {totals}.{f' The best {_MAX_FIXES}:' if len(fixes) > _MAX_FIXES else ''}"
        yield from _list_fixes(fixes[:_MAX_FIXES], show_code)
    max_saving = max((fix.usd or ZERO for fix in fixes), default=ZERO)
    uncertain = [fix for fix in result.fixes if not fix.usd] + list(result.decisions)
    if larger := [fix for fix in uncertain if fix.range and fix.range.high > max_saving][:_MAX_FIXES]:
        yield "Not in that total, and possibly larger:" if fixes else "Possible savings, which the log cannot prove:"
        yield from _list_fixes(larger, show_code)
    elif result.waste and not fixes:
        yield "A replay proves no fix that would save money here."


def _list_fixes(fixes: Sequence[Fix], show_code: bool) -> Iterator[Part]:
    if not show_code:
        yield Bullets(list(map(format_fix_line, fixes)))
        return
    for fix in fixes:
        yield Bullets([format_fix_line(fix)])
        if fix.lines:
            yield Code(fix.lines)


def _build_miss_parts(result: Report) -> Iterator[Part]:
    misses = [finding for finding in result.findings if finding.waste]
    other_costs = [_format_other_cost(finding) for finding in result.findings if not finding.waste]
    if not misses:
        headline = UNKNOWN_MISSES if AGGREGATE_ROW_NOTICE in result.notices else "No cache misses."
    elif all(get_cost_cell(finding) is None for finding in misses):
        headline = "Some calls missed the cache, at unknown rates."
    else:
        fraction = f", {format_waste_fraction(result)}" if result.waste > 0 else ""
        headline = f"Cache misses cost {format_cost_range(misses)}{fraction}."
    yield " ".join([headline, *other_costs])
    if misses:
        yield _build_cause_table(misses)


def _format_other_cost(finding: Finding) -> str:
    if finding.cause is not Cause.COLD_START:
        return f"{_SURCHARGE_NAMES[finding.cause]} ({finding.cause}) added {format_usd(finding.usd)}."
    if finding.calls == 1:
        return "1 call was a cold start, which is unavoidable."
    return f"{finding.calls:,} calls were cold starts, which are unavoidable."


def _build_cause_table(misses: Sequence[Finding]) -> Table:
    """Return a row for each cause and owner, without the columns that are empty."""
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in misses:
        groups[finding.cause, format_owner(finding.owner)].append(finding)
    ranked = sorted(groups.values(), key=lambda findings: -sum(finding.max_usd or finding.usd for finding in findings))
    listed = ranked if len(ranked) <= _MAX_CAUSES + 1 else ranked[:_MAX_CAUSES]
    rows = list(map(_build_cause_row, listed))
    if omitted := ranked[len(listed) :]:
        rows.append((f"... and {len(omitted)} more", "", "", _get_cost_cell(list(chain(*omitted))), "", ""))
    header = "Cause", "Owner", "Calls", "Cost", "Where", "Basis"
    indexes = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    select_cells = itemgetter(*indexes)
    return Table(select_cells(header), list(map(select_cells, rows)))


def _build_cause_row(findings: Sequence[Finding]) -> tuple[Cell, ...]:
    paths = list(dict.fromkeys(finding.where for finding in findings if finding.where))
    where = f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else "".join(paths)
    bases = ", ".join(sorted({finding.basis for finding in findings}))
    call_count = sum(finding.calls for finding in findings)
    return findings[0].cause, format_owner(findings[0].owner), call_count, _get_cost_cell(findings), where, bases


def _get_cost_cell(findings: Sequence[Finding]) -> Cell:
    if any(finding.max_usd for finding in findings):
        low = sum((finding.usd for finding in findings), ZERO)
        return UsdRange(low, sum((finding.max_usd or finding.usd for finding in findings), ZERO))
    return (
        None
        if all(get_cost_cell(finding) is None for finding in findings)
        else sum((finding.usd for finding in findings), ZERO)
    )
