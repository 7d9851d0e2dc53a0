"""Defines what the compiler of nests knows about a value: its type in Python, and the operands that hold the rest."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, NUMPYS_OWN, DType
from exprc.ir.serial.builder import literal
from exprc.ir.serial.kernel import Literal, Operand, Origins
from exprc.tracing.values.introspection import MISSING, type_name

if TYPE_CHECKING:
    from exprc.tracing.nests.findings import ListType
    from exprc.tracing.nests.nest import Frame

PYTHON_KINDS = (bool, int, float, complex)
# A *kind* is the class of a number. This has the dtype of its one operand, or of both if it is complex.
DTYPES: dict[type, DType] = {
    bool: BOOL,
    int: INT64,
    float: FLOAT64,
    complex: FLOAT64,
    np.complex64: FLOAT32,
    np.complex128: FLOAT64,
    **{
        np.dtype(code).type: dtype
        for code in "?bBhHiIlLqQfd"  # Two of NumPy's classes may share a dtype.
        for dtype in NUMPYS_OWN
        if np.dtype(code) == dtype.numpy
    },
}
COMPLEX_KINDS = (complex, np.complex64, np.complex128)


class Unsupported(Exception):
    """The nest has something that the compiler cannot take. The argument says what, to follow "because"."""

    where: tuple[CodeType, int] | None = None  # This is the function and the line, once they are known.


class Unreachable(Exception):
    """The code that is being written has jumped away, so nothing that follows it on this path can run."""


@dataclass(frozen=True)
class Number:
    kind: type
    parts: tuple[Operand, ...]  # A complex number has two.

    @property
    def operand(self) -> Operand:
        if len(self.parts) != 1:
            raise Unsupported("it needs a real number, and has a complex one")
        return self.parts[0]

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    @property
    def is_integer(self) -> bool:
        return self.parts[0].dtype.is_integer


@dataclass(frozen=True)
class Character:
    """A Character is a string of length 1."""

    code_point: Operand


@dataclass(frozen=True)
class Array:
    """An Array is in memory, and has at least one axis. Its strides are in bytes."""

    kind: type
    pointer: Operand
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    slot: Operand
    # It is 0 for the very object that the slot holds, or will hold, and 1 for a new view. A view that a variable holds
    # has a number of its own, so that it is one object for Python.
    is_view: Operand
    origins: Origins
    is_ordered: bool  # Its strides fall from axis to axis, so that NumPy lays out its copies in C order.


@dataclass(frozen=True, eq=False)
class Formula:
    """A Formula is an array whose elements are computed where they are needed, later in the same statement."""

    kind: type
    shape: tuple[Operand, ...]
    element: Callable[[tuple[Operand, ...]], Number]  # It takes no exit.
    # These are the arrays that it reads. Those that are `aligned` are read only at the index that is asked for.
    aligned: tuple[Array, ...] = ()
    scattered: tuple[Array, ...] = ()
    is_ordered: bool = True


@dataclass(frozen=True)
class Tuple:
    """A Tuple may also stand for a list that is written out and used at once, as in `np.array([a, b])`."""

    items: tuple[Value, ...]
    kind: type = tuple


@dataclass(frozen=True)
class List:
    """A List is in the kernel's own memory. It may also be a deque."""

    type: ListType
    pointer: Operand
    kind: builtins.type = list


@dataclass(frozen=True)
class Table:
    """A Table is a dict or a set that the nest has made."""

    entries: List
    kind: type


@dataclass(frozen=True)
class Range:
    start: Operand
    stop: Operand
    step: Operand
    count: Operand


@dataclass(frozen=True)
class Slice:
    start: Value
    stop: Value
    step: Value


@dataclass(frozen=True)
class Adapter:
    """An Adapter is a call such as `zip(a, b)` or `table.items()`, which a loop is about to go through."""

    function: Any
    arguments: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Known:
    """A Known is an object that the kernel is compiled for, such as None, a string, a module or a ufunc."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Known):
            return False
        return self.value is other.value or (type(self.value) is type(other.value) is str and self.value == other.value)

    def __hash__(self) -> int:
        return hash(self.value) if type(self.value) is str else id(self.value)


@dataclass(frozen=True)
class Outside:
    """An Outside is any other object from outside the nest, such as an instance. It has its read's number."""

    read: int


@dataclass(frozen=True)
class LocalFunction:
    """A LocalFunction is made by a `def` or a `lambda` inside the nest."""

    node: ast.FunctionDef | ast.Lambda
    parent: Frame


@dataclass(frozen=True)
class Method:
    owner: Value
    name: str


@dataclass(frozen=True)
class Either:
    """An Either is one of several values that no one form fits. Its tag is the number of that member's family."""

    tag: Operand
    members: tuple[Value, ...]


_Data: TypeAlias = Number | Character | Array | Formula | Tuple | List | Table | Range | Slice
Value: TypeAlias = _Data | Adapter | Known | Outside | LocalFunction | Method | Either
Arraylike: TypeAlias = Array | Formula

NONE, UNBOUND = Known(None), Known(MISSING)


def from_constant(value: Any) -> Value:
    """Return the value that stands for a constant."""
    kind = type(value)
    if kind is tuple:
        return Tuple(tuple(map(from_constant, value)))
    if kind not in DTYPES or (kind is int and not -(2**63) <= value < 2**63):
        return Known(value)
    parts = (value.real, value.imag) if kind in COMPLEX_KINDS else (value,)
    return Number(kind, tuple([literal(part, DTYPES[kind]) for part in parts]))


def constant_of(value: Value) -> Any:
    """Return the object that the value always is, or MISSING."""
    match value:
        case Known(known):
            return known
        case Number(kind, parts):
            numbers = [part.value for part in parts if isinstance(part, Literal)]
            return MISSING if len(numbers) < len(parts) else kind(complex(*numbers) if value.is_complex else numbers[0])
        case Tuple(items, kind) if kind is tuple:
            constants = tuple(map(constant_of, items))
            return MISSING if any(constant is MISSING for constant in constants) else constants
    return MISSING


def integer(operand: Operand) -> Number:
    return Number(int, (operand,))


def arrays_in(value: Value) -> Iterator[Array]:
    """Yield the arrays that the value is, or holds."""
    match value:
        case Array():
            yield value
        case Tuple(inner) | Either(_, inner) | Adapter(_, inner):
            for each in inner:
                yield from arrays_in(each)


def described(value: Value) -> str:
    """Return a few words for the value, for a reason."""
    match value:
        case Number(kind) | Tuple(_, kind) | List(_, _, kind) | Table(_, kind):
            return f"a {type_name(kind)}"
        case Array() | Formula():
            return "an array"
        case Character():
            return "a character"
        case Known(known):
            return "None" if known is None else f"a {type_name(type(known))}"
        case Either(_, members):
            return " or ".join(map(described, members))
        case Range() | Slice():
            return f"a {type(value).__name__.lower()}"
    return "an object"
