"""Describes what a loop goes through by its length and its item at any position, so that no iterator is needed."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.numbers import revealed
from exprc.tracing.array_loops.outlines import UnmadeCall
from exprc.tracing.python import containers
from exprc.tracing.python.iteration import current
from exprc.tracing.values.proxies import to_real, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class Items(NamedTuple):
    """These are the items of a loop. The length and a position may be traced numbers."""

    length: Any  # It is None if they never end.
    at: Callable[[Any], Any]


ENDLESS = Items(None, lambda position: None)


def items_of(tracer: Tracer, iterable: Any) -> Items | None:
    """Return the items of an array or a range, or of `enumerate`, `zip` or `reversed` of those. Else return None."""
    iterable = unwrap_computed(iterable)
    if type(iterable) is range:
        return _range(tracer, iterable.start, iterable.stop, iterable.step)
    if tracer.takes_for_array(iterable):
        if not containers.has_known_shape(iterable) or not tracer.attribute(iterable, "ndim"):
            return None
        return Items(containers.length(tracer, iterable), functools.partial(_row, iterable))
    if type(iterable) is not UnmadeCall:
        return None
    function, args, kwargs = iterable
    if tracer.recording:
        tracer.recording.guards.add_for_function(function)
    if function is range and 1 <= len(args) <= 3 and not kwargs:
        return _range(tracer, *((0, *args) if len(args) == 1 else args))
    if function is itertools.count and len(args) <= 1 and not kwargs:
        start = _integer(tracer, args[0] if args else 0, only_pythons=True)
        return None if start is None else Items(None, lambda position: start + position)
    if function is enumerate and len(args) + len(kwargs) <= 2 and args and set(kwargs) <= {"start"}:
        inner, start = items_of(tracer, args[0]), _integer(tracer, (*args[1:], *kwargs.values(), 0)[0])
        if inner is None or start is None:
            return None
        return inner._replace(at=lambda position: (start + position, inner.at(position)))
    if function is reversed and len(args) == 1 and not kwargs and getattr(args[0], "function", range) is range:
        return _reversed(items_of(tracer, args[0]))
    if function is zip and args and set(kwargs) <= {"strict"} and type(kwargs.get("strict", False)) is bool:
        return _zipped(tracer, [items_of(tracer, argument) for argument in args], kwargs.get("strict", False))
    return None


def _row(array: Any, position: Any) -> Any:
    tracer = current()  # The call may have turned plain.
    return containers.item(tracer, array, position) if tracer else to_real(array)[to_real(position)]


def _integer(tracer: Tracer, value: Any, only_pythons: bool = False) -> Any:
    """Return the value as one of Python's integers, which may be traced, or None if it is no integer."""
    value = unwrap_computed(value)
    if type(to_real(value)) is int:
        return value
    is_numpys = isinstance(to_real(value), np.integer) and not only_pythons
    return tracer.tape.record(operator.index, value) if is_numpys else None


def _range(tracer: Tracer, start: Any, stop: Any, step: Any = 1) -> Items | None:
    start, stop, step = (_integer(tracer, bound) for bound in (start, stop, step))
    if start is None or stop is None or step is None or not (step := revealed(step)):
        return None
    length = stop if type(start) is int and start == 0 else stop - start
    if step != 1:
        length = -(-length // step)

    def at(position: Any) -> Any:
        offset = position if step == 1 else position * step
        return offset if type(start) is int and start == 0 else start + offset

    return Items(length, at)


def _reversed(inner: Items | None) -> Items | None:
    if inner is None:
        return None
    last = inner.length - 1
    return inner._replace(at=lambda position: inner.at(last - position))


def _zipped(tracer: Tracer, parts: list[Items | None], is_strict: bool) -> Items | None:
    known = [part for part in parts if part is not None]
    lengths = [part.length for part in known if part.length is not None]
    if len(known) < len(parts) or (is_strict and (len(lengths) < len(parts) or len(set(map(revealed, lengths))) > 1)):
        return None
    length = tracer.tape.compute(min, (lengths,), {}) if lengths else None
    return Items(length, lambda position: tuple([part.at(position) for part in known]))
