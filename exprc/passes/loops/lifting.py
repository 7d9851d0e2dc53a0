"""*Lifts* a node of a loop's body: gives its values on all trips as one array, whose first axis is the trips."""

import math
from collections.abc import Collection, Mapping, Sequence

from exprc.errors import InternalError
from exprc.ir.builders.views import broadcast_to, expand_dims, matrix_transpose, rearrange, reshape, slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make, topological, with_operands


def can_lift(node: Node, varying: Collection[Node]) -> bool:
    """Return whether `lifted` takes this node, given its operands. The `varying` nodes change from trip to trip."""
    match node.operation:
        case ir.Mark(kind):
            return kind in ("constant", "saved", "usage")
        case ir.Gather():
            return node.operands[0] not in varying
    return isinstance(node.operation, ir.Pointwise | ir.View | ir.Reduce | ir.Matmul | ir.Concat)


def lifted(
    values: Sequence[Node], length: int, arrays: Mapping[Node, Node], invariants: Mapping[Node, Node]
) -> list[Node]:
    """Return the values on each of `length` trips. The first axis has length 1 for a value that never changes.

    `arrays` has the lifted values of the nodes that change from trip to trip and that the values are computed from.
    `invariants` has the operands of the loop that the other parameters stand for.
    """
    new, varying = {**invariants, **arrays}, set(arrays)
    for node in topological(values, without=new):
        if varying.isdisjoint(node.operands):
            new[node] = with_operands(node, tuple([new[operand] for operand in node.operands]))
        else:
            new[node] = _lift(node, new, varying, length)
            varying.add(node)
    return [new[value] if value in varying else expand_dims(new[value], 0) for value in values]


def for_every_trip(array: Node, length: int) -> Node:
    """Return a lifted value with a row for each trip, even if those are all the same."""
    return array if array.shape[0] == length else broadcast_to(array, (length, *array.shape[1:]))


def _lift(node: Node, new: Mapping[Node, Node], varying: Collection[Node], length: int) -> Node:
    def aligned(operand: Node, rank: int = node.ndim) -> Node:
        """Return an operand in a shape that broadcasts against a lifted value of this rank."""
        is_aligned = operand not in varying or operand.ndim == rank
        return new[operand] if is_aligned else expand_dims(new[operand], range(1, 1 + rank - operand.ndim))

    def whole(operand: Node) -> Node:
        return new[operand] if operand in varying else for_every_trip(expand_dims(new[operand], 0), length)

    first = node.operands[0]
    match node.operation, node.operands:
        case ir.Matmul(), [left, right] if right not in varying and right.ndim == 2:
            return _tall_product(new[left], new[right])
        case ir.Matmul(), [left, right] if left not in varying and left.ndim == 2:
            return matrix_transpose(_tall_product(matrix_transpose(new[right]), matrix_transpose(new[left])))
        case ir.Elementwise() | ir.Cast() | ir.Mark() | ir.Matmul(), operands:
            return make(node.operation, *map(aligned, operands))
        case ir.Broadcast(shape), _:
            return make(ir.Broadcast((length, *shape)), aligned(first))
        case ir.Concat(axis), pieces:
            return make(ir.Concat(axis + 1), *map(whole, pieces))
        case ir.Gather() as gather, [_, *indices]:
            rank = max(index.ndim for index in indices)
            return _gathered(gather, new[first], [aligned(index, rank) for index in indices])
    return make(_with_trip_axis(node.operation, length), new[first])


def _tall_product(rows: Node, matrix: Node) -> Node:
    """Return `rows @ matrix` as a product of two matrices, whatever the number of axes that `rows` has."""
    *leading, depth = rows.shape
    product = make(ir.Matmul(), reshape(rows, (math.prod(leading), depth)), matrix)
    return reshape(product, (*leading, matrix.shape[1]))


def _gathered(gather: ir.Gather, source: Node, indices: Sequence[Node]) -> Node:
    """Return a gather at lifted indices. At the counter, as in Python's `x[t]`, that is a view."""
    match indices:
        case [Node(ir.Iota(length))] if length <= source.shape[gather.axis]:
            rows = slice_axis(source, gather.axis, 0, length)
        case _:
            rows = make(gather, source, *indices)
    return rearrange(rows, [gather.axis, *(axis for axis in range(rows.ndim) if axis != gather.axis)])


def _with_trip_axis(operation: ir.Operation, length: int) -> ir.Operation:
    """Return a view or a reduction for an operand that has a new first axis of this length."""
    match operation:
        case ir.Rearrange(axes):
            return ir.Rearrange((0, *(None if axis is None else axis + 1 for axis in axes)))
        case ir.Slice(parts):
            return ir.Slice((None, *parts))
        case ir.Reshape(shape):
            return ir.Reshape((length, *shape))
        case ir.Window(axis):
            return operation.with_fields(axis=axis + 1)
        case ir.Shear(axis, along, shift):
            return ir.Shear(axis + 1, along + 1, shift)
        case ir.Reduce(op, reduced):
            return ir.Reduce(op, tuple([axis + 1 for axis in reduced]))
    raise InternalError("unknown-operation", f"{operation} cannot be lifted out of a loop.")
