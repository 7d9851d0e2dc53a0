"""Writes a graph as text, one node a line with its type. Graphs of the same structure give the same text.

For `x / x.sum(-1, keepdims=True)`, the text is:

    %0: float32[4, 8] = argument 0
    %1: float32[4] = Reduce(op=add, axes=(1,)) %0
    %2: float32[4, 1] = Rearrange(axes=(0, None)) %1
    %3: float32[4, 8] = divide %0 %2
    return %3

The bodies of a loop or a branch follow its line, indented. Their arguments are their parameters.
"""

from collections.abc import Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import bodies_of
from exprc.ir.graph.nodes import Node, leaf_identity, signature, topological
from exprc.ir.graph.tensor_types import OPEN, TensorType

# These fields of an operation are left out, because the node's type shows them.
_SHOWN_BY_TYPE = ("shape", "dtype", "weak", "length")


def node_labels(roots: Sequence[Node]) -> dict[Node, str]:
    """Return the label that `format_graph` gives each node, in the order in which it lists them."""
    return {node: f"%{number}" for number, node in enumerate(topological(roots))}


def format_graph(roots: Sequence[Node], leaves: Sequence[Node] | None = None) -> str:
    """Return the graph's text. `leaves[i]` is argument i, and by default they are numbered as `compute` does it."""
    leaves = signature(roots)[1] if leaves is None else leaves
    arguments = {leaf_identity(leaf): number for number, leaf in enumerate(leaves)}
    labels = node_labels(roots)
    lines = []
    for node, label in labels.items():
        if node.value is None:
            words = [_format_operation(node.operation), *[labels[operand] for operand in node.operands]]
        else:
            words = [_format_leaf(node, arguments.get(leaf_identity(node)))]
        typed = label if isinstance(node.operation, ir.Control) else f"{label}: {_format_type(node.type)}"
        lines.append(f"{typed} = {' '.join(words)}")
        for body in bodies_of(node.operation):
            lines += [f"    {line}" for line in format_graph(body.results, body.parameters).splitlines()]
    return "\n".join([*lines, f"return {' '.join(labels[root] for root in roots)}"])


def _format_type(tensor: TensorType) -> str:
    lengths = ", ".join("?" if length == OPEN else str(length) for length in tensor.shape)
    return f"{'weak ' if tensor.weak else ''}{tensor.dtype}[{lengths}]"


def _format_leaf(leaf: Node, argument: int | None) -> str:
    """A leaf that is no argument is a scalar that a pass has made, and becomes a constant of the plan."""
    if argument is None:
        return f"constant {leaf.value}"
    return f"argument {argument} ({leaf.value})" if type(leaf.value) in (int, float) else f"argument {argument}"


def _format_operation(operation: ir.Operation) -> str:
    if isinstance(operation, ir.Elementwise):
        return operation.op.name
    if isinstance(operation, ir.HostCall):
        return f"HostCall({operation.name})"
    if isinstance(operation, ir.Branch):
        return "Branch"
    shown = {name: value for name, value in operation.fields().items() if name not in (*_SHOWN_BY_TYPE, "body")}
    if isinstance(operation, ir.Loop):
        shown = {"length": operation.length} | shown
    # A function is shown by its name, because its `repr` holds an address.
    fields = ", ".join(f"{name}={value.__name__ if callable(value) else repr(value)}" for name, value in shown.items())
    return f"{type(operation).__name__}({fields})" if fields else type(operation).__name__
