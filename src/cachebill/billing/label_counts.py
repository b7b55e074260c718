"""The labels of a whole log, in sums that partitions can add up, since a call's owner is chosen among all of them."""

from collections import Counter
from collections.abc import Sequence

import polars as pl
from msgspec import Struct

from cachebill.core.call import Labels
from cachebill.core.calls import CallTable


class LabelCounts(Struct, frozen=True):
    call_counts: Counter[Labels]
    """By the result of `select_owner_labels`."""
    varying_tags: frozenset[str]
    """The tags that have several values, or one and none, within some session."""


def select_owner_labels(labels: Labels) -> Labels:
    """Return the fields of `labels` that can name an owner."""
    return Labels(client=labels.client, version=labels.version, tags=labels.tags, project=labels.project)


def count_labels(calls: CallTable) -> LabelCounts:
    """Return the label counts of `calls`."""
    shared_labels, call_counts = calls.labels.shared, Counter[Labels]()
    for shared_id, call_count in calls.frame.group_by(shared_id=calls.get_shared_labels_id()).len().iter_rows():
        call_counts[select_owner_labels(shared_labels[shared_id])] += call_count
    varying_tags: set[str] = set()
    if len({labels.tags for labels in shared_labels}) > 1:
        session = pl.col("session")
        sessions = calls.labels.frame.filter(session != "", session.is_duplicated()).group_by(session)
        for shared_ids in sessions.agg(pl.col("shared_id").unique().sort())["shared_id"].unique().to_list():
            tag_sets = [set(shared_labels[shared_id].tags) for shared_id in shared_ids]
            varying_tags.update(name for name, _ in set.union(*tag_sets) - set.intersection(*tag_sets))
    return LabelCounts(call_counts, frozenset(varying_tags))


def merge_label_counts(parts: Sequence[LabelCounts]) -> LabelCounts:
    """Return the label counts of tables that share no session."""
    call_counts = sum((label_counts.call_counts for label_counts in parts), Counter[Labels]())
    return LabelCounts(call_counts, frozenset().union(*(label_counts.varying_tags for label_counts in parts)))
