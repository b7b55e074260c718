"""Policies, and the frames of a replay."""

import pytest

from cachebill.core.call import Call, Labels
from cachebill.core.usage import Usage
from cachebill.rates.cache_models import TtlIndex
from cachebill.rates.rules import CacheRules
from cachebill.replay.policies import Anchor, Breakpoint, KeepAlive, PingTarget, Policy
from cachebill.replay.scenario import Scenario, replay
from tests.replay.builders import CLAUDE, GPT, START_TIME, LogBuilder, build_block, build_system, link_calls

SYSTEM = build_system(2000, "short")


def replay_policy(log, **policy):
    return replay(log.link_calls(), Scenario(policy=Policy(**policy)))


@pytest.mark.parametrize(
    ("max_pings", "expected_ping_seconds", "expected_read"),
    [(2, [280, 560, 1280, 1560], 0), (3, [280, 560, 840], 2000)],
)
def test_keep_alive_pings_until_next_call_or_limit(max_pings, expected_ping_seconds, expected_read):
    log = LogBuilder(CLAUDE).add_call(0, SYSTEM, session="s").add_call(1000, SYSTEM, session="s")
    result = replay_policy(log, keep_alive=KeepAlive(PingTarget.CONVERSATION, 280, max_pings))
    pings = result.predicted_usage.filter("is_ping")
    assert (pings["time"] - START_TIME).to_list()[: len(expected_ping_seconds)] == expected_ping_seconds
    assert (len(pings), set(pings["read"]), set(pings["output"])) == (2 * max_pings, {2000}, {0})
    assert result.get_usage(1).read == expected_read


def test_keep_alive_pings_static_prefix_once_for_all_conversations():
    log = LogBuilder(CLAUDE)
    for seconds, session in ((0, "a"), (10, "b")):
        log.add_call(seconds, SYSTEM, build_block(session, 500, "short"), session=session)
    pings = replay_policy(log, keep_alive=KeepAlive(PingTarget.STATIC_PREFIX, 280, 1)).predicted_usage.filter("is_ping")
    assert pings.select("call_index", "uncached", "read").rows() == [(1, 0, 2000)]


def test_replay_sends_no_ping_to_model_without_cache():
    calls = link_calls([Call(CLAUDE, Usage(write_short=10_000), START_TIME)])
    policy = Policy(prewarm=True, keep_alive=KeepAlive(PingTarget.CONVERSATION, 60, 2))
    assert replay(calls, Scenario(policy=policy)).ping_count == 2
    assert (
        replay(calls, Scenario(policy=policy, transform_rules=lambda _: CacheRules(mechanism="none"))).ping_count == 0
    )


def test_policy_breakpoints_replace_logged_ones():
    log = LogBuilder(CLAUDE).add_call(0, SYSTEM, build_block("question", 500))
    breakpoints = Breakpoint(Anchor.STATIC_PREFIX, TtlIndex.LONG), Breakpoint(Anchor.LAST)
    usage = replay_policy(log, breakpoints=breakpoints).get_usage(0)
    assert (usage.write_long, usage.write_short) == (2000, 500)


def test_policy_padding_lifts_prefix_to_minimum():
    log = LogBuilder(CLAUDE).add_call(0, build_system(1000, "short")).add_call(10, build_system(1000, "short"))
    assert [replay_policy(log, padding_tokens=tokens).get_usage(1).read for tokens in (23, 24)] == [0, 1024]


@pytest.mark.parametrize(("prompt_tokens", "expected_tokens"), [(2200, 2000), (2201, 2201)])
def test_policy_trims_only_prompts_within_ten_percent_of_limit(prompt_tokens, expected_tokens):
    calls = link_calls([Call(CLAUDE, Usage(write_short=prompt_tokens), START_TIME)])
    assert replay(calls, Scenario(policy=Policy(trim_to_tokens=2000))).get_usage(0).prompt == expected_tokens


@pytest.mark.parametrize(("label", "policy_field"), [("cache_key", "merge_cache_keys"), ("account", "merge_accounts")])
def test_policy_merges_scopes(label, policy_field):
    log = LogBuilder(GPT).add_call(0, SYSTEM, **{label: "a"}).add_call(10, SYSTEM, **{label: "b"})
    assert [replay_policy(log, **{policy_field: merges}).get_usage(1).read for merges in (False, True)] == [0, 2000]


def test_predictions_explain_expired_entry():
    outcomes = LogBuilder(CLAUDE).add_call(0, SYSTEM).add_call(400, SYSTEM).replay_calls().outcomes
    rows = outcomes.select("miss_reason", "shared_tokens", "source_index", "idle_seconds").rows()
    assert rows == [(None, 0, None, 0.0), ("expired", 2000, 0, 400.0)]


def test_predictions_hold_only_calls_of_scenario():
    log = LogBuilder(CLAUDE).add_call(0, SYSTEM).add_call(10, SYSTEM).add_call(20, SYSTEM)
    predictions = replay(log.link_calls(), Scenario(call_indexes=[1, 2])).counts
    assert predictions.select("call_index", "read", "source_index").rows() == [(1, 0, -1), (2, 2000, 1)]


def test_baseline_usage_keeps_logged_counts():
    calls = [Call(CLAUDE, Usage(write_short=2000), START_TIME + seconds, Labels(session="s")) for seconds in (0, 1000)]
    result = replay(link_calls(calls), Scenario(policy=Policy(ttl_index=TtlIndex.LONG)))
    assert result.predicted_usage["read"].to_list() == [0, 2000]
    assert result.baseline_usage.select("read", "write_short", "is_logged").rows() == [(0, 2000, True)] * 2
