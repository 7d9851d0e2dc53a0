"""Holds the formulas of the functions that are about complex numbers, and says which other formulas take those.

A formula that was written for real numbers may be wrong for complex ones without failing, as a dot product is that
forgets to conjugate. So only the formulas that are listed here get complex operands.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api import shapes
from exprc.array.numpy_api.table import FormulaTable
from exprc.array.operands import node_of

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()


@formulas.implements(np.angle)
def _angle(build: ExprBuilder, z: Any, deg: bool = False) -> Expr:
    value = build.strong(z)
    angle = build.op("arctan2", value.imag if holds_complex(value) else 0, value.real)
    return angle * (180 / math.pi) if deg else angle


def holds_complex(value: Any) -> bool:
    """Return whether an argument is a complex number or array, or a list or tuple that holds one."""
    if isinstance(value, list | tuple):
        return any(map(holds_complex, value))
    dtype = getattr(value, "dtype", None) if not isinstance(value, int | float | complex) else None
    return isinstance(value, complex) or (isinstance(dtype, np.dtype) and dtype.kind == "c")


formulas.implements(np.real)(lambda build, val: build.expr_of(val).real)
formulas.implements(np.imag)(lambda build, val: build.expr_of(val).imag)
formulas.implements(np.isreal)(lambda build, x: build.op("imag", x) == 0)
formulas.implements(np.iscomplex)(lambda build, x: build.op("imag", x) != 0)
formulas.implements(np.iscomplexobj)(lambda build, x: node_of(x).dtype.is_complex)
formulas.implements(np.isrealobj)(lambda build, x: not node_of(x).dtype.is_complex)

_OTHERS = (
    "where select nan_to_num isclose allclose array_equal polyval sinc float_power result_type round around astype "
    "copy sum prod cumsum any all count_nonzero mean var std average cov nansum nanprod nancumsum nanmean nanvar "
    "nanstd take take_along_axis put_along_axis copyto putmask tril triu diagonal trace diag fill_diagonal einsum "
    "tensordot dot inner vecdot matvec vecmat matmul vdot outer kron cross diff gradient trapezoid convolve correlate "
    "cumprod nancumprod cumulative_prod cumulative_sum"
)
TAKE_COMPLEX = frozenset(
    (
        *formulas,
        *shapes.formulas,
        *(getattr(np, name) for name in _OTHERS.split()),
        *(np.linalg.multi_dot, np.linalg.norm, sliding_window_view),
    )
)
