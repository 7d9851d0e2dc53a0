"""This module has the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec, all_true, stop_gradient
from exprc.errors import ArgumentError, ShapeError
from exprc.nn import formulas
from exprc.nn.dtypes import dtype_of
from exprc.nn.layers.checks import features, floats, size
from exprc.nn.layers.sliding import groups_of
from exprc.nn.module import Module
from exprc.nn.parameter import new_buffer, new_parameter, update


class LayerNorm(Module):
    """LayerNorm normalises over the last axes, whose lengths are `normalized_shape`, and then scales and shifts."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        lengths = normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self.normalized_shape = shape = tuple(size("normalized_shape", length) for length in lengths)
        self.eps = float(eps)  # a NumPy float64 would widen the result
        self.weight = new_parameter(shape, InitSpec.constant(1), engine, dtype) if elementwise_affine else None
        self.bias = new_parameter(shape, InitSpec.zero(), engine, dtype) if elementwise_affine and bias else None

    def forward(self, x: Any) -> Expr:
        x = self._stable(features(self, x, self.normalized_shape, self.weight))
        axes = tuple(range(-len(self.normalized_shape), 0))
        return _affine(formulas.rms_norm(x - x.mean(axes, keepdims=True), self.eps, axes), self.weight, self.bias)


class RMSNorm(Module):
    """RMSNorm divides by the root mean square over the last axes, and then scales.

    `eps` defaults to the machine epsilon of the arithmetic, which is float32 or float64.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        lengths = normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self.normalized_shape = shape = tuple(size("normalized_shape", length) for length in lengths)
        self.eps = None if eps is None else float(eps)
        self.weight = new_parameter(shape, InitSpec.constant(1), engine, dtype) if elementwise_affine else None

    def forward(self, x: Any) -> Expr:
        x = self._stable(features(self, x, self.normalized_shape, self.weight))
        eps = 2.0 ** (-52 if x.dtype == np.float64 else -23) if self.eps is None else self.eps
        return _affine(formulas.rms_norm(x, eps, tuple(range(-len(self.normalized_shape), 0))), self.weight, None)


class BatchNorm(Module):
    """BatchNorm normalises each channel of (batch, channels, …).

    In training it uses the batch's statistics, and otherwise running ones, which it keeps as they are if the new ones
    would not be finite.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        if momentum is None:
            raise ArgumentError("bad-option", "momentum must be a number: there is no cumulative average.")
        self.num_features, self.eps, self.momentum = size("num_features", num_features), float(eps), float(momentum)
        shape = (num_features,)
        statistics_dtype = np.float64 if dtype_of(dtype) == np.float64 else np.float32
        self.weight = new_parameter(shape, InitSpec.constant(1), engine, dtype) if affine else None
        self.bias = new_parameter(shape, InitSpec.zero(), engine, dtype) if affine else None
        self.running_mean = new_buffer(shape, 0, statistics_dtype, engine)
        self.running_var = new_buffer(shape, 1, statistics_dtype, engine)
        self.num_batches_tracked = new_buffer((), 0, np.int64, engine)

    def forward(self, x: Any) -> Expr:
        x = self._stable(floats(x, self.running_mean))
        if x.ndim < 2 or x.shape[1] != self.num_features:
            raise ShapeError(
                "shape-conflict", f"this BatchNorm takes shape (batch, {self.num_features}, …), not {x.shape}."
            )
        axes = (0, *range(2, x.ndim))
        channels = (slice(None), *[None] * (x.ndim - 2))  # this subscript lines a vector up with the channels of x
        if not self.training:  # This leaves one multiplication and one addition once the model is frozen.
            scale = _affine(dsl.rsqrt(self.running_var + self.eps), self.weight, None)
            shift = _affine(-self.running_mean, scale, self.bias)
            return _affine(x, scale[channels], shift[channels])
        mean, variance = self._measure(x, axes, channels)
        weight, bias = (None if each is None else each[channels] for each in (self.weight, self.bias))
        return _affine((x - mean[channels]) * dsl.rsqrt(variance + self.eps)[channels], weight, bias)

    def _measure(self, x: Expr, axes: tuple[int, ...], channels: Any) -> tuple[Expr, Expr]:
        """Return the batch's mean and variance for each channel, and move the running statistics towards them."""
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise ShapeError(
                "shape-conflict", f"in training, BatchNorm needs two or more values a channel, not {x.shape}."
            )
        mean = x.mean(axes)
        variance = ((x - mean[channels]) ** 2).mean(axes)
        batch = (self.running_mean, mean), (self.running_var, variance * (count / (count - 1)))
        changes = [(old, (1 - self.momentum) * old + self.momentum * stop_gradient(new)) for old, new in batch]
        is_finite = all_true([dsl.isfinite(new) for _, new in changes], dsl.leaf(True))
        changes.append((self.num_batches_tracked, self.num_batches_tracked + 1))
        update(*[(old, dsl.select(is_finite, new, old)) for old, new in changes])
        return mean, variance


class GroupNorm(Module):
    """GroupNorm normalises each sample of (batch, channels, …) over each of `num_groups` runs of its channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.num_channels, self.eps = size("num_channels", num_channels, 1), float(eps)
        self.num_groups = groups_of("num_groups", num_groups, num_channels=num_channels)
        self.weight = new_parameter((num_channels,), InitSpec.constant(1), engine, dtype) if affine else None
        self.bias = new_parameter((num_channels,), InitSpec.zero(), engine, dtype) if affine else None

    def forward(self, x: Any) -> Expr:
        x = self._stable(floats(x, self.weight))
        if x.ndim < 2 or x.shape[1] != self.num_channels:
            raise ShapeError(
                "shape-conflict", f"this GroupNorm takes shape (batch, {self.num_channels}, …), not {x.shape}."
            )
        # Each channel's statistics come first, because those read the image in long runs in either layout.
        axes, channels = tuple(range(2, x.ndim)), (..., *[None] * (x.ndim - 2))
        means = x.mean(axes)
        variances = ((x - means[channels]) ** 2).mean(axes)
        mean = self._mean_of_groups(means)
        scale = _affine(dsl.rsqrt(self._mean_of_groups(variances + (means - mean) ** 2) + self.eps), self.weight, None)
        scale = scale[..., None].sum(-1)  # A reduction is stored, so no pixel computes the root again.
        return _affine(x - mean[channels], scale[channels], None if self.bias is None else self.bias[channels])

    def _mean_of_groups(self, values: Expr) -> Expr:
        """Return, for each of the values in (batch, channels), the mean of those in its group."""
        grouped = values.reshape(len(values), self.num_groups, self.num_channels // self.num_groups)
        return grouped.mean(-1, keepdims=True).broadcast_to(grouped.shape).reshape(values.shape)


def _affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
