"""The report as gauges in the Prometheus text format."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

from msgspec.structs import asdict
from prometheus_client import generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.registry import Collector

from cachebill.api.report import Report, ReportGroup
from cachebill.billing.bill import ZERO
from cachebill.render.document import escape_control_characters

type _Samples = dict[tuple[str, ...], Decimal | float]
"""Values by the metric's own label, if it has one."""

_METRICS = {
    "cost_usd": ("The cost of the calls.", ()),
    "saved_usd": ("The cost without caching less the cost with it.", ()),
    "waste_usd": ("The cost of cache misses.", ("cause",)),
    "fix_saving_usd": ("What all fixes together would save.", ()),
    "calls": ("The number of calls.", ("status",)),
    "tokens": ("The number of tokens.", ("type",)),
    "hit_rate": ("The fraction of input tokens that were read from the cache.", ()),
    "complete": ("1 if every billed token was read and priced, otherwise 0.", ()),
}
_RESERVED_LABELS = ("cause", "status", "type", "job", "instance", "le", "quantile")


class _ReportCollector(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[GaugeMetricFamily]:
        label_names, samples = _build_label_names(self._report.by), _sum_samples(self._report)
        for name, (help_text, own_labels) in _METRICS.items():
            family = GaugeMetricFamily(f"cachebill_{name}", help_text, labels=(*label_names, *own_labels))
            for label_values, value in samples[name].items():
                family.add_metric(label_values, value)
            yield family


def render_prometheus(report: Report) -> str:
    """Return a series of each metric for each group of `report`, or for the whole if it has no groups."""
    return generate_latest(_ReportCollector(report)).decode()


def _sum_samples(report: Report) -> dict[str, dict[tuple[str, ...], float]]:
    """Return each metric's values by all their label values. Groups whose keys are equal once escaped are summed."""
    sums: dict[str, dict[tuple[str, ...], float]] = {name: defaultdict(float) for name in _METRICS}
    # A row that could not be read may belong to any group.
    has_unread_rows = not report.complete and (
        report.calls.skipped > report.failed_calls or all(group.complete for group in report.groups)
    )
    sources: Sequence[Report | ReportGroup] = report.groups or [report]
    for source in sources:
        key = () if isinstance(source, Report) else tuple(map(_escape_label_value, source.key.values()))
        for name, samples in _collect_samples(source, has_unread_rows).items():
            for own_values, value in samples.items():
                sums[name][key + own_values] += float(value)
    return sums


def _collect_samples(source: Report | ReportGroup, has_unread_rows: bool) -> dict[str, _Samples]:
    waste: dict[str, Decimal] = defaultdict(lambda: ZERO)
    if isinstance(source, Report):
        fix_saving = source.baseline_total - source.optimized_total
        for finding in (finding for finding in source.findings if finding.waste):
            waste[finding.cause] += finding.usd
    else:
        fix_saving = source.fix_saving
        waste.update(source.waste_by_cause.items())
    return {
        "cost_usd": {(): source.cost.total},
        "saved_usd": {(): source.saved},
        "waste_usd": {(cause,): usd for cause, usd in waste.items()},
        "fix_saving_usd": {(): fix_saving},
        "calls": {("priced",): source.calls.priced, ("unpriced",): source.calls.unpriced},
        "tokens": {(name,): count for name, count in asdict(source.tokens).items()},
        "hit_rate": {(): source.tokens.hit_rate},
        "complete": {(): source.complete and not has_unread_rows},
    }


def _build_label_names(dimension_names: Iterable[str]) -> list[str]:
    """Return a valid and distinct label name for each dimension."""
    label_names: list[str] = []
    for dimension_name in dimension_names:
        name = re.sub(r"[^A-Za-z0-9]+", "_", dimension_name.removeprefix("tag:")).strip("_") or "tag"
        while name[0].isdigit() or name in _RESERVED_LABELS or name in label_names:
            name = f"tag_{name}"
        label_names.append(name)
    return label_names


def _escape_label_value(value: str) -> str:
    """Return `value` without control characters, other than the line feed that the text format escapes itself."""
    return "\n".join(map(escape_control_characters, value.split("\n")))
