"""What the providers do not document about their caches, and which of those questions a replay depends on."""

from collections.abc import Iterator
from math import inf

import polars as pl
from msgspec import Struct

from cachebill.core.calls import to_array
from cachebill.core.formatting import format_duration
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.rules import CacheRules
from cachebill.replay.linking import Evidence
from cachebill.replay.predictions import MissReason, Replay
from cachebill.replay.simulator import EntryState


class OpenQuestion(Struct, frozen=True, order=True):
    question: str
    """Its number in docs/rates.md."""
    setting: str
    """The rate-file key that changes the answer."""
    answer: str
    """What the replay assumed."""


def find_open_questions(replay: Replay) -> set[OpenQuestion]:
    """Return the questions on which the predictions of `replay` depend."""
    calls, questions = replay.rated_calls, set[OpenQuestion]()
    rows = replay.counts["call_index", "write_short", "write_long", "entry_state"][: len(replay.call_indexes)]
    rows = rows.hstack(calls.frame[["endpoint_id", "rate_period_id"]][rows["call_index"]])
    for rules in set(calls.cache_rules):
        period_ids = [period_id for period_id, other in enumerate(calls.cache_rules) if other == rules]
        if (selected := rows.filter(pl.col("rate_period_id").is_in(period_ids))).is_empty():
            continue
        model = get_cache_model(rules)
        if model.has_implicit_mode:
            questions.update(_iter_openai_questions(replay, rules, selected))
        elif model.has_breakpoints:
            questions.update(_iter_anthropic_questions(rules, selected))
        elif model.is_best_effort:
            questions.update(_iter_best_effort_questions(replay, rules, selected))
    return questions


def _iter_openai_questions(replay: Replay, rules: CacheRules, rows: pl.DataFrame) -> Iterator[OpenQuestion]:
    calls, indexes = replay.calls, to_array(rows["call_index"])
    prompts = {index: calls.get_prompt(index) for index in calls.filter_by_evidence(Evidence.BODY, among=indexes)}
    reasons = {
        replay.get_outcome(index).miss_reason for index, prompt in prompts.items() if prompt.has_automatic_breakpoint
    }
    if rules.writes_opening_run or MissReason.UNMARKED in reasons:
        verb = "also stores" if rules.writes_opening_run else "does not store"
        yield OpenQuestion("Q1", "writes_opening_run", f"OpenAI's implicit mode {verb} the opening developer messages.")
    if rows["write_long"].max():
        verb = "refreshes" if rules.long_read_restarts else "does not refresh"
        yield OpenQuestion("Q2", "long_read_restarts", f"A cache read at OpenAI {verb} the 12-hour TTL.")
        endpoints = map(replay.rated_calls.endpoints.__getitem__, rows["endpoint_id"].unique())
        if any(endpoint.model.startswith(("gpt-6.2", "gpt-6.3")) for endpoint in endpoints):
            yield OpenQuestion("Q4", "write_long", "Sources differ on the 12-hour rate of GPT-6.2 and 6.3: 2x or 2.5x.")
    if MissReason.OUT_OF_REACH in reasons or any(
        len(prompt.breakpoints) > rules.latest_markers for prompt in prompts.values()
    ):
        breakpoints = f"the first {rules.first_markers} and latest {rules.latest_markers} breakpoints"
        yield OpenQuestion("Q3", "latest_markers", f"OpenAI looks up {breakpoints} and {rules.lookback} message ends.")
    if EntryState.IN_FLIGHT.value in rows["entry_state"]:
        answer = "An OpenAI cache entry cannot be read until the call that writes it has been answered."
        yield OpenQuestion("Q5", "readable_in_flight", answer)


def _iter_anthropic_questions(rules: CacheRules, rows: pl.DataFrame) -> Iterator[OpenQuestion]:
    if rows["write_long"].max() and rows["write_short"].max():
        verb = "extends" if rules.long_marker_extends else "does not extend"
        yield OpenQuestion("Q6", "long_marker_extends", f"A 1-hour breakpoint {verb} a live 5-minute entry.")


def _iter_best_effort_questions(replay: Replay, rules: CacheRules, rows: pl.DataFrame) -> Iterator[OpenQuestion]:
    ttl_seconds = get_cache_model(rules).short_ttl_seconds
    expiry = f"expire after {format_duration(ttl_seconds)} without use" if ttl_seconds < inf else "never expire"
    if model := replay.rated_calls.endpoints[rows["endpoint_id"][0]].model:
        yield OpenQuestion("Q7", "lifetimes", f"{model} has no guaranteed TTL; its entries are assumed to {expiry}.")
