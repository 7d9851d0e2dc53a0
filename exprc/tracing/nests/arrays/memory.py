"""Allocates a nest's arrays, loops over their elements, and stores formulas into them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from exprc.ir.graph.dtypes import INT64
from exprc.ir.serial.builder import FALSE, ONE, ZERO, literal
from exprc.ir.serial.kernel import POINTER, Count, If, Literal, Load, Operand, Reserve, Spend, Store
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import cast
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    DTYPES,
    Array,
    Arraylike,
    Formula,
    Number,
    Tuple,
    Unsupported,
    Value,
)

Index = tuple[Operand, ...]

MAX_UNROLLED = 16  # Up to this many elements along the last axes get their own statements, and no loop.
GUESSED_LENGTH = 16  # This is the estimate of a length that comes from data.


def estimated_size(nest: Nest, shape: Sequence[Operand]) -> int:
    return math.prod([max(int(nest.code.estimate(length, GUESSED_LENGTH)), 0) for length in shape])


def size_of(nest: Nest, shape: Sequence[Operand]) -> Operand:
    return functools.reduce(functools.partial(nest.code, "exact_multiply"), shape, ONE)


def dense_strides(nest: Nest, kind: type, shape: Index) -> Index:
    item_size = literal(np.dtype(kind).itemsize)
    return tuple([size_of(nest, (item_size, *shape[:axis:-1])) for axis in range(len(shape))])


def address(nest: Nest, array: Array, index: Index) -> Operand:
    pointer, code = array.pointer, nest.code
    for position, stride in zip(index, array.strides, strict=True):
        pointer = code.compute("advance", POINTER, pointer, code("exact_multiply", position, stride))
    return pointer


def _part_addresses(nest: Nest, array: Array, index: Index) -> list[Operand]:
    first, offsets = address(nest, array, index), range(2 if array.kind in COMPLEX_KINDS else 1)
    return [nest.code.compute("advance", POINTER, first, literal(part * DTYPES[array.kind].size)) for part in offsets]


def load(nest: Nest, array: Array, index: Index) -> Number:
    nest.origins_read += array.origins
    parts = []
    for pointer in _part_addresses(nest, array, index):
        parts.append(target := nest.code.temporary(DTYPES[array.kind]))
        nest.code.emit(Load(target, pointer, array.origins))
    return Number(array.kind, tuple(parts))


def store(nest: Nest, array: Array, index: Index, number: Number) -> None:
    nest.origins_written += array.origins
    for pointer, part in zip(_part_addresses(nest, array, index), cast(nest, number, array.kind).parts, strict=True):
        nest.code.emit(Store(pointer, part, array.origins))


def allocate(nest: Nest, kind: type, shape: Index) -> Array:
    """Return a new array in C order, whose lengths must not be negative. Its elements may be anything."""
    size: Operand = literal(np.dtype(kind).itemsize)
    for length in reversed(shape):
        size = nest.checked("multiply", size, length)
    origins, slot = nest.new_memory()
    nest.code.emit(Reserve(pointer := nest.code.temporary(POINTER), slot, size, nest.exit()))
    return Array(kind, pointer, shape, dense_strides(nest, kind, shape), slot, ZERO, origins, is_ordered=True)


def _unrolled_axes(shape: Index) -> int:
    """Return how many of the last axes get no loop."""
    count, size = 0, 1
    for length in reversed(shape):
        if not isinstance(length, Literal) or (size := size * int(length.value)) > MAX_UNROLLED:
            break
        count += 1
    return count


def _all_indices(shape: Index) -> list[Index]:
    ranges = [range(int(length.value)) for length in shape if isinstance(length, Literal)]
    return [tuple(map(literal, index)) for index in itertools.product(*ranges)]


def for_each(nest: Nest, shape: Index, visit: Callable[[Index], None], is_parallel: bool = False) -> None:
    """Write loops that visit every index of the shape, in C order."""
    code, looped = nest.code, len(shape) - _unrolled_axes(shape)

    def loop(outer: Index) -> None:
        if len(outer) == looped:
            for inner in _all_indices(shape[looped:]):
                visit((*outer, *inner))
            return
        counter = code.temporary(INT64)
        with code.body() as body:
            loop((*outer, counter))
        is_innermost = len(outer) + 1 == looped
        code.emit(Count(counter, ZERO, shape[len(outer)], tuple(body), is_parallel and is_innermost))

    with nest.setting(is_elementwise=nest.is_elementwise or looped > 0):
        loop(())
    if looped:
        spend_on(nest, shape)


def spend_on(nest: Nest, shape: Index) -> None:
    """Count the work of one pass over an array. Vectors do about eight elements in the time of one statement."""
    nest.code.emit(Spend(nest.code("right_shift", size_of(nest, shape), 3)))


def formula_of(nest: Nest, array: Arraylike) -> Formula:
    if isinstance(array, Formula):
        return array
    nest.origins_read += array.origins
    return Formula(array.kind, array.shape, functools.partial(load, nest, array), (array,), (), array.is_ordered)


def materialised(nest: Nest, value: Arraylike) -> Array:
    """Return an array as it is, and compute a formula into a new one."""
    if isinstance(value, Array):
        return value
    array = allocate(nest, value.kind, value.shape)
    store_all(nest, array, value)
    return array


def settled(nest: Nest, value: Value) -> Value:
    """Return the value with its formulas computed, so that it can outlast the present statement."""
    if isinstance(value, Tuple):
        return Tuple(tuple([settled(nest, item) for item in value.items]), value.kind)
    if not isinstance(value, Formula):
        return value
    if len(value.shape) > 1 and not value.is_ordered:
        raise Unsupported("it makes an array that NumPy may not lay out in C order")
    return materialised(nest, value)


def store_all(nest: Nest, target: Array, source: Formula) -> None:
    for_each(nest, target.shape, lambda index: store(nest, target, index, source.element(index)), is_parallel=True)


def assign(nest: Nest, target: Array, source: Formula) -> None:
    """Store a formula of the target's shape as NumPy does, as if all of it had been computed first."""
    code = nest.code
    if _unrolled_axes(target.shape) == len(target.shape):
        for index, number in [(index, source.element(index)) for index in _all_indices(target.shape)]:
            store(nest, target, index, number)
        return
    is_spoiled: Operand = FALSE
    for array in dict.fromkeys((*source.aligned, *source.scattered)):
        if not set(array.origins).isdisjoint(target.origins):
            is_harmless = _are_alike(nest, array, target) if array not in source.scattered else FALSE
            is_spoiled = code(
                "bitwise_or", is_spoiled, code.all(code("invert", is_harmless), _meet(nest, array, target))
            )
    if is_spoiled == FALSE:
        store_all(nest, target, source)
        return
    spare = allocate(nest, target.kind, (code("where", is_spoiled, target.shape[0], 0), *target.shape[1:]))
    spare = replace(spare, shape=target.shape)
    pointer, *strides = (
        code("where", is_spoiled, *pair)
        for pair in zip((spare.pointer, *spare.strides), (target.pointer, *target.strides), strict=True)
    )
    origins = tuple(sorted({*spare.origins, *target.origins}))
    store_all(nest, replace(target, pointer=pointer, strides=tuple(strides), origins=origins), source)
    with code.body() as copying:
        store_all(nest, target, formula_of(nest, spare))
    code.emit(If(is_spoiled, tuple(copying)))


def _are_alike(nest: Nest, first: Array, second: Array) -> Operand:
    """Return whether two arrays of one shape have each element in the same place."""
    if np.dtype(first.kind).itemsize != np.dtype(second.kind).itemsize:
        return FALSE
    starts = [nest.code.compute("address", INT64, array.pointer) for array in (first, second)]
    pairs = [starts, *zip(first.strides, second.strides, strict=True)]
    return nest.code.all(*[nest.code("equal", *pair) for pair in pairs])


def _meet(nest: Nest, first: Array, second: Array) -> Operand:
    """Return whether two arrays span a common address."""
    code, spans = nest.code, []
    for array in (first, second):
        low = code.compute("address", INT64, array.pointer)
        high = code("add", low, np.dtype(array.kind).itemsize)
        for length, stride in zip(array.shape, array.strides, strict=True):
            reach = code("multiply", code("subtract", length, 1), stride)
            low, high = code("add", low, code("minimum", reach, 0)), code("add", high, code("maximum", reach, 0))
        spans.append((low, high))
    return code.all(code("less", spans[0][0], spans[1][1]), code("less", spans[1][0], spans[0][1]))
