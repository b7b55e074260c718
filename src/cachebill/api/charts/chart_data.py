"""The figures behind the report's charts. Their size does not grow with the log."""

import polars as pl
from msgspec import Struct

from cachebill.api.analysis import Analysis, PartitionedAnalysis
from cachebill.api.bill import Group, build_groups
from cachebill.api.charts.conversations import Conversation, find_most_expensive_conversations
from cachebill.api.charts.finding_details import FindingDetail, build_finding_details, count_missed_calls
from cachebill.api.charts.gaps import GapBin, build_gap_histogram
from cachebill.api.charts.prompt_maps import PromptMap, build_prompt_maps
from cachebill.api.charts.waterfall import WaterfallStep, build_waterfall
from cachebill.api.models import Rates, get_display_rates
from cachebill.api.report import Report, ReportGroup, build_report_groups
from cachebill.billing.bill import Period
from cachebill.billing.ledger import Ledger
from cachebill.diagnose.owners import get_owners
from cachebill.rates.card import RateCard
from cachebill.replay.accuracy import Accuracy

_MAX_DAYS = 400


class AppliedRates(Struct, frozen=True):
    """Rates that some of the calls paid."""

    model: str
    conditions: tuple[str, ...]
    """The provider, and whatever else selected these rates."""
    call_count: int
    rates: Rates


class ChartData(Struct, frozen=True, kw_only=True):
    groups: tuple[ReportGroup, ...]
    """The report's own, or else those of the label that best names a team or project."""
    finding_details: list[FindingDetail]
    missed_call_count: int
    waterfall: list[WaterfallStep]
    period_unit: str
    """The length of each of `periods`: hour, day or month."""
    periods: list[Group]
    gaps: list[GapBin]
    conversations: list[Conversation]
    prompt_maps: list[PromptMap]
    has_bodies: bool
    accuracy: Accuracy
    applied_rates: list[AppliedRates]
    """The most used first."""


def build_chart_data(report: Report, analysis: Analysis) -> ChartData:
    """Return everything that the HTML page shows beyond `report`."""
    ledger, period_unit = analysis.build_current_ledger(), _select_period_unit(report.period)
    partitioned = PartitionedAnalysis.from_analysis(analysis)
    return ChartData(
        groups=report.groups or (() if report.agents else _build_owner_groups(analysis)),
        finding_details=build_finding_details(analysis),
        missed_call_count=count_missed_calls(analysis),
        waterfall=build_waterfall(report),
        period_unit=period_unit,
        periods=[group for group in build_groups(partitioned.dataset, (period_unit,)) if group.key[period_unit]],
        gaps=build_gap_histogram(analysis),
        conversations=find_most_expensive_conversations(analysis, ledger),
        prompt_maps=build_prompt_maps(analysis, ledger),
        has_bodies=any(not prompt.is_trace for prompt in analysis.calls.prompts),
        accuracy=analysis.accuracy,
        applied_rates=_list_applied_rates(ledger),
    )


def _build_owner_groups(analysis: Analysis) -> tuple[ReportGroup, ...]:
    has_projects = any(labels.project for labels in analysis.calls.labels)
    tag_names = [f"tag:{name}" for name in get_owners(analysis.calls).names[:1]]
    return build_report_groups(PartitionedAnalysis.from_analysis(analysis), tag_names or ["project"] * has_projects, "")


def _select_period_unit(period: Period | None) -> str:
    day_count = (period.last - period.first).days if period else 0
    return "month" if day_count > _MAX_DAYS else "day" if day_count else "hour"


def _list_applied_rates(ledger: Ledger) -> list[AppliedRates]:
    calls, applied_rates = ledger.calls, []
    counts = ledger.rows.group_by("endpoint_id", "rate_card_id", "rate_period_id", maintain_order=True).agg(pl.len())
    for endpoint_id, card_id, period_id, call_count in counts.sort("len", descending=True, maintain_order=True).rows():
        endpoint, card = calls.endpoints[endpoint_id], calls.rate_cards[card_id]
        if isinstance(card, RateCard):
            surcharges = {"fast": endpoint.fast, "long context": card.is_long_context, "peak hours": card.off_peak}
            conditions = filter(
                None, (card.provider, endpoint.tier, endpoint.region, *filter(surcharges.get, surcharges))
            )
            rates = get_display_rates(card, calls.cache_rules[period_id])
            applied_rates.append(AppliedRates(endpoint.model, tuple(conditions), call_count, rates))
    return applied_rates
