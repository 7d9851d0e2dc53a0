"""Writes the recipes by which the values of a nest become Python's objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.ir.serial.kernel import Operand
from exprc.ir.serial.recipes import Kind, Recipe
from exprc.tracing.nests.values import (
    Array,
    Either,
    Known,
    Number,
    Outside,
    Range,
    Slice,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    described,
)
from exprc.tracing.nests.variables import operands_of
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
            case Array(kind, _, shape):
                if reads := [read for read, array in self._nest.outside.arrays.items() if array == value]:
                    return self.argument(reads[0])
                return Recipe(Kind.ARRAY, np.dtype(kind), self._place(*operands_of(value)), rank=len(shape))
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
                choices = tuple([by_tag.get(number, constant(None)) for number in range(max(by_tag) + 1)])
                return Recipe(Kind.EITHER, place=self._place(tag), parts=choices)
        raise Unsupported(f"it keeps or gives out {described(value)} that it has made")
