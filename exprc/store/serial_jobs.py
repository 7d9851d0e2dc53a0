"""These jobs tell the store how to name, build and load a serial kernel, and the runtime that such kernels need."""

from dataclasses import dataclass
from typing import NamedTuple

from exprc.codegen_cpu.llvm.compiler import Library, compile_object
from exprc.codegen_cpu.serial.native import SerialRuntime
from exprc.codegen_cpu.serial.records import SERIAL_ENTRY
from exprc.codegen_cpu.targets import TARGETS, abi_of
from exprc.ir.serial.kernel import SerialKernel
from exprc.store.cpu_jobs import oldest_target, with_system
from exprc.store.entries import Artifact, entry_name


class LoadedSerialKernel(NamedTuple):
    library: Library
    address: int


class SerialJob(NamedTuple):
    """This is the job for a serial kernel on one instruction set."""

    kernel: SerialKernel
    target: str

    @property
    def target_name(self) -> str:
        return with_system(self.target)

    @property
    def name(self) -> str:
        return entry_name(self.kernel.key, self.target_name, "serial")

    def source(self) -> str:
        from exprc.codegen_cpu.serial.writer import serial_source  # This is late because a cache may have the code.

        return serial_source(self.kernel, TARGETS[self.target])

    def build(self) -> Artifact:
        return Artifact(compile_object(self.source(), TARGETS[self.target], optimises=True), None)

    def load(self, artifact: Artifact) -> LoadedSerialKernel:
        library = Library(artifact.code, [SERIAL_ENTRY])
        return LoadedSerialKernel(library, library.address(SERIAL_ENTRY))


@dataclass(frozen=True)  # As a tuple, it would equal the job of the other runtime.
class SerialRuntimeJob:
    """This job builds the serial runtime, for an architecture's oldest target."""

    architecture: str

    @property
    def target_name(self) -> str:
        return with_system(oldest_target(self.architecture).name)

    @property
    def name(self) -> str:
        return entry_name("runtime", self.target_name, "serial")

    def build(self) -> Artifact:
        from exprc.codegen_cpu.serial.entry import serial_runtime_source

        target = oldest_target(self.architecture)
        return Artifact(compile_object(serial_runtime_source(target, abi_of(target)), target), None)

    def load(self, artifact: Artifact) -> SerialRuntime:
        return SerialRuntime.of_process(artifact.code)
