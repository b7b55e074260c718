"""The real cost of the calls, beside a replay of the requests as the client sent them."""

import time
from collections.abc import Callable, Hashable

from msgspec import Struct
from msgspec.structs import replace

from cachebill.billing.cost import TokenRates, get_token_rates
from cachebill.billing.line_items import compute_call_cost
from cachebill.billing.proxy_saving import compute_as_sent_saving
from cachebill.capture.exchange import Exchange
from cachebill.capture.writer import RecordingWriter
from cachebill.core.call import Call
from cachebill.core.problems import BadRowError
from cachebill.core.usage import Usage
from cachebill.proxy.loss_guard import LossGuard
from cachebill.proxy.metrics import CallStatus, Totals
from cachebill.proxy.online_replay import OnlineReplay, ReplayedCall
from cachebill.proxy.parsing import PromptWindow, WindowPool
from cachebill.proxy.request import ClientRequest, Rewrite
from cachebill.proxy.waste import find_waste
from cachebill.rates.card import RateCard

_TOLERATED_LOSSES, _FIRST_STOP_SECONDS = 4, 300
"""A few unread writes are common by chance, and a stop forgoes far more than they cost."""


class LedgerEntry(Struct, frozen=True):
    """A priced call that was replayed. The nodes of `replayed` are those of `window`."""

    exchange: Exchange
    window: PromptWindow
    replayed: ReplayedCall
    rates: TokenRates[int]


class ProxyLedger:
    """Prices, replays and records each exchange as it completes, in bounded memory."""

    def __init__(
        self, windows: WindowPool, writer: RecordingWriter | None, clock: Callable[[], float] = time.time
    ) -> None:
        self.windows, self._catalog, self._writer, self._clock = windows, windows.catalog, writer, clock
        self._replay = OnlineReplay(windows.catalog)
        self.totals = Totals()
        self._loss_guard = LossGuard(self.totals, _TOLERATED_LOSSES, _FIRST_STOP_SECONDS)

    def add(
        self, request: ClientRequest, rewrite: Rewrite, exchange: Exchange, wait_seconds: float = 0
    ) -> LedgerEntry | None:
        """Account for a client's call, which waited `wait_seconds` for another's cache write.

        Returns its entry, or None if it could not be priced and replayed.
        """
        window, call, as_sent_usage = self.windows.get_window(request.account), None, None
        try:
            is_changed = rewrite.body is not request.body
            self.totals.changed_call_count += is_changed
            call = _parse_exchange(window, exchange)
            if not call or not (card := self._get_card(call)):
                is_failed = exchange.is_rejected or not exchange.status
                self.totals.calls[CallStatus.FAILED if is_failed else CallStatus.UNPRICED] += 1
                return None
            cost = compute_call_cost(call, self._catalog)
            self.totals.calls[CallStatus.PRICED] += 1
            self.totals.cost += cost
            self.totals.as_sent_cost += cost
            original = _build_original_call(window, call, request, rewrite) if is_changed else None
            if replayed := self._replay.replay_forwarded(window, request.account, call):
                usage = self._replay.replay_as_sent(window, request.account, replayed, original, wait_seconds)
            else:
                usage = self._replay.estimate_as_sent_usage(call, original)
            if usage != call.usage:
                as_sent_usage = usage
                is_unexplained_miss = bool(replayed and replayed.prediction.usage.read and not call.usage.read)
                self._add_saving(request.account, rewrite, call, usage, is_unexplained_miss)
            if not replayed:
                return None
            rates = get_token_rates(card)
            for cause, waste in find_waste(window, replayed, rates):
                self.totals.waste[cause] += waste
            return LedgerEntry(exchange, window, replayed, rates)
        finally:
            self._record_exchange(window, replace(exchange, as_sent_usage=as_sent_usage), call)

    def add_ping(self, account: str, exchange: Exchange) -> tuple[Usage, int] | None:
        """Account for a ping. Return its usage and cost, or None if it could not be priced."""
        window, call = self.windows.get_window(account), None
        self.totals.ping_count += not exchange.is_rejected
        try:
            call = _parse_exchange(window, exchange)
        finally:
            self._record_exchange(window, replace(exchange, is_ping=True), call)
        if not call or not self._get_card(call):
            return None
        cost = compute_call_cost(call, self._catalog)
        self.totals.cost += cost
        self.totals.ping_cost += cost
        self._replay.replay_forwarded(window, account, call)
        return call.usage, cost

    def is_losing(self, key: Hashable) -> bool:
        """Return whether the policy for `key`, a `Rewrite.prefix_key` or an account, is stopped for losing money.

        An account's balance detects small losses on many prefixes, none of which is used often enough to be stopped.
        """
        return self._loss_guard.is_stopped(key, self._clock())

    def render_metrics(self) -> bytes:
        return self.totals.render_metrics()

    def render_summary(self) -> str:
        return self.totals.render_summary()

    def _get_card(self, call: Call) -> RateCard | None:
        """Return the rates of `call`, or None if it cannot be priced."""
        card = self._catalog.get_card(call.endpoint, call.time, call.usage.prompt)
        if call.has_usage and isinstance(card, RateCard) and (card.read is not None or not call.usage.read):
            return card
        return None

    def _add_saving(
        self, account: str, rewrite: Rewrite, call: Call, as_sent_usage: Usage, is_unexplained_miss: bool
    ) -> None:
        saving = compute_as_sent_saving(call, as_sent_usage, self._catalog)
        self.totals.as_sent_cost += saving
        if rewrite.prefix_key is not None:
            ttls = self._catalog.get_cache_rules(call.endpoint, call.time).ttls
            # Only the premium of a write can be recovered, and only if the provider serves what was written.
            is_recoverable = ttls and call.usage.write and not is_unexplained_miss
            recovery_seconds = ttls[-1 if call.usage.write_long else 0].seconds if is_recoverable else 0
            for key in (rewrite.prefix_key, account):
                self._loss_guard.add_saving(key, saving, call.time, recovery_seconds)

    def _record_exchange(self, window: PromptWindow, exchange: Exchange, call: Call | None) -> None:
        if self._writer:
            self._writer.append_parsed_exchange(exchange, window.line_series, call)


def _parse_exchange(window: PromptWindow, exchange: Exchange) -> Call | None:
    """Return the call of `exchange`, or None if it has no valid response."""
    try:
        return window.parse_exchange(exchange) if exchange.response and not exchange.is_rejected else None
    except BadRowError, RecursionError, UnicodeError:
        return None


def _build_original_call(window: PromptWindow, call: Call, request: ClientRequest, rewrite: Rewrite) -> Call:
    """Return `call` with the prompt and the cache key that the client sent."""
    cache_key = rewrite.as_sent_cache_key
    labels = call.labels if cache_key is None else replace(call.labels, cache_key=cache_key)
    return replace(call, prompt=call.prompt and window.parse_prompt(request.body, call.endpoint), labels=labels)
