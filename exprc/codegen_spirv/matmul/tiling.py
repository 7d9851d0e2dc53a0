"""This module has what all tiled products share, attention's included: the tiles, the operands and the epilogue.

A *tile* is the rectangle of one result matrix that a workgroup computes, and a *cell* is one element of it. A *line* of
an operand is one row of the left one or one column of the right one. A *block* is a short stretch of the depth.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.schedule import loop_arguments
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Loop, points
from exprc.ir.kernel.matmul import Part, parts_of
from exprc.support.sizes import ceil_div


def tile_arguments(
    batch: Sequence[Loop], rows: Sequence[Loop], columns: Sequence[Loop], height: int, width: int
) -> dict[str, int]:
    """Return the arguments with which a shader finds its tile and the cells in it. Inner loops come first."""
    down, across = ceil_div(points(rows), height), ceil_div(points(columns), width)
    counts = {"tile_count": points(batch) * down * across, "tiles_down": down, "tiles_across": across}
    return counts | loop_arguments("batch", batch) | loop_arguments("row", rows) | loop_arguments("column", columns)


def locate_tile(writer: ShaderWriter, batch_depth: int, height: int, width: int) -> Addresses:
    """Declare `first_row` and `first_column`, and return the addresses at which the tile's matrix starts."""
    argument = writer.argument
    writer.line(f"uint tile = {GROUP};")
    writer.line(f"if (tile >= {argument('tile_count')}) return;")
    writer.line(f"uint strip = tile / {argument('tiles_across')}, matrix = strip / {argument('tiles_down')};")
    writer.line(f"uint first_row = (strip - matrix * tiles_down) * {height}u;")
    writer.line(f"uint first_column = (tile - strip * tiles_across) * {width}u;")
    return writer.locate("batch", batch_depth, "matrix", writer.offsets(), writer.kernel.addresses)


def locate_in_matrix(writer: ShaderWriter, matrix: Addresses, moving: list[int], indices: dict[str, str]) -> Addresses:
    """Return the addresses after moving along some nests. `indices` has a GLSL expression under each nest's name."""
    addresses = matrix
    for name, index in indices.items():
        addresses = writer.locate(name, writer.nest_depths.get(name, 1), index, addresses, moving)
    return addresses


def panel_operands(kernel: Kernel, swapped: bool) -> dict[str, Part]:
    """Return the operand of a matmul kernel that varies with the tile's "row", and the one for its "column"."""
    (left_value, right_value), parts = kernel.body[kernel.product].operands, parts_of(kernel)
    left, right = Part(left_value, parts.left), Part(right_value, parts.right)
    return {"row": right, "column": left} if swapped else {"row": left, "column": right}


@contextmanager
def each_element(
    writer: ShaderWriter,
    name: str,
    lines: int,
    block: int,
    matrix: Addresses,
    operand: Part,
    depth: str = "depth",
    hint: str = "",
) -> Iterator[None]:
    """Loop over an invocation's share of the `lines` × `block` elements of an operand, from the depth `start` on.

    `name` and `depth` are the names of the operand's two loops. The body sees `element`, which is 0 past an edge of the
    matrix, and its place as `line` and `k`. An argument says which of those two neighbouring invocations follow.
    `hint` is an attribute for the loop.
    """
    along_depth, dtype = writer.argument(f"{name}s_run_along_{depth}"), writer.kernel.body[operand.value].dtype
    with writer.block(f"{hint} for (uint turn = 0u; turn < {lines * block // GROUP_SIZE}u; turn++)"):
        writer.line(f"uint item = turn * {GROUP_SIZE}u + {LOCAL};")
        writer.line(f"uint k = {along_depth} != 0u ? item % {block}u : item / {lines}u;")
        writer.line(f"uint line = {along_depth} != 0u ? item / {block}u : item % {lines}u;")
        writer.line(f"{glsl_type(dtype)} element = {literal(0, writer.held_as(dtype))};")
        line_count = writer.argument(f"{name}_count")
        with writer.block(f"if (first_{name} + line < {line_count} && start + k < {depth}_count)"):
            indices = {depth: "start + k", name: f"first_{name} + line"}
            addresses = locate_in_matrix(writer, matrix, operand.addresses, indices)
            writer.line(f"element = {Scope(writer, addresses).get(operand.value)};")
        yield


def finish_cell(writer: ShaderWriter, matrix: Addresses, total: str) -> None:
    """Run the epilogue of a matmul kernel on `total`, the sum at `row` and `column`, if that is inside the matrix."""
    kernel = writer.kernel
    product = kernel.product
    with writer.block(f"if (row < {writer.argument('row_count')} && column < {writer.argument('column_count')})"):
        writer.line(f"{glsl_type(kernel.body[product].dtype)} v{product} = {total};")
        cell = locate_in_matrix(writer, matrix, parts_of(kernel).epilogue, {"row": "row", "column": "column"})
        Scope(writer, cell, [product]).store(kernel.stores)
