"""Makes a node of a call that has no formula but only computes, such as `np.fft.fft`, inside a loop that is rolled.

The types of its results are learnt from a call on made-up arrays, and are checked on every trip.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, is_symbolic, revealed
from exprc.ir.builders import control_flow
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.nodes import Node
from exprc.tracing.array_calls.samples import laid_out_like
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.proxies import to_real, tree_leaves, tree_map, with_items

if TYPE_CHECKING:
    from exprc.tracing.array_loops.trips import Trip


class _Operand(NamedTuple):
    """This stands for the node's operand of this number, which the function takes as a value of this class."""

    number: int
    kind: type


@dataclass(frozen=True)
class _HostFunction:
    """This is the function of an `ir.HostCall`. It raises if its results are not of the types that were expected."""

    function: Any
    text: Hashable  # It describes the arguments, which are not all hashable, and of which 1 and 1.0 would be equal.
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    types: tuple[Any, ...] | None = None

    def call(self, *arrays: Any) -> Any:
        def filled(value: Any) -> Any:
            if type(value) is not _Operand:
                return value
            return arrays[value.number] if value.kind is np.ndarray else value.kind(arrays[value.number][()])

        kwargs = {name: tree_map(filled, value) for name, value in self.kwargs.items()}
        with np.errstate(all="ignore"):
            return self.function(*tree_map(filled, self.args), **kwargs)

    def __call__(self, *arrays: Any) -> list[Any]:
        results = _flat(self.call(*arrays))
        if _types(results) != self.types:
            raise TypeError(f"{name_of(self.function)} gives another shape or dtype than it did before")
        return results


def _flat(result: Any) -> list[Any]:
    return tree_leaves(list(result) if isinstance(result, tuple) else result)


def _types(results: list[Any]) -> tuple[Any, ...]:
    return tuple([(type(result), np.shape(result), getattr(result, "dtype", None)) for result in results])


def call(trip: Trip, function: Any, operands: Operands) -> Any:
    """Return lazy arrays for the results of the call."""
    tracer, name = trip.tracer, name_of(function)
    nodes: list[Node] = []
    samples: list[Any] = []

    def as_operand(value: Any) -> Any:
        if type(value) is TracedNumber and (is_symbolic(value) or isinstance(value._value, float | np.floating)):
            node, kind = value.scalar(), type(to_real(value))
        elif tracer.takes_for_array(value):
            expr = lift_after_writes(tracer, value)
            if not isinstance(expr, Expr):
                trip.refuse(f"it calls {name} on `x[mask]`, whose shape depends on the data")
            node = resolve_grid(expr._node)
            kind = expr.dtype.type if mutation.is_number(expr) else np.ndarray
            kind = type(kind(0).item()) if node.type.weak and not node.ndim else kind
        else:
            return revealed(value)
        nodes.append(node)
        samples.append(_made_up(node))
        return _Operand(len(nodes) - 1, kind)

    args, kwargs = operands.converted(as_operand)
    host = _HostFunction(function, repr((args, kwargs)), args, kwargs)
    sample = host.call(*samples)
    results = _flat(sample)
    if not all(isinstance(result, np.ndarray | np.number | np.bool_) for result in results):
        trip.refuse(f"Python needs what {name} gives")
    if any(np.may_share_memory(result, other) for result in results for other in samples):
        trip.refuse(f"it takes a view with {name}, which has no formula")

    types = [(result.shape, as_dtype(result.dtype)) for result in results]
    host = _HostFunction(function, host.text, args, kwargs, _types(results))
    outputs = iter(control_flow.host_call(host, name, nodes, types))
    tracer.note_host_step(function)

    def as_lazy(result: Any) -> Any:
        expr = laid_out_like(Expr(next(outputs)), result)
        return tracer.work.new_lazy(expr, is_dsl=False, is_dense=tracer.gives_tensors)

    if isinstance(sample, tuple):
        return with_items(sample, [*map(as_lazy, sample)])
    return tracer.local_objects.add([*map(as_lazy, sample)]) if type(sample) is list else as_lazy(sample)


def _made_up(node: Node) -> Any:
    """Return values that most functions take: indices of 0, and a matrix that is positive definite if it is square."""
    is_square = node.ndim >= 2 and node.shape[-1] == node.shape[-2]
    array = np.full(node.shape, 0.5 if node.dtype.is_inexact else 0, node.dtype.numpy)
    if is_square and node.dtype.is_inexact:
        array += np.eye(node.shape[-1], dtype=array.dtype)
    array.flags.writeable = False
    return array
