"""Turns a serial kernel that works on single numbers, and has no loop, into an elementwise formula.

Every branch is computed for every element. A mask says which elements are on the present path, and picks the values.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from exprc.ir.builders.elementwise import apply, cast, scalar
from exprc.ir.graph.dtypes import FLOAT64, UINT64
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.nodes import Node
from exprc.ir.serial import kernel as serial
from exprc.ir.serial.kernel import LIBRARY, Literal, Operand, SerialKernel
from exprc.tracing.nests.scalars.ufuncs import LIBRARY_NAMES
from exprc.tracing.nests.values import Unsupported

_OPS = {LIBRARY + name: op for op, name in LIBRARY_NAMES.items()}
_SAFE_MAGNITUDE = 2.0**62  # An integer that is worked out as a float below this has not overflowed.


class Taken(NamedTuple):
    """The elements under this mask take an exit, with these operands. Those of a failed check are not given."""

    exit: int
    mask: Node
    operands: tuple[Node, ...] = ()


def exits_of(kernel: SerialKernel, words: Mapping[int, Node]) -> list[Taken]:
    """Return the exits that the elements take, given the formula of each word that the kernel receives."""
    evaluation = _Evaluation(kernel, words)
    evaluation.run(kernel.body, scalar(True))
    return evaluation.taken


def _both(first: Node, second: Node) -> Node:
    return apply("bitwise_and", first, second)


def _either(masks: list[Node | None]) -> Node | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(functools.partial(apply, "bitwise_or"), present) if present else None


class _Evaluation:
    def __init__(self, kernel: SerialKernel, words: Mapping[int, Node]) -> None:
        self._kernel, self._words = kernel, words
        self._values: dict[Operand | serial.Variable, Node] = {}
        self._leaving: dict[int, list[Node | None]] = {}
        self.taken: list[Taken] = []

    def _value(self, operand: Operand) -> Node:
        return (
            scalar(operand.dtype.numpy.type(operand.value)) if isinstance(operand, Literal) else self._values[operand]
        )

    def run(self, body: serial.Body, mask: Node | None) -> Node | None:
        """Return the mask of the elements that reach the body's end, or None if none can."""
        for statement in body:
            if mask is None:
                break
            mask = self._run_statement(statement, mask)
        return mask

    def _run_statement(self, statement: serial.Statement, mask: Node) -> Node | None:
        value, values = self._value, self._values
        match statement:
            case serial.Receive(target, place):
                values[target] = cast(self._words[place], target.dtype)
            case serial.Compute(target, op, operands):
                values[target] = _computed(op, target, [*map(value, operands)])
            case serial.Get(target, variable):  # A variable of a type that the value does not have was never set.
                values[target] = values.get(variable) or scalar(target.dtype.numpy.type(0))
            case serial.Set(variable, operand):
                values[variable] = apply("where", mask, value(operand), values.get(variable) or value(operand))
            case serial.Check(condition, exit):
                self.taken.append(Taken(exit, _both(mask, apply("invert", value(condition)))))
            case serial.Checked(target, op, operands, exit):
                values[target] = apply(op, *map(value, operands))
                estimate = apply("absolute", apply(op, *[cast(value(each), FLOAT64) for each in operands]))
                self.taken.append(Taken(exit, _both(mask, apply("greater", estimate, _SAFE_MAGNITUDE))))
            case serial.If(condition, body, otherwise, _):
                masks = _both(mask, value(condition)), _both(mask, apply("invert", value(condition)))
                ends = [self.run(body, masks[0]), self.run(otherwise, masks[1])]
                return mask if ends[0] is masks[0] and ends[1] is masks[1] else _either(ends)
            case serial.Block(label, body):
                return _either([self.run(body, mask), *self._leaving.pop(label, [])])
            case serial.Leave(label):
                self._leaving.setdefault(label, []).append(mask)
                return None
            case serial.Exit(exit):
                handed_over = self._kernel.exits[exit]
                are_numbers = all(operand.dtype.kind != "p" for operand in handed_over)
                self.taken.append(Taken(exit, mask, tuple(map(value, handed_over)) if are_numbers else ()))
                return None
            case _:
                raise Unsupported("it has a loop, or uses memory")
        return mask


def _computed(op: str, target: serial.Temporary, operands: list[Node]) -> Node:
    op = _OPS.get(op, op).removeprefix("exact_")
    if op in ("convert", "truncate"):
        return cast(operands[0], target.dtype)
    if op == "below":
        return apply("less", *[cast(operand, UINT64) for operand in operands])
    if op not in OPS or (op == "power" and target.dtype.is_integer):  # That fails on an element of another path.
        raise Unsupported(f"no map has {op}")
    return apply(op, *operands)
