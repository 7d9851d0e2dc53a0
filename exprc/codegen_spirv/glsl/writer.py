"""This module collects the lines of a shader, and surrounds them with its arguments, bindings and library functions.

Binding 0 holds a plan's parameters and binding 1 its fault. The pages of arrays follow. The integers of a launch, its
*arguments*, are push constants while there is room. The rest are *spilled*: they follow its scalars among the
parameters, from the word `table` on. Addresses are 32-bit words that count elements from a window's first page. They
may wrap around, which is how a stride can be negative.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from exprc.codegen_spirv.glsl.bindings import declare_array
from exprc.codegen_spirv.glsl.library import functions_for
from exprc.codegen_spirv.glsl.spelling import FLOAT64_BITS
from exprc.codegen_spirv.limits.profiles import FIRST_ARRAY_BINDING, GROUP_SIZE, PUSHED_WORDS, Profile
from exprc.codegen_spirv.scalars import scalars_of
from exprc.codegen_spirv.variant import Variant
from exprc.ir.graph.dtypes import FLOAT64, DType
from exprc.ir.kernel.kernel import Kernel

Addresses: TypeAlias = Mapping[int, str]  # This gives the GLSL expression for each address, at one place in the loops.

# These expressions give the number of the workgroup, and that of the invocation within it.
GROUP = "gl_WorkGroupID.x + gl_NumWorkGroups.x * gl_WorkGroupID.y"
LOCAL = "gl_LocalInvocationID.x"
# This asks SPV_KHR_float_controls for the capability and the execution mode SignedZeroInfNanPreserve, for 32 bits.
_FLOAT_CONTROLS = 'spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);'


class Source(NamedTuple):
    """A shader's source is its GLSL, with the names of the arguments that it reads, in their order."""

    text: str
    pushed: tuple[str, ...]  # These are push constants.
    spilled: tuple[str, ...]  # These are read from the parameters.


class ShaderWriter:
    """A traversal writes the body of `main` through this class, and `finish` then returns the whole shader."""

    def __init__(self, kernel: Kernel, variant: Variant, profile: Profile) -> None:
        self.kernel = kernel
        self.variant = variant
        self.profile = profile
        # This gives the index in `variant.bindings` for each address that reaches memory.
        self.binding_of = {
            access.address: number for number, binding in enumerate(variant.bindings) for access in binding.accesses
        }
        is_needed = {
            "GL_EXT_spirv_intrinsics": profile.keeps_special_values,
            "GL_EXT_shader_16bit_storage": profile.storage16,
            "GL_EXT_shader_explicit_arithmetic_types_float16": profile.float16,
        }
        self.extensions = [name for name, needed in is_needed.items() if needed]
        self._declarations: dict[str, None] = {}
        # The library uses `zero`, whose value the driver cannot know, to keep it from simplifying float arithmetic.
        self._arguments = dict.fromkeys(["table", "zero"])
        self.nest_depths: dict[str, int] = {}  # A tiled product names its nests here that are not one loop.
        self._lines: list[str] = []
        self._depth = 1

    def held_as(self, dtype: DType) -> DType:
        """Return the type in which the shader holds a value. It differs only for float64 on a device without it."""
        return FLOAT64_BITS if dtype is FLOAT64 and not self.profile.float64 else dtype

    def argument(self, name: str) -> str:
        """Make the shader read this argument of the dispatch, and return its GLSL name."""
        self._arguments[name] = None
        return name

    def declare(self, *declarations: str) -> None:
        """Put these variables or functions before `main`, unless they are there already."""
        self._declarations |= dict.fromkeys(declarations)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def offsets(self) -> Addresses:
        """Return the addresses at the first point of the loops."""
        return {address: self.argument(f"offset{address}") for address in self.kernel.addresses}

    def locate(self, name: str, depth: int, index: str, start: Addresses, moving: Iterable[int]) -> Addresses:
        """Return the addresses at a flat `index` of the `depth` loops that `loop_arguments` describes under `name`.

        Those in `moving` get new variables, and the others keep the value that they have in `start`.
        """
        digits = [f"{name}{level}" for level in range(depth)]
        self.line(f"uint {digits[0]} = {index};")
        for inner, outer in pairwise(digits):
            length = self.argument(f"{inner}_length")
            self.line(f"uint {outer} = {inner} / {length};")
            self.line(f"{inner} -= {outer} * {length};")
        addresses = dict(start)
        for address in moving:
            steps = (f"{digit} * {self.argument(f'{digit}_stride{address}')}" for digit in digits)
            addresses[address] = f"{name}_at{address}"
            self.line(f"uint {addresses[address]} = {' + '.join([start[address], *steps])};")
        return addresses

    def finish(self) -> Source:
        main = "\n".join(["void main() {", *self._lines, "}"])
        code = "\n\n".join([*self._array_declarations(), *self._declarations, main])
        names = tuple(self._arguments)
        pushed, spilled = names[:PUSHED_WORDS], names[PUSHED_WORDS:]
        text = "\n\n".join([self._header(pushed, spilled), *functions_for(code), code])
        return Source(text + "\n", pushed, spilled)

    def _array_declarations(self) -> list[str]:
        declarations, binding = [], FIRST_ARRAY_BINDING
        for number, array in enumerate(self.variant.bindings):
            dtype = self.held_as(self.kernel.buffers[array.accesses[0].buffer])
            page_bits = self.argument("page_bits") if array.pages > 1 else ""
            declarations += declare_array(
                number, array, dtype, binding, page_bits, self.profile.storage16, aliased=self.variant.general
            )
            binding += array.pages
        return declarations

    def _header(self, pushed: tuple[str, ...], spilled: tuple[str, ...]) -> str:
        lines = ["#version 450", *(f"#extension {name} : require" for name in dict.fromkeys(self.extensions))]
        if self.profile.keeps_special_values:
            lines.append(_FLOAT_CONTROLS)
        parameter_names = [*scalars_of(self.kernel).names, *spilled]
        lines += [
            f"layout(local_size_x = {GROUP_SIZE}) in;",
            "layout(push_constant) uniform Arguments {",
            *(f"    uint {name};" for name in pushed),
            "};",
            "layout(std430, binding = 0) readonly buffer Parameters { uint parameters[]; };",
            "layout(std430, binding = 1) writeonly buffer Fault { uint fault; };",
            *(f"#define {name} parameters[table + {word}u]" for word, name in enumerate(parameter_names)),
        ]
        return "\n".join(lines)
