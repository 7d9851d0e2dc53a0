"""This module has the engine's primitives that move data, as expressions that fuse into whatever reads them."""

from typing import Any

from numpy.typing import DTypeLike

from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.dsl.matrix_views import stored
from exprc.ir.builders import data_movement
from exprc.ir.builders.grid import resolve_grid


def slice_rows(src: Any, start: int, count: int, *, dtype: DTypeLike | None = None) -> Expr:
    """Return `count` rows from `start`.

    Unlike a slice, it refuses rows that `src` lacks, and a write to the result does not reach `src`.
    """
    return stored(data_movement.slice_rows(node_of(src), start, count), dtype)


def clone(src: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the present value of `src`. Under `jit`, a write to one of the two does not reach the other."""
    return stored(resolve_grid(node_of(src)), dtype)


def gather_rows(table: Any, indices: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """Return a row of `table` for each of the flattened `indices`.

    An index may be a whole-valued float, and one that is out of range gives zeros.
    """
    return stored(data_movement.gather_rows(node_of(table), node_of(indices)), dtype)


def rearrange_3d(x: Any, M: int, B: int, N: int, inverse: bool = False, *, dtype: DTypeLike | None = None) -> Expr:
    """Rearrange (M, B·N) to (B·M, N), with `out[b*M + m, n] = x[m, b*N + n]`. With `inverse`, undo that."""
    return stored(data_movement.rearrange_3d(node_of(x), M, B, N, inverse), dtype)


def im2col(
    x: Any, C: int, H: int, W: int, k: int, stride: int, pad: int, OH: int, OW: int, *, dtype: DTypeLike | None = None
) -> Expr:
    """Turn images of shape (C·H·W, B) into (C·k², OH·OW·B), with each window as a column.

    As an operand of a matrix product, the result is never stored.
    """
    images = node_of(x)
    convolution = data_movement.convolution("im2col", C, H, W, k, stride, pad, OH, OW)
    return stored(data_movement.im2col(images, convolution), dtype)


def col2im(
    col: Any, C: int, H: int, W: int, k: int, stride: int, pad: int, OH: int, OW: int, *, dtype: DTypeLike | None = None
) -> Expr:
    """Turn columns back into images, and add up the windows that overlap. This is the adjoint of `im2col`."""
    columns = node_of(col)
    convolution = data_movement.convolution("col2im", C, H, W, k, stride, pad, OH, OW)
    return stored(data_movement.col2im(columns, convolution), dtype)


def outer_col(p: Any, r: Any, dk: int, scale: Any = None, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the outer products of the columns of `p` and `r`, for each group `g` of `dk` rows.

    `out[g*dk² + i*dk + j, t] = p[g*dk + i, t] * r[g*dk + j, t]`, times `scale[g*dk, t]` if that is given.
    """
    return stored(data_movement.outer_col(node_of(p), node_of(r), dk, None if scale is None else node_of(scale)), dtype)
