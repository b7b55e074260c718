"""Regressions: none on steady traffic, and an injected one with its team, release and day."""

import itertools
from dataclasses import replace
from datetime import UTC

from cachebill.api.analysis import AnalysisOptions, analyze
from cachebill.api.dataset import load_dataset
from cachebill.core.partitions import Partitions
from cachebill.diagnose import regressions
from tests.builders import build_usage_row
from tests.steady_traffic import DAY_SECONDS, SHAPES, generate_log

CASES = list(zip(range(20), itertools.cycle(SHAPES.values()), strict=False))


def find_regressions(rows, **options):
    dataset = load_dataset(rows, **options)
    analysis = analyze(dataset, AnalysisOptions())
    (found,) = regressions.find_regressions(Partitions([analysis.calls]), Partitions([analysis.all_misses]), UTC)
    return replace(analysis, all_regressions=found).list_regressions()


def has_false_alarm(seed, shape):
    return bool(find_regressions(generate_log(seed, shape, has_regression=False)[0]))


def is_regression_found(seed, shape):
    rows, team, day = generate_log(seed, shape, has_regression=True)
    actual = [
        (regressed.owner.get("team"), regressed.day, "release=2.0" in regressed.changed)
        for regressed in find_regressions(rows)
    ]
    return actual == [(team, day, True)]


def build_days(is_broken, day_count=16, **labels):
    """Return four conversations a day, each of four calls with 10,000 tokens. A healthy one has a hit rate of 75%."""
    return [
        build_usage_row(
            day * DAY_SECONDS + 1000 * number + 30 * turn,
            read=(read := 10_000 if turn and not is_broken(day) else 0),
            write=10_000 - read,
            session=f"{labels}-{day}-{number}",
            tags=labels,
        )
        for day, number, turn in itertools.product(range(day_count), range(4), range(4))
    ]


def test_steady_traffic_has_no_regression():
    assert sum(has_false_alarm(seed, shape) for seed, shape in CASES) <= 0.05 * len(CASES)


def test_injected_regression_is_found_with_team_release_and_day():
    assert sum(is_regression_found(seed, shape) for seed, shape in CASES) >= 0.95 * len(CASES)


def test_regression_has_end_and_cost_when_rolled_back():
    [regression] = find_regressions(build_days(lambda day: 8 <= day < 11))
    assert (str(regression.day), str(regression.ended)) == ("2026-12-15", "2026-12-18")
    assert (regression.cause, regression.hit_rate_after) == ("prefix-changed", 0)
    # 3 days x 4 conversations x 3 calls x 10,000 tokens, written at $2.50 and not read at $0.20 a million.
    assert float(regression.usd) == 0.828


def test_single_bad_day_is_not_a_regression():
    assert find_regressions(build_days(lambda day: day == 8)) == []


def test_new_team_with_low_hit_rate_is_not_a_regression():
    new_team = build_days(lambda day: True, team="new")[9 * 16 :]
    assert find_regressions(build_days(lambda day: False, team="old") + new_team) == []


def test_regression_names_app_within_team():
    rows = build_days(lambda day: day > 9, team="a", app="chat") + build_days(lambda day: False, team="b", app="chat")
    for app in range(9):
        rows += build_days(lambda day: False, team="a", app=f"batch-{app}")
    assert [regressed.owner for regressed in find_regressions(rows)] == [{"team": "a", "app": "chat"}]


def test_where_keeps_only_regressions_of_selected_calls():
    rows = build_days(lambda day: day > 9, team="a") + build_days(lambda day: False, team="b")
    assert [len(find_regressions(rows, where=f"team={team}")) for team in "ab"] == [1, 0]


def test_regression_is_found_on_last_day_of_short_log():
    [regression] = find_regressions(build_days(lambda day: day == 4, day_count=5))
    assert (str(regression.day), regression.calls) == ("2026-12-11", 16)
