"""Gives the arguments of a serial kernel, each with the source by which a replay gets it.

A kernel takes the functions that it has inlined, and their cells, in case Python has to resume. One that the call has
made has no source, and may hold proxies. A nest never assigns to a cell, so it gets a copy.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.tracing.replay.sources import Sources, Unrecordable, comma_separated
from exprc.tracing.values.introspection import MISSING, cell_value
from exprc.tracing.values.proxies import unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_DEPTH = 8  # This ends the copying of a function that closes over itself.


class Argument(NamedTuple):
    value: Any
    source: str


def with_sources(tracer: Tracer, values: Sequence[Any]) -> list[Argument] | None:
    """Return the arguments for these values, or None unless a replay could get them all."""
    if tracer.recording is None:
        return None
    try:
        return [_passed(tracer, tracer.recording.sources, value, 0) for value in values]
    except Unrecordable:
        return None


def _passed(tracer: Tracer, sources: Sources, value: Any, depth: int) -> Argument:
    kind, constant = type(value := unwrap_computed(value)), sources.constant
    is_own_cell = kind is types.CellType and id(value) not in tracer.outside_cells
    is_own_function = kind is types.FunctionType and value in tracer.local_objects and not value.__kwdefaults__
    if depth == MAX_DEPTH or not (is_own_cell or is_own_function):
        return Argument(tracer.real(tracer.work.present(value)), sources.of(value))
    if is_own_cell:
        if (contents := cell_value(value)) is MISSING:
            return Argument(types.CellType(), f"{constant(kind)}()")
        inner = _passed(tracer, sources, contents, depth + 1)
        return Argument(types.CellType(inner.value), f"{constant(kind)}({inner.source})")
    cells = [_passed(tracer, sources, cell, depth + 1) for cell in value.__closure__ or ()]
    defaults = _passed(tracer, sources, value.__defaults__, depth + 1)
    copy = types.FunctionType(value.__code__, value.__globals__, None, defaults.value, tuple([x.value for x in cells]))
    parts = constant(value.__code__), sources.of(value.__globals__), "None", defaults.source
    return Argument(copy, f"{constant(kind)}({comma_separated(parts)}({comma_separated(x.source for x in cells)}))")
