"""What a traced function sees for `np`: NumPy, except where its dispatch would not bring a call to us."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.dsl import constants, functions, mutation
from exprc.dsl.expr import Expr, holds_traced, node_of
from exprc.dsl.numpy_api.table import unsupported
from exprc.dsl.traced_float import TracedFloat
from exprc.errors import DTypeError

# Their results are tables of constants, which the function may then index or assign to with expressions.
TABLES = (
    *("eye", "identity", "tri", "indices", "logspace", "geomspace", "fromiter"),
    *("hanning", "hamming", "bartlett", "blackman", "kaiser", "triu_indices", "tril_indices", "diag_indices"),
)
# We lack these. NumPy would ask for their argument's values, and the error would then not name them.
CONVERTERS = ("asfortranarray", "require", "asarray_chkfinite", "asmatrix")


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    return functions.full(shape, fill_value, dtype) if order == "C" else NotImplemented


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    are_whole = all(type(x) is int for x in (start, 0 if stop is None else stop, step))
    return functions.arange(start, stop, step, dtype) if are_whole else NotImplemented


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    if not holds_traced([start, stop]) or node_of(start).ndim or node_of(stop).ndim or num < 2:
        return NotImplemented
    first, last = functions.expr_of(start) * 1.0, functions.expr_of(stop) * 1.0
    span, counts = (last - first).astype((last - first).dtype), functions.arange(num)
    line = counts.astype(span.dtype) * (span / (num - endpoint)) + first
    line = functions.select(counts == num - 1, last, line) if endpoint else line
    return line if dtype is None else (line if np.dtype(dtype).kind == "f" else functions.floor(line)).astype(dtype)


def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, order: Any = None) -> Any:
    if isinstance(object, np.ndarray):
        object = constants.active().capture(object)
    if not holds_traced([object]) or order not in (None, "C", "K"):
        return NotImplemented
    x = object if isinstance(object, Expr) else _stacked(object)
    constants.active().has_copied |= order == "C"
    x = x.astype(x.dtype if dtype is None else dtype, copy=bool(copy) or (order == "C" and not mutation.is_dense(x)))
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def _stacked(items: Any) -> Expr:
    if isinstance(items, list | tuple):
        return functions.stack([_stacked(item) for item in items])
    return functions.astype(items, functions.expr_of(items).dtype)


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return _array(a, dtype, copy=None, ndmin=1, order="C")


MAKERS: dict[str, Callable[..., Any]] = {
    "zeros": lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype, order),
    "empty": lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype, order),
    "ones": lambda shape, dtype=None, order="C": _full(shape, 1.0, dtype, order),
    "full": _full,
    "arange": _arange,
    "linspace": _linspace,
    "array": _array,
    "asarray": _asarray,
    "asanyarray": _asarray,
    "ascontiguousarray": _ascontiguousarray,
    **dict.fromkeys(TABLES, lambda *args, **kwargs: NotImplemented),
}


def _maker(real: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def make(*args: Any, **kwargs: Any) -> Any:
        if not mutation.is_tracing():  # the stand-in has outlived its trace, in a closure
            return real(*args, **kwargs)
        try:
            made = traced(*args, **kwargs)
        except TypeError as refusal:  # other arguments, or a dtype that we lack: NumPy may yet make a table of them
            if isinstance(refusal, DTypeError) and any(isinstance(x, Expr) and not x._is_constant() for x in args):
                raise
            made = NotImplemented
        if made is NotImplemented:
            return constants.work_out(real, args, kwargs, None)
        if type(made) is not Expr or any(made is x for x in args):
            return made
        constants.active().made_by_numpy.add(made._node)
        return mutation.Array(made._node)

    return make


def _converter(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def convert(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Expr) and not x._is_constant() for x in (*args, *kwargs.values())):
            raise unsupported(f"np.{real.__name__}")
        return real(*args, **kwargs)

    return convert


class _ArrayType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, np.ndarray) or (isinstance(instance, Expr) and not mutation.is_number(instance))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return np.ndarray(*args, **kwargs)


def _isscalar(element: Any) -> bool:
    if isinstance(element, Expr):
        return mutation.is_number(element)
    return type(element) is TracedFloat or np.isscalar(element)


_BY_NAME: dict[str, Any] = {
    **{name: _maker(getattr(np, name), traced) for name, traced in MAKERS.items()},
    **{name: _converter(getattr(np, name)) for name in CONVERTERS},
    "ndarray": _ArrayType("ndarray", (np.ndarray,), {}),
    "isscalar": _isscalar,
}


class _NumPy(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        return constants.active().substitute(value) if name == "random" and mutation.is_tracing() else value


_numpy = _NumPy("numpy")
vars(_numpy).update(_BY_NAME)
_BY_IDENTITY = {id(np): _numpy} | {id(getattr(np, name)): stand_in for name, stand_in in _BY_NAME.items()}


def stand_in(value: Any) -> Any:
    """For the module, or a function that was imported from it."""
    return _BY_IDENTITY.get(id(value), value)
