"""Rates and rules that depend on the provider, the endpoint, the region or the tier."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from msgspec.structs import replace

import cachebill
from cachebill.core.call import UNKNOWN_REGION, Endpoint
from cachebill.providers.routing import normalize_tier, parse_endpoint
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.card import Unpriced
from cachebill.rates.catalog import load_catalog

TIME = datetime(2027, 1, 5, 12, tzinfo=UTC).timestamp()
DASHSCOPE_URL = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions"


def get_card(endpoint, prompt_tokens=0, time=TIME):
    return load_catalog().get_card(endpoint, time, prompt_tokens)


def get_rates(endpoint, prompt_tokens=0):
    """Return the input, read, short write and output rates, in dollars per million tokens."""
    card = get_card(endpoint, prompt_tokens)
    return [rate and float(rate * 10**6) for rate in (card.input, card.read, card.write_short, card.output)]


@pytest.mark.parametrize(
    ("where", "provider", "region", "service"),
    [
        ("https://api.openai.com/v1/responses", "openai", "", ""),
        ("https://au.api.openai.com/v1/responses", "openai", "au", ""),
        ("https://mtls-eu.api.openai.com/v1/responses", "openai", "eu", ""),
        ("https://mtls.api.openai.com/v1/responses", "openai", "", ""),
        ("HTTPS://JP.API.OPENAI.COM.:443", "openai", "jp", ""),
        ("https://us.api.x.ai/v1/responses", "x-ai", "us", ""),
        ("https://us-east-1.api.x.ai/v1/responses", "x-ai", "", ""),
        ("api.together.ai", "together", "", ""),
        ("https://eu.openrouter.ai/api/v1", "openrouter", "", ""),
        ("https://bedrock-mantle.eu-west-1.api.aws/anthropic/v1/messages", "aws", "eu-west-1", "mantle"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com/model/x/invoke", "aws", "", ""),
        ("bedrock_mantle", "aws", "", "mantle"),
        ("azure_ai", "azure", "", ""),
        ("gcp.vertex_ai", "vertex", "unknown", ""),
        (DASHSCOPE_URL, "dashscope", "", ""),
        ("https://dashscope.aliyuncs.com/api/v1", "dashscope", "", "outside-singapore"),
        ("https://jp.api.openai.com.example.com/v1", "jp.api.openai.com.example.com", "", ""),
        ("https://example.com/eu.openrouter.ai/", "example.com", "", ""),
    ],
)
def test_parse_endpoint_finds_provider_region_and_service(where, provider, region, service):
    endpoint = parse_endpoint(where)
    assert (endpoint.provider, endpoint.region, endpoint.service) == (provider, region, service)


@pytest.mark.parametrize(
    ("where", "model", "expected"),
    [
        ("https://in.api.openai.com/v1", "gpt-6.1-terra", [1.1, 0.055, 1.375, 5.5]),
        ("https://in.api.openai.com/v1", "gpt-4o", [2.5, 1.25, 2.5, 10]),  # Older than the surcharge.
        ("https://us.api.x.ai/v1", "grok-4.7", [2.2, 0.55, 2.2, 6.6]),
        ("", "azure/eu/gpt-5.6-terra", [2.2, 0.22, 2.75, 13.2]),
        ("azure", "us/gpt-5.6-terra", [2.2, 0.22, 2.75, 13.2]),
        ("azure", "DeepSeek-V4-Flash", [0.19, 0.028, 0.19, 0.51]),
        ("", "azure_ai/deepseek-v4-pro", [1.74, 0.145, 1.74, 3.48]),
        ("cerebras", "qwen-3.8-27b", [0.99, 0.99, 0.99, 1.49]),
        ("", "claude-mythos-5", [10, 1, 12.5, 50]),
        ("vertex", "claude-mythos-5-1@default", [10, 0.25, 12.5, 50]),
        ("bedrock", "us.anthropic.claude-mythos-5-1", [11, 0.275, 13.75, 55]),
        ("bedrock", "global.anthropic.claude-mythos-5-1", [10, 0.25, 12.5, 50]),
        ("bedrock_mantle", "anthropic.claude-haiku-4-5", [1.1, 0.11, 1.375, 5.5]),
        ("", "bedrock/global.anthropic.claude-haiku-4-5", [1, 0.1, 1.25, 5]),
        ("bedrock", "us.openai.gpt-5.5", [5.5, 0.55, 5.5, 33]),
        ("bedrock", "global.openai.gpt-5.4", [2.5, 0.25, 2.5, 15]),
        ("bedrock", "us.deepseek.v3.2", [0.62, None, 0.62, 1.85]),
        ("bedrock", "zai.glm-5", [1, None, 1, 3.2]),
        ("bedrock", "moonshotai.kimi-k2.5", [0.6, None, 0.6, 3]),
        ("mistral", "mistral-large-latest", [0.7, 0.07, 0.7, 2.1]),
        (DASHSCOPE_URL, "qwen3.7-max", [2.5, 0.5, 2.5, 7.5]),
        ("", "qwen3.7-max-2026-06-08", [2.5, 0.5, 2.5, 7.5]),
        (DASHSCOPE_URL, "qwen3.6-plus", [0.5, 0.05, 0.625, 3]),
    ],
)
def test_card_has_rates_of_provider(where, model, expected):
    assert get_rates(parse_endpoint(where, model)) == expected


@pytest.mark.parametrize(
    ("where", "model"),
    [
        ("azure", "kimi-k3"),
        ("azure", "grok-4.5"),
        ("https://api.deepinfra.com/v1/openai", "deepseek-ai/DeepSeek-V4-Pro"),
        ("", "deepinfra/deepseek-ai/DeepSeek-V4-Pro"),
        ("https://dashscope.aliyuncs.com/api/v1", "qwen3.7-max"),
        (DASHSCOPE_URL, "deepseek-v4-pro"),
        (DASHSCOPE_URL, "qwen3.9-max"),
        ("", "claude-mythos-5-9"),
    ],
)
def test_card_is_unpriced_when_only_another_provider_or_model_has_rates(where, model):
    assert isinstance(get_card(parse_endpoint(where, model)), Unpriced)


@pytest.mark.parametrize("model", ["claude-opus-5", "claude-mythos-5"])
def test_card_names_vendor_when_host_is_unknown(model):
    card = get_card(parse_endpoint("https://llm.example.com/v1", model))
    assert card.notices == (f"{model} on llm.example.com is priced at the rates of anthropic.",)


def test_card_has_lower_read_rate_in_explicit_cache_mode():
    implicit = parse_endpoint(DASHSCOPE_URL, "qwen3.7-max")
    explicit = replace(implicit, cache_mode="explicit")
    assert [get_rates(endpoint)[1:3] for endpoint in (implicit, explicit)] == [[0.5, 2.5], [0.25, 3.125]]
    cache_rules = [load_catalog().get_cache_rules(endpoint, TIME) for endpoint in (implicit, explicit)]
    assert [get_cache_model(rules).has_breakpoints for rules in cache_rules] == [False, True]


def test_card_follows_each_of_several_thresholds():
    rates = [get_rates(Endpoint("qwen3.7-flash"), size) for size in (32_000, 32_001, 256_001)]
    assert rates == [[0.03, 0.006, 0.03, 0.13], [0.1, 0.02, 0.1, 0.4], [0.2, 0.04, 0.2, 0.8]]


@pytest.mark.parametrize(("provider", "model"), [("vertex", "claude-opus-5"), ("aws", "claude-opus-4-5-20251101")])
def test_card_has_global_rate_and_omission_when_region_is_unknown(provider, model, tmp_path):
    endpoint = Endpoint(model, provider, region=UNKNOWN_REGION)
    assert get_rates(endpoint)[0] == 5
    assert "10% surcharge" in get_card(endpoint).omission
    (tmp_path / "rates.toml").write_text('[[discount]]\nregion = "unknown"\nwhen = "regional"\ntimes = 1.1\n')
    card = load_catalog(tmp_path / "rates.toml").get_card(endpoint, TIME, 0)
    assert (card.input, card.omission) == (Decimal("5.5e-6"), "")


@pytest.mark.parametrize(
    ("provider", "model", "tier"),
    [
        ("anthropic", "claude-opus-5", "flex"),
        ("vertex", "gemini-4-argon", "PROVISIONED_THROUGHPUT"),
        ("vertex", "gemini-4-argon", "ON_DEMAND_DEFERRED"),
        ("openai", "gpt-6-sol", "regional"),
    ],
)
def test_card_is_unpriced_when_tier_has_no_rate(provider, model, tier):
    assert "no rate for" in get_card(Endpoint(model, provider, tier=normalize_tier(tier))).reason


def test_card_halves_rates_on_vertex_off_peak_tier():
    assert get_rates(Endpoint("gemini-4-argon", "vertex", tier=normalize_tier("ON_DEMAND_OFFPEAK"))) == [2, 0.1, 2, 10]


@pytest.mark.parametrize(
    ("model", "band", "band_tokens", "prompt_tokens", "expected"),
    [
        ("claude-haiku-5-5", "short", 200_000, 100_000, (0.1, False)),  # No call in the row can exceed 100,000 tokens.
        ("claude-haiku-5-5", "short", 200_000, 100_001, (0.1, True)),
        ("claude-haiku-5-5", "short", 0, 100_001, (0.1, True)),
        ("claude-haiku-5-5", "long", 200_000, 10**7, (0.5, False)),
        ("gpt-5.6-terra", "short", 200_000, 10**7, (2, False)),
        ("gpt-5.6-terra", "long", 200_000, 10**7, (2, True)),
        ("gpt-5.6-terra", "long", 272_000, 10**7, (4, False)),
        ("gpt-5.6-terra", "unknown", 0, 10**7, (2, False)),
        ("grok-4.5", "short", 200_000, 10**7, (2, False)),
    ],
)
def test_summed_row_has_omission_when_band_spans_threshold(model, band, band_tokens, prompt_tokens, expected):
    card = get_card(Endpoint(model, summed=band, band_tokens=band_tokens), prompt_tokens)
    assert (float(card.input * 10**6), bool(card.omission)) == expected


def test_summed_row_has_off_peak_rate_and_omission_at_any_hour():
    cards = {get_card(Endpoint("deepseek-v4-pro", summed="unknown"), time=TIME + hour * 3600) for hour in range(24)}
    assert [(card.input, "peak-hour" in card.omission) for card in cards] == [(Decimal("0.66e-6"), True)]


@pytest.mark.parametrize(
    ("model", "provider", "ttls", "minimum_tokens", "max_cached_tokens"),
    [
        ("us.anthropic.claude-3-7-sonnet-20250219-v1:0", "aws", ["5m"], 1024, 0),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", "aws", ["5m"], 1024, 0),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws", ["5m", "1h"], 1024, 0),
        ("claude-3-7-sonnet-20250219", "anthropic", ["5m", "1h"], 1024, 0),
        ("us.anthropic.claude-opus-4-7", "aws", ["5m", "1h"], 4096, 0),
        ("global.openai.gpt-6.1-sol", "aws", ["30m"], 1024, 0),
        ("us.amazon.nova-pro-v1:0", "aws", ["implicit"], 0, 20_000),
        ("kimi-k3", "moonshotai", ["5m", "1h"], 0, 0),
    ],
)
def test_cache_rules_follow_provider(model, provider, ttls, minimum_tokens, max_cached_tokens):
    rules = load_catalog().get_cache_rules(Endpoint(model, provider), TIME)
    assert [ttl.name for ttl in rules.ttls] == ttls
    assert (rules.minimum_tokens, rules.max_cached_tokens) == (minimum_tokens, max_cached_tokens)


def test_bill_prices_kimi_write_by_requested_ttl(write_log):
    usage = {"prompt_tokens": 10_000, "completion_tokens": 0, "prompt_tokens_details": {"cache_write_tokens": 10_000}}
    rows = [
        {
            "timestamp": TIME,
            "url": "https://api.moonshot.ai/v1/chat/completions",
            "request": {"messages": [{"role": "user", "content": ttl}], "prompt_cache_options": {"ttl": ttl}},
            "response": {"model": "kimi-k3", "usage": usage},
        }
        for ttl in ("5m", "1h")
    ]
    writes = cachebill.bill(write_log(rows)).writes
    assert [(line.lifetime, line.usd) for line in writes] == [("5m", Decimal("0.03")), ("1h", Decimal("0.06"))]
