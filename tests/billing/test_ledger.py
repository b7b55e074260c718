import random
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl

from cachebill.billing.ledger import Ledger
from cachebill.billing.line_items import itemize_call
from cachebill.billing.rating import assign_rates
from cachebill.billing.summary import build_bill
from cachebill.core.call import Call, Detail, Endpoint, SubRequest
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.calls import build_call_table
from cachebill.core.money import to_usd
from cachebill.core.usage import Usage
from cachebill.rates.catalog import load_catalog

MONDAY = datetime(2026, 12, 14, tzinfo=UTC).timestamp()
HOUR = 3600


def build_rated_calls(*calls):
    return assign_rates(build_call_table(CallBuffer(calls)), load_catalog())


def list_call_costs(ledger):
    return [cost and to_usd(cost) for cost in ledger.get_call_costs()["cost"]]


def test_call_costs_follow_peak_hours_and_long_context_threshold():
    calls = build_rated_calls(
        Call(Endpoint("deepseek-v4-pro"), Usage(1_000_000), MONDAY),
        Call(Endpoint("deepseek-v4-pro"), Usage(1_000_000), MONDAY + 2 * HOUR),
        Call(Endpoint("gpt-5.6-terra"), Usage(272_000), MONDAY + 3 * HOUR),
        Call(Endpoint("gpt-5.6-terra"), Usage(272_001), MONDAY + 3 * HOUR),
        Call(Endpoint("deepseek-v4-pro"), Usage(1_000_000), MONDAY + 5 * HOUR),
        Call(Endpoint("unknown-model"), Usage(1_000_000), MONDAY + 6 * HOUR),
    )
    expected = [*map(Decimal, ("0.66", "1.32", "0.544", "1.088004", "0.66")), None]
    assert list_call_costs(Ledger(calls)) == expected
    assert Ledger(calls).compute_bill().cost.total == Decimal("4.272004")


def test_sub_request_is_grouped_under_its_own_model_and_costed_with_its_call():
    advisor = SubRequest(Endpoint("claude-opus-5"), Usage(100_000))
    calls = build_rated_calls(
        Call(Endpoint("claude-sonnet-5"), Usage(100_000), MONDAY, detail=Detail(sub_requests=(advisor,)))
    )
    groups = Ledger(calls).itemize_by({"model": calls.map_endpoints(lambda endpoint: endpoint.model, pl.String)})
    assert {key: build_bill(items, calls.catalog).cost.total for key, items in groups.items()} == {
        ("claude-opus-5",): Decimal("0.5"),
        ("claude-sonnet-5",): Decimal("0.2"),
    }
    assert list_call_costs(Ledger(calls)) == [Decimal("0.7")]


def test_itemize_by_sums_side_items_to_same_bill_as_each_call_alone():
    def build_calls(count):
        advisor = SubRequest(Endpoint("claude-opus-5"), Usage(count))
        charge = Detail(charged_usd=Decimal(count) / 500)
        details = [
            (Endpoint("claude-sonnet-5"), Detail(sub_requests=(advisor,), units=(("web_searches", count),))),
            (Endpoint("claude-sonnet-5"), Detail(is_truncated=True)),
            (Endpoint("anthropic/claude-sonnet-5", "openrouter"), charge),
            (Endpoint("unknown-model", "openrouter"), charge),
            (Endpoint("grok-4", "x-ai"), charge),
            (Endpoint("gemini-2.5-flash"), Detail(units=(("input_audio_tokens", count),))),
        ]
        return [Call(endpoint, Usage(1000), MONDAY + count, detail=detail) for endpoint, detail in details]

    calls, catalog = [call for count in range(1, 50) for call in build_calls(count)], load_catalog()
    (items,) = Ledger(build_rated_calls(*calls)).itemize_by({}).values()
    assert len(items) < 15
    each_item = [item for call in calls for item in itemize_call(call, catalog)]
    assert build_bill(items, catalog) == build_bill(each_item, catalog)


def test_predicted_usage_ignores_provider_charge_and_adds_pings():
    endpoint, detail = Endpoint("anthropic/claude-sonnet-5", "openrouter"), Detail(charged_usd=Decimal(9))
    calls = build_rated_calls(Call(endpoint, Usage(100_000), MONDAY, detail=detail))
    usage = pl.DataFrame({"call_index": [0, 0], "is_ping": [False, True], "read": [100_000, 50_000]})
    usage = usage.with_columns(uncached=0, write_short=0, write_long=0, output=0)
    assert list_call_costs(Ledger(calls)) == [9]
    assert list_call_costs(Ledger(calls, usage)) == [Decimal("0.03")]


def test_explicit_cache_storage_is_billed_to_each_call_for_time_since_previous_use():
    """100,000 tokens at $1 per million token-hours cost $0.10 an hour, and each read costs $0.003."""
    detail = Detail(explicit_cache="cachedContents/a")
    calls = [
        Call(Endpoint("gemini-2.5-flash"), Usage(read=100_000), MONDAY + hour * HOUR, detail=detail)
        for hour in (0, 1, 4)
    ]
    assert list_call_costs(Ledger(build_rated_calls(*calls))) == [Decimal("0.103"), Decimal("0.003"), Decimal("0.303")]


def test_select_calls_renumbers_rows_and_keeps_records():
    calls = [
        Call(Endpoint("gpt-4o"), Usage(index), MONDAY + index, detail=Detail(miss_reason=str(index)) if index else None)
        for index in range(4)
    ]
    selected = build_rated_calls(*calls).select_calls([0, 2])
    assert selected.frame["call_index"].to_list() == [0, 1]
    assert [selected.get_call(0), selected.get_call(1)] == [calls[0], calls[2]]
    assert selected.detail_column == [None, calls[2].detail]


def test_charges_by_column_give_same_bills_and_costs_as_each_call_alone():
    rng, catalog = random.Random(1), load_catalog()

    def build_charged_call(index):
        model = rng.choice(["anthropic/claude-sonnet-5", "openai/gpt-4o", "openai/gpt-4", "unknown-model"])
        usage = Usage(*(rng.choice([0, 0, 1000, rng.randrange(10**5), 4 * 10**6 * (index % 9 == 0)]) for _ in range(5)))
        detail = Detail(
            charged_usd=Decimal(rng.choice([0, 2000, 9_999_999, 10**9, rng.randrange(10**6)])).scaleb(-6),
            charged_saving_usd=rng.choice([None, Decimal(0), Decimal("0.25"), Decimal("-0.001")]),
            units=(("web_searches", 2),) * (index % 11 == 0),
        )
        endpoint = Endpoint(model, "openrouter" if index % 7 else "")
        return Call(endpoint, usage, MONDAY + index, has_usage=bool(index % 13), detail=detail if index % 17 else None)

    calls = list(map(build_charged_call, range(600)))
    items = [itemize_call(call, catalog) for call in calls]
    ledger = Ledger(build_rated_calls(*calls))
    groups = ledger.itemize_by({"call": pl.col("call_index")})
    assert [build_bill(group, catalog) for group in groups.values()] == [build_bill(part, catalog) for part in items]
    expected = build_bill([item for part in items[:400] for item in part], catalog)
    assert ledger.filter(pl.col("call_index") < 400).compute_bill() == expected
    costs = ledger.get_call_costs().fill_null(0).select("cost", "cost_without_caching").rows()
    bills = [build_bill(part, catalog) for part in items]
    assert [tuple(map(to_usd, row)) for row in costs] == [(bill.cost.total, bill.without_caching) for bill in bills]
