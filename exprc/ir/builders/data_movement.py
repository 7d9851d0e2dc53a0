"""The engine's primitives that move data, written as views, gathers and scatters of 2-D operands.

`dsl/data_movement.py` gives their formulas. The arguments have the names that users know them by.
"""

from typing import Any, NamedTuple

from exprc.errors import ShapeError
from exprc.ir.builders import indexing, reductions
from exprc.ir.builders.arguments import at_least
from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, check_same_kind, promote_to, scalar
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.matrix_views import ROWS_IN_RANGE, matrix, require, rows_in_range
from exprc.ir.builders.views import expand_dims, on_axis, rearrange, reshape, slice_axis
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make


def slice_rows(src: Node, start: Any, count: Any) -> Node:
    src = matrix("slice_rows", "src", src)
    start, count = at_least(0, start, "start"), at_least(0, count, "count")
    require(start + count <= src.shape[0], "slice_rows", "src", src, f"at least {start + count} rows")
    return slice_axis(src, 0, start, count)


def transpose(a: Node) -> Node:
    return rearrange(matrix("transpose", "a", a), (1, 0))


def insert_rows(dst: Node, start: Any, src: Node) -> Node:
    """Return what `dst` holds after `src` is written over its rows from `start` on."""
    dst = matrix("insert_rows", "dst", dst)
    start = at_least(0, start, "start")
    src = matrix("insert_rows", "src", src)
    end = start + src.shape[0]
    require(src.shape[1] == dst.shape[1], "insert_rows", "src", src, f"{dst.shape[1]} columns")
    require(end <= dst.shape[0], "insert_rows", "dst", dst, f"at least {end} rows")
    check_same_kind(src, dst.dtype)
    return indexing.write(dst, indexing.parse(dst.shape, [slice(start, end)]), src)


def gather_rows(table: Node, labels: Node) -> Node:
    """Return the row of the table for each label, and zeros for a label that is out of range."""
    table = matrix("gather_rows", "table", table)
    valid, rows = rows_in_range("gather_rows", "indices", reshape(labels, -1), table.shape[0])
    if not table.shape[0]:
        return full((rows.shape[0], table.shape[1]), scalar(0), table.dtype)
    return apply("where", expand_dims(valid, 1), make(ROWS_IN_RANGE, table, rows), False)


def scatter_add_rows(dst: Node, labels: Node, grad: Node) -> Node:
    """Return what `dst` holds after each row of `grad` is added to the row that its label names, if there is one."""
    dst, grad = matrix("scatter_add_rows", "dst", dst), resolve_grid(grad)
    valid, rows = rows_in_range("scatter_add_rows", "indices", reshape(labels, -1), dst.shape[0])
    needed = (rows.shape[0], dst.shape[1])
    require(grad.shape == needed, "scatter_add_rows", "grad", grad, f"{needed}: a row for each index")
    check_same_kind(grad, dst.dtype)
    if not dst.shape[0]:
        return dst
    # A skipped row adds -0.0 to row 0, which changes no number, and not even the sign of a zero.
    nothing = promote_to(scalar(-0.0 if grad.dtype.kind == "f" else 0), grad.dtype)
    addends = apply("where", expand_dims(valid, 1), grad, nothing)
    return indexing.write(dst, indexing.parse(dst.shape, [rows]).known_in_range(), addends, accumulate=True)


def rearrange_3d(x: Node, M: Any, B: Any, N: Any, inverse: bool) -> Node:
    x = resolve_grid(x)
    M, B, N = at_least(0, M, "M"), at_least(0, B, "B"), at_least(0, N, "N")
    wide, tall = (M, B * N), (B * M, N)
    source, split, target = (tall, (B, M, N), wide) if inverse else (wide, (M, B, N), tall)
    require(x.shape == source, "rearrange_3d", "x", x, str(source))
    return reshape(rearrange(reshape(x, split), (1, 0, 2)), target)


def outer_col(p: Node, r: Node, dk: Any, scale: Node | None) -> Node:
    p, dk = matrix("outer_col", "p", p), at_least(1, dk, "dk")
    rows, steps = p.shape
    require(rows % dk == 0, "outer_col", "p", p, f"a multiple of dk = {dk} rows")

    def by_head(name: str, operand: Node) -> Node:
        require(operand.shape == p.shape, "outer_col", name, operand, f"the shape of p, {p.shape}")
        return reshape(operand, (rows // dk, dk, steps))

    product = apply("multiply", expand_dims(by_head("p", p), 2), expand_dims(by_head("r", r), 1))
    if scale is not None:
        product = apply("multiply", product, expand_dims(slice_axis(by_head("scale", scale), 1, 0, 1), 1))
    return reshape(product, (rows * dk, steps))


class Convolution(NamedTuple):
    """A Convolution slides k×k windows over C channels of H×W pixels, and so gives OH×OW outputs."""

    C: int
    H: int
    W: int
    k: int
    stride: int
    pad: int
    OH: int
    OW: int


def convolution(primitive: str, *numbers: Any) -> Convolution:
    """Check the numbers that the user gave for the fields of a `Convolution`, singly and against each other."""
    fields = zip(Convolution._fields, numbers, strict=True)
    geometry = Convolution(*[at_least(0 if name == "pad" else 1, number, name) for name, number in fields])
    _, H, W, k, stride, pad, OH, OW = geometry
    fitting = tuple([max((length + 2 * pad - k) // stride + 1, 0) for length in (H, W)])
    if fitting != (OH, OW):
        raise ShapeError(
            "bad-operand",
            f"{primitive}: (OH, OW) is {(OH, OW)}, and a {H}×{W} image with k = {k}, stride = {stride} and "
            f"pad = {pad} gives {fitting}.",
        )
    return geometry


def im2col(x: Node, geometry: Convolution) -> Node:
    """Gather the pixels of each window, with zeros for those in the padding."""
    C, H, W, k, stride, pad, OH, OW = geometry
    x = matrix("im2col", "x", x)
    require(x.shape[0] == C * H * W, "im2col", "x", x, f"C·H·W = {C * H * W} rows")
    batch = x.shape[1]
    pixels, valid = [], []
    for axis, (length, outputs) in enumerate(((H, OH), (W, OW))):
        window_start = apply("multiply", _window_indices(axis + 2, outputs), stride)
        pixel = apply("add", window_start, apply("subtract", _window_indices(axis, k), pad))
        is_valid = _is_inside(pixel, length)
        valid.append(is_valid)
        pixels.append(apply("where", is_valid, pixel, 0))
    windows = _gather_or_zero(reshape(x, (C, H, W, batch)), pixels, valid)
    return reshape(windows, (C * k * k, OH * OW * batch))


def col2im(col: Node, geometry: Convolution) -> Node:
    """Give each pixel the sum of the windows that cover it. Each gathers its own terms, so nothing is scattered."""
    C, H, W, k, stride, pad, OH, OW = geometry
    col = matrix("col2im", "col", col)
    fits = col.shape[0] == C * k * k and col.shape[1] % (OH * OW) == 0
    require(fits, "col2im", "col", col, f"C·k² = {C * k * k} rows and a multiple of OH·OW = {OH * OW} columns")
    batch = col.shape[1] // (OH * OW)
    index_arrays, valid = [_window_indices(0, k), _window_indices(1, k)], []
    for axis, (length, outputs) in enumerate(((H, OH), (W, OW))):
        padded_pixel = apply("add", _window_indices(axis + 2, length), pad)
        window_start = apply("subtract", padded_pixel, _window_indices(axis, k))
        window = apply("quotient", window_start, stride)
        is_on_stride = apply("equal", apply("multiply", window, stride), window_start)
        is_valid = apply("logical_and", is_on_stride, _is_inside(window, outputs))
        valid.append(is_valid)
        index_arrays.append(apply("where", is_valid, window, 0))
    terms = _gather_or_zero(reshape(col, (C, k, k, OH, OW, batch)), index_arrays, valid)
    return reshape(reductions.accumulate("add", terms, (1, 2), keepdims=False), (C * H * W, batch))


def _window_indices(axis: int, length: int) -> Node:
    """Return the indices along one axis of (row in the window, column in the window, row, column)."""
    return on_axis(indices(length), axis, 4)


def _is_inside(index: Node, length: int) -> Node:
    return apply("logical_and", apply("greater_equal", index, 0), apply("less", index, length))


def _gather_or_zero(source: Node, index_arrays: list[Node], valid: list[Node]) -> Node:
    """Index the source's axes after its first, to give an array of shape (C, k, k, rows, columns, B).

    An element is 0 unless both its row and its column are `valid`.
    """
    is_valid = expand_dims(apply("logical_and", *valid), 4)
    return apply("where", is_valid, make(ir.Gather(1, in_range=True), source, *index_arrays), False)
