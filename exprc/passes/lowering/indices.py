"""Indices as linear expressions of a kernel's loop variables and of the values that it computes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias


class Index:
    """An Index is `offset`, plus multiples of loop variables, plus multiples of the kernel's values.

    `loops` maps a loop's number to its multiple, and `terms` maps an instruction's number to its multiple. A multiple
    that is 0 keeps its entry: which entries exist follows from the graph, and never from its sizes.

    The index is meaningful only where all its `conditions` hold, which are instructions too. A load or a store at the
    index is skipped elsewhere. An index is equal only to itself.
    """

    __slots__ = ("conditions", "loops", "offset", "terms")

    def __init__(
        self, loops: dict[int, int], terms: dict[int, int], offset: int = 0, conditions: tuple[int, ...] = ()
    ) -> None:
        self.loops = loops
        self.terms = terms
        self.offset = offset
        self.conditions = conditions

    def only_where(self, *conditions: int) -> Index:
        """Return the same index with more conditions."""
        return Index(self.loops, self.terms, self.offset, (*self.conditions, *conditions))


ZERO = Index({}, {})

# A Place has an index for each axis of a node. Broadcasting passes indices down unchanged, so whatever gives meaning
# to an axis of length 1 must ignore its index, as `addressing.flat_index` does.
Place: TypeAlias = tuple[Index, ...]


def linear(multiples: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """Return `offset` plus each index times its factor. The sum has the conditions of them all."""
    loops: dict[int, int] = {}
    terms: dict[int, int] = {}
    conditions: tuple[int, ...] = ()
    for index, factor in multiples:
        for loop, stride in index.loops.items():
            loops[loop] = loops.get(loop, 0) + stride * factor
        for term, stride in index.terms.items():
            terms[term] = terms.get(term, 0) + stride * factor
        offset += index.offset * factor
        conditions += index.conditions
    return Index(loops, terms, offset, tuple(dict.fromkeys(conditions)))
