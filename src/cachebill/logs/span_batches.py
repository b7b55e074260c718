"""The spans of a file as columns, and the rules for which of them repeat another's usage.

A span's key is a digest of its trace and span ids.
"""

from array import array
from collections.abc import Container, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Literal

from msgspec import Struct, field

Role = Literal["call", "agent", "tool", ""]

HAS_USAGE, IS_SUM, HAS_FAILED, IS_REMOVED = 1, 2, 4, 8
"""The flags of a span. An agent's or a tool's usage is a sum. `HAS_FAILED` is set only on a span with no usage.

`IS_REMOVED` marks a duplicate of a span in its own batch. It has no call, but a span in another batch may duplicate it.
"""

MAX_TRACE_DEPTH = 1000
_create_column = partial(array, "Q")


class SpanBatch(Struct):
    """The spans of one file, or of one byte range of it."""

    file: str
    line_offset: int = 0
    keys: array[int] = field(default_factory=_create_column)
    """Of the spans that have usage or are calls."""
    flags: bytes = b""
    call_ids: array[int] = field(default_factory=_create_column)
    lines: array[int] = field(default_factory=_create_column)
    output_counts: array[int] = field(default_factory=_create_column)
    """As `SpanCall.output_count`."""
    child_keys: array[int] = field(default_factory=_create_column)
    """Of every span that has a parent."""
    parent_keys: array[int] = field(default_factory=_create_column)
    tool_keys: set[int] = set()
    reported_keys: set[int] = set()
    """Of the spans whose usage caused a problem or a gap."""
    needs_whole_file: bool = False
    """How some span was read depends on the other spans of its file."""


def find_duplicate_spans(flags: Mapping[int, int], parents: Mapping[int, int], tool_keys: Container[int]) -> set[int]:
    """Return the keys of the spans in `flags` that wrap or sum another one, or that only repeat an ancestor's usage."""
    if flags.keys().isdisjoint(parents.values()):
        return set()
    duplicates = set()
    for key, span_flags in flags.items():
        ancestor_key, depth, is_inside_tool = parents.get(key, key), 0, key in tool_keys
        while ancestor_key != key and depth < MAX_TRACE_DEPTH:  # A corrupt file may have a cycle.
            if (ancestor_flags := flags.get(ancestor_key)) is not None:
                if ancestor_flags & IS_SUM:
                    duplicates.add(ancestor_key)
                elif not is_inside_tool:  # A call made by a tool is not the call that requested the tool.
                    duplicates.add(key if ancestor_flags & ~span_flags & HAS_USAGE else ancestor_key)
            is_inside_tool = is_inside_tool or ancestor_key in tool_keys
            ancestor_key, depth = parents.get(ancestor_key, key), depth + 1
    return duplicates


def find_duplicates_across(batches: Sequence[SpanBatch]) -> set[int]:
    """Return the keys of the spans that a span in another batch duplicates."""
    if len(batches) < 2 or not any(batch.parent_keys for batch in batches):
        return set()
    flags = dict(chain.from_iterable(zip(batch.keys, batch.flags, strict=True) for batch in batches))
    parents = dict(chain.from_iterable(zip(batch.child_keys, batch.parent_keys, strict=True) for batch in batches))
    return find_duplicate_spans(flags, parents, set().union(*(batch.tool_keys for batch in batches)))


def can_combine_batches(batches: Sequence[SpanBatch]) -> bool:
    """Return whether `batches`, the byte ranges of a file, give the result of reading it whole.

    They do not if a span is in two of them, or if one that was reported may only wrap a span in another.
    """
    if any(batch.needs_whole_file for batch in batches):
        return False
    reported_keys = set().union(*(batch.reported_keys for batch in batches))
    if reported_keys and not all(reported_keys.isdisjoint(batch.parent_keys) for batch in batches):
        return False
    return len(set().union(*(batch.keys for batch in batches))) == sum(len(batch.keys) for batch in batches)
