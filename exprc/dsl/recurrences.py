"""This module has `scan`, which is the graph's loop as a function.

The tracer sees into this code as it does a user's, except in the functions that are marked with `builds`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.array import trees
from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import builds, call_body
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir.builders import control_flow
from exprc.ir.builders.arguments import at_least
from exprc.ir.builders.control_flow import Carry, as_weak, placeholder
from exprc.ir.builders.elementwise import check_fits, promote_to
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph.dtypes import numpy_stand_in
from exprc.ir.graph.nodes import Node


def scan(
    step: Callable[..., Any], init: Any, *xs: Any, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, *x)` on each row of the arrays `xs`, and return the last carry and the stacked `y`s.

    `step` is called to build its formula, and not once for each row. The carry starts as `init`, and keeps its shapes
    and dtypes, except that a Python number takes the dtype that `step` gives it. The carry, `y` and each of `xs` may be
    nested tuples, lists and dicts, and `y` may be None. Without `xs`, give the `length`. With `reverse`, the rows are
    taken from the last to the first, and each `y` still goes to the place of its `x`.
    """
    if not callable(step):
        raise DTypeError("not-a-function", f"scan takes a function first, not {type(step).__name__}.")
    initial: list[Any] = []
    arrays: list[Any] = []
    carry_structure, xs_structure = trees.flatten(init, initial), trees.flatten(xs, arrays)
    outputs: list[Any] = []  # These are the structure of `y`, and which of its leaves are None.

    def flat_step(*leaves: Expr) -> list[Any]:
        remaining = iter(leaves)
        carry = trees.unflatten(carry_structure, remaining)
        result = step(carry, *trees.unflatten(xs_structure, remaining))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError("not-a-pair", "scan's step must return (carry, y). Write None for a y that is not needed.")
        carries: list[Any] = []
        ys: list[Any] = []
        if trees.flatten(result[0], carries) != carry_structure:
            raise ArgumentError("carry-changed", "scan's step must return a carry that is nested as `init` is.")
        outputs.append((trees.flatten(result[1], ys), [y is None for y in ys]))
        return [*carries, *[y for y in ys if y is not None]]

    results = iter(_scan(flat_step, initial, arrays, length, reverse))
    last_carry = trees.unflatten(carry_structure, results)
    y_structure, are_none = outputs.pop()
    return last_carry, trees.unflatten(y_structure, iter([None if is_none else next(results) for is_none in are_none]))


@builds
def _scan(step: Callable[..., Any], initial: list[Any], xs: list[Any], length: Any, reverse: Any) -> list[Expr]:
    """Return the last carries and then the stacked values, for a step that takes and gives flat lists of them."""
    if not isinstance(reverse, bool | np.bool_):
        raise DTypeError("bad-argument", f"reverse must be True or False, not {reverse!r}.")
    starts, arrays = ([resolve_grid(node_of(value)) for value in values] for values in (initial, xs))
    count = _length(arrays, length)
    rows = [placeholder(array.shape[1:], array.dtype) for array in arrays]
    while True:  # Each round but the last gives a Python number its dtype.
        current = [placeholder(start.shape, start.dtype) for start in starts]
        seen = [as_weak(leaf) if start.type.weak else leaf for start, leaf in zip(starts, current, strict=True)]
        results = [resolve_grid(node_of(value)) for value in call_body(step, *map(Expr, (*seen, *rows)))]
        settled = [_settled(number, *pair) for number, pair in enumerate(zip(starts, results, strict=False))]
        if settled == starts:
            break
        starts = settled
    carries = [*map(Carry, starts, current, results)]
    stacked = [promote_to(result, result.dtype) for result in results[len(starts) :]]
    counter = control_flow.new_counter()
    loop = control_flow.loop(count, counter, carries, [*zip(arrays, rows, strict=True)], stacked, reverse=bool(reverse))
    return [*map(Expr, (*loop.carries, *loop.stacked))]


def _length(arrays: Sequence[Node], given: Any) -> int:
    if not all(array.ndim for array in arrays):
        raise ShapeError("no-length", "scan takes rows along the first axis of each of xs, and one has no axes.")
    lengths = [array.shape[0] for array in arrays] + ([] if given is None else [at_least(0, given, "length")])
    if not lengths:
        raise ArgumentError("no-length", "scan needs an array to take rows of, or else length=.")
    if len(set(lengths)) > 1:
        raise ShapeError("shape-conflict", f"scan needs one length along the first axes, and got {lengths}.")
    return lengths[0]


def _settled(number: int, start: Node, result: Node) -> Node:
    """Return a carry's initial value, in the step's dtype if it is a Python number. Raise if the step changes it."""
    can_adapt = np.can_cast(numpy_stand_in(start.dtype), numpy_stand_in(result.dtype), "same_kind")
    can_adapt = start.type.weak and (can_adapt or (start.dtype.is_integer and result.dtype.is_integer))
    is_number_of_kind = result.type.weak and (result.dtype.is_integer or start.dtype.kind == result.dtype.kind)
    if start.shape == result.shape:
        if can_adapt and not result.type.weak:
            check_fits(start, result.dtype)
            return promote_to(start, result.dtype)
        if start.dtype is result.dtype or (is_number_of_kind and start.dtype.kind != "b"):
            check_fits(result, start.dtype)
            return start
        if can_adapt:
            return as_weak(promote_to(start, result.dtype))
    error = DTypeError if start.shape == result.shape else ShapeError
    raise error(
        "carry-changed",
        f"carry {number} of scan starts as {start.dtype} of shape {start.shape}, and the step returns {result.dtype} "
        f"of shape {result.shape}. Give `init` that type, or convert the step's result.",
    )
