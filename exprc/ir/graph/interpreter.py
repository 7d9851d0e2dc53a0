"""Defines what each operation means, by evaluating it in NumPy.

This is the oracle of the tests, and never a fallback for a kernel. It also finds the op behind a NaN, and works out a
traced function's constants.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.errors import InternalError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT8, DType
from exprc.ir.graph.elementwise.op_table import identity
from exprc.ir.graph.nodes import Node, topological

Array = NDArray[Any]


def interpret(roots: Sequence[Node], leaves: dict[Node, Any] | None = None) -> list[Array]:
    """Return the roots' values. A leaf gives its own unless `leaves` has one. No 2-D view may still wait for a grid."""
    values = dict(evaluate_all(roots, leaves or {}))
    with np.errstate(all="ignore"):
        return [convert(values[root], root.dtype) for root in roots]


def evaluate_all(roots: Sequence[Node], leaves: dict[Node, Any]) -> Iterator[tuple[Node, Array]]:
    """Yield each node with its value, operands first. Narrow floats are held in float32, as they are in a kernel."""
    values: dict[Node, Array] = {}
    for node in topological(roots):
        with np.errstate(all="ignore"):
            if node.value is None:
                value = evaluate(node, [values[operand] for operand in node.operands])
            else:
                value = leaves.get(node, node.value)
            if isinstance(node.operation, ir.Control):  # It has a value for each `Output`, and none of its own.
                values[node] = value
                continue
            values[node] = np.asarray(value, node.dtype.arithmetic.numpy)
        yield node, values[node]


def evaluate(node: Node, operands: list[Array]) -> Any:
    """Return the value of a node that has none of its own, given those of its operands."""
    match node.operation:
        case ir.Iota(length):
            return np.arange(length)
        case ir.Elementwise(op):
            dtypes = node.typed.operand_dtypes
            return op.meaning(*(convert(x, dtype.arithmetic) for x, dtype in zip(operands, dtypes, strict=True)))
        case ir.Cast(dtype, rounds):
            return convert(operands[0], dtype if rounds else dtype.arithmetic)
        case ir.Concat(axis):
            return np.concatenate(operands, axis)
        case ir.Reduce(op, axes):
            initial = identity(op.name, node.dtype.arithmetic)
            return op.meaning.reduce(operands[0], axes, initial=initial)  # type: ignore[attr-defined]
        case ir.ArgReduce(op, axis):
            return operands[0].argmax(axis) if op.name == "maximum" else operands[0].argmin(axis)
        case ir.Matmul():
            return operands[0] @ operands[1]
        case ir.Attention(part):
            return _attention(part, *operands)
        case ir.Scan(reverse, roles):
            return _scan(reverse, **dict(zip(roles, np.broadcast_arrays(*operands), strict=True)))
        case ir.Scatter() as scatter:
            return _scatter(scatter, *operands)
        case ir.Copy() | ir.WithGrid() | ir.Mark():
            return operands[0]
        case ir.Loop() as loop:
            return _loop(loop, operands)
        case ir.Branch(if_true, if_false):
            return _call(if_true if operands[0] else if_false, operands[1:])
        case ir.HostCall(function):
            return function(*[convert(x, operand.dtype) for x, operand in zip(operands, node.operands, strict=True)])
        case ir.Output(number):
            return operands[0][number]
    return _view(node.operation, operands[0], operands[1:])


def _call(body: Body, arguments: Sequence[Any]) -> list[Array]:
    return interpret(body.results, dict(zip(body.parameters, arguments, strict=True)))


def _loop(loop: ir.Loop, operands: list[Array]) -> list[Any]:
    """Return the loop's outputs. The rows of the trips that it does not make are zeros here."""
    count = int(operands.pop()) if loop.length is None else loop.length
    carries, others = operands[: loop.carried], operands[loop.carried :]
    arrays, invariants = others[: loop.sliced], others[loop.sliced :]
    stacks = [np.zeros((count, *node.shape), node.dtype.numpy) for node in loop.body.results[loop.carried :]]
    trips = 0
    while trips < count and not (loop.stops and carries[0]):
        counter = count - 1 - trips if loop.reverse else trips
        try:
            results = _call(loop.body, [counter, *carries, *(array[counter] for array in arrays), *invariants])
        except Exception:
            if loop.resumable:
                break
            raise
        carries = results[: loop.carried]
        for stack, row in zip(stacks, results[loop.carried :], strict=True):
            stack[counter] = row
        trips += 1
    return [trips, *carries, *stacks]


def _attention(part: str, scores: Array, values: Array | None = None, factors: Any = 1) -> Any:
    peak = scores.max(-1)
    weights = np.exp(scores if part == "expectation" else scores - peak[..., None])
    mass = weights.sum(-1)
    if values is None:
        return {"peak": peak, "mass": mass, "log_mass": np.log(mass)}[part]
    terms = (weights * factors)[..., None] * values[..., None, :, :]
    weighted_sum = np.where(scores[..., None] == -np.inf, 0, terms).sum(-2)
    return weighted_sum / mass[..., None] if part == "average" else weighted_sum


def _scan(reverse: bool, terms: Array, start: Array, resets: Array | None = None, weights: Array | None = None) -> Any:
    sums = np.empty(terms.shape, terms.dtype)
    steps = range(terms.shape[-1])
    state = None
    for step in reversed(steps) if reverse else steps:
        if state is None:
            state = start[..., step]
        if resets is not None:
            state = np.where(resets[..., step], 0, state)
        state = state + terms[..., step]
        sums[..., step] = state
    return sums if weights is None else (sums * weights).sum(-2)


def _scatter(operation: ir.Scatter, base: Array, value: Array, *indices: Array) -> Array:
    """Take the path's views of an array of the base's offsets, to find where each element of the value goes."""
    offsets = np.arange(base.size).reshape(base.shape)
    for view in operation.path:
        offsets = _view(view, offsets, indices)
    updated = base.flatten()
    if operation.accumulate:
        getattr(np, operation.op).at(updated, offsets.ravel(), value.ravel())
    else:
        np.put(updated, offsets.ravel(), value.ravel())
    return updated.reshape(base.shape)


def _view(view: ir.Operation, source: Array, indices: Sequence[Array]) -> Any:
    match view:
        case ir.Rearrange(axes):
            kept = [axis for axis in axes if axis is not None]
            moved = source.transpose(kept + [axis for axis in range(source.ndim) if axis not in kept])
            return moved.reshape([1 if axis is None else source.shape[axis] for axis in axes])
        case ir.Slice(parts):
            for axis, part in reversed(list(enumerate(parts))):
                if isinstance(part, int):
                    source = source.take(part, axis)
                elif part is not None:
                    start, step, count = part
                    source = source.take(start + step * np.arange(count), axis)
            return source
        case ir.Reshape(shape):
            return source.reshape(shape)
        case ir.Broadcast(shape):
            return np.broadcast_to(source, shape)
        case ir.Window(axis, width, step, dilation):
            starts = step * np.arange(view.count(source.shape[axis]))
            return np.moveaxis(source.take(starts[:, None] + dilation * np.arange(width), axis), axis + 1, -1)
        case ir.Shear(axis, along, shift):
            shifts = shift * np.arange(source.shape[along])
            starts = np.arange(source.shape[axis] - np.ptp(shifts)) - shifts.min()
            lines = [source.take(j, along).take(starts + by, axis - (along < axis)) for j, by in enumerate(shifts)]
            return np.stack(lines, along)
        case ir.Gather(axis):
            leading = [slice(None)] * axis
            key: Any = (*leading, *indices)
            return source[key]
    raise InternalError("unknown-operation", f"cannot interpret {view}.")


def convert(x: Array, dtype: DType) -> Array:
    """Convert as `astype` does, with exprc's choice where C leaves it undefined: floats saturate, and NaN becomes 0."""
    if dtype in (BFLOAT16, FLOAT8):
        limited = np.clip(x.astype(np.float64), -448, 448) if dtype is FLOAT8 else x
        return _rounded_to_odd(limited).astype(dtype.numpy)
    if x.dtype.kind != "f" or not dtype.is_integer:
        return x.astype(dtype.numpy)
    least, greatest = (np.array(limit, dtype.numpy) for limit in dtype.limits)
    below, above = x <= float(least), x >= float(int(greatest) + 1)
    inside = np.where(below | above | np.isnan(x), 0, x).astype(dtype.numpy)
    return np.where(below, least, np.where(above, greatest, inside))


def _rounded_to_odd(x: Array) -> Array:
    """Return a float32 that rounds to a narrow type as `x` itself would. `ml_dtypes` rounds a float64 twice."""
    if x.itemsize < 4 or x.dtype == np.float32:
        return np.asarray(x, np.float32)
    x = x if x.dtype.kind == "f" else _as_sticky_float64(x)
    near = np.asarray(x, np.float32)
    towards_zero = np.where(np.abs(near) > np.abs(x), np.nextafter(near, np.float32(0)), near)
    is_inexact = np.abs(towards_zero) < np.abs(x)
    return np.asarray(towards_zero.view(np.uint32) | is_inexact).view(np.float32)


def _as_sticky_float64(integers: Array) -> Array:
    """Return a float64 that lies on the same side of every float32 as the integer does.

    Past 2**53 the lowest 11 bits do not fit, so they leave only a mark in the next one. A long double would hold them
    on Linux, but not on Windows or on Apple Silicon.
    """
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    magnitude = np.abs(integers).astype(np.uint64)  # The least int64 stays negative, and the cast mends that.
    low = magnitude & np.uint64(0x7FF)
    marked = (magnitude - low) | np.where(low, np.uint64(0x800), np.uint64(0))
    return np.asarray(np.copysign(np.where(magnitude < 2**53, magnitude, marked), integers, dtype=np.float64))
