"""Rewrites a reduction or a product as stages, so that no kernel needs to know that its sweep is a part of one.

For each sweep, one launch folds chunks into partial results and a second folds those. Later launches load the totals.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged
from exprc.support.sizes import ceil_div

NewBuffer = Callable[[int], Buffer]  # from its bytes

_NO_DISPLACEMENT, _NO_GUARD = 0, 1
_ALIGNMENT = 4  # elements, as in a shader's vector


class _Spacing(NamedTuple):
    """Strides in an array of partial results or totals."""

    chunks: int
    rows: int


_TOTALS = _Spacing(0, 1)


def staged(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: float = math.inf) -> Iterator[Launch]:
    """Needs a sweep of several points. It is cut along its outermost loop, into `chunks` if that is long enough."""
    kernel, kept = launch.kernel, merged(loop for nest in launch.nests[:-1] for loop in nest)
    cut, *inner = merged(launch.nests[-1])
    span = ceil_div(cut.length, chunks)
    span += -span % _ALIGNMENT if span > 2 * _ALIGNMENT else 0  # so that every chunk starts aligned
    whole, rest = divmod(cut.length, span)
    rows, count = points(kept), whole + bool(rest)
    # Partial results coalesce when a chunk's lie together, but a row's must not lie pages apart.
    apart = _Spacing(rows, 1) if 8 * rows * count <= page_bytes else _Spacing(1, count)
    swept_stores = kernel.swept_stores
    other_stores = kernel.kept_stores
    totals: dict[int, Buffer] = {}

    def new_buffers(folds: Sequence[int], elements: int) -> dict[int, Buffer]:
        return {fold: new_buffer(elements * kernel.body[fold].dtype.size) for fold in folds}

    for folds in kernel.sweeps:
        partials = new_buffers(folds, rows * count)
        for first, number, length in [(0, whole, span), *[(whole, 1, rest)] * bool(rest)]:
            stage = _Stage(launch, kept, totals)
            for fold in folds:
                stage.store(fold, partials[fold], first * apart.chunks, apart)
            stage.advance(cut, first * span)
            chunk = Loop(number, tuple([span * stride for stride in cut.strides]))
            yield stage.finish(kernel.form, [chunk], [Loop(length, cut.strides), *inner])
        is_last = folds == kernel.sweeps[-1] and not swept_stores
        stage = _Stage(launch, kept, totals, partials, apart, other_stores if is_last else ())
        totals = totals | new_buffers([] if is_last else folds, rows)
        for fold in [] if is_last else folds:
            stage.store(fold, totals[fold])
        yield stage.finish(Form.REDUCE, [], [Loop(count, (0,) * len(kernel.swept))])
        if is_last:
            return
    if swept_stores:
        yield _Stage(launch, kept, totals, stores=swept_stores).finish(Form.MAP, [], [cut, *inner])
    if other_stores:
        yield _Stage(launch, kept, totals, stores=other_stores).finish(Form.MAP, [], [])


class _Stage:
    """The launch's kernel, with the folds in `totals` loaded, and those in `partials` folded from there."""

    def __init__(
        self,
        launch: Launch,
        kept: Sequence[Loop],
        totals: Mapping[int, Buffer],
        partials: Mapping[int, Buffer] | None = None,
        apart: _Spacing = _TOTALS,
        stores: Sequence[Store] = (),
    ) -> None:
        kernel = launch.kernel
        self._launch, self._kept = launch, kept
        self._buffers, self._dtypes = list(launch.buffers), list(kernel.buffers)
        self._offsets, self._swept = list(launch.offsets), list(kernel.swept)
        self._spacings: list[_Spacing] = []  # of the new addresses
        self._body = [*PLAIN_ACCESS]
        self._numbers: list[int] = []
        for number, (op, dtype, operands, detail) in enumerate(kernel.body):
            instruction = Instruction(op, dtype, tuple([self._numbers[operand] for operand in operands]), detail)
            if number in totals:
                instruction = self._load(totals[number], dtype, _TOTALS)
            elif partials and number in partials:
                self._body.append(self._load(partials[number], dtype, apart))
                instruction = Instruction("reduce", dtype, (len(self._body) - 1,), detail or "add")
            self._numbers.append(len(self._body))
            self._body.append(instruction)
        self._stores = [Store(x.buffer, x.address, *(self._numbers[n] for n in x.operands)) for x in stores]

    def _access(self, buffer: Buffer, dtype: DType, offset: int, apart: _Spacing, swept: bool) -> tuple[int, int]:
        self._buffers.append(buffer)
        self._dtypes.append(dtype)
        self._offsets.append(offset)
        self._swept.append(swept)
        self._spacings.append(apart)
        return len(self._buffers) - 1, len(self._offsets) - 1

    def _load(self, buffer: Buffer, dtype: DType, apart: _Spacing) -> Instruction:
        place = self._access(buffer, dtype, 0, apart, swept=bool(apart.chunks))
        return Instruction("load", dtype, (_NO_DISPLACEMENT, _NO_GUARD), place)

    def store(self, fold: int, buffer: Buffer, offset: int = 0, apart: _Spacing = _TOTALS) -> None:
        number = self._numbers[fold]
        place = self._access(buffer, self._body[number].dtype, offset, apart, swept=False)
        self._stores.append(Store(*place, number, _NO_DISPLACEMENT, _NO_GUARD))

    def advance(self, loop: Loop, steps: int) -> None:
        for address, stride in enumerate(loop.strides):
            self._offsets[address] += steps * stride

    def finish(self, form: Form, chunks: Sequence[Loop], swept: Sequence[Loop]) -> Launch:
        """`chunks` are more kept loops. Loops have strides for the old addresses only."""
        dense = dense_strides(tuple([loop.length for loop in self._kept]))
        is_swept = self._swept[len(self._launch.offsets) :]
        along_sweep = [apart.chunks * moves for apart, moves in zip(self._spacings, is_swept, strict=True)]
        outer = [Loop(length, (*strides, *(apart.chunks for apart in self._spacings))) for length, strides in chunks]
        for (length, strides), step in zip(self._kept, dense, strict=True):
            outer.append(Loop(length, (*strides, *(step * apart.rows for apart in self._spacings))))
        inner = [Loop(length, (*strides, *along_sweep)) for length, strides in swept]
        nests = (tuple(outer + inner),) if form is Form.MAP else (tuple(outer), tuple(inner))
        moving = tuple([swept and form is not Form.MAP for swept in self._swept])
        kernel = Kernel(form, tuple(self._body), tuple(self._stores), tuple(self._dtypes), moving)
        return self._launch._replace(
            kernel=kernel, nests=nests, offsets=tuple(self._offsets), buffers=tuple(self._buffers)
        )
