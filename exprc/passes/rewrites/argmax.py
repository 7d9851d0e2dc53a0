"""Expands `argmax` and `argmin` into ordinary reductions, so that no later pass needs to know of them.

The plain form sweeps the axis twice: once for the extreme, and once for the least index that holds it. Two quicker
forms apply along the last axis of an array that is already in memory. They are chosen by size, so their kernels are
not those that a registry has for the same formula.
"""

from collections.abc import Sequence

from exprc.ir.builders import reductions, views
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import Operand, apply, promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, INT32, INT64, DType
from exprc.ir.graph.nodes import Node, make
from exprc.passes.rewrites.rules import apply_rule

# An axis of at least FEWEST_BLOCKS blocks is searched by blocks. A longer block leaves fewer extremes to compare,
# but more elements to read a second time.
BLOCK = 512
FEWEST_BLOCKS = 16
# An axis shorter than this always gets the plain form.
SHORTEST_SEARCH = 32

_PASSES_VALUE_ON = (ir.Mark("variable"), ir.Mark("constant"))


def expand_arg_reductions(roots: Sequence[Node], by_size: bool) -> list[Node]:
    """Leave no `ArgReduce`. The graph must have no grid view. Only `by_size` allows the quicker forms."""

    def expand(node: Node) -> Node | None:
        match node:
            case Node(ir.ArgReduce(op, axis), [values, _]) if by_size and _suits_quicker_form(values, axis):
                is_long = values.shape[axis] >= BLOCK * FEWEST_BLOCKS
                return _by_blocks(op.name, values) if is_long else _with_int32_indices(op.name, values)
            case Node(ir.ArgReduce(op, axis), [values, length]):
                return _in_two_sweeps(op.name, values, axis, length, INT64)
        return None

    return apply_rule(roots, expand)


def _suits_quicker_form(values: Node, axis: int) -> bool:
    is_long_last_axis = axis == values.ndim - 1 and values.shape[axis] >= SHORTEST_SEARCH
    return is_long_last_axis and values.dtype is not BOOL and _is_view_of_input(values)


def _is_view_of_input(node: Node) -> bool:
    while isinstance(node.operation, ir.View | ir.CustomGradient) or node.operation in _PASSES_VALUE_ON:
        node = node.operands[0]
    return node.typed.is_input


def _in_two_sweeps(op: str, values: Node, axis: int, length: Operand, index_dtype: DType) -> Node:
    """Return the least index that holds the extreme or a NaN. Every other element counts as the axis's length."""
    is_extreme = apply("equal", values, reductions.extreme(op, values, axis, keepdims=True))
    is_found = apply("logical_or", is_extreme, apply("isnan", values))
    positions = views.on_axis(promote_to(indices(values.shape[axis]), index_dtype), axis, values.ndim)
    first = reductions.extreme("minimum", apply("where", is_found, positions, length), axis, keepdims=False)
    return promote_to(first, INT64)


def _with_int32_indices(op: str, values: Node) -> Node:
    """Search the last axis in int32: twice as many indices fit a vector, and every target has their minimum."""
    return _in_two_sweeps(op, values, values.ndim - 1, values.shape[-1], INT32)


def _by_blocks(op: str, values: Node) -> Node:
    """Read the array once, for the extreme of each block of its last axis, and then search the winning block."""
    last, length = values.ndim - 1, values.shape[-1]
    count, remainder = divmod(length, BLOCK)
    blocks = views.reshape(views.slice_axis(values, last, 0, count * BLOCK), (*values.shape[:-1], count, BLOCK))
    pieces = [reductions.extreme(op, blocks, -1, keepdims=False)]
    if remainder:
        pieces.append(
            reductions.extreme(op, views.slice_axis(values, last, count * BLOCK, remainder), -1, keepdims=True)
        )
    extremes = views.concat(pieces, last)
    winner = views.expand_dims(_in_two_sweeps(op, extremes, last, extremes.shape[last], INT64), last)
    # The last block reaches back into the one before it, which holds no extreme if it was passed over.
    start = apply("minimum", apply("multiply", winner, BLOCK), length - BLOCK)
    rows = [views.on_axis(indices(n), axis, values.ndim) for axis, n in enumerate(values.shape[:-1])]
    block = make(ir.Gather(0, in_range=True), values, *rows, apply("add", start, indices(BLOCK)))
    return apply("add", views.squeeze(start, last), _with_int32_indices(op, block))
