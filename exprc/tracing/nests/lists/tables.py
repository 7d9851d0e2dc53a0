"""Gives dicts and sets their operators and methods, by the functions of `library/tables.py`.

A key is an integer, a character, a fixed string, or a tuple of those. Nothing is ever taken out. A loop cannot go
through a set, since that order is CPython's own.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

from exprc.ir.graph.dtypes import INT64, UINT64
from exprc.ir.serial.builder import ZERO, literal
from exprc.ir.serial.kernel import Operand
from exprc.tracing.nests.library import tables
from exprc.tracing.nests.lists import storage
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_index
from exprc.tracing.nests.values import (
    NONE,
    Adapter,
    Character,
    Known,
    Number,
    Table,
    Tuple,
    Unsupported,
    Value,
    described,
    integer,
)

VIEWS = (dict.keys, dict.values, dict.items)
_GOLDEN = 0x9E3779B97F4A7C15  # This is 2**64 over the golden ratio, a multiplier that spreads runs of integers well.


def new(nest: Nest, kind: type, pairs: Sequence[tuple[Value, Value]] = ()) -> Table:
    made = Table(storage.new(nest), kind)
    with nest.without_effects():
        for key, value in pairs:
            set_item(nest, made, key, value)
    return made


def set_item(nest: Nest, table: Table, key: Value, value: Value) -> None:
    nest.act_by(tables.set_item, table.entries, key, value)


def call_method(nest: Nest, owner: Table, name: str, arguments: Sequence[Value]) -> Value:
    match owner.kind.__name__, name, len(arguments):
        case "set", "add", 1:
            set_item(nest, owner, arguments[0], NONE)
            return NONE
        case "dict", "get", 1 | 2:
            return nest.compute_by(tables.get, owner.entries, *arguments)
        case "dict", "keys" | "values" | "items", 0:
            return Adapter(getattr(dict, name), (owner,))
    raise Unsupported(f"it calls `{name}` of {described(owner)}")


def item_of_view(nest: Nest, view: Adapter, position: Operand) -> Value:
    (table,) = view.arguments
    assert isinstance(table, Table)
    entry = storage.item_at(nest, table.entries, position)
    assert isinstance(entry, Tuple)
    key, value = entry.items[:2]
    return (key, value, Tuple((key, value)))[VIEWS.index(view.function)]


def _words_of(nest: Nest, key: Value) -> Iterator[Operand]:
    match key:
        case Number(_, [part]) if part.dtype.kind != "f" and part.dtype is not UINT64:
            yield nest.code.convert(part, INT64)
        case Character(code_point):
            yield code_point
        case Known(str(text)):
            yield literal(ord(text) if len(text) == 1 else zlib.crc32(ascii(text).encode()))
        case Tuple(items, kind) if kind is tuple:
            for item in items:
                yield from _words_of(nest, item)
        case _:
            raise Unsupported(f"it uses {described(key)} as a key")


def bucket_of(nest: Nest, key: Value, count: Value) -> Value:
    code, mixed = nest.code, ZERO
    for word in _words_of(nest, key):
        mixed = code("multiply", code("add", mixed, word), _GOLDEN)
        mixed = code("bitwise_xor", mixed, code("right_shift", mixed, 32))
    mask = code("right_shift", as_index(nest, count), 1)
    for shift in (1, 2, 4, 8, 16, 32):
        mask = code("bitwise_or", mask, code("right_shift", mask, shift))
    return integer(code("bitwise_and", code("right_shift", code("multiply", mixed, _GOLDEN), 32), mask))
