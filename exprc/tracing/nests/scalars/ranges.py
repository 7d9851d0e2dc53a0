"""Compiles a call of `range`."""

from __future__ import annotations

from exprc.ir.serial.builder import ONE, ZERO, literal
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars.conversions import as_index
from exprc.tracing.nests.values import Range, Unsupported, Value


def range_of(nest: Nest, *arguments: Value) -> Range:
    if not 1 <= len(arguments) <= 3:
        raise Unsupported(f"it calls range with {len(arguments)} arguments")
    code, bounds = nest.code, [as_index(nest, argument) for argument in arguments]
    start, stop, step = (ZERO, bounds[0], ONE) if len(bounds) == 1 else (*bounds, ONE)[:3]
    nest.check(code("not_equal", step, 0))
    is_rising = code("greater", step, 0)
    low, high = code("where", is_rising, start, stop), code("where", is_rising, stop, start)
    count = code("maximum", nest.checked("subtract", high, low), 0)
    if step not in (ONE, literal(-1)):
        pace = nest.checked("multiply", step, code("where", is_rising, 1, -1))
        later_items = code("quotient", code("subtract", count, 1), pace)
        count = code("where", code("equal", count, 0), 0, code("add", later_items, 1))
    return Range(start, stop, step, count)
