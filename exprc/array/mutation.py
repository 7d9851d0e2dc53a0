"""Gives views and writes NumPy's meaning while `jit` traces a function.

The graph has no mutation. A view remembers its *base*, which is the array that owns the memory, and its *path*, which
is the chain of view operations that leads from the base to the view. A write through any view gives the base a new
node, and every view of that base then reads from the new node. The classes of views are in `expr.py`.

Whether NumPy makes a view or a copy depends on strides, so this module also follows the strides that NumPy's arrays
would have. Outside a trace, expressions never change, and `x += y` only names a new one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from exprc.array import requirements, view_strides
from exprc.array.operands import is_expr, node_of
from exprc.array.protocol import active, is_tracing
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders import elementwise, indexing
from exprc.ir.builders.elementwise import apply, check_same_kind
from exprc.ir.builders.grid import own_shape, resolve_grid
from exprc.ir.builders.indexing import Path, Subscript
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import dense_strides
from exprc.support.symbolic import has_sizes

if TYPE_CHECKING:
    from exprc.array.expr import Expr

Strides = tuple[int, ...]  # in bytes


def is_number(expr: Expr) -> bool:
    """Return whether NumPy would have a scalar here, which is immutable, and not an array."""
    return is_expr(expr) and expr._is_number()


def base_of(expr: Expr) -> Expr:
    """Return the array whose memory the expression shows, which may be the expression itself."""
    while (viewed := expr._viewed()) is not None:
        expr = viewed
    return expr._target()


# Strides


def strides_of(expr: Expr) -> Strides:
    """Return the strides that NumPy's array would have."""
    strides: Strides | None = getattr(expr, "_strides", None)
    size = expr._node.dtype.size
    return strides or tuple([stride * size for stride in dense_strides(own_shape(expr._node))])


def is_dense(expr: Expr) -> bool:
    """Return whether NumPy's array would be C-contiguous."""
    if not getattr(expr, "_strides", None) or not expr.size:
        return True
    axes = zip(expr.shape, strides_of(expr), dense_strides(expr.shape), strict=True)
    return all(length == 1 or stride == expr.itemsize * dense_stride for length, stride, dense_stride in axes)


def layout_stand_in(expr: Expr) -> NDArray[np.int8]:
    """Return an array with the expression's shape and strides for NumPy to take views of. It must never be read."""
    return _stand_in(own_shape(expr._node), strides_of(expr))


def _stand_in(shape: tuple[int, ...], strides: Strides) -> NDArray[np.int8]:
    return as_strided(np.empty(1, np.int8), shape, strides)


def path_and_strides(source: Node, source_strides: Strides, view: Node) -> tuple[Path, Strides] | None:
    """Return the path from `source` to a view of it, and the view's strides. Return None if NumPy would copy."""
    chain: list[Node] = []
    while view is not source:
        chain.append(view)
        view = view.operands[0]
    chain.reverse()
    strides = source_strides
    for node in chain:
        next_strides = _strides_after(node, strides)
        if next_strides is None:
            return None
        strides = next_strides
    return cast(Path, tuple([node.operation for node in chain])), strides


def _strides_after(view: Node, operand_strides: Strides) -> Strides | None:
    """Return the strides that NumPy's result of one view operation would have, or None if NumPy would copy."""
    match view.operation:
        case ir.Rearrange(axes):
            return tuple([0 if axis is None else operand_strides[axis] for axis in axes])
        case ir.Slice(parts):
            strides = []
            for stride, part in zip(operand_strides, parts, strict=True):
                if not isinstance(part, int):  # An integer drops its axis.
                    step = part[1] if part else 1
                    strides.append(stride * step)
            return tuple(strides)
    if has_sizes((*view.shape, *view.operands[0].shape, *operand_strides)):  # NumPy would pin them.
        follow = view_strides.broadcast if isinstance(view.operation, ir.Broadcast) else view_strides.reshaped
        return follow(view.operands[0].shape, operand_strides, view.shape, view.dtype.size)
    operand = _stand_in(view.operands[0].shape, operand_strides)
    if isinstance(view.operation, ir.Broadcast):
        return np.broadcast_to(operand, view.shape).strides
    try:
        return tuple(operand.reshape(view.shape, copy=False).strides)
    except ValueError:
        return None


# Writes


def assign(target: Expr, subscript: Subscript, value: Any) -> None:
    """Do `target[subscript] = value`, by giving the target's base a new node. A trace must be running."""
    base, path = target._base_and_path()
    path += subscript.path
    if _is_view_at(value, base, path) and not base._node.typed.is_input:
        return  # This is the last step of `x[1:] += 1`, which has written through the view already.
    if any(isinstance(operation, ir.Broadcast) for operation in cast(tuple[ir.Operation, ...], path)):
        raise ArgumentError("read-only-output", "a broadcast view is read-only.")
    if whole_and_part := base._whole_and_part():
        _assign_part(*whole_and_part, Subscript(path, subscript.indices), node_of(value))
        return
    tracer, before = active.get(), resolve_grid(base._node)
    assert tracer is not None
    base_subscript = Subscript(path, subscript.indices)
    written = indexing.write(before, base_subscript, node_of(value))
    requirements.indices_in_range(base._from_node, before, base_subscript, written)
    if base._viewed() is None:  # Otherwise it is a gathered view, which passes the write on to its parent.
        tracer.note_write(base)
    base._node = written


def _assign_part(whole: Expr, name: str, subscript: Subscript, value: Node) -> None:
    """Write the "real" or "imag" parts of some elements of a complex array, by writing those elements whole."""
    old = indexing.read(whole._node, subscript)
    new = elementwise.cast(value, old.dtype.part)
    parts = [new if part == name else apply(part, old) for part in ("real", "imag")]
    assign(whole, subscript, whole._from_node(apply("from_parts", *parts)))


def _is_view_at(value: Any, base: Expr, path: Path) -> bool:
    if not is_expr(value):
        return False
    value_base, value_path = value._base_and_path()
    return value_base is base and value_path == path


def update(target: Expr, result: Expr) -> Expr:
    """Finish `target += …` or `out=target`, whose new value is `result`, and return what the operation gives."""
    if not is_tracing():
        return target._updated_to(result)
    if target._is_number():
        return result
    if result.ndim > target.ndim:
        raise ShapeError("shape-conflict", f"cannot write shape {own_shape(result._node)} into {target.shape}.")
    check_same_kind(result._node, target._node.dtype)
    assign(target, Subscript(()), result)
    return target


def check_writable(out: Any) -> Expr:
    """Return `out`, the array that one of NumPy's functions is to write to, or raise if it cannot be written."""
    if is_expr(out) and is_tracing() and not out._is_number():
        return out
    raise ArgumentError(
        "untraced-output",
        "an expression can be written into an array only inside a jitted function. Write `a = a + x` for "
        "`a += x`, or use dsl.compute_into.",
    )


def write_output(out: Any, result: Expr) -> Expr:
    """Write a function's result to its argument `out`, and return that."""
    return update(check_writable(out), result)
