"""This module lists the code that a registry must hold for the launches that were found in a program.

Each kernel gets its general variants, which serve any launch. It also gets the faster variants that its launches select
at their own sizes and at the made-up ones of `probes.py`.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from exprc.codegen_cpu.splitting import split
from exprc.codegen_cpu.targets import Target
from exprc.codegen_spirv.dispatches import DispatchPlanner, stage_kernels
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, Profile
from exprc.engines.precision import tiers
from exprc.errors import LimitError
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, DType
from exprc.ir.kernel.kernel import Kernel, copy_kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop
from exprc.ir.kernel.loop_nests import one_point
from exprc.ir.serial.kernel import SerialKernel
from exprc.passes.widening import is_conversion, widened
from exprc.precompile.probes import Sizes, probes, retyped
from exprc.precompile.recipe import Devices
from exprc.store.cpu_jobs import RuntimeJob, cpu_job, cpu_jobs
from exprc.store.kernel_store import Job
from exprc.store.serial_jobs import SerialJob, SerialRuntimeJob
from exprc.store.shader_jobs import general_job, shader_job

CONVERSIONS = "the precision tier cast"  # A manifest gives this as the place of the conversion kernels.

_scratch_numbers = itertools.count(1 << 32)  # These lie far above the numbers that a dispatcher gives out.


@dataclass
class Wanted:
    """This is all the code that is built for one kernel, with the places in the program that need it."""

    kernel: Kernel | SerialKernel | None  # The CPU's runtime has no kernel.
    places: set[str] = field(default_factory=set)
    jobs: dict[str, Job[Any]] = field(default_factory=dict)  # Each is under the name of its file.


class WantedCode:
    """The code that a registry must hold, which grows as launches are found. `kernels` has it by each kernel's key.

    The methods that add to it yield each job that is new, so that compiling can go on beside the scan. What it holds in
    the end does not depend on the order of the launches.
    """

    def __init__(self, devices: Devices, dtypes: Sequence[DType]) -> None:
        self.kernels: dict[str, Wanted] = {}
        self._devices, self._dtypes = devices, dtypes
        self._plainest_devices = _plainest(devices)
        self._jobs: set[Job[Any]] = set()
        self._probed: set[tuple[Launch, Sizes]] = set()
        self._scheduled: set[Launch] = set()
        self._with_general: set[tuple[Kernel, bool]] = set()

    def add_essentials(self) -> Iterator[Job[Any]]:
        """Add what every registry holds: the CPU's runtime, and the conversions of narrow floats."""
        runtimes = [RuntimeJob(target.architecture) for target in self._devices.targets]
        yield from self._add_jobs(self._runtime_entry(), runtimes)
        for launch in _conversions():
            yield from self.add(launch, CONVERSIONS, Sizes.USUAL_AND_ONES)

    def add(self, launch: Launch, place: str, sizes: Sizes) -> Iterator[Job[Any]]:
        """Add the code for a launch that was found at this place in the program.

        A launch that is tried at no other sizes is tried in no other dtypes either. Its general variants are then built
        only for the plainest CPU target and GPU profile, which the others fall back on.
        """
        if sizes in (Sizes.NONE, Sizes.SEEN):
            entry = self._entry(kernel := widened(launch.kernel), place)
            yield from self._add_jobs(entry, self._new_general_jobs(kernel, plainest=True))
            if sizes is Sizes.SEEN:
                yield from self._add_jobs(entry, _seen_jobs(launch, self._devices.targets))
            return
        dtypes = () if is_conversion(launch.kernel) else self._dtypes
        for typed in dict.fromkeys([launch, *(retyped(launch, dtype) for dtype in dtypes)]):
            for _, kernel in tiers(typed.kernel, native=any(profile.float16 for profile in self._devices.profiles)):
                entry = self._entry(kernel, place)
                yield from self._add_jobs(entry, self._new_general_jobs(kernel, plainest=False))
                yield from self._add_jobs(entry, self._new_fast_jobs(_canonical(typed._replace(kernel=kernel)), sizes))

    def add_serial(self, kernel: SerialKernel, place: str) -> Iterator[Job[Any]]:
        """Add a serial kernel, and the runtime that such kernels need."""
        targets, entry = self._devices.targets, self._entry(kernel, place)
        yield from self._add_jobs(entry, [SerialJob(kernel, target.name) for target in targets])
        yield from self._add_jobs(self._runtime_entry(), [SerialRuntimeJob(target.architecture) for target in targets])

    def _runtime_entry(self) -> Wanted:
        return self.kernels.setdefault("runtime", Wanted(None, {"every CPU engine"}))

    def _entry(self, kernel: Kernel | SerialKernel, place: str) -> Wanted:
        entry = self.kernels.setdefault(kernel.key, Wanted(kernel))
        entry.places.add(place)
        return entry

    def _add_jobs(self, entry: Wanted, jobs: Iterable[Job[Any]]) -> Iterator[Job[Any]]:
        for job in dict.fromkeys(jobs):
            entry.jobs[job.name] = job
            if _is_new(job, self._jobs):
                yield job

    def _new_general_jobs(self, kernel: Kernel, plainest: bool) -> Iterator[Job[Any]]:
        if _is_new((kernel, plainest), self._with_general):
            yield from general_jobs(kernel, self._plainest_devices if plainest else self._devices)

    def _new_fast_jobs(self, launch: Launch, sizes: Sizes) -> Iterator[Job[Any]]:
        if _is_new((launch, sizes), self._probed):
            for probe in probes(launch, sizes):
                if _is_new(probe, self._scheduled):
                    yield from _fast_jobs(probe, self._devices)


def _is_new(item: Any, met: set[Any]) -> bool:
    """Add the item to the set, and return whether the set lacked it."""
    count = len(met)
    met.add(item)
    return len(met) > count


def _conversions() -> Iterator[Launch]:
    """Yield the copies between float32 and each narrow float, which the tier "cast" puts around a kernel."""
    for narrow in (FLOAT16, BFLOAT16, FLOAT8):
        for kernel in (copy_kernel(narrow, FLOAT32), copy_kernel(FLOAT32, narrow)):
            yield one_point(kernel)._replace(nests=((Loop(1024, (1, 1)),),))


def _canonical(launch: Launch) -> Launch:
    """Remove what selects no variant, so that the same launch in another layer is equal and is not probed again."""
    numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(launch.buffers))}
    buffers = tuple([Buffer("argument", numbers[buffer]) for buffer in launch.buffers])
    return launch._replace(buffers=buffers, scalars=(), reason="")


def _plainest(devices: Devices) -> Devices:
    """Keep only the target of each architecture that needs the fewest features, and the baseline profile."""
    richest_first = sorted(devices.targets, key=lambda target: -len(target.host_features))
    targets = list({target.architecture: target for target in richest_first}.values())
    return Devices(targets, [profile for profile in devices.profiles if profile == Profile()], devices.compiler)


def _profiles_for(kernel: Kernel, devices: Devices) -> list[Profile]:
    """Return the GPU profiles that run a kernel. On the others, a float16 one runs as float32 between conversions."""
    needs_16_bits = kernel.native or (FLOAT16 in kernel.buffers and not is_conversion(kernel))
    profiles = [profile for profile in devices.profiles if profile.storage16 or not needs_16_bits]
    if FLOAT64 in kernel.buffers and Profile() in profiles:  # A device that falls back on it keeps its float64.
        profiles.append(Profile(float64=True))
    return profiles


def _seen_jobs(launch: Launch, targets: Sequence[Target]) -> Iterator[Job[Any]]:
    """Yield the fast variants of the launch's own sizes, for CPUs with FMA, if none of its floats is narrow."""
    kernel = launch.kernel
    if widened(kernel) != kernel or any(instruction.op == "narrow" for instruction in kernel.body):
        return
    yield from _cpu_jobs(launch, [target for target in targets if target.has_fma])


def _cpu_jobs(launch: Launch, targets: Sequence[Target]) -> Iterator[Job[Any]]:
    for piece in split(launch, _scratch, strict=True):
        yield from (job for target in targets for job, _, _ in cpu_jobs(piece, target, 1))


def _fast_jobs(probe: Launch, devices: Devices) -> Iterator[Job[Any]]:
    """Yield the variants that this launch selects on each CPU target and GPU profile."""
    if not probe.kernel.native:  # Only a GPU does arithmetic in float16.
        yield from _cpu_jobs(probe, devices.targets)
    for profile in _profiles_for(probe.kernel, devices):
        with contextlib.suppress(LimitError):
            for dispatch in DispatchPlanner(defaultdict(int), AMPLE_LIMITS, profile).dispatches(probe):
                yield shader_job(dispatch, profile, devices.compiler)


def general_jobs(kernel: Kernel, devices: Devices) -> Iterator[Job[Any]]:
    """Yield the general variants of the kernel, and of the stages that its serial loop may be cut into."""
    on_gpu = list(dict.fromkeys([kernel, *stage_kernels(kernel)]))
    # The CPU cuts a loop into the same stages, but in strict mode it leaves the sweep of a reduction whole.
    on_cpu = [kernel] if kernel.form.is_reduction else on_gpu
    if not kernel.native:
        for target in devices.targets:
            yield from (cpu_job(one_point(each), target, 1, general=True)[0] for each in on_cpu)
    for profile in _profiles_for(kernel, devices):
        yield from (general_job(each, profile, devices.compiler) for each in on_gpu)


def _scratch(size: int) -> Buffer:
    return Buffer("scratch", next(_scratch_numbers))
