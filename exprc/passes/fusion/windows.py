"""Recognises a gather that takes sliding windows. Its indices are affine, so it is read as a view and needs no check.

No operation states this directly, because users write it too: `x[np.arange(m)[:, None] + np.arange(n)]` is a common
way to take windows in NumPy. `sliding_window_view` builds the same gather.
"""

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node

_AS_COLUMN = ir.Rearrange((0, None))


def is_window(node: Node) -> bool:
    """Tell whether the node gathers at `arange(m)[:, None] + arange(n)`, and all those indices are in range."""
    if not isinstance(node.operation, ir.Gather) or len(node.operands) != 2:
        return False
    source, indices = node.operands
    if indices.operation is not ir.ELEMENTWISE["add"] or indices.ndim != 2:
        return False
    starts, offsets = indices.operands
    if starts.operation != _AS_COLUMN:
        return False
    are_ranges = isinstance(starts.operands[0].operation, ir.Iota) and isinstance(offsets.operation, ir.Iota)
    count, width = indices.shape
    return are_ranges and count + width - 1 <= source.shape[node.operation.axis]
