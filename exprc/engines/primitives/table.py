"""The kernel registry: from a name, an engine and some arrays to an implementation."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from exprc.engines.primitives.signatures import Argument, dtype_set, read_signature
from exprc.errors import ArgumentError, DTypeError
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.support import forks
from exprc.support.caches import cached_property

Function = TypeVar("Function", bound=Callable[..., Any])

BACKENDS, LAYOUTS = ("any", "cpu", "gpu"), ("any", "row-major")
DEFAULT = "default"
ENTRY_POINTS = "exprc.kernels"


@dataclass(frozen=True, eq=False)
class Implementation:
    """A row of `exprc.kernels()`. `dtypes` is None for any."""

    name: str
    backend: str
    layout: str
    dtypes: tuple[str, ...] | None
    impl: str
    _function: Callable[..., Any] = field(repr=False)
    _form: str = field(repr=False)
    _arguments: tuple[Argument, ...] = field(repr=False)

    def _named(self, role: str) -> tuple[str, ...]:
        return tuple([argument.name for argument in self._arguments if argument.role == role])

    inputs = property(lambda self: self._named("input"))
    outputs = property(lambda self: self._named("output"))
    attributes = property(lambda self: self._named("attribute"))

    def __str__(self) -> str:
        return f"impl={self.impl!r} on {self.backend}, {self.layout} layout, {'/'.join(self.dtypes or ['any dtype'])}"

    @cached_property
    def _signature(self) -> inspect.Signature:
        """As callers see it."""
        parameters = inspect.signature(self._function).parameters
        return inspect.Signature([parameters[x.name] for x in self._arguments if x.role != "engine"])

    def _takes(self, given: Mapping[str, Any]) -> bool:
        own = dtype_set(self.dtypes)
        for name, role, dtypes in self._arguments:
            if role in ("input", "output") and (array := given.get(name)) is not None:
                if not hasattr(array, "dtype"):
                    raise DTypeError(
                        "not-an-array", f"{self.name}: {name} must be an array, not {type(array).__name__}."
                    )
                if (_is_strided(array) and self.layout != "any") or not _allows(dtypes or own, as_dtype(array.dtype)):
                    return False
        return True


def _is_strided(array: Any) -> bool:
    memory = getattr(array, "_storage", array)
    return isinstance(memory, np.ndarray) and not memory.flags.c_contiguous


def _allows(dtypes: frozenset[DType] | None, dtype: DType) -> bool:
    return dtypes is None or dtype in dtypes


# By name, the most specific first and, among equals, the latest.
_registered: dict[str, list[Implementation]] = {}


def register_kernel(
    name: str,
    *,
    backend: str | None = None,
    dtypes: Any = None,
    layout: str = "any",
    impl: str = DEFAULT,
    arguments: Mapping[str, Mapping[str, Any]] | None = None,
) -> Callable[[Function], Function]:
    """Make a function an implementation of the primitive `name`, which `engine.call` runs. See docs/kernels.md."""
    if not (isinstance(name, str) and isinstance(impl, str) and name and impl):
        raise ArgumentError("bad-kernel", 'a kernel\'s name and impl are text, as in @exprc.register_kernel("name").')
    for option, value, values in (("backend", backend or "any", BACKENDS), ("layout", layout, LAYOUTS)):
        if value not in values:
            raise ArgumentError("bad-kernel", f"{option} must be one of {', '.join(values)}, not {value!r}.")
    chosen = dtype_set(dtypes)

    def register(function: Function) -> Function:
        form, read = read_signature(function, arguments or {})
        if form == "array" and backend not in (None, "cpu"):
            raise ArgumentError("bad-kernel", f"{name} takes NumPy arrays, so its backend can only be 'cpu'.")
        names = None if chosen is None else tuple(sorted(dtype.name for dtype in chosen))
        add(
            Implementation(
                name, "cpu" if form == "array" else backend or "any", layout, names, impl, function, form, read
            )
        )
        return function

    return register


def add(new: Implementation) -> None:
    def is_duplicate(old: Implementation) -> bool:
        shared = old.dtypes == new.dtypes or not set(old.dtypes or ()).isdisjoint(new.dtypes or ())
        return shared and (old.backend, old.layout, old.impl) == (new.backend, new.layout, new.impl)

    known = _registered.get(new.name, [])
    duplicates = list(filter(is_duplicate, known))
    if duplicates:
        warnings.warn(f"{new.name} already has a kernel for {duplicates[0]}. The new one wins.", stacklevel=3)
    kept = [old for old in known if not (old in duplicates and old.dtypes == new.dtypes)]
    _registered[new.name] = sorted(
        [new, *kept], key=lambda x: (x.backend == "any", x.layout == "any", x.dtypes is None)
    )


def kernels() -> list[Implementation]:
    """Every implementation: exprc's own, the program's, and those of installed packages."""
    _load_entry_points()
    return [implementation for name in sorted(_registered) for implementation in _registered[name]]


@functools.cache
def _load_entry_points() -> None:
    """Importing a module registers its kernels."""
    from importlib import metadata

    for point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            forks.wait_for_imports_of(point.module)
            point.load()
        except Exception as error:
            warnings.warn(f"the kernels of {point.value} are left out: {type(error).__name__}: {error}", stacklevel=2)


def only_built_in(name: str) -> bool:
    return [x._form for x in _registered[name] if x.impl == DEFAULT] == ["built in"]


def resolve(
    name: str, backend: str, impl: str | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Implementation, dict[str, Any]]:
    """With the arguments by name. Without `impl`, the default one comes before any other."""
    _load_entry_points()
    if not isinstance(name, str) or name not in _registered:
        raise ArgumentError("no-kernel", f"no kernel is called {name!r}. There are {', '.join(sorted(_registered))}.")
    complaint = None
    for candidate in _candidates(name, backend, impl):
        try:
            given = candidate._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            complaint = complaint or f"{name}({', '.join(candidate._signature.parameters)}): {error}."
            continue
        if candidate._form == "built in" or candidate._takes(given):
            return candidate, given
    if complaint:
        raise DTypeError("bad-argument", complaint)
    dtypes = ", ".join(
        "strided " * _is_strided(x) + str(x.dtype) for x in (*args, *kwargs.values()) if hasattr(x, "dtype")
    )
    wanted = f"{backend} takes these arrays ({dtypes})" + (f" with impl={impl!r}" if impl else "")
    raise ArgumentError(
        "no-kernel", f"no {name} for the backend {wanted}. It has: {'; '.join(map(str, _registered[name]))}."
    )


def _candidates(name: str, backend: str, impl: str | None) -> Iterator[Implementation]:
    here = [x for x in _registered[name] if x.backend in (backend, "any")]
    yield from (x for x in here if x.impl == (DEFAULT if impl is None else impl))
    yield from (x for x in here if impl is None and x.impl != DEFAULT)
