"""NumPy's reductions and matrix product, written with the IR's `Reduce`, `ArgReduce` and `Matmul`."""

import math
from typing import Any

from exprc.errors import ShapeError
from exprc.ir.builders import complex_numbers
from exprc.ir.builders.arguments import axes_of, axis_of
from exprc.ir.builders.elementwise import apply, cast, promote_to, scalar, squared_magnitude
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.views import expand_dims, rearrange, reshape
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT8, DType
from exprc.ir.graph.elementwise.dtype_rules import promote
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.nodes import Node, make
from exprc.support.symbolic import computed


def _axes(node: Node, axis: Any) -> tuple[int, ...]:
    return tuple(range(node.ndim)) if axis is None else tuple(sorted(axes_of(axis, node.ndim)))


def _reduce(op: str, node: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    if node.dtype is BOOL:  # A logical or is the maximum of the bytes, and a logical and is their minimum.
        as_bytes = "maximum" if op in ("add", "maximum") else "minimum"
        return cast(_reduce(as_bytes, cast(node, UINT8), axes, keepdims), BOOL)
    if node.dtype.is_complex and op == "multiply":
        reduced = complex_numbers.product(node, axes)
    else:
        reduced = make(ir.Reduce(OPS[op], axes), node)
    return expand_dims(reduced, axes) if keepdims else reduced


def total_dtype(dtype: DType) -> DType:
    """Return the dtype of a sum or a product. Integers and bools widen to 64 bits, as in NumPy."""
    return dtype if dtype.is_inexact else dtype.widest


def accumulate(op: str, node: Node, axis: Any, keepdims: bool, dtype: DType | None = None) -> Node:
    """Return the sum, if `op` is "add", or the product, if it is "multiply"."""
    dtype = dtype or total_dtype(node.dtype)
    return _reduce(op, promote_to(resolve_grid(node), dtype), _axes(node, axis), keepdims)


def extreme(op: str, node: Node, axis: Any, keepdims: bool) -> Node:
    """Return the maximum or minimum, as `op` says."""
    node, axes = resolve_grid(node), _axes(node, axis)
    _check_not_empty(op, node, axes, axis)
    return _reduce(op, node, axes, keepdims)


def index_of_extreme(op: str, node: Node, axis: Any, keepdims: bool) -> Node:
    """Return the first index of a NaN, or else of the maximum or minimum, as `argmax` and `argmin` do."""
    if axis is None:
        index = index_of_extreme(op, reshape(node, -1), 0, False)
        return rearrange(index, [None] * node.ndim) if keepdims else index
    node, axis = resolve_grid(node), axis_of(axis, node.ndim)
    _check_not_empty(op, node, (axis,), axis)
    index = make(ir.ArgReduce(OPS[op], axis), node, scalar(node.shape[axis]))
    return expand_dims(index, axis) if keepdims else index


def _check_not_empty(op: str, node: Node, axes: tuple[int, ...], given_axis: Any) -> None:
    if any(node.shape[axis] == 0 for axis in axes):
        raise ShapeError("empty-reduction", f"there is no {op} of nothing: shape {node.shape}, axis {given_axis}.")


def mean(node: Node, axis: Any, keepdims: bool, dtype: DType | None = None, ddof: float = 0) -> Node:
    node = resolve_grid(node)
    dtype = dtype or (node.dtype if node.dtype.is_inexact else FLOAT64)
    count = math.prod(node.shape[k] for k in _axes(node, axis))
    total = accumulate("add", node, axis, keepdims, dtype)
    return promote_to(apply("divide", total, computed(float, max(count - ddof, 0))), dtype)


def variance(node: Node, axis: Any, keepdims: bool, dtype: DType | None = None, ddof: float = 0) -> Node:
    """Return the variance. It takes two passes, which stays accurate when the mean is far from zero."""
    deviation = apply("subtract", resolve_grid(node), mean(node, axis, True, dtype))
    return mean(squared_magnitude(deviation), axis, keepdims, dtype, ddof)


def matmul(left: Node, right: Node) -> Node:
    """Return `left @ right`. A vector counts as a row on the left, and as a column on the right."""
    left, right = resolve_grid(left), resolve_grid(right)
    if not (left.ndim and right.ndim):
        raise ShapeError("shape-conflict", f"cannot multiply matrices {left.shape} and {right.shape}. Use * to scale.")
    dtype = promote([left.type, right.type])
    # Narrow integers wrap to the same bits from int32, and a sum of ones in float32 never returns to zero.
    if dtype is BOOL:
        working = FLOAT32
    elif dtype.is_integer and dtype.size < 4:
        working = INT32
    else:
        working = dtype
    product = make(
        ir.Matmul(),
        promote_to(expand_dims(left, 0) if left.ndim == 1 else left, working),
        promote_to(expand_dims(right, 1) if right.ndim == 1 else right, working),
    )
    added = []  # These are the axes that a vector was given to make it a matrix.
    if left.ndim == 1:
        added.append(product.ndim - 2)
    if right.ndim == 1:
        added.append(product.ndim - 1)
    if added:
        product = rearrange(product, [axis for axis in range(product.ndim) if axis not in added])
    return promote_to(product, dtype)
