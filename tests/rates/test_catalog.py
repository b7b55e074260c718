import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from cachebill.core.call import Endpoint
from cachebill.core.problems import CachebillError
from cachebill.rates import price_lists
from cachebill.rates.card import RateCard, Unpriced
from cachebill.rates.catalog import Catalog, load_catalog
from cachebill.rates.schema import load_builtin_files

DECEMBER = datetime(2026, 12, 15, 12, tzinfo=UTC).timestamp()


def get_card(model, provider="", time=DECEMBER, prompt_tokens=0):
    return load_catalog().get_card(Endpoint(model, provider), time, prompt_tokens)


def get_rules(model, provider="", api="", time=DECEMBER):
    return load_catalog().get_cache_rules(Endpoint(model, provider, api), time)


@pytest.mark.parametrize(
    ("model", "provider", "expected_id"),
    [
        ("claude-sonnet-4-5-20250929", "", "claude-sonnet-4-5"),
        ("claude-opus-4-6[1m]", "anthropic", "claude-opus-4-6"),
        ("claude-sonnet-4-5@20250929", "vertex", "claude-sonnet-4-5"),
        ("claude-3-5-sonnet-v2@20241022", "vertex", "claude-3-5-sonnet"),
        ("anthropic/claude-4.5-haiku-20251001", "", "claude-haiku-4-5"),
        ("anthropic/claude-4.6-sonnet-20260118", "", "claude-sonnet-4-6"),
        ("eu.anthropic.claude-opus-5-v1:0", "anthropic", "regional.anthropic.claude-opus-5"),
        ("arn:aws:bedrock:x:1:inference-profile/global.anthropic.claude-opus-5", "", "global.anthropic.claude-opus-5"),
        ("us.amazon.nova-pro-v1:0", "aws", "amazon.nova-pro-v1:0"),
        ("models/gemini-2.0-flash-001", "google", "gemini-2.0-flash"),
        ("gpt-5.2-20251211", "", "gpt-5.2"),
        ("gpt-4o-2024-05-13", "", "gpt-4o-2024-05-13"),
        ("ft:gpt-4o-2024-08-06:acme::a1", "openai", "ft:gpt-4o"),
        ("groq/llama-3.3-70b-versatile", "", "llama-3.3-70b-versatile"),
        ("deepseek-v4-pro", "openai", "deepseek-v4-pro"),
        ("deepseek-v4-pro", "openrouter", "deepseek/deepseek-v4-pro"),
        ("deepseek/deepseek-v4-pro-20260423", "openrouter", "deepseek/deepseek-v4-pro"),
    ],
)
def test_card_resolves_logged_name(model, provider, expected_id):
    assert get_card(model, provider).model == expected_id


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("claude-haiku-4-5-mini", ""),
        ("claude-opus-4-10", ""),
        ("claude-opus-4-50", "vertex"),
        ("deepseek-v4-pro-max", ""),
        ("gemini-2.5-pro-ultra", ""),
        ("gpt-5-nano-2", ""),
        ("gpt-4o", "groq"),
        ("global.openai.gpt-5.6-cyber", "aws"),
        ("", ""),
    ],
)
def test_card_is_unpriced_for_similar_name(model, provider):
    assert isinstance(get_card(model, provider), Unpriced)


def test_standard_prices_equal_those_of_genai_prices():
    from genai_prices.data import providers
    from genai_prices.types import TieredPrices

    noon = datetime.fromtimestamp(DECEMBER, UTC)
    models = [model for provider in providers for model in provider.models]
    for entry, model in zip(price_lists.iter_model_prices(), models, strict=True):
        prices = vars(model.get_prices(noon)).items()
        expected = {key: price.base if isinstance(price, TieredPrices) else price for key, price in prices}
        if entry.provider != "deepseek":  # Its prices depend on the hour.
            assert price_lists.resolve_prices(entry.get_standard_prices(DECEMBER, is_peak=False), 0) == expected, (
                entry.id
            )


def test_card_needs_no_import_of_pydantic_or_holidays():
    script = (
        "import sys; from cachebill.rates.catalog import Endpoint, load_catalog;"
        "load_catalog().get_card(Endpoint('gpt-4o'), 0, 0); print('pydantic' in sys.modules, 'holidays' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]


def test_card_is_same_object_for_same_rates():
    assert get_card("gpt-4o") is get_card("gpt-4o", time=DECEMBER + 86400, prompt_tokens=5000)


def test_card_has_threshold_and_off_peak_rates():
    under, over = get_card("grok-4.5", prompt_tokens=199_999), get_card("grok-4.5", prompt_tokens=200_000)
    assert [(item.long_context_threshold, item.is_long_context) for item in (under, over)] == [
        (199_999, False),
        (199_999, True),
    ]
    peak = get_card("deepseek-v4-pro", time=DECEMBER - 10 * 3600)
    assert (peak.input, peak.off_peak.input) == (Decimal("1.32e-6"), Decimal("0.66e-6"))
    assert get_card("deepseek-v4-pro").off_peak is None
    assert get_card("deepseek-v4-pro", time=0).input == peak.input


@pytest.mark.parametrize(
    ("minimum", "models"),
    [
        (512, "opus-5 opus-5-5 sonnet-5-5 haiku-5-5 fable-5 fable-5-2 mythos-5-2 opus-6"),
        (1024, "opus-4-8 opus-4-1 opus-4-20250514 sonnet-5 sonnet-4-6 sonnet-4-5 3-7-sonnet-latest 3-opus-20240229"),
        (2048, "opus-4-7 3-5-haiku-20241022 3-haiku-20240307 mythos-preview"),
        (4096, "opus-4-6 opus-4-5-20251101 haiku-4-5"),
    ],
)
def test_rules_give_claude_minimum_tokens(minimum, models):
    assert {name: get_rules(f"claude-{name}").minimum_tokens for name in models.split()} == dict.fromkeys(
        models.split(), minimum
    )


@pytest.mark.parametrize(
    ("model", "provider", "api", "mechanism", "lifetimes", "tokenizer"),
    [
        ("anthropic/claude-sonnet-4.6", "openrouter", "chat", "markers", "5m 1h", "claude"),
        ("us.anthropic.claude-opus-4-7-v1:0", "aws", "converse", "markers", "5m 1h", "claude-4.7"),
        ("us.amazon.nova-pro-v1:0", "aws", "converse", "markers", "5m", "other"),
        ("gpt-5.6-terra", "", "responses", "boundaries", "30m 12h", "o200k"),
        ("gpt-5.6-terra", "azure", "chat", "boundaries", "30m", "o200k"),
        ("openai.gpt-5.6-luna", "aws", "responses", "boundaries", "30m", "o200k"),
        ("gpt-7-nova", "", "chat", "boundaries", "30m", "o200k"),
        ("gpt-5.5", "", "chat", "automatic", "24h", "o200k"),
        ("gpt-5.4", "azure", "chat", "automatic", "in_memory 24h", "o200k"),
        ("gpt-4o", "", "chat", "automatic", "in_memory", "o200k"),
        ("deepseek-v4-pro", "deepseek", "anthropic", "automatic", "implicit", "deepseek"),
        ("grok-4.5", "x-ai", "anthropic", "automatic", "implicit", "grok"),
        ("llama-3.3-70b-versatile", "groq", "chat", "none", "", "llama"),
        ("house-model", "", "anthropic", "markers", "5m", "other"),
    ],
)
def test_rules_follow_model_host_and_api(model, provider, api, mechanism, lifetimes, tokenizer):
    actual = get_rules(model, provider, api)
    assert (actual.mechanism, [item.name for item in actual.ttls], actual.tokenizer) == (
        mechanism,
        lifetimes.split(),
        tokenizer,
    )


def test_rules_offer_12h_ttl_from_its_release_date():
    start = datetime(2026, 10, 20, tzinfo=UTC).timestamp()
    assert [len(get_rules("gpt-5.6-sol", "", "responses", time).ttls) for time in (start - 1, start)] == [1, 2]


def test_rules_have_higher_minimum_on_vertex():
    assert [get_rules("gemini-3.1-pro-preview", host).minimum_tokens for host in ("google", "vertex")] == [4096, 6144]


@pytest.mark.parametrize(
    ("query", "model", "provider"),
    [
        ("DeepSeek V4 Pro", "deepseek-v4-pro", "deepseek"),
        ("GPT-5.6 Terra", "gpt-5.6-terra", "openai"),
        ("gpt 6.1 sol", "gpt-6.1-sol", "openai"),
        ("Claude Opus 5", "claude-opus-5", "anthropic"),
        ("opus 5.5", "claude-opus-5-5", "anthropic"),
        ("Sonnet 3.7", "claude-3-7-sonnet-latest", "anthropic"),
        ("Gemini 3.1 Pro", "gemini-3.1-pro-preview", "google"),
        ("Grok 4.5", "grok-4.5", "x-ai"),
        ("GPT4o", "gpt-4o", "openai"),
        ("groq/llama-3.3-70b", "llama-3.3-70b-versatile", "groq"),
        ("azure/gpt-4.1", "gpt-4.1", "azure"),
    ],
)
def test_endpoint_resolves_colloquial_name(query, model, provider):
    endpoint = load_catalog().resolve_endpoint(query)
    assert (endpoint.model, endpoint.provider) == (model, provider)
    assert isinstance(load_catalog().get_card(endpoint, 0, 0), RateCard)


def test_endpoint_suggests_models_for_typo():
    with pytest.raises(CachebillError, match=r"Did you mean gpt-5\.6-terra"):
        load_catalog().resolve_endpoint("gpt-5.6-tera")


@pytest.mark.parametrize("query", ["Mythos 5.1", "qwen3.8-max", "azure/deepseek-v4-pro", "bedrock/glm-5"])
def test_endpoint_finds_model_that_only_builtin_rules_price(query):
    assert isinstance(load_catalog().get_card(load_catalog().resolve_endpoint(query), DECEMBER, 0), RateCard)


def test_undated_call_takes_new_rates_when_clock_passes_price_change(monkeypatch):
    """GPT-5.6 Sol cost $4 until the end of November 2026, and $5 after."""
    catalog, change = Catalog(load_builtin_files()), datetime(2026, 12, 1, tzinfo=UTC).timestamp()
    rates = []
    for now in (change - 1, change):
        monkeypatch.setattr("cachebill.rates.schedule.clock.time", lambda now=now: now)
        rates.append(catalog.get_card(Endpoint("gpt-5.6-sol"), 0, 0).input)
    assert rates == [Decimal("4e-6"), Decimal("5e-6")]


def test_card_has_notice_when_rates_are_90_days_older_than_call(tmp_path):
    checked = load_catalog().checked_date
    limit = datetime.combine(checked + timedelta(days=90), datetime.min.time(), UTC).timestamp()
    assert get_card("gpt-4o", time=limit - 1).notices == ()
    (notice,) = get_card("gpt-4o", time=limit).notices
    assert f"last checked on {checked}" in notice
    (tmp_path / "rates.toml").write_text('[[model]]\nname = "gpt-4o"\ninput = 2\n')
    assert load_catalog(tmp_path / "rates.toml").get_card(Endpoint("gpt-4o"), limit, 0).notices == ()


def test_price_is_thread_safe_on_first_call():
    script = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import cachebill

def price_response(_):
    barrier.wait()
    response = {"model": "deepseek-v4-pro", "usage": {"prompt_tokens": 1000000, "completion_tokens": 0}}
    return float(cachebill.price(response, time="2026-10-01T02:00Z").cost.total)

sys.setswitchinterval(1e-5)
barrier = threading.Barrier(8)
print(set(ThreadPoolExecutor(8).map(price_response, range(8))))
"""
    # 02:00 UTC is a peak hour, but 1 October is a public holiday in China.
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{0.66}\n"
