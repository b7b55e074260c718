"""Writing the per-call rows to a file, and keeping a history in it."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Unpack

from filelock import FileLock
lazy import polars as pl
lazy import polars.selectors as cs
lazy from polars.io.plugins import register_io_source

from cachebill.api.dataset import Dataset, DatasetOptions, load_dataset
from cachebill.billing.bill import CallCounts
from cachebill.core.files import replace_atomically
from cachebill.core.problems import CachebillError, Problem
from cachebill.core.result import Result
from cachebill.logs.default_directories import find_default_directories, get_history_path
from cachebill.logs.formats.export_schema import CSV_ESCAPES, CSV_FORMULA, VERSION_COLUMN
from cachebill.logs.reader import MAX_PROBLEMS
from cachebill.logs.reading import Paths, read_logs
from cachebill.logs.rows import PARQUET_MAGIC, parse_object
lazy from cachebill.api.call_rows import build_call_rows, find_misses, iter_call_rows
lazy from cachebill.diagnose.misses import compute_waste
lazy from cachebill.logs.tables.headers import MAX_COLUMNS

_MAX_HEADER_BYTES = 2**20
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.fZ"
_LOCK_TIMEOUT_SECONDS = 3600
_LOG_ONLY_OPTIONS = ("since", "until", "where", "source")
"""These select or interpret the logs, and must not apply to the rows that are already stored."""


class Export(Result, frozen=True, kw_only=True):
    """The field names are JSON keys, which `docs/export.md` describes."""

    file: str
    calls: CallCounts
    cost: Decimal
    waste: Decimal
    complete: bool
    failed_calls: int
    notices: tuple[str, ...]
    problems: tuple[Problem, ...]


def export(
    paths: Paths = (),
    *,
    out: str | os.PathLike[str] | None = None,
    append: bool = False,
    model: str | None = None,
    **options: Unpack[DatasetOptions],
) -> Export:
    """Return a summary of the file `out`, after writing the rows of `load_calls` to it.

    The extension of `out` selects CSV, Parquet or JSON Lines. With `append`, the calls in the file are kept, and `out`
    defaults to the history that is read when no logs are named. The file is replaced whole or not at all.
    """
    if out is None and not append:
        raise CachebillError("pass --out FILE, or --append to add to the history")
    name = get_history_path() if out is None else os.path.expanduser(out)
    path, write_rows = Path(name).resolve(), _WRITERS.get(Path(name).suffix.lower())
    if write_rows is None:
        raise CachebillError(f"--out takes a file that ends in {', '.join(_WRITERS)}, but found {name!r}")
    options |= {"default_model": model}
    try:
        if out is None:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.stat()  # The lock would create a mistyped directory.
        with FileLock(path.with_name(f".{path.name}-lock"), _LOCK_TIMEOUT_SECONDS) if append else nullcontext():
            has_rows = path.exists() and not (path.is_file() and path.stat().st_size == 0)
            # Polars reads a Parquet schema, and once it is imported the readers' workers cannot be forked.
            defers_check = append and path.suffix == ".parquet" and path.is_file()
            if has_rows and not defers_check:
                _require_export(path, name)
            dataset = (
                _load_with_history(paths, path, options) if append and has_rows else load_dataset(paths, **options)
            )
            if has_rows and defers_check:
                _require_export(path, name)
            if not append and any(Path(file).resolve() == path for file in dataset.log.files):
                raise CachebillError(f"{name} is one of the logs. Pass --append, or name another file.")
            misses = find_misses(dataset)
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                write_rows(iter_call_rows(dataset, misses), file)
                file.flush()
                os.fsync(file.fileno())  # A history may be the only copy of its calls.
    except (OSError, pl.exceptions.ComputeError) as error:
        raise CachebillError(f"{name} cannot be written: {getattr(error, 'strerror', None) or error}.") from None
    bill = dataset.bill
    return Export(
        file=name,
        calls=bill.calls,
        cost=bill.cost.total,
        waste=compute_waste(misses),
        complete=bill.complete,
        failed_calls=bill.failed_calls,
        notices=bill.notices,
        problems=bill.problems,
    )


def _load_with_history(paths: Paths, history: Path, options: DatasetOptions) -> Dataset:
    """Return the calls in `paths` and all those in `history`. Raises `CachebillError` if `history` has a bad row."""
    if isinstance(paths, tuple) and not paths:
        paths = find_default_directories()
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    if (
        isinstance(names, list | tuple)
        and all(isinstance(name, str | os.PathLike) for name in names)
        and not any(map(options.get, _LOG_ONLY_OPTIONS))
    ):
        dataset = load_dataset([*names, history], **options)
    else:
        selected = load_dataset(paths, **options)
        with tempfile.TemporaryDirectory() as directory:
            build_call_rows(selected).write_parquet(selected_path := Path(directory, "logs.parquet"))
            rates, cluster = options.get("rates"), options.get("cluster")
            dataset = load_dataset([selected_path, history], rates=rates, cluster=cluster, index=False)
        dataset.log.problems += selected.log.problems
    errors = [problem for problem in dataset.log.problems if Path(problem.file).resolve() == history]
    if errors or len(dataset.log.problems) >= MAX_PROBLEMS:
        errors = errors or read_logs([history], index=False).problems
    if errors:
        raise CachebillError(f"{errors[0]}\nNothing was appended, since that would lose what cannot be read.")
    return dataset


def _require_export(path: Path, name: str) -> None:
    if not _is_export(path):
        raise CachebillError(f"{name} exists and is not an export. Delete it, or name another file.")


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first_line = file.readline(_MAX_HEADER_BYTES)
    if first_line.startswith(PARQUET_MAGIC):
        try:
            return VERSION_COLUMN in pl.scan_parquet(path, glob=False).collect_schema()
        except pl.exceptions.PolarsError:
            return False
    header = first_line.decode(errors="replace").strip().split(",")
    return VERSION_COLUMN in (parse_object(first_line) if first_line.startswith(b"{") else header)


def _format_cells(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with times and amounts as text. A JSON number would be read as a float, which is not exact."""
    amounts = cs.decimal().cast(pl.String).str.replace(r"\.?0*$", "")
    return rows.with_columns(amounts, pl.col("time").dt.to_string(_TIME_FORMAT))


def _write_csv(slices: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    unsafe_text = f"^{CSV_FORMULA}|[{''.join(CSV_ESCAPES)}]"
    for index, rows in enumerate(slices):
        if rows.width > MAX_COLUMNS:
            raise CachebillError(f"a CSV file may have at most {MAX_COLUMNS:,} columns; write these tags to Parquet")
        names = [column.name for column in rows.select(cs.string()) if column.unique().str.contains(unsafe_text).any()]
        texts = cs.by_name(names).str.replace_many(CSV_ESCAPES).str.replace(f"^({CSV_FORMULA})", "'$1")
        _format_cells(rows.with_columns(texts)).write_csv(file, include_header=not index)


def _write_parquet(slices: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    first = next(slices)
    register_io_source(lambda *_: chain([first], slices), schema=first.schema).sink_parquet(file)


def _write_json_lines(slices: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    for rows in slices:
        _format_cells(rows).write_ndjson(file)


_WRITERS: dict[str, Callable[[Iterator[pl.DataFrame], BinaryIO], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
