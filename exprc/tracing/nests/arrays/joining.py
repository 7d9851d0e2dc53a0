"""Compiles the functions that copy arrays into parts of a new one: `np.concatenate`, its kin, and `np.roll`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from exprc.ir.serial.builder import ZERO
from exprc.ir.serial.kernel import Operand
from exprc.tracing.nests.arrays import formulas, indexing, memory
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars import ufuncs
from exprc.tracing.nests.scalars.conversions import as_index, kind_of
from exprc.tracing.nests.values import (
    NONE,
    Array,
    Arraylike,
    Formula,
    Slice,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    integer,
)


def _in_c_order(value: Value) -> Arraylike:
    if not (isinstance(value, Array | Formula) and (value.is_ordered or len(value.shape) == 1)):
        raise Unsupported("it needs an array in C order")
    return value


def _axis_of(axis: Value, rank: int) -> int:
    given = constant_of(axis)
    if type(given) is not int or not -rank <= given < rank:
        raise Unsupported("it needs an axis that is fixed")
    return given % rank


def _part(axis: int, start: Operand, stop: Operand) -> Tuple:
    return Tuple((*[indexing.WHOLE] * axis, Slice(integer(start), integer(stop), NONE)))


def _copy_into(nest: Nest, whole: Array, part: Tuple, source: Value) -> None:
    """The user has written one operation and no slice, and so the tally stays as it is."""
    tally, has_varying_slice = nest.tally, nest.tally.has_varying_slice
    target, formula = indexing.get_item(nest, whole, part), memory.formula_of(nest, _in_c_order(source))
    assert isinstance(target, Array)
    with nest.without_effects():
        memory.store_all(nest, target, formula)
    tally.has_varying_slice = has_varying_slice


def concatenate(nest: Nest, parts: Sequence[Value], along: Value) -> Array:
    arrays = [*map(_in_c_order, parts)]
    if len({len(array.shape) for array in arrays}) != 1:
        raise Unsupported("it joins no arrays, or arrays of different ranks")
    axis, ends = _axis_of(along, len(arrays[0].shape)), [ZERO]
    for array in arrays:
        ends.append(nest.checked("add", ends[-1], array.shape[axis]))
    shape = tuple(
        ends[-1] if number == axis else functools.reduce(functools.partial(formulas.common_length, nest), lengths)
        for number, lengths in enumerate(zip(*[array.shape for array in arrays], strict=True))
    )
    formulas.count_operation(nest, shape)
    whole = memory.allocate(nest, kind_of(np.result_type(*[array.kind for array in arrays])), shape)
    for array, start, stop in zip(arrays, ends, ends[1:], strict=False):
        _copy_into(nest, whole, _part(axis, start, stop), array)
    return whole


def roll(nest: Nest, a: Value, shift: Value, axis: Value = NONE) -> Array:
    code, source = nest.code, memory.materialised(nest, _in_c_order(a))
    along = 0 if axis == NONE and len(source.shape) == 1 else _axis_of(axis, len(source.shape))
    length, has_varying_slice = source.shape[along], nest.tally.has_varying_slice
    moved = ufuncs.on_reals(nest, "remainder", as_index(nest, shift), code("maximum", length, 1))
    kept = code("subtract", length, moved)
    front, back = (indexing.get_item(nest, source, _part(along, *ends)) for ends in ((ZERO, kept), (kept, length)))
    nest.tally.has_varying_slice = has_varying_slice
    formulas.count_operation(nest, source.shape)
    whole = memory.allocate(nest, source.kind, source.shape)
    _copy_into(nest, whole, _part(along, ZERO, moved), back)
    _copy_into(nest, whole, _part(along, moved, length), front)
    return whole
