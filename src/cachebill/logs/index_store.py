"""The index on disk: an SQLite table of checksummed values, private to its owner and bounded in size and age.

It is only a cache. After any error it acts as if it were empty, and a corrupt one is deleted.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple
lazy import sqlite3

from xxhash import xxh3_64_intdigest

MAX_BYTES = 2**29
MAX_AGE_SECONDS = 30 * 86_400
"""So that the usage of a deleted log does not stay in the index."""

_FILE_NAME = "parsed-files.index"
"""Not an extension of a log, since a user may name a directory that contains the index."""
_LOCK_TIMEOUT_SECONDS = 1
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (id INTEGER UNIQUE, tag INTEGER, time REAL, checksum INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS entries_by_tag ON entries (tag);
CREATE INDEX IF NOT EXISTS entries_by_time ON entries (time);
COMMIT;
"""
"""`id` is a hash. As the primary key it would scatter each transaction's rows, which doubles the time to write them."""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


class StoreEntry(NamedTuple):
    key: bytes
    value: bytes
    tag: int | None = None
    """A number by which `find_tags` finds the entry without reading it."""


class IndexStore:
    """Each method opens its own connection, so an instance can be used after a fork, in a thread, or pickled."""

    def __init__(self, directory: str) -> None:
        """Create the store in `directory` if there is none, and delete its expired entries."""
        self.path = os.path.join(directory, _FILE_NAME)
        self.is_usable = True
        with self._disable_on_error():
            _create_private_file(self.path)
            with self._connect() as connection:
                if not connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
                    connection.executescript(_SCHEMA)
                connection.execute("DELETE FROM entries WHERE time < ?", (time.time() - MAX_AGE_SECONDS,))

    def find_tags(self, tags: Iterable[int]) -> set[int]:
        """Return those of `tags` that an entry has."""
        query = "SELECT tag FROM entries WHERE tag IN (SELECT value FROM json_each(?))"
        return {tag for (tag,) in self._select_rows(query, tags)}

    def load_values(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the intact value of each of `keys` that has one."""
        keys_by_id = {_hash_bytes(key): key for key in keys}
        query = "SELECT id, checksum, entries.value FROM entries WHERE id IN (SELECT value FROM json_each(?))"
        return {
            key: value
            for key_id, checksum, value in self._select_rows(query, keys_by_id)
            if (key := keys_by_id.get(key_id)) and isinstance(value, bytes) and checksum == _hash_bytes(value, key)
        }

    def save_entries(self, entries: Sequence[StoreEntry]) -> None:
        """Store `entries` in one transaction, and evict the oldest while the store exceeds `MAX_BYTES`."""
        now = time.time()
        rows = [
            (_hash_bytes(key), tag, now, _hash_bytes(value, key), value)
            for key, value, tag in entries
            if len(value) <= MAX_BYTES // 8
        ]
        if not (rows and self.is_usable):
            return
        with self._disable_on_error(), self._connect() as connection:
            connection.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", rows)
            evict = "DELETE FROM entries WHERE id = (SELECT id FROM entries ORDER BY time LIMIT 1)"
            while connection.execute(_USED_BYTES).fetchone()[0] > MAX_BYTES and connection.execute(evict).rowcount:
                pass

    def _select_rows(self, query: str, numbers: Iterable[int]) -> list[sqlite3.Row]:
        if self.is_usable:
            with self._disable_on_error(), self._connect() as connection:
                return connection.execute(query, (json.dumps(list(numbers)),)).fetchall()
        return []

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that commits on exit. It never creates the file, which would not be private."""
        escaped_path = self.path.replace("%", "%25").replace("?", "%3F").replace("#", "%23")
        uri = f"file:{escaped_path}?mode=rw"
        connection = sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, uri=True, isolation_level="IMMEDIATE")
        with closing(connection):
            connection.execute("PRAGMA synchronous = OFF")  # The journal covers a kill, and checksums a power loss.
            with connection:
                yield connection

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.is_usable = False
        except (sqlite3.Error, UnicodeError) as error:  # A message that quotes a corrupt schema may not be UTF-8.
            self.is_usable = False
            if not getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_CANTOPEN")):
                for path in (f"{self.path}-journal", self.path):
                    with suppress(OSError):
                        os.unlink(path)


def _create_private_file(path: str) -> None:
    """Create `path` and its directory for their owner alone. Raises `OSError` if the directory is another user's."""
    directory = os.path.dirname(path)
    os.makedirs(os.path.dirname(directory), 0o700, exist_ok=True)
    os.makedirs(directory, 0o700, exist_ok=True)
    status = os.stat(directory)
    if hasattr(os, "geteuid") and status.st_uid != os.geteuid():
        raise PermissionError(directory)
    if status.st_mode & 0o077:
        os.chmod(directory, 0o700)
    # Closing a descriptor of an existing file would release the locks of another thread's connection.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _hash_bytes(content: bytes, salt: bytes = b"") -> int:
    """Return a hash in the range of an SQLite integer."""
    return xxh3_64_intdigest(content, xxh3_64_intdigest(salt)) >> 1
