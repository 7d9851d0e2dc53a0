"""Tracks the real arrays that the pending work reads and writes.

Each has one expression, which starts as a leaf. A write to the array only gives that expression a new formula, and is
made at the next flush. Formulas know nothing of shared memory, so an array that overlaps one with a pending write
cannot be used before that flush.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from exprc.array.constants import Varying
from exprc.array.expr import Array, Expr
from exprc.engines import host_arrays
from exprc.engines.frozen.storage import refuse_write
from exprc.interop import foreign
from exprc.ir.builders.elementwise import typed_input
from exprc.ir.graph.nodes import Node, topological
from exprc.tracing.values.aliasing import overlap, storage_of


class OverlapsPendingWrite(Exception):
    """An array is wanted that overlaps one with a pending write, which must therefore be made first."""


@dataclass(eq=False)
class InputArray:
    """A real array, and the expression that stands for it in the pending work."""

    owner: Any  # what the function holds, which may be another library's array
    data: Any  # the NumPy array, tensor or Dask array with the owner's elements
    expr: Expr  # its contents after the pending writes
    leaf: Node  # its contents before them
    is_outdated: bool = False  # an array that overlaps it has a pending write

    @property
    def is_changed(self) -> bool:
        return self.expr._node is not self.leaf


class InputArrays:
    """The real arrays that have been used since the last flush."""

    def __init__(self) -> None:
        # Both tables are by identity.
        self._by_owner: dict[int, InputArray] = {}
        self._by_expr: dict[int, InputArray] = {}
        self.written: list[InputArray] = []
        self.write_counts: Counter[int] = Counter()  # by the owner's identity, over the whole call

    def find(self, owner: Any) -> Expr | None:
        """Return the expression for a real array, or None if it has not been added."""
        array = self._by_owner.get(id(owner))
        if array is None:
            return None
        if array.is_outdated:
            raise OverlapsPendingWrite
        return array.expr

    def add(self, owner: Any, data: Any, expr: Expr | None = None) -> Expr:
        """Return a new expression for a real array, or make the given expression stand for it."""
        leaf = Varying(typed_input(data.shape, data.dtype), (), data)
        storage = storage_of(data)
        if any(overlap(data, target.data) for target in self.written):
            raise OverlapsPendingWrite
        if expr is None:
            expr = Array(leaf, storage.strides if isinstance(storage, np.ndarray) else None)
        expr._node = leaf
        self._by_owner[id(owner)] = self._by_expr[id(expr)] = InputArray(owner, data, expr, leaf)
        return expr

    def of(self, base: Expr) -> InputArray | None:
        """Return the real array that the expression stands for, if it stands for one."""
        return self._by_expr.get(id(base))

    def note_write(self, base: Expr) -> None:
        """Note that the expression is about to get a new value, and raise if its real array is read-only."""
        target = self.of(base)
        if target is None:
            return
        self.write_counts[id(target.owner)] += 1
        if target in self.written:
            return
        storage = storage_of(target.data)
        refuse_write(storage)
        if isinstance(storage, np.ndarray):
            host_arrays.check_writable(storage)
        self.written.append(target)
        for other in self._by_owner.values():
            if other is not target and overlap(target.data, other.data):
                other.is_outdated = True

    def saved_writes(self) -> tuple[list[InputArray], Counter[int], set[InputArray]]:
        """Return all that `note_write` changes."""
        return list(self.written), self.write_counts.copy(), {x for x in self._by_owner.values() if x.is_outdated}

    def restore_writes(self, saved: tuple[list[InputArray], Counter[int], set[InputArray]]) -> None:
        self.written, self.write_counts = list(saved[0]), saved[1].copy()
        for array in self._by_owner.values():
            array.is_outdated = array in saved[2]

    def reset(self, kept: Iterable[tuple[Any, Any, Expr]] = ()) -> None:
        """Start again after a flush. `kept` has the owner, data and expression of each array that views still show."""
        self._by_owner, self._by_expr, self.written = {}, {}, []
        for owner, data, expr in kept:
            self.add(owner, data, expr)


class Copied(Varying):
    """A leaf whose array nothing else holds, so that it never needs to be copied again."""

    __slots__ = ()


def copy_leaves(roots: Iterable[Node], changing: set[int] | None) -> bool:
    """Give formulas their own copies of the arrays that are about to change, and return whether there were any.

    `changing` has the identities of those arrays, or is None if any array may change.
    """
    copies: dict[int, tuple[Any, Any]] = {}  # Each entry holds the original, so that its identity is not used again.
    for node in topological(roots):
        is_shared = type(node) is Varying and node.typed.is_input and not foreign.is_dask_array(node.value)
        if is_shared and (changing is None or id(node.value) in changing):
            data = node.value
            if id(data) not in copies:
                copies[id(data)] = data, data.__deepcopy__({})
            node.value = copies[id(data)][1]
            node.__class__ = Copied
    return bool(copies)
