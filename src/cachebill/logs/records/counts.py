"""The counts in a flat record, and their application to a call. The logger decides what a count includes."""

from collections.abc import Mapping
from typing import Any

from cachebill.core.call import Call, Detail
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant, replace_fields
from cachebill.logs.exchanges import UNKNOWN_TTL_NOTICE, report_missing_output, report_usage
from cachebill.logs.reader import ParseContext
from cachebill.logs.records.cells import parse_count, to_text
from cachebill.logs.records.columns import Layout
from cachebill.providers.response import build_call_from_usage
from cachebill.providers.usage.counts import PRIMARY_COUNTS, Counts, add_unknown_field, build_counts, is_nonzero_number
from cachebill.providers.usage.normalization import normalize_counts
from cachebill.providers.usage.spellings import SETTINGS

_ESSENTIAL_COUNTS = PRIMARY_COUNTS | {"write_short", "write_long"}


def read_counts(record: Mapping[str, Any], layout: Layout, context: ParseContext) -> Counts:
    """Return the counts in `record`. Raises `BadRowError` only if an input, cache or output count is invalid."""
    values: dict[str, Any] = {}
    repeats = []
    for field, name, is_certain in layout.count_columns:
        try:
            number = parse_count(record[name])
        except BadRowError as error:
            # `cached` may be a yes or no, `reasoning` an effort, and `total` dollars.
            if not is_certain and (field == "total" or not to_text(record[name])[:1].isdigit()):
                continue
            if field in _ESSENTIAL_COUNTS:
                raise BadRowError(f"{name.strip()}: {error}") from None
            context.report_problem(f"{name.strip()}: {error}; it is ignored")
            if field != "total":
                add_unknown_field(values, name)
            continue
        if number is not None and values.setdefault(field, number) != number:
            repeats.append((field, number))
    for name in layout.unread:
        if is_nonzero_number(record[name]):
            add_unknown_field(values, name)
    return build_counts(values, repeats)


def set_call_usage(
    call: Call,
    counts: Counts,
    context: ParseContext,
    *,
    input_includes_cache: bool,
    output_excludes_reasoning: bool = False,
) -> None:
    """Set the usage of a call that has no request. The keywords are as in `normalize_counts`."""
    if apply_counts(
        call,
        counts,
        context,
        input_includes_cache=input_includes_cache,
        output_excludes_reasoning=output_excludes_reasoning,
    ):
        context.notices.add(UNKNOWN_TTL_NOTICE)


def apply_counts(
    call: Call,
    counts: Counts,
    context: ParseContext,
    *,
    input_includes_cache: bool,
    output_excludes_reasoning: bool = False,
) -> int:
    """Set the usage of `call`, and return the write tokens of unknown TTL, which a request may resolve."""
    if not counts.has_input:
        call.has_usage = False
        return 0
    call.endpoint = get_constant(call.endpoint)
    for name in SETTINGS:
        setattr(counts, name, get_constant(getattr(counts, name)))
    parsed_usage = normalize_counts(counts, call.endpoint, input_includes_cache, output_excludes_reasoning)
    parsed = build_call_from_usage(parsed_usage, call.endpoint, call.endpoint.api)
    call.endpoint, call.usage = parsed.endpoint, parsed.usage
    if detail := parsed.detail:
        call.detail = replace_fields(
            call.detail or Detail(),
            sub_requests=detail.sub_requests,
            units=detail.units,
            has_tool_loop=detail.has_tool_loop,
            unknown_fields=detail.unknown_fields,
        )
    conflicts = parsed_usage.conflicts
    if not parsed_usage.has_output_count:
        conflicts = (*conflicts, "no output count is logged, so only the input was billed")
        report_missing_output(context)
    if conflicts or detail:
        report_usage(context, call, conflicts)
    return parsed_usage.unknown_ttl_tokens
