"""The values that a function reads besides its arguments: its globals, closure cells and defaults."""

import dis
import functools
import sys
import types
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from exprc.dsl.expr import Expr
from exprc.dsl.traced_float import revealed
from exprc.engines import foreign
from exprc.errors import ArgumentError

MAX_DIGESTED = 1 << 22  # elements

# Reads one captured variable, and the object that it held when the function was traced.
Watch: TypeAlias = tuple[Callable[[], Any], Any]


# For each function that is being traced: its module's globals, its own copy of them, and the values that it began with.
_callers: ContextVar[tuple[tuple[dict[str, Any], ...], ...]] = ContextVar("callers", default=())


class Names(NamedTuple):
    """Those that a function and the functions inside it use."""

    of_globals: frozenset[str]
    not_called: frozenset[str]  # the variables whose value is ever used for anything but a call
    every: frozenset[str]  # attributes and imports too


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    of_globals = {x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")}
    beside = 1 if sys.version_info >= (3, 13) else -1  # where a call has its empty slot for `self`

    def is_called(number: int) -> bool:
        return bool((steps[number].arg or 0) & 1 and steps[number].opname == "LOAD_GLOBAL") or (
            steps[(number + beside) % len(steps)].opname == "PUSH_NULL"
        )

    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
    not_called = {x.argval for number, x in enumerate(steps) if x.opname in loads and not is_called(number)}
    inner = [names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return Names(
        frozenset(of_globals.union(*[x.of_globals for x in inner])),
        frozenset(not_called.union(*[x.not_called for x in inner])),
        frozenset(code.co_names).union(code.co_freevars, *[x.every for x in inner]),
    )


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    """Whether the module of this name is NumPy's, ours or Python's, and so has no arrays of the user's."""
    package = str(module).partition(".")[0]
    return package in ("numpy", "exprc") or (package in sys.stdlib_module_names and package != "__main__")


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def plain_function(function: Any) -> types.FunctionType | None:
    inner = function.__func__ if isinstance(function, types.MethodType) else function
    return inner if isinstance(inner, types.FunctionType) else None


def variables(function: types.FunctionType) -> dict[str | int, Any]:
    """Its globals by name, and its closure's contents by number."""
    scope = function.__globals__
    found: dict[str | int, Any] = {x: scope.get(x) for x in names_in(function.__code__).of_globals if x in scope}
    if function.__closure__:
        found.update(enumerate(map(contents_of, function.__closure__)))
    return found


def reader(function: types.FunctionType, variable: str | int) -> Callable[[], Any]:
    if isinstance(variable, str):
        return functools.partial(function.__globals__.get, variable)
    return functools.partial(contents_of, (function.__closure__ or ())[variable])


def digest(array: np.ndarray[Any, Any], most: int = MAX_DIGESTED) -> int:
    """Of the contents, or past `most` elements of so many evenly spaced ones."""
    return zlib.crc32(
        array.tobytes() if array.size <= most else np.asarray(array).flat[:: array.size // most | 1].tobytes()
    )


def of_contents(array: np.ndarray[Any, Any], most: int = MAX_DIGESTED) -> Watch:
    before = digest(array, most)
    return lambda: array if digest(array, most) == before else None, array


def of_foreign_contents(value: Any) -> Watch:
    def digests() -> list[int]:
        return [*map(digest, foreign.contents(value))]

    before = digests()
    return lambda: value if digests() == before else None, value


def call_with(function: Callable[..., Any], substitute: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the function as if each captured value were `substitute(value, whether it is only ever called)`.

    NumPy would otherwise work out `weights * 2` there and then, and a later change to `weights` would go unseen.
    """
    plain = plain_function(function)
    if plain is None:
        return function(*args, **kwargs)
    names, not_called, _ = names_in(plain.__code__)
    callers = [(scope, seen) for home, scope, seen in _callers.get() if home is plain.__globals__]
    for scope, seen in callers:  # a function sees what its callers have bound, and afterwards they see what it has
        bound = [name for name in seen if scope.get(name, seen[name]) is not seen[name]]
        plain.__globals__.update({x: revealed(scope[x]) for x in bound if not isinstance(scope[x], Expr)})
    given = {
        name: substitute(plain.__globals__[name], name not in not_called) for name in names if name in plain.__globals__
    }
    swapped = {name for name, value in given.items() if value is not plain.__globals__[name]}
    originals = plain.__closure__ or ()
    contents = [
        substitute(contents_of(cell), name not in not_called)
        for name, cell in zip(plain.__code__.co_freevars, originals, strict=True)
    ]
    cells = [cell if x is contents_of(cell) else types.CellType(x) for cell, x in zip(originals, contents, strict=True)]
    scope = plain.__globals__ | given if swapped else plain.__globals__
    copy = types.FunctionType(
        plain.__code__, scope, plain.__name__, tuple(map(substitute, plain.__defaults__ or ())), tuple(cells)
    )
    copy.__kwdefaults__ = {name: substitute(value) for name, value in (plain.__kwdefaults__ or {}).items()}
    token = _callers.set((*_callers.get(), (plain.__globals__, scope, given)))
    try:
        result = copy(*([function.__self__] if isinstance(function, types.MethodType) else []), *args, **kwargs)
    finally:
        _callers.reset(token)

    rebound = {name: scope[name] for name in names if name in scope and scope[name] is not given.get(name)}
    rebound_cells = [
        (x, cell) for x, cell, old in zip(originals, cells, contents, strict=True) if contents_of(cell) is not old
    ]
    if any(isinstance(value, Expr) for value in (*rebound.values(), *(contents_of(cell) for _, cell in rebound_cells))):
        plain.__globals__.update({name: given[name] for name in rebound if name in given and name not in swapped})
        for original, old in zip(originals, contents, strict=True):
            if isinstance(contents_of(original), Expr):
                original.cell_contents = old
        raise ArgumentError(
            "traced-value", "a jitted function cannot bind an outer variable to an expression. Write `x[...] = value`."
        )
    for outer in (plain.__globals__, *[scope for scope, _ in callers]):
        outer.update({name: revealed(value) for name, value in rebound.items()})
    for original, cell in rebound_cells:
        original.cell_contents = revealed(contents_of(cell))
    return result
