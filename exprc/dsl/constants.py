"""Expressions that depend on none of a traced function's arrays, such as `np.arange(5) / 4`.

Without `jit` they would be ordinary arrays. So Python may ask for their values, and any NumPy function takes them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exprc.dsl import mutation, trees
from exprc.dsl.expr import Expr
from exprc.dsl.traced_float import TracedFloat, revealed
from exprc.engines.tensor import leaf_node
from exprc.errors import DTypeError, ExprcError
from exprc.ir import operations as ir
from exprc.ir.nodes import Node, rewrite, topological, with_operands

if TYPE_CHECKING:
    from exprc.dsl.tracing import Tracer

MAX_TABLE = 1 << 16  # elements. Up to this, a formula of constants is worked out once and not in each kernel
_UNRESOLVED = (ir.Mark, ir.Custom, ir.Backward, ir.Gradient, ir.OnGrid, ir.Settle, ir.WithGrid)
_ANSWER_FALSE = ("array_equal", "array_equiv")  # to any Exception from the conversion of an argument


class Escape(BaseException):
    """Carries a refusal out through `except Exception`, to where the trace began."""


def past_numpy(refusal: DTypeError, caller: FrameType) -> BaseException:
    """What to raise, so that `caller` does not make a wrong answer of the refusal."""
    hides = caller.f_code.co_name in _ANSWER_FALSE and caller.f_globals.get("__package__") == "numpy._core"
    return Escape(refusal) if hides and mutation.is_tracing() else refusal


def active() -> Tracer:
    from exprc.dsl import tracing

    tracer = tracing.active.get()
    assert tracer is not None
    return tracer


def note_untraced(array: NDArray[Any], is_new: bool) -> None:
    """An expression uses an array that has no stand-in. If it `is_new`, nothing else holds it."""
    from exprc.dsl.captures import digest

    tracer = active()
    if is_new:
        tracer.tables[id(array)] = array
    elif id(array) not in tracer.read:
        tracer.read[id(array)] = array, digest(array)


def _small_captures(tracer: Tracer) -> dict[Node, NDArray[Any]]:
    numbers = [argument._number for argument in tracer.captured.values()]
    arrays = {tracer.leaves[number]: tracer.arrays[number] for number in numbers}
    return {leaf: x for leaf, x in arrays.items() if isinstance(x, np.ndarray) and x.size <= MAX_TABLE}


def _is_fixed(node: Node, tracer: Tracer) -> bool:
    if node.value is None:
        return not isinstance(node.operation, _UNRESOLVED)
    return type(node.value) in (int, float) or id(node.value) in tracer.tables


def is_constant(node: Node, by_value: bool = False) -> bool:
    """`by_value` allows float arguments and small captured arrays. The trace is then tied to their values."""
    if not mutation.is_tracing():
        return False
    tracer, stack, seen = active(), [node], {node}
    allowed = {*tracer.tape.leaves.values(), *_small_captures(tracer)} if by_value else ()
    while stack:
        if not (_is_fixed(top := stack.pop(), tracer) or top in allowed):
            return False
        stack += [x for x in top.operands if x not in seen]
        seen.update(top.operands)
    return True


def value_of(node: Node) -> NDArray[Any]:
    """Read-only, because a write to it would not reach the expression."""
    from exprc.dsl.captures import of_contents
    from exprc.ir.interpreter import interpret

    tape, used = active().tape, set(topological([node]))
    floats = {leaf: revealed(TracedFloat(tape, number)) for number, leaf in tape.leaves.items() if leaf in used}
    arrays = {leaf: array for leaf, array in _small_captures(active()).items() if leaf in used}
    active().watches += map(of_contents, arrays.values())
    value = np.array(interpret([node], floats | arrays)[0])
    value.flags.writeable = False
    return value


def table(value: Any) -> Any:
    """An expression for an array that nothing else holds."""
    if type(value) is not np.ndarray:
        return value
    try:
        node = leaf_node(value)
    except ExprcError:
        return value
    active().tables[id(value)] = value
    active().made_by_numpy.add(node)
    return mutation.Array(node)


def work_out(function: Callable[..., Any], args: Any, kwargs: Any, refusal: DTypeError | None) -> Any:
    """NumPy's own result if every expression among the arguments is constant. Otherwise `refusal` stands."""
    leaves: list[Any] = []
    structure = trees.flatten((tuple(args), kwargs), leaves)
    is_lacking = refusal is None or refusal.code in ("unsupported-function", "data-dependent")
    if refusal and not (is_lacking and mutation.is_tracing() and kwargs.get("out") is None):
        raise refusal
    if not all(is_constant(x._node, by_value=True) for x in leaves if isinstance(x, Expr)):
        raise refusal or DTypeError(
            "unsupported-function", f"np.{function.__name__} with these arguments does not work on expressions."
        )
    values = [value_of(x._node)[()] if isinstance(x, Expr) else revealed(x) for x in leaves]
    args, kwargs = trees.unflatten(structure, iter(values))
    results: list[Any] = []
    structure = trees.flatten(function(*args, **kwargs), results)
    arrays = [x for x in values if isinstance(x, np.ndarray)]
    is_view = [isinstance(x, np.ndarray) and any(np.may_share_memory(x, y) for y in arrays) for x in results]
    if refusal and any(is_view):  # it would not follow its base
        raise refusal
    return trees.unflatten(structure, iter([x if view else table(x) for x, view in zip(results, is_view, strict=True)]))


def with_tables(roots: Sequence[Node], tracer: Tracer) -> list[Node]:
    """Each small float formula of NumPy's makers becomes its value, as it would have been without `jit`."""
    fixed: dict[Node, tuple[bool, bool]] = {}  # whether it uses such a maker, and whether it does any arithmetic
    wanted = set(roots)
    for node in topological(roots):
        if _is_fixed(node, tracer) and all(x in fixed for x in node.operands):
            made = node in tracer.made_by_numpy or any(fixed[x][0] for x in node.operands)
            computes = isinstance(node.operation, ir.Elementwise) and node.dtype.kind == "f"
            fixed[node] = made, computes or any(fixed[x][1] for x in node.operands)
        else:
            wanted.update(node.operands)
    for node in reversed(fixed):
        if node in wanted and math.prod(node.shape) > MAX_TABLE:
            wanted.update(node.operands)

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        is_small = math.prod(node.shape) <= MAX_TABLE and not node.type.weak
        if node in wanted and is_small and fixed.get(node) == (True, True):
            return leaf_node(value_of(node))
        return with_operands(node, operands)

    return rewrite(roots, replace)
