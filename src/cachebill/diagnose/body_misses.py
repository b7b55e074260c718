"""Misses of calls that have a request body: each reusable token that was not read is attributed to one cause."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from msgspec.structs import replace

from cachebill.core.prompt import Block
from cachebill.core.tree import PrefixTree
from cachebill.diagnose.causes import HISTORY_CAUSES, NOISE_TOKENS, Basis, Cause
from cachebill.diagnose.divergence import ChangeKind, Divergence, format_mcp_servers
from cachebill.diagnose.metadata_changes import find_logged_change, find_scope_change
from cachebill.diagnose.misses import WIDE_TURN, Miss, build_divergence_miss
from cachebill.diagnose.observations import BodyCall
from cachebill.diagnose.prompt_matches import PromptMatch
from cachebill.replay.predictions import MissReason

CAUSES_BY_ENTRY_STATE = {MissReason.EXPIRED: Cause.EXPIRED, MissReason.IN_FLIGHT: Cause.CONCURRENT_WRITE}

_MIN_MATCHING_READ_RATIO = 0.75
"""Token positions are estimates, so a read of at least this fraction of the predicted read is the same entry."""
_POSITION_TOLERANCE = 0.15
"""A read must pass a divergence by this fraction of its position to prove that the provider never saw it."""
_MAX_CATCH_UP_FRACTION = 0.1
"""A conversation that reverts to a cached prefix must write the turns that it added meanwhile. That is not a miss."""
_MAX_TOKENIZER_RATIO = 2.5
"""No tokenizer yields this many times the estimated token count."""
_MAX_HIDDEN_TOKENS = 2000
"""What a provider may add to a prompt, such as its instructions for tool use."""

_NO_BREAKPOINT = "the prefix repeats, but the request has no breakpoint"
_BEST_EFFORT = "the prefix did not change, but this provider's cache is best effort and does not always hit"
_TRUNCATED_BODY = "the usage shows a miss, but the logged bodies are truncated and cannot be trusted to show why"
_ALTERED_BODY = (
    "the logged bodies match but the usage shows a miss, so the bodies cannot be trusted: the logger may have sorted "
    "their keys, or a gateway may have changed them after they were logged"
)


class MissAttribution:
    """The misses of one call."""

    def __init__(
        self, tree: PrefixTree, calls: Mapping[int, BodyCall], match: PromptMatch, requests_only: bool, keep_text: bool
    ) -> None:
        self._tree, self._calls, self._match, self._call = tree, calls, match, match.call
        self._requests_only, self._keep_text = requests_only, keep_text
        self._usage, self._cache_model = match.call.record.usage, match.call.cache_model
        self._rules = self._cache_model.rules
        self._noise_tokens = min(NOISE_TOKENS, self._usage.prompt // 4 + 1) if requests_only else NOISE_TOKENS
        self._shared_tokens, self._predicted_read, self._read = self._reconcile_token_counts()
        self._divergences = [divergence for divergence in match.divergences if not self._was_read_past(divergence)]
        self.has_contradicted_body = len(self._divergences) < len(match.divergences)
        """Whether the usage shows a read past a divergence in the logged body."""
        self._blocker = self._find_blocker()

    def list_misses(self) -> list[Miss]:
        """Return the call's misses in render order, preceded by any masked cause."""
        misses = list(self._classify_shared_prefix())
        if self._divergences:
            misses += self._classify_divergences(
                max([self._read, *(miss.start_token + miss.token_count for miss in misses)])
            )
        else:
            misses += self._classify_partial_block()
        lost_tokens = sum(miss.token_count for miss in misses)
        if not (self._divergences and self._requests_only):
            is_deliberate = self._match.is_reversion and not any(
                divergence.is_reordering for divergence in self._divergences
            )
            if is_deliberate and lost_tokens < _MAX_CATCH_UP_FRACTION * self._usage.prompt:
                misses = []
            elif lost_tokens < self._noise_tokens:
                misses = [miss for miss in misses if miss.cause is Cause.COMPACTED]
        return [*self._find_masked_cause(misses), *misses]

    def _reconcile_token_counts(self) -> tuple[int, int, int]:
        """Return the tokens sent to this cache before, the predicted read, and the tokens that count as read."""
        call, earlier, read = self._call, self._match.earlier, self._usage.read
        shared_tokens, predicted_read = min(call.shared_tokens, call.prompt_tokens), call.predicted_read
        is_exact = earlier is not None and self._match.is_extension and call.basis is earlier.basis is Basis.BILLED
        if earlier and is_exact and earlier.is_single_prompt:
            # The earlier call's billed counts are exact, while the replay's are estimates.
            shared_tokens = min(shared_tokens, earlier.prompt_tokens)
            predicted_read = min(predicted_read, shared_tokens)
        if (self._cache_model.is_best_effort or not is_exact) and read >= _MIN_MATCHING_READ_RATIO * predicted_read:
            read = max(read, predicted_read)
        return shared_tokens, predicted_read, read

    def _was_read_past(self, divergence: Divergence) -> bool:
        position = max(self._shared_tokens, self._match.get_token_position(divergence.offset))
        tolerance = max(NOISE_TOKENS + self._rules.preamble_tokens, _POSITION_TOLERANCE * position)
        return self._usage.read > position + tolerance

    def _find_blocker(self) -> Miss | None:
        """Return what prevents this request from being cached at all, as a miss of no tokens."""
        prompt, rules = self._call.prompt, self._rules
        if error := prompt.refusal:
            return self._build_miss(Cause.INVALID_BREAKPOINTS, error.message, error.json_path)
        if self._usage.read > rules.preamble_tokens:
            return None
        if max(self._shared_tokens, self._match.count_common_tokens(0, self._usage.prompt)) < rules.minimum_tokens:
            return self._build_miss(Cause.BELOW_MINIMUM)
        if self._cache_model.is_best_effort or prompt.has_breakpoint or self._usage.write:
            return None
        description, json_path = next(
            ((error.message, error.json_path) for error in prompt.breakpoint_errors), (_NO_BREAKPOINT, "")
        )
        return self._build_miss(Cause.CACHING_OFF, description, json_path)

    def _classify_shared_prefix(self) -> Iterator[Miss]:
        """Yield the misses among the tokens that had been sent to this call's own cache before."""
        call, start, shared_tokens, noise_tokens = self._call, self._read, self._shared_tokens, self._noise_tokens
        if self._blocker and shared_tokens > start:
            yield _set_range(self._blocker, start, shared_tokens)
            return
        if not self._divergences and self._predicted_read - start >= noise_tokens:
            yield _set_range(self._explain_unpredicted_miss(), start, self._predicted_read)
            start = self._predicted_read
        stored_tokens = shared_tokens if shared_tokens - call.stored_tokens < noise_tokens else call.stored_tokens
        cause = call.miss_reason and CAUSES_BY_ENTRY_STATE.get(call.miss_reason)
        if cause and stored_tokens - start >= noise_tokens and not self._abandoned_live_entry():
            unread = Miss(call.call_index, cause, call.basis, compared_call_index=call.source_index)
            if cause is Cause.EXPIRED and (heartbeat := self._match.heartbeat):
                unread = build_divergence_miss(
                    call.call_index, heartbeat[1], self._keep_text, basis=call.basis, compared_call_index=heartbeat[0]
                )
            yield _set_range(unread, start, stored_tokens)
            start = stored_tokens
        if not self._divergences and shared_tokens - start >= noise_tokens and (miss := self._find_misplacement()):
            yield _set_range(miss, start, shared_tokens)

    def _classify_partial_block(self) -> Iterator[Miss]:
        """Yield a miss if the first new block begins with repeated text, since no breakpoint can be inside a block."""
        start = max(self._shared_tokens, self._read)
        if self._cache_model.is_best_effort:
            return
        token_count = self._match.count_common_tokens(start, self._usage.prompt)
        if token_count >= self._noise_tokens and (miss := self._blocker or self._find_misplacement()):
            yield _set_range(miss, start, start + token_count)

    def _classify_divergences(self, first_token: int) -> Iterator[Miss]:
        """Yield a miss for each divergence: the common tokens up to the next one, from `first_token` for the first."""
        match, divergences = self._match, self._divergences
        positions = [match.get_token_position(divergence.offset) for divergence in divergences]
        if self._rules.learns_prefixes:
            # Such a cache misses a shared prefix once, wherever the prompts diverge.
            first_token = max(first_token, positions[0])
        starts = list(accumulate(positions[1:], max, initial=first_token))
        ends, preceding_causes = [*starts[1:], self._usage.prompt], [self._blocker.cause] if self._blocker else []
        for divergence, position, start, end in zip(divergences, positions, starts, ends, strict=True):
            token_count = match.count_common_tokens(start, end)
            if token_count and self._had_expired_anyway(divergence):
                yield _set_range(self._build_miss(Cause.EXPIRED), start, start + token_count)
                if divergence.cause in (Cause.HISTORY_EDITED, Cause.COMPACTED):
                    continue
                token_count = 0
            yield build_divergence_miss(
                self._call.call_index,
                divergence,
                self._keep_text,
                basis=self._call.basis,
                start_token=start,
                token_count=token_count,
                compared_call_index=match.earlier_index,
                group_key=self._get_group_key(divergence),
                fix_first=tuple(dict.fromkeys(cause for cause in preceding_causes if cause is not divergence.cause)),
                is_continuation=match.is_continuation,
                divergence_token=position,
            )
            preceding_causes.append(divergence.cause)

    def _find_masked_cause(self, misses: Sequence[Miss]) -> Iterator[Miss]:
        """Yield, with no tokens, a cause that would remain after the divergences are fixed.

        A request that the provider would reject is reported even if it had nothing to read.
        """
        blocker, earlier, causes = self._blocker, self._match.earlier, {miss.cause for miss in misses}
        has_diverged = any(miss.divergence_token is not None and miss.token_count for miss in misses)
        has_expired = earlier is not None and self._call.record.time > earlier.expiry_time
        if blocker:
            if blocker.cause not in causes and (has_diverged or blocker.cause is Cause.INVALID_BREAKPOINTS):
                yield blocker
        elif has_diverged and has_expired and Cause.EXPIRED not in causes and self._match.is_continuation:
            yield self._build_miss(Cause.EXPIRED)

    def _abandoned_live_entry(self) -> bool:
        """Return whether the prompt diverged from a live entry into a prefix whose own entry was unreadable."""
        match, earlier = self._match, self._match.earlier
        if not (self._divergences and earlier and match.is_continuation):
            return False
        return self._call.record.time <= earlier.expiry_time and earlier.call_index != self._call.source_index

    def _had_expired_anyway(self, divergence: Divergence) -> bool:
        """Return whether expiry, and not `divergence`, is the cause of the tokens after it.

        A longer TTL cannot get past a divergence, so the gap must exceed every TTL. Changes to the history are the
        exception, because an expired cache is the right time to make them.
        """
        earlier = self._match.earlier
        if earlier is None or self._requests_only or self._blocker:
            return False
        expiry_time = earlier.expiry_time if divergence.cause in HISTORY_CAUSES else earlier.max_expiry_time
        return self._call.record.time > expiry_time

    def _get_group_key(self, divergence: Divergence) -> str:
        """Return what identifies `divergence` across calls. The index of a turn or a reordered tool does not."""
        if divergence.cause is Cause.TOOLS_CHANGED:
            if divergence.change_kind is ChangeKind.REORDERED:
                return divergence.description
            servers = format_mcp_servers(self._tree, divergence.new_nodes or divergence.old_nodes)
            return servers or (divergence.description if divergence.change_kind is ChangeKind.EDITED else "")
        if divergence.cause in HISTORY_CAUSES:
            return ""
        nodes = divergence.new_nodes or divergence.old_nodes
        block = self._tree.get_block(nodes[0]) if nodes else None
        has_variable_index = block and block.kind != "setting" and block.role != "system"
        return divergence.json_path.partition("[")[0] if has_variable_index else divergence.json_path

    def _find_misplacement(self) -> Miss | None:
        """Return a miss for a matching prefix with no reachable entry, unless the provider places the breakpoints."""
        call = self._call
        if self._cache_model.is_best_effort or self._match.is_variant or self.has_contradicted_body:
            return None
        has_entry = call.stored_tokens > self._read + self._noise_tokens
        is_beyond_lookback = has_entry and call.miss_reason not in CAUSES_BY_ENTRY_STATE
        problem = (
            "its cache entry is beyond the lookback window" if is_beyond_lookback else "no entry was written there"
        )
        json_path = self._tree.get_json_path(call.prompt, self._match.find_last_matching_node())
        miss = self._build_miss(Cause.BREAKPOINT_MISPLACED, f"the matching prefix ends, but {problem}", json_path)
        return replace(miss, is_beyond_lookback=is_beyond_lookback)

    def _explain_unpredicted_miss(self) -> Miss:
        """Return the likeliest cause of a miss where the bodies predict a hit."""
        call, earlier = self._call, self._match.earlier
        if earlier and (
            change := find_scope_change(earlier.record, call.record, self._cache_model)
            or find_logged_change(earlier.record, call.record)
        ):
            miss = self._build_miss(change.cause, change.description, change.json_path)
            return replace(miss, group_key=change.json_path, pattern=change.pattern)
        if is_body_truncated(self._tree, call):
            return replace(self._build_miss(Cause.PREFIX_CHANGED, _TRUNCATED_BODY), basis=Basis.INFERRED)
        if self._cache_model.is_best_effort:
            return self._build_miss(Cause.UNEXPLAINED, _BEST_EFFORT)
        writer = None if call.source_index is None else self._calls.get(call.source_index)
        if writer and self._usage.write and call.record.time < writer.response_time:
            return self._build_miss(Cause.CONCURRENT_WRITE)
        if earlier and self._match.is_extension and self._cache_model.marks_last_block:
            # The replay counts a run of tool calls or results as one block, which not every host does.
            block_count = self._tree.get_depth(call.prompt.leaf) - self._tree.get_depth(earlier.prompt.leaf)
            if block_count >= self._rules.lookback:
                return replace(self._build_miss(Cause.BREAKPOINT_MISPLACED, WIDE_TURN), is_beyond_lookback=True)
        return self._build_miss(Cause.UNEXPLAINED, _ALTERED_BODY)

    def _build_miss(self, cause: Cause, description: str = "", json_path: str = "") -> Miss:
        call, earlier_index = self._call, self._match.earlier_index
        return Miss(call.call_index, cause, call.basis, self._usage.read, 0, earlier_index, description, json_path)


def is_body_truncated(tree: PrefixTree, call: BodyCall) -> bool:
    """Return whether the usage has far more tokens than the body, and no file or stored context explains it."""
    prompt = call.prompt
    if call.basis is not Basis.BILLED or prompt.previous_response_id or prompt.explicit_cache:
        return False
    if call.prompt_tokens <= _MAX_TOKENIZER_RATIO * tree.token_offsets[prompt.leaf] + _MAX_HIDDEN_TOKENS:
        return False
    blocks = map(tree.get_block, tree.iter_ancestors(prompt.leaf))
    return not any(block.kind in ("image", "document", "other") or _is_server_tool(block) for block in blocks)


def _is_server_tool(block: Block) -> bool:
    """Return whether `block` is a tool with no definition: one line in the body, but pages in the rendered prompt."""
    definition_fields = ("description", "schema", "parameters")
    return block.kind == "tool" and not any(path.lower().endswith(definition_fields) for path, _ in block.fields)


def _set_range(miss: Miss, start_token: int, end_token: int) -> Miss:
    return replace(miss, start_token=start_token, token_count=end_token - start_token)
