"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from exprc.errors import LimitError

__traceable__ = True  # jit sees into these functions, because traced code calls them

MAX_DEPTH = 64

# None for a leaf, else the container's type, a dict's keys, and the structure of each item. Hashable.
Structure: TypeAlias = tuple[Any, tuple[Any, ...] | None, tuple["Structure", ...]] | None


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> Structure:
    kind = type(tree)
    is_dict = issubclass(kind, dict)
    if not (is_dict or kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields"))):
        leaves.append(tree)
        return None
    if depth > MAX_DEPTH:
        raise LimitError("nesting-limit", f"containers are nested over {MAX_DEPTH} deep, or one holds itself.")
    items = tuple([flatten(item, leaves, depth + 1) for item in (tree.values() if is_dict else tree)])
    if is_dict and (owner := getattr(next(iter(tree), None), "parameter", None)) is not None:
        return id(owner), tuple(tree), items  # a module's gradients, whose keys equal those of any like module
    return dict if is_dict else kind, tuple(tree) if is_dict else None, items


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    items = [unflatten(item, leaves) for item in inner]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind is list or kind is tuple else kind(*items)
