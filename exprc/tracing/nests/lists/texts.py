"""Lets a nest read a string from outside, character by character. The runtime copies its code points for each call."""

from __future__ import annotations

import numpy as np

from exprc.ir.graph.dtypes import INT64
from exprc.ir.serial.builder import FALSE, ONE, ZERO, literal
from exprc.ir.serial.kernel import POINTER, Load, Operand
from exprc.ir.serial.recipes import LIST_FIELDS, Kind, Recipe
from exprc.tracing.nests.arrays import indexing
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.reads import Step
from exprc.tracing.nests.scalars import operators
from exprc.tracing.nests.scalars.conversions import as_number
from exprc.tracing.nests.values import Array, Character, Known, Number, Outside, Unsupported, Value, integer
from exprc.tracing.python.operator_table import COMPARISONS


def is_text(nest: Nest, value: Value) -> bool:
    example = nest.outside.examples[value.read] if isinstance(value, Outside) else getattr(value, "value", None)
    return type(example) is str


def code_points(nest: Nest, text: Value) -> Array:
    outside, code = nest.outside, nest.code
    if isinstance(text, Known):
        # Another string in the same variable is not to need another kernel.
        names = {
            x.key
            for x, number in outside.reads.items()
            if x.step is Step.START and outside.examples[number] is text.value
        }
        nest.findings.have_changed |= not names <= nest.findings.texts
        nest.findings.texts |= names
        text = Outside(outside.find(Step.CONSTANT, 0, text.value))
    assert isinstance(text, Outside)
    if text.read not in outside.texts:
        outside.arguments[text.read] = Recipe(Kind.TEXT, str, outside.word_count)
        header, fields = outside.receive(POINTER), {"length": code.temporary(INT64), "data": code.temporary(POINTER)}
        origins = (nest.origins.setdefault(str, len(nest.origins)),)
        with code.at_start():
            for name, target in fields.items():
                code.emit(
                    Load(
                        target, code.compute("advance", POINTER, header, literal(8 * LIST_FIELDS.index(name))), origins
                    )
                )
        code.estimates[fields["length"]] = len(outside.examples[text.read])
        shape, strides = (fields["length"],), (literal(4),)
        outside.texts[text.read] = Array(np.int32, fields["data"], shape, strides, ZERO, ONE, origins, is_ordered=True)
    return outside.texts[text.read]


def character_at(nest: Nest, text: Value, position: Operand) -> Character:
    """Return the character at a position that is known to be in range."""
    return Character(nest.code.convert(as_number(indexing.row(nest, code_points(nest, text), position)).operand, INT64))


def ordinal(nest: Nest, value: Value, /) -> Number:
    match value:
        case Character(code_point):
            return integer(code_point)
        case Known(str(text)) if len(text) == 1:
            return integer(literal(ord(text)))
    raise Unsupported("it needs a single character")


def compare(nest: Nest, name: str, first: Value, second: Value) -> Number:
    """Apply an operator to a character and another value."""
    if name in ("Eq", "NotEq"):
        for each in (first, second):
            if isinstance(each, Known) and (each.value is None or (type(each.value) is str and len(each.value) != 1)):
                return Number(bool, (nest.code("invert", FALSE) if name == "NotEq" else FALSE,))
    if name not in COMPARISONS:
        raise Unsupported("it makes a string")
    return operators.operate(nest, name, [ordinal(nest, first), ordinal(nest, second)])
