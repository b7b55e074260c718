"""The input of every command that reads logs: the rated `calls` table, and the rows that `--where` selects."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, Self, Unpack

from msgspec import Struct
from msgspec.structs import replace
lazy import polars as pl

from cachebill.api.partition import Partitioner
from cachebill.billing.bill import Bill, Period
from cachebill.core.call import AGENTS
from cachebill.core.formatting import format_count
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError
from cachebill.logs.assembly import Log, LogSummary, partition_as_whole
from cachebill.logs.reading import Paths, ReadOptions, open_logs
from cachebill.rates.catalog import Catalog, load_catalog
lazy from cachebill.billing.dimensions import (
    Conditions,
    build_predicate,
    list_candidate_values,
    list_tag_names,
    match_conditions,
    parse_conditions,
    resolve_dimension,
)
lazy from cachebill.billing.ledger import GroupKey, Ledger, merge_line_items
lazy from cachebill.billing.line_items import LineItem
lazy from cachebill.billing.rating import RatedCalls, assign_rates
lazy from cachebill.billing.summary import build_bill
lazy from cachebill.core.frames import collapse_constants

API_EQUIVALENT_NOTICE = "These are API-equivalent figures: on a subscription you pay the plan's price instead."


class DatasetOptions(ReadOptions, total=False):
    rates: str | os.PathLike[str] | None
    """A rate file."""
    where: Conditions


class Dataset(Struct, frozen=True, eq=False, dict=True):
    """The calls of a log, or of one partition of it."""

    log: Log
    calls: RatedCalls
    """Every call, since a replay needs those that `predicate` leaves out."""
    predicate: pl.Expr | None = None
    """Which rows of `calls` the result is about. None means all."""

    @staticmethod
    def from_log(log: Log, catalog: Catalog, where: Conditions = ()) -> Dataset:
        (dataset,) = PartitionedDataset.from_logs(log, Partitions([log]), catalog, where).partitions
        return dataset

    @cached_property
    def ledger(self) -> Ledger:
        """The logged usage of the selected calls."""
        ledger = Ledger(self.calls)
        return ledger if self.predicate is None else ledger.filter(self.predicate)

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The selected rows of `calls`."""
        return self.calls.frame if self.predicate is None else self.calls.frame.filter(self.predicate)

    @cached_property
    def bill(self) -> Bill:
        """The bill of the selected calls, as logged."""
        return PartitionedDataset.from_dataset(self).bill

    def narrow(self, predicate: pl.Expr) -> Dataset:
        """Return the dataset of those selected calls that also match `predicate`."""
        return Dataset(self.log, self.calls, predicate if self.predicate is None else self.predicate & predicate)

    def select_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `frame` whose `call_index` is that of a selected call."""
        if self.predicate is None:
            return frame
        return frame.join(self.rows, on="call_index", how="semi", maintain_order="left")

    def resolve_dimensions(self, names: Iterable[str]) -> dict[str, pl.Expr]:
        """Return the expression over `calls` for each name."""
        return {name: resolve_dimension(self.calls, name, self.log.zone) for name in names}


class Overview(NamedTuple):
    """What a command needs to know of a dataset beside its sums."""

    call_count: int
    has_agent_calls: bool
    selected_count: int
    undated_count: int
    time_range: tuple[float, ...]
    """The times of the first and last selected calls that have one. Empty if there are none."""


@dataclasses.dataclass(frozen=True, eq=False)
class PartitionedDataset:
    """A dataset whose partitions may be on a cluster, and the sums over them, which are in this process."""

    partitions: Partitions[Dataset]
    log: LogSummary
    catalog: Catalog

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        return cls(Partitions([dataset]), dataset.log, dataset.calls.catalog)

    @classmethod
    def from_logs(cls, summary: LogSummary, logs: Partitions[Log], catalog: Catalog, where: Conditions = ()) -> Self:
        dataset = cls(logs.compute(partial(_rate_log, catalog=catalog)), summary, catalog)
        if len(logs) > 1:
            dataset = dataset.add_tag_names(dataset.list_tag_names())
        if not where:
            return dataset
        zone, conditions = summary.zone, parse_conditions(where)
        candidates = dataset.partitions.collect(lambda part: list_candidate_values(part.calls, conditions, zone))
        matches = match_conditions(conditions, candidates)
        dataset = dataset.narrow(lambda part: build_predicate(part.calls, matches, zone))
        if not dataset.overview.selected_count:
            raise CachebillError("no call meets all the conditions of --where")
        return dataset

    @cached_property
    def overview(self) -> Overview:
        call_counts, agent_flags, selected_counts, undated_counts, time_ranges = zip(
            *self.partitions.collect(_build_overview), strict=True
        )
        times = sorted(chain.from_iterable(time_ranges))
        return Overview(
            sum(call_counts), any(agent_flags), sum(selected_counts), sum(undated_counts), (*times[:1], *times[-1:])
        )

    @cached_property
    def bill(self) -> Bill:
        """The bill of the selected calls, as logged."""
        return self.add_log_context(self.compute_bill())

    def narrow(self, get_predicate: Callable[[Dataset], pl.Expr]) -> Self:
        """Return the dataset of those selected calls that also match the predicate for their partition."""
        return self.replace_partitions(self.partitions.map(lambda part: part.narrow(get_predicate(part))))

    def replace_partitions(self, partitions: Partitions[Dataset]) -> Self:
        return dataclasses.replace(self, partitions=partitions)

    def list_tag_names(self) -> set[str]:
        return set().union(*self.partitions.collect(lambda part: list_tag_names(part.calls)))

    def add_tag_names(self, names: set[str]) -> Self:
        """Return the dataset in which each of the tags `names` is a dimension, though it may be empty on every call."""
        return self.replace_partitions(
            self.partitions.map(
                lambda part: replace(part, calls=dataclasses.replace(part.calls, other_tag_names=frozenset(names)))
            )
        )

    def validate_dimensions(self, names: Iterable[str]) -> None:
        """Raise `CachebillError` if one of `names` is unknown, so that a command fails before its slow stages."""
        if names:
            self.partitions.collect(lambda part: len(part.resolve_dimensions(names)))

    def compute_bill(self, ledgers: Partitions[Ledger] | None = None) -> Bill:
        """Return the bill of the selected calls with no context. `ledgers` replace the logged usage."""
        return build_bill(self.itemize_by(lambda _: {}, ledgers).get((), []), self.catalog)

    def itemize_by(
        self, get_keys: Callable[[RatedCalls], Mapping[str, pl.Expr]], ledgers: Partitions[Ledger] | None = None
    ) -> dict[GroupKey, list[LineItem]]:
        """Return the line items of each group, in the order of the keys. `ledgers` replace the logged usage."""
        ledgers = ledgers or self.partitions.map(attrgetter("ledger"))
        return merge_line_items(ledgers.collect(lambda ledger: ledger.itemize_by(get_keys(ledger.calls))))

    def add_log_context(self, bill: Bill) -> Bill:
        """Return `bill` with what reading the logs showed: skipped rows, gaps, notices and the period."""
        log, overview = self.log, self.overview
        gaps = (*_describe_gaps(log), *bill.gaps)
        subscription_notices = (API_EQUIVALENT_NOTICE,) if overview.has_agent_calls else ()
        days = [datetime.fromtimestamp(time, log.zone).date() for time in overview.time_range]
        return replace(
            bill,
            calls=replace(bill.calls, duplicates=log.duplicates, skipped=log.skipped),
            complete=not gaps,
            gaps=gaps,
            period=Period(days[0], days[-1], str(log.zone)) if days else None,
            notices=tuple(dict.fromkeys((*gaps, *log.notices, *subscription_notices, *bill.notices))),
            problems=tuple(log.problems),
            failed_calls=log.failed,
        )


@contextmanager
def open_dataset(
    paths: Paths, partition: Partitioner, *, for_bill: bool = False, **options: Unpack[DatasetOptions]
) -> Iterator[PartitionedDataset]:
    """Yield the calls in `paths`. With `for_bill` they have the loggers' own costs, and no prompts."""
    catalog, where = load_catalog(options.pop("rates", None)), options.pop("where", ())
    read_options: ReadOptions = options
    with open_logs(paths, catalog, for_bill=for_bill, **read_options) as log:
        dataset = PartitionedDataset.from_logs(log.summary, log.build_logs(partition), catalog, where)
        del log  # Otherwise a cluster keeps the tables of both stages.
        yield dataset


def load_dataset(paths: Paths, *, for_bill: bool = False, **options: Unpack[DatasetOptions]) -> Dataset:
    """Return the calls of `open_dataset` in one table, in this process."""
    with open_dataset(paths, partition_as_whole, for_bill=for_bill, **options) as partitioned:
        (dataset,) = partitioned.partitions
        return dataset


def _rate_log(log: Log, catalog: Catalog) -> Dataset:
    calls = assign_rates(log.calls, catalog)
    labels = dataclasses.replace(calls.labels, frame=collapse_constants(calls.labels.frame))
    calls = dataclasses.replace(calls, frame=collapse_constants(calls.frame), labels=labels)
    return Dataset(replace(log, calls=calls), calls)  # One table, so that it is pickled once.


def _build_overview(dataset: Dataset) -> Overview:
    all_times = dataset.rows["time"]
    times = all_times.filter(all_times > 0)
    return Overview(
        call_count=len(dataset.calls),
        has_agent_calls=any(labels.client in AGENTS for labels in dataset.calls.labels.shared),
        selected_count=len(all_times),
        undated_count=len(all_times) - len(times),
        time_range=(times[0], times[-1]) if len(times) else (),
    )


def _describe_gaps(log: LogSummary) -> Iterator[str]:
    for gap, (file, line) in sorted(log.gaps.items()):
        location = f" ({file}:{line})" if line else f" ({file})" if file else ""
        yield f"The total is incomplete because of {gap.subject}{location}. {gap.remedy}".rstrip()
    if unread_count := log.skipped - log.failed:
        yield f"The total leaves out {format_count(unread_count, 'row')} that could not be read."
