"""This module adjusts the factor by which a training step multiplies its loss, so that float16 gradients survive.

The *peak* is the largest scaled gradient that a layer's product rounds, summed over the products. docs/precision.md
has the rules as a table.
"""

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.nn.optimizers.optimizer import Optimizer
from exprc.nn.optimizers.rounding import LARGEST_FLOAT16

FIRST_SCALE, LARGEST_SCALE = 2.0**12, 2.0**24
GROWTH_INTERVAL = 2000  # the scale doubles after so many updates without an overflow
# At the first scale, a mean over 4,096 items has a peak of about 1. A safe peak can grow 64-fold before it overflows.
SMALL_PEAK, SAFE_PEAK = 1.0, 2.0**10


def adjust_scale(optimizer: Optimizer, scale: Expr, peak: Expr, updates: Expr, backward_fails: Expr) -> None:
    """Assign the scale for the next step, so as to keep the peak within the range of float16.

    A backward pass can fail for its batch as well as for the scale, so the scale may fall for nothing. That does no
    harm until the peak is small, and the peak then tells how far the scale can go back up without an overflow.
    """
    streak = optimizer.state_buffer(None, "steps_at_scale", 0, np.int32)
    # A scale that magnifies nothing is not to blame, and need fall further only for an overflow that has been seen.
    falls = backward_fails & ((scale > 1) | (peak > LARGEST_FLOAT16))
    recovers = updates & (scale < FIRST_SCALE) & (peak > 0) & (peak < SMALL_PEAK)
    grows = updates & (streak + 1 >= GROWTH_INTERVAL)
    recovered = dsl.min(scale * dsl.exp2(dsl.floor(dsl.log2(SAFE_PEAK / peak))), FIRST_SCALE)
    raised = dsl.select(recovers, recovered, dsl.select(grows, scale * 2, scale))
    scale[...] = dsl.select(falls, scale / 2, raised).clip(1 / LARGEST_SCALE, LARGEST_SCALE)
    streak[...] = dsl.select(falls | recovers | grows, 0, streak + updates)
