"""The 2-D views of layer code. `t` is a tensor, array or expression; `r` and `c` are the result's row and column."""

from typing import Any

from numpy.typing import DTypeLike

from exprc.array.expr import Expr
from exprc.array.operands import node_of, optional_dtype
from exprc.ir.builders import matrix_views
from exprc.ir.graph.nodes import Node


def stored(node: Node, dtype: DTypeLike | None) -> Expr:
    return Expr(matrix_views.stored_as(node, optional_dtype(dtype)))


def row() -> Expr:
    """`r`, counted within one block of the expression's batched `matmul` if it has one."""
    return Expr(matrix_views.row())


def col() -> Expr:
    """`c`."""
    return Expr(matrix_views.col())


def batch() -> Expr:
    """The block of the expression's batched `matmul` that `r` lies in, else 0."""
    return Expr(matrix_views.batch())


def row_broadcast(v: Any) -> Expr:
    """`v[r, 0]`. It fixes the rows only."""
    return Expr(matrix_views.row_broadcast(node_of(v)))


def col_broadcast(v: Any) -> Expr:
    """`v[0, c]`. It fixes the columns only."""
    return Expr(matrix_views.col_broadcast(node_of(v)))


def rotate_half(t: Any, n: int) -> Expr:
    """`-t[r + n/2, c]` if `r % n < n/2`, else `t[r - n/2, c]`."""
    return Expr(matrix_views.rotate_half(node_of(t), n))


def row_mod(t: Any, m: int) -> Expr:
    """`t[r % m, c]`."""
    return Expr(matrix_views.row_access(node_of(t), 0, m, "row_mod"))


def row_access(t: Any, offset: int, m: int) -> Expr:
    """`t[offset + r % m, c]`."""
    return Expr(matrix_views.row_access(node_of(t), offset, m))


def row_gather(t: Any, labels: Any) -> Expr:
    """`t[labels[0, c], c]`, and 0 where the label is out of range."""
    return Expr(matrix_views.row_gather(node_of(t), node_of(labels)))


def batch_mod(t: Any, m: int) -> Expr:
    """`t[batch() % m]`, for a vector `t`."""
    return Expr(matrix_views.batch_mod(node_of(t), m))


def batch_col(t: Any, n: int) -> Expr:
    """`t[batch() * n + c]`, for a vector `t`."""
    return Expr(matrix_views.batch_col(node_of(t), n))


def row_reduce_sum(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """The sum of row `r`. Its shape is (rows, 1), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("row_reduce_sum", "add", node_of(t), -1), dtype)


def row_reduce_max(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """The maximum of row `r`. Its shape is (rows, 1), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("row_reduce_max", "maximum", node_of(t), -1), dtype)


def col_reduce_sum(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """The sum of column `c`. Its shape is (1, cols), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("col_reduce_sum", "add", node_of(t), -2), dtype)


def col_reduce_max(t: Any, *, dtype: DTypeLike | None = None) -> Expr:
    """The maximum of column `c`. Its shape is (1, cols), which `compute` widens to that of `t`."""
    return stored(matrix_views.line_reduce("col_reduce_max", "maximum", node_of(t), -2), dtype)


def grouped_reduce_sum(t: Any, R: int, *, dtype: DTypeLike | None = None) -> Expr:
    """The sum of `t[r*R + i, c]` over `i < R`."""
    return stored(matrix_views.grouped_reduce("grouped_reduce_sum", "add", node_of(t), R), dtype)


def grouped_reduce_max(t: Any, R: int, *, dtype: DTypeLike | None = None) -> Expr:
    """The maximum of `t[r*R + i, c]` over `i < R`."""
    return stored(matrix_views.grouped_reduce("grouped_reduce_max", "maximum", node_of(t), R), dtype)


def matmul(
    a: Any, b: Any, trans_a: bool = False, trans_b: bool = False, batch: int = 1, *, dtype: DTypeLike | None = None
) -> Expr:
    """The stored rows of `a` and `b` split into `batch` blocks, and their products stacked. For N-D arrays use `@`."""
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
    """`matmul` times `alpha`."""
    return stored(matrix_views.batched_matmul(node_of(a), node_of(b), batch, trans_a, trans_b, node_of(alpha)), dtype)


def matmul_with_bias(
    a: Any, b: Any, bias: Any, trans_a: bool = False, trans_b: bool = False, *, dtype: DTypeLike | None = None
) -> Expr:
    """`matmul` plus `bias`, which is (M, 1)."""
    return stored(matrix_views.matmul_with_bias(node_of(a), node_of(b), node_of(bias), trans_a, trans_b), dtype)
