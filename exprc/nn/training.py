"""This module has `train_step`, which makes one plan of a step's forward pass, backward pass and update."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import (
    Expr,
    jit,
    measure_rounded_gradients,
    never_plain,
    stop_gradient,
    track_assignments,
    with_gradients,
)
from exprc.errors import ArgumentError, DTypeError
from exprc.nn.dtypes import wide
from exprc.nn.layers.checks import size
from exprc.nn.module import Module, listed, modules, named_parameters, named_tensors, precision_of
from exprc.nn.optimizers.clipping import clipping_factors
from exprc.nn.optimizers.loss_scale import FIRST_SCALE, adjust_scale
from exprc.nn.optimizers.optimizer import Optimizer


def train_step(
    model: Module,
    loss: Callable[..., Any],
    optimizer: Optimizer,
    *,
    clip_norm: float | None = None,
    accumulate: int = 1,
) -> Any:
    """Return a jitted function of (*inputs, target) that trains on one batch, and gives its loss before the update.

    A target that is a tuple, such as (labels, mask), becomes several arguments of `loss`. `clip_norm` bounds the norm
    of all gradients together. With `accumulate`, each update takes the mean gradient of that many calls. A call whose
    loss or gradients are not finite changes nothing, and counts in `optimizer.skipped_steps`.
    """
    if not (isinstance(model, Module) and callable(loss) and isinstance(optimizer, Optimizer)):
        raise DTypeError("bad-argument", "train_step takes a module, a loss function and an optimizer, in that order.")
    if set(map(id, named_parameters(model).values())).isdisjoint(map(id, optimizer.parameters)):
        raise ArgumentError("bad-option", "the optimizer has none of this model's parameters.")
    if clip_norm is not None and not clip_norm > 0:
        raise ArgumentError("bad-option", f"clip_norm must be above 0, not {clip_norm}.")
    size("accumulate", accumulate, 1)
    layers = modules(model)
    known = weakref.WeakValueDictionary({id(x): x for x in (*named_tensors(model).values(), *optimizer.parameters)})
    refuse_gained = functools.partial(_refuse_gained, model)

    @never_plain
    def step(*batch: Any) -> Expr:
        if len(batch) < 2:
            raise ArgumentError("bad-argument", "a training step takes the model's inputs, and then the target.")
        *inputs, target = batch
        is_scaled = any(profile and profile.needs_loss_scaling for profile in map(precision_of, layers))
        scale = optimizer.state_buffer(None, "loss_scale", FIRST_SCALE, np.float32) if is_scaled else None
        options = optimizer.checked_options()

        def forward() -> Any:
            return loss(model(*inputs), *(target if isinstance(target, tuple) else (target,)))

        def objective() -> tuple[Expr, Expr]:
            """Return the value to differentiate, and the loss without its scale."""
            if scale is None:
                value = forward()
                return value, value
            # The scale doubles as the gauge, so that its own gradient, the last of all, is the peak.
            value = measure_rounded_gradients(forward, gauge=scale)
            return value * stop_gradient(scale), value

        def both_passes() -> tuple[Any, list[Expr]]:
            variables = optimizer.parameters if scale is None else [*optimizer.parameters, scale]
            return with_gradients(objective, variables, has_aux=True)

        ((_, value), found), assigned = track_assignments(both_passes, known, refuse_gained)
        gradients = found[: len(optimizer.parameters)]
        gradients = [wide(x) if scale is None else x * (1 / scale) for x in gradients]
        accumulation = _Accumulation(optimizer, gradients, accumulate)
        totals, factors = accumulation.totals, accumulation.factors(clip_norm)

        is_forward_sound = dsl.isfinite(value).all()
        is_sound = optimizer.can_update(options, totals, factors, is_forward_sound)
        updates = accumulation.keep(is_sound)
        optimizer.apply_update(options, totals, factors, updates)
        for buffer, old in assigned:
            buffer[...] = dsl.select(is_sound, buffer, old)
        if scale is not None:
            adjust_scale(optimizer, scale, found[-1], updates, backward_fails=is_forward_sound & ~is_sound)
        optimizer.count_step(is_sound)
        return dsl.leaf(value)

    return jit(step, engine=optimizer.engine)


def _refuse_gained(model: Module, new: list[Any]) -> None:
    """Raise if the model holds one of `new`, which the loss uses and which it lacked when the step was made."""
    identities = set(map(id, new))
    if gained := [name for name, parameter in named_parameters(model).items() if id(parameter) in identities]:
        raise ArgumentError(
            "untrained-parameter",
            f"the model has gained {listed(gained)} since this training step was made, so the optimizer would never "
            "train that. Make the layer in __init__, or call the model once, before you make the optimizer and the "
            "step. If it is meant to be frozen, make only the step again.",
        )


class _Accumulation:
    """An _Accumulation sums the gradients of the calls since the last update, and `totals` includes this call's.

    The count of those calls is on the device, so that one plan serves every call.
    """

    def __init__(self, optimizer: Optimizer, gradients: list[Expr], length: int) -> None:
        self._length, self.totals = length, gradients
        if length > 1:
            self._calls = optimizer.state_buffer(None, "accumulated", 0, np.int32)
            self._sums = [optimizer.state_buffer(n, "accumulated", 0, x.dtype) for n, x in enumerate(gradients)]
            pairs = zip(self._sums, gradients, strict=True)
            self.totals = [dsl.select(self._calls == 0, 0, total) + gradient for total, gradient in pairs]

    def factors(self, clip_norm: float | None) -> Sequence[Expr]:
        """Return the factors that turn `totals` into the mean gradients, clipped."""
        if self._length == 1:
            return () if clip_norm is None else clipping_factors(self.totals, float(clip_norm))
        count = (self._calls + 1).astype(np.result_type(*[x.dtype for x in self.totals]))
        clipping = () if clip_norm is None else clipping_factors(self.totals, float(clip_norm) * count)
        return (*clipping, 1 / count)

    def keep(self, only_if: Expr) -> Expr:
        """Count this call in if `only_if` holds, and return whether that makes an update due."""
        if self._length == 1:
            return only_if
        is_due = only_if & (self._calls + 1 >= self._length)  # a run may resume with another length
        for kept, total in zip(self._sums, self.totals, strict=True):
            kept[...] = dsl.select(only_if, total, kept)
        self._calls[...] = dsl.select(is_due, 0, self._calls + only_if)
        return is_due
