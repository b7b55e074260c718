"""The advice of `report` and `optimize`. Per million tokens, Sonnet 5 costs $0.20 to read and $2.50 or $4 to write."""

import json
import random
from decimal import Decimal

import pytest
from msgspec.structs import replace

import cachebill
from cachebill.api import dataset
from cachebill.core.call import AGENTS
from tests.fault_injection import START_TIME
from tests.optimizer.builders import (
    build_app_rows,
    build_periodic_rows,
    build_request_row,
    build_usage_row,
    generate_text,
)

DAY_SECONDS = 86_400
FAULTS_BY_FIX = {
    "move-volatile": "clock",
    "sort-tools": "shuffled-tools",
    "stable-tools": "flickering-tool",
    "sort-keys": "schema-keys",
    "keep-settings": "effort",
    "pin-routing": "account",
}
PLAN_KEYS_BY_FIX = {
    "move-volatile": "move_down",
    "sort-tools": "sort_tools",
    "sort-keys": "sort_keys",
    "trim-in-steps": "trim_history_every",
    "pin-routing": "one_account",
    "lifetime": "lifetime",
    "breakpoints": "breakpoints",
    "caching-off": "breakpoints",
    "keep-alive": "keep_alive",
    "prewarm": "prewarm",
}


def get_codes(fixes):
    return [fix.fix for fix in fixes]


def split_codes(*joined_codes):
    return {code for joined in joined_codes for code in joined.split("+")}


def build_agent_rows(rows):
    """Return usage rows as a Claude Code transcript."""
    return [
        {
            "type": "assistant",
            "sessionId": row["session"] or "s",
            "uuid": f"u{index}",
            "timestamp": row["timestamp"],
            "message": row["response"] | {"id": f"msg_{index}"},
        }
        for index, row in enumerate(rows)
    ]


def build_team_rows(team, broken_days, turn_count, day_count=12):
    """Return 12 conversations a day on a 10,000-token prefix. On `broken_days` every call writes its whole prompt."""
    rows = []
    for day in range(day_count):
        for index in range(12 * turn_count):
            conversation, turn = divmod(index, turn_count)
            prompt_tokens = 11_000 + 1000 * turn + conversation
            read = 0 if day in broken_days or not index else prompt_tokens - 1000 if turn else 10_000
            session = f"{team}-{day}-{conversation}"
            row = build_usage_row(day * DAY_SECONDS + 60 * index, read, prompt_tokens - read, session=session)
            rows.append(row | {"tags": {"team": team, "release": "2" if day in broken_days else "1"}})
    return rows


# A fix saves what it says


@pytest.mark.parametrize("seed", range(12))
def test_fix_saves_stated_amount_after_its_prerequisites_in_independent_simulator(seed, write_log):
    """The application is run again without the fault that each fix names."""
    generator = random.Random(seed)
    families = [["clock"], ["shuffled-tools", "flickering-tool"], ["schema-keys"], ["effort"], ["account"]]
    faults = {generator.choice(family) for family in generator.sample(families, 2)}
    provider = generator.choice(["anthropic", "openai"])

    def compute_bill(codes):
        rows = build_app_rows(faults - {FAULTS_BY_FIX[code] for code in codes}, provider)
        return cachebill.bill(write_log(rows)).cost.total

    fixes = cachebill.optimize(write_log(build_app_rows(faults, provider))).fixes
    repairs = [fix for fix in fixes if split_codes(fix.fix, *fix.requires) <= FAULTS_BY_FIX.keys()]
    assert repairs
    for fix in repairs:
        saving = compute_bill(split_codes(*fix.requires)) - compute_bill(split_codes(fix.fix, *fix.requires))
        assert saving >= fix.usd * Decimal("0.85"), fix


@pytest.mark.parametrize("seed", range(12))
def test_fix_saves_stated_amount_in_plan_with_only_its_prerequisites(seed, write_log):
    generator = random.Random(seed)
    faults = generator.sample(["clock", "shuffled-tools", "schema-keys", "window"], 2)
    faults.append(generator.choice(["pause", "unmarked", "account"]))
    log_path = write_log(build_app_rows(faults, generator.choice(["anthropic", "openai"])))
    result = cachebill.optimize(log_path)
    plan = json.loads(result.plan.to_json())

    def simulate_fixes(codes):
        keys = {"model", "provider", "api", "head", *(PLAN_KEYS_BY_FIX[code] for code in codes)}
        workloads = [{key: value for key, value in workload.items() if key in keys} for workload in plan["workloads"]]
        return cachebill.simulate(log_path, plan=plan | {"workloads": workloads}).cost.total

    assert result.fixes
    for rank, fix in enumerate(result.fixes):
        assert set(fix.requires) <= set(get_codes(result.fixes[:rank]))
        if fix.evidence == "simulated":
            saving = simulate_fixes(split_codes(*fix.requires)) - simulate_fixes(split_codes(fix.fix, *fix.requires))
            assert saving >= fix.usd * Decimal("0.95"), fix


def test_optimize_prints_prerequisite(write_log, run):
    output = run("optimize", write_log(build_app_rows(["clock", "window"]))).stdout
    assert "It requires move-volatile." in " ".join(output.split())


# Regressions


@pytest.mark.parametrize("turn_count", [1, 4])
def test_report_restores_prefix_of_regressed_team(turn_count, write_log):
    rows = build_team_rows("search", range(9, 12), turn_count) + build_team_rows("support", (), turn_count)
    fixes = cachebill.report(write_log(rows)).fixes
    assert (fixes[0].fix, fixes[0].owner) == ("restore-prefix", {"team": "search", "release": "2"})
    assert "team=search" in fixes[0].workload
    assert "caching-off" not in get_codes(fixes)
    # Each day 11 calls lose 10,000 tokens, or 36 later turns lose 12,000 on average, at $2.30 a million.
    daily_usd = 0.253 if turn_count == 1 else 0.9936
    assert float(fixes[0].usd) == pytest.approx(3 * daily_usd, rel=0.02)
    assert float(fixes[0].monthly_usd) == pytest.approx(30 * daily_usd, rel=0.02)


def test_report_ranks_current_fault_above_costlier_one_that_stopped(write_log, run):
    rows = build_team_rows("old", range(2, 9), 4) + build_team_rows("new", range(10, 12), 4)
    new, old = (fix for fix in cachebill.report(write_log(rows)).fixes if fix.fix == "restore-prefix")
    assert (new.owner["team"], old.owner["team"], old.monthly_usd) == ("new", "old", 0)
    assert new.usd < old.usd


# Faults that a replay cannot undo


@pytest.mark.parametrize(
    ("fault", "code"), [("flickering-tool", "stable-tools"), ("effort", "keep-settings"), ("model", "keep-model")]
)
def test_explain_report_and_optimize_give_same_advice(fault, code, write_log):
    log_path = write_log(build_app_rows([fault]))
    finding, optimization = cachebill.explain(log_path).findings[0], cachebill.optimize(log_path)
    assert optimization.fixes == cachebill.report(log_path).fixes
    fix = optimization.fixes[0]
    assert (fix.fix, fix.usd, fix.summary, fix.evidence) == (code, finding.usd, finding.fix, "billed")


def test_report_stabilizes_cache_key_that_replay_ignores(write_log):
    messages = [{"role": "system", "content": generate_text(3000)}]
    rows = [
        {
            "timestamp": START_TIME + 20 * index,
            "provider": "openai",
            "request": {
                "model": "gpt-4o",
                "prompt_cache_key": f"key {index}",
                "messages": [*messages, {"role": "user", "content": f"{index}?"}],
            },
            "response": {"model": "gpt-4o", "usage": {"prompt_tokens": 3300, "completion_tokens": 1}},
        }
        for index in range(12)
    ]
    result = cachebill.report(write_log(rows))
    assert [(fix.fix, fix.usd) for fix in result.fixes] == [("stable-cache-key", result.waste)]
    assert "prompt_cache_key" in result.fixes[0].lines


def test_report_moves_timestamp_despite_one_mispredicted_read(write_log):
    system = generate_text(3000)
    rows = [
        build_request_row(30 * index, f"It is 10:{index:02}. {system}", f"{index}?", response=usage["response"])
        for index in range(24)
        for usage in [build_usage_row(0, read=3300 * (index == 9), write=3300 * (index != 9), uncached=10)]
    ]
    assert get_codes(cachebill.report(write_log(rows)).fixes) == ["move-volatile"]


def test_optimize_gives_range_for_turning_caching_on(write_log, run):
    rows = [build_usage_row(30 * index, uncached=4000 + 37 * (index % 9), session=index) for index in range(40)]
    result = cachebill.optimize(write_log(rows))
    (fix,) = result.fixes
    assert (fix.fix, fix.usd, fix.range.low, result.optimized_total) == ("breakpoints", 0, 0, result.cost.total)
    # 39 calls could read about 4,000 tokens each, for $0.20 a million in place of $2.
    assert float(fix.range.high) == pytest.approx(0.2808, rel=0.05)
    assert "cache_control" in fix.lines
    assert "saves $0.00 to $0.2" in " ".join(run("report", write_log(rows)).stdout.split())


def test_optimize_gives_each_group_its_best_fix(write_log, run):
    log_path = write_log(build_team_rows("search", range(9, 12), 4) + build_team_rows("support", (), 4))
    search, _ = cachebill.optimize(log_path, by="team").groups
    assert (search.key, search.best_fix.fix) == ({"team": "search"}, "restore-prefix")
    assert "All fixes save" in run("optimize", log_path, "--by", "team").stdout


# Coding agents


def test_report_claims_no_saving_for_prefix_that_agent_may_have_broken(write_log):
    rows = [
        build_usage_row(30 * index, read, size - read)
        for index in range(20)
        for size in [50_000 + 1000 * index]
        for read in [0 if index % 10 == 0 else size - 1000]
    ]
    (fix,) = cachebill.report(write_log(build_agent_rows(rows))).fixes
    assert (fix.fix, fix.usd, fix.range.high, fix.lines) == ("restore-prefix", 0, Decimal("0.1357"), "")


@pytest.mark.parametrize("agent", AGENTS)
def test_optimize_gives_agent_only_its_own_ttl_setting(agent, write_log, monkeypatch):
    """The gaps of 7 minutes would otherwise call for pings."""
    assign_rates = dataset.assign_rates

    def assign_to_agent(calls, catalog):
        calls.labels.shared[:] = [replace(labels, client=agent) for labels in calls.labels.shared]
        return assign_rates(calls, catalog)

    monkeypatch.setattr(dataset, "assign_rates", assign_to_agent)
    rows = [build_usage_row(420 * index, write=50_000 + 100 * index, session="s") for index in range(30)]
    fixes = cachebill.optimize(write_log(rows), client="langchain").fixes
    assert get_codes(fixes) == (["lifetime"] if agent in ("claude-code", "opencode", "pi", "openclaw") else [])
    assert all(fix.lines and "import" not in fix.lines for fix in fixes)


@pytest.mark.parametrize(("haiku_write", "expected_savings"), [(5000, [Decimal("0.5395")]), (40_000, [])])
def test_optimize_nets_agent_ttl_setting_over_models(haiku_write, expected_savings, write_log):
    """The 1-hour TTL saves $0.652 on Sonnet, and adds $0.75 a million to the 30 writes of Haiku."""
    haiku_rows = [
        build_usage_row(
            index, write=haiku_write + 700 * (index % 2 * 2 - 1), session=f"h{index}", model="claude-haiku-4-5"
        )
        for index in range(0, 30 * 7201, 7201)
    ]
    log_path = write_log(build_agent_rows(build_periodic_rows(3000) + haiku_rows))
    result = cachebill.optimize(log_path)
    assert [fix.usd for fix in result.fixes] == expected_savings
    assert cachebill.simulate(log_path, plan=result.plan).cost.total == result.optimized_total


def test_report_prices_habit_of_changing_model(write_log):
    rows = [
        build_usage_row(
            30 * index, 0 if index % 10 == 0 else size - 1000, size if index % 10 == 0 else 1000, model=model
        )
        for index in range(20)
        for size, model in [(50_000 + 1000 * index, ("claude-opus-5", "claude-sonnet-5")[index // 10])]
    ]
    (fix,) = cachebill.report(write_log(build_agent_rows(rows))).fixes
    assert (fix.fix, fix.workload, fix.lines) == ("keep-model", "claude-code", "")
    assert fix.usd == Decimal("0.1357")  # 59,000 tokens at $2.30 a million.


def test_report_offers_compaction_outside_total(write_log, run):
    rows = [
        build_usage_row(day * DAY_SECONDS + 30 * turn, 190_000 * bool(turn), 190_000 * (not turn))
        for day in range(3)
        for turn in range(30)
    ]
    log_path = write_log(build_agent_rows(rows))
    result = cachebill.report(log_path)
    (decision,) = result.decisions
    assert (decision.fix, result.fixes, result.optimized_total) == ("compact-when-cold", (), result.cost.total)
    # Day 2 pays for 8,000 output tokens at $10 and 30,000 writes; then 58 reads and one write are 160,000 shorter.
    assert decision.range.high == Decimal("1.856") + Decimal("0.4") - Decimal("0.08") - Decimal("0.075")
    # If all is read again, each of the two resumes pays for the summary and for 190,000 more writes.
    assert decision.range.low == -2 * (Decimal("0.08") + Decimal("0.475"))
    assert "compact-when-cold" in run("report", log_path).stdout
