"""This module describes a device: a profile says what a shader may use, and limits say what a dispatch may ask."""

from dataclasses import dataclass
from typing import NamedTuple

# Every Vulkan device has workgroups of this size, 128 bytes of push constants, and 65,535 workgroups along an axis.
GROUP_SIZE = 128
PUSHED_WORDS = 32
MAX_GROUPS = 65535
# It also has 16 KiB of shared memory. float64 kernels use the same tiles, and so twice that.
FLOAT64_SHARED_BYTES = 32 << 10
# A generated shader has the plan's parameters at binding 0 and its fault at binding 1. The pages of arrays follow.
FIRST_ARRAY_BINDING = 2


class MatrixShape(NamedTuple):
    """This is the shape of a subgroup's cooperative product of float16 matrices, which sums in float32."""

    rows: int
    columns: int
    depth: int
    subgroup_size: int


@dataclass(frozen=True)
class Profile:
    """A profile is a set of optional features. The default is the *baseline*: SPIR-V 1.0 with 32-bit types.

    The baseline runs everywhere.
    """

    subgroups: bool = False  # Invocations can do arithmetic across their subgroup.
    float64: bool = False
    keeps_special_values: bool = False  # The driver can be told to respect NaN, infinity and the sign of zero.
    storage16: bool = False  # A shader can load and store 16-bit elements one at a time.
    float16: bool = False  # It can do arithmetic in float16.
    matrix: MatrixShape | None = None  # It can multiply cooperative matrices of this shape.

    @property
    def is_spirv_1_0(self) -> bool:
        return self in (Profile(), Profile(float64=True))

    def __str__(self) -> str:
        features = {
            "subgroups": self.subgroups,
            "float64": self.float64,
            "float controls": self.keeps_special_values,
            "16-bit storage": self.storage16,
            "float16 arithmetic": self.float16,
        }
        if self.matrix:
            features["{}x{}x{} matrices in subgroups of {}".format(*self.matrix)] = True
        return ", ".join(name for name, present in features.items() if present) or "baseline"


# Registries are built for this profile and for the baseline. Its matrices are NVIDIA's.
FULL = Profile(
    subgroups=True,
    float64=True,
    keeps_special_values=True,
    storage16=True,
    float16=True,
    matrix=MatrixShape(16, 16, 16, 32),
)


@dataclass(frozen=True)
class Limits:
    """These are the bounds that every dispatch must stay within."""

    bindings: int  # One shader can have this many storage buffers.
    page_bytes: int  # This is a power of two within the range of a binding. A larger array is stored as several pages.
    # An invocation may run this many loop iterations. Mesa's software driver silently leaves its loops after 65,535.
    loop_steps: int = 60_000
    reach: int = 2**32  # An address can span this many elements, because it is a 32-bit word.
    # A software device runs a workgroup's invocations by turns, so a scatter that shares out its work only loses.
    has_cheap_barriers: bool = True


# These limits serve for choosing variants when there is no device to ask.
AMPLE_LIMITS = Limits(bindings=1 << 10, page_bytes=1 << 30, loop_steps=1 << 30)
