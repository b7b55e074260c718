"""The result of a replay: its tables of counts and outcomes, and lookups for one call."""

from array import array
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import polars as pl
from msgspec import Struct

from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, DataType, look_up, to_sequence
from cachebill.core.frames import collapse_constants
from cachebill.core.prompt import Prompt
from cachebill.core.usage import Usage
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.rules import CacheRules
from cachebill.replay.linking import Evidence, LinkedCalls, transform_cache_rules
from cachebill.replay.simulator import NO_CALL, EntryState, PredictionColumns
from cachebill.replay.token_offsets import PromptMeasurer
from cachebill.tokens.profiles import get_tokenizer_profile

if TYPE_CHECKING:
    from cachebill.replay.scenario import Scenario

COUNTS_SCHEMA: dict[str, DataType] = {
    "call_index": pl.UInt32,
    "time": pl.Float64,
    "is_ping": pl.Boolean,
    **dict.fromkeys(("prompt_tokens", "read", "write_short", "write_long", "shared_tokens"), pl.Int32),
    **dict.fromkeys(("unread_entry_tokens", "forced_read_tokens"), pl.Int32),
    "entry_state": pl.UInt8,
    "source_index": pl.Int32,
}
"""After the first three, the columns are those of `PredictionColumns`. Cast a count before summing it."""
_COUNT_COLUMNS = list(COUNTS_SCHEMA)[3:]
_SLICE_ROW_COUNT = 200_000
_OFFSET_TOLERANCE = 0.1
"""A logged read must exceed the shared prefix by this fraction to count as an entry from before the log."""


class MissReason(StrEnum):
    """Why a call read less than the prefix that it shares with an earlier call."""

    EXPIRED = "expired"
    IN_FLIGHT = "in-flight"
    """The call that writes the entry had not been answered yet."""
    BELOW_MINIMUM = "below-minimum"
    OUT_OF_REACH = "out-of-reach"
    """A longer entry exists, at a position that the request does not look up."""
    UNMARKED = "unmarked"
    """No breakpoint ever wrote the shared prefix."""
    INVALID = "invalid"
    """The provider would refuse the request's breakpoints."""


class Outcome(Struct, frozen=True, gc=False):
    """The columns of `Replay.outcomes`, which explain one call's counts."""

    shared_tokens: int
    """The prefix that an earlier call in the same scope also sent."""
    stored_tokens: int
    """The longest entry ever written on this prompt's path."""
    preexisting_tokens: int
    """The part of the logged read that no call in the log wrote."""
    miss_reason: MissReason | None
    idle_seconds: float
    """Since `source_index` started."""
    source_index: int
    """The call that last used the longest entry that this one found, or `NO_CALL`."""


class Replay:
    """The predictions for `calls` under `scenario`. The counts are both in `columns` and in `counts`.

    `scenario.replay` fills one of those, and `stored_tokens`. The other is converted when it is first read.
    """

    def __init__(self, calls: LinkedCalls, scenario: Scenario) -> None:
        self.calls, self.scenario, self.policy = calls, scenario, scenario.policy
        self.rated_calls: RatedCalls = calls.get_rerouted_calls(scenario.endpoint) if scenario.endpoint else calls
        """The calls with the endpoint, rates and cache rules under which they were replayed."""
        if scenario.transform_rules:
            self.rated_calls = transform_cache_rules(self.rated_calls, scenario.transform_rules)
        self._columnar_counts: pl.DataFrame | None = None
        self.stored_tokens: dict[int, int] = {}
        self.measurer = PromptMeasurer(calls, calls.tree if scenario.tree is None else scenario.tree)

    @property
    def rules_column(self) -> Sequence[CacheRules]:
        return self.rated_calls.rules_column

    @property
    def call_indexes(self) -> Sequence[int]:
        """The calls that were replayed."""
        return range(len(self.calls)) if self.scenario.call_indexes is None else self.scenario.call_indexes

    @cached_property
    def call_index_column(self) -> pl.Series:
        if len(self.call_indexes) == len(self.calls):
            return self.calls.frame["call_index"]
        return pl.Series("call_index", self.call_indexes, pl.UInt32)

    @property
    def ping_count(self) -> int:
        return self.counts.height - len(self.call_indexes)

    @property
    def is_columnar(self) -> bool:
        """Whether `counts` needs no conversion."""
        return self._columnar_counts is not None

    def set_counts(self, counts: pl.DataFrame) -> None:
        """Store the result of a columnar simulation of some calls, before `columns` is read."""
        is_ping = counts["is_ping"]
        call_counts, ping_counts = (
            (counts.filter(~is_ping), counts.filter(is_ping)) if is_ping.any() else (counts, None)
        )
        call_counts = self._expand_counts(call_counts, self.call_index_column)
        # The table's own columns take no more memory.
        call_counts = call_counts.with_columns(*self._select_call_rows("call_index", "time"))
        self._columnar_counts = call_counts if ping_counts is None else pl.concat([call_counts, ping_counts])

    def get_writable_columns(self) -> PredictionColumns:
        """Return `columns` for the sequential simulator to fill. `counts` is then converted from them."""
        columns, self._columnar_counts = self.columns, None
        return columns

    @cached_property
    def columns(self) -> PredictionColumns:
        """The counts in a form that a Python loop can index, with a row for every call of the table."""
        columns = PredictionColumns(len(self.calls))
        if (counts := self._columnar_counts) is not None:
            pings = counts[len(self.call_indexes) :]
            for column in pl.concat([self._expand_counts(counts[: len(self.call_indexes)]), pings])[_COUNT_COLUMNS]:
                setattr(columns, column.name, to_sequence(column))
            columns.ping_call_indexes.extend(pings["call_index"])
            columns.ping_times.extend(pings["time"])
        return columns

    @cached_property
    def counts(self) -> pl.DataFrame:
        """In `COUNTS_SCHEMA`, a row for each replayed call and then each ping. An opaque call's counts are 0."""
        if self._columnar_counts is not None:
            return self._columnar_counts
        columns, frame = self.columns, self.calls.frame
        values: dict[str, Any] = {name: getattr(columns, name) for name in _COUNT_COLUMNS}
        values |= {
            "call_index": frame["call_index"].clone().append(pl.Series(columns.ping_call_indexes, dtype=pl.UInt32)),
            "time": frame["time"].clone().append(pl.Series(columns.ping_times, dtype=pl.Float64)),
            "is_ping": [False] * len(frame) + [True] * len(columns.ping_times),
        }
        counts = pl.DataFrame([pl.Series(name, values[name], dtype) for name, dtype in COUNTS_SCHEMA.items()])
        if len(self.call_indexes) == len(frame):
            return counts
        return pl.concat([counts[self.call_index_column], counts[len(frame) :]])

    @cached_property
    def call_counts(self) -> pl.DataFrame:
        """`counts` without pings, in which row `i` is call `i`."""
        return self._expand_counts(self.counts[: len(self.call_indexes)])

    def _expand_counts(self, counts: pl.DataFrame, call_indexes: pl.Series | None = None) -> pl.DataFrame:
        """Return a row for each of `call_indexes`, by default all: its row of `counts`, or one with no tokens."""
        call_indexes = self.calls.frame["call_index"] if call_indexes is None else call_indexes
        if counts.height == len(call_indexes):
            return counts
        rows = call_indexes.clear(len(self.calls)).scatter(counts["call_index"], pl.int_range(len(counts), eager=True))
        return counts.select(pl.col(_COUNT_COLUMNS).gather(rows.gather(call_indexes))).select(
            *self.calls.frame["call_index", "time"][call_indexes],
            pl.lit(False).alias("is_ping"),
            *(pl.col(name).fill_null(NO_CALL if name == "source_index" else 0) for name in _COUNT_COLUMNS),
        )

    def _select_call_rows(self, *names: str) -> pl.DataFrame:
        rows = self.calls.frame[names]
        return rows if len(self.call_indexes) == rows.height else rows[self.call_index_column]

    def map_is_predicted(self) -> pl.Expr:
        """Return an expression for `is_predicted` of the rows of `calls`."""
        has_tool_loop = self.calls.map_details(lambda detail: detail.has_tool_loop, pl.Boolean).fill_null(False)
        return (pl.col("evidence") != Evidence.OPAQUE) & ~has_tool_loop

    @cached_property
    def token_ratios(self) -> Sequence[float]:
        """By call, the tokens on the scenario's endpoint for each logged token. Empty if it has no endpoint."""
        if not self.scenario.endpoint:
            return ()
        has_models = (bool(endpoint.model) for endpoint in self.calls.endpoint_column)
        return array("d", map(_get_token_ratio, has_models, self.calls.rules_column, self.rules_column))

    @cached_property
    def predicted_usage(self) -> pl.DataFrame:
        """A row for each replayed call and then each ping, in the form that `Ledger` takes.

        The columns are `call_index`, `is_ping`, `time`, `is_predicted`, `has_usage` and the five counts of `Usage`.
        A call that cannot be replayed keeps its logged counts.
        """
        return pl.concat(map(collapse_constants, self.iter_predicted_usage()))

    def iter_predicted_usage(self) -> Iterator[pl.DataFrame]:
        """Yield `predicted_usage` in slices, which are not kept. No slice has both calls and pings."""
        call_count, is_predicted, predicate = len(self.call_indexes), pl.col("is_predicted"), self.map_is_predicted()
        uncached = pl.col("prompt_tokens") - pl.col("read") - pl.col("write_short") - pl.col("write_long")
        counts = uncached.cast(pl.Int64).alias("uncached"), pl.col(USAGE_COLUMNS[1:-1]).cast(pl.Int64)
        logged, output = self.calls.frame[["has_usage", "evidence", "detail_id", *USAGE_COLUMNS]], pl.col("output")
        if self.token_ratios:
            ratio = pl.lit(pl.Series(self.token_ratios, dtype=pl.Float64)).gather("call_index")
            output = (output * ratio).round().cast(pl.Int64)
        for start in range(0, call_count or 1, _SLICE_ROW_COUNT):
            part = self.counts[start : min(start + _SLICE_ROW_COUNT, call_count)].with_columns(*counts)
            rows = logged[part["call_index"]].with_columns(part["call_index"], part["time"], is_predicted=predicate)
            if self.policy.disables_caching:
                rows = rows.with_columns(uncached=PROMPT_TOKENS, read=0, write_short=0, write_long=0)
            yield rows.select(
                "call_index",
                "time",
                "is_predicted",
                pl.col("has_usage") | is_predicted,
                *(pl.when(is_predicted).then(part[name]).otherwise(name) for name in USAGE_COLUMNS[:-1]),
                output=pl.when(is_predicted).then(output).otherwise("output"),
                is_ping=False,
            )
        for part in self.counts[call_count:].iter_slices(_SLICE_ROW_COUNT):
            flags = {"is_predicted": True, "has_usage": True}
            yield part.select("call_index", "time", **flags).hstack(
                part.select(*counts, output=pl.lit(0, pl.Int64), is_ping="is_ping")
            )

    @cached_property
    def baseline_usage(self) -> pl.DataFrame:
        """`predicted_usage` without pings, and with the logged counts of each call that has any: see `is_logged`."""
        rows = self._select_call_rows("call_index", "time", "has_usage", *USAGE_COLUMNS)
        is_logged = rows["has_usage"]
        if is_logged.all():
            return rows.with_columns(is_predicted=False, is_ping=False, is_logged=True)
        return self.predicted_usage[: len(rows)].select(
            "call_index",
            "time",
            "has_usage",
            *(pl.when(is_logged).then(rows[name]).otherwise(name) for name in USAGE_COLUMNS),
            is_predicted=pl.col("is_predicted") & ~is_logged,
            is_ping=False,
            is_logged=is_logged,
        )

    @property
    def outcomes(self) -> pl.DataFrame:
        """The fields of `Outcome` for each call of the table, with null in place of `NO_CALL`."""
        return self._build_outcomes().with_columns(pl.col("source_index").cast(pl.UInt32, strict=False))

    def is_predicted(self, call_index: int) -> bool:
        """Return False for a call that keeps its logged usage: a sum, a loop of server tools, an explicit cache."""
        detail = self.calls.detail_column[call_index]
        return self.calls.evidence_column[call_index] != Evidence.OPAQUE and not (detail and detail.has_tool_loop)

    def get_usage(self, call_index: int) -> Usage:
        """Return the counts in `predicted_usage` for one call."""
        logged, columns = self.calls.get_logged_usage(call_index), self.columns
        if not self.is_predicted(call_index):
            return Usage(logged.prompt, output=logged.output) if self.policy.disables_caching else logged
        cache_counts = columns.read[call_index], columns.write_short[call_index], columns.write_long[call_index]
        output = round(logged.output * self.token_ratios[call_index]) if self.token_ratios else logged.output
        return Usage(columns.prompt_tokens[call_index] - sum(cache_counts), *cache_counts, output)

    def get_prompt(self, call_index: int) -> Prompt:
        """Return the prompt that a call sends in this scenario, before the policy sets its breakpoints."""
        return self.scenario.prompts.get(call_index) or self.calls.get_prompt(call_index)

    def get_scope(self, call_index: int) -> object:
        """Return a key for the cache that a call with a request body reaches in this scenario."""
        policy, is_rerouted = self.policy, self.scenario.endpoint is not None
        if not (is_rerouted or policy.merge_cache_keys or policy.merge_accounts):
            return self.calls.scope_ids[call_index]
        endpoint, labels = self.rated_calls.endpoint_column[call_index], self.calls.labels_column[call_index]
        key = get_cache_model(self.rules_column[call_index]).get_scope_key(endpoint, labels)
        return key._replace(
            upstream="" if is_rerouted else key.upstream,
            cache_key="" if policy.merge_cache_keys else key.cache_key,
            account="" if policy.merge_accounts else key.account,
        )

    def get_outcome(self, call_index: int) -> Outcome:
        return Outcome(*[column[call_index] for column in self._outcome_columns])

    def get_token_offset(self, call_index: int, node: int) -> int:
        """Return the tokens from the start of a call's prompt to the end of `node`, which is on its path."""
        prompt = self.calls.prompt_column[call_index]
        if not prompt or prompt.is_trace:
            return self.calls.tree.token_offsets[node]
        estimator, rules = self.measurer.get_estimator(call_index), self.calls.rules_column[call_index]
        leaf_offset = estimator.get_leaf_offset(self.columns.prompt_tokens[call_index], rules)
        nodes = [node, *(breakpoint.node for breakpoint in prompt.breakpoints)]
        return estimator.estimate_offsets(prompt.leaf, leaf_offset, nodes)[node]

    @cached_property
    def preexisting_tokens(self) -> pl.Series:
        """By call, the part of the logged read that no call in the log wrote."""
        tokens = dict(self.calls.inferred_tree.preexisting_tokens)
        for index in self.calls.filter_by_evidence(Evidence.BODY, among=self.scenario.call_indexes):
            logged_read = self.calls.get_column("read")[index]
            explained_read = max(self.columns.shared_tokens[index], self.columns.read[index])
            if logged_read > explained_read * (1 + _OFFSET_TOLERANCE) + self.rules_column[index].step_tokens:
                tokens[index] = logged_read - explained_read
        return _build_sparse_column(tokens, len(self.calls)).fill_null(0)

    def _build_outcomes(self) -> pl.DataFrame:
        """The fields of `Outcome`, with a row for each call of the table."""
        calls, call_count = self.calls, len(self.calls)
        names = "read", "shared_tokens", "unread_entry_tokens", "source_index", "entry_state"
        read, shared, unread, source, state = map(pl.col, names)
        rows = self.call_counts[names].hstack(
            [*calls.frame[["time", "has_usage", "prompt_id"]], self.rated_calls.frame["rate_period_id"]]
        )
        rows = rows.with_columns(stored_tokens=_build_sparse_column(self.stored_tokens, call_count))
        stored = pl.max_horizontal(pl.col("stored_tokens").fill_null(shared), unread)
        all_rules, period_id = self.rated_calls.cache_rules, pl.col("rate_period_id")
        step = look_up((rules.step_tokens for rules in all_rules), pl.Int64, period_id)
        minimum = look_up((rules.minimum_tokens for rules in all_rules), pl.Int64, period_id)
        is_refused = calls.map_prompts(lambda prompt: bool(prompt.refusal), pl.Boolean)
        reason_type = pl.Enum(MissReason)
        state_reasons = (MissReason.__members__.get(member.name) for member in EntryState)
        miss_reason = (
            pl.when(is_refused & ~pl.col("has_usage"))
            .then(pl.lit(MissReason.INVALID, reason_type))
            .when(shared - read < step)
            .then(None)
            .when(shared < minimum)
            .then(pl.lit(MissReason.BELOW_MINIMUM, reason_type))
            .when((stored > pl.max_horizontal(read, unread)) & (stored >= minimum))
            .then(pl.lit(MissReason.OUT_OF_REACH, reason_type))
            .when(unread > read)
            .then(look_up(state_reasons, reason_type, state))
            .otherwise(pl.lit(MissReason.UNMARKED, reason_type))
        )
        source_time = pl.lit(calls.frame["time"]).gather(source)
        outcomes = {
            "stored_tokens": stored,
            "miss_reason": miss_reason,
            "idle_seconds": pl.when(source != NO_CALL).then(pl.col("time") - source_time).otherwise(0.0),
        }
        slices = rows.iter_slices(_SLICE_ROW_COUNT) if rows.height else [rows]
        return pl.concat(part.select(**outcomes) for part in slices).with_columns(
            *rows["shared_tokens", "source_index"], preexisting_tokens=self.preexisting_tokens
        )[list(Outcome.__struct_fields__)]

    @cached_property
    def _outcome_columns(self) -> list[Sequence[Any]]:
        reasons, outcomes = [*MissReason, None], self._build_outcomes()
        reason_codes = outcomes["miss_reason"].to_physical().fill_null(len(MissReason))
        return [
            [reasons[code] for code in to_sequence(reason_codes)]
            if column.name == "miss_reason"
            else to_sequence(column)
            for column in outcomes.iter_columns()
        ]


def _build_sparse_column(values: dict[int, int], row_count: int) -> pl.Series:
    """Return a column of `values`, by row index, that is null in the other rows."""
    indexes = sorted(values)
    column = pl.repeat(None, row_count, dtype=pl.Int32, eager=True)
    return column.scatter(indexes, [values[index] for index in indexes]) if indexes else column


@cache
def _get_token_ratio(has_model: bool, old_rules: CacheRules, new_rules: CacheRules) -> float:
    """Return the tokens under `new_rules` for each token under `old_rules`. A trace with no model keeps its counts."""
    if not has_model or old_rules.tokenizer == new_rules.tokenizer:
        return 1.0
    return get_tokenizer_profile(new_rules.tokenizer).costs.text / get_tokenizer_profile(old_rules.tokenizer).costs.text
