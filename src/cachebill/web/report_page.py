"""The routes behind the Report page: the preview of uploaded tables, the report, and its progress."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse
from starlette.routing import Route

from cachebill.api.charts.chart_data import build_chart_data
from cachebill.api.report import build_report
from cachebill.core.problems import CachebillError
from cachebill.logs.preview import preview_tables
from cachebill.logs.reader import TableOptions
from cachebill.render.html.page import render_template
from cachebill.render.html.report import render_report_page
from cachebill.web.messages import FieldError, reword_for_page
from cachebill.web.table_choices import TableControls, build_controls, read_choices
from cachebill.web.uploads import MAX_FILE_COUNT, SavedUploads, save_uploads

type _Renderer = Callable[[SavedUploads, Mapping[str, str]], str]
"""Takes the files and the other fields of a form, and returns HTML."""

_MAX_FIELD_COUNT = 20_000
_REPLACEMENTS = {
    r"Say what it holds, as in --map .*": "Under “Columns”, choose what it holds, or “Ignore”.",
    r"If it bills nothing, pass --map .*": "Say what it holds under “Columns”, or else on the command line.",
    r"pass --map ignore=(batch|COLUMN)": "choose “Ignore” under “Columns”",
    r"(pass|name it with) --map \w+=COLUMN( or --model NAME)?": "choose it under “Columns”",
    r" Choose one with --from, or name a table's columns with --map\.": "",
    r"--map names": "“Columns” names",
    r"with --model": "as the table's “Default model”",
    r"--day-first or --month-first": "“Date order”",
}
_INPUT_COUNT_FLAG = "--input-includes-cache"


class ReportRoutes:
    def __init__(self, rates: str | None) -> None:
        self._rates = rates
        self._progress: dict[str, tuple[int, int]] = {}
        """By the id that the script gave a running request: the bytes read so far, and the total."""

    def list_routes(self) -> list[Route]:
        return [
            Route("/report", partial(_handle_upload, self._render_report), methods=["POST"]),
            Route("/report/tables", partial(_handle_upload, _render_tables), methods=["POST"]),
            Route("/report/progress", lambda request: JSONResponse(self._progress.get(request.url.query))),
        ]

    def _render_report(self, uploads: SavedUploads, values: Mapping[str, str]) -> str:
        tables = list(map(build_controls, preview_tables(uploads.paths))) if "has_tables" in values else []
        skips_tables = "skips_tables" in values  # The reader then reports a table that needs a choice as a gap.
        table_options: dict[str, TableOptions] = {}
        for controls in tables:
            with suppress(*[FieldError] * skips_tables):
                table_options |= dict.fromkeys(controls.table.files, read_choices(controls, values))
        request_id = values.get("request_id", "")
        try:
            try:
                report, analysis = build_report(
                    uploads.paths,
                    rates=self._rates,
                    table_options=table_options,
                    index=False,
                    progress=lambda read_bytes, total: self._progress.update({request_id: (read_bytes, total)}),
                )
            except CachebillError as error:
                _check_input_counts(tables, str(error).splitlines())
                raise
            if not skips_tables:
                _check_input_counts(tables, map(str, report.problems))
            report = replace(
                report,
                gaps=tuple(map(_reword_message, report.gaps)),
                notices=tuple(map(_reword_message, report.notices)),
                problems=tuple(replace(item, message=_reword_message(item.message)) for item in report.problems),
            )
            return render_report_page(report, build_chart_data(report, analysis))
        finally:
            self._progress.pop(request_id, None)


def _check_input_counts(tables: Sequence[TableControls], problems: Iterable[str]) -> None:
    """Raise `FieldError` if one of `problems` asks whether the input count of a table includes cached tokens."""
    for problem in (problem for problem in problems if _INPUT_COUNT_FLAG in problem):
        for controls in tables:
            if name := next((name for name in controls.table.files if problem.startswith(f"{name}:")), None):
                message = f"The rows of {name} do not show whether the input count includes the cached tokens."
                choices = "“includes cached tokens” or “excludes cached tokens”"
                raise FieldError(f"{controls.key}-includes-cache", f"{message} Choose {choices}.")


def _render_tables(uploads: SavedUploads, _: Mapping[str, str]) -> str:
    return render_template("upload_tables.html", tables=list(map(build_controls, preview_tables(uploads.paths))))


async def _handle_upload(render: _Renderer, request: Request) -> HTMLResponse:
    async with request.form(max_files=MAX_FILE_COUNT, max_fields=_MAX_FIELD_COUNT) as form:
        return await run_in_threadpool(_build_response, render, form)


def _build_response(render: _Renderer, form: FormData) -> HTMLResponse:
    values = {name: value for name, value in form.items() if isinstance(value, str)}
    uploads = None
    try:
        with save_uploads(form) as uploads:
            if not uploads.paths:
                raise CachebillError("Drop one or more logs to see their report.")
            return HTMLResponse(uploads.strip_paths(render(uploads, values)))
    except CachebillError as error:
        message = _reword_message(uploads.strip_paths(str(error)) if uploads else str(error))
        field_name = error.field_name if isinstance(error, FieldError) else None
        page = render_template("upload_error.html", message=message, field_name=field_name)
        return HTMLResponse(page, 422)


def _reword_message(message: str) -> str:
    for pattern, replacement in _REPLACEMENTS.items():
        message = re.sub(pattern, replacement, message)
    return reword_for_page(message)
