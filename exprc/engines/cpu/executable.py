"""Loads a plan on the CPU: schedules each launch, fetches its kernel, and writes the tables that the launcher reads."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_cpu.runtime import structs
from exprc.codegen_cpu.runtime.native import Runtime
from exprc.codegen_cpu.runtime.structs import ARENA_WORD, FIRST_ARGUMENT_WORD, ArgumentKind
from exprc.codegen_cpu.schedule import TASK_WORK, Name, Schedule
from exprc.codegen_cpu.splitting import with_splits
from exprc.codegen_cpu.targets import Target, host_targets
from exprc.engines.backend import Executable
from exprc.engines.host_arrays import start_of
from exprc.ir.graph.dtypes import DType
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Layout, Plan
from exprc.store.cpu_jobs import LoadedKernel, RuntimeJob, cpu_job
from exprc.store.kernel_store import KernelStore
from exprc.support.caches import cached_property
from exprc.support.diagnostics import say
from exprc.support.sizes import round_up, size_class

# Work, in additions of one element, from which another thread or a released GIL earns back its cost.
WORK_PER_THREAD = TASK_WORK
GIL_RELEASE_WORK = 1 << 16
INTERRUPTIBLE_WORK = 1 << 28  # some milliseconds


class Loader:
    def __init__(self, store: KernelStore, target: Target, threads: int, timed: bool) -> None:
        self._store = store
        self.target = target
        self.threads = threads
        self.timed = timed
        self.counters = np.zeros(structs.COUNTERS.words, np.int64)

    @cached_property
    def runtime(self) -> Runtime:
        job = RuntimeJob(self.target.architecture)
        if (runtime := self._store.get(job, None)) is None:
            raise self._store.miss(None, job.target_name)
        return runtime

    def _kernel(self, asked: Launch) -> tuple[LoadedKernel, Launch, Schedule] | None:
        """None if there is nothing to do. In strict mode, a missing fast variant gives way to a general one."""
        plainer = host_targets()[: host_targets().index(self.target)] if self._store.strict else ()
        for target, general in [(self.target, False), *((each, True) for each in (self.target, *plainer))]:
            job, launch, scheduled = cpu_job(asked, target, self.threads, general)
            if not all(scheduled.phases):
                return None
            if kernel := self._store.get(job, asked.kernel.key):
                return kernel, launch, scheduled
        raise self._store.miss(asked.kernel, cpu_job(asked, self.target, 1, general=True)[0].target_name)

    def load(self, whole: Plan, arguments: Sequence[Any]) -> Executable:
        plan, pieces = with_splits(whole, self._store.strict)
        origins = [launch for launch, each in zip(whole.launches, pieces, strict=True) for _ in each]
        tables, frame = _Tables(), _Frame(plan)
        steps: list[list[int]] = []
        kernels: list[LoadedKernel] = []
        timings: list[tuple[str, int]] = []
        work = shared_bytes = scratch_bytes = 0
        for asked, origin in zip(plan.launches, origins, strict=True):
            if (found := self._kernel(asked)) is None:
                continue
            kernel, launch, scheduled = found
            kernels.append(kernel)
            named, each_scratch = frame.arguments(launch, scheduled), round_up(scheduled.scratch_bytes, 64)
            for phase, tasks in enumerate(scheduled.phases):
                named["phase",] = phase
                named["chunks_now",] = named.get(("chunks",), 1) if tasks == scheduled.phases[0] else 1
                named["tables",] = len(kernel.argument_names)
                start = tables.add([*(named[name] for name in kernel.argument_names), *scheduled.arguments.tables])
                threads = max(min(self.threads, tasks, scheduled.work // WORK_PER_THREAD), 1)
                scratch_bytes = max(scratch_bytes, threads * each_scratch)
                steps.append(
                    structs.STEP.pack(
                        code=kernel.address, arguments=start, tasks=tasks, threads=threads, scratch_bytes=each_scratch
                    )
                )
            work, shared_bytes = work + scheduled.work, max(shared_bytes, scheduled.shared_bytes)
            timings += [(origin.kernel.key, len(steps))] if self.timed else []

        scratch_start = round_up(frame.shared_start + shared_bytes, 64)
        arena_class, arena_capacity = size_class(scratch_start + scratch_bytes)
        times = np.zeros((len(steps) + 1, 2), np.int64) if self.timed else None
        written = {number for number in plan.call.destinations if number is not None}
        header = structs.PLAN.pack(
            **tables.table("argument", [_argument(tables, x, n in written) for n, x in enumerate(plan.call.arguments)]),
            **tables.table("overlap", _overlap_checks(plan, arguments, written)),
            **tables.table("constant", [[_bits(constant)] for constant in plan.constants]),
            **tables.table("result", [_result(tables, layout) for layout in plan.results]),
            **tables.table("step", steps),
            arena_class=arena_class,
            arena_capacity=arena_capacity,
            arena_bytes=scratch_start + scratch_bytes,
            scratch_start=scratch_start,
            counters=id(self.counters),
            kernel_count=len(kernels),
            releases_gil=work >= GIL_RELEASE_WORK,
            interruptible=work >= INTERRUPTIBLE_WORK and not written,  # an update is never left half done
            times=0 if times is None else start_of(times),
        )
        program = self.runtime.launcher(np.array(header + tables.words, np.int64), self.counters, kernels, times)
        return program if times is None else _timed(program, times, timings)


class _Tables:
    """The words after a plan's header."""

    def __init__(self) -> None:
        self.words: list[int] = []

    def add(self, words: Iterable[int]) -> int:
        start = structs.PLAN.words + len(self.words)
        self.words += words
        return start

    def table(self, name: str, rows: list[list[int]]) -> dict[str, int]:
        return {f"{name}_count": len(rows), f"{name}s": self.add([word for row in rows for word in row])}


class _Frame:
    """The arena of a call: the frame's words, the temporaries, memory that tasks share, and each thread's scratch."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.first_result = FIRST_ARGUMENT_WORD + len(plan.call.arguments) + len(plan.constants)
        self.temporaries_start = round_up(8 * (self.first_result + len(plan.results)), 64)
        self.shared_start = self.temporaries_start + plan.arena_bytes

    def arguments(self, launch: Launch, scheduled: Schedule) -> dict[Name, int]:
        named = scheduled.arguments.named
        named["word", "shared"], named["start", "shared"] = ARENA_WORD, self.shared_start
        for number, (space, place) in enumerate(launch.buffers):
            first = {"argument": FIRST_ARGUMENT_WORD, "result": self.first_result}.get(space)
            named["word", number] = ARENA_WORD if first is None else first + place
            named["start", number] = (
                self.temporaries_start + self.plan.temporaries[place] if space == "temporary" else 0
            )
        for number, argument in enumerate(launch.scalars):
            named["scalar", number] = FIRST_ARGUMENT_WORD + argument
        for name, numbers in (("offset", launch.offsets), ("size", launch.sizes)):
            for number, value in enumerate(numbers):
                named[name, number] = value
        return named


def _argument(tables: _Tables, argument: Layout | DType, written: bool) -> list[int]:
    if isinstance(argument, DType):
        kind = ArgumentKind.FLOAT if argument.kind == "f" else ArgumentKind.INTEGER
        return structs.ARGUMENT.pack(kind=kind, descriptor=0, rank=0, dimensions=0, written=0)
    dtype, shape, strides = argument
    dimensions = tables.add([*shape, *(stride * dtype.size for stride in strides)])
    return structs.ARGUMENT.pack(
        kind=ArgumentKind.ARRAY, descriptor=id(dtype.numpy), rank=len(shape), dimensions=dimensions, written=written
    )


def _result(tables: _Tables, layout: Layout) -> list[int]:
    size = layout.nbytes
    number, capacity = size_class(size)
    return structs.RESULT.pack(
        descriptor=id(layout.dtype.numpy),
        rank=len(layout.shape),
        dimensions=tables.add(layout.shape),
        size_class=number,
        capacity=capacity,
        bytes=size,
    )


def _overlap_checks(plan: Plan, arguments: Sequence[Any], written: set[int]) -> list[list[int]]:
    """Arrays that lie apart from a written one must stay apart, and the others must keep their distance."""
    spans = {n: _span(x) for n, x in enumerate(plan.call.arguments) if written and isinstance(x, Layout) and x.size}
    starts = {number: start_of(arguments[number]) for number in spans}
    guards = []
    for first in written.intersection(spans):
        for second in spans.keys() - {first}:
            least, greatest = spans[first][0] - spans[second][1], spans[first][1] - spans[second][0]
            distance = starts[second] - starts[first]
            if within := least <= distance <= greatest:
                least = greatest = distance
            guards.append(
                structs.OVERLAP.pack(first=first, second=second, least=least, greatest=greatest, within=within)
            )
    return guards


def _span(layout: Layout) -> tuple[int, int]:
    """The first and last byte of an array, from its first element."""
    reaches = [
        stride * (length - 1) * layout.dtype.size for length, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + layout.dtype.size - 1


def _bits(number: float) -> int:
    packed = struct.pack("d", number) if isinstance(number, float) else struct.pack("Q", number % 2**64)
    return int(struct.unpack("q", packed)[0])


def _timed(program: Executable, times: NDArray[np.int64], kernels: list[tuple[str, int]]) -> Executable:
    """`kernels` has each one's key, and the number of steps up to its end."""

    def run(*arguments: Any) -> Any:
        result, start = program(*arguments), 0
        for key, end in kernels if type(result) is not int else ():
            say("time", f"key={key} {(times[end] - times[start]) @ (1e6, 1e-3):.1f} µs")
            start = end
        return result

    return run
