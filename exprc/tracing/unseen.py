"""Calls code that the tracer does not see. Such code gets real arrays, and finds all pending work done."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.engines.tensor import Tensor
from exprc.errors import ExprcError
from exprc.tracing.failures import LACKING, with_code
from exprc.tracing.operands import lifted
from exprc.tracing.values import Lazy, is_array, name_of, real, settled

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

__all__ = ["LACKING"]


class _Call(functools.partial[Any]):
    """The user's own frame makes this call, and drops it when the callee returns or raises. Then tracing goes on."""

    tracer: Tracer

    def __del__(self) -> None:
        self.tracer.resume()


def prepare(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    tracer.suspend(
        f"it calls {name_of(real(function))}, which exprc cannot see into", function, *args, *kwargs.values()
    )
    try:
        call = _Call.__new__(
            _Call, tracer.real(function), *map(tracer.real, args), **{x: tracer.real(y) for x, y in kwargs.items()}
        )
    except TypeError:  # it is not callable
        tracer.resume()
        return lambda: tracer.real(function)()
    call.tracer = tracer
    return call


def are_host_arrays(tracer: Tracer, arrays: Sequence[Any]) -> bool:
    """Whether each of these is, or will be, an array that NumPy can take."""
    return not any(
        x._is_dense if type(x) is Lazy else type(x) is Tensor or isinstance(x, Expr) or tracer.is_chunked_array(x)
        for x in map(settled, arrays)
    )


def on_host(tracer: Tracer, value: Any, why: str) -> Any:
    """A copy of a tensor's or an expression's values, and anything else as it really is."""
    value = settled(value)
    is_elsewhere = is_array(value) or tracer.is_chunked_array(value)
    return tracer.value_of(value, why) if is_elsewhere else real(value)


def from_host(tracer: Tracer, result: Any) -> Any:
    """Where the call gives tensors, each array that NumPy has made becomes one too."""
    if not tracer.gives_tensors:
        return result
    if isinstance(result, tuple):
        return tuple.__new__(type(result), [from_host(tracer, item) for item in result])
    if type(result) is list:
        return tracer.own.add([from_host(tracer, item) for item in result])
    try:
        node = lifted(tracer, result)._node if type(result) is np.ndarray else None
    except ExprcError:  # a dtype that no tensor has
        return result
    return result if node is None else tracer.work.new_lazy(mutation.Array(node), is_dsl=False, is_dense=True)


def call_on_host(
    tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: ExprcError | None = None
) -> Any:
    """Call what takes NumPy's arrays. It gets a copy of each tensor, and what it writes there is written back."""
    why = f"it calls {name_of(function)}, which exprc cannot see into"
    if refusal is not None and refusal.code not in LACKING:
        tracer.abandon_recording()
    copies: list[tuple[Any, Any, Any]] = []

    def converted(value: Any) -> Any:
        kind = type(value := settled(value))
        if kind is tuple or (kind is list and value in tracer.own):
            items = [*map(converted, value)]
            return value if all(x is y for x, y in zip(items, value, strict=True)) else kind(items)
        if not is_array(value) or are_host_arrays(tracer, [value]):
            return value
        copy = np.array(array) if isinstance(array := tracer.value_of(value, why), np.ndarray) else array
        copies.append((value, copy, np.array(copy)))
        return copy

    given, named = converted(args), {name: converted(value) for name, value in kwargs.items()}
    try:
        result = tracer.run_unseen(why, function, *given, **named)
    except Exception as error:
        failure = with_code(error, refusal)
        if failure is error:
            raise
    else:
        for target, copy, before in copies:
            if copy.tobytes() != before.tobytes():
                tracer.store_item(target, ..., copy)
        return (
            next((target for target, copy, _ in copies if copy is result), None)
            if any(x[1] is result for x in copies)
            else from_host(tracer, result)
            if copies
            else result
        )
    raise failure
