"""Builds elementwise formulas with NumPy's broadcasting. Where two lengths do not match, Python resumes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from exprc.ir.serial.builder import ONE, ZERO
from exprc.ir.serial.kernel import Literal, Operand
from exprc.tracing.nests.arrays import memory
from exprc.tracing.nests.arrays.memory import Index
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars import operators, ufuncs
from exprc.tracing.nests.scalars.conversions import cast
from exprc.tracing.nests.values import (
    DTYPES,
    Array,
    Formula,
    Number,
    Unsupported,
    Value,
    constant_of,
    described,
)

Term = Number | Array | Formula


def as_term(value: Value) -> Term:
    if not isinstance(value, Number | Array | Formula):
        raise Unsupported(f"it needs a number or an array, and has {described(value)}")
    return value


def count_operation(nest: Nest, shape: Index) -> None:
    """Count an operation on so many elements, for the choice of how to run the nest."""
    tally, size = nest.tally, memory.estimated_size(nest, shape)
    tally.has_formulas = True
    tally.largest_formula = max(tally.largest_formula, size)
    tally.formula_elements += size * nest.trips
    if nest.loop_depth:
        tally.largest_in_loop = max(tally.largest_in_loop, size)
        tally.operations += nest.trips


def _is_stretched(nest: Nest, length: Operand, other: Operand) -> bool:
    """Return whether a length is 1 and is to be stretched to the other. The kernel checks what it has assumed."""
    code = nest.code
    if length == ONE or (code.estimate(length) == 1 and code.estimate(other, 1) > 1):
        nest.check(code("equal", length, 1))
        return True
    return False


def common_length(nest: Nest, first: Operand, second: Operand) -> Operand:
    if isinstance(first, Literal) and isinstance(second, Literal) and first != second:
        raise Unsupported("the shapes of two arrays do not match")
    nest.check(nest.code("equal", first, second))
    return second if isinstance(second, Literal) else first


def _broadcast_shape(nest: Nest, shapes: Sequence[Index]) -> Index:
    rank = max(map(len, shapes))
    result: list[Operand] = [ONE] * rank
    for shape in shapes:
        for axis, length in enumerate(shape, rank - len(shape)):
            if _is_stretched(nest, result[axis], length):
                result[axis] = length
            elif not _is_stretched(nest, length, result[axis]):
                result[axis] = common_length(nest, result[axis], length)
    return tuple(result)


def broadcast_to(nest: Nest, term: Term, shape: Index) -> Formula:
    if isinstance(term, Number):
        return Formula(term.kind, shape, lambda _: term)
    if len(term.shape) > len(shape):
        raise Unsupported("it stores an array into one of fewer axes")
    own = shape[len(shape) - len(term.shape) :]
    stretched = [other != ONE and _is_stretched(nest, x, other) for x, other in zip(term.shape, own, strict=True)]
    for length, other, is_stretched in zip(term.shape, own, stretched, strict=True):
        if not is_stretched:
            common_length(nest, length, other)
    if len(term.shape) == len(shape) and not any(stretched):
        return replace(memory.formula_of(nest, term), shape=shape)
    array = memory.materialised(nest, term)  # Otherwise each element would be computed again for each row.
    nest.origins_read += array.origins

    def element(index: Index) -> Number:
        positions = zip(index[len(shape) - len(own) :], stretched, strict=True)
        return memory.load(nest, array, tuple([ZERO if is_stretched else x for x, is_stretched in positions]))

    return Formula(term.kind, shape, element, (), (array,), array.is_ordered)


def combine(nest: Nest, terms: Sequence[Term], kind: type, compute: Callable[..., Number]) -> Formula:
    """Return the formula that applies `compute` to the elements of the terms, of which one at least is an array."""
    shape = _broadcast_shape(nest, [term.shape for term in terms if not isinstance(term, Number)])
    parts = [broadcast_to(nest, term, shape) for term in terms]
    count_operation(nest, shape)
    return Formula(
        kind,
        shape,
        lambda index: compute(*[part.element(index) for part in parts]),
        tuple([array for part in parts for array in part.aligned]),
        tuple([array for part in parts for array in part.scattered]),
        all(part.is_ordered for part in parts),
    )


def apply_ufunc(nest: Nest, ufunc: np.ufunc, values: Sequence[Value]) -> Number | Formula:
    terms = [*map(as_term, values)]
    if len(terms) != ufunc.nin or ufunc.nout != 1:
        raise Unsupported(f"it calls np.{ufunc.__name__} with an output")
    numbers = [term for term in terms if isinstance(term, Number)]
    if len(numbers) == len(terms):
        return operators.apply_ufunc(nest, ufunc, numbers)
    kinds, result = ufuncs.resolve(ufunc, [term.kind for term in terms])
    terms = [
        operators.as_operand(nest, x, kind) if isinstance(x, Number) else x
        for x, kind in zip(terms, kinds, strict=True)
    ]
    if ufunc is np.power and DTYPES[result].kind == "i":
        if not isinstance(terms[1], Number):
            raise Unsupported("it raises integers to an array of powers")
        nest.check(nest.code("greater_equal", terms[1].operand, 0))

    def compute(*elements: Number) -> Number:
        converted = [cast(nest, element, kind) for element, kind in zip(elements, kinds, strict=True)]
        return ufuncs.apply(nest, ufunc.__name__, converted, result)

    return combine(nest, terms, result, compute)


def operate(nest: Nest, name: str, values: Sequence[Value]) -> Value:
    """Apply an operator to terms, of which one at least is an array."""
    if name not in operators.UFUNCS:
        raise Unsupported("it applies an operator that arrays do not take")
    if name == "Pow" and constant_of(values[1]) == 2 and as_term(values[1]).kind is int:
        return apply_ufunc(nest, np.square, values[:1])
    return apply_ufunc(nest, operators.UFUNCS[name], values)


def update(nest: Nest, name: str, target: Array, value: Value) -> None:
    """Apply an operator in place."""
    result = as_term(operate(nest, name, [target, value]))
    if not np.can_cast(result.kind, target.kind, "same_kind"):
        raise Unsupported("the result of an update in place does not fit its array's dtype")
    memory.assign(nest, target, broadcast_to(nest, result, target.shape))
