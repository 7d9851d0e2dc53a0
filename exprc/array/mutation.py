"""NumPy's aliasing while a function is traced: a write through any view makes a new version of its base.

Outside a trace expressions never change, and `x += y` just names a new one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from exprc.array import requirements
from exprc.array.expr import Expr, node_of
from exprc.array.protocol import active, is_tracing
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders import indexing
from exprc.ir.builders.elementwise import check_same_kind
from exprc.ir.builders.grid import own_shape, resolve_grid
from exprc.ir.builders.indexing import Path, Subscript
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import dense_strides


class Array(Expr):
    """An array whose strides are known, in bytes. Even without axes it is no number, and can be written to."""

    __slots__ = ("_strides",)

    def __init__(self, node: Node, strides: tuple[int, ...] | None = None) -> None:
        self._node = node
        self._strides = strides  # None stands for C order


def is_number(expr: Expr) -> bool:
    """Whether NumPy would have a scalar here, which is immutable."""
    return type(expr) is Expr and not expr.ndim


def strides_of(expr: Expr) -> tuple[int, ...]:
    """The strides that NumPy's array would have, in bytes."""
    strides: tuple[int, ...] | None = getattr(expr, "_strides", None)
    size = expr._node.dtype.size
    return strides or tuple([stride * size for stride in dense_strides(own_shape(expr._node))])


def base_of(expr: Expr) -> Expr:
    """The array whose memory the expression shows, which may be the expression itself."""
    while isinstance(expr, _View | _Derived):
        expr = expr._base if isinstance(expr, _View) else expr._parent
    return expr._target()


class _View(Expr):
    __slots__ = ("_base", "_latest", "_path", "_seen", "_strides")

    def __init__(self, base: Expr, path: Path, node: Node, strides: tuple[int, ...]) -> None:
        self._base, self._path, self._strides = base, path, strides
        self._seen, self._latest = base._node, node

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if self._base._node is not self._seen:
            self._seen = self._base._node
            self._latest = indexing.read(self._seen, Subscript(self._path))
        return self._latest


class _Derived(Expr):
    """A view in NumPy that is a gather here. It follows its parent, and writes through `subscript` if it has one."""

    __slots__ = ("_derive", "_latest", "_parent", "_seen", "_strides", "_through")

    def __init__(
        self, parent: Expr, derive: Callable[[Expr], Expr], through: Subscript | None, strides: tuple[int, ...]
    ) -> None:
        self._parent, self._derive, self._through = parent, derive, through
        self._seen, self._strides = parent._node, strides
        self._latest = derive(Expr(self._seen))._node

    @property
    def _node(self) -> Node:
        if self._parent._node is not self._seen:
            self._seen = self._parent._node
            self._latest = self._derive(Expr(self._seen))._node
        return self._latest

    @_node.setter
    def _node(self, node: Node) -> None:
        if self._through is None:
            raise ArgumentError("read-only-output", "this view is read-only. Assign to the array that it shows.")
        assign(self._parent, self._through, Expr(node))


def read_only_view(parent: Expr, derive: Callable[[Expr], Expr], in_numpy: Callable[[Any], Any]) -> Expr:
    """`in_numpy` takes the same view of a real array."""
    derived = derive(parent)
    if not is_tracing():
        return derived
    return _Derived(parent, derive, None, in_numpy(_ghost(own_shape(parent._node), strides_of(parent))).strides)


def picked_view(parent: Expr, subscript: Subscript, key: tuple[Any, ...]) -> Expr:
    """`parent[key]`, where some of the key's integers are computed."""

    def derive(source: Expr) -> Expr:
        return Expr(indexing.read(source._node, subscript))

    if not is_tracing():
        return derive(parent)
    first = tuple([0 if isinstance(item, Node) else item for item in key])
    return _Derived(parent, derive, subscript, _ghost(own_shape(parent._node), strides_of(parent))[first].strides)


def _ghost(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """An array that NumPy can take views of. Its elements are never touched."""
    return as_strided(np.empty(1, np.int8), shape, strides)


def is_dense(expr: Expr) -> bool:
    """Whether NumPy's array would be C-contiguous."""
    if not getattr(expr, "_strides", None) or not expr.size:
        return True
    axes = zip(expr.shape, strides_of(expr), dense_strides(expr.shape), strict=True)
    return all(length == 1 or own == expr.itemsize * usual for length, own, usual in axes)


def view(parent: Expr, source: Node, node: Node) -> Expr:
    """The expression for `node`, which is `source` under some views. `source` is the parent's value."""
    if not is_tracing():
        return Expr(node)
    steps: list[Node] = []
    while (last := steps[-1].operands[0] if steps else node) is not source:
        steps.append(last)
    strides: tuple[int, ...] | None = strides_of(parent)
    for step in reversed(steps):
        strides = _strides_after(step, strides)
        if strides is None:
            return Expr(node)
    base, path = _base_and_path(parent)
    return _View(base, path + cast(Path, tuple([step.operation for step in reversed(steps)])), node, strides or ())


def _base_and_path(expr: Expr) -> tuple[Expr, Path]:
    return (expr._base, expr._path) if isinstance(expr, _View) else (expr._target(), ())


def _strides_after(step: Node, strides: Any) -> tuple[int, ...] | None:
    """The strides that NumPy's view would have, or None where NumPy would copy."""
    match step.operation:
        case ir.Rearrange(axes):
            return tuple([0 if axis is None else strides[axis] for axis in axes])
        case ir.Slice(parts):
            return tuple(
                [s * (p[1] if p else 1) for s, p in zip(strides, parts, strict=True) if not isinstance(p, int)]
            )
    ghost = _ghost(step.operands[0].shape, strides)
    if isinstance(step.operation, ir.Broadcast):
        return np.broadcast_to(ghost, step.shape).strides
    try:
        return tuple(ghost.reshape(step.shape, copy=False).strides)
    except ValueError:
        return None


def assign(target: Expr, subscript: Subscript, value: Any) -> None:
    base, path = _base_and_path(target)
    path += subscript.path
    is_itself = isinstance(value, Expr) and _base_and_path(value)[0] is base and _base_and_path(value)[1] == path
    if is_itself and not base._node.typed.is_input:
        return  # the last step of `x[1:] += 1`, which has written through the view already
    if any(isinstance(step, ir.Broadcast) for step in cast(tuple[ir.Operation, ...], path)):
        raise ArgumentError("read-only-output", "a broadcast view is read-only.")
    tracer, before = active.get(), resolve_grid(base._node)
    assert tracer is not None
    written = indexing.write(before, Subscript(path, subscript.indices), node_of(value))
    requirements.indices_in_range(before, Subscript(path, subscript.indices), written)
    if not isinstance(base, _Derived):  # which passes the write on to its parent
        tracer.note_write(base)
    base._node = written


def update(target: Expr, result: Expr) -> Expr:
    """`target += …`, or `out=target`, whose value is `result`."""
    if not is_tracing():
        return target._updated_to(result)
    if is_number(target):
        return result
    if result.ndim > target.ndim:
        raise ShapeError("shape-conflict", f"cannot write shape {own_shape(result._node)} into {target.shape}.")
    check_same_kind(result._node, target._node.dtype)
    assign(target, Subscript(()), result)
    return target
