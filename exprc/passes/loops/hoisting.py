"""Computes before a loop the products that read no carry, such as `x[t] @ w`, as one product for all trips."""

import functools
from collections.abc import Sequence

from exprc.ir.builders.control_flow import outputs_of, placeholder
from exprc.ir.builders.elementwise import apply, promote_to
from exprc.ir.builders.views import slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, substituted
from exprc.ir.graph.nodes import Node, make, topological
from exprc.passes.loops.counted import CountedLoop, rewrite_counted_loops, size, without_views
from exprc.passes.rewrites.rules import apply_rule


def hoist_products(roots: Sequence[Node], by_size: bool) -> list[Node]:
    """Give each such product to its loop as one more array to take rows of. The graph must be simplified, and stays so.

    Work that follows a product moves with it, if that reads no carry either and gives nothing larger.
    """
    return rewrite_counted_loops(roots, _hoist, by_size)


def _hoist(loop: CountedLoop) -> list[Node] | None:
    results = _with_joins_split(loop)
    order = topological(results)
    varying, movable = loop.varying(order), loop.without_carries(order)
    moved: set[Node] = set()
    for node in filter(movable.__contains__, order):
        follows = any(operand in moved and size(node) <= size(operand) for operand in node.operands)
        if follows or loop.gains_from_trips(node, varying):
            moved.add(node)
    staying = topological(results, without=moved)
    read = [*results, *(operand for node in staying for operand in node.operands)]
    values = list(dict.fromkeys(without_views(node) for node in read if node in moved))
    products = [node for node in order if node in moved and isinstance(node.operation, ir.Matmul)]
    if not (values and loop.has_room_for(values) and loop.has_room_for(products)):
        return None

    # Storing a narrow float would round it, which the trip does not.
    rows = [placeholder(value.shape, value.dtype.arithmetic) for value in values]
    arrays = [promote_to(array, array.dtype.arithmetic) for array in loop.lifted(values, {})]
    results = substituted(results, {x: promote_to(row, x.dtype) for x, row in zip(values, rows, strict=True)})
    body = Body([loop.counter, *loop.initial, *loop.rows, *rows, *loop.invariants], results)
    operation = loop.operation.with_fields(body=body, sliced=len(loop.rows) + len(rows))
    return outputs_of(make(operation, *loop.initial.values(), *loop.rows.values(), *arrays, *loop.invariants.values()))


def _with_joins_split(loop: CountedLoop) -> list[Node]:
    """Return the body's results with `concatenate([x, h]) @ w` as a sum of two products, if only `x` can be hoisted."""
    order = loop.operation.body.nodes
    varying, movable = loop.varying(order), loop.without_carries(order)
    hoistable = movable & varying

    def has_piece_to_hoist(node: Node) -> bool:
        is_staying = loop.gains_from_trips(node, varying) and node not in movable
        return is_staying and any(without_views(x) in hoistable for side in (0, 1) for x in _pieces(node, side))

    return apply_rule(loop.results, _split_join, only=set(filter(has_piece_to_hoist, order)))


def _split_join(product: Node) -> Node:
    """Return a product whose operand is a join along the depth as the sum of a product for each piece."""
    side = 0 if _pieces(product, 0) else 1
    other, start, terms = product.operands[1 - side], 0, []
    for piece in _pieces(product, side):
        depth = piece.shape[-1 - side]
        part = slice_axis(other, other.ndim - 2 + side, start, depth)
        terms.append(make(ir.Matmul(), part, piece) if side else make(ir.Matmul(), piece, part))
        start += depth
    return functools.reduce(functools.partial(apply, "add"), terms)


def _pieces(product: Node, side: int) -> list[Node]:
    """Return what lies end to end along the depth in a product's left (0) or right (1) operand, if that is a join."""
    operand = product.operands[side]
    depth_axis = operand.ndim - 1 - side
    match operand:
        case Node(ir.Concat(axis), pieces) if axis == depth_axis:
            return list(pieces)
        case Node(ir.Rearrange(axes) as view, [Node(ir.Concat(axis), pieces)]) if axis == axes[depth_axis]:
            return [make(view, piece) for piece in pieces]
    return []
