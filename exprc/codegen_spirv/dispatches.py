"""From a plan's launches to dispatches that are within a device's limits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from exprc.codegen_spirv.attention import schedule_attention
from exprc.codegen_spirv.limits import ranges
from exprc.codegen_spirv.limits.pieces import halves, packed
from exprc.codegen_spirv.limits.profiles import MAX_GROUPS, Limits, Profile
from exprc.codegen_spirv.limits.ranges import Window
from exprc.codegen_spirv.map import schedule_map
from exprc.codegen_spirv.matmul.gemm import schedule_matmul
from exprc.codegen_spirv.reduce import schedule_reduce
from exprc.codegen_spirv.scan import schedule_scan
from exprc.codegen_spirv.schedule import GENERAL_DEPTH, GENERAL_SERIAL_DEPTH, Binding, Schedule, Variant
from exprc.errors import LimitError
from exprc.ir.kernel.attention import split_keys
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Buffer, Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged, specialised
from exprc.ir.kernel.scan import split_steps
from exprc.ir.kernel.stages import staged
from exprc.ir.program import Layout, Plan
from exprc.support.sizes import ceil_div

MAX_COUNT = 2**31  # of a dispatch's independent points or of its sweep, which leaves 32-bit counters room
MAX_DISPATCHES = 1 << 14  # for one launch


class Dispatch(NamedTuple):
    launch: Launch
    variant: Variant
    arguments: dict[str, int]  # a shader reads the low 32 bits
    groups: tuple[int, int]
    windows: list[Window]


def array_sizes(plan: Plan) -> dict[Buffer, int]:
    """In bytes."""
    sizes = {Buffer("nowhere", 0): 0}
    for space, layouts in (("argument", plan.call.arguments), ("result", plan.results)):
        sizes |= {Buffer(space, n): x.nbytes for n, x in enumerate(layouts) if isinstance(x, Layout)}
    return sizes | {Buffer("temporary", number): size for number, size in enumerate(plan.temporary_bytes)}


@dataclass(frozen=True)
class Dispatcher:
    sizes: dict[Buffer, int]  # stages and packing add their arrays to it, in the space "scratch"
    _limits: Limits
    _profile: Profile
    _general: bool = False  # choose only variants that depend on nothing but their kernel
    _whole: bool = False  # cut a sweep only where a limit calls for it, and not to fill the device

    def dispatches(self, launch: Launch) -> list[Dispatch]:
        """In the order that they must run."""
        found = []
        for dispatch in self._fitted([launch]):
            found.append(dispatch)
            if len(found) > MAX_DISPATCHES:
                raise _past_limits(f"it needs over {MAX_DISPATCHES:,} dispatches")
        return found

    def _new_buffer(self, size: int) -> Buffer:
        buffer = Buffer("scratch", len(self.sizes))
        self.sizes[buffer] = size
        return buffer

    def _fitted(self, launches: Iterable[Launch], is_stage: bool = False) -> Iterator[Dispatch]:
        """A scan's stage is cut again only if it must be."""
        for launch in (specialised(each, self._general) for each in launches):
            if not points(*(launch.nests[n] for n in _independent_nests(launch))) or _has_no_turns(launch):
                continue
            if self._general and (shallower := self._shallower(launch)):
                yield from self._fitted(shallower)
                continue
            if not self._is_within_reach(launch):
                yield from self._fitted(self._nearer(launch))
                continue
            windows = self._windows(launch)
            schedule = self._schedule(launch, windows)
            excess = ceil_div(schedule.steps, self._limits.loop_steps)
            chunks = max(2 * excess if excess > 1 else 1, 1 if is_stage or self._whole else schedule.chunks)
            if chunks == 1:
                yield self._dispatch(launch, windows, schedule)
            elif launch.kernel.form is Form.SCAN:
                yield from self._fitted(self._shorter(launch, chunks), is_stage=True)
            else:
                yield from self._fitted(self._short_enough(launch, chunks))

    def _schedule(self, launch: Launch, windows: list[Window]) -> Schedule:
        if launch.kernel.form is Form.ATTENTION:
            return schedule_attention(launch, self._general)
        if launch.kernel.form is Form.SCAN:
            return schedule_scan(launch, self._general)
        if not _sweeps(launch):
            return schedule_map(launch, windows, self._limits, self._general)
        if launch.kernel.form is Form.REDUCE or self._general:
            return schedule_reduce(launch, windows, self._general)
        return schedule_matmul(launch, windows, self._profile.matrix)

    def _windows(self, launch: Launch) -> list[Window]:
        return ranges.windows(launch, self.sizes, self._limits, self._general)

    def _shallower(self, launch: Launch) -> Iterable[Launch] | None:
        """The same work in fewer loops, if it has more than a general variant has room for."""
        independent = _independent_nests(launch)
        if len(merged(loop for nest in independent for loop in launch.nests[nest])) > GENERAL_DEPTH:
            lengths = {(n, level): x.length for n in independent for level, x in enumerate(launch.nests[n])}
            return halves(launch, *min((at for at in lengths if lengths[at] > 1), key=lengths.__getitem__))
        if launch.kernel.form not in (Form.MAP, Form.ATTENTION, Form.SCAN):
            serial = merged(launch.nests[-1]) if _sweeps(launch) else merged(launch.nests[0], reorder=False)
            if len(serial) > GENERAL_SERIAL_DEPTH:
                return self._shorter(launch, serial[0].length)
        return None

    def _is_within_reach(self, launch: Launch) -> bool:
        outer = launch.nests[:3] if launch.kernel.form is Form.ATTENTION else launch.nests[:-1]
        counts = (points(*outer), points(launch.nests[-1]))
        return max(counts) <= MAX_COUNT and ranges.is_within_reach(
            launch, self._windows(launch), self._limits, self._general
        )

    def _short_enough(self, launch: Launch, chunks: int) -> list[Launch]:
        """More chunks mean more rows, and so smaller teams. No stage should need stages, which no registry has."""
        while True:
            stages = list(self._shorter(launch, chunks))
            length = points(stages[0].nests[-1])
            chunked = [specialised(x, self._general) for x in stages if points(x.nests[-1]) == length]
            steps = max(self._schedule(x, self._windows(x)).steps for x in chunked)
            if steps <= self._limits.loop_steps or chunks >= length or launch.kernel.form is Form.SCATTER:
                return stages
            chunks *= 2

    def _shorter(self, launch: Launch, chunks: int) -> Iterable[Launch]:
        """The same work with fewer steps for each invocation."""
        if launch.kernel.form is Form.ATTENTION and points(launch.nests[-1]) > 1:
            return split_keys(launch, chunks, self._new_buffer)
        if launch.kernel.form is Form.SCAN and (steps := points(launch.nests[1])) > 2:
            return split_steps(launch, max(ceil_div(steps, chunks), 2), self._new_buffer)
        if _sweeps(launch) and points(launch.nests[-1]) > 1:
            return staged(launch, chunks, self._new_buffer, self._limits.page_bytes)
        if launch.kernel.form is Form.SCATTER and points(launch.nests[0]) > 1:
            return halves(launch, 0, _outermost(launch.nests[0]))
        raise _past_limits(f"one element takes over {self._limits.loop_steps:,} steps of loops")

    def _nearer(self, launch: Launch) -> Iterable[Launch]:
        """The same work with fewer pages for each dispatch."""
        nests = range(len(launch.nests))
        if not self._is_within_reach(element := _first_point(launch, nests)):
            return self._packed(launch, self._windows(element))
        independent = _independent_nests(launch)
        if not self._is_within_reach(line := _first_point(launch, independent)):
            pages = max(len(window.pages) for window in self._windows(line))
            return self._shorter(launch, max(pages, 2, 2 * points(launch.nests[-1]) // MAX_COUNT))
        loops = {(nest, level): loop for nest in independent for level, loop in enumerate(launch.nests[nest])}
        widest = max(loops, key=lambda at: (loops[at].length - 1) * (1 + sum(map(abs, loops[at].strides))))
        return halves(launch, *widest)

    def _packed(self, launch: Launch, windows: list[Window]) -> list[Launch]:
        """`windows` are those of one element."""
        pages, room = sum(len(window.pages) for window in windows), ranges.array_bindings(self._limits)
        small = [window for window in windows if self.sizes[window.buffer] <= self._limits.page_bytes]
        launches = packed(launch, small, pages - room, self.sizes, self._new_buffer, self._limits.page_bytes)
        if len(launches) == 1:
            raise _past_limits(
                f"one element needs {pages} bindings of {self._limits.page_bytes:,} bytes "
                f"and the device has {room}, or an indexed array has over {self._limits.reach:,} elements"
            )
        return launches

    def _dispatch(self, launch: Launch, windows: list[Window], schedule: Schedule) -> Dispatch:
        limits, short, offsets = (
            self._limits,
            () if self._general else ranges.short_values(launch),
            list(launch.offsets),
        )
        wide = {f"size{number}": size for number, size in enumerate(launch.sizes)}
        for window in windows:
            for access in window.accesses:
                offsets[access.address] -= window.pages.start * limits.page_bytes // window.dtype.size
        for number in launch.kernel.live:
            if (instruction := launch.kernel.body[number]).op == "position" and number not in short:
                least = wide[f"base{instruction.detail}"] = ranges.extent(launch, instruction.detail)[0]
                offsets[instruction.detail] -= least
        arguments = schedule.arguments | wide | {f"{name}_high": value >> 32 for name, value in wide.items()}
        arguments |= {f"offset{address}": offset for address, offset in enumerate(offsets)}
        arguments |= {"zero": 0, "page_bits": limits.page_bytes.bit_length() - 1}
        bindings = [
            Binding(x.accesses, ranges.bound_pages(launch.kernel, x, self._general), x in schedule.vectors)
            for x in windows
        ]
        down = ceil_div(schedule.groups, MAX_GROUPS)
        variant = Variant(schedule.traversal, tuple(bindings), short, self._general)
        return Dispatch(launch, variant, arguments, (ceil_div(schedule.groups, down), down), windows)


def _sweeps(launch: Launch) -> bool:
    return launch.kernel.form in (Form.REDUCE, Form.MATMUL)


def _independent_nests(launch: Launch) -> range:
    nests = range(len(launch.nests))
    if launch.kernel.form is Form.SCAN:
        return nests[:1]
    return nests[:3] if launch.kernel.form is Form.ATTENTION else nests[:-1] if _sweeps(launch) else nests[-1:]


def _has_no_turns(launch: Launch) -> bool:
    nest = {Form.SCATTER: 0, Form.SCAN: 1}.get(launch.kernel.form)
    return nest is not None and not points(launch.nests[nest])


def _outermost(loops: Iterable[Loop]) -> int:
    return next(level for level, loop in enumerate(loops) if loop.length > 1)


def _first_point(launch: Launch, nests: range) -> Launch:
    """The launch with one point in each of these nests."""
    return launch._replace(nests=tuple([() if n in nests else nest for n, nest in enumerate(launch.nests)]))


def _past_limits(reason: str) -> LimitError:
    return LimitError("device-limit", f"a kernel is too large for this GPU: {reason}. Compute it in parts.")
