"""Calls *unseen code*, which the tracer cannot follow. Such code gets real arrays, and finds all pending work done.

Most callees get a tensor as it is. Those that take only NumPy's arrays are called through `call_on_host`, which passes
a copy of each tensor and expression, and writes back what the callee has changed in it.
"""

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
from exprc.tracing.pending.lifting import lift
from exprc.tracing.values.introspection import name_of, type_name
from exprc.tracing.values.proxies import LazyArray, is_array, to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class _ResumingCall(functools.partial[Any]):
    """A call that the user's frame makes, and drops when the callee returns or raises. Then tracing goes on."""

    tracer: Tracer

    def __del__(self) -> None:
        self.tracer.resume()


def _why(function: Any) -> str:
    return f"it calls {name_of(function)}, which exprc cannot see into"


def prepare(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Make a barrier, and return the call with its real arguments bound.

    The user's own frame is to make it, because `eval`, `logging` and `warnings` look at their caller's frame.
    """
    if type(function) is LazyArray or not callable(to_real(function)):
        raise TypeError(f"'{type_name(tracer.type_of(function))}' object is not callable")
    tracer.suspend(_why(function), function, *args, *kwargs.values())
    real_kwargs = {name: tracer.real(value) for name, value in kwargs.items()}
    call = _ResumingCall(tracer.real(function), *map(tracer.real, args), **real_kwargs)
    call.tracer = tracer
    return call


def are_host_arrays(tracer: Tracer, arrays: Sequence[Any]) -> bool:
    """Return whether each of these is, or will be, an array that NumPy can take."""
    return all(_is_host_array(tracer, unwrap_computed(array)) for array in arrays)


def _is_host_array(tracer: Tracer, array: Any) -> bool:
    if type(array) is LazyArray:
        return not array._is_dense
    return not (type(array) is Tensor or isinstance(array, Expr) or tracer.is_dask_array(array))


def from_host(tracer: Tracer, result: Any) -> Any:
    """Return NumPy's result. Where the call gives tensors, each array in it becomes a lazy tensor."""
    if not tracer.gives_tensors:
        return result
    if type(result) is not np.ndarray:
        return tracer.local_objects.rebuilt(result, functools.partial(from_host, tracer))
    try:
        node = lift(tracer, result)._node
    except ExprcError:  # No tensor has this dtype.
        return result
    return tracer.work.new_lazy(Array(node), is_dsl=False, is_dense=True)


def call_on_host(
    tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: ExprcError | None = None
) -> Any:
    """Call code that takes NumPy's arrays. `refusal` has the code for the exception that it is expected to raise."""
    if refusal is not None and refusal.code not in UNSUPPORTED_CODES:
        tracer.abandon_recording()
    copies = _HostCopies(tracer, _why(function))
    host_args = copies.converted(args)
    host_kwargs = {name: copies.converted(value) for name, value in kwargs.items()}
    try:
        return copies.finish(tracer.run_unseen(_why(function), function, *host_args, **host_kwargs))
    except Exception as error:
        if (coded := with_code(error, refusal, may_be_handled=tracer.try_depth > 0)) is error:
            raise
    # It is raised outside the handler, so that the error which it replaces does not become its context.
    try:
        raise coded
    finally:
        del coded  # Its traceback holds this frame.


class _HostCopies:
    """The NumPy copies that one callee gets in place of tensors and expressions."""

    def __init__(self, tracer: Tracer, why: str) -> None:
        self._tracer, self._why = tracer, why
        self._copies: list[tuple[Any, Any, bytes]] = []  # Each has the original, its copy, and the copy's bytes before.

    def converted(self, value: Any) -> Any:
        """Return the argument, with a copy for each array in it that NumPy cannot take."""
        value = unwrap_computed(value)
        tracer, kind = self._tracer, type(value)
        if kind is tuple or (kind is list and value in tracer.local_objects):
            items = [*map(self.converted, value)]
            return value if all(map(operator.is_, items, value)) else kind(items)
        if not is_array(value) or are_host_arrays(tracer, [value]) or tracer.stands_for_dask(value):
            return value
        copy = concretization.value_of(tracer, value, self._why).copy()
        self._copies.append((value, copy, copy.tobytes()))
        return copy

    def finish(self, result: Any) -> Any:
        """Write back each copy that the callee has changed, and return what the traced code is to see as its result."""
        for target, copy, before in self._copies:
            if copy.tobytes() != before:
                self._tracer.store_item(target, ..., copy)
        for target, copy, _ in self._copies:
            if copy is result:
                return target
        return from_host(self._tracer, result) if self._copies else result
