"""This module writes the sum over all windows of a product at each place, which is the gradient of their weights.

In the first phase, a task sums one *share* of the images for some channels, and leaves that in shared memory. The
second adds up the shares, and stores the results.
"""

import contextlib
import functools
from collections.abc import Sequence

from exprc.codegen_cpu.accumulators import Accumulator, Total, reduce_lanes
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Value, multiply_add, smaller
from exprc.codegen_cpu.loops import Lines
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.windows.slides import Role
from exprc.codegen_cpu.windows.staging import Blocking, BlockWriter, Run
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord

CHAINS = 8  # So many independent sums hide the latency of two FMA units.


class OverPositionsVariant(FrozenRecord):
    """This variant stages a block of both factors, and sweeps it once for each place that is not unrolled."""

    blocking: Blocking
    keeps_lanes: bool  # The lanes run along a kept loop, such as the channels. Otherwise they are added up too.

    def write(self, writer: KernelWriter) -> None:
        _OverPositionsWriter(writer, self).write()


class _OverPositionsWriter(BlockWriter):
    def __init__(self, writer: KernelWriter, variant: OverPositionsVariant) -> None:
        super().__init__(writer, variant.blocking, variant.keeps_lanes)
        self.keeps_lanes, self.lanes = variant.keeps_lanes, variant.blocking.lanes
        self.accumulator = Accumulator(writer, self.kernel.product)
        self.type = self.accumulator.type.vector(self.lanes)
        self.zero = self.function.constant(I64, 0)
        across, self.line, self.share = writer.task_coordinates(f"blocks{self.last}", "line_count")
        self.start, self.stop = writer.block_range(across, f"block{self.last}", self.vector_axis.length)
        # The results of a task are a vector for each place, at each of these indices along the lanes.
        self.vectors = (self.start, self.stop, self.lanes) if self.keeps_lanes else (0, 1, 1)

    def write(self) -> None:
        writer, launch = self.writer, Scope.of_launch(self.writer)
        line = launch.at(Lines(writer, "lines", self.kernel.addresses).locate(launch.offsets, self.line)[0])
        with self.function.when(writer.argument("phase").equals(0)) as otherwise:
            self._sum_share(line)
            otherwise()
            with self.function.for_range(*self.vectors) as index:
                self._store(line, index)

    def _total_at(self, index: Value, place: Value) -> tuple[Value, Value]:
        """Return pointers to a running total and to its rounding error."""
        vector = (index - self.start) / self.lanes if self.keeps_lanes else self.zero
        totals = self.writer.scratch.offset(self.writer.argument("scratch", "totals"))
        total = totals.offset((vector * self.writer.argument("place_count") + place) * 2, self.type)
        return total, total.offset(1, self.type)

    def _share_at(self, share: Value, index: Value, place: Value) -> Value:
        argument = self.writer.argument
        row = (share * argument("line_count") + self.line) * argument("place_count") + place
        return self.writer.buffer("shared").offset(row * argument("shared_pitch") + index, self.accumulator.type)

    def _sum_share(self, line: Scope) -> None:
        writer, function, places = self.writer, self.function, self.writer.argument("place_count")
        with function.for_range(*self.vectors) as index, function.for_range(0, places) as place:
            for pointer in self._total_at(index, place):
                function.store(self.accumulator.start(self.lanes), pointer)
        outer = Lines(writer, "images", self.kernel.addresses)
        images = writer.block_range(self.share, "height", writer.argument("image_count"))
        with contextlib.ExitStack() as loops:
            image = loops.enter_context(outer.each(line.offsets, *images))
            ranges = [
                (self.zero, axis.length, writer.argument(f"block{number}")) for number, axis in enumerate(self.axes)
            ]
            block = []
            for first, stop, size in (*ranges, (self.start, self.stop, self.zero.like(self.blocking.chunk))):
                start = loops.enter_context(function.for_range(first, stop, size))
                block.append(Run(start, smaller(stop - start, size)))
            self.prefetch = self.prefetcher(block, outer, ())
            self.stage(line.at(image), block, Role.IMAGE)
            self.stage(line.at(image), block, Role.CENTRE)
            with function.for_range(0, writer.argument("rolled_places")) as rolled:
                for unrolled, sums in enumerate(self._sweep_block(block, self.place_offset(rolled))):
                    pointers = self._total_at(block[-1].start, rolled * self.blocking.width + unrolled)
                    total = Total(*[function.load(self.type, pointer) for pointer in pointers])
                    for value, pointer in zip(self.accumulator.add_block(total, sums), pointers, strict=True):
                        function.store(value, pointer)
        with function.for_range(*self.vectors) as index, function.for_range(0, places) as place:
            sums = function.load(self.type, self._total_at(index, place)[0])
            function.store(
                sums if self.keeps_lanes else reduce_lanes("add", sums), self._share_at(self.share, index, place)
            )

    def _sweep_block(self, block: Sequence[Run], first_pixel: Value) -> list[Value]:
        """Emit one pass over a staged block, and return the sum for each place of the unrolled axis."""
        writer, function, blocking = self.writer, self.function, self.blocking
        copies = min(-(-CHAINS // blocking.width), blocking.tile)
        sums = [[Variable(self.accumulator.start(self.lanes)) for _ in range(copies)] for _ in range(blocking.width)]
        carried = [variable for each in sums for variable in each]
        (image,), (centre,) = self.terms.parts[Role.IMAGE], self.terms.parts[Role.CENTRE]
        with contextlib.ExitStack() as loops:
            window = loops.enter_context(function.for_range(0, block[-1].length, self.lanes, carry=carried))
            pixel = first_pixel + window
            for number, run in enumerate(block[:-2]):
                distance = loops.enter_context(function.for_range(0, run.length, carry=carried)) * writer.argument(
                    "pitch", number
                )
                window, pixel = window + distance, pixel + distance * writer.argument("step", number)
            rows = block[-2].length
            in_tiles = rows - rows % blocking.tile
            for tile, start, stop in [(blocking.tile, self.zero, in_tiles), (1, in_tiles, rows)][: blocking.tile]:
                with function.for_range(start, stop, tile, carry=carried) as row:
                    first_window, first = window + row * blocking.pitch, pixel + row * (blocking.pitch * blocking.step)
                    factors: dict[int, Value] = {}
                    for offset, reads in blocking.readers(tile).items():
                        value = self.load(image, first, offset * blocking.pitch, self.lanes)
                        for position, place in reads:
                            if position not in factors:
                                factors[position] = self.load(
                                    centre, first_window, position * blocking.pitch, self.lanes
                                )
                            total = sums[place][position % copies]
                            total.value = multiply_add(value, factors[position], total.value)
        return [functools.reduce(Value.__add__, [variable.value for variable in each]) for each in sums]

    def _store(self, line: Scope, index: Value) -> None:
        writer, function, accumulator = self.writer, self.function, self.accumulator
        if self.keeps_lanes:
            line = line.vector(self.vector_axis, index, self.lanes, self.lanes_below(self.stop - index, self.lanes))
        place, places = Variable(self.zero), Lines(writer, "places", self.kernel.addresses)
        with places.each(line.offsets, self.zero, writer.argument("place_count"), [place]) as offsets:
            scope = line.at(offsets)
            total = Variable(accumulator.start(scope.lanes))
            with function.for_range(0, writer.argument("shares"), carry=[total]) as share:
                total.value += function.load(total.value.type, self._share_at(share, index, place.value))
            # The zeros beyond the last window are factors too, so even a kernel without conditions needs this.
            with function.when(self.terms.is_doubtful(scope, total.value), total, rare=True):
                total.value = self._sum_as_stated(scope)
            scope.values[accumulator.number] = total.value
            scope.store(self.kernel.stores)
            place.value += 1

    def _sum_as_stated(self, place: Scope) -> Value:
        writer, accumulator = self.writer, self.accumulator
        value, error = carried = [*map(Variable, accumulator.empty(place.lanes))]
        swept = Lines(writer, "swept", self.kernel.addresses)
        with swept.each(place.offsets, self.zero, writer.argument("swept_count"), carried) as offsets:
            term = accumulator.step(accumulator.start(place.lanes), place.at(offsets))
            value.value, error.value = accumulator.add_block(Total(value.value, error.value), term)
        return value.value
