"""This module has the 2-D views of layer code, each of which is defined by its value at one row and column.

In their docstrings, `r` and `c` are the result's row and column. An operand may be a tensor, an array or an expression.
"""

from typing import Any

from numpy.typing import DTypeLike

from exprc.array.expr import Expr
from exprc.array.operands import node_of, optional_dtype
from exprc.ir.builders import matrix_views
from exprc.ir.graph.nodes import Node


def stored(node: Node, dtype: DTypeLike | None) -> Expr:
    """Return the expression for a primitive's result, in `dtype` if one is given."""
    return Expr(matrix_views.stored_as(node, optional_dtype(dtype)))


def row() -> Expr:
    """Return the row `r`, counted within one block of the expression's batched `matmul` if it has one."""
    return Expr(matrix_views.row())


def col() -> Expr:
    """Return the column `c`."""
    return Expr(matrix_views.col())


def batch() -> Expr:
    """Return the block of the expression's batched `matmul` that row `r` lies in, or 0 if it has none."""
    return Expr(matrix_views.batch())


def row_broadcast(v: Any) -> Expr:
    """Return `v[r, 0]` at each row `r`. This fixes the number of rows, and leaves that of columns open."""
    return Expr(matrix_views.row_broadcast(node_of(v)))


def col_broadcast(v: Any) -> Expr:
    """Return `v[0, c]` at each column `c`. This fixes the number of columns, and leaves that of rows open."""
    return Expr(matrix_views.col_broadcast(node_of(v)))


def rotate_half(t: Any, n: int) -> Expr:
    """Return `-t[r + n/2, c]` where `r % n < n/2`, and `t[r - n/2, c]` elsewhere, as rotary positions need."""
    return Expr(matrix_views.rotate_half(node_of(t), n))


def row_mod(t: Any, m: int) -> Expr:
    """Return `t[r % m, c]` at row `r` and column `c`."""
    return Expr(matrix_views.row_access(node_of(t), 0, m, "row_mod"))


def row_access(t: Any, offset: int, m: int) -> Expr:
    """Return `t[offset + r % m, c]` at row `r` and column `c`."""
    return Expr(matrix_views.row_access(node_of(t), offset, m))


def row_gather(t: Any, labels: Any) -> Expr:
    """Return `t[labels[0, c], c]` at each column `c`, and 0 where the label is out of range."""
    return Expr(matrix_views.row_gather(node_of(t), node_of(labels)))


def batch_mod(t: Any, m: int) -> Expr:
    """Return `t[batch() % m]`, for a vector `t`."""
    return Expr(matrix_views.batch_mod(node_of(t), m))


def batch_col(t: Any, n: int) -> Expr:
    """Return `t[batch() * n + c]` at each column `c`, for a vector `t`."""
    return Expr(matrix_views.batch_col(node_of(t), n))


def row_reduce_sum(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the sum of each row. Its shape is (rows, 1), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("row_reduce_sum", "add", node_of(t), -1), dtype)


def row_reduce_max(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the maximum of each row. Its shape is (rows, 1), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("row_reduce_max", "maximum", node_of(t), -1), dtype)


def col_reduce_sum(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the sum of each column. Its shape is (1, cols), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("col_reduce_sum", "add", node_of(t), -2), dtype)


def col_reduce_max(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the maximum of each column. Its shape is (1, cols), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("col_reduce_max", "maximum", node_of(t), -2), dtype)


def grouped_reduce_sum(t: Any, R: int, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the sum of each run of `R` rows: that of `t[r*R + i, c]` over `i < R`."""
    return stored(matrix_views.grouped_reduce("grouped_reduce_sum", "add", node_of(t), R), dtype)


def grouped_reduce_max(t: Any, R: int, *, dtype: DTypeLike | None = None) -> Expr:
    """Return the maximum of each run of `R` rows: that of `t[r*R + i, c]` over `i < R`."""
    return stored(matrix_views.grouped_reduce("grouped_reduce_max", "maximum", node_of(t), R), dtype)


def matmul(
    a: Any, b: Any, trans_a: bool = False, trans_b: bool = False, batch: int = 1, *, dtype: DTypeLike | None = None
) -> Expr:
    """Split the stored rows of `a` and `b` into `batch` blocks, and return the blocks' products, stacked.

    `trans_a` and `trans_b` transpose each block first. For arrays of any rank, use `@`.
    """
    return stored(matrix_views.matmul("matmul", node_of(a), node_of(b), trans_a, trans_b, batch), dtype)


def batched_matmul(
    a: Any,
    b: Any,
    batch: int,
    trans_a: bool = False,
    trans_b: bool = False,
    alpha: Any = 1.0,
    *,
    dtype: DTypeLike | None = None,
) -> Expr:
    """Return what `matmul` does, times `alpha`."""
    return stored(matrix_views.batched_matmul(node_of(a), node_of(b), batch, trans_a, trans_b, node_of(alpha)), dtype)


def matmul_with_bias(
    a: Any, b: Any, bias: Any, trans_a: bool = False, trans_b: bool = False, *, dtype: DTypeLike | None = None
) -> Expr:
    """Return what `matmul` does, plus `bias`, whose shape is (M, 1)."""
    return stored(matrix_views.matmul_with_bias(node_of(a), node_of(b), node_of(bias), trans_a, trans_b), dtype)
