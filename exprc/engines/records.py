"""These are the small records that an engine's methods take and return."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from exprc.errors import ArgumentError
from exprc.ir.builders.arguments import integer


class Device(enum.Enum):
    """A Device says where an engine keeps its tensors."""

    CPU = "cpu"
    GPU = "gpu"
    OTHER = "other"  # This is the device of a `CustomEngine`, and of a dry run's engine.


@dataclass(frozen=True)
class Stats:
    """These count what an engine has done since it was made. Read them as attributes or by key."""

    launches: int
    compiles: int
    registry_hits: int
    disk_hits: int

    def __getitem__(self, counter: str) -> int:
        return int(vars(self)[counter])


@dataclass(frozen=True)
class PoolStats:
    """These are the bytes that an engine's arrays take now, and the most so far. A device may add more."""

    live_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class InitSpec:
    """An InitSpec says what `create_tensor` fills a tensor with. Make one with a static method."""

    _kind: str
    _numbers: tuple[float, ...] = ()  # A constant has its value, and a distribution has its offset and scale.
    _seed: int = 0

    @staticmethod
    def zero() -> InitSpec:
        return InitSpec.constant(0)

    @staticmethod
    def uninitialized() -> InitSpec:
        return InitSpec("uninitialized")

    @staticmethod
    def constant(v: float) -> InitSpec:
        return InitSpec("constant", (v,))

    @staticmethod
    def uniform(lo: float, hi: float, seed: int = 0) -> InitSpec:
        if not (math.isfinite(hi - lo) and lo <= hi):
            raise ArgumentError("bad-range", f"a uniform distribution needs finite lo <= hi, not {lo} and {hi}.")
        return InitSpec("uniform", (float(lo), float(hi - lo)), integer(seed, "the seed"))

    @staticmethod
    def normal(mean: float, std: float, seed: int = 0) -> InitSpec:
        if not (math.isfinite(mean + std) and std >= 0):
            raise ArgumentError(
                "bad-range", f"a normal distribution needs a finite mean and std >= 0, not {mean} and {std}."
            )
        return InitSpec("normal", (float(mean), float(std)), integer(seed, "the seed"))
