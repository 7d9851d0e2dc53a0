"""What the tiled forms share: finding a workgroup's tile, evaluating operands, and the epilogue."""

from collections.abc import Iterator
from contextlib import contextmanager

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.matmul import Part, parts_of


def operands_in_order(kernel: Kernel, swapped: bool) -> list[Part]:
    """That of the rows, and that of the columns."""
    product = kernel.product
    return list(map(Part, kernel.body[product].operands, parts_of(kernel)))[:: -1 if swapped else 1]


def locate_tile(writer: ShaderWriter, batch_depth: int, height: int, width: int) -> Addresses:
    """Declares `first_row` and `first_column`, and gives the addresses of the tile's matrix."""
    argument = writer.argument
    writer.line(f"uint tile = {GROUP};")
    writer.line(f"if (tile >= {argument('tile_count')}) return;")
    writer.line(f"uint strip = tile / {argument('tiles_across')}, matrix = strip / {argument('tiles_down')};")
    writer.line(f"uint first_row = (strip - matrix * tiles_down) * {height}u;")
    writer.line(f"uint first_column = (tile - strip * tiles_across) * {width}u;")
    return writer.locate("batch", batch_depth, "matrix", writer.offsets(), writer.kernel.addresses)


@contextmanager
def each_element(
    writer: ShaderWriter, name: str, lines: int, block: int, matrix: Addresses, operand: Part, depth: str = "depth"
) -> Iterator[None]:
    """An invocation's share of the block at depth `start`: `element`, at `line` and `k`, and 0 past an edge."""
    along_depth, dtype = writer.argument(f"{name}s_run_along_{depth}"), writer.kernel.body[operand.value].dtype
    with writer.block(f"for (uint turn = 0u; turn < {lines * block // GROUP_SIZE}u; turn++)"):
        writer.line(f"uint item = turn * {GROUP_SIZE}u + {LOCAL};")
        writer.line(f"uint k = {along_depth} != 0u ? item % {block}u : item / {lines}u;")
        writer.line(f"uint line = {along_depth} != 0u ? item / {block}u : item % {lines}u;")
        writer.line(f"{glsl_type(dtype)} element = {literal(0, writer.held_as(dtype))};")
        with writer.block(
            f"if (first_{name} + line < {writer.argument(f'{name}_count')} && start + k < {depth}_count)"
        ):
            at = moved(writer, matrix, operand.addresses, **{depth: "start + k", name: f"first_{name} + line"})
            writer.line(f"element = {Scope(writer, at).get(operand.value)};")
        yield


def finish_cell(writer: ShaderWriter, matrix: Addresses, total: str) -> None:
    """Passes the sum at `row` and `column` through the epilogue."""
    kernel = writer.kernel
    product = kernel.product
    with writer.block(f"if (row < {writer.argument('row_count')} && column < {writer.argument('column_count')})"):
        writer.line(f"{glsl_type(kernel.body[product].dtype)} v{product} = {total};")
        cell = moved(writer, matrix, parts_of(kernel).epilogue, row="row", column="column")
        Scope(writer, cell, [product]).store(kernel.stores)


def moved(writer: ShaderWriter, start: Addresses, addresses: list[int], **indices: str) -> Addresses:
    for name, index in indices.items():
        start = writer.locate(name, 1, index, start, addresses)
    return start
