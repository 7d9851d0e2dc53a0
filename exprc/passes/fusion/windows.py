"""Finds the value that sliding windows read many times, which fusion may therefore have to store."""

from exprc.ir.builders.views import padded_piece
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node


def has_overlap(operation: ir.Operation) -> bool:
    """Tell whether the operation takes windows that read more elements than they step over."""
    return isinstance(operation, ir.Window) and operation.width > operation.step


def under_windows(node: Node) -> Node:
    """Return what the node is windows of, without the padding, which takes no memory."""
    while inner := node.operands[0] if isinstance(node.operation, ir.Window) else padded_piece(node):
        node = inner
    return node
