"""From a graph to a plan: the passes, in order."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, check_size, leaf_identity, topological
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Call, Plan
from exprc.passes.axis_names import name_axes
from exprc.passes.fusion.partition import partition
from exprc.passes.lowering.lower import Lowered, Memory, lower
from exprc.passes.memory import storage
from exprc.passes.memory.arena import consumers_first, pack_temporaries
from exprc.passes.memory.checks import CHECK, check_of, checks_first, find_bounds, for_host
from exprc.passes.rewrites.argmax import expand_arg_reductions
from exprc.passes.rewrites.attention import recognise_attention
from exprc.passes.rewrites.empty_gathers import remove_empty_gathers
from exprc.passes.rewrites.epilogues import sink_reshapes
from exprc.passes.rewrites.grid_views import lower_grid_views
from exprc.passes.rewrites.joins import write_joins_in_pieces
from exprc.passes.rewrites.pairwise_tables import in_strips, unroll_short_sums
from exprc.passes.rewrites.simplify import simplify
from exprc.passes.rewrites.state_scans import weigh_scans
from exprc.passes.rewrites.weak_floats import narrow_weak_floats

SMALLEST_REWRITTEN = 8192  # elements of the largest node
MAX_REWRITES = 3  # a strip of one table may need all of a reduction of another, and a piece may be a join
_UNSET = ir.Mark("unset")


def make_plan(
    roots: Sequence[Node], leaves: Sequence[Node], call: Call, by_size: bool = False, paged: bool = False
) -> Plan:
    """`leaves[i]` is argument i. Any other parameter's value becomes a constant of the plan.

    Unless `by_size`, a formula has the same kernels at every size, which is what a registry can hold. On a
    device whose memory is `paged`, a gather must reach all of an array's pages at once, so none is added.
    """
    numbers = {leaf_identity(leaf): number for number, leaf in enumerate(leaves)}
    constants: list[float] = []

    def argument_of(leaf: Node) -> int:
        if leaf_identity(leaf) not in numbers:
            numbers[leaf] = len(leaves) + len(constants)
            constants.append(leaf.value)
        return numbers[leaf_identity(leaf)]

    results = prepare(roots, by_size and not paged)
    bounds = find_bounds(results)
    destinations = {number for number in call.destinations if number is not None}
    checks = [check_of(bound) for bound in bounds] if destinations else []
    # From here on, a check is one more result.
    checked_call = dataclasses.replace(call, destinations=(*[None] * len(checks), *call.destinations))
    launches, memory, results = _cut([*checks, *results], checked_call, argument_of, by_size)
    sizes = {at.number: x.nbytes for at, x in memory.values() if at.space == "temporary"}
    temporary_bytes = tuple([sizes[number] for number in range(len(sizes))])
    stored_checks = frozenset([memory[node].buffer for node in results[: len(checks)]])
    launches = launches if call.overlaps else consumers_first(launches, temporary_bytes)
    launches = tuple(itertools.chain(*checks_first(launches, stored_checks))) if checks else launches
    offsets, arena_bytes = pack_temporaries(launches, temporary_bytes)
    new = [memory[node].layout for node in results if memory[node].buffer.space == "result"]
    host_bounds = for_host(bounds, argument_of)
    replaced = frozenset(destinations - {argument_of(node) for node in memory if node.typed.is_input})
    return Plan(
        call,
        tuple(constants),
        tuple(new),
        temporary_bytes,
        offsets,
        arena_bytes,
        launches,
        host_bounds,
        stored_checks,
        replaced,
    )


def _cut(
    results: list[Node], call: Call, argument_of: storage.ArgumentOf, by_size: bool
) -> tuple[tuple[Launch, ...], dict[Node, Memory], list[Node]]:
    """The launches, each stored node's memory, and the results as they have been rewritten to make those safe."""
    order = topological(results) if by_size else []
    is_large = _has_large_node(order)
    for rewritten in [remove_empty_gathers, *[unroll_short_sums] * is_large]:
        if (quicker := rewritten(results, order)) != results:
            order = topological(results := simplify(quicker))
    rewrites = MAX_REWRITES * is_large
    while True:
        order = storage.running_order(results, call)
        separated = storage.separate_owners(results, order, call, argument_of)
        if separated != results:
            results, order = separated, storage.running_order(separated, call)
        names = name_axes(order)
        read = {argument_of(node) for node in order if node.typed.is_input}
        groups = partition(
            order, results, names, {x for x, to in zip(results, call.destinations, strict=True) if to in read}
        )
        stored = [output.node for group in groups for output in group.outputs]
        if rewrites and (better := in_strips(results, order, groups) or write_joins_in_pieces(results, stored)):
            results, rewrites = better, rewrites - 1
            continue
        memory = storage.assign_memory(results, order, groups, call, argument_of)
        lowered = [lower(group, names, memory, argument_of) for group in groups]
        lowered = lowered if call.overlaps else storage.readers_first(lowered, memory)
        safer = storage.remove_hazards(results, lowered, memory, call)
        if safer is None and (early := _written_before_checks(results, lowered, memory)):
            safer = storage.written_last(results, early, call)
        if safer is None:
            launches = [each.launch for each in lowered if any(x.node.operation != _UNSET for x in each.writes)]
            return tuple(launches), memory, results
        results = safer


def _written_before_checks(results: Sequence[Node], lowered: Sequence[Lowered], memory: dict[Node, Memory]) -> set[int]:
    """The destinations that would change before the checks are done, as when indices come from a new value."""
    if not (checks := {memory[node].buffer for node in results if node.operation == CHECK}):
        return set()
    first, _ = checks_first([each.launch for each in lowered], checks)
    written = [launch.buffers[number] for launch in first for number in launch.kernel.stored]
    return {buffer.number for buffer in written if buffer.space == "argument"}


def _has_large_node(nodes: Sequence[Node]) -> bool:
    return any(math.prod(node.shape) >= SMALLEST_REWRITTEN for node in nodes)


def prepare(roots: Sequence[Node], by_size: bool = False) -> list[Node]:
    """The passes that rewrite the graph. Each runs only if there is a node for it to work on."""
    nodes = topological(roots)
    check_size(len(nodes))
    kinds = {type(node.operation) for node in nodes}
    if ir.ResolveGrid in kinds or ir.WithGrid in kinds:
        roots = narrow_weak_floats(lower_grid_views(roots))
    if ir.ArgReduce in kinds:
        roots = expand_arg_reductions(roots, by_size and _has_large_node(topological(roots)))
        kinds.add(ir.Reduce)
    results = simplify(roots)
    if ir.Matmul in kinds and ir.Reduce in kinds:
        results = recognise_attention(results)
    if ir.Scan in kinds and ir.Reduce in kinds:
        results = simplify(weigh_scans(results))
    if not kinds.isdisjoint((ir.Mark, ir.CustomGradient, ir.Backward)):
        from exprc.passes.gradients import differentiate  # late, so that other programs start sooner

        results = simplify(differentiate(results))
        results = simplify(weigh_scans(results)) if ir.Scan in kinds else results
        kinds.add(ir.Reshape)
    return sink_reshapes(results) if ir.Matmul in kinds and ir.Reshape in kinds else results
