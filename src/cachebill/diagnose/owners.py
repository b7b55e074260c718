"""The team, app or release that accounts for some calls, chosen from the log's own labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import polars as pl

from cachebill.billing.label_counts import count_labels, select_owner_labels
from cachebill.billing.rating import RatedCalls
from cachebill.core.call import AGENTS, Labels
from cachebill.core.record_ids import replace_surrogates
from cachebill.logs.labels import VERSION_WORDS, names_end_user, split_words

type Owner = dict[str, str]
"""Label values by name, each of which `--where` takes. Empty if no label accounts for the calls."""

_OWNER_WORDS = (
    *("team", "squad", "owner", "department", "dept", "center", "app", "application", "service", "product"),
    *("project", "workspace", "feature", "agent", "workflow", "org", "organization", "tenant", "key"),
)
"""In order of preference."""
_MAX_OWNER_COUNT = 500
_MAX_VALUES_OF_OTHER_TAG = 20
_MAX_OWNER_LABELS = 3
_MIN_WEIGHT_FRACTION = 0.9
_MAX_BASE_FRACTION = 0.8
"""A label that more of the team's calls have than this does not distinguish any of them."""


class Owners:
    """The labels of `calls` that can name an owner. End-user ids never do."""

    def __init__(self, calls: RatedCalls) -> None:
        label_counts = calls.label_counts or count_labels(calls)
        label_sets = {labels: _list_labels(labels) for labels in label_counts.call_counts}
        values: dict[str, set[str]] = defaultdict(set)
        for label_set in label_sets.values():
            for name, value in label_set.items():
                values[name].add(value)
        tag_names = set(map(replace_surrogates, {name for labels in label_sets for name, _ in labels.tags}))
        self.names = _rank_owner_tags(
            {name: values[name] for name in tag_names & values.keys()}, label_counts.varying_tags
        )
        """The tags that name a team or app, the best first."""
        has_several_agents = len(values["client"].intersection(AGENTS)) > 1
        self.split_names = (*self.names[:1], *(["client"] if has_several_agents else []))
        """The labels by which findings are split."""
        release_names = sorted(name for name in values if split_words(name) & VERSION_WORDS)
        self._other_names = (*release_names, *self.names[1:], "project")

        # Any other tag may have a new value on each call, so label sets that differ only in those are merged.
        names = tuple(dict.fromkeys((*self.split_names, *self._other_names)))
        keys = {labels: tuple([label_set.get(name, "") for name in names]) for labels, label_set in label_sets.items()}
        ids = {key: label_set_id for label_set_id, key in enumerate(sorted(set(keys.values())))}
        label_set_id = calls.map_shared_labels(
            lambda labels: ids.get(keys.get(select_owner_labels(labels), ())), pl.UInt32
        )
        self.label_set_ids = calls.frame.select(id=label_set_id).to_series()
        self._label_sets = [{name: value for name, value in zip(names, key, strict=True) if value} for key in ids]
        self._call_counts = Counter[int]()
        for labels, call_count in label_counts.call_counts.items():
            self._call_counts[ids[keys[labels]]] += call_count
        self._common_labels: dict[tuple[tuple[str, str], ...], Owner] = {}

    def get_owner_ids(self, names: tuple[str, ...] | None = None) -> pl.Series:
        """Return for each call an integer for its values of `names`, by default `split_names`."""
        names, ids = self.split_names if names is None else names, dict[tuple[str | None, ...], int]()
        owner_ids = [ids.setdefault(tuple(map(labels.get, names)), len(ids)) for labels in self._label_sets]
        return pl.Series("owner_id", owner_ids, pl.UInt32).gather(self.label_set_ids)

    def count_owners(self, names: tuple[str, ...]) -> int:
        """Return the number of distinct values of `names` in the whole log."""
        return len({tuple(map(labels.get, names)) for labels in self._label_sets})

    def identify_owner(self, frame: pl.DataFrame, weight: str | None = None) -> Owner:
        """Return the labels that account for 90% of the column `weight` of `frame`, which has `call_index`.

        Rows are counted instead if `weight` is None or is nowhere positive.
        """
        is_weighted = weight is not None and (frame[weight] > 0).any()
        row_weight = pl.col(weight or "").cast(pl.Float64).clip(0).sum() if is_weighted else pl.len()
        label_set_ids = self.label_set_ids.gather(frame["call_index"])
        return self.identify_weighted_owner(dict(frame.group_by(label_set_ids).agg(row_weight).iter_rows()))

    def get_split_key(self, label_set_id: int) -> tuple[str | None, ...]:
        """Return the values of `split_names` in a set of labels."""
        return tuple(map(self._label_sets[label_set_id].get, self.split_names))

    def identify_weighted_owner(self, weights: Mapping[int, float]) -> Owner:
        """Return the labels that account for 90% of `weights`, which are by the ids in `label_set_ids`."""
        dominant = self._find_dominant_labels(weights, _MIN_WEIGHT_FRACTION)
        owner = {name: dominant[name] for name in self.split_names if name in dominant}
        common = self._find_common_labels(owner)
        owner |= {
            name: dominant[name] for name in self._other_names if dominant.get(name, "") not in ("", common.get(name))
        }
        return dict(list(owner.items())[:_MAX_OWNER_LABELS])

    def split_by_owner(self, frame: pl.DataFrame, weight: str | None = None) -> list[tuple[Owner, pl.DataFrame]]:
        """Return each owner with its rows of `frame`, the largest sum of `weight` first."""
        groups = frame.group_by(self.get_owner_ids().gather(frame["call_index"]), maintain_order=True)
        parts = [part for _, part in groups]
        parts.sort(key=lambda part: -(part[weight].sum() if weight else part.height))
        return [(self.identify_owner(part, weight), part) for part in parts]

    def _find_common_labels(self, owner: Owner) -> Owner:
        """Return the labels that most of the calls of `owner` have."""
        if (key := tuple(owner.items())) not in self._common_labels:
            call_counts = {
                label_set_id: call_count
                for label_set_id, call_count in self._call_counts.items()
                if owner.items() <= self._label_sets[label_set_id].items()
            }
            self._common_labels[key] = self._find_dominant_labels(call_counts, _MAX_BASE_FRACTION)
        return self._common_labels[key]

    def _find_dominant_labels(self, weights: Mapping[int, float], min_fraction: float) -> Owner:
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for label_set_id, weight in sorted(weights.items()):
            for label in self._label_sets[label_set_id].items():
                totals[label] += weight
        min_weight = min_fraction * sum(weights.values())
        return dict(label for label, weight in totals.items() if weight >= min_weight)


_OWNERS_BY_TABLE = WeakKeyDictionary[RatedCalls, Owners]()


def get_owners(calls: RatedCalls) -> Owners:
    """Return the owners of `calls`, which are computed once for each table."""
    if calls not in _OWNERS_BY_TABLE:
        _OWNERS_BY_TABLE[calls] = Owners(calls)
    return _OWNERS_BY_TABLE[calls]


def format_owner(owner: Owner) -> str:
    """Return text such as `team=search, release=2.0`."""
    return ", ".join(map("=".join, owner.items()))


def _list_labels(labels: Labels) -> Owner:
    pairs = (*labels.tags, ("client", labels.client), ("version", labels.version), ("project", labels.project))
    return {
        replace_surrogates(name): replace_surrogates(value)
        for name, value in pairs
        if value and not names_end_user(name, value)
    }


def _rank_owner_tags(values: Mapping[str, set[str]], varying_tags: frozenset[str]) -> tuple[str, ...]:
    """Return the tags whose names suggest an owner, those with several values first.

    Where none has several, any other tag with a few values, one in each session, is used.
    """

    def get_rank(name: str) -> int | None:
        words = split_words(name)
        return next((rank for rank, word in enumerate(_OWNER_WORDS) if word in words), None)

    candidates = sorted(
        name for name in values if len(values[name]) <= _MAX_OWNER_COUNT and not split_words(name) & VERSION_WORDS
    )
    ranked = sorted((len(values[name]) == 1, rank, name) for name in candidates if (rank := get_rank(name)) is not None)
    names = [name for _, _, name in ranked]
    if names and len(values[names[0]]) > 1:
        return tuple(names)
    other_names = (
        name
        for name in candidates
        if 1 < len(values[name] - {"true", "false"}) <= _MAX_VALUES_OF_OTHER_TAG and name not in varying_tags
    )
    return (*other_names, *names)
