"""`cachebill.record`: which calls are written to which file, with which labels."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Self

from msgspec.structs import replace

from cachebill.capture.exchange import PendingCall, suppress_and_log
from cachebill.capture.instrumentation import HttpInstrumentor, MethodPatcher
from cachebill.capture.propagation import install_propagation
from cachebill.capture.writer import Destination, get_writer
from cachebill.core.call import Labels
from cachebill.core.keys import load_key

_entered_blocks: ContextVar[tuple[Recording, ...]] = ContextVar("cachebill_entered_blocks", default=())
"""The blocks that enclose the running code, outermost first."""
_active_recordings: list[Recording] = []
"""The recordings that have a file or were started for the whole process, oldest first."""
_patcher = MethodPatcher()
_lock = threading.RLock()


class Recording:
    """Records inside a `with` block, or in the whole process from `start()` to `stop()`."""

    def __init__(self, destination: Destination | None, labels: Labels) -> None:
        self._writer = None if destination is None else get_writer(destination)
        self._labels = labels
        self._pending_calls: set[PendingCall] = set()
        self._process_id = os.getpid()
        self._blocks: tuple[Recording, ...] = ()
        """This block and those that enclose it. Empty for a process-wide recording."""
        self._covers_other_threads = False
        self._has_calls = False
        self._initial_file_size = 0

    def start(self) -> Self:
        """Record the calls of every thread, task and child process until `stop()` or the end of the process."""
        with _lock, suppress_and_log():
            _active_recordings.append(self)
            HttpInstrumentor(_start_call).install_wrappers(_patcher)
            install_propagation(_patcher, _ScopedFunction)
        return self

    def stop(self) -> None:
        """Stop recording, and write what has arrived of any stream that is still open."""
        with _lock, suppress_and_log():
            if self in _active_recordings:
                _active_recordings.remove(self)
            if not _active_recordings:
                _patcher.restore_methods()
        for call in self._pending_calls.copy():
            call.emit_partial_exchange()
        if self._writer:
            self._writer.flush()

    def __enter__(self) -> Self:
        self._blocks = (*_entered_blocks.get(), self)
        _entered_blocks.set(self._blocks)
        if not self._writer:
            return self
        # A block around a whole script means every call. A block for one user or one request does not.
        is_for_one_user = any(block._labels.session or block._labels.account for block in self._blocks)
        self._covers_other_threads = threading.current_thread() is threading.main_thread() and not is_for_one_user
        self._initial_file_size = self._writer.get_file_size()
        return self.start()

    def __exit__(self, exception_type: type[BaseException] | None = None, *_: object) -> None:
        _entered_blocks.set(tuple(block for block in _entered_blocks.get() if block is not self))
        self.stop()
        # The file also grows when only a child process made calls.
        is_empty = self._writer and not self._has_calls and self._writer.get_file_size() == self._initial_file_size
        if self._writer and is_empty and exception_type is None:
            self._writer.warn_no_calls()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, exception_type: type[BaseException] | None = None, *_: object) -> None:
        self.__exit__(exception_type)


def record(
    path: str | os.PathLike[str] | None = None,
    *,
    text: bool = False,
    key: str | bytes | None = None,
    session: str | None = None,
    account: str | None = None,
    tags: Mapping[str, object] | None = None,
) -> Recording:
    """Return a recording that appends the calls of the OpenAI, Anthropic, Google and AWS SDKs to the file at `path`.

    Prompts are stored as fingerprints under `key` (by default CACHEBILL_KEY, or a key stored for this user), or as
    text with `text=True`. With no `path`, a block only labels the calls that another recording writes.
    """
    destination = None if path is None else Destination(os.path.abspath(os.path.expanduser(path)), load_key(key), text)
    tag_pairs = tuple((str(name), str(value)) for name, value in (tags or {}).items())
    return Recording(destination, Labels(session=str(session or ""), account=str(account or ""), tags=tag_pairs))


class _ScopedFunction:
    """Runs `function` in the scope in which this object was created, in any thread or process."""

    def __init__(self, function: Callable[..., Any], inherit: bool = True) -> None:
        self._function, self._process_id = function, os.getpid()
        self._blocks = _entered_blocks.get() if inherit else ()
        recordings = _find_recordings() if inherit else []
        self._destinations = [recording._writer.destination for recording in recordings if recording._writer]
        self._labels = _merge_labels(recordings, Labels())

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the blocks, which hold locks. It includes the keys, and travels through a pipe."""
        return vars(self) | {"_blocks": ()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._process_id == os.getpid():
                stack.enter_context(_entered_blocks.set(self._blocks))
            else:
                stack.enter_context(_entered_blocks.set(()))
                _discard_forked_recordings()
                for destination in self._destinations:
                    stack.callback(Recording(destination, self._labels).start().stop)
            return self._function(*args, **kwargs)


def _discard_forked_recordings() -> None:
    """Discard the copies of the parent's recordings, which nothing in this process would ever stop."""
    with _lock:
        _active_recordings[:] = [recording for recording in _active_recordings if recording._process_id == os.getpid()]


def _find_recordings() -> list[Recording]:
    """Return the recordings that apply to the running code, outermost first."""
    active = _active_recordings.copy()
    process_wide = [recording for recording in active if not recording._blocks]
    enclosing = [block for block in _entered_blocks.get() if block in active or not block._writer]
    if any(block._writer for block in enclosing) or threading.current_thread() is threading.main_thread():
        return [*process_wide, *enclosing]
    return [*process_wide, *(block for block in active if block._covers_other_threads), *enclosing]


def _start_call(url: str, request: bytes, header_labels: Labels) -> PendingCall | None:
    """Return the call, or None if no recording with a file applies."""
    recordings = _find_recordings()
    writers = {recording._writer.destination.path: recording._writer for recording in recordings if recording._writer}
    if not writers:
        return None
    for recording in recordings:
        recording._has_calls = True
    consumers = [writer.append_exchange for writer in writers.values()]
    registries = [recording._pending_calls for recording in recordings if recording._writer]
    return PendingCall(url, request, _merge_labels(recordings, header_labels), consumers, registries)


def _merge_labels(recordings: Sequence[Recording], base: Labels) -> Labels:
    """Return `base` with the labels of `recordings`. A later recording overrides an earlier one."""
    layers = [recording._labels for recording in recordings]
    return replace(
        base,
        session=next((layer.session for layer in reversed(layers) if layer.session), ""),
        account=next((layer.account for layer in reversed(layers) if layer.account), ""),
        tags=tuple(sorted(dict(tag for layer in layers for tag in layer.tags).items())),
    )


def _replace_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it no longer exists."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)
