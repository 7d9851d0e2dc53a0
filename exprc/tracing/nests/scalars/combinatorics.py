"""Works out which items `itertools.product` and `itertools.combinations` give at a position."""

from __future__ import annotations

from collections.abc import Sequence

from exprc.ir.graph.dtypes import FLOAT64, INT64
from exprc.ir.serial.kernel import Operand
from exprc.tracing.nests.nest import Nest

_MOST_ITEMS = 1 << 24  # With more, a rounded root could name the wrong pair.


def digits(nest: Nest, position: Operand, counts: Sequence[Operand]) -> list[Operand]:
    """Return a position in each of the sequences with these lengths, of which the last changes fastest."""
    code, places = nest.code, []
    for count in reversed(counts[1:]):
        higher = code("quotient", position, count)
        places.append(code("exact_subtract", position, code("exact_multiply", higher, count)))
        position = higher
    return [position, *reversed(places)]


def _triangle(nest: Nest, count: Operand) -> Operand:
    return nest.code("right_shift", nest.code("multiply", count, nest.code("subtract", count, 1)), 1)


def pair_count(nest: Nest, count: Operand) -> Operand:
    nest.check(nest.code("less", count, _MOST_ITEMS))
    return _triangle(nest, count)


def pair_at(nest: Nest, position: Operand, count: Operand) -> list[Operand]:
    """Return the positions of a pair's two items. Counted from the end, the pairs form the rows of a triangle."""
    code, last = nest.code, nest.code("subtract", count, 1)
    from_end = code("subtract", code("subtract", _triangle(nest, count), 1), position)
    root = code("sqrt", code.convert(code("add", code("multiply", from_end, 8), 1), FLOAT64))
    row = code("right_shift", code("add", code.compute("truncate", INT64, root), 1), 1)
    column = code("subtract", from_end, _triangle(nest, row))
    return [code("subtract", last, row), code("subtract", last, column)]
