"""Langfuse: a downloaded trace, a page from its API, or an export of observations.

Its usage details are disjoint: `input` excludes cached and media tokens, and `output` excludes reasoning.
"""

import re
from collections.abc import Iterable, Iterator

from cachebill.core.call import Call
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant
from cachebill.logs.labels import Fields, select_listed_tags, select_tags
from cachebill.logs.reader import ParseContext
from cachebill.logs.records.attributes import (
    ATTRIBUTE_NAMES,
    find_response_id,
    find_role,
    normalize_span_fields,
    parse_role,
    select_attribute_tags,
    select_field_attributes,
)
from cachebill.logs.records.bodies import find_rate_settings
from cachebill.logs.records.cells import to_text
from cachebill.logs.records.columns import is_unknown_count
from cachebill.logs.records.nesting import (
    Record,
    get_object,
    normalize_keys,
    parse_json_text,
    parse_objects,
    require_object,
)
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.records.spans import SpanTree, build_span_call
from cachebill.logs.specialization import specialize
from cachebill.providers.usage.counts import Counts, parse_counts
from cachebill.providers.usage.normalization import compute_output_tokens
from cachebill.providers.usage.spellings import get_count_field

_COLUMN_NAMES = {
    "model": "model providedmodelname",
    "time": "starttime",
    "end": "endtime",
    "session": "sessionid",
    "version": "version release",
    "cost": "totalcost calculatedtotalcost",
    "user": "userid",
    "tag.environment": "environment",
    "tag.release": "release",
    "tag.name": "name",
}
_COLUMNS = " ".join(_COLUMN_NAMES.values()).split()
_LEGACY_COUNTS = ("prompttokens", "completiontokens", "totaltokens", "inputusage", "outputusage", "totalusage")
_TRACE_FIELDS = {name: name for name in ("sessionId", "userId", "release")} | {
    "tags": "traceTags",
    "metadata": "traceMetadata",
}
_PRICING_TIER = re.compile(r"(?i)priority|flex|batch|fast")
_SUBTRACTED_DETAIL = re.compile(r"(input|output)_(text|audio|image|video|(accepted|rejected)_prediction)(_tokens)?")
_RESELLERS = ("azure", "groq", "fireworks", "together", "cerebras", "openrouter")
"""The values of LangChain's `ls_provider` that name a host, and not only the SDK that was used."""
_CHANGING_METADATA = ("ls_", "langgraph_")


class LangfuseReader(RecordReader):
    client = "langfuse"
    column_names = ATTRIBUTE_NAMES | {
        field: f"{columns} {ATTRIBUTE_NAMES.get(field, '')}" for field, columns in _COLUMN_NAMES.items()
    }
    signature_keys = (
        "traceId startTime usageDetails",
        "traceId startTime parentObservationId",
        "traceId startTime type usage",
    )

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._span_tree = SpanTree(context, is_disjoint=True)

    @staticmethod
    def list_records(row: Record) -> list[Record]:
        if "observations" not in row and "trace" not in row:
            return RecordReader.list_records(row)
        trace = get_object(row, "trace") or row
        inherited = {column: trace[name] for name, column in _TRACE_FIELDS.items() if trace.get(name)}
        observations = parse_objects(row.get("observations") or trace.get("observations"))
        return [observation | inherited for observation in observations]

    @specialize
    def read_record(self, record: Record) -> Iterable[Call]:
        row = normalize_keys(record)
        if "type" not in row and "usagedetails" not in row:
            raise BadRowError("expected a Langfuse observation, but the row has no type")
        metadata = get_object(row, "metadata")
        attributes = select_field_attributes(get_object(metadata, "attributes"))
        role = find_role(attributes) or parse_role(row.get("type", "generation"))
        self._span_tree.add_span(row.get("traceid"), row.get("id"), to_text(row.get("parentobservationid")), role)
        fields, _ = self.read_fields(_get_descriptive_columns(row, attributes))
        counts = self._read_counts(row, attributes)
        if counts.has_input or (role == "call" and "model" in fields):
            fields = find_rate_settings(row.get("output"), row.get("modelparameters"), metadata) | fields
            if (provider := to_text(metadata.get("ls_provider"))) in _RESELLERS:
                fields.setdefault("provider", provider)
            normalize_span_fields(fields, _get_scope(metadata))
            _apply_pricing_tier(fields, get_constant(to_text(row.get("usagepricingtiername"))))
            counts.ttl = counts.ttl or fields.get("ttl", "")
            call = self.build_call(_collect_tags(row, metadata) | fields, counts)
            call.response_id = call.response_id or find_response_id(row.get("output"), row.get("id"))
            if role in ("agent", "tool"):
                counts.output = None  # Langfuse may have estimated it from the text, so it is no sum of its calls.
            has_failed, settings = row.get("level") == "ERROR", self.context.settings
            self._span_tree.add_call(build_span_call(call, counts, role, has_failed, settings, is_disjoint=True))
        return ()

    def flush_calls(self) -> Iterator[Call]:
        return self._span_tree.flush_calls()

    def _read_counts(self, row: Record, attributes: Record) -> Counts:
        if usage := require_object(row, "usagedetails") or get_object(row, "usage"):
            counts = parse_counts(usage)
        else:
            _, counts = self.read_fields({f"{name}.tokens": row.get(name) for name in _LEGACY_COUNTS})
        if not (
            counts.input or counts.uncached or counts.cached or counts.output or counts.total or counts.unknown_fields
        ):
            return Counts()  # Langfuse fills in zeros.
        if (unit := to_text(usage.get("unit") or row.get("unit")).upper()) not in ("", "TOKENS"):
            counts.unknown_fields = (*counts.unknown_fields, f"unit {unit[:20]}")
        _undo_subtractions(counts, usage, _parse_span_counts(attributes))
        return counts


def _get_descriptive_columns(row: Record, attributes: Record) -> Record:
    """Return an observation's fields other than counts, with those of the span that it was made from."""
    columns = {name: row[name] for name in _COLUMNS if name in row}
    if "total" in (costs := get_object(row, "costdetails")):
        columns["totalcost"] = costs["total"]
    return {name: value for name, value in attributes.items() if not _is_count(name)} | columns


def _is_count(name: str) -> bool:
    return bool(get_count_field(name)) or is_unknown_count(name)


def _parse_span_counts(attributes: Record) -> Counts:
    """Return the counts of the original span. They are secondary evidence, so an invalid one is not an error."""
    try:
        return parse_counts({name: value for name, value in attributes.items() if get_count_field(name)})
    except BadRowError:
        return Counts()


def _undo_subtractions(counts: Counts, usage: Record, span_counts: Counts) -> None:
    """Make `counts.input` all the uncached input and `counts.output` all the output, and check the total.

    Langfuse subtracts each detail from the input or output count, except when it copies a span's counts unchanged.
    """
    details = {"input": 0, "output": 0}
    for name, count in usage.items():
        if count.__class__ is int and (match := _SUBTRACTED_DETAIL.fullmatch(name)):
            details[match[1]] += count
    is_input_copied = counts.input is not None and counts.input == span_counts.input and counts.cached <= counts.input
    if counts.input is not None and not is_input_copied:
        counts.input += _limit_to_total(counts, details["input"], details["output"])
    if counts.output is not None and counts.output == span_counts.output and counts.reasoning <= counts.output:
        counts.reasoning = 0
    elif counts.output is not None:
        counts.output += _limit_to_total(counts, details["output"], 0)
        counts.output, counts.reasoning, counts.thoughts = (
            compute_output_tokens(counts, output_excludes_reasoning=True),
            0,
            0,
        )
    if is_input_copied:
        counts.input, counts.total = (counts.input or 0) - counts.cached, None
    elif counts.total == sum(count for name, count in usage.items() if count.__class__ is int and name != "total"):
        counts.total = None  # Langfuse's own sum, which counts a write under both its names.


def _limit_to_total(counts: Counts, detail_count: int, reserved_count: int) -> int:
    """Return as much of `detail_count` as the total has room for. The rest was never subtracted, or was cached."""
    if not counts.total:
        return detail_count
    accounted = (counts.input or 0) + counts.cached + (counts.output or 0) + counts.reasoning + reserved_count
    return min(detail_count, max(counts.total - accounted, 0))


def _apply_pricing_tier(fields: Fields, tier_name: str) -> None:
    """Take the tier from the name of the price that Langfuse matched, if the parameters do not give it."""
    if "tier" not in fields and "speed" not in fields and (match := _PRICING_TIER.search(tier_name)):
        is_fast_mode = match[0].lower() == "fast" and "claude" in fields.get("model", "")
        fields["speed" if is_fast_mode else "tier"] = match[0].lower()


def _get_scope(metadata: Record) -> str:
    """Return the instrumentation's name. The LangChain callback has no scope, but adds metadata of its own."""
    return "langchain" if "ls_provider" in metadata else to_text(get_object(metadata, "scope").get("name"))


def _collect_tags(row: Record, metadata: Record) -> Fields:
    """Return the tags of an observation, which override those of its trace."""
    tags = select_attribute_tags(get_object(metadata, "resourceAttributes") | get_object(metadata, "attributes"))
    entries = get_object(row, "tracemetadata") | metadata
    tags |= select_tags({key: entries[key] for key in entries if not key.startswith(_CHANGING_METADATA)})
    for column in ("tracetags", "tags"):
        if isinstance(listed := parse_json_text(row.get(column)), list):
            tags |= select_listed_tags(listed)
    return tags
