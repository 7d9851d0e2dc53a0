"""Takes the arguments of an array operation apart: first into the call's own copies, then into expressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.array.tensor_ref import TensorRef
from exprc.engines.tensor import Tensor
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node, rewrite, signature, with_operands
from exprc.tracing.pending.inputs import OverlapsPendingWrite
from exprc.tracing.values.proxies import (
    LazyArray,
    LongList,
    ReplayConstant,
    is_array,
    is_immutable,
    tree_map,
    unwrap_computed,
)

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_OPENED_NUMBERS = 16  # of a list from outside
_SWAPPED = ">" if np.little_endian else "<"


class Operands:
    def __init__(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any], opens_all: bool) -> None:
        self._tracer, self._opens_all = tracer, opens_all
        self.arrays: list[Any] = []  # lazy or real, and of any library
        self.long_lists: list[list[Any]] = []
        self.others: list[Any] = []  # what is neither an array nor plain
        self.has_numbers = False  # that are traced
        self.args: tuple[Any, ...] = tuple([self._opened(x) for x in args])
        self.kwargs = {name: self._opened(x) for name, x in kwargs.items()}
        self.originals: dict[int, Any] = {}  # by the identity of an array's expression
        self.exprs: list[Any] = []

    def _opened(self, value: Any, depth: int = 0) -> Any:
        kind = type(value := unwrap_computed(value))
        if is_array(value) or self._tracer.is_foreign(value):
            self.arrays.append(value)
        elif kind is slice:
            return slice(*self._opened((value.start, value.stop, value.step), depth + 1))
        elif kind is list and not self._opens_all and value not in self._tracer.local_objects and self._is_long(value):
            self.long_lists.append(value)
            return LongList(value)
        elif (kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields"))) and depth < 64:
            items = [self._opened(item, depth + 1) for item in self._tracer.listed(value)]
            return items if kind is list else tuple(items)
        elif kind is TracedNumber:
            self.has_numbers = True
        elif not is_immutable(value):
            self.others.append(value)
        return value

    def _is_long(self, numbers: list[Any]) -> bool:
        if len(numbers) <= MAX_OPENED_NUMBERS or self._tracer.effects.changes_a_list():
            return False
        rows = numbers
        while (kinds := set(map(type, rows))) and kinds <= {list, tuple}:
            rows = [item for row in rows for item in row]
        return all(kind in (int, float, bool) or issubclass(kind, np.number) for kind in kinds)

    def has_swapped_array(self) -> bool:
        return any(type(x) is np.ndarray and not x.dtype.isnative for x in self.arrays)

    def names_swapped_dtype(self) -> bool:
        """Whether one of them is a dtype in the other byte order."""
        values = (*self.args, *self.kwargs.values())
        return any(
            x.startswith(_SWAPPED) if type(x) is str else isinstance(x, np.dtype) and not x.isnative for x in values
        )

    def converted(self, convert: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the keywords, with the function applied to each array and plain value."""

        def each(value: Any) -> Any:
            return value.items if type(value) is LongList else convert(unwrap_computed(value))

        return tree_map(each, self.args), {name: tree_map(each, value) for name, value in self.kwargs.items()}

    def expressions(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with an expression for each array."""
        self.originals, self.exprs = {}, []
        return self.converted(self._lifted)

    def _lifted(self, value: Any) -> Any:
        if type(value) is TracedNumber:
            is_parameter = isinstance(value._value, float | np.floating) or (
                value._is_data and isinstance(value._value, np.generic)
            )
            return value if is_parameter and self._tracer.recording else revealed(value)
        if not (is_array(value) or self._tracer.is_foreign(value)):
            return value
        expr = lift(self._tracer, value)
        if isinstance(expr, Expr) and mutation.is_number(expr):
            expr = Expr(expr._node)  # a scalar has no views, and is never written to
        else:
            self.originals[id(expr)] = value
        self.exprs.append(expr)
        return expr


def lift(tracer: Tracer, array: Any) -> Any:
    """The expression for a lazy or real array, as the pending work leaves it."""
    memories, kind = tracer.work.inputs, type(array)
    if kind is LazyArray:
        if array not in tracer.work:
            array._require_value()  # which raises
        memory = memories.of(mutation.base_of(array._expr)) if isinstance(array._expr, Expr) else None
        if memory is not None and memory.is_outdated:
            raise OverlapsPendingWrite
        return array._expr
    if issubclass(kind, TensorRef):
        return array
    if issubclass(kind, Expr):
        return _captured(tracer, array)
    if (expr := memories.find(array)) is not None:
        return expr
    tracer.check_known(array)
    data = tracer.work.present(array)
    if kind is Tensor:
        tracer.note_tensor(array)
    elif foreign.is_chunked(array):
        foreign.as_array(array)  # for its error
    elif kind is not np.ndarray:
        convert = np.asarray if kind is np.memmap else foreign.as_array
        data = tracer.observe(convert(data), "{}({})", ReplayConstant(convert), array)
    return memories.add(array, data)


def lift_after_writes(tracer: Tracer, array: Any) -> Any:
    """Return what `lift` does, after a flush if the array overlaps one with a pending write."""
    try:
        return lift(tracer, array)
    except OverlapsPendingWrite:
        flush_overlapping_write(tracer)
        return lift(tracer, unwrap_computed(array))


def flush_overlapping_write(tracer: Tracer) -> None:
    """Make the pending writes after `OverlapsPendingWrite`, so that the array can be lifted again."""
    tracer.stop_recording("it uses an array after writing to another that overlaps it")
    tracer.work.flush()


def _leaves_of(expr: Expr) -> list[Any]:
    return [leaf.value for leaf in signature([expr._node])[1] if leaf.typed.is_input]


def _captured(tracer: Tracer, expr: Expr) -> Expr:
    """An expression that was built outside. It never changes, but its arrays' elements may."""
    tracer.guard_identity(expr)
    arrays = tracer.observe(tuple(_leaves_of(expr)), "(*{}({}),)", ReplayConstant(_leaves_of), expr)
    current = {id(array): lift(tracer, array)._node for array in arrays}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        return current[id(node.value)] if node.typed.is_input else with_operands(node, operands)

    return Expr(rewrite([expr._node], replace)[0])
