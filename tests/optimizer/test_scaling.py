"""Results that must not depend on the size of the log, or on which code path that size selects."""

from decimal import Decimal
from random import Random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cachebill
from cachebill.core.calls import to_array
from cachebill.optimizer import evaluator, pipeline, sampling
from cachebill.replay import scenario
from cachebill.replay.scenario import Scenario, replay
from cachebill.replay.subsets import extract_calls
from tests.optimizer.builders import build_app_rows
from tests.replay.builders import build_usage_row, link_log
from tests.replay.random_traffic import choose_policy, generate_usage_rows

WEEK_SECONDS = 7 * 86_400


def build_week(week):
    """Return 60 conversations, the same in every week, in which one gap in four outlasts the TTL."""
    random, rows = Random(0), []
    for number in range(60):
        seconds, size, is_live = week * WEEK_SECONDS + 1200 * number, 9000, number > 0
        for turn in range(8):
            read, size = size if is_live else 0, size + random.randint(400, 3000)
            labels = {"tags": {"team": f"t{number % 2}"}}
            rows.append(build_usage_row(seconds, read, size - read, 3, 100, f"s{week}-{number}", **labels))
            is_live = turn % 4 != 2
            seconds += 30 if is_live else 400
    return rows


@pytest.fixture
def as_large_log(monkeypatch):
    """Lower the thresholds, so that a few thousand calls are sampled, extracted and replayed in Polars."""
    monkeypatch.setattr(sampling, "SEARCH_CALL_BUDGET", 480)
    monkeypatch.setattr(sampling, "MIN_SAMPLE_CALLS", 480)
    monkeypatch.setattr(scenario, "MIN_COLUMNAR_CALLS", 1000)
    monkeypatch.setattr(pipeline, "MAX_CALLS_FOR_EXACT_BOUND", 1000)


def test_optimize_saves_ten_times_as_much_on_traffic_repeated_ten_times(write_log, as_large_log):
    once = cachebill.optimize(write_log(build_week(0)))
    path = write_log([row for week in range(10) for row in build_week(week)])
    repeated = cachebill.optimize(path)
    assert once.fixes
    assert [(fix.fix, 10 * fix.usd) for fix in once.fixes] == [(fix.fix, fix.usd) for fix in repeated.fixes]
    assert cachebill.simulate(path, plan=repeated.plan).cost.total == repeated.plan_total
    assert repeated.lower_bound_total == pytest.approx(10 * once.lower_bound_total, rel=Decimal("0.03"))
    assert not any("sample" in notice for notice in once.notices)
    assert any("sample of 480 calls" in notice and "lower bound" in notice for notice in repeated.notices)


def test_report_bounds_small_workload_exactly_beside_sampled_one(write_log, as_large_log):
    small = [build_usage_row(420 * turn, 0, 9000 + turn, session="other", model="claude-opus-5") for turn in range(20)]
    expected = cachebill.report(write_log(small)).lower_bound_total
    path = write_log([*small, *(row for week in range(3) for row in build_week(week))])
    assert cachebill.report(path, where="model=claude-opus-5").lower_bound_total == expected


def test_report_gives_best_fix_of_where_for_each_of_many_groups(write_log):
    path = write_log([row for week in range(2) for row in build_week(week)])
    groups = cachebill.report(path, by="session").groups
    assert len(groups) == 120
    assert all(group.best_fix for group in groups)
    for group in (groups[0], groups[-1]):
        selected = cachebill.report(path, where=f"session={group.key['session']}")
        assert group.best_fix == next(fix for fix in selected.fixes if fix.usd > 0)
        assert group.fix_saving == sum(fix.usd for fix in selected.fixes)


def test_optimize_gives_same_result_for_extracted_workloads(write_log, monkeypatch):
    path = write_log([*build_app_rows(["clock"], "anthropic"), *generate_usage_rows(1), *build_week(0)])
    monkeypatch.setattr(evaluator, "MIN_CALLS_TO_EXTRACT", 10**9)
    expected = cachebill.optimize(path)
    monkeypatch.setattr(evaluator, "MIN_CALLS_TO_EXTRACT", 0)
    assert cachebill.optimize(path) == expected
    assert expected.plan.workloads
    assert cachebill.simulate(path, plan=expected.plan).cost.total == expected.plan_total


@pytest.mark.parametrize("seed", range(3))
def test_extract_calls_keeps_replay_counts(seed, write_log):
    random, calls = Random(seed), link_log(write_log(generate_usage_rows(seed)))
    call_indexes = pl.Series("call_index", sorted(random.sample(range(len(calls)), len(calls) // 3)), pl.UInt32)
    subset, new_indexes = extract_calls(calls, call_indexes)
    for _ in range(10):
        policy = choose_policy(random, allows_adaptive_ttl=True)
        expected, result = (
            replay(table, Scenario(policy=policy, call_indexes=to_array(indexes))).counts
            for table, indexes in ((calls, call_indexes), (subset, new_indexes))
        )
        assert_frame_equal(result.drop("call_index", "source_index"), expected.drop("call_index", "source_index"))
