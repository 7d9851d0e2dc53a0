"""Has the rules for those of NumPy's functions, methods and attributes that a serial kernel does itself."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from exprc.ir.serial.builder import ONE, literal
from exprc.ir.serial.kernel import POINTER
from exprc.tracing.nests.arrays import formulas, indexing, joining, making, memory, reductions, stand_ins
from exprc.tracing.nests.arrays.making import Rule, as_array
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_number, cast, kind_of
from exprc.tracing.nests.scalars.operators import as_operand
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    DTYPES,
    NONE,
    PYTHON_KINDS,
    Array,
    Arraylike,
    Known,
    Number,
    Slice,
    Tuple,
    Unsupported,
    Value,
    from_constant,
    integer,
)

# Views


def _reshape(nest: Nest, a: Value, /, *shape: Value) -> Value:
    code, array = nest.code, as_array(memory.settled(nest, a))
    lengths = making.shape_for(nest, shape[0] if len(shape) == 1 else Tuple(shape))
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
    array = as_array(memory.settled(nest, a))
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
    if len(as_array(a).shape) != 1 or len(as_array(b).shape) != 1:
        raise Unsupported("it takes the outer product of matrices")
    column = indexing.get_item(nest, as_array(a), Tuple((indexing.WHOLE, NONE)))
    return formulas.apply_ufunc(nest, np.multiply, [column, b])


def _diff(nest: Nest, a: Value, /) -> Value:
    array = memory.materialised(nest, as_array(a))
    ends = Slice(from_constant(1), NONE, NONE), Slice(NONE, from_constant(-1), NONE)
    return formulas.apply_ufunc(
        nest, np.subtract, [indexing.get_item(nest, array, Tuple((Known(...), x))) for x in ends]
    )


def _fill(nest: Nest, a: Value, value: Value, /) -> None:
    indexing.set_item(nest, memory.materialised(nest, as_array(a)), indexing.WHOLE, as_number(value))


def _astype(nest: Nest, a: Arraylike, /, dtype: Value) -> Value:
    return making.converted(nest, a, making.kind_for(dtype, float))


_REDUCTIONS: dict[str, Rule] = {name: functools.partial(reductions.reduce, name) for name in reductions.NAMES}
_REDUCTIONS["var"] = reductions.variance
_REDUCTIONS["std"] = lambda nest, a, axis=NONE: formulas.apply_ufunc(
    nest, np.sqrt, [reductions.variance(nest, a, axis)]
)

ATTRIBUTES: dict[str, Rule] = {
    "shape": lambda nest, a, /: Tuple(tuple(map(integer, as_array(a).shape))),
    "size": lambda nest, a, /: integer(memory.size_of(nest, as_array(a).shape)),
    "ndim": lambda nest, a, /: from_constant(len(as_array(a).shape)),
    "dtype": lambda nest, a, /: Known(np.dtype(a.kind)),
    "T": _transposed,
    "real": _part(0),
    "imag": _part(1),
}
METHODS: dict[str, Rule] = {
    "copy": making.copy,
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
    np.concatenate: making.concatenate,
    np.hstack: making.join_vectors,
    np.append: lambda nest, arr, values: making.join_vectors(nest, Tuple((arr, values))),
    np.stack: making.stack_vectors,
    np.vstack: making.stack_vectors,
    np.roll: joining.roll,
    np.eye: making.eye,
    np.identity: making.eye,
    np.amax: _REDUCTIONS["max"],
    np.amin: _REDUCTIONS["min"],
    np.linalg.norm: reductions.norm,
    np.zeros: making.filling(0),
    np.empty: making.filling(0),
    np.ones: making.filling(1),
    np.full: making.full,
    np.full_like: making.full_like,
    np.zeros_like: making.filling_like(0),
    np.empty_like: making.filling_like(0),
    np.ones_like: making.filling_like(1),
    np.arange: making.arange,
    np.linspace: making.linspace,
    np.meshgrid: making.meshgrid,
    np.array: making.array_of,
    np.asarray: making.asarray,
    np.copy: lambda nest, a: making.array_of(nest, a),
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
