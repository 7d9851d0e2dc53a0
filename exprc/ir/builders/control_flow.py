"""Builds loops, branches and calls to the host, from graphs that still read the nodes around them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from exprc.errors import InternalError
from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, cast, scalar, typed_input
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.indexing import parse, read
from exprc.ir.builders.views import stack
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Parameter, close, dependents, parameter_like
from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.nodes import Node, make, topological
from exprc.ir.graph.tensor_types import Shape


class Carry(NamedTuple):
    """A Carry is a value that each trip of a loop hands to the next."""

    initial: Node
    current: Node  # This leaf stands for it at the start of a trip.
    following: Node


class LoopOutputs(NamedTuple):
    """These are the values that a loop gives."""

    trips: Node  # how many it has made
    carries: list[Node]
    stacked: list[Node]


def new_counter() -> Node:
    """Return a leaf that stands for a loop's counter, which is weak as a Python integer is."""
    return parameter_like(scalar(0))


def placeholder(shape: Shape, dtype: DType) -> Node:
    """Return a leaf that stands for a carry or a row."""
    return Node(typed_input(shape, dtype), (), Parameter())


def as_weak(number: Node) -> Node:
    """Return a 64-bit value as one that takes the dtype of the arrays that it meets, as a Python number does."""
    return number if number.type.weak else make(ir.Cast(number.dtype, False, True), number)


def loop(
    count: int | Node,
    counter: Node,
    carries: Sequence[Carry],
    rows: Sequence[tuple[Node, Node]] = (),
    stacked: Sequence[Node] = (),
    known: Collection[Node] = (),
    *,
    reverse: bool = False,
    stops: bool = False,
    resumable: bool = False,
    interruptible: bool = False,
) -> LoopOutputs:
    """Return the outputs of a loop of `count` trips. `ir.Loop` explains the options.

    Each of `rows` is an array and the leaf that stands for its row of the trip. `stacked` are values of a trip. Work
    that is the same on every trip is done once, before the loop. `known` has nodes that are sure not to fail.
    """
    own = [counter, *(carry.current for carry in carries), *(row for _, row in rows)]
    results = [*(cast(resolve_grid(carry.following), carry.current.dtype) for carry in carries), *stacked]
    for carry, result in zip(carries, results, strict=False):
        if not carry.initial.shape == carry.current.shape == result.shape:
            raise InternalError("carry-mismatch", f"a loop carries shape {carry.current.shape} as {result.shape}.")
    (body,), captured = close([results], own, invariants(results, own, known, resumable))
    length, counts = (count, []) if isinstance(count, int) else (None, [cast(count, INT64)])
    operation = ir.Loop(body, length, len(carries), len(rows), reverse, stops, resumable, interruptible)
    initial = [cast(carry.initial, carry.current.dtype) for carry in carries]
    trips, *outputs = outputs_of(make(operation, *initial, *(array for array, _ in rows), *captured, *counts))
    return LoopOutputs(trips, outputs[: len(carries)], outputs[len(carries) :])


def unrolled(node: Node) -> list[Node]:
    """Return the outputs of a loop that makes all the trips of its `length`, as a graph without that loop."""
    operation = node.operation
    assert isinstance(operation, ir.Loop) and operation.length is not None
    carried, first_invariant = operation.carried, operation.carried + operation.sliced
    carries, trips = list(node.operands[:carried]), {}
    for trip in sorted(range(operation.length), reverse=operation.reverse):
        rows = [read(array, parse(array.shape, [trip])) for array in node.operands[carried:first_invariant]]
        results = operation.body(scalar(trip), *carries, *rows, *node.operands[first_invariant:])
        carries, trips[trip] = results[:carried], results[carried:]
    stacked = [stack(rows) for rows in zip(*(trips[trip] for trip in sorted(trips)), strict=True)]
    empty = [full(shape, scalar(0), dtype) for shape, dtype in output_types(operation)[1 + carried :]]
    return [cast(scalar(operation.length), INT64), *carries, *(stacked or empty)]


def invariants(
    results: Sequence[Node], own: Sequence[Node], known: Collection[Node], keeps_failures: bool
) -> set[Node]:
    """Return the nodes that are the same on every trip, and are better stored than computed where they are read.

    With `keeps_failures`, what may fail is left to the trips, unless it is under one of the nodes in `known`.
    """
    order = topological(results, without=own)
    made_here = topological(results, without=[*own, *topological(known)]) if keeps_failures else []
    varying = dependents(order, [*own, *filter(may_fail, made_here)])
    # A gradient that is taken inside the body must find all that lies between its variables and its output there.
    for node in order:
        if node in varying and isinstance(node.operation, ir.Backward):
            varying = dependents(order, [*varying, *node.operands[1:]])
        elif node in varying and isinstance(node.operation, ir.CustomGradient):
            inputs = node.operands[2:][: len(node.operands) // 2 - 1]
            varying |= dependents(order, inputs) - set(inputs)
    free = free_nodes(order)
    return {node for node in order if node not in varying and node not in free}


def may_fail(node: Node) -> bool:
    """Return whether computing the node can raise an error that depends on its operands' values."""
    views = node.operation.path if isinstance(node.operation, ir.Scatter) else [node.operation]
    if any(isinstance(view, ir.Gather) and not view.in_range for view in views):
        return True
    is_integer_power = node.operation is ir.ELEMENTWISE["power"] and node.dtype.is_integer
    return is_integer_power or isinstance(node.operation, ir.Control)


def free_nodes(order: Sequence[Node]) -> set[Node]:
    """Return the nodes that a kernel computes for less than it takes to store and read them.

    Those are views, formulas of scalars and indices, and tables that are larger than what they are made of.
    """
    formulas: set[Node] = set()
    free: set[Node] = set()
    for node in order:
        operation, operands = node.operation, node.operands
        is_table = isinstance(operation, ir.Pointwise) and all(operand.shape != node.shape for operand in operands)
        if isinstance(operation, ir.Scalar | ir.Iota | ir.View | ir.Pointwise) and formulas.issuperset(operands):
            formulas.add(node)
        elif isinstance(operation, ir.Mark) and operation.kind == "variable":
            continue  # A gradient knows its variable by this very node.
        elif isinstance(operation, ir.View | ir.Control) or is_table or node.type.weak or node.type.grid:
            free.add(node)
    return free | formulas


def branch(condition: Node, if_true: Sequence[Node], if_false: Sequence[Node], known: Collection[Node]) -> list[Node]:
    """Return the results of one arm or the other, which have the same types. Only the chosen arm can fail.

    `known` has the nodes that the graph computes whatever the condition. The arms compute any other that they need.
    """
    condition = cast(condition, BOOL)
    before = dict.fromkeys(topological([condition, *known]))
    own_work = topological([*if_true, *if_false], without=before)
    differing = [(one, other) for one, other in zip(if_true, if_false, strict=True) if one is not other]
    for_one_arm = set(topological(if_true, without=before)) ^ set(topological(if_false, without=before))
    if _is_better_chosen(for_one_arm, differing):
        pairs = zip(if_true, if_false, strict=True)
        return [one if one is other else apply("where", condition, one, other) for one, other in pairs]
    variables = [node for node in own_work if node.operation == ir.Mark("variable") and not _is_local(node, own_work)]
    outputs = [node for node in own_work if isinstance(node.operation, ir.Output) and node.operands[0] in before]
    arms, operands = close([if_true, if_false], (), {*before, *variables, *outputs} - free_nodes([*before]))
    return outputs_of(make(ir.Branch(*arms), condition, *operands))


def _is_local(variable: Node, nodes: Sequence[Node]) -> bool:
    """Return whether the variable is one of a gradient that is taken among these nodes."""
    return any(isinstance(node.operation, ir.Backward) and variable in node.operands for node in nodes)


def _is_better_chosen(for_one_arm: Collection[Node], differing: Sequence[tuple[Node, Node]]) -> bool:
    """Return whether the arms differ only in arithmetic on single numbers, so that a kernel may compute both."""
    harmless = ir.Scalar | ir.Input | ir.View | ir.Pointwise
    if any(may_fail(node) or not isinstance(node.operation, harmless) for node in for_one_arm):
        return False
    touched = [*(node for node in for_one_arm if node.value is None), *(one for one, _ in differing)]
    return not any(node.ndim for node in touched)


def host_call(
    function: Callable[..., Sequence[Any]], name: str, operands: Sequence[Node], results: Sequence[tuple[Shape, DType]]
) -> list[Node]:
    """Return the results of a call that NumPy makes between kernels. `ir.HostCall` says what `function` must be."""
    return outputs_of(make(ir.HostCall(function, name, tuple(results)), *map(resolve_grid, operands)))


def output_types(operation: ir.Control) -> list[tuple[Shape, DType]]:
    """Return the shape and the dtype of each output, by its number."""
    match operation:
        case ir.Loop(body, length, carried):
            carries = [(node.shape, node.dtype) for node in body.results[:carried]]
            stacked = [((length or 0, *node.shape), node.dtype) for node in body.results[carried:]]
            return [((), INT64), *carries, *stacked]
        case ir.Branch(arm):
            return [(node.shape, node.dtype) for node in arm.results]
    return list(operation.results)


def outputs_of(node: Node) -> list[Node]:
    """Return a node for each output of a loop, a branch or a call to the host."""
    assert isinstance(node.operation, ir.Control)
    return [make(ir.Output(number, *type), node) for number, type in enumerate(output_types(node.operation))]
