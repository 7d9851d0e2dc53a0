"""Which values a gradient is being taken through, at this moment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from exprc.array.protocol import builds
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, topological

__traceable__ = True  # jit sees into these functions, because traced code calls them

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


def norm_root(squares: Node) -> Node:
    """Outside a gradient it is a plain `sqrt`, which other engines know by name."""
    return apply("norm_root" if is_differentiating() else "sqrt", squares)


def flat_at_zero(length: Node) -> Node:
    """For a norm of any order, which has a corner at 0. Of the slopes there, 0 leaves a minimum alone."""
    if not is_differentiating():
        return length
    return apply("where", apply("equal", promote_to(length, length.dtype.arithmetic), 0.0), 0.0, length)
