"""Random draws under `jit`. NumPy makes each one again for every call, or else the function is refused."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.dsl import captures, trees
from exprc.dsl.expr import Expr
from exprc.dsl.traced_float import revealed
from exprc.errors import ArgumentError

if TYPE_CHECKING:
    from exprc.dsl.tracing import Tracer

MAX_SEARCHED = 2000  # objects, in the search for generators that a function could reach
_ADVICE = (
    "Draw an array, with size=, from np.random or from a generator that is an argument or a variable of the "
    "function; or draw outside it and pass the numbers in."
)


class Draw(NamedTuple):
    repeat: Callable[[], Any]
    number: int | None  # of the captured array that it replaces. Seeding gives none


def replayed() -> ArgumentError:
    return ArgumentError("random-draw", f"the function draws random numbers that every call would reuse. {_ADVICE}")


def is_source(value: Any) -> bool:
    """NumPy's module or one of its generators."""
    module = sys.modules.get("numpy.random")
    return module is not None and (value is module or isinstance(value, module.Generator | module.RandomState))


class Source:
    """Stands for one of those."""

    def __init__(self, tracer: Tracer, current: list[Any]) -> None:
        self._tracer, self._current = tracer, current

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._current[0])

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._current[0], name)
        is_plain = isinstance(member, type) and member is not np.random.RandomState
        return functools.partial(self._call, name) if callable(member) and not is_plain else member

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        tracer, current = self._tracer, self._current
        if not tracer.tape.is_open:
            return getattr(current[0], name)(*args, **kwargs)
        structure = trees.flatten((args, kwargs), leaves := list[Any]())
        fixed = [np.asarray(x)[()] if isinstance(x, Expr) else revealed(x) for x in leaves]
        args, kwargs = trees.unflatten(structure, iter(fixed))

        def repeat() -> Any:
            return getattr(current[0], name)(*args, **kwargs)

        if name in ("default_rng", "RandomState"):
            return self._generator(repeat, fixed)
        if name == "shuffle" or "out" in kwargs:
            raise ArgumentError("random-draw", f"{name} cannot write in place. Use its result, or x[permutation(n)].")
        drawn = tracer.unseen.beside(repeat)
        if name != "seed" and not isinstance(drawn, np.ndarray):
            raise ArgumentError("random-draw", f"{name} gives one number, which every call would reuse. {_ADVICE}")
        tracer.draws.append(Draw(repeat, None if drawn is None else len(tracer.arrays)))
        return None if drawn is None else tracer.argument(drawn).copy()

    def _generator(self, make: Callable[[], Any], seeds: list[Any]) -> Source:
        """It is made anew for each call too, so a seeded one repeats itself just as it would without `jit`."""
        if seeds and type(seeds[0]) is Source:
            return seeds[0]
        current = [make()]
        self._tracer.draws.append(Draw(lambda: current.__setitem__(0, make()), None))
        return Source(self._tracer, current)


class Unseen:
    """Notices draws that went past the stand-ins, by the states of the generators within a function's reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        found = list(_reachable(roots))
        for code in [x.__code__ for x in found if type(x) is types.FunctionType]:
            if "random" in code.co_names or "numpy.random" in code.co_names:
                importlib.import_module("numpy.random")  # so that it has a state from before
        numpy, python = sys.modules.get("numpy.random"), sys.modules.get("random")
        kinds = (*([numpy.Generator, numpy.RandomState] if numpy else []), *([python.Random] if python else []))
        self._generators = [x for x in found if issubclass(type(x), kinds)]
        self._states, self._has_drawn = self._read(), False

    def _read(self) -> list[Any]:
        numpy, python = sys.modules.get("numpy.random"), sys.modules.get("random")
        return [_state(x) for x in (numpy, python, *self._generators)]

    def beside(self, draw: Callable[[], Any]) -> Any:
        """Make a draw that is accounted for."""
        self._has_drawn = self.has_drawn()
        result = draw()
        self._states = self._read()
        return result

    def has_drawn(self) -> bool:
        return self._has_drawn or any(x is not None and x != y for x, y in zip(self._states, self._read(), strict=True))


def _state(source: Any) -> Any:
    if source is None or type(source).__name__ == "SystemRandom":
        return None
    if hasattr(source, "getstate"):
        return source.getstate()
    state = source.get_state(legacy=False) if hasattr(source, "get_state") else source.bit_generator.state
    trees.flatten(state, parts := list[Any]())
    return [x.tobytes() if isinstance(x, np.ndarray) else x for x in parts]


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Breadth first, through containers, attributes and the variables of the user's own code."""
    queue, seen = list(roots), set()
    for value in itertools.islice(queue, MAX_SEARCHED):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            queue += itertools.islice(_neighbours(value), MAX_SEARCHED // 4)


def _neighbours(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        if captures.is_library(value.__module__) and not value.__closure__:
            return ()
        return [*(seen for _, seen in captures.watches(value)), *(value.__defaults__ or ())]
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if issubclass(kind, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    if issubclass(kind, types.ModuleType | type):
        is_own = not captures.is_library(value.__module__ if issubclass(kind, type) else value.__name__)
        return [*vars(value).values(), *getattr(value, "__bases__", ())] if is_own else ()
    if kind.__module__.startswith(("exprc.engines", "exprc.ir")):
        return ()
    try:
        return [*object.__getattribute__(value, "__dict__").values(), kind]
    except AttributeError:
        return [getattr(value, x, None) for x in getattr(kind, "__slots__", ()) if not issubclass(kind, Expr)]
