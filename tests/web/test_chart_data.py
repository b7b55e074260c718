"""The figures behind the charts. Sonnet 5 costs, per million tokens: input 2, read 0.20, write 2.50, output 10."""

from decimal import Decimal
from itertools import pairwise

import pytest

from cachebill.api.charts.chart_data import build_chart_data
from cachebill.api.report import build_report
from tests import fault_injection
from tests.builders import (
    SYSTEM_PROMPT,
    build_claude_request,
    build_request_rows,
    build_tool,
    build_turns,
    build_usage_row,
    generate_text,
)

EXPIRED_ROWS = [
    build_usage_row(0, write=10_000),
    build_usage_row(30, read=10_000, write=1000),
    build_usage_row(630, write=12_000),
]
"""The third call comes ten minutes late, and writes again the 11,000 tokens that it could have read."""


@pytest.fixture
def build_charts(write_log):
    return lambda rows, **options: build_chart_data(*build_report(write_log(rows), **options))


def test_waterfall_runs_from_uncached_cost_to_bill(build_charts):
    uncached_cost = Decimal(33_000 * 2 + 150 * 10) / 10**6
    bill = Decimal(23_000 * 2.5 + 10_000 * 0.2 + 150 * 10) / 10**6
    miss = 11_000 * Decimal("2.30") / 10**6
    assert [(step.name, step.start, step.end) for step in build_charts(EXPIRED_ROWS).waterfall[:4]] == [
        ("Without caching", 0, uncached_cost),
        ("Saving if nothing missed", uncached_cost, bill - miss),
        ("Miss: expired", bill - miss, bill),
        ("The bill", 0, bill),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_waterfall_totals_equal_sum_of_steps(seed):
    rows = fault_injection.generate_traffic(seed)[0]
    rows_with_usage = fault_injection.add_usage(rows)
    report, analysis = build_report([rows_with_usage, rows, rows_with_usage[::2] + rows[1::2]][seed % 3])
    actual = build_chart_data(report, analysis)
    for previous_step, step in pairwise(actual.waterfall):
        assert (step.end if step.kind == "total" else step.start) == previous_step.end
    assert not report.fixes or actual.waterfall[-1].end == report.optimized_total


def test_waterfall_shows_increase_for_unread_write(build_charts):
    steps = build_charts([build_usage_row(0, write=10_000)]).waterfall
    assert steps[1].end - steps[1].start == 10_000 * Decimal("0.50") / 10**6
    assert steps[1].kind != "saving"


@pytest.mark.parametrize(("days", "unit"), [(0.25, "hour"), (3, "day"), (-500, "month")])
def test_periods_match_time_span_and_sum_to_bill(build_charts, days, unit):
    actual = build_charts(
        [build_usage_row(0, 500), build_usage_row(days * 86400, 700, session="other")], timezone="America/Denver"
    )
    assert (actual.period_unit, len(actual.periods)) == (unit, 2)
    assert sum(group.cost.total for group in actual.periods) == actual.waterfall[-1].end


def test_gap_bins_split_at_each_ttl(build_charts):
    gap_bins = build_charts(EXPIRED_ROWS).gaps
    actual = [
        (gap_bin.max_seconds, gap_bin.call_count, gap_bin.expired_count, gap_bin.ttls_seconds) for gap_bin in gap_bins
    ]
    assert actual == [(60, 1, 0, (300,)), (900, 1, 1, (3600,))]


def test_gaps_and_periods_are_empty_for_undated_calls(build_charts):
    actual = build_charts([{"response": row["response"], "session": "s"} for row in EXPIRED_ROWS])
    assert (actual.gaps, actual.periods) == ([], [])


def test_conversations_are_ranked_by_cost(build_charts):
    cheap = [build_usage_row(index, read=90_000, session="cheap") for index in (1, 2, 3)]
    most_expensive, second = build_charts(EXPIRED_ROWS + cheap).conversations
    assert (most_expensive.labels.session, second.labels.session) == ("s", "cheap")
    assert second.bill.cost.total == Decimal(270_000 * 0.2 + 150 * 10) / 10**6
    assert [turn.causes for turn in most_expensive.turns] == [(), (), ("expired",)]
    assert most_expensive.waste == 11_000 * Decimal("2.30") / 10**6


def test_conversation_without_id_is_linked_across_divergences(build_charts):
    actual = build_charts(
        build_request_rows(
            build_claude_request(build_turns(index), f"It is 09:0{index}:00. {SYSTEM_PROMPT}") for index in range(1, 5)
        )
    )
    [conversation] = actual.conversations
    assert [turn.causes for turn in conversation.turns] == [(), *[("volatile-prefix",)] * 3]
    assert sum(gap_bin.call_count for gap_bin in actual.gaps) == 3


def test_long_conversation_is_averaged_and_keeps_miss(build_charts):
    rows = [build_usage_row(index, read=5000) for index in range(999)] + [build_usage_row(9000, write=5000)]
    [conversation] = build_charts(rows).conversations
    last = conversation.turns[-1]
    assert (len(conversation.turns), last.first, last.last) == (200, 996, 1000)
    assert (last.tokens.read, last.tokens.write, last.causes) == (4000, 1000, ("expired",))


def test_prompt_map_locates_divergence_within_section(build_charts):
    systems = (f"{generate_text('opening', 1200)} It is 09:0{index}:00. {SYSTEM_PROMPT}" for index in range(3))
    [actual] = build_charts(
        build_request_rows(build_claude_request("question", system, tools=[build_tool("search")]) for system in systems)
    ).prompt_maps
    tools, system, _ = actual.outline
    [divergence] = actual.divergences
    assert (divergence.cause, divergence.json_path) == ("volatile-prefix", "system[0]")
    assert (divergence.token_offset - tools.tokens) / system.tokens == pytest.approx(1200 / 3700, abs=0.1)


def test_applied_rates_match_billed_calls(build_charts):
    rows = [build_usage_row(0, 1000, model="gpt-5.6-terra"), build_usage_row(9, 1000, model="gpt-5.6-terra")]
    standard, long_context = build_charts([*rows, build_usage_row(20, 300_000, model="gpt-5.6-terra")]).applied_rates
    assert (standard.call_count, standard.conditions, standard.rates.input) == (2, ("openai",), 2)
    assert (long_context.call_count, long_context.conditions, long_context.rates.input) == (
        1,
        ("openai", "long context"),
        4,
    )
