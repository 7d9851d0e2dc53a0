"""Holds the formulas of the Gaussian filters of `scipy.ndimage`, by their names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.numpy_api.shapes import index_along
from exprc.array.numpy_api.table import FormulaTable
from exprc.array.operands import is_expr
from exprc.ir.builders.arguments import axis_of

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()

_LONGEST_RADIUS = 50  # A longer sum does not fit one kernel.
# These are NumPy's names for SciPy's ways to extend an array.
_PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


@formulas.implements("gaussian_filter1d")
def _along_axis(
    build: ExprBuilder,
    input: Any,
    sigma: Any,
    axis: int = -1,
    *,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
) -> Expr:
    """The sum is unrolled, in the array's dtype. Its weights are constants, so a replay holds only for this `sigma`."""
    x = build.strong(input)
    if x.dtype not in (np.float32, np.float64) or not x.size or any(map(is_expr, (sigma, cval, truncate))):
        raise unsupported(f"a Gaussian filter of {x.dtype} with these arguments")
    axis, width = axis_of(axis, x.ndim), float(sigma)
    radius = int(float(truncate) * width + 0.5)
    if mode not in _PAD_MODES or not (width > 0 and 0 <= radius < min(x.shape[axis], _LONGEST_RADIUS)):
        raise unsupported(f"a Gaussian filter with a radius of {radius} and mode={mode!r}")
    weights = np.exp(-0.5 / width**2 * np.arange(-radius, radius + 1) ** 2)
    widths = [(radius, radius) if each == axis else (0, 0) for each in range(x.ndim)]
    constant = {"constant_values": cval} if mode == "constant" else {}
    padded = np.pad(x, widths, _PAD_MODES[mode], **constant)  # type: ignore[call-overload]
    shifted = [index_along(padded, axis, slice(start, start + x.shape[axis])) for start in range(len(weights))]
    shares = (weights / weights.sum()).tolist()
    total: Expr = shifted[radius] * shares[radius]
    for tap in range(radius):
        total = total + (shifted[tap] + shifted[-1 - tap]) * shares[tap]
    return total


@formulas.implements("gaussian_filter")
def _along_all_axes(
    build: ExprBuilder, input: Any, sigma: Any, *, mode: Any = "reflect", cval: Any = 0.0, truncate: Any = 4.0
) -> Expr:
    x = build.strong(input)
    sigmas = sigma if isinstance(sigma, list | tuple) else [sigma] * x.ndim
    if len(sigmas) != x.ndim or any(map(is_expr, sigmas)):
        raise unsupported("a Gaussian filter with this sigma")
    for axis, width in enumerate(sigmas):
        if width > 1e-15:
            x = _along_axis(build, x, width, axis, mode=mode, cval=cval, truncate=truncate)
    return x.copy()
