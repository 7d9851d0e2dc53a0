"""One step of training as one plan: forward, backward and update."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc import dsl, jit
from exprc.dsl import Expr
from exprc.dsl.gradients import with_gradients
from exprc.errors import ArgumentError, DTypeError
from exprc.nn.layers.checks import size
from exprc.nn.module import Module
from exprc.nn.optimizer import Optimizer, clip_by_norm, wide

FIRST_SCALE, LARGEST_SCALE = 2.0**12, 2.0**24
GROWTH_INTERVAL = 2000  # steps without an overflow, after which the loss scale doubles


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
    of all gradients together. With `accumulate`, each update takes the mean gradient of that many calls.
    """
    if not (isinstance(model, Module) and callable(loss) and isinstance(optimizer, Optimizer)):
        raise DTypeError("bad-argument", "train_step takes a module, a loss function and an optimizer, in that order.")
    if set(map(id, model.parameters())).isdisjoint(map(id, optimizer._parameters)):
        raise ArgumentError("bad-option", "the optimizer has none of this model's parameters.")
    if clip_norm is not None and not clip_norm > 0:
        raise ArgumentError("bad-option", f"clip_norm must be above 0, not {clip_norm}.")
    size("accumulate", accumulate, 1)
    modules = model._modules()

    def step(*batch: Any) -> Expr:
        if len(batch) < 2:
            raise ArgumentError("bad-argument", "a training step takes the model's inputs, and then the target.")
        *inputs, target = batch
        is_scaled = any(module._profile and module._profile.needs_loss_scaling for module in modules)
        scale = optimizer._buffer(None, "loss_scale", FIRST_SCALE, np.float32) if is_scaled else None

        def objective() -> tuple[Expr, Expr]:
            value = loss(model(*inputs), *(target if isinstance(target, tuple) else (target,)))
            return value if scale is None else value * scale, value

        (_, value), gradients = with_gradients(objective, optimizer._parameters, has_aux=True)
        gradients, is_due = [wide(x) if scale is None else x * (1 / scale) for x in gradients], None
        if accumulate > 1:
            gradients, is_due = _accumulated(optimizer, gradients, accumulate)
        if scale is not None:
            is_due = _rescaled(optimizer, scale, gradients, is_due)
        if clip_norm is not None:
            gradients = clip_by_norm(gradients, float(clip_norm))
        optimizer._apply(optimizer._options(), gradients, is_due)
        return dsl.leaf(value)

    return jit(step, engine=optimizer._engine)


def _accumulated(optimizer: Optimizer, gradients: list[Expr], count: int) -> tuple[list[Expr], Expr]:
    """The mean so far, and whether it is complete. The count is on the device, so that one plan serves every call."""
    calls, means = optimizer._buffer(None, "accumulated", 0, np.int32), []
    for number, gradient in enumerate(gradients):
        total = optimizer._buffer(number, "accumulated", 0, gradient.dtype)  # a run may resume with another count
        total[...] = dsl.select(calls == 0, 0, total) + gradient
        means.append(total / (calls + 1).astype(gradient.dtype))
    is_due = calls + 1 >= count
    calls[...] = dsl.select(is_due, 0, calls + 1)
    return means, is_due


def _rescaled(optimizer: Optimizer, scale: Expr, gradients: list[Expr], is_due: Expr | None) -> Expr:
    """Whether to update. An overflow skips that, and halves the scale."""
    streak = optimizer._buffer(None, "steps_at_scale", 0, np.int32)
    is_finite = functools.reduce(operator.and_, [dsl.isfinite((x * 0).sum()) for x in gradients])
    updates, overflows = (is_finite, ~is_finite) if is_due is None else (is_due & is_finite, is_due & ~is_finite)
    grows = updates & (streak + 1 >= GROWTH_INTERVAL)
    scale[...] = dsl.select(overflows, scale / 2, dsl.select(grows, scale * 2, scale)).clip(
        1 / LARGEST_SCALE, LARGEST_SCALE
    )
    streak[...] = dsl.select(overflows | grows, 0, streak + updates)
    return updates
