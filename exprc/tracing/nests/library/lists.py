"""Stands for the methods of lists that need a loop, and for `heapq`. Each leaves a list just as CPython's own would."""

import heapq
from typing import Any

from exprc.tracing.nests.library.markers import leave_to_python

Items = list[Any]


def copy(items: Items) -> Items:
    return list(items)


def sliced(items: Items, start: int, step: int, count: int) -> Items:
    return [items[start + step * number] for number in range(count)]


def concatenated(first: Items, second: Items) -> Items:
    result = list(first)
    extend(result, second)
    return result


def extend(items: Items, more: Any) -> None:
    for _, item in zip(range(len(more)), more, strict=False):  # The two may be one list.
        items.append(item)


def contains(items: Items, wanted: Any) -> bool:
    return any((item,) == (wanted,) for item in items)  # Tuples compare as `in` does, first by identity.


def count(items: Items, wanted: Any) -> int:
    return sum((item,) == (wanted,) for item in items)


def index(items: Items, wanted: Any) -> int:
    for position, item in enumerate(items):
        if (item,) == (wanted,):
            return position
    return leave_to_python(items.index, wanted)  # type: ignore[no-any-return]


def remove(items: Items, unwanted: Any) -> None:
    if unwanted in items:
        pop(items, index(items, unwanted))
    else:
        leave_to_python(items.remove, unwanted)


def pop(items: Items, position: int) -> Any:
    if not -len(items) <= position < len(items):
        return leave_to_python(items.pop, position)
    taken = items[position]
    for place in range(position % len(items) + 1, len(items)):
        items[place - 1] = items[place]
    items.pop()
    return taken


def insert(items: Items, position: int, item: Any) -> None:
    first = min(position if position >= 0 else max(position + len(items), 0), len(items))
    items.append(item)
    for place in range(len(items) - 1, first, -1):
        items[place] = items[place - 1]
    items[first] = item


def reverse(items: Items) -> None:
    for low in range(len(items) // 2):
        items[low], items[-1 - low] = items[-1 - low], items[low]


def clear(items: Items) -> None:
    while items:
        items.pop()


def _rise(heap: Items, top: int, place: int) -> None:
    """Swap an item with its parent for as long as it is the smaller, but not past the place `top`."""
    while place > top and heap[place] < heap[(place - 1) >> 1]:
        parent = (place - 1) >> 1
        heap[parent], heap[place] = heap[place], heap[parent]
        place = parent


def _settle(heap: Items, top: int) -> None:
    """Move an item down to a leaf along the smaller children, and then up to where it belongs."""
    place, size = top, len(heap)
    while (child := 2 * place + 1) < size:
        if child + 1 < size and not heap[child] < heap[child + 1]:
            child += 1
        heap[place], heap[child] = heap[child], heap[place]
        place = child
    _rise(heap, top, place)


def heappush(heap: Items, item: Any, /) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1)


def heappop(heap: Items, /) -> Any:
    if not heap:
        return leave_to_python(heapq.heappop, heap)
    last = heap.pop()
    if not heap:
        return last
    least, heap[0] = heap[0], last
    _settle(heap, 0)
    return least


def heapify(heap: Items, /) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _settle(heap, top)


METHODS = {each.__name__: each for each in (copy, extend, count, index, remove, pop, insert, reverse, clear)}
FUNCTIONS: dict[Any, Any] = {heapq.heappush: heappush, heapq.heappop: heappop, heapq.heapify: heapify}
