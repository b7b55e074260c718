"""The distinct labels of a `calls` table, by column, so that ten million sessions are not ten million records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import polars as pl
from msgspec.structs import astuple, replace

from cachebill.core.call import Labels
from cachebill.core.call_buffer import intern_records
from cachebill.core.frames import detach_rows, get_column, move_rows
from cachebill.core.record_ids import compact_records, number_distinct_values, replace_surrogates

ID_FIELDS = ("session", "user")
"""The fields of `Labels` that may differ on every call."""


@dataclass(frozen=True, eq=False)
class LabelTable(Sequence[Labels]):
    """Labels by `labels_id`. Indexing or iterating builds records, so work on many should use `get_column`."""

    frame: pl.DataFrame
    """`shared_id`, and `ID_FIELDS`."""
    shared: Sequence[Labels]
    """By `shared_id`: the distinct labels with `ID_FIELDS` left empty."""

    def __len__(self) -> int:
        return self.frame.height

    def __getitem__(self, labels_id: Any) -> Any:
        if "_records" in vars(self):
            return self._records[labels_id]
        shared_id, session, user = self.frame.row(labels_id)
        return replace(self.shared[shared_id], session=session, user=user)

    def __iter__(self) -> Iterator[Labels]:
        return iter(self._records)

    def __reduce__(self) -> tuple[Any, ...]:
        return LabelTable, (self.frame, self.shared)

    def get_column(self, name: str) -> pl.Series:
        """Return a text field by `labels_id`."""
        if name in ID_FIELDS:
            return get_column(self.frame, name)
        values = pl.Series(name, [replace_surrogates(getattr(labels, name)) for labels in self.shared], pl.String)
        return values.gather(self.frame["shared_id"])

    def select_labels(self, labels_ids: pl.Series) -> Self:
        """Return a table of only the labels with `labels_ids`, in that order."""
        return type(self)(*compact_records(self.frame[labels_ids], "shared_id", self.shared))

    def deduplicate(self) -> tuple[pl.Series, LabelTable]:
        """Return the new id of each row, and a table with no two equal rows or shared labels. It consumes `frame`."""
        shared_ids, shared = intern_records(self.shared)
        frame = detach_rows(self.frame).with_columns(
            shared_id=pl.lit(pl.Series(shared_ids, dtype=pl.UInt32)).gather("shared_id")
        )
        labels_ids, first_indexes = number_distinct_values(frame.hash_rows())
        return labels_ids, LabelTable(move_rows(frame, first_indexes), shared)

    def get_sort_keys(self) -> list[pl.Expr]:
        """Return expressions that order rows by the value of their labels, since ids depend on the order of files."""
        ranks = {labels: rank for rank, labels in enumerate(sorted(self.shared, key=astuple))}
        shared_ranks = pl.Series("shared_rank", [ranks[labels] for labels in self.shared], pl.UInt32)
        session, shared_id, user = (
            pl.lit(self.frame[name]).gather(pl.col("labels_id")) for name in ("session", "shared_id", "user")
        )
        return [session, pl.lit(shared_ranks).gather(shared_id), user]

    @cached_property
    def _records(self) -> list[Labels]:
        rows = zip(*(column.to_list() for column in self.frame), strict=True)
        return [replace(self.shared[shared_id], session=session, user=user) for shared_id, session, user in rows]


def concat_labels(tables: Sequence[LabelTable]) -> LabelTable:
    """Return the rows of `tables` in order, with any repetitions."""
    frames, shared = [], list[Labels]()
    for table in tables:
        frames.append(table.frame.with_columns(pl.col("shared_id") + len(shared)))
        shared += table.shared
    return LabelTable(pl.concat(frames), shared)
