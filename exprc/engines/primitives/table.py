"""This is the process's table of kernels. It finds the one to run for a name, an engine and some arguments."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exprc.engines.primitives.signatures import Argument, Convention, dtype_set
from exprc.errors import ArgumentError, DTypeError
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.support import forks
from exprc.support.caches import cached_property

DEFAULT = "default"  # This is the `impl` of a kernel that names none.
ENTRY_POINTS = "exprc.kernels"


@dataclass(frozen=True, eq=False)
class Implementation:
    """An Implementation is one kernel, and a row of `exprc.kernels()`. If `dtypes` is None, it takes any."""

    name: str
    backend: str
    layout: str
    dtypes: tuple[str, ...] | None
    impl: str
    _function: Callable[..., Any] = field(repr=False)
    _convention: Convention = field(repr=False)
    _arguments: tuple[Argument, ...] = field(repr=False)
    # A kernel that is written in the DSL brings `jit` with it, because the tracer lies above this package.
    _compile: Callable[..., Callable[..., Any]] | None = field(default=None, repr=False)

    def _names_with_role(self, role: str) -> tuple[str, ...]:
        return tuple([argument.name for argument in self._arguments if argument.role == role])

    inputs = property(lambda self: self._names_with_role("input"))
    outputs = property(lambda self: self._names_with_role("output"))
    attributes = property(lambda self: self._names_with_role("attribute"))

    def __str__(self) -> str:
        return f"impl={self.impl!r} on {self.backend}, {self.layout} layout, {'/'.join(self.dtypes or ['any dtype'])}"

    @cached_property
    def _runnable(self) -> Callable[..., Any]:
        """This is what a call runs. It is kept, so that a compiled function keeps its replays."""
        return self._function if self._compile is None else self._compile(self._function)

    @cached_property
    def _signature(self) -> inspect.Signature:
        """This is the signature that callers see, which has no parameter for the engine."""
        parameters = inspect.signature(self._function).parameters
        return inspect.Signature([parameters[each.name] for each in self._arguments if each.role != "engine"])

    def _takes(self, given: Mapping[str, Any]) -> bool:
        """Return whether the arrays among these arguments have a layout and dtypes that the kernel allows."""
        own_dtypes = dtype_set(self.dtypes)
        for name, role, dtypes in self._arguments:
            if role not in ("input", "output") or (array := given.get(name)) is None:
                continue
            if not hasattr(array, "dtype"):
                raise DTypeError("not-an-array", f"{self.name}: {name} must be an array, not {type(array).__name__}.")
            if _is_strided(array) and self.layout != "any":
                return False
            if not _allows(dtypes or own_dtypes, as_dtype(array.dtype)):
                return False
        return True


def _is_strided(array: Any) -> bool:
    """Return whether an array or a tensor is anything but row-major. Only one in the host's memory can be."""
    memory = getattr(array, "_storage", array)
    return isinstance(memory, np.ndarray) and not memory.flags.c_contiguous


def _allows(dtypes: frozenset[DType] | None, dtype: DType) -> bool:
    return dtypes is None or dtype in dtypes


# Under each name, the most specific kernel comes first. Among equals, the latest does.
_registered: dict[str, list[Implementation]] = {}


def add(new: Implementation) -> None:
    """Put a kernel in the table, and warn if an earlier one is registered for some of the same calls."""
    known = _registered.get(new.name, [])
    duplicates = [old for old in known if _are_duplicates(old, new)]
    if duplicates:
        warnings.warn(f"{new.name} already has a kernel for {duplicates[0]}. The new one wins.", stacklevel=3)
    replaced = [old for old in duplicates if old.dtypes == new.dtypes]  # The others may still serve other dtypes.
    kept = [old for old in known if old not in replaced]
    _registered[new.name] = sorted([new, *kept], key=_generality)


def _are_duplicates(old: Implementation, new: Implementation) -> bool:
    share_dtypes = old.dtypes == new.dtypes or not set(old.dtypes or ()).isdisjoint(new.dtypes or ())
    return share_dtypes and (old.backend, old.layout, old.impl) == (new.backend, new.layout, new.impl)


def _generality(kernel: Implementation) -> tuple[bool, ...]:
    return kernel.backend == "any", kernel.layout == "any", kernel.dtypes is None


def kernels() -> list[Implementation]:
    """Return every implementation: exprc's own, the program's, and those of installed packages."""
    _load_entry_points()
    return [implementation for name in sorted(_registered) for implementation in _registered[name]]


@functools.cache
def _load_entry_points() -> None:
    """Import the modules that installed packages name, which registers their kernels."""
    from importlib import metadata  # This is slow to import.

    for point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            forks.wait_for_imports_of(point.module)
            point.load()
        except Exception as error:
            warnings.warn(f"the kernels of {point.value} are left out: {type(error).__name__}: {error}", stacklevel=2)


def only_built_in(name: str) -> bool:
    """Return whether the engine's own method is the only default kernel of this name."""
    return [kernel._convention for kernel in _registered[name] if kernel.impl == DEFAULT] == ["built in"]


def resolve(
    name: str, backend: str, impl: str | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Implementation, dict[str, Any]]:
    """Return the first kernel that takes these arguments, and the arguments under its parameters' names."""
    _load_entry_points()
    if not isinstance(name, str) or name not in _registered:
        raise ArgumentError("no-kernel", f"no kernel is called {name!r}. There are {', '.join(sorted(_registered))}.")
    first_mismatch = None
    for candidate in _candidates(name, backend, impl):
        try:
            given = candidate._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            first_mismatch = first_mismatch or f"{name}({', '.join(candidate._signature.parameters)}): {error}."
            continue
        if candidate._convention == "built in" or candidate._takes(given):
            return candidate, given
    if first_mismatch:
        raise DTypeError("bad-argument", first_mismatch)
    raise _no_kernel(name, backend, impl, [*args, *kwargs.values()])


def _candidates(name: str, backend: str, impl: str | None) -> Iterator[Implementation]:
    """Yield the kernels that may serve a call. Without `impl`, the default ones come before any other."""
    on_backend = [kernel for kernel in _registered[name] if kernel.backend in (backend, "any")]
    preferred = DEFAULT if impl is None else impl
    yield from (kernel for kernel in on_backend if kernel.impl == preferred)
    if impl is None:
        yield from (kernel for kernel in on_backend if kernel.impl != DEFAULT)


def _no_kernel(name: str, backend: str, impl: str | None, values: list[Any]) -> ArgumentError:
    arrays = [value for value in values if hasattr(value, "dtype")]
    dtypes = [f"strided {array.dtype!s}" if _is_strided(array) else str(array.dtype) for array in arrays]
    wanted = f"{backend} takes these arrays ({', '.join(dtypes)})"
    if impl:
        wanted += f" with impl={impl!r}"
    offered = "; ".join(map(str, _registered[name]))
    return ArgumentError("no-kernel", f"no {name} for the backend {wanted}. It has: {offered}.")
