"""The cache simulator on tables: a fixed-point iteration over each entry's uses in time order.

What a request does to an entry depends on which of its points it hits, and that on what earlier requests did. Given a
guess of the first, a few scans give the state of every entry after each use. The rules of `simulate_cache` are then
applied to those states. If they reproduce the states, the states are those of a sequential run, since every dependency
points back in time. Otherwise their result is the next guess.
"""

from collections.abc import Iterable
from math import inf

import polars as pl

from cachebill.core.frames import collapse_constants
from cachebill.replay.columnar.requests import RequestBuilder, find_longest_points
from cachebill.replay.predictions import COUNTS_SCHEMA
from cachebill.replay.simulator import NO_CALL, EntryState

_MAX_ITERATIONS = 10
"""Most batches take one or two. A chain of misses that each decide the next can take one for each link."""
_EMPTY_STATE = {"expiry": -inf, "long_expiry": -inf, "ready_time": -inf, "last_user": NO_CALL}
"""The columns that hold an entry's state after a use. Those with the prefix `old_` hold it before the use."""
_NO_POINT = {"row": 0, "entry": 0, "tokens": 0, "is_write": False, "rank": 2**32 - 1}
"""It has index 0 in each batch, and stands for the point that a request did not find."""

_TIME, _TOKENS, _IS_WRITE, _IS_CANDIDATE = map(pl.col, ("time", "tokens", "is_write", "is_candidate"))
_IS_NEW, _IS_LONG_LIVE = pl.col("old_expiry") < _TIME, pl.col("old_long_expiry") >= _TIME


def simulate_batches(builder: RequestBuilder, batches: Iterable[pl.DataFrame]) -> pl.DataFrame | None:
    """Return the counts of `batches` in `COUNTS_SCHEMA`, or None if the iteration does not converge."""
    state, results = dict[str, pl.Series](), []
    for requests in batches:
        if (counts := _Batch(builder, requests, state).simulate()) is None:
            return None
        results.append(collapse_constants(counts))
    return pl.concat(results)


class _Batch:
    """Some requests, and `uses`: their points, sorted by entry and then by time."""

    def __init__(self, builder: RequestBuilder, requests: pl.DataFrame, state: dict[str, pl.Series]) -> None:
        """`state` has, by entry, the columns of `_EMPTY_STATE` that any batch has used. `simulate` updates it."""
        get_rule = self._get_rule = builder.get_rule
        self._short_ttl = get_rule(lambda model: model.short_ttl_seconds)
        self._long_ttl = get_rule(lambda model: model.long_ttl_seconds)
        self._minimum = get_rule(lambda model: model.rules.minimum_tokens or 1)
        self._rebills = get_rule(lambda model: model.rebills_ttl_upgrade)
        self._may_rebill = builder.has_rule(lambda model: model.rebills_ttl_upgrade)
        self._requests = requests = requests.with_columns(
            pl.when(self._long_ttl > 0).then("long").otherwise(0),
            pl.when(get_rule(lambda model: not model.rules.readable_in_flight)).then("duration").otherwise(0.0),
        )
        points = builder.build_points(requests)
        if builder.has_rule(lambda model: not model.short_ttl_seconds):
            points = points.filter(requests.with_columns(ttl=self._short_ttl)["ttl"].gather(points["row"]) > 0)
        points = pl.concat([pl.DataFrame([_NO_POINT], points.schema), points], rechunk=True)
        uses = points[(points["entry"].cast(pl.UInt64) * 2**32 + points["row"]).arg_sort()]
        self._state, self._no_points = state, pl.zeros(requests.height, pl.UInt32, eager=True)
        self._uses = uses.hstack(requests[["time", "long", "rate_period_id"]][uses["row"]]).with_columns(
            is_first=pl.col("entry").ne_missing(pl.col("entry").shift()),
            is_marked=_IS_WRITE & (pl.col("long") > 0) & (pl.col("long") >= _TOKENS),
            **{
                f"initial_{name}": state[name].gather(uses["entry"]) if name in state else pl.lit(value)
                for name, value in _EMPTY_STATE.items()
            },
        )
        self._has_long = "long_expiry" in state or self._uses["is_marked"].any()
        self._has_delays = (requests["duration"] != 0).any() or (
            "ready_time" in state and (self._uses["initial_ready_time"] > -inf).any()
        )
        self._entry_count = builder.entry_count

    def simulate(self) -> pl.DataFrame | None:
        """Return the counts of the requests, or None if the iteration does not converge."""
        uses = self._uses.with_columns(
            is_candidate=_IS_WRITE, inherited=pl.lit(None, pl.Float64), is_paid=self._guess_paid()
        )
        for _ in range(_MAX_ITERATIONS):
            uses = self._read_states(self._scan_states(uses))
            is_found = uses["is_found"]
            hits = find_longest_points(uses, is_found & (uses["state"] == EntryState.READABLE), self._no_points)
            counts = self._divide_prompts(uses, hits)
            uses, is_consistent = self._apply_rules(uses, hits, counts)
            if is_consistent:
                return self._finish(uses, counts, find_longest_points(uses, is_found, self._no_points))
        return None

    def _guess_paid(self) -> pl.Expr:
        """Return a first guess of `is_paid`: that a write pays for its entry unless the short TTL kept that alive."""
        has_new_tokens = self._requests["long"] > self._requests["shared_tokens"]
        is_rebilled = self._rebills & pl.lit(has_new_tokens).gather("row") if self._may_rebill else False
        return (_shift(_TIME + self._short_ttl, pl.col("initial_expiry")) < _TIME) | is_rebilled

    def _scan_states(self, uses: pl.DataFrame) -> pl.DataFrame:
        """Return `uses` with their states, and `is_active`: whether the use writes or reads its entry.

        The guess is `is_paid`; `inherited`, the long expiry that a free breakpoint takes from the entry that was read;
        and `is_candidate`, which is true for a write, and for a lookup that is read if its entry has not expired.
        """
        long_expiry = pl.col("long_expiry")
        if self._has_long:
            is_set, is_renewal = self._starts_long_ttl() | pl.col("inherited").is_not_null(), self._renews_long_ttl()
            value = pl.coalesce("inherited", pl.when(is_set | is_renewal).then(_TIME + self._long_ttl))
            uses = _scan_expiries(uses, "long_expiry", value, is_set).drop("is_active")
        else:
            uses = uses.with_columns(long_expiry=-inf, old_long_expiry=-inf)
        value = pl.max_horizontal(_TIME + self._short_ttl, long_expiry) if self._has_long else _TIME + self._short_ttl
        is_set = _IS_WRITE | (_IS_CANDIDATE & _IS_LONG_LIVE)
        uses = _scan_expiries(uses, "expiry", pl.when(_IS_CANDIDATE).then(value), is_set)
        if not self._has_delays:
            return uses.with_columns(ready_time=-inf, old_ready_time=-inf)
        # From a write that finds no live entry, the earliest response counts, until a use with no duration.
        duration, initial = pl.lit(self._requests["duration"]).gather("row"), pl.col("initial_ready_time")
        is_reset = pl.col("is_active") & (_IS_NEW | (duration == 0))
        value = pl.when(~pl.col("is_active")).then(inf).when(duration != 0).then(_TIME + duration).otherwise(-inf)
        value = pl.when(pl.col("is_first") & ~is_reset).then(pl.min_horizontal(value, initial)).otherwise(value)
        uses = uses.with_columns(ready_time=value, is_start=is_reset | pl.col("is_first"))
        is_delayed = pl.when("is_start").then(pl.col("ready_time") > -inf).forward_fill()
        run_id = pl.when(is_delayed).then(pl.col("is_start").cum_sum())
        uses = uses.with_columns(run_id=run_id).with_columns(
            pl.when(pl.col("run_id").is_not_null()).then(pl.col("ready_time").cum_min().over("run_id")).otherwise(-inf)
        )
        return uses.with_columns(old_ready_time=_shift(pl.col("ready_time"), initial))

    def _starts_long_ttl(self) -> pl.Expr:
        is_free = self._get_rule(lambda model: not model.bills_writes or model.rules.long_marker_extends)
        return pl.col("is_marked") & (pl.col("is_paid") | is_free)

    def _renews_long_ttl(self) -> pl.Expr:
        """Return whether a use restarts a long TTL that has not yet expired."""
        is_refreshed = self._get_rule(lambda model: not model.has_fixed_long_ttl)
        return _IS_CANDIDATE & ((pl.col("is_marked") & is_refreshed) | (~pl.col("is_marked") & ~self._rebills))

    def _read_states(self, uses: pl.DataFrame) -> pl.DataFrame:
        """Return `uses` with `is_found`, whether an earlier request used the entry, and its `EntryState`."""
        state = (
            pl.when(self._minimum > _TOKENS)
            .then(pl.lit(EntryState.BELOW_MINIMUM.value, pl.UInt8))
            .when(_IS_NEW)
            .then(EntryState.EXPIRED.value)
            .when(pl.col("old_ready_time") > _TIME)
            .then(EntryState.IN_FLIGHT.value)
            .otherwise(EntryState.READABLE.value)
        )
        return uses.with_columns(state=state, is_found=(pl.col("old_expiry") > -inf) & (_TOKENS != 0))

    def _divide_prompts(self, uses: pl.DataFrame, hits: pl.Series) -> pl.DataFrame:
        """Return the requests with their reads and writes, given the index in `uses` of each one's hit."""
        get_rule, minimum = self._get_rule, self._minimum
        read, last, long, hit_tokens, write_long = map(pl.col, ("read", "last", "long", "hit_tokens", "write_long"))
        rows = self._requests.with_columns(hit_tokens=pl.min_horizontal(uses["tokens"].gather(hits), "prompt_tokens"))
        step = get_rule(lambda model: model.rules.step_tokens if model.is_best_effort else 1)
        preamble = get_rule(lambda model: model.rules.preamble_tokens if model.is_best_effort else 0)
        rows = rows.with_columns(read=hit_tokens - hit_tokens % step).with_columns(
            read=pl.when(last > 0, read < preamble).then(pl.min_horizontal(preamble, "prompt_tokens")).otherwise(read)
        )
        rows = rows.with_columns(
            pl.max_horizontal(read, "min_read_tokens"),
            forced_read_tokens=pl.max_horizontal(pl.col("min_read_tokens") - read, 0),
            is_billed=(last >= minimum) & get_rule(lambda model: bool(model.short_ttl_seconds and model.bills_writes)),
        )
        prepaid, is_long = read, pl.col("is_billed") & (long >= minimum)
        if self._may_rebill and self._has_long:
            is_long_entry = uses.select(_IS_LONG_LIVE & (minimum <= _TOKENS)).to_series()
            long_tokens = uses["tokens"].gather(find_longest_points(uses, is_long_entry, self._no_points))
            is_short = pl.lit(uses["old_long_expiry"].gather(hits)) < _TIME
            prepaid = pl.when(self._rebills, hits > 0, is_short, hit_tokens == read).then(long_tokens).otherwise(read)
        rows = rows.with_columns(write_long=pl.when(is_long).then(pl.max_horizontal(long - prepaid, 0)).otherwise(0))
        rows = rows.with_columns(read=pl.when(is_long).then(pl.max_horizontal(read, long) - write_long).otherwise(read))
        write_short = pl.when("is_billed").then(pl.max_horizontal(last - read - write_long, 0)).otherwise(0)
        return rows.with_columns(write_short=write_short)

    def _apply_rules(self, uses: pl.DataFrame, hits: pl.Series, counts: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
        """Return `uses` with the guess that `hits` imply, and whether that guess reproduces their states."""
        if not self._has_long and uses["is_write"][1:].all():
            return uses, True
        rank, hit_rank = pl.col("rank"), pl.col("hit_rank")
        is_paid = pl.lit(counts["hit_tokens"]).gather("row") < _TOKENS
        if self._may_rebill:
            is_paid |= self._rebills & pl.lit(counts["write_long"] > 0).gather("row")
        uses = uses.with_columns(hit_rank=uses["rank"].gather(hits).gather(uses["row"]), is_paid=is_paid)
        is_usable = pl.col("state").is_in([EntryState.READABLE.value, EntryState.EXPIRED.value]) & (_TOKENS != 0)
        uses = uses.with_columns(is_candidate=_IS_WRITE | ((rank <= hit_rank) & is_usable))
        is_hit = (rank == hit_rank) & pl.col("is_found")
        is_consistent = pl.col("is_active") == (_IS_WRITE | is_hit)
        if self._has_long:
            uses = uses.with_columns(is_renewed=self._starts_long_ttl() | (self._renews_long_ttl() & _IS_LONG_LIVE))
            # The points of a request are applied longest first, so only those after the hit see its new expiry.
            new, old = (pl.lit(uses[name].gather(hits)).gather("row") for name in ("long_expiry", "old_long_expiry"))
            hit_expiry = pl.when(rank > hit_rank).then(new).otherwise(old)
            may_inherit = uses.select(pl.col("is_marked") & ~pl.col("is_renewed") & _IS_NEW).to_series()
            inherited = pl.when(may_inherit, hit_expiry >= _TIME).then(hit_expiry)
            uses = uses.with_columns(inherited=inherited if may_inherit.any() else pl.lit(None, pl.Float64))
            long_expiry = pl.when("is_renewed").then(_TIME + self._long_ttl).otherwise("old_long_expiry")
            is_consistent &= pl.col("long_expiry") == pl.coalesce("inherited", long_expiry)
        return uses, uses.select(is_consistent.all()).item()

    def _finish(self, uses: pl.DataFrame, counts: pl.DataFrame, longest: pl.Series) -> pl.DataFrame:
        """Return `counts` with what each request found at the index `longest` of `uses`, and store the final states."""
        user = pl.when("is_active").then(pl.lit(counts["call_index"].cast(pl.Int32)).gather("row"))
        uses = uses.with_columns(last_user=_fill(user, pl.col("initial_last_user")))
        uses = uses.with_columns(old_last_user=_shift(pl.col("last_user"), pl.col("initial_last_user")))
        is_last = uses["is_first"].shift(-1, fill_value=True)
        entries = uses["entry"].filter(is_last)
        for name, value in _EMPTY_STATE.items():
            if {"long_expiry": self._has_long, "ready_time": self._has_delays}.get(name, True):
                if name not in self._state:
                    self._state[name] = pl.repeat(value, self._entry_count, eager=True)
                self._state[name].scatter(entries, uses[name].filter(is_last))
        tokens, state, source_indexes = uses[["tokens", "state", "old_last_user"]][longest]
        state *= longest > 0
        counts = counts.with_columns(
            entry_state=state, unread_entry_tokens=tokens * (state > 0), source_index=source_indexes
        )
        return counts.select(pl.col(name).cast(dtype) for name, dtype in COUNTS_SCHEMA.items())


def _scan_expiries(uses: pl.DataFrame, name: str, value: pl.Expr, is_set: pl.Expr) -> pl.DataFrame:
    """Return `uses` with the expiry `name` before and after each, and `is_active`: whether the use set it to `value`.

    A use with a null `value` never does. Any other does if it `is_set`, or if the expiry before it has not passed.
    """
    initial, has_value = pl.col(f"initial_{name}"), pl.col(name).is_not_null()
    uses = uses.with_columns(value.alias(name), is_set=is_set)
    is_active = has_value
    if not uses.select((pl.col("is_set") | ~has_value).all()).item():
        # After an expiry has passed, no use renews it until one sets it.
        has_passed = has_value & (_shift(_fill(pl.col(name), initial), initial) < _TIME)
        is_active &= _fill(pl.when(pl.col("is_set") | has_passed).then("is_set"), pl.lit(True))
    uses = uses.with_columns(is_active=is_active).with_columns(_fill(pl.when("is_active").then(name), initial))
    return uses.with_columns(_shift(pl.col(name), initial).alias(f"old_{name}"))


def _fill(values: pl.Expr, initial: pl.Expr) -> pl.Expr:
    """Return, for each use, the latest of its entry's `values` that is not null, or else `initial`."""
    return values.fill_null(pl.when("is_first").then(initial)).forward_fill()


def _shift(values: pl.Expr, initial: pl.Expr) -> pl.Expr:
    """Return, for each use, the value at the previous use of its entry, or else `initial`."""
    return pl.when("is_first").then(initial).otherwise(values.shift(fill_value=0))
