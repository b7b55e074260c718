"""Chains of usage-only calls whose links follow from the two calls alone, and so are found with column expressions.

`usage_inference` then visits only the first call of each chain. A test holds these links equal to its own.
"""

import polars as pl

from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import PROMPT_TOKENS, look_up
from cachebill.core.frames import collapse_constants
from cachebill.replay.radix_tree import find_roots

SCOPE_KEY_FACTOR = 2**31
"""A scope id times this, plus a token count, is a key for both."""

_CALL_INDEX, _TIME, _TOKENS, _READ = pl.col("call_index"), pl.col("time"), pl.col("tokens"), pl.col("read")
_SCOPE_ID, _WRITE_LONG = pl.col("scope_id"), pl.col("write_long")
_IS_FIRST, _IS_EXACT, _IS_CHAINED = pl.col("is_first"), pl.col("is_exact"), pl.col("is_chained")
_IS_ANONYMOUS, _IS_BEST_EFFORT = pl.col("is_anonymous"), pl.col("is_best_effort")


def select_usage(calls: RatedCalls, is_selected: pl.Expr) -> pl.DataFrame:
    """Return the columns that linking needs, for each of `calls`, which have `scope_id`.

    `tokens` is the size of the prefix that the call left in the cache, or of its prompt if it left none. `thread_id`
    identifies a thread of a session. The counts of a call that is not selected are 0.
    """
    thread_ids: dict[str, int] = {}
    thread_id = calls.map_shared_labels(lambda labels: thread_ids.setdefault(labels.thread, len(thread_ids)), pl.UInt64)
    cached = pl.col("cached")
    counts = {name: pl.col(name) for name in ("read", "write_short", "write_long", "output")}
    rows = calls.frame.select(
        *("call_index", "time", "scope_id", "rate_period_id"),
        **{
            name: pl.when(is_selected).then(count).otherwise(0).cast(pl.Int32)
            for name, count in (counts | {"prompt_tokens": PROMPT_TOKENS}).items()
        },
        is_selected=is_selected,
        is_best_effort=calls.map_cache_models("is_best_effort", pl.Boolean),
        is_sub_agent=calls.map_shared_labels(lambda labels: bool(labels.thread), pl.Boolean),
        thread_id=pl.when(is_selected).then(calls.hash_label("session") ^ thread_id),
    )
    return (
        collapse_constants(rows)
        .with_columns(cached=_READ + pl.col("write_short") + _WRITE_LONG)
        .with_columns(
            tokens=pl.when(cached > 0, ~_IS_BEST_EFFORT).then(cached).otherwise("prompt_tokens"),
            is_anonymous=pl.col("is_selected") & pl.col("thread_id").is_null(),
        )
    )


def find_chains(calls: RatedCalls, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows`, the result of `select_usage`, with the columns of `_link_threads` and `_add_counts`.

    A call that no rule links is a chain of one.
    """
    # Without a session id, a thread is a sequence of calls that each read exactly the one before.
    first_indexes = find_roots(_match_anonymous_reads(calls, rows)) if rows["is_anonymous"].any() else _CALL_INDEX
    rows = rows.with_columns(pl.col("thread_id").fill_null(first_indexes))
    order = rows.select("call_index", "thread_id").sort("thread_id", maintain_order=True)["call_index"]
    ranks = order.clone().scatter(order, rows["call_index"])
    return collapse_constants(_add_counts(rows.hstack(_link_threads(calls, rows[order])[ranks])))


def _match_anonymous_reads(calls: RatedCalls, rows: pl.DataFrame) -> pl.Series:
    """Return, by call, the latest call that cached exactly what it read, or else its own index.

    That call's entry must be live, and this call must be the first to read it.
    """
    step = pl.when(_IS_BEST_EFFORT).then(calls.map_cache_models("rules.step_tokens", pl.Int32)).otherwise(1)
    # A best-effort cache reads whole steps of a prompt, and maybe of its response.
    sizes = [pl.when(_READ > 0).then(_READ), _TOKENS // step * step]
    if rows["is_best_effort"].any():
        sizes.append(pl.when(_IS_BEST_EFFORT).then((_TOKENS + pl.col("output")) // step * step))
    keys = pl.concat(
        rows.select(pl.when(_IS_ANONYMOUS).then(_SCOPE_ID.cast(pl.Int64) * SCOPE_KEY_FACTOR + size).alias("key"))
        for size in sizes
    ).to_series()
    # Each call has an event for its read, and then one for each size that it can be read at.
    event_index, key, kind = pl.int_range(len(keys), dtype=pl.UInt32), pl.col("key"), pl.col("kind")
    matches = (
        pl.select(call_index=event_index // len(sizes), kind=event_index % len(sizes))
        .with_columns(key=pl.lit(keys).gather(kind * rows.height + _CALL_INDEX))
        .drop_nulls()
        .sort("key", maintain_order=True)
        .select(
            "call_index",
            writer_index=pl.when(kind == 0, kind.shift() > 0, key == key.shift()).then(_CALL_INDEX.shift()),
        )
        .drop_nulls()
    )
    writer_index = pl.col("writer_index")
    writer_indexes = rows["call_index"].clone().scatter(matches["call_index"], matches["writer_index"])
    is_long = (_WRITE_LONG > 0) & (pl.col("write_short") == 0)
    expiry_time = pl.when((pl.col("cached") > 0) | _IS_BEST_EFFORT).then(_TIME + _get_ttl_seconds(calls, is_long))
    is_match = (writer_index != _CALL_INDEX) & (expiry_time.gather(writer_index) >= _TIME)
    is_first_reader = pl.when(is_match).then(writer_index).is_first_distinct()
    rows = rows.with_columns(writer_index=writer_indexes)
    return rows.select(pl.when(is_match, is_first_reader).then(writer_index).otherwise(_CALL_INDEX)).to_series()


def _get_ttl_seconds(calls: RatedCalls, is_long: pl.Expr) -> pl.Expr:
    short, longest = (calls.map_cache_models(name, pl.Float64) for name in ("short_ttl_seconds", "longest_ttl_seconds"))
    return pl.when(is_long).then(longest).otherwise(short)


def _classify_links(calls: RatedCalls, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows`, which are sorted by thread and then by time, with `is_chained` and what it was derived from."""
    rules_ids = {rules: rules_id for rules_id, rules in enumerate(calls.cache_rules)}
    rules_id = look_up(map(rules_ids.__getitem__, calls.cache_rules), pl.UInt32, pl.col("rate_period_id"))
    leaves_entry, is_long = (pl.col("cached") > 0) | _IS_BEST_EFFORT, pl.col("is_long")
    has_write, previous_tokens = pl.col("cached") > _READ, _TOKENS.shift()
    rows = rows.with_columns(is_first=pl.col("thread_id").ne_missing(pl.col("thread_id").shift())).with_columns(
        may_extend=~_IS_FIRST
        & (_SCOPE_ID.shift() == _SCOPE_ID)
        & (rules_id.shift() == rules_id)
        & (previous_tokens <= _TOKENS),
        is_long=pl.when(has_write | _IS_FIRST | ~leaves_entry)
        .then((_WRITE_LONG > 0) & (pl.col("write_short") == 0))
        .forward_fill(),
    )
    rows = rows.with_columns(
        ttl_seconds=pl.when(leaves_entry).then(_get_ttl_seconds(calls, is_long)).otherwise(-1.0),
        is_exact=pl.col("may_extend") & (_READ > 0) & (_IS_ANONYMOUS | (previous_tokens == _READ)),
        is_certain=(previous_tokens <= _READ) | (pl.col("cached") == 0) | _IS_BEST_EFFORT,
    )

    first_hits = rows.select("scope_id", "call_index", "is_exact").filter("is_exact").group_by("scope_id").min()
    first_hit_indexes = pl.repeat(None, rows.height, dtype=pl.UInt32, eager=True)
    first_hit_indexes.scatter(first_hits["scope_id"], first_hits["call_index"])
    # Any other read would add an entry to the path, and a scope without a hit may have an unstable prefix.
    is_plain_expiry = (
        ((_TIME + pl.col("ttl_seconds")).shift() < _TIME)
        & ((_READ == 0) | (pl.when(_IS_FIRST).then(_READ).forward_fill() == _READ))
        & (pl.lit(first_hit_indexes).gather(_SCOPE_ID) < _CALL_INDEX).fill_null(False)
    )
    is_linked = _IS_EXACT | (pl.col("may_extend") & (pl.col("is_certain") | is_plain_expiry))
    # While each call of a session has continued the one before, the next has no other call to choose from.
    has_one_tail = pl.when(_IS_FIRST).then(~_IS_ANONYMOUS).when(~is_linked).then(False).forward_fill()
    long_ttl_scope_ids = rows.select(_SCOPE_ID.filter(_WRITE_LONG > 0).unique()).to_series()
    is_ttl_known = has_write | pl.col("has_one_tail") | ~_SCOPE_ID.is_in(long_ttl_scope_ids.implode())
    adds_no_breakpoint = (_WRITE_LONG == 0) | ((_READ + _WRITE_LONG == _TOKENS) & is_long.shift())
    # The first exact read after a miss may confirm siblings of the call that missed.
    is_unambiguous = pl.col("has_one_tail") | (_IS_EXACT & _IS_EXACT.shift())
    # A cold start gets its static prefix only when another conversation reads that.
    follows_cold_start = (_IS_FIRST & (_READ == 0)).shift(fill_value=False)
    return rows.with_columns(has_one_tail=has_one_tail).with_columns(
        is_chained=~_IS_FIRST & ~follows_cold_start & is_unambiguous & is_ttl_known & adds_no_breakpoint
    )


def _link_threads(calls: RatedCalls, rows: pl.DataFrame) -> pl.DataFrame:
    """Return these columns for `rows`, which are sorted by thread and then by time.

    predecessor_index       the previous call of the chain, or null
    start_index, end_index  the first and the last call of the chain
    writer_index            the latest call of the chain that added tokens, or else the first
    next_writer_index       the next call of the chain that adds tokens, or 0
    ttl_seconds             of the call's entry, or -1 if it left none. For a first call it is only a default
    run_end_index           the last call of the run: calls of a chain that each leave an entry within the short TTL
    is_resumed              the call starts a run, but not a chain
    is_chained_hit          the call read exactly what `predecessor_index` cached
    is_fork                 the call is assumed to continue `predecessor_index`, whose entry had expired
    ends_thread             the chain is the last of its thread
    """
    is_writer = ~_IS_CHAINED | (_TOKENS.shift() < _TOKENS)
    leaves_entry = pl.col("ttl_seconds") >= 0
    is_within_ttl = _TIME.diff() <= calls.map_cache_models("short_ttl_seconds", pl.Float64)
    continues_run = _IS_CHAINED & leaves_entry & leaves_entry.shift() & is_within_ttl
    is_end = ~_IS_CHAINED.shift(-1, fill_value=False)
    next_writer_index = pl.when(is_writer, _IS_CHAINED).then(_CALL_INDEX).when(~_IS_CHAINED).then(0).backward_fill()
    return _classify_links(calls, rows).select(
        "ttl_seconds",
        predecessor_index=pl.when(_IS_CHAINED).then(_CALL_INDEX.shift()),
        start_index=pl.when(~_IS_CHAINED).then(_CALL_INDEX).forward_fill(),
        end_index=pl.when(is_end).then(_CALL_INDEX).backward_fill(),
        writer_index=pl.when(is_writer).then(_CALL_INDEX).forward_fill(),
        next_writer_index=next_writer_index.shift(-1, fill_value=0),
        run_end_index=pl.when(~continues_run.shift(-1, fill_value=False)).then(_CALL_INDEX).backward_fill(),
        is_resumed=_IS_CHAINED & leaves_entry & ~continues_run,
        is_chained_hit=_IS_CHAINED & _IS_EXACT,
        is_fork=_IS_CHAINED & ~_IS_EXACT & ~pl.col("is_certain"),
        ends_thread=pl.when(is_end).then(_IS_FIRST.shift(-1, fill_value=True)).backward_fill(),
    )


def _add_counts(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows`, which are in time order, with what the first call of a chain needs to know of earlier calls.

    is_start         the call is selected, and is the first of its chain
    resumed_count    the calls that `is_resumed`
    hit_count        the calls in its scope that `is_chained_hit`
    min_match_count  for a call with no session id, the exact reads by first calls that a guess requires
    ends_scope       no later chain starts in its scope
    """
    is_hit, min_match_count = pl.col("is_chained_hit"), pl.repeat(0, rows.height, dtype=pl.Int32, eager=True)
    anonymous = rows.select("call_index", "scope_id", "tokens", "output", is_hit).filter(rows["is_anonymous"])
    if anonymous.height:
        has_grown = (_TOKENS + pl.col("output").clip(1)).shift(fill_value=0) <= _TOKENS
        call_count, growth_count = pl.int_range(pl.len()), has_grown.cum_sum().shift(fill_value=0).cast(pl.Int64)
        # Unless a fifth of the calls read one another or four fifths grow, prompts of similar size are independent.
        counts = pl.when(5 * growth_count < 4 * call_count).then((call_count + 4) // 5 - is_hit.cum_sum()).otherwise(0)
        min_match_count.scatter(*anonymous.select("call_index", counts.over("scope_id").cast(pl.Int32).alias("count")))
    is_start = pl.col("is_selected") & pl.col("predecessor_index").is_null()
    return rows.with_columns(
        is_start=is_start,
        resumed_count=pl.col("is_resumed").cum_sum(),
        hit_count=is_hit.cum_sum().over("scope_id"),
        min_match_count=min_match_count,
        ends_scope=pl.when(is_start).then(_SCOPE_ID).is_last_distinct(),
    )
