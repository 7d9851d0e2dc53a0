"""One step of training as one plan: forward, backward and update."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc import dsl, jit
from exprc.array.protocol import never_plain
from exprc.dsl import Expr
from exprc.dsl.finite import everywhere, stay_finite, take_back
from exprc.dsl.gradients import with_gradients
from exprc.errors import ArgumentError, DTypeError
from exprc.nn.clipping import clipping_factors
from exprc.nn.layers.checks import size
from exprc.nn.module import Module
from exprc.nn.optimizer import Optimizer
from exprc.nn.rounding import wide
from exprc.tracing.journal import with_old_values

FIRST_SCALE, LARGEST_SCALE = 2.0**12, 2.0**24
GROWTH_INTERVAL = 2000  # updates without an overflow, after which the loss scale doubles
# A scale under the first is needlessly low while every scaled gradient is below SMALL, a 4,096th of float16's range.
SMALL, RECOVERY = 16.0, 16.0


def train_step(
    model: Module,
    loss: Callable[..., Any],
    optimizer: Optimizer,
    *,
    clip_norm: float | None = None,
    accumulate: int = 1,
) -> Any:
    """A jitted function of (*inputs, target) that trains on one batch, and gives its loss from before the update.

    A target that is a tuple, such as (labels, mask), becomes several arguments of `loss`. `clip_norm` bounds the norm
    of all gradients together. With `accumulate`, each update takes the mean gradient of that many calls. A call whose
    loss or gradients are not finite changes nothing, and counts in `optimizer.skipped_steps`.
    """
    if not (isinstance(model, Module) and callable(loss) and isinstance(optimizer, Optimizer)):
        raise DTypeError("bad-argument", "train_step takes a module, a loss function and an optimizer, in that order.")
    if set(map(id, model.parameters())).isdisjoint(map(id, optimizer._parameters)):
        raise ArgumentError("bad-option", "the optimizer has none of this model's parameters.")
    if clip_norm is not None and not clip_norm > 0:
        raise ArgumentError("bad-option", f"clip_norm must be above 0, not {clip_norm}.")
    size("accumulate", accumulate, 1)
    modules = model._modules()

    @never_plain
    def step(*batch: Any) -> Expr:
        if len(batch) < 2:
            raise ArgumentError("bad-argument", "a training step takes the model's inputs, and then the target.")
        *inputs, target = batch
        is_scaled = any(module._profile and module._profile.needs_loss_scaling for module in modules)
        scale = optimizer._buffer(None, "loss_scale", FIRST_SCALE, np.float32) if is_scaled else None

        def objective() -> tuple[Expr, Expr]:
            value = loss(model(*inputs), *(target if isinstance(target, tuple) else (target,)))
            return value if scale is None else value * scale, value

        ((_, value), gradients), assigned = with_old_values(
            lambda: with_gradients(objective, optimizer._parameters, has_aux=True)
        )
        gradients = [wide(x) if scale is None else x * (1 / scale) for x in gradients]
        accumulation = _Accumulation(optimizer, gradients, accumulate)
        totals, factors, options = accumulation.totals, accumulation.factors(clip_norm), optimizer._options()

        is_forward_sound = everywhere(stay_finite(assigned), dsl.isfinite(value).all())
        is_sound = optimizer._can_take(options, totals, factors, is_forward_sound)
        updates = accumulation.keep(is_sound)
        optimizer._apply(options, totals, factors, updates)
        take_back(assigned, unless=is_sound)
        if scale is not None:
            _rescale(optimizer, scale, totals, updates, overflows=is_forward_sound & ~is_sound)
        optimizer._count(is_sound)
        return dsl.leaf(value)

    return jit(step, engine=optimizer._engine)


class _Accumulation:
    """The sums of the gradients since the last update. Their count is on the device, so one plan serves every call."""

    def __init__(self, optimizer: Optimizer, gradients: list[Expr], length: int) -> None:
        self._length, self.totals = length, gradients
        if length > 1:
            self._calls = optimizer._buffer(None, "accumulated", 0, np.int32)
            self._sums = [optimizer._buffer(n, "accumulated", 0, x.dtype) for n, x in enumerate(gradients)]
            pairs = zip(self._sums, gradients, strict=True)
            self.totals = [dsl.select(self._calls == 0, 0, total) + gradient for total, gradient in pairs]

    def factors(self, clip_norm: float | None) -> Sequence[Expr]:
        """What turns `totals` into the mean gradients, clipped."""
        if self._length == 1:
            return () if clip_norm is None else clipping_factors(self.totals, float(clip_norm))
        count = (self._calls + 1).astype(np.result_type(*[x.dtype for x in self.totals]))
        return (*(() if clip_norm is None else clipping_factors(self.totals, float(clip_norm) * count)), 1 / count)

    def keep(self, only_if: Expr) -> Expr:
        """Count this call in. Gives whether that makes an update due."""
        if self._length == 1:
            return only_if
        is_due = only_if & (self._calls + 1 >= self._length)  # a run may resume with another length
        for kept, total in zip(self._sums, self.totals, strict=True):
            kept[...] = dsl.select(only_if, total, kept)
        self._calls[...] = dsl.select(is_due, 0, self._calls + only_if)
        return is_due


def _rescale(optimizer: Optimizer, scale: Expr, gradients: list[Expr], updates: Expr, overflows: Expr) -> None:
    """The scale acts only on the backward pass, so a forward pass that fails leaves it alone.

    A backward pass that fails looks the same whether the scale or the batch is at fault, so it halves the scale. The
    size of the next finite gradients tells the two apart, and a scale that has fallen for nothing climbs back at once.
    """
    streak = optimizer._buffer(None, "steps_at_scale", 0, np.int32)
    recovers = everywhere([abs(x * scale) < SMALL for x in gradients], updates & (scale < FIRST_SCALE))
    grows = updates & (streak + 1 >= GROWTH_INTERVAL)
    raised = dsl.select(recovers, dsl.min(scale * RECOVERY, FIRST_SCALE), dsl.select(grows, scale * 2, scale))
    scale[...] = dsl.select(overflows, scale / 2, raised).clip(1 / LARGEST_SCALE, LARGEST_SCALE)
    streak[...] = dsl.select(overflows | recovers | grows, 0, streak + updates)
