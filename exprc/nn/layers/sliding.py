"""This module has what convolutions and pooling share: their arguments, their padding, and the windows themselves.

An *image* has shape (batch, channels, *lengths), with any number of lengths. Its windows have shape
(batch, channels, *positions, *places), with a count of positions and of places for each length.
"""

from collections.abc import Sequence
from typing import Any

from exprc import dsl
from exprc.dsl import Expr
from exprc.errors import ShapeError
from exprc.nn.layers.checks import size, sizes_of
from exprc.nn.module import Module

_LENGTHS = {1: "length", 2: "height, width", 3: "depth, height, width"}


class Sliding(Module):
    """This is the base class of the layers that slide a window over images with `rank` lengths."""

    def __init__(self, rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> None:
        self.kernel_size, self.stride = (
            sizes_of("kernel_size", kernel_size, rank, 1),
            sizes_of("stride", stride, rank, 1),
        )
        self.padding, self.dilation = sizes_of("padding", padding, rank, 0), sizes_of("dilation", dilation, rank, 1)

    def _spans(self) -> list[int]:
        """Return the number of pixels from a window's first place to its last, along each length."""
        return [(width - 1) * dilation + 1 for width, dilation in zip(self.kernel_size, self.dilation, strict=True)]

    def _windows(self, x: Expr, outside: float = 0, margins: Sequence[tuple[int, int]] | None = None) -> Expr:
        """Return the windows of images that are padded with `outside`.

        `margins` are the pixels to add before and after each length, if those are not the layer's `padding`.
        """
        margins = [(width, width) for width in self.padding] if margins is None else margins
        first = x.ndim - len(margins)
        padded = dsl.pad(x, [*[(0, 0)] * first, *margins], outside)
        lengths, padded_lengths = x.shape[first:], padded.shape[first:]
        if 0 in lengths or any(span > length for span, length in zip(self._spans(), padded_lengths, strict=True)):
            raise ShapeError(
                "shape-conflict",
                f"this {type(self).__name__}'s window is larger than the image: it spans {_times(self._spans())}, and "
                f"the image is {_times(lengths)}, or {_times(padded_lengths)} with its padding.",
            )
        return dsl.windows(padded, self.kernel_size, self.stride, self.dilation)


def check_images(layer: Module, x: Expr, rank: int, channels: int | None = None) -> Expr:
    """Return `x`, and refuse it unless it is a batch of images with `rank` lengths, and these channels if given."""
    if x.ndim != 2 + rank or channels not in (None, x.shape[1]):
        wanted = f"(batch, {channels or 'channels'}, {_LENGTHS[rank]})"
        raise ShapeError("shape-conflict", f"this {type(layer).__name__} takes shape {wanted}, not {x.shape}.")
    return x


def groups_of(name: str, groups: int, **channels: int) -> int:
    """Return the argument `name`, and refuse a number of groups that does not divide each named count of channels."""
    groups = size(name, groups, 1)
    for counted, count in channels.items():
        if count % groups:
            raise ShapeError("bad-size", f"{name}={groups} does not divide {counted}={count}.")
    return groups


def _times(lengths: Sequence[int]) -> str:
    return "×".join(map(str, lengths))
