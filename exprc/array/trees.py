"""Takes a tree apart into its leaves and its structure, and puts it together again.

A *tree* is a nest of tuples, named tuples, lists and dicts, as in JAX. Anything else is a leaf.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from exprc.errors import LimitError

__traceable__ = True  # jit sees into these functions, because traced code calls them

MAX_DEPTH = 64  # The limit turns a container that holds itself into a clear error.

# A leaf's structure is None. A container's is its type, its keys if it is a dict, and the structure of each item.
# A structure is hashable.
Structure: TypeAlias = tuple[Any, tuple[Any, ...] | None, tuple["Structure", ...]] | None


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> Structure:
    """Append the tree's leaves to `leaves`, and return its structure."""
    kind = type(tree)
    is_dict = issubclass(kind, dict)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if not (is_dict or is_named_tuple or kind is list or kind is tuple):
        leaves.append(tree)
        return None
    if depth > MAX_DEPTH:
        raise LimitError("nesting-limit", f"containers are nested over {MAX_DEPTH} deep, or one holds itself.")
    items = tuple([flatten(item, leaves, depth + 1) for item in (tree.values() if is_dict else tree)])
    if not is_dict:
        return kind, None, items
    # The keys of a module's gradients equal those of any module like it. Each key knows its parameter, so the identity
    # of the first parameter takes the type's place, and tells the two structures apart.
    first_parameter = getattr(next(iter(tree), None), "parameter", None)
    return dict if first_parameter is None else id(first_parameter), tuple(tree), items


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Build a tree of the given structure from the next leaves. Any kind of dict comes back as a plain one."""
    if structure is None:
        return next(leaves)
    kind, keys, item_structures = structure
    items = [unflatten(item, leaves) for item in item_structures]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind is list or kind is tuple else kind(*items)
