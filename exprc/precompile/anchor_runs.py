"""Makes the call that an anchor declares, on an engine without data, in each way that could select other kernels."""

import contextlib
import inspect
import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from exprc import InitSpec, Spec, jit
from exprc.array import trees
from exprc.config import serial_collectors
from exprc.dsl.anchors import Anchor
from exprc.engines.cpu.engine import default_engine
from exprc.ir.graph.dtypes import as_dtype
from exprc.precompile import modes
from exprc.precompile.backward import run_gradients
from exprc.precompile.dry_engine import DryEngine

# Up to this many different lengths are set to 1 in every combination. More are set to 1 one at a time.
MOST_LENGTHS_COMBINED = 6


def owner_of(anchor: Anchor) -> Any:
    """Return the function or class that names an anchor. For an anchored instance, that is its class."""
    return anchor.target if hasattr(anchor.target, "__qualname__") else type(anchor.target)


def place_of(anchor: Anchor) -> str:
    """Return the name that the manifest and messages give an anchor."""
    owner = owner_of(anchor)
    return f"{owner.__module__}.{owner.__qualname__}"


def ignoring_errors_if(is_a_guess: bool) -> contextlib.AbstractContextManager[None]:
    """A call that the user has not declared is only our guess, so it may fail."""
    return contextlib.suppress(Exception) if is_a_guess else contextlib.nullcontext()


def run_anchor(anchor: Anchor, dtype: str, is_asked: bool, resized: bool) -> None:
    """Make the call in the mode that its layers are in, and then in the other modes.

    `dtype` stands in for float32. Unless the user has asked for that dtype, a mode that fails gives no warning.
    The call has the declared shapes, or with `resized` those shapes with lengths changed to 1 and from 1.
    """
    engine = DryEngine()
    token = default_engine.set(engine)
    try:
        function = _as_callable(anchor.target, {"engine": engine, "dtype": as_dtype(dtype).numpy})
        _run_at_each_shape(anchor, function, engine, dtype, resized)
        # The first call may have built a layer, so the layers are looked for only now.
        models = modes.models_within_reach(function, anchor.args, anchor.kwargs)
        with modes.keeping_modes(models):
            for mode in modes.other_modes(models):
                try:
                    _run_at_each_shape(anchor, function, engine, dtype, resized)
                except Exception as error:  # A layer may take other arguments in this mode, which another anchor gives.
                    if is_asked:
                        why = f"{type(error).__name__}: {error}"
                        message = f"an anchor of {place_of(anchor)} is left out in {mode} mode: {why}"
                        warnings.warn(message, stacklevel=1)
    finally:
        default_engine.reset(token)


def _run_at_each_shape(anchor: Anchor, function: Any, engine: DryEngine, dtype: str, resized: bool) -> None:
    """A length of 1 can change where kernels are cut, so each declared length is tried both at 1 and above it."""
    values = list[Any]()
    structure = trees.flatten((anchor.args, anchor.kwargs), values)

    def argument(value: Any, changes: Mapping[int, int], as_array: bool) -> Any:
        if not isinstance(value, Spec):
            return value
        shape = tuple([changes.get(length, length) for length in value.shape])
        stored = dtype if value.dtype == "float32" else value.dtype
        tensor = engine.create_tensor(shape, dtype=stored, init=InitSpec.uninitialized())
        return np.zeros(shape, tensor.dtype) if as_array else tensor

    def arguments(changes: Mapping[int, int], as_array: bool) -> Any:
        return trees.unflatten(structure, iter([argument(value, changes, as_array) for value in values]))

    specs = [value for value in values if isinstance(value, Spec)]
    for changes in _changes_of_lengths(specs) if resized else [{}]:
        # For NumPy's arrays a result may be a view or be laid out in another order, which takes other kernels.
        args, kwargs = arguments(changes, as_array=True)
        with ignoring_errors_if(is_a_guess=True):
            jit(function, engine=engine)(*args, **kwargs)
        if any(serial_collectors) and not anchor.grad:  # It is one scalar nest, which takes no tensors.
            continue
        args, kwargs = arguments(changes, as_array=False)
        with ignoring_errors_if(is_a_guess=bool(changes)):
            jit(function, engine=engine)(*args, **kwargs)
            if anchor.grad:
                run_gradients(engine, function, args, kwargs)


def _changes_of_lengths(specs: Sequence[Spec]) -> Iterator[dict[int, int]]:
    """Yield what to put in place of declared lengths: 1 for each set of them, and a new length for those that are 1."""
    declared = {length for spec in specs for length in spec.shape}
    lengths = sorted(length for length in declared if length > 1)
    longer_ones = {1: next(length for length in itertools.count(5) if length not in declared)}
    largest = len(lengths) if len(lengths) <= MOST_LENGTHS_COMBINED else 1
    for count in range(largest + 1):
        for chosen in itertools.combinations(lengths, count):
            if chosen:
                yield dict.fromkeys(chosen, 1)
            if 1 in declared:
                yield dict.fromkeys(chosen, 1) | longer_ones


def _as_callable(target: Any, offered: dict[str, Any]) -> Any:
    """A class, or a method's class, is instantiated with no arguments but those `offered` that it takes."""

    def instantiate(kind: Any) -> Any:
        accepted = inspect.signature(kind).parameters
        return kind(**{name: value for name, value in offered.items() if name in accepted})

    if isinstance(target, type):
        return instantiate(target)
    is_method = hasattr(target, "__qualname__") and next(iter(inspect.signature(target).parameters), None) == "self"
    if not is_method:
        return target
    owner: Any = sys.modules[target.__module__]
    for name in target.__qualname__.split(".")[:-1]:
        owner = getattr(owner, name)
    return target.__get__(instantiate(owner))
