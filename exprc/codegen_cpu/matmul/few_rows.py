"""This module has what the writers of a product with few rows share, whichever way they read the large operand.

A task takes a range of the columns. It packs the small operand into the array "small" of its scratch, leaves the
products in the array "sums", and runs the epilogue on those.
"""

import itertools

from exprc.codegen_cpu.line_stores import store_line
from exprc.codegen_cpu.llvm.values import I64, Operand, Value, smaller
from exprc.codegen_cpu.loops import Axis, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Arguments, Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Loop, unit_loop
from exprc.ir.kernel.matmul import Part, parts_of


def set_loops(arguments: Arguments, kernel: Kernel, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop) -> None:
    """Set the loops of a product that has one each way, under the names by which its writer reads them."""
    arguments.set_lines("batch", batch, len(kernel.swept))
    for name, loop in (("rows", rows), ("columns", columns), ("depth", depth)):
        arguments.set_axis(name, loop if loop.strides else unit_loop(len(kernel.swept)))


class FewRowsWriter:
    """A subclass computes the sums. If the product is `swapped`, its right operand is the small one.

    If the variant `cuts_rows`, a task takes only "height" of them.
    """

    def __init__(self, writer: KernelWriter, swapped: bool, cuts_rows: bool = False) -> None:
        self.writer, self.function = writer, writer.function
        self.product, parts = writer.kernel.product, parts_of(writer.kernel)
        left, right = map(Part, writer.kernel.body[self.product].operands, (parts.left, parts.right))
        self.small, self.large = (right, left) if swapped else (left, right)
        self.epilogue = parts.epilogue
        self.type = register_type(writer.kernel.body[self.product].dtype)
        self.lanes = writer.target.vector_bytes // self.type.bytes
        self.vector, self.zero = self.type.vector(self.lanes), self.function.constant(I64, 0)
        self.rows, self.columns, self.depth = (Axis(writer, name) for name in ("rows", "columns", "depth"))
        launch = Scope.of_launch(writer)
        across, *down, batch = writer.task_coordinates("tiles_across", *["tiles_down"] * cuts_rows)
        self.matrix = launch.at(Lines(writer, "batch", writer.kernel.addresses).locate(launch.offsets, batch)[0])
        self.row_count = self.rows.length
        if cuts_rows:
            top, bottom = writer.block_range(down[0], "height", self.rows.length)
            self.matrix, self.row_count = self.moved(self.rows, writer.kernel.addresses, top), bottom - top
        self.first, self.last = writer.block_range(across, "width", self.columns.length)

    def scratch_at(self, name: str, row: Operand, place: Operand) -> Value:
        """Return a pointer into the named array of the scratch."""
        start = self.writer.scratch.offset(self.writer.argument("scratch", name))
        return start.offset(self.writer.argument(f"{name}_pitch") * row + place, self.type)

    def moved(self, axis: Axis, addresses: list[int], steps: Value) -> Scope:
        return self.matrix.at(axis.moved(self.matrix.offsets, addresses, steps))

    def clear(self, name: str, rows: Value, length: Value, lanes: int) -> None:
        """Fill the start of some rows of an array of the scratch with zeros, in whole vectors."""
        function = self.function
        with function.for_range(0, rows) as row, function.for_range(0, length, lanes) as column:
            function.store(function.constant(self.type.vector(lanes), 0), self.scratch_at(name, row, column))

    def pack_small(self, strides: Strides, padded_rows: Value) -> None:
        """Evaluate the small operand into scratch. Rows that only fill up a tile repeat the last one."""
        axis = VectorAxis(self.writer, "depth", strides)
        with self.function.for_range(0, padded_rows) as row:
            line = self.moved(self.rows, self.small.addresses, smaller(row, self.row_count - 1))
            line.hoist([self.small.value], axis.varying)

            def store(k: Value, mask: Value | None) -> None:
                value = masked_value(line.vector(axis, k, self.lanes, mask), self.small)
                self.function.store(value, self.scratch_at("small", row, k))

            axis.each_vector(self.zero, axis.length, self.lanes, store)

    def write_epilogue(self, strides: Strides) -> None:
        axis = VectorAxis(self.writer, "columns", strides, results_vary=True)
        with self.function.for_range(0, self.row_count) as row:

            def seed(scope: Scope) -> None:
                assert scope.index is not None
                place = self.scratch_at("sums", row, scope.index - self.first)
                scope.values[self.product] = self.function.load(self.type.vector(scope.lanes), place)

            line = self.moved(self.rows, self.epilogue, row)
            store_line(line, axis, self.writer.kernel.stores, self.first, self.last, seed, [self.product])


def masked_value(scope: Scope, part: Part) -> Value:
    """Return an operand's vector with 0 in the inactive lanes, so that they add nothing to a sum."""
    value = scope.get_vector(part.value)
    return value if scope.mask is None else scope.mask.select(value, 0)


def sums_of_lanes(vectors: list[Value]) -> Value:
    """Return a vector whose lane n is the sum of all lanes of `vectors[n]`. Their number must be a power of two.

    Each round adds the halves of two vectors at once.
    """
    span = vectors[0].type.lanes  # Each sum is still spread over this many lanes.
    while len(vectors) > 1 or span > 1:
        pairs = list(itertools.zip_longest(vectors[::2], vectors[1::2]))
        lanes = range(vectors[0].type.lanes * min(len(vectors), 2))
        if span == 1:
            vectors = [first.shuffle(lanes, second) for first, second in pairs]
            continue
        span //= 2
        low, high = ([lane for lane in lanes if bool(lane & span) == half] for half in (False, True))
        vectors = [first.shuffle(low, second) + first.shuffle(high, second) for first, second in pairs]
    return vectors[0]
