"""Writes a kernel's body: numbers its values, expands composite ops, and turns indices into addresses."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op import Term as ExpansionTerm
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Instruction


class Term(NamedTuple):
    """A value of the body."""

    number: int
    dtype: DType


class Index:
    """`offset`, plus multiples of loop variables and of body values. It is meaningful only where all `guards` hold.

    A multiple that is 0 keeps its entry: which entries exist follows from the graph, and never from its sizes.
    """

    __slots__ = ("guards", "loops", "offset", "terms")

    def __init__(
        self, loops: dict[int, int], terms: dict[int, int], offset: int = 0, guards: tuple[int, ...] = ()
    ) -> None:
        self.loops = loops
        self.terms = terms
        self.offset = offset
        self.guards = guards

    def guarded(self, *conditions: Term) -> Index:
        return Index(self.loops, self.terms, self.offset, (*self.guards, *(term.number for term in conditions)))


ZERO = Index({}, {})


def linear(multiples: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    loops: dict[int, int] = {}
    terms: dict[int, int] = {}
    guards: tuple[int, ...] = ()
    for index, factor in multiples:
        for loop, stride in index.loops.items():
            loops[loop] = loops.get(loop, 0) + stride * factor
        for term, stride in index.terms.items():
            terms[term] = terms.get(term, 0) + stride * factor
        offset += index.offset * factor
        guards += index.guards
    return Index(loops, terms, offset, tuple(dict.fromkeys(guards)))


class Body:
    def __init__(self) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.addresses: list[Index] = []
        self.sizes: list[int] = []

    def emit(self, op: str, dtype: DType, operands: Iterable[int] = (), detail: Any = None) -> Term:
        instruction = Instruction(op, dtype, tuple(operands), detail)
        return Term(self.instructions.setdefault(instruction, len(self.instructions)), dtype)

    def __call__(self, op: str, *operands: ExpansionTerm | float) -> Term:
        """An op of the op table, on operands that already have the dtypes it takes."""
        dtype = next(x.dtype for x in operands[op == "where" :] if isinstance(x, Term))
        terms = [x if isinstance(x, Term) else self.emit("literal", dtype, (), repr(x)) for x in operands]
        expansion = OPS[op].expansion
        if expansion and isinstance(expanded := expansion(self, dtype, *terms), Term):
            return expanded
        return self.emit(op, BOOL if op in COMPARISONS else dtype, [term.number for term in terms])

    def convert(self, operand: Any, dtype: DType) -> Term:
        term: Term = operand
        return term if term.dtype is dtype else self.emit("convert", dtype, [term.number])

    def size(self, value: int) -> Term:
        return self.emit("size", INT64, (), self._size_number(value))

    def _size_number(self, value: int) -> int:
        self.sizes.append(value)
        return len(self.sizes) - 1

    def all(self, conditions: Iterable[int]) -> int:
        return self.emit("all", BOOL, conditions).number

    def address(self, index: Index) -> tuple[int, int]:
        """The address for the index's loops, and the combine of its other terms."""
        self.addresses.append(index)
        sizes = tuple([self._size_number(stride) for stride in index.terms.values()])
        return len(self.addresses) - 1, self.emit("combine", INT64, index.terms, sizes).number

    def value_of(self, index: Index) -> Term:
        address, rest = self.address(index)
        position = self.emit("position", INT64, (), address)
        return self("add", position, Term(rest, INT64)) if index.terms else position
