"""Defines `TracedNumber`, a Python or NumPy number that stays a run-time value under `jit`.

Python's arithmetic on such a number is recorded, so that a replay can redo it with another value, and a kernel gets the
number at launch. To *reveal* a number is to give Python its real value. The replay then holds only for that value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from exprc.array.constants import Varying
from exprc.ir.builders.elementwise import apply, scalar
from exprc.ir.graph.nodes import Node


class NumberRecorder(Protocol):
    """This is the part of the tracer that records operations on traced numbers."""

    def record(self, function: Callable[..., Any], *operands: Any, reveal: bool = False) -> Any:
        """Call the function and record the call. A result that is a number stays traced, unless `reveal` is set.

        Any other result is revealed, and a replay needs it to be the same.
        """


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.generic)


def _same(value: Any) -> Any:
    return value


def real_part(value: Any) -> Any:
    return value.real


def imaginary_part(value: Any) -> Any:
    return value.imag


def revealed(value: Any) -> Any:
    """Return the real value of a traced number, and anything else as it is."""
    return value._tape.record(_same, value, reveal=True) if type(value) is TracedNumber else value


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Callable[[TracedNumber, Any], Any], ...]:
    """Return the methods for an operator and for its reflection."""

    def forward(self: TracedNumber, other: Any) -> Any:
        return self._tape.record(function, self, other) if _is_number(other) else NotImplemented

    def reflected(self: TracedNumber, other: Any) -> Any:
        return self._tape.record(function, other, self) if _is_number(other) else NotImplemented

    return forward, reflected


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[TracedNumber, Any], Any]:
    forward, _ = _binary(function)
    return forward


def _method(function: Any, reveal: bool = False) -> Callable[..., Any]:
    return lambda self, *arguments: self._tape.record(function, self, *arguments, reveal=reveal)


class TracedNumber:
    """A traced number passes for a float, a complex number or an integer, even with `isinstance`.

    It is no subclass of one, because C code would then read its value without the tracer noticing.
    """

    __slots__ = ("_is_data", "_leaf", "_name", "_tape", "_value")

    def __init__(self, tape: NumberRecorder, name: str, value: Any, is_data: bool) -> None:
        self._tape = tape
        self._name = name  # This names its variable in the replay's code.
        self._value = value
        self._is_data = is_data  # This is set if it comes from an array's elements or from a random draw.
        self._leaf: Node | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def as_python_number(self) -> Any:
        """Return the number as Python's own `float`, or as its `complex` if it has an imaginary part."""
        kind = complex if isinstance(self._value, complex | np.complexfloating) else float
        return self if type(self._value) is kind else self._tape.record(kind, self)

    def part(self, name: str) -> TracedNumber:
        """Return the attribute "real" or "imag" of this number, which a replay reads wherever it is used."""
        if is_symbolic(self):
            part: TracedNumber = self._tape.record(real_part if name == "real" else imaginary_part, self)
            return part
        return TracedNumber(self._tape, f"{self._name}.{name}", getattr(self._value, name), self._is_data)

    def scalar(self) -> Node:
        """Return the node by which a graph reads this number. That is a leaf, or two for a complex number."""
        if self._leaf is None and isinstance(self._value, complex | np.complexfloating):
            self._leaf = apply("from_parts", self.part("real").scalar(), self.part("imag").scalar())
        if self._leaf is None:
            self._leaf = Varying(scalar(self._value).typed, (), self)
        return self._leaf

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __divmod__, __rdivmod__ = _binary(divmod)
    __pow__, __rpow__ = _binary(operator.pow)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __neg__, __pos__, __abs__, __round__ = map(_method, (operator.neg, operator.pos, abs, round))
    __bool__, __floor__, __ceil__, __trunc__ = map(_method, (bool, math.floor, math.ceil, math.trunc))
    __float__, __int__, __index__ = (_method(convert, reveal=True) for convert in (float, int, operator.index))
    __complex__ = _method(complex, reveal=True)
    __repr__, __str__, __format__ = map(_method, (repr, str, format))

    def __hash__(self) -> int:
        return hash(revealed(self))

    def __getattr__(self, name: str) -> Any:
        is_public = hasattr(self._value, name) and not name.startswith("__")
        # Any other name is looked up on a plain float, so that probing for an attribute reveals nothing.
        return getattr(revealed(self) if is_public else 0.0, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(revealed(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_number, inputs)):
            return self._tape.record(ufunc, *inputs)
        operands = (*inputs, *options.get("out", ()))
        if any(hasattr(operand, "_node") or hasattr(operand, "_mask") for operand in operands):
            return NotImplemented  # NumPy goes on to that operand, which is an expression or a masked selection.
        return getattr(ufunc, method)(*map(revealed, inputs), **options)


def is_symbolic(value: Any) -> bool:
    """Return whether it is a traced number that changes from trip to trip of a rolled loop, and so has no value."""
    return type(value) is TracedNumber and not value._name
