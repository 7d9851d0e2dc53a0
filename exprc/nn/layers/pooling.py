"""This module has the layers that pool the windows of images, which have shape (batch, channels, height, width)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr, custom_grad, only_moves
from exprc.nn.layers.checks import floats
from exprc.nn.layers.sliding import Sliding, check_images

_PLACES = (-2, -1)  # These axes of the windows run within one.


class MaxPool2d(Sliding):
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
        super().__init__(2, kernel_size, kernel_size if stride is None else stride, padding, dilation)

    def forward(self, x: Any) -> Expr:
        return only_moves(_greatest(self._windows(check_images(self, floats(x, None), 2), -math.inf)))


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
