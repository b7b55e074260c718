"""The `Scheduler` of a Dask cluster.

Every value is the result of a task and none is scattered, so Dask computes again whatever a dead worker held. Values
are stored pickled, with their frames compressed: Dask then knows their size, and each task gets a copy of its
arguments, which it may consume.
"""

import io
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import getitem
from threading import Event
from types import LazyImportType
from typing import Any
from uuid import uuid4

lazy import polars as pl
lazy from cloudpickle import Pickler  # type: ignore[import-untyped]
lazy from distributed import CancelledError, Client, Future, KilledWorker
lazy from distributed.client import ClosedClientError

from cachebill.core.partitions import LOCAL_SCHEDULER, Handle, Scheduler
from cachebill.core.problems import CachebillError
lazy from cachebill.core.frames import collapse_constants

_CONNECT_TIMEOUT_SECONDS = 30
_WORKER_TIMEOUT_SECONDS = 120
"""How long the cluster may have no worker, which it may be starting or replacing."""
_POLL_INTERVAL_SECONDS = 2
_UNMOVABLE_KEY_PREFIX = "split-shuffle"
"""Dask does not move a task with this prefix to an idle worker, which would copy its whole input."""


@contextmanager
def connect_scheduler(address: str | None) -> Iterator[Scheduler]:
    """Yield the scheduler of the cluster at `address`, or the local one. Its handles are valid until the exit."""
    if not address:
        yield LOCAL_SCHEDULER
        return
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except ImportError:
        raise CachebillError("--cluster needs Dask: install cachebill with its `cluster` extra.") from None
    except (OSError, ValueError) as error:
        raise CachebillError(f"the Dask cluster at {address} cannot be used: {error}") from None
    try:
        with client:
            yield _DaskScheduler(client, address)
    except KilledWorker:
        raise CachebillError("one task killed several workers, possibly by running out of memory") from None
    except CancelledError, ClosedClientError:
        raise CachebillError(f"the Dask scheduler at {address} stopped before the work was done") from None


class _DeferredCall:
    """Unpickling this calls `function`, once however often a task refers to it, and gives the result."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Handle]) -> None:
        self._function, self._arguments = function, tuple(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


class _DaskScheduler(Scheduler):
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._wait_for_worker()
        self.worker_count = max(1, sum(client.nthreads().values()))

    def defer_call(self, function: Callable[..., Any], *arguments: Handle) -> Handle:
        return _DeferredCall(function, arguments)

    def submit_calls(
        self, function: Callable[..., Any], argument_rows: Sequence[Sequence[Handle]], use_threads: bool
    ) -> list[Handle]:
        return [self._submit_task(_compute_value, _DeferredCall(function, row)) for row in argument_rows]

    def submit_items(self, sequence: Handle, item_count: int) -> Sequence[Handle]:
        items, prefix = self._submit_task(_compute_items, sequence), f"{_UNMOVABLE_KEY_PREFIX}-{uuid4().hex}"
        return [self._client.submit(getitem, items, index, key=(prefix, index)) for index in range(item_count)]

    def fetch_values(self, handles: Sequence[Handle]) -> Iterator[Any]:
        for future in [self._submit_task(_compute_value, handle) for handle in handles]:
            self._wait_for_task(future)
            yield pickle.loads(future.result())

    def _wait_for_task(self, future: Any) -> None:
        """Dask's own timeout raises an exception, whose traceback keeps the callers' futures in a reference cycle."""
        is_done = Event()
        future.add_done_callback(lambda _: is_done.set())
        while not (future.done() or is_done.wait(_POLL_INTERVAL_SECONDS)):
            self._wait_for_worker()  # Dask alone would wait forever.

    def _wait_for_worker(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except OSError as error:
            raise CachebillError(f"the Dask cluster at {self._address} cannot be used: {error}") from None

    def _submit_task(self, run_task: Callable[..., Any], handle: Handle) -> Any:
        """Return the future of a task whose dependencies are the futures in `handle`."""

        # A class is in a reference cycle. Were the futures in its closure, the workers would keep every value.
        class TaskPickler(Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                indexes: dict[Any, int] = self.dependency_indexes
                return indexes.setdefault(value, len(indexes)) if isinstance(value, Future) else None

            def reducer_override(self, value: object) -> Any:
                if isinstance(value, LazyImportType):  # A global of a lambda.
                    return getitem, ([value.resolve()], 0)
                return super().reducer_override(value)

        pickler = TaskPickler(task := io.BytesIO())
        pickler.dependency_indexes = {}
        pickler.dump(handle)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # Dask recommends scattering.
            return self._client.submit(run_task, task.getvalue(), *pickler.dependency_indexes, pure=False)


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, pl.DataFrame):
            return _load_frame, (value.write_ipc_stream(None, compression="zstd").getvalue(),)
        return NotImplemented


def _dump_value(value: object) -> bytes:
    _ValuePickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _load_frame(content: bytes) -> pl.DataFrame:
    return collapse_constants(pl.read_ipc_stream(content))


def _evaluate_task(task: bytes, dependencies: Sequence[bytes]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(task))
    unpickler.persistent_load = cache(lambda index: pickle.loads(dependencies[index]))  # type: ignore[method-assign]
    return unpickler.load()


def _compute_value(task: bytes, *dependencies: bytes) -> bytes:
    return _dump_value(_evaluate_task(task, dependencies))


def _compute_items(task: bytes, *dependencies: bytes) -> list[bytes]:
    return list(map(_dump_value, _evaluate_task(task, dependencies)))
