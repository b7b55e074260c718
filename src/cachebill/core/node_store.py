"""The key and token offset of each node of a prefix tree. A run of blocks that recurs is stored once.

A change near the start of a prompt makes every later node new, although their blocks are not. Such nodes refer to the
slots of earlier ones, as a match does in LZ77, so memory follows the distinct blocks and not the number of nodes.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress, count
from operator import ne
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from cachebill.core.prompt import Block

_GRAM_LENGTH = 8
"""A run is found by the hash of this many keys."""
_MIN_SHARED_LENGTH = 2 * _GRAM_LENGTH
_COMPARISON_STRIDE = 256


class Copy(NamedTuple):
    """The keys from `start` to `end` of a new run, which repeat those of the nodes from `source_node` on."""

    start: int
    end: int
    source_node: int
    slot: int


class NodeColumn:
    """One number for each node. `get_range` is many times faster than an index for each node."""

    def __init__(self, type_code: str) -> None:
        self._values = array(type_code, [0])
        """By slot."""
        self._segment_starts, self._segments = [0], [(0, 0)]
        """For consecutive nodes: the first, what to add to a node to get its slot, and what to add to that value."""
        self.node_count = self._unshared_count = 1
        """The nodes below `_unshared_count` are their own slots."""

    def __len__(self) -> int:
        return self.node_count

    def __getitem__(self, node: int) -> int:
        if node < self._unshared_count:
            return self._values[node]
        if node >= self.node_count:
            raise IndexError(node)
        slot_delta, shift = self._segments[bisect_right(self._segment_starts, node) - 1]
        return self._values[node + slot_delta] + shift

    def get_range(self, start: int, end: int) -> array[int]:
        """Return the values of the nodes from `start` to `end`, which is excluded."""
        if end <= self._unshared_count:
            return self._values[start:end]
        values, index = self._values[:0], bisect_right(self._segment_starts, start)
        while start < end:
            segment_end = min(end, self._segment_starts[index]) if index < len(self._segments) else end
            slot_delta, shift = self._segments[index - 1]
            values += shift_values(self._values[start + slot_delta : segment_end + slot_delta], shift)
            start, index = segment_end, index + 1
        return values

    def get_slots(self, start: int, end: int) -> array[int]:
        return self._values[start:end]

    def append_values(self, values: array[int]) -> int:
        """Add a node for each of `values`, and return the slot of the first."""
        slot = len(self._values)
        self._values += values
        if slot == self._unshared_count == self.node_count:
            self.node_count = self._unshared_count = len(self._values)
        elif values:
            self.append_slots(slot, len(values), values[0])
        return slot

    def append_slots(self, slot: int, node_count: int, first_value: int) -> None:
        """Add nodes that have the values from `slot` on, shifted to start at `first_value`."""
        segment = slot - self.node_count, first_value - self._values[slot]
        if segment != self._segments[-1]:
            self._segment_starts.append(self.node_count)
            self._segments.append(segment)
        self.node_count += node_count

    def __copy__(self) -> NodeColumn:
        column = NodeColumn(self._values.typecode)
        vars(column).update(vars(self), _values=self._values[:], _segments=self._segments[:])
        column._segment_starts = self._segment_starts[:]
        return column


class NodeStore:
    """An append-only sequence of nodes, which starts with the root."""

    def __init__(self) -> None:
        self.keys, self.token_offsets = NodeColumn("Q"), NodeColumn("q")
        self._runs_by_gram: dict[int, tuple[int, int, int]] = {}
        """The longest stored run that starts with each gram: its length, its first node and its first slot."""

    def append_unshared(self, keys: array[int], token_offsets: array[int]) -> int:
        """Add nodes in slots of their own, and return the first slot."""
        self.token_offsets.append_values(token_offsets)
        return self.keys.append_values(keys)

    def append_nodes(self, keys: array[int], start_offset: int, blocks: Mapping[int, Block]) -> list[Copy]:
        """Add nodes that have the sizes of their `blocks`, and return the parts of `keys` that repeat earlier nodes."""
        if len(keys) < _MIN_SHARED_LENGTH:
            self.append_unshared(keys, accumulate_tokens(start_offset, map(blocks.__getitem__, keys)))
            return []
        copies, position, offset = list(self._find_copies(keys)), 0, start_offset
        kept_count = _count_kept_copies(copies, len(keys))
        for index, (start, end, _, slot) in enumerate(copies[: kept_count + 1]):
            # The merged run starts where its first copy does, so that it supersedes that copy's source in the index.
            offset, position = self._append_indexed(keys[position:start], offset, blocks), start
            if index < kept_count:
                self.keys.append_slots(slot, end - start, keys[start])
                self.token_offsets.append_slots(slot, end - start, offset + blocks[keys[start]].tokens)
                offset, position = self.token_offsets[len(self.keys) - 1], end
        self._append_indexed(keys[position:], offset, blocks)
        return copies

    def _find_copies(self, keys: array[int]) -> Iterator[Copy]:
        position = 0
        while position + _GRAM_LENGTH <= len(keys):
            # Every run is indexed once in this many keys. The one that reaches furthest is tried first.
            starts, position = range(position, position + _GRAM_LENGTH), position + _GRAM_LENGTH
            grams = [xxh3_64_intdigest(keys[start : start + _GRAM_LENGTH]) for start in starts]
            runs = [(start, *run) for start, run in zip(starts, map(self._runs_by_gram.get, grams), strict=True) if run]
            if not runs:
                continue
            start, run_length, node, slot = max(runs, key=lambda run: run[0] + run[1])
            stored_keys = self.keys.get_slots(slot, slot + run_length)
            if length := get_common_prefix_length(stored_keys, keys[start : start + run_length]):
                yield Copy(start, position := start + length, node, slot)

    def _append_indexed(self, keys: array[int], start_offset: int, blocks: Mapping[int, Block]) -> int:
        """Add nodes that later ones may refer to, and return the token offset at which they end."""
        token_offsets = accumulate_tokens(start_offset, map(blocks.__getitem__, keys))
        node, slot = len(self.keys), self.append_unshared(keys, token_offsets)
        for start in range(0, len(keys) - _GRAM_LENGTH + 1, _GRAM_LENGTH):
            gram = xxh3_64_intdigest(keys[start : start + _GRAM_LENGTH])
            run = len(keys) - start, node + start, slot + start
            self._runs_by_gram[gram] = max(run, self._runs_by_gram.get(gram, run))
        return token_offsets[-1] if keys else start_offset

    def __copy__(self) -> NodeStore:
        store = NodeStore()
        store.keys, store.token_offsets = self.keys.__copy__(), self.token_offsets.__copy__()
        store._runs_by_gram = self._runs_by_gram.copy()
        return store


def _count_kept_copies(copies: Sequence[Copy], key_count: int) -> int:
    """Return how many of `copies` stay references. The keys after them are stored again, as one run.

    A growing conversation would otherwise gain a fragment every few turns. The longest suffix in which no copy is more
    than half is merged, so a run's length at least doubles whenever it is stored again, as in a log-structured merge.
    """
    kept_count, max_length = len(copies), 0
    for index, copy in reversed([*enumerate(copies)]):
        max_length = max(max_length, copy.end - copy.start)
        if 2 * max_length <= key_count - copy.start:
            kept_count = index
    return kept_count


def accumulate_tokens(start_offset: int, blocks: Iterable[Block]) -> array[int]:
    """Return the token offset at which each of `blocks` ends, if the first starts at `start_offset`."""
    return array("q", [*accumulate([block.tokens for block in blocks], initial=start_offset)])[1:]


def shift_values(values: array[int], shift: int) -> array[int]:
    """Return `values` with `shift` added to each."""
    return array(values.typecode, [value + shift for value in values]) if shift else values


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading items that are equal. Slices are compared first, which is many times faster."""
    if not (first and second and first[0] == second[0]):
        return 0
    start, limit, stride = 0, min(len(first), len(second)), _COMPARISON_STRIDE
    while start < limit and first[start : start + stride] == second[start : start + stride]:
        start += stride
    differences = map(ne, first[start : start + stride], second[start : start + stride])
    return next(compress(count(start), differences), limit)
