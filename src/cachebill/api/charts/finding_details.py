"""What is behind each finding: its most expensive calls, and the fixes that save money on them."""

from collections.abc import Sequence
from decimal import Decimal

import polars as pl
from msgspec import Struct

from cachebill.api.advice import FixSummary, merge_advice
from cachebill.api.analysis import Analysis
from cachebill.api.report import list_selected_advice
from cachebill.billing.bill import ZERO, Tokens
from cachebill.billing.rating import RatedCalls
from cachebill.core.money import to_usd
from cachebill.diagnose.causes import Cause
from cachebill.diagnose.findings import SourceLocation, build_findings_with_misses
from cachebill.diagnose.misses import IS_WASTE
from cachebill.logs.anonymization import remove_end_user
from cachebill.optimizer.fixes import FixCode
from cachebill.optimizer.projection import measure_log_span

_MAX_FINDINGS = 12
_MAX_CALLS = 10
_MAX_FIXES = 3
_PREFIX_CAUSES = (Cause.PREFIX_CHANGED, Cause.VOLATILE_PREFIX)
_CAUSES_BY_FIX_CODE: dict[str, Sequence[Cause]] = {
    **dict.fromkeys((FixCode.TTL, FixCode.ADAPTIVE_TTL), (Cause.EXPIRED, Cause.NEVER_READ)),
    FixCode.KEEP_ALIVE: (Cause.EXPIRED, Cause.NEVER_READ),
    FixCode.PREWARM: (Cause.CONCURRENT_WRITE,),
    FixCode.SPLIT_BLOCK: (*_PREFIX_CAUSES, Cause.BREAKPOINT_MISPLACED, Cause.NEVER_READ),
    FixCode.MOVE_VOLATILE: _PREFIX_CAUSES,
    **dict.fromkeys((FixCode.STABLE_CACHE_KEY, FixCode.PIN_ROUTING), (Cause.SCATTERED,)),
    **dict.fromkeys((FixCode.SORT_TOOLS, FixCode.STABLE_TOOLS), (Cause.TOOLS_CHANGED,)),
    FixCode.SORT_KEYS: (Cause.KEY_ORDER,),
    FixCode.TRIM_IN_STEPS: (Cause.HISTORY_TRUNCATED,),
    FixCode.KEEP_HISTORY: (Cause.HISTORY_EDITED,),
    FixCode.PAD_PREFIX: (Cause.BELOW_MINIMUM,),
    FixCode.KEEP_MODEL: (Cause.MODEL_CHANGED,),
    FixCode.KEEP_SETTINGS: (Cause.SETTING_CHANGED,),
    FixCode.NARROW_TOOL_TURNS: (Cause.BREAKPOINT_MISPLACED,),
    FixCode.TRIM_UNDER_THRESHOLD: (),
    FixCode.RESTORE_PREFIX: tuple(cause for cause in Cause if cause is not Cause.EXPIRED),
}
"""A call may be in several findings, of which a fix addresses only these. A code that is not listed addresses any."""


class MissedCall(Struct, frozen=True, kw_only=True):
    location: SourceLocation
    time: float
    """0 if the log has no date for the call."""
    session: str
    idle_seconds: float
    tokens: Tokens | None
    """None if the log has no usage for the call."""
    missed_tokens: int
    cost: Decimal | None
    max_cost: Decimal | None


class FindingDetail(Struct, frozen=True):
    calls: list[MissedCall]
    """The most expensive first."""
    fix_indexes: list[int]
    """Into the report's `fixes`, the largest saving on these calls first."""


def build_finding_details(analysis: Analysis) -> list[FindingDetail]:
    """Return the details of the most expensive findings that are waste, in the order of the report's."""
    findings = [pair for pair in build_findings_with_misses(analysis.calls, analysis.misses) if pair[0].waste]
    span = measure_log_span(analysis.calls.frame["time"])
    advice = merge_advice([list_selected_advice(analysis, analysis.dataset, span, "")], ZERO, len(analysis.calls))
    return [
        FindingDetail(_list_most_expensive_calls(analysis.calls, misses), _find_fixes(finding.cause, misses, advice))
        for finding, misses in findings[:_MAX_FINDINGS]
    ]


def count_missed_calls(analysis: Analysis) -> int:
    return analysis.misses.filter(IS_WASTE)["call_index"].n_unique()


def _list_most_expensive_calls(calls: RatedCalls, misses: pl.DataFrame) -> list[MissedCall]:
    sums = (pl.when(pl.col(name).count() > 0).then(pl.sum(name)) for name in ("cost", "max_cost"))
    totals = (
        misses.group_by("call_index")
        .agg(*sums, pl.sum("token_count"), pl.max("idle_seconds"))
        .sort("cost", "max_cost", "token_count", "call_index", descending=[True, True, True, False], nulls_last=True)
    )
    missed_calls = []
    for call_index, cost, max_cost, token_count, idle_seconds in totals.head(_MAX_CALLS).iter_rows():
        call = calls.get_call(call_index)
        has_usage = calls.frame["has_usage"][call_index]
        missed_calls.append(
            MissedCall(
                location=SourceLocation(call.file, call.line),
                time=0 if call.prompt and call.prompt.is_trace else call.time,
                session=remove_end_user(call.labels).session,
                idle_seconds=idle_seconds,
                tokens=Tokens(call.usage.uncached, call.usage.read, call.usage.write) if has_usage else None,
                missed_tokens=token_count,
                cost=None if cost is None else to_usd(cost),
                max_cost=None if max_cost is None else to_usd(max_cost),
            )
        )
    return missed_calls


def _find_fixes(cause: Cause, misses: pl.DataFrame, advice: FixSummary) -> list[int]:
    savings = {}
    for index, (fix, call_savings) in enumerate(zip(advice.fixes, advice.call_savings, strict=True)):
        if any(cause in _CAUSES_BY_FIX_CODE.get(code, (cause,)) for code in fix.fix.split("+")):
            saving = pl.coalesce("high", "saving") if "high" in call_savings.columns else pl.col("saving")
            savings[index] = call_savings.join(misses, "call_index", "semi").select(saving.sum()).item()
    return sorted((index for index in savings if savings[index] > 0), key=lambda index: -savings[index])[:_MAX_FIXES]
