"""EXPRC_DEBUG's `plan`, `source`, `values` and `nan`. Backends time their own kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.engines.backend import Backend, Executable
from exprc.engines.report import report
from exprc.ir.graph import operations as ir
from exprc.ir.graph.interpreter import evaluate_all
from exprc.ir.graph.nodes import Node, leaf_identity, topological
from exprc.ir.program import Plan
from exprc.passes.driver import prepare
from exprc.support.diagnostics import say

_NAMES: dict[type, str] = {
    ir.Matmul: "matmul",
    ir.Attention: "softmax",
    ir.Scan: "cumsum",
    ir.Scatter: "scatter_add",
    ir.Cast: "astype",
}


def instrumented(
    program: Executable,
    topics: frozenset[str],
    backend: Backend,
    plan: Plan,
    roots: Sequence[Node],
    leaves: Sequence[Node],
) -> Executable:
    if "plan" in topics:
        say("plan", f"\n{report(plan, backend)}")
    for kernel in report(plan, backend).kernels if "source" in topics else ():
        say("source", f"key={kernel.key}\n{kernel.source}")
    graph = prepare(roots) if "nan" in topics else []
    numbers = {leaf_identity(leaf): number for number, leaf in enumerate(leaves)}
    inputs = {node: numbers[leaf_identity(node)] for node in topological(graph) if leaf_identity(node) in numbers}

    def given(arguments: Sequence[Any]) -> list[tuple[Node, Any]]:
        return [(node, arguments[number]) for node, number in inputs.items()]

    def run(*arguments: Any) -> Any:
        try:  # before the program has checked them, and before it overwrites any
            before = {
                node: x if not node.typed.is_input else np.array(backend.download(x)) for node, x in given(arguments)
            }
        except (TypeError, IndexError):
            return 0
        result = program(*arguments)
        if type(result) is int:
            return result
        _name_first_nan(graph, before)
        new = iter(result if type(result) is tuple else (result,))
        for number, destination in enumerate(plan.call.destinations if "values" in topics else ()):
            say(
                "values",
                f"result {number}: {backend.download(next(new) if destination is None else arguments[destination])!r}",
            )
        return result

    return run if topics & {"values", "nan"} else program


def _name_first_nan(graph: Sequence[Node], leaves: dict[Node, Any]) -> None:
    """Fused kernels keep no intermediate values, so the interpreter goes over the graph again."""
    has_nan: set[Node] = set()
    for node, value in evaluate_all(graph, leaves):
        if node.dtype.kind != "f" or not np.isnan(value).any():
            continue
        has_nan.add(node)
        if node.operands and has_nan.isdisjoint(node.operands):
            operation = node.operation
            name = (
                operation.op.name
                if isinstance(operation, ir.Elementwise | ir.Reduce)
                else _NAMES.get(type(operation), "a view")
            )
            name += " reduction" * isinstance(operation, ir.Reduce)
            place = tuple(np.argwhere(np.isnan(value))[0].tolist())
            say("nan", f"{name} makes the first NaN, at {place} of its {node.dtype} result of shape {node.shape}")
            return
