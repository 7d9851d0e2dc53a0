"""Copies a matrix that every trip multiplies by, once and before the loop, into the layout that a CPU reads fastest."""

from collections.abc import Sequence

from exprc.ir.builders.elementwise import scalar
from exprc.ir.builders.views import matrix_transpose, pad, rearrange, reshape, slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, parameter_like, substituted
from exprc.ir.graph.nodes import Node, make, with_operands
from exprc.passes.frozen.panels import SMALLEST_IN_PANELS, PanelWidth, operand_in
from exprc.passes.layouts import CACHE_LINE
from exprc.passes.loops.counted import MANY_ROWS, size, without_views
from exprc.passes.rewrites.rules import apply_rule
from exprc.passes.rewrites.simplify import simplify

FEWEST_TRIPS = 16  # A copy takes as long as two or three trips.
# A larger matrix comes from memory on each trip however it lies. The second limit is for a loop that may be short.
LARGEST_COPIED, LARGEST_COPIED_ON_TRUST = 1 << 22, 1 << 18
# Up to so many rows, dot products are up to twice as fast as adding scaled rows on Zen 5, and level with panels.
MOST_ROWS_OF_DOT_PRODUCTS = 16
# With one row, adding up the lanes of dot products that are no deeper than this takes a third of their time or more.
SHALLOW = 256
WIDE = 1 << 10  # So many columns get the widest panels.


def lay_out_weights(roots: Sequence[Node], panel_width: PanelWidth) -> list[Node]:
    """Give each loop such copies as further invariants. This follows differentiation, and assumes dense operands."""

    def rule(node: Node) -> Node | None:
        return _with_copies(node, node.operation, panel_width) if isinstance(node.operation, ir.Loop) else None

    return apply_rule(roots, rule)


def _with_copies(node: Node, loop: ir.Loop, panel_width: PanelWidth) -> Node | None:
    if loop.length is not None and loop.length < FEWEST_TRIPS:
        return None
    largest = LARGEST_COPIED_ON_TRUST if loop.length is None or loop.stops else LARGEST_COPIED
    parameters, first_invariant = loop.body.parameters[1:], loop.carried + loop.sliced
    invariants = dict(zip(parameters[first_invariant:], node.operands[first_invariant:], strict=False))
    copies: dict[Node, Node] = {}  # by the parameter that stands for each

    def read_from_copy(product: Node) -> Node | None:
        if not isinstance(product.operation, ir.Matmul):
            return None
        left, weight = product.operands
        is_weight = weight.ndim == 2 and without_views(weight) in invariants and weight.dtype.kind == "f"
        if not (is_weight and SMALLEST_IN_PANELS <= size(weight) <= min(largest, size(without_views(weight)))):
            return None
        laid_out = _laid_out(weight, size(left) // weight.shape[0], panel_width)
        if laid_out is None or simplify([laid_out])[0] in invariants:
            return None
        parameter = parameter_like(laid_out)
        # A loop reads a view in place, and has any other operand stored before it starts.
        copies[parameter] = make(ir.Cast(weight.dtype, False), *substituted([laid_out], invariants))
        return with_operands(product, (left, _as_matrix(parameter, laid_out, weight)))

    results = apply_rule(loop.body.results, read_from_copy)
    if not copies:
        return None
    body = Body([*loop.body.parameters, *copies], results)
    count = node.operands[len(parameters) :]
    return make(loop.with_fields(body=body), *node.operands[: len(parameters)], *copies.values(), *count)


def _laid_out(weight: Node, rows: int, panel_width: PanelWidth) -> Node | None:
    """Return the view of a weight that should be dense for a product of so many rows, or None if any would do."""
    depth, columns = weight.shape
    if rows == 1:
        return weight if depth <= SHALLOW else None
    if rows <= MOST_ROWS_OF_DOT_PRODUCTS:
        spare = -depth % (CACHE_LINE // weight.dtype.size)  # A vector that crosses two cache lines takes two loads.
        return pad(matrix_transpose(weight), ((0, 0), (0, spare)), scalar(0))
    width, widest = (panel_width(count, weight.dtype) or 0 for count in (columns, WIDE))
    if rows >= MANY_ROWS or 2 * width <= widest:  # Narrow panels are slower than packing wide ones on each trip.
        return None
    return rearrange(reshape(weight, (depth, columns // width, width)), (1, 0, 2))


def _as_matrix(copy: Node, laid_out: Node, weight: Node) -> Node:
    """Return the weight as a view of the copy of what `_laid_out` has given."""
    if laid_out is weight:
        return copy
    if copy.ndim == 2:
        return matrix_transpose(slice_axis(copy, 1, 0, weight.shape[0]))
    return operand_in(copy, 0, weight.shape)
