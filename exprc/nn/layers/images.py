"""This module has the layer that turns images, of shape (batch, channels, height, width), into sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from exprc.dsl import ComputeEngine, Expr
from exprc.errors import ShapeError
from exprc.nn.layers.checks import floats
from exprc.nn.layers.convolutions import Conv2d
from exprc.nn.layers.sliding import check_images
from exprc.nn.module import Module, precision_of
from exprc.nn.precision import product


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
        check_images(self, x, 2, self.proj.in_channels)
        batch, channels, height, width = x.shape
        if height % down or width % across:
            raise ShapeError("shape-conflict", f"patches of {down}×{across} do not tile an image of {height}×{width}.")
        split = x.reshape(batch, channels, height // down, down, width // across, across).transpose(0, 2, 4, 1, 3, 5)
        patches = split.reshape(batch, height // down * (width // across), channels * down * across)
        return product(patches, self.proj.weight.reshape(-1, patches.shape[-1]).T, precision_of(self)) + self.proj.bias
