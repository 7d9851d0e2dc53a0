"""This module writes a scatter whose indices pick single elements, as those of a histogram do.

Two lanes of a vector may pick the same element. So a *block* of turns takes two passes. The first works in vectors, and
leaves each turn's pointer and term in scratch. The second makes the updates one by one. A turn that must not store
gets a pointer to a spare word, so that pass has no branch.
"""

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, POINTER, Value, smaller
from exprc.codegen_cpu.loops import MAX_LANES, Lines, VectorAxis
from exprc.codegen_cpu.scatter.destinations import is_in_part
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, spell, to_memory
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.scatter import update_of

BLOCK = 32  # in turns. On Zen 5, blocks of 16 were slower in the cache, and those of 128 outside it.
# A task that has only a part of the table mispredicts the end of each second pass, and so takes longer blocks.
LONG_BLOCK = 256
# The updates of this many lines alternate. Where an index repeats, each then waits for the one before it far less.
INTERLEAVED_LINES = 4
_UNROLLED = 4
# Without prefetching, memory would be idle during each second pass, which took half as long again on Zen 5.
_PREFETCHED_TURNS = 512
_ARRAY_BYTES = 8 * (LONG_BLOCK + MAX_LANES)  # A line has two such arrays in scratch: its pointers and its terms.
SCRATCH_BYTES = CACHE_LINE + (INTERLEAVED_LINES + 1) * 2 * _ARRAY_BYTES  # The last slot is for `_kept_turns`.


class ElementsVariant(FrozenRecord):
    """This variant takes a few lines at a time through each block of turns. A line is one independent point."""

    strides: Strides  # These run along the innermost loop of turns.

    def write(self, writer: KernelWriter) -> None:
        kernel, function, launch = writer.kernel, writer.function, Scope.of_launch(writer)
        axis = VectorAxis(writer, "vector", self.strides)
        runs, lines = Lines(writer, "runs", kernel.addresses), Lines(writer, "lines", kernel.addresses)
        part, tile = writer.task_coordinates("parts")
        first_line, stop_line = writer.block_range(tile, "height", writer.argument("line_count"))
        passes, block = _Passes(writer, axis, part), writer.argument("block")
        with (
            runs.each(launch.offsets, function.constant(I64, 0), writer.argument("run_count")) as run,
            lines.runs(run, first_line, stop_line) as (offsets, line_count),
            function.for_range(0, line_count, INTERLEAVED_LINES) as group,
            function.for_range(0, axis.length, block) as start,
        ):
            turn_count, slots = smaller(axis.length - start, block), smaller(line_count - group, INTERLEAVED_LINES)
            with function.for_range(0, slots) as slot:
                line = launch.at(lines.moved(offsets, kernel.addresses, group + slot))
                passes.evaluate(line, slot, start, turn_count)
            passes.update(slots, turn_count)


class _Passes:
    """This emits the two passes over a block. Each of the lines that go together has a *slot* in scratch."""

    def __init__(self, writer: KernelWriter, axis: VectorAxis, part: Value) -> None:
        update = update_of(writer.kernel)
        assert update is not None
        self._writer, self._function, self._axis, self._part, self._update = writer, writer.function, axis, part, update
        self._dtype = writer.kernel.buffers[update.store.buffer]
        self._element = memory_type(self._dtype)
        # A term that is assigned is kept as it will be stored, and any other as it is computed.
        self._term_dtype = self._dtype.arithmetic if update.op else self._dtype
        self._term_type = memory_type(self._term_dtype)
        self._spare = writer.scratch
        self._function.store(self._function.constant(I64, 0), self._spare)

    def _places(self, slot: Value | int, turn: Value) -> tuple[Value, Value]:
        """Return where a turn's pointer and its term are in scratch."""
        pointers = self._writer.scratch.offset(slot * (2 * _ARRAY_BYTES) + CACHE_LINE)
        return pointers.offset(turn, I64), pointers.offset(_ARRAY_BYTES).offset(turn, self._term_type)

    def evaluate(self, line: Scope, slot: Value, start: Value, count: Value) -> None:
        """Emit the first pass, which also pads the block with spare turns up to a whole vector."""
        writer, function, (store, term, _, _) = self._writer, self._function, self._update
        roots = [term, store.displacement, store.guard]
        line.hoist(roots, self._axis.varying)
        lanes = max(self._axis.lanes(roots), _UNROLLED)
        table = writer.buffer(store.buffer).offset(line.offsets[store.address], self._element)  # No turn moves this.

        def body(index: Value, mask: Value | None) -> None:
            scope = line.prefetching(lambda address: _PREFETCHED_TURNS).vector(self._axis, index, lanes, mask)
            terms, displacements = scope.get_vector(term), scope.get_vector(store.displacement)
            is_stored = Variable(
                scope.get_vector(store.guard) if mask is None else scope.get_vector(store.guard) & mask
            )
            with function.when(writer.argument("parts") > 1, is_stored):
                is_stored.value &= is_in_part(writer, displacements, self._part)
            pointers = is_stored.value.select(table.offset(displacements, self._element).to(I64), self._spare.to(I64))
            pointer_place, term_place = self._places(slot, index - start)
            function.store(pointers, pointer_place)
            function.store(to_memory(terms, self._term_dtype), term_place)

        self._axis.each_vector(start, start + count, lanes, body)

    def update(self, slots: Value, count: Value) -> None:
        """Emit the second pass."""
        function, is_shared_out = self._function, self._writer.argument("parts") > 1
        with function.when(slots.equals(INTERLEAVED_LINES) & ~is_shared_out) as otherwise:
            with function.for_range(0, count) as turn:
                for number in range(INTERLEAVED_LINES):
                    self._update_one(number, turn)
            otherwise()
            with function.for_range(0, slots) as slot:
                kept, kept_slot = Variable(count), Variable(slot)
                with function.when(is_shared_out, kept, kept_slot):
                    kept.value, kept_slot.value = self._kept_turns(slot, count), slot.like(INTERLEAVED_LINES)
                with function.for_range(0, kept.value, _UNROLLED) as turn:
                    for step in range(_UNROLLED):
                        self._update_one(kept_slot.value, turn + step)

    def _kept_turns(self, slot: Value, count: Value) -> Value:
        """Copy the turns that store to the last slot and return how many they are, as most belong to other parts."""
        function, spare = self._function, self._spare.to(I64)
        kept = Variable(count.like(0))
        with function.for_range(0, count, carry=[kept]) as turn:
            sources, targets = self._places(slot, turn), self._places(INTERLEAVED_LINES, kept.value)
            pointer = function.load(I64, sources[0])
            function.store(pointer, targets[0])
            function.store(function.load(self._term_type, sources[1]), targets[1])
            kept.value += pointer.differs(spare).to(I64)
        function.store(spare.splat(_UNROLLED), self._places(INTERLEAVED_LINES, kept.value)[0])
        return kept.value

    def _update_one(self, slot: Value | int, turn: Value) -> None:
        function, op = self._function, self._update.op
        pointer_place, term_place = self._places(slot, turn)
        pointer, stored = function.load(POINTER, pointer_place), function.load(self._term_type, term_place)
        if op:
            before = from_memory(function.load(self._element, pointer), self._dtype)
            stored = to_memory(spell(op, [before, from_memory(stored, self._term_dtype)]), self._dtype)
        function.store(stored, pointer)
