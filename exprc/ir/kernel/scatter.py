"""This module reads a kernel of the scatter form, and cuts its turns into chunks that can run in parallel.

The array that a scatter writes is its *table*. Where the turns may come in any order, each chunk updates a *partial
table* of its own, and a last launch merges those. The chunks follow from sizes alone, so no bit depends on the threads.
"""

import functools
import math
from typing import NamedTuple

from exprc.ir.graph.dtypes import BOOL, DType
from exprc.ir.graph.elementwise.op_table import identity
from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel, Store
from exprc.ir.kernel.launch import Launch, Loop, NewBuffer, Table
from exprc.ir.kernel.loop_nests import advanced_offsets, merged
from exprc.support.sizes import round_up

# Partial tables start at multiples of this many elements, with a gap of as many. So no two share a cache line, and
# those of a power of two in size do not share a cache's sets.
_SPACING = 16


class Update(NamedTuple):
    """An update is what one turn does to its element: it applies `op` to that and to `term`, or assigns `term`."""

    store: Store
    term: int  # the number of an instruction that does not read the table
    op: str = ""  # An assignment has none.
    load: int = -1  # the number of the instruction that reads the element, if there is an op


@functools.lru_cache(maxsize=1 << 10)
def update_of(kernel: Kernel) -> Update | None:
    """Return the kernel's update, or None if it stores an element in several parts."""
    if len(kernel.stores) != 1:
        return None
    (store,) = kernel.stores
    if store.buffer not in kernel.loaded:
        return Update(store, store.value)
    op, _, (load, term), _ = kernel.body[store.value]
    return Update(store, term, op, load)


def may_have_partial_tables(launch: Launch) -> bool:
    return launch.table.takes_any_order and launch.table.size > 0 and bool(partial_table_kernels(launch.kernel))


def partial_table_kernels(kernel: Kernel) -> list[Kernel]:
    """Return the kernels that fill and merge partial tables, or none if this kernel can have no such tables."""
    update = update_of(kernel)
    if update is None or not update.op or (dtype := kernel.buffers[update.store.buffer]).is_narrow:
        return []
    fill = (*PLAIN_ACCESS, Instruction("literal", dtype, (), repr(_neutral(update.op, dtype))))
    loads = [Instruction("load", dtype, (0, 1), (number, number)) for number in range(2)]
    merge = (*PLAIN_ACCESS, *loads, Instruction(update.op, dtype, (2, 3)))
    return [
        Kernel(Form.MAP, fill, (Store(0, 0, 2, 0, 1),), (dtype,), (False,)),
        Kernel(Form.SCATTER, merge, (Store(0, 2, 4, 0, 1),), (dtype, dtype), (False, True, False)),
    ]


def _neutral(op: str, dtype: DType) -> float:
    """Return the term that changes no element, and so leaves even a -0.0 that no turn reaches as it is."""
    if dtype is BOOL:
        return op == "bitwise_and"
    if op == "bitwise_and":
        return -1 if dtype.kind == "i" else dtype.limits[1]
    if op.startswith("bitwise"):
        return 0
    return math.copysign(0, -1) if op == "add" and dtype.kind == "f" else identity(op, dtype)


def partial_table_bytes(launch: Launch) -> int:
    return _table_stride(launch) * launch.kernel.buffers[launch.kernel.stores[0].buffer].size


def _table_stride(launch: Launch) -> int:
    return round_up(launch.table.size, _SPACING) + _SPACING


def longest_turn_loop(launch: Launch) -> int:
    """Return the most chunks that `with_partial_tables` can make."""
    return max([loop.length for loop in merged(launch.nests[0])], default=1)


def with_partial_tables(launch: Launch, chunks: int, new_buffer: NewBuffer) -> list[Launch]:
    """Return launches that do the same work, with one loop of the turns cut into so many chunks of equal length.

    The chunks run the launch's own kernel, with one more independent loop. Any turns that are left over come last.
    """
    kernel, update = launch.kernel, update_of(launch.kernel)
    assert update is not None
    store, stride, loops = update.store, _table_stride(launch), merged(launch.nests[0])
    # The outermost loop is cut if it can be, since that leaves the chunks' memory in the longest runs.
    cut = next(loop for loop in loops if loop.length >= min(8 * chunks, longest_turn_loop(launch)))
    span, left_over = divmod(cut.length, chunks)
    partials, table = new_buffer(chunks * partial_table_bytes(launch)), launch.buffers[store.buffer]
    ordered = Table(launch.table.size)

    def with_cut_length(length: int) -> tuple[Loop, ...]:
        return tuple([Loop(length, cut.strides) if loop is cut else loop for loop in loops])

    in_table = (store.address, kernel.body[update.load].address)
    strides = [stride if address in in_table else span * step for address, step in enumerate(cut.strides)]
    chunked = launch._replace(
        nests=(with_cut_length(span), (Loop(chunks, tuple(strides)), *launch.nests[1])),
        buffers=tuple([partials if number == store.buffer else other for number, other in enumerate(launch.buffers)]),
        table=ordered,
    )
    fill_kernel, merge_kernel = partial_table_kernels(kernel)
    fill = Launch(fill_kernel, ((Loop(chunks * stride, (1,)),),), (0,), (), (partials,), (), launch.reason)
    merge_nests = (Loop(chunks, (0, stride, 0)),), (Loop(launch.table.size, (1, 1, 1)),)
    merge = Launch(merge_kernel, merge_nests, (0, 0, 0), (), (table, partials), (), launch.reason, ordered)
    rest = launch._replace(
        nests=(with_cut_length(left_over), launch.nests[1]),
        offsets=advanced_offsets(launch.offsets, cut, chunks * span),
        table=ordered,
    )
    return [fill, chunked, merge, *([rest] if left_over else [])]
