"""The kernel store: one for the process, shared by all engines."""

from dataclasses import dataclass

from exprc.caches import BoundedCache
from exprc.codegen_cpu.generate import generate
from exprc.codegen_cpu.llvm import Library, compile_object, compiler_lock
from exprc.codegen_cpu.schedule import Name, Variant
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import ENTRY
from exprc.ir.kernel import Kernel

MAX_KERNELS = 2048  # a plan keeps its own kernels loaded after they leave the store


@dataclass(frozen=True)
class LoadedKernel:
    library: Library
    argument_names: tuple[Name, ...]

    @property
    def address(self) -> int:
        return self.library.address(ENTRY)


_loaded: BoundedCache[tuple[Kernel, Variant, str], LoadedKernel] = BoundedCache(MAX_KERNELS)


def cpu_kernel(kernel: Kernel, variant: Variant, target: Target) -> tuple[LoadedKernel, bool]:
    """The kernel, and whether this call compiled it. Threads that need the same one wait for one compile."""
    key = (kernel, variant, target.name)
    if found := _loaded.get(key):
        return found, False
    with compiler_lock:
        if found := _loaded.get(key):
            return found, False
        source = generate(kernel, variant, target)
        library = Library(compile_object(source.text, target), [ENTRY])
        return _loaded.keep(key, LoadedKernel(library, source.argument_names)), True
