"""This module writes the matmul form as a tiled matrix product, with the sums in registers.

A workgroup takes one tile of the result. For each block of the depth it evaluates both operands into panels in shared
memory, and each invocation multiplies its part of them. The sums then go through the epilogue.
"""

import itertools
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.spelling import glsl_type, vector_type
from exprc.codegen_spirv.glsl.writer import LOCAL, ShaderWriter
from exprc.codegen_spirv.matmul import panels
from exprc.codegen_spirv.matmul.panels import ACROSS, BLOCK, DOWN
from exprc.codegen_spirv.matmul.tiling import finish_cell, locate_tile, panel_operands
from exprc.codegen_spirv.variant import LANES, Traversal

RUN = 256  # This many terms are summed apart before they join the total, so that error grows as it does on the CPU.


@dataclass(frozen=True)
class GemmTraversal(Traversal):
    batch_depth: int  # This is the number of batch loops.
    side: int  # An invocation holds side × side sums.
    swapped: bool  # The shader computes the transposed product, because the result is stored that way.
    row_loops: int = 1  # The rows are so many loops, as a convolution's batch and positions are.
    column_loops: int = 1

    def write(self, writer: ShaderWriter) -> None:
        kernel, side = writer.kernel, self.side
        vector = vector_type(glsl_type(kernel.body[kernel.product].dtype), LANES)
        sum_vectors = list(itertools.product(range(side), range(side // LANES)))
        writer.nest_depths = {"row": self.row_loops, "column": self.column_loops}
        matrix = locate_tile(writer, self.batch_depth, DOWN * side, ACROSS * side)
        writer.line(f"uint own_row = {LOCAL} / {ACROSS}u, own_column = {LOCAL} % {ACROSS}u;")
        # Only the totals are indexed at run time. So a run's sums stay in registers, and the epilogue is written once.
        zeros = ", ".join([f"{vector}(0)"] * len(sum_vectors))
        writer.line(f"{vector} totals[] = {vector}[]({zeros});")
        with writer.block(f"for (uint run = 0u; run < {writer.argument('depth_count')}; run += {RUN}u)"):
            panels.declare_sums(writer, vector, side)
            with writer.block(f"for (uint start = run; start < min(run + {RUN}u, depth_count); start += {BLOCK}u)"):
                for panel, operand in panel_operands(kernel, self.swapped).items():
                    panels.fill(writer, panel, side, matrix, operand)
                panels.multiply(writer, vector, side)
            for number, (row, column_vector) in enumerate(sum_vectors):
                writer.line(f"totals[{number}] += sum{row}_{column_vector};")
        with writer.block(f"for (uint cell = 0u; cell < {side * side}u; cell++)"):
            writer.line(f"uint row = first_row + own_row + cell / {side}u * {DOWN}u;")
            writer.line(f"uint column = first_column + own_column + cell % {side}u * {ACROSS}u;")
            finish_cell(writer, matrix, f"totals[cell / {LANES}u][cell % {LANES}u]")
