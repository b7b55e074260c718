"""Running a function over items in worker processes."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import length_hint
from types import ModuleType
from typing import Any, TypeVar
lazy import multiprocessing
lazy from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

from cachebill.core.problems import CachebillError

T = TypeVar("T")

TASKS_PER_WORKER = 4
"""Bounds the tasks in progress, so that results cannot accumulate behind a slow one."""
_MAX_WORKERS = 8

_worker_job: tuple[Callable[[Any], Any], Sequence[Any]]
"""In a worker: the function, and the items that it inherited by forking."""


def map_in_processes[T, R](
    function: Callable[[T], R], items: Iterable[T], on_start: Callable[[], object] | None = None
) -> Iterator[R]:
    """Yield the result for each of `items`, in order, using the cores of this machine.

    `on_start` is called in this process while any workers run, which makes forking for even one item worthwhile.
    An iterator is consumed as workers become free.
    """
    inherited_items = items if isinstance(items, Sequence) and can_fork() else ()
    core_count, is_forking = os.process_cpu_count() or 1, bool(inherited_items)
    worker_count = min(core_count, length_hint(items, core_count), _MAX_WORKERS)
    is_parallel = worker_count > 1 or (worker_count and core_count > 1 and is_forking and on_start)
    if not is_parallel or multiprocessing.current_process().daemon:  # A daemon process cannot have children.
        yield from map(function, items)
        return

    class ProcessExecutor(ProcessPoolExecutor):
        submit = _hide_main_module()(ProcessPoolExecutor.submit)

    # A forked worker inherits the items, so only their indexes are sent.
    context = multiprocessing.get_context("fork" if is_forking else "spawn")
    run_task, arguments = (_run_inherited_item, range(len(inherited_items))) if is_forking else (_run_item, items)
    with ProcessExecutor(worker_count, context, _initialize_worker, (function, inherited_items)) as executor:
        try:
            # No task is submitted while `on_start` runs, so with a bound the workers would wait for it.
            max_task_count = None if on_start else TASKS_PER_WORKER * worker_count
            results = executor.map(run_task, arguments, buffersize=max_task_count)
            if on_start:
                on_start()
            yield from results
        except BrokenProcessPool:
            raise CachebillError("a worker process died, possibly because it ran out of memory") from None
        except BaseException:
            result_pipe = executor._result_queue._writer  # type: ignore[attr-defined]
            executor.terminate_workers()
            # Otherwise the executor blocks forever on the rest of a result that a worker was sending.
            result_pipe.close()
            raise


def can_fork() -> bool:
    """Return whether this is a single-threaded Linux process. Forking saves each worker its imports.

    The kernel is asked, because `threading` does not know of native threads, such as those that Polars starts.
    """
    with suppress(OSError):
        return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
    return False


def _initialize_worker(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    global _worker_job
    _worker_job = function, items
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and terminates its workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does. A killed parent cannot terminate its workers, which would block forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_item(item: Any) -> Any:
    return _worker_job[0](item)


def _run_inherited_item(index: int) -> Any:
    return _run_item(_worker_job[1][index])


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep a spawned worker from rerunning the main script, which may have no `__main__` guard."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
