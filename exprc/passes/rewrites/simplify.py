"""Merges equal nodes and composes views. It does no algebra: `x * 0`, `x - x` and `x / c` keep NumPy's bits."""

from collections.abc import Sequence

from exprc.ir.builders.views import padded_piece
from exprc.ir.builders.windows import sliced_windows
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, leaf_identity, make, rewrite, with_operands
from exprc.passes.rewrites.rules import apply_rule

# A mark stands apart by definition. The others hold sizes: two of them can be equal because two sizes happen to be,
# and that must not change a kernel.
_NEVER_MERGED = (ir.Mark, ir.Iota, ir.Slice, ir.Reshape, ir.Broadcast, ir.Window, ir.Scatter)


def simplify(roots: Sequence[Node]) -> list[Node]:
    """Guarantee that each array has one input node, and that a value which was written twice is one node.

    The graph must have no grid view. Afterwards no `Rearrange` reads another, or leaves its operand as it is. No
    `Slice` takes a rising run of a `Window`.
    """
    known: dict[object, Node] = {}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        operation = node.operation
        if node.value is not None:
            return known.setdefault(leaf_identity(node), node)
        if isinstance(operation, ir.Slice) and isinstance(operands[0].operation, ir.Window):
            return sliced_windows(operands[0], operation.parts)
        if isinstance(operation, _NEVER_MERGED):
            return with_operands(node, operands)
        if isinstance(operation, ir.Rearrange):
            source, axes = _composed(operands[0], operation.axes)
            if axes == tuple(range(source.ndim)):
                return source
            node, operands = make(ir.Rearrange(axes), source), (source,)
        return known.setdefault((node.operation, operands), with_operands(node, operands))

    return rewrite(roots, replace)


def drop_idle_phases(roots: Sequence[Node]) -> list[Node]:
    """Leave out the steps of a gradient of windows that do nothing at these sizes. A simplified graph stays so.

    Those are the shear and the padding where no windows overlap, and the trimming of the phases where the step
    divides the length.
    """
    return apply_rule(apply_rule(roots, _without_trimming), _without_idle_shear)


def _without_idle_shear(node: Node) -> Node | None:
    match node:
        case Node(ir.Shear(_, along), [Node(ir.Slice(), [padded])]) if node.shape[along] == 1:
            piece = padded_piece(padded)
            return piece if piece and piece.shape == padded.shape == node.shape else None
        case Node(ir.Window(), [padded]) if (piece := padded_piece(padded)) and piece.shape == padded.shape:
            return make(node.operation, piece)
    return None


def _without_trimming(node: Node) -> Node | None:
    match node:
        case Node(ir.Slice(parts), [Node(ir.Reshape(), [Node(ir.Rearrange(), [Node(ir.Reduce(), [terms])])]) as whole]):
            is_rising = all(part is None or (isinstance(part, tuple) and part[1] == 1) for part in parts)
            return whole if isinstance(terms.operation, ir.Shear) and is_rising and node.shape == whole.shape else None
    return None


def _composed(operand: Node, axes: tuple[int | None, ...]) -> tuple[Node, tuple[int | None, ...]]:
    """Return the source and the axes of one `Rearrange` that gives these axes of the operand."""
    match operand:
        case Node(ir.Rearrange(inner_axes), [source]):
            return source, tuple([None if axis is None else inner_axes[axis] for axis in axes])
    return operand, axes
