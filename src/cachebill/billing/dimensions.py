"""The dimensions that `--by` groups on and `--where` filters on, as expressions over the `calls` table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, tzinfo
from functools import cache
from operator import attrgetter

import polars as pl

from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import CallTable, DataType
from cachebill.core.dimension_names import (
    DIMENSIONS,
    LABEL_DIMENSIONS,
    NO_VALUE,
    PERIOD_FORMATS,
    normalize_dimension_name,
)
from cachebill.core.problems import CachebillError
from cachebill.rates.card import RateCard
from cachebill.rates.names import normalize_to_family

type Conditions = str | Iterable[str] | Mapping[str, str | Iterable[str]]
"""`NAME=VALUE` strings, or a mapping from a name to one value or several."""

_QUARTER_HOUR_SECONDS = 900
"""Every time zone's offset is a multiple of this."""
_MAX_LISTED_NAMES = 20
_NAMES_BY_LOGGED_KEY = {
    key: name
    for name, keys in {
        "team": "team_id team_alias user_api_key_team_alias",
        "key": "key_alias user_api_key_alias api_key_name api_key_id",
        "app": "service service.name app_name application",
        "agent": "gen_ai.agent.name",
        "environment": "env deployment.environment deployment.environment.name",
        "version": "service.version",
    }.items()
    for key in keys.split()
}
"""The readers give these keys one name in every format. A user knows them as the log spells them."""


def resolve_dimension(calls: RatedCalls, name: str, timezone: tzinfo) -> pl.Expr:
    """Return a string expression for a dimension or tag. It is empty where the log has no value."""
    if name in PERIOD_FORMATS:
        return _format_periods(calls, PERIOD_FORMATS[name], timezone)
    if name in ("model", "tier"):
        return calls.map_endpoints(attrgetter(name), pl.String)
    if name == "provider":
        return calls.map_endpoints(
            lambda endpoint: endpoint.provider or _get_vendor(calls.catalog.get_card(endpoint, 0, 0)), pl.String
        )
    if name == "file":
        return pl.col("file").cast(pl.String)
    return _resolve_label(calls, name)


def get_model_family(calls: CallTable) -> pl.Expr:
    """Return each row's model under a name that all its snapshots and hosts share."""
    return calls.map_endpoints(lambda endpoint: normalize_to_family(endpoint.model), pl.String)


def list_tag_names(calls: RatedCalls) -> list[str]:
    """Return the sorted names of all the tags in `calls`."""
    return sorted(
        {name for tags in {labels.tags for labels in calls.labels.shared} for name, _ in tags} | calls.other_tag_names
    )


def list_candidate_values(calls: RatedCalls, conditions: Conditions, timezone: tzinfo) -> dict[str, set[str]]:
    """Return for each name in `conditions` the logged values that may match, and the first few for an error message."""
    candidates = {}
    for name, values in parse_conditions(conditions).items():
        dimension = resolve_dimension(calls, name, timezone)
        logged_values = calls.frame.select(dimension.unique().sort()).to_series().to_list()
        folded_values = {value.casefold() for value in values}
        candidates[name] = {value for value in logged_values if value.casefold() in folded_values}
        candidates[name].update(logged_values[:_MAX_LISTED_NAMES])
    return candidates


def match_conditions(conditions: Conditions, candidates: Sequence[Mapping[str, set[str]]]) -> dict[str, list[str]]:
    """Return the logged values that meet the conditions on each name, given each partition's `candidates`."""
    matches = {}
    for name, values in parse_conditions(conditions).items():
        logged_values = sorted(set[str]().union(*(part[name] for part in candidates)))
        values += [""] * (NO_VALUE in values)
        matches[name] = [match for value in values for match in _match_ignoring_case(value, logged_values)]
        if not matches[name]:
            listed = ", ".join(value or NO_VALUE for value in logged_values[:_MAX_LISTED_NAMES])
            raise CachebillError(f"--where {name}={values[0]} matches no call. The logs have {name} {listed}.")
    return matches


def build_predicate(calls: RatedCalls, matches: Mapping[str, list[str]], timezone: tzinfo) -> pl.Expr:
    """Return whether a row has one of the values in `matches` for every name."""
    return pl.all_horizontal(True, *(resolve_dimension(calls, name, timezone).is_in(matches[name]) for name in matches))


def parse_conditions(conditions: Conditions) -> dict[str, list[str]]:
    """Return the values that `conditions` give for each name. The result is itself a `Conditions`."""
    values_by_name: dict[str, list[str]] = defaultdict(list)
    if isinstance(conditions, Mapping):
        for name, values in conditions.items():
            values_by_name[normalize_dimension_name(name)] += [values] if isinstance(values, str) else values
        return values_by_name
    for condition in [conditions] if isinstance(conditions, str) else conditions:
        name, separator, value = condition.partition("=")
        if not (name.strip() and separator):
            raise CachebillError(f"--where takes NAME=VALUE, such as team=search, but found {condition!r}")
        values_by_name[normalize_dimension_name(name)].append(value.strip())
    return values_by_name


def _match_ignoring_case(text: str, candidates: list[str]) -> list[str]:
    """Return `text` if it is a candidate, and otherwise the candidates that differ from it only in case."""
    return [text] if text in candidates else [other for other in candidates if other.casefold() == text.casefold()]


def map_local_times(
    calls: CallTable, function: Callable[[datetime], object], dtype: DataType, timezone: tzinfo
) -> pl.Expr:
    """Return an expression for `function` of each row's local time, rounded down to a quarter hour. Null if undated."""
    quarter_hour = (pl.col("time") // _QUARTER_HOUR_SECONDS).cast(pl.Int64)
    values = {
        index: function(datetime.fromtimestamp(index * _QUARTER_HOUR_SECONDS, timezone)) if index else None
        for index in calls.frame.select(quarter_hour.unique()).to_series()
    }
    return quarter_hour.replace_strict(values, return_dtype=dtype)


def _format_periods(calls: RatedCalls, time_format: str, timezone: tzinfo) -> pl.Expr:
    format_start = cache(lambda start: start.strftime(time_format))
    truncate_time = (lambda time: time) if "%H" in time_format else datetime.date
    return map_local_times(calls, lambda time: format_start(truncate_time(time)), pl.String, timezone).fill_null("")


def _get_vendor(card: object) -> str:
    return card.provider if isinstance(card, RateCard) else ""


def _resolve_label(calls: RatedCalls, name: str) -> pl.Expr:
    """Return the expression for a label: `tag` is all of a call's tags, and `tag:team`, or just `team`, is one."""
    if name == "tag":
        return calls.map_shared_labels(lambda labels: ", ".join(map("=".join, labels.tags)), pl.String)
    requested_name = name[4:] if name.startswith(("tag:", "tag.", "tag=")) else name
    tag_names = list_tag_names(calls)
    if not _match_ignoring_case(requested_name, tag_names):
        requested_name = _NAMES_BY_LOGGED_KEY.get(requested_name, requested_name)
    tag_name = next(iter(_match_ignoring_case(requested_name, tag_names)), None)
    tag = calls.map_shared_labels(lambda labels: dict(labels.tags).get(tag_name or "", ""), pl.String)
    if name in LABEL_DIMENSIONS or (tag_name is None and requested_name in LABEL_DIMENSIONS):
        label = calls.get_label(requested_name)
        return label if tag_name is None else pl.when(label != "").then(label).otherwise(tag)
    if tag_name is None:
        listed = ", ".join(tag_names[:_MAX_LISTED_NAMES])
        hint = f"The logs' tags are {listed}." if tag_names else "The logs have no tags."
        raise CachebillError(f"--by and --where take {', '.join(DIMENSIONS)} or tag:NAME, but found {name!r}. {hint}")
    return tag
