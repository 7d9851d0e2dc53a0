"""This module numbers the blocks that a call of a plan binds. Temporaries that are never live together share one."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from exprc.codegen_spirv.dispatches import Dispatch
from exprc.engines.gpu.memory.pool import capacity_for
from exprc.engines.gpu.runtime import FIRST_ARRAY_SLOT
from exprc.ir.kernel.launch import Buffer


def assign_slots(
    lasting: Sequence[Buffer], dispatches: Sequence[Dispatch], page_sizes: Callable[[Buffer], list[int]]
) -> tuple[Mapping[Buffer, list[int]], list[int]]:
    """Return the slots of each array's pages, and the size of each transient slot.

    The `lasting` arrays outlive the call, and take the first slots in their order. Any other array that the dispatches
    bind is a temporary, and takes transient slots from its first use to its last.
    """
    slots: dict[Buffer, list[int]] = {}
    first_transient = FIRST_ARRAY_SLOT
    for buffer in lasting:
        pages = len(page_sizes(buffer))
        slots[buffer] = list(range(first_transient, first_transient + pages))
        first_transient += pages

    temporaries_at = [dict.fromkeys(x.buffer for x in each.windows if x.buffer not in slots) for each in dispatches]
    last_use = {buffer: time for time, buffers in enumerate(temporaries_at) for buffer in buffers}
    sizes: list[int] = []
    free: defaultdict[int, list[int]] = defaultdict(list)  # The key is the capacity of a slot's block.

    def take(size: int) -> int:
        if reusable := free[capacity_for(size)]:
            return reusable.pop()
        sizes.append(size)
        return first_transient + len(sizes) - 1

    def give_back(buffer: Buffer) -> None:
        for slot in slots[buffer]:
            free[capacity_for(sizes[slot - first_transient])].append(slot)

    for time, buffers in enumerate(temporaries_at):
        for buffer in buffers:
            if buffer not in slots:
                slots[buffer] = [take(size) for size in page_sizes(buffer)]
        for buffer in buffers:
            if last_use[buffer] == time:
                give_back(buffer)
    return slots, sizes
