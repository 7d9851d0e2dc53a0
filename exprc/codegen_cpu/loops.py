"""This module emits the loops that all forms use, and moves a kernel's addresses along them.

Each loop has a name, under which the schedule has put its length and strides in the launch arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Operand, Value, smaller
from exprc.codegen_cpu.schedule import Stride, Strides, memory_addresses
from exprc.codegen_cpu.vector_memory import first_lanes
from exprc.codegen_cpu.writer import KernelWriter

# No vector has more lanes than this. Scratch that is padded by so many elements can be accessed without masks.
MAX_LANES = 64

# Offsets gives the current value of each of a kernel's addresses, in elements.
Offsets: TypeAlias = dict[int, Value]


class Axis:
    """An Axis is one loop of the launch, as `Arguments.set_axis` describes it."""

    def __init__(self, writer: KernelWriter, name: str) -> None:
        self.writer = writer
        self.name = name
        self.length = writer.argument(name, "length")

    def stride(self, address: int) -> Value:
        return self.writer.argument(self.name, address)

    def moved(self, offsets: Offsets, addresses: Iterable[int], steps: Value) -> Offsets:
        """Return the offsets after these addresses have taken so many steps along the loop."""
        return offsets | {address: offsets[address] + steps * self.stride(address) for address in addresses}


class VectorAxis(Axis):
    """A VectorAxis is the loop that the lanes of a vector follow.

    `results_vary` says whether accumulated results, such as sums, differ between lanes. `varying` holds the
    instructions whose values do. All others stay scalars, and can be hoisted out of the loop.
    """

    def __init__(self, writer: KernelWriter, name: str, strides: Strides, results_vary: bool = False) -> None:
        super().__init__(writer, name)
        kernel = writer.kernel
        self.strides = strides

        def differs_by_lane(number: int) -> bool:
            if results_vary and kernel.is_accumulated(number):
                return True
            address = kernel.body[number].address
            return address is not None and strides[address] is not Stride.UNIFORM

        self.varying = kernel.depending_on(differs_by_lane)

    def lanes(self, roots: Iterable[int], registers: int = 1) -> int:
        """Return the lanes that fill `registers` vector registers with the widest data that `roots` involve.

        Code that gathers, or that computes positions or indices, gets a single register.
        """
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
        """Emit a loop from `start` to `stop`, whose code `body(index, mask)` writes.

        `body` is called twice: without a mask for whole vectors, and with one for the partial vector at the end. If
        `head` is given, so many elements run first as a partial vector, which lets a caller align the whole ones.
        """
        function = self.writer.function

        def whole_vectors(first: Value) -> Value:
            end = stop - ((stop - first) & (lanes - 1))
            with function.for_range(first, end, lanes, carry=carry) as index:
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
    """Lines is a nest of any number of loops that one flat index walks. As an `Axis`, it is the innermost of them."""

    def __init__(self, writer: KernelWriter, name: str, addresses: Sequence[int]) -> None:
        super().__init__(writer, name)
        self.addresses = addresses

    @contextmanager
    def runs(
        self, offsets: Offsets, start: Value, stop: Value, carry: Sequence[Variable] = ()
    ) -> Iterator[tuple[Offsets, Value]]:
        """Emit a loop over the runs among these lines, and yield each run's first offsets and its length.

        A run is a stretch of lines in which only the innermost loop moves, so only its first line needs divisions.
        """
        line = Variable(start)
        with self.writer.function.repeat(line, *carry) as proceed_if:
            proceed_if(line.value < stop)
            first, inner = self.locate(offsets, line.value)
            count = smaller(stop - line.value, self.length - inner)
            yield first, count
            line.value += count

    @contextmanager
    def each(self, offsets: Offsets, start: Value, stop: Value, carry: Sequence[Variable] = ()) -> Iterator[Offsets]:
        """Emit a loop over the lines from `start` to `stop`, and yield each line's offsets."""
        with self.runs(offsets, start, stop, carry) as (first, count), self.along(first, 0, count, carry) as line:
            yield line

    @contextmanager
    def along(self, offsets: Offsets, start: Operand, stop: Value, carry: Sequence[Variable] = ()) -> Iterator[Offsets]:
        """Emit a loop over lines within the run that begins at `offsets`, and yield each line's offsets."""
        with self.writer.function.for_range(start, stop, carry=carry) as step:
            yield self.moved(offsets, self.addresses, step)

    def locate(self, offsets: Offsets, line: Value) -> tuple[Offsets, Value]:
        """Return the offsets of the line with this flat index, and its place in the innermost loop."""
        writer, function = self.writer, self.writer.function
        inner, rest = line % self.length, Variable(line / self.length)
        inside = self.moved(offsets, self.addresses, inner)
        moving = {address: Variable(inside[address]) for address in self.addresses}
        table, row_words = writer.table(self.name), 1 + len(writer.kernel.swept)
        with function.for_range(0, writer.argument(self.name, "depth"), carry=[rest, *moving.values()]) as depth:
            row = table.offset(depth * row_words, I64)
            length = function.load(I64, row)
            digit = rest.value % length
            for address, offset in moving.items():
                offset.value += digit * function.load(I64, row.offset(1 + address, I64))
            rest.value /= length
        return offsets | {address: offset.value for address, offset in moving.items()}, inner
