"""Links and entries inferred from usage alone. Sonnet 5 costs $2 a million, $0.20 to read and $2.50 or $4 to write."""

from decimal import Decimal

import pytest

import cachebill
from cachebill.core.call import Call, Labels
from cachebill.core.usage import Usage
from cachebill.replay.linking import NO_CALL
from cachebill.replay.policies import Policy
from cachebill.replay.scenario import Scenario, replay
from tests.replay.builders import CLAUDE, START_TIME, build_usage_row, link_calls, link_log


@pytest.fixture
def predict_reads(write_log):
    return lambda rows, **changes: [
        call.read for call in cachebill.simulate(write_log(rows), calls=True, **changes).per_call
    ]


@pytest.fixture
def infer_predecessors(write_log):
    return lambda rows: list(link_log(write_log(rows)).predecessors)


@pytest.mark.parametrize("session", ["s", None])
def test_long_ttl_restores_read_after_expiry(session, write_log):
    rows = [
        build_usage_row(0, write=10_000, session=session),
        build_usage_row(60, read=10_000, write=1000, session=session),
        build_usage_row(1000, write=12_000, session=session),
    ]
    result = cachebill.simulate(write_log(rows), ttl="1h")
    # 12,000 written at $4 and 21,000 read at $0.20; as logged, 23,000 written at $2.50 and 10,000 read.
    assert (result.cost.total, result.observed.cost.total) == (Decimal("0.0522"), Decimal("0.0595"))
    assert (result.evidence, result.fidelity.exact) == ("inferred", 3)


def test_long_ttl_restores_reads_without_session_when_every_turn_expired(predict_reads):
    rows = [build_usage_row(600 * turn, write=10_000 + 500 * turn, output=100) for turn in range(4)]
    assert predict_reads(rows, ttl="1h") == [0, 10_000, 10_500, 11_000]


def test_short_ttl_loses_reads_after_long_gaps(predict_reads):
    rows = [
        build_usage_row(0, write=10_000, session="s", is_long=True),
        build_usage_row(60, read=10_000, write=1000, session="s", is_long=True),
        build_usage_row(1000, read=11_000, write=1000, session="s", is_long=True),
    ]
    assert predict_reads(rows, ttl="5m") == [0, 10_000, 0]


def test_long_ttl_restores_nothing_when_live_entries_are_missed(predict_reads):
    rows = [build_usage_row(seconds, write=10_000 + seconds, session="s") for seconds in (0, 20, 40, 1000)]
    assert predict_reads(rows, ttl="1h") == [0] * 4


def test_inference_shares_static_prefix_that_one_conversation_read(predict_reads):
    rows = [
        build_usage_row(0, write=9000, session="a"),
        build_usage_row(1000, write=8500, session="b"),
        build_usage_row(1010, read=8000, write=700, session="c"),
        build_usage_row(2000, write=8200, session="d"),
    ]
    assert predict_reads(rows) == [0, 0, 8000, 0]
    assert predict_reads(rows, ttl="1h") == [0, 8000, 8000, 8000]


@pytest.mark.parametrize(("second_read", "expected_read"), [(8000, 8000), (0, 0)])
def test_inference_assumes_static_prefix_only_if_most_conversations_read_it(second_read, expected_read, predict_reads):
    rows = [
        build_usage_row(0, write=9000, session="a"),
        build_usage_row(10, read=8000, write=700, session="b"),
        build_usage_row(20, read=second_read, write=8600 - second_read, session="c"),
        build_usage_row(1000, write=8200, session="d"),
    ]
    assert predict_reads(rows, ttl="1h")[-1] == expected_read


@pytest.mark.parametrize(("prompt_tokens", "expected_read"), [(50_000, 20_000), (100_000, 0)])
def test_inference_starts_conversation_without_session_after_large_growth(prompt_tokens, expected_read, predict_reads):
    rows = [
        build_usage_row(0, write=19_000),
        build_usage_row(10, read=19_000, write=1000),
        build_usage_row(600, write=prompt_tokens),
    ]
    assert predict_reads(rows, ttl="1h")[-1] == expected_read


def test_inference_prefers_expired_tail_to_similar_live_tail_without_session(infer_predecessors):
    rows = [
        build_usage_row(0, write=19_000),
        build_usage_row(10, read=19_000, write=1000),
        build_usage_row(200, write=5000),
        build_usage_row(210, read=5000, write=15_300),
        build_usage_row(400, write=21_000),
    ]
    assert infer_predecessors(rows)[-1] == 1


def test_explain_reports_expired_static_prefix_despite_old_prompt_of_equal_size(write_log):
    rows = [
        build_usage_row(0, write=9000, session="a"),
        build_usage_row(10, read=8000, write=700, session="b"),
        build_usage_row(3000, write=8500, session="c"),
        build_usage_row(6000, write=9000, session="d"),
    ]
    # Two calls wrote 8,000 tokens at $2.50 a million that they could have read at $0.20.
    assert cachebill.explain(write_log(rows)).waste == Decimal("0.0368")


def test_inference_keeps_questions_after_static_prefix_independent(predict_reads):
    questions = [build_usage_row(100 * index, read=8000, write=100 + index * 37 % 90) for index in range(1, 30)]
    assert set(predict_reads([build_usage_row(0, write=8100), *questions], ttl="1h")[1:]) == {8000}


def test_inference_separates_parallel_sub_agents_in_one_session(infer_predecessors):
    rows = [
        build_usage_row(0, write=5000, session="s"),
        build_usage_row(1, write=5200, session="s"),
        build_usage_row(10, read=5000, write=900, session="s"),
        build_usage_row(11, read=5200, write=100, session="s"),
    ]
    assert infer_predecessors(rows) == [NO_CALL, NO_CALL, 0, 1]


def build_two_threads(first_output, second_output):
    """Return two open conversations of 10,000 and 10,100 tokens in one session, as calls 2 and 3."""
    return [
        build_usage_row(0, write=5000, session="s"),
        build_usage_row(1, write=5200, session="s"),
        build_usage_row(10, read=5000, write=5000, output=first_output, session="s"),
        build_usage_row(10, read=5200, write=4900, output=second_output, session="s"),
    ]


def test_inference_prefers_tail_whose_response_fits_in_prompt(infer_predecessors):
    # The prompt is 300 tokens longer than call 2 with its response, and 50 shorter than call 3 with its response.
    rows = [*build_two_threads(200, 450), build_usage_row(1000, write=10_500, session="s")]
    assert infer_predecessors(rows)[-1] == 2


@pytest.mark.parametrize(("prompt_tokens", "expected_predecessor"), [(9900, 0), (9700, NO_CALL)])
def test_inference_links_thread_that_shrank_by_at_most_two_percent(prompt_tokens, expected_predecessor):
    calls = [
        Call(CLAUDE, Usage(write_short=tokens), START_TIME + seconds, Labels(session="s", thread="sub-agent"))
        for seconds, tokens in ((0, 10_000), (10, prompt_tokens))
    ]
    assert link_calls(calls).predecessors[1] == expected_predecessor


@pytest.mark.parametrize(("other_tokens", "expected"), [(10_500, [NO_CALL, 0, 1]), (12_000, [NO_CALL, NO_CALL, 0])])
def test_inference_follows_conversation_through_other_model_if_sizes_allow(other_tokens, expected, infer_predecessors):
    rows = [
        build_usage_row(0, write=10_000, session="s"),
        build_usage_row(10, write=other_tokens, session="s", model="claude-opus-5"),
        build_usage_row(20, read=10_000, write=1000, session="s"),
    ]
    assert infer_predecessors(rows) == expected


def test_accuracy_excludes_read_of_entry_from_before_log(write_log):
    rows = [
        build_usage_row(0, read=8000, write=100, session="s"),
        build_usage_row(9, read=8100, write=100, session="s"),
    ]
    result = cachebill.simulate(write_log(rows))
    assert (result.fidelity.warm, result.fidelity.calls, result.fidelity.exact) == (1, 1, 1)
    assert result.cost.total == result.observed.cost.total


def test_range_reaches_unguessed_total_for_one_guess(write_log):
    rows = [
        build_usage_row(0, write=20_000),
        build_usage_row(10, read=20_000, write=5000),
        build_usage_row(1500, write=26_000),
    ]
    result = cachebill.simulate(write_log(rows), ttl="1h")
    # Linked, 26,000 are written at $4 and 45,000 read at $0.20. Unlinked, 51,000 are written and 20,000 read.
    assert (result.cost.total, result.range.high) == (Decimal("0.113"), Decimal("0.208"))
    assert result.range.low == round(Decimal("0.113") ** 2 / Decimal("0.208"), 8)


def test_range_narrows_for_many_guesses(write_log):
    rows = [build_usage_row(600 * turn, write=10_000 + 100 * turn, output=50) for turn in range(41)]
    result = cachebill.simulate(write_log(rows), ttl="1h")
    # Linked, 14,000 are written at $4 and 478,000 read at $0.20; unlinked, all 492,000 are written. Output is $0.0205.
    linked_total, unlinked_total = 0.056 + 0.0956 + 0.0205, 1.968 + 0.0205
    assert float(result.cost.total) == pytest.approx(linked_total)
    assert float(result.range.high) == pytest.approx(linked_total * (unlinked_total / linked_total) ** 0.2)


@pytest.mark.parametrize("session", ["", "s", "s{}"])
def test_inference_treats_simultaneous_equal_writes_as_burst(session, write_log):
    rows = [build_usage_row(index / 20, write=10_000, session=session.format(index) or None) for index in range(5)]
    calls = link_log(write_log([*rows, build_usage_row(1, read=10_000, write=50)]))
    result = replay(calls)
    assert result.outcomes["miss_reason"].to_list() == [None, *["in-flight"] * 4, None]
    assert (result.predicted_usage["read"].to_list(), calls.guess_count) == ([0] * 5 + [10_000], 4)
    prewarmed = replay(calls, Scenario(policy=Policy(prewarm=True))).predicted_usage
    assert prewarmed["read"].to_list() == [10_000] * 6 + [0]
    assert prewarmed.filter("is_ping")["write_short"].to_list() == [10_000]


def test_replay_keeps_logged_usage_when_output_exceeds_32_bits(write_log):
    def build_row(seconds, prompt_tokens, read, output):
        usage = {"prompt_tokens": prompt_tokens, "prompt_cache_hit_tokens": read, "completion_tokens": output}
        response = {"model": "deepseek-chat", "usage": usage}
        return build_usage_row(seconds, session="s", provider="deepseek", response=response)

    path = write_log([build_row(0, 2048, 0, 3_000_000_000), build_row(10, 4096, 2048, 10)])
    assert cachebill.simulate(path).tokens == cachebill.bill(path).tokens
