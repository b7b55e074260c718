"""Values on some nodes of a prefix tree, looked up by the nearest ancestor."""

from bisect import bisect_left, insort
from itertools import islice

from cachebill.core.tree import MAX_STEPS_WITHOUT_SHORTCUT, ROOT, PrefixTree


class NodeValues(dict[int, int]):
    """A number for each of some nodes. No key is ever deleted."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._sorted_nodes: list[int] = []
        self._shortcuts: dict[int, int] = {}
        """By the first node of a chain that is far below any value, the nearest node above it that has one."""
        self._last_shortcut_start = ROOT

    def find_nearest(self, node: int) -> int:
        """Return the first of `node` and its ancestors that has a value, or `ROOT`."""
        if node in self:
            return node
        sorted_nodes, nearest, starts = self._sorted_nodes, ROOT, []
        for new_node in sorted(islice(reversed(self), len(self) - len(sorted_nodes))):
            insort(sorted_nodes, new_node)
            if new_node < self._last_shortcut_start:
                self._shortcuts, self._last_shortcut_start = {}, ROOT
        for nodes in self._tree.iter_chains(node):
            index = bisect_left(sorted_nodes, nodes.stop)
            if index and sorted_nodes[index - 1] >= nodes.start:
                nearest = sorted_nodes[index - 1]
                break
            if nodes.start in self._shortcuts:
                nearest = self._shortcuts[nodes.start]
                break
            starts.append(nodes.start)
        if len(starts) > MAX_STEPS_WITHOUT_SHORTCUT:
            self._shortcuts.update(dict.fromkeys(starts, nearest))
            self._last_shortcut_start = max(self._last_shortcut_start, starts[0])
        return nearest
