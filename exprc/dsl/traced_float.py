"""Floats under `jit`. They stay run-time values: Python's arithmetic on them is recorded, and redone on each call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc.errors import ArgumentError
from exprc.ir.build.elementwise import parameter
from exprc.ir.nodes import Node


class _Entry(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[tuple[bool, Any], ...]  # (True, the number of an earlier value) or (False, a constant)
    expected: type | str  # a float's type, or the repr of a value that Python has seen


class Tape:
    """The float arguments, then what was computed from them."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.entries: list[_Entry] = []
        self.leaves: dict[int, Node] = {}  # for the values that expressions use
        self.is_open = True

    def argument(self, value: Any) -> TracedFloat:
        self.values.append(value)
        return TracedFloat(self, len(self.values) - 1)

    def record(self, function: Callable[..., Any], *operands: Any, reveal: bool = False) -> Any:
        """A float result stays traced. Any other is revealed, and the trace holds only where it comes out the same."""
        if not all(x._tape is self and self.is_open for x in operands if type(x) is TracedFloat):
            raise ArgumentError("traced-value", "a float argument of a jitted function was kept after its call.")
        described = tuple([(True, x._number) if type(x) is TracedFloat else (False, x) for x in operands])
        try:
            result = function(*(self.values[x] if traced else x for traced, x in described))
        except (ArithmeticError, ValueError):  # the function may catch this, so its course now depends on the operands
            for operand in operands:
                revealed(operand)
            raise
        traced = isinstance(result, float | np.floating) and not reveal
        self.entries.append(_Entry(function, described, type(result) if traced else repr(result)))
        value = self.argument(result)
        return value if traced else result

    def read(self, again: Callable[[], list[float] | None], floats: list[float]) -> list[TracedFloat]:
        """Floats that `again` gives on each later call, unless the trace no longer holds."""
        self.entries.append(_Entry(again, (), list))
        whole = self.argument(floats)
        return [self.record(operator.getitem, whole, number) for number in range(len(floats))]

    def replay(self, arguments: Sequence[Any]) -> list[Any] | None:
        """All values for other arguments, or None if the function would take another course with them."""
        values = list(arguments)
        for function, operands, expected in self.entries:
            try:
                result = function(*[values[x] if traced else x for traced, x in operands])
            except (ArithmeticError, ValueError):
                return None
            if type(result) is not expected and repr(result) != expected:
                return None
            values.append(result)
        return values


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.generic)


def _same(value: Any) -> Any:
    return value


def revealed(value: Any) -> Any:
    return value._tape.record(_same, value, reveal=True) if type(value) is TracedFloat else value


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Callable[[TracedFloat, Any], Any], ...]:
    def forward(self: TracedFloat, other: Any) -> Any:
        return self._tape.record(function, self, other) if _is_number(other) else NotImplemented

    def reflected(self: TracedFloat, other: Any) -> Any:
        return self._tape.record(function, other, self) if _is_number(other) else NotImplemented

    return forward, reflected


def _method(function: Any, reveal: bool = False) -> Callable[..., Any]:
    return lambda self, *details: self._tape.record(function, self, *details, reveal=reveal)


class TracedFloat:
    """Passes for a float. It is no subclass of one, because C code would then read its value unnoticed."""

    __slots__ = ("_number", "_tape")

    def __init__(self, tape: Tape, number: int) -> None:
        self._tape = tape
        self._number = number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._tape.values[self._number])

    def as_python_float(self) -> TracedFloat:
        converted: TracedFloat = self if self.__class__ is float else self._tape.record(float, self)
        return converted

    def parameter(self) -> Node:
        leaves = self._tape.leaves
        if self._number not in leaves:
            leaves[self._number] = Node(parameter(self._tape.values[self._number]).step, (), object())
        return leaves[self._number]

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __divmod__, __rdivmod__ = _binary(divmod)
    __pow__, __rpow__ = _binary(operator.pow)
    __lt__, __le__, __gt__, __ge__ = (_binary(f)[0] for f in (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _binary(operator.eq)[0], _binary(operator.ne)[0]
    __neg__, __pos__, __abs__, __round__ = map(_method, (operator.neg, operator.pos, abs, round))
    __bool__, __int__, __floor__, __ceil__, __trunc__ = map(_method, (bool, int, math.floor, math.ceil, math.trunc))
    __float__ = _method(float, reveal=True)
    __repr__, __str__, __format__ = map(_method, (repr, str, format))

    def __hash__(self) -> int:
        return hash(revealed(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(
            revealed(self) if hasattr(self._tape.values[self._number], name) and not name.startswith("__") else 0.0,
            name,
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(revealed(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_number, inputs)):
            return self._tape.record(ufunc, *inputs)
        if any(hasattr(x, "_node") or hasattr(x, "_mask") for x in (*inputs, *options.get("out", ()))):
            return NotImplemented  # the expression takes it from here
        return getattr(ufunc, method)(*map(revealed, inputs), **options)
