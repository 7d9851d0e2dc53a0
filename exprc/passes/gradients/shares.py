"""What a node receives from its readers. Views are kept as a path, so that a slice's share costs only its own size."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.views import rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.passes.gradients.usage import Usage


class Flow(NamedTuple):
    """What a rule gives to an operand. The gradient is 0 outside the usage, and both may still be broadcast."""

    operand: Node
    gradient: Node | None
    usage: Usage


class Share(NamedTuple):
    """`value` is the gradient at the node under `views`, innermost first."""

    value: Node
    views: tuple[Node, ...] = ()

    @property
    def is_whole(self) -> bool:
        return all(isinstance(view.operation, ir.Rearrange | ir.Reshape) for view in self.views)


def added(terms: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "add"), terms)


def zeros_like(node: Node) -> Node:
    return full(node.shape, scalar(0), node.dtype.arithmetic)


def beneath(view: Node, shares: Sequence[Share]) -> list[Share]:
    """The view's shares, as those of its source."""
    own = [share.value for share in shares if not share.views]
    merged = [*([Share(added(own))] if own else []), *(share for share in shares if share.views)]
    return [Share(share.value, (view, *share.views)) for share in merged]


def total(node: Node, shares: Sequence[Share]) -> Node:
    whole = [_unviewed(share) for share in shares if share.is_whole]
    result = added(whole) if whole else zeros_like(node)
    for value, views in (share for share in shares if not share.is_whole):
        path = tuple(
            [x for view in views if isinstance(x := view.operation, ir.Rearrange | ir.Slice | ir.Reshape | ir.Gather)]
        )
        result = make(ir.Scatter(path, accumulate=True), result, value, *views[-1].operands[1:])
    return promote_to(result, node.dtype.arithmetic)


def _unviewed(share: Share) -> Node:
    value = share.value
    for view in reversed(share.views):
        source, operation = view.operands[0], view.operation
        if isinstance(operation, ir.Rearrange):
            value = rearrange(value, operation.inverse(source.ndim))
        else:
            value = make(ir.Reshape(source.shape), value)
    return value
