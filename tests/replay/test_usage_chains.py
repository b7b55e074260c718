"""The links that column expressions make equal those of the loop, which handles every other call."""

import random

import polars as pl
import pytest

from cachebill.core.call import Call, Endpoint, Labels
from cachebill.core.usage import Usage
from cachebill.rates.cache_models import TtlIndex
from cachebill.replay import usage_chains
from cachebill.replay.policies import Policy
from cachebill.replay.scenario import Scenario, replay
from tests.replay.builders import CLAUDE, GPT, START_TIME, link_calls

BEST_EFFORT_ENDPOINTS = Endpoint("gpt-4.1", "openai", "chat"), Endpoint("deepseek-chat", "deepseek", "chat")
STATIC_PREFIX_TOKENS = 6400


def generate_conversation(rng, session, fault_rate):
    """Yield calls with expiries and repeated prompts and, at `fault_rate`, misses, compactions and model changes."""
    endpoints = CLAUDE, GPT, *BEST_EFFORT_ENDPOINTS
    endpoint, is_long, is_uncached = rng.choice(endpoints), rng.random() < 0.2, rng.random() < 0.1
    time, cached = START_TIME + rng.uniform(0, 20_000), rng.choice([0, STATIC_PREFIX_TOKENS])
    tokens = STATIC_PREFIX_TOKENS + rng.randint(200, 900)
    for _ in range(rng.randint(1, 14)):
        output = rng.randint(10, 300)
        if is_uncached or endpoint in BEST_EFFORT_ENDPOINTS:
            read = 0 if is_uncached else cached // 128 * 128
            usage = Usage(tokens - read, read, output=output)
        else:
            usage = Usage(3, cached, (tokens - cached) * (not is_long), (tokens - cached) * is_long, output)
        yield Call(endpoint, usage, time, Labels(session=session))
        gap_seconds = rng.uniform(1, 250) if rng.random() < 0.75 else rng.uniform(3700, 5000)
        time, cached = time + gap_seconds, tokens if gap_seconds < 300 else rng.choice([0, STATIC_PREFIX_TOKENS])
        tokens += rng.choice([0, rng.randint(1, 2000), rng.randint(1, 2000)])
        if rng.random() < fault_rate:
            cached = rng.choice([0, STATIC_PREFIX_TOKENS, min(cached, STATIC_PREFIX_TOKENS + 150)])
            tokens = rng.choice([tokens, tokens, STATIC_PREFIX_TOKENS + rng.randint(200, 900)])
            endpoint = rng.choice([endpoint, endpoint, rng.choice(endpoints)])


def summarize_inference(calls):
    linked = link_calls(calls)
    predictions = replay(linked, Scenario(policy=Policy(ttl_index=TtlIndex.LONG))).counts
    return list(linked.predecessors), predictions.select("read", "write_short", "write_long", "shared_tokens").rows()


@pytest.mark.parametrize("fault_rate", [0, 0.15])
@pytest.mark.parametrize("seed", range(8))
def test_chains_change_no_link_or_prediction_with_session_ids(seed, fault_rate, monkeypatch):
    rng = random.Random(seed)
    calls = [call for index in range(60) for call in generate_conversation(rng, f"s{index}", fault_rate)]
    classify_links, chained_counts = usage_chains._classify_links, []

    def classify_without_chains(calls, rows):
        rows = classify_links(calls, rows)
        chained_counts.append(rows["is_chained"].sum())
        return rows.with_columns(is_chained=pl.lit(False))

    expected = summarize_inference(calls)
    monkeypatch.setattr(usage_chains, "_classify_links", classify_without_chains)
    assert summarize_inference(calls) == expected
    assert chained_counts[0] > len(calls) / 3


def test_chain_without_session_ids_keeps_interleaved_conversations_apart():
    calls = [
        Call(CLAUDE, Usage(0, (base + 100 * (turn - 1)) * bool(turn), 100 if turn else base), START_TIME + 10 * turn)
        for turn in range(6)
        for base in (5000, 5030, 5060)
    ]
    assert list(link_calls(calls).predecessors) == [-1, -1, -1, *range(15)]
