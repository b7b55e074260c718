"""The most expensive conversations, call by call."""

from decimal import Decimal
from math import ceil

import polars as pl
from msgspec import Struct

from cachebill.api.analysis import Analysis
from cachebill.billing.bill import Bill, Tokens
from cachebill.billing.ledger import Ledger
from cachebill.core.call import Labels
from cachebill.core.calls import PROMPT_TOKENS
from cachebill.diagnose.misses import IS_WASTE, compute_waste
from cachebill.logs.anonymization import remove_end_user

_MAX_CONVERSATIONS = 3
_MAX_TURNS = 200


class Turn(Struct, frozen=True):
    """One call or, in a long conversation, the average of consecutive ones."""

    first: int
    last: int
    """Counted from 1."""
    tokens: Tokens
    causes: tuple[str, ...]


class Conversation(Struct, frozen=True, kw_only=True):
    labels: Labels
    models: tuple[str, ...]
    start_time: float
    bill: Bill
    is_simulated: bool
    """Some of its calls have no logged usage, and take the replay's."""
    waste: Decimal
    call_counts_by_cause: dict[str, int]
    """The largest first."""
    turns: list[Turn]


def find_most_expensive_conversations(analysis: Analysis, ledger: Ledger) -> list[Conversation]:
    """Return the most expensive of the conversations that have more than one call."""
    conversation_id = pl.lit(analysis.calls.frame["conversation_id"]).gather(pl.col("call_index"))
    ranking = (
        ledger.rows.select("call_index", conversation_id=conversation_id, prompt_tokens=PROMPT_TOKENS)
        .join(ledger.get_call_costs(), on="call_index")
        .group_by("conversation_id")
        .agg(pl.len(), pl.col("cost", "prompt_tokens").sum())
        .filter(pl.col("len") > 1)
        .sort("cost", "prompt_tokens", "conversation_id", descending=True)
    )
    return [
        _build_conversation(analysis, ledger.filter(conversation_id == selected_id))
        for selected_id in ranking["conversation_id"].head(_MAX_CONVERSATIONS)
    ]


def _build_conversation(analysis: Analysis, ledger: Ledger) -> Conversation:
    rows, calls = ledger.rows, analysis.calls
    misses = analysis.misses.filter(IS_WASTE).join(rows, on="call_index", how="semi", maintain_order="left")
    causes = misses.select("call_index", "cause").unique(maintain_order=True)
    call_counts = causes.group_by("cause", maintain_order=True).len().sort("len", descending=True, maintain_order=True)
    return Conversation(
        labels=remove_end_user(calls.labels[rows["labels_id"][0]]),
        models=tuple(dict.fromkeys(calls.endpoints[endpoint_id].model for endpoint_id in rows["endpoint_id"])),
        start_time=rows["time"][0],
        bill=ledger.compute_bill(),
        is_simulated=not rows["is_logged"].all(),
        waste=compute_waste(misses),
        call_counts_by_cause=dict(call_counts.iter_rows()),
        turns=_build_turns(rows, causes),
    )


def _build_turns(rows: pl.DataFrame, causes: pl.DataFrame) -> list[Turn]:
    calls_per_turn = ceil(rows.height / _MAX_TURNS)
    counts = pl.col("uncached"), pl.col("read"), pl.col("write_short") + pl.col("write_long"), pl.col("output")
    turns = (
        rows.with_row_index("first", offset=1)
        .join(causes.group_by("call_index").agg("cause"), on="call_index", how="left", maintain_order="left")
        .group_by(turn=(pl.col("first") - 1) // calls_per_turn, maintain_order=True)
        .agg(
            pl.col("first").min(),
            pl.col("first").max().alias("last"),
            pl.col("cause").explode().drop_nulls().unique(maintain_order=True),
            *(count.mean().round().cast(pl.Int64) for count in counts),
        )
    )
    return [Turn(first, last, Tokens(*tokens), tuple(names)) for _, first, last, names, *tokens in turns.iter_rows()]
