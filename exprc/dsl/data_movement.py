"""The engine's primitives that move data, on expressions. They fuse into whatever reads them."""

from typing import Any

from numpy.typing import DTypeLike

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.dsl.matrix_views import stored
from exprc.ir.builders import data_movement
from exprc.ir.builders.grid import resolve_grid


def slice_rows(src: Any, start: int, count: int, *, dtype: DTypeLike | None = None) -> Expr:
    """`count` rows from `start`. Unlike a slice, it refuses rows that `src` lacks, and a write to it stays in it."""
    return stored(data_movement.slice_rows(node_of(src), start, count), dtype)


def clone(src: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """The present value of `src`. Under `jit`, a write to one of the two does not reach the other."""
    return stored(resolve_grid(node_of(src)), dtype)


def gather_rows(table: Any, indices: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """A row for each index, flattened. An index may be a whole-valued float; one out of range gives zeros."""
    return stored(data_movement.gather_rows(node_of(table), node_of(indices)), dtype)


def rearrange_3d(x: Any, M: int, B: int, N: int, inverse: bool = False, *, dtype: DTypeLike | None = None) -> Expr:
    """(M, B·N) to (B·M, N), with `out[b*M + m, n] = x[m, b*N + n]`, or the reverse."""
    return stored(data_movement.rearrange_3d(node_of(x), M, B, N, inverse), dtype)


def im2col(
    x: Any, C: int, H: int, W: int, k: int, stride: int, pad: int, OH: int, OW: int, *, dtype: DTypeLike | None = None
) -> Expr:
    """(C·H·W, B) to (C·k², OH·OW·B): each window as a column. As a matrix product's operand it is never stored."""
    return stored(
        data_movement.im2col(node_of(x), data_movement.convolution("im2col", C, H, W, k, stride, pad, OH, OW)), dtype
    )


def col2im(
    col: Any, C: int, H: int, W: int, k: int, stride: int, pad: int, OH: int, OW: int, *, dtype: DTypeLike | None = None
) -> Expr:
    """The adjoint of `im2col`: windows that overlap add up."""
    return stored(
        data_movement.col2im(node_of(col), data_movement.convolution("col2im", C, H, W, k, stride, pad, OH, OW)), dtype
    )


def outer_col(p: Any, r: Any, dk: int, scale: Any = None, *, dtype: DTypeLike | None = None) -> Expr:
    """`out[g*dk² + i*dk + j, t] = p[g*dk + i, t] * r[g*dk + j, t]`, times `scale[g*dk, t]` if that is given."""
    return stored(data_movement.outer_col(node_of(p), node_of(r), dk, None if scale is None else node_of(scale)), dtype)
