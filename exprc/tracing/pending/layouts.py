"""The memory order that NumPy gives a result, and whether one without axes is a scalar.

NumPy has a different rule for almost each function, as it has for what it refuses. So it is asked: the function is run
on tiny arrays that are laid out as the real ones are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Array, Expr
from exprc.ir.builders import views
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import to_real, tree_map

_LENGTH = 4  # of a tiny array's axes. A second difference leaves two
_FREEDOM = ("ddof", "correction")  # of which NumPy would warn that tiny arrays have too few elements


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The axes from the slowest to the fastest, or None for C order."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    ordered = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
    order = tuple([next(ordered) if axis in long else axis for axis in range(len(shape))])
    return None if order == tuple(range(len(shape))) else order


def memory_order(expr: Expr) -> tuple[int, ...] | None:
    strides = getattr(expr, "_strides", None)
    return order_of(expr._node.shape, strides) if strides else None


def turned(result: Node, order: tuple[int, ...]) -> Node:
    """The result with its axes in this order. A join stays outermost, where it can be written piece by piece."""
    if isinstance(result.operation, ir.Concat):
        pieces = [views.transpose(piece, order) for piece in result.operands]
        return views.concat(pieces, order.index(result.operation.axis))
    return views.transpose(result, order)


def laid_out(result: Expr, order: tuple[int, ...] | None) -> Expr:
    """A new dense array with the result's value."""
    strides, stride = [0] * result.ndim, result.itemsize
    for axis in reversed(order or ()):
        strides[axis], stride = stride, stride * result.shape[axis]
    return Array(result._node, tuple(strides) if order else None)


def as_in_numpy(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    raises: tuple[type[Exception], ...] = (),
) -> Any:
    """What the function gives for tiny operands, or MISSING if it fails with an error that is not among `raises`."""
    if function is operator.getitem:
        args = args[0], tuple(map(_in_range, args[1] if type(args[1]) is tuple else args[1:2]))
    kwargs = {name: value for name, value in kwargs.items() if name not in _FREEDOM}
    try:
        with np.errstate(all="ignore"):
            return function(*tree_map(_tiny, args), **{name: tree_map(_tiny, value) for name, value in kwargs.items()})
    except raises:
        raise
    except Exception:
        return MISSING


def like(result: Expr, sample: Any) -> Expr:
    """The result as a new array that is laid out as the sample is, or as a scalar if that is one."""
    if not result.ndim and not isinstance(sample, np.ndarray):
        return Expr(result._node)
    fits = isinstance(sample, np.ndarray) and sample.ndim == result.ndim
    if fits and all(tiny > 1 or length <= 1 for tiny, length in zip(sample.shape, result.shape, strict=True)):
        return laid_out(result, order_of(result.shape, sample.strides))
    return laid_out(result, memory_order(result))


def _in_range(index: Any) -> Any:
    if type(index) is slice:
        return slice(None)
    if type(index) in (list, tuple, range):
        return np.zeros([min(length, _LENGTH) for length in np.shape(tree_map(_tiny, index))], int)
    return 0 if isinstance(index, int | np.integer) else index


def _tiny(value: Any) -> Any:
    if not isinstance(value, Expr):
        return to_real(value)
    filler = 0 if value.dtype.kind in "iu" else 1  # an index in range, or a weight
    if mutation.is_number(value):
        number = value.dtype.type(filler)
        return number.item() if value._node.type.weak else number
    shape, strides = value.shape, mutation.strides_of(value)
    tiny, tiny_strides = [min(length, _LENGTH) for length in shape], [0] * len(shape)
    reach = tiny_reach = value.itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis)):
        if strides[axis]:
            has_gap = shape[axis] > 1 and strides[axis] != reach
            tiny_strides[axis] = tiny_reach * (2 if has_gap else 1)
            reach, tiny_reach = abs(strides[axis]) * shape[axis], tiny_strides[axis] * max(tiny[axis], 1)
    return np.ndarray(tiny, value.dtype, np.full(tiny_reach // value.itemsize, filler, value.dtype), 0, tiny_strides)
