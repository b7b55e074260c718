"""Character-level diff of two prompt blocks, and the type of each changed value."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import accumulate

from msgspec import Struct

from cachebill.core.chunks import get_chunks, split_into_chunks
from cachebill.core.node_store import get_common_prefix_length
from cachebill.core.prompt import Block, Chunk

type CharacterRange = tuple[int, int]
type FractionRange = tuple[float, float]


class ValueType(StrEnum):
    """What a changed range of text holds."""

    TIME = "time"
    DATE = "date"
    ID = "id"
    COUNTER = "counter"
    PATH = "path"
    NAME = "name"
    TEXT = "text"

    @property
    def noun_phrase(self) -> str:
        """The type as a sentence names it, such as `a date`."""
        irregular = {ValueType.ID: "an id", ValueType.NAME: "a name or other short value", ValueType.TEXT: "text"}
        return irregular.get(self, f"a {self}")


_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
VALUE_PATTERNS = {
    ValueType.TIME: re.compile(r"(?<![\d:])\d{1,2}:\d\d(?!\d)|\b1[5-9]\d{8}(?:\d{3})?\b"),
    ValueType.DATE: re.compile(
        rf"\b\d{{4}}[-/]\d\d[-/]\d\d\b|\b\d\d?[./]\d\d?[./]\d{{4}}\b|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH} \d{{4}}",
        re.IGNORECASE,
    ),
    ValueType.PATH: re.compile(r"(?<![\w/:<])(?:~|[A-Za-z]:)?[/\\][\w.-]+[/\\][\w./\\-]+"),
    ValueType.ID: re.compile(
        r"\b[0-9a-f]{8}-[0-9a-f-]{27}\b|(?<![^\W_])(?=[a-z]*\d)(?=\d*[a-z])[0-9a-z]{5,}", re.IGNORECASE
    ),
}
"""Values that often change between requests, in order of precedence."""

_MAX_VALUE_LENGTH = 160
_ASSUMED_VALUE_LENGTH = 32
"""The length assumed for a changed value when only its chunk is known."""
_MAX_VALUE_CHUNKS = 4
_EXCERPT_CONTEXT_LENGTH = 30


class TextEdit(Struct, frozen=True):
    """One range of characters that differs from the old block."""

    character_index: int
    value_type: ValueType
    is_exact: bool = True
    """False when the log has only fingerprints. `character_index` is then the start of a chunk."""
    old_text: str = ""
    new_text: str = ""
    """With `old_text`, an excerpt of the prompt. Output includes it only on request."""


class TextDiff(Struct, frozen=True):
    edits: tuple[TextEdit, ...] = ()
    common_ranges: tuple[FractionRange, ...] = ()
    """The unchanged ranges, as fractions of the new block's length."""

    @property
    def common_fraction(self) -> float:
        return sum(end - start for start, end in self.common_ranges)

    @property
    def common_prefix_fraction(self) -> float:
        return next((end for start, end in self.common_ranges[:1] if start == 0), 0)


def diff_blocks(old: Block, new: Block) -> TextDiff:
    """Return the edits from `old` to `new`: to the character if both have text, otherwise to the chunk."""
    old_chunks, new_chunks = get_chunks(old), get_chunks(new)
    if not (old_chunks and new_chunks):
        return TextDiff()
    length = sum([chunk.characters for chunk in new_chunks])
    chunk_changes = list(_diff_chunks(old_chunks, new_chunks))
    estimated_ranges = [_estimate_changed_range(*change, length) for change in chunk_changes]
    if old.text is None or new.text is None:
        edits = tuple(TextEdit(start, ValueType.TEXT, is_exact=False) for _, (start, _), _ in chunk_changes)
        return TextDiff(edits, _invert_ranges(estimated_ranges, length))
    text_changes = list(_diff_text(old.text, new.text))
    exact_ranges = [new_range for _, new_range in text_changes]
    # A close estimate is preferred, so that recordings with and without text give identical costs.
    estimate_error = abs(_sum_lengths(estimated_ranges) - _sum_lengths(exact_ranges))
    use_estimate = len(new_chunks) > _MAX_VALUE_CHUNKS and estimate_error <= 2 * _ASSUMED_VALUE_LENGTH
    edits = tuple(_build_edit(old.text, old_range, new.text, new_range) for old_range, new_range in text_changes)
    return TextDiff(edits, _invert_ranges(estimated_ranges if use_estimate else exact_ranges, length))


def get_excerpt(text: str, start: int, end: int) -> str:
    """Return the beginning of `text[start:end]` with some context on both sides."""
    context = _EXCERPT_CONTEXT_LENGTH
    return text[max(0, start - context) : min(end, start + 2 * context) + context]


def _get_common_affix_lengths(first: Sequence[object], second: Sequence[object]) -> tuple[int, int]:
    prefix_length = get_common_prefix_length(first, second)
    return prefix_length, get_common_prefix_length(first[prefix_length:][::-1], second[prefix_length:][::-1])


def _diff_chunks(old: Sequence[Chunk], new: Sequence[Chunk]) -> Iterator[tuple[CharacterRange, CharacterRange, int]]:
    """Yield the old range, the new range and the new chunk count of each change."""
    # With the common prefix and suffix left in, SequenceMatcher misaligns repetitive text.
    prefix, suffix = _get_common_affix_lengths(old, new)
    old_middle, new_middle = old[prefix : len(old) - suffix], new[prefix : len(new) - suffix]
    if set(old_middle).isdisjoint(new_middle):
        changes = [(0, len(old_middle), 0, len(new_middle))] if old_middle or new_middle else []
    else:
        opcodes = SequenceMatcher(None, old_middle, new_middle).get_opcodes()
        changes = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    start = sum([chunk.characters for chunk in new[:prefix]])
    old_offsets = [*accumulate([chunk.characters for chunk in old_middle], initial=start)]
    new_offsets = [*accumulate([chunk.characters for chunk in new_middle], initial=start)]
    for old_start, old_end, new_start, new_end in changes:
        old_range = old_offsets[old_start], old_offsets[old_end]
        yield old_range, (new_offsets[new_start], new_offsets[new_end]), new_end - new_start


def _estimate_changed_range(
    old_range: CharacterRange, new_range: CharacterRange, chunk_count: int, text_length: int
) -> CharacterRange:
    """Return `new_range`, narrowed to one value if few chunks changed and their length barely did.

    One chunk can be a tenth of its block, so the whole range would overstate a small edit.
    """
    start, end = new_range
    has_similar_length = abs(_sum_lengths([old_range]) - _sum_lengths([new_range])) <= _ASSUMED_VALUE_LENGTH
    if has_similar_length and chunk_count <= _MAX_VALUE_CHUNKS and end - start <= text_length / 2:
        value_length = min(end - start, _ASSUMED_VALUE_LENGTH)
        return (end - value_length, end) if end == text_length else (start, start + value_length)
    return new_range


def _diff_text(old: str, new: str) -> Iterator[tuple[CharacterRange, CharacterRange]]:
    """Yield the old range and the new range of each change."""
    outer_ranges = (start, old_end), (_, new_end) = _trim_ranges(old, (0, len(old)), new, (0, len(new)))
    if min(old_end, new_end) - start <= _MAX_VALUE_LENGTH:
        if old != new:
            yield outer_ranges
        return
    # Chunks are smallest at both ends of a text, so chunking the changed part again locates the outer edits best.
    for old_range, new_range, _ in _diff_chunks(
        split_into_chunks(old[start:old_end]), split_into_chunks(new[start:new_end])
    ):
        ranges = _trim_ranges(old, _shift_range(old_range, start), new, _shift_range(new_range, start))
        if _sum_lengths(ranges):
            yield ranges


def _trim_ranges(
    old: str, old_range: CharacterRange, new: str, new_range: CharacterRange
) -> tuple[CharacterRange, CharacterRange]:
    """Return both ranges without their common prefix and suffix."""
    prefix, suffix = _get_common_affix_lengths(old[slice(*old_range)], new[slice(*new_range)])
    return (old_range[0] + prefix, old_range[1] - suffix), (new_range[0] + prefix, new_range[1] - suffix)


def _build_edit(old: str, old_range: CharacterRange, new: str, new_range: CharacterRange) -> TextEdit:
    value_type = _detect_value_type(old, old_range, new, new_range)
    return TextEdit(new_range[0], value_type, True, get_excerpt(old, *old_range), get_excerpt(new, *new_range))


def _detect_value_type(old: str, old_range: CharacterRange, new: str, new_range: CharacterRange) -> ValueType:
    """Return the type of the changed value. A pattern must overlap the change in both texts, not just be near it."""
    old_value, new_value = old[slice(*old_range)], new[slice(*new_range)]
    if max(len(old_value), len(new_value)) > _MAX_VALUE_LENGTH:
        return ValueType.TEXT
    for value_type in VALUE_PATTERNS:
        if _overlaps_value(value_type, old, *old_range) and _overlaps_value(value_type, new, *new_range):
            return value_type
    if re.fullmatch(r"[\d.,]+", old_value + new_value):
        return ValueType.COUNTER
    is_short = max(len(old_value.split()), len(new_value.split())) <= 3
    return ValueType.NAME if old_value and new_value and is_short else ValueType.TEXT


def _overlaps_value(value_type: ValueType, text: str, start: int, end: int) -> bool:
    matches = VALUE_PATTERNS[value_type].finditer(text, max(0, start - _MAX_VALUE_LENGTH), end + _MAX_VALUE_LENGTH)
    # The time pattern stops before the seconds and their fraction.
    suffix_length = len(":00.000000") if value_type is ValueType.TIME else 0
    return any(match.start() <= end and start <= match.end() + suffix_length for match in matches)


def _shift_range(character_range: CharacterRange, offset: int) -> CharacterRange:
    return character_range[0] + offset, character_range[1] + offset


def _sum_lengths(ranges: Iterable[CharacterRange]) -> int:
    return sum(end - start for start, end in ranges)


def _invert_ranges(ranges: Sequence[CharacterRange], text_length: int) -> tuple[FractionRange, ...]:
    """Return the rest of the text, as fractions of `text_length`."""
    starts, ends = [0, *(end for _, end in ranges)], [*(start for start, _ in ranges), text_length]
    return tuple(
        (start / text_length, end / text_length) for start, end in zip(starts, ends, strict=True) if end > start
    )
