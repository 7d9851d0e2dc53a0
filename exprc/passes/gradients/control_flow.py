"""The rules for loops and branches. A loop's gradient is a loop in the other direction, over its body's gradient.

The forward loop stacks what the backward trips read and cannot cheaply compute again: the carries that they mention,
and the values that `ForwardValues` saves. A loop inside the body runs again in each backward trip, and stacks its own
then.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Protocol

from exprc.errors import DTypeError
from exprc.ir.builders import control_flow
from exprc.ir.builders.control_flow import Carry, outputs_of
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, dependents, parameter_like, substituted
from exprc.ir.graph.nodes import Node, make, topological
from exprc.passes.gradients.contributions import zero_gradient

_SAVED = ir.Mark("saved")


class Sweep(Protocol):
    """A Sweep returns each variable's gradient, given those of some outputs. It adds to what is in `sums`."""

    def __call__(
        self, seeds: Sequence[tuple[Node, Node]], variables: Sequence[Node], sums: Mapping[Node, Node]
    ) -> list[Node]: ...


# This gives those of some nodes, which are in topological order, that depend on the variables with a derivative.
FindActive = Callable[[Sequence[Node], set[Node]], set[Node]]


def loop_rule(
    node: Node, gradients: Mapping[int, Node], active: Collection[Node], sweep: Sweep, find_active: FindActive
) -> Iterator[tuple[Node, Node]]:
    """Yield operands of the loop with their gradients, given the gradients of its outputs by number."""
    loop = node.operation
    assert isinstance(loop, ir.Loop)
    if loop.length is None or loop.stops or loop.resumable:
        raise DTypeError("not-differentiable", "a loop has a gradient only if its number of trips is known beforehand.")
    counter, *parameters = loop.body.parameters
    results, first_invariant = loop.body.results, loop.carried + loop.sliced
    given = {number - 1: gradient for number, gradient in gradients.items()}  # by the place of the body's result
    variables = _places_with_gradients(loop, node.operands, given, active, find_active)
    carried = [place for place in variables if place < loop.carried]
    sliced = [place for place in variables if loop.carried <= place < first_invariant]
    invariant = [place for place in variables if place >= first_invariant]

    # The backward loop carries a gradient for each carry, and the sum so far of each invariant's.
    initial = {place: given.get(place) or zero_gradient(parameters[place]) for place in carried}
    initial |= {place: make(ir.Mark("zero"), zero_gradient(parameters[place])) for place in invariant}
    current = {place: parameter_like(gradient) for place, gradient in initial.items()}
    stacked = {place: parameter_like(zero_gradient(results[place])) for place in given if place >= loop.carried}
    seeds = [(results[place], current[place]) for place in carried] + [(results[x], row) for x, row in stacked.items()]
    sums = {parameters[place]: current[place] for place in invariant}
    backward = sweep(seeds, [parameters[place] for place in (*carried, *invariant, *sliced)], sums)

    residuals = _residuals(backward, loop)
    forward = loop.with_fields(body=Body(loop.body.parameters, [*results, *residuals]))
    stacks = outputs_of(make(forward, *node.operands))[1 + len(results) :]
    rows = {residual: parameter_like(residual) for residual in residuals}
    invariants = dict(zip(parameters[first_invariant:], node.operands[first_invariant:], strict=True))
    backward = substituted(backward, rows | invariants)
    outputs = control_flow.loop(
        loop.length,
        counter,
        [Carry(initial[place], current[place], new) for place, new in zip(current, backward, strict=False)],
        [
            *zip(
                node.operands[loop.carried : first_invariant], parameters[loop.carried : first_invariant], strict=True
            ),
            *zip(stacks, rows.values(), strict=True),
            *((given[place], row) for place, row in stacked.items()),
        ],
        backward[len(current) :],
        reverse=not loop.reverse,
    )
    operands = [node.operands[place] for place in (*carried, *invariant, *sliced)]
    return zip(operands, (*outputs.carries, *outputs.stacked), strict=True)


def _places_with_gradients(
    loop: ir.Loop, operands: Sequence[Node], given: Collection[int], active: Collection[Node], find_active: FindActive
) -> list[int]:
    """Return the places of the operands whose parameters depend on a variable, and lead to a given gradient."""
    parameters, results = loop.body.parameters[1:], loop.body.results
    carries = range(loop.carried)
    variables = {parameter for parameter, operand in zip(parameters, operands, strict=True) if operand in active}
    while True:
        reached = find_active(loop.body.nodes, variables)
        if not (more := {parameters[place] for place in carries if results[place] in reached} - variables):
            break
        variables |= more
    wanted = set(given)
    while True:
        read = set(topological([results[place] for place in wanted]))
        read.update(parameters[place] for place in wanted if place < loop.carried)
        if not (further := {place for place in carries if parameters[place] in read} - wanted):
            break
        wanted |= further
    return [place for place, parameter in enumerate(parameters) if parameter in variables and parameter in read]


def _residuals(backward: Sequence[Node], loop: ir.Loop) -> list[Node]:
    """Return the values of a forward trip that must be kept for its backward trip."""
    own = loop.body.parameters[: 1 + loop.carried + loop.sliced]
    varying = dependents(loop.body.nodes, own)
    saved = [node.operands[0] for node in topological(backward) if node.operation == _SAVED]
    # Storing a narrow float would round it, which the trip itself does not.
    kept = {node for node in saved if node in varying and node.value is None and not node.dtype.is_narrow}
    kept.update(own[1 : 1 + loop.carried])
    read = [*backward, *(operand for node in topological(backward, without=kept) for operand in node.operands)]
    return list(dict.fromkeys(node for node in read if node in kept))


def branch_rule(
    node: Node, gradients: Mapping[int, Node], active: Collection[Node], sweep: Sweep
) -> Iterator[tuple[Node, Node]]:
    """Do what `loop_rule` does for a branch. Each arm of the backward branch computes its forward values again."""
    assert isinstance(node.operation, ir.Branch)
    condition, *operands = node.operands
    places = [place for place, operand in enumerate(operands) if operand in active]
    seeds = [parameter_like(gradient) for gradient in gradients.values()]
    arms = []
    for arm in (node.operation.if_true, node.operation.if_false):
        outputs = [arm.results[number] for number in gradients]
        backward = sweep([*zip(outputs, seeds, strict=True)], [arm.parameters[place] for place in places], {})
        arms.append(Body([*arm.parameters, *seeds], backward))
    outputs = outputs_of(make(ir.Branch(*arms), condition, *operands, *gradients.values()))
    return zip([operands[place] for place in places], outputs, strict=True)
