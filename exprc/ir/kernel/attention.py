"""These functions find the parts of an attention kernel, and split its keys into chunks that can run in parallel.

The rows of a launch are its queries, and the columns are those of the values. The kernel accumulates up to three
*totals* over the keys: the peak, the mass and the weighted sum, which `Instruction` defines.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Launch, Loop, NewBuffer, points, unit_loop
from exprc.ir.kernel.loop_nests import advanced_offsets, chunk_runs
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div, round_up

CHUNK_MULTIPLE = 64  # A chunk of more keys than this is rounded up to a multiple of it.


class Product(NamedTuple):
    """A product is one of the matrix products that the scores are made of, such as that of queries and keys."""

    number: int  # of its instruction
    of_rows: Part  # This operand varies with the rows.
    of_keys: Part  # This operand varies with the keys.
    depth: int  # This is the index of its loop in the launch's nest of depths.


class AttentionParts(NamedTuple):
    """These are the pieces of an attention kernel. The first three are the numbers of the totals' instructions."""

    peak: int
    mass: int
    weighted: int | None
    products: list[Product]
    score: Part
    hidden: Part | None  # This mask holds where the score is -inf, whatever the products are.
    factor: Part | None  # Each weight is multiplied by this.
    values: Part | None
    epilogue: list[int]  # The epilogue and the stores use these addresses.


@functools.lru_cache(maxsize=1 << 10)
def attention_parts(kernel: Kernel) -> AttentionParts:
    """Take a kernel of the attention form apart."""

    def part(number: int) -> Part:
        return Part(number, kernel.addresses_of(kernel.reached([number], kernel.is_accumulated)))

    def optional_operand(number: int | None, index: int) -> Part | None:
        operands = () if number is None else kernel.body[number].operands
        return part(operands[index]) if index < len(operands) else None

    products = []
    for number, (op, _, operands, depth) in enumerate(kernel.body):
        if op == "product":
            products.append(Product(number, part(operands[0]), part(operands[1]), depth))
    number_by_op = {instruction.op: number for number, instruction in enumerate(kernel.body)}
    mass, weighted = number_by_op["mass"], number_by_op.get("weighted")
    return AttentionParts(
        number_by_op["peak"],
        mass,
        weighted,
        products,
        part(kernel.body[mass].operands[0]),
        optional_operand(mass, 1),
        optional_operand(weighted, 2),
        optional_operand(weighted, 1),
        kernel.addresses_of(kernel.epilogue, kernel.stores),
    )


def attention_loops(launch: Launch) -> tuple[Loop, Loop, list[Loop], Loop]:
    """Return the rows, the columns, each product's depth, and the keys. A loop that the launch lacks has length 1."""
    unit = unit_loop(len(launch.offsets))
    rows, columns, depths, keys = ((*nest, unit, unit) for nest in launch.nests[1:])
    return rows[0], columns[0], [depths[product.depth] for product in attention_parts(launch.kernel).products], keys[0]


def split_keys(launch: Launch, chunks: int, new_buffer: NewBuffer) -> Iterator[Launch]:
    """Yield launches that do the same work with the keys cut into at most `chunks` chunks.

    One or two attention launches treat the chunks as one more batch loop, and store each chunk's totals. A reduction
    over the chunks then merges those totals and runs the epilogue.
    """
    kernel, parts = launch.kernel, attention_parts(launch.kernel)
    batch, rows, columns, depths, _ = launch.nests
    keys, dtype = attention_loops(launch)[-1], kernel.body[parts.mass].dtype
    span = ceil_div(keys.length, chunks)
    if span > CHUNK_MULTIPLE:
        span = round_up(span, CHUNK_MULTIPLE)
    chunk_count = ceil_div(keys.length, span)

    # Each total gets a new buffer and address, for a dense array of shape (batch, rows, chunks, width).
    widths = {parts.peak: 1, parts.mass: 1}
    if parts.weighted is not None:
        widths[parts.weighted] = points(columns)
    column_bytes = points(batch, rows) * chunk_count * dtype.size
    buffers = (*launch.buffers, *(new_buffer(column_bytes * width) for width in widths.values()))
    offsets = (*launch.offsets, *[0] * len(widths))
    places = [(len(kernel.buffers) + index, len(kernel.swept) + index) for index in range(len(widths))]

    def with_totals(loop: Loop, step: int) -> Loop:
        """Add strides for the new addresses. One iteration moves each of them by `step` times its total's width."""
        return Loop(loop.length, (*loop.strides, *(step * width for width in widths.values())))

    steps = dense_strides((*(loop.length for loop in (*batch, *rows)), chunk_count))
    kept = [with_totals(loop, step) for loop, step in zip((*batch, *rows), steps, strict=False)]
    new_batch, new_rows = kept[: len(batch)], tuple(kept[len(batch) :])
    # A launch has columns only if it has a weighted total, and they move only the address of that one.
    new_columns = tuple([Loop(length, (*strides, 0, 0, 1)) for length, strides in columns])
    new_depths = tuple([with_totals(loop, 0) for loop in depths])

    chunk_kernel = _chunk_kernel(kernel, dict(zip(widths, places, strict=True)))
    for run in chunk_runs(keys.length, span):
        over_chunks = with_totals(Loop(run.chunks, tuple([span * stride for stride in keys.strides])), 1)
        within_chunk = with_totals(keys._replace(length=run.length), 0)
        yield launch._replace(
            kernel=chunk_kernel,
            nests=((*new_batch, over_chunks), new_rows, new_columns, new_depths, (within_chunk,)),
            offsets=advanced_offsets(offsets, over_chunks, run.first),
            buffers=buffers,
        )
    over_totals = with_totals(Loop(chunk_count, (0,) * len(kernel.swept)), 1)
    nests = ((*kept, *new_columns), (over_totals,))
    yield launch._replace(kernel=_merge_kernel(kernel, places), nests=nests, offsets=offsets, buffers=buffers)


def _chunk_kernel(kernel: Kernel, places: dict[int, tuple[int, int]]) -> Kernel:
    """Return the kernel without its epilogue. It stores each total at the buffer and address that `places` gives."""
    displacement, guard = len(kernel.body), len(kernel.body) + 1
    stores = tuple([Store(*place, total, displacement, guard) for total, place in places.items()])
    dtypes = (*kernel.buffers, *(kernel.body[total].dtype for total in places))
    return Kernel(
        Form.ATTENTION, (*kernel.body, *PLAIN_ACCESS), stores, dtypes, (*kernel.swept, *[False] * len(places))
    )


def _merge_kernel(kernel: Kernel, places: list[tuple[int, int]]) -> Kernel:
    """Return a reduction that loads the chunks' totals from `places`, merges them, and runs the kernel's epilogue.

    Each chunk's sums are relative to its own peak, so they are scaled to the greatest peak before they are added.
    """
    parts = attention_parts(kernel)
    dtype, body = kernel.body[parts.mass].dtype, [*PLAIN_ACCESS]

    def emit(op: str, *operands: int, detail: object = None) -> int:
        body.append(Instruction(op, BOOL if op == "equal" else dtype, operands, detail))
        return len(body) - 1

    chunk_peak, *chunk_sums = (emit("load", 0, 1, detail=place) for place in places)
    peak = emit("reduce", chunk_peak, detail="maximum")
    all_masked = emit("equal", peak, emit("literal", detail="-inf"))
    shift = emit("where", all_masked, emit("literal", detail="0.0"), peak)
    scale = emit("exp", emit("subtract", chunk_peak, shift))
    sums = [emit("reduce", emit("multiply", scale, chunk_sum), detail="add") for chunk_sum in chunk_sums]

    totals = (parts.peak, parts.mass, parts.weighted)
    new_numbers: dict[int | None, int] = dict(zip(totals, (peak, *sums), strict=False))
    for number in kernel.epilogue:
        if number not in new_numbers:
            instruction = kernel.body[number]
            new_numbers[number] = len(body)
            operands = tuple([new_numbers[operand] for operand in instruction.operands])
            body.append(instruction._replace(operands=operands))
    stores = tuple([store.renumbered(new_numbers.__getitem__) for store in kernel.stores])
    swept = (*[False] * len(kernel.swept), *[True] * len(places))
    return Kernel(Form.REDUCE, tuple(body), stores, (*kernel.buffers, *[dtype] * len(places)), swept)
