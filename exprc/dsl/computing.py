"""This module runs expressions on an engine, or explains how they would run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.engines.engine import ComputeEngine
from exprc.engines.runner import runner_of, storages
from exprc.engines.tensor import Tensor, destination_node
from exprc.errors import ArgumentError
from exprc.ir.builders.arguments import shape_of
from exprc.ir.builders.elementwise import cast, check_fits, check_same_kind
from exprc.ir.builders.grid import fit, own_shape, widened_shape
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.nodes import Node, signature
from exprc.ir.graph.tensor_types import Shape

if TYPE_CHECKING:
    from exprc.engines.report import Report

__traceable__ = False  # these functions run plans, so jit calls them with real arrays

Out = TypeVar("Out")


def compute(engine: ComputeEngine, expr: Any, *shape: Any, dtype: Any = None) -> Any:
    """Return a new `Tensor` with the expression's value. A tuple of expressions shares its work, and gives a tuple.

    The shape is inferred unless it is given. `dtype` converts as `astype` does, and may be a tuple too.
    """
    # The usual call, with one expression that has no 2-D view, takes a short way for the sake of its latency.
    if type(expr) is Expr and not shape and dtype is None and expr._node.typed.type.grid is None:
        return Tensor(engine, runner_of(engine).compute((expr._node,)))
    return _new_tensors(engine, expr, _roots(expr, shape, dtype, _widened))


def compute_reduce(engine: ComputeEngine, expr: Any, *shape: Any, dtype: Any = None) -> Any:
    """Compute as `compute` does, but leave reduced axes at length 1, so that `row_reduce_sum(x)` gives (rows, 1)."""
    return _new_tensors(engine, expr, _roots(expr, shape, dtype, _reduced))


def compute_into(engine: ComputeEngine, expr: Any, out: Out) -> Out:
    """Write the value into a tensor or array, or a tuple of them, as if every input were read first. Return `out`."""
    nodes, targets = _nodes(expr), [destination_node(each) for each in _several(out)]
    _check_count(nodes, targets, "outputs")
    for node, target in zip(nodes, targets, strict=True):
        check_same_kind(node, target.dtype)
    roots = [fit(cast(node, target.dtype), target.shape) for node, target in zip(nodes, targets, strict=True)]
    runner_of(engine).compute(roots, targets)
    return out


def explain(engine: ComputeEngine, expr: Any, *shape: Any, dtype: Any = None) -> Report:
    """Return a report of the kernels that `compute` would run. Nothing is run or compiled."""
    from exprc.engines.report import report  # This is late because few programs need it.

    runner, roots = runner_of(engine), _roots(expr, shape, dtype, _widened)
    leaves = signature(roots)[1]
    arguments = [runner.argument(leaf.value) for leaf in leaves]
    return report(runner.plan(roots, leaves, arguments, [None] * len(roots)), runner.backend)


def _several(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def _nodes(expr: Any) -> list[Node]:
    return [node_of(each) for each in _several(expr)]


def _check_count(nodes: Sequence[Node], others: Sequence[Any], what: str) -> None:
    if len(nodes) != len(others):
        raise ArgumentError("count-mismatch", f"there are {len(nodes)} expressions and {len(others)} {what}.")


def _roots(expr: Any, lengths: tuple[Any, ...], dtype: Any, shaped: Callable[[Node, Shape | None], Node]) -> list[Node]:
    """Return the node of each result, converted to its dtype and then fitted by `shaped` to the requested shape."""
    nodes, shape = _nodes(expr), shape_of(lengths) if lengths else None
    dtypes = dtype if isinstance(dtype, tuple | list) else [dtype] * len(nodes)
    _check_count(nodes, dtypes, "dtypes")
    return [shaped(_converted(node, each), shape) for node, each in zip(nodes, dtypes, strict=True)]


def _converted(node: Node, dtype: Any) -> Node:
    if dtype is None:
        return node
    check_fits(node, as_dtype(dtype))
    return cast(node, as_dtype(dtype))


def _widened(node: Node, shape: Shape | None) -> Node:
    """Fit a result to `shape`, or else widen a row or column reduction to the grid of its operand."""
    return fit(node, widened_shape(node) if shape is None else shape, shape)


def _reduced(node: Node, shape: Shape | None) -> Node:
    """Fit a result to `shape`, except along the axes where its own length is 1."""
    if shape is None:
        return fit(node, own_shape(node))
    own = (None,) * len(shape) + node.shape
    return fit(node, tuple([1 if own[axis] == 1 else shape[axis] for axis in range(-len(shape), 0)]), shape)


def _new_tensors(engine: ComputeEngine, expr: Any, roots: list[Node]) -> Any:
    tensors = tuple([Tensor(engine, storage) for storage in storages(runner_of(engine).compute(roots))])
    return tensors if isinstance(expr, tuple | list) else tensors[0]
