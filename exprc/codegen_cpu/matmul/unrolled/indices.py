"""This module evaluates the index arithmetic of a product's operand, for all columns and all steps of the depth."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Instruction, Kernel, literal_value

Numbers: TypeAlias = NDArray[Any]
COLUMNS, DEPTH = 0, 1  # These number the operand's two axes.


class Irregular(Exception):
    """The operand's indices follow no pattern that a block can be unrolled for."""


class Operand(NamedTuple):
    """An Operand is the large side of a product, with those numbers of its launch on which its indices depend."""

    kernel: Kernel
    value: int  # This is the number of its last instruction.
    lengths: tuple[int, int]  # of the columns and the depth
    # Each of its addresses is listed with its offset, its strides along those two axes, and those along the batch.
    addresses: tuple[tuple[int, int, tuple[int, int], tuple[int, ...]], ...]
    sizes: tuple[tuple[int, int], ...]  # Each size that it reads is listed with its value.


class Table(NamedTuple):
    """A Table has a value for each column and step, as the sum of a part for each. A constant part has one entry."""

    by_column: Numbers
    by_step: Numbers

    @classmethod
    def along(cls, axis: int, values: Numbers) -> "Table":
        zero = np.zeros(1, values.dtype)
        return cls(values, zero) if axis == COLUMNS else cls(zero, values)

    def plus(self, other: "Table", factor: int = 1) -> "Table":
        return Table(*[_compact(own + factor * added) for own, added in zip(self, other, strict=True)])

    def at(self, columns: Numbers, steps: Numbers) -> Numbers:
        return self.part(COLUMNS, columns) + self.part(DEPTH, steps)

    @property
    def first(self) -> int:
        return int(self.by_column[0] + self.by_step[0])

    def part(self, axis: int, places: Numbers) -> Numbers:
        return self[axis].take(places, mode="clip")

    def moves_along(self, axis: int) -> bool:
        return len(self[axis]) > 1


class Access(NamedTuple):
    """An Access says where a load reads, and where it is made at all."""

    buffer: int
    address: int
    elements: Table
    is_made: Table


class LookUp(NamedTuple):
    """A LookUp is a load from a row of `length` neighbouring elements, at an index that depends on data."""

    buffer: int
    address: int
    position: int  # This instruction gives the index.
    length: int
    check: int  # This `require` instruction tests the index.


class Indices:
    """Indices sorts the instructions that an operand needs by what is known of them before the kernel runs.

    `known` has the values that follow from sizes and positions alone. `invariant` has the other instructions that are
    the same throughout a matrix. Each remaining load is among `accesses` or `look_ups`.
    """

    def __init__(self, operand: Operand) -> None:
        self.operand, kernel = operand, operand.kernel
        self.batch_strides = {address: batch for address, _, _, batch in operand.addresses}
        self.known: dict[int, Table] = {}
        self.accesses: dict[int, Access] = {}
        self.look_ups: dict[int, LookUp] = {}
        self._sizes = dict(operand.sizes)
        self._addresses = {
            address: Table(*map(_steps, operand.lengths, strides)).plus(_constant(offset))
            for address, offset, strides, _ in operand.addresses
        }
        needed = kernel.reached([operand.value])
        moving = {address for address, _, strides, _ in operand.addresses if any(strides)}
        varying = kernel.depending_on(lambda number: kernel.body[number].address in moving)
        for number in needed:
            if (table := self._evaluated(kernel.body[number])) is not None:
                self.known[number] = table
        self.invariant = {number for number in needed if number not in varying and number not in self.known}
        unknown = [number for number in needed if number in varying and number not in self.known]
        for number in unknown:
            if kernel.body[number].op == "load":
                self._add_load(number)
        used = {each for n in unknown if kernel.body[n].op != "load" for each in kernel.body[n].operands}
        # These known values are data to the other instructions, as a join's condition or the count of a shift is.
        self.data = sorted(used & self.known.keys())

    def _evaluated(self, instruction: Instruction) -> Table | None:
        op, dtype, numbers, detail = instruction
        if not all(number in self.known for number in numbers) or dtype.is_inexact:
            return None
        operands = [self.known[number] for number in numbers]
        match op:
            case "literal" | "size":
                return _constant(self._sizes[detail] if op == "size" else literal_value(detail), dtype.numpy)
            case "position":
                return None if any(self.batch_strides[detail]) else self._addresses[detail]
            case "combine":
                total = _constant(0)
                for table, size in zip(operands, detail, strict=True):
                    total = total.plus(table, self._sizes[size])
                return total
            case "add" if dtype.numpy == np.int64:
                return operands[0].plus(operands[1])
            case "load" | "scalar":
                return None
        axis = _only_axis(operands)
        values = [table.by_column + table.by_step for table in operands]
        match op:
            case "all":
                result = np.logical_and.reduce(np.broadcast_arrays(np.ones(1, bool), *values))
            case "require" if (values[1] & ~values[0]).any():
                raise Irregular  # Another variant reports the fault.
            case "require" | "after" | "convert":
                result = values[0]
            case _:
                with np.errstate(all="ignore"):
                    result = OPS[op].meaning(*values)
        return Table.along(axis, _compact(np.asarray(result).astype(dtype.numpy)))

    def _add_load(self, number: int) -> None:
        body = self.operand.kernel.body
        (buffer, address), (displacement, condition) = body[number].detail, body[number].operands
        start = self._addresses[address]
        if displacement in self.known and condition in self.known:
            self.accesses[number] = Access(buffer, address, start.plus(self.known[displacement]), self.known[condition])
            return
        terms, checks = body[displacement].operands, body[condition].operands
        is_one_row = not (start.moves_along(COLUMNS) or start.moves_along(DEPTH))
        if not (is_one_row and len(terms) == len(checks) == 1 and self._sizes[body[displacement].detail[0]] == 1):
            raise Irregular
        # A gather requires `less(unsigned index, unsigned length)`, wherever its own conditions hold.
        check = body[checks[0]]
        if check.op != "require" or body[check.operands[1]].operands:
            raise Irregular
        index, length = body[check.operands[0]].operands
        if body[index].operands != terms or length not in self.known:
            raise Irregular
        self.look_ups[number] = LookUp(buffer, address, terms[0], self.known[length].first, checks[0])


def _steps(length: int, stride: int) -> Numbers:
    return np.arange(length if stride else 1, dtype=np.int64) * stride


def _constant(number: float, dtype: Any = np.int64) -> Table:
    return Table.along(DEPTH, np.array([number]).astype(dtype))


def _compact(values: Numbers) -> Numbers:
    return values[:1] if (values == values[0]).all() else values


def _only_axis(tables: list[Table]) -> int:
    """Return the one axis that these tables move along. A function of both is no sum of two parts."""
    by_column, by_step = (any(table.moves_along(axis) for table in tables) for axis in (COLUMNS, DEPTH))
    if by_column and by_step:
        raise Irregular
    return COLUMNS if by_column else DEPTH
