"""The `misses` table: a row for each range of tokens that a call paid too much for."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import polars as pl
from msgspec import Struct
from msgspec.structs import astuple, fields

from cachebill.core.frames import collapse_constants
from cachebill.core.money import to_usd
from cachebill.core.record_ids import replace_surrogates
from cachebill.diagnose.causes import NON_WASTE_CAUSES, Basis, Cause, Pattern
from cachebill.diagnose.divergence import ChangeKind, Divergence
from cachebill.diagnose.text_diff import TextEdit, ValueType

CAUSE_TYPE, BASIS_TYPE = pl.Enum(Cause), pl.Enum(Basis)
IS_WASTE = ~pl.col("cause").is_in(NON_WASTE_CAUSES)
WIDE_TURN = "one turn added so many blocks, such as parallel tool calls, that the last entry was beyond the lookback"

_MAX_OTHER_EDITS = 2


class Miss(Struct, frozen=True, gc=False):
    """One row of the table. A call has several rows, in render order, when its prompt has several divergences."""

    call_index: int
    cause: Cause
    basis: Basis = Basis.SIMULATED
    start_token: int = 0
    token_count: int = 0
    """0 for a cause that another cause masks, which would cost tokens once that one is fixed."""
    compared_call_index: int | None = None
    description: str = ""
    """What was observed, as a clause that contains no prompt text."""
    json_path: str = ""
    group_key: str = ""
    """Separates misses that have the same cause and need different fixes."""
    pattern: Pattern | None = None
    """Where it is set, it is also the `group_key`."""
    fix_first: tuple[Cause, ...] | None = None
    """The causes earlier in the same prompt."""
    is_extrapolated: bool = False
    """Whether the cause was copied from another call, which has a request body and similar usage."""
    is_beyond_lookback: bool = False
    """For `breakpoint-misplaced`: whether an entry existed that the cache lookup could not reach."""
    is_continuation: bool = False
    """Whether the prompt diff shows that the call continues the compared call's conversation."""
    divergence_token: int | None = None
    """Where the prompt diff found the divergence. None if the miss does not come from one."""
    change_kind: ChangeKind | None = None
    character_index: int | None = None
    value_type: ValueType | None = None
    other_changes: str = ""
    old_text: str = ""
    new_text: str = ""
    """With `old_text`, an excerpt of the prompt. Empty unless the user asked for prompt text."""
    idle_seconds: float = 0.0
    """Since the compared call."""
    ttl_seconds: float | None = None
    """Of the compared call's cache entry."""
    cost: int | None = 0
    """In the units of `core.money`. None if the call's rates are unknown."""
    max_cost: int | None = None
    """The upper bound of the cost, where usage cannot show what the call shares. `cost` is then the lower bound."""


MISS_SCHEMA = pl.Schema(
    {
        "call_index": pl.UInt32(),
        "cause": CAUSE_TYPE,
        "basis": BASIS_TYPE,
        "start_token": pl.Int64(),
        "token_count": pl.Int64(),
        "compared_call_index": pl.UInt32(),
        "description": pl.String(),
        "json_path": pl.String(),
        "group_key": pl.String(),
        "pattern": pl.Enum(Pattern),
        "fix_first": pl.List(CAUSE_TYPE),
        "is_extrapolated": pl.Boolean(),
        "is_beyond_lookback": pl.Boolean(),
        "is_continuation": pl.Boolean(),
        "divergence_token": pl.Int64(),
        "change_kind": pl.Enum(ChangeKind),
        "character_index": pl.Int64(),
        "value_type": pl.Enum(ValueType),
        "other_changes": pl.String(),
        "old_text": pl.String(),
        "new_text": pl.String(),
        "idle_seconds": pl.Float64(),
        "ttl_seconds": pl.Float64(),
        "cost": pl.Int128(),
        "max_cost": pl.Int128(),
    }
)
NO_MISSES = MISS_SCHEMA.to_frame()


def compute_waste(misses: pl.DataFrame) -> Decimal:
    """Return the cost in USD of the rows of `misses` that are waste and have a price."""
    return to_usd(misses.select(pl.col("cost").filter(IS_WASTE).sum()).item())


def build_divergence_miss(call_index: int, divergence: Divergence, keep_text: bool, **other_fields: Any) -> Miss:
    """Return a miss with the cause, location and edits of `divergence`."""
    edit = divergence.edits[0] if divergence.edits else None
    return Miss(
        call_index,
        divergence.cause,
        description=divergence.description,
        json_path=divergence.json_path,
        pattern=divergence.pattern,
        change_kind=divergence.change_kind,
        character_index=edit.character_index if edit else None,
        value_type=edit.value_type if edit and edit.is_exact else None,
        other_changes="; ".join(map(_describe_edit, divergence.edits[1 : 1 + _MAX_OTHER_EDITS])),
        old_text=edit.old_text if edit and keep_text else "",
        new_text=edit.new_text if edit and keep_text else "",
        **other_fields,
    )


def describe_character_index(character_index: int, is_exact: bool) -> str:
    return f"{'at' if is_exact else 'near'} character {character_index:,}"


def build_miss_table(misses: Iterable[Miss]) -> pl.DataFrame:
    rows = [[_to_cell(value) for value in astuple(miss)] for miss in misses]
    return pl.DataFrame(rows, schema=MISS_SCHEMA, orient="row") if rows else NO_MISSES


def select_misses(calls: pl.DataFrame, **columns: object) -> pl.DataFrame:
    """Return a miss for each row of `calls`, which has `call_index` and `basis`.

    `columns` are expressions or constants by field of `Miss`. The other fields take their defaults.
    """
    if calls.is_empty():
        return NO_MISSES
    values = {"call_index": pl.col("call_index"), "basis": pl.col("basis")} | columns
    typed_columns = _DEFAULT_COLUMNS | {name: _to_column(name, value) for name, value in values.items()}
    return collapse_constants(calls.lazy().with_columns(typed_columns.values()).select(MISS_SCHEMA.names()).collect())


def _to_column(name: str, value: object) -> pl.Expr:
    return (value if isinstance(value, pl.Expr) else pl.lit(value)).cast(MISS_SCHEMA[name]).alias(name)


_DEFAULT_COLUMNS = {field.name: _to_column(field.name, field.default) for field in fields(Miss) if not field.required}


def _describe_edit(edit: TextEdit) -> str:
    return f"{edit.value_type.noun_phrase} {describe_character_index(edit.character_index, edit.is_exact)}"


def _to_cell(value: object) -> object:
    if isinstance(value, tuple):
        return list(map(str, value))
    return replace_surrogates(value) if isinstance(value, str) else value
