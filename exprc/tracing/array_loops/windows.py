"""Reads and writes a *window*: a slice that moves from trip to trip and keeps its length, such as `x[i : i + 32]`.

A window is a gather in the graph. Python runs a trip whose window does not lie wholly inside the array.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, cast

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, is_symbolic, revealed
from exprc.ir.builders import indexing
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import apply
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT64
from exprc.ir.graph.nodes import Node
from exprc.tracing.array_calls import operations
from exprc.tracing.array_loops.numbers import node_of_number
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray, to_real

if TYPE_CHECKING:
    from exprc.tracing.array_loops.trips import Trip

# A sum of terms, each with its factor. A term is a node or a description of one, and None stands for 1.
Terms = Counter[Hashable]

_CHANGES = "it takes a slice whose length changes from trip to trip, or which has a step"


def subscript(trip: Trip, function: Any, array: Any, key: Any, *value: Any) -> Any:
    """Call `operator.getitem` or `operator.setitem` with a key that has windows. Return MISSING if it has none."""
    tracer, items = trip.tracer, list(key) if type(key) is tuple else [key]
    places = [place for place, item in enumerate(items) if type(item) is slice and _moves(item)]
    if not places or not tracer.takes_for_array(array):
        return MISSING
    expr = lift_after_writes(tracer, array)
    widths = [0 if item is None or item is Ellipsis else 1 for item in items]
    is_basic = all(item is None or item is Ellipsis or type(to_real(item)) in (int, slice) for item in items)
    if not (is_basic and isinstance(expr, Expr) and sum(widths) <= expr.ndim):
        trip.refuse("a subscript has both an array and a slice that changes from trip to trip")
    for place in places:
        is_from_end = any(item is Ellipsis for item in items[:place])
        axis = expr.ndim - sum(widths[place:]) if is_from_end else sum(widths[:place])
        expr, items[place] = _window(trip, expr, axis, items[place]), slice(None)
    flags = (array._is_dsl, array._is_dense) if type(array) is LazyArray else (False, not hasattr(array, "strides"))
    window = tracer.work.new_lazy(expr, is_dsl=flags[0], is_dense=flags[1])
    return operations.apply(tracer, function, window, tuple(items), *value)


def _moves(part: slice) -> bool:
    return any(is_symbolic(bound) or _is_computed(bound) for bound in (part.start, part.stop, part.step))


def _is_computed(bound: Any) -> bool:
    """Return whether a bound is an int64 that comes from an array, as `x.argmax() + 1` is."""
    expr = bound._expr if type(bound) is LazyArray else None
    return isinstance(expr, Expr) and not expr.ndim and expr._node.dtype is INT64 and not expr._is_constant()


def _node_of(trip: Trip, bound: Any) -> Node:
    if _is_computed(bound):
        return cast(Node, bound._expr._node)
    return node_of_number(bound) if type(to_real(bound)) is int else trip.refuse(_CHANGES)


def _window(trip: Trip, expr: Expr, axis: int, part: slice) -> Expr:
    if _moves(slice(part.step)) or revealed(part.step) not in (None, 1):
        trip.refuse(_CHANGES)
    start = _node_of(trip, part.start)
    difference = _terms(_node_of(trip, part.stop))
    difference.subtract(_terms(start))
    length = difference.pop(None, 0)
    if any(difference.values()):
        trip.refuse(_CHANGES)
    last = expr.shape[axis] - length
    if length < 1 or last < 0:
        trip.refuse("it takes a slice that is empty, or longer than its array")
    if (key := (id(expr), axis, start, length)) in trip.windows:
        return trip.windows[key]
    if not trip.numbers.stays_within(start, 0, last):
        trip.require(apply("greater_equal", start, 0))
        trip.require(apply("less_equal", start, last))
    # The kernels of a trip may run before its conditions are tested.
    positions = apply("add", apply("minimum", apply("maximum", start, 0), last), indices(length))
    gather = indexing.parse(expr.shape, [*[slice(None)] * axis, positions]).known_in_range()
    view = expr._view_at_computed_indices(gather, [Ellipsis])  # It has the strides of the whole array.
    trip.windows[key] = view  # It keeps `expr` alive.
    return view


def _terms(node: Node) -> Terms:
    """Return an integer as a sum. Each number in it that is the same on every trip gets a guard."""
    if node.dtype is not INT64:
        return Counter({node: 1})
    if type(node.value) is int or (type(node.value) is TracedNumber and not node.value._is_data):
        return Counter({None: revealed(node.value)})
    name = node.operation.op.name if type(node.operation) is ir.Elementwise else ""
    if name in ("add", "subtract", "multiply"):
        left, right = map(_terms, node.operands)
        if name != "multiply":
            (left.update if name == "add" else left.subtract)(right)
            return left
        for factor, terms in ((left, right), (right, left)):
            if set(factor) == {None}:
                return Counter({term: factor[None] * count for term, count in terms.items()})
    term: Hashable = (name, tuple([frozenset(_terms(x).items()) for x in node.operands])) if name else node
    return Counter({term: 1})
