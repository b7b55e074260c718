"""The cause and the cost of a call's cache miss, from what is known when the call completes."""

from itertools import chain, islice, takewhile

from msgspec.structs import astuple

from cachebill.billing.cost import TokenRates, compute_token_costs
from cachebill.core.prompt import Prompt
from cachebill.diagnose.causes import NOISE_TOKENS, Cause
from cachebill.diagnose.layout import PromptLayout
from cachebill.diagnose.prompt_diff import diff_prompts
from cachebill.proxy.online_replay import ReplayedCall, slice_usage
from cachebill.proxy.parsing import PromptWindow
from cachebill.replay.simulator import EntryState

_CAUSES_BY_ENTRY_STATE = {
    EntryState.EXPIRED: Cause.EXPIRED,
    EntryState.IN_FLIGHT: Cause.CONCURRENT_WRITE,
    EntryState.BELOW_MINIMUM: Cause.BELOW_MINIMUM,
}


def find_waste(window: PromptWindow, replayed: ReplayedCall, rates: TokenRates[int]) -> list[tuple[Cause, int]]:
    """Return each cause for which a call did not read content that an earlier call sent, with its cost."""
    usage, leaf = replayed.call.usage, replayed.prompt.leaf
    shared_node = window.visited_nodes[replayed.scope].add_path(leaf)
    shared_tokens = replayed.estimator.estimate_offsets(leaf, replayed.offsets[leaf], [shared_node])[shared_node]
    shared_tokens = max(shared_tokens, replayed.prediction.unread_entry_tokens, usage.read)
    divergence, ranges = _find_divergence(window, replayed, shared_node), []
    if divergence and shared_tokens < replayed.cache_model.rules.minimum_tokens:
        # The shared prefix is too short to cache only because of the divergence.
        divergence, shared_tokens = (divergence[0], divergence[1] + shared_tokens), 0
    if shared_tokens - usage.read > max(NOISE_TOKENS, replayed.cache_model.rules.step_tokens):
        ranges.append((_classify_shared_prefix(replayed, shared_tokens), usage.read, shared_tokens))
    if divergence:
        cause, repeated_tokens = divergence
        ranges.append((cause, shared_tokens, shared_tokens + repeated_tokens))
    waste = []
    for cause, start_token, end_token in ranges:
        missed = slice_usage(usage, max(start_token, usage.read), end_token)
        cost = compute_token_costs(rates, astuple(missed), 0).total - rates.read * missed.prompt
        waste.append((cause, max(cost, 0)))
    return waste


def _classify_shared_prefix(replayed: ReplayedCall, shared_tokens: int) -> Cause:
    prediction, read = replayed.prediction, replayed.call.usage.read
    if shared_tokens < replayed.cache_model.rules.minimum_tokens:
        return Cause.BELOW_MINIMUM
    if not replayed.positions.writes:
        return Cause.CACHING_OFF
    if prediction.unread_entry_tokens > read:
        return _CAUSES_BY_ENTRY_STATE[prediction.entry_state]
    if replayed.cache_model.is_best_effort or prediction.usage.read > read + NOISE_TOKENS:
        return Cause.UNEXPLAINED
    return Cause.BREAKPOINT_MISPLACED


def _find_predecessor(window: PromptWindow, replayed: ReplayedCall, shared_node: int) -> tuple[Prompt | None, bool]:
    """Return the prompt to compare a call with, and whether it is of the same conversation. Stores the call's own.

    It is the latest prompt whose last block the call repeats, else the latest of its session, else of its scope.
    """
    tree, prompt, session = window.tree, replayed.prompt, replayed.call.labels.session
    latest_prompts = window.latest_prompts.setdefault(replayed.scope, {})
    earlier_nodes = takewhile(lambda node: node >= shared_node, islice(tree.iter_ancestors(prompt.leaf), 1, None))
    keys = chain(((session, tree.get_block(node).content) for node in earlier_nodes), [session] if session else [])
    same_conversation = next(filter(None, map(latest_prompts.get, keys)), None)
    previous = same_conversation or latest_prompts.get("")
    latest_prompts[session, tree.get_block(prompt.leaf).content] = latest_prompts[session] = latest_prompts[""] = prompt
    return previous, same_conversation is not None


def _find_divergence(window: PromptWindow, replayed: ReplayedCall, shared_node: int) -> tuple[Cause, int] | None:
    """Return why a prompt diverges from its predecessor, and the repeated tokens after that point."""
    tree, prompt = window.tree, replayed.prompt
    previous, is_same_conversation = _find_predecessor(window, replayed, shared_node)
    if not previous or shared_node in (prompt.leaf, previous.leaf):
        return None
    sizes, shared_size = tree.token_offsets, tree.token_offsets[shared_node]
    if min(sizes[prompt.leaf], sizes[previous.leaf]) - shared_size <= NOISE_TOKENS:
        return None
    layout = PromptLayout(tree, prompt)
    if not is_same_conversation and shared_size >= layout.static_prefix_tokens:
        return None
    diff = diff_prompts(PromptLayout(tree, previous), layout)
    repeated_size = sum(max(0, end - max(start, shared_size)) for start, end in diff.common_ranges)
    repeated_tokens = round(repeated_size * replayed.offsets[prompt.leaf] / sizes[prompt.leaf])
    return (diff.divergences[0].cause, repeated_tokens) if diff.divergences and repeated_tokens > NOISE_TOKENS else None
