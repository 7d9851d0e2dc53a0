"""Runs a *plain* call: the undecorated function on the real arrays, with no tracing and no fusion.

Its results and errors are then converted, so that the caller sees what a traced call would have given.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.array.expr import Expr
from exprc.array.protocol import PlainCall, plain_call
from exprc.engines.cpu.engine import shared_engine
from exprc.engines.engine import ComputeEngine
from exprc.tracing.error_codes import with_code
from exprc.tracing.host_calls import libraries

# The expressions in a result are computed down to this depth of containers.
MAX_RESULT_DEPTH = 8


def call_plain(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    engine: ComputeEngine | None,
    has_foreign: bool,
) -> Any:
    """Call the function as it is. Any expression of the DSL that it meets is computed on the engine."""
    token = plain_call.set(PlainCall(lambda: engine or shared_engine()))
    try:
        return as_arrays(function(*args, **kwargs), has_foreign)
    except Exception as error:
        if (coded := with_code(error)) is error:
            raise
    finally:
        plain_call.reset(token)
    # It is raised outside the handler, so that the error which it replaces does not become its context.
    try:
        raise coded
    finally:
        del coded  # its traceback holds this frame


def as_arrays(result: Any, has_foreign: bool, depth: int = 0) -> Any:
    """Return the result with each expression in it computed. A container is copied only if an item changes.

    If `has_foreign`, an argument was another library's array, and such arrays in the result become NumPy's.
    """
    kind: Any = type(result)
    if kind is np.ndarray:
        return result
    if issubclass(kind, Expr):
        return np.asarray(result)[()]
    if has_foreign and libraries.library_of(result):
        array = libraries.to_numpy(result)
        return _with_exact_integers(array, result)[()] if type(array) is np.ndarray else array
    is_container = kind is list or kind is dict or issubclass(kind, tuple)
    if depth == MAX_RESULT_DEPTH or not is_container:
        return result
    items = list(result.values() if kind is dict else result)
    item_types = set(map(type, items))
    if not any(has_foreign or issubclass(item_type, Expr | tuple | list | dict) for item_type in item_types):
        return result
    converted = [as_arrays(item, has_foreign, depth + 1) for item in items]
    if all(new is old for new, old in zip(converted, items, strict=True)):
        return result
    if kind is dict:
        return dict(zip(result, converted, strict=True))
    return kind._make(converted) if hasattr(kind, "_make") else kind(converted)


def _with_exact_integers(array: NDArray[Any], source: Any) -> NDArray[Any]:
    """Return the array that `source` was converted to, or an array of objects if the conversion rounded an integer.

    pandas makes floats of integers that stand beside floats or gaps, and a float64 holds only 53 bits of one.
    """
    if libraries.library_of(source) != "pandas" or array.dtype.kind not in "fc":
        return array
    dtypes = source.dtypes if source.ndim == 2 else [source.dtype]
    if all(dtype.kind == "f" for dtype in dtypes):
        return array
    is_large = abs(array) >= 2**53
    if not is_large.any():
        return array
    exact: NDArray[Any] = source.astype(object).to_numpy(copy=True)
    return array if (exact[is_large] == array[is_large].astype(object)).all() else exact
