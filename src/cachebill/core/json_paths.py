"""The JSON path of each block of a request. Two requests may hold the same blocks at different paths."""

import sys
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_intdigest

NO_JSON_PATHS = 0
"""The id of the empty sequence."""


class JsonPathStore:
    """Sequences of JSON paths, as linked lists that share their beginnings.

    An id is a hash of the sequence, so it means the same in every store and needs no renumbering in a merge.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[int, str, int]] = {NO_JSON_PATHS: (NO_JSON_PATHS, "", 0)}
        """By id: the id of the sequence without its last path, that path, and the length."""
        self._skips: dict[int, int] = {}
        """By id, that of the beginning whose length lacks the lowest set bit of this one's, as in a Fenwick tree."""
        self._replaced_ids: dict[tuple[int, int], dict[int, int]] = {}
        """By the ids of an old and a new beginning, the results of `replace_beginning`."""

    def append(self, sequence_id: int, json_path: str) -> int:
        """Return the id of the sequence `sequence_id` followed by `json_path`."""
        return self.extend(sequence_id, (json_path,))

    def extend(self, sequence_id: int, json_paths: Iterable[str]) -> int:
        """Return the id of the sequence `sequence_id` followed by `json_paths`."""
        entries = self._entries
        for json_path in json_paths:
            parent_id, sequence_id = sequence_id, xxh3_64_intdigest(json_path.encode(), sequence_id)
            if sequence_id not in entries:
                entries[sequence_id] = parent_id, json_path, entries[parent_id][2] + 1
        return sequence_id

    def iter_reversed(self, sequence_id: int) -> Iterator[tuple[int, str]]:
        """Yield each path of a sequence from the last to the first, with the id of the sequence that ends there."""
        entries = self._entries
        while sequence_id != NO_JSON_PATHS:
            parent_id, json_path, _ = entries[sequence_id]
            yield sequence_id, json_path
            sequence_id = parent_id

    def get_paths(self, sequence_id: int, max_count: int = sys.maxsize) -> list[str]:
        """Return the last `max_count` paths of a sequence, in order."""
        entries, json_paths = self._entries, []
        for _ in range(max_count):
            if sequence_id == NO_JSON_PATHS:
                break
            sequence_id, json_path, _ = entries[sequence_id]
            json_paths.append(json_path)
        return json_paths[::-1]

    def get_path(self, sequence_id: int, distance: int) -> str:
        """Return the path that is `distance` before the last of a sequence, or "" if the sequence is too short."""
        return self._entries[self.drop_paths(sequence_id, distance)][1]

    def drop_paths(self, sequence_id: int, path_count: int) -> int:
        """Return the id of a sequence without its last `path_count` paths."""
        while path_count > 0 and sequence_id != NO_JSON_PATHS:
            parent_id, _, length = self._entries[sequence_id]
            if 1 < (skip_count := length & -length) <= path_count:
                if sequence_id not in self._skips:
                    self._skips[sequence_id] = self.drop_paths(parent_id, skip_count - 1)
                sequence_id, path_count = self._skips[sequence_id], path_count - skip_count
            else:
                sequence_id, path_count = parent_id, path_count - 1
        return sequence_id

    def replace_beginning(self, sequence_id: int, old_id: int, new_id: int) -> int:
        """Return the id of a sequence that begins with `old_id`, with `new_id` in place of that."""
        if old_id == new_id:
            return sequence_id
        known_ids, later_paths = self._replaced_ids.setdefault((old_id, new_id), {old_id: new_id}), {}
        while sequence_id not in known_ids and sequence_id != NO_JSON_PATHS:
            later_paths[sequence_id] = self._entries[sequence_id][1]
            sequence_id = self._entries[sequence_id][0]
        new_id = known_ids.get(sequence_id, new_id)
        for later_id, json_path in reversed(later_paths.items()):
            new_id = known_ids[later_id] = self.append(new_id, json_path)
        return new_id

    def merge(self, other: JsonPathStore) -> None:
        self._entries |= other._entries
