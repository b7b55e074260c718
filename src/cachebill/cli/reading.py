"""The options of every command that reads logs."""

import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from cachebill.cli.output import print_problems
from cachebill.cli.progress import show_progress
from cachebill.cli.startup import configure_allocator
from cachebill.core.dimension_names import DIMENSIONS
from cachebill.logs.formats import FORMATS

ABOUT_LOGS = (
    "LOGS are files, directories, zip archives, globs, s3:// or gs:// URLs, or - for standard input. With none, the "
    "coding agents' default log directories are read."
)


def _parse_column_map(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Return the column for each name. `ignore` may have several, which are joined by commas."""
    columns: dict[str, str] = {}
    for pair in (pair for value in values for pair in re.split(r",(?=[^,]*=)", value)):
        name, _separator, column = map(str.strip, pair.partition("="))
        if not (name and column):
            raise click.BadParameter("expected NAME=COLUMN, such as model=Engine")
        name = name.lower()
        columns[name] = f"{columns[name]},{column}" if name == "ignore" and name in columns else column
    return columns


by_option = click.option(
    "--by", metavar="A,B", multiple=True, help=f"Group by {', '.join(DIMENSIONS)} or a tag's name."
)
model_option = click.option("--model", metavar="NAME", help="The model of calls whose log names none.")
client_option = click.option(
    "--client", metavar="NAME", help="Write each fix for this SDK or framework. Default: the one that the logs show."
)

_OPTIONS = (
    click.option(
        "--where", metavar="NAME=VALUE", multiple=True, help="Select calls by a `--by` dimension, such as team=search."
    ),
    click.option("--since", metavar="WHEN", help="Exclude calls before this date or time, or such as 7d."),
    click.option("--until", metavar="WHEN", help="Exclude calls after this date, or from this time on."),
    click.option("--timezone", metavar="ZONE", help="For days, --since and --until, such as Asia/Tokyo. Default: UTC."),
    click.option(
        "--from",
        "source",
        metavar="FORMAT",
        help=f"The logs' format, if their content does not show it: {', '.join(FORMATS)}.",
    ),
    click.option(
        "--map",
        "columns",
        metavar="NAME=COLUMN",
        multiple=True,
        callback=_parse_column_map,
        help="Name a table's columns.",
    ),
    click.option(
        "--input-includes-cache/--input-excludes-cache",
        default=None,
        help="Whether a table's input count includes cached tokens, if the table does not show it.",
    ),
    click.option(
        "--day-first/--month-first",
        default=None,
        help="The order in a table's dates such as 03/04/2027, if the table does not show it.",
    ),
    click.option(
        "--no-index",
        "index",
        is_flag=True,
        flag_value=False,
        default=True,
        help="Parse every file, and neither use nor update the index of parsed files.",
    ),
    click.option("--cluster", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler."),
    click.option("--strict", is_flag=True, help="Exit with 1 if any row was skipped, failed requests aside."),
)


def read_options(command: Callable[..., Any]) -> Callable[..., None]:
    """Add the options that become `DatasetOptions`, which the command takes as `**options`.

    The command returns its result. The result's `problems` then go to stderr, and `--strict` looks at `calls.skipped`.
    """

    @wraps(command)
    def run(strict: bool, **arguments: Any) -> None:
        configure_allocator()
        with show_progress() as progress:
            result = command(**arguments, progress=progress)
        print_problems(getattr(result, "problems", ()))
        skipped = getattr(getattr(result, "calls", result), "skipped", 0)
        if strict and skipped > getattr(result, "failed_calls", 0):
            sys.exit(1)

    for option in reversed(_OPTIONS):
        run = option(run)
    return run


def log_options(command: Callable[..., Any]) -> Callable[..., None]:
    """`read_options`, and the LOGS argument as `logs`."""
    return click.argument("logs", nargs=-1)(read_options(command))
