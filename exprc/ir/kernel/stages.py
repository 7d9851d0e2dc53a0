"""This module splits the sweep of a reduction or a matmul into chunks that can run in parallel.

The result is a sequence of ordinary launches, the *stages*, so no code generator needs to know that a sweep is a part
of a longer one. Each sweep of the kernel takes two steps. First every chunk is accumulated into *partial results*.
Then a reduction over the chunks combines those into *totals*, which later stages load.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop, NewBuffer, points
from exprc.ir.kernel.loop_nests import chunk_runs, merged
from exprc.support.sizes import ceil_div, round_up

_NO_DISPLACEMENT, _NO_GUARD = 0, 1  # A stage's body starts with `PLAIN_ACCESS`, whose instructions get these numbers.
_ALIGNMENT = 4  # A shader's vector has this many elements, so chunks that start at multiples of it can use vectors.
_WIDEST_ELEMENT = 8  # in bytes


class _Strides(NamedTuple):
    """These are the strides of an array of partial results or totals. A row is one point of the kept loops."""

    chunk: int
    row: int


_STRIDES_OF_TOTALS = _Strides(chunk=0, row=1)


def staged(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: float = math.inf) -> Iterator[Launch]:
    """Yield launches that do the same work with the outermost swept loop cut into at most `chunks` chunks.

    The sweep must have more than one point. `page_bytes` is the most that a device can bind in one piece.
    """
    kernel = launch.kernel
    kept = merged(loop for nest in launch.nests[:-1] for loop in nest)
    cut_loop, *inner_loops = merged(launch.nests[-1])
    span = ceil_div(cut_loop.length, chunks)
    if span > 2 * _ALIGNMENT:
        span = round_up(span, _ALIGNMENT)
    rows, chunk_count = points(kept), ceil_div(cut_loop.length, span)
    # Accesses coalesce when the partial results of one chunk lie together, but those of a row must not be pages apart.
    fits_one_page = _WIDEST_ELEMENT * rows * chunk_count <= page_bytes
    strides = _Strides(chunk=rows, row=1) if fits_one_page else _Strides(chunk=1, row=chunk_count)

    def new_buffers(accumulations: Sequence[int], elements: int) -> dict[int, Buffer]:
        return {number: new_buffer(elements * kernel.body[number].dtype.size) for number in accumulations}

    totals: dict[int, Buffer] = {}
    for accumulations in kernel.sweeps:
        partials = new_buffers(accumulations, rows * chunk_count)
        for run in chunk_runs(cut_loop.length, span):
            stage = _Stage(launch, kept, totals)
            for number in accumulations:
                stage.store(number, partials[number], run.first * strides.chunk, strides)
            stage.advance(cut_loop, run.first * span)
            over_chunks = Loop(run.chunks, tuple([span * stride for stride in cut_loop.strides]))
            yield stage.finish(kernel.form, [over_chunks], [Loop(run.length, cut_loop.strides), *inner_loops])

        over_partials = Loop(chunk_count, (0,) * len(kernel.swept))
        if accumulations == kernel.sweeps[-1] and not kernel.swept_stores:
            # No later stage needs these totals, so the stage that combines them runs the epilogue too.
            stage = _Stage(launch, kept, totals, partials, strides, kernel.kept_stores)
            yield stage.finish(Form.REDUCE, [], [over_partials])
            return
        stage = _Stage(launch, kept, totals, partials, strides)
        totals = totals | new_buffers(accumulations, rows)
        for number in accumulations:
            stage.store(number, totals[number])
        yield stage.finish(Form.REDUCE, [], [over_partials])

    if kernel.swept_stores:
        yield _Stage(launch, kept, totals, stores=kernel.swept_stores).finish(Form.MAP, [], [cut_loop, *inner_loops])
    if kernel.kept_stores:
        yield _Stage(launch, kept, totals, stores=kernel.kept_stores).finish(Form.MAP, [], [])


class _Stage:
    """This builds one stage from a copy of the launch's kernel, which has only the `stores` that are passed in.

    An accumulation in `totals` becomes a load from that buffer. One in `partials` becomes a reduction over the partial
    results in that buffer, which has the given `strides`.
    """

    def __init__(
        self,
        launch: Launch,
        kept: Sequence[Loop],
        totals: Mapping[int, Buffer],
        partials: Mapping[int, Buffer] | None = None,
        strides: _Strides = _STRIDES_OF_TOTALS,
        stores: Sequence[Store] = (),
    ) -> None:
        kernel = launch.kernel
        self._launch, self._kept = launch, kept
        self._buffers, self._dtypes = list(launch.buffers), list(kernel.buffers)
        self._offsets, self._swept = list(launch.offsets), list(kernel.swept)
        self._new_strides: list[_Strides] = []  # There is one entry for each address that the stage adds.
        self._body = [*PLAIN_ACCESS]
        self._new_numbers: list[int] = []  # Each instruction of the original body has this number in the stage.
        for number, (op, dtype, operands, detail) in enumerate(kernel.body):
            if number in totals:
                instruction = self._load(totals[number], dtype, _STRIDES_OF_TOTALS)
            elif partials and number in partials:
                self._body.append(self._load(partials[number], dtype, strides))
                combining_op = "add" if op == "product" else detail
                instruction = Instruction("reduce", dtype, (len(self._body) - 1,), combining_op)
            else:
                new_operands = tuple([self._new_numbers[operand] for operand in operands])
                instruction = Instruction(op, dtype, new_operands, detail)
            self._new_numbers.append(len(self._body))
            self._body.append(instruction)
        self._stores = [store.renumbered(self._new_numbers.__getitem__) for store in stores]

    def _add_array(self, buffer: Buffer, dtype: DType, offset: int, strides: _Strides, swept: bool) -> tuple[int, int]:
        """Give the kernel another buffer with an address of its own, and return the numbers of both."""
        self._buffers.append(buffer)
        self._dtypes.append(dtype)
        self._offsets.append(offset)
        self._swept.append(swept)
        self._new_strides.append(strides)
        return len(self._buffers) - 1, len(self._offsets) - 1

    def _load(self, buffer: Buffer, dtype: DType, strides: _Strides) -> Instruction:
        place = self._add_array(buffer, dtype, 0, strides, swept=bool(strides.chunk))
        return Instruction("load", dtype, (_NO_DISPLACEMENT, _NO_GUARD), place)

    def store(self, accumulation: int, buffer: Buffer, offset: int = 0, strides: _Strides = _STRIDES_OF_TOTALS) -> None:
        """Store the result of an accumulation, which is given by its number in the original kernel."""
        number = self._new_numbers[accumulation]
        place = self._add_array(buffer, self._body[number].dtype, offset, strides, swept=False)
        self._stores.append(Store(*place, number, _NO_DISPLACEMENT, _NO_GUARD))

    def advance(self, loop: Loop, iterations: int) -> None:
        """Start the stage this many iterations into one of the original loops."""
        for address, stride in enumerate(loop.strides):
            self._offsets[address] += iterations * stride

    def finish(self, form: Form, chunk_loops: Sequence[Loop], swept_loops: Sequence[Loop]) -> Launch:
        """Return the stage's launch, in which `chunk_loops` are kept as well.

        The loops that are passed in have strides only for the original addresses. A map has no sweep, so there the
        `swept_loops` become independent too.
        """
        new_strides = self._new_strides
        chunk_strides = [strides.chunk for strides in new_strides]
        outer = [Loop(loop.length, (*loop.strides, *chunk_strides)) for loop in chunk_loops]
        row_steps = dense_strides(tuple([loop.length for loop in self._kept]))
        for loop, step in zip(self._kept, row_steps, strict=True):
            outer.append(Loop(loop.length, (*loop.strides, *(step * strides.row for strides in new_strides))))
        new_swept = self._swept[len(self._launch.offsets) :]
        sweep_strides = [stride if is_swept else 0 for stride, is_swept in zip(chunk_strides, new_swept, strict=True)]
        inner = [Loop(loop.length, (*loop.strides, *sweep_strides)) for loop in swept_loops]

        nests: tuple[tuple[Loop, ...], ...]
        if form is Form.MAP:
            nests, swept = (tuple(outer + inner),), (False,) * len(self._swept)
        else:
            nests, swept = (tuple(outer), tuple(inner)), tuple(self._swept)
        pairs = self._launch.kernel.pairs
        kernel = Kernel(form, tuple(self._body), tuple(self._stores), tuple(self._dtypes), swept, pairs=pairs)
        return self._launch._replace(
            kernel=kernel, nests=nests, offsets=tuple(self._offsets), buffers=tuple(self._buffers)
        )
