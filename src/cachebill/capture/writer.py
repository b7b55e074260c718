"""Appending lines to a recording that threads and processes share."""

import errno
import os
import re
import stat
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import FileIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cachebill.capture.exchange import LOGGER, Exchange
from cachebill.capture.fingerprints import FingerprintEncoder, KeyedHasher
from cachebill.capture.redaction import encode_text_line
from cachebill.core.call import Call
from cachebill.logs.formats.recording_schema import FORMAT_VERSION, LOSS_MARKER_LINE, LineHeader
from cachebill.logs.reader import ParseContext

_PRIVATE_MODE = 0o600
_FLUSH_TIMEOUT_SECONDS = 5
_FORMAT_FIELD = b'{"cachebill":'
_LINE_PREFIX = b"%b%d" % (_FORMAT_FIELD, FORMAT_VERSION)
_LOSS_FLAG_PREFIX = _LINE_PREFIX + b',"lost":'
"""Each call's line starts with this and a 0, which can be overwritten with a 1 even when the disk is full."""
_LOSS_FLAG_PATTERN = re.compile(re.escape(_FORMAT_FIELD) + rb'\d,"lost":')
"""That prefix in any version, since an earlier release may have started the file."""
_SIGNATURE_BYTES = 96
"""This many bytes after the loss flag include a line's random writer id."""


class Destination(Struct, frozen=True):
    path: str
    key: bytes
    stores_text: bool


class _WrittenLine(Struct, frozen=True):
    offset: int
    signature: bytes

    def is_in_file(self, file: FileIO) -> bool:
        """Return whether the line is still at `offset`. A pipe, such as /dev/stdout, cannot have been emptied."""
        signature_offset = self.offset + len(_LOSS_FLAG_PREFIX) + 1
        return not file.seekable() or _read_bytes(file, signature_offset, len(self.signature)) == self.signature


class LineSeries:
    """Fingerprint lines that refer to each other's blocks. Their prompts are parsed in `context`, if there is one."""

    def __init__(self, context: ParseContext | None = None) -> None:
        self._context = context
        self.encoder: FingerprintEncoder | None = None
        self.boundary_lines: list[_WrittenLine] = []
        """The first and the last line from `encoder`."""

    def encode_line(self, file: FileIO, hasher: KeyedHasher, exchange: Exchange, call: Call | None) -> bytes:
        """Return the next line for `file`. A body that cannot be encoded is left out, so that the call is kept."""
        for omitted_fields in ({}, {"request": b""}, {"response": ""}):
            try:
                return self._get_encoder(file, hasher).encode_line(replace(exchange, **omitted_fields), call)
            except RecursionError, UnicodeError:
                self.encoder = call = None
        return self._get_encoder(file, hasher).encode_line(replace(exchange, request=b"", response=""))

    def _get_encoder(self, file: FileIO, hasher: KeyedHasher) -> FingerprintEncoder:
        """Return the encoder of the next line: a new one if the current one is full, or its lines have left `file`."""
        # The file size proves nothing, because another process may have refilled an emptied file.
        if not self.encoder or self.encoder.is_full or not all(line.is_in_file(file) for line in self.boundary_lines):
            self.encoder, self.boundary_lines = FingerprintEncoder(hasher, self._context), []
        return self.encoder


class _QueuedExchange(Struct, frozen=True):
    exchange: Exchange
    series: LineSeries | None = None
    """None selects the writer's own."""
    call: Call | None = None


class RecordingWriter:
    """Opens the file for each line, so that the file can be rotated, emptied or deleted at any time."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._has_warned_no_calls = False
        self._initialize_for_process()

    def append_exchange(self, exchange: Exchange) -> None:
        """Write `exchange`, or queue it for the thread that is writing.

        Never blocks, because a finalizer may call this method while its own thread holds the lock.
        """
        self._enqueue_exchange(_QueuedExchange(exchange), blocking=False)

    def append_parsed_exchange(self, exchange: Exchange, series: LineSeries, call: Call | None) -> None:
        """Write `exchange` in `series`. `call` is None, or the latest result of parsing in the context of `series`."""
        self._enqueue_exchange(_QueuedExchange(exchange, series, call), blocking=False)

    def flush(self) -> None:
        """Write everything that is queued, and create the file if it does not exist."""
        self._enqueue_exchange(None, blocking=True)

    def create_file(self) -> None:
        """Create the file if it does not exist. Raise OSError if it cannot be written, or is not a recording."""
        path = self.destination.path
        if os.path.isfile(path):
            with FileIO(path) as file:
                if not _FORMAT_FIELD.startswith(file.read(len(_FORMAT_FIELD))):
                    raise FileExistsError(errno.EEXIST, "it exists and is not a recording")
        with _open_private_file(path):
            pass

    def get_file_size(self) -> int:
        with suppress(OSError, ValueError):
            return os.path.getsize(self.destination.path)
        return 0

    def warn_no_calls(self) -> None:
        """Log a warning, at most once, because an application may open a block for each request."""
        if not self._has_warned_no_calls:
            self._has_warned_no_calls = True
            LOGGER.warning(
                "cachebill recorded no model call to %s in this block. It records HTTP calls through httpx, aiohttp "
                "and urllib3, and not gRPC, WebSockets, mocked SDK methods or other programs. For calls in threads "
                "or tasks that were started before the block, use record(...).start().",
                self.destination.path,
            )

    def _initialize_for_process(self) -> None:
        """Create the per-process state. A forked child must not reuse its parent's lock or node numbers."""
        self._hasher = KeyedHasher(self.destination.key)
        self._lock = threading.Lock()
        self._queue: deque[_QueuedExchange | None] = deque()
        self._is_failing = self._has_unmarked_loss = False
        self._series = LineSeries()
        self._process_id = os.getpid()

    def _enqueue_exchange(self, queued: _QueuedExchange | None, blocking: bool) -> None:
        if self._process_id != os.getpid():
            self._initialize_for_process()
        self._queue.append(queued)
        while self._queue and self._lock.acquire(timeout=_FLUSH_TIMEOUT_SECONDS if blocking else 0):
            try:
                while self._queue:
                    self._write_exchange(self._queue.popleft())
            finally:
                self._lock.release()
            blocking = False

    def _write_exchange(self, queued: _QueuedExchange | None) -> None:
        series = (queued and queued.series) or self._series
        try:
            with _open_private_file(self.destination.path) as file:
                if self._has_unmarked_loss:
                    _append_line(file, LOSS_MARKER_LINE)
                    self._has_unmarked_loss = False
                if queued:
                    self._append_call(file, queued.exchange, series, queued.call)
                    self._is_failing = False
        except BaseException as error:
            if queued and not queued.exchange.is_rejected and not self._set_loss_flag(series):
                self._has_unmarked_loss = True
            series.encoder = None
            if not isinstance(error, Exception):
                raise
            if not self._is_failing:
                # Only the message of an OSError is certain not to quote a prompt.
                reason = error.strerror if isinstance(error, OSError) else type(error).__name__
                LOGGER.warning("cachebill cannot record to %s: %s. Calls are lost.", self.destination.path, reason)
            self._is_failing = True

    def _append_call(self, file: FileIO, exchange: Exchange, series: LineSeries, call: Call | None) -> None:
        if exchange.is_rejected:
            _append_line(file, msgspec.json.encode(LineHeader(cachebill=FORMAT_VERSION, failed=exchange.status)))
            return
        if self.destination.stores_text:
            line = encode_text_line(exchange, self._hasher)
        else:
            line = series.encode_line(file, self._hasher, exchange, call)
        fields = line.removeprefix(_LINE_PREFIX)
        offset = _append_line(file, _LOSS_FLAG_PREFIX + b"0" + fields)
        series.boundary_lines[1:] = [_WrittenLine(offset, fields[:_SIGNATURE_BYTES])]

    def _set_loss_flag(self, series: LineSeries) -> bool:
        """Return whether the flag could be set in place, on the file's first line or on one of `series`."""
        with suppress(OSError, ValueError), FileIO(self.destination.path, "r+") as file:
            for offset in (0, *(written.offset for written in series.boundary_lines)):
                if _LOSS_FLAG_PATTERN.fullmatch(_read_bytes(file, offset, len(_LOSS_FLAG_PREFIX))):
                    return file.write(b"1") == 1
        return False


@lru_cache(maxsize=16)
def get_writer(destination: Destination) -> RecordingWriter:
    """Return a shared writer, so that a block for each request does not repeat the blocks already in the file."""
    return RecordingWriter(destination)


def _read_bytes(file: FileIO, offset: int, byte_count: int) -> bytes:
    file.seek(offset)
    return file.read(byte_count)


def _append_line(file: FileIO, line: bytes) -> int:
    """Return the offset at which `line` was written."""
    with _lock_file(file):
        size = os.fstat(file.fileno()).st_size
        # A process that was killed in the middle of a line must not corrupt this line too.
        separator = b"\n" if size and _read_bytes(file, size - 1, 1) != b"\n" else b""
        unwritten = memoryview(separator + line + b"\n")
        while unwritten:
            unwritten = unwritten[os.write(file.fileno(), unwritten) :]
    return size + len(separator)


@contextmanager
def _open_private_file(path: str) -> Iterator[FileIO]:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, _PRIVATE_MODE)) as file:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode) and stat.S_IMODE(mode) != _PRIVATE_MODE:
            os.chmod(path, _PRIVATE_MODE)
        yield file


@contextmanager
def _lock_file(file: FileIO) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        # Closing the file is not enough, because a child that was forked meanwhile holds the same lock.
        fcntl.flock(file, fcntl.LOCK_UN)
