"""NumPy's aliasing while a function is traced: a write through any view makes a new version of its base.

Outside a trace expressions never change, and `x += y` just names a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from exprc.dsl.expr import Expr, node_of
from exprc.errors import ArgumentError, ShapeError
from exprc.ir import operations as ir
from exprc.ir.build import indexing
from exprc.ir.build.elementwise import check_same_kind
from exprc.ir.build.grid import own_shape, settled
from exprc.ir.build.indexing import Path, Subscript
from exprc.ir.nodes import Node
from exprc.ir.types import dense_strides

# While tracing: the expressions written to so far, each with the node that it had before.
_written: ContextVar[list[tuple[Expr, Node]] | None] = ContextVar("written", default=None)


def is_tracing() -> bool:
    return _written.get() is not None


@contextmanager
def tracing() -> Iterator[None]:
    """Afterwards every expression is as it was, so one that outlives the trace holds nothing of it."""
    written: list[tuple[Expr, Node]] = []
    token = _written.set(written)
    try:
        yield
    finally:
        _written.reset(token)
        for expr, node in reversed(written):
            expr._node = node


class Array(Expr):
    """What one of NumPy's makers gives. Even without axes it is no number, and can be written to."""

    __slots__ = ()


def is_number(expr: Expr) -> bool:
    """Whether NumPy would have a scalar here, which is immutable."""
    return type(expr) is Expr and not expr.ndim


class Argument(Expr):
    """An array of the caller's. Writes to it are written back."""

    __slots__ = ("_latest", "_number", "_outdated", "_same", "_sharing", "_strides")

    def __init__(self, number: int, leaf: Node, strides: tuple[int, ...]) -> None:
        self._number = number
        self._latest = leaf
        self._strides = strides
        self._outdated = False
        self._same: list[Argument] = []  # other arguments that are this very array
        self._sharing: list[Argument] = []  # and those that overlap it in any other way

    @property
    def _node(self) -> Node:
        if self._outdated:
            raise ArgumentError(
                "arguments-overlap",
                "this array is used after a write to another argument that overlaps it. "
                "Pass their common base and slice it inside the function.",
            )
        return self._latest

    @_node.setter
    def _node(self, node: Node) -> None:
        for argument in (self, *self._same):
            argument._latest = node
        for argument in self._sharing:
            argument._outdated = True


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

    __slots__ = ("_derive", "_latest", "_parent", "_seen", "_through")

    def __init__(self, parent: Expr, derive: Callable[[Expr], Expr], through: Subscript | None) -> None:
        self._parent, self._derive, self._through = parent, derive, through
        self._seen = parent._node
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


def read_only_view(parent: Expr, derive: Callable[[Expr], Expr]) -> Expr:
    return _Derived(parent, derive, None) if is_tracing() else derive(parent)


def picked_view(parent: Expr, subscript: Subscript) -> Expr:
    """`parent[i]`, where `i` is computed."""

    def derive(source: Expr) -> Expr:
        return Expr(indexing.read(source._node, subscript))

    return _Derived(parent, derive, subscript) if is_tracing() else derive(parent)


def is_dense(expr: Expr) -> bool:
    """Whether NumPy's array would be C-contiguous. A result of arithmetic counts as such."""
    if not (strides := getattr(expr, "_strides", None)):
        return True
    dense, base = dense_strides(expr.shape), _base_and_path(expr)[0]
    unit = expr.dtype.itemsize if isinstance(base, Argument) and base._strides else 1
    return all(
        length == 1 or own == unit * usual for length, own, usual in zip(expr.shape, strides, dense, strict=True)
    )


def view(parent: Expr, source: Node, node: Node) -> Expr:
    """The expression for `node`, which is `source` under some views. `source` is the parent's value."""
    if not is_tracing():
        return Expr(node)
    steps: list[Node] = []
    while (last := steps[-1].operands[0] if steps else node) is not source:
        steps.append(last)
    strides: tuple[int, ...] | None = getattr(parent, "_strides", None) or dense_strides(source.shape)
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
    ghost = as_strided(np.empty(1, np.int8), step.operands[0].shape, strides)  # its elements are never touched
    if isinstance(step.operation, ir.Broadcast):
        return np.broadcast_to(ghost, step.shape).strides
    try:
        return ghost.reshape(step.shape, copy=False).strides
    except ValueError:
        return None


def assign(target: Expr, subscript: Subscript, value: Any) -> None:
    base, path = _base_and_path(target)
    path += subscript.path
    if isinstance(value, Expr) and _base_and_path(value)[0] is base and _base_and_path(value)[1] == path:
        return  # the last step of `x[1:] += 1`, which has written through the view already
    if any(isinstance(step, ir.Broadcast) for step in cast(tuple[ir.Operation, ...], path)):
        raise ArgumentError("read-only-output", "a broadcast view is read-only.")
    written, before = _written.get(), base._node
    assert written is not None
    base._node = indexing.write(settled(before), Subscript(path, subscript.indices), node_of(value))
    if not isinstance(base, Argument | _Derived):
        written.append((base, before))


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
