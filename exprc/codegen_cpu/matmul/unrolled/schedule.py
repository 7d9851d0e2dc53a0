"""This module chooses the blocks into which a decoded operand is unrolled, and sizes the tasks."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from exprc.codegen_cpu.loops import MAX_LANES
from exprc.codegen_cpu.matmul.few_rows import set_loops
from exprc.codegen_cpu.matmul.unrolled.block import Block, unroll
from exprc.codegen_cpu.matmul.unrolled.indices import COLUMNS, DEPTH, Indices, Irregular, Numbers, Operand
from exprc.codegen_cpu.matmul.unrolled.tiling import Memory, Tiling, main_buffer, memory_along, tile
from exprc.codegen_cpu.matmul.unrolled.writer import UnrolledVariant
from exprc.codegen_cpu.schedule import Arguments, Name, Schedule, stride_kinds
from exprc.codegen_cpu.targets import Target
from exprc.ir.graph.dtypes import FLOAT8
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import specialised
from exprc.ir.kernel.matmul import Part, matrix_loops, matrix_nests, parts_of
from exprc.support.sizes import ceil_div, power_of_two_from, round_up
from exprc.support.symbolic import pinned

MAX_ROWS, MIN_COLUMNS = 16, 32  # With more rows, `gemm.py` decodes each weight once for all, and is usually faster.
DEPTHS = range(32, 1 << 16)
SMALLEST = 1 << 13  # A smaller operand is not worth code for its own sizes.
MAX_INSTRUCTIONS = 6000  # More in all blocks together would take LLVM over half a second.
TASK_ELEMENTS = 1 << 20  # A task decodes about so many at most, or more if it must reorder the small operand.
SUMS_BYTES = 24 << 10  # A task that passes over its columns many times has about this many bytes of sums at most.
SMALL_BYTES = 16 << 10  # In one pass over the columns, a tile of dot products reads so much of the small operand.
LEAD_BYTES = 4096  # Panels are prefetched so far ahead. On Zen 5, half of this is up to a tenth slower.


class _Unrolling(NamedTuple):
    """This is what a schedule takes from the large operand."""

    by_dot_products: bool
    columns: Tiling
    steps: Tiling
    blocks: tuple[Block, ...]
    in_passes: bool  # The memory runs along the columns for long, so each block of steps takes a pass over them.
    is_slow_to_pack: bool  # Neighbouring lanes would share an element, or look their values up.
    named: dict[Name, int]
    tables: dict[str, list[int]]

    @property
    def is_in_order(self) -> bool:
        return not (self.by_dot_products or self.in_passes)


class _Product(NamedTuple):
    swapped: bool
    small: Part
    large: Part
    batch: list[Loop]
    rows: Loop
    columns: Loop
    depth: Loop


def _decoded_product(launch: Launch) -> _Product | None:
    """Return the parts of a product of floats, if one operand must be decoded and `gemm.py` may do that badly."""
    kernel = launch.kernel
    product = kernel.body[kernel.product]
    if product.dtype.kind != "f" or kernel.pairs or all(kernel.body[n].op != "position" for n in kernel.live):
        return None
    _, all_rows, all_columns, depths = matrix_nests(launch)
    small, large = map(Part, product.operands, parts_of(kernel)[:2])
    is_thin = min(points(all_rows), points(all_columns)) <= MAX_ROWS
    if len(depths) != 1 or not (is_thin or _takes_bits_apart(kernel, small) or _takes_bits_apart(kernel, large)):
        return None
    batch, rows, columns, depth = matrix_loops(launch)
    if swapped := columns.length < rows.length if is_thin else not _takes_bits_apart(kernel, large):
        small, large, rows, columns = large, small, columns, rows
    is_large = columns.length >= MIN_COLUMNS and columns.length * depth.length >= SMALLEST
    if not (is_large and points(batch, [rows]) and DEPTHS.start <= depth.length < DEPTHS.stop):
        return None
    is_decoded = _is_decoded(kernel, large, columns, depth)
    return _Product(swapped, small, large, batch, rows, columns, depth) if is_decoded else None


def _takes_bits_apart(kernel: Kernel, operand: Part) -> bool:
    """Return whether an operand shifts or divides integers that it reads, as it must if each holds several values."""
    body = kernel.body
    read = kernel.depending_on(lambda number: body[number].op == "load" and body[number].dtype.is_integer)
    steps = [body[number] for number in kernel.reached([operand.value]) if number in read]
    return any(step.op in ("right_shift", "quotient") for step in steps)


def _is_decoded(kernel: Kernel, operand: Part, columns: Loop, depth: Loop) -> bool:
    """Return whether an operand has index arithmetic, and is a matrix of codes or one of floats in panels.

    Others, such as windows or a join that grows, come in many sizes, and each size would need code of its own.
    """
    instructions = [kernel.body[number] for number in kernel.reached([operand.value])]
    loads = [instruction for instruction in instructions if instruction.op == "load"]
    positions = [instruction.detail for instruction in instructions if instruction.op == "position"]
    for _, _, (displacement, _), (buffer, address) in loads:
        dtype = kernel.buffers[buffer]
        is_matrix = kernel.body[displacement].operands or (columns.strides[address] and depth.strides[address])
        if positions and is_matrix and (dtype.is_integer or dtype is FLOAT8):
            return True
    is_one_view = len(loads) == 1 and any(instruction.op == "quotient" for instruction in instructions)
    return is_one_view and not any(depth.strides[address] for address in positions)


def is_for_unrolling(launch: Launch) -> bool:
    """Return whether `schedule_unrolled` would try a launch, which need not be specialised."""
    return _decoded_product(specialised(launch)) is not None


def schedule_unrolled(launch: Launch, target: Target, threads: int) -> Schedule | None:
    """Return the schedule for a product whose large operand must be decoded, or None if another variant suits it."""
    if (product := _decoded_product(launch)) is None:
        return None
    swapped, small, large, batch, rows, columns, depth = product
    kernel, dtype = launch.kernel, launch.kernel.body[large.value].dtype
    tile_rows = pinned(min(power_of_two_from(rows.length), target.registers // 4))
    unrolling = _unrolling(_operand(launch, large.value, large.addresses, batch, columns, depth), target, tile_rows)
    if unrolling is None or (rows.length > MAX_ROWS and not unrolling.is_slow_to_pack):
        return None
    variant = UnrolledVariant(
        swapped,
        unrolling.by_dot_products,
        tile_rows,
        unrolling.columns.size,
        unrolling.steps.size,
        not unrolling.columns.is_natural,
        not unrolling.steps.is_natural,
        unrolling.blocks,
        unrolling.is_in_order,
        stride_kinds(kernel, depth, small.addresses),
        stride_kinds(kernel, columns, parts_of(kernel).epilogue),
    )

    height = min(rows.length, MAX_ROWS)
    down = ceil_div(rows.length, height) if rows.length > MAX_ROWS else 1
    matrices, elements = points(batch) * down, columns.length * depth.length
    across = ceil_div(elements, TASK_ELEMENTS * (4 if variant.reorders_steps else 1))
    if unrolling.in_passes:
        across = ceil_div(columns.length * height * dtype.size, SUMS_BYTES)
    across = round_up(across * matrices, threads) // matrices  # This evens out the threads' shares.
    width = round_up(ceil_div(columns.length, across), math.lcm(unrolling.columns.size, 16))
    across = ceil_div(columns.length, width)

    arguments, padded_rows = Arguments(dict(unrolling.named)), round_up(height, tile_rows)
    arguments.set(width=width, height=height, tiles_down=down, tiles_across=across, streaming=0)
    set_loops(arguments, kernel, batch, rows, columns, depth)
    for name, table in unrolling.tables.items():
        arguments.named[name, "table"] = len(arguments.tables)
        arguments.tables += table
    small_pitch, sums_pitch = round_up(len(unrolling.steps.order), 32) + 16, round_up(width, 32) + MAX_LANES + 16
    pitches = {"small": small_pitch, "sums": sums_pitch}
    pitches |= {"ordered_small": small_pitch} if variant.reorders_steps else {}
    pitches |= {"ordered_sums": sums_pitch} if variant.reorders_columns else {}
    arguments.set(**{f"{name}_pitch": pitch for name, pitch in pitches.items()})
    # Reordering puts a zero before each row that it reads.
    arrays = {"zero": 1} | {name: padded_rows * pitch for name, pitch in pitches.items()}
    scratch = arguments.lay_out_scratch(arrays, dtype.size)
    return Schedule(variant, arguments, [matrices * across], matrices * elements * (height + 3), scratch)


def _operand(launch: Launch, value: int, addresses: list[int], batch: list[Loop], *axes: Loop) -> Operand:
    """Return the operand with its numbers, which the code will depend on."""
    kernel, sizes = launch.kernel, list[int]()
    for op, _, _, detail in (kernel.body[number] for number in kernel.reached([value])):
        sizes += [detail] if op == "size" else detail if op == "combine" else []
    columns, depth = axes
    described = [
        (
            address,
            pinned(launch.offsets[address]),
            (pinned(columns.strides[address]), pinned(depth.strides[address])),
            tuple([pinned(loop.strides[address]) for loop in batch]),
        )
        for address in addresses
    ]
    lengths = pinned(columns.length), pinned(depth.length)
    return Operand(kernel, value, lengths, tuple(described), tuple([(n, pinned(launch.sizes[n])) for n in sizes]))


@functools.lru_cache(maxsize=64)
def _unrolling(operand: Operand, target: Target, tile_rows: int) -> _Unrolling | None:
    """Return how the operand is unrolled, or None if it cannot be. The layers of a model share the answer."""
    try:
        return _unrolled(Indices(operand), target, tile_rows)
    except Irregular:
        return None


def _unrolled(indices: Indices, target: Target, tile_rows: int) -> _Unrolling:
    kernel, buffer = indices.operand.kernel, main_buffer(indices)
    lanes = target.vector_bytes // kernel.body[indices.operand.value].dtype.size
    across, down = (memory_along(indices, buffer, axis) for axis in (COLUMNS, DEPTH))
    most_sums = min(4, target.registers // 2 // tile_rows)
    by_dot_products = down.neighbours > across.neighbours
    if max(down.neighbours, across.neighbours) < 4:
        raise Irregular
    in_passes = not by_dot_products and across.neighbours > 2 * MAX_LANES
    if by_dot_products:
        columns = _tile_columns(indices, across, 1, [size for size in (4, 2, 1) if size <= most_sums])
        steps = tile(indices, DEPTH, down, lanes, _sizes(lanes * down.sharing, max(4 // down.sharing, 1)))
    else:
        if tile_rows == 1 and not in_passes:  # Memory sets the time, so a panel is best read in one pass.
            most_sums = 8
        vectors = max(min(most_sums // across.sharing, across.neighbours // lanes), 1)
        columns = _tile_columns(indices, across, lanes, _sizes(lanes * across.sharing, vectors)[:vectors])
        rows_of_memory = 8 if in_passes or tile_rows > 2 else 16
        steps = tile(indices, DEPTH, down, 1, _sizes(down.sharing, max(min(rows_of_memory, 16 // down.sharing), 1)))

    pass_blocks = 1 if in_passes else len(steps.order)
    if by_dot_products and tile_rows > 2:
        pass_blocks = max(SMALL_BYTES // (tile_rows * steps.size * target.vector_bytes // lanes), 1)
    named: dict[Name, int] = {("pass_blocks",): pass_blocks, ("padded_depth",): len(steps.order)}
    tables = {} if steps.is_natural else {"steps_order": steps.order.tolist()}
    if not columns.is_natural:
        tables["columns_order"] = np.argsort(np.where(columns.order < 0, len(columns.order), columns.order)).tolist()
    # Moving a scale out saves a multiplication for each vector, and costs one for each row. The terms without it must
    # not overflow, which those of narrow numbers do only beside a factor that is itself near the limit.
    factors = tile_rows <= 2 and (kernel.buffers[buffer].is_integer or kernel.buffers[buffer].size == 1)
    blocks = []
    for number, runs in enumerate(itertools.product(columns.runs, steps.runs)):
        is_real = steps.order[runs[DEPTH].first * steps.size :][: runs[DEPTH].places.shape[1]] >= 0
        block, starts = unroll(indices, runs, DEPTH if by_dot_products else COLUMNS, lanes, is_real, factors)
        blocks.append(block)
        name, sizes = f"run{number}", [kernel.buffers[stream.buffer].size for stream in block.streams]
        in_bytes = [
            np.array(starts[axis], np.int64).reshape(-1, len(runs[axis].places)).T * sizes for axis in (COLUMNS, DEPTH)
        ]
        tables[f"{name}_columns"], tables[f"{name}_steps"] = (table.ravel().tolist() for table in in_bytes)
        named[name, "first_columns"], named[name, "first_steps"] = (run.first for run in runs)
        named[name, "column_blocks"], named[name, "step_blocks"] = (len(run.places) for run in runs)
        for stream in range(len(sizes)):
            by_columns, by_steps = (table[:, stream] for table in in_bytes)
            named[name, "ahead", stream] = _distance_ahead(by_columns, by_steps, by_dot_products, in_passes)
        if sum(len(block.body) for block in blocks) > MAX_INSTRUCTIONS:
            raise Irregular
    is_slow_to_pack = (down if by_dot_products else across).sharing > 1 or bool(indices.look_ups)
    return _Unrolling(by_dot_products, columns, steps, tuple(blocks), in_passes, is_slow_to_pack, named, tables)


def _sizes(unit: int, wanted: int) -> list[int]:
    """Return the sizes to try for a block: `wanted` units, then fewer, and then more, as an odd group may need."""
    return [unit * count for count in (*range(wanted, 0, -1), *range(wanted + 1, 9))]


def _tile_columns(indices: Indices, memory: Memory, lanes: int, sizes: list[int]) -> Tiling:
    """Tile the columns in memory's order if that moves none to another block, since a task takes a range of them."""
    try:
        tiling = tile(indices, COLUMNS, memory, lanes, sizes)
        blocks = np.arange(len(tiling.order)) // tiling.size
        if ((tiling.order // tiling.size == blocks) | (tiling.order < 0)).all():
            return tiling
    except Irregular:
        pass
    in_order = memory._replace(order=np.arange(len(memory.order)), sharing=1)
    return tile(indices, COLUMNS, in_order, lanes, sizes)


def _distance_ahead(by_columns: Numbers, by_steps: Numbers, by_dot_products: bool, in_passes: bool) -> int:
    """Return how many bytes ahead to prefetch a stream that starts at these places in the blocks."""
    if not (by_dot_products or in_passes):
        return LEAD_BYTES
    starts = by_steps if in_passes else by_columns
    distance = int(starts[(starts != starts[0]).argmax()] - starts[0])
    return distance if in_passes else 2 * distance
