"""Misses of calls that have usage but no body: a call read fewer tokens than its predecessor had sent."""

from operator import attrgetter

import polars as pl

from cachebill.core.frames import concat_rows
from cachebill.core.record_ids import replace_surrogates
from cachebill.diagnose.causes import HISTORY_CAUSES, NOISE_TOKENS, Basis, Cause, Pattern
from cachebill.diagnose.metadata_changes import find_logged_change, find_scope_change
from cachebill.diagnose.misses import CAUSE_TYPE, NO_MISSES, WIDE_TURN, select_misses
from cachebill.diagnose.observations import WRITE_TOKENS, map_ttl_seconds
from cachebill.rates.cache_models import TtlIndex, get_cache_model
from cachebill.replay.linking import Evidence, LinkedCalls, is_small_growth

_READ, _PROMPT_TOKENS = pl.col("read"), pl.col("prompt_tokens")
_PREVIOUS_READ, _PREVIOUS_TOKENS = pl.col("previous_read"), pl.col("previous_prompt_tokens")
_REUSABLE_TOKENS, _CACHED_TOKENS = pl.col("reusable_tokens"), pl.col("cached_tokens")
_IS_READ_STALLED = (_READ <= _PREVIOUS_READ) & (2 * _PREVIOUS_READ < _PREVIOUS_TOKENS)
_IS_LINK_CERTAIN = pl.col("is_link_known") | pl.col("is_growth_link")
_IS_SHORT_READ = (_PROMPT_TOKENS.gather("predecessor_index") - _READ >= NOISE_TOKENS).fill_null(False)

IS_CONVERSATION_START = pl.col("predecessor_index").is_null() | (~_IS_LINK_CERTAIN & (_READ == 0) & _IS_SHORT_READ)
"""Whether a call has no predecessor, or only a guessed one that its read does not confirm. For the whole table."""

_MAX_SHRINK_FRACTION = 0.2
"""Independent questions under one session id shrink about as often as they grow. A conversation rarely shrinks."""
_MAX_RANDOM_MISSES = 2
"""A best-effort cache misses at random. More stalled reads than this in one conversation point to the prompt."""
_CHANGE_SCHEMA = {
    "call_index": pl.UInt32(),
    "precedes_expiry": pl.Boolean(),
    "change_cause": CAUSE_TYPE,
    "change_json_path": pl.String(),
    "change_description": pl.String(),
    "change_pattern": pl.String(),
}
_DESCRIPTIONS = {
    Cause.PREFIX_CHANGED: "the cache entry had not expired, but the call read fewer tokens than were cached",
    Cause.UNEXPLAINED: "this provider's cache is best effort and does not always hit",
    Cause.CACHING_OFF: "each prompt extends the previous one, but no tokens were written to or read from the cache",
    Cause.BREAKPOINT_MISPLACED: "the conversation grows, but its turns are billed as uncached input",
    Cause.COMPACTED: "the log records that the history was summarized",
}
_NO_READS = "each prompt extends the previous one, but no call to this model read any token from the cache"


def classify_usage_misses(calls: LinkedCalls, observations: pl.DataFrame) -> pl.DataFrame:
    """Return the misses of the usage-only calls that follow another call."""
    if (short_reads := observations.filter(_IS_SHORT_READ)).is_empty():
        return NO_MISSES
    short_reads = _add_predecessors(calls, observations, short_reads)
    is_compacted = calls.map_details(attrgetter("is_compacted"), pl.Boolean).fill_null(False)
    compactions = _select_range(short_reads.filter(is_compacted), _READ, _READ, pl.lit(Cause.COMPACTED))

    is_best_effort, step_tokens = pl.col("is_best_effort"), calls.map_cache_models("rules.step_tokens", pl.Int64)
    is_within_tolerance = pl.max_horizontal(2 * step_tokens, _REUSABLE_TOKENS / 4) > _REUSABLE_TOKENS - _READ
    rows = _add_token_bounds(short_reads.filter(~is_compacted)).filter(~(is_best_effort & is_within_tolerance))

    is_below_minimum = (calls.map_cache_models("rules.minimum_tokens", pl.Int64) > _REUSABLE_TOKENS) & (
        calls.map_cache_models("rules.preamble_tokens", pl.Int64) >= _READ
    )
    below_minimum = _select_range(rows.filter(is_below_minimum), _READ, _REUSABLE_TOKENS, pl.lit(Cause.BELOW_MINIMUM))
    rows = rows.filter(~is_below_minimum)
    unread = _classify_unread_entries(calls, observations, rows.filter(_CACHED_TOKENS - _READ >= NOISE_TOKENS))
    misses = concat_rows(below_minimum, unread, _classify_unwritten_tokens(rows))
    return concat_rows(compactions, misses.filter(pl.col("token_count") >= NOISE_TOKENS))


def _add_predecessors(calls: LinkedCalls, observations: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the usage-only calls in `rows` that have a credible predecessor, with its columns as `previous_*`."""
    is_logged = pl.col("basis") != Basis.SIMULATED
    endpoint_totals = (
        observations.lazy()
        .filter(is_logged)
        .group_by("endpoint_id")
        .agg(_READ.sum(), writes=WRITE_TOKENS.sum())
        .collect()
    )
    read_only_endpoints = endpoint_totals.filter(_READ > 0, writes=0)["endpoint_id"]
    previous_columns = observations.select(
        *("time", "prompt_tokens", "uncached", "read", "output", "has_usage", "is_single_prompt"),
        *("endpoint_id", "labels_id", "response_time", "expiry_time", "max_expiry_time"),
        write=WRITE_TOKENS,
        block_count=calls.map_details(attrgetter("block_count"), pl.Int64).fill_null(0),
        default_ttl_seconds=map_ttl_seconds(calls, TtlIndex.SHORT),
        read_increased=_READ.gather("predecessor_index") < _READ,
    ).select(pl.all().name.prefix("previous_"))
    rows = rows.hstack(previous_columns[rows["predecessor_index"]]).with_columns(
        stalled_read_count=_IS_READ_STALLED.sum().over("conversation_id"),
        has_endpoint_reads=pl.col("endpoint_id").is_in(endpoint_totals.filter(_READ > 0)["endpoint_id"].implode()),
        is_growing=(_PROMPT_TOKENS < _PREVIOUS_TOKENS).mean().over("conversation_id") <= _MAX_SHRINK_FRACTION,
        is_best_effort=calls.map_cache_models("is_best_effort", pl.Boolean),
        # Loggers that predate OpenAI's write premium count a cache write as uncached input.
        has_unlogged_writes=calls.map_cache_models("may_log_writes_as_uncached", pl.Boolean)
        & pl.col("endpoint_id").is_in(read_only_endpoints.implode()),
    )
    # A guessed link is accepted across a gap that a longer TTL would cover, or when it extends a confirmed link.
    default_expiry_time = pl.col("previous_time") + pl.col("previous_default_ttl_seconds")
    is_coverable_gap = (pl.col("previous_time") > 0) & pl.col("time").is_between(
        default_expiry_time, pl.col("previous_max_expiry_time"), closed="right"
    )
    is_next_turn = pl.col("previous_read_increased") & is_small_growth(
        _PREVIOUS_TOKENS, pl.col("previous_output"), _PROMPT_TOKENS
    )
    return rows.filter(
        pl.col("evidence") == Evidence.USAGE,
        pl.all_horizontal("has_usage", "previous_has_usage", "previous_is_single_prompt"),
        calls.map_cache_models("is_enabled", pl.Boolean),
        _IS_LINK_CERTAIN | is_coverable_gap | is_next_turn,
    )


def _add_token_bounds(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with `reusable_tokens`, which the call provably repeated, and the `cached_tokens` among them."""
    overlap, has_shrunk = pl.min_horizontal(_PROMPT_TOKENS, _PREVIOUS_TOKENS), _PROMPT_TOKENS < _PREVIOUS_TOKENS
    reusable_tokens = (
        pl.when(2 * _PROMPT_TOKENS < _PREVIOUS_TOKENS)
        .then(0)  # An unrelated prompt, as far as the counts can show.
        .when((pl.col("is_growing") & ~has_shrunk) | (overlap > 2 * _READ))
        .then(overlap)
        .when(has_shrunk)
        .then(0)
        .otherwise(_PREVIOUS_READ)  # An independent question: only what the previous call read is known to be shared.
    )
    stored_tokens = _PREVIOUS_TOKENS - pl.col("previous_uncached")
    is_all_cached = pl.any_horizontal(
        "is_best_effort", "has_unlogged_writes", _REUSABLE_TOKENS - stored_tokens < NOISE_TOKENS
    )
    return rows.with_columns(reusable_tokens=reusable_tokens).with_columns(
        cached_tokens=pl.when(is_all_cached).then(_REUSABLE_TOKENS).otherwise(stored_tokens)
    )


def _classify_unread_entries(calls: LinkedCalls, observations: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return a miss for the tokens that the predecessor had cached and each call in `rows` did not read."""
    rows = _add_metadata_changes(calls, observations, rows)
    expiry_time = pl.when("precedes_expiry").then("previous_max_expiry_time").otherwise("previous_expiry_time")
    is_expired = pl.col("time") > expiry_time
    is_changed = ~is_expired & pl.col("change_cause").is_not_null()
    is_same_size = _PROMPT_TOKENS == _PREVIOUS_TOKENS
    is_same_write = (pl.col("previous_write") == WRITE_TOKENS) & (WRITE_TOKENS > 0)
    misses_repeatedly = _IS_READ_STALLED & (pl.col("stalled_read_count") > _MAX_RANDOM_MISSES)
    # Each tool call of the previous response adds its own block and that of its result.
    is_beyond_lookback = (
        calls.map_cache_models("marks_last_block", pl.Boolean)
        & (2 * pl.col("previous_block_count") >= calls.map_cache_models("rules.lookback", pl.Int64))
        & (_PROMPT_TOKENS > _PREVIOUS_TOKENS)
    )
    cause = (
        pl.when(is_expired)
        .then(pl.lit(Cause.EXPIRED, CAUSE_TYPE))
        .when(is_changed)
        .then("change_cause")
        .when(is_beyond_lookback)
        .then(pl.lit(Cause.BREAKPOINT_MISPLACED, CAUSE_TYPE))
        .when(is_same_size | is_same_write, pl.col("time") < pl.col("previous_response_time"))
        .then(pl.lit(Cause.CONCURRENT_WRITE, CAUSE_TYPE))
        .when(pl.col("is_best_effort"), is_same_size | ~misses_repeatedly)
        .then(pl.lit(Cause.UNEXPLAINED, CAUSE_TYPE))
        .otherwise(pl.lit(Cause.PREFIX_CHANGED, CAUSE_TYPE))
    )
    cause_column = pl.col("cause")
    has_no_reads = (cause_column == Cause.PREFIX_CHANGED) & pl.col("is_best_effort") & ~pl.col("has_endpoint_reads")
    is_wide_turn = cause_column == Cause.BREAKPOINT_MISPLACED
    description = pl.coalesce(
        pl.when(is_changed).then("change_description"),
        pl.when(has_no_reads).then(pl.lit(_NO_READS)),
        pl.when(is_wide_turn).then(pl.lit(WIDE_TURN)),
        _describe_cause(cause_column),
    )
    json_path = pl.when(is_changed).then("change_json_path").fill_null("")
    return _select_range(
        rows.with_columns(cause=cause),
        _READ,
        _CACHED_TOKENS,
        cause_column,
        description=description,
        is_beyond_lookback=is_wide_turn,
        json_path=json_path,
        group_key=pl.when(is_wide_turn).then(pl.lit(WIDE_TURN)).otherwise(json_path),
        pattern=pl.when(is_changed).then("change_pattern").when(has_no_reads).then(pl.lit(Pattern.NO_READS)),
    )


def _classify_unwritten_tokens(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a miss for the repeated tokens that the predecessor of each call in `rows` had not cached."""
    start_token = pl.max_horizontal(_CACHED_TOKENS, _READ)
    is_caching_off = _CACHED_TOKENS == 0
    is_tail_uncached = pl.col("uncached") >= _REUSABLE_TOKENS - start_token
    cause = pl.when(is_caching_off).then(pl.lit(Cause.CACHING_OFF)).otherwise(pl.lit(Cause.BREAKPOINT_MISPLACED))
    rows = rows.filter("is_growing", is_caching_off | is_tail_uncached)
    return _select_range(rows, start_token, _REUSABLE_TOKENS, cause)


def _add_metadata_changes(calls: LinkedCalls, observations: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with the columns of `_CHANGE_SCHEMA`. Each distinct pair of records is compared once."""
    rows = rows.with_columns(provider_reason=calls.map_details(attrgetter("miss_reason"), pl.String).fill_null(""))
    record_columns = ["endpoint_id", "labels_id", "previous_endpoint_id", "previous_labels_id", "provider_reason"]
    may_differ = pl.any_horizontal(
        pl.col("endpoint_id") != pl.col("previous_endpoint_id"),
        pl.col("labels_id") != pl.col("previous_labels_id"),
        pl.col("provider_reason") != "",
    )
    pairs = rows.filter(may_differ).unique(record_columns, keep="first", maintain_order=True)
    previous_rows, changes = observations[pairs["predecessor_index"]], []
    for row, previous_row in zip(pairs.iter_rows(named=True), previous_rows.iter_rows(named=True), strict=True):
        old, new = calls.decode_row(previous_row), calls.decode_row(row)
        cache_model = get_cache_model(calls.cache_rules[row["rate_period_id"]])
        if change := find_scope_change(old, new, cache_model) or find_logged_change(old, new):
            # A longer TTL cannot get past a change, but an expired cache is the right time to change the history.
            precedes_expiry = change.cause not in HISTORY_CAUSES and change.pattern is not Pattern.CLIENT_UPGRADE
            texts = map(replace_surrogates, (change.cause, change.json_path, change.description))
            changes.append((row["call_index"], precedes_expiry, *texts, change.pattern))
    change_table = pl.DataFrame(changes, schema=_CHANGE_SCHEMA, orient="row")
    pairs = pairs.select("call_index", *record_columns).join(change_table, "call_index").drop("call_index")
    return rows.join(pairs, record_columns, "left")


def _select_range(
    rows: pl.DataFrame, start_token: pl.Expr, end_token: pl.Expr, cause: pl.Expr, **columns: pl.Expr
) -> pl.DataFrame:
    return select_misses(
        rows,
        cause=cause,
        start_token=start_token,
        token_count=end_token - start_token,
        compared_call_index=pl.col("predecessor_index"),
        **{"description": _describe_cause(cause)} | columns,
    )


def _describe_cause(cause: pl.Expr) -> pl.Expr:
    return cause.cast(pl.String).replace_strict(_DESCRIPTIONS, default="")
