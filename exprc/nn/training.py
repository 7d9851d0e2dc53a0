"""One step of training as one plan: forward, backward and update."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc import dsl, jit, stop_gradient
from exprc.array.protocol import never_plain
from exprc.dsl import Expr
from exprc.dsl.finite import take_back
from exprc.dsl.gradients import with_gradients
from exprc.errors import ArgumentError, DTypeError
from exprc.nn.layers.checks import size
from exprc.nn.module import Module, listed
from exprc.nn.optimizers.clipping import clipping_factors
from exprc.nn.optimizers.optimizer import Optimizer
from exprc.nn.optimizers.rounding import LARGEST_FLOAT16, wide
from exprc.nn.precision import gauged
from exprc.tracing.rollback import check_unknown, with_old_values

FIRST_SCALE, LARGEST_SCALE = 2.0**12, 2.0**24
GROWTH_INTERVAL = 2000  # updates without an overflow, after which the loss scale doubles
# At the first scale, a mean over 4,096 items has a peak of about 1. A safe peak can grow 64-fold before it overflows.
SMALL_PEAK, SAFE_PEAK = 1.0, 2.0**10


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
    if set(map(id, model._variables().values())).isdisjoint(map(id, optimizer._parameters)):
        raise ArgumentError("bad-option", "the optimizer has none of this model's parameters.")
    if clip_norm is not None and not clip_norm > 0:
        raise ArgumentError("bad-option", f"clip_norm must be above 0, not {clip_norm}.")
    size("accumulate", accumulate, 1)
    modules = model._modules()
    known = weakref.WeakValueDictionary({id(x): x for x in (*model._state().values(), *optimizer._parameters)})
    refuse_gained = functools.partial(_refuse_gained, model)

    @never_plain
    def step(*batch: Any) -> Expr:
        if len(batch) < 2:
            raise ArgumentError("bad-argument", "a training step takes the model's inputs, and then the target.")
        *inputs, target = batch
        is_scaled = any(module._profile and module._profile.needs_loss_scaling for module in modules)
        scale = optimizer._buffer(None, "loss_scale", FIRST_SCALE, np.float32) if is_scaled else None
        options = optimizer._options()

        def forward() -> Any:
            return loss(model(*inputs), *(target if isinstance(target, tuple) else (target,)))

        def objective() -> tuple[Expr, Expr]:
            value = forward() if scale is None else gauged(forward, gauge=scale)
            return value if scale is None else value * stop_gradient(scale), value

        def both_passes() -> tuple[Any, list[Expr]]:
            variables = optimizer._parameters if scale is None else [*optimizer._parameters, scale]
            result = with_gradients(objective, variables, has_aux=True)
            check_unknown(known, refuse_gained)
            return result

        ((_, value), found), assigned = with_old_values(both_passes)
        gradients = found[: len(optimizer._parameters)]
        gradients = [wide(x) if scale is None else x * (1 / scale) for x in gradients]
        accumulation = _Accumulation(optimizer, gradients, accumulate)
        totals, factors = accumulation.totals, accumulation.factors(clip_norm)

        is_forward_sound = dsl.isfinite(value).all()
        is_sound = optimizer._can_take(options, totals, factors, is_forward_sound)
        updates = accumulation.keep(is_sound)
        optimizer._apply(options, totals, factors, updates)
        take_back(assigned, unless=is_sound)
        if scale is not None:
            _rescale(optimizer, scale, found[-1], updates, backward_fails=is_forward_sound & ~is_sound)
        optimizer._count(is_sound)
        return dsl.leaf(value)

    return jit(step, engine=optimizer._engine)


def _refuse_gained(model: Module, new: list[Any]) -> None:
    """Of what the loss uses, and neither the model nor the optimizer had when the step was made."""
    identities = set(map(id, new))
    if gained := [name for name, parameter in model._variables().items() if id(parameter) in identities]:
        raise ArgumentError(
            "untrained-parameter",
            f"the model has gained {listed(gained)} since this training step was made, so the optimizer would never "
            "train that. Make the layer in __init__, or call the model once, before you make the optimizer and the "
            "step. If it is meant to be frozen, make only the step again.",
        )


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


def _rescale(optimizer: Optimizer, scale: Expr, peak: Expr, updates: Expr, backward_fails: Expr) -> None:
    """Keeps `peak`, the size of the scaled gradients that the products round, within the range of float16.

    A backward pass can fail for its batch as well as for the scale, so the scale may fall for nothing. That does no
    harm until the peak is small, and the peak then tells how far the scale can go back up without an overflow.
    """
    streak = optimizer._buffer(None, "steps_at_scale", 0, np.int32)
    # A scale that magnifies nothing is not to blame, and need fall further only for an overflow that has been seen.
    falls = backward_fails & ((scale > 1) | (peak > LARGEST_FLOAT16))
    recovers = updates & (scale < FIRST_SCALE) & (peak > 0) & (peak < SMALL_PEAK)
    grows = updates & (streak + 1 >= GROWTH_INTERVAL)
    recovered = dsl.min(scale * dsl.exp2(dsl.floor(dsl.log2(SAFE_PEAK / peak))), FIRST_SCALE)
    raised = dsl.select(recovers, recovered, dsl.select(grows, scale * 2, scale))
    scale[...] = dsl.select(falls, scale / 2, raised).clip(1 / LARGEST_SCALE, LARGEST_SCALE)
    streak[...] = dsl.select(falls | recovers | grows, 0, streak + updates)
