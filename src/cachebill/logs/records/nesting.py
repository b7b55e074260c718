"""Objects and lists within a record. A table or a database stores them as JSON text."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from cachebill.core.problems import BadRowError
from cachebill.core.symbols import opaque, rename_keys
from cachebill.logs.records.cells import to_text
from cachebill.providers.fields import get_objects
from cachebill.providers.usage.spellings import normalize_field_name

Record = dict[str, Any]

_USAGE_SUFFIXES = ("usage", "usagemetadata", "details", "cachecreation")
_MAX_DEPTH = 4


def parse_json_text(value: object) -> Any:
    """Return the value of JSON text. Anything else, including invalid JSON, is returned unchanged."""
    return _decode_text(value) if isinstance(value, str) and value.startswith(("{", "[")) else value


def get_object(value: Any, *path: str) -> Record:
    """Return the object at `path`, or an empty one."""
    for key in path:
        value = (value if isinstance(value, dict) else get_object(value)).get(key)
    if isinstance(value, str):
        value = parse_json_text(value)
    return value if isinstance(value, dict) else {}


def require_object(record: Record, name: str) -> Record:
    """Return the object `name`, which holds counts. Raises `BadRowError` if a spreadsheet truncated its cell."""
    if isinstance(value := parse_json_text(record.get(name)), str) and to_text(value):
        raise BadRowError(f"{name} holds the cache counts, but is not valid JSON; was the cell truncated?")
    return get_object(value)


def parse_objects(value: object) -> list[Record]:
    """Return the objects in `value` if it is a list or the JSON text of one."""
    return get_objects(parse_json_text(value))


def require_objects(value: object, name: str) -> list[Record]:
    """Return `parse_objects` of the member `name`. Raises `BadRowError` for anything else, which may hold a call."""
    items = value if type(value) is list else parse_json_text(value)
    if type(items) is list:
        for item in items:  # A span has several short lists, for which this is twice as fast as `all`.
            if type(item) is not dict:
                break
        else:
            return items
    if not items or (type(items) is str and not to_text(items)):
        return []
    raise BadRowError(f"expected {name} to be a list of objects; was it truncated?")


def flatten_record(record: Record) -> Record:
    """Return `record` with dotted names for nested values. JSON text is parsed only if its name says it is usage."""
    is_flat = msgspec.json.encode(record).count(b"{") == 1  # Most rows, and far faster than the loop.
    return record if is_flat else flatten_members(record)


def flatten_members(record: Record, prefix: str = "", depth: int = 0) -> Record:
    """Return `flatten_record` of a `record` that is known to be nested."""
    flat: Record = {}
    for name, value in record.items():
        if type(value) is str and "{" in value and may_hold_usage_json(name):
            value = parse_json_text(value)
        if type(value) is dict and depth < _MAX_DEPTH:
            flat |= flatten_members(value, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = value
    return flat


def may_hold_usage_json(name: str) -> bool:
    return normalize_field_name(name).endswith(_USAGE_SUFFIXES)


def normalize_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record` with its keys in lower case, without spaces and punctuation."""
    return rename_keys(record, _normalize_names(tuple(record)))


@opaque
def _decode_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError, RecursionError:
        return text


@lru_cache(maxsize=1024)
def _normalize_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(normalize_field_name, names))
