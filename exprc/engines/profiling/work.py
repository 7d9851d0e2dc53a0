"""Counts the bytes that a launch must move, and the floating-point operations that its formula takes.

Both are the least that any schedule could do. A value is counted once for each point of the loops that it varies with,
however often a kernel computes or loads it, and packing is not counted at all.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from exprc.ir.graph.dtypes import FLOAT64
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import ACCUMULATIONS, Form, Instruction, NestRole
from exprc.ir.kernel.launch import Buffer, Launch, points
from exprc.ir.program import Layout, Plan

_Loops: TypeAlias = frozenset[tuple[int, int]]  # Each is the index of a nest, and the index of a loop in it.

# These accumulations take so many operations for each term, and any other instruction on floats takes one. A
# softmax's mass takes a maximum, a difference, an exponential and a sum, and its peak then comes free.
_OPERATIONS = {"product": 2, "weighted": 2, "mass": 4, "peak": 0, "carry": 0}


class Work(NamedTuple):
    read: Counter[Buffer]  # the bytes of each array
    written: Counter[Buffer]
    flops: int
    float64_flops: int  # These are among `flops`.

    @property
    def bytes(self) -> int:
        return self.read.total() + self.written.total()


def work_of(launch: Launch, plan: Plan) -> Work:
    if not points(launch.loops_with(NestRole.INDEPENDENT)):
        return Work(Counter(), Counter(), 0, 0)
    kernel, loops = launch.kernel, _LoopFinder(launch)
    varies: dict[int, _Loops] = {}
    read: Counter[Buffer] = Counter()
    written: Counter[Buffer] = Counter()
    flops: Counter[bool] = Counter()  # by whether they are in float64

    def add_access(counts: Counter[Buffer], buffer: int, over: _Loops) -> None:
        array = launch.buffers[buffer]
        counts[array] = min(counts[array] + loops.points(over) * kernel.buffers[buffer].size, _size_of(array, plan))

    for number in kernel.live:
        instruction = kernel.body[number]
        over = loops.moving(instruction.address).union(*[varies[operand] for operand in instruction.operands])
        accumulated = loops.accumulated_by(instruction)
        if instruction.op == "load":
            add_access(read, instruction.detail[0], over)
        elif instruction.dtype.kind == "f" and (instruction.op in OPS or instruction.op in ACCUMULATIONS):
            flops[instruction.dtype is FLOAT64] += _OPERATIONS.get(instruction.op, 1) * loops.points(over | accumulated)
        varies[number] = over | accumulated if instruction.op in ("scan", "carry") else over - accumulated
    for store in kernel.stores:
        add_access(written, store.buffer, loops.moving(store.address) | varies[store.displacement])
    return Work(read, written, flops.total(), flops[True])


def working_set(works: Iterable[Work], plan: Plan) -> int:
    """Return the bytes of memory that a run of the plan goes through, given the work of its launches."""
    lasting: Counter[Buffer] = Counter()
    for work in works:
        lasting |= work.read | work.written
    return plan.arena_bytes + sum(size for array, size in lasting.items() if array.space != "temporary")


def _size_of(array: Buffer, plan: Plan) -> int:
    match array:
        case Buffer("argument", number) if isinstance(layout := plan.call.arguments[number], Layout):
            return layout.nbytes
        case Buffer("result", number):
            return plan.results[number].nbytes
        case Buffer("temporary", number):
            return plan.temporary_bytes[number]
    return 0


class _LoopFinder:
    """This finds sets of one launch's loops."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._loops = {(i, j): loop for i, nest in enumerate(launch.nests) for j, loop in enumerate(nest)}

    def points(self, loops: _Loops) -> int:
        return math.prod([self._loops[place].length for place in loops])

    def moving(self, address: int | None) -> _Loops:
        """Return the loops along which the address changes."""
        return frozenset(
            [place for place, loop in self._loops.items() if address is not None and loop.strides[address]]
        )

    def accumulated_by(self, instruction: Instruction) -> _Loops:
        """Return the loops that the instruction sums over, or carries a value along."""
        match self._launch.kernel.form, instruction.op:
            case Form.ATTENTION, "product":
                return frozenset([(self._launch.nests_with(NestRole.NESTED_SUM)[0], instruction.detail)])
            case Form.RECURRENCE, "reduce":
                return self._with_role(NestRole.STATE)
            case _, "scan" | "carry":
                return self._with_role(NestRole.ORDERED)
        return self._with_role(NestRole.SWEPT) if instruction.op in ACCUMULATIONS else frozenset()

    def _with_role(self, role: NestRole) -> _Loops:
        return frozenset([place for place in self._loops if place[0] in self._launch.nests_with(role)])
