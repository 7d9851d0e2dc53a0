"""Infers the shape and the dtype of an operation's result.

It runs as each node is built, so an error points at the user's line. `nodes.type_operation` caches the answers.
"""

import math
from collections.abc import Sequence

from exprc.errors import DTypeError, InternalError, ShapeError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT64, DType
from exprc.ir.graph.elementwise.complex_table import COMPLEX_RULES
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.tensor_types import CONFLICT, OPEN, Grid, Shape, TensorType, describe, tensor_type

_TAKING_COMPLEX = (
    *(ir.View, ir.Concat, ir.Gather, ir.Scatter, ir.Copy, ir.ResolveGrid, ir.WithGrid),
    *(ir.Mark, ir.CustomGradient, ir.Backward, ir.Gradient),
    *(ir.Cast, ir.Reduce, ir.Matmul),
)


def infer(operation: ir.Operation, operands: Sequence[TensorType]) -> tuple[TensorType, tuple[DType, ...]]:
    """Return the result's type and, for an elementwise op, the dtypes that its operands are converted to."""
    match operation:
        case ir.Elementwise(op):
            return _elementwise(op, operands)
        case ir.Input(shape, dtype):
            return tensor_type(shape, dtype, False, None), ()
        case ir.Scalar(dtype, weak):
            return tensor_type((), dtype, weak, None), ()
        case ir.Iota(length, weak):
            return tensor_type((length,), INT64, weak, None), ()
        case ir.OnGrid(_, _, shape, dtype, weak, grid):
            return tensor_type(shape, dtype, weak, grid), ()
        case ir.Loop() | ir.Branch() | ir.HostCall():  # It has no value, but a gradient must be able to pass it.
            return tensor_type((), FLOAT64, False, None), ()
        case ir.Output(_, shape, dtype):
            return tensor_type(shape, dtype, False, None), ()
        case ir.Recurrence(_, shape):
            return tensor_type(shape, FLOAT64, False, None), ()
        case ir.RecurrenceOutput(_, axes, dtype):
            return tensor_type(_shape(ir.Rearrange(axes), [operands[0].shape]), dtype, False, None), ()
    # The remaining operations have at least one operand.
    first = operands[0]
    if any(operand.dtype.is_complex for operand in operands):
        _check_takes_complex(operation)
    match operation:
        case ir.Cast(dtype, _, weak):
            return tensor_type(first.shape, dtype, weak, first.grid), ()
        case ir.ArgReduce(_, axis):
            return tensor_type(_without(first.shape, axis), INT64, False, None), ()
        case ir.Mark() | ir.CustomGradient() | ir.Backward():
            return first, ()
        case ir.Gradient():
            return tensor_type(operands[1].shape, operands[1].dtype, False, None), ()
        case ir.ResolveGrid(shape):
            return tensor_type(shape, first.dtype, first.weak, None), ()
        case ir.WithGrid(grid):
            return tensor_type(first.shape, first.dtype, first.weak, grid), ()
    shape = _shape(operation, [operand.shape for operand in operands])
    weak = first.weak and isinstance(operation, ir.View)
    return tensor_type(shape, first.dtype, weak, None), ()


def _elementwise(op: Op, operands: Sequence[TensorType]) -> tuple[TensorType, tuple[DType, ...]]:
    shape = broadcast_shapes(op.name, [operand.shape for operand in operands])
    try:
        *dtypes, result = op.dtype_rule(operands)
    except TypeError:
        names = " and ".join(operand.dtype.name for operand in operands)
        raise DTypeError(
            "dtype-conflict", f"{op.name} is not defined for {names}. Convert with astype first."
        ) from None
    if dtypes[-1].is_complex and op.name not in COMPLEX_RULES:
        raise _no_complex_kernel(op.name)
    # A 64-bit result of weak operands alone is weak too. The condition of a `where` does not count.
    values = operands[1:] if op.name == "where" else operands
    weak = result.part.size == 8 and all(operand.weak for operand in values)
    grid = _merge_grids(operands) if any(operand.grid for operand in operands) else None
    return tensor_type(shape, result, weak, grid), tuple(dtypes)


def _check_takes_complex(operation: ir.Operation) -> None:
    """Refuse complex operands, unless the passes can do the operation on pairs of reals."""
    match operation:
        case ir.Cast(dtype) if not (dtype.is_complex or dtype is BOOL):
            raise DTypeError(
                "unsupported-dtype", f"converting to {dtype} would drop the imaginary part. Take .real or abs() first."
            )
        case ir.Reduce(op) | ir.ArgReduce(op) if op.name != "add":
            raise _no_complex_kernel(op.name)
    if not isinstance(operation, _TAKING_COMPLEX):
        raise _no_complex_kernel(type(operation).__name__.lower())


def _no_complex_kernel(name: str) -> DTypeError:
    return DTypeError("unsupported-dtype", f"{name} has no kernel for complex numbers. Take .real, .imag or abs().")


def broadcast_shapes(verb: str, shapes: Sequence[Shape]) -> Shape:
    """Broadcast as NumPy does. An open axis takes any other length but 1. `verb` names the operation in an error."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            known, length = result[axis], shape[axis]
            if known == 1 or (known == OPEN and length != 1):
                result[axis] = length
            elif length not in (1, OPEN, known):
                raise _conflict(verb, shapes, axis, known, length)
    return tuple(result)


def _conflict(verb: str, shapes: Sequence[Shape], axis: int, first: int, second: int) -> ShapeError:
    where = "the last axes" if axis == -1 else f"axes {axis}"
    message = f"cannot {verb} {' and '.join(map(describe, shapes))}: {where}, {first} and {second}, differ."
    shorter, longer = min(shapes, key=len), max(shapes, key=len)
    if len(shorter) == 1 and len(longer) > 1 and shorter[0] == longer[-2]:
        message += "\nTo use one value per row, write b[:, None]."
    return ShapeError("shape-conflict", message)


def grid_of(operand: TensorType) -> Grid:
    """Return what an operand contributes to the grid. An ordinary array contributes its last two axes."""
    rows, cols = (OPEN, OPEN, *operand.shape)[-2:]
    return operand.grid or Grid(rows, cols)


def _merge_grids(operands: Sequence[TensorType]) -> Grid:
    """Return the grid of an elementwise op. A conflict is only recorded, since the user may still give a shape."""

    def merge(lengths: set[int], *yielding: int) -> int:
        """Return the length that all agree on. Each of `yielding`, in turn, gives way if there is any other."""
        for length in yielding:
            if len(lengths) > 1:
                lengths.discard(length)
        return lengths.pop() if len(lengths) == 1 else CONFLICT

    grids = [grid_of(operand) for operand in operands]
    return Grid(
        merge({grid.rows for grid in grids}, OPEN, 1),
        merge({grid.cols for grid in grids}, OPEN, 1),
        merge({grid.block for grid in grids}, 0),
        any(grid.pending for grid in grids),
    )


def _shape(operation: ir.Operation, shapes: Sequence[Shape]) -> Shape:
    """Return the result's shape, for an operation whose dtype is that of its first operand."""
    first = shapes[0]
    match operation:
        case ir.Rearrange(axes):
            return tuple(1 if axis is None else first[axis] for axis in axes)
        case ir.Slice(parts):
            kept = [(part, length) for part, length in zip(parts, first, strict=True) if not isinstance(part, int)]
            return tuple(length if part is None else part[2] for part, length in kept)
        case ir.Reshape(shape):
            if math.prod(shape) != math.prod(first):
                raise ShapeError(
                    "bad-reshape", f"cannot reshape {first} to {shape}: it has {math.prod(first)} elements."
                )
            return shape
        case ir.Broadcast(shape):
            if not broadcasts_to(first, shape):
                raise ShapeError("shape-conflict", f"cannot broadcast {first} to {shape}.")
            return shape
        case ir.Window(axis, width):
            return (*first[:axis], operation.count(first[axis]), *first[axis + 1 :], width)
        case ir.Shear(axis, along, shift):
            return (*first[:axis], first[axis] - abs(shift) * (first[along] - 1), *first[axis + 1 :])
        case ir.Concat(axis):
            for shape in shapes:
                if len(shape) != len(first) or _without(shape, axis) != _without(first, axis):
                    raise ShapeError(
                        "shape-conflict", f"cannot join {first} and {shape} along axis {axis}: other axes differ."
                    )
            return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])
        case ir.Gather(axis):
            index_shapes = shapes[1:]
            return (*first[:axis], *broadcast_shapes("index with", index_shapes), *first[axis + len(index_shapes) :])
        case ir.Reduce(_, axes):
            return tuple(length for axis, length in enumerate(first) if axis not in axes)
        case ir.Attention() if operation.is_per_row:
            return first[:-1]
        case ir.Matmul() | ir.Attention():
            return _product_shape(broadcast_shapes("weigh", [first, *shapes[2:]]), shapes[1])
        case ir.Scan():
            shape = broadcast_shapes("scan", shapes)
            return _without(shape, len(shape) - 2) if operation.is_weighted else shape
        case ir.Scatter() | ir.Copy():
            return first
    raise InternalError("unknown-operation", f"no shape rule for {operation}.")


def _product_shape(left: Shape, right: Shape) -> Shape:
    if left[-1] != right[-2]:
        raise ShapeError(
            "shape-conflict",
            f"cannot multiply matrices {left} and {right}: the inner lengths, {left[-1]} and {right[-2]}, differ.",
        )
    return (*broadcast_shapes("multiply batches of", (left[:-2], right[:-2])), left[-2], right[-1])


def broadcasts_to(source: Shape, shape: Shape) -> bool:
    """Tell whether `source` can be broadcast to exactly `shape`."""
    pairs = zip(reversed(source), reversed(shape), strict=False)
    return len(source) <= len(shape) and all(length in (1, OPEN, wanted) for length, wanted in pairs)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
