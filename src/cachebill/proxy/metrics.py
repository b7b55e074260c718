"""The proxy's running totals, as Prometheus metrics and as the summary that is printed on exit."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import StrEnum

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cachebill.billing.proxy_saving import ProxySaving, format_proxy_saving
from cachebill.core.formatting import format_count, format_usd
from cachebill.core.money import to_usd
from cachebill.diagnose.causes import WASTE_CAUSES, Cause

_PREFIX = "cachebill_proxy_"


class CallStatus(StrEnum):
    PRICED = "priced"
    UNPRICED = "unpriced"
    """The response has no usage, or the model has no known rates."""
    FAILED = "failed"


class PingStop(StrEnum):
    """Why the pings for a cache entry ended before a request used it."""

    BREAK_EVEN = "break-even"
    BUDGET = "budget"
    LATE = "late"
    CACHE_WRITE = "cache-write"
    FAILED = "failed"
    LOSING = "losing"
    PLAN = "plan"
    UNSUPPORTED = "unsupported"


class Totals:
    """Costs are in the units of `core.money`. No label holds a value from a request."""

    def __init__(self) -> None:
        self.cost = self.as_sent_cost = self.ping_cost = 0
        self.ping_count = self.changed_call_count = self.stopped_policy_count = 0
        self.calls: Counter[CallStatus] = Counter()
        self.waste: Counter[Cause] = Counter()
        self.ping_stops: Counter[PingStop] = Counter()

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. This is prometheus-client's collector protocol."""
        net_saving = _to_float(self.as_sent_cost - self.cost)
        yield GaugeMetricFamily(f"{_PREFIX}net_saving_usd", "The as-sent cost less the real cost.", net_saving)
        for name, description, value in (
            ("cost_usd", "The real cost, including pings.", _to_float(self.cost)),
            ("as_sent_cost_usd", "The replayed cost of the requests as sent.", _to_float(self.as_sent_cost)),
            ("ping_cost_usd", "The cost of keep-alive pings.", _to_float(self.ping_cost)),
            ("pings", "Keep-alive pings sent.", self.ping_count),
            ("changed_calls", "Calls that were forwarded with a changed body.", self.changed_call_count),
            ("stopped_policies", "Times that a policy was stopped for losing money.", self.stopped_policy_count),
        ):
            yield CounterMetricFamily(_PREFIX + name, description, value)
        yield _build_counter("calls", "The clients' calls.", "status", {key: self.calls[key] for key in CallStatus})
        waste = {cause: _to_float(self.waste[cause]) for cause in WASTE_CAUSES}
        yield _build_counter("waste_usd", "The cost of cache misses.", "cause", waste)
        ping_stops = {reason: self.ping_stops[reason] for reason in PingStop}
        yield _build_counter("ping_stops", "Cache entries whose pings were stopped.", "reason", ping_stops)

    def render_metrics(self) -> bytes:
        return generate_latest(self)

    def render_summary(self) -> str:
        calls = format_count(self.calls.total(), "call")
        if self.changed_call_count or self.ping_count or self.cost != self.as_sent_cost:
            saving = ProxySaving(
                saved=to_usd(self.as_sent_cost - self.cost),
                as_sent_total=to_usd(self.as_sent_cost),
                pings=self.ping_count,
                ping_cost=to_usd(self.ping_cost),
            )
            lines = [f"Forwarded {calls}, {self.changed_call_count:,} of them changed.", format_proxy_saving(saving)]
        else:
            lines = [f"Forwarded {calls} unchanged, at a cost of {format_usd(to_usd(self.cost))}."]
        if waste := (+self.waste).most_common():
            causes = ", ".join(f"{cause} {format_usd(to_usd(cost))}" for cause, cost in waste)
            lines.append(f"Cache misses cost {format_usd(to_usd(self.waste.total()))}: {causes}.")
        if unpriced_count := self.calls[CallStatus.UNPRICED]:
            lines.append(f"The totals leave out {format_count(unpriced_count, 'call')} with no usage or no rates.")
        if self.stopped_policy_count:
            lines.append(f"A policy that lost money was stopped {format_count(self.stopped_policy_count, 'time')}.")
        if self.ping_stops:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in self.ping_stops.most_common())
            lines.append(f"Cache entries whose pings were stopped, by reason: {reasons}.")
        return "\n".join(lines)


def _to_float(cost: int) -> float:
    return float(to_usd(cost))


def _build_counter[K: str](name: str, description: str, label: str, values: Mapping[K, float]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, description, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
