"""The engine's primitives that move data, as views, gathers and scatters of 2-D operands."""

from typing import Any, NamedTuple

from exprc.errors import ShapeError
from exprc.ir.builders import indexing, reductions
from exprc.ir.builders.arguments import at_least
from exprc.ir.builders.creation import full, indices
from exprc.ir.builders.elementwise import apply, check_same_kind, promote_to, scalar
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.matrix_views import ROWS_IN_RANGE, matrix, require, rows_in_range
from exprc.ir.builders.views import expand_dims, on_axis, rearrange, reshape, take_run
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make


def slice_rows(src: Node, start: Any, count: Any) -> Node:
    src, start, count = matrix("slice_rows", "src", src), at_least(0, start, "start"), at_least(0, count, "count")
    require(start + count <= src.shape[0], "slice_rows", "src", src, f"at least {start + count} rows")
    return take_run(src, 0, start, count)


def transpose(a: Node) -> Node:
    return rearrange(matrix("transpose", "a", a), (1, 0))


def insert_rows(dst: Node, start: Any, src: Node) -> Node:
    """`dst` afterwards."""
    dst, start, src = matrix("insert_rows", "dst", dst), at_least(0, start, "start"), matrix("insert_rows", "src", src)
    end = start + src.shape[0]
    require(src.shape[1] == dst.shape[1], "insert_rows", "src", src, f"{dst.shape[1]} columns")
    require(end <= dst.shape[0], "insert_rows", "dst", dst, f"at least {end} rows")
    check_same_kind(src, dst.dtype)
    return indexing.write(dst, indexing.parse(dst.shape, [slice(start, end)]), src)


def gather_rows(table: Node, labels: Node) -> Node:
    table = matrix("gather_rows", "table", table)
    valid, rows = rows_in_range("gather_rows", "indices", reshape(labels, -1), table.shape[0])
    if not table.shape[0]:
        return full((rows.shape[0], table.shape[1]), scalar(0), table.dtype)
    return apply("where", expand_dims(valid, 1), make(ROWS_IN_RANGE, table, rows), False)


def scatter_add_rows(dst: Node, labels: Node, grad: Node) -> Node:
    """`dst` afterwards."""
    dst, grad = matrix("scatter_add_rows", "dst", dst), resolve_grid(grad)
    valid, rows = rows_in_range("scatter_add_rows", "indices", reshape(labels, -1), dst.shape[0])
    needed = (rows.shape[0], dst.shape[1])
    require(grad.shape == needed, "scatter_add_rows", "grad", grad, f"{needed}: a row for each index")
    check_same_kind(grad, dst.dtype)
    if not dst.shape[0]:
        return dst
    # A skipped row adds -0.0 to row 0, which changes no number, and not even the sign of a zero.
    nothing = promote_to(scalar(-0.0 if grad.dtype.kind == "f" else 0), grad.dtype)
    steps = apply("where", expand_dims(valid, 1), grad, nothing)
    return indexing.write(dst, indexing.parse(dst.shape, [rows]).known_in_range(), steps, accumulate=True)


def rearrange_3d(x: Node, M: Any, B: Any, N: Any, inverse: bool) -> Node:
    x, M, B, N = resolve_grid(x), at_least(0, M, "M"), at_least(0, B, "B"), at_least(0, N, "N")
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
        product = apply("multiply", product, expand_dims(take_run(by_head("scale", scale), 1, 0, 1), 1))
    return reshape(product, (rows * dk, steps))


class Convolution(NamedTuple):
    C: int
    H: int
    W: int
    k: int
    stride: int
    pad: int
    OH: int
    OW: int


def convolution(primitive: str, *numbers: Any) -> Convolution:
    geometry = Convolution(
        *(at_least(int(x != "pad"), y, x) for x, y in zip(Convolution._fields, numbers, strict=True))
    )
    _, H, W, k, stride, pad, OH, OW = geometry
    fitting = tuple([max((length + 2 * pad - k) // stride + 1, 0) for length in (H, W)])
    if fitting != (OH, OW):
        raise ShapeError(
            "bad-operand",
            f"{primitive}: (OH, OW) is {(OH, OW)}, and a {H}×{W} image with k = {k}, stride = {stride} and "
            f"pad = {pad} gives {fitting}.",
        )
    return geometry


def _along(axis: int, length: int) -> Node:
    """Indices along one axis of (kernel row, kernel column, image row, image column)."""
    return on_axis(indices(length), axis, 4)


def _inside(place: Node, length: int) -> Node:
    return apply("logical_and", apply("greater_equal", place, 0), apply("less", place, length))


def _picked(source: Node, places: list[Node], valid: list[Node]) -> Node:
    """(C, k, k, rows, columns, B), from `places` along the axes of `source` after its first; 0 unless `valid`."""
    everywhere = expand_dims(apply("logical_and", *valid), 4)
    return apply("where", everywhere, make(ir.Gather(1, in_range=True), source, *places), False)


def im2col(x: Node, geometry: Convolution) -> Node:
    (C, H, W, k, stride, pad, OH, OW), x = geometry, matrix("im2col", "x", x)
    require(x.shape[0] == C * H * W, "im2col", "x", x, f"C·H·W = {C * H * W} rows")
    places, valid = [], []
    for axis, (length, outputs) in enumerate(((H, OH), (W, OW))):
        place = apply(
            "add", apply("multiply", _along(axis + 2, outputs), stride), apply("subtract", _along(axis, k), pad)
        )
        valid.append(_inside(place, length))
        places.append(apply("where", valid[-1], place, 0))
    return reshape(_picked(reshape(x, (C, H, W, x.shape[1])), places, valid), (C * k * k, OH * OW * x.shape[1]))


def col2im(col: Node, geometry: Convolution) -> Node:
    """Each pixel sums the windows that cover it, so nothing is scattered."""
    (C, H, W, k, stride, pad, OH, OW), col = geometry, matrix("col2im", "col", col)
    fits = col.shape[0] == C * k * k and col.shape[1] % (OH * OW) == 0
    require(fits, "col2im", "col", col, f"C·k² = {C * k * k} rows and a multiple of OH·OW = {OH * OW} columns")
    batch, places, valid = col.shape[1] // (OH * OW), [_along(0, k), _along(1, k)], []
    for axis, (length, outputs) in enumerate(((H, OH), (W, OW))):
        start = apply("subtract", apply("add", _along(axis + 2, length), pad), _along(axis, k))
        window = apply("quotient", start, stride)
        valid.append(
            apply("logical_and", apply("equal", apply("multiply", window, stride), start), _inside(window, outputs))
        )
        places.append(apply("where", valid[-1], window, 0))
    windows = _picked(reshape(col, (C, k, k, OH, OW, batch)), places, valid)
    return reshape(reductions.accumulate("add", windows, (1, 2), False), (C * H * W, batch))
