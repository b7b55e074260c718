"""Misses of calls that start a conversation: an expired shared prefix, a write that is never read, or a cold start."""

from array import array
from operator import attrgetter

import polars as pl

from cachebill.core.calls import from_array, to_array
from cachebill.core.frames import sort_rows
from cachebill.core.record_ids import number_distinct_values
from cachebill.diagnose.causes import NOISE_TOKENS, Basis, Cause, Pattern
from cachebill.diagnose.costs import compute_read_saving
from cachebill.diagnose.misses import CAUSE_TYPE, NO_MISSES, select_misses
from cachebill.diagnose.observations import WRITE_TOKENS, map_is_agent, map_models, map_tags
from cachebill.replay.linking import LinkedCalls
from cachebill.replay.predictions import MissReason
from cachebill.replay.usage_inference import BURST_MIN_CALLS, BURST_SECONDS

_READ = pl.col("read")
_CACHED_TOKENS = _READ + WRITE_TOKENS
_BREAK_EVEN_FRACTION = 0.2
"""A 25% write premium pays for itself, at a 90% read discount, when about this fraction of writes is read."""
_MAX_IGNORED_SUFFIX_TOKENS = 1024
"""An unread question shorter than this, written after a prefix that is read, is not worth a finding."""
_MIN_CALLS_WITHOUT_READS = 20
"""An automatic cache counts as unused if this many calls to it read nothing, and no other call does."""
_UNKNOWN_PREFIX = (
    "these calls are long enough to cache, but neither wrote to nor read from the cache. Usage cannot show how much of "
    "their prompts they share, so the loss is a range, from nothing shared to the whole prompt"
)


def select_cold_starts(calls: LinkedCalls, rows: pl.DataFrame) -> pl.DataFrame:
    """Return a cold start for each call in `rows` that read nothing from a cache that it could have used."""
    rows = rows.filter(
        pl.col("prompt_tokens") > 0, _reads_nothing(calls), calls.map_cache_models("is_enabled", pl.Boolean)
    )
    return select_misses(rows, cause=Cause.COLD_START, start_token=_READ, token_count=pl.col("prompt_tokens") - _READ)


def classify_expired_prefixes(calls: LinkedCalls, observations: pl.DataFrame, is_start: pl.Expr) -> pl.DataFrame:
    """Return a miss for each usage-only call that `is_start` and was billed again for a shared prefix that had expired.

    A prefix that other conversations have read counts after any gap, except that a coding agent's new session is a
    cold start. One that is only inferred from equal sizes counts if a longer TTL would have kept it.
    """
    time, source_index = pl.col("time"), pl.col("source_index")
    rows = observations.filter(is_start, time > pl.col("expiry_time").gather(source_index))
    if rows.is_empty():
        return NO_MISSES
    rows = rows.with_columns(static_tokens=calls.static_prefix_tokens.gather(rows["call_index"]))
    is_coverable = time <= pl.lit(observations["max_expiry_time"]).gather(source_index)
    shared_tokens = pl.max_horizontal(
        pl.when(is_coverable, miss_reason=MissReason.EXPIRED).then("shared_tokens"),
        pl.when(is_coverable | ((WRITE_TOKENS > 0) & ~map_is_agent(calls))).then("static_tokens"),
    )
    is_best_effort = calls.map_cache_models("is_best_effort", pl.Boolean)
    token_count = pl.min_horizontal(
        shared_tokens.fill_null(0) - _READ, pl.when(~is_best_effort).then(WRITE_TOKENS), pl.col("prompt_tokens") - _READ
    )
    return select_misses(
        rows.filter(token_count >= NOISE_TOKENS),
        cause=Cause.EXPIRED,
        start_token=_READ,
        token_count=token_count,
        compared_call_index=source_index,
    )


def classify_uncached_calls(calls: LinkedCalls, rows: pl.DataFrame) -> pl.DataFrame:
    """Return a miss of no tokens for each usage-only call in `rows`, which used no cache, that might share a prefix.

    The miss's `max_cost` assumes that the call repeated all it could of its workload's previous uncached prompt.
    """
    prompt_tokens, workload = pl.col("prompt_tokens"), ("endpoint_id", "tags")
    read_endpoint_ids = calls.frame.select(pl.col("endpoint_id").filter(_READ > 0).unique()).to_series()
    is_automatic_cache_unused = (
        calls.map_cache_models("is_best_effort", pl.Boolean)
        & ~pl.col("endpoint_id").is_in(read_endpoint_ids.implode())
        & (pl.len().over("endpoint_id") >= _MIN_CALLS_WITHOUT_READS)
    )
    rows = rows.filter(
        calls.map_cache_models("has_breakpoints", pl.Boolean) | is_automatic_cache_unused,
        calls.map_cache_models("rules.minimum_tokens", pl.Int64) <= prompt_tokens,
    )
    if rows.is_empty():
        return NO_MISSES
    rows = (
        rows.with_columns(tags=map_tags(calls))
        .with_columns(
            pl.col("call_index", "prompt_tokens", "max_expiry_time").shift().over(workload).name.prefix("previous_")
        )
        .filter(pl.col("time") <= pl.col("previous_max_expiry_time"))
    )
    return select_misses(
        rows,
        cause=Cause.CACHING_OFF,
        pattern=Pattern.UNKNOWN_PREFIX,
        description=_UNKNOWN_PREFIX,
        compared_call_index=pl.col("previous_call_index"),
        max_cost=compute_read_saving(calls, pl.min_horizontal(prompt_tokens, "previous_prompt_tokens")),
    )


def select_starts(calls: LinkedCalls, observations: pl.DataFrame, is_start: pl.Expr) -> pl.DataFrame:
    """Return the usage-only calls that `is_start` and have a cache write or no cache read, with `reused_tokens`.

    That is how much of the prompt another call also sent: all its cached tokens if a later call continues it or reads
    exactly that many, and otherwise the number that conversations on its model most often start by reading.
    """
    is_confirmed = pl.col("is_link_known") | (_READ.gather("predecessor_index") < _READ)
    continued_indexes = observations.select(pl.col("predecessor_index").filter(is_confirmed).drop_nulls()).to_series()
    is_start = pl.lit(observations.select(is_start).to_series())
    rows = observations.filter(is_start, (WRITE_TOKENS >= NOISE_TOKENS) | _reads_nothing(calls))
    readers = observations.select(_READ, model=map_models(calls)).filter(is_start, _READ > 0).lazy()
    read_counts = readers.group_by("model", "read", maintain_order=True).len("reader_count").collect()
    typical_reads = read_counts.group_by("model").agg(typical_read=_READ.get(pl.col("reader_count").arg_max()))
    reader_count, typical_read = (
        rows.select(model=map_models(calls), read=_CACHED_TOKENS)
        .join(read_counts, ["model", "read"], "left", maintain_order="left")
        .join(typical_reads, "model", "left", maintain_order="left")
        .select("reader_count", "typical_read")
    )
    return rows.with_columns(
        reused_tokens=pl.when(pl.col("call_index").is_in(continued_indexes.implode()) | (reader_count > 0))
        .then(_CACHED_TOKENS)
        .when(pl.lit(typical_read) <= _CACHED_TOKENS)
        .then(typical_read)
        .otherwise(0)
    )


def classify_unread_writes(calls: LinkedCalls, rows: pl.DataFrame) -> pl.DataFrame:
    """Return a miss for each call in `rows`, which has `reused_tokens`, whose cache write no later call read.

    A one-call conversation is not waste if enough others in its workload continue, so whole workloads are evaluated.
    """
    columns = "call_index", "time", "basis", "endpoint_id", "labels_id", "read", "write_short", "write_long"
    if (
        rows := rows.select(*columns, "prompt_tokens", "reused_tokens").filter(WRITE_TOKENS >= NOISE_TOKENS)
    ).height < 2:
        return NO_MISSES
    unread_tokens = pl.col("unread_tokens")
    min_unread_tokens = (pl.col("prompt_tokens") / 2).clip(NOISE_TOKENS, _MAX_IGNORED_SUFFIX_TOKENS)
    client = calls.map_shared_labels(attrgetter("client"), pl.Categorical())
    rows = rows.with_columns(unread_tokens=_CACHED_TOKENS - pl.max_horizontal(_READ, "reused_tokens")).select(
        *("call_index", "time", "basis", "unread_tokens"),
        start_token=_CACHED_TOKENS - unread_tokens,
        is_unread=unread_tokens >= min_unread_tokens,
        workload_id=number_distinct_values(rows.select("endpoint_id", client=client, tags=map_tags(calls)).hash_rows())[
            0
        ],
    )
    write_count, unread_count = pl.col("len"), pl.col("is_unread")
    read_count = write_count - unread_count
    # One reader does not pay for more than three writes.
    is_unprofitable = (read_count <= _BREAK_EVEN_FRACTION * write_count) | ((read_count == 1) & (write_count > 3))
    counts = rows.lazy().group_by("workload_id").agg(pl.len(), pl.sum("is_unread"))
    workload_ids = counts.filter(unread_count > 1, is_unprofitable).collect()["workload_id"]
    rows = sort_rows(rows.filter("is_unread", pl.col("workload_id").is_in(workload_ids.implode())), "workload_id")
    if rows.is_empty():
        return NO_MISSES

    # Without bodies, several simultaneous writes of exactly one size are assumed to be one prefix.
    burst_ids, first_rows = number_distinct_values(rows.select(_assign_burst_ids(rows), unread_tokens).hash_rows())
    is_burst = pl.lit(burst_ids.sort().rle().struct.field("len") >= BURST_MIN_CALLS).gather(burst_ids)
    first_indexes = rows["call_index"].gather(first_rows).gather(burst_ids)
    rows = rows.with_columns(first_writer_index=pl.when(is_burst, basis=Basis.INFERRED).then(first_indexes))
    first_writer_index = pl.col("first_writer_index")
    return select_misses(
        rows.filter(first_writer_index.ne_missing(pl.col("call_index"))),
        cause=pl.when(first_writer_index.is_null())
        .then(pl.lit(Cause.NEVER_READ, CAUSE_TYPE))
        .otherwise(pl.lit(Cause.CONCURRENT_WRITE, CAUSE_TYPE)),
        start_token=pl.col("start_token"),
        token_count=unread_tokens,
        compared_call_index=first_writer_index,
    )


def _reads_nothing(calls: LinkedCalls) -> pl.Expr:
    """Return whether a row read no more than the provider's own preamble."""
    return calls.map_cache_models("rules.preamble_tokens", pl.Int64) >= _READ


def _assign_burst_ids(rows: pl.DataFrame) -> pl.Series:
    """Return an id that is shared by the calls of one workload within `BURST_SECONDS` of the first of them."""
    burst_ids, burst_id, burst_workload_id, burst_time = array("I"), 0, None, 0.0
    for workload_id, time in zip(to_array(rows["workload_id"]), to_array(rows["time"]), strict=True):
        if workload_id != burst_workload_id or not burst_time or time - burst_time > BURST_SECONDS:
            burst_id, burst_workload_id, burst_time = burst_id + 1, workload_id, time
        burst_ids.append(burst_id)
    return from_array(burst_ids, pl.UInt32)
