"""A kernel computes every element under a mask, and NumPy only those that it selects. This weighs the two."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array.expr import Expr, Partial
from exprc.errors import ExprcError
from exprc.ir.nodes import Node
from exprc.tracing import costs
from exprc.tracing.pending.launching import Launch

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class Masked(NamedTuple):
    """One pending operation under a mask."""

    mask: Node
    passes: int  # over all the elements, in the unit of `costs`


def masked_work(function: Any, arrays: Sequence[Any]) -> list[Masked]:
    """`arrays` are an operation's results and then its operands, as expressions or selections."""
    selection: Any = next((x for x in arrays if isinstance(x, Partial)), None)
    if selection is not None:
        values = selection._values._node
        return [Masked(selection._mask._node, costs.pass_over(values) * costs.weight_of(values))]
    if function is operator.setitem:
        masks = [x for x in arrays[1:] if x.dtype == bool and x.ndim]
        return [Masked(mask._node, costs.pass_over(arrays[0]._node)) for mask in masks[:1]]
    return []


def select_too_few(tracer: Tracer, pending: Sequence[Masked]) -> bool:
    """Whether kernels would take longer than NumPy. The masks are computed only where that could be so."""
    loss = sum(work.passes for work in pending) // costs.KERNEL_SPEEDUP - tracer.costs.passes
    if loss < 3 * costs.UNNOTICED:
        return False
    masks = list({work.mask: None for work in pending})
    try:
        counts = dict(zip(masks, Launch(tracer, [Expr(mask).sum()._node for mask in masks]).look(), strict=True))
    except ExprcError:  # which the operations themselves will raise, in their turn
        return False
    for mask, passes in pending:
        selected = int(counts[mask])
        loss -= selected * costs.SELECTED + passes * selected // max(math.prod(mask.shape), 1)
    return loss > costs.UNNOTICED
