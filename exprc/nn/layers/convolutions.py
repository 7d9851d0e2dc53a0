"""This module has the convolutions. Each is a matrix product with an image's windows, which are never stored."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import ComputeEngine, Expr, InitSpec, transposed_convolution
from exprc.errors import ArgumentError, ShapeError
from exprc.nn.layers.checks import floats, size, sizes_of
from exprc.nn.layers.depthwise import depthwise
from exprc.nn.layers.sliding import Sliding, check_images, groups_of
from exprc.nn.module import precision_of
from exprc.nn.parameter import new_parameter
from exprc.nn.precision import product

Sizes: TypeAlias = int | Sequence[int]

# These are NumPy's names for PyTorch's modes of padding.
_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Filters(Sliding):
    """This is the base class of the convolutions and the transposed one, over images with `rank` lengths."""

    rank: ClassVar[int]

    def _set_channels(self, in_channels: int, out_channels: int, groups: int) -> None:
        self.in_channels, self.out_channels = size("in_channels", in_channels, 1), size("out_channels", out_channels)
        self.groups = groups_of("groups", groups, in_channels=self.in_channels, out_channels=self.out_channels)

    def _make_parameters(
        self, shape: tuple[int, ...], bias: bool, engine: ComputeEngine | None, dtype: DTypeLike
    ) -> None:
        bound = 1 / math.sqrt(max(math.prod(shape[1:]), 1))
        init = InitSpec.uniform(-bound, bound)
        self.weight = new_parameter(shape, init, engine, dtype)
        self.bias = new_parameter((self.out_channels,), init, engine, dtype) if bias else None

    def _images(self, x: Any) -> tuple[Expr, bool]:
        """Return the input as a batch of images, and whether it was one."""
        images = floats(x, self.weight)
        is_batch = images.ndim != self.rank + 1
        return check_images(self, images if is_batch else images[None], self.rank, self.in_channels), is_batch

    def _in_groups(self, images: Expr) -> Expr:
        """Return the images as (batch, groups, channels of a group, *lengths)."""
        return images.reshape(images.shape[0], self.groups, self.in_channels // self.groups, *images.shape[2:])

    def _as_images(self, result: Expr) -> Expr:
        """Given (batch, *lengths, channels), after an axis of groups if there are any, return images."""
        if self.groups == 1:
            return result.transpose(0, -1, *range(1, 1 + self.rank))
        ordered = result.transpose(1, 0, -1, *range(2, 2 + self.rank))
        return ordered.reshape(ordered.shape[0], self.out_channels, *ordered.shape[3:])

    def _with_bias(self, images: Expr, is_batch: bool) -> Expr:
        if self.bias is not None:
            images = images + self.bias[(slice(None), *[None] * self.rank)]
        return images if is_batch else images[0]


class _Convolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(self.rank, kernel_size, stride, 0 if isinstance(padding, str) else padding, dilation)
        self._set_channels(in_channels, out_channels, groups)
        if not isinstance(padding_mode, str) or padding_mode not in _PADDING_MODES:
            raise ArgumentError(
                "bad-option", f"padding_mode must be one of {list(_PADDING_MODES)}, not {padding_mode!r}."
            )
        self.padding_mode = padding_mode
        self._is_same = isinstance(padding, str) and padding == "same"
        if isinstance(padding, str) and padding not in ("same", "valid"):
            raise ArgumentError("bad-option", f'padding must be "same", "valid" or numbers of pixels, not {padding!r}.')
        if self._is_same and max(self.stride) > 1:
            raise ArgumentError("bad-option", f'padding="same" needs a stride of 1, not {stride}. Give it in pixels.')
        shape = self.out_channels, self.in_channels // self.groups, *self.kernel_size
        self._make_parameters(shape, bias, engine, dtype)

    def forward(self, x: Any) -> Expr:
        images, is_batch = self._images(x)
        is_depthwise = self.groups == self.in_channels > 1
        multiply = self._depthwise if is_depthwise else self._dense if self.groups == 1 else self._grouped
        return self._with_bias(product(images, self.weight, precision_of(self), multiply), is_batch)

    def _depthwise(self, images: Expr, weight: Expr) -> Expr:
        return depthwise(self._padded_windows(images), weight)

    def _dense(self, images: Expr, weight: Expr) -> Expr:
        positions, places = range(2, 2 + self.rank), range(-self.rank, 0)
        windows, depth = self._padded_windows(images).transpose(0, *positions, 1, *places), math.prod(weight.shape[1:])
        rows = windows.reshape(*windows.shape[: 1 + self.rank], depth)
        return self._as_images(rows @ weight.reshape(self.out_channels, depth).T)

    def _grouped(self, images: Expr, weight: Expr) -> Expr:
        positions, places = range(3, 3 + self.rank), range(-self.rank, 0)
        windows = self._padded_windows(self._in_groups(images)).transpose(1, 0, *positions, 2, *places)
        depth = math.prod(weight.shape[1:])
        filters = weight.reshape(self.groups, self.out_channels // self.groups, depth).mT
        rows = windows.reshape(*windows.shape[: 2 + self.rank], depth)
        return self._as_images(rows @ filters[(slice(None), *[None] * self.rank)])

    def _padded_windows(self, images: Expr) -> Expr:
        margins = [(width, width) for width in self.padding]
        if self._is_same:  # As in PyTorch, an odd pixel goes after the image.
            margins = [((span - 1) // 2, span // 2) for span in self._spans()]
        if self.padding_mode == "zeros":
            return self._windows(images, margins=margins)
        most = {"reflect": -1, "circular": 0}.get(self.padding_mode, math.inf)  # This many more than the length.
        lengths = images.shape[-self.rank :]
        if any(not length or max(pair) > length + most for pair, length in zip(margins, lengths, strict=True)):
            raise ShapeError(
                "shape-conflict", f"an image of {lengths} is too small for {self.padding_mode} padding of {margins}."
            )
        mode: Any = _PADDING_MODES[self.padding_mode]
        padded: Any = np.pad(images, [(0, 0)] * (images.ndim - self.rank) + margins, mode)
        return self._windows(padded, margins=[(0, 0)] * self.rank)


class Conv1d(_Convolution):
    """Conv1d is a convolution of (batch, channels, length). `weight` is (out_channels, in_channels / groups, width)."""

    rank = 1


class Conv2d(_Convolution):
    """Conv2d is a 2-D convolution, whose `weight` has shape (out_channels, in_channels / groups, rows, columns)."""

    rank = 2


class ConvTranspose2d(_Filters):
    """ConvTranspose2d gives each pixel's multiple of a filter to a larger image, as a convolution's gradient does.

    `weight` has shape (in_channels, out_channels / groups, rows, columns).
    """

    rank = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = np.float32,
        engine: ComputeEngine | None = None,
    ) -> None:
        super().__init__(self.rank, kernel_size, stride, padding, dilation)
        self._set_channels(in_channels, out_channels, groups)
        if padding_mode != "zeros":
            raise ArgumentError("bad-option", f'a transposed convolution pads with "zeros", not {padding_mode!r}.')
        self.output_padding = sizes_of("output_padding", output_padding, self.rank, 0)
        if any(
            extra >= max(pair) for extra, *pair in zip(self.output_padding, self.stride, self.dilation, strict=True)
        ):
            raise ShapeError(
                "bad-size", f"output_padding={output_padding} must be less than the stride or the dilation."
            )
        shape = self.in_channels, self.out_channels // self.groups, *self.kernel_size
        self._make_parameters(shape, bias, engine, dtype)

    def forward(self, x: Any, output_size: Sequence[int] | None = None) -> Expr:
        """`output_size` chooses among the sizes that a strided convolution would turn into that of `x`."""
        images, is_batch = self._images(x)
        lengths = self._output_lengths(images.shape[2:], output_size)

        def multiply(images: Expr, weight: Expr) -> Expr:
            if self.groups == 1:
                values, filters = images.transpose(0, 2, 3, 1), weight.transpose(2, 3, 0, 1)
            else:
                values = self._in_groups(images).transpose(1, 0, 3, 4, 2)
                by_group = weight.reshape(self.groups, self.in_channels // self.groups, *weight.shape[1:])
                filters = by_group.transpose(0, 3, 4, 1, 2)
            result = transposed_convolution(values, filters, self.stride, self.dilation, self.padding, lengths)
            return self._as_images(result)

        return self._with_bias(product(images, self.weight, precision_of(self), multiply), is_batch)

    def _output_lengths(self, lengths: Sequence[int], output_size: Sequence[int] | None) -> list[int]:
        axes = zip(lengths, self.stride, self.padding, self._spans(), strict=True)
        least = [(length - 1) * stride - 2 * padding + span for length, stride, padding, span in axes]
        result = [length + extra for length, extra in zip(least, self.output_padding, strict=True)]
        if output_size is not None:
            given = output_size[-self.rank :] if isinstance(output_size, Sequence) else output_size
            result = list(sizes_of("output_size", given, self.rank, 1))
            most = [length + stride - 1 for length, stride in zip(least, self.stride, strict=True)]
            if not all(low <= length <= high for low, length, high in zip(least, result, most, strict=True)):
                raise ShapeError("bad-size", f"output_size must be from {least} to {most} here, not {result}.")
        if min(*result, *lengths) < 1:
            raise ShapeError(
                "shape-conflict", f"an image of {tuple(lengths)} leaves nothing inside a padding of {self.padding}."
            )
        return result
