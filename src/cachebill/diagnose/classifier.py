"""The classifier's entry point: from a replayed log to its `misses` table."""

from collections import Counter
from enum import StrEnum
from operator import attrgetter

import polars as pl
from msgspec import Struct

from cachebill.core.formatting import format_count
from cachebill.core.frames import collapse_constants, concat_rows, get_column, sort_rows
from cachebill.diagnose.body_misses import CAUSES_BY_ENTRY_STATE, MissAttribution, is_body_truncated
from cachebill.diagnose.break_even import mark_unprofitable_breakpoints
from cachebill.diagnose.causes import NOISE_TOKENS, Cause
from cachebill.diagnose.cold_starts import (
    classify_expired_prefixes,
    classify_uncached_calls,
    classify_unread_writes,
    select_cold_starts,
    select_starts,
)
from cachebill.diagnose.costs import add_miss_costs, find_surcharges
from cachebill.diagnose.extrapolation import BodySamples
from cachebill.diagnose.misses import NO_MISSES, Miss, build_miss_table, select_misses
from cachebill.diagnose.observations import build_observations, get_body_calls, map_is_agent
from cachebill.diagnose.prompt_index import PromptIndex
from cachebill.diagnose.prompt_matches import match_prompts
from cachebill.diagnose.stored_misses import restore_misses
from cachebill.diagnose.usage_misses import IS_CONVERSATION_START, classify_usage_misses
from cachebill.replay.linking import GUESSED_LINKS_NOTICE, Evidence, LinkedCalls
from cachebill.replay.predictions import MissReason, Replay


class CallWarning(StrEnum):
    """Why the misses of a call may be incomplete."""

    TRUNCATED_BODY = "truncated-body"
    CONTRADICTED_BODY = "contradicted-body"
    AGGREGATE_ROW = "aggregate-row"
    GUESSED_LINK = "guessed-link"


AGGREGATE_ROW_NOTICE = "Rows that sum many calls cannot show cache misses."
_WARNING_SCHEMA = pl.Schema({"call_index": pl.UInt32(), "warning": pl.Enum(CallWarning)})
_WARNING_TEMPLATES = {
    CallWarning.TRUNCATED_BODY: (
        "The logged bodies of {calls} cannot be trusted: they are far smaller than the usage reports. A logger may "
        "have truncated long strings, or a gateway may have added text."
    ),
    CallWarning.CONTRADICTED_BODY: (
        "In {calls}, the usage shows a cache read past a change in the logged body. The usage was trusted."
    ),
    CallWarning.AGGREGATE_ROW: AGGREGATE_ROW_NOTICE,
    CallWarning.GUESSED_LINK: GUESSED_LINKS_NOTICE,
}
_TRACE_CAUSES = CAUSES_BY_ENTRY_STATE | {MissReason.BELOW_MINIMUM: Cause.BELOW_MINIMUM}


class Diagnosis(Struct, frozen=True):
    misses: pl.DataFrame
    """The columns of `MISS_SCHEMA`, sorted by `call_index`."""
    warnings: pl.DataFrame
    """The columns `call_index` and `warning`."""


def classify_misses(
    calls: LinkedCalls,
    replay: Replay,
    *,
    requests_only: bool = False,
    allow_variants: bool = True,
    keep_text: bool = False,
) -> Diagnosis:
    """Return the misses, cold starts and surcharges of `calls`, given their `replay` as sent.

    With `requests_only`, a call that has a body takes the predicted usage and reports a divergence however small its
    prompt is, as a test against a mock needs. Without `allow_variants`, a second stable prompt is a divergence and not
    a cold start. With `keep_text`, the table includes excerpts of the prompts.
    """
    observations = build_observations(calls, replay, requests_only)
    bodies = _classify_bodies(replay, observations, requests_only, allow_variants, keep_text)
    misses = concat_rows(
        bodies.misses, _classify_traces(calls, observations), _classify_usage(calls, observations, bodies.misses)
    )
    misses = collapse_constants(_add_idle_times(observations, add_miss_costs(calls, observations, misses)))
    misses = mark_unprofitable_breakpoints(calls, observations, misses)
    if misses["pattern"].count():
        misses = misses.with_columns(group_key=pl.coalesce(pl.col("pattern").cast(pl.String), "group_key"))
    misses = restore_misses(calls, observations, misses)
    misses = concat_rows(misses, find_surcharges(calls, observations, misses))
    warnings = pl.concat([bodies.warnings, _find_usage_warnings(calls)])
    return Diagnosis(collapse_constants(sort_rows(misses, "call_index")), warnings)


def count_warnings(warnings: pl.DataFrame) -> Counter[str]:
    return Counter(dict(warnings["warning"].value_counts().rows()))


def describe_warnings(counts: Counter[str], call_count: int) -> list[str]:
    """Return a notice for each kind of warning in `counts`, which are of a log of `call_count` calls."""
    return [
        template.format(calls=format_count(counts[warning], "call"))
        for warning, template in _WARNING_TEMPLATES.items()
        if warning in counts and (call_count > 1 or warning is not CallWarning.GUESSED_LINK)
    ]


def _classify_bodies(
    replay: Replay, observations: pl.DataFrame, requests_only: bool, allow_variants: bool, keep_text: bool
) -> Diagnosis:
    if Evidence.BODY not in replay.calls.evidence_column:
        return Diagnosis(NO_MISSES, _WARNING_SCHEMA.to_frame())
    calls, tree = get_body_calls(replay.calls, observations), replay.calls.tree
    index = PromptIndex(tree)
    misses: list[Miss] = []
    warnings, start_indexes = [], []
    explained_tokens: dict[int, int] = {}
    for match in match_prompts(replay, calls, index, allow_variants):
        call = match.call
        if not (call.is_single_prompt and call.cache_model.is_enabled):
            continue
        attribution = MissAttribution(tree, calls, match, requests_only, keep_text)
        call_misses = attribution.list_misses()
        misses += call_misses
        if is_body_truncated(tree, call):
            warnings.append((call.call_index, CallWarning.TRUNCATED_BODY))
        if attribution.has_contradicted_body:
            warnings.append((call.call_index, CallWarning.CONTRADICTED_BODY))
        if errors := [miss for miss in call_misses if miss.cause not in (Cause.BELOW_MINIMUM, Cause.EXPIRED)]:
            # This miss is also why the compared call's write was never read.
            if (compared_index := errors[0].compared_call_index) in calls:
                explained_tokens[compared_index] = calls[compared_index].prompt_tokens
        elif not match.is_continuation:
            explained_tokens[call.call_index] = max(
                (miss.start_token + miss.token_count for miss in call_misses), default=0
            )
            start_indexes.append(call.call_index)

    reused_tokens = [
        max(explained_tokens[call_index], replay.get_token_offset(call_index, index.find_last_shared_node(call_index)))
        for call_index in start_indexes
    ]
    starts = observations[pl.Series(start_indexes, dtype=pl.UInt32)]
    starts = starts.with_columns(reused_tokens=pl.Series(reused_tokens, dtype=pl.Int64))
    return Diagnosis(
        _add_start_misses(replay.calls, starts, build_miss_table(misses)),
        pl.DataFrame(warnings, schema=_WARNING_SCHEMA, orient="row"),
    )


def _classify_traces(calls: LinkedCalls, observations: pl.DataFrame) -> pl.DataFrame:
    """Return the misses of a block-hash trace, which has no markers or text and so shows only timing and size."""
    if Evidence.TRACE not in calls.evidence_column:
        return NO_MISSES
    rows, token_count = observations.filter(evidence=Evidence.TRACE), pl.col("shared_tokens") - pl.col("read")
    cause = pl.col("miss_reason").cast(pl.String).replace_strict(_TRACE_CAUSES, default=None)
    misses = select_misses(
        rows.filter(cause.is_not_null(), token_count >= NOISE_TOKENS),
        cause=cause,
        start_token=pl.col("read"),
        token_count=token_count,
        compared_call_index=pl.col("source_index"),
    )
    return concat_rows(misses, select_cold_starts(calls, rows.filter(shared_tokens=0)))


def _classify_usage(calls: LinkedCalls, observations: pl.DataFrame, body_misses: pl.DataFrame) -> pl.DataFrame:
    """Return the misses of the usage-only calls, which may take their causes from `body_misses`."""
    if Evidence.USAGE not in calls.evidence_column:
        return NO_MISSES
    misses = classify_usage_misses(calls, observations)
    is_usage_only = pl.col("has_usage") & (pl.col("evidence") == Evidence.USAGE)
    # Every call may start a conversation, so only the rows that can have each kind of miss are copied.
    is_start = is_usage_only & IS_CONVERSATION_START
    if not body_misses.is_empty():
        samples = BodySamples(calls, observations, body_misses)
        # Each of a coding agent's threads has its own prompt, so its start is unlike any sample.
        unexplained = observations.filter(is_start, _has_no_miss(misses), ~map_is_agent(calls))
        misses = concat_rows(samples.refine_misses(misses), samples.infer_misses(unexplained))
    misses = concat_rows(misses, classify_expired_prefixes(calls, observations, is_start & _has_no_miss(misses)))
    uncached = observations.filter(is_usage_only, pl.col("uncached") == pl.col("prompt_tokens"), _has_no_miss(misses))
    misses = concat_rows(misses, classify_uncached_calls(calls, uncached))
    return _add_start_misses(calls, select_starts(calls, observations, is_start & _has_no_miss(misses)), misses)


def _add_start_misses(calls: LinkedCalls, starts: pl.DataFrame, misses: pl.DataFrame) -> pl.DataFrame:
    """Return `misses` plus the unread writes of `starts`, and a cold start for those that have no other miss."""
    misses = concat_rows(misses, classify_unread_writes(calls, starts))
    return concat_rows(misses, select_cold_starts(calls, starts.filter(_has_no_miss(misses))))


def _has_no_miss(misses: pl.DataFrame) -> pl.Expr:
    return ~pl.col("call_index").is_in(misses["call_index"].implode())


def _add_idle_times(observations: pl.DataFrame, misses: pl.DataFrame) -> pl.DataFrame:
    time, ttl_seconds = (pl.lit(get_column(observations, name)) for name in ("time", "ttl_seconds"))
    compared_time = time.gather("compared_call_index")
    return misses.with_columns(
        idle_seconds=pl.when(compared_time > 0).then(time.gather("call_index") - compared_time).otherwise(0.0),
        ttl_seconds=ttl_seconds.gather("compared_call_index"),
    )


def _find_usage_warnings(calls: LinkedCalls) -> pl.DataFrame:
    warning = (
        pl.when(calls.map_endpoints(attrgetter("summed"), pl.String) != "")
        .then(pl.lit(CallWarning.AGGREGATE_ROW))
        .when(evidence=Evidence.USAGE, is_link_known=False)
        .then(pl.lit(CallWarning.GUESSED_LINK))
    )
    return calls.frame.select("call_index", warning=warning).drop_nulls().cast(_WARNING_SCHEMA)
