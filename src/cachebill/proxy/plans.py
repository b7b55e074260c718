"""`--plan`: finding the workload of a live request in a plan, and applying its breakpoints."""

from functools import cached_property

import msgspec
from msgspec.structs import replace

from cachebill.capture.fingerprints import CHUNK_DIGEST_SHIFT, KeyedHasher
from cachebill.core.call import AGENTS, Endpoint, Labels
from cachebill.core.chunks import get_chunks
from cachebill.core.keys import load_key
from cachebill.optimizer.plan import Plan, StoredKeepAlive, StoredWorkload
from cachebill.optimizer.prefix_ids import (
    PrefixIds,
    format_hash_ids,
    get_agent_prefix_id,
    hash_static_prefix,
    is_keyed_id,
    is_size_id,
)
from cachebill.optimizer.requests import ConversationState, apply_plan
from cachebill.proxy.parsing import LivePrompt, decode_request
from cachebill.rates.catalog import Catalog
from cachebill.rates.names import normalize_to_family
from cachebill.replay.policies import Anchor

_TEXT_CHANGING_KEYS = ("move_down", "trim_history_every", "pad_tokens", "trim_to_tokens")


def get_planned_pings(workload: StoredWorkload) -> StoredKeepAlive | None:
    """Return the `keep_alive` of `workload` if pings can follow it. They refresh a request's last breakpoint."""
    pings = workload.keep_alive
    return pings if pings and (pings.of == "conversation" or len(workload.breakpoints or ()) == 1) else None


def list_plan_warnings(plan: Plan, *, sends_pings: bool) -> list[str]:
    """Return a sentence for each key of `plan` that the proxy does not carry out, with the models that have it."""
    models_by_reason: dict[tuple[str, str], dict[str, None]] = {}
    for workload in plan.workloads:
        reasons = {key: "it changes message text" for key in _TEXT_CHANGING_KEYS if getattr(workload, key)}
        if workload.one_account:
            reasons["one_account"] = "each request keeps its own credential"
        if workload.keep_alive and not get_planned_pings(workload):
            reasons["keep_alive"] = "a ping repeats a whole request, and cannot refresh only its head"
        elif workload.keep_alive and not sends_pings:
            reasons["keep_alive"] = "pings are billed, and need --keep-alive"
        for key_and_reason in reasons.items():
            models_by_reason.setdefault(key_and_reason, {})[workload.model] = None
    return [
        f"the plan's {key} for {', '.join(map(repr, models))} is not applied: {reason}."
        for (key, reason), models in models_by_reason.items()
    ]


class LivePlan:
    """Unlike `cachebill.apply`, it can match a plan that was made from a recording or from a coding agent's logs."""

    def __init__(self, plan: Plan, catalog: Catalog) -> None:
        self._plan, self._catalog = plan, catalog

    def find_workload(self, live: LivePrompt, endpoint: Endpoint, labels: Labels) -> StoredWorkload | None:
        """Return the workload that the request belongs to, or None if the plan has none."""
        family = normalize_to_family(endpoint.model)
        workloads = [
            workload
            for workload in self._plan.workloads
            if normalize_to_family(workload.model) == family and workload.api in (endpoint.api, "")
        ]
        workloads = [workload for workload in workloads if workload.provider == endpoint.provider] or workloads
        if not any(workload.head for workload in workloads):
            return next(iter(workloads), None)
        if labels.client in AGENTS:
            prefix_ids = frozenset([get_agent_prefix_id(labels)])
        else:
            prefix_ids = self._hash_prefix(live, is_keyed=any(is_keyed_id(workload.head) for workload in workloads))
        # A size was measured by the provider's tokenizer, so it can only be assumed where the plan has no alternative.
        matches = [workload for workload in workloads if workload.head in prefix_ids]
        matches += [workload for workload in workloads if not workload.head]
        matches += [workload for workload in workloads if len(workloads) == 1 and is_size_id(workload.head)]
        return next(iter(matches), None)

    def apply_workload(self, workload: StoredWorkload, live: LivePrompt, endpoint: Endpoint) -> LivePrompt:
        """Return `live` with the breakpoints of `workload`. Raises `CachebillError` if none of them can be set."""
        request = decode_request(live.body)
        planned = apply_plan(
            replace(self._plan, workloads=(workload,)),
            request,
            self._catalog,
            model=endpoint.model,
            provider=None,
            prefix_id=workload.head,
            state=ConversationState(previous_request=None, idle_seconds=0.0),
        )
        return live if planned == request else live.window.parse_body(msgspec.json.encode(planned), endpoint)

    @cached_property
    def _hasher(self) -> KeyedHasher:
        return KeyedHasher(load_key(None))

    def _hash_prefix(self, live: LivePrompt, *, is_keyed: bool) -> PrefixIds:
        """Return the prefix ids of `live`. If `is_keyed`, they are those that this user's recording would have."""
        end_node = live.window.resolver.find_node(live.prompt, Anchor.STATIC_PREFIX)
        if not is_keyed:
            return hash_static_prefix(live.tree, end_node)
        hash_digest = self._hasher.hash_digest
        blocks = [live.tree.get_block(node) for node in live.tree.iter_ancestors(end_node)]
        tool_digests = [hash_digest(block.unordered) for block in blocks if block.kind == "tool"]
        chunks = [chunk for block in blocks if block.role for chunk in get_chunks(block)]
        chunk_digests = [hash_digest(chunk.digest) >> CHUNK_DIGEST_SHIFT for chunk in chunks]
        return format_hash_ids(tool_digests + chunk_digests, is_keyed=True)
