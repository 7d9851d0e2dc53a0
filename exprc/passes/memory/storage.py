"""Decides which memory each stored node lives in.

The graph has no mutation: a scatter is a new version of its base. Here every version takes over its base's memory,
and every result goes straight to its destination. `hazards.py` finds where that would spoil a read.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, rewrite, with_operands
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.launch import Buffer
from exprc.ir.program import Call, Layout
from exprc.passes.fusion.groups import Group
from exprc.passes.layouts import find_channels, layout_of
from exprc.passes.lowering.lower import Placement
from exprc.passes.memory.checks import CHECK

# This gives a leaf's number among the plan's arguments.
ArgumentOf: TypeAlias = Callable[[Node], int]

# These are the places of a scatter's first two operands.
SCATTER_BASE, SCATTER_VALUE = 0, 1


def separate_owners(results: list[Node], order: Sequence[Node], call: Call, argument_of: ArgumentOf) -> list[Node]:
    """Add copies, so that no node's memory is claimed twice, and an input's only for writing back into it.

    A result claims the memory of its own node, and a scatter claims that of its base.
    """
    destination_of: dict[Node, int | None] = {}  # This holds each claimed node. None stands for new memory.

    def claim(node: Node, destination: int | None) -> bool:
        if node in destination_of or (node.typed.is_input and argument_of(node) != destination):
            return False
        destination_of[node] = destination
        return True

    is_owner = [
        not result.typed.is_input and claim(result, destination)
        for result, destination in zip(results, call.destinations, strict=True)
    ]
    scatters = [node for node in reversed(order) if isinstance(node.operation, ir.Scatter)]
    refused = [node for node in scatters if not claim(node.operands[SCATTER_BASE], destination_of.get(node))]
    if refused:
        results = with_copied_operands(results, dict.fromkeys(refused, SCATTER_BASE))
    return [result if owns else make(ir.Copy(), result) for result, owns in zip(results, is_owner, strict=True)]


def with_copied_operands(results: Sequence[Node], places: Mapping[Node, int]) -> list[Node]:
    """Return the graph in which each node of `places` reads a `Copy` of its operand at the given place."""

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node in places:
            place = places[node]
            operands = (*operands[:place], make(ir.Copy(), operands[place]), *operands[place + 1 :])
        return with_operands(node, operands)

    return rewrite(results, replace)


def assign_memory(
    results: Sequence[Node], order: Sequence[Node], groups: Sequence[Group], call: Call, argument_of: ArgumentOf
) -> dict[Node, Placement]:
    """Return the memory of every input and stored node. The graph must have been through `separate_owners`."""

    def argument(number: int) -> Placement:
        layout = call.arguments[number]
        assert isinstance(layout, Layout)
        return Placement(Buffer("argument", number), layout)

    memory = {node: argument(argument_of(node)) for node in order if node.typed.is_input}
    result_count = temporary_count = 0
    for node, destination in zip(results, call.destinations, strict=True):
        if destination is not None:
            memory[node] = argument(destination)
        elif node.operation != CHECK:  # Nobody reads a check, so it becomes a temporary below.
            layout = Layout(node.dtype, node.shape, dense_strides(node.shape))
            memory[node] = Placement(Buffer("result", result_count), layout)
            result_count += 1
    channels = find_channels(order)
    # The walk goes backwards, so that each scatter has its memory before it hands that on to its base.
    for node in [output.node for group in reversed(groups) for output in group.outputs]:
        if node not in memory:
            layout = layout_of(node, channels.get(node, ()))
            memory[node] = Placement(Buffer("temporary", temporary_count), layout)
            temporary_count += 1
        if isinstance(node.operation, ir.Scatter):
            memory[node.operands[SCATTER_BASE]] = memory[node]
    return memory


def temporary_sizes(memory: Mapping[Node, Placement]) -> tuple[int, ...]:
    """Return the bytes of each temporary, by its number."""
    sizes = {buffer.number: _extent(layout) for buffer, layout in memory.values() if buffer.space == "temporary"}
    return tuple([sizes[number] for number in range(len(sizes))])


def _extent(layout: Layout) -> int:
    """Return the bytes up to the last element of an array whose strides are positive, but may leave gaps."""
    if layout.strides == dense_strides(layout.shape):
        return layout.nbytes
    return (1 + sum(stride * (length - 1) for length, stride in zip(*layout[1:], strict=True))) * layout.dtype.size
