"""The pings of a policy as rows of the requests table, by the rules of `transforms`."""

from collections.abc import Iterator
from math import inf

import polars as pl

from cachebill.replay.columnar import requests as request_tables
from cachebill.replay.columnar.requests import RequestBuilder, find_longest_points
from cachebill.replay.policies import KeepAlive, PingTarget


def iter_batches(builder: RequestBuilder, only_bursts: bool) -> Iterator[pl.DataFrame]:
    """Yield the requests and the pings in time order. `only_bursts` is as in `transforms.add_prewarm_pings`."""
    policy = builder.replay.policy
    if not (policy.prewarm or policy.keep_alive):
        yield from builder.iter_requests()
        return
    requests = pl.concat(builder.iter_requests(), rechunk=True)
    # A part is its distinct requests, and the `row` and `time` of each that is sent.
    parts = [_schedule_once(_build_prewarm_pings(builder, requests, only_bursts))] if policy.prewarm else []
    parts.append(_schedule_once(requests))
    if policy.keep_alive:
        parts.append(_schedule_keep_alive_pings(builder, requests, policy.keep_alive))
    templates, schedules = requests.clear(), []
    for index, (rows, schedule) in enumerate(parts):
        is_last = bool(policy.keep_alive) and index == len(parts) - 1
        call_indexes = rows["call_index"].gather(schedule["row"])
        schedules.append(schedule.with_columns(pl.col("row") + templates.height, call_indexes, is_last=is_last))
        templates = pl.concat([templates, rows.select(requests.columns)], rechunk=True)
    schedule = pl.concat(schedules).sort("time", "is_last", "call_index", maintain_order=True)
    for batch in schedule.iter_slices(request_tables.BATCH_ROW_COUNT):
        yield templates[batch["row"]].with_columns(batch["time"])


def _schedule_once(requests: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    return requests, requests.select("time").with_row_index("row")


def _build_prewarm_pings(builder: RequestBuilder, requests: pl.DataFrame, only_bursts: bool) -> pl.DataFrame:
    pings = _build_pings(builder, requests.filter((pl.col("duration") != 0) | (not only_bursts)), "first")
    short_ttl = builder.get_rule(lambda model: model.rules.ttls[0].seconds if model.rules.ttls else 0.0)
    long_ttl = builder.get_rule(lambda model: model.rules.ttls[-1].seconds if model.rules.ttls else 0.0)
    expiry_time = pl.col("time") + pl.when(pl.col("long") > 0).then(long_ttl).otherwise(short_ttl)
    is_cold = pl.col("entry").ne_missing(pl.col("entry").shift()) | (pl.col("time") > expiry_time.shift())
    return pings.sort("entry", maintain_order=True).filter(is_cold)


def _schedule_keep_alive_pings(
    builder: RequestBuilder, requests: pl.DataFrame, keep_alive: KeepAlive
) -> tuple[pl.DataFrame, pl.DataFrame]:
    time, interval = pl.col("time"), keep_alive.interval_seconds
    is_cacheable = pl.col("last") >= builder.get_rule(lambda model: model.rules.minimum_tokens)
    rows, target = requests.filter(time != 0, is_cacheable), "conversation_id"
    if targets_prefix := keep_alive.target == PingTarget.STATIC_PREFIX:
        rows, target = _build_pings(builder, rows, "first"), "entry"
    targets = rows[[target, "time"]].with_row_index("row").sort(target, maintain_order=True)
    end_time = pl.when(pl.col(target) == pl.col(target).shift(-1)).then(time.shift(-1)).otherwise(inf)
    targets = targets.with_columns(end_time=end_time).filter(time + interval < pl.col("end_time"))
    pings = rows[targets["row"]].with_columns(targets["end_time"])
    pings = pings if targets_prefix else _build_pings(builder, pings, "last")
    ping_count = ((pl.col("end_time") - time) / interval).ceil().clip(upper_bound=keep_alive.max_pings).cast(pl.Int64)
    schedule = pings.select("time", "end_time", number=pl.int_ranges(1, ping_count + 1)).with_row_index("row")
    schedule = schedule.explode("number").with_columns(time + interval * pl.col("number"))
    return pings, schedule.filter(time < pl.col("end_time"))[["row", "time"]]


def _build_pings(builder: RequestBuilder, requests: pl.DataFrame, breakpoint_name: str) -> pl.DataFrame:
    """Return a ping for each of `requests` whose prefix up to that breakpoint is cacheable, with its `entry`."""
    tokens, last = pl.col(breakpoint_name), pl.col("last")
    pings = requests.with_columns(
        pl.when(tokens == last, last != pl.col("first")).then("prompt_tokens").otherwise(tokens),
        pl.min_horizontal("long", tokens),
        pl.col("min_read_tokens", "duration") * 0,
        last=tokens,
        max_ping_tokens=tokens,
        is_ping=True,
    ).filter(tokens >= builder.get_rule(lambda model: model.rules.minimum_tokens if model.rules.ttls else inf))
    entries = pl.Series(dtype=pl.UInt32)
    for batch in pings.iter_slices(request_tables.BATCH_ROW_COUNT):
        points = builder.build_points(batch)
        indexes = find_longest_points(points, points["entry"] > 0, entries.clear(batch.height))
        entries.append(points["entry"].gather(indexes))
    return pings.with_columns(entry=entries).drop_nulls("entry")
