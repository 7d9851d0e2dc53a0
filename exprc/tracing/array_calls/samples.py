"""Asks NumPy what a call would give, by making it on tiny arrays that are laid out as the real ones are.

The result is a *sample*. It shows the memory order of the real result, whether one without axes is a scalar, and
whether NumPy takes such operands at all. NumPy has a different rule about these for almost each function.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.support.symbolic import Size, example, pinned
from exprc.tracing.pending import layouts
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import to_real, tree_map

_TINY_LENGTH = 4  # A tiny array's axes are at most this long. A second difference then leaves two elements.
# These keywords are left out, or NumPy would warn that the tiny arrays have too few elements.
_DEGREES_OF_FREEDOM = ("ddof", "correction")


def sample_of(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    raises: tuple[type[Exception], ...] = (),
) -> Any:
    """Return the sample of a call on expressions, or MISSING if it fails with an error that is not among `raises`."""
    if function is operator.getitem:
        indices = args[1] if type(args[1]) is tuple else (args[1],)
        args = args[0], tuple(map(_tiny_index, indices))
    kwargs = {name: value for name, value in kwargs.items() if name not in _DEGREES_OF_FREEDOM}
    try:
        with np.errstate(all="ignore"):
            return function(*tree_map(_tiny, args), **{name: tree_map(_tiny, value) for name, value in kwargs.items()})
    except raises:
        raise
    except Exception:
        return MISSING


def laid_out_like(result: Expr, sample: Any) -> Expr:
    """Return the result as a new array with the sample's memory order, or as a scalar if the sample is one."""
    if not result.ndim and not isinstance(sample, np.ndarray):
        return Expr(result._node)
    if _shows_order(sample, result):
        return layouts.laid_out(result, layouts.order_of(result.shape, sample.strides))
    return layouts.laid_out(result, layouts.memory_order(result))


def _shows_order(sample: Any, result: Expr) -> bool:
    """Return whether the sample has several elements along each axis where the result has."""
    if not (isinstance(sample, np.ndarray) and sample.ndim == result.ndim):
        return False
    return all(tiny > 1 or length <= 1 for tiny, length in zip(sample.shape, result.shape, strict=True))


def _tiny_index(index: Any) -> Any:
    """Return an index of the same kind that is in range for a tiny array."""
    if type(index) is slice:
        return slice(None)
    if type(index) in (list, tuple, range):
        shape = np.shape(tree_map(_tiny, index))
        return np.zeros([min(length, _TINY_LENGTH) for length in shape], int)
    return 0 if isinstance(index, int | np.integer) else index


def _tiny(value: Any) -> Any:
    """Return a tiny array for an expression. It has the same order of axes, gaps and broadcast axes."""
    if type(value) is Size:  # Beyond the tiny arrays' lengths, its value cannot change the kind of the result.
        return example(value) if abs(value) > _TINY_LENGTH else pinned(value)
    if not isinstance(value, Expr):
        return to_real(value)
    filler = 0 if value.dtype.kind in "iu" else 1  # An integer may be an index, and a float a weight.
    if mutation.is_number(value):
        number = value.dtype.type(filler)
        return number.item() if value._node.type.weak else number
    shape, strides = value.shape, mutation.strides_of(value)
    tiny_shape = [min(_TINY_LENGTH, length) for length in shape]
    tiny_strides = [0] * len(shape)
    span = tiny_span = value.itemsize  # These are the bytes that the axes so far cover.
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis)):
        if strides[axis]:
            has_gap = shape[axis] > 1 and strides[axis] != span
            tiny_strides[axis] = 2 * tiny_span if has_gap else tiny_span
            span = abs(strides[axis]) * shape[axis]
            tiny_span = tiny_strides[axis] * max(tiny_shape[axis], 1)
    buffer = np.full(tiny_span // value.itemsize, filler, value.dtype)
    return np.ndarray(tiny_shape, value.dtype, buffer, 0, tiny_strides)
