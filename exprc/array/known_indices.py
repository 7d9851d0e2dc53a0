"""Recognises the arrays of indices with which quantised weights are decoded, since those need no check.

`scales[:, np.arange(k) // 32]` repeats each scale, and `table[codes & 15]` cannot leave a table of 16 entries.
"""

from exprc.array import constants
from exprc.array.protocol import is_tracing
from exprc.ir.builders import indexing, views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT32, INT64
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.nodes import Node

_MAX_DEPTH = 10  # A formula of indices is followed only so far.


def fixed_integer(node: Node) -> int | None:
    """Return the value of a node that is a Python integer, unless a replay might find another one there."""
    is_integer = isinstance(node.operation, ir.Scalar) and type(node.value) is int
    return node.value if is_integer and (not is_tracing() or constants.is_constant(node)) else None


def read_as_repeats(source: Node, subscript: indexing.Subscript) -> Node | None:
    """Return `source[subscript]` as a view, or None unless its indices are an `arange` divided by a number."""
    *path, gather = subscript.path
    indices, *others = subscript.indices
    match indices:
        case Node(ir.Elementwise(Op("floor_divide" | "right_shift" as name)), (counter, divisor)) if not others:
            number = fixed_integer(divisor)
        case _:
            return None
    while isinstance(counter.operation, ir.Cast) and counter.dtype in (INT32, INT64):
        (counter,) = counter.operands
    if not isinstance(counter.operation, ir.Iota) or number is None or not 0 < number < 1 << 31:
        return None
    assert isinstance(gather, ir.Gather)
    (length,), axis, times = counter.shape, gather.axis, number if name == "floor_divide" else 1 << min(number, 31)
    source, count = indexing.read(source, indexing.Subscript(tuple(path))), -(-length // times)
    if not times < length < 1 << 31 or count > source.shape[axis]:
        return None
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    once = views.expand_dims(views.slice_axis(source, axis, 0, count), axis + 1)
    repeated = views.broadcast_to(once, (*before, count, times, *after))
    return views.slice_axis(views.reshape(repeated, (*before, count * times, *after)), axis, 0, length)


def are_in_range(source: Node, subscript: indexing.Subscript) -> bool:
    """Return whether masks and shifts keep the subscript's indices inside `source`, whatever the data."""
    *path, gather = subscript.path
    assert isinstance(gather, ir.Gather)
    greatest = [_greatest(index, _MAX_DEPTH) for index in subscript.indices]
    if None in greatest:
        return False
    lengths = indexing.read(source, indexing.Subscript(tuple(path))).shape[gather.axis :]
    return all(most is not None and most < length for most, length in zip(greatest, lengths, strict=False))


def _greatest(node: Node, depth: int) -> int | None:
    """Return a bound on the elements of an integer node, or None if one of them may be negative."""
    if not node.dtype.is_integer:
        return None
    least, greatest = node.dtype.limits
    bound = _bound_of_formula(node, depth - 1) if depth and not node.type.grid else None
    return bound if bound is not None and 0 <= bound <= greatest else greatest if least == 0 else None


def _bound_of_formula(node: Node, depth: int) -> int | None:
    match node.operation:
        case ir.Cast() | ir.Reshape() | ir.Rearrange() | ir.Slice() | ir.Broadcast():
            return _greatest(node.operands[0], depth)
        case ir.Concat():
            bounds = [_greatest(piece, min(depth, _MAX_DEPTH // 2)) for piece in node.operands]
            return None if None in bounds else max(bound or 0 for bound in bounds)
        case ir.Elementwise(Op("bitwise_and")):
            return min([mask for x in node.operands if (mask := fixed_integer(x)) is not None], default=None)
        case ir.Elementwise(Op("remainder" | "floor_divide" | "right_shift" as name)):
            number = fixed_integer(node.operands[1])
            if number is None or not 0 < number <= node.dtype.limits[1]:
                return None
            if name == "remainder":
                return number - 1
            whole = _greatest(node.operands[0], depth)
            return None if whole is None else whole // number if name == "floor_divide" else whole >> number
    return None
