"""The requests of calls in a radix tree, and their points, as tables."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from weakref import WeakKeyDictionary

import polars as pl

from cachebill.core.calls import DataType, from_array
from cachebill.rates.cache_models import CacheModel, get_cache_model
from cachebill.replay.cache_requests import LOOKBACK_TURNS
from cachebill.replay.policies import MAX_TRIM_RATIO, Anchor
from cachebill.replay.predictions import Replay
from cachebill.replay.radix_tree import MAX_FIRST_BRANCHES, MAX_NEAREST_BRANCHES, RadixTree, find_roots
from cachebill.replay.scope_state import InferredTree

BATCH_ROW_COUNT = 100_000
"""Requests are expanded to points this many at a time, which bounds the memory of a replay."""
_NO_LIMIT = 2**31 - 1
_CACHEABLE_COLUMNS = "first", "last", "long", "shared_tokens"


class _TreeColumns:
    """The arrays of a `RadixTree` as columns, which every policy shares."""

    def __init__(self, tree: RadixTree) -> None:
        self.parents = from_array(tree.parents, pl.UInt32)
        self.token_offsets = from_array(tree.token_offsets, pl.Int32)
        self.is_branch = tree.branch_flags
        self.is_lookup_only = self.entries.is_in(pl.Series(list(tree.lookup_only_entries), dtype=pl.UInt32).implode())
        self.branches_above = find_roots(self.entries.zip_with(self.is_branch, self.parents)).gather(self.parents)
        """By entry, the nearest branch above it, or 0."""
        self._arrays = {
            "leaf": (tree.leaf_entries, pl.UInt32),
            "branch": (tree.branch_entries, pl.UInt32),
            "prompt_tokens": (tree.prompt_tokens, pl.Int32),
            "last": (tree.last_breakpoint_tokens, pl.Int32),
            "long": (tree.long_breakpoint_tokens, pl.Int32),
            "extra_tokens": (tree.extra_shared_tokens, pl.Int32),
        }
        inferred = tree if isinstance(tree, InferredTree) else InferredTree(0)
        self.burst_durations = _build_sparse_table(inferred.burst_durations, pl.Float64)
        self.preexisting_tokens = _build_sparse_table(inferred.preexisting_tokens, pl.Int64)

    def select_calls(self, call_indexes: pl.Series) -> pl.DataFrame:
        """Return the rows of `call_indexes`, which are ascending. Only their range is copied from the arrays."""
        start, stop = int(call_indexes[0]), int(call_indexes[-1]) + 1
        columns = {name: from_array(values[start:stop], dtype) for name, (values, dtype) in self._arrays.items()}
        return pl.DataFrame(columns)[call_indexes - start]

    @cached_property
    def leaves(self) -> pl.DataFrame:
        """By call, `leaf` and `prompt_tokens`."""
        return pl.DataFrame({name: from_array(*self._arrays[name]) for name in ("leaf", "prompt_tokens")})

    @property
    def entries(self) -> pl.Series:
        return pl.int_range(len(self.parents), dtype=pl.UInt32, eager=True)

    @cached_property
    def first_branches(self) -> pl.Series:
        """By branch, the deepest of the `MAX_FIRST_BRANCHES` nearest to the root that are at or above it."""
        above = self.entries
        for _ in range(MAX_FIRST_BRANCHES):
            above = self.branches_above.gather(above)
        return find_roots(self.entries.zip_with(above == 0, self.branches_above))


_COLUMNS_BY_TREE = WeakKeyDictionary[RadixTree, _TreeColumns]()


class RequestBuilder:
    """Builds the requests that the calls `call_indexes` of `tree` send in the scenario of `replay`."""

    def __init__(self, tree: RadixTree, replay: Replay, call_indexes: pl.Series) -> None:
        if tree not in _COLUMNS_BY_TREE:
            _COLUMNS_BY_TREE[tree] = _TreeColumns(tree)
        self.replay, self.entry_count = replay, len(tree.parents)
        self._tree, self._columns, self._call_indexes = tree, _COLUMNS_BY_TREE[tree], call_indexes
        all_rules, period_ids = replay.rated_calls.cache_rules, replay.rated_calls.frame["rate_period_id"]
        self._models = {
            period_id: get_cache_model(all_rules[period_id]) for period_id in period_ids.gather(call_indexes).unique()
        }
        self._token_ratios = pl.Series("token_ratio", replay.token_ratios, pl.Float64)

    def has_rule(self, get_value: Callable[[CacheModel], object]) -> bool:
        """Return whether `get_value` is true for the cache of any request."""
        return any(map(get_value, self._models.values()))

    def get_rule(self, get_value: Callable[[CacheModel], float]) -> pl.Expr:
        """Return an expression for `get_value` of the cache of each row, which has `rate_period_id`."""
        values = {period_id: get_value(model) for period_id, model in self._models.items()}
        if len(distinct := set(values.values())) == 1:
            return pl.lit(distinct.pop())
        column = pl.Series(list(map(values.get, range(max(values) + 1))), strict=False)
        return pl.lit(column).gather(pl.col("rate_period_id"))

    def iter_requests(self) -> Iterator[pl.DataFrame]:
        """Yield the requests of the calls, in batches of `BATCH_ROW_COUNT`."""
        for start in range(0, len(self._call_indexes), BATCH_ROW_COUNT):
            yield self._build_requests(self._call_indexes.slice(start, BATCH_ROW_COUNT))

    def _build_requests(self, call_indexes: pl.Series) -> pl.DataFrame:
        """Return a row for each call, with the fields of `CacheRequest`. `first`, `last` and `long` are breakpoints.

        The points are given by `leaf`, `branch`, `branch_tokens` and `has_lookback`. They are cut at `max_point_tokens`
        before they are resized, and at `max_ping_tokens` after.
        """
        columns, last, end = self._columns, pl.col("last"), pl.col("end_tokens")
        is_best_effort = self.get_rule(lambda model: model.is_best_effort)
        rows = columns.select_calls(call_indexes).hstack(self._select_call_columns(call_indexes))
        rows = rows.with_columns(
            end_tokens=pl.min_horizontal(columns.token_offsets.gather(rows["leaf"]), "prompt_tokens"),
            branch_tokens=pl.when(is_best_effort).then("extra_tokens").otherwise(0)
            + columns.token_offsets.gather(rows["branch"]),
        ).with_columns(last=pl.when(is_best_effort).then(end).otherwise(last), shared_tokens="branch_tokens")
        rows = self._adapt_ttls(rows.with_columns(**self._resolve_breakpoints()))
        rows = rows.with_columns(max_point_tokens=pl.when(last < end).then(last).otherwise(_NO_LIMIT)).with_columns(
            pl.min_horizontal("min_read_tokens", "max_point_tokens"),
            pl.col(_CACHEABLE_COLUMNS).cast(pl.Int32),
            max_ping_tokens=pl.lit(_NO_LIMIT, pl.Int32),
            is_ping=False,
        )
        if self.replay.token_ratios:
            rows = rows.with_columns(_scale_tokens(pl.col(*_CACHEABLE_COLUMNS, "prompt_tokens", "min_read_tokens")))
        if max_tokens := self.replay.policy.trim_to_tokens:
            is_trimmed = pl.col("prompt_tokens").is_between(max_tokens, MAX_TRIM_RATIO * max_tokens, "right") & (
                (pl.col("shared_tokens") <= max_tokens) | pl.col("predecessor_index").is_null()
            )
            sizes = pl.col("prompt_tokens", "last", "long", "min_read_tokens")
            rows = rows.with_columns(pl.when(is_trimmed).then(sizes.clip(upper_bound=max_tokens)).otherwise(sizes))
        if self.has_rule(lambda model: model.rules.max_cached_tokens):
            rows = rows.with_columns(self._limit_tokens(pl.col(_CACHEABLE_COLUMNS)))
        return rows.drop("extra_tokens", "end_tokens", "predecessor_index")

    def build_points(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Return the points of `requests`: `row`, `entry`, `tokens`, `is_write`, and `rank`, lowest for the longest."""
        levels = (level.with_columns(rank=pl.lit(rank, pl.UInt32)) for rank, level in enumerate(self._walk(requests)))
        points, tokens = pl.concat(levels, rechunk=True), pl.col("tokens")
        if self.has_rule(lambda model: model.is_best_effort or model.rules.max_cached_tokens):
            points = points.hstack(requests[["call_index", "rate_period_id"]][points["row"]])
            points = points.with_columns(pl.col("is_write") | self.get_rule(lambda model: model.is_best_effort))

        def cut_points(points: pl.DataFrame, max_tokens: pl.Series) -> pl.DataFrame:
            return points if (max_tokens == _NO_LIMIT).all() else points.filter(tokens <= max_tokens[points["row"]])

        points = cut_points(points, requests["max_point_tokens"])
        if self.has_rule(lambda model: model.rules.learns_prefixes):
            is_learned = requests["call_index"][points["row"]] > self._first_learners.gather(points["entry"])
            learns = self.get_rule(lambda model: model.rules.learns_prefixes)
            points = points.with_columns(pl.when(~learns | is_learned).then(tokens).otherwise(0))
        if self.replay.token_ratios:
            points = points.with_columns(requests["token_ratio"][points["row"]]).with_columns(_scale_tokens(tokens))
        if self.has_rule(lambda model: model.rules.max_cached_tokens):
            points = points.with_columns(self._limit_tokens(tokens))
        return cut_points(points, requests["max_ping_tokens"])[["row", "entry", "tokens", "is_write", "rank"]]

    def _select_call_columns(self, call_indexes: pl.Series) -> pl.DataFrame:
        """Return the columns of a request that are not in `_TreeColumns`."""
        tree, replay, call_index = self._tree, self.replay, pl.col("call_index")
        names = ["call_index", "time", "predecessor_index", "conversation_id"]
        rows = replay.calls.frame[[*names, "endpoint_id", "read"]][call_indexes]
        duration, min_read = pl.lit(0.0), pl.lit(0)
        if isinstance(tree, InferredTree):
            min_read, shortened_ids = (
                pl.col("read"),
                tree.long_ttl_endpoint_ids if replay.policy.may_shorten_ttl else (),
            )
            if replay.scenario.endpoint or shortened_ids:
                is_unproven = pl.col("endpoint_id").is_in(list(shortened_ids)) | bool(replay.scenario.endpoint)
                preexisting = _look_up_sparse(self._columns.preexisting_tokens, call_index)
                min_read = pl.when(is_unproven).then(preexisting).otherwise(min_read)
            duration = _look_up_sparse(self._columns.burst_durations, call_index)
        return rows.select(
            *names,
            replay.rated_calls.frame["rate_period_id"].gather(call_indexes),
            *([self._token_ratios.gather(call_indexes)] if replay.token_ratios else []),
            duration=duration,
            min_read_tokens=min_read.cast(pl.Int32),
        )

    def _resolve_breakpoints(self) -> dict[str, pl.Expr]:
        """Return the columns `first`, `last` and `long` under the policy's breakpoints or TTL."""
        policy, zero = self.replay.policy, pl.zeros(pl.len(), pl.Int32)
        if policy.breakpoints is None:
            long = pl.col("long") if policy.ttl_index is None else pl.col("last") if policy.ttl_index else zero
            return {"first": pl.col("last"), "long": long}
        first = last = long = zero
        for breakpoint in policy.breakpoints:
            if isinstance(breakpoint.position, int):
                last = pl.col("end_tokens").clip(upper_bound=min(breakpoint.position, _NO_LIMIT))
            elif breakpoint.position == Anchor.LAST:
                last = pl.col("end_tokens")
            first, long = pl.when(first > 0).then(first).otherwise(last), last if breakpoint.ttl_index else long
        return {"first": first, "last": last, "long": long}

    def _adapt_ttls(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` with `has_lookback`, and with `long` as `Policy.keeps_long_ttl` allows."""
        if not (max_growth := self.replay.policy.long_ttl_max_growth):
            return rows.with_columns(has_lookback=False)
        previous = self._columns.leaves.with_columns(self.replay.calls.frame["time"])
        leaf, prompt_tokens, time = previous.select(pl.all().gather(rows["predecessor_index"]))
        end, first, long, idle_seconds = pl.col("end_tokens"), pl.col("first"), pl.col("long"), pl.col("time") - time
        is_long = (end - pl.min_horizontal("shared_tokens", prompt_tokens.fill_null(0)) <= max_growth * end) & (
            idle_seconds.fill_null(0) <= self.get_rule(lambda model: model.long_ttl_seconds)
        )
        is_live = (
            (pl.col("branch") == leaf)
            & (idle_seconds <= self.get_rule(lambda model: model.short_ttl_seconds))
            & self.get_rule(lambda model: not model.rebills_ttl_upgrade)
        )
        prefix_tokens = pl.when(first < pl.col("last")).then(first).otherwise(0)
        return rows.with_columns(
            pl.when(is_long).then(long).otherwise(pl.min_horizontal(long, prefix_tokens)),
            has_lookback=~is_live.fill_null(False),
        )

    def _walk(self, requests: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the points of `requests` from the leaves upward. Each frame has at most one point of a request."""
        columns, entry = self._columns, pl.col("entry")

        def look_up(values: pl.Series) -> pl.Expr:
            return pl.lit(values).gather(entry)

        def select_points(rows: pl.DataFrame, is_write: pl.Expr, tokens: pl.Expr | None = None) -> pl.DataFrame:
            tokens = look_up(columns.token_offsets) if tokens is None else tokens
            return rows.select("row", entry, tokens=tokens, is_write=is_write)

        rows = requests.select("branch", entry="leaf").with_row_index("row")
        while (rows := rows.filter(entry != pl.col("branch"))).height:
            yield select_points(rows, pl.lit(True))
            rows = rows.with_columns(entry=look_up(columns.parents))
        is_written = ~look_up(columns.is_lookup_only)
        rows = requests.select("leaf", "branch_tokens", "has_lookback", entry="branch").with_row_index("row")
        rows = rows.filter(entry > 0)
        yield select_points(rows, is_written | (entry == pl.col("leaf")), pl.col("branch_tokens"))

        rows = rows.select("row", entry, "has_lookback", branch_count=pl.zeros(pl.len(), pl.UInt8))
        level = 0
        while rows.height:
            above = look_up(columns.branches_above)
            if level < LOOKBACK_TURNS:
                above = pl.when("has_lookback").then(look_up(columns.parents)).otherwise(above)
            elif level >= MAX_NEAREST_BRANCHES:
                is_far = pl.col("branch_count") == MAX_NEAREST_BRANCHES
                above = pl.when(is_far).then(pl.lit(columns.first_branches).gather(above)).otherwise(above)
            rows, level = rows.with_columns(entry=above).filter(entry > 0), level + 1
            rows = rows.with_columns(pl.col("branch_count") + look_up(columns.is_branch))
            yield select_points(rows, is_written & look_up(columns.is_branch))

    @cached_property
    def _first_learners(self) -> pl.Series:
        """By entry, the first call that ends or diverges there in a cache that learns prefixes, or null."""
        rows = pl.concat(self.iter_requests()).filter(self.get_rule(lambda model: model.rules.learns_prefixes))
        uses = pl.concat(rows.select("call_index", entry=name) for name in ("leaf", "branch"))
        firsts = uses.group_by("entry").agg(pl.min("call_index"))
        return self._columns.entries.clear(self.entry_count).scatter(firsts["entry"], firsts["call_index"])

    def _limit_tokens(self, tokens: pl.Expr) -> pl.Expr:
        limit = self.get_rule(lambda model: model.rules.max_cached_tokens or _NO_LIMIT)
        return tokens.clip(upper_bound=limit.cast(pl.Int32))


def _build_sparse_table(values: Mapping[int, float], dtype: DataType) -> pl.DataFrame:
    """Return `call_index` and `value` in order, with a last row for any other call."""
    columns = {"call_index": [*values, 2**32 - 1], "value": [*values.values(), 0]}
    return pl.DataFrame(columns, {"call_index": pl.UInt32, "value": dtype}).sort("call_index")


def _look_up_sparse(table: pl.DataFrame, call_index: pl.Expr) -> pl.Expr:
    """Return the value of each call in the result of `_build_sparse_table`, or 0."""
    if table.height == 1:
        return pl.lit(0, table["value"].dtype)
    call_indexes = pl.lit(table["call_index"])
    row = call_indexes.search_sorted(call_index)
    return pl.when(call_indexes.gather(row) == call_index).then(pl.lit(table["value"]).gather(row)).otherwise(0)


def _scale_tokens(tokens: pl.Expr) -> pl.Expr:
    return (tokens * pl.col("token_ratio")).round().cast(pl.Int32)


def find_longest_points(points: pl.DataFrame, is_selected: pl.Series, default_indexes: pl.Series) -> pl.Series:
    """Return, by `row`, the index in `points` of its selected point with the lowest `rank`, or else its default."""
    longest, indexes = default_indexes.clone(), is_selected.arg_true()
    rows, ranks = points["row"].filter(is_selected), points["rank"].filter(is_selected)
    # Each pass stores one of the points of each row, and keeps only the longer ones for the next.
    while len(indexes):
        is_longer = ranks < points["rank"].gather(longest.scatter(rows, indexes).gather(rows))
        indexes, rows, ranks = indexes.filter(is_longer), rows.filter(is_longer), ranks.filter(is_longer)
    return longest
