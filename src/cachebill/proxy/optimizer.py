"""The online optimizer: request bytes in, request bytes out. It reads no clock, and imports no Polars.

parsing     parses a body within a memory budget
ordering    restores the order of tools and keys
cache_keys  selects the cache key
prefixes    learns which prefixes are shared, and models their cache entries
candidates  prices each breakpoint policy in that model, and selects the cheapest
plans       applies a stored plan in place of that selection
gate        delays a request until the write that it can read has finished
"""

from collections.abc import Callable, Hashable
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct, field

from cachebill.capture.exchange import LOGGER, Exchange
from cachebill.core.call import Endpoint
from cachebill.core.problems import BadRowError, CachebillError
from cachebill.core.prompt import Prompt
from cachebill.optimizer.markers import insert_markers, remove_markers
from cachebill.optimizer.plan import Plan, StoredWorkload
from cachebill.providers.prompts.bodies import NULL
from cachebill.providers.response import read_response
from cachebill.providers.routing import parse_endpoint
from cachebill.proxy.cache_keys import CacheKeySelector, KeyMerging
from cachebill.proxy.candidates import CandidateSelector, build_candidate_prompts, simulate_costs
from cachebill.proxy.lru import LruCache
from cachebill.proxy.ordering import OrderNormalizer
from cachebill.proxy.parsing import LivePrompt, WindowPool, decode_request
from cachebill.proxy.plans import LivePlan, get_planned_pings
from cachebill.proxy.prefixes import PrefixIndex, TrackedPrompt, get_minimum_tokens
from cachebill.proxy.request import ClientRequest, Rewrite
from cachebill.rates.cache_models import CacheModel, get_cache_model
from cachebill.rates.card import RateCard

_SUPPORTED_APIS = ("anthropic", "chat", "responses")
_MAX_ROUTES = _MAX_ENDPOINTS = 256
_MAX_WORKLOADS = 512
_MAX_NAME_LENGTH = 300
_NEW_PREFIX_REQUESTS = 4
"""The first requests of each prefix show whether it pays to write a prefix that has never been seen."""
_MAX_READ_ERROR = 0.3
"""The fraction of a prompt by which a read may exceed the predicted one, given that token counts are estimates."""


class _RequestFields(Struct):
    model: str = ""
    prompt_cache_key: str | None = None
    service_tier: str | None = None
    tools: Raw = NULL


class _Route(Struct):
    """What is known about one account's requests to one endpoint."""

    account: str
    endpoint: Endpoint
    cache_model: CacheModel
    was_rejected: bool = False
    has_plan_error: bool = False
    uses_stored_history: bool = False
    """A request with `previous_response_id` reads entries that its body does not show."""
    sorts_arguments: bool = False
    new_prefix_selectors: dict[bool, CandidateSelector] = {}

    @property
    def key(self) -> Hashable:
        return self.account, self.endpoint


class _Workload(Struct):
    """The requests of one route that share their shortest cacheable prefix."""

    key_selector: CacheKeySelector = field(default_factory=CacheKeySelector)
    selectors: dict[bool, CandidateSelector] = {}
    """By whether the client's request has breakpoints."""
    has_unexplained_reads: bool = False
    """The latest predicted miss was a hit, as when other processes keep the prefix cached."""


class OnlineOptimizer:
    """Changes what a request asks of the cache, and never its text. All state is bounded, and keyed by account."""

    def __init__(
        self,
        windows: WindowPool,
        *,
        is_losing: Callable[[Hashable], bool],
        plan: Plan | None = None,
        learns: bool = True,
        merges_keys: bool = False,
    ) -> None:
        """`plan` governs the requests that match its workloads, and `learns` enables the online policy for the rest."""
        self._windows, self._catalog, self._is_losing, self._learns = windows, windows.catalog, is_losing, learns
        self._plan = LivePlan(plan, windows.catalog) if plan else None
        self._key_merging = KeyMerging.SINGLE_USE if merges_keys else KeyMerging.NONE
        self._normalizer, self._prefixes = OrderNormalizer(), PrefixIndex()
        self._endpoints: set[Endpoint] = set()
        self._routes = LruCache[Hashable, _Route](_MAX_ROUTES)
        self._workloads = LruCache[Hashable, _Workload](_MAX_WORKLOADS)

    def rewrite(self, request: ClientRequest) -> Rewrite:
        """Return what to send for `request`: its own body if that cannot be parsed or improved."""
        try:
            fields = _decode_fields(request)
            route = self._get_route(request, fields)
            return self._rewrite_prompt(request, fields, route) if route else Rewrite(request.body)
        except ValueError, RecursionError, msgspec.MsgspecError:
            return Rewrite(request.body)

    async def wait_for_writer(self, rewrite: Rewrite) -> None:
        """Return once the prefix that `rewrite` reads has been written, or after the gate's timeout."""
        if rewrite.cache_access and rewrite.cache_access.awaited_write:
            await rewrite.cache_access.awaited_write.wait_until_released()

    def release_writer(self, rewrite: Rewrite) -> None:
        """Release the requests that wait for `rewrite`. Idempotent."""
        if rewrite.cache_access and rewrite.cache_access.own_write:
            rewrite.cache_access.own_write.release_waiters()

    def observe(self, request: ClientRequest, rewrite: Rewrite, exchange: Exchange) -> None:
        """Record the outcome of `rewrite`. After a failure, the next request becomes the writer of its prefix."""
        is_success = 200 <= exchange.status < 300
        if not (access := rewrite.cache_access):
            if is_success and len(self._endpoints) >= _MAX_ENDPOINTS:
                # The provider knows this model, so other clients' invalid names must not keep it out.
                with suppress(ValueError, RecursionError, msgspec.MsgspecError):
                    self._endpoints.add(parse_endpoint(request.url, _decode_fields(request).model[:_MAX_NAME_LENGTH]))
        elif not is_success:
            access.discard_writes()
        elif access.read_fraction + _MAX_READ_ERROR < 1 and exchange.response:
            with suppress(BadRowError, RecursionError, UnicodeError):
                call = read_response(exchange.response, parse_endpoint(request.url)).call
                usage, workload = call.usage, self._workloads.get_or_create(rewrite.prefix_key, _Workload)
                if access.is_best_effort and call.has_usage:
                    workload.key_selector.add_read(usage.read)
                workload.has_unexplained_reads = usage.read > (access.read_fraction + _MAX_READ_ERROR) * usage.prompt

    def report_rejection(self, request: ClientRequest, rewrite: Rewrite) -> None:
        """Stop changing this account's requests to this model, since the provider refused a change."""
        if route := self._get_route(request, _decode_fields(request)):
            route.was_rejected = True

    def _get_route(self, request: ClientRequest, fields: _RequestFields) -> _Route | None:
        """Return the state for the account and endpoint of `request`, or None if it is not optimized."""
        if max(len(fields.model), len(fields.prompt_cache_key or "")) > _MAX_NAME_LENGTH:
            return None
        endpoint = parse_endpoint(request.url, fields.model)
        if endpoint.api not in _SUPPORTED_APIS or request.url.rstrip("/").endswith("/compact"):
            return None
        if len(self._endpoints) < _MAX_ENDPOINTS:
            self._endpoints.add(endpoint)  # The catalog keeps the rules of every endpoint that it is asked about.
        if endpoint not in self._endpoints:
            return None
        cache_model = get_cache_model(self._catalog.get_cache_rules(endpoint, request.time))
        return self._routes.get_or_create(
            (request.account, endpoint), lambda: _Route(request.account, endpoint, cache_model)
        )

    def _rewrite_prompt(self, request: ClientRequest, fields: _RequestFields, route: _Route) -> Rewrite:
        cache_model = route.cache_model
        if route.was_rejected or not cache_model.is_enabled:
            return Rewrite(request.body)
        live = self._windows.get_window(route.account).parse_body(request.body, route.endpoint)
        route.uses_stored_history |= bool(live.prompt.previous_response_id)
        planned = self._plan and self._plan.find_workload(live, route.endpoint, request.labels)
        is_cacheable = live.tree.token_offsets[live.prompt.leaf] >= get_minimum_tokens(cache_model.rules)
        if live.prompt.refusal or not is_cacheable or not (planned or self._learns):
            return Rewrite(request.body)
        if not planned or planned.sort_tools or planned.sort_keys:
            live = self._normalize_order(live, fields.tools, route)
        prefix_digest = _hash_minimum_prefix(live, cache_model)
        prefix_key = route.account, route.endpoint, prefix_digest
        if self._is_losing(prefix_key) or self._is_losing(route.account):
            return Rewrite(request.body, prefix_key)

        workload = self._workloads.get_or_create(prefix_key, _Workload)
        cache_key = fields.prompt_cache_key or ""
        if cache_key and not route.uses_stored_history:
            merging = KeyMerging.ALL if planned and planned.one_key else self._key_merging
            cache_key = workload.key_selector.select_key(cache_key, merging)
        elif not cache_key and not planned:
            cache_key = workload.key_selector.get_routing_key(route.endpoint, prefix_digest)
        if planned:
            live = self._apply_plan(planned, live, route)
        scope = (cache_key, fields.service_tier) if cache_model.scopes_by_cache_key else ()
        tracked = self._prefixes.add_prompt(live, hash((route.key, scope)), cache_model, request.time)
        prompt = live.prompt if planned else self._select_breakpoints(tracked, workload, route, request.time)
        changed_key = cache_key if cache_key != (fields.prompt_cache_key or "") else ""
        body = _edit_request(live, route, prompt, changed_key)
        forwarded = live.window.parse_prompt(body, route.endpoint)
        if forwarded.refusal or forwarded.leaf != live.prompt.leaf:
            return Rewrite(request.body, prefix_key)
        cache_access = tracked.register_forwarded(forwarded, request.time)
        as_sent_key = (fields.prompt_cache_key or "") if changed_key else None
        return Rewrite(body, prefix_key, cache_access, as_sent_key, get_planned_pings(planned) if planned else None)

    def _normalize_order(self, live: LivePrompt, raw_tools: Raw, route: _Route) -> LivePrompt:
        if route.endpoint.api == "anthropic" and not route.sorts_arguments:
            route.sorts_arguments = self._normalizer.has_reordered_arguments(live, route.key)
        body = self._normalizer.normalize_body(live, raw_tools, route.key, sorts_arguments=route.sorts_arguments)
        return live if body is live.body else live.window.parse_body(body, route.endpoint)

    def _select_breakpoints(self, tracked: TrackedPrompt, workload: _Workload, route: _Route, time: float) -> Prompt:
        """Return the prompt under the cheapest candidate policy, after adding its costs to what has been learned."""
        as_sent, cache_model = tracked.live.prompt, route.cache_model
        card = self._catalog.get_card(route.endpoint, time, tracked.prompt_tokens)
        if not cache_model.has_breakpoints or not isinstance(card, RateCard) or not card.input:
            return as_sent
        prompts, is_marked = build_candidate_prompts(tracked), as_sent.has_breakpoint
        costs = simulate_costs(tracked, prompts, card, time)
        for selectors in (workload.selectors, route.new_prefix_selectors):
            if is_marked not in selectors:
                selectors[is_marked] = CandidateSelector(cache_model, has_client_breakpoints=is_marked)
        selector, new_prefix_selector = workload.selectors[is_marked], route.new_prefix_selectors[is_marked]
        selector.add_costs(costs)
        if selector.request_count <= _NEW_PREFIX_REQUESTS:
            new_prefix_selector.add_costs(costs)
        index = (selector if selector.request_count > 1 else new_prefix_selector).select_index(time)
        if route.uses_stored_history or as_sent.is_prewarm:
            return as_sent
        return prompts[selector.initial_index if workload.has_unexplained_reads else index]

    def _apply_plan(self, planned: StoredWorkload, live: LivePrompt, route: _Route) -> LivePrompt:
        assert self._plan
        try:
            return self._plan.apply_workload(planned, live, route.endpoint)
        except CachebillError as error:
            if not route.has_plan_error:
                LOGGER.warning("cachebill proxy: a request keeps its own breakpoints, because %s", error)
            route.has_plan_error = True
            return live


def _decode_fields(request: ClientRequest) -> _RequestFields:
    return msgspec.json.decode(request.body, type=_RequestFields)


def _hash_minimum_prefix(live: LivePrompt, cache_model: CacheModel) -> int:
    """Return the hash of the shortest prefix of `live` that can be cached."""
    offsets, minimum_tokens = live.tree.token_offsets, get_minimum_tokens(cache_model.rules)
    node = next((node for node in live.nodes if offsets[node] >= minimum_tokens), live.prompt.leaf)
    return live.window.prefix_digests[node]


def _edit_request(live: LivePrompt, route: _Route, prompt: Prompt, cache_key: str) -> bytes:
    """Return the body of `live` with the breakpoints of `prompt` and, unless it is empty, with `cache_key`."""
    if prompt == live.prompt and not cache_key:
        return live.body
    request = decode_request(live.body)
    if cache_key:
        request["prompt_cache_key"] = cache_key
    if prompt != live.prompt:
        if live.prompt.breakpoints or route.cache_model.get_marker_field(route.endpoint.api).encode() in live.body:
            remove_markers(request)
        insert_markers(request, route.endpoint.api, route.cache_model, live.tree, prompt)
    return msgspec.json.encode(request)
