"""The scan form: finding its parts in a kernel, and cutting its steps into chunks."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop, points, unit_loop
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div

PLAIN_STEPS = 2048  # a weighted scan adds without compensation, so a longer one is cut into chunks
MAX_STATE = 128  # sums that one line of a weighted scan holds


class ScanParts(NamedTuple):
    number: int
    reverse: bool
    # By role. The terms of a weighted scan, if they are a product, are "terms" times "factors".
    operands: dict[str, Part]
    epilogue: list[int]  # addresses


@functools.lru_cache(maxsize=1 << 10)
def scan_parts(kernel: Kernel) -> ScanParts:
    ((number,),) = kernel.sweeps
    reverse, roles = kernel.body[number].detail
    values = dict(zip(roles, kernel.body[number].operands, strict=True))
    if "weights" in values and (terms := kernel.body[values["terms"]]).op == "multiply":
        values["terms"], values["factors"] = terms.operands
    operands = {role: Part(x, kernel.addresses_of(kernel.reached([x]))) for role, x in values.items()}
    return ScanParts(number, reverse, operands, kernel.addresses_of(kernel.epilogue, kernel.stores))


def scan_loops(launch: Launch) -> list[Loop]:
    """The steps and the inner loop. One that the kernel lacks has length 1."""
    return [nest[0] if nest else unit_loop(len(launch.offsets)) for nest in launch.nests[1:]]


def split_steps(launch: Launch, span: int, new_buffer: Callable[[int], Buffer]) -> Iterator[Launch]:
    """Sums of chunks of `span` steps, a scan of those, and then a scan of each chunk from its own start.

    Needs more steps than `span`. Chunks are numbered in the order that the scan takes them.
    """
    kernel, parts, (lines, _, inner) = launch.kernel, scan_parts(launch.kernel), launch.nests
    steps, dtype = scan_loops(launch)[0], kernel.body[parts.number].dtype
    count, way = ceil_div(steps.length, span), -1 if parts.reverse else 1
    # Three arrays of (lines, inner, chunks), with an address each. A fourth address counts steps or chunks.
    dtypes = (dtype, INT64, dtype)
    buffers = (*launch.buffers, *(new_buffer(points(lines, inner) * count * x.size) for x in dtypes))
    dense = dense_strides((*(loop.length for loop in (*lines, *inner)), count))
    kept = [Loop(x.length, (*x.strides, n, n, n, 0)) for x, n in zip((*lines, *inner), dense, strict=False)]
    stages = _Stages(kernel, dtypes)

    def chunks(first: int, number: int, length: int) -> tuple[tuple[int, ...], Loop, Loop]:
        """The offsets, the loop over these chunks, and the loop within one."""
        start = steps.length - first * span - length if parts.reverse else first * span
        offsets = [offset + start * stride for offset, stride in zip(launch.offsets, steps.strides, strict=True)]
        across = Loop(number, (*(way * span * stride for stride in steps.strides), 1, 1, 1, 0))
        return (
            (*offsets, first, first, first, length * parts.reverse),
            across,
            Loop(length, (*steps.strides, 0, 0, 0, way)),
        )

    offsets, across, within = chunks(0, count - 1, span)
    yield launch._replace(kernel=stages.totals(), nests=((*kept, across), (within,)), offsets=offsets, buffers=buffers)
    each = Loop(count, (*[0] * len(launch.offsets), 1, 1, 1, 1))
    offsets = (*launch.offsets, -1, -1, 0, 0)
    yield launch._replace(kernel=stages.starts(), nests=(tuple(kept), (each,), ()), offsets=offsets, buffers=buffers)
    whole, rest = divmod(steps.length, span)
    for run in [(0, whole, span), *[(whole, 1, rest)] * bool(rest)]:
        offsets, across, within = chunks(*run)
        nests = ((*kept[: len(lines)], across), (within,), tuple(kept[len(lines) :]))
        yield launch._replace(kernel=stages.chunk(), nests=nests, offsets=offsets, buffers=buffers)


class _Stages:
    """The kernels of a split scan. They share a body, in which each finds what it stores."""

    def __init__(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> None:
        self._kernel, self._dtypes = kernel, (*kernel.buffers, *dtypes)
        self._number = scan_parts(kernel).number
        self._scan = kernel.body[self._number]
        self._operands = dict(zip(self._scan.detail[1], self._scan.operands, strict=True))
        self._body = list(kernel.body[: self._number])
        self._totals, self._last_resets, self._starts = (
            (len(kernel.buffers) + n, len(kernel.swept) + n) for n in range(3)
        )
        self._plain = self._add(PLAIN_ACCESS[0]), self._add(PLAIN_ACCESS[1])
        self._counter = self._add(Instruction("position", INT64, (), len(kernel.swept) + 3))
        self._zero = self._add(Instruction("literal", INT64, (), "0"))

    def _add(self, instruction: Instruction) -> int:
        self._body.append(instruction)
        return len(self._body) - 1

    def _emit(self, op: str, *operands: int, detail: object = None) -> int:
        dtype = BOOL if op in COMPARISONS else self._body[operands[-1]].dtype
        return self._add(Instruction(op, dtype, operands, detail))

    def _load(self, place: tuple[int, int], guard: int) -> int:
        return self._add(Instruction("load", self._dtypes[place[0]], (self._plain[0], guard), place))

    def _finish(self, form: Form, stores: list[Store]) -> Kernel:
        swept = (*self._kernel.swept, *[form is Form.SCAN] * 3, True)
        return Kernel(form, tuple(self._body), tuple(stores), self._dtypes, swept)

    def totals(self) -> Kernel:
        """Of each chunk's terms from its last reset on. Stores also where that is, or -1."""
        terms, stores = self._operands["terms"], []
        if "resets" in self._operands:
            nowhere = self._add(Instruction("literal", INT64, (), "-1"))
            places = self._emit("where", self._operands["resets"], self._counter, nowhere)
            last = self._emit("reduce", places, detail="maximum")
            nothing = self._add(Instruction("literal", self._scan.dtype, (), "0"))
            terms = self._emit("where", self._emit("less", self._counter, last), nothing, terms)
            stores.append(Store(*self._last_resets, last, *self._plain))
        total = self._emit("reduce", terms, detail="add")
        return self._finish(Form.REDUCE, [*stores, Store(*self._totals, total, *self._plain)])

    def starts(self) -> Kernel:
        """Each chunk's step takes the total of the chunk before it."""
        follows = self._emit("greater", self._counter, self._zero)
        guard = self._emit("all", follows)
        operands = {"terms": self._load(self._totals, guard), "start": self._operands["start"]}
        if "resets" in self._operands:
            has_reset = self._emit("greater_equal", self._load(self._last_resets, guard), self._zero)
            operands["resets"] = self._emit("bitwise_and", follows, has_reset)
        sums = self._add(Instruction("scan", self._scan.dtype, tuple(operands.values()), (False, tuple(operands))))
        return self._finish(Form.SCAN, [Store(*self._starts, sums, *self._plain)])

    def chunk(self) -> Kernel:
        size = len(self._body)
        operands = self._operands | {"start": self._load(self._starts, self._plain[1])}
        shift = self._add(self._scan._replace(operands=tuple(operands.values()))) - self._number

        def moved(numbers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([number + shift * (number >= self._number) for number in numbers])

        self._body += [x._replace(operands=moved(x.operands)) for x in self._kernel.body[self._number + 1 :]]
        kernel = self._finish(Form.SCAN, [Store(x.buffer, x.address, *moved(x.operands)) for x in self._kernel.stores])
        del self._body[size:]
        return kernel
