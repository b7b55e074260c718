"""A bounded mapping for the state that the proxy learns."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import takewhile


class LruCache[K, V]:
    """Evicts the least recently used values once their total size exceeds `max_size`."""

    def __init__(self, max_size: int, get_size: Callable[[V], int] = lambda _: 1) -> None:
        self._values: OrderedDict[K, V] = OrderedDict()
        self._remaining_size, self._get_size = max_size, get_size

    def get_or_create(self, key: K, create_value: Callable[[], V]) -> V:
        """Return the value of `key`, which `create_value` supplies if there is none."""
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
            return value
        value = self._values[key] = create_value()
        self._remaining_size -= self._get_size(value)
        while self._remaining_size < 0:
            self._remaining_size += self._get_size(self._values.popitem(last=False)[1])
        return value

    def get_or_create_all(self, keys: Sequence[K], create_value: Callable[[], V]) -> list[V]:
        """Return `get_or_create` of each of `keys`. It is several times faster for the leading keys that exist."""
        values = list(map(self._values.__getitem__, takewhile(self._values.__contains__, keys)))
        deque(map(self._values.move_to_end, keys[: len(values)]), maxlen=0)
        return values + [self.get_or_create(key, create_value) for key in keys[len(values) :]]
