"""The index of parsed files: what reading a file gave, reused while the file, the options and the code are the same."""

import os
import sys
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest
lazy import platformdirs

from cachebill.core.call_buffer import CallBuffer, CallChunk
from cachebill.logs.file_versions import FileVersion, capture_version, read_stamp
from cachebill.logs.files import LogFile
from cachebill.logs.index_store import IndexStore, StoreEntry
from cachebill.logs.reader import ReadSettings
from cachebill.rates.schema import load_builtin_files

DISABLING_VARIABLE = "CACHEBILL_NO_INDEX"

_PACKAGES = ("cachebill", "genai_prices", "msgspec", "xxhash")
"""Those whose code or data can change a stored value. Nothing that Polars read is stored."""
_IMPORT_TIME_NS = time.time_ns()

type Computed[T] = tuple[T, list[FileVersion] | None]
"""A value, and the other files that it depends on; or None if it must not be stored."""


class Lookup(NamedTuple):
    """What a value is computed from: a file, or `size` bytes of it from `start`."""

    file: LogFile
    variant: str = ""
    """Distinguishes values of the same content. Empty for the result of reading the whole file."""
    start: int = 0
    size: int | None = None


class _Entry(Struct, array_like=True, gc=False):
    versions: list[FileVersion]
    """That of the looked-up content, and then those of the other files."""
    value: Raw


class Index(Struct, frozen=True):
    store: IndexStore
    namespace: str
    """A digest of the code and the settings."""

    def find_unchanged_files(self, files: Sequence[LogFile]) -> set[str]:
        """Return the names of the files that probably need no parsing. It serves only to plan the work."""
        names_by_tag = {self._compute_tag(file): file.name for file in files if file.stamp}
        return {names_by_tag[tag] for tag in self.store.find_tags(names_by_tag) & names_by_tag.keys()}

    def fetch_values[T](
        self, lookups: Sequence[Lookup], value_type: Any, compute: Callable[[Lookup], Computed[T]]
    ) -> list[T]:
        """Return the stored value for each of `lookups` if its files are unchanged, and else compute and store it."""
        keys = list(map(self._build_key, lookups))
        stored, decode_value = self.store.load_values(keys), _get_decoder(value_type).decode
        values: list[T] = []
        new_entries: list[StoreEntry] = []
        for lookup, key in zip(lookups, keys, strict=True):
            file, entry = lookup.file, _decode_entry(stored[key]) if key in stored else None
            if entry and (versions := _revalidate_versions(entry.versions, lookup)):
                with suppress(msgspec.ValidationError):  # A reader gave a value that its annotation does not allow.
                    values.append(decode_value(entry.value))
                    if versions != entry.versions:
                        new_entries += self._encode_entry(lookup, key, versions, entry.value)
                    continue
            if file.stamp is None or not self.store.is_usable:
                values.append(compute(lookup)[0])
                continue
            version = capture_version(file.path, file.stamp, lookup.start, lookup.size)
            value, other_versions = compute(lookup)
            values.append(value)
            # A file that changed while it was read may have given a mixture of two versions.
            if other_versions is not None and all(map(_is_current, [version, *other_versions])):
                new_entries += self._encode_entry(lookup, key, [version, *other_versions], value)
        self.store.save_entries(new_entries)
        return values

    def _build_key(self, lookup: Lookup) -> bytes:
        file = lookup.file
        return repr((self.namespace, file.working_directory, file.name, int(file.selection), *lookup[1:3])).encode()

    def _compute_tag(self, file: LogFile) -> int:
        return xxh3_64_intdigest(self._build_key(Lookup(file)), file.stamp or 0) >> 1

    def _encode_entry(self, lookup: Lookup, key: bytes, versions: list[FileVersion], value: object) -> list[StoreEntry]:
        """Return the entry, or none if it has a lone surrogate or an integer that MessagePack cannot hold."""
        try:
            content = msgspec.msgpack.encode((versions, value), enc_hook=_encode_object)
        except UnicodeEncodeError, OverflowError:
            return []
        return [StoreEntry(key, content, None if lookup.variant else self._compute_tag(lookup.file))]


def open_index(files: Sequence[LogFile], settings: ReadSettings) -> Index | None:
    """Return the user's index for `settings`, or None if it is turned off, is unusable, or can hold none of `files`."""
    if os.environ.get(DISABLING_VARIABLE) or all(file.stamp is None for file in files) or not find_spec("_sqlite3"):
        return None
    with suppress(OSError, RuntimeError):  # The latter is for a user who has no home directory.
        if os.path.isabs(directory := get_index_directory()) and (code_digest := compute_code_digest()):
            store = IndexStore(directory)
            return Index(store, _compute_namespace(code_digest, settings)) if store.is_usable else None
    return None


def fetch_values[T](
    index: Index | None, lookups: Sequence[Lookup], value_type: type[T], compute: Callable[[Lookup], Computed[T]]
) -> list[T]:
    """Return `Index.fetch_values`, or without an `index` the computed values."""
    if index and lookups:
        return index.fetch_values(lookups, value_type, compute)
    return [compute(lookup)[0] for lookup in lookups]


def get_index_directory() -> str:
    return os.path.join(platformdirs.user_cache_dir("cachebill", appauthor=False), "index")


@cache
def compute_code_digest() -> str:
    """Return a digest that changes with any file of `_PACKAGES`. It is empty if this process may run older code."""
    files = sorted(file for name in _PACKAGES for file in _iter_package_files(name))
    if any(_IMPORT_TIME_NS < change_time <= time.time_ns() for *_, change_time in files):
        return ""
    return xxh3_128_hexdigest(repr((sys.version, sys.byteorder, files)).encode())


def _iter_package_files(name: str) -> Iterator[tuple[str, int, int, int]]:
    """Yield the path, size, modification time and status change time of each file, without importing the package."""
    directories = list(getattr(find_spec(name), "submodule_search_locations", None) or [name])
    while directories:
        with os.scandir(directories.pop()) as entries:
            for entry in entries:
                if not entry.is_dir():
                    status = entry.stat()
                    yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                elif entry.name != "__pycache__":
                    directories.append(entry.path)


def _compute_namespace(code_digest: str, settings: ReadSettings) -> str:
    """Return a digest of all that can affect reading, other than the files. The code covers the built-in rates."""
    rate_files = None
    if settings.catalog:
        builtin_indexes = {id(file): index for index, file in enumerate(load_builtin_files())}
        rate_files = [builtin_indexes.get(id(file), file) for file in settings.catalog.files]
    return xxh3_128_hexdigest(repr((code_digest, replace(settings, catalog=None), rate_files)).encode())


def _revalidate_versions(versions: list[FileVersion], lookup: Lookup) -> list[FileVersion] | None:
    """Return `versions` with their files' current stamps, or None if any content may have changed."""
    first, *others = versions
    if lookup.file.stamp is None or first.size != lookup.size:
        return None
    current = [first.revalidate(lookup.file.stamp), *[other.revalidate(read_stamp(other.path)) for other in others]]
    return list(filter(None, current)) if all(current) else None


def _is_current(version: FileVersion) -> bool:
    return bool(version.revalidate(read_stamp(version.path)))


def _encode_object(value: object) -> bytes:
    if isinstance(value, CallBuffer):
        return msgspec.msgpack.encode(value.chunks)
    if isinstance(value, array) and value.typecode == "Q":
        return value.tobytes()
    raise NotImplementedError(f"the index cannot hold a value of type {type(value).__name__}")


def _decode_object(value_type: type, content: bytes) -> object:
    if value_type is not CallBuffer:
        return array("Q", content)
    buffer = CallBuffer()
    buffer.chunks += _get_decoder(list[CallChunk]).decode(content)
    return buffer


def _decode_entry(content: bytes) -> _Entry:
    entry: _Entry = _get_decoder(_Entry).decode(content)
    return entry


@cache
def _get_decoder(value_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(value_type, dec_hook=_decode_object)
