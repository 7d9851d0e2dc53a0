"""The fold form: finding its parts in a kernel, and cutting its keys into chunks."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop, points, unit_loop
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div, round_up

CHUNK_MULTIPLE = 64  # keys


class Product(NamedTuple):
    number: int
    of_rows: Part
    of_keys: Part
    depth: int  # its place in the launch's nest of depths


class AttentionParts(NamedTuple):
    peak: int
    mass: int
    weighted: int | None
    products: list[Product]
    score: Part
    hidden: Part | None  # where the score is -inf whatever the products are
    factor: Part | None  # of each weight
    values: Part | None
    epilogue: list[int]  # addresses


@functools.lru_cache(maxsize=1 << 10)
def attention_parts(kernel: Kernel) -> AttentionParts:
    found = {instruction.op: number for number, instruction in enumerate(kernel.body)}

    def part(number: int) -> Part:
        return Part(number, kernel.addresses_of(kernel.reached([number], kernel.is_accumulated)))

    score, *hidden = kernel.body[found["mass"]].operands
    weighted = found.get("weighted")
    _, values, factor, *_ = [*map(part, () if weighted is None else kernel.body[weighted].operands), None, None, None]
    products = [(number, x) for number, x in enumerate(kernel.body) if x.op == "product"]
    return AttentionParts(
        found["peak"],
        found["mass"],
        weighted,
        [Product(number, part(x.operands[0]), part(x.operands[1]), x.detail) for number, x in products],
        part(score),
        part(hidden[0]) if hidden else None,
        factor,
        values,
        kernel.addresses_of(kernel.epilogue, kernel.stores),
    )


def attention_loops(launch: Launch) -> tuple[Loop, Loop, list[Loop], Loop]:
    """The rows, the columns, each product's depth, and the keys. One that the launch lacks has length 1."""
    single = unit_loop(len(launch.offsets))
    rows, columns, depths, keys = ((*nest, single, single) for nest in launch.nests[1:])
    return rows[0], columns[0], [depths[product.depth] for product in attention_parts(launch.kernel).products], keys[0]


def split_keys(launch: Launch, chunks: int, new_buffer: Callable[[int], Buffer]) -> Iterator[Launch]:
    """Folds of at most `chunks` chunks of the keys, which store their three totals, and then a merge of those."""
    kernel, parts = launch.kernel, attention_parts(launch.kernel)
    batch, rows, columns, depth, _ = launch.nests
    keys, dtype = attention_loops(launch)[-1], kernel.body[parts.mass].dtype
    span = ceil_div(keys.length, chunks)
    span = round_up(span, CHUNK_MULTIPLE) if span > CHUNK_MULTIPLE else span
    whole, rest = divmod(keys.length, span)
    count, width = whole + bool(rest), points(columns)
    # Each total is an array of (batch and rows, chunks), and the weighted one has columns too.
    totals = {parts.peak: 1, parts.mass: 1} | ({} if parts.weighted is None else {parts.weighted: width})
    buffers = (*launch.buffers, *(new_buffer(points(batch, rows) * count * n * dtype.size) for n in totals.values()))
    places = [(len(kernel.buffers) + n, len(kernel.swept) + n) for n in range(len(totals))]
    dtypes, unmoved = (*kernel.buffers, *[dtype] * len(totals)), (0,) * len(totals)

    def extended(loop: Loop, step: int) -> Loop:
        return Loop(loop.length, (*loop.strides, *(step * n for n in totals.values())))

    steps = dense_strides((*(loop.length for loop in (*batch, *rows)), count))
    kept = [extended(loop, step) for loop, step in zip((*batch, *rows), steps, strict=False)]
    across = tuple([Loop(length, (*strides, 0, 0, 1)) for length, strides in columns])  # only with a weighted total

    plain = PLAIN_ACCESS
    stores = [
        Store(*at, total, len(kernel.body), len(kernel.body) + 1) for at, total in zip(places, totals, strict=True)
    ]
    partial = Kernel(
        Form.ATTENTION, (*kernel.body, *plain), tuple(stores), dtypes, (*kernel.swept, *[False] * len(totals))
    )
    for first, number, length in [(0, whole, span), *[(whole, 1, rest)] * bool(rest)]:
        chunk = extended(Loop(number, tuple([span * stride for stride in keys.strides])), 1)
        offsets = tuple(
            [x + first * stride for x, stride in zip((*launch.offsets, *unmoved), chunk.strides, strict=True)]
        )
        serial = [tuple([extended(loop, 0) for loop in nest]) for nest in (depth, (keys._replace(length=length),))]
        nests = ((*kept[: len(batch)], chunk), tuple(kept[len(batch) :]), across, *serial)
        yield launch._replace(kernel=partial, nests=nests, offsets=offsets, buffers=buffers)
    body, stores = _merging(kernel, places)
    merge = Kernel(Form.REDUCE, body, tuple(stores), dtypes, (*[False] * len(kernel.swept), *[True] * len(totals)))
    nests_of_merge = ((*kept, *across), (extended(Loop(count, (0,) * len(kernel.swept)), 1),))
    yield launch._replace(kernel=merge, nests=nests_of_merge, offsets=(*launch.offsets, *unmoved), buffers=buffers)


def _merging(kernel: Kernel, places: list[tuple[int, int]]) -> tuple[tuple[Instruction, ...], list[Store]]:
    """The kernel's epilogue, after sums of the chunks' totals, each scaled from its own peak to the greatest."""
    parts = attention_parts(kernel)
    dtype, body = kernel.body[parts.mass].dtype, [*PLAIN_ACCESS]

    def emit(op: str, *operands: int, detail: object = None) -> int:
        body.append(Instruction(op, BOOL if op == "equal" else dtype, operands, detail))
        return len(body) - 1

    peaks, *others = (emit("load", 0, 1, detail=place) for place in places)
    peak = emit("reduce", peaks, detail="maximum")
    shift = emit("where", emit("equal", peak, emit("literal", detail="-inf")), emit("literal", detail="0.0"), peak)
    scale = emit("exp", emit("subtract", peaks, shift))
    sums = [emit("reduce", emit("multiply", scale, other), detail="add") for other in others]
    numbers: dict[int | None, int] = dict(zip((parts.peak, parts.mass, parts.weighted), (peak, *sums), strict=False))
    for number in kernel.epilogue:
        if number not in numbers:
            numbers[number], instruction = len(body), kernel.body[number]
            body.append(instruction._replace(operands=tuple([numbers[operand] for operand in instruction.operands])))
    return tuple(body), [Store(x.buffer, x.address, *(numbers[n] for n in x.operands)) for x in kernel.stores]
