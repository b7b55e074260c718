"""Interpreter settings that shorten a command. They are global, so the library leaves them to its host program."""

import atexit
import gc
import os
import sys
from collections.abc import Callable

_RARELY_USED_MODULES = (
    "_colorize",
    "concurrent.futures.",
    "polars.catalog",
    "polars.io",
    "polars.sql",
)
"""Prefixes of modules that a dependency imports, and that most commands do not use."""


def configure_interpreter() -> None:
    """Defer imports until first use, and make cycle detection rare: a command creates many objects and few cycles."""
    gc.set_threshold(500_000)
    sys.set_lazy_imports_filter(_is_import_deferred)
    sys.set_lazy_imports("all")


def run_without_finalization(main: Callable[[], object]) -> None:
    """Run `main` as the whole process, which ends after the exit handlers and does not free each object first."""
    exit_code = 1

    @atexit.register  # Handlers run in reverse order, so this one is last.
    def end_process() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(exit_code)

    try:
        main()
        exit_code = 0
    except SystemExit as request:
        exit_code = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise


def configure_allocator() -> None:
    """Make Polars release freed pages a second earlier, which lowers the peak memory by a tenth.

    It sets an environment variable, so `proxy` must not call it: the user's program would inherit the setting.
    """
    os.environ.setdefault("_RJEM_MALLOC_CONF", "muzzy_decay_ms:0")


def _is_import_deferred(importer_name: str | None, module_name: str, _: tuple[str, ...] | None) -> bool:
    """Other imports stay eager, since a dependency may rely on their side effects."""
    return (importer_name or "").startswith("cachebill.") or module_name.startswith(_RARELY_USED_MODULES)
