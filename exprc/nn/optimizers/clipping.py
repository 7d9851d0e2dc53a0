"""The norm of many gradients together, and clipping by it. Finite values have a norm even if their squares overflow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr


def clipping_factors(gradients: Sequence[Expr], max_norm: Any) -> tuple[Expr, Expr]:
    """What brings their norm to at most `max_norm`. There are two factors, because their product may underflow."""
    norm, per_unit = norm_in_units(gradients)
    return per_unit, dsl.min(max_norm / (norm + 1e-6 * per_unit), 1 / per_unit)


def scaled(x: Expr, factors: Sequence[Any]) -> Expr:
    for factor in factors:
        x = x * factor
    return x


def norm_in_units(arrays: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The norm of all the arrays times a factor, and that factor, which is 1 unless the plain sum overflows."""
    dtype = np.result_type(np.float32, *[x.dtype for x in arrays])
    arrays = [x.astype(dtype) for x in arrays]
    # The factor brings the largest float to where 2**32 squares can be summed. Values that are not `large` are
    # nothing beside a sum that overflows, and their squares would underflow, which is slow on some CPUs.
    factor, large = (2.0**-544, 2.0**64) if dtype == np.float64 else (2.0**-80, 2.0**32)
    plain = dsl.leaf(sum((x * x).sum() for x in arrays))
    shrunk = sum((dsl.select(abs(x) > large, x * factor, 0) ** 2).sum() for x in arrays)
    overflows = dsl.isinf(plain)
    return dsl.sqrt(dsl.select(overflows, shrunk, plain)), dsl.select(overflows, factor, dsl.ones((), dtype))
