"""Gives operators, attributes and subscripts their meaning on any value of a nest, by passing each to its owner.

No value here is an `Either`: the caller has split the code by type.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import BOOL
from exprc.ir.serial.builder import literal
from exprc.ir.serial.kernel import Literal, Operand
from exprc.tracing.host_calls import purity
from exprc.tracing.nests import host, paths, reads
from exprc.tracing.nests.arrays import formulas, functions, indexing, memory, reductions, stand_ins
from exprc.tracing.nests.library import lists
from exprc.tracing.nests.library import tables as written_tables
from exprc.tracing.nests.lists import methods, storage, tables, texts
from exprc.tracing.nests.lists.copies import as_list
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.reads import Step
from exprc.tracing.nests.scalars import combinatorics, conversions, operators
from exprc.tracing.nests.values import (
    PYTHON_KINDS,
    UNBOUND,
    Adapter,
    Array,
    Character,
    Formula,
    Known,
    List,
    Method,
    Number,
    Outside,
    Range,
    Slice,
    Table,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    described,
    from_constant,
    integer,
)
from exprc.tracing.python.operator_table import COMPARISONS
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import is_immutable

MAX_FOLDED_EXPONENT = 1024


def folded(function: Callable[..., Any], values: Sequence[Value]) -> Value | None:
    """Return the result of a pure function if its arguments are constants, and it gives one."""
    constants = tuple(map(constant_of, values))
    if not is_immutable(constants):
        return None
    try:
        with np.errstate(all="ignore"):
            result = function(*constants)
    except Exception:
        return None
    return from_constant(result) if is_immutable(result) and type(result) is not range else None


def boolean(operand: Operand) -> Number:
    return Number(bool, (operand,))


def truth(nest: Nest, value: Value) -> Number:
    match value:
        case Number():
            return boolean(conversions.truth(nest, value))
        case Known(known) if is_immutable(known) or callable(known):
            return boolean(literal(bool(known), BOOL))
        case Outside(read) if reads.is_sequence(nest.outside.examples[read]):
            return boolean(conversions.truth(nest, length(nest, value)))
        case Character():
            return boolean(literal(True, BOOL))
        case Outside() if texts.is_text(nest, value):
            return boolean(conversions.truth(nest, length(nest, value)))
        case Tuple() | List() | Table() | Range():
            return boolean(conversions.truth(nest, length(nest, value)))
        case Outside(read) if type(nest.outside.examples[read]) is types.FunctionType:
            return boolean(literal(True, BOOL))
    raise Unsupported(f"it tests the truth of {described(value)}")


def operate(nest: Nest, name: str, *values: Value) -> Value:
    """Apply an operator, which has its name from `operator_table`."""
    if name in ("Is", "IsNot"):
        return _identity(nest, name, *values)
    if name in ("In", "NotIn"):
        found = _contains(nest, *values)
        return found if name == "In" else boolean(nest.code("invert", found.operand))
    function, last = operators.function_of(name), constant_of(values[-1])
    may_be_huge = name in ("Pow", "LShift", "Mult") and type(last) is int and last > MAX_FOLDED_EXPONENT
    if not may_be_huge and (result := folded(function, values)):
        return result
    if len(values) == 2 and any(isinstance(value, Character) for value in values):
        return texts.compare(nest, name, *values)
    numbers = [value for value in values if isinstance(value, Number)]
    if all(isinstance(value, Number | Array | Formula) for value in values):
        try:
            if len(numbers) == len(values):
                return operators.operate(nest, name, numbers)
            return reductions.product(nest, *values) if name == "MatMult" else formulas.operate(nest, name, values)
        except Unsupported:
            return host.call(nest, function, values, {})
    if len(values) == 2 and (made := methods.operate(nest, name, *[as_list(nest, value) for value in values])):
        return made
    if len(values) == 2 and isinstance(values[0], Tuple) and isinstance(values[1], Tuple):
        return _on_tuples(nest, name, values[0], values[1])
    if name in ("Eq", "NotEq") and numbers and Known(None) in values:
        return (
            from_constant(name == "NotEq") if numbers[0].kind in PYTHON_KINDS else host.call(nest, function, values, {})
        )
    raise Unsupported(f"it applies an operator to {' and '.join(map(described, values))}")


def _identity(nest: Nest, name: str, first: Value, second: Value) -> Value:
    if isinstance(first, Known) and isinstance(second, Known) and str not in (type(first.value), type(second.value)):
        return from_constant((first == second) == (name == "Is"))
    if Known(None) in (first, second):
        return from_constant(name == "IsNot")
    if isinstance(first, Number) and isinstance(second, Number) and bool in (first.kind, second.kind):
        same = nest.code("equal", first.operand, second.operand) if first.kind is second.kind else literal(False, BOOL)
        return boolean(same if name == "Is" else nest.code("invert", same))
    raise Unsupported("it compares two objects by identity")


def _are_equal(nest: Nest, first: Value, second: Value) -> Operand:
    """Compare two items of containers. Python takes an object for equal to itself, so it is left to deal with a NaN."""
    if isinstance(first, Number) and isinstance(second, Number):
        are_numbers = [nest.code.all(*[nest.code("equal", part, part) for part in x.parts]) for x in (first, second)]
        nest.check(nest.code("bitwise_or", *are_numbers))
    return truth(nest, operate(nest, "Eq", first, second)).operand


def _contains(nest: Nest, item: Value, container: Value) -> Number:
    if isinstance(container := as_list(nest, container), List):
        return conversions.as_number(nest.compute_by(lists.contains, container, item))
    if isinstance(container, Table):
        return conversions.as_number(nest.compute_by(written_tables.contains, container.entries, item))
    if isinstance(item, Character) and texts.is_text(nest, container):
        return conversions.as_number(nest.compute_by(lists.contains, container, item))
    found: Operand = literal(False, BOOL)
    for each in items_of(nest, container):
        found = nest.code("bitwise_or", found, _are_equal(nest, item, each))
    return boolean(found)


def _on_tuples(nest: Nest, name: str, first: Tuple, second: Tuple) -> Value:
    if name in COMPARISONS:
        return compare_tuples(nest, name, first, second)
    if name == "Add" and first.kind is second.kind:
        return Tuple(first.items + second.items, first.kind)
    raise Unsupported("it applies an operator to tuples")


def compare_tuples(nest: Nest, name: str, first: Tuple, second: Tuple) -> Value:
    """Compare two tuples by their first items that differ. Unlike elsewhere here, the items may be `Either`."""
    if first.kind is not second.kind:
        raise Unsupported("it compares a tuple with a list")

    def from_item(position: int) -> Value:
        if position == min(len(first.items), len(second.items)):
            return from_constant(operators.function_of(name)(len(first.items), len(second.items)))
        pair = first.items[position], second.items[position]

        def by_these() -> Value:
            if name in ("Eq", "NotEq"):
                return from_constant(name == "NotEq")
            return paths.for_each_type(nest, functools.partial(operate, nest, name), *pair)

        are_equal = paths.for_each_type(nest, lambda a, b: boolean(_are_equal(nest, a, b)), *pair)
        return paths.choose(nest, conversions.as_number(are_equal).operand, lambda: from_item(position + 1), by_these)

    return from_item(0)


# Attributes


def attribute(nest: Nest, owner: Value, name: str) -> Value:
    match owner:
        case Array() | Formula() | Number():
            is_python_number = isinstance(owner, Number) and owner.kind in PYTHON_KINDS
            if name in functions.ATTRIBUTES and not (is_python_number and name not in ("real", "imag")):
                return functions.ATTRIBUTES[name](nest, owner) or UNBOUND
            if callable(getattr(owner.kind if isinstance(owner, Number) else np.ndarray, name, None)):
                return Method(owner, name)
        case List(_, _, kind) | Table(_, kind) if callable(getattr(kind, name, None)):
            return Method(owner, name)
        case Known(known):
            if (module := nest.outside.read_of_module(owner)) is not None:
                return _fetched(nest, Step.ATTRIBUTE, module, name)
            if (is_immutable(known) or type(known) is np.ufunc) and hasattr(known, name):
                return from_constant(getattr(known, name))
        case Outside(read):
            example = nest.outside.examples[read]
            if (purity.is_generator(example) or type(example) is list) and callable(getattr(type(example), name, None)):
                return Method(owner, name)
            return _fetched(nest, Step.ATTRIBUTE, read, name)
    raise Unsupported(f"it reads `{name}` of {described(owner)}")


def _fetched(nest: Nest, step: Step, parent: int, key: Any) -> Value:
    value = nest.outside.read(step, parent, key)
    if value == UNBOUND:
        owner = type(nest.outside.examples[parent]).__name__
        raise Unsupported(f"it reads `{key}` of a {owner}, which is not there, or is not plain data")
    return value


# Sequences


def items_of(nest: Nest, value: Value) -> tuple[Value, ...]:
    """Return the items of a sequence whose length is fixed."""
    match value:
        case Tuple(items):
            return items
        case Outside(read) if (
            reads.is_sequence(example := nest.outside.examples[read]) and len(example) <= reads.MAX_ITEMS
        ):
            count = constant_of(nest.outside.read(Step.LENGTH, read, True))
            return tuple([_fetched(nest, Step.ITEM, read, position) for position in range(count)])
    raise Unsupported(f"it goes through {described(value)}")


def length(nest: Nest, value: Value, /) -> Number:
    match value:
        case Array() | Formula():
            return integer(value.shape[0])
        case Range():
            return integer(value.count)
        case List():
            return integer(storage.length_of(nest, value))
        case Table(entries):
            return length(nest, entries)
        case _ if texts.is_text(nest, value):
            return length(nest, texts.code_points(nest, value))
        case Outside(read) if reads.is_sequence(nest.outside.examples[read]):
            return conversions.as_number(nest.outside.read(Step.LENGTH, read, False))
    return integer(literal(len(items_of(nest, value))))


def as_sequence(nest: Nest, value: Value, is_plain: bool = False) -> Value:
    """Return what a loop can go through by position. With `is_plain`, that must not be an iterator."""
    value = as_list(nest, value)
    if isinstance(value, Table) and value.kind is dict:
        value = Adapter(dict.keys, (value,))
    if texts.is_text(nest, value):
        return value
    if isinstance(value, Array | Formula | Range | Tuple | List) or (isinstance(value, Adapter) and not is_plain):
        return memory.settled(nest, value)
    return Tuple(items_of(nest, value))


def count_of(nest: Nest, sequence: Value) -> Operand:
    """Return the number of items that a loop would take from what `as_sequence` has given."""
    if not isinstance(sequence, Adapter):
        return length(nest, sequence).operand
    takes_all = sequence.function in (zip, itertools.product)
    counts = [count_of(nest, each) for each in sequence.arguments[: None if takes_all else 1]]
    if sequence.function is itertools.product:
        return functools.reduce(functools.partial(nest.checked, "multiply"), counts)
    if sequence.function is itertools.combinations:
        return combinatorics.pair_count(nest, counts[0])
    return functools.reduce(functools.partial(nest.code, "minimum"), counts)


def item_at(nest: Nest, sequence: Value, position: Operand) -> Value:
    """Return the item at a position that is known to be in range."""
    code = nest.code
    if isinstance(sequence, Adapter):
        first, last = sequence.arguments[0], sequence.arguments[-1]
        if sequence.function is reversed:
            return item_at(
                nest, first, code("exact_subtract", code("exact_subtract", count_of(nest, first), 1), position)
            )
        if sequence.function is zip:
            return Tuple(tuple([item_at(nest, each, position) for each in sequence.arguments]))
        if sequence.function in tables.VIEWS:
            return tables.item_of_view(nest, sequence, position)
        if sequence.function is itertools.product:
            places = combinatorics.digits(nest, position, [count_of(nest, each) for each in sequence.arguments])
            return Tuple(tuple([item_at(nest, *pair) for pair in zip(sequence.arguments, places, strict=True)]))
        if sequence.function is itertools.combinations:
            places = combinatorics.pair_at(nest, position, count_of(nest, first))
            return Tuple(tuple([item_at(nest, first, place) for place in places]))
        number = nest.checked("add", conversions.as_number(last).operand, position)
        return Tuple((integer(number), item_at(nest, first, position)))
    if texts.is_text(nest, sequence):
        return texts.character_at(nest, sequence, position)
    if isinstance(sequence, Range):
        return integer(code("exact_add", sequence.start, code("exact_multiply", position, sequence.step)))
    if isinstance(sequence, Array):
        return indexing.row(nest, sequence, position)
    if isinstance(sequence := as_list(nest, sequence), List):
        return storage.item_at(nest, sequence, position)
    items = items_of(nest, sequence)

    def from_item(number: int) -> Value:
        if number == len(items) - 1:
            return items[number]
        is_this = code("equal", position, number)
        return paths.choose(nest, is_this, lambda: items[number], functools.partial(from_item, number + 1))

    if not items:
        nest.give_up()
    return items[int(position.value)] if isinstance(position, Literal) else from_item(0)


def get_item(nest: Nest, container: Value, key: Value) -> Value:
    if isinstance(container, Array | Formula):
        try:
            return indexing.get_item(nest, container, key)
        except Unsupported:
            if indexing.is_basic(key):
                raise
        with contextlib.suppress(Unsupported):
            return stand_ins.under_mask(nest, container, key)
        return host.call(nest, operator.getitem, [container, key], {})
    if isinstance(container, Table) and container.kind is dict:
        return nest.compute_by(written_tables.get_item, container.entries, key)
    if isinstance(container, Outside) and type(nest.outside.examples[container.read]) is dict:
        if type(constant := constant_of(key)) not in (str, int):
            raise Unsupported("it looks up a key that varies in a dict")
        return _fetched(nest, Step.ITEM, container.read, constant)
    is_fixed_item = isinstance(container, Outside) and type(position := constant_of(key)) is int and position >= 0
    if is_fixed_item and isinstance(container, Outside) and type(nest.outside.examples[container.read]) is list:
        return _fetched(nest, Step.ITEM, container.read, position)
    if isinstance(container := as_list(nest, container), List):
        return methods.get_item(nest, container, key)
    if isinstance(key, Slice) and isinstance(container, Tuple):
        bounds = [constant_of(part) for part in (key.start, key.stop, key.step)]
        if any(bound is MISSING or type(bound) not in (int, type(None)) for bound in bounds) or bounds[2] == 0:
            raise Unsupported("it takes a slice that varies of a tuple")
        return Tuple(container.items[slice(*bounds)], container.kind)
    count = length(nest, container).operand
    return item_at(nest, container, indexing.position(nest, conversions.as_index(nest, key), count))


def set_item(nest: Nest, container: Value, key: Value, value: Value, only_checks: bool = False) -> None:
    """Store to `container[key]`. Every exit comes before the first write, and `only_checks` leaves the writes out."""
    if isinstance(container := as_list(nest, container), List):
        methods.set_item(nest, container, key, value, only_checks)
        return
    if isinstance(container, Table) and container.kind is dict and not only_checks:
        tables.set_item(nest, container, key, value)
        return
    if not isinstance(container, Array | Formula):
        raise Unsupported(f"it stores to an item of {described(container)} that is no array")
    array = memory.materialised(nest, container)
    try:
        if isinstance(value, Tuple):
            value = functions.RULES[np.array](nest, value, Known(array.kind)) or value
        indexing.set_item(nest, array, key, value, only_checks)
    except Unsupported:
        if only_checks:
            raise
        host.call(nest, operator.setitem, [array, key, value], {}, writes=True)
