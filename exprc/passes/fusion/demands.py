"""Keeps track of where each node is read: in which kernels, and at which point of their loops."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map
from exprc.ir.graph.nodes import Node
from exprc.passes.axis_names import Names, zero_unnamed
from exprc.passes.fusion.groups import Group, Point


class Demand(NamedTuple):
    """A Demand says that a group's kernel needs a node's value at a point of its loops."""

    group: Group
    point: Point
    feeds_product: bool = False  # whether the value is part of a matrix product's operand, or of attention's values


class Demands:
    """The demands on the nodes that have not been placed yet. Equal demands on a node count as one."""

    def __init__(self, names: dict[Node, Names]) -> None:
        self._names = names
        self._by_node: dict[Node, dict[Demand, None]] = defaultdict(dict)
        self._computed_indices = itertools.count(-1, -1)

    def on(self, node: Node) -> Iterable[Demand]:
        return self._by_node.get(node, ())

    def take(self, node: Node) -> list[Demand]:
        """Return the demands on the node, and forget them."""
        return list(self._by_node.pop(node, ()))

    def add(self, node: Node, group: Group, point: Point, feeds_product: bool = False) -> None:
        self._by_node[node][Demand(group, zero_unnamed(point, self._names[node], None), feeds_product)] = None

    def add_operands(self, node: Node, demand: Demand) -> None:
        """Demand each operand of a node that is computed to meet `demand`, at the point that its axis map gives."""
        group, point, feeds_product = demand
        operation, axes = node.operation, axis_map(node)
        indices = point + group.reduction_loops.get(node, ())
        feeds_product = feeds_product or isinstance(operation, ir.Matmul)
        for number, operand in enumerate(node.operands):
            is_attention_values = number == 1 and isinstance(operation, ir.Attention)
            operand_point = axes.index_operand(number, indices, None, self._computed_indices)
            self.add(operand, group, operand_point, feeds_product or is_attention_values)
