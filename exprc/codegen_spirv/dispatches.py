"""This module turns a launch into *dispatches*, which are runs of a shader that stay within a device's limits.

A launch that exceeds a limit is rewritten as smaller launches, again and again, until each one fits. So no shader needs
to know about the limits. A long serial loop is also cut where that keeps more of the device busy.
"""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from exprc.codegen_spirv.forms import rules_for
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, MAX_GROUPS, Limits, Profile
from exprc.codegen_spirv.limits.ranges import extent, int32_values
from exprc.codegen_spirv.limits.splitting import halves, packed
from exprc.codegen_spirv.limits.windows import Window, array_bindings, bound_pages, can_bind, windows_of
from exprc.codegen_spirv.schedule import GENERAL_DEPTH, GENERAL_SERIAL_DEPTH, Schedule, ScheduleOptions
from exprc.codegen_spirv.variant import Binding, Variant
from exprc.errors import LimitError
from exprc.ir.kernel.kernel import NESTS, Kernel, NestRole
from exprc.ir.kernel.launch import Buffer, Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged, one_point, specialised
from exprc.ir.program import Layout, Plan
from exprc.support.sizes import ceil_div

MAX_COUNT = 2**31  # Neither a dispatch's outer points nor its inner ones exceed this, so 32-bit counters have room.
MAX_DISPATCHES = 1 << 14  # A launch that needs more than this is refused.


class Dispatch(NamedTuple):
    """A dispatch is a launch that fits the device, with all that is needed to choose its shader and run it."""

    launch: Launch
    variant: Variant
    arguments: dict[str, int]  # A shader reads the low 32 bits of each.
    groups: tuple[int, int]  # These are the numbers of workgroups along x and y.
    windows: list[Window]  # There is one for each of the variant's bindings.


def array_sizes(plan: Plan) -> dict[Buffer, int]:
    """Return the size in bytes of each array of the plan."""
    sizes = {Buffer("nowhere", 0): 0}
    for space, layouts in (("argument", plan.call.arguments), ("result", plan.results)):
        for number, layout in enumerate(layouts):
            if isinstance(layout, Layout):
                sizes[Buffer(space, number)] = layout.nbytes
    return sizes | {Buffer("temporary", number): size for number, size in enumerate(plan.temporary_bytes)}


def stage_kernels(kernel: Kernel) -> list[Kernel]:
    """Return the kernels that a launch runs once its serial loop is cut into chunks. No size affects them."""
    _, split, listed = rules_for(kernel.form)
    if listed:
        return listed(kernel)
    if split is None:
        return []
    serial_nest = (Loop(4, (0,) * len(kernel.swept)),)  # Every form can cut a loop of this length in two.
    is_serial = [role in (NestRole.SWEPT, NestRole.ORDERED) for role in NESTS[kernel.form].values()]
    launch = one_point(kernel)._replace(nests=tuple([serial_nest if serial else () for serial in is_serial]))
    stages = split(launch, 2, lambda size: Buffer("scratch", 0), AMPLE_LIMITS.page_bytes)
    return [stage.kernel for stage in stages or ()]


class DispatchPlanner:
    """A dispatcher fits the launches of one plan to one device.

    `sizes` has the bytes of each array, and the dispatcher adds to it the arrays that its rewrites need, in the space
    "scratch". With `general`, it chooses only variants that depend on nothing but their kernel. With `fewest_cuts`, it
    cuts a serial loop only where a limit calls for that, and never because a schedule advises it.
    """

    def __init__(
        self,
        sizes: dict[Buffer, int],
        limits: Limits,
        profile: Profile,
        general: bool = False,
        fewest_cuts: bool = False,
    ) -> None:
        self.sizes = sizes
        self._limits, self._general, self._fewest_cuts = limits, general, fewest_cuts
        self._options = ScheduleOptions(limits, profile, general)

    def dispatches(self, launch: Launch) -> list[Dispatch]:
        """Return the dispatches that do the launch's work, in the order in which they must run."""
        found = []
        for dispatch in self._fitted([launch]):
            found.append(dispatch)
            if len(found) > MAX_DISPATCHES:
                raise _past_limits(f"it needs over {MAX_DISPATCHES:,} dispatches")
        return found

    def _fitted(self, launches: Iterable[Launch], fewest_cuts: bool = False) -> Iterator[Dispatch]:
        """Yield a dispatch for each launch that fits, and those of its smaller pieces for each that does not."""
        for original in launches:
            launch = specialised(original, self._general)
            if not points(launch.loops_with(NestRole.INDEPENDENT), launch.loops_with(NestRole.ORDERED)):
                continue
            if self._general and (shallower := self._with_fewer_loops(launch)):
                yield from self._fitted(shallower)
                continue
            if not self._is_within_reach(launch):
                yield from self._fitted(self._with_fewer_pages(launch))
                continue
            windows = self._windows(launch)
            schedule = self._schedule(launch, windows)
            chunks = 1 if fewest_cuts or self._fewest_cuts else schedule.chunks
            if schedule.loop_steps > self._limits.loop_steps:
                chunks = max(chunks, 2 * ceil_div(schedule.loop_steps, self._limits.loop_steps))
            if chunks == 1:
                yield self._dispatch(launch, windows, schedule)
            elif launch.nests_with(NestRole.SWEPT):
                yield from self._fitted(self._split_sweep(launch, chunks))
            else:  # The stages of a scan are scans too, and are cut again only if they must be.
                yield from self._fitted(self._split(launch, chunks), fewest_cuts=True)

    def _schedule(self, launch: Launch, windows: list[Window]) -> Schedule:
        return rules_for(launch.kernel.form).schedule(launch, windows, self._options)

    def _windows(self, launch: Launch) -> list[Window]:
        return windows_of(launch, self.sizes, self._limits, self._general)

    def _new_buffer(self, size: int) -> Buffer:
        buffer = Buffer("scratch", len(self.sizes))
        self.sizes[buffer] = size
        return buffer

    def _is_within_reach(self, launch: Launch) -> bool:
        """Return whether one dispatch can count the launch's points and bind the memory that it touches."""
        nested_sums = launch.nests_with(NestRole.NESTED_SUM)  # Each of these loops has a counter of its own.
        outer = [nest for index, nest in enumerate(launch.nests[:-1]) if index not in nested_sums]
        if max(points(*outer), points(launch.nests[-1])) > MAX_COUNT:
            return False
        return can_bind(launch, self._windows(launch), self._limits, self._general)

    # Each of the next methods returns launches that do the same work as the one that it is given.

    def _split(self, launch: Launch, chunks: int) -> Iterable[Launch]:
        """Cut the serial loop into chunks, so that each invocation runs fewer iterations."""
        split = rules_for(launch.kernel.form).split
        pieces = split(launch, chunks, self._new_buffer, self._limits.page_bytes) if split else None
        if pieces is None:
            raise _past_limits(f"one element takes over {self._limits.loop_steps:,} steps of loops")
        return pieces

    def _split_sweep(self, launch: Launch, chunks: int) -> list[Launch]:
        """Cut the sweep into `chunks` chunks, or into more until the stages that sweep a chunk are short enough.

        More chunks mean more rows and so smaller teams, which is why the first number may not do. A stage should not
        need stages of its own, because no registry has their kernels.
        """
        while True:
            stages = list(self._split(launch, chunks))
            chunk_length = points(stages[0].nests[-1])
            sweeping = [specialised(x, self._general) for x in stages if points(x.nests[-1]) == chunk_length]
            loop_steps = max(self._schedule(stage, self._windows(stage)).loop_steps for stage in sweeping)
            if loop_steps <= self._limits.loop_steps or chunks >= chunk_length:
                return stages
            chunks *= 2

    def _with_fewer_loops(self, launch: Launch) -> Iterable[Launch] | None:
        """Work towards removing a loop. Return None if a general variant has room for all that the launch has."""
        if len(merged(launch.loops_with(NestRole.INDEPENDENT))) > GENERAL_DEPTH:
            lengths = {place: loop.length for place, loop in _independent_loops(launch).items() if loop.length > 1}
            return halves(launch, *min(lengths, key=lengths.__getitem__))
        serial = merged(launch.loops_with(NestRole.SWEPT)) + merged(launch.loops_with(NestRole.ORDERED), reorder=False)
        if len(serial) > GENERAL_SERIAL_DEPTH:
            return self._split(launch, serial[0].length)
        return None

    def _with_fewer_pages(self, launch: Launch) -> Iterable[Launch]:
        """Make each dispatch reach less far, in the way that suits the smallest part of the launch that is too wide."""
        element = _first_point(launch, range(len(launch.nests)))
        if not self._is_within_reach(element):
            return self._packed(launch, self._windows(element))
        line = _first_point(launch, launch.nests_with(NestRole.INDEPENDENT))
        if not self._is_within_reach(line):
            pages = max(len(window.pages) for window in self._windows(line))
            return self._split(launch, max(pages, 2, 2 * points(launch.nests[-1]) // MAX_COUNT))
        loops = _independent_loops(launch)
        return halves(launch, *max(loops, key=lambda place: _distance_covered(loops[place])))

    def _packed(self, launch: Launch, element_windows: list[Window]) -> list[Launch]:
        """Copy small arrays into one, because even a single element needs more bindings than the device has."""
        pages, room = sum(len(window.pages) for window in element_windows), array_bindings(self._limits)
        small = [window for window in element_windows if self.sizes[window.buffer] <= self._limits.page_bytes]
        launches = packed(launch, small, pages - room, self.sizes, self._new_buffer, self._limits.page_bytes)
        if len(launches) == 1:
            raise _past_limits(
                f"one element needs {pages} bindings of {self._limits.page_bytes:,} bytes "
                f"and the device has {room}, or an indexed array has over {self._limits.reach:,} elements"
            )
        return launches

    def _dispatch(self, launch: Launch, windows: list[Window], schedule: Schedule) -> Dispatch:
        in_32_bits = () if self._general else int32_values(launch)
        bindings = [
            Binding(window.accesses, bound_pages(launch.kernel, window, self._general), window in schedule.vectors)
            for window in windows
        ]
        variant = Variant(schedule.traversal, tuple(bindings), in_32_bits, self._general)
        arguments = schedule.arguments | self._launch_arguments(launch, windows, in_32_bits)
        groups_down = ceil_div(schedule.groups, MAX_GROUPS)
        return Dispatch(launch, variant, arguments, (ceil_div(schedule.groups, groups_down), groups_down), windows)

    def _launch_arguments(self, launch: Launch, windows: list[Window], in_32_bits: Container[int]) -> dict[str, int]:
        """Return the arguments that are the same for any schedule, such as the offsets and the sizes.

        A shader's addresses have 32 bits. So one that reaches memory counts from the first page of its window, and one
        that is a 64-bit position counts from its least value, which is passed as its base.
        """
        page_bytes, offsets = self._limits.page_bytes, list(launch.offsets)
        for window in windows:
            for access in window.accesses:
                offsets[access.address] -= window.pages.start * page_bytes // window.dtype.size
        wide = {f"size{number}": size for number, size in enumerate(launch.sizes)}
        for number in launch.kernel.live:
            op, _, _, address = launch.kernel.body[number]
            if op == "position" and number not in in_32_bits:
                least = wide[f"base{address}"] = extent(launch, address)[0]
                offsets[address] -= least
        arguments = wide | {f"{name}_high": value >> 32 for name, value in wide.items()}
        arguments |= {f"offset{address}": offset for address, offset in enumerate(offsets)}
        return arguments | {"zero": 0, "page_bits": page_bytes.bit_length() - 1}


def _independent_loops(launch: Launch) -> dict[tuple[int, int], Loop]:
    """Return the independent loops, each under the index of its nest and its level in that nest."""
    nests = launch.nests_with(NestRole.INDEPENDENT)
    return {(nest, level): loop for nest in nests for level, loop in enumerate(launch.nests[nest])}


def _distance_covered(loop: Loop) -> int:
    """Return how far the loop moves its own counter and all the addresses, added together."""
    return (loop.length - 1) * (1 + sum(map(abs, loop.strides)))


def _first_point(launch: Launch, nests: Container[int]) -> Launch:
    """Return the launch with each of these nests reduced to its first point."""
    return launch._replace(nests=tuple([() if index in nests else nest for index, nest in enumerate(launch.nests)]))


def _past_limits(reason: str) -> LimitError:
    return LimitError("device-limit", f"a kernel is too large for this GPU: {reason}. Compute it in parts.")
