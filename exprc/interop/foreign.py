"""Other libraries' arrays as NumPy's, without a copy. None of those libraries is imported here."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import DTypeError, ExprcError, ShapeError, SharingError

# A subclass that has one of these of its own computes differently, or carries something along.
_MEANING = ("__array_ufunc__", "__array_function__", "__array_finalize__", "__array_wrap__", "__mul__")


def _comes_from(value: Any, *packages: str) -> bool:
    return any(kind.__module__.partition(".")[0] in packages for kind in type(value).__mro__)


def is_array_like(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")


def is_chunked(value: Any) -> bool:
    """Whether it is a Dask array."""
    return hasattr(type(value), "numblocks") and _comes_from(value, "dask")


def _loses_meaning(value: Any, advice: str) -> DTypeError:
    return DTypeError("unsupported-array", f"a {type(value).__name__} would lose its meaning. {advice}")


def check_subclass(array: NDArray[Any]) -> None:
    kind = type(array)
    usual = np.memmap if issubclass(kind, np.memmap) else np.ndarray
    if kind is not usual and any(getattr(kind, name) is not getattr(usual, name) for name in _MEANING):
        raise _loses_meaning(array, "Pass a plain ndarray of its data.")


def as_array(value: Any) -> Any:
    """Of something array-like that is no ndarray. A Dask array stays one."""
    if _comes_from(value, "xarray"):
        return as_array(value.data) if hasattr(type(value), "data") else _labelled_values(value)
    if isinstance(value, np.ndarray | np.generic) or _comes_from(value, "exprc"):
        return value
    if is_chunked(value):
        if any(map(math.isnan, value.shape)):
            raise ShapeError("unknown-chunks", "a Dask array's shape is unknown. Call compute_chunk_sizes() on it.")
        return value
    if _comes_from(value, "pandas"):
        return _labelled_values(value)
    if _comes_from(value, "torch") and value.is_neg():  # a flag that DLPack drops
        raise SharingError("needs-copy", "this tensor's values are negated lazily. Pass tensor.resolve_neg().")
    if hasattr(type(value), "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            if _comes_from(value, "jax", "jaxlib"):  # which also has the types of `ml_dtypes`, and other devices
                return np.asarray(value)
            raise SharingError("needs-copy", f"NumPy cannot share this {type(value).__name__}: {error}") from None
    if hasattr(type(value), "__array_ufunc__") or hasattr(type(value), "__array_function__"):
        raise _loses_meaning(value, "Pass np.asarray of it.")
    return _labelled_values(value)


def _labelled_values(value: Any) -> NDArray[Any]:
    """Read-only, because this may be a copy that a write would be lost in."""
    array = np.asarray(value).view()
    array.flags.writeable = False
    return array


def contents(value: Any) -> list[NDArray[Any]]:
    """The numbers that another library's array or table holds now, if NumPy can see them."""
    if _comes_from(value, "pandas", "xarray") and any(hasattr(type(value), x) for x in ("columns", "data_vars")):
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
    """For the arguments of one call, which are matched by position. So their labels must not call for another match."""
    labelled = [x for x in values if _comes_from(x, "pandas", "xarray")]
    for first, second in itertools.combinations(labelled, 2):
        if _are_misaligned(first, second):
            raise ShapeError(
                "labels-differ",
                f"a {type(first).__name__} and a {type(second).__name__} have their labels in different places, and "
                "would be matched by position. Align them first, or pass .to_numpy() of each.",
            )


def _are_misaligned(first: Any, second: Any) -> bool:
    if _comes_from(first, "xarray") and _comes_from(second, "xarray"):
        shorter, longer = sorted((tuple(first.dims), tuple(second.dims)), key=len)
        if shorter != longer[len(longer) - len(shorter) :]:
            return True
        a, b = (getattr(x, "indexes", {}) for x in (first, second))
        return any(not a[name].equals(b[name]) for name in a if name in b)
    axes = [getattr(x, "axes", ()) for x in (first, second)]
    pairs = list(zip(*axes, strict=False))
    # A series beside a table may stand for its rows or for its columns.
    matches = pairs if len(axes[0]) == len(axes[1]) else list(itertools.product(*axes))
    if any(len(a) == len(b) and not a.equals(b) and a.isin(b).all() for a, b in matches):
        return True
    agreements = [a.equals(b) for a, b in matches if len(a) == len(b)]
    return bool(agreements) and not (all if len(axes[0]) == len(axes[1]) else any)(agreements)
