"""The `report` command."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import cachebill
from tests.builders import build_usage_row

DAY = 86_400


def build_two_weeks(broken_from):
    rows = []
    for day in range(14):
        broken, labels = day >= broken_from, {"tags": {"app": "shop", "release": "r2" if day >= 9 else "r1"}}
        for turn in range(8):
            size, read = 9_000 + 500 * turn, 0 if broken or not turn else 8_500 + 500 * turn
            rows.append(build_usage_row(day * DAY + 30 * turn, 0, read, size - read, session=f"s{day}", **labels))
    return rows


def test_report_leads_with_both_totals_and_discounts(run, write_log):
    path = write_log(
        [build_usage_row(0, 0, 0, 1_000_000), build_usage_row(30, 0, 1_000_000), build_usage_row(60, 0, 1_000_000)]
    )
    lead = " ".join(run("report", path).stdout.split("\n\n")[0].split())
    # Billed: 2.50 + 0.20 + 0.20, and 0.0015 of output. Uncached: 3 x 2, and the same output. 3.10 / 6.0015 is 52%.
    assert all(figure in lead for figure in ("$2.90", "$6.00", "52%", "90%"))


def test_report_states_loss_when_caching_costs_more(run, write_log):
    output = run("report", write_log([build_usage_row(900 * index, 0, 0, 400_000) for index in range(3)])).stdout
    assert "Caching lost $0.60" in output  # 1,200,000 tokens at a premium of 0.50 a million
    assert "expired" in output


def test_fix_savings_sum_to_optimized_total(write_log):
    rows = [build_usage_row(900 * index, 0, 0, 40_000 + 500 * index) for index in range(60)]
    result = cachebill.report(write_log(rows))
    assert result.fixes
    assert result.baseline_total - sum(fix.usd for fix in result.fixes) == result.optimized_total < result.cost.total


def test_report_json_has_documented_keys(run, write_log):
    result = json.loads(run("report", write_log(build_two_weeks(9)), "--format", "json").stdout)
    assert {"schema", "calls", "tokens", "cost", "without_caching", "saved", "problems", "findings"} <= result.keys()
    assert {"fixes", "optimized_total"} <= result.keys()
    costs = [Decimal(finding["usd"]) for finding in result["findings"]]
    assert costs == sorted(costs, reverse=True)
    assert sum(costs) == Decimal(result["waste"])


def test_report_names_regression_day_and_tag(run, write_log):
    [regression] = cachebill.report(write_log(build_two_weeks(9))).regressions
    assert (str(regression.day), regression.changed, regression.hit_rate_after) == ("2026-12-16", ("release=r2",), 0)
    assert cachebill.report(write_log(build_two_weeks(99))).regressions == ()


def test_report_names_first_regressed_client_version(run, write_log):
    rows = []
    for index, row in enumerate(build_two_weeks(9)):
        version = "2.1.70" if index >= 11 * 8 else "2.1.69" if index >= 9 * 8 else "2.1.68"
        message = row["response"] | {"id": f"msg_{index}", "role": "assistant"}
        when = datetime.fromtimestamp(row["timestamp"], UTC).isoformat()
        rows.append(
            {
                "type": "assistant",
                "sessionId": row["session"],
                "timestamp": when,
                "version": version,
                "message": message,
            }
        )
    assert "on 2026-12-16, with version 2.1.69" in " ".join(run("report", write_log(rows)).stdout.split())


def test_demo_report_is_labelled_and_fits_one_screen(run):
    output = run("report", "--demo").stdout
    assert output.startswith("Demo, on synthetic traffic")
    assert len(output.splitlines()) <= 45
    assert max(map(len, output.splitlines())) <= 100
    result = cachebill.report(demo=True)
    assert f"${result.cost.total:.2f}" in output
    assert {"expired", "volatile-prefix", "tools-changed", "concurrent-write"} <= {
        finding.cause for finding in result.findings
    }


def test_demo_rejects_log_paths(write_log):
    with pytest.raises(cachebill.CachebillError, match="not both"):
        cachebill.report(write_log([build_usage_row(0, 10)]), demo=True)


def test_report_finds_no_waste_in_real_transcripts(shared_data):
    result = cachebill.report(sorted((shared_data / "logs" / "claude-code").glob("*-*-*.jsonl")))
    assert (result.calls.priced, result.cost.total, result.waste) == (197, Decimal("2.81752335"), 0)
