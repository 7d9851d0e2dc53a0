"""This module lists the code that a registry must hold for the launches that were found in a program.

Each kernel gets its general variants, which serve any launch. It also gets the faster variants that its launches select
at their own sizes and at the made-up ones of `probes.py`.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exprc.codegen_cpu.splitting import split
from exprc.codegen_cpu.targets import Target
from exprc.codegen_spirv.dispatches import DispatchPlanner, stage_kernels
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, FULL, Profile
from exprc.engines.precision import tiers
from exprc.errors import LimitError
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, DType
from exprc.ir.kernel.kernel import Kernel, copy_kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop
from exprc.ir.kernel.loop_nests import one_point
from exprc.passes.widening import is_conversion, widened
from exprc.precompile.probes import probes, retyped
from exprc.store.cpu_jobs import RuntimeJob, cpu_job
from exprc.store.kernel_store import Job
from exprc.store.shader_jobs import general_job, shader_job

CONVERSIONS = "the precision tier cast"  # A manifest gives this as the place of the conversion kernels.

_scratch_numbers = itertools.count(1 << 32)  # These lie far above the numbers that a dispatcher gives out.


@dataclass
class Wanted:
    """This is all the code that is built for one kernel, with the places in the program that need it."""

    kernel: Kernel | None  # The CPU's runtime has no kernel.
    places: set[str] = field(default_factory=set)
    jobs: set[Job[Any]] = field(default_factory=set)


def wanted_code(
    found: Mapping[Launch, set[str]],
    sparse: set[str],
    targets: Sequence[Target],
    dtypes: Iterable[DType],
    compiler: str,
) -> dict[str, Wanted]:
    """Return the code to build, by the key of its kernel. `found` gives the places at which each launch was found.

    Kernels are built for each of `dtypes`, and always for float32, which is the tier that the others can fall back on.
    A launch that only `sparse` places have is not tried at other sizes or dtypes. Its general variants are built only
    for the plainest CPU target and GPU profile, which the others fall back on.
    """
    runtimes: set[Job[Any]] = {RuntimeJob(target.architecture) for target in targets}
    wanted = {"runtime": Wanted(None, {"every CPU engine"}, runtimes)}

    def want(kernel: Kernel, places: set[str]) -> Wanted:
        entry = wanted.setdefault(kernel.key, Wanted(kernel))
        entry.places |= places
        return entry

    seen: set[Launch] = set()
    conversions = [(launch, {CONVERSIONS}) for launch in _conversions()]
    for original, places in [*found.items(), *conversions]:
        if places <= sparse:
            want(widened(original.kernel), places).jobs.update(_sparse_jobs(original, targets))
            continue
        retypings = [] if is_conversion(original.kernel) else [retyped(original, dtype) for dtype in dtypes]
        for launch in (original, *retypings):
            for _, kernel in tiers(launch.kernel, native=True):
                entry = want(kernel, places)
                for probe in probes(_canonical(launch._replace(kernel=kernel))):
                    if probe not in seen:
                        seen.add(probe)
                        entry.jobs.update(_fast_jobs(probe, targets, compiler))

    plainest = _plainest_targets(targets)
    for entry in wanted.values():
        if entry.kernel and entry.places <= sparse:
            entry.jobs.update(_general_jobs(entry.kernel, plainest, compiler, [Profile()]))
        elif entry.kernel:
            entry.jobs.update(_general_jobs(entry.kernel, targets, compiler))
    return wanted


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


def _plainest_targets(targets: Sequence[Target]) -> list[Target]:
    """Return the target of each architecture that needs the fewest features."""
    richest_first = sorted(targets, key=lambda target: -len(target.host_features))
    return list({target.architecture: target for target in richest_first}.values())


def _profiles(kernel: Kernel) -> list[Profile]:
    """Return the GPU profiles to build for. On the baseline, a float16 kernel runs as float32 between conversions."""
    needs_full = kernel.native or (FLOAT16 in kernel.buffers and not is_conversion(kernel))
    return [FULL] if needs_full else [FULL, Profile()]


def _sparse_jobs(launch: Launch, targets: Sequence[Target]) -> Iterator[Job[Any]]:
    """Yield the fast variants of a sparse launch: those of its own sizes, for CPUs with FMA, if no float is narrow."""
    kernel = launch.kernel
    if widened(kernel) != kernel or any(instruction.op == "narrow" for instruction in kernel.body):
        return
    for piece in split(launch, _scratch, strict=True):
        yield from (cpu_job(piece, target, 1, general=False)[0] for target in targets if target.has_fma)


def _fast_jobs(probe: Launch, targets: Sequence[Target], compiler: str) -> Iterator[Job[Any]]:
    """Yield the variants that this launch selects on each CPU target and GPU profile."""
    if not probe.kernel.native:  # Only a GPU does arithmetic in float16.
        for piece in split(probe, _scratch, strict=True):
            yield from (cpu_job(piece, target, 1, general=False)[0] for target in targets)
    for profile in _profiles(probe.kernel):
        with contextlib.suppress(LimitError):
            for dispatch in DispatchPlanner(defaultdict(int), AMPLE_LIMITS, profile).dispatches(probe):
                yield shader_job(dispatch, profile, compiler)


def _general_jobs(
    kernel: Kernel, targets: Sequence[Target], compiler: str, profiles: Sequence[Profile] = ()
) -> Iterator[Job[Any]]:
    """Yield the general variants of the kernel, and of the stages that its serial loop may be cut into."""
    on_gpu = list(dict.fromkeys([kernel, *stage_kernels(kernel)]))
    # The CPU cuts a loop into the same stages, but in strict mode it leaves the sweep of a reduction whole.
    on_cpu = [kernel] if kernel.form.is_reduction else on_gpu
    if not kernel.native:
        for target in targets:
            yield from (cpu_job(one_point(each), target, 1, general=True)[0] for each in on_cpu)
    for profile in profiles or _profiles(kernel):
        yield from (general_job(each, profile, compiler) for each in on_gpu)


def _scratch(size: int) -> Buffer:
    return Buffer("scratch", next(_scratch_numbers))
