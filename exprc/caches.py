"""A cache with a bound, for many threads."""

import contextlib
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedCache(dict[Key, Item], Generic[Key, Item]):
    """Read it as a dict, at a dict's speed. `keep` drops the oldest entries to stay within the bound."""

    def __init__(self, bound: int) -> None:
        super().__init__()
        self._bound = bound

    def keep(self, key: Key, item: Item) -> Item:
        self[key] = item
        while len(self) > self._bound:
            with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # another thread got there first
                del self[next(iter(self))]
        return item
