"""Inferring from the rows whether the input count includes cached tokens, for sources with no fixed convention."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from enum import Enum, auto
from functools import lru_cache

from cachebill.core.call import Call
from cachebill.core.problems import BadRowError, CachebillError
from cachebill.logs.reader import ParseContext
from cachebill.logs.records.counts import set_call_usage
from cachebill.logs.specialization import specialize
from cachebill.providers.usage.counts import Counts
from cachebill.providers.usage.normalization import compute_output_tokens

_SAMPLE_ROW_COUNT = 5000
"""Buffered rows are judged at each multiple of this number, and at the end of the file."""
_MIN_EARLY_ROW_COUNT = 20
"""A group with fewer rows is judged only at the end of the file."""
_MIN_EXCLUSIVE_FRACTION = 0.1

type _Group = tuple[str, str]
"""A logger and a model family. A table that was filled from two SDKs has the convention of each."""


class _Signal(Enum):
    """What one row shows."""

    NOTHING = auto()
    TOTAL_INCLUDES = auto()
    """The total is input plus output."""
    TOTAL_ADDS = auto()
    """The total is input plus cached tokens plus output."""
    INPUT_TOO_SMALL = auto()
    """The input count is less than the cached tokens."""


class TokenConventionDetector:
    """Buffers calls, in order, until their group has shown its convention, and then sets their usage.

    `usual` is whether the format's input normally includes cached tokens; None if it has no norm.
    """

    def __init__(self, context: ParseContext, usual: bool | None) -> None:
        self.context, self.usual = context, usual
        self._buffer: list[tuple[Call, Counts, _Group | None]] = []
        self._signals: defaultdict[_Group, Counter[_Signal]] = defaultdict(Counter)
        self._is_inclusive: dict[_Group, bool] = {}

    @property
    def is_buffering(self) -> bool:
        return bool(self._buffer)

    def create_probe(self, context: ParseContext) -> TokenConventionDetector:
        """Return a detector that reports to `context` and has the conventions that this one has inferred."""
        probe = TokenConventionDetector(context, self.usual)
        probe._is_inclusive = dict(self._is_inclusive)
        probe._signals.update({group: self._signals[group] for group in self._is_inclusive})
        return probe

    def add_call(self, call: Call, counts: Counts, logger: str = "") -> Iterable[Call]:
        """Add the call on the context's current line, and return the calls whose usage is now known."""
        group = None
        if _depends_on_convention(counts):
            group = logger, _get_model_family(call.endpoint.model)
        if group and group not in self._is_inclusive:
            self._signals[group][_classify_row(counts)] += 1
        elif not self._buffer:
            return self._apply_convention(call, counts, group)
        call.line = self.context.line
        self._buffer.append((call, counts, group))
        is_ready = len(self._buffer) % _SAMPLE_ROW_COUNT == 0 and not self._decide_groups(_MIN_EARLY_ROW_COUNT)
        return self._flush_buffer() if is_ready else ()

    def flush_calls(self) -> Iterator[Call]:
        """Return the buffered calls. Raises `CachebillError` if the rows of a group show no convention."""
        if undecided_groups := self._decide_groups(min_row_count=1):
            call, counts, _ = next(row for row in self._buffer if row[2] in undecided_groups)
            raise CachebillError(
                f"{self.context.file}:{call.line}: cannot tell whether the input count ({counts.input:,}) includes the "
                f"cached tokens ({counts.cached:,}). Say which with --input-includes-cache or --input-excludes-cache."
            )
        return self._flush_buffer()

    def _decide_groups(self, min_row_count: int) -> list[_Group]:
        """Infer the convention of each group that has enough rows, and return the groups that remain undecided."""
        for group, signals in self._signals.items():
            is_due = group not in self._is_inclusive and signals.total() >= min_row_count
            if is_due and (is_inclusive := self._infer_convention(group, signals)) is not None:
                self._is_inclusive[group] = is_inclusive
        return [group for group in self._signals if group not in self._is_inclusive]

    def _infer_convention(self, group: _Group, signals: Counter[_Signal]) -> bool | None:
        if self.usual is None and self.context.settings.input_includes_cache is not None:
            return self.context.settings.input_includes_cache
        row_count, inclusive_count = signals.total(), signals[_Signal.TOTAL_INCLUDES]
        exclusive_count = signals[_Signal.INPUT_TOO_SMALL] + signals[_Signal.TOTAL_ADDS]
        # A few odd rows, such as failed calls logged with no input, overturn neither a norm nor the other rows' totals.
        is_significant = exclusive_count >= min(row_count / 2, max(2, _MIN_EXCLUSIVE_FRACTION * row_count))
        if 2 * exclusive_count > row_count or (is_significant and not inclusive_count and self.usual is None):
            if not signals[_Signal.TOTAL_ADDS]:
                self.context.notices.add(
                    f"Input counts for {group[1] or 'unnamed'} models are smaller than their cached tokens, "
                    "so they were taken to exclude those."
                )
            return False
        is_contradicted = signals[_Signal.INPUT_TOO_SMALL] and (is_significant or inclusive_count <= exclusive_count)
        return True if inclusive_count and not is_contradicted else self.usual

    def _flush_buffer(self) -> Iterator[Call]:
        rows, self._buffer, current_line = self._buffer, [], self.context.line
        for call, counts, group in rows:
            self.context.line = call.line
            yield from self._apply_convention(call, counts, group)
        self.context.line = current_line

    def _apply_convention(self, call: Call, counts: Counts, group: _Group | None) -> tuple[Call, ...]:
        """Return `call` with its usage, or skip it if `counts` contradicts the convention."""
        is_inclusive = self._is_inclusive[group] if group else True
        # A logger's total may exclude cached tokens as its input does, and must not then override the convention.
        ignores_total = group is not None and not is_inclusive and not self._signals[group][_Signal.TOTAL_ADDS]
        try:
            return (self._add_usage(call, counts, is_inclusive, ignores_total),)
        except BadRowError as error:
            self.context.skip_row(str(error))
            return ()

    @specialize
    def _add_usage(self, call: Call, counts: Counts, is_inclusive: bool, ignores_total: bool) -> Call:
        call, counts = copy(call), copy(counts)
        if ignores_total:
            counts.output, counts.reasoning, counts.thoughts, counts.total = compute_output_tokens(counts), 0, 0, None
        set_call_usage(call, counts, self.context, input_includes_cache=is_inclusive)
        return call


def suggests_exclusive_input(counts: Counts) -> bool:
    """Return whether `counts` is evidence that the input count excludes cached tokens."""
    return _depends_on_convention(counts) and _classify_row(counts) in (_Signal.TOTAL_ADDS, _Signal.INPUT_TOO_SMALL)


def _depends_on_convention(counts: Counts) -> bool:
    return counts.input is not None and counts.uncached is None and bool(counts.cached)


def _classify_row(counts: Counts) -> _Signal:
    logged_input, cached = counts.input or 0, counts.cached
    remainder = (counts.total or -1) - logged_input - compute_output_tokens(counts)
    if remainder == cached:
        return _Signal.TOTAL_ADDS
    if logged_input < cached:
        return _Signal.INPUT_TOO_SMALL
    return _Signal.NOTHING if remainder else _Signal.TOTAL_INCLUDES


@lru_cache(maxsize=1024)
def _get_model_family(model: str) -> str:
    words = re.findall("[a-z]{3,}", model.lower().rpartition("/")[2])
    return "claude" if "claude" in words else words[0] if words else model
