"""This module has the layers that pool the windows of images, which have shape (batch, channels, height, width)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr, custom_grad, gather_in_range, only_moves
from exprc.errors import ArgumentError, ShapeError
from exprc.nn.layers.checks import floats, size
from exprc.nn.layers.sliding import Sliding, check_images
from exprc.nn.module import Module

_PLACES = (-2, -1)  # These axes of the windows run within one.


def _pooled(layer: Module, value: Any, pool: Callable[[Expr], Expr]) -> Expr:
    """Apply `pool`, which takes a batch of images, to the layer's input, which may be one image."""
    x = floats(value, None)
    return pool(x[None])[0] if x.ndim == 3 else pool(check_images(layer, x, 2))


class _Pooling(Sliding):
    """This is the base class of the layers that give one value for each window of each channel."""

    def __init__(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> None:
        super().__init__(2, kernel_size, kernel_size if stride is None else stride, padding, dilation)
        self.ceil_mode = bool(ceil_mode)

    def _pooled_windows(self, x: Expr, outside: float) -> Expr:
        """Return the windows. With `ceil_mode`, the last may reach beyond the padding, if it starts before that."""
        margins = []
        for length, span, stride, padding in zip(x.shape[2:], self._spans(), self.stride, self.padding, strict=True):
            room = length + 2 * padding - span  # The windows that fit start up to here.
            overhang = -room % stride if self.ceil_mode else 0
            margins.append(
                (padding, padding + overhang if overhang and room + overhang < length + padding else padding)
            )
        return self._windows(x, outside, margins)


class MaxPool2d(_Pooling):
    """MaxPool2d gives the greatest element of each window. `stride` defaults to `kernel_size`.

    Of equal elements, the first gets the gradient.
    """

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise ArgumentError("bad-option", "MaxPool2d gives no indices. Take an argmax of dsl.windows for those.")
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Any) -> Expr:
        return _pooled(self, x, lambda images: only_moves(_greatest(self._pooled_windows(images, -math.inf))))


class AvgPool2d(_Pooling):
    """AvgPool2d gives the mean of each window, or its sum over `divisor_override`. `stride` defaults to `kernel_size`.

    The padding is zeros, which count as elements with `count_include_pad`. What lies beyond the padding never does.
    """

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        if any(2 * margin > width for margin, width in zip(self.padding, self.kernel_size, strict=True)):
            raise ShapeError("bad-size", f"padding={padding!r} must be at most half of kernel_size={kernel_size!r}.")
        self.count_include_pad = bool(count_include_pad)
        self.divisor_override = None if divisor_override is None else size("divisor_override", divisor_override, 1)

    def forward(self, x: Any) -> Expr:
        return _pooled(self, x, self._means)

    def _means(self, x: Expr) -> Expr:
        sums = self._pooled_windows(x, 0).sum(_PLACES)
        are_all_whole = not self.ceil_mode and (self.count_include_pad or not any(self.padding))
        if self.divisor_override or are_all_whole:
            return sums / (self.divisor_override or math.prod(self.kernel_size))
        rows, columns = (self._counts(number, x.shape[2 + number], sums.shape[2 + number]) for number in (0, 1))
        means: Expr = sums / (rows[:, None] * columns)
        return means.astype(x.dtype)

    def _counts(self, number: int, length: int, windows: int) -> Any:
        """Return how many elements count in each window, along the rows for the `number` 0, or else the columns."""
        margin = self.padding[number] if self.count_include_pad else 0
        starts = np.arange(windows, dtype=np.float32) * self.stride[number] - self.padding[number]
        return np.minimum(starts + self.kernel_size[number], length + margin) - np.maximum(starts, -margin)


class AdaptiveAvgPool2d(Module):
    """AdaptiveAvgPool2d gives the means of as many windows as `output_size` says. None there keeps a length."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        lengths = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
        if len(lengths) != 2:
            raise ShapeError("bad-size", f"output_size must be one number or a sequence of 2, not {output_size!r}.")
        self.output_size = tuple([None if length is None else size("output_size", length, 1) for length in lengths])

    def forward(self, x: Any) -> Expr:
        return _pooled(self, x, self._means)

    def _means(self, x: Expr) -> Expr:
        if 0 in x.shape[2:]:
            raise ShapeError("shape-conflict", f"images of shape {x.shape} have no pixels to take a mean of.")
        return adaptive_average(x, [new or old for new, old in zip(self.output_size, x.shape[2:], strict=True)])


def adaptive_average(x: Expr, lengths: Sequence[int]) -> Expr:
    """Cut the images evenly into so many parts along each length, and return the mean of the pixels that each meets."""
    old, dtype = x.shape[2:], x.dtype
    if all(length == 1 for length in lengths):
        return x.mean(tuple(range(2, x.ndim)), keepdims=True)
    if not any(whole % parts for whole, parts in zip(old, lengths, strict=True)):
        widths = [whole // parts for whole, parts in zip(old, lengths, strict=True)]
        return dsl.windows(x, widths, widths).mean(tuple(range(-len(old), 0)))
    for axis, (whole, parts) in enumerate(zip(old, lengths, strict=True), 2):
        edges, later_axes = np.arange(parts + 1) * whole, [None] * (x.ndim - 1 - axis)
        starts, stops = edges[:-1] // parts, (edges[1:] + parts - 1) // parts
        pixels = starts[:, None] + np.arange(whole // parts + 2)
        windows = gather_in_range(x, axis, np.minimum(pixels, whole - 1))
        sums = dsl.select((pixels < stops[:, None])[(..., *later_axes)], windows, 0).sum(axis + 1)
        x = sums / (stops - starts).astype(np.float32)[(..., *later_axes)]
    return x.astype(dtype)


@custom_grad
def _greatest(windows: Expr) -> Expr:
    return windows.max(_PLACES)


@_greatest.backward
def _(gradient: Expr, windows: Expr) -> Expr:
    """Give each window's gradient to the first of its greatest elements."""
    rows, columns = windows.shape[-2:]
    places = dsl.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    is_greatest = (windows == windows.max(_PLACES, keepdims=True)) | dsl.isnan(windows)
    first = dsl.select(is_greatest, places, rows * columns).min(_PLACES, keepdims=True)
    return dsl.select(places == first, gradient[..., None, None], 0)
