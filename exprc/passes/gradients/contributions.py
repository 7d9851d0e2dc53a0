"""A node receives contributions from its readers, which this module adds up to its gradient.

A gradient that comes back through a view is not expanded to the shape of the view's source. It stays a small array
with a path of views, and is added in place at the end. So the gradient of a slice costs only the slice's own size.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.views import rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.passes.gradients.usage import Usage

# These are the operations that a `Scatter` can write through.
WritableView: TypeAlias = ir.Rearrange | ir.Reshape | ir.Slice | ir.Gather


class Contribution(NamedTuple):
    """A Contribution is what a rule passes to one operand.

    The gradient is 0 outside the usage, or None if the operation has no derivative there. Both may still have the
    shape that the operand was broadcast to.
    """

    operand: Node
    gradient: Node | None
    usage: Usage


class GradientTerm(NamedTuple):
    """A GradientTerm is one term of the sum that makes a node's gradient.

    Taking `views` of the node in turn gives an array, and `value` is a gradient of that array.
    """

    value: Node
    views: tuple[Node, ...] = ()

    @property
    def covers_node(self) -> bool:
        """Tell whether the views only reorder the node's elements, so that the term has one value for each."""
        return all(isinstance(view.operation, ir.Rearrange | ir.Reshape) for view in self.views)


def add_all(values: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "add"), values)


def zero_gradient(node: Node) -> Node:
    return full(node.shape, scalar(0), node.dtype.arithmetic)


def terms_of_source(view: Node, terms: Sequence[GradientTerm]) -> list[GradientTerm]:
    """Turn the terms of a view's gradient into terms of its source's gradient."""
    if isinstance(view.operation, ir.Gather):  # A gather can only be the last view of a path.
        return [GradientTerm(sum_terms(view, terms), (view,))]
    direct = [term.value for term in terms if not term.views]
    merged = [GradientTerm(add_all(direct))] if direct else []
    merged += [term for term in terms if term.views]
    return [GradientTerm(term.value, (view, *term.views)) for term in merged]


def sum_terms(node: Node, terms: Sequence[GradientTerm]) -> Node:
    """Return the node's gradient. Each term that covers only a part of the node is added in place."""
    dense = [_undo_views(term) for term in terms if term.covers_node]
    gradient = add_all(dense) if dense else zero_gradient(node)
    for term in terms:
        if not term.covers_node:
            path = tuple([view.operation for view in term.views if isinstance(view.operation, WritableView)])
            indices = term.views[-1].operands[1:]
            gradient = make(ir.Scatter(path, accumulate=True), gradient, term.value, *indices)
    return promote_to(gradient, node.dtype.arithmetic)


def _undo_views(term: GradientTerm) -> Node:
    """Return the value of a term that covers its node, in that node's shape."""
    value = term.value
    for view in reversed(term.views):
        source, operation = view.operands[0], view.operation
        if isinstance(operation, ir.Rearrange):
            value = rearrange(value, operation.inverse(source.ndim))
        else:
            value = make(ir.Reshape(source.shape), value)
    return value
