import json
import subprocess
import sys
from decimal import Decimal

import pytest

import cachebill
from cachebill.capture.writer import Destination, RecordingWriter
from cachebill.logs.formats.recording_schema import FORMAT_VERSION
from cachebill.proxy import parsing
from cachebill.proxy.loss_guard import LossGuard
from cachebill.proxy.metrics import Totals
from cachebill.proxy.online_replay import OnlineReplay
from cachebill.proxy.parsing import WindowPool
from cachebill.rates.catalog import load_catalog
from cachebill.render.report import build_document
from tests.proxy.ledger_traffic import SYSTEM, LedgerDriver, build_body, build_response

UNMARKED, MARKED, MARKED_LONG = build_body(), build_body(ttl="5m"), build_body(ttl="1h")


@pytest.fixture
def driver():
    return LedgerDriver()


def add_write_and_two_reads(driver):
    """Real: 0.0375 + 2 * 0.003 + 3 * (0.00003 + 0.0015) = 0.04809. As sent: 3 * (0.03003 + 0.0015) = 0.09459."""
    driver.add_call(0, UNMARKED, build_response(10, write=10_000, output=100), MARKED)
    for seconds in (60, 120):
        driver.add_call(seconds, UNMARKED, build_response(10, read=10_000, output=100), MARKED)


def test_ledger_reports_saving_of_added_breakpoint(driver):
    add_write_and_two_reads(driver)
    assert driver.get_metric("cost_usd_total") == Decimal("0.04809")
    assert driver.get_metric("as_sent_cost_usd_total") == Decimal("0.09459")
    assert driver.get_metric("net_saving_usd") == Decimal("0.0465")
    assert "The proxy saved $0.0465 (49%)" in driver.ledger.render_summary()


def test_ledger_replays_client_ttl_when_proxy_extends_it(driver):
    driver.add_call(0, MARKED, build_response(10, write_long=10_000), MARKED_LONG)
    for seconds in (100, 1000, 2000):
        driver.add_call(seconds, MARKED, build_response(10, read=10_000), MARKED_LONG)
    # As sent: three 5m writes and a read, 0.1155. Real: a 1h write and three reads, 0.069.
    assert driver.get_metric("net_saving_usd") == Decimal("0.0465")


def test_ledger_claims_no_saving_for_unchanged_calls(driver):
    driver.add_call(0, MARKED, build_response(10, read=10_000))
    driver.add_call(10, MARKED, build_response(10, write=10_000))
    driver.add_call(5000, MARKED, build_response(10, read=10_000))
    assert driver.get_metric("net_saving_usd") == 0
    assert driver.ledger.render_summary().startswith("Forwarded 3 calls unchanged, at a cost of $0.0436.")


def test_ledger_claims_no_saving_for_entry_from_before_start(driver):
    driver.add_call(0, MARKED, build_response(10, read=10_000), MARKED_LONG)
    assert driver.get_metric("net_saving_usd") == 0


def test_ledger_reports_loss_when_changed_request_misses(driver):
    for seconds in (0, 60):
        driver.add_call(seconds, MARKED, build_response(10, write_long=10_000), MARKED_LONG)
    # Real: 2 * 0.06. As sent: 0.0375 + 0.003.
    assert "The proxy lost $0.0795" in driver.ledger.render_summary()


def test_ledger_shares_no_entry_between_accounts(driver):
    for seconds, account in ((0, "a"), (60, "b")):
        driver.add_call(seconds, MARKED, build_response(10, write_long=10_000), MARKED_LONG, account=account)
    assert driver.get_metric("net_saving_usd") == 2 * Decimal("-0.0225")


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_ledger_credits_burst_gate_in_any_completion_order(driver, order):
    for index in order:
        response = build_response(10, read=10_000) if index else build_response(10, write=10_000)
        driver.add_call(2.1 * bool(index), MARKED, response, wait_seconds=2 * bool(index))
    assert driver.get_metric("net_saving_usd") == 2 * Decimal("0.0345")


def test_ledger_replays_client_tool_order(driver):
    tools = [{"name": name, "description": name * 50, "input_schema": {"type": "object"}} for name in "ab"]
    ordered, reordered = build_body(ttl="5m", tools=tools), build_body(ttl="5m", tools=tools[::-1])
    driver.add_call(0, ordered, build_response(10, write=10_000))
    for seconds in (10, 20):
        driver.add_call(seconds, reordered, build_response(10, read=10_000), ordered)
    # As sent, the second order is written once and then read.
    assert driver.get_metric("net_saving_usd") == Decimal("0.0345")


def test_ledger_keeps_entries_when_window_is_replaced(driver, monkeypatch):
    monkeypatch.setattr(parsing, "_MAX_RETAINED_BYTES", 0)
    _, first_entry = driver.add_call(0, MARKED, build_response(10, write_long=10_000), MARKED_LONG)
    _, second_entry = driver.add_call(60, MARKED, build_response(10, read=10_000), MARKED_LONG)
    assert first_entry.window is not second_entry.window
    assert second_entry.replayed.prediction.usage.read == 10_000
    assert driver.get_metric("net_saving_usd") == Decimal("-0.0225")


def test_ledger_shares_no_parsed_block_between_accounts(driver):
    first, other, same = (
        driver.add_call(0, build_body(text, ttl="5m"), build_response(10, write=10_000), account=account)[1].window
        for account, text in (("a", "Private"), ("b", "Hello"), ("a", "Hello"))
    )
    assert first is same
    assert {block.text for block in first.tree.blocks.values()} == {SYSTEM, "Private", "Hello"}
    assert {block.text for block in other.tree.blocks.values()} == {SYSTEM, "Hello"}


def test_window_pool_discards_least_recently_used_account(monkeypatch):
    pool = WindowPool(load_catalog())
    windows = {account: pool.get_window(account) for account in "abca"}
    monkeypatch.setattr(parsing, "_MAX_RETAINED_BYTES", 2 * windows["a"].retained_bytes)
    assert [pool.get_window(account) is windows[account] for account in "acb"] == [True, True, False]


def test_recording_is_whole_across_accounts_and_replaced_windows(tmp_path, monkeypatch):
    path = tmp_path / "calls.jsonl"
    driver = LedgerDriver(RecordingWriter(Destination(str(path), b"key", stores_text=False)))
    for number, account in enumerate("ababab"):
        if number == 4:
            monkeypatch.setattr(parsing, "_MAX_RETAINED_BYTES", 0)
        driver.add_call(400 * number, MARKED, build_response(write=10_000), account=account)
    report = cachebill.report(path)
    assert (report.complete, report.calls.priced, report.waste) == (True, 6, 5 * Decimal("0.0345"))


def test_online_replay_evicts_least_recently_used_entry(driver):
    replay, window, reads = OnlineReplay(load_catalog(), max_entries=2), parsing.PromptWindow(load_catalog()), []
    for driver.seconds, account in zip(range(0, 60, 10), "abacab", strict=True):
        call = window.parse_exchange(driver.build_exchange(MARKED, build_response(10, write=10_000)))
        reads.append(replay.replay_forwarded(window, account, call).prediction.usage.read)
    assert reads == [0, 0, 10_000, 0, 10_000, 0]


def test_ledger_counts_calls_that_it_cannot_price(driver):
    driver.add_call(0, MARKED, "", status=529)
    driver.add_call(1, MARKED, "<html>")
    driver.add_call(2, MARKED, build_response(10, model="no-such-model"))
    assert [driver.get_metric("calls_total", status=status) for status in ("priced", "unpriced", "failed")] == [0, 2, 1]
    assert "The totals leave out 2 calls" in driver.ledger.render_summary()


@pytest.mark.parametrize(
    ("cause", "seconds", "first_body", "second_body", "counts", "expected_usd"),
    [
        ("expired", 400, MARKED, MARKED, {"write": 10_000}, 0.0345),
        ("concurrent-write", 1, MARKED, MARKED, {"write": 10_000}, 0.0345),
        ("unexplained", 60, MARKED, MARKED, {"write": 10_000}, 0.0345),
        ("caching-off", 60, UNMARKED, UNMARKED, {"uncached": 10_000}, 0.027),
        (
            "volatile-prefix",
            60,
            *(build_body(ttl="5m", system=f"It is 2027-01-07 10:0{minute}:00. {SYSTEM}") for minute in (1, 2)),
            {"write": 10_000},
            0.0345,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metrics_report_waste_by_cause(driver, cause, seconds, first_body, second_body, counts, expected_usd):
    driver.add_call(0, first_body, build_response(**counts))
    assert not driver.ledger.totals.waste
    driver.add_call(seconds, second_body, build_response(**counts))
    assert list(driver.ledger.totals.waste) == [cause]
    assert float(driver.get_metric("waste_usd_total", cause=cause)) == pytest.approx(expected_usd, rel=0.02)


def test_metrics_attribute_short_shared_prefix_to_divergence(driver):
    tools = [{"name": name, "description": f"{name} does it. " * 80, "input_schema": {}} for name in "abc"]
    for seconds, order in ((0, tools), (60, [tools[0], tools[2], tools[1]])):
        driver.add_call(seconds, build_body(ttl="5m", tools=order), build_response(write=10_000))
    assert list(driver.ledger.totals.waste) == ["tools-changed"]
    assert float(driver.get_metric("waste_usd_total", cause="tools-changed")) == pytest.approx(0.0345, rel=0.02)


def test_metrics_count_history_of_interleaved_conversations_with_shuffled_tools(driver):
    tools = [{"name": name, "description": f"{name} does it.", "input_schema": {}} for name in "abc"]
    histories = [SYSTEM.replace("order", name) for name in ("first", "other")]
    for seconds, turns in enumerate([histories[:1], histories[1:], [histories[0], "Done.", "Thanks"]]):
        body = build_body(*turns, ttl="5m", marks_last=True, tools=tools[seconds:] + tools[:seconds])
        driver.add_call(10 * seconds, body, build_response(write=20_000))
    # The second call repeats the system prompt, and the third also the first one's question: 30,000 tokens.
    assert float(driver.get_metric("waste_usd_total", cause="tools-changed")) == pytest.approx(0.1035, rel=0.02)


def test_ledger_stops_policy_whose_writes_expire_unread(driver):
    key = "a", hash(UNMARKED)
    for seconds in range(0, 5000, 1000):
        assert not driver.ledger.is_losing(key)
        driver.add_call(seconds, UNMARKED, build_response(10, write=10_000), MARKED)
    assert not driver.ledger.is_losing(key)
    driver.seconds = 4361
    assert driver.ledger.is_losing(key)
    assert driver.get_metric("stopped_policies_total") == 1
    driver.seconds += 300
    assert not driver.ledger.is_losing(key)


def test_ledger_stops_account_that_loses_once_on_each_prefix(driver):
    for seconds in range(0, 5000, 1000):
        bodies = [build_body(ttl=ttl, system=f"{seconds} {SYSTEM}") for ttl in (None, "5m")]
        driver.add_call(seconds, bodies[0], build_response(10, write=10_000), bodies[1])
    driver.seconds = 5000
    assert [driver.ledger.is_losing(key) for key in (("a", hash(bodies[0])), "a", "b")] == [False, True, False]


def test_loss_guard_stops_long_run_of_losses_before_expiry():
    guard, results = LossGuard(Totals()), []
    for time in range(901):
        guard.add_saving("key", -1, time, recovery_seconds=3600)
        results.append(guard.is_stopped("key", time))
    assert results == [False] * 900 + [True]


def test_loss_guard_backs_off_until_a_day_passes_without_a_stop():
    guard, time = LossGuard(Totals(), first_stop_seconds=300), 0
    for idle_seconds, expected_seconds in [(0, 300 * 4**power) for power in range(5)] + [(0, 86_400), (86_400, 300)]:
        guard.stop_policy("key", time := time + idle_seconds)
        time += expected_seconds
        assert (guard.is_stopped("key", time - 1), guard.is_stopped("key", time)) == (True, False)


def test_ledger_stops_policy_at_once_when_provider_never_reads(driver):
    results = []
    for seconds in range(0, 60, 10):
        driver.add_call(seconds, UNMARKED, build_response(10, write=10_000), MARKED)
        results.append(driver.ledger.is_losing("a"))
    assert results == [False] * 5 + [True]


def test_loss_guard_limits_credit_for_earlier_savings():
    guard = LossGuard(Totals())
    for saving in [1] * 1000 + [-1] * 22:
        guard.add_saving("key", saving, 0)
    assert not guard.is_stopped("key", 1)
    guard.add_saving("key", -1, 1)
    assert guard.is_stopped("key", 2)


def test_report_shows_net_saving_on_recording_and_its_export(tmp_path):
    path, export_path = tmp_path / "calls.jsonl", tmp_path / "calls.parquet"
    driver = LedgerDriver(RecordingWriter(Destination(str(path), b"key", stores_text=False)))
    add_write_and_two_reads(driver)
    driver.seconds = 390
    driver.ledger.add_ping("a", driver.build_exchange(MARKED, build_response(10, read=10_000)))
    report = cachebill.report(path)
    expected = {"saved": "0.04347", "as_sent_total": "0.09459", "pings": 1, "ping_cost": "0.00303"}
    assert report.to_dict()["proxy"] == expected
    assert report.cost.total == driver.get_metric("cost_usd_total") == Decimal("0.05112")
    assert list(build_document(report))[1] == driver.ledger.render_summary().splitlines()[1]
    cachebill.export(path, out=export_path)
    assert cachebill.report(export_path).proxy == report.proxy
    assert {json.loads(line)["cachebill"] for line in path.read_text().splitlines()} == {FORMAT_VERSION}


def test_ledger_does_not_import_polars():
    script = (
        "import sys; from tests.proxy.ledger_traffic import *; import cachebill.proxy.keep_alive; d = LedgerDriver()\n"
        "for n in 'ab': d.add_call(0, build_body(), build_response(write=9000), build_body(system=n + SYSTEM))\n"
        "d.ledger.render_metrics(); sys.exit('polars' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
