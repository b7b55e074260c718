"""The report's findings, each of which opens to its calls and links to its fixes."""

from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

from msgspec.structs import replace

from cachebill.api.charts.chart_data import ChartData
from cachebill.api.charts.finding_details import FindingDetail, MissedCall
from cachebill.api.report import Report
from cachebill.core.formatting import format_count, format_duration, format_timestamp
from cachebill.diagnose.findings import Finding
from cachebill.diagnose.wording import OPTIMIZE_HINTS
from cachebill.render import explain
from cachebill.render.document import Cell, Table, UsdRange
from cachebill.render.html.shapes import CollapsibleTable, Element, Reference
from cachebill.render.optimize import format_saving


def build_miss_section(report: Report, chart_data: ChartData) -> Iterator[Element]:
    misses = [finding for finding in report.findings if finding.waste]
    if not misses:
        yield explain.format_no_misses(report.calls.total, report.notices)
    else:
        is_priced = any(explain.get_cost_cell(finding) is not None for finding in misses)
        cost = f"cost {explain.format_cost_range(misses)}" if is_priced else "have an unknown cost"
        total = format_count(report.calls.total, "call")
        yield f"{chart_data.missed_call_count:,} of {total} had a cache miss. The misses {cost}."
    for number, (finding, detail) in enumerate(zip(misses, chart_data.finding_details, strict=False), 1):
        yield from _build_finding(number, finding, detail, report)
    if omitted := misses[len(chart_data.finding_details) :]:
        yield f"... and {format_count(len(omitted), 'smaller finding')}: {explain.format_cost_range(omitted)} in all."
    yield from explain.build_other_cost_parts(report.findings, "log")


def get_fix_anchor(fix_index: int) -> str:
    return f"fix-{fix_index + 1}"


def _build_finding(number: int, finding: Finding, detail: FindingDetail, report: Report) -> Iterator[Element]:
    advice = finding.fix
    for hint in OPTIMIZE_HINTS:  # The page has the result of that command.
        advice = advice.replace(hint, "").strip()
    yield from explain.build_finding_parts(number, replace(finding, fix=advice), lists_examples=False)
    for index in detail.fix_indexes:
        fix = report.fixes[index]
        yield Reference(f"Fix {index + 1}, {fix.fix}", get_fix_anchor(index), f"{format_saving(fix)} ({fix.workload}).")
    if not detail.fix_indexes:
        yield "No fix under “What to change” is proven to save money on these calls."
    call_count = len(detail.calls)
    summary = f"most expensive of its {finding.calls:,} calls" if call_count < finding.calls else "calls"
    yield CollapsibleTable(
        "The call" if finding.calls == 1 else f"The {call_count} {summary}", _build_call_table(detail.calls)
    )


def _build_call_table(calls: Sequence[MissedCall]) -> Table:
    """Return a row for each call, without the columns that are empty. A file's name stands for its path if unique."""
    paths = {call.location.file for call in calls}
    names = {path: PureWindowsPath(path).name for path in paths}
    has_unique_names = len(set(names.values())) == len(paths)
    columns: dict[str, list[Cell]] = {
        "Call": [
            str(replace(call.location, file=names[call.location.file]) if has_unique_names else call.location)
            for call in calls
        ],
        "Waste": [UsdRange(call.cost, call.max_cost) if call.max_cost else call.cost for call in calls],
        "Missed tokens": [call.missed_tokens or None for call in calls],
        "Input": [call.tokens.prompt if call.tokens else None for call in calls],
        "Idle": [format_duration(call.idle_seconds) if call.idle_seconds else None for call in calls],
        "Time": [format_timestamp(call.time) if call.time else None for call in calls],
        "Session": [call.session or None for call in calls],
    }
    columns = {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}
    return Table(list(columns), list(zip(*columns.values(), strict=True)))
