"""Per-call results: a row for each call with its cost, waste and cause, which is also a log."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from operator import attrgetter
from typing import Unpack

import msgspec
import polars as pl
from msgspec import Struct

from cachebill.api.analysis import AnalysisOptions, analyze
from cachebill.api.dataset import Dataset, DatasetOptions, load_dataset
from cachebill.billing.dimensions import list_tag_names
from cachebill.core.call import Detail
from cachebill.core.calls import look_up
from cachebill.core.formatting import format_count
from cachebill.core.money import DECIMAL_PLACES
from cachebill.core.record_ids import replace_surrogates
from cachebill.diagnose.misses import IS_WASTE
from cachebill.diagnose.stored_misses import store_misses
from cachebill.logs.anonymization import remove_end_users
from cachebill.logs.assembly import Log
from cachebill.logs.formats.export_schema import (
    COUNT_COLUMNS,
    DIGEST_PREFIX,
    ENDPOINT_COLUMNS,
    FORMAT_VERSION,
    LABEL_COLUMNS,
    VERSION_COLUMN,
    StoredDetail,
    StoredEndpoint,
    StoredLabels,
    get_tag_column,
)
from cachebill.logs.history import EXPORTED_GAP_REMEDY
from cachebill.logs.reading import Paths

_MAX_DECIMAL_DIGITS = 38


def load_calls(paths: Paths = (), *, model: str | None = None, **options: Unpack[DatasetOptions]) -> pl.DataFrame:
    """Return a row for each call in some logs, with its tags, tokens, `cost`, `waste` and `cause`.

    Money is `Decimal`, and null where it is unknown. The frame, or any subset of its rows, can be passed to every
    function that takes logs. `model` is for calls whose log names none.
    """
    return build_call_rows(load_dataset(paths, **(options | {"default_model": model})))


def build_call_rows(dataset: Dataset) -> pl.DataFrame:
    """Return the selected calls of `dataset` in the columns of `export_schema`."""
    return pl.concat(iter_call_rows(dataset, find_misses(dataset)))


def find_misses(dataset: Dataset) -> pl.DataFrame:
    return analyze(dataset, AnalysisOptions()).misses


def iter_call_rows(dataset: Dataset, misses: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield `build_call_rows` in slices, given the dataset's `misses`."""
    calls = dataset.calls
    is_subset = dataset.predicate is not None or dataset.log.calls_with_context is not None
    stored_misses = store_misses(calls, misses, is_subset=is_subset)
    stored_members = pl.DataFrame(
        [list(stored_misses), [_encode_member("misses", stored) for stored in stored_misses.values()]],
        schema={"call_index": pl.UInt32, "misses": pl.String},
        orient="col",
    )
    counts = {name: pl.col(name) for name in COUNT_COLUMNS} | {"write": pl.col("write_short") + pl.col("write_long")}
    is_waste_known = pl.col("cost").is_not_null() | pl.col("waste").is_not_null()
    columns = (
        (_null_if_zero("time") * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", "UTC")),
        *(calls.map_endpoints(attrgetter(name), pl.String).replace("", None).alias(name) for name in ENDPOINT_COLUMNS),
        *_select_labels(dataset),
        *(pl.when("has_usage").then(count).alias(name) for name, count in counts.items()),
    )
    named_columns = {
        "cost": _to_decimal(pl.col("cost")),
        "without_caching": _to_decimal(pl.col("cost_without_caching")),
        "waste": _to_decimal(pl.when(is_waste_known).then(pl.col("waste").fill_null(0))),
        "cause": pl.col("cause").cast(pl.String),
        "duration": _null_if_zero("duration"),
        "file": pl.col("file").cast(pl.String),
        "line": pl.col("line").cast(pl.Int64),
        "call_id": DIGEST_PREFIX + _null_if_zero("response_id").cast(pl.String),
        "request_digest": DIGEST_PREFIX + _null_if_zero("request_digest").cast(pl.String),
        "details": _encode_details(dataset),
        VERSION_COLUMN: pl.lit(FORMAT_VERSION, pl.Int64),
    }
    for ledger in dataset.ledger.iter_slices():
        rows = ledger.rows.hstack(ledger.get_call_costs().drop("call_index"))
        is_in_slice = pl.col("call_index").is_between(rows["call_index"][0], rows["call_index"][-1])
        for table in (_summarize_misses(misses.filter(is_in_slice)), stored_members.filter(is_in_slice)):
            rows = rows.join(table, "call_index", "left", maintain_order="left")
        yield rows.select(*columns, **named_columns)


def _summarize_misses(misses: pl.DataFrame) -> pl.DataFrame:
    """Return the `waste` of each call, and its most expensive `cause`. A cache miss precedes any other cause."""
    return (
        misses.group_by("call_index", "cause")
        .agg(pl.sum("cost", "token_count"), is_priced=pl.col("cost").count() > 0)
        .sort(IS_WASTE.alias("is_waste"), "cost", "token_count", "cause", descending=[True, True, True, False])
        .group_by("call_index")
        .agg(
            pl.first("cause"),
            waste=pl.when((IS_WASTE & pl.col("is_priced")).any()).then((pl.col("cost") * IS_WASTE).sum()),
        )
    )


def _select_labels(dataset: Dataset) -> Iterator[pl.Expr]:
    calls = replace(dataset.calls, labels=remove_end_users(dataset.calls.labels))
    columns = {name: calls.get_label(name) for name in LABEL_COLUMNS}
    all_tags = [dict(labels.tags) for labels in calls.labels.shared]
    for name in list_tag_names(calls):
        values = (tags.get(name, "") for tags in all_tags)
        columns[get_tag_column(replace_surrogates(name))] = look_up(values, pl.String, calls.get_shared_labels_id())
    return (pl.when(column != "").then(column).alias(name) for name, column in columns.items())


def _encode_details(dataset: Dataset) -> pl.Expr:
    """Return the JSON of `StoredDetails`, which is joined from members that are encoded once for equal records."""

    @cache
    def encode_record(key: str, stored_type: type[Struct], record: object) -> str | None:
        stored = msgspec.convert(record, stored_type, from_attributes=True)
        return None if stored == stored_type() else _encode_member(key, stored)

    @cache
    def encode_gaps(subjects: tuple[str, ...]) -> str | None:
        return _encode_member("gaps", subjects) if subjects else None

    def encode_own_gaps(detail: Detail) -> str | None:
        """Return the JSON of a call's gaps. An exported call keeps those of its logs, until they are complete."""
        return encode_gaps(detail.origin.gaps if detail.origin else log_gaps)

    calls, log_gaps = dataset.calls, tuple(_list_gap_subjects(dataset.log))
    members = [
        calls.map_endpoints(partial(encode_record, "endpoint", StoredEndpoint), pl.String),
        calls.map_shared_labels(partial(encode_record, "labels", StoredLabels), pl.String),
        calls.map_details(partial(encode_record, "call", StoredDetail), pl.String),
        pl.col("misses"),
        pl.when(pl.col("detail_id").is_null())
        .then(pl.lit(encode_gaps(log_gaps), pl.String))
        .otherwise(calls.map_details(encode_own_gaps, pl.String)),
    ]
    return "{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"


def _list_gap_subjects(log: Log) -> Iterator[str]:
    yield from sorted(gap.subject for gap in log.gaps if gap.remedy != EXPORTED_GAP_REMEDY)
    if unread_count := log.skipped - log.failed:
        yield f"{format_count(unread_count, 'row')} that could not be read"


def _encode_member(key: str, value: object) -> str:
    return f'"{key}":{msgspec.json.encode(value).decode()}'


def _null_if_zero(name: str) -> pl.Expr:
    return pl.when(pl.col(name) != 0).then(name)


def _to_decimal(cost: pl.Expr) -> pl.Expr:
    return cost.cast(pl.Decimal(_MAX_DECIMAL_DIGITS, 0)) * Decimal(1).scaleb(-DECIMAL_PLACES)
