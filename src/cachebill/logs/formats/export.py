"""The rows that `cachebill export` writes and `cachebill.load_calls` returns, read by columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
from msgspec import convert
from msgspec.structs import asdict, replace
lazy import polars as pl
lazy import polars.selectors as cs

from cachebill.core.call import Call, Detail, Endpoint, ExportOrigin, Labels
from cachebill.core.call_buffer import CallBuffer, intern_records
from cachebill.core.problems import BadRowError, CachebillError
from cachebill.core.usage import Usage
from cachebill.logs.formats.export_schema import (
    COLUMNS,
    COUNT_COLUMNS,
    CSV_ESCAPES,
    CSV_FORMULA,
    DIGEST_PREFIX,
    ENDPOINT_COLUMNS,
    FORMAT_VERSION,
    LABEL_COLUMNS,
    RESULT_COLUMNS,
    TAG_PREFIX,
    VERSION_COLUMN,
    StoredDetails,
    StoredEndpoint,
    StoredLabels,
)
from cachebill.logs.reader import FileReader, ParseContext
from cachebill.logs.records.cells import ERROR_COLUMN, TOTALS_LABEL, TOTALS_NOTICE
from cachebill.providers.usage.counts import MAX_TOKENS
from cachebill.providers.usage.spellings import normalize_field_name
lazy from cachebill.core.calls import CallTable, append_batch, build_batch, look_up
lazy from cachebill.core.record_ids import number_distinct_values
lazy from cachebill.logs.tables.cleaning import LINE
lazy from cachebill.logs.tables.column_parsers import divide_exactly, parse_formatted_counts, parse_times, to_text

_BATCH_ROW_COUNT = 50_000
_DISTINCTIVE_NAMES = frozenset(
    convert_case(name)
    for name in (VERSION_COLUMN, VERSION_COLUMN.replace("_", " "))
    for convert_case in (str.lower, str.upper, str.title, str.capitalize)
)
_CELLS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_DETAILS_DECODER = msgspec.json.Decoder(StoredDetails)


class ExportReader(FileReader):
    is_splittable = False
    avoids_forked_workers = True

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._batches: list[CallTable] = []
        self._json_rows: list[bytes] = []
        self._json_lines: list[int] = []
        self._json_cells: dict[str, msgspec.Raw] = {}
        """The latest cell under each key."""

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        """Return whether `row` is from an export, even with renamed columns. As a table, it would lose its fees."""
        return not _DISTINCTIVE_NAMES.isdisjoint(row)

    @staticmethod
    def matches_file(path: str, header: bytes) -> bool:
        """Return whether the file is an export as written, which needs none of the repairs that other tables get."""
        return header.startswith(b"time,model,") and header.partition(b"\n")[0].endswith(VERSION_COLUMN.encode())

    def read_file(self, path: str) -> Iterable[Call]:
        rows = pl.scan_csv(path, infer_schema=False, encoding="utf8-lossy", glob=False)
        is_filler = pl.all_horizontal(pl.exclude("time").is_null()) & pl.col("time").fill_null("").str.contains(
            r"^\s*$"
        )
        is_filler |= pl.col("time").eq_missing("time")
        rows = rows.with_columns(pl.when(~is_filler).then(pl.row_index() + 2).alias(LINE)).drop_nulls(LINE)
        with _convert_polars_errors():
            for frame in rows.collect_batches(chunk_size=_BATCH_ROW_COUNT):
                self._read_batch(frame)
        return ()

    def read_frame(self, frame: pl.DataFrame) -> Iterable[pl.DataFrame]:
        with _convert_polars_errors():
            self._read_batch(self._skip_rows(_undo_formatting(frame), ERROR_COLUMN))
        return ()

    def add_tables(self, buffer: CallBuffer) -> None:
        buffer.chunks += self._batches
        self._batches = []

    def read(self, row: bytes) -> Iterable[Call]:
        cells = _CELLS_DECODER.decode(row)  # A truncated or foreign row would fail its whole batch.
        if VERSION_COLUMN not in cells:
            raise BadRowError(f"expected a row of an export, which has the key {VERSION_COLUMN}")
        self._json_cells |= cells
        self._json_rows.append(row.replace(b"\n", b" "))
        self._json_lines.append(self.context.line)
        return self.flush_calls() if len(self._json_lines) == _BATCH_ROW_COUNT else ()

    def flush_calls(self) -> Iterable[Call]:
        rows, lines, self._json_rows, self._json_lines = self._json_rows, self._json_lines, [], []
        if not rows:
            return ()
        try:
            with _convert_polars_errors():
                frame = pl.read_ndjson(b"\n".join(rows), schema=dict.fromkeys(self._json_cells, pl.String))
                if not bytes(self._json_cells[VERSION_COLUMN]).startswith(b'"'):  # Otherwise they came from a CSV file.
                    frame = frame.cast({VERSION_COLUMN: pl.Float64}, strict=False)
                self._read_batch(frame.with_columns(pl.Series(LINE, lines)))
        except CachebillError as error:
            self.context.omit_file(f"cannot be read: {error}", lines[0])
        return ()

    def _skip_rows(self, rows: pl.DataFrame, error_column: str) -> pl.DataFrame:
        """Return the rows that have no error, after reporting the others."""
        for line, error in rows.select(LINE, error_column).drop_nulls().iter_rows():
            self.context.skip_row(error, line)
        return rows.filter(pl.col(error_column).is_null()).drop(error_column)

    def _drop_totals_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        if frame.schema["time"] != pl.String or not (is_total := frame["time"].str.contains(TOTALS_LABEL)).any():
            return frame
        self.context.notices.add(TOTALS_NOTICE)
        return frame.filter(~is_total.fill_null(False))

    def _read_batch(self, frame: pl.DataFrame) -> None:
        _validate_columns(frame)
        is_csv = frame.schema[VERSION_COLUMN] == pl.String
        tag_columns = [name for name, dtype in frame.schema.items() if dtype == pl.String and _is_tag_column(name)]
        rows = _parse_cells(self._drop_totals_rows(frame), tag_columns)
        details_ids, first_indexes = number_distinct_values(rows["details"].hash())
        decoded = list(map(_decode_details, rows["details"][first_indexes].to_list()))
        details = [StoredDetails() if isinstance(value, str) else value for value in decoded]
        errors = look_up(
            (value if isinstance(value, str) else None for value in decoded), pl.String, pl.lit(details_ids)
        )
        rows = self._skip_rows(rows.with_columns(detail_id=details_ids, error=pl.coalesce("error", errors)), "error")
        if rows.is_empty():
            return

        def unescape(text: pl.Expr) -> pl.Expr:
            return _unescape_csv(text) if is_csv else text

        def encode_records[T](build: Callable[..., T], member: str, *names: str) -> tuple[pl.Series, list[T]]:
            """Return an id for each row, and by id, `build` of its details' `member` and its cells in `names`."""
            member_ids, members = intern_records([getattr(stored, member) for stored in details])
            keys = rows.select(look_up(member_ids, pl.UInt32, pl.col("detail_id")).alias("member_id"), *names)
            ids, first_indexes = number_distinct_values(keys.hash_rows())
            cells = keys[first_indexes].with_columns(unescape(pl.col(names)))
            return ids, [build(members[member_id], *others) for member_id, *others in cells.iter_rows()]

        build_labels = partial(_build_shared_labels, [name.removeprefix(TAG_PREFIX) for name in tag_columns])
        endpoint_ids, endpoints = encode_records(_build_endpoint, "endpoint", *ENDPOINT_COLUMNS)
        tag_aliases = map("tag_{}".format, range(len(tag_columns)))
        shared_ids, labels = encode_records(build_labels, "labels", *LABEL_COLUMNS[1:], *tag_aliases)
        file_ids, files = encode_records(lambda _, file: file or self.context.file, "gaps", "file")
        call_details = [_build_detail(self.context.file, stored) for stored in details]
        rows = rows.with_columns(
            unescape(pl.col("session")),
            user=pl.lit(""),
            response_id="call_id",
            endpoint_id=endpoint_ids,
            shared_id=shared_ids,
            file=look_up(files, pl.Categorical, pl.lit(file_ids)),
        )
        if any(detail.gross for detail in call_details):
            rows, call_details = _restore_gross_usage(rows, call_details)
        append_batch(self._batches, build_batch(rows, endpoints, labels, call_details))


def _restore_gross_usage(rows: pl.DataFrame, details: list[Detail]) -> tuple[pl.DataFrame, list[Detail]]:
    """Return the rows of usage exports whole. Their overlap with other logs is subtracted once all have been read."""
    usages = [detail.gross and detail.gross.usage for detail in details]
    rows = rows.with_columns(
        look_up((usage and getattr(usage, name) for usage in usages), pl.Int64, pl.col("detail_id"))
        .fill_null(pl.col(name))
        .alias(name)
        for name in Usage.__struct_fields__
    )
    return rows, [
        replace(detail, units=detail.gross.units, gross=None) if detail.gross else detail for detail in details
    ]


@contextmanager
def _convert_polars_errors() -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise CachebillError(f"the export is damaged ({str(error).splitlines()[0]})") from None


def _undo_formatting(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with the names of `COLUMNS` as they were written, and without a space after each separator."""
    missing_names = {normalize_field_name(name): name for name in COLUMNS if name not in frame.columns}
    names = {name: missing_names.pop(normalize_field_name(name), name) for name in frame.columns if name != LINE}
    frame = frame.rename(names)
    if frame.schema.get(VERSION_COLUMN) == pl.String and frame[VERSION_COLUMN].str.starts_with(" ").all():
        return frame.with_columns(cs.string().str.strip_prefix(" "))
    return frame


def _is_tag_column(name: str) -> bool:
    return name not in (*COLUMNS, LINE)


def _validate_columns(rows: pl.DataFrame) -> None:
    if missing := [name for name in COLUMNS if name not in (*rows.columns, *RESULT_COLUMNS)]:
        raise CachebillError(
            f"the export lacks the columns {', '.join(missing)}; keep their names, and filter only its rows"
        )
    version = rows[VERSION_COLUMN].cast(pl.Float64, strict=False).min()
    if isinstance(version, float) and version > FORMAT_VERSION:
        raise CachebillError(
            f"the export has format version {version:g}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade cachebill"
        )


def _parse_cells(rows: pl.DataFrame, tag_columns: Sequence[str]) -> pl.DataFrame:
    """Return the fields of `Call` by column, `tag_0` and so on, and an `error` for each row that cannot be used."""
    values = {name: parse_formatted_counts(rows[name]) for name in (*COUNT_COLUMNS, VERSION_COLUMN, "line")}
    values[VERSION_COLUMN] = values[VERSION_COLUMN].set(values[VERSION_COLUMN] > FORMAT_VERSION, None)
    values["line"] = values["line"].cast(pl.UInt32, strict=False)
    values["time"] = times = parse_times(rows["time"])
    if times.null_count() > rows["time"].null_count():  # A trace's times count from 1970, which no other table's may.
        early_times = to_text(rows["time"]).str.to_datetime("%+", time_unit="us", time_zone="UTC", strict=False)
        values["time"] = times.fill_null(divide_exactly(early_times.dt.epoch("us").clip(0), 1e6))
    duration = to_text(rows["duration"]).str.strip_chars().str.replace(",", ".").cast(pl.Float64, strict=False)
    values["duration"] = duration.set(~duration.is_between(0, MAX_TOKENS), None)
    for name in ("call_id", "request_digest"):
        values[name] = (
            to_text(rows[name]).str.strip_chars().str.strip_prefix(DIGEST_PREFIX).cast(pl.UInt64, strict=False)
        )

    def has_cell(name: str) -> pl.Series:
        if rows.schema[name] != pl.String or not values[name].has_nulls():
            return rows[name].is_not_null()
        return to_text(rows[name]).str.strip_chars() != ""

    has_usage = pl.any_horizontal(map(has_cell, COUNT_COLUMNS))
    is_required = dict.fromkeys(COUNT_COLUMNS, has_usage) | {VERSION_COLUMN: pl.lit(True)}
    errors = [
        pl.when(pl.col(name).is_null(), is_required[name] if name in is_required else has_cell(name)).then(
            pl.lit(f"the {name} cell is not as `cachebill export` wrote it")
        )
        for name in values
        if values[name].has_nulls()
    ]
    errors.append(pl.when(pl.col("write_long") > pl.col("write")).then(pl.lit("write_long exceeds write")))
    text_columns = {name: name for name in (*ENDPOINT_COLUMNS, *LABEL_COLUMNS, "file", "details")}
    text_columns |= {f"tag_{index}": name for index, name in enumerate(tag_columns)}
    return (
        pl.DataFrame(values)
        .select(pl.all().fill_null(0), has_usage=has_usage, error=pl.coalesce(errors))
        .with_columns(
            rows[LINE],
            *(to_text(rows.get_column(name)).alias(alias) for alias, name in text_columns.items()),
            write_short=pl.col("write") - pl.col("write_long"),
        )
    )


def _unescape_csv(text: pl.Expr) -> pl.Expr:
    return text.str.replace(f"^'({CSV_FORMULA})", "$1").str.replace_many(list(CSV_ESCAPES.values()), list(CSV_ESCAPES))


def _decode_details(text: str) -> StoredDetails | str:
    """Return the content of a `details` cell, or an error message."""
    try:
        return _DETAILS_DECODER.decode(text or "{}")
    except msgspec.DecodeError as error:
        return f"the details cell is altered, or is from a newer release: {error}"


def _build_endpoint(stored: StoredEndpoint, model: str, provider: str, tier: str) -> Endpoint:
    return Endpoint(model, provider, tier=tier, **asdict(stored))


def _build_shared_labels(tag_names: Sequence[str], stored: StoredLabels, *cells: str) -> Labels:
    """Return the labels other than the session, which many sessions share."""
    label_names = LABEL_COLUMNS[1:]
    tags = sorted(tag for tag in zip(tag_names, cells[len(label_names) :], strict=True) if tag[1])
    fields: dict[str, Any] = dict(zip(label_names, cells, strict=False)) | asdict(stored)
    return Labels(**fields, tags=tuple(tags))


def _build_detail(export_file: str, details: StoredDetails) -> Detail:
    detail = convert(details.call, Detail, from_attributes=True) if details.call else Detail()
    misses = None if details.misses is None else msgspec.json.encode(details.misses)
    return replace(detail, origin=ExportOrigin(export_file, details.gaps, misses))
