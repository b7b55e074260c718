"""`simulate`, through the public interface."""

import json
from decimal import Decimal

import pytest

import cachebill
from benchmarks.accuracy import score_recordings
from tests.replay.builders import START_TIME, build_usage_row

INSTRUCTIONS = "Answer from the handbook, and keep it short. " * 300
MARKED_SYSTEM = [{"type": "text", "text": INSTRUCTIONS, "cache_control": {"type": "ephemeral"}}]
GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-pro:generateContent"


def build_claude_row(seconds, question, system=MARKED_SYSTEM, **usage):
    request = {"model": "claude-sonnet-5", "system": system, "messages": [build_user_message(question)]}
    return build_usage_row(seconds, **usage) | {"request": request}


def build_gpt_row(seconds, items, prompt_tokens, read=0, write=0, response_id=None, **request):
    details = {"cached_tokens": read, "cache_write_tokens": write}
    usage = {"input_tokens": prompt_tokens, "input_tokens_details": details, "output_tokens": 100}
    return {
        "timestamp": START_TIME + seconds,
        "url": "https://api.openai.com/v1/responses",
        "request": {"model": "gpt-6-sol", "input": items, **request},
        "response": {"id": response_id, "model": "gpt-6-sol", "usage": usage},
    }


def build_gemini_row(seconds, text, prompt_tokens, read, **request):
    return {
        "timestamp": START_TIME + seconds,
        "url": GEMINI_URL,
        "request": {"contents": [{"parts": [{"text": text}]}], **request},
        "response": {"usageMetadata": {"promptTokenCount": prompt_tokens, "cachedContentTokenCount": read}},
    }


def build_user_message(text):
    return {"role": "user", "content": text}


def build_trace_row(seconds, hash_ids):
    return {"timestamp": 1000 * seconds, "input_length": 512 * len(hash_ids), "output_length": 1, "hash_ids": hash_ids}


@pytest.fixture
def predict_counts(write_log):
    """Return a function from rows to each call's predicted read and write."""
    return lambda rows, **changes: [
        (call.read, call.write) for call in cachebill.simulate(write_log(rows), calls=True, **changes).per_call
    ]


@pytest.mark.parametrize(
    "usage",
    [
        {"read": 2777, "uncached": 40},
        {"read": 2817},
        {"write": 2817},
        {"uncached": 2817},
        {"read": 1500, "write": 1317},
    ],
)
def test_simulate_predicts_from_earlier_write_and_not_from_own_counts(usage, predict_counts):
    rows = [build_claude_row(0, "One?", write=2777, uncached=23), build_claude_row(10, "Two?", **usage)]
    assert predict_counts(rows)[1] == (2777, 0)


def test_simulate_detects_entry_from_before_log_with_bodies(write_log):
    rows = [build_claude_row(0, "One?", read=2777, uncached=23), build_claude_row(10, "Two?", read=2777, uncached=40)]
    accuracy = cachebill.simulate(write_log(rows)).fidelity
    assert (accuracy.warm, accuracy.calls, accuracy.exact, accuracy.read_error) == (1, 1, 1, 0)


def test_simulate_accepts_requests_without_responses_or_times(predict_counts):
    first, second = predict_counts([{"request": build_claude_row(0, text)["request"]} for text in ("One?", "Two?")])
    assert first == (0, second[0])
    assert 2000 < second[0] < 6000


def test_simulate_ttl_adds_breakpoints_to_unmarked_requests(predict_counts):
    rows = [build_claude_row(seconds, f"{seconds}?", system=INSTRUCTIONS, uncached=2800) for seconds in (0, 1000)]
    assert predict_counts(rows) == [(0, 0), (0, 0)]
    assert predict_counts(rows, ttl="1h")[1][0] > 2700


def test_simulate_ttl_off_gives_bill_without_caching(write_log):
    path = write_log([build_usage_row(0, write=10_000, output=100), build_usage_row(9, read=10_000, output=100)])
    result = cachebill.simulate(path, ttl="off")
    assert result.cost.total == result.observed.without_caching == Decimal("0.042")  # 20,000 at $2 and 200 at $10


@pytest.mark.parametrize("name", ["1h", "2h", "5m", "extended"])
def test_simulate_ttl_is_selected_by_length_whatever_its_name(name, write_log, tmp_path):
    rates = tmp_path / "rates.toml"
    ttls = f'[{{name = "default", seconds = 300}}, {{name = "{name}", seconds = 7200}}]'
    rates.write_text(f'[[cache]]\nname = "claude-sonnet-5"\nlifetimes = {ttls}\n')
    path = write_log([build_usage_row(5000 * turn, write=10_000 + 1000 * turn, session="s") for turn in range(2)])
    # 11,000 written at $4 and 10,000 read at $0.20; at 5 minutes, 21,000 written at $2.50.
    assert cachebill.simulate(path, ttl="2h", rates=rates).cost.total == Decimal("0.046")
    assert cachebill.simulate(path, ttl="5m", rates=rates).cost.total == Decimal("0.0525")


@pytest.mark.parametrize("ttl", ["12h", "soon", "0m"])
def test_simulate_refuses_ttl_that_no_model_offers(ttl, write_log, run):
    result = run("simulate", write_log([build_usage_row(0, write=2000)]), "--ttl", ttl)
    assert result.exit_code == 2
    assert f"claude-sonnet-5 offers 5m and 1h on this API and date, not {ttl}" in result.stderr


def test_simulate_leaves_model_unchanged_if_it_lacks_ttl(write_log):
    gpt_row = build_gpt_row(1, [build_user_message(INSTRUCTIONS)], 3003, write=3000)
    result = cachebill.simulate(write_log([build_usage_row(0, write=2000), gpt_row]), ttl="1h", calls=True)
    assert [(call.write, call.write_long) for call in result.per_call] == [(2000, 2000), (3000, 0)]
    assert any(notice.startswith("gpt-6-sol offers") for notice in result.notices)


def test_simulate_model_applies_its_rules_and_tokenizer(write_log):
    rows = [build_usage_row(0, write=13_000, session="s"), build_usage_row(1000, write=14_000, session="s")]
    result = cachebill.simulate(write_log(rows), model="gpt-6-sol", calls=True)
    first, second = result.per_call
    assert second.read == first.write < 13_000
    assert any("tokenizer" in notice for notice in result.notices)


def test_simulate_where_filters_result_of_whole_replay(write_log):
    rows = [
        build_claude_row(0, "One?", write=2777, uncached=23, session="a"),
        build_claude_row(1000, "Two?", write=2777, uncached=40, session="b"),
    ]
    result = cachebill.simulate(write_log(rows), ttl="1h", where=["session=b"], calls=True)
    assert [(call.read, call.line) for call in result.per_call] == [(2777, 2)]
    assert (result.tokens.write, result.observed.tokens.write, result.fidelity.calls) == (0, 2777, 1)


def test_simulate_joins_previous_response_id_chain(predict_counts):
    rows = [
        build_gpt_row(0, [build_user_message(INSTRUCTIONS)], 3003, 0, 3000, "resp_1"),
        build_gpt_row(10, [build_user_message("More?")], 3203, 3000, 200, "resp_2", previous_response_id="resp_1"),
        build_gpt_row(20, [build_user_message("And?")], 3403, 3200, 200, "resp_3", previous_response_id="resp_2"),
    ]
    assert predict_counts(rows) == [(0, 3000), (3000, 200), (3200, 200)]


def test_simulate_misses_on_changed_setting_but_not_on_appended_update(predict_counts):
    instructions, question = build_user_message(INSTRUCTIONS), build_user_message("More?")
    first_row, reasoning = build_gpt_row(0, [instructions], 3003, write=3000), {"reasoning": {"effort": "high"}}
    update = {"type": "configuration_update", **reasoning}
    assert predict_counts([first_row, build_gpt_row(10, [instructions, question], 3103, **reasoning)])[1][0] == 0
    assert predict_counts([first_row, build_gpt_row(10, [instructions, update, question], 3103)])[1][0] == 3000


def test_simulate_reads_entry_of_logged_prewarm_request(predict_counts):
    instructions = build_user_message(INSTRUCTIONS)
    rows = [
        build_gpt_row(0, [instructions], 3003, write=3000, prompt_cache_options={"prewarm": True}),
        build_gpt_row(10, [instructions, build_user_message("Now?")], 3103),
    ]
    assert predict_counts(rows) == [(0, 3000), (3000, 100)]


@pytest.mark.parametrize(("read", "expected_answer"), [(0, "does not store"), (2990, "also stores")])
def test_simulate_infers_whether_opening_run_is_stored(read, expected_answer, write_log):
    developer_message = {"role": "developer", "content": INSTRUCTIONS}
    rows = [
        build_gpt_row(10 * index, [developer_message, build_user_message(f"{index}?")], 3003, tokens, 3000 - tokens)
        for index, tokens in enumerate((0, read, read))
    ]
    result = cachebill.simulate(write_log(rows))
    assert result.fidelity.exact == 3
    assert [question.question for question in result.open_questions if expected_answer in question.answer] == ["Q1"]


def test_simulate_gives_bound_and_estimate_for_best_effort_cache(write_log):
    def build_row(seconds, read):
        usage = {"prompt_tokens": 2048, "prompt_tokens_details": {"cached_tokens": read}, "completion_tokens": 0}
        request = {"model": "gpt-4o", "messages": [build_user_message(INSTRUCTIONS)]}
        return {
            "timestamp": START_TIME + seconds,
            "provider": "openai",
            "request": request,
            "response": {"usage": usage},
        }

    result = cachebill.simulate(write_log([build_row(0, 0), build_row(10, 2048), build_row(20, 0)]))
    # At $2.50 and $1.25 a million: one call uncached and two read; then two uncached and one read.
    assert (result.cost.total, result.estimate.total) == (Decimal("0.01024"), Decimal("0.0128"))
    assert result.estimate.hit_rate == 0.5


def test_simulate_keeps_provider_charge_of_row_that_it_cannot_replay(write_log):
    usage = {"prompt_tokens": 600_000_000, "completion_tokens": 0, "cost": 7}
    response = {"id": "gen-1", "model": "anthropic/claude-sonnet-5", "usage": usage}
    path = write_log([{"timestamp": START_TIME, "provider": "openrouter", "response": response}])
    assert cachebill.simulate(path).cost.total == 7
    assert cachebill.simulate(path, model="claude-sonnet-5").cost.total == 1200  # 600 million tokens at $2


def test_simulate_bills_storage_of_explicit_cache(write_log):
    rows = [
        build_gemini_row(seconds, f"{seconds}?", 100_010, 100_000, cachedContent="cachedContents/a")
        for seconds in (0, 7200)
    ]
    # 100,000 tokens for two hours at $4.50 a million token-hours.
    assert cachebill.simulate(write_log(rows)).cost.other == Decimal("0.9")
    assert cachebill.simulate(write_log(rows), ttl="off").cost.other == 0


def test_simulate_estimate_includes_storage(write_log):
    rows = [build_gemini_row(seconds, INSTRUCTIONS, 100_000, 0) for seconds in (0, 10)]
    rows.append(build_gemini_row(20, INSTRUCTIONS, 100_000, 100_000, cachedContent="cachedContents/a"))
    # In December 2026: two uncached prompts at $0.75 a million, one read at $0.075, and an hour's storage at $4.50.
    expected_total = Decimal("0.15") + Decimal("0.0075") + Decimal("0.45")
    assert cachebill.simulate(write_log(rows)).estimate.total == expected_total


def test_simulate_output_starts_with_accuracy_and_holds_no_prompt_text(write_log, run):
    rows = [build_claude_row(0, "One?", write=2777, uncached=23), build_claude_row(10, "Two?", read=2777, uncached=40)]
    path = write_log(rows)
    text = " ".join(run("simulate", path).stdout.split())
    assert text.startswith("The replay reproduces the logged cache reads within 2% on 2 of 2 calls")
    assert "The cache hit rate is 49.4%, against 49.4% logged." in text  # 2,777 of 5,617
    result = json.loads(run("simulate", path, "--calls", "--format", "json").stdout)
    assert result["per_call"][1].items() >= {"uncached": 40, "read": 2777, "write": 0}.items()
    assert "handbook" not in json.dumps(result)


@pytest.mark.parametrize(("ttl", "expected_read"), [(None, 1024), ("10m", 512), ("1m", 0)])
def test_simulate_gives_trace_without_model_any_ttl(ttl, expected_read, write_log):
    path = write_log([build_trace_row(seconds, [1, 2 + seconds]) for seconds in (0, 500, 5000)])
    assert cachebill.simulate(path, ttl=ttl).tokens.read == expected_read


def test_simulate_reports_trace_row_whose_hashes_do_not_cover_prompt(write_log, run):
    rows = [build_trace_row(0, [1, 2]) | {"input_length": tokens} for tokens in (1000, 90_000)]
    assert "calls.jsonl:2: 2 hash_ids do not cover" in run("simulate", write_log(rows)).stderr


@pytest.mark.parametrize("convert", [float, str])
def test_simulate_accepts_trace_numbers_as_floats_or_strings(convert, write_log):
    rows = [
        {
            "timestamp": convert(index),
            "input_length": convert(1024),
            "output_length": convert(5),
            "hash_ids": [convert(1), convert(index)],
        }
        for index in (2, 3)
    ]
    invalid_rows = [rows[0] | {"timestamp": "nan"}, rows[0] | {"hash_ids": [1, 2.0**60]}]
    result = cachebill.simulate(write_log(rows + invalid_rows))
    assert (result.tokens.read, result.tokens.output, result.calls.skipped) == (512, 10, 2)


def test_simulate_skips_trace_row_with_oversized_blocks(write_log):
    row = build_trace_row(0, [1, 2])
    oversized_rows = [row | {"block_size": 1_000_000, "hash_ids": [*range(3000), last]} for last in (1, 2)]
    result = cachebill.simulate(write_log([row, *oversized_rows]))
    assert (result.calls.skipped, [problem.line for problem in result.problems]) == (2, [2, 3])


def test_replay_is_accurate_on_public_recordings(shared_data):
    scores = {
        name: exact_count / call_count for name, (exact_count, call_count) in score_recordings(shared_data).items()
    }
    assert min(scores["Anthropic"], scores["Bedrock"], scores["GPT-5.6 and later"]) >= 0.95
    assert scores["DeepSeek"] >= 0.8


@pytest.mark.parametrize(("name", "expected_percent"), [("conversation", 37.4), ("synthetic", 65.1)])
def test_simulate_reproduces_hit_rate_of_mooncake_trace(name, expected_percent, shared_data):
    tokens = cachebill.simulate(shared_data / "traces" / "mooncake" / f"{name}_trace.jsonl").tokens
    assert round(100 * tokens.hit_rate, 1) == expected_percent
