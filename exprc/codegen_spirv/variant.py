"""A variant holds the few facts about a launch that its shader depends on, so that many sizes share one shader.

A schedule chooses the variant, and the GLSL writer reads it. Its `repr` is a part of the name of the stored shader.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from exprc.codegen_spirv.limits.profiles import MatrixShape
from exprc.codegen_spirv.limits.windows import Access

if TYPE_CHECKING:
    from exprc.codegen_spirv.glsl.writer import ShaderWriter

LANES = 4  # A GLSL vector has at most this many elements.


class Traversal(abc.ABC):
    """A traversal says how a kernel's loops are dealt to invocations. Each subclass is a frozen dataclass."""

    @abc.abstractmethod
    def write(self, writer: ShaderWriter) -> None:
        """Write the body of the shader's `main` function."""

    @property
    def can_use_subgroups(self) -> bool:
        """Whether the shader uses subgroup arithmetic on a device that has it."""
        return False

    @property
    def cooperative_shape(self) -> MatrixShape | None:
        """The shape of the cooperative matrices that the shader needs, if it needs any."""
        return None


class Binding(NamedTuple):
    """A binding is what a shader knows of a `Window`. Each of its pages takes one of Vulkan's binding numbers."""

    accesses: tuple[Access, ...]
    pages: int
    vector: bool  # Every access takes `LANES` aligned elements at once.


@dataclass(frozen=True)
class Variant:
    """A variant is everything besides the kernel and the profile that a shader depends on."""

    traversal: Traversal
    bindings: tuple[Binding, ...]
    int32_values: tuple[int, ...]  # These int64 instructions stay small, so the shader holds them in 32 bits.
    general: bool  # The shader serves any launch of its kernel, even one in which two bindings are the same memory.
