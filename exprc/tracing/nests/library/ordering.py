"""Stands for `sorted`, `list.sort`, `bisect`, and `min` and `max` with a key. Each function takes a list."""

from typing import Any

from exprc.tracing.nests.library.markers import leave_to_python

Items = list[Any]


def _order_of(keys: Items, reverse: bool) -> list[int]:
    """Return the positions of the keys in a stable order, by merging runs of growing length."""
    for key in keys:
        if (key,) != (key,):  # A kernel leaves a NaN to Python here, since the order then depends on the algorithm.
            leave_to_python(sorted, keys)
    size = len(keys)
    order, merged, width = list(range(size)), [0] * size, 1
    while width < size:
        for start in range(0, size, 2 * width):
            middle, end = min(start + width, size), min(start + 2 * width, size)
            left, right = start, middle
            for place in range(start, end):
                takes_right = right < end
                if takes_right and left < middle:
                    earlier, later = keys[order[left]], keys[order[right]]
                    takes_right = bool(earlier < later if reverse else later < earlier)
                merged[place] = order[right if takes_right else left]
                left, right = left + (not takes_right), right + takes_right
        order, merged, width = merged, order, 2 * width
    return order


def in_order(items: Items, /, *, key: Any = None, reverse: bool = False) -> Items:
    assert reverse is True or reverse is False  # What else Python takes for it depends on its version.
    keys = items if key is None else [key(item) for item in items]
    return [items[position] for position in _order_of(keys, reverse)]


def replace_all(items: Items, others: Items) -> None:
    for position in range(len(items)):
        items[position] = others[position]


def least(items: Items, /, *, key: Any) -> Any:
    found, best = 0, key(items[0])
    for position in range(1, len(items)):
        if (value := key(items[position])) < best:
            found, best = position, value
    return items[found]


def greatest(items: Items, /, *, key: Any) -> Any:
    found, best = 0, key(items[0])
    for position in range(1, len(items)):
        if (value := key(items[position])) > best:
            found, best = position, value
    return items[found]


def bisect_left(items: Any, wanted: Any, /) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if items[middle] < wanted else (low, middle)
    return low


def bisect_right(items: Any, wanted: Any, /) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if wanted < items[middle] else (middle + 1, high)
    return low
