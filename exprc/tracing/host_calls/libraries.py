"""Arguments from pandas, xarray, PyTorch and JAX. What means the same in NumPy is fused, and they do the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.array.protocol import Function
from exprc.errors import ExprcError
from exprc.interop import foreign
from exprc.tracing.values.proxies import LazyArray, Method, to_real

_LABELLED = ("pandas", "xarray")
_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg, operator.abs}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
_REDUCTIONS = {"torch": ("sum", "mean"), "jax": ("sum", "mean", "max", "min", "var", "std")}
_KEEPING: set[object] = set()


def keeps_library(function: Function) -> Function:
    """Mark a function of one array that leaves it an array of its own library."""
    _KEEPING.add(function)
    return function


def library_of(value: Any) -> str | None:
    """The library of an array, a series or a table. A subclass of one has a meaning of its own."""
    kind = type(value)
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    if package in ("jax", "jaxlib") and hasattr(kind, "__dlpack__"):
        return "jax"
    names = {"pandas": ("Series", "DataFrame"), "xarray": ("DataArray",), "torch": ("Tensor", "Parameter")}
    return package if kind.__name__ in names.get(package, ()) else None


def shared_array(value: Any) -> Any:
    """Its elements as a NumPy array, if they are floats of one type that NumPy can see. Otherwise None."""
    dtypes = set(value.dtypes) if type(value).__name__ == "DataFrame" else {getattr(value, "dtype", None)}
    if library_of(value) in _LABELLED and not (len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)):
        return None
    try:
        array = foreign.as_array(value)
    except ExprcError:
        return None
    return array if type(array) is np.ndarray and array.dtype in (np.float32, np.float64) else None


def have_same_labels(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or first.shape != second.shape:
        return False
    if library_of(first) == "pandas":
        return all(a.equals(b) for a, b in zip(first.axes, second.axes, strict=True))
    indexes = first.indexes, second.indexes
    is_alike = first.dims == second.dims and indexes[0].keys() == indexes[1].keys()
    return bool(is_alike and all(indexes[0][name].equals(indexes[1][name]) for name in indexes[0]))


def is_labelled(value: Any) -> bool:
    return library_of(value) in _LABELLED


def may_fuse(template: Any, method: str) -> bool:
    return method in _REDUCTIONS.get(str(library_of(template)), ())


def keeps(function: Any) -> bool:
    return function in _KEEPING


def template_of(value: Any) -> Any:
    """The real array whose library and labels the operand has, if any."""
    return value._library if type(value) is LazyArray else value if library_of(value) else None


def means_the_same(function: Any, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any]) -> bool:
    """`arrays` are the expressions for those of `args` that are arrays."""
    templates = [x for x in map(template_of, args) if x is not None]
    dtypes = {array.dtype for array in arrays}
    if len({library_of(x) for x in templates}) != 1 or len(dtypes) > 1 or dtypes.pop() not in (np.float32, np.float64):
        return False
    if type(function) is Method:
        return may_fuse(templates[0], function.__name__) and _is_over_plain_axes(args[1:], kwargs)
    others = [to_real(x) for x in args if template_of(x) is None]
    if is_labelled(templates[0]):
        if not _line_up(templates, others, arrays):
            return False
    elif not all(type(x) in (int, float) for x in others):
        return False
    elif function is operator.matmul:
        return len(templates) == 2
    if type(function) is np.ufunc:
        gives_floats = function.signature is None and f"{'d' * function.nin}->d" in function.types
        return gives_floats and len(args) == function.nin and not kwargs
    return function in _ARITHMETIC or function in _COMPARISONS


def _is_over_plain_axes(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    axes = [*args, *(kwargs[name] for name in kwargs.keys() - {"keepdims"})]
    is_whole = not (axes or kwargs)
    return is_whole or (kwargs.keys() <= {"axis", "keepdims"} and len(axes) == 1 and type(axes[0]) is int)


def _line_up(templates: list[Any], others: list[Any], arrays: list[Any]) -> bool:
    """Whether matching by position is matching by label. These libraries take NumPy's arrays by position."""
    scalars = (int, float, arrays[0].dtype.type)  # a wider one would change NumPy's result, and not always theirs
    return (
        all(type(x) in (*scalars, np.ndarray, LazyArray) for x in others)
        and all(array.shape in (templates[0].shape, ()) for array in arrays)
        and all(have_same_labels(templates[0], x) for x in templates[1:])
    )


def result_template(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    template = next(x for x in map(template_of, args) if x is not None)
    return None if library_of(template) == "jax" and isinstance(function, np.ufunc) else template


def to_numpy(value: Any) -> Any:
    """A result as the manual promises it. A pandas or xarray array may be the only holder of its elements."""
    array = foreign.as_array(value)
    return array.copy() if is_labelled(value) and type(array) is np.ndarray else array
