"""Workloads: the calls that share a model, an API and a static prefix, and therefore one policy."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import count

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from cachebill.core.call import AGENTS, Endpoint, Labels
from cachebill.core.calls import look_up
from cachebill.core.prompt import Prompt
from cachebill.optimizer.plan import StoredWorkload, WorkloadId
from cachebill.optimizer.prefix_ids import (
    AGENT_PREFIX_IDS,
    PrefixIds,
    format_size_id,
    get_agent_prefix_id,
    hash_static_prefix,
    match_prefix_id,
)
from cachebill.rates.cache_models import CacheModel, get_cache_model
from cachebill.rates.card import RateCard
from cachebill.rates.rules import CacheRules
from cachebill.replay.linking import Evidence, LinkedCalls
from cachebill.replay.policies import Anchor

MIN_WORKLOAD_CALLS = 4
MAX_WORKLOADS_PER_MODEL = 12

_CallGroups = dict[PrefixIds, pl.Series]
"""Call indexes, grouped by the prefix ids that each call matches."""


class Workload(Struct, frozen=True):
    """What the calls of a workload have in common. The rules and rates are those of its latest call."""

    id: WorkloadId
    endpoint: Endpoint
    client: str
    rules: CacheRules
    rate_card: RateCard | None
    """None for a model with no price, which can follow a plan but cannot be searched."""
    framework: str = ""
    logged_positions: tuple[str, ...] | None = None
    """The breakpoints as sent, as anchors where they fit and otherwise as JSON paths. None with no request body."""
    static_prefix_path: str = ""
    """The JSON path of the last block of the tools and the system prompt."""
    is_chained: bool = False
    """The provider stores the history, which a request names in `previous_response_id` or `conversation`."""

    @property
    def cache_model(self) -> CacheModel:
        return get_cache_model(self.rules)


def detect_workloads(calls: LinkedCalls, endpoint: Endpoint | None) -> list[tuple[Workload, pl.Series]]:
    """Return each workload in `calls` with its call indexes. With `endpoint`, as if all calls were sent there."""
    workloads = []
    for model_id, groups in _group_calls(calls, endpoint).items():
        calls_by_prefix = _assign_calls(groups, _select_prefix_ids(groups))
        for prefix_id, call_indexes in calls_by_prefix.items():
            is_distinguishing = len(calls_by_prefix) > 1 or prefix_id in AGENT_PREFIX_IDS
            workload_id = replace(model_id, prefix_id=prefix_id) if is_distinguishing else model_id
            workloads.append((_build_workload(workload_id, calls, call_indexes, endpoint), call_indexes))
    return workloads


def match_workloads(
    calls: LinkedCalls, endpoint: Endpoint | None, planned: Sequence[StoredWorkload]
) -> list[tuple[StoredWorkload, Workload, pl.Series]]:
    """Return each of the `planned` workloads that matches some calls, with its description and its call indexes."""
    matches, entries_by_model = [], defaultdict(list)
    for stored in planned:
        entries_by_model[replace(stored.id, prefix_id="")].append(stored)
    for model_id, groups in _group_calls(calls, endpoint).items():
        by_prefix = {stored.head: stored for stored in _select_planned(entries_by_model, model_id)}
        for prefix_id, call_indexes in _assign_calls(groups, by_prefix).items():
            if entry := by_prefix.get(prefix_id):
                matches.append((entry, _build_workload(entry.id, calls, call_indexes, endpoint), call_indexes))
    return matches


def _select_planned(
    entries_by_model: Mapping[WorkloadId, list[StoredWorkload]], model_id: WorkloadId
) -> list[StoredWorkload]:
    """Return the most specific entries for `model_id`. An entry with no provider or no API matches any."""
    for provider, api in ((model_id.provider, model_id.api), ("", model_id.api), (model_id.provider, ""), ("", "")):
        if entries := entries_by_model.get(WorkloadId(model_id.model, provider, api)):
            return entries
    return []


def _build_workload(
    workload_id: WorkloadId, calls: LinkedCalls, call_indexes: pl.Series, endpoint: Endpoint | None
) -> Workload:
    latest = calls.get_call(call_indexes[-1])
    endpoint = endpoint or latest.endpoint
    card = calls.catalog.get_card(endpoint, latest.time, 0)
    rules = calls.catalog.get_cache_rules(endpoint, latest.time)
    rate_card = card if isinstance(card, RateCard) else None
    workload = Workload(workload_id, endpoint, latest.labels.client, rules, rate_card, latest.labels.framework)
    if calls.evidence_column[call_indexes[-1]] != Evidence.BODY:
        return workload
    prompt, resolver = calls.get_prompt(call_indexes[-1]), calls.get_resolver()
    prefix_node = resolver.find_node(prompt, Anchor.STATIC_PREFIX)
    last_node = workload.cache_model.find_breakpoint_node(calls.tree, prompt.leaf)
    anchors = {prefix_node: Anchor.STATIC_PREFIX, last_node: Anchor.LAST}
    nodes = dict.fromkeys(
        [breakpoint.node for breakpoint in prompt.breakpoints] + [last_node] * prompt.has_automatic_breakpoint
    )
    return replace(
        workload,
        logged_positions=tuple(anchors.get(node) or calls.tree.get_json_path(prompt, node) for node in nodes),
        static_prefix_path=calls.tree.get_json_path(prompt, prefix_node) if prefix_node else "",
        is_chained=bool(prompt.previous_response_id) or "previous_response_id" in calls.tree.get_json_paths(prompt),
    )


def _group_calls(calls: LinkedCalls, endpoint: Endpoint | None) -> dict[WorkloadId, _CallGroups]:
    """Return the calls that can be replayed, grouped by model, provider and API, and then by their prefix ids."""
    model_ids = [
        WorkloadId(target.model, target.provider, target.api)
        for target in (endpoint or logged for logged in calls.endpoints)
    ]
    sorted_ids = sorted(set(model_ids))
    model_numbers = dict(zip(sorted_ids, count()))
    prefix_numbers, all_prefix_ids = _number_prefix_ids(calls)
    model_number = look_up(map(model_numbers.get, model_ids), pl.Int64, pl.col("endpoint_id"))
    rows = calls.frame.select("call_index", "evidence", key=model_number * 2**32 + prefix_numbers)
    lists = rows.filter(pl.col("evidence") != Evidence.OPAQUE).group_by("key").agg("call_index").sort("key")
    groups: dict[WorkloadId, _CallGroups] = defaultdict(dict)
    for key, call_indexes in zip(lists["key"], lists["call_index"], strict=True):
        model_index, number = divmod(key, 2**32)
        is_size = number >= len(all_prefix_ids)
        prefix_ids = frozenset([format_size_id(number - len(all_prefix_ids))]) if is_size else all_prefix_ids[number]
        groups[sorted_ids[model_index]][prefix_ids] = call_indexes.alias("call_index")
    return groups


def _number_prefix_ids(calls: LinkedCalls) -> tuple[pl.Expr, list[PrefixIds]]:
    """Return a number for the prefix ids that each call matches, and those ids by number.

    A number past the end of the list stands for the size id of a static prefix, by that many tokens.
    """
    tree, resolver = calls.tree, calls.get_resolver()
    numbers: dict[PrefixIds, int] = defaultdict(count().__next__)
    is_recording, no_ids = not any(block.text for block in tree.blocks.values()), numbers[frozenset()]
    number_node = cache(lambda node: numbers[hash_static_prefix(tree, node, is_keyed=is_recording)])

    def number_agent(labels: Labels) -> int | None:
        return numbers[frozenset([get_agent_prefix_id(labels)])] if labels.client in AGENTS else None

    def number_body(prompt: Prompt) -> int | None:
        return (
            None
            if prompt.is_trace or not prompt.leaf
            else number_node(resolver.find_node(prompt, Anchor.STATIC_PREFIX))
        )

    agent_number, body_number = (
        calls.map_shared_labels(number_agent, pl.Int64),
        calls.map_prompts(number_body, pl.Int64),
    )
    tokens = pl.lit(calls.static_prefix_tokens).cast(pl.Int64)
    size_number = pl.when(tokens > 0).then(tokens + len(numbers))
    return pl.coalesce(agent_number, body_number, size_number, no_ids), list(numbers)


def _select_prefix_ids(groups: _CallGroups) -> list[str]:
    """Return a greedy set cover of the calls: at each step, the prefix id that most of the remaining calls match."""
    selected: list[str] = []
    while len(selected) < MAX_WORKLOADS_PER_MODEL:
        call_counts: Counter[str] = Counter()
        for prefix_ids, call_indexes in groups.items():
            if prefix_ids.isdisjoint(selected):
                call_counts.update(dict.fromkeys(prefix_ids, len(call_indexes)))
        most_common = min(call_counts, key=lambda prefix_id: (-call_counts[prefix_id], prefix_id), default="")
        if call_counts[most_common] < MIN_WORKLOAD_CALLS and most_common not in AGENT_PREFIX_IDS:
            break
        selected.append(most_common)
    return selected


def _assign_calls(groups: _CallGroups, prefix_ids: Collection[str]) -> dict[str, pl.Series]:
    """Return the call indexes for each of `prefix_ids` that has any, and the remainder under the empty id."""
    assigned: dict[str, list[pl.Series]] = {prefix_id: [] for prefix_id in (*prefix_ids, "")}
    for matching_ids, call_indexes in groups.items():
        assigned[match_prefix_id(matching_ids, prefix_ids)].append(call_indexes)
    return {
        prefix_id: pl.concat(parts).sort() if len(parts) > 1 else parts[0]
        for prefix_id, parts in assigned.items()
        if parts
    }
