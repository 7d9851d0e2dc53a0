"""Finds what a graph can fail on, and has a plan that writes in place test all of it before its first write.

A kernel tests each index as it uses it, which is too late for an array that the plan has begun to overwrite. So each
array of indices, and of integer exponents, also gets a small kernel of its own, a *check*, and those run first.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from exprc.ir.builders import indexing
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.builders.reductions import accumulate
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT32
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Bound, Call
from exprc.passes.lowering.lower import Placement
from exprc.passes.memory.ordering import dependencies

CHECK = ir.Mark("check")
# NumPy goes over this many elements, of all the nodes together, in about a millisecond. Past that, ask the device.
LARGEST_FOR_HOST = 1 << 20
# A device gives NumPy's results for these on floats that are made of integers and bools, as a loss's weights are.
_EXACT_ON_FLOATS = ("add", "subtract", "multiply", "where")


def find_bounds(nodes: Sequence[Node]) -> list[Bound]:
    """Return what these nodes can fail on. They are all the nodes of a graph that has been through the graph passes.

    Indices that serve several arrays are bounded once, by the shortest.
    """
    lengths: dict[Node, int] = {}
    exponents: dict[Node, Bound] = {}
    for node in nodes:
        if node.operation is ir.ELEMENTWISE["power"] and node.operands[1].dtype.kind == node.dtype.kind == "i":
            exponents[node.operands[1]] = Bound(node.operands[1], None)
        for index, length in indexed_axes(node):
            lengths[index] = min(length, lengths.get(index, length))
    return [*(Bound(index, length) for index, length in lengths.items()), *exponents.values()]


def indexed_axes(node: Node) -> list[tuple[Node, int]]:
    """Return each of the node's arrays of indices that may be out of range, with the length of its axis."""
    match node.operation:
        case ir.Gather(axis, in_range=False):
            source, *index_arrays = node.operands
        case ir.Scatter((*views, ir.Gather(axis, in_range=False))):
            source, index_arrays = indexing.read(node, indexing.Subscript(tuple(views))), list(node.operands[2:])
        case _:
            return []
    return list(zip(index_arrays, source.shape[axis:], strict=False))


def trusting(roots: Sequence[Node], tested: Collection[tuple[Node, int]]) -> list[Node]:
    """Return the graph for a caller who has tested these indices against these lengths, so that its plan need not."""

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        axes = indexed_axes(node)
        if axes and all(axis in tested for axis in axes):
            match node.operation:
                case ir.Gather(axis):
                    return make(ir.Gather(axis, in_range=True), *operands)
                case ir.Scatter(path, accumulate, op, in_any_order):
                    path = indexing.Subscript(path).known_in_range().path
                    return make(ir.Scatter(path, accumulate, op, in_any_order), *operands)
        return with_operands(node, operands)

    return rewrite(roots, replace) if tested else list(roots)


def add_checks(results: Sequence[Node], bounds: Sequence[Bound]) -> list[Node]:
    """Put a check of each bound before the results. From here on, a check is one more result."""
    return [*map(_check_of, bounds), *results]


def with_room_for_checks(call: Call, bounds: Sequence[Bound]) -> Call:
    """Return the call whose destinations line up with the results that `add_checks` gives."""
    return call._replace(destinations=(None,) * len(bounds) + call.destinations)


def _check_of(bound: Bound) -> Node:
    """Return one number, whose kernel has the fault that using these values would give.

    `has_failed` is 0 or 1. So a failed check raises 1 to the power of -1, or reads element 1 of an array of one.
    """
    values, length = bound
    wide = promote_to(values, values.dtype.widest)
    if length is None:
        is_outside = apply("less", wide, 0)
    elif values.dtype.kind == "i":
        is_outside = apply("logical_or", apply("less", wide, -length), apply("greater_equal", wide, length))
    else:
        is_outside = apply("greater_equal", wide, length)
    has_failed = promote_to(accumulate("add", is_outside, None, False, is_outside.dtype), INT32)
    if length is None:
        return make(CHECK, apply("power", has_failed, apply("negative", has_failed)))
    return make(CHECK, make(ir.Gather(0), indices(1), has_failed))


def check_buffers(results: Sequence[Node], memory: Mapping[Node, Placement]) -> frozenset[Buffer]:
    """Return the temporaries that the checks among the results are stored in."""
    return frozenset([memory[node].buffer for node in results if node.operation == CHECK])


def needed_for_checks(launches: Sequence[Launch], checks: Collection[Buffer]) -> set[int]:
    """Return the numbers of the launches that store these checks, and of all that must run before those."""
    earlier, needed = dependencies(launches), set[int]()
    for number in reversed(range(len(launches))):
        if number in needed or any(buffer in checks for buffer in launches[number].buffers):
            needed |= {number, *earlier[number]}
    return needed


def checks_first(launches: Sequence[Launch], checks: Collection[Buffer]) -> tuple[Launch, ...]:
    """Move the launches that these checks need to the front. They keep their order, and so do the others."""
    needed = needed_for_checks(launches, checks)
    first = [launch for number, launch in enumerate(launches) if number in needed]
    others = [launch for number, launch in enumerate(launches) if number not in needed]
    return (*first, *others)


def bounds_for_host(bounds: Sequence[Bound], argument_of: Callable[[Node], int]) -> tuple[Bound, ...] | None:
    """Return the bounds as a plan keeps them, or None unless NumPy can test them quickly and exactly.

    A plan holds no array, so each leaf's value is replaced by its number among the arguments.
    """
    roots = [bound.values for bound in bounds]
    nodes = topological(roots)
    if sum(math.prod(node.shape) for node in nodes) > LARGEST_FOR_HOST or not all(map(_suits_host, nodes)):
        return None

    def without_data(node: Node, operands: tuple[Node, ...]) -> Node:
        return with_operands(node, operands) if node.value is None else Node(node.typed, (), argument_of(node))

    numbered = rewrite(roots, without_data)
    return tuple([Bound(values, bound.length) for values, bound in zip(numbered, bounds, strict=True)])


def _suits_host(node: Node) -> bool:
    if isinstance(node.operation, ir.Matmul | ir.Scan | ir.Recurrence):
        return False
    if node.dtype.is_complex:
        return False
    if node.dtype.kind != "f":
        return True
    if isinstance(node.operation, ir.Elementwise):
        return node.operation.op.name in _EXACT_ON_FLOATS
    return isinstance(node.operation, ir.Scalar | ir.Cast | ir.View)
