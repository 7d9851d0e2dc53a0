"""Lays the right operand of a matrix product out in *panels*, so that the product reads it in place.

A panel has a few of the operand's columns, all its rows, and no gaps. The operand is usually a view of an array, such
as a transpose or a convolution's reshaped filters. So the layout is found in the terms of that array: its flat index is
split into *digits*, as a reshape would split it, and those are put in another order.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import Shape, dense_strides

# This gives the columns of a panel for an operand of so many columns and this dtype, or None if no width suits it.
PanelWidth: TypeAlias = Callable[[int, DType], int | None]

SMALLEST_IN_PANELS = 4096  # An operand of fewer elements stays in the first-level cache however it lies.


class Panels(NamedTuple):
    """An array lies in these panels as `array.reshape(digits).transpose(order).reshape(shape)` does."""

    digits: Shape
    order: tuple[int, ...]
    shape: tuple[int, int, int]  # the number of panels, and the rows and the columns of each

    @property
    def reordered_digits(self) -> Shape:
        return tuple([self.digits[digit] for digit in self.order])

    @property
    def inverse_order(self) -> tuple[int, ...]:
        return tuple([self.order.index(digit) for digit in range(len(self.order))])


class _Digit(NamedTuple):
    """This is a part of an axis that moves evenly through a dense array."""

    length: int
    stride: int


_Axis: TypeAlias = list[_Digit]  # The outermost digit comes first, and none has length 1.


def panels_for(source: Node, views: Sequence[Node], panel_width: PanelWidth) -> tuple[Panels, int] | None:
    """Return the layout that makes an operand a run of whole panels, and the number of the first, or else None.

    The operand is what `views` make, one after another, of the dense array `source`.
    """
    shape = [source, *views][-1].shape
    depth, columns = shape[-2:]
    if depth * columns < SMALLEST_IN_PANELS or 0 in shape or (found := _axes_after(source.shape, views)) is None:
        return None
    offset, (*batch, depth_axis, column_axis) = found
    width = panel_width(columns, source.dtype)
    if width is None or (split := _reshaped([column_axis], (columns // width, width))) is None:
        return None
    inner = [*_merged(depth_axis), *_merged(split[1])]
    if (digits := _completed(inner, math.prod(source.shape))) is None:
        return None
    outer = [digit for digit in digits if digit not in inner]

    # Each of the operand's panels must start where a stored one does, and they must follow each other.
    starts = np.array([offset])
    for digit in itertools.chain(*batch, split[0]):
        starts = np.add.outer(starts, np.arange(digit.length) * digit.stride).reshape(-1)
    numbers = np.zeros_like(starts)
    for digit in outer:
        numbers = numbers * digit.length + starts // digit.stride % digit.length
    if any((starts // digit.stride % digit.length).any() for digit in inner) or (np.diff(numbers) != 1).any():
        return None
    order = tuple([digits.index(digit) for digit in (*outer, *inner)])
    count = math.prod([digit.length for digit in outer])
    return Panels(tuple([digit.length for digit in digits]), order, (count, depth, width)), int(numbers[0])


def operand_in(stored: Node, first: int, shape: Shape) -> Node:
    """Return the operand of this shape whose panels lie in `stored`, from number `first` on."""
    total, depth, width = stored.shape
    *batch, _, columns = shape
    count, rank = math.prod(batch) * columns // width, len(batch)
    run = stored if count == total else make(ir.Slice(((first, 1, count), None, None)), stored)
    by_batch = make(ir.Reshape((*batch, columns // width, depth, width)), run) if batch else run
    return make(ir.Reshape(shape), make(ir.Rearrange((*range(rank), rank + 1, rank, rank + 2)), by_batch))


def array_in(stored: Node, panels: Panels, shape: Shape) -> Node:
    """Return the whole array of this shape that lies in `stored`, as a view."""
    in_order = make(ir.Rearrange(panels.inverse_order), make(ir.Reshape(panels.reordered_digits), stored))
    return make(ir.Reshape(shape), in_order)


def _axes_after(source: Shape, views: Sequence[Node]) -> tuple[int, list[_Axis]] | None:
    """Return where the last view starts in the array and how its axes move, or None if digits cannot say that."""
    offset, axes = 0, [_axis(*pair) for pair in zip(source, dense_strides(source), strict=True)]
    for view in views:
        viewed = None
        match view.operation:
            case ir.Rearrange(order):
                viewed = [[] if axis is None else axes[axis] for axis in order]
            case ir.Reshape(shape):
                viewed = _reshaped(axes, shape)
            case ir.Slice(parts):
                offset, viewed = _sliced(offset, axes, parts)
        if viewed is None:
            return None
        axes = viewed
    return offset, axes


def _axis(length: int, stride: int) -> _Axis:
    return [] if length == 1 else [_Digit(length, stride)]


def _merged(digits: Sequence[_Digit]) -> _Axis:
    """Join the neighbours that move as one digit would."""
    merged: _Axis = []
    for digit in digits:
        if merged and merged[-1].stride == digit.length * digit.stride:
            digit = _Digit(merged.pop().length * digit.length, digit.stride)
        merged.append(digit)
    return merged


def _reshaped(axes: Sequence[_Axis], shape: Shape) -> list[_Axis] | None:
    """Share the digits out among axes of these lengths. Return None if one would be cut unevenly."""
    remaining = _merged([*itertools.chain(*axes)])
    result = []
    for length in reversed(shape):
        axis: _Axis = []
        while length > 1:
            digit = remaining.pop()
            taken = min(length, digit.length)
            if max(length, digit.length) % taken:
                return None
            remaining += _axis(digit.length // taken, digit.stride * taken)
            axis.insert(0, _Digit(taken, digit.stride))
            length //= taken
        result.append(axis)
    return result[::-1]


def _sliced(
    offset: int, axes: Sequence[_Axis], parts: Sequence[tuple[int, int, int] | int | None]
) -> tuple[int, list[_Axis] | None]:
    """Apply a slice. The axes are None if it has a step, or cuts an axis that has several digits."""
    result = []
    for axis, part in zip(axes, parts, strict=True):
        if part is None:
            result.append(axis)
            continue
        start, step, count = part if isinstance(part, tuple) else (part, 1, 1)
        digits = _merged(axis)
        if step != 1 or len(digits) > 1:
            return offset, None
        stride = digits[0].stride if digits else 0
        offset += start * stride
        if isinstance(part, tuple):
            result.append(_axis(count, stride))
    return offset, result


def _completed(inner: Sequence[_Digit], size: int) -> list[_Digit] | None:
    """Return these digits with those that fill the gaps in a flat index, outermost first, or None if none would."""
    digits: list[_Digit] = []
    covered = 1
    for digit in [*sorted(inner, key=lambda digit: digit.stride), _Digit(1, size)]:
        if digit.stride % covered:
            return None
        digits += [*_axis(digit.stride // covered, covered), *_axis(*digit)]
        covered = digit.stride * digit.length
    return digits[::-1]
