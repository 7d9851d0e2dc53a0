"""This module has the update rules, with PyTorch's arguments and defaults. A change to a number compiles nothing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr
from exprc.nn.dtypes import is_narrow, wide
from exprc.nn.optimizers.clipping import scaled_norm
from exprc.nn.optimizers.optimizer import Optimizer, Options
from exprc.nn.parameter import Parameter

_LARGEST_SINGULAR_VALUE = 1.21  # this bounds what `_orthogonal` gives, whose polynomial peaks at 1.2024


class SGD(Optimizer):
    """SGD is stochastic gradient descent, with optional momentum and weight decay."""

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

    def state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        return ["momentum_buffer"] if options["momentum"] else []

    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        gradient = _with_decay(gradient, weight, options["weight_decay"])
        if state:
            blended = options["momentum"] * state["momentum_buffer"] + (1 - options["dampening"]) * gradient
            velocity = state["momentum_buffer"] = dsl.select(steps == 1, gradient, blended)
            gradient = gradient + options["momentum"] * velocity if options["nesterov"] else velocity
        return weight - dsl.rparam(options["lr"]) * gradient


def _with_decay(gradient: Expr, weight: Expr, decay: float) -> Expr:
    """Return the gradient with weight decay added. An infinite weight gets none, which would be NaN even at rate 0."""
    return gradient + decay * dsl.select(dsl.isfinite(weight), weight, 0)


class Adam(Optimizer):
    """Adam scales each step by running means of the gradient and its square. Weight decay is added to the gradient."""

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

    def state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        """Return the names of the two moments.

        In float16 they would be subnormal or zero, so there it keeps the root of the second, and the first over that.
        """
        if parameter.optimizer_dtype == np.float16:
            return "exp_avg_ratio", "exp_avg_root"
        return "exp_avg", "exp_avg_sq"

    def _stays_finite(self, number: int, gradient: Expr, options: Options) -> Expr:
        """Test only that the gradient's square is finite, where that is enough.

        The moments are means of the gradient and of its square, and a step is about as long as the rate. So only what
        is stored in 16 bits needs the whole test, and of the weights only float16 has so short a range.
        """
        parameter = self.parameters[number]
        has_narrow_state = any(
            is_narrow(self.state_buffer(number, name)) for name in self.state_names(parameter, options)
        )
        if has_narrow_state or parameter.dtype == np.float16:
            return super()._stays_finite(number, gradient, options)
        return abs(gradient) < (2.0**511 if wide(parameter).dtype == np.float64 else 2.0**63)

    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        rate, decay, (first, second) = options["lr"], options["weight_decay"], options["betas"]
        if self._decouples_decay:
            weight = weight * (1 - rate * decay)
        else:
            gradient = _with_decay(gradient, weight, decay)
        is_relative = "exp_avg_root" in state
        if is_relative:
            root = _unpacked(state["exp_avg_root"])
            mean, square = state["exp_avg_ratio"] * root, root**2
        else:
            mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient**2
        root = dsl.sqrt(square)
        if is_relative:
            state.update(exp_avg_ratio=dsl.select(root > 0, mean / root, 0).clip(-6e4, 6e4), exp_avg_root=_packed(root))
        else:
            state.update(exp_avg=mean, exp_avg_sq=square)
        scale = root * dsl.rsqrt(_unbiased(second, steps)) + options["eps"]
        return dsl.leaf(weight - dsl.rparam(rate) / _unbiased(first, steps) * mean / scale)


def _packed(root: Expr) -> Expr:
    """Return a root in the form that float16 stores.

    A root has no use for its sign. So one that float16 would make subnormal is stored magnified, and negative.
    """
    return dsl.select(root < 2.0**-14, root * -(2.0**24), root)


def _unpacked(stored: Expr) -> Expr:
    return dsl.select(stored < 0, stored * -(2.0**-24), abs(stored))


def _unbiased(beta: float, steps: Expr) -> Expr:
    """Return `1 - beta ** steps`, without the error that rounding `beta` to float32 would leave in it."""
    return -dsl.expm1(steps * dsl.rparam(np.log(beta + 1e-300)))


class AdamW(Adam):
    """AdamW is Adam with a weight decay that shrinks the weights directly, and does not enter the moments."""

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
    """Muon steps along a matrix's momentum, made nearly orthogonal.

    A convolution's weight counts as a matrix of (outputs, the rest). Parameters of fewer than two axes, and groups with
    `use_muon=False`, get AdamW with `betas`.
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

    def state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        is_matrix = parameter.ndim >= 2 and options["use_muon"]
        return ["momentum_buffer"] if is_matrix else super().state_names(parameter, options)

    def _stays_finite(self, number: int, gradient: Expr, options: Options) -> Expr:
        """Test a matrix's step without computing it, which its bounded length allows."""
        parameter = self.parameters[number]
        if "momentum_buffer" not in self.state_names(parameter, options):
            return super()._stays_finite(number, gradient, options)
        velocity = self.state_buffer(number, "momentum_buffer")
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
        columns = math.prod(weight.shape[1:])
        matrix = direction.reshape(rows, columns)
        step = _orthogonal(matrix.T if rows > columns else matrix, options["ns_steps"], options["eps"])
        step = (step.T if rows > columns else step).reshape(weight.shape)
        kept: Expr = weight * (1 - rate * options["weight_decay"])
        return kept - dsl.rparam(_matrix_rate(rate, weight.shape)) * step


def _matrix_rate(rate: float, shape: tuple[int, ...]) -> float:
    """Return the learning rate, raised for a tall matrix by the root of its rows over its columns."""
    return rate * math.sqrt(max(shape[0] / max(math.prod(shape[1:]), 1), 1))


def _blended(mean: Expr, new: Expr, momentum: float) -> Expr:
    return momentum * mean + (1 - momentum) * new


def _orthogonal(x: Expr, steps: int, eps: float) -> Expr:
    """Take the singular values to near 1, by the Newton-Schulz iteration of Jordan et al., "Muon" (2024)."""
    norm, scale = scaled_norm([x])
    x = x * scale / dsl.max(norm, eps * scale)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
    return x
