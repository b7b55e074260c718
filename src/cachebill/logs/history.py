"""Exported calls beside the logs that they came from, or beside another export. No call may count twice or be lost."""

import re
from dataclasses import replace

import polars as pl

from cachebill.core.call import Detail, Labels
from cachebill.core.calls import PROMPT_TOKENS, USAGE_COLUMNS, CallTable, compact_calls
from cachebill.core.frames import move_rows
from cachebill.core.problems import Gap
from cachebill.core.record_ids import find_repeated_values
from cachebill.logs.anonymization import remove_end_users
from cachebill.logs.formats.export_schema import DIGEST_PREFIX

EXPORTED_GAP_REMEDY = "The logs were incomplete when they were exported."

_HASHED_LABEL = re.compile(rf"^{DIGEST_PREFIX}\d+$")


def drop_exported_copies(calls: CallTable) -> tuple[CallTable, pl.Series]:
    """Return `calls` without the rows that another source repeats, and the times of those rows.

    Each export is one source, and all the other logs together are one. Equal rows within a source are separate calls,
    so the nth of them matches the nth of another source. Other rows that share an id are left to `deduplicate_calls`.
    """
    source = calls.map_details(lambda detail: detail.origin and detail.origin.file, pl.Categorical)
    if not any(detail.origin for detail in calls.details) or calls.frame.select(source.n_unique()).item() < 2:
        return calls, calls.frame["time"].clear()
    rows = calls.frame.with_columns(
        source=source,
        microseconds=(pl.col("time") * 1e6).round().cast(pl.Int64),
        model=calls.map_endpoints(lambda endpoint: endpoint.model, pl.Categorical),
        owner=_hash_owners(calls),
        is_summed=calls.map_endpoints(lambda endpoint: bool(endpoint.summed), pl.Boolean),
        is_truncated=calls.map_details(lambda detail: detail.is_truncated, pl.Boolean).fill_null(False),
        preference=calls.map_details(_rank_source, pl.UInt8).fill_null(0),
    )
    is_dated, identity = pl.col("time") > 0, ("microseconds", "model", "owner", "uncached", "read")
    is_unfinished = pl.col("is_summed") | pl.col("is_truncated") | ~pl.col("has_usage")
    rules: list[tuple[pl.Expr, pl.Expr, pl.Expr]] = [
        # The same row.
        (
            pl.lit(True),
            pl.struct(*identity, *USAGE_COLUMNS[2:], "response_id", pl.when(~is_dated).then("line")),
            pl.lit(True),
        ),
        # The same line of a file, whose output has grown.
        (
            is_dated & (pl.col("response_id") == 0),
            pl.struct(*identity, PROMPT_TOKENS.alias("prompt"), "file", "line"),
            pl.lit(True),
        ),
        # The same request once it has finished, or the same period of a usage report that was saved again.
        (
            is_dated & (pl.col("request_digest") != 0),
            pl.struct("microseconds", "request_digest", pl.when("is_summed").then("file")),
            is_unfinished,
        ),
    ]
    copies = []
    for is_candidate, key, may_drop in rules:
        matches = _match_sources(rows.filter(is_candidate), key)
        copies.append(matches.filter(~pl.col("is_best"), may_drop).select("call_index", "time"))
        rows = rows.filter(~pl.col("call_index").is_in(matches["call_index"].implode()))
    dropped = pl.concat(copies)
    is_kept = ~calls.frame["call_index"].is_in(dropped["call_index"].implode())
    return compact_calls(calls, move_rows(calls.frame, is_kept.arg_true())), dropped["time"]


def find_exported_gaps(calls: CallTable) -> dict[Gap, tuple[str, int]]:
    """Return the gaps of the logs that the exported ones among `calls` came from."""
    origins = {(detail.origin.file, detail.origin.gaps) for detail in calls.details if detail.origin}
    return {Gap(subject, EXPORTED_GAP_REMEDY): (file, 0) for file, gaps in sorted(origins) for subject in gaps}


def _match_sources(rows: pl.DataFrame, key: pl.Expr) -> pl.DataFrame:
    """Return the `rows` whose `key` another source has too, with `is_best` on the most complete row of each match."""
    is_repeated = find_repeated_values(rows.select(pl.struct(key=key.hash(), source="source").hash()).to_series())
    occurrences = rows.filter(is_repeated).select(pl.int_range(pl.len()).over(key.hash(), "source")).to_series()
    occurrence = pl.zeros(rows.height, pl.Int64, eager=True).scatter(is_repeated.arg_true(), occurrences)
    matches = rows.select(
        *("call_index", "time", "is_summed", "is_truncated", "has_usage", "preference"),
        token_count=PROMPT_TOKENS + pl.col("output"),
        match=pl.struct(key=key.hash(), occurrence=occurrence).hash(),
    )
    return (
        matches.filter(find_repeated_values(matches["match"]))
        .sort(-pl.col("token_count"), "is_truncated", "preference", "call_index")
        .with_columns(is_best=pl.col("match").is_first_distinct())
    )


def _hash_owners(calls: CallTable) -> pl.Expr:
    """Return a hash of each call's labels as an export has them. Hashed ones are ignored, as their keys may differ."""

    def hash_shared_labels(labels: Labels) -> int:
        values = (("", labels.thread), ("", labels.account), *(tag for tag in labels.tags if tag[1]))
        return hash(tuple((name, _HASHED_LABEL.sub("", value)) for name, value in values))

    calls = replace(calls, labels=remove_end_users(calls.labels))
    session = calls.get_label("session").str.replace(_HASHED_LABEL.pattern, "")
    return pl.struct(session=session, shared=calls.map_shared_labels(hash_shared_labels, pl.Int64)).hash()


def _rank_source(detail: Detail) -> int:
    """Return 0 for a log, which may have the prompt, 1 for an export of complete logs, and 2 for any other export."""
    return 1 + bool(detail.origin.gaps) if detail.origin else 0
