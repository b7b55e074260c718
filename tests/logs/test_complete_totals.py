"""A fact that changes the price has the same effect in every format, or else makes the total incomplete.

Input costs, per 100,000 tokens: gpt-4o $0.25, gpt-6.2-sol and claude-sonnet-5 $0.20, claude-opus-5 $0.50.
"""

from decimal import Decimal

import pytest

import cachebill
from tests.rows import build_assistant_row

TIME = "2026-12-14T09:00:07Z"
SONNET, OPUS, SOL = "claude-sonnet-5", "claude-opus-5", "gpt-6.2-sol"
CHAT_USAGE = {"prompt_tokens": 100_000, "completion_tokens": 0}
USAGE = {"input_tokens": 100_000, "output_tokens": 0}
WRITE_USAGE = {"input_tokens": 0, "cache_creation_input_tokens": 100_000, "output_tokens": 0}
CACHE_COUNTS = {"cache_read_input_tokens": 1000, "output_tokens": 10}
PI_MESSAGE = {"role": "assistant", "model": SONNET, "stopReason": "stop", "timestamp": TIME}
LLAMA = "meta-llama/llama-3.3-70b-instruct"


def build_exchange(model, usage=USAGE, **fields):
    return {"timestamp": TIME, "response": {"model": model, "usage": usage}, **fields}


def build_record(model, **columns):
    return {"timestamp": TIME, "model": model, **USAGE, **columns}


def build_span(model, attributes, span_id="a"):
    attributes = {"gen_ai.request.model": model} | attributes
    return {"trace_id": "t", "span_id": span_id, "start_time": TIME, "attributes": attributes}


def build_call_span(model, attributes):
    return build_span(model, {"gen_ai.usage.input_tokens": 100_000, "gen_ai.usage.output_tokens": 0} | attributes)


def build_spend_log(model, provider, usage=CHAT_USAGE, **columns):
    row = {"call_type": "acompletion", "startTime": TIME, "model": model, "custom_llm_provider": provider}
    return row | {"metadata": {"usage_object": usage}, **columns}


def build_observation(model, input_tokens=100_000, **columns):
    row = {"id": "o", "traceId": "t", "type": "GENERATION", "startTime": TIME, "model": model}
    return row | {"usageDetails": {"input": input_tokens, "output": 0}, **columns}


def build_daily_rows(tokens_by_date):
    return [
        {"date": date, "model": "gpt-4o", "input_tokens": tokens, "output_tokens": 0} for date, tokens in tokens_by_date
    ]


def assert_total(logs, expected_usd):
    result = cachebill.bill(logs)
    assert (result.cost.total, result.gaps) == (Decimal(expected_usd), ())


def assert_gap(logs, expected_text, **options):
    result = cachebill.bill(logs, **options)
    assert not result.complete
    assert expected_text in " ".join(result.gaps)


@pytest.mark.parametrize(
    ("row", "expected_usd"),
    [
        (build_exchange("gpt-4o", service_tier="flex"), "0.125"),
        (build_exchange("gpt-4o", batch=True), "0.125"),
        (build_exchange("gpt-4o", tier="enterprise"), "0.25"),
        (build_exchange(OPUS, speed="fast"), "1"),
        (build_exchange(OPUS, request={"speed": "fast"}), "1"),
        (build_exchange(OPUS, USAGE | {"speed": "standard"}, request={"speed": "fast"}), "0.5"),
        (build_exchange(SONNET, request={"inference_geo": "us"}), "0.22"),
        (build_exchange(SONNET, USAGE | {"inference_geo": "global"}, request={"inference_geo": "us"}), "0.2"),
        (build_exchange(SONNET, USAGE | {"speed": "[redacted]", "inference_geo": "[redacted]"}), "0.2"),
        (build_exchange(SONNET, WRITE_USAGE, cache_ttl="1h"), "0.4"),
        (build_exchange(SONNET, request={"model": f"us.anthropic.{SONNET}"}), "0.22"),
        (build_exchange(SOL, base_url="https://kr.api.openai.com/v1"), "0.22"),
        (build_exchange("qwen-plus"), "0.04"),
        ({"request": {"model": "gpt-4o"}, "response": {"status": 200, "body": {"usage": USAGE}}}, "0.25"),
        (build_record("gpt-4o", processing_tier="batch"), "0.125"),
        (build_record("gpt-4o", is_batch="Y"), "0.125"),
        (build_record(SOL, host="eu.api.openai.com"), "0.22"),
        (build_record(SOL, host="web-1.example.com", region="eu-west-1"), "0.2"),
        (build_record(SONNET, provider="vertex", region="us-east5"), "0.22"),
        (build_record(SONNET, provider="vertex", region="global"), "0.2"),
        (build_exchange(SONNET, url="https://aiplatform.googleapis.com/v1/projects/p/locations/global/"), "0.2"),
        (build_spend_log(SONNET, "vertex_ai", api_base="https://aiplatform.googleapis.com/v1/"), "0.2"),
        (build_spend_log(SONNET, "vertex_ai", api_base="https://us-east5-aiplatform.googleapis.com/v1/"), "0.22"),
        (build_exchange("claude-sonnet-4", provider="vertex"), "0.3"),  # It has no regional surcharge.
        (build_call_span("gpt-4o", {"ai.response.serviceTier": "flex"}), "0.125"),
        (build_call_span(OPUS, {"speed": "normal"}), "0.5"),
        (build_call_span(SOL, {"url.full": "https://eu.api.openai.com/v1/responses"}), "0.22"),
        (build_call_span(SONNET, {"server.address": "us-east5-aiplatform.googleapis.com"}), "0.22"),
        (build_call_span(LLAMA, {"gen_ai.system": "openrouter", "gen_ai.usage.cost": 0.9}), "0.9"),
        (build_spend_log(OPUS, "anthropic", model_parameters={"speed": "fast"}), "1"),
        (build_spend_log("gpt-4o", "openai", proxy_server_request='{"service_tier": "flex"}'), "0.125"),
        (build_spend_log("grok-4.7", "xai", api_base="https://us.api.x.ai/v1"), "0.22"),
        (build_spend_log(LLAMA, "openrouter", CHAT_USAGE | {"cost": 0.9}), "0.9"),
        (build_observation("gpt-4o", metadata={"service_tier": "flex"}), "0.125"),
        (build_observation("deepseek-v4-pro", metadata={"ls_provider": "azure"}), "0.174"),
    ],
)
def test_bill_applies_rate_setting_wherever_it_is_logged(row, expected_usd):
    assert_total([row], expected_usd)


def test_bill_notes_unknown_vertex_region_of_gemini():
    result = cachebill.bill([build_exchange("gemini-3.8-flash", provider="vertex")])
    assert (result.complete, "Vertex region" in " ".join(result.notices)) == (True, True)


def test_bill_takes_usage_beside_response_that_has_none():
    assert_total([{"timestamp": TIME, "response": {"model": SONNET, "content": []}, "usage": USAGE}], "0.2")


def test_bill_is_complete_when_counts_beside_response_repeat_its_usage():
    usage = USAGE | {"cache_read_input_tokens": 100_000}
    assert_total([build_exchange(SONNET, usage, cached_tokens=100_000) | {"usage": usage}], "0.22")


def test_bill_is_incomplete_when_sub_agent_log_is_absent():
    result = {"agentId": "a1", "totalTokens": 1100}
    tool_row = {"type": "user", "sessionId": "s", "timestamp": TIME, "message": {}, "toolUseResult": result}
    rows = [build_assistant_row(timestamp="2026-12-15T09:00:00Z"), tool_row, tool_row | {"toolUseResult": "Error"}]
    assert_gap(rows, "1 sub-agent")
    assert cachebill.bill(rows, since="2026-12-15").complete
    assert_total([*rows, build_assistant_row("msg_2", agentId="a1", isSidechain=True)], "0.015")


def test_bill_is_incomplete_when_absent_sub_agent_has_long_result():
    message = {"role": "user", "content": [{"type": "tool_result", "content": "x" * 5000}]}
    result = {"agentId": "a1", "totalTokens": 1100}
    tool_row = {"type": "user", "sessionId": "s", "timestamp": TIME, "message": message, "toolUseResult": result}
    assert_gap([build_assistant_row(), tool_row], "1 sub-agent")


def test_bill_takes_ttl_from_raw_usage_of_ai_sdk():
    raw = WRITE_USAGE | {"cache_creation": {"ephemeral_1h_input_tokens": 100_000}}
    usage = {"inputTokens": 100_000, "inputTokenDetails": {"cacheWriteTokens": 100_000}, "outputTokens": 1000}
    assert_total([build_exchange(SONNET, usage | {"raw": raw})], "0.41")


@pytest.mark.parametrize(
    "row",
    [
        build_exchange("gpt-5.6-terra", USAGE | {"input_tokens": 5_000_000}),
        build_spend_log("gpt-5.6-terra", "openai", CHAT_USAGE | {"prompt_tokens": 5_000_000}),
        build_call_span("gpt-5.6-terra", {"gen_ai.usage.input_tokens": 5_000_000}),
        build_observation("gpt-5.6-terra", 5_000_000),
    ],
)
def test_bill_gives_no_long_context_rate_when_row_exceeds_context_window(row):
    assert_total([row], "10")


@pytest.mark.parametrize(
    "fields",
    [
        {"usage": {"requests": 20, "input_tokens": 500_000, "output_tokens": 0}},
        {"usage": {"inputTokens": 9, "outputTokens": 0}, "totalUsage": {"inputTokens": 500_000, "outputTokens": 0}},
        {"count(*)": 40, "input_tokens": 500_000, "output_tokens": 0},
        {"month": "2026-12", "input_tokens": 500_000, "output_tokens": 0},
    ],
)
def test_bill_gives_no_long_context_rate_when_row_says_it_sums_calls(fields):
    assert_total([{"model": "gpt-5.6-terra", **fields}], "1")


@pytest.mark.parametrize(
    ("row", "expected_text"),
    [
        (build_exchange(OPUS, USAGE | {"speed": "faster"}), "'speed'"),
        (build_exchange(SONNET, USAGE | {"inference_geo": "jp"}), "'inference_geo'"),
        (build_exchange("gpt-4o", USAGE | {"audio_duration": 60}), "'audio_duration'"),
        (build_exchange("gpt-4o", {"prompt_tokens": 100}), "no output count"),
        (build_assistant_row(usage={"input_tokens": 100}), "no output count"),
        ({"type": "message", "message": PI_MESSAGE | {"usage": {"input": 100}}}, "no output count"),
        (build_exchange(SONNET, CACHE_COUNTS), "'input_tokens'"),
        (build_exchange(SONNET, CACHE_COUNTS | {"input_tokens": None}), "'input_tokens'"),
        (build_assistant_row(usage=CACHE_COUNTS), "'input_tokens'"),
        (build_exchange(SONNET, USAGE | {"iterations": [CACHE_COUNTS | {"type": "compaction"}]}), "input_tokens'"),
        (build_exchange("gemini-3-pro-image-preview", USAGE | {"output_tokens": 2000}), "unknown modality"),
        (build_exchange("qwen-plus", USAGE | {"output_tokens": 90, "reasoning_tokens": 50}), "thinking mode"),
        (build_exchange("deepseek-v4-pro", url="https://llm.example.com/v1/chat/completions"), "llm.example.com"),
        (build_exchange("deepseek.v3.2", url="https://bedrock-runtime.eu-west-2.amazonaws.com/"), "regional surcharge"),
        (build_exchange("grok-4.7", CHAT_USAGE | {"cost_in_usd_ticks": 9 * 10**9}), "own charge"),
        (build_exchange(SONNET, provider="vertex"), "regional endpoint"),
        (build_record(f"vertex_ai/{SONNET}"), "regional endpoint"),
        (build_record("claude-sonnet-4-5@20250929"), "regional endpoint"),
        (build_spend_log(SONNET, "vertex_ai"), "regional endpoint"),
        (build_call_span(SONNET, {"gen_ai.provider.name": "gcp.vertex_ai"}), "regional endpoint"),
        (build_exchange("deepseek-v4-pro", timestamp=None), "off-peak"),
        (build_exchange(SONNET, cache_read_input_tokens=5000), "beside `response`"),
        (build_exchange(SONNET) | {"usage": USAGE | CACHE_COUNTS}, "beside `response`"),
        (build_record(OPUS, speed="faster"), "faster"),
        (build_record("gpt-4o", tier="enterprise"), "--map ignore="),
        (build_record("gpt-4o", request_type="batch"), "--map tier=request_type"),
        (build_record("gpt-4o", batch_id="batch_a1"), "--map batch=batch_id"),
        (build_record(SONNET, Reused=90), "'Reused'"),
        (build_record(SONNET, Searches=3), "'Searches'"),
        (build_span("gpt-4o", {"gen_ai.usage.output_tokens": 500}), "no usage"),
        (build_span("gpt-4o", {"acme.tokens_sent": 500}), "no usage"),
    ],
)
def test_bill_is_incomplete_when_row_has_cost_that_cannot_be_priced(row, expected_text):
    assert_gap([row], expected_text)


@pytest.mark.parametrize(("usual_cell", "late_cell"), [("7", "90000"), ("sync", "batch")])
def test_bill_is_incomplete_when_unmapped_column_changes_late_in_table(usual_cell, late_cell, tmp_path):
    rows = (f"{TIME},gpt-4o,10,1,{cell}\n" for cell in [usual_cell] * 30_000 + [late_cell])
    (tmp_path / "calls.csv").write_text("timestamp,model,input_tokens,output_tokens,extra\n" + "".join(rows))
    assert_gap(tmp_path / "calls.csv", "'extra'")


def test_price_is_incomplete_when_usage_has_no_output_count():
    assert not cachebill.price({"model": "gpt-4o", "usage": {"prompt_tokens": 100}}).complete
    assert cachebill.price({"model": "text-embedding-3-small", "usage": {"prompt_tokens": 100}}).complete


@pytest.mark.parametrize(
    ("fields", "expected_uncached"),
    [
        ({}, None),
        ({"total_tokens": 1010}, 0),
        ({"iterations": [CACHE_COUNTS | {"type": "message", "input_tokens": 70}]}, 70),
        ({"iterations": [CACHE_COUNTS | {"type": "message"}]}, None),
    ],
)
def test_price_is_complete_without_input_count_only_if_other_fields_give_it(fields, expected_uncached):
    result = cachebill.price({"model": SONNET, "usage": CACHE_COUNTS | fields})
    assert (result.tokens.uncached if result.complete else None) == expected_uncached


def test_bill_is_complete_when_alias_names_provider_behind_gateway(tmp_path):
    (tmp_path / "rates.toml").write_text('[[alias]]\nname = "kimi-k2.5"\nmodel = "kimi-k2.5"\nprovider = "azure"\n')
    rows = [build_exchange("kimi-k2.5", url="https://llm.example.com/v1/chat/completions")]
    assert cachebill.bill(rows, rates=tmp_path / "rates.toml").complete


@pytest.mark.parametrize("zone", ["UTC", "America/Los_Angeles", "America/Sao_Paulo"])
def test_bill_is_incomplete_when_call_with_peak_hours_has_only_date(zone):
    rows = [{"id": "chatcmpl-1", "date": "2026-12-14", "model": "deepseek-v4-pro", **USAGE}]
    assert_gap(rows, "peak-hour", timezone=zone)
    assert cachebill.bill(rows, timezone=zone).cost.total == Decimal("0.066")


@pytest.mark.parametrize(("label", "tokens"), [("All", 200_000), ("Average", 100_000), ("", 200_000)])
def test_bill_skips_aggregate_row_that_names_model(label, tokens):
    assert_total(build_daily_rows([("2026-12-14", 100_000), ("2026-12-15", 100_000), (label, tokens)]), "0.5")


def test_bill_keeps_calls_apart_when_id_is_counter_or_phrase():
    times = TIME, "2026-12-15T09:00:07Z"
    assert_total([{"id": "1", "timestamp": time, "model": "gpt-4o", "usage": USAGE} for time in times], "0.5")
    assert_total([build_record("gpt-4o", id="request-id-not-available", timestamp=time) for time in times], "0.5")


def test_bill_is_incomplete_when_files_without_ids_overlap(write_log):
    rows = [build_record("gpt-4o", timestamp=f"2026-12-14T09:0{minute}:07Z") for minute in range(9)]
    assert_gap([write_log(rows[:6], "a.jsonl"), write_log(rows[3:], "b.jsonl")], "two files")
    assert_total([write_log(rows[:5], "a.jsonl"), write_log(rows[4:], "b.jsonl")], "2.5")


def test_bill_is_incomplete_when_daily_table_ends_with_first_day_of_another(write_log):
    first = write_log(build_daily_rows([("2026-12-13", 100_000), ("2026-12-14", 60_000)]), "a.jsonl")
    later = write_log(build_daily_rows([("2026-12-14", 100_000), ("2026-12-15", 100_000)]), "b.jsonl")
    other_team = write_log(build_daily_rows([("2026-12-13", 20_000), ("2026-12-14", 20_000)]), "c.jsonl")
    assert_gap([first, later], "two files")
    assert_total([first, other_team], "0.5")


@pytest.mark.parametrize(
    "metadata",
    [
        {"next": "page-2"},
        {"links": {"next": "page-2"}},
        {"NextToken": "a"},
        {"pagination": {"has_next": True}},
        {"continuation_token": "a"},
        {"@odata.nextLink": "page-2"},
        {"response_metadata": {"next_cursor": "a"}},
    ],
)
def test_bill_is_incomplete_when_page_names_its_successor(metadata):
    assert_gap([{"data": [build_record("gpt-4o")], **metadata}], "next page")


def test_bill_finds_missing_middle_page_by_total_count():
    pages = [
        {"data": [build_record("gpt-4o", id=f"chatcmpl-{index}")], "total_count": 3, "next": index < 2 and "cursor"}
        for index in range(3)
    ]
    assert_gap([pages[0], pages[2]], "next page")
    assert_total(pages, "0.75")


def test_bill_is_incomplete_when_directory_has_text_log_with_token_counts(write_log, tmp_path):
    write_log([build_exchange(SONNET)])
    (tmp_path / "app.log").write_text("INFO Usage(input_tokens=100, output_tokens=5)\n")
    assert_gap(tmp_path, "1 file")


@pytest.mark.parametrize(("running_totals", "is_complete"), [((100, 300), False), ((200, 300), True)])
def test_bill_is_incomplete_when_codex_total_skips_call_after_first_row(running_totals, is_complete):
    last_usage = {"input_tokens": 100, "output_tokens": 0}
    infos = (
        {"total_token_usage": last_usage | {"input_tokens": total}, "last_token_usage": last_usage}
        for total in running_totals
    )
    payloads = [("session_meta", {"id": "s"}), ("turn_context", {"model": "gpt-4o"})]
    payloads += [("event_msg", {"type": "token_count", "info": info}) for info in infos]
    rows = [{"timestamp": TIME, "type": row_type, "payload": payload} for row_type, payload in payloads]
    assert cachebill.bill(rows).complete is is_complete
