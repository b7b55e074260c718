"""What is particular to each logger."""

import base64
import json
from decimal import Decimal
from functools import partial

import pytest

from cachebill import bill, report
from cachebill.core.usage import Usage
from cachebill.logs import reading
from cachebill.logs.reading import read_logs
from cachebill.logs.split_planning import create_splits
from tests import sources
from tests.sources import (
    NOON,
    build_call,
    build_codex_rollout,
    build_codex_row,
    build_codex_token_counts,
    build_gen_ai_attributes,
    build_otlp_document,
    build_span,
    write_rows,
)

INCLUSIVE = build_call(uncached=5, read=128955, short=1253, output=10)
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]


def read_usages(path):
    return [call.usage for call in read_logs(path).calls]


def build_turn(tokens, offset_seconds=0):
    return build_call("gpt-5.6-terra", uncached=tokens, time=NOON + offset_seconds)


class TestLiteLLM:
    def test_adds_writes_to_input_of_older_versions(self, write_log):
        usage = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 12304}
        row = sources.build_litellm_spend_row(build_call(uncached=103, output=550))
        row["metadata"] = {"additional_usage_values": usage}
        assert read_usages(write_log([row])) == [Usage(3, 100, 12304, 0, 550)]

    def test_reads_cache_counts_from_pass_through_response(self, write_log):
        row = sources.build_litellm_payload(INCLUSIVE) | {"metadata": {}, "response": sources.build_response(INCLUSIVE)}
        log = read_logs(write_log([row]))
        assert (log.calls.get_call(0).usage, log.problems) == (Usage(5, 128955, 1253, 0, 10), [])

    def test_bills_only_calls_that_reached_provider(self, write_log):
        row = sources.build_litellm_spend_row(INCLUSIVE)
        cached_response = row | {"request_id": "again", "cache_hit": "True"}
        failed = sources.build_litellm_spend_row(build_call()) | {"status": "failure"}
        cut = sources.build_litellm_spend_row(build_call(uncached=9, read=90)) | {"metadata": row["metadata"][:40]}
        result = bill(write_log([row, cached_response, failed, cut, sources.build_litellm_spend_row(build_call())]))
        assert result.to_dict()["calls"] == {"priced": 1, "unpriced": 1, "duplicates": 1, "skipped": 2}
        assert result.tokens.uncached == 5

    def test_unwraps_provider_response_id(self, write_log):
        call = build_call("gpt-4o", uncached=10, id="resp_1")
        wrapped = base64.b64encode(b"litellm:custom_llm_provider:openai;model_id:7;response_id:resp_1").decode()
        gateway = write_log([sources.build_litellm_spend_row(call) | {"request_id": f"resp_{wrapped}"}], "spend.jsonl")
        assert bill([gateway, write_log([sources.build_exchange_row(call)])]).calls.duplicates == 1

    @pytest.mark.parametrize(
        ("text", "is_kept"), [("Why?", True), ("Why... (litellm_truncated skipped 9 chars)", False)]
    )
    def test_drops_truncated_body(self, write_log, text, is_kept):
        row = sources.build_litellm_payload(INCLUSIVE) | {"messages": [{"role": "user", "content": text}]}
        assert bool(read_logs(write_log([row])).calls.get_call(0).prompt) == is_kept

    def test_finds_miss_with_random_session_ids(self, write_log):
        calls = [build_call(short=30000 + 500 * n, uncached=3, time=NOON + 900 * n) for n in range(4)]
        session = "0000000{}-aaaa-4aaa-8aaa-aaaaaaaaaaaa"
        rows = [
            sources.build_litellm_spend_row(call) | {"session_id": session.format(n)} for n, call in enumerate(calls)
        ]
        plain = report(write_log(map(sources.build_exchange_row, calls), "plain.jsonl"))
        assert report(write_log(rows)).waste == plain.waste > 0

    def test_keeps_uuid_session_when_its_calls_are_in_different_splits(self, write_log, monkeypatch):
        monkeypatch.setattr(reading, "create_splits", partial(create_splits, split_bytes=100))
        session = "00000000-aaaa-4aaa-8aaa-aaaaaaaaaaaa"
        rows = [sources.build_litellm_spend_row(build_call(uncached=3)) | {"session_id": session} for _ in range(3)]
        assert [call.labels.session for call in read_logs(write_log(rows)).calls] == [session] * 3


class TestSpans:
    def test_excludes_agent_and_wrapper_spans(self, write_log):
        first, second, nested = (build_call(uncached=tokens, output=1) for tokens in (100, 200, 400))
        agent_attributes = build_gen_ai_attributes(build_call(uncached=700, output=3)) | {
            "gen_ai.operation.name": "invoke_agent"
        }
        spans = [
            build_span("first", build_gen_ai_attributes(first), "wrapper"),
            build_span("wrapper", build_gen_ai_attributes(first) | {"gen_ai.response.id": ""}, "agent"),
            build_span("nested", build_gen_ai_attributes(nested), "tool"),
            build_span("tool", {"gen_ai.operation.name": "execute_tool"}, "second"),
            build_span("second", build_gen_ai_attributes(second), "agent"),
            build_span("agent", agent_attributes),
        ]
        result = bill(write_log(map(build_otlp_document, spans)))
        assert (result.tokens.uncached, result.calls.priced, result.calls.duplicates) == (700, 3, 2)
        alone = bill(write_log([build_otlp_document(spans[0], build_span("other", agent_attributes))]))
        assert (alone.tokens.uncached, alone.calls.skipped) == (100, 1)

    def test_input_includes_cache_by_default(self, write_log):
        assert read_usages(write_log([build_otlp_document(build_span("a", build_gen_ai_attributes(INCLUSIVE)))])) == [
            Usage(5, 128955, 1253, 0, 10)
        ]

    def test_detects_input_that_excludes_cache(self, write_log):
        counts = [(9, 17102), (4, 18000), (5000, 1000)]
        spans = [
            build_span(
                f"s{plain}", build_gen_ai_attributes(build_call(read=read)) | {"gen_ai.usage.input_tokens": plain}
            )
            for plain, read in counts
        ]
        assert bill(write_log([build_otlp_document(*spans)])).tokens.uncached == 5013

    def test_invalid_span_does_not_affect_others(self, write_log):
        bad = build_gen_ai_attributes(build_call(read=500)) | {"gen_ai.usage.input_tokens": 100}
        result = bill(
            write_log(
                [
                    build_otlp_document(build_span("a", build_gen_ai_attributes(INCLUSIVE))),
                    build_otlp_document(build_span("b", bad)),
                    {"resourceMetrics": []},
                ]
            )
        )
        assert (result.tokens.uncached, [problem.line for problem in result.problems]) == (5, [2])

    def test_call_without_usage_is_unpriced(self, write_log):
        cancelled = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
        result = bill(
            write_log(
                [build_otlp_document(build_span("a", build_gen_ai_attributes(INCLUSIVE)), build_span("b", cancelled))]
            )
        )
        assert (result.calls.priced, result.calls.unpriced) == (1, 1)

    def test_finds_response_id_in_output_or_observation_id(self, write_log, tmp_path):
        output = {"output.value": json.dumps(sources.build_response(INCLUSIVE))}
        write_log(
            [build_otlp_document(build_span("a", sources.build_open_inference_attributes(INCLUSIVE) | output))],
            "spans.jsonl",
        )
        write_log(
            [sources.build_langfuse_row(INCLUSIVE) | {"id": f"time-12-00-00-000000_{INCLUSIVE.id}"}], "langfuse.jsonl"
        )
        write_log([sources.build_exchange_row(INCLUSIVE)])
        assert bill(tmp_path).calls.priced == 1

    def test_langfuse_input_includes_cache_when_copied_from_span(self, write_log):
        usage = {"input": 130213, "cache_read_tokens": 128955, "cache_write_tokens": 1253, "output": 10}
        row = sources.build_langfuse_row(INCLUSIVE) | {"usageDetails": usage | {"total": 260431}}
        row["metadata"] = {"attributes": build_gen_ai_attributes(INCLUSIVE)}
        assert read_usages(write_log([row])) == [Usage(5, 128955, 1253, 0, 10)]


class TestCodex:
    def test_aggregate_row_has_no_long_context_rate(self, write_log):
        total = build_codex_token_counts(build_call(uncached=2124, read=875306, short=57610, output=11150))
        count = build_codex_row("event_msg", {"type": "token_count", "info": {"total_token_usage": total}})
        # 2,124 x 2 + 875,306 x 0.20 + 57,610 x 2.50 + 11,150 x 12
        assert bill(
            write_log([build_codex_row("turn_context", {"model": "gpt-5.6-terra"}), count])
        ).cost.total == Decimal("0.4571342")

    def test_counts_repeated_total_once_and_repeated_call_twice(self, write_log):
        rows = list(build_codex_rollout([build_turn(100), build_turn(100)]))
        result = bill(write_log([*rows, rows[-1]]))
        assert (result.tokens.uncached, result.calls.duplicates) == (200, 1)

    @pytest.mark.parametrize("place", [2, 3])
    def test_merges_two_record_types_under_response_id(self, write_log, place):
        call, rows = build_turn(100), list(build_codex_rollout([build_turn(100)]))
        rows.insert(
            place,
            build_codex_row("token_usage_record", {"response_id": call.id, "usage": build_codex_token_counts(call)}),
        )
        fork = write_log(
            build_codex_rollout([build_turn(100), build_turn(50, 60)], "fork", forked_from_id="thread-1"), "fork.jsonl"
        )
        result = bill([write_log(rows, "rollout.jsonl"), fork, write_log([sources.build_exchange_row(call)])])
        assert (result.tokens.uncached, result.calls.priced) == (150, 2)

    def test_counts_parent_calls_once_across_forks(self, write_log, tmp_path):
        day = 86400
        write_log(build_codex_rollout([build_turn(60), build_turn(40)], "parent"), "z.jsonl")
        copied = [build_turn(60, day), build_turn(40, day), build_turn(50, day)]
        write_log(build_codex_rollout(copied, "fork", forked_from_id="parent"), "a.jsonl")
        spawned = {"source": {"subagent": {"thread_spawn": {"parent_thread_id": "parent"}}}}
        write_log(build_codex_rollout(copied, "sibling", **spawned), "b.jsonl")
        write_log(build_codex_rollout([*copied, build_turn(7, day)], "grandchild", forked_from_id="fork"), "c.jsonl")
        assert [group.tokens.uncached for group in bill(tmp_path, by="day").groups] == [100, 50 + 50 + 7]

    def test_keeps_calls_of_zero_based_fork_and_unrelated_session(self, write_log, tmp_path):
        write_log(build_codex_rollout([build_turn(100)], "parent"), "a.jsonl")
        write_log(build_codex_rollout([build_turn(30), build_turn(70)], "fork", forked_from_id="parent"), "b.jsonl")
        write_log(build_codex_rollout([build_turn(100)], "stranger"), "c.jsonl")
        assert bill(tmp_path).tokens.uncached == 300

    def test_excludes_total_that_fork_inherits(self, write_log):
        meta, context, _, own = build_codex_rollout([build_turn(100), build_turn(50)], "fork", forked_from_id="parent")
        result = bill(write_log([meta, context, own]))
        assert (result.tokens.uncached, result.problems) == (50, ())

    def test_keeps_tier_across_turns(self, write_log):
        meta, context, count = build_codex_rollout([build_turn(1000)])
        fast = build_codex_row(
            "event_msg", {"type": "thread_settings_applied", "thread_settings": {"service_tier": "fast"}}
        )
        assert bill(write_log([meta, fast, context, count])).cost.total == Decimal("0.004")  # 1,000 x 2, doubled


class TestBatch:
    def test_joins_requests_to_results_and_skips_failures(self, write_log, tmp_path):
        body = {"model": "gpt-4o", "messages": MESSAGES}
        write_log([{"custom_id": "0", "method": "POST", "url": "/v1/chat/completions", "body": body}], "in.jsonl")
        done = sources.build_batch_result(build_call("gpt-4o-2024-08-06", uncached=1000, output=100)) | {
            "custom_id": "0"
        }
        write_log([done, {"custom_id": "1", "response": None, "error": {"code": "batch_expired"}}], "out.jsonl")
        assert read_logs(tmp_path).calls.get_call(0).prompt
        result = bill(tmp_path)
        assert (result.calls.priced, result.calls.unpriced, result.calls.skipped) == (1, 0, 1)
        assert result.cost.total == Decimal("0.00175")  # (1,000 x 2.50 + 100 x 10) / 2

    def test_keeps_results_with_same_custom_id(self, write_log):
        rows = [sources.build_batch_result(build_call(uncached=1000)) | {"custom_id": "0"} for _ in range(2)]
        assert bill(write_log(rows)).calls.priced == 2


class TestUsageExports:
    @pytest.mark.parametrize(
        ("columns", "total"),
        [
            ({}, "3"),
            ({"context_window": ""}, "3"),
            ({"context_window": "> 200k"}, "6"),
            ({"context_window": "200k-1M", "usage_type": "Batch"}, "3"),
            ({"web_search_count": 10}, "3.1"),
        ],
    )
    def test_long_context_rate_follows_band(self, tmp_path, columns, total):
        row = sources.build_anthropic_console_row(build_call("claude-sonnet-4-5", uncached=1_000_000)) | columns
        row["usage_date_utc"] = "2025-10-01"
        assert bill(write_rows(tmp_path / "usage.csv", [row])).cost.total == Decimal(total)

    def test_multipliers_stack(self, tmp_path):
        row = sources.build_anthropic_console_row(build_call("claude-opus-5", long=1_000_000)) | {
            "speed": "fast",
            "inference_geo": "us",
        }
        assert bill(write_rows(tmp_path / "usage.csv", [row])).cost.total == 22  # 10 x 2 x 1.1

    def test_sums_show_no_miss(self, tmp_path):
        days = [build_call(short=900_000, time=NOON + 86400 * day) for day in range(5)]
        assert report(write_rows(tmp_path / "usage.csv", map(sources.build_anthropic_console_row, days))).findings == ()

    def test_counts_overlapping_exports_once_and_accepts_idle_days(self, tmp_path):
        first, second = (
            sources.build_openai_usage_row(build_turn(1000, offset_seconds)) for offset_seconds in (0, 86400)
        )
        idle = dict.fromkeys(first, "") | {"start_time": 1797500000}
        write_rows(tmp_path / "a.csv", [first, first, second, idle])
        write_rows(tmp_path / "b.csv", [second])
        result = bill(tmp_path)
        assert (result.tokens.uncached, result.calls.duplicates, result.problems) == (3000, 1, ())


def test_openrouter_total_is_logged_charge(tmp_path):
    own_key = sources.build_openrouter_row(build_call(uncached=100, cost=0.01)) | {"byok_usage_inference": 0.2}
    plain = sources.build_openrouter_row(build_call(uncached=100, read=900, output=10, cost=0.5)) | {
        "byok_usage_inference": 0
    }
    result = bill(write_rows(tmp_path / "activity.csv", [own_key, plain]))
    assert (result.cost.total, result.tokens.uncached, result.tokens.output) == (Decimal("0.71"), 200, 10)


def test_helicone_input_excludes_reads_whatever_the_total(write_log):
    row = sources.build_helicone_row(build_call("gpt-4o", uncached=5000, read=1000, output=100))
    assert read_usages(write_log([row | {"total_tokens": 5100}])) == [Usage(5000, 1000, 0, 0, 100)]


@pytest.mark.parametrize("order", [None, str, lambda name: (len(name), name)], ids=["as sent", "sorted", "jsonb"])
def test_helicone_drops_body_with_sorted_keys(write_log, order):
    def order_keys(part):
        return {name: part[name] for name in (sorted(part, key=order) if order else part)}

    body = order_keys(
        {"model": "gpt-4o", "messages": list(map(order_keys, MESSAGES)), "stream": False, "temperature": 0}
    )
    row = sources.build_helicone_row(build_call("gpt-4o", uncached=20)) | {"request_body": json.dumps(body)}
    assert bool(read_logs(write_log([row])).calls.get_call(0).prompt) == (order is None)


def test_bedrock_reads_stream_in_cloudwatch_event(write_log):
    start = {"type": "message_start", "message": sources.build_response(build_call(uncached=9, long=2000, output=1))}
    row = sources.build_bedrock_row(build_call(uncached=9, short=2000))
    row["output"] = {"outputBodyJson": [start, {"type": "message_delta", "usage": {"output_tokens": 159}}]}
    assert read_usages(write_log([{"events": [{"message": json.dumps(row)}]}])) == [Usage(9, 0, 0, 2000, 159)]


def test_har_reads_binary_streams_and_skips_other_entries(tmp_path):
    good = sources.build_har_entry(build_call(uncached=10))
    counting = good | {"request": good["request"] | {"url": "https://api.anthropic.com/v1/messages/count_tokens"}}
    event = json.dumps({"usage": {"inputTokens": 7, "cacheReadInputTokens": 2000, "outputTokens": 1}}).encode()
    frame = (len(event) + 19).to_bytes(4) + (3).to_bytes(4) + b"crc!" + b"hdr" + event + b"crc!"
    content = {"mimeType": "application/vnd.amazon.eventstream", "encoding": "base64"}
    url = "https://bedrock-runtime.us-east-1.amazonaws.com/model/global.anthropic.claude-sonnet-5/converse-stream"
    stream = good | {"request": {"method": "POST", "url": url}}
    stream["response"] = {"status": 200, "content": content | {"text": base64.b64encode(frame).decode()}}
    entries = [good, counting, good | {"response": {"status": 429}}, stream]
    result = bill(write_rows(tmp_path / "capture.har", {"log": {"entries": entries}}))
    assert (result.tokens.uncached, result.tokens.read, result.calls.priced) == (17, 2000, 2)
    assert result.problems[0].message.startswith("item 3: the call failed (HTTP 429)")
    assert result.complete


@pytest.mark.parametrize(
    ("sample", "calls", "prompt", "output"),
    [
        ("otel/jaeger-k8s.json", 1, 2203, 139),
        ("otel/tempo-otlp-batches.json", 2, 2256 + 2392, 13 + 116),
        ("langfuse/microsoft-agent-2025-12-17.trace.json", 2, 77 + 216, 86 + 20),
        ("langfuse/vercel-aisdk-2025-11-17.trace.json", 1, 62, 85),
        ("codex/ccusage-fixture.jsonl", 2, 3500, 425),
        ("anthropic-batch", 2, 20 + 19, 5 + 4),
        ("litellm", 2, 20, 40),
        ("bedrock", 1, 434, 107),
    ],
)
def test_bill_matches_public_samples(shared_data, sample, calls, prompt, output):
    result = bill(shared_data / "logs" / sample)
    assert (result.calls.priced, result.tokens.prompt, result.tokens.output) == (calls, prompt, output)
    assert result.complete


CACHE = {"cache_read_input_tokens": 1000}
PAYLOAD = {"call_type": "completion", "startTime": 1797336000, "model": "gpt-4o", "prompt_tokens": 5000}
SPAN = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 5000}


@pytest.mark.parametrize(
    "row",
    [
        PAYLOAD | {"usage": CACHE},
        PAYLOAD | {"hidden_params": {"usage_object": CACHE}},
        {"span_id": "a", "attributes": SPAN | {"anthropic.usage.cache_read_input_tokens": 1000}},
    ],
)
def test_bill_finds_cache_counts_in_alternative_fields(write_log, row):
    tokens = bill(write_log([row])).tokens
    assert (tokens.uncached, tokens.read) == (4000, 1000)


def test_helicone_adds_audio_to_input_and_output(write_log):
    row = sources.build_helicone_row(build_call("gpt-audio", uncached=50, output=10))
    row |= {"prompt_audio_tokens": 900, "completion_audio_tokens": 200}
    assert read_usages(write_log([row])) == [Usage(950, output=210)]
