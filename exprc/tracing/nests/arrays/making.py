"""Has the rules for NumPy's functions that make a new array: filled, counted, converted or joined."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from exprc.ir.graph.dtypes import FLOAT64
from exprc.ir.serial.builder import literal
from exprc.tracing.nests.arrays import formulas, indexing, joining, memory
from exprc.tracing.nests.arrays.memory import Index
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_index, as_number, cast, convert, kind_of
from exprc.tracing.nests.scalars.ranges import range_of
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    NONE,
    Array,
    Arraylike,
    Formula,
    Known,
    Number,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    described,
    from_constant,
)

Rule = Callable[..., Value | None]

_FIRST_AXIS, _TRUE, _CARTESIAN = from_constant(0), from_constant(True), Known("xy")


def as_array(value: Value) -> Arraylike:
    if not isinstance(value, Array | Formula):
        raise Unsupported(f"it needs an array, and has {described(value)}")
    return value


def kind_for(dtype: Value, default: type) -> type:
    if not isinstance(dtype, Known):
        raise Unsupported("it uses a dtype that is not fixed")
    return kind_of(default if dtype == NONE else dtype.value)


def shape_for(nest: Nest, shape: Value) -> Index:
    lengths = tuple([as_index(nest, x) for x in (shape.items if isinstance(shape, Tuple) else [shape])])
    if not lengths:
        raise Unsupported("it makes an array without axes")
    return lengths


def _filled(nest: Nest, shape: Index, number: Value, kind: type, is_ordered: bool = True) -> Formula:
    nest.check(nest.code.all(*[nest.code("greater_equal", length, 0) for length in shape]))
    if nest.loop_depth:
        formulas.count_operation(nest, shape)
    element = convert(nest, as_number(number), kind)
    return Formula(kind, shape, lambda _: element, is_ordered=is_ordered)


def full(nest: Nest, shape: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    return _filled(nest, shape_for(nest, shape), fill_value, kind_for(dtype, as_number(fill_value).kind))


def full_like(nest: Nest, a: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    model = as_array(a)
    return _filled(nest, model.shape, fill_value, kind_for(dtype, model.kind), model.is_ordered)


def filling(number: int) -> Rule:
    return lambda nest, shape, dtype=NONE: _filled(
        nest, shape_for(nest, shape), from_constant(number), kind_for(dtype, float)
    )


def filling_like(number: int) -> Rule:
    return lambda nest, a, /, dtype=NONE: full_like(nest, a, from_constant(number), dtype)


def eye(nest: Nest, length: Value, /) -> Value:
    zeros = _filled(nest, (as_index(nest, length),) * 2, from_constant(0), np.float64)
    return replace(zeros, element=lambda index: cast(nest, Number(bool, (nest.code("equal", *index),)), np.float64))


def arange(nest: Nest, *bounds: Value, dtype: Value = NONE) -> Value:
    if any(as_number(bound).kind not in (int, np.int64) for bound in bounds) or kind_for(dtype, int) is not np.int64:
        raise Unsupported("it counts in another type than int64")
    code, steps = nest.code, range_of(nest, *bounds)
    return Formula(
        np.int64,
        (steps.count,),
        lambda i: Number(np.int64, (code("add", steps.start, code("multiply", i[0], steps.step)),)),
    )


def linspace(nest: Nest, start: Value, stop: Value, num: Value, endpoint: Value = _TRUE) -> Value:
    has_end, code, count = constant_of(endpoint), nest.code, as_index(nest, num)
    if type(has_end) is not bool or any(as_number(x).kind not in (int, float, np.float64) for x in (start, stop)):
        raise Unsupported("it spaces numbers that are not float64")
    first, last = (code.convert(as_number(x).operand, FLOAT64) for x in (start, stop))
    gaps = code("subtract", count, int(has_end))
    step = code("divide", code("subtract", last, first), code.convert(gaps, FLOAT64))
    nest.check(code.all(code("greater", gaps, 0), code("not_equal", step, 0)))  # NumPy has other formulas for those.

    def element(index: Index) -> Number:
        spaced = code("add", code("multiply", code.convert(index[0], FLOAT64), step), first)
        return Number(np.float64, (code("where", code("equal", index[0], gaps), last, spaced),))

    formulas.count_operation(nest, (count,))
    return Formula(np.float64, (count,), element)


def meshgrid(nest: Nest, *vectors: Value, indexing: Value = _CARTESIAN) -> Value:
    sources = [memory.materialised(nest, as_array(vector)) for vector in vectors]
    if any(len(source.shape) != 1 for source in sources) or indexing not in (_CARTESIAN, Known("ij")):
        raise Unsupported("it makes a grid of something other than vectors")
    axes = list(range(len(sources)))
    if indexing == _CARTESIAN:
        axes[:2] = reversed(axes[:2])
    shape = tuple([sources[axis].shape[0] for axis in axes])

    def grid(source: Array, axis: int) -> Value:
        strides = [source.strides[0] if each == axis else literal(0) for each in range(len(shape))]
        formulas.count_operation(nest, shape)
        return memory.settled(nest, memory.formula_of(nest, replace(source, shape=shape, strides=tuple(strides))))

    return Tuple(tuple(map(grid, sources, axes)))


def converted(nest: Nest, source: Arraylike, kind: type) -> Formula:
    if source.kind in COMPLEX_KINDS and kind not in COMPLEX_KINDS:
        raise Unsupported("it converts complex numbers to real ones")
    if nest.loop_depth:
        formulas.count_operation(nest, source.shape)
    formula = memory.formula_of(nest, source)
    return replace(formula, kind=kind, element=lambda index: cast(nest, formula.element(index), kind))


def array_of(nest: Nest, source: Value, /, dtype: Value = NONE) -> Value:
    if not isinstance(source, Tuple):
        return converted(nest, as_array(source), kind_for(dtype, as_array(source).kind))
    shape, rows = _nesting(source)
    terms = [*map(formulas.as_term, rows)]
    inner = [() if isinstance(term, Number) else term.shape for term in terms]
    if not terms or len(set(map(len, inner))) > 1:
        raise Unsupported("it makes an array of rows that differ")
    row_shape = tuple(
        [functools.reduce(functools.partial(formulas.common_length, nest), x) for x in zip(*inner, strict=True)]
    )
    kind = kind_for(dtype, np.result_type(*[np.dtype(term.kind) for term in terms]).type)
    array = memory.allocate(nest, kind, (*map(literal, shape), *row_shape))
    for index, term in zip(np.ndindex(shape), terms, strict=True):
        indexing.set_item(nest, array, from_constant(tuple(map(int, index))), term)
    return array


def _nesting(value: Value) -> tuple[tuple[int, ...], list[Value]]:
    """Return the shape of nested tuples and lists, and what they hold."""
    if not isinstance(value, Tuple):
        return (), [value]
    inner = [*map(_nesting, value.items)]
    if len({shape for shape, _ in inner}) != 1:
        raise Unsupported("it makes an array of no rows, or of rows that differ")
    return (len(inner), *inner[0][0]), [leaf for _, leaves in inner for leaf in leaves]


def asarray(nest: Nest, a: Value, dtype: Value = NONE) -> Value:
    is_as_it_is = isinstance(a, Array | Formula) and np.dtype(kind_for(dtype, a.kind)) == np.dtype(a.kind)
    return a if is_as_it_is else array_of(nest, a, dtype)


def copy(nest: Nest, a: Value, /) -> Value:
    return replace(converted(nest, as_array(a), as_array(a).kind), is_ordered=True)


def _parts(nest: Nest, arrays: Value) -> list[Value]:
    if not isinstance(arrays, Tuple):
        raise Unsupported("it joins arrays that are not written out")
    return [array_of(nest, each) if isinstance(each, Tuple) else each for each in arrays.items]


def concatenate(nest: Nest, arrays: Value, /, axis: Value = _FIRST_AXIS) -> Value:
    return joining.concatenate(nest, _parts(nest, arrays), axis)


def join_vectors(nest: Nest, arrays: Value, /) -> Value:
    """Join vectors and single numbers, for which `np.hstack` and `np.append` do the same."""
    parts = [array_of(nest, Tuple((x,))) if isinstance(x, Number) else as_array(x) for x in _parts(nest, arrays)]
    if any(len(as_array(part).shape) != 1 for part in parts):
        raise Unsupported("it joins something other than vectors")
    return joining.concatenate(nest, parts, _FIRST_AXIS)


def stack_vectors(nest: Nest, arrays: Value, /) -> Value:
    parts = _parts(nest, arrays)
    if any(len(as_array(part).shape) != 1 for part in parts):
        raise Unsupported("it stacks something other than vectors")
    return array_of(nest, Tuple(tuple(parts)))
