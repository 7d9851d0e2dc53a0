"""This module tracks the gradients that are being taken, and finds the values that they pass through."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from exprc.array.protocol import builds
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, topological

__traceable__ = True  # jit sees into these functions, because traced code calls them

_CONSTANT, _COTANGENT = ir.Mark("constant"), ir.Mark("cotangent")

# This has the variables of each gradient whose function is running, and the cotangent of each running `backward`.
open_marks: ContextVar[tuple[Node, ...] | None] = ContextVar("open_marks", default=None)


@contextmanager
def differentiating(marks: Sequence[Node]) -> Iterator[None]:
    """Add these marks to `open_marks` for the length of the block."""
    token = open_marks.set((*(open_marks.get() or ()), *marks))
    try:
        yield
    finally:
        open_marks.reset(token)


@builds
def is_differentiating() -> bool:
    """Return whether the caller runs inside a function that is being differentiated, or inside a `backward`."""
    return open_marks.get() is not None


def without_value(roots: Sequence[Node]) -> set[Node]:
    """Return the nodes under `roots` that depend on a gradient which only the backward pass will know."""
    found = {mark for mark in open_marks.get() or () if mark.operation == _COTANGENT}
    for node in topological(roots) if found else ():
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def with_history(roots: Sequence[Node]) -> set[Node]:
    """Return the nodes under `roots` that an array of their values cannot replace, because a gradient would be lost."""
    found = set(open_marks.get() or ())
    for node in topological(roots) if found else ():
        passes_gradient = node.dtype.is_inexact and node.operation != _CONSTANT
        if passes_gradient and not found.isdisjoint(node.operands):
            found.add(node)
    return found | without_value(roots)


def norm_root(squares: Node) -> Node:
    """Return the root of a sum of squares, with a slope of 0 at 0.

    Outside a gradient it is a plain `sqrt`, which other engines know by name.
    """
    return apply("norm_root" if is_differentiating() else "sqrt", squares)


def flat_at_zero(length: Node) -> Node:
    """Give a norm of any order a slope of 0 where it is 0.

    A norm has a corner there. Of the slopes that the corner allows, 0 leaves a minimum alone.
    """
    if not is_differentiating():
        return length
    return apply("where", apply("equal", promote_to(length, length.dtype.arithmetic), 0.0), 0.0, length)
