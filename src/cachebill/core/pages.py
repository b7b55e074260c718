"""Pages: fixed ranges of a prompt's blocks, which are memoized by their keys.

After a change near the start of a prompt, all its nodes are new and most of its pages are not. Work that is done once
for each page therefore does not grow with the square of a conversation's length.
"""

from array import array
from itertools import pairwise
from weakref import WeakKeyDictionary

from cachebill.core.tree import PrefixTree

PAGE_BLOCKS = 64
_MAX_MEMOIZED_PAGES = 8192


class Page:
    """Up to `PAGE_BLOCKS` consecutive blocks."""

    def __init__(self, tree: PrefixTree, keys: bytes) -> None:
        self.keys = keys
        self.blocks = [*map(tree.blocks.__getitem__, array("Q", keys))]
        self.digests = array("Q", [block.unordered for block in self.blocks]).tobytes()
        self.assistant_flags = bytes([block.role == "assistant" for block in self.blocks])
        self.assistant_block_count = self.assistant_flags.count(1)


_pages_by_tree: WeakKeyDictionary[PrefixTree, dict[bytes, Page]] = WeakKeyDictionary()


def get_pages(tree: PrefixTree, keys: array[int], start_depth: int) -> list[Page]:
    """Return the pages of `keys`, which follow `start_depth` blocks. A page ends at each multiple of `PAGE_BLOCKS`."""
    data, size = keys.tobytes(), keys.itemsize
    ends = range((PAGE_BLOCKS - start_depth % PAGE_BLOCKS) * size, len(data), PAGE_BLOCKS * size)
    if not ends:
        return [Page(tree, data)]
    if len(known := _pages_by_tree.setdefault(tree, {})) > _MAX_MEMOIZED_PAGES:
        known.clear()
    parts = [data[start:end] for start, end in pairwise([0, *ends, len(data)])]
    return [known.get(part) or known.setdefault(part, Page(tree, part)) for part in parts]
