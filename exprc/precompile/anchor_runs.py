"""Makes the call that an anchor declares, on an engine without data, in each way that could select other kernels."""

import contextlib
import inspect
import itertools
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from exprc import InitSpec, Spec, jit
from exprc.array import trees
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


def run_anchor(anchor: Anchor, dtype: str, is_asked: bool) -> None:
    """Make the call in the mode that its layers are in, and then in the other modes.

    `dtype` stands in for float32. Unless the user has asked for that dtype, a mode that fails gives no warning.
    """
    engine = DryEngine()
    token = default_engine.set(engine)
    try:
        function = _as_callable(anchor.target, {"engine": engine, "dtype": as_dtype(dtype).numpy})
        _run_at_each_shape(anchor, function, engine, dtype)
        # The first call may have built a layer, so the layers are looked for only now.
        models = modes.models_within_reach(function, anchor.args, anchor.kwargs)
        with modes.keeping_modes(models):
            for mode in modes.other_modes(models):
                try:
                    _run_at_each_shape(anchor, function, engine, dtype)
                except Exception as error:  # A layer may take other arguments in this mode, which another anchor gives.
                    if is_asked:
                        why = f"{type(error).__name__}: {error}"
                        message = f"an anchor of {place_of(anchor)} is left out in {mode} mode: {why}"
                        warnings.warn(message, stacklevel=1)
    finally:
        default_engine.reset(token)


def _run_at_each_shape(anchor: Anchor, function: Any, engine: DryEngine, dtype: str) -> None:
    """A length of 1 can change where kernels are cut, so each of the declared lengths is also tried at 1."""
    values = list[Any]()
    structure = trees.flatten((anchor.args, anchor.kwargs), values)

    def argument(value: Any, set_to_one: Sequence[int], as_array: bool) -> Any:
        if not isinstance(value, Spec):
            return value
        shape = tuple([1 if length in set_to_one else length for length in value.shape])
        stored = dtype if value.dtype == "float32" else value.dtype
        tensor = engine.create_tensor(shape, dtype=stored, init=InitSpec.uninitialized())
        return np.zeros(shape, tensor.dtype) if as_array else tensor

    def arguments(set_to_one: Sequence[int], as_array: bool) -> Any:
        return trees.unflatten(structure, iter([argument(value, set_to_one, as_array) for value in values]))

    for set_to_one in _subsets_of_lengths([value for value in values if isinstance(value, Spec)]):
        args, kwargs = arguments(set_to_one, as_array=False)
        with ignoring_errors_if(is_a_guess=bool(set_to_one)):
            jit(function, engine=engine)(*args, **kwargs)
            if anchor.grad:
                run_gradients(engine, function, args, kwargs)
        # For NumPy's arrays a result may be a view or be laid out in another order, which takes other kernels.
        args, kwargs = arguments(set_to_one, as_array=True)
        with ignoring_errors_if(is_a_guess=True):
            jit(function, engine=engine)(*args, **kwargs)


def _subsets_of_lengths(specs: Sequence[Spec]) -> Iterator[tuple[int, ...]]:
    """Yield the sets of lengths to try at 1, beginning with the empty one."""
    lengths = sorted({length for spec in specs for length in spec.shape if length > 1})
    largest = len(lengths) if len(lengths) <= MOST_LENGTHS_COMBINED else 1
    for count in range(largest + 1):
        yield from itertools.combinations(lengths, count)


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
