"""The frame around a shader's code: its arguments, bindings and library functions.

Binding 0 holds a plan's parameters and binding 1 its fault. The pages of arrays follow. The integers of a launch are
push constants while there is room, and the rest follow its scalars among the parameters. Addresses are 32-bit words
that count elements from a window's first page and may wrap, which is how a stride is negative.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from exprc.codegen_spirv.glsl.bindings import FIRST_ARRAY_BINDING, declare_array
from exprc.codegen_spirv.glsl.library import functions_for
from exprc.codegen_spirv.glsl.spelling import FLOAT64_BITS
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE, PUSHED_WORDS, Profile
from exprc.codegen_spirv.scalars import scalars_of
from exprc.codegen_spirv.schedule import Variant
from exprc.ir.graph.dtypes import FLOAT64, DType
from exprc.ir.kernel.kernel import Kernel

Addresses: TypeAlias = Mapping[int, str]

GROUP = "gl_WorkGroupID.x + gl_NumWorkGroups.x * gl_WorkGroupID.y"
LOCAL = "gl_LocalInvocationID.x"
# SPV_KHR_float_controls: the capability and the execution mode SignedZeroInfNanPreserve, for 32 bits.
_FLOAT_CONTROLS = 'spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);'


class Source(NamedTuple):
    text: str
    pushed: tuple[str, ...]  # the arguments that are push constants
    spilled: tuple[str, ...]


class ShaderWriter:
    def __init__(self, kernel: Kernel, variant: Variant, profile: Profile) -> None:
        self.kernel = kernel
        self.variant = variant
        self.profile = profile
        self.binding_of = {x.address: n for n, binding in enumerate(variant.bindings) for x in binding.accesses}
        self.declarations: dict[str, None] = {}
        self.extensions = [
            *["GL_EXT_spirv_intrinsics"] * profile.keeps_special_values,
            *["GL_EXT_shader_16bit_storage"] * profile.storage16,
            *["GL_EXT_shader_explicit_arithmetic_types_float16"] * profile.float16,
        ]
        self._arguments = dict.fromkeys(["table", "zero"])
        self._lines: list[str] = []
        self._depth = 1

    def held_as(self, dtype: DType) -> DType:
        return FLOAT64_BITS if dtype is FLOAT64 and not self.profile.float64 else dtype

    def argument(self, name: str) -> str:
        self._arguments[name] = None
        return name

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
        return {address: self.argument(f"offset{address}") for address in self.kernel.addresses}

    def locate(self, name: str, depth: int, index: str, start: Addresses, moving: Iterable[int]) -> Addresses:
        """The addresses at a flat index of the loops that `loop_arguments` has described under `name`."""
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
        kernel, arrays, binding = self.kernel, [], FIRST_ARRAY_BINDING
        for number, array in enumerate(self.variant.bindings):
            dtype = self.held_as(kernel.buffers[array.accesses[0].buffer])
            page_bits = self.argument("page_bits") if array.pages > 1 else ""
            arrays += declare_array(
                number, array, dtype, binding, page_bits, self.profile.storage16, self.variant.general
            )
            binding += array.pages
        code = "\n\n".join([*arrays, *self.declarations, "\n".join(["void main() {", *self._lines, "}"])])
        names = tuple(self._arguments)
        pushed, spilled = names[:PUSHED_WORDS], names[PUSHED_WORDS:]
        header = [
            "#version 450",
            *(f"#extension {name} : require" for name in dict.fromkeys(self.extensions)),
            *[_FLOAT_CONTROLS] * self.profile.keeps_special_values,
            f"layout(local_size_x = {GROUP_SIZE}) in;",
            "layout(push_constant) uniform Arguments {",
            *(f"    uint {name};" for name in pushed),
            "};",
            "layout(std430, binding = 0) readonly buffer Parameters { uint parameters[]; };",
            "layout(std430, binding = 1) writeonly buffer Fault { uint fault; };",
            *(f"#define {x} parameters[table + {n}u]" for n, x in enumerate([*scalars_of(kernel).names, *spilled])),
        ]
        return Source("\n\n".join(["\n".join(header), *functions_for(code), code]) + "\n", pushed, spilled)
