"""Keeps a dict or a set as one list of entries, in the order in which they were added.

An entry has a key, a value and two positions, where -1 stands for none. The first is that of the next entry in its
bucket. The second has nothing to do with the entry: it is that of the first entry in the bucket of the same number.
"""

from typing import Any

from exprc.tracing.nests.library.markers import bucket_of, leave_to_python

Entries = list[tuple[Any, Any, int, int]]


def _find(entries: Entries, key: Any) -> int:
    position = entries[bucket_of(key, len(entries))][3] if entries else -1
    while position >= 0 and entries[position][0] != key:
        position = entries[position][2]
    return position


def _link(entries: Entries, position: int) -> None:
    key, value, _, first = entries[position]
    bucket = bucket_of(key, len(entries))
    entries[position] = key, value, entries[bucket][3], first
    key, value, following, _ = entries[bucket]
    entries[bucket] = key, value, following, position


def contains(entries: Entries, key: Any) -> bool:
    return _find(entries, key) >= 0


def get(entries: Entries, key: Any, default: Any = None, /) -> Any:
    position = _find(entries, key)
    return entries[position][1] if position >= 0 else default


def get_item(entries: Entries, key: Any) -> Any:
    if (position := _find(entries, key)) < 0:
        leave_to_python(KeyError, key)
    return entries[position][1]


def set_item(entries: Entries, key: Any, value: Any = None, /) -> None:
    """Nothing can take an exit after the first write."""
    if (position := _find(entries, key)) >= 0:
        key, _, following, first = entries[position]
        entries[position] = key, value, following, first
        return
    entries.append((key, value, -1, -1))
    count = len(entries)
    has_more_buckets = count & (count - 1) == 0
    for position in range(count if has_more_buckets else 0):
        entries[position] = entries[position][0], entries[position][1], -1, -1
    for position in range(0 if has_more_buckets else count - 1, count):
        _link(entries, position)


# The host calls these two, to make Python's own objects.


def as_dict(entries: Entries) -> dict[Any, Any]:
    return {entry[0]: entry[1] for entry in entries}


def as_set(entries: Entries) -> set[Any]:
    return {entry[0] for entry in entries}
