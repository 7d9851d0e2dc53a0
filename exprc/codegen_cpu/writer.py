"""This module writes the function around a kernel's code, and reads the kernel's launch arguments.

Every kernel is `void run(i64* arguments, i64* frame, i64 task, i8* scratch)`, and one call does one task. The arguments
are fixed when a plan is loaded. The frame holds what changes from call to call, which is the addresses of arrays and
the scalars. The scratch is memory that belongs to the calling thread.
"""

from __future__ import annotations

from exprc.codegen_cpu.llvm.builder import Module
from exprc.codegen_cpu.llvm.values import I64, POINTER, U64, Type, Value, smaller
from exprc.codegen_cpu.schedule import Name
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel

ENTRY = "run"  # Every kernel's function has this name.
FAULT_WORD = 0  # A kernel reports a `Fault` by writing its code to this word of the frame.


class KernelWriter:
    """A KernelWriter holds the LLVM function of one kernel while a variant writes its body.

    Launch arguments take their places in the order in which the code first asks for them.
    """

    def __init__(self, kernel: Kernel, target: Target, max_unroll: int) -> None:
        self.kernel = kernel
        self.target = target
        self.max_unroll = max_unroll
        self.module = Module(target)
        self.function = self.module.function(ENTRY, None, POINTER, POINTER, I64, POINTER)
        self._arguments, self.frame, self.task, self.scratch = self.function.parameters
        self._loaded_arguments: dict[Name, Value] = {}
        self._buffers: dict[int | str, Value] = {}

    @property
    def argument_names(self) -> tuple[Name, ...]:
        return tuple(self._loaded_arguments)

    def argument(self, *name: str | int) -> Value:
        """Return the launch argument of this name. It is loaded once, at the function's entry."""
        if name not in self._loaded_arguments:
            with self.function.at_entry():
                self._loaded_arguments[name] = self.function.load(
                    I64, self._arguments.offset(len(self._loaded_arguments), I64)
                )
        return self._loaded_arguments[name]

    def table(self, name: str) -> Value:
        """Return a pointer to the table of outer loops that `Arguments.set_lines` stored under this name."""
        return self._arguments.offset(self.argument("tables") + self.argument(name, "table"), I64)

    def frame_word(self, type: Type, *name: str | int) -> Value:
        """Load the word of the frame whose number is in the launch argument of this name."""
        with self.function.at_entry():
            return self.function.load(type, self.frame.offset(self.argument(*name), I64))

    def buffer(self, name: int | str) -> Value:
        """Return a pointer to the kernel's buffer of this number, or for "shared" to the memory that tasks share."""
        if name not in self._buffers:
            with self.function.at_entry():
                self._buffers[name] = self.frame_word(POINTER, "word", name).offset(self.argument("start", name))
        return self._buffers[name]

    def task_coordinates(self, *counts: str) -> list[Value]:
        """Return the task's place in a grid, with the coordinate that changes fastest first.

        `counts` names the arguments that hold the grid's lengths. One more coordinate comes last, and has no bound.
        """
        digits, rest = [], self.task.to(U64)
        for name in counts:
            count = self.argument(name).to(U64)
            digits.append((rest % count).to(I64))
            rest /= count
        return [*digits, rest.to(I64)]

    def block_range(self, number: Value, size: str, total: Value) -> tuple[Value, Value]:
        """Return the start and stop of block `number`, where blocks as long as the argument `size` cover `total`."""
        start = number * self.argument(size)
        return start, smaller(start + self.argument(size), total)
