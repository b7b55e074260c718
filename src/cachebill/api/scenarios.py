"""The scenarios that a user asks for by name, such as another TTL or model, and the uncertainty of their totals."""

import dataclasses
from collections import defaultdict
from decimal import Decimal
from math import inf

import polars as pl
from msgspec import Struct, field
from msgspec.structs import replace

from cachebill.billing.ledger import Ledger
from cachebill.billing.rating import RatedCalls
from cachebill.core.call import Endpoint
from cachebill.core.calls import USAGE_COLUMNS, to_sequence
from cachebill.core.money import to_cost, to_usd
from cachebill.core.partitions import Partitions
from cachebill.logs.times import parse_duration
from cachebill.rates.cache_models import TtlIndex, get_cache_model
from cachebill.rates.rules import CacheRules, Ttl
from cachebill.replay.linking import Evidence, LinkedCalls, link_conversations, reroute_calls
from cachebill.replay.policies import AS_SENT, Anchor, Breakpoint, Policy
from cachebill.replay.predictions import Replay
from cachebill.replay.scenario import Scenario, replay
lazy from cachebill.optimizer.evaluator import replay_plan
lazy from cachebill.optimizer.plan import Plan

TTL_OFF, TTL_FOREVER = "off", "forever"
_ROW_COLUMNS = "call_index", "is_ping", "is_predicted", "is_logged", "is_unchanged", "has_usage", *USAGE_COLUMNS
_MIN_RANGE_EXPONENT = Decimal("0.2")
"""Fitted to the kv-cache-tester conversations, all started within one hour."""


class Range(Struct, frozen=True):
    low: Decimal
    high: Decimal


class Changes(Struct, frozen=True):
    """What the user asked to change. The default is the traffic as sent."""

    ttl: str | None = None
    endpoint: Endpoint | None = None
    plan: Plan | None = None

    def describe_scenario(self) -> str:
        ttl_phrases = {None: "", TTL_OFF: "with caching off", TTL_FOREVER: "with entries that never expire"}
        phrases = (
            f"on {self.endpoint.model}" if self.endpoint else "",
            ttl_phrases.get(self.ttl, f"with the {self.ttl} TTL"),
            "under the plan" if self.plan else "",
        )
        return " ".join(filter(None, phrases)) or "as sent"


class ChangedUsage(Struct):
    """The usage of every call under some `Changes`."""

    replays: list[Replay] = field(default_factory=list)
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    """For each call and ping, the columns that `Ledger` takes, `is_predicted` and `is_unchanged` (by a plan)."""
    notices: set[str] = field(default_factory=set)
    """What was assumed."""
    refusals: set[str] = field(default_factory=set)
    """A message for each model that does not offer the TTL. Its calls are replayed with the TTL that they had."""
    is_ttl_offered: bool = False
    """At least one model offers the TTL."""


def replay_changes(calls: LinkedCalls, changes: Changes, baseline: Replay | None = None) -> ChangedUsage:
    """Return the usage of `calls` under `changes`. `baseline`, their replay as sent, saves computing it again."""
    result, endpoint = ChangedUsage(), changes.endpoint
    if changes.plan:
        planned = replay_plan(changes.plan, calls, endpoint)
        result.replays = [changed for changed, _ in planned]
    elif changes.ttl or endpoint:
        result.replays = [replay(calls, scenario) for scenario in _build_scenarios(calls, changes, result)]
    else:
        result.replays = [baseline or replay(calls)]
    # A call that keeps its logged counts on its own endpoint also keeps the provider's charge for them.
    is_logged = ~pl.col("is_predicted") & (not (endpoint or changes.plan) and changes.ttl != TTL_OFF)
    frames = [
        changed.predicted_usage.with_columns(is_logged=is_logged, is_unchanged=False) for changed in result.replays
    ]
    for number, (changed, call_indexes) in enumerate(planned if changes.plan else ()):
        positions = changed.call_index_column.search_sorted(frames[number]["call_index"])
        frames[number] = frames[number].with_columns(call_index=call_indexes.gather(positions))
    if sum(len(changed.call_indexes) for changed in result.replays) < len(calls):
        # The calls that a plan does not change keep their logged usage, unless they go to another model.
        other = baseline if baseline and not endpoint else replay(calls, Scenario(endpoint=endpoint))
        rows = other.predicted_usage.with_columns(is_logged=False) if endpoint else other.baseline_usage
        if frames:
            changed_calls = pl.concat(frame[["call_index"]] for frame in frames)
            rows = rows.join(changed_calls, on="call_index", how="anti", maintain_order="left")
        frames.append(rows.with_columns(is_unchanged=True))
        result.replays.append(other)
    result.rows = pl.concat(frame.select(_ROW_COLUMNS) for frame in frames)
    return result


def create_scenario_ledger(calls: RatedCalls, endpoint: Endpoint | None, rows: pl.DataFrame) -> Ledger:
    """Return the ledger of `rows`. An explicit cache does not move to `endpoint`, so no storage is billed there."""
    return Ledger(reroute_calls(calls, endpoint) if endpoint else calls, rows, include_storage=not endpoint)


def assign_generic_cache(calls: RatedCalls, ttl: str | None) -> RatedCalls:
    """Return `calls` in which those that name no model use a cache with no minimum and `ttl`, by default unlimited."""
    if all(endpoint.model for endpoint in calls.endpoints):
        return calls
    ttl_seconds = parse_duration(ttl or "")
    generic_ttl = Ttl(ttl, ttl_seconds) if ttl and ttl_seconds else Ttl(TTL_FOREVER, inf)
    rules, periods = CacheRules(mechanism="automatic", ttls=(generic_ttl,)), calls.rate_periods
    generic_periods = [period._replace(cache_rules=rules) for period in periods]
    id_offset = calls.map_endpoints(lambda endpoint: 0 if endpoint.model else len(periods), pl.UInt32)
    calls = dataclasses.replace(calls, rate_periods=[*periods, *generic_periods])
    return calls.with_columns(pl.col("rate_period_id") + id_offset).with_columns(calls.select_rate_card())


def compute_total_range(total: Decimal, unguessed_total: Decimal, guess_count: int) -> Range | None:
    """Return `total` multiplied and divided by a power of its ratio to the total with no guessed links.

    The exponent grows to 1 as `guess_count` falls, since a few guesses may all be wrong. A ratio keeps `low` positive.
    """
    if unguessed_total == total or not (unguessed_total and total and guess_count):
        return None
    factor = (unguessed_total / total) ** max(_MIN_RANGE_EXPONENT, 1 / Decimal(guess_count).sqrt())
    return Range(*sorted(round(bound, 8) for bound in (total / factor, total * factor)))


def estimate_plan_range(
    tables: Partitions[RatedCalls], plan: Plan, endpoint: Endpoint | None, total: Decimal
) -> Range | None:
    """Return the range around `total`, the bill of `tables` under `plan`, or None if no guessed link affects it."""

    def replay_without_guesses(rated_calls: RatedCalls) -> tuple[int, int]:
        calls = link_conversations(rated_calls)
        unguessed_calls = link_conversations(calls, allow_guesses=False) if calls.guess_count else calls
        rows = replay_changes(unguessed_calls, Changes(endpoint=endpoint, plan=plan)).rows
        return to_cost(create_scenario_ledger(calls, endpoint, rows).compute_bill().cost.total), calls.guess_count

    costs, guess_counts = zip(*tables.collect(replay_without_guesses), strict=True)
    return compute_total_range(total, to_usd(sum(costs)), sum(guess_counts))


def _build_scenarios(calls: LinkedCalls, changes: Changes, result: ChangedUsage) -> list[Scenario]:
    """Return scenarios for disjoint sets of calls, one for each policy, and add what they assume to `result`."""
    ttl, endpoint = changes.ttl, changes.endpoint
    target_calls = calls.get_rerouted_calls(endpoint) if endpoint else calls
    has_markers = calls.map_prompts(
        lambda prompt: bool(prompt.breakpoints or prompt.has_automatic_breakpoint), pl.Boolean
    )
    groups = (
        calls.frame.lazy()
        .with_columns(
            model=calls.map_endpoints(lambda logged: logged.model, pl.Categorical),
            old_rules_id=_get_rules_ids(calls),
            new_rules_id=_get_rules_ids(target_calls),
            is_trace=pl.col("evidence") == Evidence.TRACE,
            has_body=pl.col("evidence") == Evidence.BODY,
            uses_cache=has_markers.fill_null(pl.sum_horizontal("read", "write_short", "write_long") > 0),
        )
        .group_by("model", "old_rules_id", "new_rules_id", "is_trace", maintain_order=True)
        .agg("call_index", pl.col("has_body", "uses_cache").any())
        .collect()
    )
    indexes_by_policy: dict[Policy, list[pl.Series]] = defaultdict(list)
    for group, indexes in zip(groups.drop("call_index").iter_rows(named=True), groups["call_index"], strict=True):
        model = endpoint.model if endpoint else group["model"]
        old_rules, rules = calls.cache_rules[group["old_rules_id"]], target_calls.cache_rules[group["new_rules_id"]]
        ttl_index = _find_ttl_index(rules, ttl) if ttl and ttl != TTL_FOREVER else None
        is_offered = ttl in (None, TTL_OFF, TTL_FOREVER) or ttl_index is not None
        result.is_ttl_offered |= is_offered
        if not is_offered:
            result.refusals.add(_describe_refusal(model, rules, ttl))
        # The logged markers mean nothing to another mechanism, and to ask for a TTL is to ask for caching.
        changes_mechanism = type(get_cache_model(rules)) is not type(get_cache_model(old_rules))
        enables_caching = ttl and is_offered and group["has_body"] and not group["uses_cache"]
        policy = AS_SENT if ttl_index is None else Policy(ttl_index=ttl_index)
        if ttl == TTL_OFF:
            policy = Policy(breakpoints=())
        elif get_cache_model(rules).has_breakpoints and group["is_trace"]:
            result.notices.add("A trace has no breakpoints: it is replayed with one at every shared prefix.")
        elif get_cache_model(rules).has_breakpoints and (changes_mechanism or enables_caching):
            anchors = Anchor.STATIC_PREFIX, Anchor.LAST
            policy = Policy(breakpoints=tuple(Breakpoint(anchor, ttl_index or TtlIndex.SHORT) for anchor in anchors))
            result.notices.add(f"Calls to {model} were given breakpoints after the system prompt and at the end.")
        indexes_by_policy[policy].append(indexes)
    return [
        Scenario(
            policy=policy,
            endpoint=endpoint,
            call_indexes=to_sequence(pl.concat(indexes).sort()) if len(indexes_by_policy) > 1 else None,
            transform_rules=_remove_expiry if ttl == TTL_FOREVER else None,
        )
        for policy, indexes in indexes_by_policy.items()
    ]


def _find_ttl_index(rules: CacheRules, ttl: str) -> TtlIndex | None:
    """Return the index of the TTL whose length is `ttl`, such as `1h`, or else whose name is, such as `in_memory`."""
    ttls = list(zip(TtlIndex, rules.ttls, strict=False))
    matches = [index for index, offered in ttls if offered.seconds == parse_duration(ttl)]
    matches += [index for index, offered in ttls if offered.name.lower() == ttl.lower()]
    return matches[0] if matches else None


def _get_rules_ids(calls: RatedCalls) -> pl.Series:
    """Return, by call, the first `rate_period_id` with the same cache rules, so that a price change splits no group."""
    first_ids = [calls.cache_rules.index(rules) for rules in calls.cache_rules]
    return pl.Series(first_ids, dtype=pl.UInt32).gather(calls.frame["rate_period_id"])


def _describe_refusal(model: str, rules: CacheRules, ttl: str | None) -> str:
    if not model:
        return f"A call that names no model takes a TTL such as 5m or 1h, not {ttl}."
    offered_names = " and ".join(offered.name for offered in rules.ttls)
    return f"{model} offers {offered_names or 'no caching'} on this API and date, not {ttl}."


def _remove_expiry(rules: CacheRules) -> CacheRules:
    return replace(rules, ttls=tuple(Ttl(ttl.name, inf) for ttl in rules.ttls))
