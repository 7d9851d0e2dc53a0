"""This module lists the instruction sets that code is generated for, and finds which of them this host runs."""

import functools
from typing import NamedTuple

from exprc.errors import DeviceError
from exprc.system import SYSTEM
from exprc.system.abi import LINUX, Abi


class Target(NamedTuple):
    """A Target is an instruction set, with the facts about it that schedules and generated code depend on."""

    name: str
    architecture: str
    vector_bytes: int  # One vector register holds this many bytes.
    registers: int  # There are this many vector registers.
    has_fma: bool
    has_float16_conversion: bool
    host_features: tuple[str, ...]  # A CPU must have all of these, as LLVM spells them, to run the code.

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def has_avx512(self) -> bool:
        return "avx512f" in self.host_features

    def has_masked_access(self, bits: int) -> bool:
        """Return whether it has masked loads and stores for elements of this many bits."""
        return self.has_avx512 or (self.vector_bytes == 32 and bits >= 32)


_V2 = ("cx16", "popcnt", "sahf", "sse4.2", "ssse3")
_V3 = (*_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v2", "x86_64", 16, 16, False, False, _V2),
        Target("x86-64-v3", "x86_64", 32, 16, True, True, _V3),
        Target("x86-64-v4", "x86_64", 64, 32, True, True, _V4),
        Target("aarch64", "aarch64", 16, 32, True, True, ()),
    )
}


def is_native(target: Target) -> bool:
    """Return whether the target is of this machine's architecture, even if this CPU lacks its instructions."""
    return target.architecture == SYSTEM.architecture()


def abi_of(target: Target) -> Abi:
    """Return the system that code for this target is built for. For another architecture than ours, that is Linux."""
    return SYSTEM.abi if is_native(target) else LINUX


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """Return the targets that this machine runs, with the best one last."""
    if SYSTEM.architecture() not in SYSTEM.abi.architectures:
        return ()
    candidates = list(filter(is_native, TARGETS.values()))
    if SYSTEM.architecture() != "x86_64":
        return tuple(candidates)
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return tuple(target for target in candidates if all(map(features.get, target.host_features)))


def choose_target(name: str | None) -> Target:
    """Return the target called `name`, or with no name the best one here.

    A target that this CPU cannot run is refused, because its code would kill the process.
    """
    if name is not None and name not in TARGETS:
        raise DeviceError("unknown-target", f"no CPU target is called {name!r}. Use one of {', '.join(TARGETS)}.")
    runnable = host_targets()
    if not runnable:
        raise DeviceError(
            "unsupported-platform",
            f"the CPU engine cannot run on this {SYSTEM.architecture()} CPU. It needs x86-64-v2 or later, or aarch64 "
            "under Linux or macOS.",
        )
    if name is not None and TARGETS[name] not in runnable:
        names = ", ".join(target.name for target in runnable)
        raise DeviceError("unsupported-target", f"this CPU cannot run {name}. It runs {names}.")
    return runnable[-1] if name is None else TARGETS[name]
