"""`cachebill.optimize`. Per million tokens, Sonnet 5 costs $2 uncached, $0.20 to read, and $2.50 or $4 to write."""

import json
import random
import re
from decimal import Decimal
from itertools import product

import pytest

import cachebill
from cachebill.billing.ledger import Ledger
from cachebill.billing.rating import assign_rates
from cachebill.core.money import to_usd
from cachebill.logs.reading import read_logs
from cachebill.optimizer import costs, evaluator, sampling
from cachebill.optimizer.pipeline import search_policies
from cachebill.optimizer.plan import StoredKeepAlive
from cachebill.optimizer.workloads import detect_workloads
from cachebill.rates.cache_models import TtlIndex
from cachebill.rates.catalog import load_catalog
from cachebill.replay.linking import link_conversations
from cachebill.replay.policies import Anchor, Breakpoint, KeepAlive, PingTarget, Policy
from cachebill.replay.scenario import replay_as_sent
from tests.fault_injection import START_TIME, generate_prose
from tests.optimizer.builders import (
    build_app_rows,
    build_periodic_rows,
    build_request_row,
    build_usage_row,
    generate_text,
)

DAY_SECONDS = 86_400
SYSTEM_TEXT = generate_text(2000)


@pytest.fixture
def optimize(write_log):
    """Return a function that optimizes rows and asserts the invariants of every result."""

    def optimize_rows(rows, **options):
        log_path = write_log(rows)
        result = cachebill.optimize(log_path, **options)
        assert result.optimized_total <= result.total_without_prompt_changes <= result.cost.total
        assert result.baseline_total - sum(fix.usd for fix in result.fixes) == result.optimized_total
        plan = json.loads(result.plan.to_json())
        assert cachebill.simulate(log_path, plan=plan, **options).cost.total == result.plan_total
        if not get_fix_codes(result) & {"restore-prefix"}:
            assert result.plan_total == result.optimized_total
        return result

    return optimize_rows


def get_fix_codes(result):
    return {code for fix in result.fixes for code in fix.fix.split("+")}


def load_linked_calls(log_path):
    return link_conversations(assign_rates(read_logs(log_path).calls, load_catalog()))


def build_volatile_rows(model, format_volatile_text, start_seconds=0, call_count=12):
    """Return calls whose system prompt starts with `format_volatile_text(index)`."""
    static_text = generate_text(5000)
    return [
        build_request_row(
            start_seconds + 30 * index, f"{format_volatile_text(index)}\n\n{static_text}", f"Question {index}", model
        )
        for index in range(call_count)
    ]


def build_paused_conversations():
    """Return nine conversations of two calls, seven minutes apart."""
    return [
        build_usage_row(index * 9000 + delay_seconds, write=50_000 + 1000 * index + growth, session=index)
        for index in range(9)
        for delay_seconds, growth in ((0, 0), (420, 10))
    ]


# TTLs and pings


def test_optimize_finds_no_fix_if_every_call_hits(optimize, write_log, run):
    assert not optimize(build_periodic_rows(60)).fixes
    assert run("optimize", write_log(build_periodic_rows(60))).stdout.startswith("No fix would save money")


def test_optimize_selects_long_ttl_for_50_minute_gaps(optimize):
    (fix,) = optimize(build_periodic_rows(3000)).fixes
    # 30 writes at $0.025, against one at $0.04 and 29 reads at $0.002.
    assert (fix.fix, fix.usd, fix.confirmed) == ("lifetime", Decimal("0.652"), True)
    assert fix.summary == "Set the TTL to 1h: 100% of the gaps between calls exceed 5 minutes."
    assert '"ttl": "1h"' in fix.lines


def test_optimize_selects_short_ttl_for_30_second_gaps(optimize):
    rows = [build_usage_row(index * 30, 2000 * index, 2000, session="s", is_long=True) for index in range(30)]
    (fix,) = optimize(rows).fixes
    assert (fix.fix, fix.usd) == ("lifetime", Decimal("0.09"))  # 60,000 tokens at $2.50 in place of $4.


def test_optimize_disables_caching_for_two_day_gaps(optimize):
    (fix,) = optimize(build_periodic_rows(2 * DAY_SECONDS)).fixes
    assert (fix.fix, fix.usd) == ("caching-off", Decimal("0.15"))  # The $0.50 premium on 300,000 tokens.
    assert fix.monthly_usd == Decimal("0.08")  # The log spans 58 days.


def test_optimize_keeps_ttl_if_misses_are_not_expiry(optimize):
    rows = [build_usage_row(index * 20, write=10_000 + 100 * index, session="s") for index in range(30)]
    assert get_fix_codes(optimize(rows)) == {"restore-prefix"}


def test_optimize_includes_ping_cost_in_saving(optimize):
    result = optimize(build_paused_conversations())
    (fix,) = result.fixes
    assert result.plan.workloads[0].keep_alive == StoredKeepAlive("conversation", 285, 1)
    # 486,000 tokens are read for $0.20, not written for $2.50. Pings read them once, and with 90 more once again.
    assert fix.usd == Decimal("1.1178") - Decimal("0.194418")


def test_search_policies_attributes_savings_and_pings_to_calls(write_log):
    baseline = replay_as_sent(load_linked_calls(write_log(build_paused_conversations())))
    (result,) = search_policies(baseline.calls, baseline)
    (fix,) = result.fixes
    savings = list(map(to_usd, fix.call_savings["saving"]))
    # The first call gains a ping of 50,000 tokens. The second reads them at $2.30 less, and gains a ping of 50,010.
    assert savings[:2] == [Decimal("-0.01"), Decimal("0.115") - Decimal("0.010002")]
    assert sum(savings) == fix.saving


def test_optimize_prewarms_parallel_calls_unless_provider_refuses(optimize):
    system = generate_text(3000)
    rows = [
        build_request_row(day * DAY_SECONDS, system, f"{day} {index}?", duration=20)
        for day, index in product(range(6), range(10))
    ]
    assert get_fix_codes(optimize(rows)) == {"prewarm"}
    for row in rows:
        row["request"]["thinking"] = {"type": "enabled", "budget_tokens": 2000}
    assert get_fix_codes(optimize(rows)) == {"caching-off"}


def test_optimize_prewarms_parallel_calls_from_usage_only(optimize):
    rows = [
        build_usage_row(day * DAY_SECONDS + index / 20, write=10_000) for day, index in product(range(6), range(10))
    ]
    (fix,) = optimize(rows).fixes
    # 60 writes at $0.025, against 6 writes and 60 reads at $0.002.
    assert (fix.fix, fix.usd) == ("prewarm", Decimal("1.5") - Decimal("0.27"))


@pytest.mark.parametrize(("is_sub_agent", "setting"), [(False, "promptCacheTtl"), (True, "subagentPromptCacheTtl")])
def test_optimize_prints_strict_json_setting_for_claude_code(is_sub_agent, setting, optimize):
    rows = [
        {
            "type": "assistant",
            "sessionId": "s",
            "uuid": f"u{index}",
            "timestamp": row["timestamp"],
            "isSidechain": is_sub_agent,
            "agentId": "a" if is_sub_agent else None,
            "message": row["response"] | {"id": f"msg_{index}"},
        }
        for index, row in enumerate(build_periodic_rows(420))
    ]
    (fix,) = optimize(rows).fixes
    assert json.loads(fix.lines) == {setting: "1h"}
    assert "settings.json" in fix.summary


# Repairs


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
@pytest.mark.parametrize(
    ("faults", "expected_codes", "changes_prompt"),
    [
        ([], set(), False),
        (["clock"], {"move-volatile"}, True),
        (["shuffled-tools"], {"sort-tools"}, False),
        (["schema-keys"], {"sort-keys"}, False),
        (["window"], {"trim-in-steps"}, True),
        (["account"], {"pin-routing"}, False),
        (["unmarked"], {"breakpoints"}, False),
        (["clock", "shuffled-tools"], {"move-volatile", "sort-tools"}, True),
    ],
)
def test_optimize_repairs_injected_faults(optimize, provider, faults, expected_codes, changes_prompt):
    result = optimize(build_app_rows(faults, provider))
    assert get_fix_codes(result) >= expected_codes
    assert bool(result.fixes) == bool(expected_codes)
    assert any(fix.changes_prompt for fix in result.fixes) == changes_prompt
    assert (result.total_without_prompt_changes > result.optimized_total) == changes_prompt


def test_optimize_moves_volatile_text_with_only_two_calls(optimize):
    rows = [
        build_request_row(30 * number, f"It is 10:0{number}. {SYSTEM_TEXT}", f"Question {number}")
        for number in range(2)
    ]
    result = optimize(rows)
    assert get_fix_codes(result) == {"move-volatile"}
    assert not result.fixes[0].confirmed


def test_optimize_counts_cost_of_moved_text(optimize):
    result = optimize(
        [build_request_row(30 * number, generate_text(2000, seed=number), "Sum it up.") for number in range(6)]
    )
    assert get_fix_codes(result) == {"caching-off"}
    assert result.optimized_total == result.without_caching


def test_optimize_does_not_treat_sliding_window_as_volatile_text(optimize):
    rows = [build_request_row(20 * index, "word " * 3000, "") for index in range(8)]
    for index, row in enumerate(rows):
        messages = [
            {"role": ("user", "assistant")[turn % 2], "content": f"turn {turn} " + "word " * 400}
            for turn in range(2 * index, 2 * index + 7)
        ]
        row["request"] |= {"messages": messages, "cache_control": {"type": "ephemeral"}}
    assert get_fix_codes(optimize(rows)) == {"trim-in-steps"}


def test_optimize_stabilizes_cache_key_that_changes_on_each_request(optimize):
    rows = build_app_rows([], "openai")
    for index, row in enumerate(rows):
        row["request"]["prompt_cache_key"] = f"key {index}"
        del row["response"]
    assert "stable-cache-key" in get_fix_codes(optimize(rows))


def test_optimize_pads_prefix_just_below_minimum(optimize):
    system, model = generate_text(3000), "claude-haiku-4-5"
    response = build_usage_row(0, uncached=3300, model=model)["response"]
    result = optimize(
        [build_request_row(number * 20, system, f"{number}?", model, response=response) for number in range(30)]
    )
    assert get_fix_codes(result) == {"pad-prefix"}
    assert 796 < result.plan.workloads[0].pad_tokens < 1000


def test_optimize_trims_prompt_just_over_long_context_threshold(optimize):
    response = {"model": "grok-4.5", "usage": {"prompt_tokens": 210_000, "completion_tokens": 0}}
    rows = [{"timestamp": START_TIME + seconds, "provider": "xai", "response": response} for seconds in (0, 9)]
    assert optimize(rows).plan.workloads[0].trim_to_tokens == 199_999


# Validation


def test_optimize_finds_no_fix_for_single_call(optimize):
    assert not optimize(build_periodic_rows(60, call_count=1)).fixes


def test_optimize_marks_fix_unconfirmed_without_holdout(optimize):
    result = optimize(build_periodic_rows(3000, call_count=5))
    assert not result.fixes[0].confirmed
    assert any("too short" in notice for notice in result.notices)


def test_optimize_drops_fix_that_loses_on_holdout(optimize):
    holdout_rows = [build_usage_row(1e6 + index * 50_000, write=10_000) for index in range(10)]
    assert "lifetime" not in get_fix_codes(optimize(build_periodic_rows(3000, call_count=20) + holdout_rows))


def test_optimize_keeps_repair_if_holdout_lacks_its_fault(optimize):
    # Each user's prefix is cached by the time the holdout starts.
    names = ("Ann", "Bob", "Cyrus", "Dee", "Eve", "Flo") * 4
    rows = [
        build_request_row(5 * number, f"User: {name}. {SYSTEM_TEXT}", f"Question {number}")
        for number, name in enumerate(names)
    ]
    (fix,) = optimize(rows).fixes
    assert (fix.fix, fix.confirmed) == ("move-volatile", False)


def test_optimize_validates_on_all_calls_after_searching_sample(optimize, monkeypatch):
    monkeypatch.setattr(sampling, "SEARCH_CALL_BUDGET", 30)
    monkeypatch.setattr(sampling, "MIN_SAMPLE_CALLS", 30)
    monkeypatch.setattr(evaluator, "MAX_CACHED_REPLAY_CALLS", 100)
    (fix,) = optimize(build_periodic_rows(3000, call_count=300)).fixes
    # 300 writes at $0.025, against one at $0.04 and 299 reads at $0.002.
    assert (fix.fix, fix.usd) == ("lifetime", Decimal("7.5") - Decimal("0.638"))


def test_optimize_claims_no_saving_if_replay_is_inaccurate(optimize):
    system, response = generate_text(3000), build_usage_row(0, write=3290, uncached=10)["response"]
    offsets = [burst * 3000 + index * 20 for burst, index in product(range(10), range(3))]
    result = optimize([build_request_row(seconds, system, f"{seconds}?", response=response) for seconds in offsets])
    assert (result.fixes, {fix.usd for fix in result.unproven}) == ((), {None})
    assert any("poorly" in notice for notice in result.notices)


def test_optimize_reports_upper_bound_for_best_effort_cache(optimize):
    result = optimize(build_app_rows(["clock"], "openai"), model="gpt-4o")
    assert result.fixes
    assert any("upper bound" in notice for notice in result.notices)


def test_optimize_reports_range_if_links_are_guessed(optimize):
    generator, rows = random.Random(0), []
    for _ in range(40):
        seconds, prompt_tokens, read = generator.uniform(0, 3600), generator.randint(9000, 42_000), 0
        for _ in range(8):
            rows.append(build_usage_row(seconds, read, prompt_tokens - read, uncached=3))
            gap_seconds = generator.choice([20, 20, generator.uniform(400, 3000)])
            seconds, read = seconds + gap_seconds, prompt_tokens if gap_seconds < 300 else 0
            prompt_tokens += generator.randint(100, 2000)
    result = optimize(rows)
    assert result.range.low < result.optimized_total < result.range.high


@pytest.mark.parametrize("seed", range(4))
def test_optimize_is_within_one_percent_of_exhaustive_search(seed, optimize, write_log):
    """The same three conversations recur on three days, so that the training calls predict the holdout."""
    generator, rows = random.Random(seed), []
    gap_choices = [30, 420, 900, 2500, 5000]
    gaps = [generator.choices(gap_choices, [generator.random() for _ in gap_choices], k=3) for _ in range(3)]
    starts = [generator.uniform(0, 9000) for _ in gaps]
    turn_tokens, system = generator.choice([20, 900]), generate_prose(generator, 1500)
    for day, (start, conversation_gaps) in product(range(3), zip(starts, gaps, strict=True)):
        seconds, history, text_generator = day * 10 * DAY_SECONDS + start, [], random.Random(start)
        for gap_seconds in (0, *conversation_gaps):
            seconds += gap_seconds
            history.append({"role": "user", "content": f"{day} {generate_prose(text_generator, turn_tokens)}"})
            rows.append(build_request_row(seconds, system, "", session=f"{day} {start}"))
            rows[-1]["request"] |= {"messages": list(history), "cache_control": {"type": "ephemeral"}}
            history.append({"role": "assistant", "content": "Done."})

    layouts = [(), *((Breakpoint(*arguments),) for arguments in product(("system[0]", Anchor.LAST), TtlIndex))]
    layouts += [
        (Breakpoint("system[0]", first), Breakpoint(Anchor.LAST, last))
        for first, last in product(TtlIndex, TtlIndex)
        if first >= last
    ]
    schedules = [*product([285], [1, 2, 3, 4, 6, 8, 9, 12, 17]), *product([3420], [1, 2, 3])]
    keep_alives = [None, *(KeepAlive(target, *schedule) for target, schedule in product(PingTarget, schedules))]
    calls = load_linked_calls(write_log(rows))
    ((workload, call_indexes),) = detect_workloads(calls, None)
    compute_cost = evaluator.PolicyEvaluator(workload, calls, call_indexes).compute_cost
    lowest_cost = min(
        compute_cost(Policy(breakpoints=layout, keep_alive=keep_alive)).total
        for layout, keep_alive in product(layouts, keep_alives)
    )
    assert optimize(rows).optimized_total <= lowest_cost * Decimal("1.01")


@pytest.mark.parametrize("model", [None, "claude-sonnet-4-5", "gpt-6-sol"])
def test_call_costs_match_ledger(model, write_log):
    """The prompts cross long-context thresholds, and the pings and the change of tokenizer alter the counts."""
    rows = [build_usage_row(420 * index, write=150_000 + 9001 * index, session="s") for index in range(24)]
    for index, row in enumerate(rows):
        row["response"]["usage"]["output_tokens"] = 101 + index
    calls = load_linked_calls(write_log(rows))
    endpoint = calls.catalog.resolve_endpoint(model) if model else None
    ((workload, call_indexes),) = detect_workloads(calls, endpoint)
    policy = Policy(keep_alive=KeepAlive(PingTarget.CONVERSATION, 285, 2))
    result = evaluator.PolicyEvaluator(workload, calls, call_indexes, endpoint).get_replay(policy)
    expected = Ledger(result.rated_calls, result.predicted_usage).get_call_costs()["cost"].to_list()
    assert costs.price_directly(result) == expected
    assert costs.price_replay(result).to_list() == expected


# Workloads and totals


def test_optimize_filters_savings_by_where(write_log):
    rows = [row | {"tags": {"team": "ab"[index % 2]}} for index, row in enumerate(build_periodic_rows(3000))]
    result = cachebill.optimize(write_log(rows), where=["tag:team=b"])
    # Team a makes the one write. Team b's 15 writes at $0.025 become reads at $0.002.
    assert (result.cost.total, result.optimized_total) == (Decimal("0.375"), Decimal("0.03"))
    assert [(fix.usd, fix.calls) for fix in result.fixes] == [(Decimal("0.345"), 15)]


def test_optimize_plans_each_workload_separately(optimize):
    frequent_rows = [build_request_row(number * 60, generate_text(2000, seed=1), f"{number}?") for number in range(20)]
    sparse_rows = [build_request_row(number * 3000, generate_text(2000, seed=2), f"{number}!") for number in range(20)]
    result = optimize(frequent_rows + sparse_rows)
    assert {workload.lifetime for workload in result.plan.workloads} == {"1h", None}
    applied = [cachebill.apply(result, rows[0]["request"]) for rows in (frequent_rows, sparse_rows)]
    assert [request["system"][0]["cache_control"].get("ttl") for request in applied] == [None, "1h"]


def test_optimize_saving_does_not_depend_on_other_workloads(optimize):
    def get_savings(rows):
        return [fix.usd for fix in optimize(rows).fixes if fix.workload.startswith("claude-sonnet-5")]

    # One template, whose volatile part has the same length in characters in both workloads, but not in tokens.
    rows = build_volatile_rows("claude-sonnet-5", "Today it is about {:02}.".format)
    other_rows = build_volatile_rows("claude-opus-5", "1,2,3,4,5,6,7,8,9,{:02}.".format, -3600, call_count=20)
    assert get_savings(rows + other_rows) == get_savings(rows) != []


def test_optimize_fixes_do_not_depend_on_file_names(write_log):
    rows = build_volatile_rows("claude-sonnet-5", lambda index: f"{index}," * (index + 1), call_count=130)

    def get_fixes(first_name, second_name):
        return cachebill.optimize([write_log(rows[:65], first_name), write_log(rows[65:], second_name)]).fixes

    assert get_fixes("a.jsonl", "b.jsonl") == get_fixes("b.jsonl", "a.jsonl") != ()


def test_optimize_plan_does_not_depend_on_row_order(optimize):
    """The same system prompt is `system[0]` for Claude and `messages[0].content` for GPT."""
    claude_rows = [
        build_request_row(20 * number, SYSTEM_TEXT, generate_text(500, seed=number + 1)) for number in range(15)
    ]
    for row in claude_rows:
        del row["request"]["system"][0]["cache_control"]
    messages = [{"role": "system", "content": SYSTEM_TEXT}, {"role": "user", "content": "Why?"}]
    gpt_row = {
        "timestamp": START_TIME + 999,
        "provider": "openai",
        "request": {"model": "gpt-4o", "messages": messages},
    }
    for rows in ([*claude_rows, gpt_row], [gpt_row, *claude_rows]):
        (workload,) = optimize(rows).plan.workloads
        assert [breakpoint.at for breakpoint in workload.breakpoints] == ["system[0]"]


def test_optimize_lists_decisions_outside_total(optimize):
    response = {"model": "deepseek-v4-pro", "usage": {"prompt_tokens": 1_000_000, "completion_tokens": 0}}
    result = optimize([{"timestamp": "2026-12-07T02:00:00Z", "provider": "deepseek", "response": response}])
    # $1.32 in peak hours and half that outside them. The Flash model's peak rate is $0.30.
    savings = {decision.fix: decision.usd for decision in result.decisions}
    assert savings == {"off-peak": Decimal("0.66"), "cheaper-model": Decimal("1.02")}
    assert result.optimized_total == Decimal("1.32")


def test_optimize_total_includes_explicit_cache_storage(optimize):
    gemini_row = {
        "url": "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-pro:generateContent",
        "request": {"cachedContent": "cachedContents/a", "contents": [{"parts": [{"text": "Why?"}]}]},
        "response": {"usageMetadata": {"promptTokenCount": 100_000, "cachedContentTokenCount": 100_000}},
    }
    gemini_rows = [gemini_row | {"timestamp": START_TIME + seconds} for seconds in (0, 7200)]
    result = optimize(build_periodic_rows(3000) + gemini_rows)
    # Claude: one write at $0.04 and 29 reads at $0.002. Gemini: 200,000 reads at $0.075 a million, and 100,000 tokens
    # stored for two hours at $4.50 a million token-hours.
    assert result.optimized_total == Decimal("0.098") + Decimal("0.015") + Decimal("0.9")
    assert any("storage" in notice for notice in result.notices)


def test_report_does_not_show_simulated_waste_as_fraction_of_bill(write_log, run):
    rows = [build_request_row(30 * number, f"It is 10:0{number}. {SYSTEM_TEXT}", "Why?") for number in range(5)]
    rows.append(build_usage_row(0, uncached=1_000_000, model="claude-opus-5"))
    assert re.search(r"isses cost \$[\d.]+, simulated\.", run("report", write_log(rows)).stdout)


def test_optimize_pings_long_ttl_prefix_when_gaps_just_exceed_it():
    """The 1h TTL alone loses to every other policy here, and wins with one ping in each gap."""
    rows = [build_request_row(index * 3700, generate_text(2000), f"Question {index}") for index in range(14)]
    [workload] = cachebill.optimize(rows).plan.workloads
    assert (workload.lifetime, workload.keep_alive.at_most) == ("1h", 1)
