"""The real arrays that pending work reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from exprc.array.constants import Varying
from exprc.array.expr import Array, Expr
from exprc.engines import host_arrays
from exprc.interop import foreign
from exprc.ir.builders.elementwise import typed_input
from exprc.ir.graph.nodes import Node, topological
from exprc.tracing.values.aliasing import overlap, storage_of


class OverlapsPendingWrite(Exception):
    """An array is wanted that overlaps one with a pending write, which must therefore be made first."""


@dataclass(eq=False)
class InputArray:
    owner: Any  # what the function holds
    data: Any  # the array, tensor or Dask array with its elements
    expr: Expr
    leaf: Node
    is_outdated: bool = False

    @property
    def is_written(self) -> bool:
        return self.expr._node is not self.leaf


def _leaf(data: Any) -> Node:
    return Varying(typed_input(data.shape, data.dtype), (), data)


class InputArrays:
    def __init__(self) -> None:
        self._by_owner: dict[int, InputArray] = {}
        self._by_expr: dict[int, InputArray] = {}
        self.written: list[InputArray] = []
        self.write_counts: Counter[int] = Counter()  # by the owner's identity, over the whole call

    def find(self, owner: Any) -> Expr | None:
        memory = self._by_owner.get(id(owner))
        if memory is not None and memory.is_outdated:
            raise OverlapsPendingWrite
        return None if memory is None else memory.expr

    def add(self, owner: Any, data: Any, expr: Expr | None = None) -> Expr:
        leaf, storage = _leaf(data), storage_of(data)
        if any(overlap(data, other.data) for other in self.written):
            raise OverlapsPendingWrite
        if expr is None:
            expr = Array(leaf, storage.strides if isinstance(storage, np.ndarray) else None)
        expr._node = leaf
        self._by_owner[id(owner)] = self._by_expr[id(expr)] = InputArray(owner, data, expr, leaf)
        return expr

    def of(self, base: Expr) -> InputArray | None:
        return self._by_expr.get(id(base))

    def note_write(self, base: Expr) -> None:
        if (memory := self.of(base)) is None:
            return
        self.write_counts[id(memory.owner)] += 1
        if memory not in self.written:
            if isinstance(storage := storage_of(memory.data), np.ndarray):
                host_arrays.check_writable(storage)
            self.written.append(memory)
            for other in self._by_owner.values():
                other.is_outdated |= other is not memory and overlap(memory.data, other.data)

    def start_again(self, kept: Iterable[tuple[Any, Any, Expr]] = ()) -> None:
        """The pending work has run. `kept` has the owner, data and expression of each array that views still show."""
        self._by_owner, self._by_expr, self.written = {}, {}, []
        for owner, data, expr in kept:
            self.add(owner, data, expr)


def copy_leaves(roots: Iterable[Node], only: set[int] | None) -> bool:
    """Give formulas that stay pending their own copies of the arrays that are about to change. True if there were any.

    `only` has the identities of those arrays, or is None if it may be any.
    """
    copies: dict[int, Any] = {}
    for node in topological(roots):
        is_exposed = type(node) is Varying and node.typed.is_input and not foreign.is_chunked(node.value)
        if is_exposed and (only is None or id(node.value) in only):
            if id(data := node.value) not in copies:
                copies[id(data)] = data, data.__deepcopy__({})
            node.value, node.__class__ = copies[id(data)][1], Copied
    return bool(copies)


class Copied(Varying):
    """A leaf whose array nothing else holds."""

    __slots__ = ()
