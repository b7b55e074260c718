"""The spans of a file that are calls. A call is often wrapped by a framework's span, and summed by an agent's."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import cast

import msgspec
from msgspec import Struct

from cachebill.core.call import Call, compute_digest
from cachebill.core.symbols import get_constant, opaque
from cachebill.logs.exchanges import UNKNOWN_TTL_NOTICE
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.records.conventions import TokenConventionDetector, suggests_exclusive_input
from cachebill.logs.records.counts import apply_counts, set_call_usage
from cachebill.logs.span_batches import HAS_FAILED, HAS_USAGE, IS_REMOVED, IS_SUM, Role, SpanBatch, find_duplicate_spans
from cachebill.providers.usage.counts import Counts

_encode_counts = opaque(msgspec.msgpack.Encoder().encode)
_decode_counts = msgspec.msgpack.Decoder(Counts).decode
_RUNNING_TOTAL_SCOPES = ("strands", "pydantic")
"""Instrumentations whose agent spans may include the usage of earlier runs."""


class SpanCall(Struct, gc=False):
    """A span that has usage or says that it is a call."""

    call: Call
    flags: int
    scope: str
    """The name of its instrumentation."""
    output_count: int = 0
    """An upper bound for a call. For a sum, what the calls below it must add up to."""
    counts: bytes = b""
    """Serialized to a fraction of their size, since a file may hold millions. Empty if they will not be needed."""
    has_usage_set: bool = False
    """False if setting the usage reports a problem or a gap, which must wait until the span is known to be a call."""
    has_unknown_ttl: bool = False
    suggests_exclusive_input: bool = False


class _SilentContext:
    """Notes that there is something to report, and reports nothing."""

    def __init__(self, settings: ReadSettings) -> None:
        self.settings, self.has_report = settings, False

    def report_problem(self, *_: object) -> None:
        self.has_report = True

    report_gap = report_problem


def build_span_call(
    call: Call,
    counts: Counts,
    role: Role,
    has_failed: bool,
    settings: ReadSettings,
    *,
    is_disjoint: bool,
    scope: str = "",
) -> SpanCall:
    """Return the span for `call`, with its usage set by the format's usual convention.

    `is_disjoint` says that no count includes another. Otherwise the input usually includes cached tokens.
    """
    flags = (HAS_USAGE if counts.has_input else HAS_FAILED * has_failed) | IS_SUM * (role in ("agent", "tool"))
    span = SpanCall(call, flags, get_constant(scope))
    if flags & (IS_SUM | HAS_FAILED):
        span.output_count = 0 if span.scope.startswith(_RUNNING_TOTAL_SCOPES) else counts.output or 0
        return span
    span.suggests_exclusive_input = not is_disjoint and suggests_exclusive_input(counts)
    if not span.suggests_exclusive_input:
        billed_call, context = copy(call), _SilentContext(settings)
        unknown_ttl_tokens = apply_counts(
            billed_call,
            counts,
            cast("ParseContext", context),
            input_includes_cache=not is_disjoint,
            output_excludes_reasoning=is_disjoint,
        )
        if not context.has_report:
            span.call, span.has_usage_set, span.has_unknown_ttl = billed_call, True, bool(unknown_ttl_tokens)
    if span.has_usage_set:
        span.output_count = span.call.usage.output
    else:
        span.output_count = (counts.output or 0) + counts.reasoning + counts.thoughts
    if not (is_disjoint and span.has_usage_set):
        span.counts = _encode_counts(counts)
    return span


class SpanTree:
    """Buffers a file's spans. An exporter writes a span when it ends, so none can be classified until all are read."""

    def __init__(self, context: ParseContext, *, is_disjoint: bool) -> None:
        self._context, self._is_disjoint = context, is_disjoint
        self.batch = SpanBatch(context.file)
        context.joins.span_batches.append(self.batch)
        self._spans: dict[int, SpanCall] = {}
        self._last_key = 0
        self._may_exclude_cache = False

    def add_span(self, trace_id: object, span_id: object, parent_id: object, role: Role) -> None:
        """Record the position of any span in its trace."""
        batch = self.batch
        if span_id:
            key = self._last_key = compute_digest(f"{trace_id}/{span_id}")
        else:
            key = self._last_key = compute_digest(f"{batch.file}/{self._context.line}/{len(self._spans)}")
            batch.needs_whole_file = True
        if parent_id:
            batch.child_keys.append(key)
            batch.parent_keys.append(compute_digest(f"{trace_id}/{parent_id}"))
        if role == "tool":
            batch.tool_keys.add(key)

    def add_call(self, span: SpanCall) -> None:
        """Buffer the span that was added last."""
        call, key = span.call, self._last_key
        call.response_id, call.line = call.response_id or key, self._context.line
        if key in self._spans:
            self._context.duplicates += 1
        if span.suggests_exclusive_input:
            self._may_exclude_cache = self.batch.needs_whole_file = True
        self._spans[key] = span

    def flush_calls(self) -> Iterator[Call]:
        """Yield the calls of the innermost spans."""
        last_line, spans = self._context.line, self._remove_duplicates()
        calls = ((key, span) for key, span in spans.items() if not span.flags & (IS_SUM | HAS_FAILED))
        yield from self._infer_convention(calls) if self._may_exclude_cache else self._keep_convention(calls)
        self._context.line = last_line

    def _remove_duplicates(self) -> dict[int, SpanCall]:
        """Return the spans that no other duplicates, and record all spans in `batch`."""
        batch, spans, self._spans = self.batch, self._spans, {}
        batch.keys.fromlist(list(spans))
        batch.call_ids.fromlist([span.call.response_id for span in spans.values()])
        batch.lines.fromlist([span.call.line for span in spans.values()])
        batch.output_counts.fromlist([span.output_count for span in spans.values()])
        flags = {key: span.flags for key, span in spans.items()}
        parents = dict(zip(batch.child_keys, batch.parent_keys, strict=True))
        for key in find_duplicate_spans(flags, parents, batch.tool_keys):
            self._context.duplicates += spans.pop(key).flags & HAS_USAGE
            flags[key] |= IS_REMOVED
        batch.flags = bytes(flags.values())
        return spans

    def _keep_convention(self, spans: Iterable[tuple[int, SpanCall]]) -> Iterator[Call]:
        context, is_disjoint = self._context, self._is_disjoint
        for key, span in spans:
            if span.has_unknown_ttl:
                context.notices.add(UNKNOWN_TTL_NOTICE)
            elif not span.has_usage_set:
                context.line = span.call.line
                self.batch.reported_keys.add(key)
                counts = _decode_counts(span.counts)
                set_call_usage(
                    span.call,
                    counts,
                    context,
                    input_includes_cache=not is_disjoint,
                    output_excludes_reasoning=is_disjoint,
                )
            yield span.call

    def _infer_convention(self, spans: Iterable[tuple[int, SpanCall]]) -> Iterator[Call]:
        detector = TokenConventionDetector(self._context, usual=True)
        for _, span in spans:
            self._context.line = span.call.line
            yield from detector.add_call(span.call, _decode_counts(span.counts), span.scope)
        yield from detector.flush_calls()
