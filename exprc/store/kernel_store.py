"""Finds compiled code: in memory, then in registries, then in the disk cache, and else by compiling it."""

from __future__ import annotations

from collections import Counter
from typing import Any, Protocol, TypeVar

from exprc.codegen_cpu.llvm.compiler import compiler_lock
from exprc.codegen_cpu.targets import TARGETS
from exprc.config import Settings
from exprc.errors import RegistryMissError
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.printing import formula
from exprc.store import entries
from exprc.store.disk_cache import disk_cache
from exprc.store.entries import Artifact
from exprc.store.registries import registries
from exprc.support.caches import BoundedCache

MAX_KERNELS = 4096  # a plan keeps its own kernels loaded after they leave the store

Loaded = TypeVar("Loaded", covariant=True)


class Job(Protocol[Loaded]):
    """One piece of code, described fully enough to build it in any process. Hashable."""

    @property
    def name(self) -> str: ...

    @property
    def target_name(self) -> str: ...

    def build(self) -> Artifact: ...

    def load(self, artifact: Artifact) -> Loaded: ...


# One for the process. With each piece of code, where it came from: "registry", "disk" or "jit".
_loaded: BoundedCache[Job[Any], tuple[Any, str]] = BoundedCache(MAX_KERNELS)


class KernelStore:
    """An engine's view of the process's store."""

    def __init__(self, settings: Settings) -> None:
        self.strict = settings.strict
        self.counts: Counter[str] = Counter()  # of what this engine was the first to need, by origin
        self.origins: BoundedCache[str, str] = BoundedCache(MAX_KERNELS)  # of each key's latest variant
        self._folders = settings.registries
        self._cache = disk_cache(settings.cache_folder, settings.cache_bytes)

    def get(self, job: Job[Loaded], key: str | None) -> Loaded | None:
        """None only in strict mode. Code that is no kernel has no `key`, and is not counted."""
        found = self._in_memory(job)
        if found is None:
            with compiler_lock:  # so that threads that need the same code wait for one compile
                found = self._in_memory(job)
                if found is None and (fetched := self._fetch(job)):
                    found = _loaded.keep(job, (job.load(fetched[0]), fetched[1]))
                    self.counts[fetched[1]] += key is not None
        if found and key:
            self.origins.keep(key, found[1])
        return found[0] if found else None

    def _in_memory(self, job: Job[Loaded]) -> tuple[Loaded, str] | None:
        found = _loaded.get(job)
        return found if found and (found[1] == "registry" or not self.strict) else None

    def _fetch(self, job: Job[Any]) -> tuple[Artifact, str] | None:
        if artifact := self._from_registry(job):
            return artifact, "registry"
        if self.strict:
            return None
        if artifact := self._cache.read(job.name):
            return artifact, "disk"
        self._cache.write(job.name, artifact := job.build())
        return artifact, "jit"

    def is_registered(self, job: Job[Any]) -> bool:
        return _loaded.get(job, (None, ""))[1] == "registry" or self._from_registry(job) is not None

    def _from_registry(self, job: Job[Any]) -> Artifact | None:
        name = job.name
        return next(filter(None, (entries.read(registry.folder, name) for registry in registries(self._folders))), None)

    def miss(self, kernel: Kernel | None, target_name: str) -> RegistryMissError:
        """With no kernel, it is the CPU's runtime that is missing."""
        commands = [registry.rebuild_command for registry in registries(self._folders) if registry.rebuild_command]
        target = target_name.rpartition("-")[0]
        if commands and "--target" in commands[0] and target in TARGETS and f"--target {target}" not in commands[0]:
            commands[0] += f" --target {target}"
        if kernel is None:
            what, command = "key=runtime, the thread pool and launcher", "scan-exprs --out DIR"
        else:
            arrays = ", ".join(f"x{number} {dtype}" for number, dtype in enumerate(kernel.buffers))
            what, command = (
                f"key={kernel.key}, which computes\n  {formula(kernel)}\nwith {arrays}",
                "scan-exprs SOURCE --out DIR",
            )
        return RegistryMissError(
            "registry-miss",
            f"strict mode compiles nothing, and no registry has code for {target_name} for {what}.\n"
            f"Scan the module that declares it with exprc.anchor, or a module:function that computes it:\n"
            + (f"  {commands[0]}" if commands else f"  {command}\nand then set EXPRC_REGISTRY=DIR."),
        )
