"""Defines `ArrayCall`, the state of one array operation from its operands to its place in the pending work."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exprc.array.expr import Expr
from exprc.array.numpy_api.table import Formula
from exprc.engines.tensor import Tensor
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node
from exprc.tracing.pending.operands import Operands
from exprc.tracing.pending.requirements import Requirement
from exprc.tracing.values.proxies import LazyArray, Method

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# The formulas of these functions index with numbers that are in range by construction.
_METHODS_IN_RANGE = ("searchsorted", "diagonal", "trace", "repeat")
_FUNCTIONS_IN_RANGE = (*_METHODS_IN_RANGE, "interp", "diag", "pad", "einsum", "convolve", "correlate")
_IN_RANGE = {*(getattr(np, name) for name in _FUNCTIONS_IN_RANGE), *map(Method, _METHODS_IN_RANGE), sliding_window_view}


class OwnOperation:
    """An operation that a rule makes in place of one of NumPy's, whose name it has in reports.

    Without a formula it is a host step. `stays_in_range` says that the formula makes its own indices.
    """

    def __init__(
        self, name: str, on_arrays: Callable[..., Any], formula: Formula | None = None, stays_in_range: bool = False
    ) -> None:
        self.__qualname__, self.__name__ = name, name.rpartition(".")[2]
        self._on_arrays, self.formula, self.stays_in_range = on_arrays, formula, stays_in_range

    def __call__(self, *args: Any) -> Any:
        return self._on_arrays(*args)


class ArrayCall:
    """One call of an array operation. While its formula is built, it is `tracer.array_call`."""

    def __init__(self, tracer: Tracer, function: Any, operands: Operands, is_builder: bool) -> None:
        self.tracer = tracer
        self.function = function
        self.operands = operands
        self.is_builder = is_builder  # The function is one of exprc's own, which is marked with `builds`.

        # The lazy arrays among the results get these three, which `LazyArray` explains.
        self.is_dsl = is_builder or any(map(stands_for_expression, operands.arrays))
        self.is_dense = self.is_dsl or any(map(_has_no_views, operands.arrays)) or tracer.gives_tensors
        self.library: Any = None

        # These are the arguments with an expression for each array, once those have been lifted.
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}

        # The formula reports these two through the tracer. Each array that it writes comes with its node from before.
        self.writes: list[tuple[Expr, Node]] = []
        self.requirements: list[Requirement] = []

        # NumPy is asked at most once for a sample. See `samples.py`.
        self.has_sample = False
        self.sample: Any = None

    def stays_in_range(self) -> bool:
        """Return whether the formula makes its own indices, which need no check."""
        return self.function in _IN_RANGE or (type(self.function) is OwnOperation and self.function.stays_in_range)

    def undo_writes(self) -> None:
        for expr, node in reversed(self.writes):
            expr._node = node


def stands_for_expression(array: Any) -> bool:
    """Return whether the undecorated function would have an expression of the DSL here."""
    return array._is_dsl if type(array) is LazyArray else isinstance(array, Expr)


def _has_no_views(array: Any) -> bool:
    return array._is_dense if type(array) is LazyArray else type(array) is Tensor or foreign.is_dask_array(array)
