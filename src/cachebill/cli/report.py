"""`cachebill report`."""

from functools import partial
from typing import Any

import click

from cachebill.api.report import Report, report
from cachebill.cli.output import format_option, print_result, rates_option, write_output_file
from cachebill.cli.reading import ABOUT_LOGS, by_option, client_option, log_options, model_option
lazy from cachebill.api.charts import build_charted_report
lazy from cachebill.render.html.report import render_report_page
lazy from cachebill.render.prometheus import render_prometheus
lazy from cachebill.render.report import build_document


@click.command("report", epilog=ABOUT_LOGS)
@click.option("--demo", is_flag=True, help="Report on two weeks of synthetic traffic.")
@click.option("--show-text", is_flag=True, help="Quote the prompt text around each change.")
@click.option("--html", metavar="FILE", help="Also write the report, with charts, as a self-contained HTML page.")
@model_option
@by_option
@client_option
@log_options
@rates_option
@format_option("prometheus")
def command(logs: tuple[str, ...], output_format: str, html: str | None, **options: Any) -> Report:
    """Show what caching saved in LOGS, what cache misses cost and why, and the best fixes."""
    if html is None:
        result = report(logs, **options)
    else:
        result, chart_data, files = build_charted_report(logs, **options)
        page = render_report_page(result, chart_data)
        write_output_file(html, page, (*logs, *files))
        click.echo(f"Wrote {html}", err=True)
    if output_format == "prometheus":
        click.echo(render_prometheus(result), nl=False)
    else:
        print_result(result, output_format, partial(build_document, show_code=bool(options["client"])))
    return result
