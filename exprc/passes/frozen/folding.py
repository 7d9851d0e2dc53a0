"""Finds the *folds* of a graph: the formulas of frozen arrays and numbers alone that are worth computing only once.

A fold's result is kept beside its sources, which `state_dict` still gives. So a vector, such as a norm's scale, is
folded, and a matrix only if it is costly and no larger than its sources. Decoding narrow weights never is.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from exprc.ir.builders.elementwise import promote_to
from exprc.ir.graph import operations as ir
from exprc.ir.graph.elementwise.op import COSTLY
from exprc.ir.graph.nodes import Node, make, topological, type_operation
from exprc.support.symbolic import has_sizes

MAX_VECTOR = 1 << 14  # An array with one long axis counts as a matrix from this many elements on.

# None of these can fail on floats, so folding moves no error.
_FOLDABLE = ir.Pointwise | ir.View | ir.Concat | ir.Iota | ir.Reduce | ir.Matmul | ir.Scan


class Formula(NamedTuple):
    """A Formula is a fold without its leaves' values. It is equal to any other that computes the same from them."""

    # Each step is an operation and the numbers of the earlier steps that are its operands. The last is the result.
    steps: tuple[tuple[ir.Operation, tuple[int, ...]], ...]

    def on(self, values: Sequence[Any]) -> Node:
        """Return the formula as a graph whose leaves hold these values."""
        remaining = iter(values)
        nodes: list[Node] = []
        for operation, operands in self.steps:
            if isinstance(operation, ir.Input | ir.Scalar):
                nodes.append(Node(type_operation(operation), (), next(remaining)))
            else:
                nodes.append(make(operation, *[nodes[number] for number in operands]))
        return nodes[-1]


def formula_of(fold: Node) -> tuple[Formula, list[Node]]:
    """Return a fold's formula and its leaves. The result keeps the precision of arithmetic, as it would in a kernel."""
    order = topological([promote_to(fold, fold.dtype.arithmetic)])
    numbers = {node: number for number, node in enumerate(order)}
    steps = tuple([(node.operation, tuple([numbers[operand] for operand in node.operands])) for node in order])
    return Formula(steps), [node for node in order if node.value is not None]


def has_run_time_sizes(node: Node) -> bool:
    """Return whether the node's shape, its value or its place in its operand is known only at run time."""
    parts = node.operation.parts if isinstance(node.operation, ir.Slice) else ()
    numbers = [number for part in parts for number in (part if isinstance(part, tuple) else (part,))]
    return has_sizes([node.value, *node.shape, *numbers])


def find_folds(roots: Sequence[Node], is_frozen: Callable[[Node], bool]) -> set[Node]:
    """Return the outermost nodes that are worth folding. `is_frozen` says whether an input is."""
    order = topological(roots)
    fixed: set[Node] = set()
    with_frozen: set[Node] = set()  # These fixed nodes read a frozen array, and not only numbers.
    for node in order:
        if node.typed.is_input:
            can_be_fixed = is_frozen(node)
        else:
            can_be_fixed = isinstance(node.operation, _FOLDABLE | ir.Scalar) and fixed.issuperset(node.operands)
        if can_be_fixed and not has_run_time_sizes(node):
            fixed.add(node)
            if node.typed.is_input or not with_frozen.isdisjoint(node.operands):
                with_frozen.add(node)

    folds, needed = set(), set(roots)
    for node in reversed(order):
        if node in needed:
            if node in with_frozen and _is_worth_folding(node):
                folds.add(node)
            else:
                needed.update(node.operands)
    return folds


def _is_worth_folding(node: Node) -> bool:
    if node.typed.is_input or isinstance(node.operation, ir.View) or node.dtype.kind != "f" or node.type.weak:
        return False
    nodes, size = topological([node]), math.prod(node.shape)
    if size < MAX_VECTOR and size == max(node.shape, default=1):
        return any(isinstance(each.operation, ir.Elementwise | ir.Accumulation) for each in nodes)
    source_bytes = sum(math.prod(each.shape) * each.dtype.size for each in nodes if each.typed.is_input)
    return size * node.dtype.arithmetic.size <= source_bytes and _has_costly_work(nodes, size)


def _has_costly_work(nodes: Collection[Node], size: int) -> bool:
    """Return whether there is a sum or a costly op for each of `size` elements. A smaller one is a fold by itself."""

    def is_costly(operation: ir.Operation) -> bool:
        if isinstance(operation, ir.Elementwise):
            return operation.op.cost >= COSTLY
        return isinstance(operation, ir.Accumulation)

    return any(is_costly(node.operation) and math.prod(node.shape) >= size for node in nodes)
