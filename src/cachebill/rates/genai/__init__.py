"""The data of genai-prices, loaded without its library, whose import of pydantic is a fifth of a short command."""

import os
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

from cachebill.rates.genai.types import Provider


def load_providers() -> list[Provider]:
    """Return `genai_prices.data.providers`.

    That module is a generated list of constructor calls, which imports its classes from `.types`. Run as a module of
    this package, it builds our records. If a release has a class that we lack, the library's own classes serve.
    """
    module = ModuleType(f"{__name__}.data")
    module.__package__ = __name__
    try:
        package_directory = os.path.dirname(getattr(find_spec("genai_prices"), "origin", ""))
        SourceFileLoader(module.__name__, os.path.join(package_directory, "data.py")).exec_module(module)
    except NameError, ImportError, OSError:
        module = import_module("genai_prices.data")
    providers: list[Provider] = module.providers
    return providers
