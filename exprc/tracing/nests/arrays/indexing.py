"""Reads and writes `array[key]`: elements, views, and rows that an array of indices picks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exprc.ir.graph.dtypes import INT64, UINT64
from exprc.ir.serial.builder import ONE, TRUE, ZERO, literal
from exprc.ir.serial.kernel import Literal, Operand, Position, Set
from exprc.tracing.nests.arrays import formulas, memory
from exprc.tracing.nests.arrays.memory import Index
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_index, cast, convert
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    DTYPES,
    NONE,
    Array,
    Arraylike,
    Formula,
    Known,
    Number,
    Slice,
    Tuple,
    Unsupported,
    Value,
)

WHOLE = Slice(NONE, NONE, NONE)
_ELLIPSIS = Known(...)


def position(nest: Nest, index: Operand, length: Operand) -> Operand:
    """Return the index counted from the start, and have Python resume if it is out of range."""
    if isinstance(index, Literal) and isinstance(length, Literal):
        if not -length.value <= index.value < length.value:
            nest.give_up()
        return literal(index.value % length.value)
    return nest.code.once(("position", index, length), INT64, lambda x: Position(x, index, length, nest.exit()))


def slice_of(nest: Nest, key: Slice, length: Operand) -> tuple[Operand, Operand, Operand]:
    """Return a slice's start, step and count, clamped as Python does. A step that varies must be positive."""
    code = nest.code
    step = ONE if key.step == NONE else as_index(nest, key.step)
    is_backwards = isinstance(step, Literal) and step.value < 0
    pace = code("negative", step) if is_backwards else step
    nest.check(code("greater", pace, 0))
    lowest, highest = (literal(-1), code("subtract", length, 1)) if is_backwards else (ZERO, length)

    def bound(value: Value, default: Operand) -> Operand:
        if value == NONE:
            return default
        given = as_index(nest, value)
        nest.tally.has_varying_slice |= nest.loop_depth > 0 and not isinstance(given, Literal)
        from_end = code("maximum", code("add", given, length), lowest)
        return code("where", code("less", given, 0), from_end, code("minimum", given, highest))

    start = bound(key.start, highest if is_backwards else lowest)
    stop = bound(key.stop, lowest if is_backwards else highest)
    if (start, stop, step) == (ZERO, length, ONE):
        return start, step, length
    span = code("maximum", code("subtract", *((start, stop) if is_backwards else (stop, start))), 0)
    if pace != ONE:
        span = code(
            "where", code("equal", span, 0), 0, code("add", code("quotient", code("subtract", span, 1), pace), 1)
        )
    return code("maximum", start, 0) if is_backwards else start, step, span


def _parts_of(array: Array, key: Value) -> list[Value]:
    """Return one part of the key for each axis, with a None for each new one."""
    parts = list(key.items) if isinstance(key, Tuple) and key.kind is tuple else [key]
    missing = len(array.shape) - sum(part not in (NONE, _ELLIPSIS) for part in parts)
    if missing < 0 or parts.count(_ELLIPSIS) > 1:
        raise Unsupported("it gives an array too many indices")
    gap = parts.index(_ELLIPSIS) if _ELLIPSIS in parts else len(parts)
    return [*parts[:gap], *[WHOLE] * missing, *parts[gap + 1 :]]


def is_basic(key: Value) -> bool:
    """Return whether the key gives an element or a view."""
    parts = key.items if isinstance(key, Tuple) and key.kind is tuple else [key]
    return all(isinstance(part, Slice | Known) or (isinstance(part, Number) and part.is_integer) for part in parts)


def _view(nest: Nest, array: Array, parts: Sequence[Value]) -> Array:
    """Return the view that basic parts select. It has no axes if they select an element."""
    starts, shape, strides = [], [], []
    axes = zip(array.shape, array.strides, strict=True)
    for part in parts:
        length, stride = (ONE, ZERO) if part == NONE else next(axes)
        if isinstance(part, Slice):
            start, step, length = slice_of(nest, part, length)
            starts.append(start)
            stride = nest.code("multiply", stride, step)
        elif part != NONE:
            starts.append(position(nest, as_index(nest, part), length))
            continue
        shape.append(length)
        strides.append(stride)
    has_long_steps = any(isinstance(part, Slice) and part.step != NONE for part in parts)
    is_ordered = len(shape) < 2 or (array.is_ordered and not (has_long_steps and len(array.shape) > 2))
    pointer = memory.address(nest, array, tuple(starts))
    return replace(
        array, pointer=pointer, shape=tuple(shape), strides=tuple(strides), is_view=ONE, is_ordered=is_ordered
    )


def _count_element(nest: Nest) -> None:
    nest.tally.element_accesses += nest.trips if nest.loop_depth else 0


def row(nest: Nest, array: Array, index: Operand) -> Value:
    """Return `array[index]`, for an index that is known to be in range."""
    pointer = memory.address(nest, array, (index, *[ZERO] * (len(array.shape) - 1)))
    view = replace(array, pointer=pointer, shape=array.shape[1:], strides=array.strides[1:], is_view=ONE)
    if view.shape:
        return view
    _count_element(nest)
    return memory.load(nest, view, ())


def get_item(nest: Nest, source: Arraylike, key: Value) -> Value:
    array = memory.materialised(nest, source)
    parts = _parts_of(array, key)
    if not is_basic(key):
        return _gather(nest, array, parts)
    view = _view(nest, array, parts)
    if view.shape:
        return view
    if isinstance(key, Tuple) and _ELLIPSIS in key.items:
        raise Unsupported("it makes an array without axes")
    _count_element(nest)
    return memory.load(nest, view, ())


def _gather(nest: Nest, array: Array, parts: list[Value]) -> Formula:
    """Index with one array of integers. Any single integers must stand next to it, so that its axes stay in place."""
    picking = [place for place, part in enumerate(parts) if not isinstance(part, Slice | Known)]
    places = [place for place in picking if not isinstance(parts[place], Number)]
    given = parts[places[0]] if len(places) == 1 and picking[-1] - picking[0] < len(picking) else None
    if not isinstance(given, Array | Formula) or not DTYPES[given.kind].is_integer or DTYPES[given.kind] is UINT64:
        raise Unsupported("it indexes with a mask, a list or several arrays")
    code, indices = nest.code, memory.materialised(nest, given)
    rows = _view(nest, array, [WHOLE if part is given else part for part in parts])
    axis = picking[0]
    length, rank = rows.shape[axis], len(indices.shape)

    def index_at(index: Index) -> Operand:
        number = code.convert(memory.load(nest, indices, index).operand, INT64)
        return code("where", code("less", number, 0), code("add", number, length), number)

    in_range = code.variable(TRUE)
    memory.for_each(
        nest,
        indices.shape,
        lambda i: code.emit(Set(in_range, code.all(code.get(in_range), code("below", index_at(i), length)))),
    )
    nest.check(code.get(in_range))
    nest.origins_read += rows.origins
    shape = (*rows.shape[:axis], *indices.shape, *rows.shape[axis + 1 :])
    formulas.count_operation(nest, shape)

    def element(index: Index) -> Number:
        return memory.load(nest, rows, (*index[:axis], index_at(index[axis : axis + rank]), *index[axis + rank :]))

    return Formula(
        array.kind, shape, element, (), (rows, indices), axis == 0 and rows.is_ordered and indices.is_ordered
    )


def set_item(nest: Nest, array: Array, key: Value, value: Value, only_checks: bool = False) -> None:
    """Store to `array[key]`. Every exit comes before the first write, and `only_checks` leaves the writes out."""
    term = formulas.as_term(value)
    if term.kind in COMPLEX_KINDS and array.kind not in COMPLEX_KINDS:
        raise Unsupported("it stores a complex number into an array of real ones")
    if isinstance(term, Number):
        term = convert(nest, term, array.kind)
    if not is_basic(key):
        target, source = array, _under_mask(nest, array, key, term)
    elif (target := _view(nest, array, _parts_of(array, key))).shape:
        source = formulas.broadcast_to(nest, term, target.shape)
        if nest.loop_depth:
            formulas.count_operation(nest, target.shape)
    elif isinstance(term, Number):
        if not only_checks:
            _count_element(nest)
            memory.store(nest, target, (), term)
        return
    else:
        raise Unsupported("it stores an array into an element")
    if not only_checks:
        memory.assign(nest, target, source)


def _under_mask(nest: Nest, array: Array, key: Value, term: formulas.Term) -> Formula:
    """Return what the array holds after a number is stored under a mask of its own shape."""
    is_mask = isinstance(key, Array | Formula) and key.kind is np.bool_ and len(key.shape) == len(array.shape)
    if not (is_mask and isinstance(key, Array | Formula) and isinstance(term, Number)):
        raise Unsupported("it stores through an array of indices")
    for lengths in zip(key.shape, array.shape, strict=True):
        formulas.common_length(nest, *lengths)
    return formulas.combine(nest, [key, term, array], array.kind, lambda *x: select(nest, array.kind, *x))


def select(nest: Nest, kind: type, condition: Number, if_true: Number, if_false: Number) -> Number:
    holds = cast(nest, condition, bool).operand
    pairs = zip(cast(nest, if_true, kind).parts, cast(nest, if_false, kind).parts, strict=True)
    return Number(kind, tuple([nest.code("where", holds, *pair) for pair in pairs]))
