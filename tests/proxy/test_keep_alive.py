import asyncio
import json
from decimal import Decimal

import pytest
from msgspec.structs import replace

from cachebill.optimizer.plan import StoredKeepAlive
from cachebill.proxy import keep_alive
from cachebill.proxy.keep_alive import KeepAliveScheduler
from tests.proxy.ledger_traffic import SYSTEM, URL, LedgerDriver, build_body, build_response

MARKED = build_body(ttl="5m", stream=True)


class KeepAliveDriver(LedgerDriver):
    """A ping that reads the 10,000 tokens costs $0.003, and a hit saves $0.0345."""

    def __init__(self, runner, budget_usd="5"):
        super().__init__()
        self._runner = runner
        self.scheduler = KeepAliveScheduler(self.ledger, Decimal(budget_usd), self.get_time)
        self.ping_times, self.ping_bodies = [], []
        self.ping_response, self.ping_status = build_response(read=10_000), 200

    def observe_call(self, seconds, body, response, *, is_subscription=False, account="a", url=URL, planned=None):
        request, entry = self.add_call(seconds, body, response, account=account, url=url)

        async def send_ping(ping_body):
            self.ping_times.append(self.seconds)
            self.ping_bodies.append(ping_body)
            return self.build_exchange(ping_body, self.ping_response, url, self.ping_status)

        async def observe():
            self.scheduler.observe(replace(request, is_subscription=is_subscription), entry, send_ping, planned)

        self._runner.run(observe())

    def observe_two_calls(self, body=MARKED, start_seconds=0, **options):
        self.observe_call(start_seconds - 10, body, build_response(write=10_000), **options)
        self.observe_call(start_seconds, body, build_response(read=10_000), **options)

    def advance_clock(self, end_seconds, step_seconds=10):
        while self.seconds < end_seconds:
            self.seconds += step_seconds
            self._runner.run(self.scheduler.send_due_pings())

    def get_stop_reasons(self):
        return dict(self.ledger.totals.ping_stops)


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def driver(runner):
    return KeepAliveDriver(runner)


def test_pings_stop_at_break_even(driver):
    driver.observe_two_calls()
    driver.advance_clock(5000)
    assert driver.ping_times == [270 * count for count in range(1, 12)]
    assert driver.get_stop_reasons() == {"break-even": 1}
    assert driver.get_metric("net_saving_usd") == Decimal("-0.033")


@pytest.mark.parametrize(("every_seconds", "expected_times"), [(280, [280, 560]), (3000, [290, 580])])
def test_pings_follow_plan_from_first_call(driver, every_seconds, expected_times):
    planned = StoredKeepAlive("conversation", every_seconds, at_most=2)
    driver.observe_call(0, MARKED, build_response(write=10_000), planned=planned)
    driver.advance_clock(2000)
    assert (driver.ping_times, driver.get_stop_reasons()) == (expected_times, {"plan": 1})


def test_pings_count_uncached_suffix_toward_break_even(driver):
    driver.ping_response = build_response(4000, read=10_000)
    driver.observe_call(-10, MARKED, build_response(4000, write=10_000))
    driver.observe_call(0, MARKED, build_response(4000, read=10_000))
    driver.advance_clock(2000)
    assert driver.ping_times == [270, 540]  # Each costs $0.015.


def test_ledger_credits_pings_when_conversation_resumes(driver):
    driver.observe_two_calls()
    driver.advance_clock(600)
    driver.observe_call(600, MARKED, build_response(read=10_000))
    assert driver.get_metric("net_saving_usd") == Decimal("0.0345") - 2 * Decimal("0.003")
    driver.advance_clock(900)
    assert driver.ping_times == [270, 540, 870]


def test_ping_keeps_prompt_bytes_and_requests_no_output(driver):
    driver.observe_two_calls()
    driver.advance_clock(270)
    (body,) = driver.ping_bodies
    assert json.loads(body) == json.loads(MARKED) | {"max_tokens": 0, "stream": False}
    assert json.dumps(json.loads(MARKED)["system"]).encode() in body


def test_pings_follow_only_latest_turn(driver):
    for seconds, turns in ((0, "a"), (10, "abc"), (20, "abcde")):
        body = build_body(*turns, ttl="5m", marks_last=True)
        driver.observe_call(seconds, body, build_response(read=10_000, write=len(turns)))
    driver.advance_clock(300)
    assert [len(json.loads(body)["messages"]) for body in driver.ping_bodies] == [5]


def test_pings_skip_calls_that_no_call_continues(driver):
    for seconds, question in enumerate("abc"):
        body = build_body(question, ttl="5m", marks_last=True)
        driver.observe_call(seconds, body, build_response(read=10_000, write=5))
    driver.advance_clock(600)
    assert driver.ping_times == []


def test_shared_system_prompt_does_not_make_each_call_a_continuation(driver):
    driver.observe_call(0, MARKED, build_response(write=10_000))
    for question in "abc":
        driver.observe_call(10, build_body(question, ttl="5m", marks_last=True), build_response(read=10_000, write=5))
    driver.advance_clock(300)
    assert driver.ping_times == [280]


def test_pings_stop_before_budget_can_be_exceeded(runner):
    driver = KeepAliveDriver(runner, budget_usd="0.042")
    driver.observe_two_calls()
    driver.advance_clock(2000)
    # After two pings $0.036 remains, and a third would cost $0.0375 if it wrote.
    assert (driver.ping_times, driver.get_stop_reasons()) == ([270, 540], {"budget": 1})


def test_concurrent_pings_share_budget(runner):
    driver = KeepAliveDriver(runner, budget_usd="0.08")
    driver.ping_response = build_response(write=10_000)
    for account in "abc":
        driver.observe_two_calls(account=account)
    driver.advance_clock(600)
    assert driver.get_metric("ping_cost_usd_total") == Decimal("0.075")


@pytest.mark.parametrize("seconds", [296, 4000])
def test_late_ping_is_not_sent(driver, seconds):
    driver.observe_two_calls()
    driver.advance_clock(seconds, step_seconds=seconds)
    assert (driver.ping_times, driver.get_stop_reasons()) == ([], {"late": 1})


def test_ping_that_writes_stops_pings_for_credential_and_model(driver):
    driver.ping_response = build_response(read=4000, write=6000)
    driver.observe_two_calls()
    driver.observe_two_calls(build_body(ttl="5m", system=f"Other. {SYSTEM}"), start_seconds=100)
    driver.advance_clock(1000)
    assert (driver.ping_times, driver.get_stop_reasons()) == ([270], {"cache-write": 1, "losing": 1})


@pytest.mark.parametrize("status", [0, 401, 429])
def test_failed_ping_is_not_retried(driver, status):
    driver.ping_response, driver.ping_status = "", status
    driver.observe_two_calls()
    driver.advance_clock(1000)
    assert (driver.ping_times, driver.get_stop_reasons()) == ([270], {"failed": 1})


def test_pings_stop_when_no_conversation_resumes(driver):
    for index in range(4):
        driver.observe_two_calls(build_body(ttl="5m", system=f"{index}. {SYSTEM}"), start_seconds=3600 * index)
        driver.advance_clock(3600 * index + 3300, step_seconds=30)
    assert driver.get_stop_reasons() == {"break-even": 3, "losing": 1}


def test_subscription_gets_no_pings(driver):
    driver.observe_two_calls(is_subscription=True)
    driver.advance_clock(600)
    assert driver.ping_times == []


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "enabled", "budget_tokens": 2000}}, {"container": "container_1"}], ids=str
)
def test_request_that_cannot_be_prewarmed_gets_no_pings(driver, fields):
    driver.observe_two_calls(build_body(ttl="5m", **fields))
    driver.advance_clock(600)
    assert (driver.ping_times, driver.get_stop_reasons()) == ([], {"unsupported": 1})


def test_responses_ping_keeps_cache_options(driver):
    request = {"model": "gpt-6-sol", "input": SYSTEM, "prompt_cache_options": {"ttl": "30m"}}
    usage = {"input_tokens": 10_000, "input_tokens_details": {"cached_tokens": 10_000}, "output_tokens": 0}
    driver.ping_response = json.dumps({"object": "response", "model": "gpt-6-sol", "usage": usage})
    for seconds in (-10, 0):
        body = json.dumps(request | {"stream": True}).encode()
        driver.observe_call(seconds, body, driver.ping_response, url="https://api.openai.com/v1/responses")
    driver.advance_clock(1800)
    assert driver.ping_times == [1620]
    assert json.loads(driver.ping_bodies[0]) == request | {"prompt_cache_options": {"ttl": "30m", "prewarm": True}}


def test_scheduler_drops_oldest_body_over_memory_limit(driver, monkeypatch):
    monkeypatch.setattr(keep_alive, "MAX_STORED_BYTES", len(MARKED))
    driver.observe_two_calls(account="a")
    driver.observe_two_calls(account="b", start_seconds=20)
    driver.advance_clock(300)
    assert driver.ping_times == [290]


def test_scheduler_polls_clock_until_closed(driver, runner, monkeypatch):
    monkeypatch.setattr(keep_alive, "_POLL_SECONDS", 0)

    async def yield_to_event_loop():
        for _ in range(10):
            await asyncio.sleep(0)

    driver.observe_two_calls()
    driver.seconds = 270
    runner.run(yield_to_event_loop())
    runner.run(driver.scheduler.close())
    driver.seconds = 540
    runner.run(yield_to_event_loop())
    assert driver.ping_times == [270]
