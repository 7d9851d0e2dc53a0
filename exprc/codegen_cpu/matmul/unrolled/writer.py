"""This module writes the loops that take a block of unrolled code through a task's columns and the whole depth."""

from typing import NamedTuple

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Value, larger, multiply_add, smaller
from exprc.codegen_cpu.matmul.few_rows import FewRowsWriter, sums_of_lanes
from exprc.codegen_cpu.matmul.unrolled.block import Block, Group
from exprc.codegen_cpu.matmul.unrolled.integers import narrowed
from exprc.codegen_cpu.matmul.unrolled.values import BlockValues, Prefetching
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.spelling import memory_type, spell
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord

MAX_TERMS = 512  # A sum in a register takes at most so many terms, which bounds its rounding error.
# With fewer sums than this, each addition would wait for the one before. Each group then starts a sum of its own.
BUSY_SUMS = 8


class UnrolledVariant(FrozenRecord):
    """This variant multiplies rows by a matrix that it decodes. A task takes a few rows and a range of columns."""

    swapped: bool  # The right operand is the small one, so the transposed product is computed.
    by_dot_products: bool  # The lanes run along the depth, and otherwise along the columns.
    tile_rows: int  # So many rows share each decoded vector.
    block_columns: int
    block_steps: int
    reorders_columns: bool
    reorders_steps: bool
    blocks: tuple[Block, ...]  # There is one for each pair of a run of columns and a run of steps.
    is_in_order: bool  # Each stream runs through its memory from start to end, as it does through panels.
    small: Strides  # These run along the depth.
    epilogue: Strides  # These run along the columns.

    def write(self, writer: KernelWriter) -> None:
        _UnrolledWriter(writer, self).write()


class _Place(NamedTuple):
    """This is a tile of rows, at one block of columns."""

    row: Value
    column: Value  # It counts from the task's first column.
    pointers: list[Value]  # Each stream starts here, before the steps move it.


class _UnrolledWriter(FewRowsWriter):
    def __init__(self, writer: KernelWriter, variant: UnrolledVariant) -> None:
        super().__init__(writer, variant.swapped, cuts_rows=True)
        self.variant, self.padded_rows = variant, (self.row_count + variant.tile_rows - 1) & -variant.tile_rows
        self.small_name = "ordered_small" if variant.reorders_steps else "small"
        self.sums_name = "ordered_sums" if variant.reorders_columns else "sums"

    def write(self) -> None:
        variant, function = self.variant, self.function
        self.pack_small(variant.small, self.padded_rows)
        if variant.reorders_steps:
            self._reorder("small", "ordered_small", "steps", self.zero, self.writer.argument("padded_depth"))
        self.clear(self.sums_name, self.padded_rows, self.writer.argument("width"), self.lanes)
        for number, plain in enumerate(variant.blocks):
            fast, assumptions = narrowed(plain)
            if not assumptions:
                self._sweep(f"run{number}", fast)
                continue
            with function.when(self._outside_loops(f"run{number}", plain).holds(assumptions)) as otherwise:
                self._sweep(f"run{number}", fast)
                otherwise()
                self._sweep(f"run{number}", plain)
        if variant.reorders_columns:
            self._reorder("ordered_sums", "sums", "columns", self.first, self.last)
        self.write_epilogue(variant.epilogue)

    def _reorder(self, source: str, destination: str, order: str, start: Value, stop: Value) -> None:
        """Copy rows within the scratch. A table says from where each place comes, or has -1 for a zero."""
        function, table = self.function, self.writer.table(f"{order}_order")
        with function.for_range(0, self.padded_rows) as row:
            given, wanted = (self.scratch_at(name, row, -start) for name in (source, destination))
            function.store(function.constant(self.type, 0), given.offset(start - 1, self.type))
            with function.for_range(start, stop) as place:
                origin = given.offset(function.load(I64, table.offset(place, I64)), self.type)
                function.store(function.load(self.type, origin), wanted.offset(place, self.type))

    def _moved_streams(self, pointers: list[Value], table: str, number: Value) -> list[Value]:
        """Return the streams' pointers, each moved by its entry in this row of a table."""
        row = self.writer.table(table).offset(number * len(pointers), I64)
        return [pointer.offset(self.function.load(I64, row.offset(n, I64))) for n, pointer in enumerate(pointers)]

    def _origins(self, block: Block) -> list[Value]:
        """Return where each stream's buffer starts for this matrix of the batch."""
        writer, offsets = self.writer, self.matrix.offsets
        return [
            writer.buffer(buffer).offset(
                offsets[address] - writer.argument("offset", address), memory_type(writer.kernel.buffers[buffer])
            )
            for buffer, address, _ in block.streams
        ]

    def _outside_loops(self, run: str, block: Block) -> BlockValues:
        """Return the values of the run's first block, of which those that are the same in every block may be used."""
        pointers = self._origins(block)
        for table in ("columns", "steps"):
            pointers = self._moved_streams(pointers, f"{run}_{table}", self.zero)
        return BlockValues(self.matrix.at(self.matrix.offsets), block, self.lanes, pointers)

    def _sweep(self, run: str, block: Block) -> None:
        """Add to the sums what a run of steps gives for the task's part of a run of columns.

        The columns are passed over once for each `pass_blocks` blocks of steps.
        """
        function, variant, argument = self.function, self.variant, self.writer.argument
        outside, origins = self._outside_loops(run, block), self._origins(block)
        outside.hoist()
        first_block, steps = argument(run, "first_columns"), argument(run, "step_blocks")
        start = larger(self.first / variant.block_columns - first_block, 0)
        stop = smaller((self.last - 1) / variant.block_columns + 1 - first_block, argument(run, "column_blocks"))
        chunk = max(MAX_TERMS * block.sums // sum(len(group.terms) for group in block.groups), 1)
        with function.for_range(0, steps, argument("pass_blocks")) as first, function.for_range(start, stop) as columns:
            last = smaller(first + argument("pass_blocks"), steps)
            pointers = self._moved_streams(origins, f"{run}_columns", columns)
            column = (first_block + columns) * variant.block_columns - self.first
            with (
                function.for_range(0, self.padded_rows, variant.tile_rows) as row,
                function.for_range(first, last, chunk) as step,
            ):
                self._add_steps(run, outside, _Place(row, column, pointers), step, smaller(step + chunk, last))

    def _add_steps(self, run: str, outside: BlockValues, place: _Place, start: Value, stop: Value) -> None:
        """Add up some blocks of steps in registers, and add that to the sums in scratch."""
        function, variant, block = self.function, self.variant, outside.block
        rows = range(variant.tile_rows)
        totals = [[Variable(function.constant(self.vector, 0)) for _ in rows] for _ in range(block.sums)]
        first_step = self.writer.argument(run, "first_steps") * variant.block_steps
        small = [self.scratch_at(self.small_name, place.row + row, first_step) for row in rows]
        with function.for_range(start, stop, carry=[total for each in totals for total in each]) as step:
            pointers = self._moved_streams(place.pointers, f"{run}_steps", step)
            ahead = [self.writer.argument(run, "ahead", stream) for stream in range(len(pointers))]
            values = outside.at(pointers, Prefetching(ahead, 1 if variant.is_in_order else 2))
            self._add_block(values, [start.offset(step * variant.block_steps, self.type) for start in small], totals)
            values.check_indices()
        for row in rows:
            vectors = [each[row].value for each in totals]
            if variant.by_dot_products:
                padding = [vectors[0].like(0)] * (max(2, 1 << (len(vectors) - 1).bit_length()) - len(vectors))
                vectors = [sums_of_lanes(vectors + padding)]
            for number, vector in enumerate(vectors):
                sums = self.scratch_at(self.sums_name, place.row + row, place.column + number * self.lanes)
                function.store(function.load(vector.type, sums) + vector, sums)

    def _add_block(self, values: BlockValues, small: list[Value], totals: list[list[Variable]]) -> None:
        """Add a block's terms to the totals, in an order in which few values are alive at once."""
        is_busy = len(totals) * len(small) >= BUSY_SUMS
        element = self.vector if self.variant.by_dot_products else self.type
        partial: dict[Group, list[Value]] = {}
        terms = sorted([(term, group) for group in values.block.groups for term in group.terms], key=_turn)
        for (step, number), group in terms:
            value, sums = values.get(number), totals[group.sum]
            factors = [self.function.load(element, start.offset(step, self.type)) for start in small]
            if is_busy and not group.factors:
                for total, factor in zip(sums, factors, strict=True):
                    total.value = multiply_add(factor, value, total.value)
                continue
            if group in partial:
                partial[group] = [multiply_add(x, value, sum) for x, sum in zip(factors, partial[group], strict=True)]
            else:
                partial[group] = [factor * value for factor in factors]
            if step == group.terms[-1][0]:
                for total, each in zip(sums, partial.pop(group), strict=True):
                    total.value = _with_group(total.value, each, group, values)


def _turn(entry: tuple[tuple[int, int], Group]) -> tuple[int, int, int, int]:
    """Order the terms. Four sums leave registers for their scales, and two steps of a sum often come from one byte."""
    (step, _), group = entry
    return group.sum // 4, step // 2, group.sum, step


def _with_group(total: Value, partial: Value, group: Group, values: BlockValues) -> Value:
    """Return the total plus the sum of a group's terms times its factors."""
    for number, (op, factor) in enumerate(group.factors, 1):
        if number == len(group.factors) and op == "multiply":
            return multiply_add(partial, values.get(factor), total)
        partial = spell(op, [partial, values.get(factor)])
    return total + partial
