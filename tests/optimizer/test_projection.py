"""`SavingProjector`, on savings whose future is known."""

import random
from decimal import Decimal

import polars as pl
import pytest

from cachebill.core.money import to_cost
from cachebill.optimizer.projection import SavingProjector, measure_log_span
from tests.fault_injection import START_TIME

DAY_SECONDS = 86_400


def build_calls(day_count, get_daily_usd, get_call_count=lambda day: 100):
    """Return a time and a saving for each call of working days that start at 09:00. Day 0 is a Monday."""
    return [
        (START_TIME + day * DAY_SECONDS + 8 * 3600 * index / call_count, get_daily_usd(day) / call_count)
        for day in range(day_count)
        for call_count in [get_call_count(day)]
        for index in range(call_count)
    ]


def project_saving(calls, other_times=()):
    """Return the monthly saving of the workload `calls`, in a log that also has calls at `other_times`."""
    rows = sorted([*calls, *((time, None) for time in other_times)], key=lambda row: row[0])
    savings = [(index, to_cost(Decimal(usd))) for index, (_, usd) in enumerate(rows) if usd is not None]
    frame = pl.DataFrame(savings, schema={"call_index": pl.UInt32, "saving": pl.Int128}, orient="row")
    times = pl.Series([time for time, _ in rows], dtype=pl.Float64)
    projector = SavingProjector(times, measure_log_span(times))
    savings = projector.project_monthly_savings(frame.lazy().with_columns(key=0), lambda key: False)
    return savings if savings is None else float(savings.get(0, 0))


@pytest.mark.parametrize("faulty_day_count", [1, 2, 3, 10, 21])
def test_projection_uses_rate_since_fault_began(faulty_day_count):
    calls = build_calls(21, lambda day: 3 * (day >= 21 - faulty_day_count))
    assert project_saving(calls) == pytest.approx(90, rel=0.02)


@pytest.mark.parametrize(("first_day", "last_day"), [(0, 17), (0, 19), (8, 11)])
def test_projection_is_zero_if_fault_stopped(first_day, last_day):
    assert project_saving(build_calls(21, lambda day: 3 * (first_day <= day <= last_day))) == 0


def test_projection_keeps_rare_fault():
    calls = build_calls(15, lambda day: 0)
    calls[700] = (calls[700][0], 7)
    assert project_saving(calls) == 15  # Once in two weeks.


def test_projection_follows_fault_that_shrank():
    assert project_saving(build_calls(21, lambda day: 10 if day < 16 else 1)) == pytest.approx(30, rel=0.02)


def test_projection_is_zero_if_workload_ended():
    assert project_saving(build_calls(10, lambda day: 3), [time for time, _ in build_calls(21, lambda day: 0)]) == 0


def test_projection_starts_at_first_call_of_new_workload():
    calls = build_calls(21, lambda day: 3)
    assert project_saving(calls[-300:], [time for time, _ in calls]) == pytest.approx(90, rel=0.02)


@pytest.mark.parametrize("day_count", range(14, 21))
def test_projection_does_not_depend_on_last_weekday(day_count):
    calls = build_calls(day_count, lambda day: 7 * (day % 7 < 5), lambda day: 100 * (day % 7 < 5))
    other_times = [time for time, _ in build_calls(day_count, lambda day: 0)]
    assert project_saving(calls, other_times) == pytest.approx(150, rel=0.02)  # $35 a week.


def test_projection_discounts_new_fault_for_quiet_weekends():
    calls = build_calls(18, lambda day: 7 * (day >= 15), lambda day: 100 * (day % 7 < 5))
    assert project_saving(calls) == pytest.approx(150, rel=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_projection_averages_noise(seed):
    generator = random.Random(seed)
    daily_usd = [generator.uniform(0.5, 5.5) for _ in range(29)]
    assert project_saving(build_calls(29, daily_usd.__getitem__)) == pytest.approx(
        30 * sum(daily_usd[1:]) / 28, rel=0.01
    )


@pytest.mark.parametrize("age_days", [-200, -12, 200])
@pytest.mark.parametrize(("day_count", "expected_usd"), [(2, None), (8, pytest.approx(90, rel=0.02))])
def test_projection_ignores_outlying_call(age_days, day_count, expected_usd):
    calls, time = build_calls(day_count, lambda day: 3), START_TIME + age_days * DAY_SECONDS
    assert project_saving(calls, [time]) == project_saving([*calls, (time, 0)]) == expected_usd
