"""The values that a function reads besides its arguments: its own globals, closure cells and defaults."""

import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from exprc.dsl.expr import Expr
from exprc.errors import ArgumentError

# Reads one captured variable, and the object that it held when the function was traced.
Watch: TypeAlias = tuple[Callable[[], Any], Any]


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> frozenset[str]:
    names = {x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")}
    return frozenset(names.union(*(_global_names(x) for x in code.co_consts if isinstance(x, types.CodeType))))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _plain_function(function: Any) -> types.FunctionType | None:
    inner = function.__func__ if isinstance(function, types.MethodType) else function
    return inner if isinstance(inner, types.FunctionType) else None


def watches(function: Callable[..., Any]) -> Iterator[Watch]:
    if plain := _plain_function(function):
        readers = [
            functools.partial(plain.__globals__.get, x) for x in _global_names(plain.__code__) if x in plain.__globals__
        ]
        readers += [functools.partial(_contents, cell) for cell in plain.__closure__ or ()]
        yield from ((read, read()) for read in readers)


def call_with(function: Callable[..., Any], substitute: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    """Call the function as if each captured value were `substitute(value)`.

    NumPy would otherwise work out `weights * 2` there and then, and a later change to `weights` would go unseen.
    """
    plain = _plain_function(function)
    if plain is None:
        return function(*args, **kwargs)
    names = _global_names(plain.__code__)
    given = {name: substitute(plain.__globals__[name]) for name in names if name in plain.__globals__}
    swapped = {name for name, value in given.items() if value is not plain.__globals__[name]}
    originals = plain.__closure__ or ()
    contents = [substitute(_contents(cell)) for cell in originals]
    cells = [cell if x is _contents(cell) else types.CellType(x) for cell, x in zip(originals, contents, strict=True)]
    scope = plain.__globals__ | given if swapped else plain.__globals__
    copy = types.FunctionType(
        plain.__code__, scope, plain.__name__, tuple(map(substitute, plain.__defaults__ or ())), tuple(cells)
    )
    copy.__kwdefaults__ = {name: substitute(value) for name, value in (plain.__kwdefaults__ or {}).items()}
    result = copy(*([function.__self__] if isinstance(function, types.MethodType) else []), *args, **kwargs)

    rebound = {name: scope[name] for name in names if name in scope and scope[name] is not given.get(name)}
    rebound_cells = [
        (x, cell) for x, cell, old in zip(originals, cells, contents, strict=True) if _contents(cell) is not old
    ]
    if any(isinstance(value, Expr) for value in (*rebound.values(), *(_contents(cell) for _, cell in rebound_cells))):
        plain.__globals__.update({name: given[name] for name in rebound if name in given and name not in swapped})
        for original, old in zip(originals, contents, strict=True):
            if isinstance(_contents(original), Expr):
                original.cell_contents = old
        raise ArgumentError(
            "traced-value", "a jitted function cannot bind an outer variable to an expression. Write `x[...] = value`."
        )
    plain.__globals__.update(rebound)
    for original, cell in rebound_cells:
        original.cell_contents = _contents(cell)
    return result
