"""Printing a result, and the options that every command shares."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click

from cachebill.core.files import replace_atomically
from cachebill.core.formatting import format_count
from cachebill.core.problems import CachebillError, Problem
from cachebill.core.result import Result
from cachebill.render.document import Part, Table, escape_control_characters, render_csv, render_markdown, render_text

_MAX_PRINTED_PROBLEMS = 10
_MAX_COMPARED_BYTES = 2**24

rates_option = click.option("--rates", metavar="FILE", help="A TOML file that adds or overrides rates and cache rules.")


def format_option[F: Callable[..., object]](*extra_formats: str) -> Callable[[F], F]:
    """Return the `--format` option, passed as `output_format`: text, JSON, Markdown and any `extra_formats`."""
    choice = click.Choice(["text", "json", "markdown", *extra_formats], case_sensitive=False)
    return click.option("--format", "output_format", type=choice, default="text", help="How to print the result.")


def print_result[R: Result](
    result: R,
    output_format: str,
    build_document: Callable[[R], Iterable[Part]],
    build_table: Callable[[R], Table] | None = None,
) -> None:
    """Print `result` to stdout. `build_table` returns the CSV table of a command that offers it."""
    if output_format == "json":
        text = json.dumps(result.to_dict(), indent=2) + "\n"
    elif output_format == "csv" and build_table:
        text = render_csv(build_table(result))
    else:
        text = (
            render_markdown(build_document(result))
            if output_format == "markdown"
            else render_text(build_document(result), styled=bool(sys.stdout and sys.stdout.isatty()))
        )
    try:
        click.echo(text, nl=False)
    except BrokenPipeError:
        raise  # click ends quietly on a closed pipe.
    except OSError as error:
        raise CachebillError(f"the result cannot be written: {error.strerror}.") from None


def write_output_file(path: str, text: str, input_files: Iterable[str] = ()) -> None:
    """Replace the file at `path` whole or not at all. An input, or a file of another kind than `text`, is refused."""
    target = Path(path).resolve()
    if any(target == Path(input_file).resolve() for input_file in input_files):
        raise CachebillError(f"{path} is one of the logs. Name another file to write to.")
    try:
        if target.is_char_device() or target.is_fifo() or path == "/dev/stdout":
            Path(path).write_text(text, encoding="utf-8")
        elif target.is_file() and not _is_same_kind(target, text):
            raise CachebillError(f"{path} exists and is another kind of file. Delete it, or name another to write to.")
        else:
            with replace_atomically(target) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CachebillError(f"{path} cannot be written: {error.strerror}.") from None


def _is_same_kind(path: Path, text: str) -> bool:
    """Return whether `path` is empty, or is like `text`: an HTML page, or a JSON object with the same keys."""
    with path.open("rb") as file:
        existing = file.read(_MAX_COMPARED_BYTES).strip()
    if not existing or not text.startswith("{"):
        return not existing or path.suffix.lower() in (".html", ".htm") or existing[:20] == text.encode()[:20]
    try:
        document = json.loads(existing)
    except ValueError:
        return False
    return isinstance(document, dict) and document.keys() == json.loads(text).keys()


def print_problems(problems: Sequence[Problem]) -> None:
    """Print the first `_MAX_PRINTED_PROBLEMS` to stderr, and the count of the rest."""
    for problem in problems[:_MAX_PRINTED_PROBLEMS]:
        click.echo(escape_control_characters(str(problem)), err=True)
    if (omitted_count := len(problems) - _MAX_PRINTED_PROBLEMS) > 0:
        click.echo(f"... and {format_count(omitted_count, 'more problem')}; --format json lists them.", err=True)
