"""Which values a gradient is being taken through, at this moment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from exprc.array.expr import Expr, node_of
from exprc.array.protocol import builds
from exprc.ir import operations as ir
from exprc.ir.build.elementwise import apply, promote_to
from exprc.ir.nodes import Node, make, topological
from exprc.ir.ops import promote

_CONSTANT, _COTANGENT = ir.Mark("constant"), ir.Mark("cotangent")

# The variables of each gradient whose function is running, and the cotangent of each running `backward`.
open_marks: ContextVar[tuple[Node, ...] | None] = ContextVar("open_marks", default=None)


@contextmanager
def differentiating(marks: Sequence[Node]) -> Iterator[None]:
    token = open_marks.set((*(open_marks.get() or ()), *marks))
    try:
        yield
    finally:
        open_marks.reset(token)


@builds
def is_differentiating() -> bool:
    return open_marks.get() is not None


def without_value(roots: Sequence[Node]) -> set[Node]:
    """The nodes under `roots` that depend on a gradient which only the backward pass will know."""
    found = {mark for mark in open_marks.get() or () if mark.operation == _COTANGENT}
    for node in topological(roots) if found else ():
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def with_history(roots: Sequence[Node]) -> set[Node]:
    """The nodes under `roots` that an array of their values cannot replace, because a gradient would be lost."""
    found = set(open_marks.get() or ())
    for node in topological(roots) if found else ():
        if node.dtype.kind == "f" and node.operation != _CONSTANT and not found.isdisjoint(node.operands):
            found.add(node)
    return found | without_value(roots)


def only_where(mask: Any, x: Any, among: Sequence[Any] = ()) -> Any:
    """`x`, for a formula that is computed everywhere and used under `mask`. Elsewhere its slope may be NaN.

    `among` are all of the formula's operands, which give a Python float its type.
    """
    if not (is_differentiating() and isinstance(x, Expr) and x._node.dtype.kind == "f"):
        return x
    node = promote_to(x._node, promote([node_of(y).type for y in (x, *among)])) if x._node.type.weak else x._node
    return Expr(apply("where", node_of(mask), node, make(_CONSTANT, node)))
