"""This module writes the reduction of each window over its places, as in a depthwise convolution or a pooling."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from exprc.codegen_cpu.accumulators import Accumulator
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Value, smaller
from exprc.codegen_cpu.loops import Lines
from exprc.codegen_cpu.scope import CACHE_LINE, Scope
from exprc.codegen_cpu.spelling import from_memory, memory_type, to_memory
from exprc.codegen_cpu.windows.slides import Role
from exprc.codegen_cpu.windows.staging import Blocking, BlockWriter, Run
from exprc.codegen_cpu.windows.terms import where_all
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.kernel import operands_of


class OverPlacesVariant(FrozenRecord):
    """This variant stages a block of the image and packs the weights, and then reduces a tile of windows at a time."""

    blocking: Blocking
    # Results bypass the cache. If a row has several vectors, a tile's rows are stored as one run of memory.
    streams: bool
    sums_rows: bool  # The terms of each row of a window are summed apart, which keeps a large one's error small.
    rounds_products: bool = False  # The sum has the bits of a chain of additions, so it may use no FMA.
    start: int | None = None  # Such a chain may start from the value of this instruction.

    def write(self, writer: KernelWriter) -> None:
        _OverPlacesWriter(writer, self).write()


class _OverPlacesWriter(BlockWriter):
    def __init__(self, writer: KernelWriter, variant: OverPlacesVariant) -> None:
        super().__init__(writer, blocking := variant.blocking, results_vary=True)
        self.variant = variant
        self.places = Lines(
            writer, "places", [a for a in self.kernel.addresses if Role.CENTRE not in blocking.roles[a]]
        )
        self.roots = [*operands_of(self.kernel.stores), *self.terms.needs(Role.CENTRE)]

    def write(self) -> None:
        writer, function, launch = self.writer, self.function, Scope.of_launch(self.writer)
        numbers = range(self.last, -1, -1)
        *coordinates, down = writer.task_coordinates(*[f"blocks{number}" for number in numbers])
        lengths = [axis.length for axis in (*self.axes, self.vector_axis)]
        ranges = [writer.block_range(coordinates[-1 - n], f"block{n}", length) for n, length in enumerate(lengths)]
        *block, _ = [Run(start, stop - start) for start, stop in ranges]
        lines = writer.block_range(down, "height", writer.argument("line_count"))
        outer = Lines(writer, "lines", self.kernel.addresses)
        with (
            outer.each(launch.offsets, *lines) as offsets,
            function.for_range(*ranges[-1], self.blocking.chunk) as start,
        ):
            line, chunk = launch.at(offsets), Run(start, smaller(ranges[-1][1] - start, self.blocking.chunk))
            self.stage(line, [*block, chunk], Role.IMAGE, follows=start > ranges[-1][0])
            self._pack_weights(self._vector(line, start, chunk.length), chunk.length)
            self.prefetch = self.prefetcher([*block, chunk], outer, () if self.variant.streams else self.kernel.stores)
            self._sweep_block(line, block, chunk)
        if self.variant.streams:
            finish_streaming(writer)

    def _vector(self, line: Scope, index: Value, count: Value) -> Scope:
        lanes = self.blocking.lanes
        return line.vector(self.vector_axis, index, lanes, self.lanes_below(count, lanes))

    def _weight_lanes(self, number: int) -> int:
        """Return the lanes that a weight is packed with. If it has several, a chunk is a single vector."""
        varying = self.vector_axis.varying
        return 1 if varying.isdisjoint([number, *self.terms.tests(number)]) else self.blocking.lanes

    def _pack_weights(self, scope: Scope, count: Value) -> None:
        if any(self._weight_lanes(number) > 1 for number in self.terms.parts[Role.WEIGHT]):
            self._whole_or_masked(scope, count, self._pack)
        elif self.terms.parts[Role.WEIGHT]:
            self._pack(scope)

    def _whole_or_masked(self, scope: Scope, count: Value, emit: Callable[[Scope], None]) -> None:
        """Emit code twice, for a vector of which `count` lanes exist: without the scope's mask, and with it."""
        with self.function.when(count >= scope.lanes) as otherwise:
            emit(dataclasses.replace(scope, mask=None))
            otherwise()
            emit(scope)

    def _pack(self, scope: Scope) -> None:
        place = Variable(self.function.constant(I64, 0))
        places = Lines(
            self.writer, "weights", self.kernel.addresses_of(self.kernel.reached(self.terms.needs(Role.WEIGHT)))
        )
        with places.each(scope.offsets, place.value, self.writer.argument("place_count"), [place]) as offsets:
            point = scope.at(offsets)
            for number in self.terms.parts[Role.WEIGHT]:
                lanes = self._weight_lanes(number)
                stored = to_memory(self.terms.part(point, number).splat(lanes), self.kernel.body[number].dtype)
                self.function.store(stored, self.scratch(number, place.value * lanes))
            place.value += 1

    def _sweep_block(self, line: Scope, block: Sequence[Run], chunk: Run) -> None:
        """Emit the loops over a block's tiles. Those along the lanes are innermost, so stores follow the memory."""
        writer, function, blocking = self.writer, self.function, self.blocking
        is_one_vector = blocking.chunk == blocking.lanes
        scope = self._vector(line, chunk.start, chunk.length) if is_one_vector else line.at(line.offsets)
        along_lanes = frozenset() if is_one_vector else self.vector_axis.varying
        element = function.constant(I64, 0)
        with contextlib.ExitStack() as loops:
            for number, (start, count) in enumerate(block):
                scope.hoist(self.roots, self.changing_from(number) | along_lanes)
                position = loops.enter_context(
                    function.for_range(0, count, blocking.tile if number == self.last - 1 else 1)
                )
                scope = self.moved(scope, self.axes[number], number, start + position)
                element += position * (writer.argument("step", number) * writer.argument("pitch", number))
            rows = smaller(count - position, blocking.tile)
            if is_one_vector:
                self._tile(scope, element, rows, chunk.length, self._store)
                return
            with function.for_range(0, chunk.length, blocking.lanes) as done:
                # The last vector goes first, since in a run its spare lanes land on the start of the next row.
                index = ((chunk.length - 1) & -blocking.lanes) - done if self.variant.streams else done
                vector = self._vector(scope, chunk.start + index, chunk.length - index)
                vector.hoist(self.roots, self.changing_from(self.last - 1))
                put = self._put_in_run if self.variant.streams else self._store
                self._tile(vector, element + index, rows, chunk.length - index, put)
            if self.variant.streams:
                self._store_run(scope, rows * chunk.length)

    def _tile(
        self, tile: Scope, element: Value, rows: Value, lanes: Value, put: Callable[[Scope, Value], None]
    ) -> None:
        """Reduce a tile of which so many rows and lanes exist, and emit `put` for each row with its results."""
        results = self._reduce_tile(tile, element, rows)
        self._whole_or_masked(tile, lanes, lambda scope: self._finish_tile(scope, results, rows, put))

    def _row(self, tile: Scope, row: Value) -> Scope:
        return self.moved(tile, self.axes[-1], self.last - 1, row)

    def _reduce_tile(self, tile: Scope, element: Value, rows: Value) -> dict[int, Value]:
        """Reduce a whole tile, of which `rows` exist, and return where each accumulation's results are on the stack."""
        function, kernel, lanes = self.function, self.kernel, self.blocking.lanes
        windows = [self._row(tile, smaller(rows - 1, row)) for row in range(self.blocking.tile)]
        results = {}
        for sweep in kernel.sweeps:
            for number, totals in zip(sweep, self._sweep(windows, sweep, element), strict=True):
                dtype = kernel.body[number].dtype
                type = memory_type(dtype).vector(lanes)
                results[number] = function.alloca(len(windows) * type.bytes)
                for row, (window, total) in enumerate(zip(windows, totals, strict=True)):
                    window.values[number] = total.value
                    function.store(to_memory(total.value, dtype), results[number].offset(row, type))
        return results

    def _sweep(self, windows: Sequence[Scope], sweep: Sequence[int], element: Value) -> list[list[Variable]]:
        """Emit one pass over the places, and return each accumulation's total for each window."""
        function, blocking, terms = self.function, self.blocking, self.terms
        accumulators = [Accumulator(self.writer, number) for number in sweep]
        for accumulator in accumulators:
            whole_term = self.kernel.body[accumulator.number].operands
            accumulator.operands = whole_term if self.variant.rounds_products else terms.operands[accumulator.number]
        roots = [*[factor for number in sweep for factor in terms.operands[number]], *dict(terms.conditions)]
        needed = self.kernel.reached(roots, lambda number: any(number in parts for parts in terms.parts.values()))
        images, weights, centres = (
            [number for number in terms.parts[role] if number in needed]
            for role in (Role.IMAGE, Role.WEIGHT, Role.CENTRE)
        )
        of_windows = [{number: terms.part(window, number) for number in centres} for window in windows]
        totals = [[Variable(self._start(accumulator, window)) for window in windows] for accumulator in accumulators]
        carried = [total for each in totals for total in each]
        with function.for_range(0, self.writer.argument("rolled_places"), carry=carried) as rolled:
            first = element + self.place_offset(rolled)
            of_places: dict[int, dict[int, Value]] = {}
            earlier = {}
            for accumulator, each in zip(accumulators, totals, strict=True):
                for total in each if self.variant.sums_rows and accumulator.compensated else ():
                    earlier[total], total.value = total.value, accumulator.start(blocking.lanes)
            for pixel, reads in blocking.readers(len(windows)).items():
                of_pixel = {n: self.load(n, first, pixel * blocking.pitch, blocking.lanes) for n in images}
                for row, place in reads:
                    if place not in of_places:
                        of_places[place] = {number: self._weight(number, rolled, place) for number in weights}
                    point = Scope(self.writer, {}, of_windows[row] | of_places[place] | of_pixel, lanes=blocking.lanes)
                    for accumulator, each in zip(accumulators, totals, strict=True):
                        before = each[row].value
                        each[row].value = where_all(point, terms.conditions, accumulator.step(before, point), before)
            for total, value in earlier.items():
                total.value += value
        return totals

    def _start(self, accumulator: Accumulator, window: Scope) -> Value:
        if self.variant.start is not None:
            return window.get_vector(self.variant.start)
        empty = accumulator.start(window.lanes)
        return empty.like(-0.0) if self.variant.rounds_products else empty  # Adding to -0 changes no bit of a term.

    def _weight(self, number: int, rolled_place: Value, place: int) -> Value:
        lanes = self._weight_lanes(number)
        packed = self.load(number, rolled_place * (self.blocking.width * lanes), place * lanes, lanes)
        return packed.splat(self.blocking.lanes)

    def _finish_tile(
        self, tile: Scope, results: dict[int, Value], rows: Value, put: Callable[[Scope, Value], None]
    ) -> None:
        """Emit the epilogue. It is a loop, so that a long one is compiled once."""
        with self.walk(tile, "positions", self.last - 1, 0, rows) as (scope, row):
            self.prefetch(scope)
            for number, pointer in results.items():
                dtype = self.kernel.body[number].dtype
                type = memory_type(dtype).vector(scope.lanes)
                total = Variable(from_memory(self.function.load(type, pointer.offset(row, type)), dtype))
                if self.terms.fillers:
                    with self.function.when(self.terms.is_doubtful(scope, total.value), total, rare=True):
                        self._sum_as_stated(scope, number, total)
                scope.values[number] = total.value
            put(scope, row)

    def _store(self, window: Scope, row: Value) -> None:
        stores, streaming = self.kernel.stores, []
        if self.variant.streams:
            pointers = [window.pointer(store.buffer, store.address, store.displacement)[0] for store in stores]
            streaming = [(pointer.to(I64) & (CACHE_LINE - 1)).equals(0) for pointer in pointers]
        window.store(stores, streaming)

    def _put_in_run(self, window: Scope, row: Value) -> None:
        assert window.index is not None
        for number in self.terms.operands:
            stored = to_memory(window.values[number], self.kernel.body[number].dtype)
            self.function.store(stored, self.scratch(number, row * self.vector_axis.length + window.index))

    def _store_run(self, tile: Scope, length: Value) -> None:
        def seed(scope: Scope) -> None:
            assert scope.index is not None
            scope.values.update({n: self.load(n, scope.index, 0, scope.lanes) for n in self.terms.operands})

        store_line(tile, self.vector_axis, self.kernel.stores, length.like(0), length, seed, [*self.terms.operands])

    def _sum_as_stated(self, window: Scope, number: int, total: Variable) -> None:
        accumulator, first = Accumulator(self.writer, number), self.function.constant(I64, 0)
        total.value = accumulator.start(window.lanes)
        with self.places.each(window.offsets, first, self.writer.argument("place_count"), [total]) as offsets:
            total.value = accumulator.step(total.value, window.at(offsets))
