"""These jobs tell the store how to name, build and load the CPU's code: its kernels and its native runtime."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from exprc.codegen_cpu.generate import generate, schedule
from exprc.codegen_cpu.llvm.compiler import Library, compile_object
from exprc.codegen_cpu.runtime.native import Runtime, runtime_source
from exprc.codegen_cpu.schedule import Name, Schedule, Variant
from exprc.codegen_cpu.targets import TARGETS, Target, abi_of
from exprc.codegen_cpu.writer import ENTRY
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch
from exprc.ir.kernel.loop_nests import specialised
from exprc.store.entries import Artifact, entry_name
from exprc.support.caches import cached_property


@dataclass(frozen=True)
class LoadedKernel:
    """A kernel's machine code in this process, with the names of the launch arguments that it takes, in order."""

    library: Library
    argument_names: tuple[Name, ...]

    @cached_property
    def address(self) -> int:
        return self.library.address(ENTRY)


def with_system(target: str) -> str:
    """Add the operating system to a target's name. Object code for another architecture is built for Linux."""
    return f"{target}-{abi_of(TARGETS[target]).name}"


def oldest_target(architecture: str) -> Target:
    return next(target for target in TARGETS.values() if target.architecture == architecture)


class CpuJob(NamedTuple):
    """This is the job for one variant of a kernel on one instruction set."""

    kernel: Kernel
    variant: Variant
    target: str

    @property
    def target_name(self) -> str:
        return with_system(self.target)

    @property
    def name(self) -> str:
        return entry_name(self.kernel.key, self.target_name, self.variant)

    def source(self) -> str:
        return generate(self.kernel, self.variant, TARGETS[self.target]).text

    def build(self) -> Artifact:
        source = generate(self.kernel, self.variant, TARGETS[self.target])
        return Artifact(compile_object(source.text, TARGETS[self.target]), source.argument_names)

    def load(self, artifact: Artifact) -> LoadedKernel:
        return LoadedKernel(Library(artifact.code, [ENTRY]), tuple(map(tuple, artifact.arguments)))


def cpu_job(launch: Launch, target: Target, threads: int, general: bool) -> tuple[CpuJob, Launch, Schedule]:
    """Schedule a launch. Return the job for its variant, and the launch and the schedule to run that code with.

    With `general`, the variant is the one that serves every launch of the kernel.
    """
    launch = specialised(launch, general)
    scheduled = schedule(launch, target, threads, general)
    launch = scheduled.launch or launch
    return CpuJob(launch.kernel, scheduled.variant, target.name), launch, scheduled


def cpu_jobs(launch: Launch, target: Target, threads: int) -> Iterator[tuple[CpuJob, Launch, Schedule]]:
    """Yield what `cpu_job` gives for the fast variant, and then for a plainer one if its schedule offers that."""
    job, launch, scheduled = cpu_job(launch, target, threads, general=False)
    yield job, launch, scheduled
    if scheduled.plainer:
        plain = scheduled.plainer()
        yield job._replace(variant=plain.variant), launch, plain


class RuntimeJob(NamedTuple):
    """This job builds the thread pool, the memory pool and the launcher, for an architecture's oldest target."""

    architecture: str

    @property
    def target_name(self) -> str:
        return with_system(oldest_target(self.architecture).name)

    @property
    def name(self) -> str:
        return entry_name("runtime", self.target_name, None)

    def build(self) -> Artifact:
        target = oldest_target(self.architecture)
        return Artifact(compile_object(runtime_source(target, abi_of(target)), target), None)

    def load(self, artifact: Artifact) -> Runtime:
        return Runtime.of_process(artifact.code)
