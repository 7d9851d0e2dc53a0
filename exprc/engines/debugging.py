"""The topics `plan`, `source`, `values` and `nan` of `EXPRC_DEBUG`.

The others are elsewhere: `passes/printing.py` prints the passes, each backend times its own kernels, and the Vulkan
runtime turns on validation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.engines.backend import Backend, Executable
from exprc.engines.report import report
from exprc.ir.graph import operations as ir
from exprc.ir.graph.interpreter import evaluate_all
from exprc.ir.graph.nodes import Node, leaf_identity, topological
from exprc.ir.program import Plan, Program
from exprc.passes.driver import run_graph_passes
from exprc.support.diagnostics import say

# A message calls these operations by the name that the user wrote.
_USER_NAMES: dict[type, str] = {
    ir.Matmul: "matmul",
    ir.Attention: "softmax",
    ir.Scan: "cumsum",
    ir.Scatter: "scatter_add",
    ir.Cast: "astype",
    ir.Output: "a loop or a branch",
}


def instrumented(
    executable: Executable,
    topics: frozenset[str],
    backend: Backend,
    plan: Plan | Program,
    roots: Sequence[Node],
    leaves: Sequence[Node],
) -> Executable:
    """Print the plan and its code, and return an executable that reports on each run, as far as `topics` ask."""
    if "plan" in topics:
        say("plan", f"\n{report(plan, backend)}")
    if "source" in topics:
        for kernel in report(plan, backend).kernels:
            say("source", f"key={kernel.key}\n{kernel.source}")
    if topics.isdisjoint(("values", "nan")):
        return executable
    graph = run_graph_passes(roots) if "nan" in topics else []
    numbers = {leaf_identity(leaf): number for number, leaf in enumerate(leaves)}
    inputs = {node: numbers[leaf_identity(node)] for node in topological(graph) if leaf_identity(node) in numbers}

    def run(*arguments: Any) -> Any:
        try:  # The arrays are copied before the executable overwrites any, and so before it has checked them.
            before = {
                node: np.array(backend.download(arguments[number])) if node.typed.is_input else arguments[number]
                for node, number in inputs.items()
            }
        except (TypeError, IndexError):
            return 0  # This is an executable's answer to arguments that it does not take.
        result = executable(*arguments)
        if type(result) is not int:
            _name_first_nan(graph, before)
            if "values" in topics:
                _print_values(plan, backend, arguments, result)
        return result

    return run


def _print_values(plan: Plan | Program, backend: Backend, arguments: Sequence[Any], result: Any) -> None:
    new_arrays = iter(result if type(result) is tuple else (result,))
    for number, destination in enumerate(plan.call.destinations):
        array = next(new_arrays) if destination is None else arguments[destination]
        say("values", f"result {number}: {backend.download(array)!r}")


def _name_first_nan(graph: Sequence[Node], leaves: dict[Node, Any]) -> None:
    """Print the first node that makes a NaN from operands without one.

    Fused kernels keep no intermediate values, so the interpreter goes over the graph again.
    """
    has_nan: set[Node] = set()
    for node, value in evaluate_all(graph, leaves):
        if not node.dtype.is_inexact or not np.isnan(value).any():
            continue
        has_nan.add(node)
        operands = node.operands[0].operands if isinstance(node.operation, ir.Output) else node.operands
        if operands and has_nan.isdisjoint(operands):
            name, place = _user_name(node.operation), tuple(np.argwhere(np.isnan(value))[0].tolist())
            say("nan", f"{name} makes the first NaN, at {place} of its {node.dtype} result of shape {node.shape}")
            return


def _user_name(operation: ir.Operation) -> str:
    match operation:
        case ir.Elementwise(op):
            return op.name
        case ir.Reduce(op):
            return f"{op.name} reduction"
    return _USER_NAMES.get(type(operation), "a view")
