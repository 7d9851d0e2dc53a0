"""Finds compiled code: in memory, then in registries, then in the disk cache, and else by compiling it."""

from __future__ import annotations

from collections import Counter
from typing import Any, Protocol, TypeVar

from exprc.codegen_cpu.llvm.compiler import compiler_lock
from exprc.codegen_cpu.targets import TARGETS, host_targets
from exprc.config import Settings
from exprc.errors import RegistryMissError
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.printing import formula
from exprc.store import entries
from exprc.store.disk_cache import disk_cache
from exprc.store.entries import Artifact
from exprc.store.registries import has_full_built_in, registries
from exprc.support.caches import BoundedCache

MAX_KERNELS = 4096  # A loaded plan keeps its own kernels alive after they have left the store.

_HOW_TO_GET_THE_FULL_REGISTRY = (
    "This install lacks the full registry, which has all of exprc's own layers, gradients and training steps, for "
    "every target, in float32 and float16. For one of those, install the wheel that `make wheel` builds, or run:\n"
    "  scan-exprs --out NEW_DIR\nand then add NEW_DIR to EXPRC_REGISTRY."
)

Loaded = TypeVar("Loaded", covariant=True)


class Job(Protocol[Loaded]):
    """A job describes one piece of code fully enough to build it in any process. It must be hashable."""

    @property
    def name(self) -> str:
        """The name of the file that holds the code, in a registry or in the disk cache."""

    @property
    def target_name(self) -> str:
        """What the code runs on, for messages and manifests."""

    def build(self) -> Artifact:
        """Generate the code and compile it."""

    def load(self, artifact: Artifact) -> Loaded:
        """Make compiled code ready to run in this process."""


# All engines share the code that the process has loaded. Beside each piece is its origin: "registry", "disk" or "jit".
_loaded: BoundedCache[Job[Any], tuple[Any, str]] = BoundedCache(MAX_KERNELS)


class KernelStore:
    """One engine's view of the process's store, which applies that engine's settings and keeps its statistics.

    `counts` says, for each origin, how many kernels this engine was the first to need. `origins` maps a kernel's key to
    the origin of the variant that was used last.
    """

    def __init__(self, settings: Settings) -> None:
        self.strict = settings.strict
        self.counts: Counter[str] = Counter()
        self.origins: BoundedCache[str, str] = BoundedCache(MAX_KERNELS)
        self._folders = settings.registries
        self._cache = disk_cache(settings.cache_folder, settings.cache_bytes)

    def get(self, job: Job[Loaded], key: str | None) -> Loaded | None:
        """Return the job's loaded code, or None if the engine is strict and no registry has it.

        Code that is not a kernel, such as the CPU's runtime, has no `key` and is not counted.
        """
        found = self._in_memory(job)
        if found is None:
            with compiler_lock:  # Threads that need the same code wait for one compile.
                found = self._in_memory(job)
                if found is None and (fetched := self._fetch(job)):
                    artifact, origin = fetched
                    found = _loaded.keep(job, (job.load(artifact), origin))
                    self.counts[origin] += key is not None
        if found is None:
            return None
        code, origin = found
        if key:
            self.origins.keep(key, origin)
        return code

    def _in_memory(self, job: Job[Loaded]) -> tuple[Loaded, str] | None:
        """A strict engine does not take what another engine has compiled, or a miss would depend on what ran before."""
        found = _loaded.get(job)
        if found is None:
            return None
        _, origin = found
        return found if origin == "registry" or not self.strict else None

    def _fetch(self, job: Job[Any]) -> tuple[Artifact, str] | None:
        """Read or compile the job's code, and return it with its origin."""
        if artifact := self._from_registry(job):
            return artifact, "registry"
        if self.strict:
            return None
        if artifact := self._cache.read(job.name):
            return artifact, "disk"
        artifact = job.build()
        self._cache.write(job.name, artifact)
        return artifact, "jit"

    def is_registered(self, job: Job[Any]) -> bool:
        """Return whether a registry has the job's code."""
        _, origin = _loaded.get(job, (None, ""))
        return origin == "registry" or self._from_registry(job) is not None

    def _from_registry(self, job: Job[Any]) -> Artifact | None:
        name = job.name
        for registry in registries(self._folders):
            if artifact := entries.read(registry.folder, name):
                return artifact
        return None

    def miss(self, kernel: Kernel | None, target_name: str, note: str = "") -> RegistryMissError:
        """Make the error for code that a strict engine lacks, with `note` last. No `kernel` means the runtime."""
        if kernel is None:
            what = "key=runtime, the thread pool and launcher"
            new_registry = "scan-exprs --out DIR"
        else:
            arrays = ", ".join(f"x{number} {dtype}" for number, dtype in enumerate(kernel.buffers))
            what = f"key={kernel.key}, which computes\n  {formula(kernel)}\nwith {arrays}"
            new_registry = "scan-exprs SOURCE --out DIR"
        advice = self._rebuild_command(target_name) or f"{new_registry}\nand then set EXPRC_REGISTRY=DIR."
        if not has_full_built_in():
            advice += f"\n{_HOW_TO_GET_THE_FULL_REGISTRY}"
        return RegistryMissError(
            "registry-miss",
            f"strict mode compiles nothing, and no registry has code for {target_name} for {what}.\n"
            "Declare this very call with exprc.anchor: another dtype, an int for a float or another loss can change "
            "the kernel. Then scan that module, or else a module:function that computes it:\n"
            f"  {advice}{note}",
        )

    def _rebuild_command(self, target_name: str) -> str | None:
        """Return the command that builds the user's first registry again, so that it covers this target too."""
        commands = [registry.rebuild_command for registry in registries(self._folders) if registry.rebuild_command]
        if not commands:
            return None
        command, target = commands[0], target_name.rpartition("-")[0]
        if target not in TARGETS:
            return command.replace(" --spirv none", "")
        names = [target, "host"] if (TARGETS[target],) == host_targets()[-1:] else [target]
        names_other_targets = "--target" in command and not any(f"--target {name}" in command for name in names)
        return f"{command} --target {target}" if names_other_targets else command
