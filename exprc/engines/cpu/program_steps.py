"""This module encodes a program's loops, branches and host calls as instructions for the native launcher."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_cpu.runtime import structs
from exprc.codegen_cpu.runtime.control_flow import Opcode
from exprc.codegen_cpu.runtime.structs import FIRST_ARGUMENT_WORD
from exprc.codegen_cpu.writer import FAULT_WORD
from exprc.engines.cpu.plan_tables import FrameWords, byte_span
from exprc.ir.program import Block, Host, If, Layout, Loop, Plan, Program, Step, Swap, all_steps
from exprc.support.sizes import round_up

# This adds the steps of a plan's kernels, whose arrays and scalars are in these words, and returns how many kernels.
AddPlan = Callable[[Plan, FrameWords], int]
# If the program is being timed, this adds the step that ends the time of a host call, or with None of the time before.
AddLap = Callable[[Host | None], None]


class ProgramFrame:
    """A ProgramFrame gives each slot and constant of a program a word, and each array of its own a place in the arena.

    The launcher fills in the words of the arguments, the constants and the results, which come first and in that order.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        argument_count = len(program.call.arguments)
        self.constants = [constant for block in program.blocks() for constant in block.plan.constants]
        own = [slot for slot in range(argument_count, len(program.slots)) if slot not in program.results]
        self._first_constant = FIRST_ARGUMENT_WORD + argument_count
        numbers = itertools.count(self._first_constant + len(self.constants))
        self.words = {slot: FIRST_ARGUMENT_WORD + slot for slot in range(argument_count)}
        self.words |= {slot: next(numbers) for slot in (*program.results, *own)}
        loops = [step for step in all_steps(program.steps) if isinstance(step, Loop)]
        self.limit_words = {loop.counter: next(numbers) for loop in loops}  # Each holds a loop's number of trips.
        self.size = round_up(8 * next(numbers), 64)  # in bytes, with the arrays
        self.offsets: dict[int, int] = {}
        for slot in own:
            if isinstance(layout := program.slots[slot], Layout):
                self.offsets[slot] = self.size
                self.size += round_up(layout.nbytes, 64)

    def take_words(self, block: Block) -> FrameWords:
        """Return the words of a block's plan. Each block must ask once, in the order of `Program.blocks`."""
        first, count = self._first_constant, len(block.plan.constants)
        self._first_constant += count
        arguments = [*(self.words[slot] for slot in block.arguments), *range(first, first + count)]
        return FrameWords(arguments, [self.words[slot] for slot in block.results])


class ProgramEncoder:
    """An encoder appends a program's instructions to `steps`, among the steps that `add_plan` appends there."""

    def __init__(self, frame: ProgramFrame, steps: list[list[int]], add_plan: AddPlan, add_lap: AddLap) -> None:
        self._frame = frame
        self._steps = steps
        self._add_plan = add_plan
        self._add_lap = add_lap
        self.host_calls: list[_HostCall] = []  # The instructions hold their addresses, so they must be kept alive.

    def encode(self) -> None:
        for slot, offset in self._frame.offsets.items():
            self._emit(Opcode.POINT, self._frame.words[slot], offset)
        self._encode(self._frame.program.steps, is_resumable=False)

    def _emit(self, opcode: Opcode, word: int = 0, operand: int = 0, target: int = 0) -> list[int]:
        self._steps.append(structs.INSTRUCTION.pack(opcode=opcode, word=word, operand=operand, target=target, unused=0))
        return self._steps[-1]

    def _land(self, *jumps: list[int]) -> None:
        """Make the next step the target of these instructions."""
        for jump in jumps:
            jump[structs.INSTRUCTION.fields["target"]] = len(self._steps)

    def _encode(self, steps: Sequence[Step], is_resumable: bool) -> None:
        words = self._frame.words
        for step in steps:
            match step:
                case Block(plan):
                    self._emit(Opcode.COUNT, operand=self._add_plan(plan, self._frame.take_words(step)))
                case Host():
                    self.host_calls.append(_HostCall(step, self._frame, is_resumable))
                    self._add_lap(None)
                    self._emit(Opcode.HOST, operand=id(self.host_calls[-1]))
                    self._add_lap(step)
                case Swap(first, second):
                    self._emit(Opcode.SWAP, words[first], words[second])
                case If(condition, if_true, if_false):
                    to_true = self._emit(Opcode.JUMP_IF_BYTE, words[condition])
                    to_false = self._emit(Opcode.JUMP)
                    self._land(to_true)
                    self._encode(if_true, is_resumable)
                    to_end = self._emit(Opcode.JUMP)
                    self._land(to_false)
                    self._encode(if_false, is_resumable)
                    self._land(to_end)
                case Loop():
                    self._encode_loop(step, is_resumable)

    def _encode_loop(self, loop: Loop, is_in_resumable: bool) -> None:
        """Inside a resumable loop, a failure belongs to that loop's trip, so no inner loop catches it."""
        words = self._frame.words
        counter, limit = words[loop.counter], self._frame.limit_words[loop.counter]
        catches = loop.resumable and not is_in_resumable
        self._emit(Opcode.SET, counter, 0)
        if loop.limit is None:
            self._emit(Opcode.SET, limit, loop.length or 0)
        else:
            self._emit(Opcode.LOAD, limit, words[loop.limit])
        exits = [self._emit(Opcode.CATCH, operand=loop.interruptible)] if catches else []
        start = len(self._steps)
        exits.append(self._emit(Opcode.JUMP_IF_REACHED, counter, limit))
        if loop.stop is not None:
            exits.append(self._emit(Opcode.JUMP_IF_BYTE, words[loop.stop]))
        self._emit(Opcode.POLL)
        self._encode(loop.steps, is_in_resumable or catches)
        self._emit(Opcode.ADD, counter, 1)
        self._emit(Opcode.JUMP, target=start)
        self._land(*exits)
        if catches:
            self._emit(Opcode.CATCH)


class _HostCall:
    """The launcher calls this with the address of its frame. In a resumable loop, an error only ends the loop."""

    def __init__(self, step: Host, frame: ProgramFrame, is_resumable: bool) -> None:
        self._function = step.call.function
        self._is_resumable = is_resumable
        self._arguments, self._results = (
            [_view_maker(frame.words[slot], frame.program.layout(slot)) for slot in slots]
            for slots in (step.arguments, step.results)
        )

    def __call__(self, frame: int) -> None:
        try:
            values = self._function(*[view(frame, False) for view in self._arguments])
        except Exception:
            if not self._is_resumable:
                raise
            ctypes.c_int64.from_address(frame + 8 * FAULT_WORD).value = -1
            return
        for view, value in zip(self._results, values, strict=True):
            view(frame, True)[...] = value


def _view_maker(word: int, layout: Layout) -> Callable[[int, bool], NDArray[Any]]:
    """Return what gives a view of the array whose address is in a word of a frame. That must not outlive the call."""
    shape, dtype = layout.shape, layout.dtype.numpy
    if not layout.size:
        return lambda frame, writable: np.empty(shape, dtype)
    low, high = byte_span(layout)
    span, strides = ctypes.c_char * (high - low + 1), [stride * layout.dtype.size for stride in layout.strides]

    def view(frame: int, writable: bool) -> NDArray[Any]:
        memory = memoryview(span.from_address(ctypes.c_uint64.from_address(frame + 8 * word).value + low))
        return np.ndarray(shape, dtype, memory if writable else memory.toreadonly(), -low, strides)

    return view
