"""The 2-D views of layer code, and the engine's matrix primitives. `dsl/matrix_views.py` gives their formulas.

A view that takes its size from the grid (see `grid.py`) is a pair of functions. The public one checks the arguments
and returns an `OnGrid` node. That node holds the private one, which builds ordinary nodes once the grid is known.

`primitive` and `name` are what an error message calls the function and its operand.
"""

from collections.abc import Callable
from typing import Any

from exprc.errors import DTypeError, ShapeError
from exprc.ir.builders import reductions
from exprc.ir.builders.arguments import at_least
from exprc.ir.builders.creation import indices
from exprc.ir.builders.elementwise import apply, cast, promote_to
from exprc.ir.builders.grid import fixed_length, resolve_grid
from exprc.ir.builders.views import expand_dims, reshape, slice_axis, swapaxes
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.inference import grid_of
from exprc.ir.graph.nodes import Node, make
from exprc.ir.graph.tensor_types import OPEN, Grid, Shape, describe

_NO_GRID = Grid(OPEN, OPEN, pending=True)

ROWS_IN_RANGE = ir.Gather(0, in_range=True)


def require(condition: bool, primitive: str, name: str, operand: Node, needs: str) -> None:
    """Raise unless the condition holds, with a message that gives the operand's shape and what it `needs`."""
    if not condition:
        raise ShapeError("bad-operand", f"{primitive}: {name} has shape {describe(operand.shape)}, and needs {needs}.")


def matrix(primitive: str, name: str, operand: Node) -> Node:
    """Check that the operand has two axes, and return it with no open axis."""
    require(operand.ndim == 2, primitive, name, operand, "two axes")
    return resolve_grid(operand)


def _vector(primitive: str, operand: Node) -> Node:
    operand = resolve_grid(operand)
    is_vector = operand.ndim == 1 or (operand.ndim == 2 and 1 in operand.shape)
    require(is_vector, primitive, "t", operand, "to be a vector: (n,), (n, 1) or (1, n)")
    return reshape(operand, -1)


def _on_grid(build: Callable[..., Node], shape: Shape, source: Node | None = None, *details: int | str) -> Node:
    """Return a view that waits for the grid and contributes nothing to it. Without a source, it is a weak integer."""
    if source is None:
        return make(ir.OnGrid(build, details, shape, INT64, True, _NO_GRID))
    return make(ir.OnGrid(build, details, shape, source.dtype, False, _NO_GRID), source)


# These views are the grid's own indices.


def row() -> Node:
    return _on_grid(_row, (OPEN, 1))


def col() -> Node:
    return _on_grid(_col, (1, OPEN))


def batch() -> Node:
    return _on_grid(_batch, (OPEN, 1))


def _rows(grid: Grid) -> Node:
    return indices(fixed_length(grid.rows, -2), weak=True)


def _row(grid: Grid) -> Node:
    return expand_dims(apply("fmod", _rows(grid), grid.block) if grid.block else _rows(grid), 1)


def _col(grid: Grid) -> Node:
    return expand_dims(indices(fixed_length(grid.cols, -1), weak=True), 0)


def _batch(grid: Grid) -> Node:
    return expand_dims(apply("quotient", _rows(grid), grid.block or max(grid.rows, 1)), 1)


# These views read a tensor.


def row_broadcast(v: Node) -> Node:
    v = matrix("row_broadcast", "v", v)
    require(v.shape[1] == 1, "row_broadcast", "v", v, "(rows, 1)")
    return make(ir.WithGrid(Grid(v.shape[0], OPEN)), v)


def col_broadcast(v: Node) -> Node:
    v = matrix("col_broadcast", "v", v)
    require(v.shape[0] == 1, "col_broadcast", "v", v, "(1, cols)")
    return make(ir.WithGrid(Grid(OPEN, v.shape[1])), v)


def rotate_half(t: Node, n: Any) -> Node:
    t, n = matrix("rotate_half", "t", t), at_least(2, n, "n")
    require(n % 2 == 0 and t.shape[0] % n == 0, "rotate_half", "t", t, f"rows in groups of an even n, not {n}")
    rows = indices(t.shape[0])
    first_half = apply("less", apply("fmod", rows, n), n // 2)
    partner = make(ROWS_IN_RANGE, t, apply("add", rows, apply("where", first_half, n // 2, -(n // 2))))
    return apply("where", expand_dims(first_half, 1), apply("negative", partner), partner)


def row_access(t: Node, offset: Any, m: Any, primitive: str = "row_access") -> Node:
    t = matrix(primitive, "t", t)
    offset, m = at_least(0, offset, "offset"), at_least(1, m, "m")
    require(t.shape[0] >= offset + m, primitive, "t", t, f"at least {offset + m} rows")
    return _on_grid(_row_access, (OPEN, OPEN), t, offset, m, primitive)


def _row_access(grid: Grid, t: Node, offset: int, m: int, primitive: str) -> Node:
    columns = _columns(grid, primitive, "t", t)
    return make(ROWS_IN_RANGE, columns, apply("add", apply("fmod", _rows(grid), m), offset))


def _columns(grid: Grid, primitive: str, name: str, operand: Node) -> Node:
    """Return the columns of `operand` that the grid covers. A single one is broadcast."""
    cols = fixed_length(grid.cols, -1)
    require(operand.shape[1] == 1 or operand.shape[1] >= cols, primitive, name, operand, f"{cols} columns")
    return slice_axis(operand, 1, 0, min(cols, operand.shape[1]))


def rows_in_range(primitive: str, name: str, labels: Node, count: int) -> tuple[Node, Node]:
    """Return whether each label names one of `count` rows, and that row or else 0."""
    if labels.dtype is BOOL:
        raise DTypeError("bad-index", f"{primitive}: {name} must be integers or whole-valued floats, not bool.")
    rows = cast(labels, INT64)  # Compared as floats, the count would be rounded.
    is_not_negative = apply("greater_equal", labels if labels.dtype.kind == "f" else rows, 0)
    valid = apply("logical_and", is_not_negative, apply("less", rows, count))
    return valid, apply("where", valid, rows, 0)


def row_gather(t: Node, labels: Node) -> Node:
    t, labels = matrix("row_gather", "t", t), matrix("row_gather", "labels", labels)
    require(labels.shape == (1, t.shape[1]), "row_gather", "labels", labels, f"(1, {t.shape[1]})")
    require(t.shape[0] > 0, "row_gather", "t", t, "at least one row")
    valid, rows = rows_in_range("row_gather", "labels", labels, t.shape[0])
    picked = make(ROWS_IN_RANGE, t, rows, indices(t.shape[1]))
    return _on_grid(_row_gather, (1, OPEN), apply("where", valid, picked, False))


def _row_gather(grid: Grid, picked: Node) -> Node:
    return _columns(grid, "row_gather", "labels", picked)


def batch_mod(t: Node, m: Any) -> Node:
    vector, m = _vector("batch_mod", t), at_least(1, m, "m")
    require(vector.shape[0] >= m, "batch_mod", "t", t, f"at least {m} elements")
    return _on_grid(_batch_mod, (OPEN, 1), vector, m)


def _batch_mod(grid: Grid, vector: Node, m: int) -> Node:
    return make(ROWS_IN_RANGE, vector, apply("fmod", _batch(grid), m))


def batch_col(t: Node, n: Any) -> Node:
    return _on_grid(_batch_col, (OPEN, OPEN), _vector("batch_col", t), at_least(0, n, "n"))


def _batch_col(grid: Grid, vector: Node, n: int) -> Node:
    last_batch = (fixed_length(grid.rows, -2) - 1) // grid.block if grid.block else 0
    needed = last_batch * n + fixed_length(grid.cols, -1)
    require(vector.shape[0] >= needed, "batch_col", "t", vector, f"at least {needed} elements")
    return make(ROWS_IN_RANGE, vector, apply("add", apply("multiply", _batch(grid), n), _col(grid)))


# These reduce rows or columns.


def _reduce(op: str, t: Node, axis: int, keepdims: bool = True) -> Node:
    reduce = reductions.accumulate if op == "add" else reductions.extreme
    return reduce(op, t, axis, keepdims)


def line_reduce(primitive: str, op: str, t: Node, axis: int) -> Node:
    """Reduce each row (axis -1) or each column (axis -2). The result passes on the grid of `t`."""
    require(t.ndim == 2, primitive, "t", t, "two axes")
    own = grid_of(t.type)
    rows, cols = t.shape
    if OPEN in (rows, own.rows):
        rows = own.rows
    if OPEN in (cols, own.cols):
        cols = own.cols
    reduced_length = cols if axis == -1 else rows
    if not own.pending and reduced_length != OPEN:
        return make(ir.WithGrid(Grid(rows, cols, own.block)), _reduce(op, t, axis))
    shape = (t.shape[0], 1) if axis == -1 else (1, t.shape[1])
    dtype = reductions.total_dtype(t.dtype) if op == "add" else t.dtype
    grid = Grid(rows, cols, own.block, pending=True)
    return make(ir.OnGrid(_line_reduce, (op, axis), shape, dtype, False, grid, axis), t)


def _line_reduce(grid: Grid, t: Node, op: str, axis: int) -> Node:
    return _reduce(op, t, axis)


def grouped_reduce(primitive: str, op: str, t: Node, group_rows: Any, groups: Any = None) -> Node:
    """Reduce each group of neighbouring rows to one row. The number of `groups` is checked if it is given."""
    name = "t" if groups is None else "x"
    t, group_rows = matrix(primitive, name, t), at_least(1, group_rows, "R")
    if groups is not None:
        rows = at_least(0, groups, "G") * group_rows
        require(t.shape[0] == rows, primitive, name, t, f"G·R = {rows} rows")
    require(t.shape[0] % group_rows == 0, primitive, name, t, f"a multiple of R = {group_rows} rows")
    return _reduce(op, reshape(t, (t.shape[0] // group_rows, group_rows, t.shape[1])), 1, keepdims=False)


# These multiply matrices.


def matmul(primitive: str, a: Node, b: Node, trans_a: bool, trans_b: bool, batch: Any = 1) -> Node:
    """Split the stored rows of `a` and `b` into `batch` blocks, multiply those in pairs, and stack the products."""
    batch = at_least(1, batch, "batch")

    def blocks(name: str, operand: Node, transposed: bool) -> Node:
        operand = matrix(primitive, name, operand)
        rows, cols = operand.shape
        require(rows % batch == 0, primitive, name, operand, f"a multiple of batch = {batch} rows")
        split = operand if batch == 1 else reshape(operand, (batch, rows // batch, cols))
        return swapaxes(split, -1, -2) if transposed else split

    left, right = blocks("a", a, trans_a), blocks("b", b, trans_b)
    inner = left.shape[-1]
    needs = f"{inner} columns" if trans_b else f"{inner * batch} rows"
    require(right.shape[-2] == inner, primitive, "b", b, f"{needs} to match a, of shape {describe(a.shape)}")
    product = reductions.matmul(left, right)
    if batch == 1:
        return product
    rows, cols = product.shape[1:]
    return make(ir.WithGrid(Grid(batch * rows, cols, rows)), reshape(product, (batch * rows, cols)))


def batched_matmul(a: Node, b: Node, batch: Any, trans_a: bool, trans_b: bool, alpha: Node) -> Node:
    """Return what `matmul` does, times `alpha`."""
    product = matmul("batched_matmul", a, b, trans_a, trans_b, batch)
    return scaled("batched_matmul", product, alpha)


def scaled(primitive: str, a: Node, factor: Node) -> Node:
    """Multiply by one number, which never changes the dtype. So for integer matrices it must be a whole number."""
    require(factor.ndim == 0, primitive, "the factor", factor, "to be one number")
    if a.dtype.kind != "f" and isinstance(factor.value, float) and not factor.value.is_integer():
        raise DTypeError("dtype-conflict", f"{primitive}: cannot scale {a.dtype} by {factor.value}. Use a float type.")
    return apply("multiply", a, promote_to(factor, a.dtype))


def matmul_with_bias(a: Node, b: Node, bias: Node, trans_a: bool, trans_b: bool) -> Node:
    product, bias = matmul("matmul_with_bias", a, b, trans_a, trans_b), resolve_grid(bias)
    require(bias.shape == (product.shape[0], 1), "matmul_with_bias", "bias", bias, f"({product.shape[0]}, 1)")
    return apply("add", product, bias)


def stored_as(node: Node, dtype: DType | None) -> Node:
    return node if dtype is None else cast(node, dtype)
