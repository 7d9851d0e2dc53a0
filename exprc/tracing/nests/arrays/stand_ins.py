"""Says where a function of `library/vectors.py` takes the place of NumPy's, and inlines it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.ir.serial.builder import literal
from exprc.tracing.nests.arrays import formulas, memory
from exprc.tracing.nests.library import vectors
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.values import Array, Formula, Known, Number, Unsupported, Value

Rule = Callable[..., Value]

MAX_LENGTH = 512  # Beyond this, the cost of calling NumPy matters little.
_LEFT = Known("left")
_ORDERED = (np.float64, np.float32, np.int64, np.int32, np.uint8)


def _vector(nest: Nest, value: Value, kinds: tuple[type, ...], longest: float = MAX_LENGTH) -> Array:
    if not (isinstance(value, Array | Formula) and len(value.shape) == 1 and (value.kind in kinds or not kinds)):
        raise Unsupported("it needs a vector of another dtype")
    if not nest.loop_depth or memory.estimated_size(nest, value.shape) > longest:
        raise Unsupported("NumPy is as quick")
    return memory.materialised(nest, value)


def _inlined(nest: Nest, function: Any, *arguments: Value) -> Value:
    """Inline the function. Its loops are not the user's, so they do not make the nest look like scalar work."""
    before = copy.copy(nest.tally)
    result = nest.compute_by(function, *arguments)
    before.host_steps, nest.tally = nest.tally.host_steps, before
    return result


def _one_pass(nest: Nest, function: Any, vector: Array, *others: Value) -> Value:
    formulas.count_operation(nest, vector.shape)
    return _inlined(nest, function, vector, *others)


def _of_vector(function: Any, *kinds: type, longest: float = MAX_LENGTH) -> Rule:
    return lambda nest, a, /: _one_pass(nest, function, _vector(nest, a, kinds, longest))


def under_mask(nest: Nest, source: Value, mask: Value) -> Value:
    vector = _vector(nest, source, ())
    picked = _one_pass(nest, vectors.under_mask, vector, _vector(nest, mask, (np.bool_,)))
    assert isinstance(picked, Array)
    nest.code.estimates[picked.shape[0]] = memory.estimated_size(nest, vector.shape)  # A made-up mask is all true.
    return picked


def _cross(nest: Nest, a: Value, b: Value, /) -> Value:
    first, second = (_vector(nest, each, (np.float64,)) for each in (a, b))
    if memory.estimated_size(nest, first.shape) != 3 or memory.estimated_size(nest, second.shape) != 3:
        raise Unsupported("it takes the cross product of vectors in a plane")
    return _one_pass(nest, vectors.cross, first, second)


def _search_sorted(nest: Nest, a: Value, v: Value, side: Value = _LEFT) -> Value:
    vector = _vector(nest, a, (np.float64, np.int64), np.inf)
    if not (isinstance(v, Number) and v.kind in (int, float, np.int64, np.float64) and isinstance(side, Known)):
        raise Unsupported("it searches for something other than one number")
    formulas.count_operation(nest, (literal(1),))
    return _inlined(nest, vectors.search_sorted, vector, v, side)


# Nothing else finds these without a call whose result is a tuple, so they serve for any length.
nonzero = _of_vector(vectors.nonzero, longest=np.inf)

METHODS: dict[str, Rule] = {
    "nonzero": nonzero,
    "cumsum": _of_vector(vectors.running_sum, np.float64, np.float32, np.int64),
    "searchsorted": _search_sorted,
}
RULES: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in METHODS.items()},
    np.flatnonzero: _of_vector(vectors.flat_nonzero),
    np.sort: _of_vector(vectors.in_order, *_ORDERED, longest=vectors.FEW),
    np.median: _of_vector(vectors.middle, *_ORDERED, longest=vectors.FEW),
    np.cross: _cross,
}
