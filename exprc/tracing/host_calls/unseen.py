"""Calls code that the tracer does not see. Such code gets real arrays, and finds all pending work done."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Array, Expr
from exprc.engines.tensor import Tensor
from exprc.errors import ExprcError
from exprc.tracing.error_codes import UNSUPPORTED_CODES, with_code
from exprc.tracing.pending import concretization
from exprc.tracing.pending.operands import lift
from exprc.tracing.values.introspection import name_of, type_name
from exprc.tracing.values.proxies import LazyArray, is_array, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class _Call(functools.partial[Any]):
    """The user's own frame makes this call, and drops it when the callee returns or raises. Then tracing goes on."""

    tracer: Tracer

    def __del__(self) -> None:
        self.tracer.resume()


def _why(function: Any) -> str:
    return f"it calls {name_of(function)}, which exprc cannot see into"


def prepare(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """The callee is to be called by the user's frame, where `eval`, `logging` and `warnings` look for their caller."""
    if type(function) is LazyArray or not callable(to_real(function)):
        raise TypeError(f"'{type_name(tracer.type_of(function))}' object is not callable")
    tracer.suspend(_why(function), function, *args, *kwargs.values())
    named = {name: tracer.real(value) for name, value in kwargs.items()}
    call = _Call(tracer.real(function), *map(tracer.real, args), **named)
    call.tracer = tracer
    return call


def are_host_arrays(tracer: Tracer, arrays: Sequence[Any]) -> bool:
    """Whether each of these is, or will be, an array that NumPy can take."""
    return not any(
        x._is_dense if type(x) is LazyArray else type(x) is Tensor or isinstance(x, Expr) or tracer.is_dask_array(x)
        for x in map(unwrap_computed, arrays)
    )


def from_host(tracer: Tracer, result: Any) -> Any:
    """Where the call gives tensors, each array that NumPy has made becomes one too."""
    if not tracer.gives_tensors:
        return result
    if type(result) is not np.ndarray:
        return tracer.local_objects.rebuilt(result, functools.partial(from_host, tracer))
    try:
        node = lift(tracer, result)._node
    except ExprcError:  # a dtype that no tensor has
        return result
    return tracer.work.new_lazy(Array(node), is_dsl=False, is_dense=True)


def call_on_host(
    tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: ExprcError | None = None
) -> Any:
    """Call what takes NumPy's arrays. `refusal` has the code for the exception that it is expected to raise."""
    if refusal is not None and refusal.code not in UNSUPPORTED_CODES:
        tracer.abandon_recording()
    copies = _Copies(tracer, _why(function))
    given, named = copies.converted(args), {name: copies.converted(value) for name, value in kwargs.items()}
    try:
        return copies.finish(tracer.run_unseen(_why(function), function, *given, **named))
    except Exception as error:
        if (coded := with_code(error, refusal, may_be_handled=tracer.try_depth > 0)) is error:
            raise
    try:
        raise coded
    finally:
        del coded  # its traceback holds this frame


class _Copies:
    """NumPy gets a copy of each tensor and expression, and what it writes there is written back."""

    def __init__(self, tracer: Tracer, why: str) -> None:
        self._tracer, self._why = tracer, why
        self._copies: list[tuple[Any, Any, bytes]] = []

    def converted(self, value: Any) -> Any:
        tracer, kind = self._tracer, type(value := unwrap_computed(value))
        if kind is tuple or (kind is list and value in tracer.local_objects):
            items = [*map(self.converted, value)]
            return value if all(map(operator.is_, items, value)) else kind(items)
        if not is_array(value) or are_host_arrays(tracer, [value]) or tracer.stands_for_dask(value):
            return value
        copy = concretization.value_of(tracer, value, self._why).copy()
        self._copies.append((value, copy, copy.tobytes()))
        return copy

    def finish(self, result: Any) -> Any:
        for target, copy, before in self._copies:
            if copy.tobytes() != before:
                self._tracer.store_item(target, ..., copy)
        for target, copy, _ in self._copies:
            if copy is result:
                return target
        return from_host(self._tracer, result) if self._copies else result
