"""This module reads a kernel's inputs, outputs and attributes from the annotations of its function."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from exprc.errors import ArgumentError
from exprc.ir.graph.dtypes import DType, as_dtype

_Array = TypeVar("_Array")
# This marks an array that a kernel writes, as in `out: exprc.Out[np.ndarray]`.
Out: TypeAlias = Annotated[_Array, "output"]

ROLES = ("input", "output", "attribute")

# A calling convention says what a kernel is given its arrays as. A built-in one takes them as its caller gave them.
Convention: TypeAlias = Literal["dsl", "tensor", "array", "built in"]
# The name of the class that annotates the arrays decides it.
_CONVENTIONS: dict[str, Convention] = {"Expr": "dsl", "Tensor": "tensor", np.ndarray.__name__: "array"}


class Argument(NamedTuple):
    """An Argument describes one parameter of a kernel's function."""

    name: str
    role: str  # This is one of ROLES, or "engine" for a parameter that receives the engine.
    dtypes: frozenset[DType] | None  # If they are given, they replace the kernel's own for this argument.


def dtype_set(dtypes: Any) -> frozenset[DType] | None:
    """Return one dtype or several as a set. None, which allows any dtype, stays None."""
    if dtypes is None:
        return None
    is_many = isinstance(dtypes, Iterable) and not isinstance(dtypes, str | type)
    return frozenset(map(as_dtype, dtypes if is_many else [dtypes]))


def read_signature(
    function: Callable[..., Any], overrides: Mapping[str, Any]
) -> tuple[Convention, tuple[Argument, ...]]:
    """Return the function's calling convention and its arguments. `overrides` is `register_kernel`'s `arguments`."""

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError("bad-kernel", f"cannot register {getattr(function, '__name__', function)}: {reason}.")

    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except (NameError, TypeError, ValueError) as error:
        raise refusal(f"its signature cannot be read: {error}") from None
    if unknown := [name for name in overrides if name not in parameters]:
        raise refusal(f"`arguments` names {unknown[0]!r}, which it does not take")
    conventions: set[Convention] = set()
    arguments = []
    for name, parameter in parameters.items():
        override = overrides.get(name, {})
        if problem := _problem_with(parameter, override):
            raise refusal(problem)
        type_names = set(_type_names(parameter.annotation))
        convention = next((each for type_name, each in _CONVENTIONS.items() if type_name in type_names), None)
        role = override.get("role", _annotated_role(type_names, is_array=convention is not None))
        arguments.append(Argument(name, role, dtype_set(override.get("dtypes"))))
        if convention and role != "attribute":
            conventions.add(convention)
    if len(conventions) != 1:
        raise refusal("its arrays must all be annotated as dsl.Expr, or all as exprc.Tensor, or all as np.ndarray")
    return conventions.pop(), tuple(arguments)


def _problem_with(parameter: inspect.Parameter, override: Any) -> str | None:
    """Return why a kernel cannot have this parameter with this override, or None if it can."""
    if not (isinstance(override, Mapping) and {*override} <= {"role", "dtypes"}):
        return f"an entry of `arguments` is a dict of 'role' and 'dtypes', not {override!r}"
    if "role" in override and override["role"] not in ROLES:
        return f"a role is one of {', '.join(ROLES)}, not {override['role']!r}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return f"*{parameter.name} has no role"
    if parameter.annotation is parameter.empty and "role" not in override:
        return f"{parameter.name} has no annotation, such as dsl.Expr, exprc.Tensor, np.ndarray or float"
    return None


def _annotated_role(type_names: set[str], is_array: bool) -> str:
    if "ComputeEngine" in type_names:
        return "engine"
    if "output" in type_names:  # This is the text in `Out`.
        return "output"
    return "input" if is_array else "attribute"


def _type_names(annotation: Any) -> Iterable[str]:
    """Yield the names of an annotation's classes and their bases, through unions and aliases, and any text in it."""
    if isinstance(annotation, str):
        yield annotation
    elif isinstance(annotation, type):
        yield from (base.__name__ for base in annotation.__mro__)
    elif (origin := typing.get_origin(annotation)) is not None:
        for part in (getattr(origin, "__value__", origin), *typing.get_args(annotation)):
            yield from _type_names(part)
