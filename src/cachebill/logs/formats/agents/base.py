"""What the readers of coding agents' logs share: building a call, and opening an SQLite store."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any
lazy import sqlite3
lazy from pathlib import Path

import msgspec
from msgspec.structs import replace

from cachebill.core.call import Call, Detail, Endpoint, Labels, compute_digest
from cachebill.core.problems import BadRowError, CachebillError
from cachebill.core.symbols import get_constant
from cachebill.core.usage import Usage
from cachebill.logs.exchanges import parse_time_or_warn, report_missing_output, report_usage
from cachebill.logs.file_versions import FileVersion, capture_version, read_stamp
from cachebill.logs.formats import detect_row_format, get_reader_class
from cachebill.logs.reader import ParseContext, Reader
from cachebill.logs.rows import parse_object
from cachebill.logs.specialization import specialize
from cachebill.providers.content import normalize_stop_reason
from cachebill.providers.response import build_call_from_usage
from cachebill.providers.routing import parse_endpoint
from cachebill.providers.usage import read_usage

NO_USAGE = Usage()

_SQLITE_MAGIC = b"SQLite format 3\0"
_WAL_FORMAT_VERSIONS = b"\2\2"
_LOCK_TIMEOUT_SECONDS = 10
_MAX_DURATION_MS = 86_400_000


class UsageParser:
    """It has no state, so the code paths that are compiled for one agent's reader serve every other."""

    @specialize
    def parse_usage(
        self,
        usage: dict[str, Any] | None,
        endpoint: Endpoint,
        input_includes_cache: bool | None,
        output_excludes_reasoning: bool,
    ) -> tuple[Call, Sequence[str], bool]:
        """Return the call with only its endpoint, usage and detail, its `conflicts`, and its `has_output_count`."""
        endpoint = get_constant(endpoint)
        if parsed := usage and read_usage(usage, endpoint, input_includes_cache, output_excludes_reasoning):
            _, parsed_usage = parsed
            call = build_call_from_usage(parsed_usage, endpoint, endpoint.api)
            return call, parsed_usage.conflicts, parsed_usage.has_output_count
        return Call(endpoint, NO_USAGE, has_usage=False), (), True


_parse_usage = UsageParser().parse_usage


class AgentReader(Reader):
    """A reader whose rows depend on earlier rows of the file, such as a session header."""

    is_splittable = False
    has_independent_rows = False

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._native_row_types: set[str] = set()
        self.sibling_versions: list[FileVersion] = []

    def reject_foreign_row(self, row: bytes, row_type: str = "") -> None:
        """Raise `BadRowError` if `row`, which holds no call of this format, belongs to a concatenated log of another.

        Only the first row of each nonempty `row_type` is decoded.
        """
        if row_type in self._native_row_types:
            return
        name = detect_row_format(parse_object(row), self.context.settings)
        is_variant = name and self.context.settings.source and issubclass(get_reader_class(name), type(self))
        if name and get_reader_class(name) is not type(self) and not is_variant:
            raise BadRowError(f"expected a row in the format of the file's first row, but found one of {name}")
        if row_type:
            self._native_row_types.add(row_type)

    def build_call(
        self,
        usage: dict[str, Any] | None,
        endpoint: Endpoint,
        labels: Labels,
        timestamp: object,
        identity: str,
        *,
        input_includes_cache: bool | None,
        output_excludes_reasoning: bool = False,
    ) -> Call:
        """Return the call for a `usage` object, or a call without usage if it has no counts.

        `input_includes_cache` is whether the input count includes cached tokens, and `output_excludes_reasoning`
        whether the output count excludes reasoning. `identity` must be equal in every copy of the call.
        """
        call, conflicts, has_output = _parse_usage(usage, endpoint, input_includes_cache, output_excludes_reasoning)
        if not has_output and call.usage.prompt:
            report_missing_output(self.context)
        if conflicts or call.detail:
            report_usage(self.context, call, conflicts, self.context.line)
        call.time, call.line = parse_time_or_warn(self.context, timestamp), self.context.line
        call.labels, call.response_id = labels, compute_digest(identity)
        return call

    def set_logged_cost(self, call: Call, cost_usd: object) -> None:
        """Attach the agent's own cost for comparison. Agents log 0 for a subscription or a model without a price."""
        is_comparable = self.context.settings.for_bill and not (call.detail and call.detail.unknown_fields)
        if is_comparable and isinstance(cost_usd, int | float) and cost_usd is not True and 0 < cost_usd < 1e12:
            call.logged_usd = repr(cost_usd)

    def read_sibling_text(self, relative_path: str) -> str:
        """Return the text of an optional metadata file beside the current log, or an empty string."""
        path = os.path.join(os.path.dirname(self.context.path), relative_path)
        self.sibling_versions.append(capture_version(path, read_stamp(path)))
        with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
        return ""

    def read_records(self, records: Iterable[bytes]) -> Iterator[Call]:
        """Yield the calls in database records that were converted to rows. `context.line` counts the records."""
        for record in records:
            self.context.line += 1
            try:
                yield from self.read(record)
            except (BadRowError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
                self.context.skip_row(error)


def set_detail(call: Call, **fields: Any) -> None:
    call.detail = replace(call.detail, **fields) if call.detail else Detail(**fields)


def parse_duration(milliseconds: object) -> float:
    """Return a duration in seconds, or 0 for a value that no request could take."""
    return milliseconds / 1000 if isinstance(milliseconds, int | float) and 0 < milliseconds < _MAX_DURATION_MS else 0.0


def is_empty(call: Call) -> bool:
    """Return whether every count is 0, as agents log a request that failed or has not finished."""
    return call.has_usage and call.usage == NO_USAGE and not (call.detail and call.detail.unknown_fields)


@lru_cache(maxsize=1024)
def get_endpoint(provider: str | None, model: str | None, *, summed: bool = False) -> Endpoint:
    """Return the endpoint for an agent's names of a provider and a model."""
    endpoint = parse_endpoint(provider or "", model or "")
    return replace(endpoint, api="anthropic" if "claude" in endpoint.model else "", summed="unknown" if summed else "")


@lru_cache(maxsize=4096)
def extend_labels(labels: Labels, stop_reason: str | None, effort: str | None = None, thread: str = "") -> Labels:
    """Return a session's `labels` with those of one call."""
    return replace(
        labels,
        stop_reason=normalize_stop_reason(stop_reason or ""),
        effort=effort or labels.effort,
        thread=thread or labels.thread,
    )


def identify_by_content(occurrences: dict[str, int], *values: object) -> str:
    """Return an identity for a call that has no id: its `values`, and how often `occurrences` has seen them."""
    content = repr(values)
    occurrences[content] = occurrences.get(content, 0) + 1
    return f"{content}/{occurrences[content]}"


@contextmanager
def open_database(path: str) -> Iterator[sqlite3.Connection]:
    """Yield a read-only connection with one snapshot of the database, including its write-ahead log."""
    # In WAL mode, no WAL file means that no writer is connected. SQLite would create one unless told `immutable`.
    with open(path, "rb") as file:
        is_idle = file.read(20).endswith(_WAL_FORMAT_VERSIONS) and not os.path.exists(f"{os.path.realpath(path)}-wal")
    uri, modified_ns = f"{Path(path).absolute().as_uri()}?mode=ro&immutable={is_idle:d}", os.stat(path).st_mtime_ns
    try:
        with closing(sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, uri=True)) as connection:
            connection.execute("BEGIN")
            yield connection
    except sqlite3.Error as error:
        raise CachebillError(f"SQLite: {error}") from None
    if is_idle and os.stat(path).st_mtime_ns != modified_ns:
        raise CachebillError("the database changed while it was being read; run the command again")


def list_columns(connection: sqlite3.Connection, table: str) -> set[str]:
    """Return the column names of `table`, or an empty set if there is no such table."""
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", (table,))}


def has_table(path: str, header: bytes, columns_by_table: Mapping[str, set[str]]) -> bool:
    """Return whether the file is an SQLite database in which one of the tables has all the given columns."""
    if not header.startswith(_SQLITE_MAGIC):
        return False
    with open_database(path) as connection:
        return any(columns <= list_columns(connection, table) for table, columns in columns_by_table.items())
