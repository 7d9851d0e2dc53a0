"""This module rounds gradients to a narrow float, and measures how large they were, which loss scaling needs."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from exprc.array.differentiating import with_history
from exprc.array.expr import Expr
from exprc.array.functions import isfinite, leaf, select
from exprc.array.protocol import Tracer, active, builds, call_back
from exprc.dsl.gradients import custom_grad


class _Measurement(NamedTuple):
    """This describes the running call of `measure_rounded_gradients`."""

    tracer: Tracer | None  # a jitted call inside unseen code has another tracer, and is not measured
    gauge: Expr


_measurement: ContextVar[_Measurement | None] = ContextVar("measurement", default=None)


def round_gradient(x: Expr, is_measured: bool = False) -> Expr:
    """Return `x`, whose gradient the backward pass then rounds to the dtype of `x`.

    Without this, the gradient of a 16-bit value stays in float32 until it is stored. With `is_measured`, the gradient's
    size is reported to `measure_rounded_gradients`.
    """
    return leaf(_identity_with_rounded_gradient(x, _gauge_for(x) if is_measured else None))


@builds
def measure_rounded_gradients(forward: Callable[[], Any], gauge: Expr) -> Any:
    """Call `forward`, and have each measured `round_gradient` in it report how large the gradient is that it rounds.

    A backward pass can give out nothing but gradients. So the report is the gradient of `gauge`, a scalar variable with
    no other use. It is the sum, over those calls, of the largest finite magnitude before rounding.
    """
    token = _measurement.set(_Measurement(active.get(), gauge))
    try:
        return call_back(forward)
    finally:
        _measurement.reset(token)


@builds
def _gauge_for(x: Expr) -> Expr | None:
    """Return the gauge that the gradient of `x` is reported to, or None if nothing is being measured.

    A value that no gradient passes through gets None too, because a gauge would make the backward pass longer.
    """
    measurement = _measurement.get()
    if measurement is None or measurement.tracer is not active.get():
        return None
    has_gradient = x.size and x._node in with_history([x._node])
    return leaf(measurement.gauge) if has_gradient else None


def _round_and_report(gradient: Expr, x: Expr, gauge: Expr | None) -> tuple[Expr, Expr | None]:
    if gauge is None:
        return gradient.astype(x.dtype), None
    # A product with 1 promotes a narrow float without rounding it, which `astype` would.
    magnitude = abs(gradient * np.float32(1) if gradient.dtype.itemsize < 4 else gradient)
    return gradient.astype(x.dtype), select(isfinite(magnitude), magnitude, 0).max()


_identity_with_rounded_gradient = custom_grad(lambda x, gauge: x, _round_and_report)
