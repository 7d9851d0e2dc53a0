"""Compiles sums, extremes, searches and products of small arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT64
from exprc.ir.graph.elementwise.op_table import identity
from exprc.ir.serial.builder import ONE, ZERO, literal
from exprc.ir.serial.kernel import Count, Literal, Operand, Set, Variable
from exprc.tracing.nests.arrays import formulas, memory
from exprc.tracing.nests.arrays.memory import Index
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars import operators, ufuncs
from exprc.tracing.nests.scalars.conversions import cast
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    DTYPES,
    NONE,
    Array,
    Formula,
    Known,
    Number,
    Unsupported,
    Value,
    constant_of,
    described,
)

# NumPy adds fewer than this many numbers in order, and so does a kernel.
_ORDERED_SUM = 8
# A longer sum of float64 adds blocks of this many terms, so that its error grows about as slowly as a pairwise sum's.
_BLOCK = 2048
# From this many multiplications on, BLAS is quicker than our loops even with the cost of calling it.
MAX_INLINE_PRODUCT = 8192
_OPS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_OPS |= {"any": "bitwise_or", "all": "bitwise_and", "count_nonzero": "add"}
NAMES = (*_OPS, "argmax", "argmin")

Element = Callable[[Index], Number]


def _as_formula(nest: Nest, value: Value) -> Formula:
    if not isinstance(value, Array | Formula):
        raise Unsupported(f"it reduces {described(value)}")
    return memory.formula_of(nest, value)


@functools.cache
def _result_kind(name: str, kind: type, has_axis: bool) -> type:
    result = getattr(np, name)(np.ones((1, 1), kind), axis=0 if has_axis else None)
    return result.dtype.type if has_axis else type(result)


def reduce(name: str, nest: Nest, a: Value, axis: Value = NONE, *, keepdims: Value = Known(False)) -> Value:  # noqa: B008
    source, given_axis, keeps = _as_formula(nest, a), constant_of(axis), constant_of(keepdims)
    rank = len(source.shape)
    if not (given_axis is None or (type(given_axis) is int and -rank <= given_axis < rank)) or type(keeps) is not bool:
        raise Unsupported("it reduces over axes that are not fixed")
    if source.kind in COMPLEX_KINDS and name not in ("sum", "mean"):
        raise Unsupported(f"a serial kernel has no {name} of complex numbers")
    first, end = (0, rank) if given_axis is None else (given_axis % rank, given_axis % rank + 1)
    swept, kind = source.shape[first:end], _result_kind(name, source.kind, given_axis is not None)
    formulas.count_operation(nest, source.shape)
    if name in ("max", "min", "argmax", "argmin"):
        nest.check(nest.code("not_equal", memory.size_of(nest, swept), 0))

    def line(index: Index) -> Number:
        before, after = index[:first], index[end if keeps else first :]
        return _reduce_line(nest, name, kind, source.kind, swept, lambda i: source.element((*before, *i, *after)))

    shape = (*source.shape[:first], *[ONE] * len(swept) * keeps, *source.shape[end:])
    return _computed(nest, kind, shape, line, source.is_ordered)


def _computed(nest: Nest, kind: type, shape: Index, element: Element, is_ordered: bool = True) -> Value:
    nest.tally.reduces_in_loop |= nest.loop_depth > 0 and not shape
    return memory.settled(nest, Formula(kind, shape, element, is_ordered=is_ordered)) if shape else element(())


def _reduce_line(nest: Nest, name: str, kind: type, source_kind: type, swept: Index, element: Element) -> Number:
    code = nest.code
    if name.startswith("arg"):
        return Number(kind, (_search(nest, name, source_kind, swept, element),))
    if name == "count_nonzero":
        return _fold(nest, "add", kind, swept, lambda index: cast(nest, element(index), np.bool_))
    result = _fold(nest, _OPS[name], kind, swept, element)
    if name != "mean":
        return result
    count = code.convert(memory.size_of(nest, swept), DTYPES[kind])
    return Number(kind, tuple([code("divide", part, count) for part in result.parts]))


def _fold(nest: Nest, op: str, kind: type, swept: Index, element: Element) -> Number:
    """Combine the elements, each converted to this kind."""
    code, dtype = nest.code, DTYPES[kind]
    is_fixed = all(isinstance(length, Literal) for length in swept)
    is_long_sum = (
        op == "add" and dtype.kind == "f" and not (is_fixed and memory.estimated_size(nest, swept) < _ORDERED_SUM)
    )
    wide = FLOAT64 if is_long_sum else dtype
    if dtype is BOOL:
        op = {"maximum": "bitwise_or", "minimum": "bitwise_and", "add": "bitwise_or"}.get(op, op)
    start = literal(op == "bitwise_and" if dtype is BOOL else identity(op, dtype), wide)
    step = (
        "sum" if is_long_sum else {"maximum": "largest", "minimum": "smallest"}.get(op, op) if dtype.kind == "f" else op
    )

    def new_totals() -> list[Variable]:
        return [code.variable(start) for _ in range(2 if kind in COMPLEX_KINDS else 1)]

    def add_to(totals: list[Variable], index: Index) -> None:
        for total, part in zip(totals, cast(nest, element(index), kind).parts, strict=True):
            code.emit(Set(total, code(step, code.get(total), code.convert(part, wide))))

    totals = new_totals()
    if is_long_sum and dtype is FLOAT64 and not is_fixed:

        def add_block(first: Operand, shape: Index) -> None:
            parts = new_totals()
            memory.for_each(nest, shape, lambda index: add_to(parts, (code("exact_add", first, index[0]), *index[1:])))
            for total, part in zip(totals, parts, strict=True):
                code.emit(Set(total, code("add", code.get(total), code.get(part))))

        _in_blocks(nest, swept, add_block)
    else:
        memory.for_each(nest, swept, functools.partial(add_to, totals))
    return Number(kind, tuple([code.convert(code.get(total), dtype) for total in totals]))


def _in_blocks(nest: Nest, swept: Index, add_block: Callable[[Operand, Index], None]) -> None:
    """Cut the first axis into blocks, and visit each with its start and its shape."""
    code, rows = nest.code, _BLOCK if len(swept) == 1 else math.isqrt(_BLOCK)
    counter = code.temporary(INT64)
    with code.body() as body:
        first = code("exact_multiply", counter, rows)
        add_block(first, (code("minimum", code("exact_subtract", swept[0], first), rows), *swept[1:]))
    code.emit(Count(counter, ZERO, code("quotient", code("add", swept[0], rows - 1), rows), tuple(body)))


def _search(nest: Nest, name: str, kind: type, swept: Index, element: Element) -> Operand:
    """Return the flat index of the first extreme, or of the first NaN."""
    code, wide = nest.code, np.uint8 if kind is np.bool_ else kind
    best = code.variable(cast(nest, element((ZERO,) * len(swept)), wide).operand)
    found, seen = code.variable(ZERO), code.variable(ZERO)

    def visit(index: Index) -> None:
        number, old, count = cast(nest, element(index), wide).operand, code.get(best), code.get(seen)
        is_no_better = code("less_equal" if name == "argmax" else "greater_equal", number, old)
        is_better = code.all(code("invert", is_no_better), code("equal", old, old))
        code.emit(Set(best, code("where", is_better, number, old)))
        code.emit(Set(found, code("where", is_better, count, code.get(found))))
        code.emit(Set(seen, code("add", count, 1)))

    memory.for_each(nest, swept, visit)
    return code.get(found)


def product(nest: Nest, a: Value, b: Value, /) -> Value:
    """Multiply vectors or matrices, as `@` and `np.dot` both do."""
    if not (isinstance(a, Array | Formula) and isinstance(b, Array | Formula)) or max(len(a.shape), len(b.shape)) > 2:
        raise Unsupported("it multiplies something other than vectors and matrices")
    rows, shape = len(a.shape) - 1, (*a.shape[:-1], *b.shape[1:])
    (kind, _), _ = ufuncs.resolve(np.multiply, [a.kind, b.kind])
    if shape and DTYPES[kind].kind == "f" and memory.estimated_size(nest, (*shape, b.shape[0])) > MAX_INLINE_PRODUCT:
        formulas.count_operation(nest, max(a.shape, b.shape, key=lambda x: memory.estimated_size(nest, x)))
        raise Unsupported("a product is large enough for BLAS")
    depth = formulas.common_length(nest, a.shape[-1], b.shape[0])
    left, right = (memory.formula_of(nest, memory.materialised(nest, x) if shape else x) for x in (a, b))
    formulas.count_operation(nest, (*shape, depth))

    def entry(index: Index) -> Number:
        def term(k: Index) -> Number:
            factors = left.element((*index[:rows], *k)), right.element((*k, *index[rows:]))
            return operators.apply_ufunc(nest, np.multiply, factors)

        return _fold(nest, "add", kind, (depth,), term)

    return _computed(nest, kind, shape, entry)


def variance(nest: Nest, a: Value, axis: Value = NONE) -> Value:
    source = memory.settled(nest, a)
    if _as_formula(nest, source).kind is not np.float64:
        raise Unsupported("it takes the variance of an array that is not of float64")
    mean = reduce("mean", nest, source, axis, keepdims=Known(axis != NONE))
    deviations = formulas.apply_ufunc(nest, np.subtract, [source, mean])
    return reduce("mean", nest, formulas.apply_ufunc(nest, np.square, [deviations]), axis)


def norm(nest: Nest, x: Value, /, *, axis: Value = NONE, keepdims: Value = Known(False)) -> Value:  # noqa: B008
    source = _as_formula(nest, x)
    if source.kind not in (np.float32, np.float64):
        raise Unsupported("it takes the norm of an array that is not of real floats")
    total = reduce("sum", nest, formulas.apply_ufunc(nest, np.square, [source]), axis, keepdims=keepdims)
    return formulas.apply_ufunc(nest, np.sqrt, [total])
