"""This module has the layers on images, which have shape (batch, channels, height, width)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from exprc import dsl
from exprc.dsl import ComputeEngine, Expr, InitSpec, custom_grad, gather_in_range, only_moves
from exprc.errors import ShapeError
from exprc.nn.layers.checks import floats, pair, size
from exprc.nn.module import Module, precision_of
from exprc.nn.parameter import new_parameter
from exprc.nn.precision import product


class _Sliding(NamedTuple):
    """A _Sliding describes how a window moves along one axis of an image, which has `length` pixels."""

    length: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def window_count(self) -> int:
        return (self.length + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1

    def pixels(self) -> tuple[Expr, Expr]:
        """Return the pixel at each place of each window, and whether it is inside the image, as (kernel, windows)."""
        offsets = dsl.arange(self.kernel)[:, None] * self.dilation
        places = offsets + dsl.arange(self.window_count) * self.stride - self.padding
        return places.clip(0, self.length - 1), (places >= 0) & (places < self.length)

    def windows(self) -> tuple[Expr, Expr]:
        """Return the window that has each pixel at each place, and whether there is one, as (kernel, pixels)."""
        starts = dsl.arange(self.length) + self.padding - dsl.arange(self.kernel)[:, None] * self.dilation
        places = (starts // self.stride).clip(0, self.window_count - 1)
        return places, places * self.stride == starts


def _crossed(down: tuple[Expr, Expr], across: tuple[Expr, Expr]) -> tuple[Expr, Expr, Expr]:
    """Return the rows, the columns and where both exist, on the axes (kernel row, kernel column, row, column)."""
    rows, has_row = [x[:, None, :, None] for x in down]
    columns, has_column = [x[:, None] for x in across]
    return rows, columns, has_row & has_column


@custom_grad
def _windows(x: Expr, *, down: _Sliding, across: _Sliding, outside: float) -> Expr:
    """Return the windows, as (batch, channels, kernel rows, kernel columns, rows, columns). Padding is `outside`."""
    rows, columns, inside = _crossed(down.pixels(), across.pixels())
    return dsl.select(inside, gather_in_range(x, 2, rows, columns), outside)


@_windows.backward
def _(gradient: Expr, x: Expr, *, down: _Sliding, across: _Sliding, outside: float) -> Expr:
    """Have each pixel sum the windows that cover it, since the gather's own gradient would be a scatter in order."""
    rows, columns, covers = _crossed(down.windows(), across.windows())
    places = dsl.arange(down.kernel)[:, None, None, None], dsl.arange(across.kernel)[:, None, None]
    return dsl.select(covers, gather_in_range(gradient, 2, *places, rows, columns), 0).sum((2, 3))


class _Windowed(Module):
    """This is the base class of the layers that slide a window over images."""

    def __init__(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> None:
        self.kernel_size, self.stride = pair("kernel_size", kernel_size, 1), pair("stride", stride, 1)
        self.padding, self.dilation = pair("padding", padding, 0), pair("dilation", dilation, 1)

    def _windows(self, x: Expr, channels: int | None, outside: float) -> Expr:
        _check_images(self, x, channels)
        down, across = map(_Sliding, x.shape[2:], self.kernel_size, self.stride, self.padding, self.dilation)
        if min(down.window_count, across.window_count, *x.shape[2:]) < 1:
            raise ShapeError(
                "shape-conflict", f"images of shape {x.shape} are smaller than a window of {self.kernel_size}."
            )
        return only_moves(_windows(x, down=down, across=across, outside=outside))


class Conv2d(_Windowed):
    """Conv2d is a 2-D convolution, whose `weight` has shape (out_channels, in_channels, rows, columns).

    It is a matrix product with the image's windows, which are stored only for a gradient.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels = size("in_channels", in_channels, 1), size("out_channels", out_channels)
        bound = 1 / math.sqrt(in_channels * math.prod(self.kernel_size))
        init = InitSpec.uniform(-bound, bound)
        self.weight = new_parameter((out_channels, in_channels, *self.kernel_size), init, engine, dtype)
        self.bias = new_parameter((out_channels,), init, engine, dtype) if bias else None

    def forward(self, x: Any) -> Expr:
        windows = self._windows(floats(x, self.weight), self.in_channels, 0)
        batch, *depths, rows, columns = windows.shape
        matrix = self.weight.reshape(self.out_channels, math.prod(depths))
        result = product(matrix, windows.reshape(batch, math.prod(depths), rows * columns), precision_of(self))
        if self.bias is not None:
            result = result + self.bias[:, None]
        return result.reshape(batch, self.out_channels, rows, columns)


class MaxPool2d(_Windowed):
    """MaxPool2d gives the greatest element of each window. `stride` defaults to `kernel_size`.

    Of equal elements, the first gets the gradient.
    """

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
    ) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding, dilation)

    def forward(self, x: Any) -> Expr:
        return only_moves(_greatest(self._windows(floats(x, None), None, -math.inf)))


@custom_grad
def _greatest(windows: Expr) -> Expr:
    return windows.max((2, 3))


@_greatest.backward
def _(gradient: Expr, windows: Expr) -> Expr:
    """Give each window's gradient to the first of its greatest elements."""
    rows, columns = windows.shape[2:4]
    places = dsl.arange(rows * columns, dtype=np.int32).reshape(rows, columns, 1, 1)
    is_greatest = (windows == windows.max((2, 3), keepdims=True)) | dsl.isnan(windows)
    first = dsl.select(is_greatest, places, rows * columns).min((2, 3), keepdims=True)
    return dsl.select(places == first, gradient[:, :, None, None], 0)


class PatchEmbedding(Module):
    """PatchEmbedding projects each patch of an image, row by row, to give (batch, patches, embed_dim)."""

    def __init__(
        self,
        in_channels: int,
        embed_dim: int,
        patch_size: int | Sequence[int],
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        self.proj = Conv2d(in_channels, embed_dim, patch_size, patch_size, dtype=dtype, engine=engine)

    def forward(self, x: Any) -> Expr:
        x, (down, across) = floats(x, self.proj.weight), self.proj.kernel_size
        _check_images(self, x, self.proj.in_channels)
        batch, channels, height, width = x.shape
        if height % down or width % across:
            raise ShapeError("shape-conflict", f"patches of {down}×{across} do not tile an image of {height}×{width}.")
        split = x.reshape(batch, channels, height // down, down, width // across, across).transpose(0, 2, 4, 1, 3, 5)
        patches = split.reshape(batch, height // down * (width // across), channels * down * across)
        return product(patches, self.proj.weight.reshape(-1, patches.shape[-1]).T, precision_of(self)) + self.proj.bias


def _check_images(layer: Module, x: Expr, channels: int | None) -> None:
    if x.ndim != 4 or channels not in (None, x.shape[1]):
        wanted = f"(batch, {channels or 'channels'}, height, width)"
        raise ShapeError("shape-conflict", f"this {type(layer).__name__} takes shape {wanted}, not {x.shape}.")
