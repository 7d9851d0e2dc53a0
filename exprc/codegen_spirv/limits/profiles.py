"""What a shader may use, and what a dispatch must stay within."""

from dataclasses import dataclass
from typing import NamedTuple

# Every Vulkan device has workgroups of this size, 128 bytes of push constants, and 65,535 workgroups along an axis.
GROUP_SIZE = 128
PUSHED_WORDS = 32
MAX_GROUPS = 65535
# It also has 16 KiB of shared memory. float64 kernels use the same tiles, and so twice that.
FLOAT64_SHARED_BYTES = 32 << 10


class MatrixShape(NamedTuple):
    """Of a subgroup's cooperative product of float16 matrices, which sums in float32."""

    rows: int
    columns: int
    depth: int
    subgroup_size: int


@dataclass(frozen=True)
class Profile:
    """The default is the baseline: SPIR-V 1.0 with 32-bit types, which runs everywhere."""

    subgroups: bool = False
    float64: bool = False
    keeps_special_values: bool = False  # the driver can be told to respect NaN, infinity and the sign of zero
    storage16: bool = False
    float16: bool = False  # arithmetic
    matrix: MatrixShape | None = None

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


# The profile that registries are built for beside the baseline. Its matrices are NVIDIA's.
FULL = Profile(True, True, True, True, True, MatrixShape(16, 16, 16, 32))


@dataclass(frozen=True)
class Limits:
    bindings: int  # storage buffers of one shader
    page_bytes: int  # a power of two within the range of a binding. A larger array is several pages
    # Loop iterations of one invocation. Mesa's software driver silently leaves its loops after 65,535.
    loop_steps: int = 60_000
    reach: int = 2**32  # elements that an address spans, because addresses are 32-bit words


# For choosing variants without a device.
AMPLE_LIMITS = Limits(bindings=1 << 10, page_bytes=1 << 30, loop_steps=1 << 30)
