"""The timeline of `explain --session` and `--call`: selected calls in order, each with its misses."""

from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
from msgspec import Struct

from cachebill.api.analysis import Analysis
from cachebill.core.call import compute_digest
from cachebill.core.calls import CallTable
from cachebill.core.money import to_usd
from cachebill.core.problems import CachebillError
from cachebill.core.record_ids import replace_surrogates
from cachebill.diagnose.causes import Cause
from cachebill.diagnose.misses import IS_WASTE
from cachebill.diagnose.observations import WRITE_TOKENS

_MAX_LISTED_SESSIONS = 5


class TimelineEntry(Struct, frozen=True, gc=False):
    """One call. The field names are JSON keys, which `docs/explain.md` describes."""

    file: str
    line: int
    time: datetime | None
    model: str
    gap_seconds: float | None
    uncached: int
    read: int
    write: int
    causes: tuple[Cause, ...]
    usd: Decimal


def select_calls(calls: CallTable, call: str | None, session: str | None) -> pl.Expr:
    """Return the predicate for `call`, a response id, FILE:LINE or line number, and `session`, a prefix of an id."""
    predicate = pl.lit(True)
    if session is not None:
        session_id = _resolve_session(calls, replace_surrogates(session))
        predicate = calls.get_label("session") == session_id
    if call is None:
        return predicate
    file, _, line = call.rpartition(":")
    has_id = pl.col("response_id") == pl.lit(compute_digest(call) or None, pl.UInt64)
    has_location = (pl.col("line").cast(pl.String) == line) & pl.col("file").cast(pl.String).str.ends_with(file)
    for condition in (has_id, has_location):
        if not calls.frame.filter(predicate & condition).is_empty():
            return predicate & condition
    raise CachebillError(f"found no call {call!r}: --call takes a response id, or FILE:LINE as in a finding's examples")


def build_timeline(analysis: Analysis) -> tuple[TimelineEntry, ...]:
    """Return an entry for each selected call, with its predicted usage if none is logged."""
    calls, misses, time = analysis.calls, analysis.misses, pl.col("time")
    previous_time = time.gather("predecessor_index")
    gaps = calls.frame.select(
        "call_index", gap_seconds=pl.when(previous_time > 0).then((time - previous_time).round(3))
    )
    miss_totals = misses.group_by("call_index").agg(
        causes=pl.col("cause").unique(maintain_order=True), cost=pl.col("cost").filter(IS_WASTE).sum()
    )
    rows = analysis.build_current_ledger().rows.with_columns(write=WRITE_TOKENS)
    for table in (gaps, miss_totals):
        rows = rows.join(table, "call_index", "left", maintain_order="left")
    return tuple(
        TimelineEntry(
            file=row["file"],
            line=row["line"],
            time=datetime.fromtimestamp(int(row["time"]), UTC) if row["time"] else None,
            model=calls.endpoints[row["endpoint_id"]].model,
            gap_seconds=row["gap_seconds"],
            uncached=row["uncached"],
            read=row["read"],
            write=row["write"],
            causes=tuple(map(Cause, row["causes"] or ())),
            usd=to_usd(row["cost"] or 0),
        )
        for row in rows.iter_rows(named=True)
    )


def _resolve_session(calls: CallTable, prefix: str) -> str:
    session_ids = calls.labels.get_column("session")
    session_ids = session_ids.filter(session_ids != "")
    matches = session_ids.filter(session_ids.str.starts_with(prefix)).unique()
    if prefix in matches:
        return prefix
    if len(matches) != 1:
        candidates = matches if len(matches) else session_ids.unique()
        examples = ", ".join(candidates.bottom_k(_MAX_LISTED_SESSIONS).sort()) or "none"
        raise CachebillError(
            f"expected one session that starts with {prefix!r}; the logs' sessions include: {examples}"
        )
    return str(matches.item())
