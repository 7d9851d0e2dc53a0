"""Takes the arguments of an array operation apart: first into the call's own copies, and then into expressions.

An operation runs later than its call, so it must not see a later change to a list among its arguments. Each list is
therefore copied, and each item that comes from outside is guarded on the way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import mutation
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, is_symbolic, revealed
from exprc.tracing.pending.lifting import lift
from exprc.tracing.values.proxies import LongList, is_immutable, tree_map, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_COPIED_NUMBERS = 16  # A longer list of numbers from outside becomes a `LongList`.
# So does a longer list of a loop's results, if the call reruns. Tracing each row takes a hundred times NumPy's time.
MAX_COPIED_RESULTS = 64
MAX_NESTING = 64  # This ends the copying of a list that holds itself.
_OTHER_BYTE_ORDER = ">" if np.little_endian else "<"


class Operands:
    """The copied arguments of one array operation, and what kinds of value are among them."""

    def __init__(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any], copies_long_lists: bool) -> None:
        self._tracer = tracer
        self._copies_long_lists = copies_long_lists
        self.arrays: list[Any] = []  # lazy or real, and of any library
        self.long_lists: list[list[Any]] = []
        self.others: list[Any] = []  # what is neither an array nor immutable
        self.has_traced_numbers = False
        self.args: tuple[Any, ...] = tuple([self._copy(value) for value in args])
        self.kwargs = {name: self._copy(value) for name, value in kwargs.items()}
        # `expressions` fills these two in.
        self.exprs: list[Any] = []
        self.originals: dict[int, Any] = {}  # the array that each stands for, by the expression's identity

    def _copy(self, value: Any, depth: int = 0) -> Any:
        value = unwrap_computed(value)
        kind = type(value)
        if self._tracer.takes_for_array(value):
            self.arrays.append(value)
        elif kind is slice:
            return slice(*self._copy((value.start, value.stop, value.step), depth + 1))
        elif kind is list and self._is_long_list(value):
            self.long_lists.append(value)
            return LongList(value)
        elif _is_sequence(kind) and depth < MAX_NESTING:
            items = [self._copy(item, depth + 1) for item in self._tracer.listed(value)]
            return items if kind is list else tuple(items)
        elif kind is TracedNumber:
            self.has_traced_numbers = True
        elif not is_immutable(value):
            self.others.append(value)
        return value

    def _is_long_list(self, items: list[Any]) -> bool:
        """Return whether the list is to be passed on whole. It then holds only numbers, perhaps in nested rows.

        In a call that will not replay, it may also be a list that the call has made, and its rows may be real arrays.
        """
        tracer = self._tracer
        if self._copies_long_lists or len(items) <= MAX_COPIED_NUMBERS or tracer.effects.changes_a_list():
            return False
        takes_results = len(items) > MAX_COPIED_RESULTS and self._may_pass_on_results()
        if items in tracer.local_objects and not takes_results:
            return False
        while (kinds := set(map(type, items))) and kinds <= {list, tuple}:
            items = [item for row in items for item in row]
        if takes_results and kinds == {np.ndarray}:
            return all(item.dtype.kind in "biufc" for item in items)
        return all(kind in (int, float, complex, bool) or issubclass(kind, np.number) for kind in kinds)

    def _may_pass_on_results(self) -> bool:
        """Return whether NumPy may be given real arrays unseen: no replay must find them, and no write is pending."""
        tracer = self._tracer
        is_plain_rerun = tracer.recording is None and tracer.trip is None and not tracer.body_depth
        return is_plain_rerun and not tracer.work.inputs.written and tracer.may_use_numpy()

    def has_swapped_array(self) -> bool:
        """Return whether an array among them is in the other byte order than this machine's."""
        return any(type(array) is np.ndarray and not array.dtype.isnative for array in self.arrays)

    def has_swapped_dtype(self) -> bool:
        """Return whether an argument is a dtype in the other byte order, or the name of one."""
        return any(map(_is_swapped_dtype, (*self.args, *self.kwargs.values())))

    def converted(self, convert: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments and the keywords, with the function applied to each value but a long list."""

        def convert_leaf(value: Any) -> Any:
            return value.items if type(value) is LongList else convert(unwrap_computed(value))

        args = tree_map(convert_leaf, self.args)
        return args, {name: tree_map(convert_leaf, value) for name, value in self.kwargs.items()}

    def expressions(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments and the keywords with an expression for each array."""
        self.originals, self.exprs = {}, []
        return self.converted(self._lift)

    def _lift(self, value: Any) -> Any:
        if is_symbolic(value):  # An integer may be an index, which only an expression can be without a value.
            return Expr(value.scalar()) if type(value._value) is int else value
        if type(value) is TracedNumber:
            if self._tracer.sizes and type(value._value) is int:
                return self._tracer.sizes.size_of(value)
            return value if _can_be_kernel_argument(value) and self._tracer.recording else revealed(value)
        if not self._tracer.takes_for_array(value):
            return value
        expr = lift(self._tracer, value)
        if isinstance(expr, Expr) and mutation.is_number(expr):
            expr = Expr(expr._node)  # A scalar has no views, and is never written to.
        else:
            self.originals[id(expr)] = value
        self.exprs.append(expr)
        return expr


def _is_sequence(kind: type) -> bool:
    """Return whether the class is that of a list, a tuple or a named tuple."""
    return kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _is_swapped_dtype(value: Any) -> bool:
    if type(value) is str:
        return value.startswith(_OTHER_BYTE_ORDER)
    return isinstance(value, np.dtype) and not value.isnative


def _can_be_kernel_argument(number: TracedNumber) -> bool:
    """Return whether a formula may take the number at launch. An integer from outside may be a shape or an axis."""
    is_numpy_data = number._is_data and isinstance(number._value, np.generic)
    return isinstance(number._value, float | complex | np.inexact) or is_numpy_data
