"""Chooses between kernels and NumPy for work under a mask, such as `y[mask] = np.exp(x[mask])`.

A kernel computes every element, and NumPy only those that the mask selects. So NumPy is quicker if it selects few.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array.expr import Expr
from exprc.array.operands import SelectionBase
from exprc.errors import ExprcError
from exprc.ir.graph.nodes import Node
from exprc.tracing import costs
from exprc.tracing.pending.launching import GraphLaunch

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class MaskedOperation(NamedTuple):
    """One pending operation under a mask."""

    mask: Node
    passes: int  # what it costs on all the elements, in the unit of `costs`


def as_masked(function: Any, arrays: Sequence[Any]) -> MaskedOperation | None:
    """Describe an operation if it is under a mask. `arrays` has its results and then its operands, as formulas."""
    selection: Any = next((array for array in arrays if isinstance(array, SelectionBase)), None)
    if selection is not None:
        values = selection._values._node
        return MaskedOperation(selection._mask._node, costs.pass_over(values) * costs.weight_of(values))
    if function is operator.setitem:
        for operand in arrays[1:]:
            if operand.dtype == bool and operand.ndim:
                return MaskedOperation(operand._node, costs.pass_over(arrays[0]._node))
    return None


def select_too_few(tracer: Tracer, operations: Sequence[MaskedOperation]) -> bool:
    """Return whether kernels would take longer than NumPy. The masks are computed only where that could be so."""
    # This is what the kernels would lose if the masks selected nothing.
    loss = sum(operation.passes for operation in operations) // costs.KERNEL_SPEEDUP - tracer.costs.passes
    if loss < 3 * costs.NEGLIGIBLE:
        return False
    masks = list(dict.fromkeys(operation.mask for operation in operations))
    try:
        sums = GraphLaunch(tracer, [Expr(mask).sum()._node for mask in masks]).run_unrecorded()
    except ExprcError:  # The operations themselves will raise this in their turn.
        return False
    counts = dict(zip(masks, sums, strict=True))
    for mask, passes in operations:
        selected = int(counts[mask])
        loss -= selected * costs.SELECTED_ELEMENT + passes * selected // max(math.prod(mask.shape), 1)
    return loss > costs.NEGLIGIBLE
