"""Random draws under `jit`. NumPy makes each one again for every call, or else the function is refused."""

from __future__ import annotations

import functools
import importlib
import sys
import time
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.dsl import trees
from exprc.dsl.expr import Expr
from exprc.dsl.traced_float import revealed
from exprc.errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from exprc.dsl.tracing import Tracer

_MAKERS = ("default_rng", "Generator", "RandomState", "Random", "SystemRandom", "urandom", "secrets")
_WATCH_SECONDS, _LOOKS = 0.25, 50  # for another thread's next draw
_ADVICE = (
    "Draw an array, with size=, from np.random or from a generator that is an argument or a variable of the "
    "function; or draw outside it and pass the numbers in."
)


class Draw(NamedTuple):
    repeat: Callable[[], Any]
    number: int | None  # of the captured array that it replaces. Seeding gives none


def replayed() -> ArgumentError:
    return ArgumentError("random-draw", f"the function draws random numbers that every call would reuse. {_ADVICE}")


def _if_imported(name: str) -> Any:
    """`sys.modules` also lists a module that another thread has only begun to import. This waits for its end."""
    return importlib.import_module(name) if name in sys.modules else None


def is_source(value: Any) -> bool:
    """NumPy's module or one of its generators."""
    module = _if_imported("numpy.random")
    return module is not None and (value is module or isinstance(value, module.Generator | module.RandomState))


def stand_in(tracer: Tracer, value: Any) -> Any:
    """For a source, or a function that was imported from NumPy's module."""
    if is_source(value):
        return Source(tracer, [value])
    module, name = _if_imported("numpy.random"), getattr(value, "__name__", None) if callable(value) else None
    is_imported = isinstance(name, str) and not isinstance(value, type) and getattr(module, name, None) is value
    return getattr(Source(tracer, [module]), str(name)) if is_imported else value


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
        if any(isinstance(x, Expr) and not x._is_constant() for x in leaves):
            advice = "Write mean + spread * standard_normal(shape), or x[permutation(len(x))]."
            raise DTypeError("data-dependent", f"the arguments of {name} cannot depend on the data. {advice}")
        fixed = [np.asarray(x)[()] if isinstance(x, Expr) else revealed(x) for x in leaves]
        args, kwargs = trees.unflatten(structure, iter(fixed))

        def repeat() -> Any:
            return getattr(current[0], name)(*args, **kwargs)

        if name in ("default_rng", "RandomState"):
            return self._generator(repeat, fixed)
        if name == "spawn":
            raise ArgumentError("random-draw", "spawn the generators outside the jitted function, and pass them in.")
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

    def __init__(self, found: Sequence[Any], names: Set[str]) -> None:
        """`found` are the objects within reach, and `names` those that the code among them uses."""
        if "random" in names or "numpy.random" in names:
            importlib.import_module("numpy.random")  # so that it has a state from before
        self._generators = _generators_among(found)
        self.may_make_generators = not names.isdisjoint(_MAKERS)
        self._states, self._moved = self._read(), set[int]()

    def _read(self) -> list[Any]:
        return [_state(x) for x in (*_modules(), *self._generators)]

    def beside(self, draw: Callable[[], Any]) -> Any:
        """Make a draw that is accounted for."""
        self.has_drawn()
        result = draw()
        self._states = self._read()
        return result

    def has_drawn(self) -> bool:
        pairs = enumerate(zip(self._states, self._read(), strict=True))
        self._moved |= {number for number, (before, now) in pairs if before is not None and before != now}
        return bool(self._moved)

    def are_drawn_elsewhere(self, named: Sequence[Any], names: Set[str]) -> bool:
        """Whether only the modules' generators have moved, and go on moving while this thread does nothing.

        Never for code that names a generator: a draw that picks a branch may well pick it in every trace.
        """
        names_one = "random" in names or _generators_among(named) or any(x is y for x in named for y in _modules())
        if names_one or max(self._moved) >= len(_modules()):
            return False
        before, moved = self._read(), set(self._moved)
        for _ in range(_LOOKS):
            time.sleep(_WATCH_SECONDS / _LOOKS)
            moved -= {number for number, state in enumerate(self._read()) if state != before[number]}
            if not moved:
                return True
        return False


def _modules() -> tuple[Any, Any]:
    return _if_imported("numpy.random"), _if_imported("random")


def _generators_among(objects: Sequence[Any]) -> list[Any]:
    numpy, python = _modules()
    of_numpy = (numpy.Generator, numpy.RandomState, numpy.BitGenerator) if numpy else ()
    kinds = (*of_numpy, *([python.Random] if python else ()))
    return [x for x in objects if issubclass(type(x), kinds)]


def _state(source: Any) -> Any:
    if source is None or type(source).__name__ == "SystemRandom":
        return None
    if hasattr(source, "getstate"):
        return source.getstate()
    state = (
        source.get_state(legacy=False)
        if hasattr(source, "get_state")
        else getattr(source, "bit_generator", source).state
    )
    trees.flatten(state, parts := list[Any]())
    return [x.tobytes() if isinstance(x, np.ndarray) else x for x in parts]
