"""This module takes the norm of many gradients together, and clips them by it.

Finite values have a finite norm here even if their squares overflow.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.errors import ArgumentError
from exprc.nn.dtypes import wide


def clip_by_norm(gradients: Sequence[Any] | Mapping[str, Any], max_norm: float) -> Any:
    """Return the list or dict of gradients, scaled so that the norm of all of them together is at most `max_norm`."""
    if not max_norm > 0:
        raise ArgumentError("bad-option", f"the norm to clip to must be above 0, not {max_norm}.")
    given = [*map(wide, gradients.values() if isinstance(gradients, Mapping) else gradients)]
    factors = clipping_factors(given, max_norm)
    clipped = [scaled(x, factors) for x in given]
    return dict(zip(gradients, clipped, strict=True)) if isinstance(gradients, Mapping) else clipped


def clipping_factors(gradients: Sequence[Expr], max_norm: Any) -> tuple[Expr, Expr]:
    """Return two factors that bring the gradients' norm to at most `max_norm`. Their product might underflow."""
    norm, scale = scaled_norm(gradients)
    return scale, dsl.min(max_norm / (norm + 1e-6 * scale), 1 / scale)


def scaled(x: Expr, factors: Sequence[Any]) -> Expr:
    """Return `x` times each of the factors in turn."""
    for factor in factors:
        x = x * factor
    return x


def scaled_norm(arrays: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Return the norm of all the arrays times a scale, and that scale, which is 1 unless the plain sum overflows."""
    dtype = np.result_type(np.float32, *[x.dtype for x in arrays])
    arrays = [x.astype(dtype) for x in arrays]
    # The factor brings the largest float to where 2**32 squares can be summed. Values that are not `large` are
    # nothing beside a sum that overflows, and their squares would underflow, which is slow on some CPUs.
    factor, large = (2.0**-544, 2.0**64) if dtype == np.float64 else (2.0**-80, 2.0**32)
    plain = dsl.leaf(sum((x * x).sum() for x in arrays))
    shrunk = sum((dsl.select(abs(x) > large, x * factor, 0) ** 2).sum() for x in arrays)
    overflows = dsl.isinf(plain)
    return dsl.sqrt(dsl.select(overflows, shrunk, plain)), dsl.select(overflows, factor, dsl.ones((), dtype))
