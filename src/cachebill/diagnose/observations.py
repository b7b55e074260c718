"""The classifier's input: each call's usage, cache rules, expiry time and replay outcome, as columns of one table."""

from math import inf
from operator import attrgetter

import polars as pl
from msgspec import Struct

from cachebill.core.call import AGENTS, Call
from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, CallTable, look_up
from cachebill.core.frames import collapse_constants
from cachebill.core.prompt import Prompt
from cachebill.diagnose.causes import Basis
from cachebill.diagnose.misses import BASIS_TYPE
from cachebill.rates.cache_models import CacheModel, TtlIndex, get_cache_model
from cachebill.replay.linking import Evidence, LinkedCalls
from cachebill.replay.predictions import MissReason, Replay
from cachebill.replay.radix_tree import find_roots

WRITE_TOKENS = pl.col("write_short") + pl.col("write_long")

_DEFAULT_DURATION_SECONDS = 1.0
"""Assumed for a call whose duration is not logged."""
_PREDICTION_COLUMNS = ("miss_reason", "shared_tokens", "stored_tokens", "source_index")


class BodyCall(Struct, frozen=True, gc=False):
    """A row of the observations for a call that has a request body. `build_observations` describes the fields."""

    record: Call
    """Its `usage` is the predicted one where `basis` is simulated."""
    prompt: Prompt
    cache_model: CacheModel
    call_index: int
    basis: Basis
    prompt_tokens: int
    is_single_prompt: bool
    predecessor_index: int | None
    response_time: float
    expiry_time: float
    max_expiry_time: float
    predicted_read: int
    miss_reason: MissReason | None
    shared_tokens: int
    stored_tokens: int
    source_index: int | None


def build_observations(calls: LinkedCalls, replay: Replay, requests_only: bool) -> pl.DataFrame:
    """Return `calls.frame` with the columns that the classifier needs.

    - `basis`, and the five counts, `prompt_tokens` and `rate_card_id`, which are predicted where it is simulated.
    - `is_single_prompt`: false if the counts sum several requests or come from an explicit cache, and so show no miss.
    - `ttl_seconds` and `expiry_time` of the entry that the call left, and `max_expiry_time` had it the longest TTL. A
      later call finds the entry expired exactly when its `time` is greater. Entries of undated calls never expire.
    - `response_time`: a call that starts earlier may be concurrent with this one.
    - `predicted_read`, and the replay's `miss_reason`, `shared_tokens`, `stored_tokens` and `source_index`.
    """
    evidence, time = pl.col("evidence"), pl.col("time")
    basis = (
        pl.when(evidence.is_in([Evidence.OPAQUE, Evidence.USAGE]))
        .then(pl.lit(Basis.INFERRED, BASIS_TYPE))
        .when((evidence == Evidence.BODY) & pl.col("has_usage") & pl.lit(not requests_only))
        .then(pl.lit(Basis.BILLED, BASIS_TYPE))
        .otherwise(pl.lit(Basis.SIMULATED, BASIS_TYPE))
    )
    is_simulated = pl.col("basis") == Basis.SIMULATED
    ran_server_tools = calls.map_details(attrgetter("has_tool_loop"), pl.Boolean).fill_null(False)
    duration = pl.when(pl.col("duration") > 0).then("duration").otherwise(_DEFAULT_DURATION_SECONDS)
    frame = calls.frame.with_columns(
        *replay.outcomes.select(_PREDICTION_COLUMNS), predicted_read=replay.call_counts["read"], basis=basis
    )
    if frame.select(is_simulated.any()).item():  # Otherwise the columns are shared with `calls`, and not copied.
        predictions = replay.predicted_usage
        counts = (pl.when(is_simulated).then(predictions[name]).otherwise(name).alias(name) for name in USAGE_COLUMNS)
        frame = frame.with_columns(*counts, predicted_read=predictions["read"]).with_columns(calls.select_rate_card())
    frame = frame.with_columns(
        prompt_tokens=PROMPT_TOKENS,
        is_single_prompt=(evidence != Evidence.OPAQUE) & (is_simulated | ~ran_server_tools),
        response_time=pl.when(time > 0).then(time + duration).otherwise(-inf),
    )
    default_ttl, longest_ttl = (map_ttl_seconds(calls, ttl_index) for ttl_index in TtlIndex)
    ttl_seconds = pl.when(_infer_long_ttl(calls, frame)).then(longest_ttl).otherwise(default_ttl)
    frame = frame.with_columns(
        ttl_seconds=ttl_seconds,
        expiry_time=pl.when(time > 0).then(time + ttl_seconds).fill_null(inf),
        max_expiry_time=pl.when(time > 0).then(time + longest_ttl).fill_null(inf),
    )
    return collapse_constants(frame)


def get_body_calls(calls: LinkedCalls, observations: pl.DataFrame) -> dict[int, BodyCall]:
    """Return the calls that have a request body, by `call_index`."""
    body_calls = {}
    for row in observations.filter(pl.col("evidence") == Evidence.BODY).iter_rows(named=True):
        row |= {"basis": Basis(row["basis"]), "miss_reason": row["miss_reason"] and MissReason(row["miss_reason"])}
        body_calls[row["call_index"]] = BodyCall(
            calls.decode_row(row),
            calls.prompts[row["prompt_id"]],
            get_cache_model(calls.cache_rules[row["rate_period_id"]]),
            *map(row.__getitem__, BodyCall.__struct_fields__[3:]),
        )
    return body_calls


def map_ttl_seconds(calls: LinkedCalls, ttl_index: TtlIndex) -> pl.Expr:
    """Return an expression for one of each row's TTLs, which is null if its model has none."""
    ttls = (get_cache_model(rules).get_ttl(ttl_index).seconds if rules.ttls else None for rules in calls.cache_rules)
    return look_up(ttls, pl.Float64, pl.col("rate_period_id"))


def map_is_agent(calls: CallTable) -> pl.Expr:
    return calls.map_shared_labels(lambda labels: labels.client in AGENTS, pl.Boolean)


def map_models(calls: CallTable) -> pl.Expr:
    return calls.map_endpoints(attrgetter("model"), pl.Categorical())


def map_tags(calls: CallTable) -> pl.Expr:
    """Return an expression that is equal for rows with equal tags."""
    tag_ids: dict[object, int] = {}
    return calls.map_shared_labels(lambda labels: tag_ids.setdefault(labels.tags, len(tag_ids)), pl.UInt32)


def _infer_long_ttl(calls: LinkedCalls, frame: pl.DataFrame) -> pl.Series:
    """Return whether each call's entry has the long TTL. A call that only read inherits it from its predecessor."""
    requests_long_ttl = calls.map_prompts(attrgetter("has_long_ttl"), pl.Boolean).fill_null(False)
    shows_ttl = (WRITE_TOKENS > 0) | requests_long_ttl | pl.col("predecessor_index").is_null()
    writer_indexes, is_long = frame.select(
        writer_index=pl.when(shows_ttl).then("call_index").otherwise("predecessor_index"),
        is_long=pl.when(WRITE_TOKENS > 0).then(pl.col("write_short") == 0).otherwise(requests_long_ttl),
    )
    return is_long.gather(find_roots(writer_indexes))
