"""The plain level: the function runs on the real arrays, and its results are then made what `jit` promises."""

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

MAX_DEPTH = 8  # of the containers in a result whose expressions are computed


def call_plain(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    engine: ComputeEngine | None,
    has_foreign: bool,
) -> Any:
    token = plain_call.set(PlainCall(lambda: engine or shared_engine()))
    try:
        return as_arrays(function(*args, **kwargs), has_foreign)
    except Exception as error:
        if (coded := with_code(error)) is error:
            raise
    finally:
        plain_call.reset(token)
    try:
        raise coded
    finally:
        del coded  # its traceback holds this frame


def as_arrays(result: Any, has_foreign: bool, depth: int = 0) -> Any:
    """Expressions are computed. If an argument was another library's array, such results become NumPy's."""
    kind: Any = type(result)
    if kind is np.ndarray:
        return result
    if issubclass(kind, Expr):
        return np.asarray(result)[()]
    if has_foreign and libraries.library_of(result):
        array = libraries.to_numpy(result)
        return _with_exact_integers(array, result)[()] if type(array) is np.ndarray else array
    if depth == MAX_DEPTH or not (kind is list or kind is dict or issubclass(kind, tuple)):
        return result
    items = list(result.values() if kind is dict else result)
    if not any(issubclass(x, Expr | tuple | list | dict) or has_foreign for x in set(map(type, items))):
        return result
    converted = [as_arrays(item, has_foreign, depth + 1) for item in items]
    if all(new is old for new, old in zip(converted, items, strict=True)):
        return result
    if kind is dict:
        return dict(zip(result, converted, strict=True))
    return kind._make(converted) if hasattr(kind, "_make") else kind(converted)


def _with_exact_integers(array: NDArray[Any], source: Any) -> NDArray[Any]:
    """pandas makes floats of integers that stand beside floats or gaps. If that rounds one, this gives objects."""
    if libraries.library_of(source) != "pandas" or array.dtype.kind not in "fc":
        return array
    dtypes = source.dtypes if source.ndim == 2 else [source.dtype]
    if all(dtype.kind == "f" for dtype in dtypes) or not (is_large := abs(array) >= 2**53).any():
        return array
    exact: NDArray[Any] = source.astype(object).to_numpy(copy=True)
    return array if (exact[is_large] == array[is_large].astype(object)).all() else exact
