"""The entries that the conversations of one cache scope share, as far as usage alone has shown them."""

from cachebill.rates.cache_models import get_cache_model
from cachebill.rates.rules import CacheRules
from cachebill.replay.conversation_tails import ConversationTail, StaticPrefix, TailTable
from cachebill.replay.radix_tree import RadixTree
from cachebill.replay.simulator import NO_CALL
from cachebill.replay.tail_candidates import AnonymousCandidates

_MAX_STEPS_WITHOUT_SHORTCUT = 32


class InferredTree(RadixTree):
    """The radix tree of the calls that have usage alone, and what else was inferred with it."""

    def __init__(self, call_count: int) -> None:
        super().__init__(call_count)
        self.preexisting_tokens: dict[int, int] = {}
        """By call, a read of an entry that was written before the log starts."""
        self.burst_durations: dict[int, float] = {}
        """By call of a burst, the seconds for which its write could not be read."""
        self.static_prefix_entries: set[int] = set()
        """The entries that more than one conversation starts with."""
        self.long_ttl_endpoint_ids: set[int] = set()
        """The endpoints with long-TTL writes, on which a shorter TTL may lose reads that were logged."""
        self.guess_count = 0
        """The links that depend on prompt sizes alone."""


class ScopeState:
    """What the calls so far have shown of one cache scope."""

    def __init__(self, tree: InferredTree, tails: TailTable, allow_guesses: bool) -> None:
        self._tree, self._tails, self._allow_guesses = tree, tails, allow_guesses
        self.rules: CacheRules | None = None
        self.is_best_effort = False
        self.step_tokens: int | None = None
        self.short_ttl_seconds = self.longest_ttl_seconds = 0.0
        self.anonymous_candidates: AnonymousCandidates | None = None
        self.hit_count = self.chained_hit_count = self.live_miss_count = 0
        """`hit_count` is of the first calls of chains, and `chained_hit_count` of the others."""
        self._prefixes_by_size: dict[int, StaticPrefix] = {}
        self._shared_prefix: StaticPrefix | None = None
        self._shortcuts: dict[int, int] = {}
        """By entry, a distant ancestor, so that each search in a long conversation does not walk all of it."""
        self._cold_starts: list[ConversationTail] = []
        """Conversations that started on an empty cache before any static prefix was known."""

    def set_rules(self, rules: CacheRules) -> None:
        """Rules are dated, so they may change within a log."""
        model = get_cache_model(rules)
        self.rules, self.is_best_effort = rules, model.is_best_effort
        self.step_tokens = rules.step_tokens if model.is_best_effort else None
        self.short_ttl_seconds = model.short_ttl_seconds
        self.longest_ttl_seconds = model.longest_ttl_seconds

    def count_hits(self) -> int:
        return self.hit_count + self.chained_hit_count

    def split_path(self, tail: ConversationTail, tokens: int, reader: ConversationTail) -> int:
        """Return the entry at offset `tokens` on the path to `tail`, which is inserted if there is none."""
        parents, token_offsets = self._tree.parents, self._tree.token_offsets
        is_static = tokens <= token_offsets[tail.first_entry]
        entry = self._find_ancestor(tail.first_entry if is_static else tail.entry, tokens)
        if token_offsets[entry] > tokens:
            prefix = self._prefixes_by_size.get(tokens) if is_static else None
            if prefix and parents[entry] in (0, parents[prefix.entry]):
                parents[entry] = prefix.entry
            else:
                parents[entry] = self._tree.add_entry(parents[entry], tokens)
            entry = parents[entry]
        if is_static:
            reader.static_prefix = self._prefixes_by_size.setdefault(tokens, StaticPrefix(entry, tokens))
        return entry

    def find_read_entry(self, call: ConversationTail, read_tokens: int) -> int:
        """Return the entry that `call` read, given that no call of its own conversation wrote it."""
        prefix, tails = self._prefixes_by_size.get(read_tokens), self._tails
        if prefix and call.time <= prefix.expiry_time:
            call.static_prefix, entry = prefix, prefix.entry
        elif (same_size := tails.find_tail_of_size(call, read_tokens)) and same_size.is_live_at(call.time):
            self.hit_count += 1
            entry = self.split_path(same_size, read_tokens, call)
        elif (latest := tails.find_live_previous_call(call)) != NO_CALL and tails.tokens[latest] > read_tokens:
            entry = self.split_path(tails.get_tail(latest), read_tokens, call)
        else:
            self._tree.preexisting_tokens[call.call_index] = read_tokens
            prefix = prefix or StaticPrefix(self._tree.add_entry(0, read_tokens), read_tokens)
            call.static_prefix = self._prefixes_by_size[read_tokens] = prefix
            entry = prefix.entry
        if call.static_prefix:
            self._register_shared_prefix(call.static_prefix)
        return entry

    def find_expired_entry(self, call: ConversationTail, has_session: bool) -> int:
        """Return the entry that a conversation's first call would have read had it not expired, or 0."""
        same_size = self._tails.find_tail_of_size(call, call.tokens)
        if same_size and same_size.entry == same_size.first_entry:
            if same_size.is_live_at(call.time):
                self.live_miss_count += 1
                return 0
            is_covered = call.time <= same_size.time + self.longest_ttl_seconds
            # Equal sizes may be different documents of one length. Across sessions, only a read shows otherwise.
            if prefix := self._shared_prefix:
                # Given enough time, two different questions after one static prefix have the same size.
                if is_covered or prefix.tokens > call.tokens or same_size.entry in self._tree.static_prefix_entries:
                    return same_size.entry
            elif self.count_hits() and not has_session:
                return same_size.entry
            # With no session id, they are assumed to be one prompt if the longest TTL would have covered the gap.
            if self._allow_guesses and is_covered and not has_session and not self.live_miss_count:
                self._tree.guess_count += 1
                return same_size.entry
        prefix = self._shared_prefix
        if prefix and prefix.tokens <= call.tokens:
            if call.time <= prefix.expiry_time:
                prefix.miss_count += 1
            elif prefix.hit_count > prefix.miss_count:
                call.static_prefix = prefix
                return prefix.entry
        if not prefix and self._tails.find_live_previous_call(call) == NO_CALL:
            self._cold_starts.append(call)
        return 0

    def _find_ancestor(self, start_entry: int, tokens: int) -> int:
        """Return the shortest entry of at least `tokens` on the path to `start_entry`."""
        parents, token_offsets, shortcuts = self._tree.parents, self._tree.token_offsets, self._shortcuts
        entry, step_count = start_entry, 0
        while token_offsets[parents[entry]] >= tokens:
            shortcut = shortcuts.get(entry, 0)
            entry, step_count = shortcut if token_offsets[shortcut] >= tokens else parents[entry], step_count + 1
        if step_count > _MAX_STEPS_WITHOUT_SHORTCUT:
            shortcuts[start_entry] = entry
        return entry

    def _register_shared_prefix(self, prefix: StaticPrefix) -> None:
        self._tree.static_prefix_entries.add(prefix.entry)
        self._shared_prefix = prefix
        prefix.hit_count += 1
        if self._cold_starts:
            for tail in self._cold_starts:
                if tail.first_entry and tail.tokens >= prefix.tokens:
                    self.split_path(tail, prefix.tokens, tail)
            self._cold_starts.clear()
