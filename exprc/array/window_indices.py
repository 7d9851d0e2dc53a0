"""Recognises `x[np.arange(m)[:, None] * step + np.arange(n)]`, which is a common way to take windows in NumPy.

Such a subscript becomes a view of windows, which needs no array of indices and no check of them.
"""

from exprc.array.known_indices import fixed_integer
from exprc.ir.builders import indexing
from exprc.ir.builders.views import rearrange
from exprc.ir.builders.windows import windows_from
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT64
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.nodes import Node

_MAX_DEPTH = 10  # A formula of indices that is nested more deeply stays a gather.
_MAX_NUMBER = 1 << 31  # Python's arithmetic on larger numbers might not wrap around as that of the indices does.


def read_as_windows(source: Node, subscript: indexing.Subscript) -> Node | None:
    """Return `source[subscript]` as a view of windows, or None unless its indices are those of windows in range."""
    *views, gather = subscript.path
    indices, *others = subscript.indices
    if others or indices.ndim != 2 or 0 in indices.shape or not (formula := _affine(indices, _MAX_DEPTH)):
        return None
    assert isinstance(gather, ir.Gather)
    (start, step, dilation), (count, width), axis = formula, indices.shape, gather.axis
    if start < 0 or step < 1 or dilation < 1:
        return None
    source, view = indexing.read(source, indexing.Subscript(tuple(views))), ir.Window(axis, width, step, dilation)
    if start + (count - 1) * step + view.span > source.shape[axis]:
        return None
    order = [*range(axis + 1), source.ndim, *range(axis + 1, source.ndim)]
    return rearrange(windows_from(source, view, start, count), order)


def _affine(node: Node, depth: int) -> list[int] | None:
    """Return the node's first element and then its step along each axis, or None if no such numbers describe it."""
    if not depth or node.dtype is not INT64 or node.type.grid:
        return None
    parts = []
    for operand in node.operands:
        if (part := _affine(operand, depth - 1)) is None or max(map(abs, part)) > _MAX_NUMBER:
            return None
        parts.append(part if isinstance(node.operation, ir.Rearrange) else _broadcast(part, operand, node))
    match node.operation:
        case ir.Scalar() if (number := fixed_integer(node)) is not None:
            return [number]
        case ir.Iota():
            return [0, 1]
        case ir.Cast():
            return parts[0]
        case ir.Rearrange(axes):
            return [parts[0][0], *[0 if axis is None else parts[0][axis + 1] for axis in axes]]
        case ir.Elementwise(Op("add")):
            return [left + right for left, right in zip(*parts, strict=True)]
        case ir.Elementwise(Op("subtract")):
            return [left - right for left, right in zip(*parts, strict=True)]
        case ir.Elementwise(Op("multiply")):
            factor, other = sorted(parts, key=lambda part: any(part[1:]))
            return None if any(factor[1:]) else [factor[0] * number for number in other]
    return None


def _broadcast(formula: list[int], operand: Node, reader: Node) -> list[int]:
    """Return an operand's formula with a step for each axis of its reader."""
    first, *steps = formula
    missing = reader.ndim - operand.ndim
    lengths = zip(steps, operand.shape, reader.shape[missing:], strict=False)
    return [first, *[0] * missing, *[step and (step if own == whole else 0) for step, own, whole in lengths]]
