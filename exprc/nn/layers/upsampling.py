"""This module has the layer that resizes images, which have shape (batch, channels, *lengths)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.dsl import Expr, gather_in_range
from exprc.errors import ArgumentError, ShapeError
from exprc.nn.layers.checks import floats, size, sizes_of
from exprc.nn.layers.pooling import adaptive_average
from exprc.nn.layers.sliding import check_images
from exprc.nn.module import Module

_ANY_RANK = ("nearest", "nearest-exact", "area")
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # These modes take images with so many lengths.
_SHARPNESS = -0.75  # This is the free parameter of the cubic convolution kernel, as PyTorch sets it.


class Upsample(Module):
    """Upsample resizes images to a `size`, or by a `scale_factor`. Either is one number, or one for each length.

    With `align_corners`, the centres of the corner pixels stay in place, and otherwise their outer edges do. With
    `recompute_scale_factor`, pixels are placed by the ratio of the lengths, once the new ones have been rounded down.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        if mode not in (*_ANY_RANK, *_RANKS):
            raise ArgumentError("bad-option", f"mode must be one of {', '.join([*_ANY_RANK, *_RANKS])}, not {mode!r}.")
        if align_corners is not None and mode in _ANY_RANK:
            raise ArgumentError("bad-option", f"align_corners is for the modes {', '.join(_RANKS)}, not {mode}.")
        if (size is None) == (scale_factor is None):
            raise ArgumentError("bad-option", "an Upsample takes either a size or a scale_factor.")
        self.size = None if size is None else _one_or_several(_length, size)
        self.scale_factor = None if scale_factor is None else _one_or_several(_factor, scale_factor)
        self.mode, self.align_corners, self.recompute_scale_factor = mode, align_corners, recompute_scale_factor

    def forward(self, x: Any) -> Expr:
        x = floats(x, None)
        rank = _RANKS.get(self.mode, min(max(x.ndim - 2, 1), 3))
        lengths, factors = self._new_lengths(check_images(self, x, rank).shape[2:])
        if self.mode == "area":
            return adaptive_average(x, lengths)
        # The last length goes first, while the image is small: in memory's usual order, only that reads lane by lane.
        resized: Expr = x
        for axis in range(x.ndim - 1, 1, -1):
            resized = self._resized(resized, axis, lengths[axis - 2], factors[axis - 2])
        return resized.astype(x.dtype)

    def _new_lengths(self, old: Sequence[int]) -> tuple[Sequence[int], Sequence[float | None]]:
        """Return the lengths of the result, and for each the factor that places its pixels, if their ratio does not."""
        factors: Any = self.scale_factor if isinstance(self.scale_factor, tuple) else (self.scale_factor,) * len(old)
        if len(factors) != len(old):
            raise ShapeError("bad-size", f"scale_factor must be one number or a sequence of {len(old)}, not {factors}.")
        if self.size is None:
            lengths = tuple([math.floor(length * factor) for length, factor in zip(old, factors, strict=True)])
        else:
            lengths = sizes_of("size", self.size, len(old), 1)
        if 0 in old or 0 in lengths:
            raise ShapeError("shape-conflict", f"cannot resize images of {tuple(old)} to {lengths}: a length is 0.")
        return lengths, [None] * len(old) if self.recompute_scale_factor else factors

    def _resized(self, x: Expr, axis: int, length: int, factor: float | None) -> Expr:
        """Resize one axis. The pixels and their weights are small arrays, which `jit` works out once."""
        old, dtype = x.shape[axis], np.float64 if x.dtype == np.float64 else np.float32
        places: Any = np.arange(length, dtype=dtype)
        spacing = old / length if factor is None else 1 / factor

        def pixels(indices: Any) -> Expr:
            return gather_in_range(x, axis, np.clip(indices, 0, old - 1).astype(np.int32))

        if self.mode in _ANY_RANK:
            return pixels(np.floor((places if self.mode == "nearest" else places + 0.5) * spacing))
        if self.align_corners:
            centres = places * ((old - 1) / max(length - 1, 1))
        elif length == old and self.mode != "bicubic":
            centres = places
        else:
            centres = (places + 0.5) * spacing - 0.5
        centres = centres if self.mode == "bicubic" else np.maximum(centres, 0)
        before = np.floor(centres)
        beyond: Expr = (centres - before)[(slice(None), *[None] * (x.ndim - 1 - axis))]
        if self.mode == "bicubic":
            near = pixels(before) * _near_weight(beyond) + pixels(before + 1) * _near_weight(1 - beyond)
            far = pixels(before - 1) * _far_weight(1 + beyond) + pixels(before + 2) * _far_weight(2 - beyond)
            return near + far
        return pixels(before) * (1 - beyond) + pixels(before + 1) * beyond


def _near_weight(distance: Expr) -> Expr:
    """Return the cubic kernel's weight for a pixel at a distance of up to 1."""
    return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1


def _far_weight(distance: Expr) -> Expr:
    """Return the cubic kernel's weight for a pixel at a distance from 1 to 2."""
    return _SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)


def _one_or_several(check: Any, value: Any) -> Any:
    return tuple(map(check, value)) if isinstance(value, Sequence) else check(value)


def _length(value: int) -> int:
    return size("size", value, 1)


def _factor(value: float) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not 0 < value < math.inf:
        raise ArgumentError("bad-option", f"scale_factor must be a positive number, not {value!r}.")
    return float(value)
