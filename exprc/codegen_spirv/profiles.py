"""What a shader may use, and what a dispatch must stay within."""

from dataclasses import dataclass

# Every Vulkan device has workgroups of this size, 128 bytes of push constants, and 65,535 workgroups along an axis.
GROUP_SIZE = 128
PUSHED_WORDS = 32
MAX_GROUPS = 65535


@dataclass(frozen=True)
class Profile:
    """The default is the baseline: SPIR-V 1.0 with 32-bit types, which runs everywhere."""

    subgroups: bool = False
    float64: bool = False
    keeps_special_values: bool = False  # the driver can be told to respect NaN, infinity and the sign of zero

    @property
    def is_spirv_1_0(self) -> bool:
        return not (self.subgroups or self.keeps_special_values)

    def __str__(self) -> str:
        features = {"subgroups": self.subgroups, "float64": self.float64, "float controls": self.keeps_special_values}
        return ", ".join(name for name, present in features.items() if present) or "baseline"


@dataclass(frozen=True)
class Limits:
    bindings: int  # storage buffers of one shader
    page_bytes: int  # a power of two within the range of a binding. A larger array is several pages
    # Loop iterations of one invocation. Mesa's software driver silently leaves its loops after 65,535.
    loop_steps: int = 60_000
    reach: int = 2**32  # elements that an address spans, because addresses are 32-bit words
