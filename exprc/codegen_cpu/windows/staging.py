"""This module has what both windowed variants share: the axes of a block, and the loops that fill scratch with it.

A block's axes are slides. The lanes run along the last, and a *tile* is unrolled along the one before it, so that one
load serves all the tile's windows that cover its pixel. In scratch, the lanes' axis is contiguous. If it has a step,
the pixels are dealt out into that many *phases*, so that every load of a sweep is contiguous too.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import BOOL, I32, I64, Operand, Value, larger, smaller
from exprc.codegen_cpu.loops import Axis, VectorAxis
from exprc.codegen_cpu.schedule import Stride, Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, to_memory
from exprc.codegen_cpu.windows.margins import leaves_outside
from exprc.codegen_cpu.windows.slides import Role
from exprc.codegen_cpu.windows.terms import Condition, terms_of
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.kernel import Store


class Blocking(FrozenRecord):
    """A Blocking is all that the code of a windowed variant depends on."""

    roles: tuple[Role, ...]  # There is one for each address.
    moved: tuple[tuple[int, ...], ...]  # These are the addresses that move along each axis of a block.
    strides: Strides  # These run along the lanes from window to window, and the next from pixel to pixel.
    pixel_strides: Strides
    inside: tuple[tuple[Condition, ...], ...]  # Along each axis, these hold away from the padding.
    lines_per_window: int  # Each vector of windows prefetches so many lines of the image.
    staged_lanes: int  # So many elements fill a register.
    lanes: int  # A sweep works on so many, which is more if it has no tile.
    chunk: int  # Scratch holds so many windows along the lanes.
    phases: int  # This is the step along the lanes.
    phase_pitch: int  # So many elements of scratch lie between phases.
    # These describe the unrolled axis.
    tile: int
    width: int
    step: int
    dilation: int

    @property
    def pitch(self) -> int:
        """Return the elements of scratch between neighbouring pixels of the unrolled axis."""
        return self.phases * self.phase_pitch

    def readers(self, tile: int) -> dict[int, list[tuple[int, int]]]:
        """Return the position and the place of each read of a pixel by a tile, for its pixels in rising order."""
        reads: dict[int, list[tuple[int, int]]] = {}
        for position in range(tile):
            for place in range(self.width):
                reads.setdefault(position * self.step + place * self.dilation, []).append((position, place))
        return dict(sorted(reads.items()))


class Run(NamedTuple):
    """A Run is the windows that a block has along one axis."""

    start: Value
    length: Value


class _Row(NamedTuple):
    """A Row is what is staged along the unrolled axis for one vector."""

    name: str  # The loops are those of the "pixels" or the "positions".
    role: Role
    phases: int
    element: Value  # Its first vector goes here in scratch.
    length: Value
    needs_margins: Value  # Otherwise scratch has the pixels in the padding already.


class BlockWriter:
    """This is the base class of the windowed variants' writers."""

    prefetch: Callable[[Scope], None]  # A writer sets this for each block, from `prefetcher`.

    def __init__(self, writer: KernelWriter, blocking: Blocking, results_vary: bool) -> None:
        self.writer, self.blocking = writer, blocking
        self.kernel, self.function = writer.kernel, writer.function
        terms = terms_of(writer.kernel, blocking.roles)
        assert terms is not None
        self.terms = terms
        self.last = len(blocking.moved) - 1  # This is the number of the lanes' axis.
        self.axes = [Axis(writer, f"positions{number}") for number in range(self.last)]
        self.vector_axis = VectorAxis(writer, f"positions{self.last}", blocking.strides, results_vary)

    def lanes_below(self, count: Value, lanes: int) -> Value:
        """Return a mask of the first `count` lanes, which may be none or more than all."""
        return self.function.sequence(I32, range(lanes)) < smaller(count, lanes).to(I32)

    def changing_from(self, first_axis: int) -> frozenset[int]:
        """Return the accumulations, and the instructions that change along the axes from this one to the unrolled."""
        kernel, moved = self.kernel, {address for each in self.blocking.moved[first_axis:-1] for address in each}
        return kernel.depending_on(lambda n: kernel.is_accumulated(n) or kernel.body[n].address in moved)

    def moved(self, scope: Scope, axis: Axis, number: int, steps: Value) -> Scope:
        return scope.at(axis.moved(scope.offsets, self.blocking.moved[number], steps))

    def scratch(self, number: int, element: Operand) -> Value:
        """Return a pointer into the scratch that holds a part."""
        with self.function.at_entry():
            start = self.writer.scratch.offset(self.writer.argument("scratch", str(number)))
        return start.offset(element, memory_type(self.kernel.body[number].dtype))

    def load(self, number: int, element: Value, further: int, lanes: int) -> Value:
        """Load a part from scratch, at a constant distance from an element."""
        dtype = self.kernel.body[number].dtype
        pointer = self.scratch(number, element).offset(further, memory_type(dtype))
        return from_memory(self.function.load(memory_type(dtype).vector(lanes), pointer), dtype)

    def place_offset(self, rolled_place: Value) -> Value:
        """Return how far in scratch a place along the axes that are not unrolled is from a window's first."""
        return self.function.load(I64, self.writer.table("place_offsets").offset(rolled_place, I64))

    @contextlib.contextmanager
    def walk(self, scope: Scope, name: str, number: int, start: Operand, stop: Value) -> Iterator[tuple[Scope, Value]]:
        """Emit a loop over the positions or pixels of an axis, counted from the scope's, and yield each with its index.

        The offsets are carried from one to the next, since LLVM would multiply by each stride every time.
        """
        axis = Axis(self.writer, f"{name}{number}")
        moving = {a: Variable(scope.offsets[a] + axis.stride(a) * start) for a in self.blocking.moved[number]}
        with self.function.for_range(start, stop, carry=[*moving.values()]) as index:
            yield scope.at(scope.offsets | {address: offset.value for address, offset in moving.items()}), index
            for address, offset in moving.items():
                offset.value += axis.stride(address)

    def stage(self, line: Scope, block: Sequence[Run], role: Role, follows: Value | None = None) -> None:
        """Evaluate the parts of the image at each pixel of a block, or those of the windows at each position.

        Along the lanes, zeros follow as far as whole vectors of windows reach. `follows` says that scratch holds the
        same block for the chunk before this one.
        """
        writer, blocking, is_image = self.writer, self.blocking, role is Role.IMAGE
        name, phases = ("pixels", blocking.phases) if is_image else ("positions", 1)

        def pixels(number: int, start: Value, count: Value) -> Run:
            if not is_image:
                return Run(start, count)
            step = writer.argument("step", number)
            return Run(start * step, (count - 1) * step + writer.argument("span", number))

        *runs, along = [pixels(number, *run) for number, run in enumerate(block)]
        reach = pixels(self.last, block[-1].start, (block[-1].length + (blocking.lanes - 1)) & -blocking.lanes).length
        axis = VectorAxis(writer, f"{name}{self.last}", blocking.pixel_strides if is_image else blocking.strides)
        lanes = blocking.staged_lanes << (phases - 1).bit_length()
        keeps_margins = follows is not None and self._has_fixed_margins()
        needs_margins = ~follows if follows is not None and keeps_margins else self.function.constant(BOOL, 1)
        for number, run in enumerate(runs):
            line = self.moved(line, Axis(writer, f"{name}{number}"), number, run.start)
        with (
            self.function.for_range(0, reach, blocking.staged_lanes * phases) as index,
            contextlib.ExitStack() as loops,
        ):
            scope = line.vector(axis, along.start + index, lanes, self.lanes_below(along.length - index, lanes))
            element = index / phases
            # The pixels of a row that lie in no padding are from `first` up to `stop`.
            first, stop = self._inside(self.last - 1, runs[-1], role)
            for number, run in enumerate(runs[:-1]):
                scope.hoist(self.terms.needs(role), self.changing_from(number))
                scope, pixel = loops.enter_context(self.walk(scope, name, number, 0, run.length))
                element += pixel * writer.argument("pitch", number)
                low, high = self._inside(number, run, role)
                stop = ((low <= pixel) & (pixel < high)).select(stop, first)
            low, high = self._inside(self.last, along, role)
            is_whole = (low <= index) & (index + lanes <= high)
            self._stage_row(
                scope, _Row(name, role, phases, element, runs[-1].length, needs_margins), first, stop, is_whole
            )

    def _has_fixed_margins(self) -> bool:
        """Tell whether the padding is the same for each chunk along the lanes, as that of a constant is."""
        *across, along = self.blocking.inside
        tests = [each for axis in across for each in axis if self.kernel.body[each.number].op == "less"]
        axis = VectorAxis(self.writer, f"pixels{self.last}", self.blocking.pixel_strides)
        parts = self.terms.parts[Role.IMAGE]
        outside = [leaves_outside(self.kernel, self.terms, part, test) for part in parts for test in tests]
        return self.blocking.chunk == self.blocking.lanes and not along and all(map(axis.varying.isdisjoint, outside))

    def _inside(self, number: int, run: Run, role: Role) -> tuple[Value, Value]:
        """Return the start and the stop of the part of a run that lies in no padding, counted from the run's start."""
        if role is not Role.IMAGE:
            return run.length.like(0), run.length
        start, stop = (self.writer.argument(end, number) - run.start for end in ("inside_start", "inside_stop"))
        return smaller(larger(start, 0), run.length), smaller(larger(stop, 0), run.length)

    def _stage_row(self, scope: Scope, row: _Row, first: Value, stop: Value, is_whole: Value) -> None:
        """Emit the loops along the unrolled axis: without tests inside the padding, and then with them for the rest."""
        function, number = self.function, self.last - 1
        *across, along = self.blocking.inside if row.role is Role.IMAGE else [()]
        scope.hoist(self.terms.needs(row.role), self.changing_from(number))

        def put(scope: Scope, start: Value, stop: Value) -> None:
            with self.walk(scope, row.name, number, start, stop) as (point, pixel):
                if row.role is Role.CENTRE and self.blocking.chunk == self.blocking.lanes:  # Wide rows lose by it.
                    self.prefetch(point)
                self._put(point, row.role, row.element + pixel * self.blocking.pitch, row.phases)

        inside = self._assuming(scope, [condition for each in across for condition in each])
        with function.when(is_whole) as otherwise:
            put(dataclasses.replace(self._assuming(inside, along), mask=None), first, stop)
            otherwise()
            put(inside, first, stop)
        if any(across):
            with function.when(row.needs_margins & (stop - first < row.length)), function.for_range(0, 2) as side:
                put(scope, side.equals(0).select(0, stop), side.equals(0).select(first, row.length))

    def _assuming(self, scope: Scope, conditions: Sequence[Condition]) -> Scope:
        """Return a scope in which the conditions are constants, so that LLVM drops their tests and choices."""
        known = {number: self.function.constant(BOOL, value) for number, value in conditions}
        stale = self.kernel.depending_on(known.__contains__)
        return dataclasses.replace(scope, values={n: x for n, x in scope.values.items() if n not in stale} | known)

    def prefetcher(self, block: Sequence[Run], lines: Axis, stores: Sequence[Store]) -> Callable[[Scope], None]:
        """Return a function that asks, at a window of this block, for the memory of the same window in the next one.

        A block is staged, swept and stored in turn, and not in the order of memory, so the hardware cannot do that.
        """
        writer, kernel, axes = self.writer, self.kernel, [*self.axes, self.vector_axis]
        loads = [kernel.body[number] for number in kernel.live if kernel.body[number].op == "load"]
        accesses = [
            *[(*load.detail, load.operands[0]) for load in loads],
            *[(*x[:2], x.displacement) for x in stores],
        ]
        wanted = []
        for buffer, address, displacement in accesses:
            is_image = Role.CENTRE not in self.blocking.roles[address]
            stride = (self.blocking.pixel_strides if is_image else self.blocking.strides)[address]
            if (
                stride is not Stride.UNIT
                or Role.WEIGHT in self.blocking.roles[address]
                or kernel.body[displacement].operands
            ):
                continue
            ahead = lines.stride(address)
            for axis, (start, count) in zip(axes, block, strict=True):
                has_more, stride_along = start + count < axis.length, axis.stride(address)
                ahead = has_more.select(count * stride_along, ahead - start * stride_along)
            nearby = range(self.blocking.lines_per_window if is_image else 0)
            wanted.append((buffer, address, [ahead + writer.argument("fresh", address, n) for n in nearby] or [ahead]))

        def prefetch(window: Scope) -> None:
            assert window.index is not None
            for buffer, address, distances in wanted:
                element = memory_type(kernel.buffers[buffer])
                here = window.offsets[address] + window.index * self.vector_axis.stride(address)
                for distance in distances:
                    self.function.prefetch(writer.buffer(buffer).offset(here + distance, element), level=2)

        return prefetch

    def _put(self, scope: Scope, role: Role, element: Value, phases: int) -> None:
        lanes = self.blocking.staged_lanes
        for number in self.terms.parts[role]:
            value = self.terms.part(scope, number).splat(scope.lanes)
            stored = to_memory(
                value if scope.mask is None else scope.mask.select(value, 0), self.kernel.body[number].dtype
            )
            for phase in range(phases):
                dealt = stored.shuffle(range(phase, lanes * phases, phases)) if phases > 1 else stored
                self.function.store(dealt, self.scratch(number, element + phase * self.blocking.phase_pitch))
