"""Many threads may share these caches. They take no lock, so a forked child cannot find one held."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Generic, TypeVar

__traceable__ = True  # jit sees into these functions, because traced code calls them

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
            with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # Another thread got there first.
                del self[next(iter(self))]
        return item


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """This takes no lock. Before Python 3.12, the standard one holds one for all instances while it computes."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))
