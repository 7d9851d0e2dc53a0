"""These functions find the parts of a scan kernel, and split its steps into chunks that can run in parallel.

A scan is a running sum along the *steps* of each *line*. The graph operation `Scan` defines the roles of its operands.
A *weighted* scan carries a vector of sums along the inner loop, its *state*, and gives their product with the weights.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Launch, Loop, NewBuffer, points, unit_loop
from exprc.ir.kernel.loop_nests import ChunkRun, advanced_offsets, chunk_runs
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div

# A weighted scan adds without compensation. One of more steps than this is cut into chunks, to bound its error.
PLAIN_STEPS = 2048
# One line of a weighted scan holds at most this many sums. A larger state is scanned in slices.
MAX_STATE = 128


class ScanParts(NamedTuple):
    """These are the pieces of a scan kernel."""

    number: int  # of the scan instruction
    reverse: bool
    # The operands are listed by role. If a weighted scan's terms are a product, they appear as "terms" and "factors".
    operands: dict[str, Part]
    epilogue: list[int]  # The epilogue and the stores use these addresses.


@functools.lru_cache(maxsize=1 << 10)
def scan_parts(kernel: Kernel) -> ScanParts:
    """Take a kernel of the scan form apart."""
    ((number,),) = kernel.sweeps
    reverse, roles = kernel.body[number].detail
    values = dict(zip(roles, kernel.body[number].operands, strict=True))
    if "weights" in values and (terms := kernel.body[values["terms"]]).op == "multiply":
        values["terms"], values["factors"] = terms.operands
    operands = {role: Part(value, kernel.addresses_of(kernel.reached([value]))) for role, value in values.items()}
    return ScanParts(number, reverse, operands, kernel.addresses_of(kernel.epilogue, kernel.stores))


def scan_loops(launch: Launch) -> list[Loop]:
    """Return the steps and the inner loop. A loop that the launch lacks has length 1."""
    return [nest[0] if nest else unit_loop(len(launch.offsets)) for nest in launch.nests[1:]]


def split_steps(launch: Launch, span: int, new_buffer: NewBuffer) -> Iterator[Launch]:
    """Yield launches that do the same work with the steps cut into chunks of `span`. There must be more than one.

    A reduction sums each chunk, a scan of those totals gives each chunk its start, and then every chunk is scanned
    from its own start. Chunks are numbered in the order in which the scan takes them.
    """
    kernel, parts = launch.kernel, scan_parts(launch.kernel)
    lines, _, inner = launch.nests
    steps, dtype = scan_loops(launch)[0], kernel.body[parts.number].dtype
    chunk_count = ceil_div(steps.length, span)
    direction = -1 if parts.reverse else 1

    # There are three new arrays of shape (lines, inner, chunks): each chunk's total, its last reset and its start.
    # Each has a new address, and a fourth new address is a counter of steps or of chunks.
    dtypes = (dtype, INT64, dtype)
    elements = points(lines, inner) * chunk_count
    buffers = (*launch.buffers, *(new_buffer(elements * array_dtype.size) for array_dtype in dtypes))
    dense = dense_strides((*(loop.length for loop in (*lines, *inner)), chunk_count))
    kept = [
        Loop(loop.length, (*loop.strides, stride, stride, stride, 0))
        for loop, stride in zip((*lines, *inner), dense, strict=False)
    ]
    kernels = _StageKernels(kernel, dtypes)

    def locate(run: ChunkRun) -> tuple[tuple[int, ...], Loop, Loop]:
        """Return the offsets, the loop over the run's chunks, and the loop over the steps of one chunk."""
        if parts.reverse:
            first_step, first_count = steps.length - run.first * span - run.length, run.length
        else:
            first_step, first_count = run.first * span, 0
        offsets = (*advanced_offsets(launch.offsets, steps, first_step), run.first, run.first, run.first, first_count)
        over_chunks = Loop(run.chunks, (*(direction * span * stride for stride in steps.strides), 1, 1, 1, 0))
        return offsets, over_chunks, Loop(run.length, (*steps.strides, 0, 0, 0, direction))

    # No chunk starts from the total of the last one, so that is left out.
    offsets, over_chunks, within_chunk = locate(ChunkRun(0, chunk_count - 1, span))
    nests: tuple[tuple[Loop, ...], ...] = ((*kept, over_chunks), (within_chunk,))
    yield launch._replace(kernel=kernels.sum_chunks(), nests=nests, offsets=offsets, buffers=buffers)

    # The offsets of -1 make each chunk read the total and the last reset of the chunk before it.
    over_totals = Loop(chunk_count, (*[0] * len(launch.offsets), 1, 1, 1, 1))
    nests, offsets = (tuple(kept), (over_totals,), ()), (*launch.offsets, -1, -1, 0, 0)
    yield launch._replace(kernel=kernels.scan_totals(), nests=nests, offsets=offsets, buffers=buffers)

    for run in chunk_runs(steps.length, span):
        offsets, over_chunks, within_chunk = locate(run)
        nests = ((*kept[: len(lines)], over_chunks), (within_chunk,), tuple(kept[len(lines) :]))
        yield launch._replace(kernel=kernels.scan_chunks(), nests=nests, offsets=offsets, buffers=buffers)


class _StageKernels:
    """This builds the three kernels of a split scan.

    They share one growing body, which starts with the instructions before the scan. In each kernel, only what its own
    stores need is live. A *place* is a buffer and an address.
    """

    def __init__(self, kernel: Kernel, new_dtypes: tuple[DType, ...]) -> None:
        self._kernel, self._dtypes = kernel, (*kernel.buffers, *new_dtypes)
        self._scan_number = scan_parts(kernel).number
        self._scan = kernel.body[self._scan_number]
        self._operands = dict(zip(self._scan.detail[1], self._scan.operands, strict=True))
        self._body = list(kernel.body[: self._scan_number])
        places = [(len(kernel.buffers) + index, len(kernel.swept) + index) for index in range(3)]
        self._totals, self._last_resets, self._starts = places
        self._no_displacement, self._no_guard = map(self._append, PLAIN_ACCESS)
        self._counter = self._append(Instruction("position", INT64, (), len(kernel.swept) + 3))
        self._zero = self._append(Instruction("literal", INT64, (), "0"))

    def sum_chunks(self) -> Kernel:
        """Return the reduction that sums each chunk's terms from its last reset on.

        If the scan has resets, this also stores the step of that reset, or -1 for a chunk without one.
        """
        terms, stores = self._operands["terms"], []
        if "resets" in self._operands:
            no_reset = self._append(Instruction("literal", INT64, (), "-1"))
            reset_step = self._emit("where", self._operands["resets"], self._counter, no_reset)
            last_reset = self._emit("reduce", reset_step, detail="maximum")
            zero_term = self._append(Instruction("literal", self._scan.dtype, (), "0"))
            terms = self._emit("where", self._emit("less", self._counter, last_reset), zero_term, terms)
            stores.append(self._store(self._last_resets, last_reset))
        total = self._emit("reduce", terms, detail="add")
        return self._finish(Form.REDUCE, [*stores, self._store(self._totals, total)])

    def scan_totals(self) -> Kernel:
        """Return the scan that finds each chunk's start. Its term for a chunk is the total of the chunk before."""
        has_previous = self._emit("greater", self._counter, self._zero)
        guard = self._emit("all", has_previous)
        operands = {"terms": self._load(self._totals, guard), "start": self._operands["start"]}
        if "resets" in self._operands:
            has_reset = self._emit("greater_equal", self._load(self._last_resets, guard), self._zero)
            operands["resets"] = self._emit("bitwise_and", has_previous, has_reset)
        scan = Instruction("scan", self._scan.dtype, tuple(operands.values()), (False, tuple(operands)))
        return self._finish(Form.SCAN, [self._store(self._starts, self._append(scan))])

    def scan_chunks(self) -> Kernel:
        """Return the original kernel with its start loaded for each chunk. Every call returns an equal kernel."""
        shared_length = len(self._body)
        operands = self._operands | {"start": self._load(self._starts, self._no_guard)}
        shift = self._append(self._scan._replace(operands=tuple(operands.values()))) - self._scan_number

        def new_number(number: int) -> int:
            return number + shift if number >= self._scan_number else number

        for instruction in self._kernel.body[self._scan_number + 1 :]:
            self._append(instruction._replace(operands=tuple(map(new_number, instruction.operands))))
        kernel = self._finish(Form.SCAN, [store.renumbered(new_number) for store in self._kernel.stores])
        del self._body[shared_length:]
        return kernel

    def _append(self, instruction: Instruction) -> int:
        self._body.append(instruction)
        return len(self._body) - 1

    def _emit(self, op: str, *operands: int, detail: object = None) -> int:
        dtype = BOOL if op in COMPARISONS else self._body[operands[-1]].dtype
        return self._append(Instruction(op, dtype, operands, detail))

    def _load(self, place: tuple[int, int], guard: int) -> int:
        return self._append(Instruction("load", self._dtypes[place[0]], (self._no_displacement, guard), place))

    def _store(self, place: tuple[int, int], value: int) -> Store:
        return Store(*place, value, self._no_displacement, self._no_guard)

    def _finish(self, form: Form, stores: list[Store]) -> Kernel:
        arrays_are_swept = form is Form.SCAN
        swept = (*self._kernel.swept, *[arrays_are_swept] * 3, True)
        return Kernel(form, tuple(self._body), tuple(stores), self._dtypes, swept)
