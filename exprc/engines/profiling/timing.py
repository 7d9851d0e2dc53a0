"""Runs a plan several times without changing its arguments, and describes what each of its steps has cost."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from exprc.engines.backend import Backend, Executable
from exprc.engines.cpu.engine import CpuBackend
from exprc.engines.cpu.plan_tables import byte_span
from exprc.engines.profiling.cpu_limits import cpu_limits
from exprc.engines.profiling.limits import Limits
from exprc.engines.profiling.stopwatch import Stopwatch
from exprc.engines.profiling.work import work_of, working_set
from exprc.engines.programs import SteppedProgram
from exprc.engines.records import Device
from exprc.engines.report import listed_loops, listed_ops
from exprc.engines.runner import storages
from exprc.errors import DeviceError, ExprcError
from exprc.ir.graph.origins import Lines, Origins
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Block, Host, Layout, Plan, Program, all_steps

if TYPE_CHECKING:
    from exprc.engines.gpu.backend import GpuBackend

Sample = TypeVar("Sample")

# After one run that does not count, a thing is run this often, but at least once and not again after so many seconds.
MOST_RUNS = 9
ENOUGH_SECONDS = 0.25


@dataclass(frozen=True)
class StepProfile:
    """A StepProfile describes one kernel or host step. Its time, bytes and FLOPs are the sums over its `runs`.

    A figure that is not known is None. If that is so of the time, `note` says why.
    """

    form: str  # a kernel's form, which may be "serial", or else "host"
    computes: str
    lines: tuple[str, ...]  # each as "file:line"
    key: str = ""
    loops: str = ""
    runs: int = 1
    seconds: float | None = None
    bytes: int | None = None
    flops: int | None = None
    memory_share: float | None = None  # the least time that the machine could take for the bytes, over `seconds`
    fma_share: float | None = None  # the same for the FLOPs
    note: str = ""

    @property
    def limit(self) -> str | None:
        """This is "memory" or "FMA", whichever the kernel is nearer to."""
        if self.memory_share is None or self.fma_share is None:
            return None
        return "FMA" if self.fma_share > self.memory_share else "memory"

    @property
    def share(self) -> float | None:
        """This is the share of that limit."""
        return self.fma_share if self.limit == "FMA" else self.memory_share


def spelled(lines: Lines) -> tuple[str, ...]:
    return tuple([f"{file}:{number}" for file, number in sorted(lines)])


def samples(run: Callable[[], Sample]) -> list[Sample]:
    """Return the results of several warm runs. The first run, which loads code and touches memory, is left out."""
    run()
    deadline, results = time.perf_counter() + ENOUGH_SECONDS, [run()]
    while len(results) < MOST_RUNS and time.perf_counter() < deadline:
        results.append(run())
    return results


def check_can_profile(backend: Backend) -> None:
    if not (isinstance(backend, CpuBackend) or backend.device is Device.GPU) or not backend.has_data:
        raise DeviceError(
            "cannot-profile", "profile times exprc's own kernels, so it needs a CpuEngine or a GpuEngine."
        )


class _Failure(Exception):
    """The plan has met a fault, or one of its host steps has raised."""


def profile_plan(
    backend: Backend, plan: Plan | Program, arguments: Sequence[Any], origins: Origins
) -> list[StepProfile]:
    """Return a profile of each kernel and host step, in the order of the plan's text."""
    stopwatch = Stopwatch()
    if isinstance(plan, Program):
        parts = [x.plan if isinstance(x, Block) else x for x in all_steps(plan.steps) if isinstance(x, Block | Host)]
    else:
        parts = [plan]
    steps: list[Launch | Host] = [step for x in parts for step in (x.launches if isinstance(x, Plan) else [x])]
    executable = _load(backend, plan, _with_copies(backend, plan, arguments), stopwatch)

    def run() -> list[tuple[float, int]]:
        stopwatch.reset()
        _run_to_the_end(backend, executable, _with_copies(backend, plan, arguments))
        return [(sum(stopwatch.seconds_by_piece(step)), stopwatch.runs(step)) for step in steps]

    try:
        by_step = [*zip(*samples(run), strict=True)]
    except _Failure:
        untimed = [profile for part in parts for profile in _described(part, origins)]
        return [replace(each, note="the call fails on these arguments") for each in untimed]
    timings = iter([(statistics.median(x[0] for x in timed), timed[0][1]) for timed in by_step])
    limits = _limits_of(backend)
    return [profile for part in parts for profile in _measured(part, origins, timings, limits)]


def _load(backend: Backend, plan: Plan | Program, arguments: Sequence[Any], stopwatch: Stopwatch) -> Executable:
    if isinstance(backend, CpuBackend):
        if isinstance(plan, Plan):
            return backend.loader.load(plan, arguments, stopwatch)
        return backend.loader.load_program(plan, arguments, stopwatch)
    gpu = cast("GpuBackend", backend)
    if isinstance(plan, Plan):
        return gpu.load(plan, arguments, stopwatch)
    return SteppedProgram(gpu, plan, arguments, lambda x, given: gpu.load(x.plan, given, stopwatch), stopwatch).run


def _limits_of(backend: Backend) -> Limits | None:
    """A strict engine has none, since measuring them takes a compiler."""
    if backend.store.strict:
        return None
    if isinstance(backend, CpuBackend):
        return cpu_limits(backend.loader.threads, backend.loader.target.name)
    from exprc.engines.profiling.gpu_limits import gpu_limits  # This is late because it loads Vulkan.

    return gpu_limits(cast("GpuBackend", backend))


def _run_to_the_end(backend: Backend, executable: Executable, arguments: Sequence[Any]) -> None:
    try:
        result = executable(*arguments)
        for storage in () if type(result) is int else storages(result)[:1]:
            backend.confirm(storage)
    except Exception as error:
        if isinstance(error, ExprcError) and error.code not in ("index-out-of-range", "negative-power"):
            raise
        raise _Failure from error
    if type(result) is int:
        raise _Failure if result > 0 else backend.error(result)


def _with_copies(backend: Backend, plan: Plan | Program, arguments: Sequence[Any]) -> list[Any]:
    """Return the arguments with a copy, laid out alike, in each place that holds an array which the plan writes."""
    written = {id(arguments[number]): number for number in plan.call.destinations if number is not None}
    copies = {key: _copy(backend, arguments[number]) for key, number in written.items()}
    return [copies.get(id(argument), argument) for argument in arguments]


def _copy(backend: Backend, storage: Any) -> Any:
    layout: Layout = backend.layout(storage)
    if not isinstance(storage, np.ndarray):
        copy = backend.allocate(layout.shape, layout.dtype)
        backend.upload(copy, backend.download(storage))
        return copy
    if not storage.size:
        return storage
    low, high = byte_span(layout)
    memory = backend.allocate(((high - low + 1) // storage.itemsize,), layout.dtype)
    view = np.ndarray(storage.shape, storage.dtype, memory.view(np.uint8), -low, storage.strides)
    view[...] = storage
    return view


def _described(part: Plan | Host, origins: Origins) -> list[StepProfile]:
    if isinstance(part, Host):
        return [StepProfile("host", part.call.name, spelled(origins.of_operation(part.call)))]
    return [
        StepProfile(x.kernel.form.value, listed_ops(x.kernel), spelled(x.lines), x.kernel.key, listed_loops(x))
        for x in part.launches
    ]


def _measured(
    part: Plan | Host, origins: Origins, timings: Iterator[tuple[float, int]], limits: Limits | None
) -> Iterator[StepProfile]:
    """Yield the profiles of a plan's kernels or of a host step, each with the next of the seconds and the runs."""
    pairs = zip(_described(part, origins), timings, strict=False)
    timed = [replace(profile, seconds=seconds, runs=runs) for profile, (seconds, runs) in pairs]
    if isinstance(part, Host):
        yield from timed
        return
    works = [work_of(launch, part) for launch in part.launches]
    whole = working_set(works, part)
    for profile, work in zip(timed, works, strict=True):
        profile = replace(profile, bytes=work.bytes * profile.runs, flops=work.flops * profile.runs)
        if limits is not None and profile.seconds:
            memory, fma = (least * profile.runs / profile.seconds for least in limits.least_seconds(work, whole))
            profile = replace(profile, memory_share=memory, fma_share=fma)
        yield profile
