"""Compiles a call of `print`. The kernel computes the values, and the host formats and prints them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from exprc.ir.serial.recipes import Recipe
from exprc.tracing.nests import host
from exprc.tracing.nests.boxing import Boxes, call_of, constant
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.values import NONE, Known, Unsupported, Value

PRINT = Known(print)
_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def _joined(*parts: str) -> str:
    return "".join(parts)


def compile_print(nest: Nest, call: ast.Call, value_of: Callable[[ast.expr], Value]) -> Value:
    boxes, first_write = Boxes(nest), len(nest.origins_written)

    def recipe(node: ast.expr) -> Recipe:
        match node:
            case ast.JoinedStr(parts):
                return call_of(_joined, *map(recipe, parts))
            case ast.FormattedValue(value, conversion, specification):
                shown = recipe(value) if conversion < 0 else call_of(_CONVERSIONS[conversion], recipe(value))
                return call_of(format, shown, recipe(specification) if specification else constant(""))
            case ast.BinOp(ast.Constant(str(template)), ast.Mod(), values):
                return call_of(operator.mod, constant(template), recipe(values))
            case ast.Call(ast.Attribute(ast.Constant(str(template)), "format"), values, []):
                return call_of(template.format, *map(recipe, values))
        return boxes.recipe(host.in_memory(nest, value_of(node)))

    names = tuple([str(keyword.arg) for keyword in call.keywords])
    if not set(names) <= {"sep", "end", "flush"}:
        raise Unsupported("it prints to a file")
    given = [*map(recipe, [*call.args, *[keyword.value for keyword in call.keywords]])]
    if any(read not in nest.outside.arrays for read in boxes.reads):
        raise Unsupported("it prints an object")
    if any(not nest.is_made_here(origin) for origin in nest.origins_written[first_write:]):
        raise Unsupported("it prints the result of a call with an effect")
    host.act_by_recipe(nest, print, call_of(host.with_keywords, constant(print), constant(names), *given), boxes)
    return NONE
