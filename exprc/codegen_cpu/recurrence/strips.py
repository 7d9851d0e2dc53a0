"""This module writes the recurrence form with the lanes across lines.

A task takes a strip of lines through all the steps, a block of steps at a time. A vector of lines keeps its carries in
registers during a block, and in scratch between two. With an inner loop, they are always in scratch.

No vector is partial: the last one of a loop overlaps the one before it, and stores some of the same values again. That
is safe because a recurrence never writes what it reads.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import Value, smaller
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, register_type, spell, to_memory
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.recurrence import recurrence_parts


class StripRecurrenceVariant(FrozenRecord):
    """This variant takes a vector of lines through a block of steps at a time."""

    lanes: int
    strides: Strides  # These run along the lanes.
    inner_addresses: tuple[int, ...]  # These move along the inner loop.

    def write(self, writer: KernelWriter) -> None:
        _StripWriter(writer, self).write()

    def by_inner(self, kernel: Kernel) -> frozenset[int]:
        """Return the instructions that differ along the inner loop."""
        return kernel.depending_on(lambda n: kernel.is_accumulated(n) or kernel.body[n].address in self.inner_addresses)

    def held(self, kernel: Kernel) -> list[int]:
        """Return what scratch holds for each point of the inner loop: the carries, and floats that no step changes."""
        parts, by_inner = recurrence_parts(kernel), self.by_inner(kernel)

        def is_constant(number: int) -> bool:
            return number not in parts.changing and number in by_inner and kernel.body[number].dtype.kind == "f"

        read = kernel.reached(parts.state_roots, lambda number: is_constant(number) or number in parts.starts)
        return [*parts.starts, *filter(is_constant, read)]


class _StripWriter:
    def __init__(self, writer: KernelWriter, variant: StripRecurrenceVariant) -> None:
        self.writer, self.function, self.kernel, self.variant = writer, writer.function, writer.kernel, variant
        self.parts, self.lanes, self.held = recurrence_parts(self.kernel), variant.lanes, variant.held(self.kernel)
        self.axis = VectorAxis(writer, "vector", variant.strides)
        self.steps, self.inner = Axis(writer, "steps"), Axis(writer, "inner")
        self.swept = [address for address in self.kernel.addresses if self.kernel.swept[address]]
        across, self.down = writer.task_coordinates("tiles_across")
        self.left, self.right = writer.block_range(across, "width", self.axis.length)

    def write(self) -> None:
        writer, parts, launch = self.writer, self.parts, Scope.of_launch(self.writer)
        first_line, stop_line = writer.block_range(self.down, "height", writer.argument("line_count"))
        with Lines(writer, "lines", self.kernel.addresses).each(launch.offsets, first_line, stop_line) as offsets:
            strip, block = launch.at(offsets), writer.argument("block")
            with self._each_vector(strip) as (vector, states), self._each_state(vector, states) as (scope, state):
                self._save(state, {number: scope.get(parts.starts.get(number, number)) for number in self.held})
            with (
                self.function.for_range(0, self.steps.length, block) as first,
                self._each_vector(strip) as (vector, states),
            ):
                write_block = self._write_block_with_sums if parts.sums else self._write_block
                write_block(vector, states, first, smaller(first + block, self.steps.length))
            if self.kernel.kept_stores:
                with self._each_vector(strip) as (vector, states), self._each_state(vector, states) as (scope, state):
                    scope.values.update(self._restore(state))
                    scope.store(self.kernel.kept_stores)

    def _write_block(self, vector: Scope, state: Value, first: Value, stop: Value) -> None:
        parts = self.parts
        carries = {number: Variable(value) for number, value in self._restore(state).items()}
        vector.hoist(parts.state_roots, parts.changing)
        with self.function.for_range(first, stop, carry=[*carries.values()]) as step:
            scope = vector.at(self.steps.moved(vector.offsets, self.swept, step))
            scope.values.update({number: carry.value for number, carry in carries.items()})
            for number, carry in carries.items():
                carry.value = scope.get(parts.updates[number])
            scope.store(parts.state_stores)
        self._save(state, {number: carry.value for number, carry in carries.items()})

    def _write_block_with_sums(self, vector: Scope, states: Value, first: Value, stop: Value) -> None:
        parts, function = self.parts, self.function
        with function.for_range(first, stop) as step:
            outer = vector.at(self.steps.moved(vector.offsets, self.swept, step))
            outer.hoist(parts.state_roots, self.variant.by_inner(self.kernel))
            types = {number: register_type(self.kernel.body[number].dtype).vector(self.lanes) for number in parts.sums}
            totals = {number: Variable(function.constant(type, 0)) for number, type in types.items()}
            with self._each_state(outer, states, totals.values()) as (scope, state):
                scope.values.update(self._restore(state))
                self._save(state, {carry: scope.get(update) for carry, update in parts.updates.items()})
                for number, total in totals.items():
                    total.value = spell("add", [total.value, scope.get_vector(parts.sums[number])])
                scope.store(parts.state_stores)
            outer.values.update({number: total.value for number, total in totals.items()})
            outer.store(parts.sum_stores)

    @contextmanager
    def _each_vector(self, strip: Scope) -> Iterator[tuple[Scope, Value]]:
        """Emit a loop over the strip's vectors, and yield the scope of each with a pointer to its states."""
        with self.function.for_range(self.left, self.right, self.lanes) as line:
            states = self.writer.scratch.offset((line - self.left) * self.inner.length * self._state_bytes())
            if self.lanes == 1:
                yield strip.at(self.axis.moved(strip.offsets, self.kernel.addresses, line)), states
            else:
                yield strip.vector(self.axis, smaller(line, self.axis.length - self.lanes), self.lanes, None), states

    @contextmanager
    def _each_state(self, outer: Scope, states: Value, carry: Iterable[Variable] = ()) -> Iterator[tuple[Scope, Value]]:
        """Emit the inner loop if the kernel has one, and yield the scope of each point with a pointer to its state."""
        if not self.parts.sums:
            yield outer, states
            return
        with self.function.for_range(0, self.inner.length, carry=list(carry)) as inner:
            scope = outer.at(self.inner.moved(outer.offsets, self.variant.inner_addresses, inner))
            yield scope, states.offset(inner * (self.lanes * self._state_bytes()))

    def _state_bytes(self, before: int | None = None) -> int:
        """Return the bytes that one line holds for one point of the inner loop, or those before one value of them."""
        numbers = self.held if before is None else self.held[: self.held.index(before)]
        return sum(self.kernel.body[number].dtype.size for number in numbers)

    def _save(self, state: Value, values: dict[int, Value]) -> None:
        for number, value in values.items():
            stored = to_memory(value.splat(self.lanes), self.kernel.body[number].dtype)
            self.function.store(stored, state.offset(self.lanes * self._state_bytes(number)))

    def _restore(self, state: Value) -> dict[int, Value]:
        values = {}
        for number in self.held:
            dtype, place = self.kernel.body[number].dtype, state.offset(self.lanes * self._state_bytes(number))
            values[number] = from_memory(self.function.load(memory_type(dtype).vector(self.lanes), place), dtype)
        return values
