"""The online policy on random traffic, where it can lose: its bill over the better of as-sent and fixed breakpoints.

The optimizer and the ledger run in this process, against the mock provider's cache.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean

from benchmarks.harness import SCALE, SEED
from cachebill.capture.exchange import Exchange
from cachebill.core.call import Labels
from cachebill.core.money import to_usd
from cachebill.proxy.ledger import ProxyLedger
from cachebill.proxy.optimizer import OnlineOptimizer
from cachebill.proxy.parsing import WindowPool
from cachebill.proxy.request import ClientRequest
from cachebill.rates.catalog import load_catalog
from tests.clients.provider import START_TIME, Provider
from tests.clients.traffic import generate_text
from tests.proxy.workloads import add_fixed_markers, build_request

URL = "https://api.anthropic.com/v1/messages"
RUN_COUNT = max(1, int(8 * SCALE))
type Requests = list[tuple[float, dict]]


@dataclass(frozen=True)
class Traffic:
    """Claude conversations that start at random times."""

    conversation_count: int
    mean_start_gap_seconds: float
    draw_turn_count: Callable[[random.Random], int] = lambda rng: 1
    draw_turn_gap_seconds: Callable[[random.Random], float] = lambda rng: rng.uniform(10, 60)
    system_count: int = 1
    tool_probability: float = 1
    """That each tool is in a request."""
    has_timestamp: bool = False

    def generate_requests(self, rng: random.Random) -> Requests:
        systems = [generate_text(rng.random(), 1600) for _ in range(self.system_count)]
        tools = [(f"tool_{number}", generate_text(rng.random(), 60)) for number in range(6)]
        requests, start_time = [], START_TIME
        for _ in range(self.conversation_count):
            send_time = start_time = start_time + rng.expovariate(1 / self.mean_start_gap_seconds)
            system, messages = rng.choice(systems), []
            for _ in range(self.draw_turn_count(rng)):
                messages.append({"role": "user", "content": generate_text(rng.random(), rng.randint(50, 400))})
                selected_tools = [tool for tool in tools if rng.random() < self.tool_probability]
                timestamp = f"It is {send_time}. " * self.has_timestamp
                requests.append(
                    (send_time, build_request("anthropic", timestamp + system, selected_tools, messages[:]))
                )
                messages.append({"role": "assistant", "content": generate_text(rng.random(), 30)})
                send_time += self.draw_turn_gap_seconds(rng)
        return sorted(requests, key=lambda request: request[0])


def draw_chat_length(rng: random.Random) -> int:
    return 1 + int(rng.expovariate(1 / 4))


def draw_reply_seconds(rng: random.Random) -> float:
    return 6 + rng.lognormvariate(4.3, 1.5)


TRAFFIC = {
    "Single calls, 5 minutes apart on average": Traffic(60, 300),
    "Single calls, 70 minutes apart": Traffic(60, 4200),
    "Single calls, 150 minutes apart": Traffic(60, 9000),
    "Chats": Traffic(15, 200, draw_chat_length, draw_reply_seconds),
    "Chats, 150 minutes apart": Traffic(15, 9000, draw_chat_length, draw_reply_seconds),
    "Rare calls, of which 15% start a conversation": Traffic(40, 20_000, lambda rng: 6 if rng.random() < 0.15 else 1),
    "One agent with rare pauses": Traffic(1, 1, lambda rng: 50, lambda rng: 900 if rng.random() < 0.04 else 25),
    "Eight system prompts": Traffic(20, 200, draw_chat_length, system_count=8),
    "A timestamp first, so nothing repeats": Traffic(10, 200, lambda rng: 5, has_timestamp=True),
    "A random subset of the tools": Traffic(12, 100, lambda rng: 4, tool_probability=0.7),
}


def compute_direct_bill(provider: Provider, requests: Requests) -> float:
    provider.reset_state()
    for provider.now, body in requests:
        provider.answer_request(URL, "", body)
    return float(provider.total_usd)


def compute_proxied_bills(provider: Provider, requests: Requests) -> tuple[float, float]:
    """Return the provider's bill through the optimizer, and the ledger's as-sent cost."""
    provider.reset_state()
    windows = WindowPool(load_catalog())
    ledger = ProxyLedger(windows, None, provider.get_time)
    optimizer = OnlineOptimizer(windows, is_losing=ledger.is_losing)
    for provider.now, body in requests:
        request = ClientRequest("account", URL, json.dumps(body).encode(), Labels(), provider.now)
        rewrite = optimizer.rewrite(request)
        response = json.dumps(provider.answer_request(URL, "", json.loads(rewrite.body)))
        exchange = Exchange(URL, rewrite.body, response, 200, request.time, 0.001, request.labels)
        optimizer.release_writer(rewrite)
        ledger.add(request, rewrite, exchange)
        optimizer.observe(request, rewrite, exchange)
    return float(provider.total_usd), float(to_usd(ledger.totals.as_sent_cost))


def main() -> None:
    print(f"Seed {SEED}; mean and worst of {RUN_COUNT} runs\n\n| Traffic | No breakpoints | Own breakpoints |")
    errors = []
    with Provider() as provider:
        for name, traffic in TRAFFIC.items():
            unmarked_ratios, marked_ratios = [], []
            for run in range(RUN_COUNT):
                unmarked = traffic.generate_requests(random.Random(f"{name} {SEED} {run}"))
                marked = [(send_time, add_fixed_markers(body)) for send_time, body in unmarked]
                unmarked_bill, marked_bill = (compute_direct_bill(provider, each) for each in (unmarked, marked))
                for requests, as_sent_bill, ratios in (
                    (unmarked, unmarked_bill, unmarked_ratios),
                    (marked, marked_bill, marked_ratios),
                ):
                    proxied_bill, ledger_as_sent = compute_proxied_bills(provider, requests)
                    ratios.append(proxied_bill / min(as_sent_bill, marked_bill))
                    errors.append(ledger_as_sent / as_sent_bill - 1)
            cells = (f"{mean(ratios):.2f} ({max(ratios):.2f})" for ratios in (unmarked_ratios, marked_ratios))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        provider.shutdown()
    print(f"\nError of the ledger's as-sent cost: {min(errors):+.1%} to {max(errors):+.1%}; mean {mean(errors):+.2%}")


if __name__ == "__main__":
    main()
