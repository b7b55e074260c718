"""From paths to one log: find the files, read them in splits, and combine the splits into the calls table."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from importlib import import_module
from typing import Any, TypedDict, Unpack

import msgspec
lazy import polars as pl

from cachebill.core.cluster import connect_scheduler
from cachebill.core.executor import map_in_processes
from cachebill.core.partitions import Partitions, Scheduler
from cachebill.core.problems import CachebillError
from cachebill.logs.archives import extract_archives
from cachebill.logs.assembly import Log, PartitionedLog, ReadScope, assemble_whole_log, partition_as_whole
from cachebill.logs.default_directories import find_default_directories
from cachebill.logs.files import LogFile, find_files
from cachebill.logs.formats import FORMATS
from cachebill.logs.index import open_index
from cachebill.logs.reader import ReadSettings, TableOptions
from cachebill.logs.split_planning import create_splits
from cachebill.logs.splits import (
    InputSplit,
    ReadResult,
    merge_read_results,
    read_split,
    read_split_in_worker,
    read_table_split,
)
from cachebill.logs.times import parse_period, parse_zone
from cachebill.rates.catalog import Catalog
from cachebill.rates.price_lists import load_price_lists
lazy from cachebill.logs.cluster_reading import read_on_cluster

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[Mapping[str, Any]] | pl.DataFrame
"""Files, directories, globs, URLs or `-`; or the rows of a log themselves."""

_FORKED_SPLIT_SIZES = range(2**18, 2**27)
"""In bytes, for a lone split. A smaller one takes less time than a fork, and a larger result is costly to copy."""


class ReadOptions(TypedDict, total=False):
    """The options of every function that reads logs."""

    since: str | date | None
    until: str | date | None
    """A date includes that whole day; a time is excluded. Both also take `7d`, `1h`, `today` or `yesterday`."""
    timezone: str | None
    """For days, and for `since` and `until`. UTC unless given."""
    source: str | None
    """The name of the format, as `--from` takes it."""
    columns: Mapping[str, str] | None
    """For tables: the column name of each field."""
    input_includes_cache: bool | None
    day_first: bool | None
    """For tables whose dates do not show whether 03/04/2027 is in April."""
    table_options: Mapping[str, TableOptions] | None
    """By file name, as a result gives it: the options of a table that differs from the others."""
    default_model: str | None
    """The model of calls whose log names none."""
    progress: Callable[[int, int], None] | None
    """Called with the bytes read so far and the total bytes."""
    index: bool
    """Whether to use and update the index of parsed files. True unless given."""
    cluster: str | None
    """The address of a Dask scheduler, whose workers must see the files at the same paths."""


def read_logs(
    paths: Paths = (), catalog: Catalog | None = None, *, for_bill: bool = False, **options: Unpack[ReadOptions]
) -> Log:
    """Return the calls in `paths`, or with no path, in the default directories of coding agents.

    A log that is read `for_bill` has the loggers' own costs and no prompts. `catalog` says which parts of a prompt a
    model caches. Raises `CachebillError` if there is no call.
    """
    with open_logs(paths, catalog, for_bill=for_bill, **options) as partitioned:
        (log,) = partitioned.build_logs(partition_as_whole)
        return log


@contextmanager
def open_logs(
    paths: Paths, catalog: Catalog | None, *, for_bill: bool = False, **options: Unpack[ReadOptions]
) -> Iterator[PartitionedLog]:
    """Yield the calls of `read_logs` in partitions. A cluster holds them, and may read a file again, until the exit."""
    if unknown := options.keys() - ReadOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    settings = _build_settings(for_bill, catalog, options)
    since, until = options.get("since"), options.get("until")
    start_time, end_time = parse_period(since, until, settings.zone)
    start_time = max(start_time, bool(until))  # An undated call is in no period.
    directories = find_default_directories() if isinstance(paths, tuple) and not paths else []
    names, files = _resolve_inputs(directories or paths)
    scope = ReadScope(names, directories, settings, start_time, end_time)
    with extract_archives(files) as files, connect_scheduler(options.get("cluster")) as scheduler:
        index = open_index(files, settings) if options.get("index", True) and not scheduler.worker_count else None
        splits = list(create_splits(files, settings, index=index))
        yield _read_log(splits, scheduler, scope, options.get("progress"))


def _read_log(
    splits: list[InputSplit], scheduler: Scheduler, scope: ReadScope, report_progress: Callable[[int, int], None] | None
) -> PartitionedLog:
    if scheduler.worker_count and not any(file.is_pipe for split in splits for file in split.files):
        return read_on_cluster(splits, scheduler, scope, report_progress)
    if scope.settings.reads_prompts or any(split.format not in ("", "claude-code") for split in splits):
        load_price_lists()  # For cache rules and provider names. Every forked worker inherits them.
    results = _read_splits(splits, report_progress)
    return assemble_whole_log(Partitions([merge_read_results(results, unpacks=True)], scheduler), scope)


def _build_settings(for_bill: bool, catalog: Catalog | None, options: ReadOptions) -> ReadSettings:
    source = (options.get("source") or "").lower()
    if source and source not in FORMATS:
        raise CachebillError(f"--from takes one of {', '.join(FORMATS)}, but found {source!r}")
    return ReadSettings(
        source=source,
        for_bill=for_bill,
        columns=dict(options.get("columns") or {}),
        input_includes_cache=options.get("input_includes_cache"),
        day_first=options.get("day_first"),
        table_options=dict(options.get("table_options") or {}),
        catalog=catalog,
        default_model=(options.get("default_model") or "").strip(),
        zone=parse_zone(options.get("timezone")),
    )


def _resolve_inputs(paths: Paths) -> tuple[list[str], list[LogFile]]:
    """Return the names of the inputs, for a message, and their files. Rows become one in-memory file."""
    items: list[Any] = [paths] if isinstance(paths, str | os.PathLike | Mapping) or is_frame(paths) else list(paths)
    if items and all(map(is_frame, items)):
        return ["<frame>"], [_serialize_frame(frame, f"<frame{index or ''}>") for index, frame in enumerate(items)]
    if not items:  # An empty list is a search that matched nothing, and must not select the default directories.
        raise CachebillError("the list of logs is empty")
    if not any(isinstance(item, Mapping) for item in items):
        names = list(map(os.fspath, items))
        return names, find_files(names)
    return ["<rows>"], [_serialize_rows(items, "<rows>")]


def is_frame(value: object) -> bool:
    """Return whether `value` is a data frame of Polars or pandas, without importing either."""
    return hasattr(type(value), "dtypes") and hasattr(type(value), "columns")


def _serialize_frame(frame: Any, name: str) -> LogFile:
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return _serialize_rows(frame.astype(object).where(frame.notna(), None).to_dict("records"), name)
    frame.lazy().collect().write_parquet(buffer := io.BytesIO())
    return LogFile(name, buffer.tell(), is_pipe=True, content=buffer.getvalue())


def _serialize_rows(rows: list[Any], name: str) -> LogFile:
    content = msgspec.json.Encoder(enc_hook=_convert_to_builtin).encode_lines(rows)
    return LogFile(name, len(content), is_pipe=True, content=content)


def _convert_to_builtin(value: Any) -> object:
    """Return a JSON-encodable form of a mapping, an SDK's response object, a pandas timestamp or a NumPy scalar."""
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "isoformat", "item"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a row may hold only JSON values, but found {type(value).__name__}")


def _read_splits(
    splits: list[InputSplit], report_progress: Callable[[int, int], None] | None
) -> Iterator[tuple[InputSplit, ReadResult]]:
    results: Iterable[ReadResult | None]
    read_bytes, total_bytes = 0, sum(split.size for split in splits)
    if any(file.is_pipe for split in splits for file in split.files):
        results = map(read_split, splits)
    else:
        on_start = _import_later_stages if len(splits) > 1 or total_bytes in _FORKED_SPLIT_SIZES else None
        results = map_in_processes(read_split_in_worker, splits, on_start)
    for split, result in zip(splits, results, strict=True):
        yield split, result or read_table_split(split)
        read_bytes += split.size
        if report_progress:
            report_progress(read_bytes, total_bytes)


def _import_later_stages() -> None:
    import_module("cachebill.core.calls")
    load_price_lists()
