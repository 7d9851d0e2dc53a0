"""This module has the convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import ComputeEngine, Expr, InitSpec
from exprc.nn.layers.checks import floats, size
from exprc.nn.layers.sliding import Sliding, check_images
from exprc.nn.module import precision_of
from exprc.nn.parameter import new_parameter
from exprc.nn.precision import product


class Conv2d(Sliding):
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
        super().__init__(2, kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels = size("in_channels", in_channels, 1), size("out_channels", out_channels)
        bound = 1 / math.sqrt(in_channels * math.prod(self.kernel_size))
        init = InitSpec.uniform(-bound, bound)
        self.weight = new_parameter((out_channels, in_channels, *self.kernel_size), init, engine, dtype)
        self.bias = new_parameter((out_channels,), init, engine, dtype) if bias else None

    def forward(self, x: Any) -> Expr:
        images = check_images(self, floats(x, self.weight), 2, self.in_channels)
        windows = self._windows(images).transpose(0, 1, 4, 5, 2, 3)
        batch, *depths, rows, columns = windows.shape
        matrix = self.weight.reshape(self.out_channels, math.prod(depths))
        result = product(matrix, windows.reshape(batch, math.prod(depths), rows * columns), precision_of(self))
        if self.bias is not None:
            result = result + self.bias[:, None]
        return result.reshape(batch, self.out_channels, rows, columns)
