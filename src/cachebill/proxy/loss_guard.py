"""Deciding that a policy loses money, although every cache write is a loss until it is read."""

from collections import Counter
from collections.abc import Hashable
from math import ceil, inf

from cachebill.proxy.lru import LruCache
from cachebill.proxy.metrics import Totals

STOP_SECONDS = 24 * 3600
"""The longest stop."""
_BACKOFF_FACTOR = 4
_MAX_POLICIES = 2048
_MAX_LOSS_RUN_CALLS, _MAX_LOSS_RUN_SECONDS = 64, 15 * 60
"""A run of losses that exceeds both limits stops a policy before its long-TTL writes have expired."""
_MAX_CREDIT_CALLS = 20
"""Earlier savings offset at most this many of the largest amounts, so that a change in the traffic is detected."""


class _Balance:
    """The net saving of one policy, in cost units."""

    def __init__(self) -> None:
        self.resume_time, self.stop_seconds = -inf, 0.0
        self.clear_amounts()

    def clear_amounts(self) -> None:
        self._net_saving = self._largest_loss = self._largest_amount = self._loss_run_calls = 0
        self._loss_run_start = self._loss_run_end = 0.0
        self._pending_losses: Counter[int] = Counter()
        """By the minute until which a read can recover them."""

    def add_saving(self, saving: int, time: float, recovery_seconds: float) -> None:
        self._largest_loss = max(self._largest_loss, -saving)
        self._largest_amount = max(self._largest_amount, abs(saving))
        self._net_saving = min(self._net_saving + saving, _MAX_CREDIT_CALLS * self._largest_amount)
        if saving > 0:
            self._loss_run_calls = 0
            return
        self._loss_run_start = self._loss_run_start if self._loss_run_calls else time
        self._loss_run_calls, self._loss_run_end = self._loss_run_calls + 1, time
        if recovery_seconds:
            self._discard_expired_losses(time)
            self._pending_losses[ceil((time + recovery_seconds) / 60)] -= saving

    def is_losing(self, time: float, tolerated_losses: int) -> bool:
        if self._net_saving >= 0:
            return False
        self._discard_expired_losses(time)
        return -self._net_saving - self._pending_losses.total() > tolerated_losses * self._largest_loss or (
            self._loss_run_calls >= _MAX_LOSS_RUN_CALLS
            and self._loss_run_end - self._loss_run_start >= _MAX_LOSS_RUN_SECONDS
        )

    def _discard_expired_losses(self, time: float) -> None:
        for minute in [minute for minute in self._pending_losses if minute * 60 < time]:
            del self._pending_losses[minute]


class LossGuard:
    """A balance for each of the most recently used policies.

    One that loses money is stopped for `first_stop_seconds`, and for longer each time that it loses again within a day.
    """

    def __init__(self, totals: Totals, tolerated_losses: int = 2, first_stop_seconds: float = STOP_SECONDS) -> None:
        """A policy may lose `tolerated_losses` times its largest loss on one call."""
        self._totals, self._tolerated_losses, self._first_stop_seconds = totals, tolerated_losses, first_stop_seconds
        self._balances = LruCache[Hashable, _Balance](_MAX_POLICIES)

    def add_saving(self, key: Hashable, saving: int, time: float, recovery_seconds: float = 0) -> None:
        """Credit `saving` to the policy `key`. A loss can be recovered until `recovery_seconds` after `time`."""
        if saving and not self.is_stopped(key, time):
            self._balances.get_or_create(key, _Balance).add_saving(saving, time, recovery_seconds)

    def stop_policy(self, key: Hashable, time: float) -> None:
        """Stop the policy `key` at `time`. It later resumes with an empty balance."""
        balance = self._balances.get_or_create(key, _Balance)
        self._totals.stopped_policy_count += time >= balance.resume_time
        is_repeated = time < balance.resume_time + STOP_SECONDS
        stop_seconds = balance.stop_seconds * _BACKOFF_FACTOR if is_repeated else self._first_stop_seconds
        balance.stop_seconds = min(stop_seconds, STOP_SECONDS)
        balance.resume_time = time + balance.stop_seconds
        balance.clear_amounts()

    def is_stopped(self, key: Hashable, time: float) -> bool:
        """Return whether the policy `key` is stopped at `time`, after stopping it if it loses money."""
        balance = self._balances.get_or_create(key, _Balance)
        if balance.is_losing(time, self._tolerated_losses):
            self.stop_policy(key, time)
        return time < balance.resume_time
