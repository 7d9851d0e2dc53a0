"""Spares an array its fill where slices that make up all of it are each added to once.

That is how a gradient comes back through a split, as of queries, keys and values, or of a cell's gates. Whether the
slices leave a gap depends on sizes, so the kernels are not those that a registry has for the same formula.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from exprc.ir.builders.elementwise import apply
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, rewrite, topological, use_counts, with_operands

_Path: TypeAlias = tuple[ir.Rearrange | ir.Slice | ir.Reshape | ir.Gather, ...]


def skip_covered_fills(roots: Sequence[Node]) -> list[Node]:
    """Turn each such addition into a plain write of the sum, and leave the array unset before those."""
    order = topological(roots)
    uses = use_counts(order, roots)
    additions = [node for node in order if _adds_to_slice(node)]
    earlier = {node.operands[0] for node in additions if uses[node.operands[0]] == 1}
    fills: dict[Node, Node] = {}  # This has the filled array under each addition that is to be a write.
    for last in additions:
        chain = _chain_up_to(last, uses) if last not in earlier else []
        if chain and _is_fill(fill := chain[0].operands[0]) and _cover(fill, [*map(_path_of, chain)]):
            fills |= dict.fromkeys(chain, fill)
    if not fills:
        return list(roots)

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in fills:
            return with_operands(node, operands)
        base = make(ir.Mark("unset"), operands[0]) if node.operands[0] is fills[node] else operands[0]
        return make(ir.Scatter(_path_of(node)), base, apply("add", fills[node].operands[0], operands[1]))

    return rewrite(roots, replace)


def _adds_to_slice(node: Node) -> bool:
    """Return whether the node adds floats to a view of its base."""
    match node.operation:
        case ir.Scatter(path, True, "add") if node.dtype.kind == "f" and not node.dtype.is_narrow:
            return not any(isinstance(view, ir.Gather) for view in path)
    return False


def _chain_up_to(last: Node, uses: Mapping[Node, int]) -> list[Node]:
    """Return in their order the additions that lead to this one, and that nothing else reads."""
    chain = [last]
    while _adds_to_slice(base := chain[-1].operands[0]) and uses[base] == 1:
        chain.append(base)
    return chain[::-1]


def _is_fill(node: Node) -> bool:
    match node:
        case Node(ir.Broadcast(), [Node(ir.Cast(), [Node(ir.Scalar())])]):
            return True
    return False


def _path_of(addition: Node) -> _Path:
    assert isinstance(addition.operation, ir.Scatter)
    return addition.operation.path


def _cover(array: Node, paths: Sequence[_Path]) -> bool:
    """Return whether each element of the array is reached through exactly one of these paths of views."""
    if not all(paths):
        return len(paths) == 1
    first = paths[0][0]
    if not isinstance(first, ir.Slice):
        return all(path[0] == first for path in paths) and _cover(make(first, array), [path[1:] for path in paths])
    slices = [path[0] for number, path in enumerate(paths) if all(path[0] != other[0] for other in paths[:number])]
    return _lie_end_to_end(array, slices) and all(
        _cover(make(view, array), [path[1:] for path in paths if path[0] == view]) for view in slices
    )


def _lie_end_to_end(array: Node, views: Sequence[ir.Operation]) -> bool:
    """Return whether the views are runs along one axis of the array, which make up all of it and do not overlap."""
    runs = []
    for view in views:
        parts = view.parts if isinstance(view, ir.Slice) else ()
        match [(axis, part) for axis, part in enumerate(parts) if part is not None]:
            case [(axis, (start, 1, count))]:
                runs.append((axis, start, count))
            case [(axis, int() as start)]:
                runs.append((axis, start, 1))
            case _:
                return False
    end = 0
    for axis, start, count in sorted(runs):
        if axis != runs[0][0] or start != end:
            return False
        end += count
    return end == array.shape[runs[0][0]]
