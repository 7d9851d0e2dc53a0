"""This module offers a map or a reduction to the schedule of windows, and otherwise gives it its form's usual one.

Only a launch that passes a quick test imports the rest of the package, so that other programs start sooner.
"""

from exprc.codegen_cpu.map import schedule_map
from exprc.codegen_cpu.reduce.schedule import schedule_reduce
from exprc.codegen_cpu.schedule import Schedule
from exprc.codegen_cpu.targets import Target
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged

# A sum of so many shifted slices, at so many points, is faster as a reduction over windows.
FEWEST_SHIFTS, SMALLEST_SHIFTED = 9, 1 << 12


def schedule_map_or_windows(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    if not general and _may_sum_shifted_slices(launch):
        from exprc.codegen_cpu.windows.schedule import schedule_shifted_sum

        if windowed := schedule_shifted_sum(launch, target):
            return windowed
    return schedule_map(launch, target, threads, general)


def _may_sum_shifted_slices(launch: Launch) -> bool:
    """Tell whether a map is large, and loads one buffer at many addresses."""
    kernel = launch.kernel
    if len(kernel.swept) < FEWEST_SHIFTS or kernel.pairs:
        return False
    read = [kernel.body[number].detail[0] for number in kernel.live if kernel.body[number].op == "load"]
    return max(map(read.count, read), default=0) >= FEWEST_SHIFTS and points(*launch.nests) >= SMALLEST_SHIFTED


def schedule_reduce_or_windows(launch: Launch, target: Target, threads: int, general: bool) -> Schedule:
    if not general and not launch.kernel.swept_stores:
        kept, swept = merged(loop for nest in launch.nests[:-1] for loop in nest), merged(launch.nests[-1])
        if _may_have_windows(launch.kernel.addresses, kept, swept):
            from exprc.codegen_cpu.windows.schedule import schedule_windows

            if windowed := schedule_windows(launch, kept, swept, target):
                return windowed
    return schedule_reduce(launch, target, threads, general)


def _may_have_windows(addresses: list[int], kept: list[Loop], swept: list[Loop]) -> bool:
    """Tell whether a reduction is over several loops, or over one that covers the same memory as a kept loop."""
    if not (kept and swept and points(kept, swept)):
        return False
    return len(swept) > 1 or any(_overlap(loop, swept[0], address) for loop in kept for address in addresses)


def _overlap(first: Loop, second: Loop, address: int) -> bool:
    one, other = first.strides[address], second.strides[address]
    return bool(one and other) and abs(one) < abs(other) * second.length and abs(other) < abs(one) * first.length
