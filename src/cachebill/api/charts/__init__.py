"""The report, with the figures behind its charts."""

from functools import partial
from typing import Any

from cachebill.api.report import Report, open_report
from cachebill.logs.assembly import partition_as_whole
from cachebill.logs.reading import Paths
lazy from cachebill.api.charts.chart_data import ChartData, build_chart_data


def build_charted_report(paths: Paths, **options: Any) -> tuple[Report, ChartData, list[str]]:
    """Return `report`, its chart data, and the files that were read. With a cluster, one worker holds the calls."""
    with open_report(paths, partition_as_whole, **options) as (report, analysis):
        (chart_data,) = analysis.partitions.collect(partial(build_chart_data, report))
        return report, chart_data, list(analysis.dataset.log.files)
