"""Whether a file still has the content that was read: by its metadata where that is proof, and else by its bytes."""

import os
import sys
import time
from typing import Self

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128

NO_STAMP = 0
"""The stamp of a file whose metadata could stay the same through a write."""
MISSING_FILE_STAMP = 1

_MIN_AGE_NS = 50_000_000
"""Two writes within one tick of the kernel's clock, which is at most 10 ms, get the same time."""
_COARSE_TIME_NS = 10_000_000
"""File systems that round times to a multiple of this, such as FAT and SFTP, also keep no status change time."""
_BLOCK_BYTES = 2**17


class FileVersion(Struct, frozen=True, array_like=True, gc=False):
    """The content of a file at one time, or of the lines that start in `size` bytes from `start`."""

    path: str
    stamp: int
    start: int = 0
    size: int | None = None
    digest: bytes | None = None

    def revalidate(self, stamp: int) -> Self | None:
        """Return this version with `stamp`, which the file has now, or None if the content may have changed."""
        if stamp and stamp == self.stamp:
            return self
        return replace(self, stamp=stamp) if self.digest and self.digest == _hash_content(self) else None


def capture_version(path: str, stamp: int, start: int = 0, size: int | None = None) -> FileVersion:
    """Return the version of content that is about to be read.

    It is hashed if it has no stamp, or is a byte range: an append changes the stamp, but not the earlier ranges.
    """
    version = FileVersion(path, stamp, start, size)
    return version if stamp and size is None else replace(version, digest=_hash_content(version))


def compute_stamp(status: os.stat_result) -> int:
    """Return a number that any later write to the file changes, or `NO_STAMP`.

    A program can restore the modification time, but not the status change time. Windows does not report the latter.
    """
    change_time = status.st_ctime_ns
    is_recent = time.time_ns() - change_time < _MIN_AGE_NS
    if is_recent or change_time % _COARSE_TIME_NS == 0 or not status.st_ino or sys.platform == "win32":
        return NO_STAMP
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, change_time
    return xxh3_64_intdigest(b"%d %d %d %d %d" % fields) >> 1


def read_stamp(path: str) -> int:
    try:
        return compute_stamp(os.stat(path))
    except FileNotFoundError:
        return MISSING_FILE_STAMP
    except OSError:
        return NO_STAMP


def _hash_content(version: FileVersion) -> bytes | None:
    """Return the digest of the bytes that `version` covers now, or None if they cannot be read."""
    hasher, block = xxh3_128(), b"\n"
    remaining_bytes = sys.maxsize if version.size is None else version.size
    try:
        with open(version.path, "rb") as file:
            file.seek(version.start)
            while remaining_bytes and (block := file.read(min(remaining_bytes, _BLOCK_BYTES))):
                hasher.update(block)
                remaining_bytes -= len(block)
            while block and not block.endswith(b"\n"):
                hasher.update(block := file.readline(_BLOCK_BYTES))
    except OSError:
        return None
    return hasher.digest()
