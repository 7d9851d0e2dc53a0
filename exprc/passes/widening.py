"""In the precision tier `cast`, a kernel on narrow floats becomes its float32 twin, with conversions around it."""

import dataclasses
from collections.abc import Container

from exprc.ir.graph.dtypes import FLOAT32, DType
from exprc.ir.kernel.kernel import Kernel, copy_kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop
from exprc.ir.program import Layout, Plan
from exprc.passes.memory.arena import with_launches


def is_conversion(kernel: Kernel) -> bool:
    return len(kernel.buffers) == 2 and FLOAT32 in kernel.buffers and kernel == copy_kernel(*kernel.buffers)


def widened(kernel: Kernel) -> Kernel:
    """Only its stores rounded, and now the conversions after it do."""
    buffers = tuple([dtype.arithmetic for dtype in kernel.buffers])
    return kernel if is_conversion(kernel) else dataclasses.replace(kernel, buffers=buffers)


def widen(plan: Plan, chosen: Container[int]) -> Plan:
    """The plan with the launches of these numbers widened. Each narrow array gets a float32 copy with its strides."""
    sizes, launches = list(plan.temporary_bytes), list[Launch]()
    defined = {Buffer("argument", number) for number in range(len(plan.call.arguments))}
    for number, launch in enumerate(plan.launches):
        kernel = launch.kernel
        if number not in chosen or is_conversion(kernel):
            launches.append(launch)
            defined.update(launch.buffers)
            continue
        copies: dict[Buffer, tuple[Buffer, Layout, int]] = {}  # each with where element 0 is in it
        for buffer, dtype in zip(launch.buffers, kernel.buffers, strict=True):
            if dtype.is_narrow and buffer.space != "nowhere" and buffer not in copies:
                layout = (plan.call.arguments if buffer.space == "argument" else plan.results)[buffer.number]
                assert isinstance(layout, Layout)
                moves = [stride * (length - 1) for length, stride in zip(layout.shape, layout.strides, strict=True)]
                copies[buffer] = Buffer("temporary", len(sizes)), layout, -sum(move for move in moves if move < 0)
                sizes.append(FLOAT32.size * (1 + sum(map(abs, moves))))
        offsets = list(launch.offsets)
        accesses = [x.detail for x in kernel.body if x.op == "load"] + [store[:2] for store in kernel.stores]
        for buffer_number, address in accesses:
            offsets[address] += copies[array][2] if (array := launch.buffers[buffer_number]) in copies else 0
        buffers = tuple([copies[buffer][0] if buffer in copies else buffer for buffer in launch.buffers])
        written = {launch.buffers[number] for number in kernel.stored}
        launches += [_conversion(launch, x, *copies[x], back=False) for x in copies if x in defined]
        launches.append(launch._replace(kernel=widened(kernel), buffers=buffers, offsets=tuple(offsets)))
        launches += [_conversion(launch, x, *copies[x], back=True) for x in copies if x in written]
        defined.update(launch.buffers)
    return with_launches(plan, launches, sizes)


def _conversion(launch: Launch, array: Buffer, copy: Buffer, layout: Layout, start: int, back: bool) -> Launch:
    order = -1 if back else 1
    dtypes: tuple[DType, ...] = (layout.dtype, FLOAT32)[::order]
    loops = tuple([Loop(n, (stride, stride)) for n, stride in zip(layout.shape, layout.strides, strict=True) if stride])
    reason = f"it converts for {launch.kernel.key}"
    return Launch(copy_kernel(*dtypes), (loops,), (0, start)[::order], (), (array, copy)[::order], (), reason)
