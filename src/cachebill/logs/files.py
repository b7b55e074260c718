"""Finding log files and opening them: local or remote, plain or compressed."""

import glob
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from stat import S_ISREG
from typing import Any
lazy import gzip
lazy import shutil
lazy import tempfile
lazy from compression import zstd

from msgspec import Struct

from cachebill.core.problems import CachebillError
from cachebill.logs.default_directories import find_companion_logs, is_auxiliary_file
from cachebill.logs.file_versions import compute_stamp

STDIN = "-"
MAX_EXPANSION = {"gzip": 500, "zstd": 5000}
"""The maximum compression ratio. Only zstd's window is long enough to deduplicate a prompt that is sent again."""
EXPANSION_ALLOWANCE_BYTES = 2**28
"""What any file may decompress to in addition to that ratio."""

_BUFFER_BYTES = 2**16
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_LOG_EXTENSION = r"\.(jsonl|ndjson|json|log|har|csv|tsv|xlsx?|parquet|record|db|sqlite|gz|zstd?)"
_LOG_NAME = re.compile(_LOG_EXTENSION + r"(\.(reset|deleted))?([-_.]?\d[-_.:\dtz]*)?$")
"""A log extension, and then any number or timestamp that log rotation appended."""
_ARCHIVE_NAME = re.compile(r"\.(zip|tar|tgz|bz2|xz|7z|lz4|rar)$")
_POSSIBLE_LOG_NAME = re.compile(rf"{_LOG_EXTENSION}[.~]|\.(txt|out|dat|ods|xlsm|pq)$|^[^.]+$|{_ARCHIVE_NAME.pattern}")


class Selection(IntEnum):
    """Why a file is among the inputs. Of two reasons for one file, the lower applies."""

    NAMED = 0
    """The user named it, so it is an error if it is not a log."""
    DISCOVERED = 1
    """It is in a directory or matches a glob, and is read if it is in a known format."""
    PROBED = 2
    """It is in a directory under a name such as `calls.jsonl.bak`. It is never read, but is a gap if it is a log."""


class LogFile(Struct, frozen=True, order=True):
    name: str
    size: int
    """In bytes; 0 for a pipe."""
    selection: Selection = Selection.NAMED
    is_pipe: bool = False
    """It can be read only once, and only by this process."""
    working_directory: str = ""
    """The base of a relative `name`, for a worker that runs in another directory."""
    content: bytes = b""
    """Set for rows that a library caller passed in place of a path."""
    extracted_path: str = ""
    """Set for a member of an archive, whose `name` is `ARCHIVE/MEMBER`."""
    error: str = ""
    """Why an archive or its member could not be extracted."""
    stamp: int | None = None
    """From `compute_stamp`, when the file was found. None for anything but a regular local file."""

    @property
    def path(self) -> str:
        return self.extracted_path or os.path.join(self.working_directory, self.name)

    @property
    def is_archive(self) -> bool:
        return bool(_ARCHIVE_NAME.search(self.name.lower()))


type _IdentifiedFiles = Iterator[tuple[object, LogFile]]
"""Each file with a key that is equal for all paths to it."""


def find_files(paths: Iterable[str]) -> list[LogFile]:
    """Return the files under `paths`, each once, in an order that does not depend on the order of `paths`."""
    files: dict[object, LogFile] = {}
    for path in paths:
        matches = list(_list_remote_files(path) if "://" in path else _list_local_files(path))
        if not matches and not os.path.isdir(path):
            raise CachebillError(f"{path}: no such file or directory")
        for identity, file in matches:
            if (previous := files.setdefault(identity, file)) is not file:
                files[identity] = min(file, previous, key=lambda alias: (alias.selection, alias.name))
    return sorted(files.values())


@contextmanager
def open_log_file(file: LogFile) -> Iterator[io.BufferedReader]:
    """Yield the content of `file`, decompressed and as UTF-8. Only a plain local file is seekable."""
    stream: io.BufferedReader
    with ExitStack() as stack:
        if file.content or file.name == STDIN:
            raw_stream = io.BytesIO(file.content) if file.content else sys.stdin.buffer
            stream = io.BufferedReader(_CountingStream(raw_stream), _BUFFER_BYTES)
        elif "://" in file.path:
            filesystem, path = _resolve_url(file.name)
            stream = io.BufferedReader(_CountingStream(stack.enter_context(filesystem.open(path))), _BUFFER_BYTES)
        else:
            stream = io.BufferedReader(io.FileIO(file.path), _BUFFER_BYTES)
            stack.callback(stream.close)
        header = stream.peek()
        if codec := _CODECS.get(header[:2]):
            compressed: Any = _CountingStream(stream)
            content = stack.enter_context(
                gzip.GzipFile(fileobj=compressed) if codec == "gzip" else zstd.ZstdFile(compressed)
            )
            stream = io.BufferedReader(_CountingStream(content, compressed, MAX_EXPANSION[codec]), _BUFFER_BYTES)
            header = stream.peek()
        encoding = json.detect_encoding(header[:4])
        if encoding == "utf-16" or (header.startswith(b"{") and b"\r" in header and b"}\r{" in header):
            text = stack.enter_context(io.TextIOWrapper(stream, encoding, "replace"))
            stream = io.BufferedReader(_Utf8Stream(text), _BUFFER_BYTES)
        yield stream


@contextmanager
def provide_local_path(file: LogFile, stream: io.BufferedReader) -> Iterator[str]:
    """Yield the path of a local file with the content of `stream`: `file` itself, or else a temporary copy."""
    if stream.seekable():
        yield file.path
        return
    with tempfile.TemporaryDirectory() as directory:
        with open(path := os.path.join(directory, "log"), "wb") as copy:
            shutil.copyfileobj(stream, copy)
        yield path


class _Utf8Stream(io.RawIOBase):
    """A text stream encoded as UTF-8, with line feeds as line endings."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self.text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.text.read(len(buffer) // 4).encode()
        buffer[: len(data)] = data
        return len(data)


class _CountingStream(io.RawIOBase):
    """A stream that counts its bytes, and raises `OSError` when they exceed `max_ratio` times those of `compressed`."""

    def __init__(self, stream: Any, compressed: _CountingStream | None = None, max_ratio: int = 0) -> None:
        self.stream, self.compressed, self.max_ratio, self.byte_count = stream, compressed, max_ratio, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            # After an error, `read` would discard what it had already decompressed.
            data = self.stream.read1(len(buffer)) if self.compressed else self.stream.read(len(buffer))
        except Exception as error:  # Each codec and each remote store has its own exception types.
            raise OSError(str(error)) from error
        buffer[: len(data)] = data
        self.byte_count += len(data)
        if (
            self.compressed
            and self.byte_count - EXPANSION_ALLOWANCE_BYTES > self.max_ratio * self.compressed.byte_count
        ):
            raise OSError(f"it expands to over {self.max_ratio:,} times its size; decompress it first if it is a log")
        return len(data)


def select_by_name(path: str) -> Selection | None:
    """Return how to treat a file that was found in a directory, or None to omit it."""
    name = os.path.basename(path).lower()
    if name.startswith(("._", "~$")) or is_auxiliary_file(path):  # macOS metadata, and Excel's lock files.
        return None
    if _LOG_NAME.search(name):
        return Selection.DISCOVERED
    return Selection.PROBED if _POSSIBLE_LOG_NAME.search(name) and "/.git/" not in path else None


def _list_local_files(path: str) -> _IdentifiedFiles:
    if path == STDIN:
        yield path, LogFile(path, 0, is_pipe=True)
        return
    path = os.path.expanduser(path)
    for match in [path] if os.path.exists(path) else glob.glob(path, recursive=True):
        if os.path.isdir(match):
            yield from _walk_directory(match, set())
        else:
            yield _stat_file(match, Selection.NAMED if match == path else Selection.DISCOVERED)
            for companion in find_companion_logs(match):
                yield from _list_local_files(companion)


def _walk_directory(directory: str, visited: set[str]) -> _IdentifiedFiles:
    """Yield the files under `directory`, with unlistable directories and broken links so that they are reported."""
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError:
        yield _stat_file(directory, Selection.DISCOVERED)
        return
    for entry in entries:
        is_plain_file = entry.is_file(follow_symlinks=False)  # The listing shows this, with no further system call.
        if not is_plain_file and os.path.isdir(entry):
            yield from _walk_directory(entry.path, visited)
        elif (selection := select_by_name(entry.path)) and (
            is_plain_file or os.path.isfile(entry) or not os.path.exists(entry)
        ):
            yield _stat_file(entry.path, selection)


def _stat_file(path: str, selection: Selection) -> tuple[object, LogFile]:
    try:
        status = os.stat(path)
    except OSError:
        return path, LogFile(path, 0, selection)
    identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
    is_pipe = not S_ISREG(status.st_mode)
    stamp = None if is_pipe else compute_stamp(status)
    name = os.path.normpath(path)
    if os.pardir in path and os.path.realpath(name) != os.path.realpath(path):
        name = path  # `link/..` is the parent of the link's target, which `normpath` does not follow.
    return identity, LogFile(name, status.st_size, selection, is_pipe, os.getcwd(), stamp=stamp)


def _list_remote_files(url: str) -> _IdentifiedFiles:
    try:
        filesystem, path = _resolve_url(url)
        entries = (filesystem.glob if glob.has_magic(path) else filesystem.find)(path, detail=True)
    except ImportError as error:
        raise CachebillError(f"{url}: {error}. The extras cachebill[s3] and cachebill[gs] add these stores.") from None
    except Exception as error:  # Each remote store has its own exception types.
        raise CachebillError(f"{url}: cannot be listed: {error}") from None
    for name, entry in entries.items():
        selection = Selection.NAMED if name == path else select_by_name(name)
        if entry["type"] == "file" and selection is not None:
            file_url = f"{url.partition('://')[0]}://{name}"
            yield file_url, LogFile(file_url, entry["size"], selection)


def _resolve_url(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs  # type: ignore[import-untyped]

    filesystem, path = url_to_fs(url)
    return filesystem, path
