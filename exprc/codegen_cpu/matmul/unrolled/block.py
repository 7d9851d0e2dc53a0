"""This module unrolls a product's operand over one block of columns and steps, into straight code on vectors.

The code is a list of `Instruction`s, with the ops of the op table, "convert", "narrow" and these:

| op        | operands | detail                   | value                                                             |
|-----------|----------|--------------------------|-------------------------------------------------------------------|
| constant  |          | a number for each lane   | those numbers, or the only one in every lane                      |
| invariant |          | a number in the kernel   | that instruction, which is the same throughout the matrix         |
| read      |          | a stream, the distances  | the elements so far from the stream's start, or the only one      |
| look_up   | an index | buffer, address, length  | that element of a short row. An index outside it is a fault       |

A *stream* is a pointer into a buffer, which the loops move from block to block.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc.codegen_cpu.matmul.unrolled.indices import COLUMNS, DEPTH, Access, Indices, Irregular, Numbers
from exprc.codegen_cpu.matmul.unrolled.tiling import Run, starts_of
from exprc.ir.graph.dtypes import BOOL, DType
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Instruction


class Stream(NamedTuple):
    buffer: int
    address: int  # The batch moves the stream as it moves this address.
    moves: bool  # If it is the same in every block, what it reads is read before the loops.


class Group(NamedTuple):
    """A Group is a part of a sum: some terms, which are added up and then multiplied or divided by shared factors."""

    sum: int  # It belongs to the block's sum of this number.
    terms: tuple[tuple[int, int], ...]  # Each is a place of the small operand in the block, and an instruction.
    factors: tuple[tuple[str, int], ...]  # Each is "multiply" or "divide", and an instruction.


class Block(NamedTuple):
    """A Block is the code for one block of the large operand, and says how its values enter the sums."""

    body: tuple[Instruction, ...]
    streams: tuple[Stream, ...]
    groups: tuple[Group, ...]

    @property
    def sums(self) -> int:
        return 1 + max(group.sum for group in self.groups)

    @property
    def roots(self) -> list[int]:
        return [number for group in self.groups for _, number in (*group.terms, *group.factors)]


class Code:
    """Code collects instructions, and holds equal ones once."""

    def __init__(self) -> None:
        self.body: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}

    def emit(self, op: str, dtype: DType, operands: Sequence[int] = (), detail: Any = None) -> int:
        instruction = Instruction(op, dtype, tuple(operands), detail)
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.body)
            self.body.append(instruction)
        return self._numbers[instruction]

    def constant(self, dtype: DType, *lanes: float) -> int:
        return self.emit("constant", dtype, (), _compact(lanes))


class Unrolled(NamedTuple):
    """This is a block, with the part of each stream's start that each block of columns, and of steps, gives."""

    block: Block
    starts: tuple[list[Numbers], list[Numbers]]


def unroll(
    indices: Indices, runs: tuple[Run, Run], lane_axis: int, lanes: int, is_real: Numbers, factors: bool
) -> Unrolled:
    """Return the block for a run of columns and a run of steps. `is_real` says which of its steps are no padding.

    If the lanes run along the depth, each column has a sum, and otherwise each vector of columns has one. With
    `factors`, those that terms share move out of their sum.
    """
    unroller = _Unroller(indices, runs)
    columns, steps = (run.places[0].reshape(-1, lanes if axis == lane_axis else 1) for axis, run in enumerate(runs))
    dtype, groups = indices.operand.kernel.body[indices.operand.value].dtype, []
    for total, column in enumerate(columns):
        terms = []
        for number, (step, real) in enumerate(zip(steps, is_real.reshape(steps.shape), strict=True)):
            value = unroller.value_at(column, step)
            if not real.all():  # The small operand is 0 there, but an infinite weight would still give NaN.
                mask, zero = unroller.code.constant(BOOL, *real.tolist()), unroller.code.constant(dtype, 0)
                value = unroller.code.emit("where", dtype, (mask, value, zero))
            terms.append((number * len(step), value))
        group = Group(total, tuple(terms), ())
        groups += _factored(unroller.code.body, group) if factors else [group]
    groups.sort(key=lambda group: group.terms[0][0])
    return Unrolled(Block(tuple(unroller.code.body), tuple(unroller.streams), tuple(groups)), unroller.starts)


class _Unroller:
    def __init__(self, indices: Indices, runs: tuple[Run, Run]) -> None:
        self.indices, self.runs, self.code = indices, runs, Code()
        self.streams: list[Stream] = []
        self.starts: tuple[list[Numbers], list[Numbers]] = [], []
        self._streams_by_motion: dict[tuple[Any, ...], int] = {}
        self._streams_by_load: dict[int, int] = {}
        self._checks = {look_up.check for look_up in indices.look_ups.values()}

    def value_at(self, columns: Numbers, steps: Numbers) -> int:
        """Emit the operand for a vector of places, and return the number of its instruction."""
        body, values = self.indices.operand.kernel.body, dict[int, int]()
        stack = [self.indices.operand.value]
        while stack:
            number = stack[-1]
            operands = self._operands(number, columns, steps)
            if missing := [operand for operand in operands if operand not in values]:
                stack += missing
                continue
            op, dtype, all_operands, detail = body[stack.pop()]
            if number in self.indices.known:
                values[number] = self.code.constant(dtype, *self.indices.known[number].at(columns, steps).tolist())
            elif number in self.indices.invariant:
                values[number] = self.code.emit("invariant", dtype, (), number)
            elif number in self.indices.accesses:
                values[number] = self._read(number, dtype, columns, steps)
            elif look_up := self.indices.look_ups.get(number):
                row = look_up.buffer, look_up.address, look_up.length
                values[number] = self.code.emit("look_up", dtype, [values[look_up.position]], row)
            elif len(operands) < len(all_operands):
                values[number] = values[operands[0]]
            elif op in OPS or op in ("convert", "narrow"):
                values[number] = self.code.emit(op, dtype, [values[operand] for operand in operands], detail)
            else:
                raise Irregular
        return values[self.indices.operand.value]

    def _operands(self, number: int, columns: Numbers, steps: Numbers) -> tuple[int, ...]:
        """Return the operands that an instruction needs here. A choice that is decided needs only one."""
        indices = self.indices
        op, _, operands, _ = indices.operand.kernel.body[number]
        if number in indices.known or number in indices.invariant or number in indices.accesses:
            return ()
        if number in indices.look_ups:
            return (indices.look_ups[number].position,)
        if op == "after" and (operands[1] in indices.known or operands[1] in self._checks):
            return operands[:1]  # The check always holds, or the look-up makes it.
        if op == "where" and operands[0] in indices.known:
            holds = indices.known[operands[0]].at(columns, steps)
            if holds.all() or not holds.any():
                return (operands[1 if holds[0] else 2],)
        return operands

    def _read(self, number: int, dtype: DType, columns: Numbers, steps: Numbers) -> int:
        access = self.indices.accesses[number]
        is_made, elements = access.is_made.at(columns, steps), access.elements.at(columns, steps)
        if not is_made.any():
            return self.code.constant(dtype, 0)
        if number not in self._streams_by_load:
            self._streams_by_load[number] = self._stream(access)
        stream = self._streams_by_load[number]
        # The lanes where the load is not made go unused, so they may read what another lane does.
        elements = np.where(is_made, elements, elements[is_made.argmax()])
        distances = elements - self.starts[COLUMNS][stream][0] - self.starts[DEPTH][stream][0]
        return self.code.emit("read", dtype, (), (stream, _compact(distances.tolist())))

    def _stream(self, access: Access) -> int:
        """Return the stream for a load. Loads that move through a buffer in step share one."""
        starts = [starts_of(access, axis, run.places) for axis, run in enumerate(self.runs)]
        steps = [each - each[0] for each in starts]
        motion = access.buffer, self.indices.batch_strides[access.address], *[each.tobytes() for each in steps]
        if motion not in self._streams_by_motion:
            self._streams_by_motion[motion] = len(self.streams)
            self.streams.append(Stream(access.buffer, access.address, any(each.any() for each in steps)))
            for axis in (COLUMNS, DEPTH):
                self.starts[axis].append(starts[axis])
        return self._streams_by_motion[motion]


def _compact(lanes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(lanes[:1] if len(set(lanes)) == 1 else lanes)


def _factored(body: Sequence[Instruction], group: Group) -> list[Group]:
    """Split a group by the factors that its terms share, and move those out.

    A shared addend stays. Moving a zero point out would subtract two large sums, and lose what the formula keeps.
    """

    def splits(number: int) -> list[tuple[tuple[str, int], int]]:
        op, _, operands, _ = body[number]
        ways = {"multiply": (operands, operands[::-1]), "divide": (operands,)}.get(op, ())
        return [((op, factor), rest) for rest, factor in ways]

    uses = collections.Counter(factor for _, number in group.terms for factor, _ in splits(number))
    terms_by_factor: dict[tuple[str, int] | None, list[tuple[int, int]]] = {}
    for place, number in group.terms:
        shared = [split for split in splits(number) if uses[split[0]] > 1]
        factor, rest = max(shared, key=lambda split: uses[split[0]]) if shared else (None, number)
        terms_by_factor.setdefault(factor, []).append((place, rest))
    groups = []
    for factor, terms in terms_by_factor.items():
        part = group._replace(terms=tuple(terms))
        groups += _factored(body, part._replace(factors=(factor, *group.factors))) if factor else [part]
    return groups
