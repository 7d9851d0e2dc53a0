"""This module has the transposed convolution, whose formula layers share with the gradient of a convolution."""

from collections.abc import Sequence

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import builds
from exprc.ir.builders import convolutions
from exprc.ir.builders.grid import resolve_grid


@builds
def transposed_convolution(
    values: Expr,
    filters: Expr,
    steps: Sequence[int],
    dilations: Sequence[int],
    margins: Sequence[int],
    lengths: Sequence[int],
) -> Expr:
    """Return the images in which position q and place t add to the pixel `q * step + t * dilation - margin`.

    `values` is (*groups, batch, *positions, inputs), and `filters` is (*groups, *places, inputs, outputs). The result
    is (*groups, batch, *lengths, outputs). The caller has checked the shapes.
    """
    spreads = list(map(convolutions.Spread, steps, dilations, margins, lengths))
    nodes = resolve_grid(node_of(values)), resolve_grid(node_of(filters))
    return Expr(convolutions.transposed_convolution(*nodes, spreads, filters.ndim - len(spreads) - 2))
