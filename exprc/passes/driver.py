"""The passes from a graph to a plan, in order. `EXPRC_DEBUG=passes` prints the IR after each.

A pass is a function that returns new IR and leaves its input alone. Each is called through `run`, which only makes the
call unless the IR is being printed. A pass is skipped if the graph has no node for it to work on.

A new rewrite usually goes in `run_graph_passes`, after the first `simplify`, so that equal values are already one node.
Put it after `differentiate` if it should also see backward passes, and in `make_plan` if it looks at sizes.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import ParamSpec, Protocol, TypeVar

from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import in_bodies
from exprc.ir.graph.nodes import Node, check_size, topological
from exprc.ir.program import Call, Plan, Program
from exprc.passes.blocks import cut_into_blocks, has_control_flow
from exprc.passes.convolutions import recognise_convolutions
from exprc.passes.frozen.panels import PanelWidth
from exprc.passes.kernel_passes import (
    ArgumentNumbers,
    build_plan,
    drop_unset_stores,
    fuse,
    lower_groups,
    remove_hazards,
    rewrite_large_stores,
)
from exprc.passes.memory.checks import add_checks, check_buffers, checks_first, find_bounds, with_room_for_checks
from exprc.passes.memory.fills import skip_covered_fills
from exprc.passes.memory.ordering import consumers_first
from exprc.passes.memory.storage import temporary_sizes
from exprc.passes.rewrites.argmax import expand_arg_reductions
from exprc.passes.rewrites.attention import recognise_attention
from exprc.passes.rewrites.complex_products import split_complex_products
from exprc.passes.rewrites.empty_gathers import is_empty_gather, remove_empty_gathers
from exprc.passes.rewrites.epilogues import sink_reshapes
from exprc.passes.rewrites.grid_views import lower_grid_views
from exprc.passes.rewrites.loop_outputs import drop_unused_outputs, merge_loops
from exprc.passes.rewrites.pairwise_tables import unroll_short_reductions
from exprc.passes.rewrites.recurrences import recognise_recurrences
from exprc.passes.rewrites.simplify import drop_idle_phases, simplify
from exprc.passes.rewrites.state_scans import recognise_state_scans
from exprc.passes.rewrites.weak_floats import narrow_weak_floats
from exprc.support.symbolic import examples

# The rewrites that look at sizes are tried only if some node has at least this many elements.
SMALLEST_REWRITTEN = 8192

Inputs = ParamSpec("Inputs")
IR = TypeVar("IR")


class RunPass(Protocol):
    """A RunPass calls a pass with the arguments that follow it, and returns the pass's result."""

    def __call__(self, function: Callable[Inputs, IR], /, *args: Inputs.args, **kwargs: Inputs.kwargs) -> IR: ...


def run_graph_passes(roots: Sequence[Node], by_size: bool = False, run: RunPass = operator.call) -> list[Node]:
    """Run the passes that turn a graph into another graph, and return the new roots.

    Afterwards the graph is simplified, and has no grid view, `ArgReduce`, `Gradient` or complex `Matmul`.
    """
    nodes = topological(roots)
    check_size(len(nodes))
    kinds = {type(node.operation) for node in nodes}
    has_gradients = not kinds.isdisjoint((ir.Mark, ir.CustomGradient, ir.Backward))

    graph = _run_forward_passes(roots, kinds, by_size, run)
    if has_gradients:
        from exprc.passes.gradients import differentiate  # This is late so that other programs start sooner.

        graph = run(differentiate, graph)
        graph = run(simplify, graph)
    if ir.Scan in kinds and has_gradients:
        graph = run(recognise_state_scans, graph)
        graph = run(simplify, graph)
    if ir.Matmul in kinds and any(node.dtype.is_complex for node in nodes):
        graph = run(split_complex_products, graph, by_size)
        graph = run(simplify, graph)
    if ir.Loop in kinds and has_gradients:
        graph = run(merge_loops, graph)
        graph = run(drop_unused_outputs, graph)
        graph = _move_products(graph, by_size, run)
    if ir.Matmul in kinds and (ir.Reshape in kinds or has_gradients):
        graph = run(sink_reshapes, graph)
    if ir.Output in kinds:
        graph = run(drop_unused_outputs, graph)
    return graph


def _run_forward_passes(roots: Sequence[Node], kinds: set[type], by_size: bool, run: RunPass) -> list[Node]:
    """Run the passes that `differentiate` needs, on a graph that has these kinds of operation."""
    graph = list(roots)
    has_reductions = ir.Reduce in kinds or ir.ArgReduce in kinds
    if ir.Output in kinds and ir.Backward in kinds:  # Otherwise a body can wait until it is planned.
        graph = run(prepare_bodies, graph)
    if ir.ResolveGrid in kinds or ir.WithGrid in kinds:
        graph = run(lower_grid_views, graph)
        graph = run(narrow_weak_floats, graph)
    if ir.ArgReduce in kinds:
        graph = run(expand_arg_reductions, graph, by_size and _has_large_node(topological(graph)))
    graph = run(simplify, graph)
    if ir.Window in kinds and ir.Matmul in kinds:
        graph = run(recognise_convolutions, graph)
        graph = run(sink_reshapes, graph)
        graph = run(simplify, graph)
    if ir.Loop in kinds:
        graph = _move_products(graph, by_size, run)
    if ir.Matmul in kinds and has_reductions:
        graph = run(recognise_attention, graph)
    if ir.Scan in kinds and has_reductions:
        graph = run(recognise_state_scans, graph)
        graph = run(simplify, graph)
    return graph


def _move_products(roots: Sequence[Node], by_size: bool, run: RunPass) -> list[Node]:
    """Take out of loops the products that their trips need not do in order.

    This runs before `differentiate`, so that the gradients of what moves are outside too, and again for backward loops.
    """
    from exprc.passes.loops.hoisting import hoist_products  # These are late so that other programs start sooner.
    from exprc.passes.loops.sinking import sink_products

    return run(sink_products, run(hoist_products, roots, by_size), by_size)


def prepare_bodies(roots: Sequence[Node]) -> list[Node]:
    """Run the passes that `differentiate` needs on the bodies of the graph's loops and branches, and on theirs."""

    def prepare(results: Sequence[Node]) -> list[Node]:
        kinds = {ir.Backward, *(type(node.operation) for node in topological(results))}
        return _run_forward_passes(results, kinds, False, operator.call)

    return in_bodies(roots, prepare)


def make_program(
    roots: Sequence[Node],
    leaves: Sequence[Node],
    call: Call,
    by_size: bool = False,
    paged: bool = False,
    print_passes: bool = False,
    fuses_loops: bool = True,
    panel_width: PanelWidth | None = None,
) -> Plan | Program:
    """Return what `make_plan` does, or for a graph with control flow a program, each of whose blocks is such a plan.

    With `fuses_loops`, a loop whose step is elementwise becomes a kernel, and is no control flow. Only a CPU has a
    `panel_width`, and its loops get their weights and rows in the way that suits its caches.
    """
    plan = functools.partial(make_plan, by_size=by_size, paged=paged, print_passes=print_passes)
    if not has_control_flow(roots):
        return plan(roots, leaves, call)
    run = _printer(roots, leaves) if print_passes else operator.call
    graph = run_graph_passes(roots, by_size and not paged, run)
    if fuses_loops:
        graph = run(recognise_recurrences, graph)
    if not has_control_flow(graph):
        return plan(graph, leaves, call)
    if by_size and panel_width:
        from exprc.passes.loops.rows import fetch_rows
        from exprc.passes.loops.weights import lay_out_weights

        graph = run(lay_out_weights, graph, panel_width)
        graph = run(fetch_rows, graph)
    return run(cut_into_blocks, graph, leaves, call, plan, _with_recurrences if fuses_loops else run_graph_passes)


def _with_recurrences(roots: Sequence[Node]) -> list[Node]:
    return recognise_recurrences(run_graph_passes(roots))


def make_plan(
    roots: Sequence[Node],
    leaves: Sequence[Node],
    call: Call,
    by_size: bool = False,
    paged: bool = False,
    print_passes: bool = False,
) -> Plan:
    """Run every pass, and return the plan that computes `roots`.

    `leaves[i]` is argument i, and the value of any other leaf becomes a constant of the plan. Unless `by_size`, a
    formula has the same kernels at every size, which is what a registry can hold. On a device whose memory is `paged`,
    a gather must reach all of an array's pages at once, so no pass adds one.
    """
    run = _printer(roots, leaves) if print_passes else operator.call
    numbers = ArgumentNumbers(leaves)

    graph = run_graph_passes(roots, by_size and not paged, run)
    nodes = topological(graph)
    bounds = find_bounds(nodes)
    needs_checks = bool(bounds) and call.writes_in_place
    checked_call = with_room_for_checks(call, bounds) if needs_checks else call
    is_large = by_size and _has_large_node(nodes)

    if needs_checks:
        graph = run(add_checks, graph, bounds)
    if by_size and any(map(is_empty_gather, nodes)):
        graph = run(remove_empty_gathers, graph)
        graph = run(simplify, graph)
    if by_size and any(isinstance(node.operation, ir.Shear) for node in nodes):
        graph = run(drop_idle_phases, graph)
    if is_large:
        graph = run(unroll_short_reductions, graph)
        graph = run(skip_covered_fills, graph)
    fused = run(fuse, graph, checked_call, numbers)
    if is_large:
        fused = run(rewrite_large_stores, fused, checked_call, numbers)
    lowered = run(lower_groups, fused, checked_call, numbers)
    lowered = run(remove_hazards, lowered, checked_call, numbers)
    launches = run(drop_unset_stores, lowered)
    if not call.overlaps:
        launches = run(consumers_first, launches, examples(temporary_sizes(lowered.memory)))
    if needs_checks:
        launches = run(checks_first, launches, check_buffers(lowered.fused.results, lowered.memory))
    return run(build_plan, launches, lowered, bounds, call, numbers)


def _has_large_node(nodes: Sequence[Node]) -> bool:
    return any(math.prod(node.shape) >= SMALLEST_REWRITTEN for node in nodes)


def _printer(roots: Sequence[Node], leaves: Sequence[Node]) -> RunPass:
    from exprc.passes.printing import PassPrinter  # This is late because only debugging needs it.

    return PassPrinter(roots, leaves)
