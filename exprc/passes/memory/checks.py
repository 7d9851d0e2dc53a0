"""Finds what a graph can fail on, and has a plan that writes in place test all of it before its first write.

A kernel tests each index as it uses it, which is too late for an array that the plan has begun to overwrite. So each
array of indices, and of integer exponents, also gets a small kernel of its own, and those run first.
"""

import math
from collections.abc import Callable, Collection, Sequence

from exprc.ir.builders import indexing
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.builders.reductions import accumulate
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT32
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Bound
from exprc.passes.fusion.windows import is_window
from exprc.passes.memory.arena import dependencies

CHECK = ir.Mark("check")
# NumPy goes over this many elements, of all the steps together, in about a millisecond. Past that, ask the device.
LARGEST_FOR_HOST = 1 << 20
# A device gives NumPy's results for these on floats that are made of integers and bools, as a loss's weights are.
_EXACT_ON_FLOATS = ("add", "subtract", "multiply", "where")


def find_bounds(results: Sequence[Node]) -> list[Bound]:
    """Needs a prepared graph. Indices that serve several arrays are bounded once, by the shortest."""
    lengths: dict[Node, int] = {}
    exponents: dict[Node, None] = {}
    for node in topological(results):
        if node.operation is ir.ELEMENTWISE["power"] and node.operands[1].dtype.kind == node.dtype.kind == "i":
            exponents[node.operands[1]] = None
        for index, length in _indexed_axes(node):
            lengths[index] = min(length, lengths.get(index, length))
    return [*(Bound(index, length) for index, length in lengths.items()), *(Bound(x, None) for x in exponents)]


def _indexed_axes(node: Node) -> list[tuple[Node, int]]:
    """Each array of indices that may be out of range, with the length of its axis."""
    match node.operation:
        case ir.Gather(axis, in_range=False) if not is_window(node):
            source, *places = node.operands
        case ir.Scatter((*views, ir.Gather(axis, in_range=False))):
            source, places = indexing.read(node, indexing.Subscript(tuple(views))), list(node.operands[2:])
        case _:
            return []
    return list(zip(places, source.shape[axis:], strict=False))


def trusting(roots: Sequence[Node], tested: Collection[tuple[Node, int]]) -> list[Node]:
    """The graph for a caller who has itself tested these indices against these lengths, so that its plan need not."""

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if (axes := _indexed_axes(node)) and all(bound in tested for bound in axes):
            match node.operation:
                case ir.Gather(axis):
                    return make(ir.Gather(axis, in_range=True), *operands)
                case ir.Scatter(path, adds):
                    return make(ir.Scatter(indexing.Subscript(path).known_in_range().path, adds), *operands)
        return with_operands(node, operands)

    return rewrite(roots, replace) if tested else list(roots)


def check_of(bound: Bound) -> Node:
    """One number, whose kernel has the fault that using these values would give."""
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


def checks_first(launches: Sequence[Launch], checks: Collection[Buffer]) -> tuple[list[Launch], list[Launch]]:
    """The launches that store these checks, with all that those need, and the others. Both keep their order."""
    earlier, needed = dependencies(launches), set[int]()
    for number in reversed(range(len(launches))):
        if number in needed or any(buffer in checks for buffer in launches[number].buffers):
            needed |= {number, *earlier[number]}
    return (
        [launch for number, launch in enumerate(launches) if number in needed],
        [launch for number, launch in enumerate(launches) if number not in needed],
    )


def for_host(bounds: Sequence[Bound], argument_of: Callable[[Node], int]) -> tuple[Bound, ...] | None:
    """The bounds with each leaf's value replaced by its number, if NumPy can test them quickly and exactly."""
    roots = [bound.values for bound in bounds]
    order = topological(roots)
    if sum(math.prod(node.shape) for node in order) > LARGEST_FOR_HOST or not all(map(_suits_host, order)):
        return None

    def without_data(node: Node, operands: tuple[Node, ...]) -> Node:
        return with_operands(node, operands) if node.value is None else Node(node.typed, (), argument_of(node))

    return tuple([Bound(x, bound.length) for x, bound in zip(rewrite(roots, without_data), bounds, strict=True)])


def _suits_host(node: Node) -> bool:
    if isinstance(node.operation, ir.Matmul | ir.Scan):
        return False
    if node.dtype.kind != "f":
        return True
    if isinstance(node.operation, ir.Elementwise):
        return node.operation.op.name in _EXACT_ON_FLOATS
    return isinstance(node.operation, ir.Scalar | ir.Cast | ir.View)
