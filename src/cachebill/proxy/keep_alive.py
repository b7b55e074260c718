"""Keep-alive pings: repeating an idle conversation's last request, with no output, before its cache entry expires."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from decimal import Decimal
from math import inf

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cachebill.billing.cost import compute_token_costs
from cachebill.capture.exchange import LOGGER, Exchange
from cachebill.core.call import Endpoint
from cachebill.core.money import to_cost
from cachebill.optimizer.plan import StoredKeepAlive
from cachebill.proxy.ledger import LedgerEntry, ProxyLedger
from cachebill.proxy.loss_guard import LossGuard
from cachebill.proxy.metrics import PingStop
from cachebill.proxy.request import ClientRequest, SendPing
from cachebill.rates.cache_models import CacheModel

DEFAULT_BUDGET_USD = Decimal(5)
MAX_STORED_BYTES = 64 * 2**20
_MAX_TARGETS = 1024
_MAX_SEEN_PREFIXES = 16_384
_PING_TTL_FRACTION = 0.9
_LATENESS_MARGIN_SECONDS = 5
"""A ping must be sent this long before its entry expires, to reach the provider in time."""
_POLL_SECONDS = 1
"""The wall clock is polled, because an event loop's timers do not count the time for which a machine is suspended."""
_OUTPUT_FIELDS = "stream", "stream_options", "background"
_STATEFUL_FIELDS = "conversation", "thread", "container"
"""A request with one of these changes state at the provider, so it is never repeated."""


class _Target(Struct, kw_only=True, eq=False):
    """A cache entry that is kept alive. Amounts are in cost units."""

    key: Hashable
    account: str
    policy_key: Hashable
    exchange: Exchange
    endpoint: Endpoint
    cache_model: CacheModel
    send_ping: SendPing
    ttl_seconds: float
    interval_seconds: float
    remaining_pings: float
    refresh_time: float
    """When the latest request that read or wrote the entry was sent."""
    expected_cost: int
    """Of a ping that reads the entry."""
    max_cost: int
    """Of a ping that writes it."""
    spent: int = 0
    is_pinging: bool = False

    @property
    def hit_saving(self) -> int:
        """What the next call saves if the entry is still there, and so the most that pings can be worth."""
        return self.max_cost - self.expected_cost


class KeepAliveScheduler:
    """Sends pings until they reach the break-even or `max_spend` dollars, are late, fail, or write to the cache."""

    def __init__(self, ledger: ProxyLedger, max_spend: Decimal, clock: Callable[[], float] = time.time) -> None:
        self._ledger, self._clock = ledger, clock
        self._remaining_budget, self._loss_guard = to_cost(max_spend), LossGuard(ledger.totals)
        self._targets: OrderedDict[Hashable, _Target] = OrderedDict()
        self._seen_prefixes: OrderedDict[Hashable, None] = OrderedDict()
        self._stored_bytes = 0
        self._poll_task: asyncio.Task[None] | None = None
        self._ping_tasks: set[asyncio.Task[None]] = set()

    def observe(
        self,
        request: ClientRequest,
        entry: LedgerEntry | None,
        send_ping: SendPing,
        planned: StoredKeepAlive | None = None,
    ) -> None:
        """End the pings for the prefixes that a call extends, and schedule those for its own last breakpoint.

        Unless pings are `planned`, only a call that repeats an earlier one's whole cached prefix gets them: most single
        calls have no successor.
        """
        if request.is_subscription or not entry or not entry.replayed.positions.writes:
            return
        replayed, digests = entry.replayed, entry.window.prefix_digests
        if not replayed.cache_model.build_prewarm_fields():
            return
        scope_digest = hash(replayed.scope)
        keys = [digests[node] ^ scope_digest for node in entry.window.tree.iter_ancestors(replayed.prompt.leaf)]
        key = digests[replayed.positions.writes[-1][0]] ^ scope_digest
        cached_keys = keys[keys.index(key) :]
        repeated_keys = self._seen_prefixes.keys() & cached_keys
        for earlier_key in repeated_keys:  # A prefix has one continuation, however many calls share it.
            del self._seen_prefixes[earlier_key]
        self._seen_prefixes[key] = None
        if len(self._seen_prefixes) > _MAX_SEEN_PREFIXES:
            self._seen_prefixes.popitem(last=False)
        for earlier_key in self._targets.keys() & cached_keys:
            self._end_target(self._targets[earlier_key], entry)
        if (repeated_keys or planned) and (target := _build_target(key, request.account, entry, send_ping, planned)):
            self._add_target(target)

    async def send_due_pings(self) -> None:
        """Send the pings that are due, and wait for their responses."""
        await asyncio.gather(*self._start_due_pings())

    async def close(self) -> None:
        """Stop sending pings, and wait for those in flight, which are billed."""
        if self._poll_task:
            self._poll_task.cancel()
        for target in list(self._targets.values()):
            self._remove_target(target)
        if self._ping_tasks:
            await asyncio.wait(self._ping_tasks, timeout=_LATENESS_MARGIN_SECONDS)

    def _add_target(self, target: _Target) -> None:
        self._targets[target.key] = target
        self._stored_bytes += len(target.exchange.request)
        while len(self._targets) > _MAX_TARGETS or self._stored_bytes > MAX_STORED_BYTES:
            self._end_target(next(iter(self._targets.values())))
        self._poll_task = self._poll_task or asyncio.create_task(self._poll_clock())

    def _remove_target(self, target: _Target) -> None:
        del self._targets[target.key]
        self._stored_bytes -= len(target.exchange.request)

    def _end_target(self, target: _Target, next_entry: LedgerEntry | None = None) -> None:
        """Remove `target`, and credit its policy with what the pings saved on `next_entry`, less their cost."""
        self._remove_target(target)
        if target.spent:
            call = next_entry and next_entry.replayed.call
            is_saved = call and call.time > target.exchange.time + target.ttl_seconds and call.usage.read
            saving = target.hit_saving * bool(is_saved) - target.spent
            self._loss_guard.add_saving(target.policy_key, saving, self._clock())

    def _stop_target(self, target: _Target, reason: PingStop) -> None:
        if self._targets.get(target.key) is target:
            self._ledger.totals.ping_stops[reason] += 1
            self._end_target(target)

    async def _poll_clock(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._start_due_pings()

    def _start_due_pings(self) -> list[asyncio.Task[None]]:
        now, tasks = self._clock(), []
        for target in self._targets.values():
            if not target.is_pinging and now >= target.refresh_time + target.interval_seconds:
                target.is_pinging = True
                tasks.append(task := asyncio.create_task(self._run_ping(target)))
                self._ping_tasks.add(task)
                task.add_done_callback(self._ping_tasks.discard)
        return tasks

    async def _run_ping(self, target: _Target) -> None:
        if self._targets.get(target.key) is not target:
            return
        try:
            reason = self._find_stop_reason(target) or await self._send_ping(target)
        except Exception as error:  # Only the type is logged, because a message may quote the prompt.
            LOGGER.warning("cachebill could not send a keep-alive ping: %s", type(error).__name__)
            reason = PingStop.FAILED
        target.is_pinging = False
        if reason:
            self._stop_target(target, reason)

    def _find_stop_reason(self, target: _Target) -> PingStop | None:
        now = self._clock()
        if not target.remaining_pings:
            return PingStop.PLAN
        if target.spent + target.expected_cost > target.hit_saving:
            return PingStop.BREAK_EVEN
        if now > target.refresh_time + target.ttl_seconds - _LATENESS_MARGIN_SECONDS:
            return PingStop.LATE
        if self._loss_guard.is_stopped(target.policy_key, now):
            return PingStop.LOSING
        return PingStop.BUDGET if target.max_cost > self._remaining_budget else None

    async def _send_ping(self, target: _Target) -> PingStop | None:
        """Send one ping. Return the reason to send no more, if there is one."""
        if not (body := self._build_ping_body(target)):
            return PingStop.UNSUPPORTED
        self._remaining_budget -= target.max_cost
        target.remaining_pings -= 1
        send_time = self._clock()
        exchange = await target.send_ping(body)
        if not (result := self._ledger.add_ping(target.account, exchange)):
            # A ping with no readable response may have been billed, so its reservation is not released.
            self._remaining_budget += target.max_cost * exchange.is_rejected
            return PingStop.FAILED
        usage, cost = result
        self._remaining_budget += target.max_cost - cost
        target.spent, target.refresh_time = target.spent + cost, send_time
        if usage.write > usage.read or not usage.read:
            # The other entries of this credential and model would fail in the same way.
            self._loss_guard.stop_policy(target.policy_key, self._clock())
            return PingStop.CACHE_WRITE
        return None

    def _build_ping_body(self, target: _Target) -> bytes | None:
        """Return the request of `target` as a prewarm request, or None if the provider would not take it as one.

        Only top-level fields are set. The bytes of the tools and messages are kept.
        """
        fields = msgspec.json.decode(target.exchange.request, type=dict[str, Raw])
        if any(bytes(fields.get(name, b"null")) != b"null" for name in _STATEFUL_FIELDS):
            return None
        ping_fields: dict[str, object] = {name: value for name, value in fields.items() if name not in _OUTPUT_FIELDS}
        for name, value in target.cache_model.build_prewarm_fields().items():
            is_merged = isinstance(value, dict) and name in fields
            ping_fields[name] = (msgspec.json.decode(fields[name]) or {}) | value if is_merged else value
        body = msgspec.json.encode(ping_fields)
        prompt = self._ledger.windows.get_window(target.account).parse_prompt(body, target.endpoint)
        return body if prompt.is_prewarm and not prompt.refusal else None


def _build_target(
    key: Hashable, account: str, entry: LedgerEntry, send_ping: SendPing, planned: StoredKeepAlive | None
) -> _Target | None:
    """Return the target for the last breakpoint of a call, or None if a ping cannot extend an entry there."""
    replayed, rates = entry.replayed, entry.rates
    usage, model, is_long = replayed.call.usage, replayed.cache_model, replayed.positions.writes[-1][1]
    cached_tokens = usage.read + usage.write
    if not cached_tokens or (is_long and model.has_fixed_long_ttl):
        return None
    writes = (0, cached_tokens) if is_long else (cached_tokens, 0)
    ttl_seconds = model.get_ttl(is_long).seconds
    max_interval = ttl_seconds - 2 * _LATENESS_MARGIN_SECONDS
    return _Target(
        key=key,
        account=account,
        policy_key=("keep-alive", account, replayed.call.endpoint.model),
        exchange=replace(entry.exchange, response=""),
        endpoint=replayed.call.endpoint,
        cache_model=model,
        send_ping=send_ping,
        ttl_seconds=ttl_seconds,
        interval_seconds=min(planned.every_seconds, max_interval) if planned else _PING_TTL_FRACTION * ttl_seconds,
        remaining_pings=planned.at_most if planned else inf,
        refresh_time=entry.exchange.time,
        expected_cost=compute_token_costs(rates, (usage.uncached, cached_tokens, 0, 0, 0)).total,
        max_cost=compute_token_costs(rates, (usage.uncached, 0, *writes, 0)).total,
    )
