"""This module chooses the variant of `gemm.py` for a product, and sizes its blocks and tasks for the caches.

Nothing here changes a bit of the result, except the length of a block of the depth, which sizes alone decide.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from exprc.codegen_cpu.loops import MAX_LANES
from exprc.codegen_cpu.matmul.gemm import TABLE_LANES, GemmVariant
from exprc.codegen_cpu.matmul.gemm_epilogue import TRANSPOSED_PITCH, TRANSPOSED_ROWS
from exprc.codegen_cpu.matmul.packing import LEFT_ELEMENTS, Packing
from exprc.codegen_cpu.register_tile import Tile, register_tile
from exprc.codegen_cpu.schedule import Arguments, Schedule, memory_addresses, scattered, stride_kinds
from exprc.codegen_cpu.scope import CACHE_LINE
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.loop_nests import merged_for, without
from exprc.ir.kernel.matmul import Part, matrix_nests, parts_of
from exprc.support.sizes import ceil_div, power_of_two_from, round_up

BLOCK_BYTES = 2048  # The depth is cut into blocks in which one row of the left operand has at most this many bytes.
RIGHT_BYTES = 512 << 10  # A task's packed block of the right operand is about this large at most.
# Both are this many times smaller where the left operand runs across its rows, as in a weight's gradient, since many of
# its panels then share the cache with the right block.
ACROSS_ROWS_SHRINK = 2
IN_PLACE_BYTES = 256 << 10  # This replaces RIGHT_BYTES where neither is packed, and the next block shares the cache.
SUMS_BYTES = 2 << 20  # The partial sums that a task carries from block to block are about this large at most.
MAX_HEIGHT = 1 << 12  # No task has more rows than this, since it keeps a table of them.
IN_PLACE_HEIGHT = 256  # Where neither operand is packed, small tasks cost nothing, and let the threads end together.
# `schedule_swapped` takes only multiples of this many rows, up to so many, so that a new length seldom needs new code.
SWAPPED_ROWS_STEP, MOST_SWAPPED_ROWS = 32, 256
SHORTEST_TRANSPOSED = 8  # Shorter stretches of rows are stored an element at a time.
PACKING_ROWS, PACKING_COLUMNS = 12, 8  # Packing a task's operands takes as long as so many more rows and columns.
# With up to this many rows, waiting for panels from memory takes much of a product's time. Each task then takes one
# panel, and fetches a block ahead at every step. On Zen 5 that saves a fifth at 48 rows, and little at 192.
FEW_ROWS = 128
# With up to this many rows, a block of that panel has so few bytes that it stays in the first-level cache.
SHORT_BLOCK_ROWS, SHORT_BLOCK_BYTES = 18, 16 << 10


class Product(NamedTuple):
    """A Product is a launch of the matmul form, with its operands on the sides where a variant takes them."""

    kernel: Kernel
    swapped: bool
    left: Part
    right: Part
    batch: list[Loop]
    rows: list[Loop]
    columns: list[Loop]
    depth: list[Loop]

    @classmethod
    def of(cls, launch: Launch, swapped: bool) -> "Product":
        kernel, (batch, rows, columns, depth) = launch.kernel, matrix_nests(launch)
        left, right = map(Part, kernel.body[kernel.product].operands, parts_of(kernel)[:2])
        if swapped:
            left, right, rows, columns = right, left, columns, rows
        rows, columns, depth = [nest or [unit_loop(len(kernel.swept))] for nest in (rows, columns, depth)]
        return cls(kernel, swapped, left, right, batch, rows, columns, depth)

    @property
    def element_bytes(self) -> int:
        return self.kernel.body[self.kernel.product].dtype.size

    def with_one_loop_of_rows(self) -> "Product":
        """Keep the longest loop of the rows, and add the others to the batch."""
        longest = max(self.rows, key=lambda loop: loop.length)
        return self._replace(batch=[*self.batch, *without(self.rows, longest)], rows=[longest])

    def is_plain_load(self, operand: Part) -> bool:
        """Tell whether the operand is memory as it lies, with no index, no guard and no conversion."""
        op, dtype, operands, detail = self.kernel.body[operand.value]
        is_direct = op == "load" and not any(self.kernel.body[number].operands for number in operands)
        return is_direct and self.kernel.buffers[detail[0]] is dtype


def oriented(launch: Launch, target: Target) -> Product:
    """Choose which operand goes on the right, where the lanes of the result run along its columns.

    The lanes follow the result's memory, unless several loops make the columns and their innermost one fills few
    lanes. A deep product then does better to transpose its results, as a convolution does.
    """
    both = [Product.of(launch, swapped) for swapped in (False, True)]
    kernel, lanes = launch.kernel, target.vector_bytes // both[0].element_bytes
    stored = [store.address for store in kernel.stores]
    stores_scattered = [scattered(kernel, product.columns[-1], stored) for product in both]
    is_empty = not points(both[0].rows, both[0].columns)
    if is_empty or all(len(product.columns) == 1 for product in both):
        return both[stores_scattered[1] < stores_scattered[0]]

    def cycles(product: Product) -> float:
        """Estimate the time for one element of the result."""
        length, panel_width = product.columns[-1].length, _panel_width(product, target)
        width = panel_width or _packed_tile(product, target).columns
        multiplying = points(product.depth) / (2 * lanes) * round_up(length, width) / length
        packing = 0 if panel_width else points(product.depth) / lanes * 2 / points(product.rows)
        if not _reads_left_in_place(product):
            packing += points(product.depth) / lanes * 2 / points(product.columns)
        return multiplying + packing + (0.5 if _transposes(product) else 2 * stores_scattered[product.swapped])

    return min(both, key=cycles)


def schedule_gemm(product: Product, target: Target, threads: int, plain: bool = False) -> Schedule:
    """Read in place what can be, and fit the register tile to the columns. With `plain`, do neither for the right."""
    kernel, size = product.kernel, product.element_bytes
    widest = register_tile(target, size)
    panel_width = 0 if plain else _panel_width(product, target)
    tile = register_tile(target, size, panel_width // widest.lanes) if panel_width else _packed_tile(product, target)
    tile = widest if plain else tile

    left = None
    if not _reads_left_in_place(product):
        product = product.with_one_loop_of_rows()
        left = _choose_packing(product, product.left, product.rows[0], on_tie=True)
    right = None if panel_width else _choose_packing(product, product.right, product.columns[-1], on_tie=False)
    transposes = _transposes(product)
    epilogue = stride_kinds(kernel, (product.rows if transposes else product.columns)[-1], parts_of(kernel).epilogue)
    prefetches = 0
    if panel_width and left is None and is_bound_by_panels(product, target):
        prefetches = ceil_div(tile.columns * size, CACHE_LINE * ceil_div(points(product.rows), tile.rows))
    streams = () if transposes else _streams(product, tile)
    variant = GemmVariant(product.swapped, tile.vectors, left, right, transposes, epilogue, streams, prefetches)

    schedule = _sized(product, variant, tile, threads)
    if panel_width or tile != widest:
        schedule.plainer = lambda: schedule_gemm(product, target, threads, plain=True)
    return schedule


def schedule_swapped(launch: Launch, product: Product, target: Target, threads: int) -> Schedule | None:
    """Swap the operands if that spares transposing a large one for a few rows, as in a prefill. Else return None.

    The rows and the result are then transposed instead, which gains a tenth to a third on Zen 5.
    """
    if len(product.rows) > 1 or len(product.columns) > 1:
        return None
    (rows,), (columns,) = product.rows, product.columns
    if not _choose_packing(product, product.right, columns, on_tie=False).along_depth:
        return None
    if rows.length > MOST_SWAPPED_ROWS or rows.length >= columns.length or rows.length % SWAPPED_ROWS_STEP:
        return None
    swapped = Product.of(launch, not product.swapped)
    if rows.length % _packed_tile(swapped, target).columns or not _transposes(swapped):
        return None
    schedule = schedule_gemm(swapped, target, threads)
    schedule.plainer = lambda: schedule_gemm(product, target, threads, plain=True)
    return schedule


def _packed_tile(product: Product, target: Target) -> Tile:
    """Return the widest register tile, unless the columns would leave half of it empty."""
    widest = register_tile(target, product.element_bytes)
    vectors = power_of_two_from(ceil_div(product.columns[-1].length, widest.lanes))
    return register_tile(target, product.element_bytes, min(vectors, widest.vectors))


def _panel_width(product: Product, target: Target) -> int:
    """Return the width of the panels that the right operand's memory is laid out in, or 0 if it must be packed."""
    if not product.is_plain_load(product.right):
        return 0
    (address,), widest = product.right.addresses, register_tile(target, product.element_bytes)
    (*outer, inner), depth = product.columns, merged_for(product.depth, [address])
    is_panel = inner.strides[address] == 1 and len(depth) == 1 and depth[0].strides[address] == inner.length
    fits_a_tile = inner.length % widest.lanes == 0 and inner.length <= widest.columns
    return inner.length if is_panel and fits_a_tile and len(outer) <= 1 else 0


def is_bound_by_panels(product: Product, target: Target) -> bool:
    """Tell whether so few rows meet a right operand in panels that reading it takes much of the time."""
    return len(product.columns) == 2 and 0 < points(product.rows) <= FEW_ROWS and _panel_width(product, target) > 0


def _reads_left_in_place(product: Product) -> bool:
    """Tell whether the left operand is a load whose tile of rows will use whole cache lines.

    It will not if memory runs along a single loop of rows, as that of a transposed matrix does.
    """
    if not product.is_plain_load(product.left):
        return False
    (address,) = product.left.addresses
    return any(abs(loop.strides[address]) == 1 for loop in product.depth) or len(product.rows) > 1


def _choose_packing(product: Product, operand: Part, other: Loop, on_tie: bool) -> Packing:
    """Choose the loop along which an operand is cheaper to evaluate. `on_tie` says whether the depth wins a tie."""
    kernel, addresses = product.kernel, operand.addresses
    depth = merged_for(product.depth, addresses)[-1]

    def cost(loop: Loop) -> int:
        # A position that moves along the lanes counts too, because it usually feeds a gather.
        computed = sum(loop.strides[a] != 0 for a in addresses if a not in memory_addresses(kernel))
        return 2 * scattered(kernel, loop, addresses) + computed

    along_depth = on_tie if cost(depth) == cost(other) else cost(depth) < cost(other)
    return Packing(along_depth, stride_kinds(kernel, depth if along_depth else other, addresses))


def _transposes(product: Product) -> bool:
    """Tell whether the epilogue's memory runs along the rows, in stretches that fill vectors."""
    kernel, addresses = product.kernel, parts_of(product.kernel).epilogue
    rows = merged_for(product.rows, addresses)[-1]
    counted = [*addresses, *[store.address for store in kernel.stores]]  # A store counts twice.
    along_rows, along_columns = (
        sum(scattered(kernel, loop, [a]) for a in counted) for loop in (rows, product.columns[-1])
    )
    return along_rows < along_columns and rows.length >= SHORTEST_TRANSPOSED


def _streams(product: Product, tile: Tile) -> tuple[int, ...]:
    """Return the epilogue's addresses that run through memory with the result, if its columns are one loop there."""
    addresses = [a for a in parts_of(product.kernel).epilogue if a in memory_addresses(product.kernel)]
    columns, *others = _column_loops(product, addresses, tile)
    if others:
        return ()
    return tuple([a for a in addresses if columns.strides[a] == 1 and product.rows[-1].strides[a]])


def _column_loops(product: Product, addresses: Sequence[int], tile: Tile) -> list[Loop]:
    """Return the columns as these addresses see them. Loops merge only where that leaves the tiles as they are."""
    has_whole_tiles = product.columns[-1].length % tile.columns == 0
    return merged_for(product.columns, addresses) if len(product.columns) > 1 and has_whole_tiles else product.columns


# Blocks and tasks


def _sized(product: Product, variant: GemmVariant, tile: Tile, threads: int) -> Schedule:
    """Size the blocks of the depth and each task's part of the result for the caches, and lay out the scratch."""
    size, (*outer_columns, inner_columns) = product.element_bytes, product.columns
    batch, rows, depth = points(product.batch), points(product.rows), points(product.depth)
    tile_count = points(outer_columns) * ceil_div(inner_columns.length, tile.columns)
    columns = tile_count * tile.columns
    is_short = variant.prefetches and rows <= SHORT_BLOCK_ROWS
    shrink = ACROSS_ROWS_SHRINK if variant.left and not variant.left.along_depth else 1
    longest = SHORT_BLOCK_BYTES // (tile.columns * size) if is_short else BLOCK_BYTES // (shrink * size)
    blocks = max(ceil_div(depth, longest), 1)
    block = round_up(ceil_div(max(depth, 1), blocks), 16)
    if variant.prefetches:
        across, down = tile_count, 1
    elif variant.left is None and variant.right is None:
        across = ceil_div(tile_count, max(IN_PLACE_BYTES // (block * tile.columns * size), 1))
        down = ceil_div(rows, IN_PLACE_HEIGHT)
    else:
        across = ceil_div(columns, min(RIGHT_BYTES // (shrink * block * size), 1024))
        down = ceil_div(rows * ceil_div(columns, across) * size, SUMS_BYTES) if blocks > 1 else 1
        down = max(down, ceil_div(rows, MAX_HEIGHT))
    height, width = _task_shape(tile, threads, batch, rows, columns, down, across)
    down, across = ceil_div(rows, height), ceil_div(columns, width)

    arguments = _loop_arguments(product, tile)
    panel_depth, sums_pitch = block + 1, width + MAX_LANES + 16  # Odd multiples of a cache line share no cache set.
    arguments.set(height=height, width=width // tile.columns, tiles_down=down, tiles_across=across, streaming=0)
    arguments.set(row_count=rows, tile_count=tile_count, step_count=depth, block=block)
    arguments.set(panel_depth=panel_depth, sums_pitch=sums_pitch)
    # The task's tiles of rows share out the fetching of the next block.
    arguments.set(prefetch_step=ceil_div(tile.columns * size * tile.rows, height))
    at_once = TRANSPOSED_ROWS if variant.transposes else tile.rows
    scratch = {
        "left": LEFT_ELEMENTS * size if variant.left or variant.right else 0,
        "right": width * panel_depth * size if variant.right else 0,
        "steps": (block + TABLE_LANES) * 8,
        "rows": height * len(product.kernel.addresses) * 8,
        "transposed": tile.lanes * TRANSPOSED_PITCH * size if variant.transposes else 0,
        "sums": (round_up(height, at_once) if blocks > 1 else at_once) * sums_pitch * size,
    }
    work = batch * rows * columns * (depth + 8) // 2
    return Schedule(variant, arguments, [batch * down * across], work, arguments.lay_out_scratch(scratch, 1))


def _loop_arguments(product: Product, tile: Tile) -> Arguments:
    """Set the nests that the code walks. Each part of the kernel has its own, in which more loops may merge."""
    arguments, count = Arguments(), len(product.kernel.swept)
    arguments.set_lines("batch", product.batch, count)
    arguments.set_lines("rows", product.rows, count)
    arguments.set_lines("result_rows", merged_for(product.rows, parts_of(product.kernel).epilogue), count)
    arguments.set_lines("left_depth", merged_for(product.depth, product.left.addresses), count)
    arguments.set_lines("right_depth", merged_for(product.depth, product.right.addresses), count)
    for name, addresses in (("right_columns", product.right.addresses), ("columns", parts_of(product.kernel).epilogue)):
        *outer, inner = _column_loops(product, addresses, tile)
        tiles = Loop(ceil_div(inner.length, tile.columns), tuple([stride * tile.columns for stride in inner.strides]))
        arguments.set_axis(name, inner)
        arguments.set_lines(f"{name}_tiles", [*outer, tiles], count)
    arguments.set(panel_pitch=product.columns[0].strides[product.right.addresses[0]] if product.right.addresses else 0)
    arguments.set(
        next_rows=max([0, *(product.rows[-1].strides[a] for a in product.left.addresses)])
        * tile.rows
        * product.element_bytes
    )
    return arguments


def _has_uneven_shares(tasks: int, threads: int) -> bool:
    """Return whether the tasks do not divide among the threads, and are too few for the remainder not to matter."""
    return tasks < 8 * threads and tasks % threads != 0


def _task_shape(
    tile: Tile, threads: int, batch: int, rows: int, columns: int, down: int, across: int
) -> tuple[int, int]:
    """Return the height and width of a task's part of the result, which has at least `down` by `across` such parts."""
    fewest = down, across
    # Every cut packs one operand again, so cut the longer side, and only until the threads have even shares.
    while _has_uneven_shares(batch * down * across, threads):
        height, width = rows // (down + 1), columns // (across + 1)
        if width >= tile.columns and (width >= height or height < tile.rows):
            across += 1
        elif height >= tile.rows:
            down += 1
        else:
            break

    def shape(down: int, across: int) -> tuple[int, int]:
        return round_up(ceil_div(rows, down), tile.rows), round_up(ceil_div(columns, across), tile.columns)

    def time(shape: tuple[int, int]) -> int:
        tasks = batch * ceil_div(rows, shape[0]) * ceil_div(columns, shape[1])
        return ceil_div(tasks, threads) * (shape[0] + PACKING_ROWS) * (shape[1] + PACKING_COLUMNS)

    # Rounding to whole register tiles can make the shares uneven again, so try the neighbouring counts too.
    near = [range(max(count - 1, least), count + 2) for count, least in zip((down, across), fewest, strict=True)]
    return min([shape(down, across), *itertools.starmap(shape, itertools.product(*near))], key=time)
