"""Defines `Size`, a number that code computes with as usual, while a `Scope` records what that code relies on.

A size has an *example* value, and a formula in terms of its scope's *symbols*. Arithmetic gives another size. A
comparison gives the example's answer, and records a *guard*. Whatever needs the number itself, as NumPy or `range`
does, gets the example and *pins* the size, which is a guard that it keeps that value.

So any code that has run on sizes would take the same course for all values of the symbols that pass the guards, and
would give what its result's formulas give. `Scope.function` compiles the two. The code need not know of sizes to be
right: one that it treats carelessly only ends up pinned. The exception is a test such as `type(x) is int`.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Value = TypeVar("Value")


class SizeHashed(BaseException):
    """A size has no hash, since no guard could say why a look-up has missed. This ends the work with its scope.

    It is no `Exception`, so that handlers let it pass. A cache, where a miss is harmless, uses `cache_key` instead.
    """


def _arithmetic(sign: str, function: Callable[[Any, Any], Any]) -> tuple[Callable[[Size, Any], Any], ...]:
    """Return the methods for an operator and for its reflection."""

    def combine(scope: Scope, left: Any, right: Any) -> Any:
        if type(left) not in _NUMBERS or type(right) not in _NUMBERS:
            return _with_foreign(function, left, right)
        value = function(example(left), example(right))
        simpler = _simplified(sign, left, right) if type(value) is int else None
        return scope.derive(f"{{}} {sign} {{}}", (left, right), value) if simpler is None else simpler

    return lambda self, other: combine(self.scope, self, other), lambda self, other: combine(self.scope, other, self)


def _simplified(sign: str, left: Any, right: Any) -> Any:
    """Return the result of an operation on integers if it needs no formula of its own, and otherwise None."""
    if left is right:
        return 0 if sign == "-" else None
    size, constant = (left, right) if type(left) is Size else (right, left)
    if type(constant) is Size or not (size is left or sign in "+*"):
        return None
    if (sign, constant) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return size
    return 0 if (sign, constant) in (("*", 0), ("%", 1)) else None


def _comparison(sign: str, opposite: str, function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def compare(self: Size, other: Any) -> Any:
        if type(other) not in _NUMBERS:
            return _with_foreign(function, self, other)
        holds = function(self.example, example(other))
        self.scope.guard(self, sign if holds else opposite, other)
        return holds

    return compare


def _with_foreign(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Apply an operator to a size and another kind of value. Only a number or a NumPy array pins the size."""
    other = right if type(left) is Size else left
    is_number = issubclass(type(other), complex | np.generic | np.ndarray)
    return function(pinned(left), pinned(right)) if is_number else NotImplemented


def _pinning(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(pinned(self), *map(pinned, others))


def _unary(function: Any) -> Callable[[Size], Any]:
    return lambda self: computed(function, self)


class Size:
    """A size passes for an `int` or a `float`, even with `isinstance`. It is no subclass, which C code could read."""

    __slots__ = ("example", "formula", "greatest", "least", "name", "operands", "scope")

    def __init__(self, scope: Scope, name: str, formula: str, operands: tuple[Any, ...], value: Any) -> None:
        self.scope = scope
        self.name = name  # This is its variable in generated code.
        self.formula = formula  # This is Python with a `{}` for each operand, and is empty for a symbol.
        self.operands = operands
        self.example = value
        # An integer's comparisons with constants are guarded together, by these bounds.
        self.least: float = -math.inf
        self.greatest: float = math.inf

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __lt__, __ge__ = _comparison("<", ">=", operator.lt), _comparison(">=", "<", operator.ge)
    __gt__, __le__ = _comparison(">", "<=", operator.gt), _comparison("<=", ">", operator.le)
    __eq__, __ne__ = _comparison("==", "!=", operator.eq), _comparison("!=", "==", operator.ne)
    __neg__, __abs__, __ceil__, __floor__ = map(_unary, (operator.neg, abs, math.ceil, math.floor))
    bit_length = _unary(int.bit_length)
    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    __round__, __pow__ = _pinning(round), _pinning(pow)
    __repr__, __format__ = map(_pinning, (repr, format))

    def __rpow__(self, base: Any) -> Any:
        return base ** pinned(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        self.scope.open_hashes += 1
        raise SizeHashed(self.scope)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pinned(self), dtype)


_NUMBERS = (Size, int, float, bool)


def example(value: Any) -> Any:
    """Return a size's example without a guard, and anything else as it is. This is for choices that are never wrong."""
    return value.example if type(value) is Size else value


def examples(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(example, values))


def pinned(value: Any) -> Any:
    """Return what `example` does, and guard that the size keeps this value."""
    if type(value) is Size:
        value.scope.guard(value, "==", value.example)
    return example(value)


def has_sizes(values: Iterable[Any]) -> bool:
    return Size in map(type, values)


def computed(function: Callable[[Any], Value], number: Any) -> Value:
    """Return `function(number)`, without pinning a size. The function must be pure, and give one type of number."""
    if type(number) is not Size:
        return function(number)
    if function is type(number.example):
        return number  # type: ignore[return-value]
    # Generated code comes back here, because it may be run on the sizes of another scope.
    result: Any = number.scope.derive("{}({}, {})", (computed, function, number), function(number.example))
    return result  # type: ignore[no-any-return]


def cache_key(values: tuple[Any, ...], error: SizeHashed) -> tuple[Any, ...]:
    """Deal with the error that hashing nested tuples has raised. Return them with a hashable token for each size."""
    error.args[0].open_hashes -= 1

    def token(value: Any) -> Any:
        if type(value) is Size:
            return value.scope, value.name
        return tuple(map(token, value)) if isinstance(value, tuple) else value

    return tuple(map(token, values))


class Scope:
    """A scope holds some symbols, the sizes that follow from them, and the guards on those."""

    def __init__(self) -> None:
        self.symbols: list[Size] = []
        self.open_hashes = 0  # Unless this is 0, some handler has swallowed a `SizeHashed`.
        self._sizes: dict[str, Size] = {}  # These are by their text, and each comes after its operands.
        self._guards: dict[str, tuple[Size, str, Any]] = {}  # These are by their text.
        self._constants: dict[str, Any] = {}
        self._is_guarding = True

    def symbol(self, value: int) -> Any:
        name = f"n{len(self._sizes)}"
        self.symbols.append(self._sizes.setdefault(name, Size(self, name, "", (), value)))
        return self.symbols[-1]

    def derive(self, formula: str, operands: tuple[Any, ...], value: Any) -> Size:
        """Return the size with this formula. Equal formulas are one object."""
        text = formula.format(*map(self._text, operands))
        if text not in self._sizes:
            self._sizes[text] = Size(self, f"n{len(self._sizes)}", formula, operands, value)
        return self._sizes[text]

    def _text(self, value: Any) -> str:
        if type(value) is Size:
            assert value.scope is self
            return value.name
        if type(value) is int:
            return repr(value) if value >= 0 else f"({value})"
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def guard(self, size: Size, sign: str, other: Any) -> None:
        """Record that `size sign other` must hold, as it does for the examples."""
        if other is size or not self._is_guarding:
            return
        if sign == "!=" or type(other) is not int or type(size.example) is not int:
            self._guards[f"{size.name} {sign} {self._text(other)}"] = size, sign, other
            return
        if sign in (">", ">=", "=="):
            size.least = max(size.least, other + (sign == ">"))
        if sign in ("<", "<=", "=="):
            size.greatest = min(size.greatest, other - (sign == "<"))

    @contextlib.contextmanager
    def without_guards(self) -> Iterator[None]:
        """Record no guards in the block. Nothing that it works out from sizes may be used or cached."""
        self._is_guarding = False
        try:
            yield
        finally:
            self._is_guarding = True

    def is_all_pinned(self) -> bool:
        return all(symbol.least == symbol.greatest for symbol in self.symbols)

    def function(self, result: Any, is_guarded: bool) -> Callable[..., Any]:
        """Return a function of the symbols' values that gives the result, with a number in place of each size.

        The result is made of tuples, named or not. If the function `is_guarded`, it returns None where a guard fails.
        """
        needed: set[str] = set()
        parts: dict[str, str] = {}
        returned = self._part(result, needed, parts) or self._text(result)
        conditions = self._conditions(needed) if is_guarded else []
        for size in reversed(self._sizes.values()):
            if size.name in needed:
                needed.update([operand.name for operand in size.operands if type(operand) is Size])
        lines = [f"{size.name} = {text}" for text, size in self._sizes.items() if size.formula and size.name in needed]
        if conditions:  # A division may come before the guard that keeps its divisor from 0.
            lines.append(f"if not ({' and '.join(conditions)}): return None")
            lines = ["try:", *[f"    {line}" for line in lines], "except (ArithmeticError, ValueError): return None"]
        lines += [*[f"{name} = {text}" for text, name in parts.items()], f"return {returned}"]
        header = f"def at({', '.join([symbol.name for symbol in self.symbols])}):"
        namespace = self._constants | {"new": tuple.__new__}
        exec(compile("\n    ".join([header, *lines]), "<exprc sizes>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("at")
        return function

    def _conditions(self, needed: set[str]) -> list[str]:
        """Return the text of each guard, and add the sizes that they read to `needed`."""
        conditions = []
        for size in self._sizes.values():
            low = f"{size.least} <= " if size.least > -math.inf else ""
            high = f" <= {size.greatest}" if size.greatest < math.inf else ""
            if low or high:
                conditions.append(f"{low}{size.name}{high}")
                needed.add(size.name)
        for text, (size, sign, other) in self._guards.items():
            if not (sign == "!=" and type(other) is int and not size.least <= other <= size.greatest):
                conditions.append(text)
                needed.update([each.name for each in (size, other) if type(each) is Size])
        return conditions

    def _part(self, value: Any, needed: set[str], parts: dict[str, str]) -> str:
        """Return the variable that will hold the value, or "" if it has no size. Equal tuples share one."""
        if type(value) is Size:
            needed.add(value.name)
            return value.name
        items: Sequence[Any] = value if isinstance(value, tuple) else ()
        names = [self._part(item, needed, parts) for item in items]
        if not any(names):
            return ""
        text = f"({''.join([f'{name or self._text(item)}, ' for name, item in zip(names, items, strict=True)])})"
        if type(value) is not tuple:
            text = f"new({self._text(type(value))}, {text})"
        return parts.setdefault(text, f"p{len(parts)}")
