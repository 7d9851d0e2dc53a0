"""Defines the statements of a serial kernel.

A *temporary* is given its value once, and may be used wherever that statement is sure to have run. A *variable* may be
set again. The kernel ends at an *exit*, where it hands some operands to the host. Most exits are for what the kernel
cannot do, such as an index out of range, and Python then carries on from there.

Memory belongs to *origins*, such as an argument or the place that allocates it. Two accesses that have no origin in
common touch different memory. A *slot* is where the runtime holds one array or block of memory while the kernel runs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from exprc.ir.graph.dtypes import DType
from exprc.support.caches import cached_property

POINTER = DType("pointer", "p", 8)
# An op with this prefix calls the function of the C library that the rest of it names.
LIBRARY = "c:"


@dataclass(frozen=True, slots=True)
class Temporary:
    number: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Literal:
    value: float = field(compare=False, repr=False)
    dtype: DType
    text: str  # This is the value's `repr`, which unlike the value tells 0.0 from -0.0, and NaN from no other NaN.


@dataclass(frozen=True, slots=True)
class Variable:
    number: int
    dtype: DType


Operand: TypeAlias = Temporary | Literal
Origins: TypeAlias = tuple[int, ...]  # They are sorted.


@dataclass(frozen=True, slots=True)
class Compute:
    """Applies a primitive op of the op table, a function of the C library, or one of these ops:

    convert                                   as `astype` does, to the target's dtype
    truncate                                  a float that is known to be in range, to the target's integer dtype
    advance                                   a pointer by a number of bytes
    address                                   gives a pointer as an integer
    exact_add, exact_subtract, exact_multiply on integers that are known not to overflow
    add_overflows, subtract_overflows, multiply_overflows
    multiply_modulo                           a * b % c without overflow, where a and b are in range(c)
    below                                     compares two integers as if they had no sign
    fma                                       a * b + c, rounded once
    sum, largest, smallest                    one step of a reduction of floats, whose steps may be reordered
    """

    target: Temporary
    op: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Get:
    target: Temporary
    variable: Variable


@dataclass(frozen=True, slots=True)
class Set:
    variable: Variable
    value: Operand


@dataclass(frozen=True, slots=True)
class Load:
    target: Temporary
    pointer: Operand
    origins: Origins


@dataclass(frozen=True, slots=True)
class Store:
    pointer: Operand
    value: Operand
    origins: Origins


@dataclass(frozen=True, slots=True)
class Receive:
    """Reads one of the words in which the host has put the kernel's arguments, or the result of a `CallHost`."""

    target: Temporary
    place: int


@dataclass(frozen=True, slots=True)
class Check:
    """Takes the exit unless the condition holds."""

    condition: Operand
    exit: int


@dataclass(frozen=True, slots=True)
class Checked:
    """Adds, subtracts or multiplies two int64, and takes the exit if that overflows."""

    target: Temporary
    op: str
    operands: tuple[Operand, ...]
    exit: int


@dataclass(frozen=True, slots=True)
class Position:
    """Counts a negative index from the end of an axis, and takes the exit if the index is out of range."""

    target: Temporary
    index: Operand
    length: Operand
    exit: int


@dataclass(frozen=True, slots=True)
class Exit:
    exit: int


@dataclass(frozen=True, slots=True)
class Reserve:
    """Gives the address of at least `size` bytes in the slot, or takes the exit if there is no memory."""

    target: Temporary
    slot: Operand
    size: Operand
    exit: int


@dataclass(frozen=True, slots=True)
class CallHost:
    """Has the host make its call of this number, and keep the result in the slot. It takes the exit if that fails."""

    number: int
    operands: tuple[Operand, ...]
    slot: Operand
    exit: int


@dataclass(frozen=True, slots=True)
class NewList:
    """Gives an empty list, or takes the exit if there is no memory. It may free any list that no root leads to."""

    target: Temporary
    item_bytes: int
    holding: int
    roots: tuple[Operand, ...]
    exit: int


@dataclass(frozen=True, slots=True)
class GrowList:
    """Makes room in a list for this many items, or takes the exit."""

    pointer: Operand
    length: Operand
    exit: int


@dataclass(frozen=True, slots=True)
class Draw:
    """Calls the C function at an address with the state of a random generator, and then with the operands.

    The host call of the number `generator` leads to that state and to its lock, which the runtime holds meanwhile.
    """

    target: Temporary
    generator: int
    address: Operand
    operands: tuple[Operand, ...]
    exit: int


@dataclass(frozen=True, slots=True)
class Spend:
    """Counts work, in about the number of statements that have run."""

    amount: Operand


@dataclass(frozen=True, slots=True)
class Poll:
    """After enough work, lets other threads and signal handlers run, and takes the exit if one of them asks for it."""

    exit: int


@dataclass(frozen=True, slots=True)
class If:
    condition: Operand
    body: Body
    otherwise: Body = ()
    is_usual: bool = False


@dataclass(frozen=True, slots=True)
class Block:
    """Runs its body, which a `Leave` of the same label may end early."""

    label: int
    body: Body


@dataclass(frozen=True, slots=True)
class Leave:
    label: int


@dataclass(frozen=True, slots=True)
class Forever:
    body: Body


@dataclass(frozen=True, slots=True)
class Count:
    """Runs its body for each counter in `range(start, stop)`."""

    counter: Temporary
    start: Operand
    stop: Operand
    body: Body
    is_parallel: bool = False  # No trip reads or writes what another writes.
    is_small: bool = False  # It is not worth the time that vectorising or unrolling it would take.


_Simple: TypeAlias = Compute | Get | Set | Load | Store | Receive | Spend
_WithExit: TypeAlias = Check | Checked | Position | Exit | Reserve | CallHost | NewList | GrowList | Draw | Poll
Statement: TypeAlias = _Simple | _WithExit | If | Block | Leave | Forever | Count
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class SerialKernel:
    """A serial kernel holds no size and no object of Python's. Kernels with the same key are equal."""

    body: Body
    exits: tuple[tuple[Operand, ...], ...]  # These are the operands that each exit hands over.
    origin_count: int

    @cached_property
    def key(self) -> str:
        return hashlib.blake2b(repr((self.body, self.exits, self.origin_count)).encode(), digest_size=8).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SerialKernel) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield these statements and all those inside them, in no particular order."""
    pending = list(body)
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, If | Block | Forever | Count):
            pending += statement.body
        if isinstance(statement, If):
            pending += statement.otherwise


def has_loop(body: Iterable[Statement]) -> bool:
    return any(isinstance(statement, Forever | Count) for statement in walk(body))
