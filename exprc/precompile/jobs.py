"""From the launches that a scan found to the code that a registry must hold for them."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exprc.codegen_cpu.splitting import split
from exprc.codegen_cpu.targets import Target
from exprc.codegen_spirv.dispatches import Dispatcher
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, FULL, Profile
from exprc.engines.precision import tiers
from exprc.errors import LimitError
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, DType
from exprc.ir.kernel.attention import split_keys
from exprc.ir.kernel.kernel import Form, Kernel, copy_kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop
from exprc.ir.kernel.loop_nests import one_point
from exprc.ir.kernel.scan import split_steps
from exprc.ir.kernel.stages import staged
from exprc.passes.widening import is_conversion, widened
from exprc.precompile.probes import probes, retyped
from exprc.store.cpu_jobs import RuntimeJob, cpu_job
from exprc.store.kernel_store import Job
from exprc.store.shader_jobs import general_job, shader_job

CONVERSIONS = "the precision tier cast"


@dataclass
class Wanted:
    """All that is built for one kernel."""

    kernel: Kernel | None  # None for the CPU's runtime
    places: set[str] = field(default_factory=set)
    jobs: set[Job[Any]] = field(default_factory=set)


def wanted_code(
    found: Mapping[Launch, set[str]],
    sparse: set[str],
    targets: Sequence[Target],
    dtypes: Iterable[DType],
    compiler: str,
) -> dict[str, Wanted]:
    """By key. float32 is always built, because it is the tier that every other type can fall back on.

    A launch that only `sparse` places have is not tried at other sizes or dtypes. Its general variants are built only
    for the plainest CPU target and GPU profile, which the others fall back on.
    """
    runtimes: set[Job[Any]] = {RuntimeJob(target.architecture) for target in targets}
    wanted = {"runtime": Wanted(None, {"every CPU engine"}, runtimes)}
    seen: set[Launch] = set()
    for original, places in [*found.items(), *((launch, {CONVERSIONS}) for launch in _conversions())]:
        if places <= sparse:
            each = wanted.setdefault(widened(original.kernel).key, Wanted(widened(original.kernel)))
            each.places |= places
            if each.kernel == original.kernel and all(x.op != "narrow" for x in original.kernel.body):
                pieces = split(original, _scratch, strict=True)
                each.jobs.update(
                    cpu_job(x, target, 1, general=False)[0] for x in pieces for target in targets if target.has_fma
                )
            continue
        retypings = [retyped(original, dtype) for dtype in dtypes if not is_conversion(original.kernel)]
        for launch in (original, *retypings):
            for _, kernel in tiers(launch.kernel, native=True):
                each = wanted.setdefault(kernel.key, Wanted(kernel))
                each.places |= places
                for probe in probes(_plain(launch._replace(kernel=kernel))):
                    if probe not in seen:
                        seen.add(probe)
                        each.jobs.update(_fast_jobs(probe, targets, compiler))
    plainest = list({x.architecture: x for x in sorted(targets, key=lambda x: -len(x.host_features))}.values())
    for each in wanted.values():
        if each.kernel and each.places <= sparse:
            each.jobs.update(_general_jobs(each.kernel, plainest, compiler, [Profile()]))
        elif each.kernel:
            each.jobs.update(_general_jobs(each.kernel, targets, compiler))
    return wanted


def _conversions() -> Iterator[Launch]:
    for narrow in (FLOAT16, BFLOAT16, FLOAT8):
        for kernel in (copy_kernel(narrow, FLOAT32), copy_kernel(FLOAT32, narrow)):
            yield one_point(kernel)._replace(nests=((Loop(1024, (1, 1)),),))


def _plain(launch: Launch) -> Launch:
    """Without what selects no variant, so that the same kernel in another layer is not probed again."""
    numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(launch.buffers))}
    return launch._replace(
        buffers=tuple([Buffer("argument", numbers[x]) for x in launch.buffers]), scalars=(), reason=""
    )


def _profiles(kernel: Kernel) -> list[Profile]:
    """Without 16-bit storage, a float16 kernel runs as a float32 one between conversions."""
    needs_full = kernel.native or (FLOAT16 in kernel.buffers and not is_conversion(kernel))
    return [FULL] if needs_full else [FULL, Profile()]


def _fast_jobs(probe: Launch, targets: Sequence[Target], compiler: str) -> Iterator[Job[Any]]:
    for launch in split(probe, _scratch, strict=True):
        yield from (cpu_job(launch, target, 1, general=False)[0] for target in targets if not probe.kernel.native)
    for profile in _profiles(probe.kernel):
        with contextlib.suppress(LimitError):
            for dispatch in Dispatcher(defaultdict(int), AMPLE_LIMITS, profile).dispatches(probe):
                yield shader_job(dispatch, profile, compiler)


def _general_jobs(
    kernel: Kernel, targets: Sequence[Target], compiler: str, profiles: Sequence[Profile] = ()
) -> Iterator[Job[Any]]:
    """With those of the stages that a long sweep is cut into."""
    launch = one_point(kernel)
    launch = launch._replace(nests=(*launch.nests[:-1], (Loop(2, (0,) * len(kernel.swept)),)))
    on_cpu = on_gpu = [kernel]
    if kernel.form is Form.ATTENTION:
        on_cpu = on_gpu = [kernel, *(stage.kernel for stage in split_keys(launch, 2, _scratch))]
    elif kernel.form is Form.SCAN:
        launch = launch._replace(nests=((), launch.nests[-1], ()))
        on_cpu = on_gpu = [kernel, *(stage.kernel for stage in split_steps(launch, 1, _scratch))]
    elif kernel.form in (Form.REDUCE, Form.MATMUL):
        on_gpu = [kernel, *(stage.kernel for stage in staged(launch, 2, _scratch, AMPLE_LIMITS.page_bytes))]
    for target in () if kernel.native else targets:
        yield from (cpu_job(one_point(each), target, 1, general=True)[0] for each in on_cpu)
    yield from (general_job(each, profile, compiler) for profile in profiles or _profiles(kernel) for each in on_gpu)


def _scratch(size: int) -> Buffer:
    return Buffer("scratch", next(_scratch_numbers))


_scratch_numbers = itertools.count(1 << 32)  # apart from those that a dispatcher gives out
