"""Tells which matrix products are better left to NumPy, as host steps."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.passes.rewrites.complex_products import LARGEST_UNROLLED_DEPTH
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.proxies import LazyArray, Method

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# NumPy does these as well as a kernel does, so fusing them counts as no saving.
MATRIX_PRODUCTS = {operator.matmul, np.matmul, np.dot, Method("dot")}

# A complex product is several real ones. With a side shorter than this, they took up to five times as long as
# OpenBLAS's one on Zen 5, and from here on they were faster.
SHORTEST_TILED_SIDE = 32
# With fewer multiplications than this, that loses less than a host step and the kernels that it cuts in two would.
FEWEST_MULTIPLICATIONS = 1 << 14


def is_faster_in_numpy(tracer: Tracer, operands: Operands) -> bool:
    """Return whether these are complex matrices whose shapes suit no kernel, and NumPy may multiply them."""
    arrays = [array._expr if type(array) is LazyArray else array for array in operands.arrays]
    if len(arrays) != 2 or not all(isinstance(array, np.ndarray | Expr) and array.ndim >= 2 for array in arrays):
        return False
    if not any(array.dtype.kind == "c" for array in arrays) or is_differentiating() or not tracer.may_be_plain():
        return False
    left, right = arrays
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    matrices = max(math.prod(array.shape[:-2]) for array in arrays)
    is_one_fast_map = depth <= LARGEST_UNROLLED_DEPTH and not 2 < columns < SHORTEST_TILED_SIDE
    is_narrow = min(rows, depth, columns) < SHORTEST_TILED_SIDE and not is_one_fast_map
    return is_narrow and matrices * rows * depth * columns >= FEWEST_MULTIPLICATIONS
