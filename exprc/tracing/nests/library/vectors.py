"""Stands for NumPy's functions of vectors. A loop on a few elements spends most of its time on calling them."""

from typing import Any

from numpy import count_nonzero, empty, float64, intp, median, sort

from exprc.tracing.nests.library.markers import on_host

FEW = 32  # NumPy sorts more elements than this sooner than an insertion sort does.


def flat_nonzero(vector: Any, /) -> Any:
    found, count = empty(count_nonzero(vector), intp), 0
    for position in range(len(vector)):
        if vector[position]:
            found[count] = position
            count += 1
    return found


def nonzero(vector: Any, /) -> Any:
    return (flat_nonzero(vector),)


def under_mask(vector: Any, mask: Any, /) -> Any:
    assert len(vector) == len(mask)
    return vector[flat_nonzero(mask)]


def _by_insertion(vector: Any) -> Any:
    result = empty(len(vector), vector.dtype)
    for position in range(len(vector)):
        item, place = vector[position], position
        while place > 0 and item == item and not result[place - 1] <= item:  # NaNs go last.
            result[place] = result[place - 1]
            place -= 1
        result[place] = item
    return result


def in_order(vector: Any, /) -> Any:
    return _by_insertion(vector) if len(vector) <= FEW else on_host(sort, vector)


def middle(vector: Any, /) -> Any:
    count = len(vector)
    if not 0 < count <= FEW:
        return on_host(median, vector)
    ordered = _by_insertion(vector)
    first = (count - 1) // 2 if ordered[-1] == ordered[-1] else count - 1
    return ordered[first : max(first, count // 2) + 1].mean()


def running_sum(vector: Any, /) -> Any:
    result = vector.copy()
    for position in range(1, len(result)):
        result[position] += result[position - 1]
    return result


def cross(a: Any, b: Any, /) -> Any:
    assert len(a) == len(b) == 3
    result = empty(3, float64)
    result[0] = a[1] * b[2] - a[2] * b[1]
    result[1] = a[2] * b[0] - a[0] * b[2]
    result[2] = a[0] * b[1] - a[1] * b[0]
    return result


def search_sorted(vector: Any, wanted: Any, /, side: str = "left") -> Any:
    assert wanted == wanted
    assert side in ("left", "right")
    low, high = 0, len(vector)
    while low < high:
        place = (low + high) >> 1
        is_before = vector[place] < wanted if side == "left" else vector[place] <= wanted
        low, high = (place + 1, high) if is_before else (low, place)
    return intp(low)
