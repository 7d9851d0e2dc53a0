"""Makes a nest's lists, and reads and writes their items.

An item is a record of words, with a word for each operand of its form. An array is held as Python's own object.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.serial.builder import ONE, ZERO, literal
from exprc.ir.serial.kernel import POINTER, CallHost, Count, GrowList, If, Load, NewList, Operand, Spend, Store
from exprc.ir.serial.recipes import LIST_FIELDS, HostCall, Kind, Recipe
from exprc.tracing.nests import results
from exprc.tracing.nests.arrays.memory import GUESSED_LENGTH, settled
from exprc.tracing.nests.boxing import Boxes, record_of
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.values import Array, List, Tuple, Unsupported, Value
from exprc.tracing.nests.variables import ITEM, widen

_WORD = 8


def _origins(nest: Nest, target: List, part: str) -> tuple[int, ...]:
    return (nest.origins.setdefault((target.type.shared, part), len(nest.origins)),)


def _at(nest: Nest, pointer: Operand, words: Operand) -> Operand:
    return nest.code.compute("advance", POINTER, pointer, nest.code("exact_multiply", words, _WORD))


def _load(nest: Nest, dtype: DType, pointer: Operand, origins: tuple[int, ...]) -> Operand:
    nest.origins_read += origins
    nest.code.emit(Load(loaded := nest.code.temporary(dtype), pointer, origins))
    return loaded


def _store(nest: Nest, pointer: Operand, operand: Operand, origins: tuple[int, ...]) -> None:
    nest.origins_written += origins
    nest.code.emit(Store(pointer, operand, origins))


def _field(nest: Nest, target: List, name: str) -> Operand:
    pointer = _at(nest, target.pointer, literal(LIST_FIELDS.index(name)))
    return _load(nest, POINTER if name == "data" else INT64, pointer, _origins(nest, target, "header"))


def _set_field(nest: Nest, target: List, name: str, operand: Operand) -> None:
    _store(nest, _at(nest, target.pointer, literal(LIST_FIELDS.index(name))), operand, _origins(nest, target, "header"))


def length_of(nest: Nest, target: List) -> Operand:
    length = _field(nest, target, "length")
    nest.code.estimates[length] = target.type.shared.estimated_length or GUESSED_LENGTH
    return length


def item_origins(nest: Nest, source: List) -> tuple[int, ...]:
    return _origins(nest, source, "items")


def is_resized(nest: Nest, target: List, written: Sequence[int]) -> bool:
    """Return whether these writes may change the list's length."""
    return _origins(nest, target, "header")[0] in written


def _address(nest: Nest, target: List, index: Operand) -> Operand:
    return _at(
        nest, _field(nest, target, "data"), nest.code("exact_multiply", index, record_of(nest.variables, target)[0])
    )


# Making lists


def new(nest: Nest, kind: type = list) -> List:
    """Return an empty list."""
    code = nest.code
    made = List(nest.findings.list_type_at(nest.site()), pointer := code.temporary(POINTER), kind)
    words, holding = record_of(nest.variables, made)
    code.emit(NewList(pointer, _WORD * words, int(holding), nest.live_lists(), nest.exit()))
    nest.frame.temporaries.append(made)
    return made


def of_items(nest: Nest, items: Sequence[Value], kind: type = list) -> List:
    ready = [as_item(nest, item) for item in items]
    made = new(nest, kind)
    with nest.without_effects():
        for item in ready:
            append(nest, made, item)
    return made


def with_lists(nest: Nest, value: Value) -> Value:
    """Return the value with a real list in place of each that has only been written out."""
    if not isinstance(value, Tuple):
        return value
    if value.kind is list:
        return of_items(nest, value.items)
    return Tuple(tuple([with_lists(nest, item) for item in value.items]))


def as_item(nest: Nest, value: Value) -> Value:
    return with_lists(nest, settled(nest, value))


# Reading and writing items


def item_at(nest: Nest, source: List, index: Operand) -> Value:
    """Return the item at an index that is known to be in range."""
    form, origins = source.type.shared.item, _origins(nest, source, "items")
    if form is None:
        nest.give_up()
    nest.tally.element_accesses += nest.trips if nest.loop_depth else 0
    address = _address(nest, source, index)
    if isinstance(form, Array):
        return _array_from(nest, form, _load(nest, POINTER, address, origins))
    layout = nest.variables.layout_of(form)

    def get(key: Hashable, dtype: DType) -> Operand:
        return _load(nest, dtype, _at(nest, address, literal(layout[key, dtype])), origins)

    item = nest.variables.read(ITEM, form, get)
    nest.frame.temporaries.append(item)
    return item


def _array_from(nest: Nest, form: Array, python_object: Operand) -> Array:
    origins, slot = nest.new_memory()
    expected = Recipe(Kind.ARRAY, np.dtype(form.kind), rank=len(form.shape))
    nest.host_calls.append(HostCall(Recipe(Kind.OBJECT), expected))
    nest.code.emit(CallHost(len(nest.host_calls) - 1, (python_object,), slot, nest.exit()))
    shared = tuple(sorted({*origins, *form.origins}))
    return results.receive_array(nest, form.kind, [GUESSED_LENGTH] * len(form.shape), shared, slot, form.is_ordered)


def _writer(nest: Nest, target: List, item: Value) -> Callable[[Operand], None]:
    """Take the exits that storing the item needs, and return what then stores it at an index."""
    _note_change(nest, target)
    widen(target.type, item)
    form, origins = target.type.shared.item, _origins(nest, target, "items")
    assert form is not None
    nest.tally.element_accesses += nest.trips if nest.loop_depth else 0
    if isinstance(item, Array):
        boxes = Boxes(nest)
        nest.host_calls.append(HostCall(boxes.recipe(item), Recipe(Kind.OBJECT)))
        nest.code.emit(CallHost(len(nest.host_calls) - 1, tuple(boxes.operands), ZERO, nest.exit()))
        python_object = results.receive(nest, POINTER, 0)
        return lambda index: _store(nest, _address(nest, target, index), python_object, origins)

    def write(index: Operand) -> None:
        address, layout = _address(nest, target, index), nest.variables.layout_of(form)

        def put(key: Hashable, operand: Operand) -> None:
            if (key, operand.dtype) in layout:
                _store(nest, _at(nest, address, literal(layout[key, operand.dtype])), operand, origins)

        nest.variables.write(ITEM, item, put)

    return write


def _note_change(nest: Nest, target: List) -> None:
    list_type = target.type.shared
    if list_type.is_shared:
        raise Unsupported("it changes a list that the call has not made")
    nest.findings.have_changed |= bool(nest.options.own_lists) and not list_type.is_changed
    list_type.is_changed = True


def _refuse_arrays(target: List) -> None:
    if isinstance(target.type.shared.item, Array):
        raise Unsupported("it takes an array out of a list, or replaces one")


def set_item(nest: Nest, target: List, index: Operand, item: Value) -> None:
    write = _writer(nest, target, item)
    _refuse_arrays(target)
    write(index)


def reserve(nest: Nest, target: List, length: Operand) -> None:
    growing = GrowList(target.pointer, length, nest.exit())
    nest.code.emit(If(nest.code("less_equal", length, _field(nest, target, "capacity")), (), (growing,), is_usual=True))


def append(nest: Nest, target: List, item: Value) -> None:
    length = length_of(nest, target)
    reserve(nest, target, longer := nest.code("exact_add", length, 1))
    _writer(nest, target, item)(length)
    _set_field(nest, target, "length", longer)


def pop(nest: Nest, target: List, is_first: bool) -> Value:
    """Take the first or the last item out."""
    code, length = nest.code, length_of(nest, target)
    _note_change(nest, target)
    _refuse_arrays(target)
    nest.check(code("greater", length, 0))
    shorter = code("exact_subtract", length, 1)
    item = item_at(nest, target, ZERO if is_first else shorter)
    _set_field(nest, target, "length", shorter)
    if is_first:
        _set_field(nest, target, "data", _address(nest, target, ONE))
        _set_field(nest, target, "capacity", code("exact_subtract", _field(nest, target, "capacity"), 1))
    return item


def repeated(nest: Nest, items: Sequence[Value], times: Operand) -> List:
    """Return `[*items] * times`."""
    code, ready = nest.code, [as_item(nest, item) for item in items]
    made, times = new(nest), code("maximum", times, 0)
    length = nest.checked("multiply", times, literal(len(items)))
    made.type.shared.estimated_length = code.estimate(length)
    reserve(nest, made, length)
    with nest.without_effects():
        writers = [_writer(nest, made, item) for item in ready]
        _refuse_arrays(made)
        counter = code.temporary(INT64)
        with code.body() as body:
            for number, write in enumerate(writers):
                write(code("exact_add", code("exact_multiply", counter, len(items)), number))
        code.emit(Count(counter, ZERO, times, tuple(body)))
        code.emit(Spend(length))
        _set_field(nest, made, "length", length)
    return made
