"""The frame around a kernel's code: its signature, its launch arguments, and the loops that all forms use.

Every kernel is `void run(i64* arguments, i64* frame, i64 task, i8* scratch)`. The arguments are fixed for
a plan. The frame holds what changes from call to call: the addresses of arrays, and scalars.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from exprc.codegen_cpu.llvm.builder import Module, Variable
from exprc.codegen_cpu.llvm.values import I64, POINTER, U64, Operand, Type, Value, smaller
from exprc.codegen_cpu.schedule import Name, Stride, Strides, memory_addresses
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.vector_memory import first_lanes
from exprc.ir.kernel.kernel import Kernel

ENTRY = "run"
FAULT_WORD = 0  # of the frame
MAX_LANES = 64

Offsets: TypeAlias = dict[int, Value]  # each address's value, in elements


class KernelWriter:
    def __init__(self, kernel: Kernel, target: Target, max_unroll: int) -> None:
        self.kernel = kernel
        self.target = target
        self.max_unroll = max_unroll
        self.module = Module(target)
        self.function = self.module.function(ENTRY, None, POINTER, POINTER, I64, POINTER)
        self._arguments, self.frame, self.task, self.scratch = self.function.parameters
        self._read: dict[Name, Value] = {}
        self._buffers: dict[int | str, Value] = {}

    @property
    def argument_names(self) -> tuple[Name, ...]:
        return tuple(self._read)

    def argument(self, *name: str | int) -> Value:
        if name not in self._read:
            with self.function.at_entry():
                self._read[name] = self.function.load(I64, self._arguments.offset(len(self._read), I64))
        return self._read[name]

    def table(self, name: str) -> Value:
        return self._arguments.offset(self.argument("tables") + self.argument(name, "table"), I64)

    def frame_word(self, type: Type, *name: str | int) -> Value:
        with self.function.at_entry():
            return self.function.load(type, self.frame.offset(self.argument(*name), I64))

    def buffer(self, name: int | str) -> Value:
        if name not in self._buffers:
            with self.function.at_entry():
                self._buffers[name] = self.frame_word(POINTER, "word", name).offset(self.argument("start", name))
        return self._buffers[name]

    def split_task(self, *counts: str) -> list[Value]:
        """The task's number as digits, least significant first. The last digit has no bound."""
        digits, rest = [], self.task.to(U64)
        for name in counts:
            count = self.argument(name).to(U64)
            digits.append((rest % count).to(I64))
            rest /= count
        return [*digits, rest.to(I64)]

    def block(self, number: Value, size: str, total: Value) -> tuple[Value, Value]:
        """The start and stop of one of the blocks that cover `total`."""
        start = number * self.argument(size)
        return start, smaller(start + self.argument(size), total)


class Axis:
    """One loop of the launch."""

    def __init__(self, writer: KernelWriter, name: str) -> None:
        self.writer = writer
        self.name = name
        self.length = writer.argument(name, "length")

    def stride(self, address: int) -> Value:
        return self.writer.argument(self.name, address)

    def moved(self, offsets: Offsets, addresses: Iterable[int], steps: Value) -> Offsets:
        return offsets | {address: offsets[address] + steps * self.stride(address) for address in addresses}


class VectorAxis(Axis):
    """The loop that lanes run along. `results_vary` says whether folds and products differ between lanes."""

    def __init__(self, writer: KernelWriter, name: str, strides: Strides, results_vary: bool = False) -> None:
        super().__init__(writer, name)
        kernel = writer.kernel
        self.strides = strides
        self.varying = kernel.depending_on(
            lambda number: (
                (results_vary and kernel.is_accumulated(number))
                or ((address := kernel.body[number].address) is not None and strides[address] is not Stride.UNIFORM)
            )
        )

    def lanes(self, roots: Iterable[int], registers: int = 1) -> int:
        """Lanes for `registers` vectors of the widest data that `roots` involve. Gathers and positions get one."""
        kernel, roots = self.writer.kernel, list(roots)
        used = [kernel.body[n] for n in kernel.reached(roots, kernel.is_accumulated) if n in self.varying]
        size = max([x.dtype.size for x in used if x.op == "load"] + [kernel.body[n].dtype.size for n in roots])
        if any(x.dtype.size >= 4 for x in used):
            size = max(size, 4)
        is_scattered = any(self.strides[address] is Stride.ANY for address in memory_addresses(kernel))
        if is_scattered or any(x.op in ("position", "combine") for x in used):
            size, registers = max(size, 4), 1
        return min(registers * self.writer.target.vector_bytes // size, MAX_LANES)

    def each_vector(
        self,
        start: Value,
        stop: Value,
        lanes: int,
        body: Callable[[Value, Value | None], None],
        carry: Sequence[Variable] = (),
        head: Value | None = None,
    ) -> None:
        """Call `body(index, mask)` for whole vectors and a masked tail, after a masked `head` if there is one."""
        function = self.writer.function

        def whole_vectors(first: Value) -> Value:
            end = stop - (stop - first & lanes - 1)
            with function.count(first, end, lanes, carry=carry) as index:
                body(index, None)
            return end

        if head is None:
            end = whole_vectors(start)
            with function.when(end < stop, *carry):
                body(end, first_lanes(stop - end, lanes))
            return
        # The head and the tail share one copy of the masked code.
        index, count = Variable(start), Variable(smaller(head, stop - start))
        with function.repeat(index, count, *carry) as proceed_if:
            with function.when(count.value > 0, *carry):
                body(index.value, first_lanes(count.value, lanes))
            index.value = whole_vectors(index.value + count.value)
            count.value = stop - index.value
            proceed_if(count.value > 0)


class Lines(Axis):
    """Any number of loops, walked by one flat index. As an `Axis`, it is the innermost of them."""

    def __init__(self, writer: KernelWriter, name: str, addresses: Sequence[int]) -> None:
        super().__init__(writer, name)
        self.addresses = addresses

    @contextmanager
    def runs(
        self, offsets: Offsets, start: Value, stop: Value, carry: Sequence[Variable] = ()
    ) -> Iterator[tuple[Offsets, Value]]:
        """Each stretch of lines in which only the innermost loop moves: its first offsets, and its length."""
        line = Variable(start)
        with self.writer.function.repeat(line, *carry) as proceed_if:
            proceed_if(line.value < stop)
            first, inner = self.locate(offsets, line.value)
            count = smaller(stop - line.value, self.length - inner)
            yield first, count
            line.value += count

    @contextmanager
    def each(self, offsets: Offsets, start: Value, stop: Value, carry: Sequence[Variable] = ()) -> Iterator[Offsets]:
        with self.runs(offsets, start, stop, carry) as (first, count), self.along(first, 0, count, carry) as line:
            yield line

    @contextmanager
    def along(self, offsets: Offsets, start: Operand, stop: Value, carry: Sequence[Variable] = ()) -> Iterator[Offsets]:
        """Lines within one run."""
        with self.writer.function.count(start, stop, carry=carry) as step:
            yield self.moved(offsets, self.addresses, step)

    def locate(self, offsets: Offsets, line: Value) -> tuple[Offsets, Value]:
        """The offsets of a line, and its place in the innermost loop."""
        writer, function = self.writer, self.writer.function
        inner, rest = line % self.length, Variable(line / self.length)
        inside = self.moved(offsets, self.addresses, inner)
        moving = {address: Variable(inside[address]) for address in self.addresses}
        table, row_words = writer.table(self.name), 1 + len(writer.kernel.swept)
        with function.count(0, writer.argument(self.name, "depth"), carry=[rest, *moving.values()]) as depth:
            row = table.offset(depth * row_words, I64)
            length = function.load(I64, row)
            digit = rest.value % length
            for address, offset in moving.items():
                offset.value += digit * function.load(I64, row.offset(1 + address, I64))
            rest.value /= length
        return offsets | {address: offset.value for address, offset in moving.items()}, inner
