"""The report as a self-contained HTML page."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cachebill.api.charts.chart_data import ChartData
from cachebill.api.charts.conversations import Conversation
from cachebill.api.dataset import API_EQUIVALENT_NOTICE
from cachebill.api.report import Report
from cachebill.core.formatting import format_count, format_percent, format_timestamp, format_usd
from cachebill.render.bill import build_cost_table, list_notes
from cachebill.render.document import Bullets, Code, Heading, Table, truncate_lines
from cachebill.render.groups import build_bill_table
from cachebill.render.html import charts
from cachebill.render.html.findings import build_miss_section, get_fix_anchor
from cachebill.render.html.page import render_template
from cachebill.render.html.shapes import Anchor, CollapsibleTable, Element
from cachebill.render.models import build_rate_table
from cachebill.render.optimize import format_fix_line, format_fix_summary, format_lower_bound, format_saving
from cachebill.render.report import (
    build_agent_tables,
    build_report_groups_table,
    format_report_headline,
    format_waste_fraction,
    list_regressions,
)
from cachebill.render.simulate import format_accuracy

_MAX_ROWS = 50
_MAX_FIXES = 12
_MAX_REGRESSIONS = 5
_MAX_GAPS = 8


class MetricCard(Struct, frozen=True):
    series: str
    name: str
    value: str
    note: str


class FirstAction(Struct, frozen=True):
    summary: str
    worth: str
    anchor_id: str


def render_report_page(report: Report, chart_data: ChartData) -> str:
    group_names = [name.removeprefix("tag:") for group in chart_data.groups[:1] for name in group.key]
    sections = {
        ("groups", f"Cost by {', '.join(group_names) or 'agent and project'}"): _build_group_section(
            report, chart_data
        ),
        ("money", "Where the money went"): _build_cost_section(report, chart_data),
        ("time", f"Cost by {chart_data.period_unit}"): _build_period_section(report, chart_data),
        ("fixes", "What to change"): _build_fix_section(report, chart_data),
        ("misses", "Cache misses"): build_miss_section(report, chart_data),
        ("gaps", "Gaps between calls"): _build_gap_section(chart_data),
        ("conversations", "The most expensive conversations"): _build_conversation_section(chart_data.conversations),
        ("prompt", "Where the prefix diverges"): _build_prompt_section(chart_data),
        ("basis", "Rates and assumptions"): _build_assumption_section(report, chart_data),
    }
    headline = format_report_headline(replace(report, demo=False))  # The demo has a badge instead.
    nonempty_sections = [(*name, elements) for name, section in sections.items() if (elements := list(section))]
    # Whoever owns the budget must not take a subscriber's figures for money that was paid.
    warnings = [notice for notice in report.notices if notice == API_EQUIVALENT_NOTICE]
    header = {
        "demo": report.demo,
        "headline": headline,
        "gaps": truncate_lines(report.gaps, _MAX_GAPS),
        "first_action": _find_first_action(report),
        "warnings": warnings,
        "metric_cards": list(_build_metric_cards(report)),
    }
    return render_template("report.html", sections=nonempty_sections, **header)


def _find_first_action(report: Report) -> FirstAction | None:
    """Return the best fix that still saves money on the latest calls."""
    for index, fix in enumerate(report.fixes[:_MAX_FIXES]):
        if fix.monthly_usd is not None and fix.monthly_usd > 0:
            worth = f"saves about {format_usd(fix.monthly_usd)} a month"
        elif fix.monthly_usd is None and ((fix.usd or 0) > 0 or fix.range):
            worth = f"{format_saving(fix)} over the period of this log"
        else:
            continue
        return FirstAction(format_fix_summary(fix), f"For {fix.workload}, it {worth}.", get_fix_anchor(index))
    return None


def _build_metric_cards(report: Report) -> Iterator[MetricCard]:
    if not report.calls.priced:
        return
    total, saved, calls = report.cost.total, report.saved, format_count(report.calls.priced, "call")
    yield MetricCard("total", "The bill", format_usd(total), calls if report.complete else f"{calls}, incomplete")
    series, name = ("miss", "Caching lost") if saved < 0 else ("saving", "Caching saved")
    yield MetricCard(
        series,
        name,
        format_usd(abs(saved)),
        f"{format_percent(abs(saved), report.without_caching)} of the price without it",
    )
    if proxy := report.proxy:
        series, name = ("miss", "The proxy lost") if proxy.saved < 0 else ("saving", "The proxy saved")
        yield MetricCard(series, name, format_usd(abs(proxy.saved)), f"of {format_usd(proxy.as_sent_total)} as sent")
    yield MetricCard("miss", "Cache misses cost", format_usd(report.waste), format_waste_fraction(report))
    if saving := report.baseline_total - report.optimized_total:
        fix_count = format_count(sum(bool(fix.usd) for fix in report.fixes), "change")
        yield MetricCard("saving", "Fixes would save", format_usd(saving), f"with {fix_count}")


def _build_group_section(report: Report, chart_data: ChartData) -> Iterator[Element]:
    if chart_data.groups:
        yield build_report_groups_table(replace(report, groups=chart_data.groups), _MAX_ROWS)
    elif report.agents:
        yield from build_agent_tables(report, _MAX_ROWS)


def _build_cost_section(report: Report, chart_data: ChartData) -> Iterator[Element]:
    if chart_data.waterfall:
        yield charts.build_waterfall_chart(chart_data.waterfall)
    if report.fixes and report.calls.priced and report.baseline_total != report.cost.total:
        yield (
            "Fixes are priced by replaying the calls in a simulated cache. With nothing changed, that replay costs "
            f"{format_usd(report.baseline_total)} where the bill is {format_usd(report.cost.total)}. "
            "The difference is the replay error, which no fix is credited with."
        )
    if report.tokens.prompt:
        yield build_cost_table(report)
        yield build_bill_table(report.models, max_rows=_MAX_ROWS)


def _build_period_section(report: Report, chart_data: ChartData) -> Iterator[Element]:
    if any(group.tokens.prompt for group in chart_data.periods):
        yield Bullets(list(list_regressions(report, _MAX_REGRESSIONS)))
        cost, hit_rate = charts.build_period_plots(chart_data.period_unit, chart_data.periods)
        yield from (cost, hit_rate) if any(group.cost.total for group in chart_data.periods) else (hit_rate,)
        yield CollapsibleTable("The same as a table", build_bill_table(chart_data.periods))


def _build_fix_section(report: Report, chart_data: ChartData) -> Iterator[Element]:
    if not (report.fixes or report.decisions):
        yield "A replay proves no fix that would save money here." if report.waste else "Nothing here is worth fixing."
        return
    basis = "Each saving is measured by a replay of the log, or is the cost of the misses that the fix removes."
    yield f"{basis} {format_accuracy(chart_data.accuracy)}"
    linked_indexes = {index for detail in chart_data.finding_details for index in detail.fix_indexes}
    listed = {index: fix for index, fix in enumerate(report.fixes) if index < _MAX_FIXES or index in linked_indexes}
    for index, fix in listed.items():
        yield Anchor(f"{index + 1}. {fix.fix}: {format_saving(fix)}", get_fix_anchor(index))
        yield f"{format_fix_summary(fix)} For {fix.workload} ({format_count(fix.calls, 'call')})."
        if fix.lines:
            yield Code(fix.lines)
    if omitted_count := len(report.fixes) - len(listed):
        yield f"... and {omitted_count:,} more; `cachebill optimize` lists them."
    if report.decisions:
        yield Heading("Other savings, not in the total")
        yield from map(format_fix_line, report.decisions)
    if report.cost.total > report.lower_bound_total:
        yield format_lower_bound(report)
    if any(fix.changes_prompt for fix in report.fixes):
        yield (
            "Without changing what the model sees, the lowest bill "
            f"is {format_usd(report.total_without_prompt_changes)}."
        )


def _build_gap_section(chart_data: ChartData) -> Iterator[Element]:
    if chart_data.gaps:
        yield "A gap is the time since the previous call in the conversation, or since the prefix was last used."
        yield charts.build_gap_chart(chart_data.gaps)


def _build_conversation_section(conversations: Sequence[Conversation]) -> Iterator[Element]:
    for rank, conversation in enumerate(conversations, 1):
        bill, labels = conversation.bill, conversation.labels
        name = " / ".join(filter(None, (labels.session, labels.thread))) or "Unnamed"
        yield Heading(f"{rank}. {name}: {format_usd(bill.cost.total) if bill.calls.priced else 'price unknown'}")
        start = f", from {format_timestamp(conversation.start_time)}" if conversation.start_time else ""
        tags = f" ({', '.join(map('='.join, labels.tags))})" if labels.tags else ""
        causes = ", ".join(
            f"{cause} on {format_count(calls, 'call')}" for cause, calls in conversation.call_counts_by_cause.items()
        )
        miss_summary = f"Cache misses cost {format_usd(conversation.waste)}" if bill.calls.priced else "Cache misses"
        calls = f"{format_count(bill.calls.total, 'call')} to {', '.join(conversation.models)}{start}{tags}."
        missed = f"{miss_summary}: {causes}." if causes else "No cache misses."
        yield f"{calls} {missed} The usage is simulated." if conversation.is_simulated else f"{calls} {missed}"
        yield charts.build_conversation_plot(conversation)


def _build_prompt_section(chart_data: ChartData) -> Iterator[Element]:
    if any(prompt_map.divergences for prompt_map in chart_data.prompt_maps):
        yield "The most expensive call of each finding, in token order. Nothing after a divergence is a cache hit."
    elif chart_data.prompt_maps:
        yield "No prompt diverged from an earlier one. This is the largest, in token order."
    if not chart_data.has_bodies:
        yield "These logs have no request bodies, so the prompts are unknown. `cachebill.record` logs them."
    yield from map(charts.build_prompt_chart, chart_data.prompt_maps)


def _build_assumption_section(report: Report, chart_data: ChartData) -> Iterator[Element]:
    yield Bullets(list_notes(report, _MAX_ROWS))
    yield (
        "A billed figure comes from the log's own counts. An inferred one rests on usage alone, without the prompts. "
        "A simulated one comes from a replay under the provider's cache rules."
    )
    if chart_data.applied_rates:
        rows = [
            (
                f"{applied.model} ({', '.join(applied.conditions)}): {format_count(applied.call_count, 'call')}",
                applied.rates,
            )
            for applied in chart_data.applied_rates
        ]
        yield from _truncate_table(build_rate_table("Dollars per million tokens", rows), "rate")
    if report.problems:
        yield Heading("Skipped rows and other problems")
        problems = [(problem.file, problem.line or None, problem.message) for problem in report.problems]
        yield from _truncate_table(Table(("File", "Line", "Problem"), problems), "problem")


def _truncate_table(table: Table, noun: str) -> Iterator[Element]:
    yield Table(table.header, table.rows[:_MAX_ROWS])
    if rest := table.rows[_MAX_ROWS:]:
        yield f"... and {format_count(len(rest), f'more {noun}')}."
