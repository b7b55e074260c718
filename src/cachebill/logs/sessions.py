"""What an agent's log states about whole sessions, which can be applied only after every file has been read."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import batched, groupby
from math import inf
from operator import add, attrgetter

from msgspec import Struct, field
from msgspec.structs import astuple, replace
lazy import polars as pl

from cachebill.core.call import Call, compute_digest
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.formatting import format_count
from cachebill.core.problems import Gap
from cachebill.core.usage import Usage
from cachebill.rates.names import normalize_to_family
lazy from cachebill.core.calls import PROMPT_TOKENS, CallTable, compact_calls, concat_calls, encode_calls
lazy from cachebill.core.record_ids import replace_surrogates

type _UsageByModel = dict[str, Usage]


class SessionTotal(Struct, frozen=True):
    """A session's running total, as a summed call for each model. Only what the logged calls lack is billed."""

    calls: tuple[Call, ...]
    new_output_tokens: int = 0
    """A lower bound on the output since the previous total. A smaller increase shows that the counter was reset."""


class SessionCheck(Struct, frozen=True):
    """A token count that the logged calls of a session must reach, or else the total is incomplete."""

    session: str
    token_count: int
    start_time: float
    """When the counter started. Sessions with the same `start_time` share one counter, as a fork and its parent do."""
    end_time: float
    file: str


class SessionFacts(Struct):
    totals: list[SessionTotal] = []
    checks: list[SessionCheck] = []
    request_aliases: array[int] = field(default_factory=lambda: array("Q"))
    """Alternating digests of a request id and of its response id. Claude Code's telemetry has only the first."""
    fork_calls: list[tuple[str, int, int]] = []
    """For each call in a fork: the parent thread, the id that the call would have there, and its own id."""
    sub_agents: list[tuple[str, float, str]] = []
    """For each sub-agent that made calls, as its parent logs it: its thread, when it ended, and the parent's file."""

    def merge_facts(self, other: SessionFacts) -> None:
        self.totals += other.totals
        self.checks += other.checks
        self.request_aliases += other.request_aliases
        self.fork_calls += other.fork_calls
        self.sub_agents += other.sub_agents

    def iter_links(self, calls: CallTable, formats: Collection[str]) -> Iterator[tuple[int, int]]:
        """Yield pairs of ids that denote one call, as `ParseContext.links` has them."""
        if "otel" in formats:
            yield from ((request_id, call_id) for request_id, call_id in batched(self.request_aliases, 2, strict=True))
        if self.fork_calls:
            # Forks of a parent whose log is absent share its history, of which the first copy is kept.
            threads = {labels.thread or labels.session for labels in calls.labels}
            first_copies: dict[int, int] = {}
            for parent, inherited_id, call_id in self.fork_calls:
                if parent not in threads and first_copies.setdefault(inherited_id, call_id) != call_id:
                    yield call_id, first_copies[inherited_id]

    def find_gaps(self, calls: CallTable, start_time: float, end_time: float) -> dict[Gap, tuple[str, int]]:
        """Return the gaps for calls in the period that the sessions refer to and `calls` lacks."""
        return self._find_shortfalls(calls, start_time, end_time) or self._find_absent_sub_agents(
            calls, start_time, end_time
        )

    def _find_absent_sub_agents(
        self, calls: CallTable, start_time: float, end_time: float
    ) -> dict[Gap, tuple[str, int]]:
        files = {thread: file for thread, time, file in self.sub_agents if start_time <= time < end_time}
        if not files or not (absent := files.keys() - {labels.thread for labels in calls.labels.shared}):
            return {}
        subject = f"the calls of {format_count(len(absent), 'sub-agent')} whose log is absent"
        remedy = "Include the session's `subagents` directory, or any agent-*.jsonl beside its transcript."
        return {Gap(subject, remedy): (min(map(files.__getitem__, absent)), 0)}

    def _find_shortfalls(self, calls: CallTable, start_time: float, end_time: float) -> dict[Gap, tuple[str, int]]:
        """Return a gap if a session that overlaps the period has fewer tokens in `calls` than its agent counted."""
        if not self.checks:
            return {}
        logged_counts = _count_tokens_by_session(calls)
        counters: defaultdict[object, list[SessionCheck]] = defaultdict(list)
        for check in self.checks:
            counters[check.start_time or check.session].append(check)
        shortfalls = []
        for checks in counters.values():
            last = max(checks, key=attrgetter("token_count"))
            sessions = {check.session for check in checks}
            shortfall = last.token_count - sum(logged_counts[replace_surrogates(session)] for session in sessions)
            if shortfall > 0 and last.start_time < end_time and start_time <= (last.end_time or inf):
                shortfalls.append((shortfall, last.file))
        if not shortfalls:
            return {}
        missing_count = sum(shortfall for shortfall, _ in shortfalls)
        subject = (
            f"{format_count(missing_count, 'token')} in the agent's "
            f"own total for {format_count(len(shortfalls), 'session')}"
        )
        remedy = "No call in the input has them. Name the agent's whole log directory, if part of it was left out."
        return {Gap(subject, remedy): (max(shortfalls)[1], 0)}

    def add_remainders(self, calls: CallTable) -> CallTable:
        """Return `calls` plus a summed call for the part of each session total that its calls do not account for."""
        if not self.totals:
            return calls
        # An export may hold an earlier remainder of the same total, from when fewer of the calls were in the logs.
        remainder_ids = {_identify_remainder(call) for total in self.totals for call in total.calls}
        is_remainder = pl.col("response_id").is_in(pl.Series(list(remainder_ids), dtype=pl.UInt64).implode())
        calls = compact_calls(calls, calls.frame.filter(~is_remainder))
        logged = _sum_usage_by_session(calls, set(map(_get_session, self.totals)))
        totals = sorted(self.totals, key=lambda total: (_get_session(total), total.calls[0].time, _count_output(total)))
        remainders = (
            call
            for session, session_totals in groupby(totals, _get_session)
            for call in _iter_remainders(session_totals, logged[session])
        )
        return concat_calls([calls, encode_calls(CallBuffer(remainders))]).with_columns(call_index=pl.row_index())


def _identify_remainder(total_call: Call) -> int:
    return compute_digest(f"{total_call.response_id}/{total_call.endpoint.model}")


def _count_tokens_by_session(calls: CallTable) -> defaultdict[str, int]:
    """Return the input and output tokens of each session. An exported call counts only if no other row has its id."""
    is_exported = calls.map_details(lambda detail: bool(detail.origin), pl.Boolean).fill_null(False)
    rows = calls.frame.select(
        calls.get_label("session"), "response_id", tokens=PROMPT_TOKENS + pl.col("output"), is_exported=is_exported
    )
    logged = rows.filter(is_exported=False)
    exported = rows.filter("is_exported").unique(["session", "response_id"], keep="last")
    rows = pl.concat([logged, exported.join(logged, "response_id", "anti")])
    return defaultdict(int, rows.group_by("session").agg(pl.sum("tokens")).iter_rows())


def _get_session(total: SessionTotal) -> str:
    return replace_surrogates(total.calls[0].labels.session)


def _count_output(total: SessionTotal) -> int:
    return sum(call.usage.output for call in total.calls)


def _sum_usage_by_session(calls: CallTable, sessions: set[str]) -> defaultdict[str, _UsageByModel]:
    """Return the usage of `sessions`, in which rows with one id count once."""
    rows = calls.frame.filter(calls.get_label("session").is_in(list(sessions))).sort("output", maintain_order=True)
    is_last = pl.struct(calls.get_label("session"), "response_id").is_last_distinct() | (pl.col("response_id") == 0)
    sums: defaultdict[str, _UsageByModel] = defaultdict(dict)
    for call in calls.decode_rows(rows.filter(is_last)):
        _add_usage(sums[call.labels.session], normalize_to_family(call.endpoint.model), call.usage)
        for part in call.detail.sub_requests if call.detail else ():
            _add_usage(sums[call.labels.session], normalize_to_family(part.endpoint.model), part.usage)
    return sums


def _iter_remainders(totals: Iterable[SessionTotal], unmatched: _UsageByModel) -> Iterator[Call]:
    """Yield what each of a session's `totals` adds to the previous one, less the logged usage in `unmatched`."""
    previous: _UsageByModel = {}
    seen_ids: set[int] = set()
    for total in totals:
        if total.calls[0].response_id in seen_ids:
            continue
        seen_ids.add(total.calls[0].response_id)
        if _count_output(total) - sum(usage.output for usage in previous.values()) < total.new_output_tokens:
            previous = {}
        models = [normalize_to_family(call.endpoint.model) for call in total.calls]
        for model, call in zip(models, total.calls, strict=True):
            if not call.has_usage:
                yield call
                continue
            usage = _subtract_usage(call.usage, previous.get(call.endpoint.model, Usage()))
            previous[call.endpoint.model] = call.usage
            # A total may name a model by an alias, so it also covers calls to models that it does not list.
            for logged_model in [model] if model in unmatched else sorted(unmatched.keys() - models):
                logged = unmatched[logged_model]
                usage, unmatched[logged_model] = _subtract_usage(usage, logged), _subtract_usage(logged, usage)
            if usage != Usage():
                detail = call.detail if usage == call.usage else None
                yield replace(call, usage=usage, detail=detail, response_id=_identify_remainder(call))


def _add_usage(sums: _UsageByModel, model: str, usage: Usage) -> None:
    sums[model] = Usage(*map(add, astuple(sums[model]), astuple(usage))) if model in sums else usage


def _subtract_usage(total: Usage, part: Usage) -> Usage:
    """Return the excess of `total` over `part`. Writes are compared as a whole, since a total may not state TTLs."""
    write = max(0, total.write - part.write)
    write_long = min(write, max(0, total.write_long - part.write_long))
    uncached, read, output = total.uncached - part.uncached, total.read - part.read, total.output - part.output
    return Usage(max(0, uncached), max(0, read), write - write_long, write_long, max(0, output))
