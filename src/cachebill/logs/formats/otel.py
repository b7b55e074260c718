"""OpenTelemetry spans and log events: OTLP JSON, Jaeger JSON, or a span per row from a console exporter or Phoenix.

The GenAI conventions and OpenInference both include cached tokens in the input count. Some instrumentations pass on
Anthropic's count, which excludes them, so the rows of each instrumentation scope may show otherwise.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from cachebill.core.call import Call, Detail
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import opaque
from cachebill.logs.exchanges import digest_id
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.records.attributes import (
    ATTRIBUTE_NAMES,
    find_response_id,
    find_role,
    normalize_span_fields,
    select_attribute_tags,
    select_field_attributes,
)
from cachebill.logs.records.fields import build_record_call, parse_amount_field
from cachebill.logs.records.nesting import (
    Record,
    require_objects,
)
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.records.span_encodings import (
    Span,
    is_jaeger,
    is_otlp,
    is_span,
    iter_otlp_spans,
    parse_jaeger_span,
    parse_otlp_span,
    parse_span_row,
)
from cachebill.logs.records.spans import SpanTree, build_span_call
from cachebill.logs.rows import iter_lines
from cachebill.logs.specialization import specialize
from cachebill.providers.usage.counts import Counts

_SAMPLE_BYTES = 2**16
_CLAUDE_CODE = "claude-code"


class OpenTelemetryReader(RecordReader):
    client = "opentelemetry"
    column_names = ATTRIBUTE_NAMES | {"time": "start", "end": "end", "charge": "gen_ai.usage.cost"}

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._span_tree = SpanTree(context, is_disjoint=False)

    @classmethod
    def matches_format(cls, row: Record) -> bool:
        return any(is_otlp(record) or is_jaeger(record) or is_span(record) for record in cls.list_records(row)[:1])

    @classmethod
    def can_split_file(cls, path: str, settings: ReadSettings) -> bool:
        """Return False if the first spans already show that the ranges would have to be read again as one."""
        reader = cls(ParseContext(settings))
        with open(path, "rb") as stream:
            for _, line in iter_lines(stream, _SAMPLE_BYTES):
                with suppress(BadRowError, ValueError, RecursionError):
                    list(reader.read(line))
        return not reader._span_tree.batch.needs_whole_file

    def read_record(self, record: Record) -> Iterable[Call]:
        if is_otlp(record):
            return self.context.read_items(iter_otlp_spans(record), self._add_otlp_span)
        if is_jaeger(record):
            trace_id, processes = record["traceID"], record.get("processes")
            spans = [(span, trace_id, processes) for span in require_objects(record["spans"], "the spans")]
            return self.context.read_items(spans, self._add_jaeger_span)
        if "resourceMetrics" in record:
            return ()  # The Collector may write all three signals to one file.
        return self._add_span_row(record)

    def flush_calls(self) -> Iterator[Call]:
        return self._span_tree.flush_calls()

    @specialize
    def _add_otlp_span(self, item: tuple[Record, Record, object, bool]) -> Iterable[Call]:
        return self._add_span(parse_otlp_span(*item))

    @specialize
    def _add_jaeger_span(self, item: tuple[Record, object, object]) -> Iterable[Call]:
        return self._add_span(parse_jaeger_span(*item))

    @specialize
    def _add_span_row(self, record: Record) -> Iterable[Call]:
        if not is_span(record):
            raise BadRowError("expected OpenTelemetry spans, but the row has none")
        return self._add_span(parse_span_row(record))

    def _add_span(self, span: Span) -> Iterable[Call]:
        role = find_role(span.attributes)
        if not span.is_event:
            self._span_tree.add_span(span.trace_id, span.span_id, span.parent_id, role)
        if not span.attributes:
            return ()
        attributes = span.resource | span.attributes
        fields, counts = self.read_fields(select_field_attributes(attributes) | {"start": span.start, "end": span.end})
        is_call = counts.output or counts.total or counts.unknown_fields or (role == "call" and not span.is_event)
        if not counts.has_input and not (is_call and "model" in fields):
            return ()
        normalize_span_fields(fields, span.scope)
        is_claude_code = _CLAUDE_CODE in (fields.get("framework"), fields.get("tag.app"))
        if is_claude_code and counts.uncached is None and "gen_ai.usage.input_tokens" not in attributes:
            counts.uncached, counts.input = counts.input, None  # Its own `input_tokens` is Anthropic's count.
        client = _CLAUDE_CODE if is_claude_code else self.client
        call = build_record_call(select_attribute_tags(attributes) | fields, self.context, client, summed=False)
        call.response_id = call.response_id or find_response_id(attributes.get("output.value"))
        if call.endpoint.provider == "openrouter" and (charge := parse_amount_field(fields, "charge", self.context)):
            call.detail, call.logged_usd = Detail(charged_usd=charge), ""
        # Claude Code's log event has only the request's id, which its span and its transcript also have.
        request_id = digest_id(fields.get("request_id", ""))
        if request_id and call.response_id:
            self.context.links.append((request_id, call.response_id))
        elif is_claude_code:
            call.response_id = call.response_id or request_id
        if span.is_event:
            call.time = call.time and call.time - call.duration  # The event is emitted when the call ends.
            parent_id = None if is_claude_code else span.parent_id
            self._span_tree.add_span(
                span.trace_id, _format_event_id(span.start, call.response_id, counts), parent_id, role
            )
        settings = self.context.settings
        self._span_tree.add_call(
            build_span_call(call, counts, role, span.has_failed, settings, is_disjoint=False, scope=span.scope)
        )
        return ()


@opaque
def _format_event_id(time: object, response_id: int, counts: Counts) -> str:
    return f"{time}/{response_id}/{counts}"
