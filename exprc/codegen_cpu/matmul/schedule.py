"""This module schedules the matmul form, which multiplies (rows × depth) by (depth × columns) for each of a batch.

`schedule_matmul` cuts the loops that reshapes divide, and then takes the first of these that suits the launch:

- `gemm.py`, if a few rows meet an operand that lies in panels, as a frozen weight does;
- `unrolled/`, with the loops uncut, if a few rows meet an operand that must be decoded;
- `gemv.py`, if one operand has only a few rows or columns;
- `small_gemm.py`, if the right operand is only a few vectors and there are many rows;
- the reduce form's schedule, if the result is a vector or a tiny matrix, or the general variant is asked for;
- `gemm.py`, for all others, with the choices of `gemm_schedule.py`.

How the result is cut into tasks changes no bits, so it may depend on the number of threads. Cutting the depth into
chunks does change them, so sizes alone decide that.
"""

from exprc.codegen_cpu.loops import MAX_LANES
from exprc.codegen_cpu.matmul.few_rows import set_loops
from exprc.codegen_cpu.matmul.gemm_schedule import (
    Product,
    is_bound_by_panels,
    oriented,
    schedule_gemm,
    schedule_swapped,
)
from exprc.codegen_cpu.matmul.gemv import ONE_ROW_BYTES, GemvVariant
from exprc.codegen_cpu.matmul.small_gemm import SmallGemmVariant
from exprc.codegen_cpu.matmul.unrolled.schedule import is_for_unrolling, schedule_unrolled
from exprc.codegen_cpu.reduce.schedule import schedule_reduce
from exprc.codegen_cpu.schedule import (
    Arguments,
    NewBuffer,
    Schedule,
    point_cost,
    scattered,
    stride_kinds,
    task_points,
)
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import specialised
from exprc.ir.kernel.matmul import matrix_loops, matrix_nests, parts_of
from exprc.ir.kernel.reshapes import split_at_reshapes
from exprc.support.sizes import ceil_div, power_of_two_from, round_up

# These constants say when a product runs as a reduction, and when its depth is cut into chunks.
SMALLEST_TILED = 32  # A result matrix of fewer elements is computed as a reduction.
DEEP = 8192  # Past this depth, a product with a small result has too few tiles to give the threads work.
SMALLEST_DEEP_TILED = 257  # This takes the place of `SMALLEST_TILED` for a product that is so deep.
# A result of more elements is not cut. Chunks make 64 × 64 up to twice as fast, and 256 × 256 little faster.
LARGEST_CHUNKED = 1 << 15
CHUNK_DEPTH, MAX_CHUNKS = 1024, 32  # Each chunk is at least so deep, and there are at most so many.

# These constants say which products `SmallGemmVariant` takes.
SMALL_GEMM_MAX_DEPTH = 32
SMALL_GEMM_MAX_VECTORS = 2  # The columns must fit in this many vector registers.
SMALL_GEMM_MAX_LEFT_COST = 3  # The left operand must be cheap, because it is evaluated one element at a time.
SMALL_GEMM_MIN_ROWS = 1024  # With fewer rows in all the matrices together, it would only add variants to compile.

# These constants say which products `GemvVariant` takes, and size its tasks.
GEMV_MAX_ROWS, GEMV_MIN_COLUMNS = 16, 32
# A result with this many rows, and with more columns than these that nearly fill a vector, is faster in tiles.
TALL, GEMV_COLUMNS = 256, 8
# Below this range, adding up a dot product's lanes costs more than the product. Above it, plain sums lose accuracy.
GEMV_DEPTHS = range(32, 8193)
GEMV_TASK_BYTES = 1 << 20  # A task of dot products reads about this much of the large operand at most.
GEMV_SUMS_BYTES = 24 << 10  # A task that adds scaled rows has about this many bytes of sums at most.

SHORT_LOOP = 4  # A register tile that runs along a loop of at most this length is mostly empty.


def _with_cut_loops(launch: Launch) -> Launch:
    """Cut the loops at their reshapes, unless that leaves neither the rows nor the columns a loop for the lanes.

    The smaller of those that would be cut then stays whole, and its operand is gathered as it is packed. The
    gradient of a convolution's filters before a pixel shuffle is such a product.
    """
    split = split_at_reshapes(launch)
    sides, cut_sides = matrix_nests(launch)[1:3], matrix_nests(split)[1:3]
    newly_cut = [side for side, cut in zip(sides, cut_sides, strict=True) if len(cut) > len(side)]
    if newly_cut and all(len(cut) > 1 and cut[-1].length <= SHORT_LOOP for cut in cut_sides):
        return split_at_reshapes(launch, whole=min(newly_cut, key=points))
    return split


def _depth_chunks(launch: Launch) -> int:
    """Return into how many chunks the depth is cut, which is 1 unless the product is deep and its result is small.

    Tasks that shared out such a result instead would each read one operand whole.
    """
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    batch, rows, columns, depth = matrix_loops(launch)
    size = rows.length * columns.length
    if depth.length <= DEEP or min(rows.length, columns.length) <= 1 or size < SMALLEST_TILED:
        return 1
    if is_for_unrolling(launch):
        return 1  # Its columns give the threads work.
    if size < SMALLEST_DEEP_TILED and not scattered(kernel, depth, [*parts.left, *parts.right]):
        return 1  # Dot products are faster as a reduction, which has chunks of its own.
    return min(depth.length // CHUNK_DEPTH, MAX_CHUNKS) if 0 < points(batch) * size <= LARGEST_CHUNKED else 1


def split_matmul(launch: Launch, new_buffer: NewBuffer, strict: bool) -> list[Launch]:
    """Return the launches that multiply chunks of the depth and then add their results, or else just `launch`."""
    chunks = 1 if strict else _depth_chunks(launch)  # A registry holds no stages of a product for the CPU.
    if chunks <= 1:
        return [launch]
    from exprc.ir.kernel.stages import staged

    # A chunk that ended within a row of an image would keep the divisions that cutting the loops takes away.
    split = _with_cut_loops(specialised(launch))
    return list(staged(split if len(split.nests[-1]) > 1 else launch, chunks, new_buffer))


def schedule_matmul(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    """Choose among the variants by the shape of the product, as this module's docstring lists them."""
    if general:
        return schedule_reduce(launch, target, threads, general)
    split = _with_cut_loops(launch)
    product = oriented(split, target)
    if is_bound_by_panels(product, target):
        schedule = schedule_gemm(product, target, threads)
    elif unrolled := schedule_unrolled(launch, target, threads):
        return unrolled
    else:
        schedule = _schedule_split(split, product, target, threads)
    schedule.launch = schedule.launch or split
    return schedule


def _schedule_split(launch: Launch, product: Product, target: Target, threads: int) -> Schedule:
    matrices, rows, columns = points(product.batch), points(product.rows), points(product.columns)
    has_one_depth = len(launch.nests[-1]) == 1
    fills_lanes = rows >= TALL and 4 * columns * product.element_bytes >= 3 * target.vector_bytes
    is_thin = has_one_depth and min(rows, columns) <= GEMV_MAX_ROWS and not (fills_lanes and columns > GEMV_COLUMNS)
    if is_thin and (gemv := _schedule_gemv(launch, target, threads, *matrix_loops(launch))):
        return gemv
    if min(rows, columns) <= 1:
        # Each element of the larger operand is used once, so packing it would gain nothing.
        return schedule_reduce(launch, target, threads, False)
    if has_one_depth and (small_gemm := _schedule_small_gemm(product, target)):
        return small_gemm
    is_deep = matrices == 1 and points(product.depth) >= DEEP  # A single tile would then be a single long task.
    if rows * columns < (SMALLEST_DEEP_TILED if is_deep else SMALLEST_TILED):
        return schedule_reduce(launch, target, threads, False)
    return schedule_swapped(launch, product, target, threads) or schedule_gemm(product, target, threads)


def _schedule_gemv(
    launch: Launch, target: Target, threads: int, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop
) -> Schedule | None:
    """Give each task a range of columns if the result has few rows or few columns, and otherwise return None.

    The large operand must be contiguous along the depth or along the columns, because it is read where it lies.
    """
    kernel, parts = launch.kernel, parts_of(launch.kernel)
    swapped = columns.length < rows.length
    small, large = (parts.right, parts.left) if swapped else (parts.left, parts.right)
    rows, columns = (columns, rows) if swapped else (rows, columns)
    if not (0 < rows.length <= GEMV_MAX_ROWS and columns.length >= GEMV_MIN_COLUMNS and depth.length in GEMV_DEPTHS):
        return None
    by_dot_products = not scattered(kernel, depth, large)
    if not by_dot_products and scattered(kernel, columns, large):
        return None
    tile_rows = min(power_of_two_from(rows.length), target.registers // 4) if by_dot_products else 0
    one_row = rows.length == 1 and not by_dot_products
    variant = GemvVariant(
        swapped,
        tile_rows,
        one_row,
        stride_kinds(kernel, depth, small),
        stride_kinds(kernel, depth if by_dot_products else columns, large),
        stride_kinds(kernel, columns, parts.epilogue),
    )

    size = kernel.body[kernel.product].dtype.size
    matrices, large_elements = points(batch), columns.length * depth.length
    if by_dot_products:
        across = ceil_div(large_elements * size, GEMV_TASK_BYTES)
    else:
        across = ceil_div(columns.length * rows.length * size, GEMV_SUMS_BYTES)
    across = round_up(across * matrices, threads) // matrices if matrices else 1  # This evens out the threads' shares.
    width = round_up(ceil_div(columns.length, across), ONE_ROW_BYTES // size if one_row else 16)
    across = ceil_div(columns.length, width)

    padded_rows = round_up(rows.length, max(tile_rows, 1))
    small_pitch, sums_pitch = round_up(depth.length, 32) + 16, round_up(width, 32) + MAX_LANES + 16
    arguments = Arguments()
    arguments.set(width=width, tiles_across=across, padded_rows=padded_rows, streaming=0)
    arguments.set(small_pitch=small_pitch, sums_pitch=sums_pitch)
    set_loops(arguments, kernel, batch, rows, columns, depth)
    scratch = arguments.lay_out_scratch({"small": padded_rows * small_pitch, "sums": padded_rows * sums_pitch}, size)
    return Schedule(variant, arguments, [matrices * across], matrices * large_elements * (rows.length + 3), scratch)


def _schedule_small_gemm(product: Product, target: Target) -> Schedule | None:
    """Give each task `height` rows, or several whole matrices, if the right operand is tiny. Otherwise return None."""
    if len(product.columns) > 1:
        return None
    kernel, swapped, left, right, batch, (rows,), (columns,), (depth,) = product.with_one_loop_of_rows()
    lanes, count = target.vector_bytes // product.element_bytes, points(batch)
    is_cheap = sum(kernel.body[number].cost for number in kernel.reached([left.value])) <= SMALL_GEMM_MAX_LEFT_COST
    fits = 0 < depth.length <= SMALL_GEMM_MAX_DEPTH and columns.length <= SMALL_GEMM_MAX_VECTORS * lanes
    if not (fits and is_cheap and count * rows.length >= SMALL_GEMM_MIN_ROWS):
        return None
    lanes = min(lanes, max(power_of_two_from(columns.length), 4))
    cost = 8 * (depth.length + point_cost(kernel))
    rows_per_task = round_up(task_points(count * rows.length, cost), 4)
    height, matrices = min(rows_per_task, rows.length), max(rows_per_task // rows.length, 1)
    arguments, down = Arguments(), ceil_div(rows.length, height)
    arguments.set(height=height, tiles_down=down, matrices=matrices, matrix_count=count)
    set_loops(arguments, kernel, batch, rows, columns, depth)
    strides = [stride_kinds(kernel, columns, addresses) for addresses in (right.addresses, parts_of(kernel).epilogue)]
    variant = SmallGemmVariant(swapped, lanes, *strides)
    tasks, scratch = down * ceil_div(count, matrices), depth.length * target.vector_bytes
    return Schedule(variant, arguments, [tasks], count * rows.length * cost, scratch)
