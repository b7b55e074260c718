"""The calls that `check --since` needs: those of the period, and earlier ones as context and as a baseline."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import polars as pl
from msgspec.structs import replace

from cachebill.api.check_config import CheckConfig
from cachebill.api.dataset import Dataset, DatasetOptions, PartitionedDataset, open_dataset
from cachebill.api.partition import Partitioner
from cachebill.logs.assembly import CONTEXT_SECONDS, Log
from cachebill.logs.reading import Paths
from cachebill.logs.times import parse_period, parse_zone
from cachebill.rates.peak_hours import DAY_SECONDS

MAX_IDLE_SECONDS = 7 * DAY_SECONDS
"""An alert passes on a period with no call, unless the logs have had none for this long before it."""
_TIME = pl.col("time")


class Periods(NamedTuple):
    current: PartitionedDataset | None
    """None if the period has no call."""
    earlier: PartitionedDataset
    baseline: PartitionedDataset


@contextmanager
def open_periods(
    paths: Paths, partition: Partitioner, config: CheckConfig, options: DatasetOptions
) -> Iterator[Periods]:
    """Yield the calls from `options["since"]` on, all those that were read before it, and those of the baseline."""
    start_time, _ = parse_period(options["since"], options.get("until"), parse_zone(options.get("timezone")))
    first_time = max(start_time - max(config.baseline_seconds, MAX_IDLE_SECONDS), 1)
    with open_dataset(paths, partition, **(options | {"since": datetime.fromtimestamp(first_time, UTC)})) as dataset:
        earlier = dataset.narrow(lambda _: start_time > _TIME)
        baseline, current = earlier.narrow(lambda _: start_time - config.baseline_seconds <= _TIME), None
        if dataset.overview.time_range[-1] >= start_time:
            logs = dataset.partitions.map(partial(_select_recent_calls, start_time=start_time - CONTEXT_SECONDS))
            logs = logs.filter(lambda log: log.calls)
            recent = PartitionedDataset.from_logs(dataset.log, logs, dataset.catalog, options.get("where", ()))
            current = recent.narrow(lambda _: start_time <= _TIME)
        yield Periods(current, earlier, baseline)


def _select_recent_calls(dataset: Dataset, start_time: float) -> Log:
    calls = dataset.calls.select_calls(dataset.calls.frame.filter(start_time <= _TIME)["call_index"])
    return replace(dataset.log, calls=calls, calls_with_context=None)
