"""Writes the recipes by which the values of a nest become Python's objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.ir.serial.kernel import Operand, Temporary
from exprc.ir.serial.recipes import Holding, Kind, Recipe
from exprc.tracing.nests.library import tables
from exprc.tracing.nests.values import (
    NONE,
    UNBOUND,
    Array,
    Character,
    Either,
    Known,
    List,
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
)
from exprc.tracing.nests.variables import ITEM, Variables, operands_of
from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.nests.nest import Nest

_KINDS = {int: Kind.INTEGER, bool: Kind.BOOLEAN, float: Kind.FLOAT, complex: Kind.COMPLEX}


def number_recipe(kind: type, place: int) -> Recipe:
    return Recipe(_KINDS[kind], kind, place) if kind in _KINDS else Recipe(Kind.SCALAR, np.dtype(kind), place)


def constant(value: Any) -> Recipe:
    return Recipe(Kind.CONSTANT, value)


def tuple_of(*items: Recipe) -> Recipe:
    return Recipe(Kind.TUPLE, parts=items)


def call_of(function: Any, *arguments: Recipe) -> Recipe:
    return Recipe(Kind.CALL, parts=(constant(function), *arguments))


def record_of(variables: Variables, source: List) -> tuple[int, Holding]:
    """Return the number of words in the record of a list's item, and what that holds."""
    form = source.type.shared.item
    if isinstance(form, List | Array):
        return 1, Holding.LISTS if isinstance(form, List) else Holding.OBJECTS
    return max(len(variables.layout_of(form or NONE)), 1), Holding.DATA


class Boxes:
    """Boxes gives the recipes of one exit or host call, and collects the operands that the kernel must hand over."""

    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self.operands: list[Operand] = []
        self.reads: list[int] = []  # These give the arguments that the recipes use.

    def _place(self, *operands: Operand) -> int:
        self.operands += operands
        return len(self.operands) - len(operands)

    def integer(self, operand: Operand) -> Recipe:
        return self.recipe(Number(int, (operand,)))

    def argument(self, read: int) -> Recipe:
        self.reads.append(read)
        return Recipe(Kind.ARGUMENT, place=self._nest.outside.argument(read))

    def recipe(self, value: Value) -> Recipe:
        match value:
            case Known(known):
                return constant(known)
            case Number(kind, parts):
                fixed = constant_of(value)
                return number_recipe(kind, self._place(*parts)) if fixed is MISSING else constant(fixed)
            case Character(code_point):
                return call_of(chr, self.integer(code_point))
            case Array(kind, _, shape):
                if reads := [read for read, array in self._nest.outside.arrays.items() if array == value]:
                    return self.argument(reads[0])
                return Recipe(Kind.ARRAY, np.dtype(kind), self._place(*operands_of(value)), rank=len(shape))
            case List(_, pointer):
                return list_recipe(self._nest, value, self._place(pointer))
            case Table(entries, kind):
                return self.recipe(entries)._replace(subject=tables.as_dict if kind is dict else tables.as_set)
            case Outside(read):
                return self.argument(read)
            case Tuple(items, kind):
                whole = tuple_of(*map(self.recipe, items))
                return whole if kind is tuple else call_of(kind, whole)
            case Range(start, stop, step):
                return call_of(range, *map(self.integer, (start, stop, step)))
            case Slice(start, stop, step):
                return call_of(slice, *map(self.recipe, (start, stop, step)))
            case Either(tag, members):
                by_tag = {self._nest.variables.tag_of(member): self.recipe(member) for member in members}
                choices = tuple([by_tag.get(number, constant(MISSING)) for number in range(max(by_tag) + 1)])
                return Recipe(Kind.EITHER, place=self._place(tag), parts=choices)
        raise Unsupported(f"it keeps or gives out {described(value)} that it has made")


class _RecordBoxes(Boxes):
    """This gives the recipe of a list's item, whose operands are numbered as the words of its record."""

    def _place(self, *operands: Operand) -> int:
        assert isinstance(operands[0], Temporary)
        return operands[0].number


def list_recipe(nest: Nest, source: List, place: int) -> Recipe:
    form, variables = source.type.shared.item or UNBOUND, nest.variables
    if isinstance(form, Array):
        item = Recipe(Kind.OBJECT)
    else:
        layout = variables.layout_of(form)
        item = _RecordBoxes(nest).recipe(
            variables.read(ITEM, form, lambda key, dtype: Temporary(layout[key, dtype], dtype))
        )
    words, holding = record_of(variables, source)
    is_written = bool(nest.options.own_lists) and (source.type.shared.is_changed or item.is_written)
    return Recipe(Kind.LIST, source.kind, place, (item,), rank=words, slot=holding, is_written=is_written)
