"""Optimizers, with PyTorch's arguments and defaults. A change to one of their numbers compiles nothing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.nn.optimizers.clipping import norm_in_units
from exprc.nn.optimizers.optimizer import Optimizer, Options
from exprc.nn.optimizers.rounding import is_narrow, wide
from exprc.nn.parameter import Parameter

_LARGEST_SINGULAR_VALUE = 1.21  # that `_orthogonal` gives: its polynomial peaks at 1.2024


class SGD(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )

    def _state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        return ["momentum_buffer"] if options["momentum"] else []

    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        gradient = _with_decay(gradient, weight, options["weight_decay"])
        if state:
            blended = options["momentum"] * state["momentum_buffer"] + (1 - options["dampening"]) * gradient
            velocity = state["momentum_buffer"] = dsl.select(steps == 1, gradient, blended)
            gradient = gradient + options["momentum"] * velocity if options["nesterov"] else velocity
        return weight - dsl.rparam(options["lr"]) * gradient


def _with_decay(gradient: Expr, weight: Expr, decay: float) -> Expr:
    """A weight that is not finite has no decay, which would be NaN even at a rate of 0."""
    return gradient + decay * dsl.select(dsl.isfinite(weight), weight, 0)


class Adam(Optimizer):
    _decouples_decay = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        """In float16 the moments would be subnormal or zero, so it keeps the second's root, and the first over that."""
        return (
            ("exp_avg_ratio", "exp_avg_root") if parameter._optimizer_dtype == np.float16 else ("exp_avg", "exp_avg_sq")
        )

    def _fits(self, number: int, gradient: Expr, options: Options) -> Expr:
        """The moments are means of the gradient and of its square, and a step is about as long as the rate.

        So only what is stored in 16 bits needs the whole test, and of the weights only float16 has so short a range.
        """
        parameter = self._parameters[number]
        has_narrow_state = any(is_narrow(self._buffer(number, name)) for name in self._state_names(parameter, options))
        if has_narrow_state or parameter.dtype == np.float16:
            return super()._fits(number, gradient, options)
        return abs(gradient) < (2.0**511 if wide(parameter).dtype == np.float64 else 2.0**63)

    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        rate, decay, (first, second) = options["lr"], options["weight_decay"], options["betas"]
        if self._decouples_decay:
            weight = weight * (1 - rate * decay)
        else:
            gradient = _with_decay(gradient, weight, decay)
        if is_relative := "exp_avg_root" in state:
            root = _unpacked(state["exp_avg_root"])
            mean, square = state["exp_avg_ratio"] * root, root**2
        else:
            mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient**2
        root = dsl.sqrt(square)
        if is_relative:
            state.update(exp_avg_ratio=dsl.select(root > 0, mean / root, 0).clip(-6e4, 6e4), exp_avg_root=_packed(root))
        else:
            state.update(exp_avg=mean, exp_avg_sq=square)
        scale = root * dsl.rsqrt(_unbiased(second, steps)) + options["eps"]
        return dsl.leaf(weight - dsl.rparam(rate) / _unbiased(first, steps) * mean / scale)


def _packed(root: Expr) -> Expr:
    """A root has no use for its sign. So one that float16 would make subnormal is stored magnified, and negative."""
    return dsl.select(root < 2.0**-14, root * -(2.0**24), root)


def _unpacked(stored: Expr) -> Expr:
    return dsl.select(stored < 0, stored * -(2.0**-24), abs(stored))


def _unbiased(beta: float, steps: Expr) -> Expr:
    """`1 - beta ** steps`, without the error that rounding `beta` to float32 would leave in it."""
    return -dsl.expm1(steps * dsl.rparam(np.log(beta + 1e-300)))


class AdamW(Adam):
    _decouples_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


class Muon(AdamW):
    """Steps along a matrix's momentum, made nearly orthogonal. A convolution's weight counts as (outputs, the rest).

    Parameters of fewer axes, and groups with `use_muon=False`, get AdamW with `betas`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        eps: float = 1e-7,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        options = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "use_muon": True}
        Optimizer.__init__(self, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options)

    def _state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        is_matrix = parameter.ndim >= 2 and options["use_muon"]
        return ["momentum_buffer"] if is_matrix else super()._state_names(parameter, options)

    def _fits(self, number: int, gradient: Expr, options: Options) -> Expr:
        """A matrix's step has a bounded length, so it can be tested without being computed."""
        parameter = self._parameters[number]
        if "momentum_buffer" not in self._state_names(parameter, options):
            return super()._fits(number, gradient, options)
        velocity = self._buffer(number, "momentum_buffer")
        fits = dsl.isfinite(_blended(wide(velocity), gradient, options["momentum"]).astype(velocity.dtype))
        if parameter.dtype != np.float16:
            return fits
        kept = abs(wide(parameter) * (1 - options["lr"] * options["weight_decay"]))
        farthest = kept + dsl.rparam(_matrix_rate(options["lr"], parameter.shape) * _LARGEST_SINGULAR_VALUE)
        return fits & (dsl.isfinite(farthest.astype(np.float16)) | ~dsl.isfinite(parameter))

    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        if "momentum_buffer" not in state:
            return super()._updated(weight, gradient, state, options, steps)
        rate, momentum, rows = options["lr"], options["momentum"], weight.shape[0]
        velocity = state["momentum_buffer"] = _blended(state["momentum_buffer"], gradient, momentum)
        direction = _blended(velocity, gradient, momentum) if options["nesterov"] else velocity
        matrix = direction.reshape(rows, columns := math.prod(weight.shape[1:]))
        step = _orthogonal(matrix.T if rows > columns else matrix, options["ns_steps"], options["eps"])
        step = (step.T if rows > columns else step).reshape(weight.shape)
        kept: Expr = weight * (1 - rate * options["weight_decay"])
        return kept - dsl.rparam(_matrix_rate(rate, weight.shape)) * step


def _matrix_rate(rate: float, shape: tuple[int, ...]) -> float:
    return rate * math.sqrt(max(shape[0] / max(math.prod(shape[1:]), 1), 1))


def _blended(mean: Expr, new: Expr, momentum: float) -> Expr:
    return momentum * mean + (1 - momentum) * new


def _orthogonal(x: Expr, steps: int, eps: float) -> Expr:
    """By the Newton-Schulz iteration of Jordan et al., "Muon" (2024), which takes singular values to near 1."""
    norm, per_unit = norm_in_units([x])
    x = x * per_unit / dsl.max(norm, eps * per_unit)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
    return x
