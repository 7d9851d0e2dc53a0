"""Says which operations on arrays of pandas, xarray, PyTorch and JAX mean the same as they do in NumPy.

Those are fused, and the library itself does the rest. A lazy array that stands for such an array has a *template*: a
real array of that library with the same type and labels.
"""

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
# With NumPy's arguments, these methods of each library give what NumPy's give.
_REDUCTIONS = {"torch": ("sum", "mean"), "jax": ("sum", "mean", "max", "min", "var", "std")}
_KEEPING: set[object] = set()  # `keeps_library` adds to this.


def keeps_library(function: Function) -> Function:
    """Mark a function of one array that leaves it an array of its own library."""
    _KEEPING.add(function)
    return function


def library_of(value: Any) -> str | None:
    """Return the library of an array, a series or a table. A subclass has a meaning of its own, and gets None."""
    kind = type(value)
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    if package in ("jax", "jaxlib") and hasattr(kind, "__dlpack__"):
        return "jax"
    names = {"pandas": ("Series", "DataFrame"), "xarray": ("DataArray",), "torch": ("Tensor", "Parameter")}
    return package if kind.__name__ in names.get(package, ()) else None


def shared_array(value: Any) -> Any:
    """Return the elements as a NumPy array, if they are floats of one type that NumPy can see. Otherwise None."""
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
    indexes, other_indexes = first.indexes, second.indexes
    is_alike = first.dims == second.dims and indexes.keys() == other_indexes.keys()
    return bool(is_alike and all(indexes[name].equals(other_indexes[name]) for name in indexes))


def is_labelled(value: Any) -> bool:
    return library_of(value) in _LABELLED


def may_fuse_method(template: Any, method: str) -> bool:
    return method in _REDUCTIONS.get(str(library_of(template)), ())


def is_keeping(function: Any) -> bool:
    """Return whether the function is marked with `keeps_library`."""
    return function in _KEEPING


def template_of(value: Any) -> Any:
    """Return the real array whose library and labels the operand has, or None if it is not another library's."""
    if type(value) is LazyArray:
        return value._library
    return value if library_of(value) else None


def templates_of(values: Sequence[Any]) -> list[Any]:
    return [template for template in map(template_of, values) if template is not None]


def means_the_same(function: Any, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any]) -> bool:
    """Return whether the library would compute what NumPy does. `arrays` has the expression of each array operand."""
    templates = templates_of(args)
    if len(set(map(library_of, templates))) != 1:
        return False
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1 or dtypes.pop() not in (np.float32, np.float64):  # Each library has its own type rules.
        return False
    if type(function) is Method:
        return may_fuse_method(templates[0], function.__name__) and _is_over_plain_axes(args[1:], kwargs)
    others = [to_real(argument) for argument in args if template_of(argument) is None]
    if is_labelled(templates[0]):
        if not _line_up(templates, others, arrays):
            return False
    elif not all(type(other) in (int, float) for other in others):
        return False
    elif function is operator.matmul:
        return len(templates) == 2
    if type(function) is np.ufunc:
        gives_floats = function.signature is None and f"{'d' * function.nin}->d" in function.types
        return gives_floats and len(args) == function.nin and not kwargs
    return function in _ARITHMETIC or function in _COMPARISONS


def _is_over_plain_axes(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a reduction's arguments ask for the whole array, or for one axis by its number."""
    axes = [*args, *(kwargs[name] for name in kwargs.keys() - {"keepdims"})]
    is_whole = not (axes or kwargs)
    return is_whole or (kwargs.keys() <= {"axis", "keepdims"} and len(axes) == 1 and type(axes[0]) is int)


def _line_up(templates: list[Any], others: list[Any], arrays: list[Any]) -> bool:
    """Return whether matching by position is matching by label. These libraries take NumPy's arrays by position."""
    scalars = (int, float, arrays[0].dtype.type)  # A wider one would change NumPy's result, but not always theirs.
    return (
        all(type(other) in (*scalars, np.ndarray, LazyArray) for other in others)
        and all(array.shape in (templates[0].shape, ()) for array in arrays)
        and all(have_same_labels(templates[0], template) for template in templates[1:])
    )


def result_template(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Return the template of a fused call's result. A ufunc on JAX's arrays gives one of NumPy's, which has none."""
    template = templates_of(args)[0]
    return None if library_of(template) == "jax" and isinstance(function, np.ufunc) else template


def to_numpy(value: Any) -> Any:
    """Return a result as a NumPy array. One of pandas or xarray is copied, as it may be its elements' only holder."""
    array = foreign.as_array(value)
    return array.copy() if is_labelled(value) and type(array) is np.ndarray else array
