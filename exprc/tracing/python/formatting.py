"""Turns values into text, for f-strings, `%`, `str` and `print`.

Code that only prints an array needs a copy of its values and no barrier, and loses no gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.numbers import TracedNumber
from exprc.tracing.pending import concretization
from exprc.tracing.python import containers, iteration
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray, is_immutable, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_PRINTED_ITEMS = 1000  # A list or a tuple of this length is left to Python.


def formatted(tracer: Tracer, value: Any, conversion: Callable[[Any], str] | None, specification: str) -> str:
    """Return the text of one field of an f-string."""

    def text(shown: Any) -> str:
        return format(conversion(shown) if conversion else shown, specification)

    copy = printable_copy(tracer, value)
    if copy is MISSING:
        return str(tracer.run_unseen(f"it formats a {type(value).__name__}", text, value))
    return text(copy)


def printable_copy(tracer: Tracer, value: Any) -> Any:
    """Return a real copy that prints as the value would, or MISSING if printing it could run the user's code."""
    value = unwrap_computed(value)
    kind = type(value)
    if kind is TracedNumber or (tracer.takes_for_array(value) and not tracer.is_foreign(value)):
        if (kind is np.ndarray and value.dtype.hasobject) or (kind is LazyArray and value._library is not None):
            return MISSING
        return concretization.value_of(tracer, value, "it prints an array's value", only_looks=True)
    if kind in (list, tuple):
        items = [printable_copy(tracer, item) for item in iteration.listed(tracer, value)[:MAX_PRINTED_ITEMS]]
        return MISSING if len(items) == MAX_PRINTED_ITEMS or any(item is MISSING for item in items) else kind(items)
    if kind is dict and value in tracer.local_objects:
        pairs = printable_copy(tracer, tracer.local_objects.add([*value.items()]))
        return MISSING if pairs is MISSING else dict(pairs)
    return containers.as_key(tracer, value) if is_immutable(value) else MISSING
