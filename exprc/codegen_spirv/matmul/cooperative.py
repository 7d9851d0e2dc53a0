"""This module writes the matmul form on cooperative matrices, for float16 operands. The sums stay float32.

A workgroup evaluates a block of both operands into shared memory. Its tile is cut into *fragments* of the size that the
device's matrix units multiply, and its subgroups share those among them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.writer import LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE, MatrixShape
from exprc.codegen_spirv.matmul.tiling import each_element, finish_cell, locate_tile, panel_operands
from exprc.codegen_spirv.variant import Traversal
from exprc.ir.graph.dtypes import FLOAT16, FLOAT32
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div

TILE = 64  # A tile has this many rows and columns.
BLOCK = 32  # A block has this depth.
PITCH = BLOCK + 8  # With this padding, the lines of a panel fall in different banks and still start on 16 bytes.
SHARED_BYTES = 4 * TILE * TILE + 2 * 2 * TILE * PITCH  # At most, a tile of float32 sums and two float16 panels.
_UNROLL = "[[unroll]]"  # NVIDIA's driver would leave these loops rolled, and on an H100 take three times as long.


def is_usable(shape: MatrixShape) -> bool:
    """Return whether this module can use a shape of cooperative matrices that a device offers."""
    divides = TILE % shape.rows == TILE % shape.columns == BLOCK % shape.depth == GROUP_SIZE % shape.subgroup_size == 0
    keeps_accesses_aligned = shape.depth % 8 == 0 and shape.columns % 4 == 0
    return divides and keeps_accesses_aligned


def has_float16_operands(kernel: Kernel) -> bool:
    """Return whether each operand is made of float16 arrays and no other floats, so that rounding it loses little."""
    product = kernel.product

    def is_float16(operand: int) -> bool:
        loads = [kernel.body[number] for number in kernel.reached([operand]) if kernel.body[number].op == "load"]
        return {kernel.buffers[load.detail[0]] for load in loads if load.dtype.kind == "f"} == {FLOAT16}

    return kernel.body[product].dtype is FLOAT32 and all(map(is_float16, kernel.body[product].operands))


@dataclass(frozen=True)
class CooperativeTraversal(Traversal):
    batch_depth: int  # This is the number of batch loops.
    swapped: bool  # The shader computes the transposed product, because the result is stored that way.
    shape: MatrixShape

    @property
    def cooperative_shape(self) -> MatrixShape:
        return self.shape

    def write(self, writer: ShaderWriter) -> None:
        rows, columns, depth, _ = self.shape
        writer.extensions += [
            "GL_EXT_control_flow_attributes",
            "GL_KHR_memory_scope_semantics",
            "GL_KHR_shader_subgroup_basic",
            "GL_KHR_cooperative_matrix",
        ]
        writer.declare(f"shared float16_t row_panel[{TILE * PITCH}], column_panel[{TILE * PITCH}];")
        writer.declare(f"shared float sums[{rows * TILE}];")
        accumulator = f"coopmat<float, gl_ScopeSubgroup, {rows}, {columns}, gl_MatrixUseAccumulator>"
        by_rows, by_columns = "gl_CooperativeMatrixLayoutRowMajor", "gl_CooperativeMatrixLayoutColumnMajor"
        matrix = locate_tile(writer, self.batch_depth, TILE, TILE)
        writer.line(f"{accumulator} totals[{self._share}];")
        with writer.block(self._share_loop):
            writer.line(f"totals[own] = {accumulator}(0.0);")
        with writer.block(f"for (uint start = 0u; start < {writer.argument('depth_count')}; start += {BLOCK}u)"):
            for name, operand in panel_operands(writer.kernel, self.swapped).items():
                with each_element(writer, name, TILE, BLOCK, matrix, operand, hint=_UNROLL):
                    writer.line(f"{name}_panel[line * {PITCH}u + k] = float16_t({_rounded(writer.kernel, operand)});")
            writer.line("barrier();")
            with writer.block(f"for (uint k = 0u; k < {BLOCK}u; k += {depth}u)"), self._each_fragment(writer):
                writer.line(f"coopmat<float16_t, gl_ScopeSubgroup, {rows}, {depth}, gl_MatrixUseA> left;")
                writer.line(f"coopmat<float16_t, gl_ScopeSubgroup, {depth}, {columns}, gl_MatrixUseB> right;")
                writer.line(f"coopMatLoad(left, row_panel, top * {PITCH}u + k, {PITCH}u, {by_rows});")
                writer.line(f"coopMatLoad(right, column_panel, side * {PITCH}u + k, {PITCH}u, {by_columns});")
                writer.line("totals[own] = coopMatMulAdd(left, right, totals[own]);")
            writer.line("barrier();")
        # The sums leave in bands. A whole tile of them takes so much shared memory that few workgroups run at once.
        with writer.block(f"for (uint band = 0u; band < {TILE}u; band += {rows}u)"):
            with self._each_fragment(writer):
                writer.line(f"if (top == band) coopMatStore(totals[own], sums, side, {TILE}u, {by_rows});")
            writer.line("barrier();")
            with writer.block(f"for (uint cell = {LOCAL}; cell < {rows * TILE}u; cell += {GROUP_SIZE}u)"):
                writer.line(f"uint row = first_row + band + cell / {TILE}u, column = first_column + cell % {TILE}u;")
                finish_cell(writer, matrix, "sums[cell]")
            writer.line("barrier();")

    @property
    def _fragments(self) -> int:
        return TILE // self.shape.rows * (TILE // self.shape.columns)

    @property
    def _share(self) -> int:
        """The most fragments that one subgroup gets."""
        return ceil_div(self._fragments, GROUP_SIZE // self.shape.subgroup_size)

    @property
    def _share_loop(self) -> str:
        return f"{_UNROLL} for (uint own = 0u; own < {self._share}u; own++)"

    @contextmanager
    def _each_fragment(self, writer: ShaderWriter) -> Iterator[None]:
        """Loop over a subgroup's fragments. The body sees the fragment number `own`, at row `top` and column `side`."""
        across = TILE // self.shape.columns
        with writer.block(self._share_loop):
            writer.line("uint part = own * gl_NumSubgroups + gl_SubgroupID;")
            with writer.block(f"if (part < {self._fragments}u)"):
                writer.line(f"uint top = part / {across}u * {self.shape.rows}u;")
                writer.line(f"uint side = part % {across}u * {self.shape.columns}u;")
                yield


def _rounded(kernel: Kernel, operand: Part) -> str:
    """Return the expression for `element`, rounded to the nearest float16 unless it is already one, as stored.

    A device's own conversion may truncate, which would bias a sum.
    """
    instructions = [kernel.body[number] for number in kernel.reached([operand.value])]
    is_computed = any(instruction.op in OPS and instruction.dtype.kind == "f" for instruction in instructions)
    return "from_float16(to_float16(element))" if is_computed else "element"
