"""A value in parts that stay where they were computed: in this process, or on the workers of a cluster."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, starmap
from typing import Any
lazy from multiprocessing.pool import ThreadPool

_POLL_INTERVAL_SECONDS = 0.2

type Handle = Any
"""A value, or what a `Scheduler` returned in its place."""


class Scheduler:
    """Runs functions on handles. This one runs them at once and in this process, so a handle is the value itself."""

    worker_count = 0
    """The number of tasks that a cluster runs at a time. 0 means that there is no cluster."""

    def defer_call(self, function: Callable[..., Any], *arguments: Handle) -> Handle:
        """Return a handle of the result, which a cluster computes again in each task that uses it."""
        return function(*arguments)

    def submit_calls(
        self, function: Callable[..., Any], argument_rows: Sequence[Sequence[Handle]], use_threads: bool
    ) -> list[Handle]:
        """Return a handle of the result for each of `argument_rows`, which is computed once and stored."""
        if not use_threads or len(argument_rows) < 2:
            return list(starmap(function, argument_rows))
        # Polars releases the GIL, so threads gain as much as processes would after their start-up and pickling.
        # Unlike those of `ThreadPoolExecutor`, these are daemon threads, which Ctrl-C does not wait for.
        with ThreadPool(min(len(argument_rows), (os.process_cpu_count() or 1) + 1)) as pool:
            results = pool.starmap_async(function, argument_rows, chunksize=1)
            while not results.ready():
                results.wait(_POLL_INTERVAL_SECONDS)  # With Polars' signal handler, Ctrl-C ends no unlimited wait.
            return results.get()

    def submit_items(self, sequence: Handle, item_count: int) -> Sequence[Handle]:
        """Return a handle of each item of `sequence`, stored apart so that each can move to another worker."""
        return list(sequence)

    def fetch_values(self, handles: Sequence[Handle]) -> Iterator[Any]:
        """Yield the value of each of `handles` in this process."""
        return iter(handles)


LOCAL_SCHEDULER = Scheduler()


class Partitions[T]:
    """Each method calls a function with one partition, followed by the same partition of each of `others`.

    One of `others` that has a single partition goes to every call. A function that consumes a frame, as those of
    `core.frames` do, must be the last to use its partition.
    """

    def __init__(self, handles: Iterable[Handle], scheduler: Scheduler = LOCAL_SCHEDULER) -> None:
        self._handles, self.scheduler = list(handles), scheduler

    def __len__(self) -> int:
        return len(self._handles)

    def __iter__(self) -> Iterator[T]:
        """Yield the partitions, which are sent to this process."""
        return self.scheduler.fetch_values(self._handles)

    def map[R](self, function: Callable[..., R], *others: Partitions[Any]) -> Partitions[R]:
        """Return the results of a cheap `function`, which are not stored on a cluster."""
        return Partitions((self.scheduler.defer_call(function, *row) for row in self._zip(others)), self.scheduler)

    def compute[R](
        self, function: Callable[..., R], *others: Partitions[Any], use_threads: bool = False
    ) -> Partitions[R]:
        """Return the stored results of `function`. `use_threads` runs the calls concurrently if there is no cluster."""
        return Partitions(self.scheduler.submit_calls(function, self._zip(others), use_threads), self.scheduler)

    def collect[R](self, function: Callable[..., R], *others: Partitions[Any]) -> list[R]:
        """Return the results of `function` in this process. They should not grow with the partitions."""
        return list(self.map(function, *others))

    def filter(self, predicate: Callable[[T], object]) -> Partitions[T]:
        """Return the partitions that match `predicate`."""
        return Partitions(compress(self._handles, self.collect(lambda part: bool(predicate(part)))), self.scheduler)

    def reduce[R](self, function: Callable[[list[T]], R]) -> Partitions[R]:
        """Return one partition: `function` of the list of all partitions, which one process then holds."""
        stored: Partitions[T] = self.compute(lambda part: part) if len(self) > 1 else self
        return self._merge_rows([stored._handles], function)

    def shuffle[P, R](
        self, split: Callable[[T], Sequence[P]], merge: Callable[[list[P]], R], partition_count: int
    ) -> Partitions[R]:
        """Return `partition_count` partitions. Number `i` is `merge` of item `i` of each result of `split`."""
        items = [self.scheduler.submit_items(handle, partition_count) for handle in self.map(split)._handles]
        return self._merge_rows(list(zip(*items, strict=True)), merge)

    def _merge_rows[P, R](self, rows: Sequence[Sequence[Handle]], merge: Callable[[list[P]], R]) -> Partitions[R]:
        return Partitions(self.scheduler.submit_calls(lambda *items: merge(list(items)), rows, False), self.scheduler)

    def _zip(self, others: Sequence[Partitions[Any]]) -> list[tuple[Handle, ...]]:
        columns = (other._handles * len(self) if len(other) == 1 else other._handles for other in others)
        return list(zip(self._handles, *columns, strict=True))
