"""The columnar replay, held equal to the sequential simulator."""

from random import Random

import pytest
from msgspec.structs import replace
from polars.testing import assert_frame_equal

from cachebill.rates.cache_models import TtlIndex
from cachebill.replay import scenario
from cachebill.replay.columnar import requests, simulator
from cachebill.replay.policies import KeepAlive, PingTarget, Policy
from cachebill.replay.scenario import Scenario, replay
from tests.replay.builders import CLAUDE, LogBuilder, build_system, build_usage_row, link_calls, link_log
from tests.replay.random_traffic import choose_policy, generate_trace_rows, generate_usage_rows

MARKER_MODELS = ("claude-sonnet-5", "claude-haiku-5-5")
OTHER_MODELS = ("gpt-6-sol", "deepseek-v4-flash", "gpt-4o", "grok-4")
RULE_OVERRIDES = (
    {},
    {},
    {"long_marker_extends": True},
    {"long_read_restarts": True},
    {"readable_in_flight": True},
    {"max_cached_tokens": 8000},
    {"ttls": ()},
)


def replay_both_ways(calls, changes, monkeypatch):
    """Return the columnar replay, having checked that the sequential one has the same predictions."""
    monkeypatch.setattr(scenario, "MIN_COLUMNAR_CALLS", len(calls) + 1)
    expected = replay(calls, changes)
    monkeypatch.setattr(scenario, "MIN_COLUMNAR_CALLS", 1)
    result = replay(calls, changes)
    assert_frame_equal(result.counts, expected.counts)
    assert_frame_equal(result.predicted_usage, expected.predicted_usage)
    assert_frame_equal(result.outcomes, expected.outcomes)
    assert list(result.columns.read) == list(expected.columns.read)
    return result


@pytest.mark.parametrize("seed", range(8))
def test_columnar_replay_matches_sequential(seed, write_log, monkeypatch):
    random, is_trace = Random(seed), seed % 4 == 3
    models = (*MARKER_MODELS, *OTHER_MODELS) if seed % 4 == 2 else MARKER_MODELS
    calls = link_log(write_log(generate_trace_rows(seed) if is_trace else generate_usage_rows(seed, models)))
    monkeypatch.setattr(requests, "BATCH_ROW_COUNT", 250)
    monkeypatch.setattr(simulator, "_MAX_ITERATIONS", 300)
    for _ in range(6):
        target = random.choice([*MARKER_MODELS, *OTHER_MODELS[:2], *[None] * (0 if is_trace else 6)])
        overrides = random.choice(RULE_OVERRIDES)
        changes = Scenario(
            policy=choose_policy(
                random, target in (*MARKER_MODELS, "gpt-6-sol") if target else models == MARKER_MODELS
            ),
            endpoint=target and calls.catalog.resolve_endpoint(target),
            call_indexes=random.choice([None, [index for index in range(len(calls)) if index % 7]]),
            transform_rules=lambda rules, overrides=overrides: replace(rules, **overrides),
        )
        assert replay_both_ways(calls, changes, monkeypatch).is_columnar


def test_columnar_replay_falls_back_if_iteration_does_not_converge(write_log, monkeypatch):
    """Each write starts a fixed 12-hour TTL, so when it ends depends on every earlier write."""
    calls = link_log(
        write_log([build_usage_row(1500 * index, *(5000, 0)[:: 1 if index else -1]) for index in range(900)])
    )
    changes = Scenario(policy=Policy(ttl_index=TtlIndex.LONG), endpoint=calls.catalog.resolve_endpoint("gpt-6-sol"))
    assert not replay_both_ways(calls, changes, monkeypatch).is_columnar


def test_columnar_replay_merges_with_calls_that_have_bodies(write_log, monkeypatch):
    log = LogBuilder(CLAUDE).add_call(0, build_system(3000, "short")).add_call(60, build_system(3000, "short"))
    calls = link_calls([*link_log(write_log(generate_usage_rows(0))), *log.calls], log.tree)
    result = replay_both_ways(
        calls, Scenario(policy=Policy(keep_alive=KeepAlive(PingTarget.CONVERSATION, 285, 2))), monkeypatch
    )
    assert result.ping_count
