"""The routes of the local page. Each returns a whole page, from which the script extracts the result element."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from cachebill.api.count import DEFAULT_MODEL
from cachebill.core.problems import CachebillError
from cachebill.rates.catalog import load_catalog
from cachebill.render.html.page import render_template
from cachebill.render.html.shapes import Element
from cachebill.web import handlers
from cachebill.web.inputs import PRESETS, get_form_values, list_ttls
from cachebill.web.messages import FIELD_LABELS, find_invalid_field, reword_element, reword_for_page
from cachebill.web.report_html import report_html
from cachebill.web.report_page import ReportRoutes
from cachebill.web.security import MAX_UPLOAD_BYTES, UPLOAD_SIZE_ERROR, SecurityMiddleware

type _Handler = Callable[[Mapping[str, str], FormData, str | None], Iterable[Element]]
"""Takes the field values, the posted form and the rate file; returns the elements of the result."""

_PAGES: dict[str, tuple[str, _Handler]] = {
    "/": ("Calculator", lambda values, _, rates: handlers.handle_calculator(values, rates)),
    "/prices": ("Prices", lambda values, _, rates: handlers.handle_prices(values, rates)),
    "/tokens": ("Tokens", lambda _, form, rates: handlers.handle_tokens(form, rates)),
    "/requests": ("Requests", lambda _, form, rates: handlers.handle_requests(form, rates)),
    "/report": ("Report", lambda *_: ()),
}


def create_app(rates: str | None = None) -> ASGIApp:
    """Return the ASGI application. Every page uses the rate file `rates`, which no request can change."""
    catalog = load_catalog(rates)
    suggested_endpoints = [*catalog.list_user_endpoints(), *catalog.list_main_endpoints()]
    template_values = {
        "pages": {path: title for path, (title, _) in _PAGES.items()},
        "models": [endpoint.model for endpoint in suggested_endpoints],
        "default_model": DEFAULT_MODEL,
        "labels": FIELD_LABELS,
        "presets": {name: urlencode(preset) for name, preset in PRESETS.items()},
        "max_upload_bytes": MAX_UPLOAD_BYTES,
        "upload_size_error": UPLOAD_SIZE_ERROR,
    }

    def render_page(path: str, values: dict[str, str], form: FormData) -> HTMLResponse:
        endpoints = catalog.find_endpoints(values["model"])[:1] if path == "/" else []
        ttls = list_ttls(catalog, endpoints or suggested_endpoints)
        if values["ttl"] not in ttls:  # It was chosen for another model.
            values["ttl"] = ""
        try:
            content = _PAGES[path][1](values, form, rates)
            document, error_message, invalid_field = list(map(reword_element, content)), "", ""
        except CachebillError as error:
            document, error_message, invalid_field = [], reword_for_page(str(error)), find_invalid_field(error)
        page = render_template(
            "local.html",
            path=path,
            values=values,
            ttls=ttls,
            document=document,
            error=error_message,
            invalid_field=invalid_field,
            **template_values,
        )
        return HTMLResponse(page, 422 if error_message else 200)

    async def handle_request(request: Request) -> HTMLResponse:
        async with request.form(max_part_size=MAX_UPLOAD_BYTES) as form:
            values = get_form_values({**request.query_params, **form})
            return await run_in_threadpool(render_page, request.scope["path"], values, form)

    render_demo = cache(lambda: report_html(demo=True, rates=rates))
    routes = ReportRoutes(rates).list_routes()
    routes += [Route(path, handle_request, methods=["GET", "POST"]) for path in _PAGES]
    routes.append(Route("/demo", lambda _: HTMLResponse(render_demo())))
    # The script abandons an upload when the user changes the form again.
    return SecurityMiddleware(
        Starlette(routes=routes, exception_handlers={ClientDisconnect: lambda *_: Response(status_code=400)})
    )
