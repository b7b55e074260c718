"""Application of a plan to one request body. Nothing here imports Polars, since it runs on the request path."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import msgspec

from cachebill.core.call import Endpoint
from cachebill.core.problems import CachebillError
from cachebill.core.prompt import Prompt
from cachebill.core.tree import PrefixTree
from cachebill.optimizer.markers import insert_markers, remove_markers, split_text_block
from cachebill.optimizer.plan import Plan, StoredWorkload
from cachebill.optimizer.prefix_ids import PrefixIds, hash_static_prefix, is_computable_from_request, match_prefix_id
from cachebill.optimizer.rewrites import split_prompt
from cachebill.providers.fields import Json
from cachebill.providers.prompts import PromptReader, detect_api
from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.catalog import Catalog
from cachebill.rates.names import normalize_to_family
from cachebill.replay.policies import Anchor, BreakpointResolver, Policy

_MESSAGES_APIS = ("anthropic", "chat", "converse")


class ConversationState(NamedTuple):
    """What a policy with `long_ttl_max_growth` needs to know about the calls before a request."""

    previous_request: Json | None
    """If None, it is assumed to have ended before the latest response in the request's history."""
    idle_seconds: float


def apply_plan(
    plan: Plan,
    request: Json,
    catalog: Catalog,
    *,
    model: str,
    provider: str | None,
    prefix_id: str | None,
    state: ConversationState,
) -> Json:
    """Return a copy of `request` with the breakpoints and TTLs of its workload in `plan`, or else `request` itself.

    An empty `model` matches any in the plan. `provider` and `prefix_id` select a workload where the body cannot.
    """
    workloads = [
        workload
        for workload in plan.workloads
        if not model or normalize_to_family(workload.model) == normalize_to_family(model)
    ]
    api = _detect_api(request, workloads)
    workloads = [workload for workload in workloads if workload.api in (api, "")]
    if not workloads:
        return request
    workloads_by_provider = _group_by_provider(workloads, model, provider)
    results = [
        _apply_workloads(group, request, Endpoint(model or group[0].model, name, api), prefix_id, catalog, state)
        for name, group in workloads_by_provider.items()
    ]
    if any(result != results[0] for result in results):
        raise CachebillError(
            f"the plan treats {workloads[0].model} differently by provider, which a request body does not name. "
            f"Pass provider= as one of {_format_choices(list(workloads_by_provider))}."
        )
    return results[0]


def _detect_api(request: Json, workloads: Sequence[StoredWorkload]) -> Any:
    """Return the API of `request`. A body with only `messages` fits several, and then `workloads` decide."""
    if "input" in request or "contents" in request:
        return "responses" if "input" in request else "gemini"
    planned_apis = [workload.api for workload in workloads if workload.api in _MESSAGES_APIS]
    detected_api = detect_api(msgspec.json.encode(request))
    return detected_api if detected_api in planned_apis or not planned_apis else planned_apis[0]


def _group_by_provider(
    workloads: Sequence[StoredWorkload], model: str, provider: str | None
) -> dict[str, list[StoredWorkload]]:
    """Return, by provider, the `workloads` that can apply. Those that spell `model` exactly take precedence."""
    if provider is not None:
        providers = list(dict.fromkeys(workload.provider for workload in workloads))
        if provider not in providers and "" not in providers:
            raise CachebillError(
                f"the plan has no workload of {workloads[0].model} for provider={provider!r}. "
                f"It has {_format_choices(providers)}."
            )
        workloads = [
            workload for workload in workloads if workload.provider == (provider if provider in providers else "")
        ]
    groups: dict[str, list[StoredWorkload]] = {}
    for workload in [workload for workload in workloads if workload.model == model] or workloads:
        groups.setdefault(provider or workload.provider, []).append(workload)
    return groups


def _apply_workloads(
    workloads: Sequence[StoredWorkload],
    request: Json,
    endpoint: Endpoint,
    prefix_id: str | None,
    catalog: Catalog,
    state: ConversationState,
) -> Json:
    """Return `request` under the policy of whichever of `workloads` it belongs to. They share one endpoint."""
    unmarked_request, resolver = deepcopy(request), BreakpointResolver(PrefixTree())
    remove_markers(unmarked_request)
    reader = PromptReader(resolver.tree, catalog)
    # Removing a Converse cachePoint shifts JSON paths, so only the markers are taken from the request as sent.
    unmarked, as_sent = (reader.read(msgspec.json.encode(body), endpoint) for body in (unmarked_request, request))
    prompt = msgspec.structs.replace(
        unmarked,
        breakpoints=as_sent.breakpoints,
        has_automatic_breakpoint=as_sent.has_automatic_breakpoint,
        has_long_ttl=as_sent.has_long_ttl,
    )
    prefix_ids = hash_static_prefix(resolver.tree, resolver.find_node(prompt, Anchor.STATIC_PREFIX))
    workload = _select_workload(workloads, prefix_id, prefix_ids)
    if not workload or all(change is None for change in workload.request_changes):
        return request

    rules = catalog.get_cache_rules(endpoint, 0)
    policy, cache_model = workload.to_policy(rules), get_cache_model(rules)
    if not cache_model.has_breakpoints:
        if policy.breakpoints:
            raise CachebillError(
                f"the plan sets breakpoints, but {endpoint.model} takes none with provider {endpoint.provider!r}. "
                "Correct the plan's `provider`, or pass as rates= the rate file that the plan was made with."
            )
        return request if policy.ttl_index is None else request | cache_model.build_ttl_fields(policy.ttl_index)

    def split_block(whole: Prompt) -> Prompt:
        return split_prompt(resolver.tree, whole, policy.block_split) if policy.block_split else whole

    if (planned := split_block(prompt)) is not prompt and policy.block_split:
        split_text_block(unmarked_request, endpoint.api, policy.block_split)
    planned = resolver.apply_policy(planned, policy, rules)
    if policy.long_ttl_max_growth:
        previous_leaf = resolver.find_node(planned, Anchor.PREVIOUS_TURN)
        if state.previous_request is not None:
            previous_leaf = split_block(reader.read(msgspec.json.encode(state.previous_request), endpoint)).leaf
        planned = resolver.adapt_ttl(planned, previous_leaf, state.idle_seconds, policy, rules)
    _check_json_paths(policy, resolver, planned)
    insert_markers(unmarked_request, endpoint.api, cache_model, resolver.tree, planned)
    return unmarked_request


def _select_workload(
    workloads: Sequence[StoredWorkload], prefix_id: str | None, request_ids: PrefixIds
) -> StoredWorkload | None:
    """Return the workload that `prefix_id` names or, without it, that a request with `request_ids` belongs to."""
    by_prefix = {workload.head: workload for workload in workloads}
    if prefix_id is None:
        if all(map(is_computable_from_request, by_prefix)):
            return by_prefix.get(match_prefix_id(request_ids, by_prefix))
        if len({workload.request_changes for workload in workloads}) == 1:
            return workloads[0]
    elif prefix_id in by_prefix:
        return by_prefix[prefix_id]
    raise CachebillError(
        f"say which workload of {workloads[0].model} this request belongs to, with head= one of "
        f"{_format_choices(list(by_prefix))}. A plan matches requests itself only if its log had request bodies."
    )


def _check_json_paths(policy: Policy, resolver: BreakpointResolver, planned: Prompt) -> None:
    """Raise `CachebillError` if `planned` has no breakpoint because the request lacks the JSON paths of `policy`."""
    positions = [breakpoint.position for breakpoint in policy.breakpoints or ()]
    json_paths = [position for position in positions if isinstance(position, str) and position not in Anchor]
    if json_paths and not planned.has_breakpoint:
        available = _format_choices(resolver.tree.get_json_paths(planned)[:5])
        raise CachebillError(
            f"the plan sets a breakpoint at {_format_choices(json_paths)}, and this request has no block there that "
            f"can take one. Its first blocks are {available}. Edit `at` in the plan, or make a plan from a newer log."
        )


def _format_choices(values: Sequence[str]) -> str:
    return ", ".join(map(repr, values))
