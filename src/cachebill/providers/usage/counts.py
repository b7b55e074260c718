"""Usage counts as logged, under canonical names, and their extraction from a usage object of any layout."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

from cachebill.core.problems import BadRowError
from cachebill.core.symbols import opaque
from cachebill.providers.fields import get_fields
from cachebill.providers.usage.spellings import COMPACTION_PREFIX, COUNTS, SETTINGS, UNBILLED, classify_usage_field

MAX_TOKENS = 10**15
"""More than any account uses in a year, and small enough for a 64-bit integer."""

Count = Annotated[int, Meta(ge=0, le=MAX_TOKENS)] | None
PRIMARY_COUNTS = frozenset(("input", "uncached", "read", "write", "output"))
"""The counts for which zero differs from not logged."""

_COUNT_FIELDS = frozenset((*COUNTS, *(COMPACTION_PREFIX + field for field in COUNTS)))
_DISCRIMINATORS = ("modality", "ttl")
"""The keys that say what an item in a list of counts is a count of."""
_MAX_DEPTH = 8
_MAX_NAME_LENGTH = 80


class Counts(Struct, gc=False, array_like=True, omit_defaults=True):
    """The counts of one call as logged, before any convention is applied. None means not logged."""

    input: int | None = None
    uncached: int | None = None
    read: int | None = None
    write: int | None = None
    write_short: int = 0
    write_long: int = 0
    output: int | None = None
    reasoning: int = 0
    thoughts: int = 0
    """Gemini's name for reasoning, which its output count excludes."""
    total: int | None = None
    tool_input: int = 0
    """Gemini's prompt tokens for server tools. `build_counts` has added them to `input`."""
    input_audio_tokens: int = 0
    cache_audio_read_tokens: int = 0
    output_audio_tokens: int = 0
    input_image_tokens: int = 0
    cache_image_read_tokens: int = 0
    output_image_tokens: int = 0
    input_video_tokens: int = 0
    cache_video_read_tokens: int = 0
    output_video_tokens: int = 0
    web_searches: int = 0
    social_searches: int = 0
    storage_searches: int = 0
    code_executions: int = 0
    server_tool_calls: int = 0
    """Calls that have no fee, but show that the usage sums several internal requests."""
    tier: str = ""
    speed: str = ""
    region: str = ""
    cache_type: str = ""
    ttl: str = ""
    """The TTL of the writes that are not split by TTL."""
    iterations: Sequence[Iteration] = ()
    unknown_fields: Sequence[str] = ()
    """The names of nonzero fields that are neither counts nor known to bill nothing."""
    conflicts: Sequence[str] = ()

    @property
    def has_input(self) -> bool:
        return self.input is not None or self.uncached is not None

    @property
    def cached(self) -> int:
        return (self.read or 0) + max(self.write or 0, self.write_short + self.write_long)


class Iteration(Struct, gc=False, array_like=True):
    """One of the internal requests that Anthropic bills a call for."""

    type: str
    model: str
    counts: Counts


def parse_counts(usage: Mapping[str, Any], columns: Counts | None = None) -> Counts:
    """Return the counts in a usage object, merged with those of the row's `columns`.

    Raises `BadRowError` for an invalid count.
    """
    values: dict[str, Any] = {}
    if columns:
        values = dict(
            compress(zip(Counts.__struct_fields__, column_values := astuple(columns), strict=True), column_values)
        )
    repeats: list[tuple[str, int]] = []
    _collect_fields(usage, "", values, repeats)
    return build_counts(values, repeats)


def build_counts(values: dict[str, Any], repeats: Sequence[tuple[str, int]]) -> Counts:
    """Return `values` as `Counts`. `repeats` has the counts that a second spelling gave with another value."""
    if "compaction.input" in values or "compaction.output" in values or "compaction.uncached" in values:
        names = [name for name in values if name.startswith(COMPACTION_PREFIX)]
        compaction = Counts(**{name.removeprefix(COMPACTION_PREFIX): values.pop(name) for name in names})
        values.setdefault("iterations", [Iteration("compaction", "", compaction)])
    try:
        counts = Counts(**values)
    except TypeError:
        raise BadRowError("the compaction pass has neither an input count nor an output count") from None
    if repeats:  # The input is resolved last, because it depends on the cache counts.
        for field, count in sorted(repeats, key=lambda repeat: repeat[0] == "input"):
            _merge_repeat(counts, field, count)
    if counts.tool_input:
        counts.input = (counts.input or 0) + counts.tool_input
    return counts


def compute_uncached_input(
    logged_input: int, cached: int, output: int, total: int | None, *, input_includes_cache: bool
) -> int:
    """Return the uncached part of `logged_input`. A `total` overrides `input_includes_cache`."""
    if total == logged_input + cached + output:
        return logged_input
    if not input_includes_cache and not (total == logged_input + output and cached <= logged_input):
        return logged_input
    if cached > logged_input:
        raise BadRowError(
            f"the input count of {logged_input} should include the {cached} cached tokens, but is smaller"
        )
    return logged_input - cached


def add_unknown_field(values: dict[str, Any], name: str) -> None:
    """Add `name` to the unknown fields among the `values` for `build_counts`."""
    values["unknown_fields"] = (*values.get("unknown_fields", ()), name.strip()[:_MAX_NAME_LENGTH])


@opaque
def is_nonzero_number(value: object) -> bool:
    """Return whether `value` is a number other than zero, or the text of one."""
    if isinstance(value, str):
        digits = value.strip().translate(dict.fromkeys(map(ord, ",.-")))
        return digits.isdecimal() and bool(digits.strip("0"))
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) > 0


def _merge_repeat(counts: Counts, field: str, count: int) -> None:
    """Resolve two values for one field. The first nonzero value is kept."""
    first = getattr(counts, field, 0) or 0
    if field == "input" and counts.uncached is None and abs(first - count) == counts.cached:
        # One spelling includes the cached tokens and the other excludes them.
        counts.uncached, counts.input = sorted((first, count))
        return
    if hasattr(counts, field):
        setattr(counts, field, first or count)
    if (first and count) or field in ("read", "write"):
        message = f"the usage gives its {field} count as {first} and {count}; {first or count} was billed"
        counts.conflicts = (*counts.conflicts, message)


@lru_cache(maxsize=1024)
def _classify_layout(prefix: str, names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """Return each of `names` that may be billed, with its `Counts` field. This is the cached plan for one layout."""
    if prefix.count(".") > _MAX_DEPTH:
        raise BadRowError(f"the usage is nested more than {_MAX_DEPTH} levels deep")
    return tuple((name, field) for name in names if (field := classify_usage_field(f"{prefix}{name}")) != UNBILLED)


def _collect_fields(
    fields: Mapping[str, Any], prefix: str, values: dict[str, Any], repeats: list[tuple[str, int]]
) -> None:
    for name, field in _classify_layout(prefix, tuple(fields)):
        value = fields[name]
        if not value and (value is None or field not in PRIMARY_COUNTS):
            continue
        if value.__class__ is int and field in _COUNT_FIELDS and 0 <= value <= MAX_TOKENS:
            if values.setdefault(field, value) != value:
                repeats.append((field, value))
        elif isinstance(value, dict):
            _collect_fields(value, f"{prefix}{name}.", values, repeats)
        elif field in SETTINGS and isinstance(value, str):
            values[field] = _get_enum_name(value)
        elif isinstance(value, list) and all(map(_is_object, value)):
            _collect_items([get_fields(item, "usage") for item in value], f"{prefix}{name}.", values, repeats)
        elif _is_object(value):
            _collect_fields(get_fields(value, "usage"), f"{prefix}{name}.", values, repeats)
        elif field in _COUNT_FIELDS:
            _collect_fields({name: _convert_count(value, f"{prefix}{name}")}, prefix, values, repeats)
        elif is_nonzero_number(value):
            add_unknown_field(values, f"{prefix}{name}")


def _collect_items(
    items: list[dict[str, Any]], prefix: str, values: dict[str, Any], repeats: list[tuple[str, int]]
) -> None:
    """Read `[{"modality": "AUDIO", "tokenCount": 5}]` as `{"audio": {"tokenCount": 5}}`, and sum items of one kind."""
    if prefix == "iterations.":
        _collect_iterations(items, values)
        return
    sums: dict[str, int] = {}
    for item in items:
        kind = next((_get_enum_name(item[key]) for key in _DISCRIMINATORS if item.get(key)), "item")
        kind = "text" if kind == "modality_unspecified" else kind
        for name, value in item.items():
            if name not in _DISCRIMINATORS and is_nonzero_number(value):
                path = f"{kind}.{name}"
                sums[path] = sums.get(path, 0) + (_convert_count(value, prefix + path) if "oken" in name else 1)
    _collect_fields(sums, prefix, values, repeats)


def _collect_iterations(items: list[dict[str, Any]], values: dict[str, Any]) -> None:
    iterations = [Iteration(str(item.get("type")), str(item.get("model") or ""), parse_counts(item)) for item in items]
    values["iterations"] = iterations
    for iteration in iterations:
        for name in iteration.counts.unknown_fields:
            add_unknown_field(values, f"iterations.{name}")


@opaque
def _convert_count(value: object, path: str) -> int:
    """Return a count that was logged as text or as a whole float."""
    try:
        return msgspec.convert(value, Count, strict=False) or 0
    except msgspec.ValidationError as error:
        raise BadRowError(f"invalid usage field {path[:_MAX_NAME_LENGTH]}: {error}") from None


def _is_object(value: object) -> bool:
    return isinstance(value, dict) or (hasattr(value, "__dict__") and not isinstance(value, str | int))


def _get_enum_name(member: object) -> str:
    """Return the lower-case name of a member, which an SDK has as an enum and JSON as text."""
    return str(member).rpartition(".")[2].lower()
