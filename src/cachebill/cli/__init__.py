"""The command line: one thin module per command, each imported only when it is run."""

import sys
from importlib import import_module
from typing import Any

import click

from cachebill.cli.startup import configure_interpreter

_COMMANDS = {
    "report": "What caching saved, what misses cost, and the best fixes.",
    "bill": "The bill alone, by day, model or anything else.",
    "explain": "Why calls missed the cache.",
    "optimize": "The cheapest way to run the same traffic.",
    "simulate": "Replay traffic under another TTL, model or plan.",
    "compare": "What moved the bill between two periods.",
    "check": "Fail a build or an alert on a broken prefix or a limit.",
    "export": "A row for each call, with its cost, waste and cause.",
    "estimate": "What a workload would cost, with and without caching.",
    "models": "Rates, discounts and break-evens.",
    "count": "Tokens in text, documents and requests.",
    "proxy": "Record an app in any language, and carry out the fixes.",
    "serve": "The calculator and the report as a local page.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"cachebill.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        configure_interpreter()
        from cachebill.core.problems import CachebillError
        from cachebill.render.document import escape_control_characters

        try:
            return super().invoke(ctx)
        except CachebillError as error:
            click.echo("Error: " + "\n".join(map(escape_control_characters, str(error).split("\n"))), err=True)
            sys.exit(2)
        except MemoryError:
            click.echo("Error: out of memory. Name fewer logs at a time, or allow more memory.", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="cachebill", prog_name="cachebill")
def main() -> None:
    """What prompt caching really saved, what it lost and why, and what to change.

    Start with `cachebill report --demo`, then `cachebill report YOUR_LOGS`.
    """
