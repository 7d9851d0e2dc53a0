"""The rule for `np.bincount`. It looks at the keys for the result's length, and has the kernels check that length.

A replay therefore needs no look of its own. Where other keys would give another length, a kernel has a fault before
anything has changed, and the replay gives up. Once that has happened, the next replay counts into a table with room to
spare, and a host step cuts that to its length.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.constants import Varying
from exprc.array.expr import Expr
from exprc.array.numbers import revealed
from exprc.array.protocol import require
from exprc.engines.runner import runner_of
from exprc.errors import ArgumentError, ExprcError
from exprc.tracing.array_calls import operations
from exprc.tracing.array_calls.array_call import OwnOperation
from exprc.tracing.counting import operands
from exprc.tracing.host_calls import host_steps
from exprc.tracing.pending import concretization
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.python.rules.numpy_calls import fast_path
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import LazyArray, Method, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# The kernels check nothing, or that the keys are below the length, or also that the greatest key makes it so long.
_UNCHECKED, _BOUNDED, _EXACT = range(3)


@fast_path(np.bincount)
def _bincount(tracer: Tracer, x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x, weights, minlength = map(unwrap_computed, (x, weights, minlength))
    keys, least = operands.countable(tracer, x), revealed(minlength)
    if keys is not None and _takes(tracer, keys, weights, least) and (length := _length(tracer, x, int(least))):
        if not _has_varied(tracer, keys, length):
            return operations.apply(tracer, _COUNT, x, weights, int(least), length, _check_for(tracer, length, least))
        room = 1 << length.bit_length() + 1
        if not operands.is_better_left_to_numpy(tracer, keys, room):
            counts = operations.apply(tracer, _COUNT, x, weights, room, room, _BOUNDED)
            return operations.apply(tracer, _TRIM, counts, operations.apply(tracer, Method("max"), x), int(least))
    return MISSING


def _takes(tracer: Tracer, keys: Expr, weights: Any, minlength: Any) -> bool:
    if not (keys.ndim == 1 and np.can_cast(keys.dtype, np.intp) and operands.fit_as_weights(tracer, weights, keys)):
        return False
    is_length = (type(minlength) is int or isinstance(minlength, np.integer)) and int(minlength) >= 0
    has_dtype = weights is None or operands.has_float64(tracer)
    return is_length and has_dtype and not operands.is_better_left_to_numpy(tracer, keys, int(minlength))


def _has_varied(tracer: Tracer, keys: Expr, length: int) -> bool:
    """Return whether this call has had another length in an earlier recording, and a replay may now leave that open."""
    if tracer.recording is None or not host_steps.may_have_unsized(tracer) or operands.uses_registry(tracer):
        return False
    if tracer.fullgraph:  # Any later use of the open length, such as `len(counts)`, would be refused.
        return False
    return tracer.recording.guards.has_varied(length, f"np.bincount {tracer.line()} {keys.shape}")


def _check_for(tracer: Tracer, length: int, minlength: int) -> int:
    if operands.uses_registry(tracer):
        return _EXACT
    if tracer.recording is None:
        return _UNCHECKED
    return _BOUNDED if length == minlength else _EXACT


def _length(tracer: Tracer, x: Any, minlength: int) -> int | None:
    """Return the length of the result, or None to leave the call to NumPy, which raises for a negative key."""
    keys = lift_after_writes(tracer, x)
    greatest_possible = keys._node.dtype.limits[1]
    if keys.dtype.kind != "i" and greatest_possible < minlength:
        return minlength
    if tracer.body_depth:  # The keys of a loop's body have no values yet.
        return None
    if type(x) is LazyArray and tracer.recording is None and tracer.may_be_plain():
        concretization.make_readable(tracer, [x], "it calls np.bincount")  # Each call would compute the keys twice.
        keys = lift_after_writes(tracer, unwrap_computed(x))
    greatest = _greatest_key(tracer, keys)
    length = max(greatest + 1, minlength)
    return None if greatest > greatest_possible or operands.is_better_left_to_numpy(tracer, keys, length) else length


def _greatest_key(tracer: Tracer, keys: Expr) -> int:
    """Return the greatest key, where a negative one counts as unsigned and so is greater than its dtype allows.

    Without data it is 0, since any length has the same kernels.
    """
    array, unsigned = keys._node.value, f"u{keys.itemsize}"
    if type(keys._node) is Varying and type(array) is np.ndarray and not tracer.has_no_data():
        return int(array.view(unsigned).max())
    try:
        (storage,) = GraphLaunch(tracer, [keys.astype(unsigned).max()._node]).run_unrecorded()
        return 0 if tracer.has_no_data() else int(runner_of(tracer.engine()).backend.download(storage))
    except ExprcError:
        tracer.work.verify()  # If an operation before this one has failed, this raises NumPy's error for it.
        raise


def _count(build: ExprBuilder, keys: Expr, weights: Expr | None, minlength: int, length: int, check: int) -> Expr:
    terms = build.strong(1) if weights is None else weights.astype(np.float64)
    table, bins = build.full(length, 0, terms.dtype), keys.astype(np.uint64)  # No key must count from the end.
    error = ArgumentError("bad-argument", "the keys of np.bincount have changed while it ran.")
    if check == _EXACT:
        is_right = build.maximum(bins.max(), max(minlength - 1, 0)) == length - 1
        # This adds nothing, but has a fault unless the length is right, and does so before the counting starts.
        table = operands.added(build, table, build.strong(build.select(is_right, 0, length)), 0, is_checked=True)
        require(lambda: is_right, error, table._node)
    counts = operands.added(build, table, bins, terms, is_checked=check == _BOUNDED)
    if check == _BOUNDED:
        require(lambda: bins < length, error, counts._node)
    return counts


def _trim(counts: Any, greatest: Any, minlength: int) -> Any:
    return counts[: max(int(greatest) + 1, minlength)].copy()


_TRIM = OwnOperation("np.bincount", _trim)
_COUNT = OwnOperation("np.bincount", lambda keys, weights, minlength, *_: np.bincount(keys, weights, minlength), _count)
