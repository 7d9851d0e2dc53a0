"""Has the rules for those of NumPy's functions, methods and attributes that a serial kernel does itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from exprc.ir.serial.builder import ONE, literal
from exprc.ir.serial.kernel import POINTER
from exprc.tracing.nests.arrays import formulas, indexing, joining, memory, reductions, stand_ins
from exprc.tracing.nests.arrays.memory import Index
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_index, as_number, cast, convert, kind_of
from exprc.tracing.nests.scalars.operators import as_operand
from exprc.tracing.nests.scalars.ranges import range_of
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    DTYPES,
    NONE,
    PYTHON_KINDS,
    Array,
    Arraylike,
    Formula,
    Known,
    Number,
    Slice,
    Tuple,
    Unsupported,
    Value,
    described,
    from_constant,
    integer,
)

Rule = Callable[..., Value | None]

_FIRST_AXIS = from_constant(0)


def _as_array(value: Value) -> Arraylike:
    if not isinstance(value, Array | Formula):
        raise Unsupported(f"it needs an array, and has {described(value)}")
    return value


def _kind(dtype: Value, default: type) -> type:
    if not isinstance(dtype, Known):
        raise Unsupported("it uses a dtype that is not fixed")
    return kind_of(default if dtype == NONE else dtype.value)


def _shape(nest: Nest, shape: Value) -> Index:
    lengths = tuple([as_index(nest, x) for x in (shape.items if isinstance(shape, Tuple) else [shape])])
    if not lengths:
        raise Unsupported("it makes an array without axes")
    return lengths


# Making arrays


def _filled(nest: Nest, shape: Index, number: Value, kind: type, is_ordered: bool = True) -> Formula:
    nest.check(nest.code.all(*[nest.code("greater_equal", length, 0) for length in shape]))
    if nest.loop_depth:
        formulas.count_operation(nest, shape)
    element = convert(nest, as_number(number), kind)
    return Formula(kind, shape, lambda _: element, is_ordered=is_ordered)


def _full(nest: Nest, shape: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    return _filled(nest, _shape(nest, shape), fill_value, _kind(dtype, as_number(fill_value).kind))


def _full_like(nest: Nest, a: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    model = _as_array(a)
    return _filled(nest, model.shape, fill_value, _kind(dtype, model.kind), model.is_ordered)


def _filling(number: int) -> Rule:
    return lambda nest, shape, dtype=NONE: _filled(
        nest, _shape(nest, shape), from_constant(number), _kind(dtype, float)
    )


def _filling_like(number: int) -> Rule:
    return lambda nest, a, /, dtype=NONE: _full_like(nest, a, from_constant(number), dtype)


def _eye(nest: Nest, length: Value, /) -> Value:
    zeros = _filled(nest, (as_index(nest, length),) * 2, from_constant(0), np.float64)
    return replace(zeros, element=lambda index: cast(nest, Number(bool, (nest.code("equal", *index),)), np.float64))


def _arange(nest: Nest, *bounds: Value, dtype: Value = NONE) -> Value:
    if any(as_number(bound).kind not in (int, np.int64) for bound in bounds) or _kind(dtype, int) is not np.int64:
        raise Unsupported("it counts in another type than int64")
    code, steps = nest.code, range_of(nest, *bounds)
    return Formula(
        np.int64,
        (steps.count,),
        lambda i: Number(np.int64, (code("add", steps.start, code("multiply", i[0], steps.step)),)),
    )


def _converted(nest: Nest, source: Arraylike, kind: type) -> Formula:
    if source.kind in COMPLEX_KINDS and kind not in COMPLEX_KINDS:
        raise Unsupported("it converts complex numbers to real ones")
    if nest.loop_depth:
        formulas.count_operation(nest, source.shape)
    formula = memory.formula_of(nest, source)
    return replace(formula, kind=kind, element=lambda index: cast(nest, formula.element(index), kind))


def _array(nest: Nest, source: Value, /, dtype: Value = NONE) -> Value:
    if not isinstance(source, Tuple):
        return _converted(nest, _as_array(source), _kind(dtype, _as_array(source).kind))
    shape, rows = _nesting(source)
    terms = [*map(formulas.as_term, rows)]
    inner = [() if isinstance(term, Number) else term.shape for term in terms]
    if not terms or len(set(map(len, inner))) > 1:
        raise Unsupported("it makes an array of rows that differ")
    row_shape = tuple(
        [functools.reduce(functools.partial(formulas.common_length, nest), x) for x in zip(*inner, strict=True)]
    )
    kind = _kind(dtype, np.result_type(*[np.dtype(term.kind) for term in terms]).type)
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


def _asarray(nest: Nest, a: Value, dtype: Value = NONE) -> Value:
    is_as_it_is = isinstance(a, Array | Formula) and np.dtype(_kind(dtype, a.kind)) == np.dtype(a.kind)
    return a if is_as_it_is else _array(nest, a, dtype)


def _copy(nest: Nest, a: Value, /) -> Value:
    return replace(_converted(nest, _as_array(a), _as_array(a).kind), is_ordered=True)


def _parts(nest: Nest, arrays: Value) -> list[Value]:
    if not isinstance(arrays, Tuple):
        raise Unsupported("it joins arrays that are not written out")
    return [_array(nest, each) if isinstance(each, Tuple) else each for each in arrays.items]


def _concatenate(nest: Nest, arrays: Value, /, axis: Value = _FIRST_AXIS) -> Value:
    return joining.concatenate(nest, _parts(nest, arrays), axis)


def _join_vectors(nest: Nest, arrays: Value, /) -> Value:
    """Join vectors and single numbers, for which `np.hstack` and `np.append` do the same."""
    parts = [_array(nest, Tuple((x,))) if isinstance(x, Number) else _as_array(x) for x in _parts(nest, arrays)]
    if any(len(_as_array(part).shape) != 1 for part in parts):
        raise Unsupported("it joins something other than vectors")
    return joining.concatenate(nest, parts, _FIRST_AXIS)


def _stack_vectors(nest: Nest, arrays: Value, /) -> Value:
    parts = _parts(nest, arrays)
    if any(len(_as_array(part).shape) != 1 for part in parts):
        raise Unsupported("it stacks something other than vectors")
    return _array(nest, Tuple(tuple(parts)))


# Views


def _reshape(nest: Nest, a: Value, /, *shape: Value) -> Value:
    code, array = nest.code, _as_array(memory.settled(nest, a))
    lengths = _shape(nest, shape[0] if len(shape) == 1 else Tuple(shape))
    if not isinstance(array, Array) or not array.is_ordered:
        raise Unsupported("it reshapes an array that is not in C order")
    dense = memory.dense_strides(nest, array.kind, array.shape)
    for length, stride, wanted in zip(array.shape, array.strides, dense, strict=True):
        nest.check(code("bitwise_or", code("equal", length, 1), code("equal", stride, wanted)))
    size, given = memory.size_of(nest, array.shape), [length for length in lengths if length != literal(-1)]
    if len(given) < len(lengths) - 1:
        raise Unsupported("it leaves two lengths open")
    nest.check(code.all(*[code("greater", length, 0) for length in given]))
    known_size = functools.reduce(functools.partial(nest.checked, "multiply"), given, ONE)
    lengths = tuple([code("quotient", size, known_size) if length == literal(-1) else length for length in lengths])
    nest.check(code("equal", memory.size_of(nest, lengths), size))
    return replace(array, shape=lengths, strides=memory.dense_strides(nest, array.kind, lengths), is_view=ONE)


def _transposed(nest: Nest, a: Value, /) -> Value:
    array = _as_array(memory.settled(nest, a))
    assert isinstance(array, Array)
    return replace(
        array, shape=array.shape[::-1], strides=array.strides[::-1], is_view=ONE, is_ordered=len(array.shape) < 2
    )


def _part(number: int) -> Rule:
    def rule(nest: Nest, value: Value, /) -> Value:
        term = formulas.as_term(memory.settled(nest, value))
        kind = float if term.kind is complex else DTYPES[term.kind].numpy.type
        if term.kind not in COMPLEX_KINDS:
            if number or term.kind is bool:
                raise Unsupported("it takes a part of a number that is not complex")
            return term
        if isinstance(term, Number):
            return Number(kind, (term.parts[number],))
        assert isinstance(term, Array)
        pointer = nest.code.compute("advance", POINTER, term.pointer, literal(number * DTYPES[kind].size))
        return replace(term, kind=kind, pointer=pointer, is_view=ONE)

    return rule


# Computing


def _where(nest: Nest, condition: Value, /, *choices: Value) -> Value:
    if not choices:
        return stand_ins.nonzero(nest, condition)
    if len(choices) != 2:
        raise Unsupported("it calls np.where with one choice")
    test, first, second = map(formulas.as_term, (condition, *choices))
    if all(isinstance(term, Number) for term in (test, first, second)):
        raise Unsupported("it makes an array without axes")
    kind = kind_of(np.result_type(*[t.kind(1) if t.kind in PYTHON_KINDS else t.kind for t in (first, second)]))
    arms = [as_operand(nest, term, kind) if isinstance(term, Number) else term for term in (first, second)]
    return formulas.combine(nest, [test, *arms], kind, functools.partial(indexing.select, nest, kind))


def _clip(nest: Nest, a: Value, a_min: Value, a_max: Value) -> Value:
    if isinstance(a, Number):  # NumPy makes an array of it first, so it is never a weak operand.
        a = cast(nest, a, kind_of(a.kind))
    if DTYPES[formulas.as_term(a).kind].kind == "b" or NONE in (a_min, a_max):
        raise Unsupported("it clips bools, or on one side")
    return formulas.apply_ufunc(nest, np.minimum, [a_max, formulas.apply_ufunc(nest, np.maximum, [a_min, a])])


def _outer(nest: Nest, a: Value, b: Value, /) -> Value:
    if len(_as_array(a).shape) != 1 or len(_as_array(b).shape) != 1:
        raise Unsupported("it takes the outer product of matrices")
    column = indexing.get_item(nest, _as_array(a), Tuple((indexing.WHOLE, NONE)))
    return formulas.apply_ufunc(nest, np.multiply, [column, b])


def _diff(nest: Nest, a: Value, /) -> Value:
    array = memory.materialised(nest, _as_array(a))
    ends = Slice(from_constant(1), NONE, NONE), Slice(NONE, from_constant(-1), NONE)
    return formulas.apply_ufunc(
        nest, np.subtract, [indexing.get_item(nest, array, Tuple((Known(...), x))) for x in ends]
    )


def _fill(nest: Nest, a: Value, value: Value, /) -> None:
    indexing.set_item(nest, memory.materialised(nest, _as_array(a)), indexing.WHOLE, as_number(value))


def _astype(nest: Nest, a: Arraylike, /, dtype: Value) -> Value:
    return _converted(nest, a, _kind(dtype, float))


_REDUCTIONS: dict[str, Rule] = {name: functools.partial(reductions.reduce, name) for name in reductions.NAMES}
_REDUCTIONS["var"] = reductions.variance
_REDUCTIONS["std"] = lambda nest, a, axis=NONE: formulas.apply_ufunc(
    nest, np.sqrt, [reductions.variance(nest, a, axis)]
)

ATTRIBUTES: dict[str, Rule] = {
    "shape": lambda nest, a, /: Tuple(tuple(map(integer, _as_array(a).shape))),
    "size": lambda nest, a, /: integer(memory.size_of(nest, _as_array(a).shape)),
    "ndim": lambda nest, a, /: from_constant(len(_as_array(a).shape)),
    "dtype": lambda nest, a, /: Known(np.dtype(a.kind)),
    "T": _transposed,
    "real": _part(0),
    "imag": _part(1),
}
METHODS: dict[str, Rule] = {
    "copy": _copy,
    "astype": _astype,
    "reshape": _reshape,
    "ravel": lambda nest, a, /: _reshape(nest, a, from_constant(-1)),
    "transpose": _transposed,
    "dot": reductions.product,
    "clip": _clip,
    "fill": _fill,
    "conj": lambda nest, a, /: formulas.apply_ufunc(nest, np.conjugate, [a]) if a.kind in COMPLEX_KINDS else a,
}
METHODS |= _REDUCTIONS | stand_ins.METHODS
RULES: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in _REDUCTIONS.items()},
    **stand_ins.RULES,
    np.concatenate: _concatenate,
    np.hstack: _join_vectors,
    np.append: lambda nest, arr, values: _join_vectors(nest, Tuple((arr, values))),
    np.stack: _stack_vectors,
    np.vstack: _stack_vectors,
    np.roll: joining.roll,
    np.eye: _eye,
    np.identity: _eye,
    np.amax: _REDUCTIONS["max"],
    np.amin: _REDUCTIONS["min"],
    np.linalg.norm: reductions.norm,
    np.zeros: _filling(0),
    np.empty: _filling(0),
    np.ones: _filling(1),
    np.full: _full,
    np.full_like: _full_like,
    np.zeros_like: _filling_like(0),
    np.empty_like: _filling_like(0),
    np.ones_like: _filling_like(1),
    np.arange: _arange,
    np.array: _array,
    np.asarray: _asarray,
    np.copy: lambda nest, a: _array(nest, a),
    np.reshape: lambda nest, a, shape, /: _reshape(nest, a, shape),
    np.ravel: METHODS["ravel"],
    np.transpose: _transposed,
    np.real: _part(0),
    np.imag: _part(1),
    np.shape: ATTRIBUTES["shape"],
    np.size: ATTRIBUTES["size"],
    np.ndim: ATTRIBUTES["ndim"],
    np.where: _where,
    np.clip: _clip,
    np.outer: _outer,
    np.diff: _diff,
    np.dot: reductions.product,
    np.matmul: reductions.product,
}
