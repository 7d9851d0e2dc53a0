"""Numbers the blocks that a call of a plan binds, and lets temporaries that are never live together share one."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from exprc.codegen_spirv.dispatches import Dispatch
from exprc.engines.gpu.memory.pool import capacity_for
from exprc.engines.gpu.runtime import FAULT_SLOT
from exprc.ir.kernel.launch import Buffer


def assign_slots(
    lasting: Sequence[Buffer], dispatches: Sequence[Dispatch], page_sizes: Callable[[Buffer], list[int]]
) -> tuple[Mapping[Buffer, list[int]], list[int]]:
    """The slots of each array's pages, and the size of each transient slot. Those follow the `lasting` arrays'."""
    slots: dict[Buffer, list[int]] = {}
    first = FAULT_SLOT + 1
    for buffer in lasting:
        slots[buffer] = list(range(first, first := first + len(page_sizes(buffer))))
    used = [dict.fromkeys(x.buffer for x in dispatch.windows if x.buffer not in slots) for dispatch in dispatches]
    last_use = {buffer: time for time, buffers in enumerate(used) for buffer in buffers}
    sizes: list[int] = []
    free: defaultdict[int, list[int]] = defaultdict(list)

    def take(size: int) -> int:
        if reusable := free[capacity_for(size)]:
            return reusable.pop()
        sizes.append(size)
        return first + len(sizes) - 1

    for time, buffers in enumerate(used):
        slots |= {buffer: list(map(take, page_sizes(buffer))) for buffer in buffers if buffer not in slots}
        for slot in [slot for buffer in buffers if last_use[buffer] == time for slot in slots[buffer]]:
            free[capacity_for(sizes[slot - first])].append(slot)
    return slots, sizes
