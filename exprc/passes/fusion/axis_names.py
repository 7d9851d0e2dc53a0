"""Names the axes of a graph, so that fusion follows its structure and not sizes that happen to be equal."""

from collections.abc import Sequence
from typing import TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node

# For each axis, a number that it shares with the axes it lines up with. None marks an axis that has
# length 1 by construction, such as one that `keepdims` leaves.
Names: TypeAlias = tuple[int | None, ...]


def name_axes(order: Sequence[Node]) -> dict[Node, Names]:
    """Needs the nodes in topological order."""
    parents: list[int] = []
    names: dict[Node, Names] = {}

    def fresh() -> int:
        parents.append(len(parents))
        return parents[-1]

    def find(name: int) -> int:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    def line_up(*operands: Names) -> Names:
        result: list[int | None] = [None] * max(map(len, operands))
        for operand in operands:
            for axis in range(-len(operand), 0):
                name, known = operand[axis], result[axis]
                if known is None:
                    result[axis] = name
                elif name is not None and name != known:
                    parents[find(name)] = find(known)
        return tuple(result)

    def of(node: Node, operands: list[Names]) -> Names:
        match node.operation:
            case ir.Elementwise():
                return line_up(*operands)
            case ir.Cast() | ir.Copy() | ir.Scatter() | ir.Mark() | ir.CustomGradient():
                return operands[0]
            case ir.Rearrange(axes):
                return tuple([None if axis is None else operands[0][axis] for axis in axes])
            case ir.Reduce(_, axes):
                return tuple([name for axis, name in enumerate(operands[0]) if axis not in axes])
            case ir.Slice(parts):
                pairs = zip(operands[0], parts, strict=True)
                return tuple([name if part is None else fresh() for name, part in pairs if not isinstance(part, int)])
            case ir.Broadcast():
                return line_up(tuple([fresh() for _ in node.shape]), operands[0])
            case ir.Concat(axis):
                return line_up(*((*piece[:axis], fresh(), *piece[axis + 1 :]) for piece in operands))
            case ir.Gather(axis):
                return (*operands[0][:axis], *line_up(*operands[1:]), *operands[0][axis + len(operands) - 1 :])
            case ir.Scan():
                state = line_up(*operands)
                return (*state[:-2], state[-1]) if node.operation.is_weighted else state
            case ir.Attention() if node.operation.is_per_row:
                return operands[0][:-1]
            case ir.Matmul() | ir.Attention():
                left, right = line_up(operands[0], *operands[2:]), operands[1]
                line_up(left[-1:], right[-2:-1])
                return (*line_up(left[:-2], right[:-2]), left[-2], right[-1])
        return tuple([fresh() for _ in node.shape])

    for node in order:
        names[node] = of(node, [names[operand] for operand in node.operands])
    return {node: tuple([None if name is None else find(name) for name in axes]) for node, axes in names.items()}
