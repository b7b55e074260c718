"""Changing one value of a log's row, at any depth and also within JSON text."""

import json

VALUES = (
    *(None, True, False, 0, 1, -1, 7, 700, 10**6, 10**15 + 1, 2**64, -(2**70), 0.0, 0.5, 12.0, -3.5, 1e300),
    *("", " ", "0", "12", "-5", "1e400", "null", "NaN", "text", "{", "{}", '{"a": 1}', "[1]", "a@example.com", "²"),
    *("failure", "ERROR", "batch", "flex", "fast", "1h", "agent", "tool", "gen-1", "2027-01-01", "gemini-3-pro-image"),
    *([], [1], [{}], [None], ["a:b"], {}, {"tokens": 5}, {"intValue": "5"}, {"arrayValue": 1}),
)
KEYS = (
    *("mystery_tokens", "reasoning_tokens", "total_tokens", "cached_tokens", "audio_tokens", "cost", "usage", "model"),
    *("service_tier", "speed", "inference_geo", "cache_ttl", "error", "status", "request", "user", "tags", "data"),
)
DELETED = object()


def list_paths(value, path=()):
    """Return the path and value of each member of `value`, at any depth."""
    value = _parse_text(value)
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [pair for key, member in members for pair in (((*path, key), member), *list_paths(member, (*path, key)))]


def set_path(value, path, member):
    """Return a copy of `value` with `member` at `path`, or without that path if `member` is `DELETED`."""
    container = _parse_text(value).copy()
    if len(path) > 1:
        container[path[0]] = set_path(container[path[0]], path[1:], member)
    elif member is DELETED:
        del container[path[0]]
    else:
        container[path[0]] = member
    return json.dumps(container) if isinstance(value, str) else container


def mutate_row(row, rng):
    """Return `row` with one member deleted, replaced or added."""
    path, _ = rng.choice(list_paths(row))
    if rng.random() < 0.2:
        return set_path(row, path, DELETED)
    if rng.random() < 0.25 and isinstance(path[-1], str):
        path = (*path[:-1], rng.choice(KEYS))
    return set_path(row, path, rng.choice(VALUES))


def _parse_text(value):
    return json.loads(value) if isinstance(value, str) and value.startswith(('{"', '["', "[{")) else value
