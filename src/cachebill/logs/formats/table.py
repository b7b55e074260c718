"""Any table or JSON records whose columns are known, or that `--map` names."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace
lazy import polars as pl

from cachebill.core.call import Call
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.problems import CachebillError
from cachebill.logs.exchanges import is_ignored
from cachebill.logs.labels import Fields
from cachebill.logs.reader import ParseContext
from cachebill.logs.records.cells import PLACEHOLDER_IDS, TOTALS_LABEL, TOTALS_NOTICE, to_text
from cachebill.logs.records.columns import NAMES, ColumnAliases, Layout
from cachebill.logs.records.conventions import TokenConventionDetector
from cachebill.logs.records.fields import BATCH_ID_PREFIXES
from cachebill.logs.records.nesting import Record, flatten_record
from cachebill.logs.records.reader import NO_CACHE_COUNTS_NOTICE, RecordReader
from cachebill.logs.records.sums import HOUR_SECONDS, SummaryDetector, has_peak_hours, keep_date, measure_period
from cachebill.logs.records.unmapped import UnmappedColumns
from cachebill.providers.events import USAGE_KEYS
from cachebill.providers.usage.counts import Counts
from cachebill.providers.usage.spellings import COUNTS, get_count_field, normalize_field_name
lazy from cachebill.logs.detection import describe_columns
lazy from cachebill.logs.tables.vectorized import VectorizedReader

_DEFAULT_ALIASES = ColumnAliases({})
_EXCHANGE_KEYS = ("request", "response", *USAGE_KEYS)
_INPUT_SUBSET_NAME = re.compile("details|cachedcontent")
_BOOLEANS = ("yes", "no", "y", "n", "t", "f", "true", "false", "1", "0", "1.0", "0.0")
_TOTALS_LABEL = re.compile(TOTALS_LABEL)
_AGGREGATE_LABEL = re.compile(r"(?i)(all|overall|average|avg|mean|median|min|max)\b")
RESPONSE_ID_PREFIXES = ("msg_", "chatcmpl-", "resp_", "gen-")
ROW_NUMBER = re.compile(r"(?i)(?:(?:row|line|record|item|no\.?|#)[-_ ]?)?\d[\d.,]*(?:e\+\d+)?")
_PHRASE = re.compile(r"[A-Za-z]{1,14}(?:[-_][A-Za-z]{1,14})+")
MIN_UNIQUE_ID_LENGTH = 20
_DAILY_NOTICE = "Rows with a date but no time or id are read as sums: they show no miss and take no long-context rate."


class TableReader(RecordReader):
    client = "table"
    is_splittable = False

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self.aliases = ColumnAliases({}, _resolve_column_map(context.settings.columns))
        self.conventions = TokenConventionDetector(context, usual=None)
        self.summaries = SummaryDetector(context)
        self.unmapped_columns = UnmappedColumns(context)
        self._reads_within_input: dict[Layout, bool] = {}
        """For each set of columns seen, whether its names show that cache reads are part of the input count."""
        self._first_record: Record = {}
        self.labeled_input_tokens = 0
        self._dated_row_count = 0
        self._vectorized_reader: VectorizedReader | None = None

    @classmethod
    def matches_format(cls, row: Record) -> bool:
        if any(isinstance(row.get(name), dict) for name in _EXCHANGE_KEYS):
            return False
        records = cls.list_records(row)
        return _has_input_count(records[0], _DEFAULT_ALIASES) if records else row.get("data") == []

    def read_record(self, record: Record) -> Iterable[Call]:
        record = self.drop_ignored(flatten_record(record))
        layout = self.aliases.get_layout(record)
        if layout not in self._reads_within_input:
            self._register_layout(record, layout)
        fields, counts = self.read_fields(record, layout)
        if self._is_totals_row(fields, counts):
            self.context.notices.add(TOTALS_NOTICE)
            return ()
        for name in self.unmapped_columns.list_unsampled(layout):
            self.unmapped_columns.add_cell(name, self.context.line, record[name])
        if self._reads_within_input[layout] and counts.uncached is None and (counts.input or -1) >= counts.cached:
            counts.uncached = (counts.input or 0) - counts.cached
        return self.summaries.add_calls(self.conventions.add_call(self.build_row_call(fields, counts), counts))

    def flush_calls(self) -> Iterable[Call]:
        names = {normalize_field_name(name) for layout in self._reads_within_input for name in layout.names}
        for column in _resolve_column_map(self.context.settings.columns).values() if names else ():
            if normalize_field_name(column) not in names:
                self.context.report_problem(
                    f"--map names {column!r}, which is not among {describe_columns(self._first_record)}", 0
                )
        self.unmapped_columns.report_gaps()
        return [*self.summaries.add_calls(self.conventions.flush_calls()), *self.summaries.flush_calls()]

    def read_frame(self, frame: pl.DataFrame) -> Iterable[pl.DataFrame]:
        self._vectorized_reader = self._vectorized_reader or VectorizedReader(self)
        return self._vectorized_reader.read_frame(frame)

    def add_tables(self, buffer: CallBuffer) -> None:
        if self._vectorized_reader:
            self._vectorized_reader.add_tables(buffer)

    def is_settled(self, layout: Layout) -> bool:
        """Return whether rows with these columns have been read, and have shown that the table is not a summary."""
        return layout in self._reads_within_input and self.summaries.is_summary is False

    def create_probe(self) -> TableReader:
        """Return a reader that has what this one has inferred, and that reports to a new context."""
        probe = TableReader(ParseContext(self.context.settings))
        probe.conventions, probe.summaries.is_summary = self.conventions.create_probe(probe.context), False
        return probe

    def drop_ignored(self, record: Record) -> Record:
        """Return `record` without the columns that `--map ignore=` names."""
        if "ignore" not in self.context.settings.columns:
            return record
        return {name: value for name, value in record.items() if not is_ignored(self.context, name)}

    def build_row_call(self, fields: Fields, counts: Counts) -> Call:
        """Return the call for a row, without its usage."""
        settings = self.context.settings
        if (
            "batch" in fields
            and fields["batch"].lower() not in _BOOLEANS
            and not fields["batch"].startswith(BATCH_ID_PREFIXES)
        ):
            self.context.report_problem(
                "expected yes or no in the batch column; if it numbers batches, pass --map ignore=batch"
            )
        if settings.default_model and counts.has_input:
            fields.setdefault("model", settings.default_model)
        period_seconds, has_id = measure_period(fields), not _is_placeholder_id(fields.get("id", ""))
        if "requests" in fields:
            is_sum = fields["requests"] not in ("1", "1.0")
        elif "end" in fields:  # An inclusive end, such as 23:59:59, is up to a second short of the hour.
            is_sum = period_seconds > 1 and -period_seconds % HOUR_SECONDS <= 1
        elif is_sum := bool(period_seconds) and not has_id:
            self.context.notices.add(_DAILY_NOTICE)
        if has_id and not is_sum and self.summaries.is_summary is None:
            self.summaries.is_summary = False
        fields["id"] = qualify_id(fields.get("id", ""), fields.get("time") or fields.get("date", ""))
        call = self.build_call(fields, counts, summed=is_sum)
        if period_seconds and not is_sum and "end" not in fields and has_peak_hours(call, settings.catalog):
            call.endpoint = replace(call.endpoint, summed="unknown")  # A date does not show the hour's rate.
        keep_date(call, period_seconds, settings.zone)
        return call

    def _register_layout(self, record: Record, layout: Layout) -> None:
        if not self._reads_within_input:
            line, self.context.line = self.context.line, 0  # A missing column is an error of the whole file.
            self._check_required_columns(record, layout)
            self.context.line = line
            self._first_record = record
        read_names = (normalize_field_name(column.name) for column in layout.count_columns if column.field == "read")
        is_subset = any(map(_INPUT_SUBSET_NAME.search, read_names))
        self._reads_within_input[layout] = is_subset and self.context.settings.input_includes_cache is None

    def _check_required_columns(self, record: Record, layout: Layout) -> None:
        fields = {field for field, *_ in (*layout.text_columns, *layout.count_columns)}
        if "model" not in fields and not self.context.settings.default_model:
            remedy = "pass --map model=COLUMN or --model NAME"
            raise CachebillError(f"no column names the model; {remedy}. Found {describe_columns(record)}")
        if fields.isdisjoint(("input", "uncached")):
            raise CachebillError(
                f"no column has input tokens; pass --map input=COLUMN. Found {describe_columns(record)}"
            )
        if fields.isdisjoint(("read", "write", "write_short", "write_long")):
            self.context.notices.add(NO_CACHE_COUNTS_NOTICE)

    def _is_totals_row(self, fields: Fields, counts: Counts) -> bool:
        """Return whether the row is labeled as a total, or sums the input of the rows above it and has no time."""
        model, time = fields.get("model", ""), fields.get("time") or fields.get("date", "")
        input_tokens = counts.input or counts.uncached or 0
        if _TOTALS_LABEL.match(model) or _TOTALS_LABEL.match(time) or _AGGREGATE_LABEL.match(time):
            return True
        if any(map(str.isdigit, time)):
            self._dated_row_count += 1
        elif 0 < input_tokens == self.labeled_input_tokens and (not model or self._dated_row_count > 1):
            return True
        elif not (model or time):
            return False
        self.labeled_input_tokens += input_tokens
        return False


def qualify_id(row_id: str, time: str) -> str:
    """Return the key under which a row may be merged with its duplicates, or an empty string if there is none.

    A short id may be a counter that another file starts again, so it identifies a call only together with `time`.
    """
    if row_id.startswith(RESPONSE_ID_PREFIXES):
        return row_id
    if _is_placeholder_id(row_id):
        return ""
    if len(row_id) >= MIN_UNIQUE_ID_LENGTH and not _PHRASE.fullmatch(row_id) and " " not in row_id:
        return row_id
    return f"{row_id}@{time}" if time and any(map(str.isdigit, row_id)) else ""


def is_mapped(row: Record, columns: Mapping[str, str]) -> bool:
    """Return whether `row` is from the table that `--map` describes, among other logs."""
    column_map = _resolve_column_map(columns)
    aliases, mapped_names = ColumnAliases({}, column_map), set(map(normalize_field_name, column_map.values()))
    return bool(column_map) and any(
        _has_input_count(record, aliases) and mapped_names <= set(map(normalize_field_name, flatten_record(record)))
        for record in TableReader.list_records(row)[:1]
    )


def _is_placeholder_id(row_id: str) -> bool:
    return row_id.lower() in PLACEHOLDER_IDS or bool(ROW_NUMBER.fullmatch(row_id))


def _has_input_count(record: Record, aliases: ColumnAliases) -> bool:
    record = flatten_record(record)
    return any(
        field in ("input", "uncached") and (is_certain or to_text(record[name]).isdigit())
        for field, name, is_certain in aliases.get_layout(record).count_columns
    )


def _resolve_column_map(columns: Mapping[str, str]) -> dict[str, str]:
    """Return the column of each field. `--map` takes a field's own name, or any column name that is known for it."""
    fields_by_alias = {
        normalize_field_name(alias): field for field, names in NAMES.items() for alias in (*names.split(), field)
    }
    column_map = {}
    for name, column in columns.items():
        is_field = name in COUNTS or name in NAMES or name.startswith("tag.")
        if not (
            field := name if is_field else get_count_field(name) or fields_by_alias.get(normalize_field_name(name))
        ):
            known_fields = ", ".join(field for field in (*NAMES, *COUNTS) if not field.startswith("tag."))
            raise CachebillError(f"--map takes {known_fields} or tag.NAME before the =, but found {name!r}")
        column_map[field] = column
    column_map.pop("ignore", None)
    return column_map
