"""What prompt caching really saved, what it lost and why, and what to change.

The public names load on first use, so that `import cachebill` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cachebill.api.apply import apply as apply
    from cachebill.api.bill import bill as bill
    from cachebill.api.call_rows import load_calls as load_calls
    from cachebill.api.check import check as check
    from cachebill.api.compare import compare as compare
    from cachebill.api.count import count as count
    from cachebill.api.estimate import estimate as estimate
    from cachebill.api.explain import explain as explain
    from cachebill.api.export import export as export
    from cachebill.api.models import models as models
    from cachebill.api.optimize import optimize as optimize
    from cachebill.api.price import price as price
    from cachebill.api.report import report as report
    from cachebill.api.simulate import simulate as simulate
    from cachebill.capture.recorder import record as record
    from cachebill.core.problems import CachebillError as CachebillError
    from cachebill.web.report_html import report_html as report_html

_MODULES = {
    "CachebillError": "core.problems",
    "apply": "api.apply",
    "bill": "api.bill",
    "check": "api.check",
    "compare": "api.compare",
    "count": "api.count",
    "estimate": "api.estimate",
    "explain": "api.explain",
    "export": "api.export",
    "load_calls": "api.call_rows",
    "models": "api.models",
    "optimize": "api.optimize",
    "price": "api.price",
    "record": "capture.recorder",
    "report": "api.report",
    "report_html": "web.report_html",
    "simulate": "api.simulate",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'cachebill' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"cachebill.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(_MODULES)
