"""Lets one of NumPy's integers be a size where it means just what Python's would: in a subscript or a shape.

Anywhere else its dtype may count, so it is pinned.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.numbers import TracedNumber
from exprc.tracing.values.proxies import Method

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# These say which of a function's positional arguments are a subscript or a shape.
_PLACES: dict[Any, slice] = {
    **dict.fromkeys((operator.getitem, operator.setitem, np.reshape, np.broadcast_to), slice(1, 2)),
    **dict.fromkeys((np.zeros, np.ones, np.empty, np.full), slice(1)),
    Method("reshape"): slice(1, None),
}


def as_python_integers(tracer: Tracer, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments with Python's integers for the traced ones of NumPy's in those places."""

    def converted(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(converted, value))
        if type(value) is slice:
            return slice(*converted((value.start, value.stop, value.step)))
        if type(value) is not TracedNumber or value._is_data or not isinstance(value._value, np.generic):
            return value
        return tracer.tape.record(operator.index, value) if value._value.dtype.kind in "iu" else value

    places = range(len(args))[_PLACES.get(function, slice(0))]
    return tuple([converted(value) if place in places else value for place, value in enumerate(args)])
