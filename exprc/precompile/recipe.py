"""A recipe holds the arguments of `scan-exprs`, and says which devices and dtypes they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from exprc.codegen_cpu.targets import TARGETS, Target, choose_target, host_targets, is_native
from exprc.codegen_spirv.compilers.selection import choose_compiler
from exprc.codegen_spirv.limits.profiles import FULL, Profile
from exprc.config import read_settings
from exprc.errors import ArgumentError, DeviceError, DTypeError
from exprc.ir.graph.dtypes import FLOAT32, DType, as_dtype

HOST = "host"  # This target stands for the one that a CPU engine chooses on the scanning machine.
DEFAULT_DTYPES = ("float32", "float16")
SPIRV_PROFILES = {"all": [FULL, Profile()], "baseline": [Profile()], "none": []}


class Devices(NamedTuple):
    """A registry has code for these CPU targets and GPU profiles. `compiler` names the shader compiler."""

    targets: Sequence[Target]
    profiles: Sequence[Profile]
    compiler: str


@dataclass(frozen=True)
class Recipe:
    """A recipe says what a registry is built from. An empty field means the default."""

    sources: Sequence[str] = ()
    targets: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    spirv: str = ""

    @property
    def arguments(self) -> list[str]:
        """The command line for the manifest, which may be published, and so holds no absolute path."""
        words = [_without_root(source) for source in self.sources]
        for target in self.targets:
            words += ["--target", target]
        for dtype in self.dtypes:
            words += ["--dtype", dtype]
        if self.spirv:
            words += ["--spirv", self.spirv]
        return words

    def devices(self) -> Devices:
        """Return what to build for. The shader compiler that this names may not be installed."""
        named = [target for name in self.targets for target in _targets_called(name)]
        targets = named if self.targets else list(filter(is_native, TARGETS.values()))
        profiles = SPIRV_PROFILES.get(self.spirv or "all")
        if profiles is None:
            raise ArgumentError("bad-option", f"--spirv takes one of {', '.join(SPIRV_PROFILES)}, not {self.spirv!r}.")
        return Devices(targets, profiles, choose_compiler(None).name)

    def storage_types(self) -> list[DType]:
        """Return the dtypes to build for. float32 is always the first, because the others fall back on it."""
        return list(dict.fromkeys([FLOAT32, *map(_dtype, self.dtypes or DEFAULT_DTYPES)]))


def _without_root(source: str) -> str:
    path = Path(source)
    if not path.is_absolute():
        return source
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name


def _targets_called(name: str) -> list[Target]:
    """Return the target with this name. "host" has none on a machine that can run only the GPU engine."""
    if name == HOST:
        return [choose_target(read_settings().cpu_target)] if host_targets() else []
    if name not in TARGETS:
        known = ", ".join([*TARGETS, HOST])
        raise DeviceError("unknown-target", f"no CPU target is called {name!r}. Use one of {known}.")
    return [TARGETS[name]]


def _dtype(name: str) -> DType:
    if (dtype := as_dtype(name)).arithmetic is not FLOAT32:
        raise DTypeError(
            "unsupported-dtype",
            f"--dtype takes float32, float16, bfloat16 or float8_e4m3fn. For {dtype}, declare it in an anchor's Spec.",
        )
    return dtype
