"""`cachebill.report_html`, which runs the report and renders it as a page."""

from collections.abc import Iterable
from typing import Unpack

from cachebill.api.charts import build_charted_report
from cachebill.api.dataset import DatasetOptions
from cachebill.logs.reading import Paths
lazy from cachebill.render.html.report import render_report_page


def report_html(
    paths: Paths = (),
    *,
    by: str | Iterable[str] = (),
    model: str | None = None,
    client: str | None = None,
    demo: bool = False,
    show_text: bool = False,
    **options: Unpack[DatasetOptions],
) -> str:
    """Return the result of `report`, with charts, as an HTML page that loads nothing from the network."""
    report, chart_data, _ = build_charted_report(
        paths, by=by, model=model, client=client, demo=demo, show_text=show_text, **options
    )
    return render_report_page(report, chart_data)
