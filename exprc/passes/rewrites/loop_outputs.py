"""Makes loops and branches give just the outputs that the graph reads, and give them once."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from exprc.ir.builders.control_flow import outputs_of
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, substituted
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands


def merge_loops(roots: Sequence[Node]) -> list[Node]:
    """Replace each loop by one that does the same and stacks more values, as the gradient's forward pass does."""
    alike: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for node in topological(roots):
        if isinstance(node.operation, ir.Loop):
            alike[node.operands].append(node)
    wider = {}
    for loops in alike.values():
        for node in loops:
            extensions = [other for other in loops if _extends(other.operation, node.operation)]
            wider[node] = max(extensions, key=lambda other: len(outputs_of(other))).operation

    made: dict[tuple[ir.Operation, tuple[Node, ...]], Node] = {}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in wider:
            return with_operands(node, operands)
        return made.setdefault((wider[node], operands), make(wider[node], *operands))

    return rewrite(roots, replace)


def _extends(wide: ir.Operation, narrow: ir.Operation) -> bool:
    assert isinstance(wide, ir.Loop) and isinstance(narrow, ir.Loop)
    shortened = Body(wide.body.parameters, wide.body.results[: len(narrow.body.results)])
    return wide.with_fields(body=shortened) == narrow


def drop_unused_outputs(roots: Sequence[Node]) -> list[Node]:
    """Take from each loop and branch the results that nothing reads, and the operands that only those need."""
    used: dict[Node, set[int]] = defaultdict(set)
    smaller: dict[Node, tuple[ir.Operation, list[int], dict[int, int]]] = {}
    live = set(roots)
    for node in reversed(topological(roots)):  # Dropping an operand may leave an earlier output unused.
        if node not in live:
            continue
        places: Sequence[int] = range(len(node.operands))
        if isinstance(node.operation, ir.Output):
            used[node.operands[0]].add(node.operation.number)
        elif isinstance(node.operation, ir.Loop):
            _, places, _ = smaller[node] = _smaller_loop(node.operation, used[node])
        elif isinstance(node.operation, ir.Branch):
            _, places, _ = smaller[node] = _smaller_branch(node.operation, used[node])
        live.update(node.operands[place] for place in places)

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in live:
            return node
        if node in smaller:
            operation, places, _ = smaller[node]
            return make(operation, *[operands[place] for place in places])
        if isinstance(node.operation, ir.Output) and node.operands[0] in smaller:
            number = smaller[node.operands[0]][2][node.operation.number]
            return make(ir.Output(number, node.shape, node.dtype), *operands)
        return with_operands(node, operands)

    return rewrite(roots, replace)


def _smaller_loop(loop: ir.Loop, used: Collection[int]) -> tuple[ir.Loop, list[int], dict[int, int]]:
    """Return the loop for these outputs, the places of the operands that it takes, and the outputs' new numbers."""
    counter, *parameters = loop.body.parameters
    kept = {number - 1 for number in used if number} | ({0} if loop.stops else set())
    while True:
        results = drop_unused_outputs([loop.body.results[place] for place in sorted(kept)])
        read = set(topological(results))
        needed = {place for place in range(loop.carried) if parameters[place] in read}
        if needed <= kept:
            break
        kept |= needed
    carried = [place for place in sorted(kept) if place < loop.carried]
    others = [place for place in range(loop.carried, len(parameters)) if parameters[place] in read]
    changes = {
        "body": Body([counter, *(parameters[place] for place in carried + others)], results),
        "carried": len(carried),
        "sliced": sum(place < loop.carried + loop.sliced for place in others),
    }
    places = carried + others + ([len(parameters)] if loop.length is None else [])
    numbers = {0: 0} | {place + 1: number for number, place in enumerate(sorted(kept), 1)}
    return loop.with_fields(**changes), places, numbers


def _smaller_branch(branch: ir.Branch, used: Collection[int]) -> tuple[ir.Branch, list[int], dict[int, int]]:
    """Return for a branch what `_smaller_loop` does for a loop."""
    kept, parameters = sorted(used), branch.if_true.parameters
    shared = dict(zip(branch.if_false.parameters, parameters, strict=True))
    if_true = drop_unused_outputs([branch.if_true.results[number] for number in kept])
    if_false = drop_unused_outputs(substituted([branch.if_false.results[number] for number in kept], shared))
    read = set(topological([*if_true, *if_false]))
    places = [place for place, parameter in enumerate(parameters) if parameter in read]
    arms = [Body([parameters[place] for place in places], results) for results in (if_true, if_false)]
    return ir.Branch(*arms), [0, *(place + 1 for place in places)], {old: new for new, old in enumerate(kept)}
