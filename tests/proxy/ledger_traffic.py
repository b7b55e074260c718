"""Exchanges with stated usage, for tests of the ledger and of keep-alive that need no server.

The rates in USD per million tokens are 3 (input), 0.30 (read), 3.75 (5m write), 6 (1h write) and 15 (output).
"""

import itertools
import json
from decimal import Decimal

from prometheus_client.parser import text_string_to_metric_families

from cachebill.capture.exchange import Exchange
from cachebill.core.call import Labels
from cachebill.proxy.ledger import ProxyLedger
from cachebill.proxy.parsing import WindowPool
from cachebill.proxy.request import ClientRequest, Rewrite
from cachebill.rates.catalog import load_catalog

MODEL = "claude-sonnet-4-5"
URL = "https://api.anthropic.com/v1/messages"
START_TIME = 1_798_000_000.0
SYSTEM = " ".join(f"Rule {number} applies to every order." for number in range(1200))
"""The tests state its size as 10,000 tokens."""
_response_ids = itertools.count()


def build_body(*turns, ttl=None, marks_last=False, system=SYSTEM, **fields):
    """Return a request. With a `ttl`, it has a breakpoint on the system prompt and, if `marks_last`, the last turn."""
    marker = {"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in zip(itertools.cycle(("user", "assistant")), turns or ("Hello",))
    ]
    if marks_last:
        messages[-1]["content"][0] |= marker
    body = {"model": MODEL, "max_tokens": 100, "system": [{"type": "text", "text": system, **marker}]}
    return json.dumps(body | {"messages": messages} | fields).encode()


def build_response(uncached=0, read=0, write=0, write_long=0, output=0, model=MODEL):
    usage = {
        "input_tokens": uncached,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": write + write_long,
        "cache_creation": {"ephemeral_5m_input_tokens": write, "ephemeral_1h_input_tokens": write_long},
        "output_tokens": output,
    }
    return json.dumps({"id": f"msg_{next(_response_ids)}", "type": "message", "model": model, "usage": usage})


class LedgerDriver:
    """A ledger on a clock that the test sets."""

    def __init__(self, writer=None):
        self.seconds = 0
        self.ledger = ProxyLedger(WindowPool(load_catalog()), writer, self.get_time)

    def get_time(self):
        return START_TIME + self.seconds

    def build_exchange(self, body, response, url=URL, status=200):
        return Exchange(url, body, response, status, self.get_time(), 2.0, Labels())

    def add_call(self, seconds, body, response, forwarded=None, *, account="a", url=URL, wait_seconds=0, status=200):
        """Return the request and the ledger's entry for a call that is forwarded at `seconds`."""
        self.seconds = seconds
        request = ClientRequest(account, url, body, Labels(), self.get_time() - wait_seconds)
        rewrite = Rewrite(forwarded or body, prefix_key=(account, hash(body)))
        exchange = self.build_exchange(rewrite.body, response, url, status)
        return request, self.ledger.add(request, rewrite, exchange, wait_seconds)

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.ledger.render_metrics().decode())
        samples = (sample for family in families for sample in family.samples if sample.labels == labels)
        return next(Decimal(str(sample.value)) for sample in samples if sample.name == f"cachebill_proxy_{name}")
