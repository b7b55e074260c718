"""The encodings of a span: OTLP JSON, Jaeger JSON, and a row of a table or a console exporter."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from msgspec import Struct

from cachebill.core.symbols import opaque
from cachebill.logs.records.attributes import (
    is_relevant,
)
from cachebill.logs.records.cells import to_text
from cachebill.logs.records.nesting import (
    Record,
    flatten_members,
    get_object,
    may_hold_usage_json,
    parse_json_text,
    parse_objects,
    require_objects,
)

_RESOURCE_KEYS = ("resourceSpans", "resource_spans", "batches", "resourceLogs", "resource_logs")
_SCOPE_KEYS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "scopeLogs", "scope_logs")
_SPAN_ID_KEYS = ("spanId", "span_id", "spanID", "context.span_id", "context")
_COLUMN_PREFIX = "attributes."


class Span(Struct, kw_only=True, gc=False):
    """A span or a log event in any of the encodings, with only the relevant attributes."""

    trace_id: object
    span_id: object
    parent_id: object
    start: object
    end: object
    has_failed: bool
    attributes: Record
    resource: Record
    scope: str
    is_event: bool = False


def is_otlp(record: Record) -> bool:
    return list in map(type, map(record.get, _RESOURCE_KEYS)) or (
        "result" in record and "resourceSpans" in get_object(record, "result")
    )


def is_jaeger(record: Record) -> bool:
    return "traceID" in record and isinstance(record.get("spans"), list)


def is_span(record: Record) -> bool:
    return any(name in record for name in _SPAN_ID_KEYS) and any(name.startswith("attributes") for name in record)


def _get_first(record: Record, *names: str) -> Any:
    for name in names:
        if value := record.get(name):
            return value
    return None


@opaque
def _select_attributes(key_values: object, is_selected: Callable[[str], bool] = is_relevant) -> Record:
    """Return the relevant attributes in a list of keys and values. The others differ from span to span."""
    return {
        key: attribute.get("value")
        for attribute in require_objects(key_values, "the attributes")
        if type(key := attribute.get("key")) is str and is_selected(key)
    }


@opaque
def _select_labels(key_values: object) -> Record:
    """Return the attributes of a resource. They hold no counts, so an invalid list is not an error."""
    return _select_attributes(parse_objects(key_values)) if key_values else {}


def _parse_values(attributes: Record) -> Record:
    return {key: _parse_any_value(value) for key, value in attributes.items()}


def _parse_any_value(value: object) -> Any:
    """Return the plain value of an attribute.

    OTLP wraps each value in an object that names its type, and encodes integers as text. Jaeger does neither.
    """
    if not isinstance(value, dict):
        return value
    if "arrayValue" in value:
        return list(map(_parse_any_value, parse_objects(get_object(value, "arrayValue").get("values"))))
    content = next(iter(value.values()), None)
    return _parse_integer(content) if "intValue" in value else content


@opaque
def _parse_integer(content: object) -> object:
    return int(content) if type(content) is str and content.isdecimal() and len(content) < 20 else content


def iter_otlp_spans(record: Record) -> Iterator[tuple[Record, Record, object, bool]]:
    """Yield each span or log event, with its resource's attributes, its scope and whether it is an event."""
    record = (get_object(record, "result") if "result" in record else None) or record
    for key in filter(record.__contains__, _RESOURCE_KEYS):
        for batch in require_objects(record[key], key):
            resource = _select_labels(get_object(batch.get("resource")).get("attributes"))
            for scope_spans in require_objects(
                batch.get("scopeSpans") or _get_first(batch, *_SCOPE_KEYS), "the scopes"
            ):
                get = scope_spans.get
                scope = get("scope") or get("instrumentationLibrary")
                for span in require_objects(get("spans"), "the spans"):
                    yield span, resource, scope, False
                if log_records := get("logRecords") or get("log_records"):
                    yield from (
                        (event, resource, scope, True) for event in require_objects(log_records, "the log records")
                    )


def parse_otlp_span(record: Record, resource: Record, scope: object, is_event: bool) -> Span:
    """Return the span for an item of `iter_otlp_spans`."""
    span = _parse_span(record, _parse_values(resource), to_text(get_object(scope).get("name")))
    if is_event:
        span.start = _get_first(record, "timeUnixNano", "time_unix_nano", "observedTimeUnixNano")
        span.parent_id, span.is_event = span.span_id, True
    return span


def parse_span_row(record: Record) -> Span:
    """Return the span in a row of its own, as Phoenix and the console exporter write it."""
    return _parse_span(record, {}, "")


def _parse_span(span: Record, resource: Record, scope: str) -> Span:
    """Return a span from OTLP, or from a row of its own."""
    get, context = span.get, get_object(span, "context")
    members = parse_json_text(get("attributes"))
    if isinstance(members, list) or (not isinstance(members, dict) and to_text(members)):
        attributes = _parse_values(_select_attributes(members))
    else:
        attributes, resource = _parse_attribute_columns(span), get_object(span, "resource", "attributes") or resource
    status = get("status_code") or _get_first(get_object(span, "status"), "code", "status_code")
    return Span(
        trace_id=get("traceId") or get("trace_id") or get("context.trace_id") or context.get("trace_id"),
        span_id=get("spanId") or get("span_id") or get("context.span_id") or context.get("span_id"),
        parent_id=get("parentSpanId") or get("parent_span_id") or get("parent_id"),
        start=get("startTimeUnixNano") or get("start_time_unix_nano") or get("start_time"),
        end=get("endTimeUnixNano") or get("end_time_unix_nano") or get("end_time"),
        has_failed=status in (2, "ERROR", "STATUS_CODE_ERROR"),
        attributes=attributes,
        resource=resource,
        scope=scope,
    )


def _parse_attribute_columns(span: Record) -> Record:
    """Return a row's attributes.

    Phoenix's tables have a column for each attribute, and a console exporter has one object for all.
    """
    attributes: Record = {}
    for name in span:
        if name.startswith("attributes"):
            attributes |= _flatten_column(name, span[name])
    if kind := span.get("span_kind"):
        attributes.setdefault("openinference.span.kind", kind)
    return attributes


def _flatten_column(name: str, value: object) -> Record:
    """Return the relevant attributes in one column."""
    if name == "attributes":
        return _flatten_object(name, get_object(value))
    if isinstance(value, dict) or (isinstance(value, str) and may_hold_usage_json(name) and "{" in value):
        return _flatten_object(name, value)
    attribute = name.removeprefix(_COLUMN_PREFIX)
    return {attribute: value} if attribute != name and is_relevant(attribute) else {}


@opaque
def _flatten_object(name: str, value: object) -> Record:
    return {
        attribute: member
        for path, member in flatten_members({name: value}).items()
        if path.startswith(_COLUMN_PREFIX) and is_relevant(attribute := path.removeprefix(_COLUMN_PREFIX))
    }


def parse_jaeger_span(span: Record, trace_id: object, processes: object) -> Span:
    process = _select_process(processes, span.get("processID"))
    tags = _select_attributes(span.get("tags"), _is_jaeger_tag)
    references = parse_objects(span.get("references"))
    parent_ids = (reference.get("spanID") for reference in references if reference.get("refType") == "CHILD_OF")
    start, duration = span.get("startTime"), span.get("duration")
    return Span(
        trace_id=trace_id,
        span_id=span.get("spanID"),
        parent_id=next(parent_ids, span.get("parentSpanID")),
        start=start,
        end=start + duration if start.__class__ is duration.__class__ is int else None,
        has_failed=tags.get("error") in (True, "true"),
        attributes={name: tags[name] for name in tags if is_relevant(name)},
        resource=_parse_values(_select_labels(process.get("tags"))) | {"service.name": process.get("serviceName")},
        scope=to_text(_get_first(tags, "otel.scope.name", "otel.library.name")),
    )


@lru_cache(maxsize=16384)
def _is_jaeger_tag(key: str) -> bool:
    return key in ("error", "otel.scope.name", "otel.library.name") or is_relevant(key)


@opaque
def _select_process(processes: object, process_id: object) -> Record:
    return get_object(processes, to_text(process_id))
