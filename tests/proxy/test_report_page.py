"""The proxy's saving on the HTML report of its recording."""

import re

import pytest

import cachebill
from cachebill.capture.writer import Destination, RecordingWriter
from tests.proxy.ledger_traffic import LedgerDriver, build_body, build_response

UNMARKED, MARKED = build_body(), build_body(ttl="5m")


@pytest.mark.parametrize(
    ("client_body", "read_count", "expected_cards"),
    [
        # Of 10,000 tokens, an uncached call costs $0.03, a write $0.0375 and a read $0.003.
        (UNMARKED, 2, [("saving", "The proxy saved", "$0.0465", "of $0.09 as sent")]),
        (UNMARKED, 0, [("miss", "The proxy lost", "$0.0075", "of $0.03 as sent")]),
        (MARKED, 2, []),
    ],
    ids=["saving", "loss", "unchanged"],
)
def test_report_html_has_card_only_if_proxy_changed_cost(tmp_path, client_body, read_count, expected_cards):
    path = tmp_path / "calls.jsonl"
    driver = LedgerDriver(RecordingWriter(Destination(str(path), b"key", stores_text=False)))
    for index in range(1 + read_count):
        response = build_response(read=10_000) if index else build_response(write=10_000)
        driver.add_call(60 * index, client_body, response, MARKED)
    pattern = r'<div class="(\w+)"><dt>(The proxy \w+)</dt><dd><strong>(.*?)</strong> (.*?)</dd>'
    assert re.findall(pattern, cachebill.report_html(path)) == expected_cards
