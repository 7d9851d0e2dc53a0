"""Views the arrays of pandas, xarray, PyTorch, JAX and other libraries as NumPy arrays, without a copy.

None of those libraries is imported here: a value is recognised by the package that its class comes from.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import DTypeError, ExprcError, ShapeError, SharingError

# A subclass of ndarray that overrides one of these computes differently, or carries something along, such as a unit.
_ARITHMETIC_METHODS = ("__array_ufunc__", "__array_function__", "__array_finalize__", "__array_wrap__", "__mul__")


def _comes_from(value: Any, *packages: str) -> bool:
    return any(kind.__module__.partition(".")[0] in packages for kind in type(value).__mro__)


def is_array_like(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")


def is_dask_array(value: Any) -> bool:
    """Return whether the value is a Dask array."""
    return hasattr(type(value), "numblocks") and _comes_from(value, "dask")


def _loses_meaning(value: Any, advice: str) -> DTypeError:
    return DTypeError("unsupported-array", f"a {type(value).__name__} would lose its meaning. {advice}")


def check_subclass(array: NDArray[Any]) -> None:
    """Refuse a subclass of ndarray whose results would differ from those of its plain data."""
    kind = type(array)
    base = np.memmap if issubclass(kind, np.memmap) else np.ndarray
    if kind is base:
        return
    if any(getattr(kind, name) is not getattr(base, name) for name in _ARITHMETIC_METHODS):
        raise _loses_meaning(array, "Pass a plain ndarray of its data.")


def as_array(value: Any) -> Any:
    """Return a NumPy view of an array-like value. Dask's arrays and exprc's own values are returned as they are."""
    if _comes_from(value, "xarray"):
        return as_array(value.data) if hasattr(type(value), "data") else _read_only_values(value)
    if isinstance(value, np.ndarray | np.generic) or _comes_from(value, "exprc"):
        return value
    if is_dask_array(value):
        if any(map(math.isnan, value.shape)):
            raise ShapeError("unknown-chunks", "a Dask array's shape is unknown. Call compute_chunk_sizes() on it.")
        return value
    if _comes_from(value, "pandas"):
        return _read_only_values(value)
    if _comes_from(value, "torch") and value.is_neg():  # DLPack would drop this flag.
        raise SharingError("needs-copy", "this tensor's values are negated lazily. Pass tensor.resolve_neg().")
    if hasattr(type(value), "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            if _comes_from(value, "jax", "jaxlib"):  # DLPack lacks some of JAX's dtypes and devices.
                return np.asarray(value)
            raise SharingError("needs-copy", f"NumPy cannot share this {type(value).__name__}: {error}") from None
    if hasattr(type(value), "__array_ufunc__") or hasattr(type(value), "__array_function__"):
        raise _loses_meaning(value, "Pass np.asarray of it.")
    return _read_only_values(value)


def _read_only_values(value: Any) -> NDArray[Any]:
    """The result is read-only because it may be a copy, in which a write would be lost."""
    array = np.asarray(value).view()
    array.flags.writeable = False
    return array


def contents(value: Any) -> list[NDArray[Any]]:
    """Return the arrays of numbers that another library's array or table holds now, as far as NumPy can see them."""
    has_columns = hasattr(type(value), "columns") or hasattr(type(value), "data_vars")
    if has_columns and _comes_from(value, "pandas", "xarray"):
        return [array for _, column in value.items() for array in contents(column)]
    try:
        array = as_array(value)
    except ExprcError:
        return []
    return [array] if isinstance(array, np.ndarray) and array.dtype != object else []


def as_arrays(values: Sequence[Any]) -> list[Any]:
    check_labels(values)
    return [as_array(value) for value in values]


def check_labels(values: Sequence[Any]) -> None:
    """Refuse the arguments of one call if their labels would match them up differently from their positions."""
    labelled = [value for value in values if _comes_from(value, "pandas", "xarray")]
    for first, second in itertools.combinations(labelled, 2):
        if _are_misaligned(first, second):
            raise ShapeError(
                "labels-differ",
                f"a {type(first).__name__} and a {type(second).__name__} have their labels in different places, and "
                "would be matched by position. Align them first, or pass .to_numpy() of each.",
            )


def _are_misaligned(first: Any, second: Any) -> bool:
    if _comes_from(first, "xarray") and _comes_from(second, "xarray"):
        return _dimensions_differ(first, second)
    first_axes, second_axes = getattr(first, "axes", ()), getattr(second, "axes", ())
    has_same_rank = len(first_axes) == len(second_axes)
    # A series beside a table may stand for its rows or for its columns, so then every pair of axes is a candidate.
    pairs = zip(first_axes, second_axes, strict=True) if has_same_rank else itertools.product(first_axes, second_axes)
    candidates = [(left, right) for left, right in pairs if len(left) == len(right)]
    differing = [(left, right) for left, right in candidates if not left.equals(right)]
    if not differing:
        return False
    is_reordered = any(left.isin(right).all() for left, right in differing)
    return has_same_rank or is_reordered or len(differing) == len(candidates)


def _dimensions_differ(first: Any, second: Any) -> bool:
    """Return whether two xarray values differ in the names of their trailing dimensions, or in an index."""
    shorter, longer = sorted((tuple(first.dims), tuple(second.dims)), key=len)
    if shorter != longer[len(longer) - len(shorter) :]:
        return True
    left, right = getattr(first, "indexes", {}), getattr(second, "indexes", {})
    return any(not left[name].equals(right[name]) for name in left if name in right)
