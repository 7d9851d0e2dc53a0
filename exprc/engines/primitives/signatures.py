"""Reads a kernel's inputs, outputs and attributes from its function's annotations."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from exprc.errors import ArgumentError
from exprc.ir.graph.dtypes import DType, as_dtype

_Array = TypeVar("_Array")
# Marks an array that a kernel writes: `out: exprc.Out[np.ndarray]`.
Out: TypeAlias = Annotated[_Array, "output"]

ROLES = ("input", "output", "attribute")
# What a kernel is given its arrays as, by the name of their annotation.
_FORMS = {"Expr": "dsl", "Tensor": "tensor", np.ndarray.__name__: "array"}


class Argument(NamedTuple):
    name: str
    role: str  # one of ROLES, or "engine"
    dtypes: frozenset[DType] | None  # in place of the kernel's own


def dtype_set(dtypes: Any) -> frozenset[DType] | None:
    is_many = isinstance(dtypes, Iterable) and not isinstance(dtypes, str | type)
    return None if dtypes is None else frozenset(map(as_dtype, dtypes if is_many else [dtypes]))


def read_signature(function: Callable[..., Any], overrides: Mapping[str, Any]) -> tuple[str, tuple[Argument, ...]]:
    """Which of `_FORMS` the arrays take, and each argument."""

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError("bad-kernel", f"cannot register {getattr(function, '__name__', function)}: {reason}.")

    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except (NameError, TypeError, ValueError) as error:
        raise refusal(f"its signature cannot be read: {error}") from None
    if unknown := [name for name in overrides if name not in parameters]:
        raise refusal(f"`arguments` names {unknown[0]!r}, which it does not take")
    forms, arguments = set(), []
    for name, parameter in parameters.items():
        override = overrides.get(name, {})
        if not (isinstance(override, Mapping) and {*override} <= {"role", "dtypes"}):
            raise refusal(f"an entry of `arguments` is a dict of 'role' and 'dtypes', not {override!r}")
        if override.get("role", ROLES[0]) not in ROLES:
            raise refusal(f"a role is one of {', '.join(ROLES)}, not {override['role']!r}")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise refusal(f"*{name} has no role")
        if parameter.annotation is parameter.empty and "role" not in override:
            raise refusal(f"{name} has no annotation, such as dsl.Expr, exprc.Tensor, np.ndarray or float")
        names = set(_type_names(parameter.annotation))
        form = next((form for kind, form in _FORMS.items() if kind in names), None)
        role = (
            "engine"
            if "ComputeEngine" in names
            else "output"
            if "output" in names
            else "input"
            if form
            else "attribute"
        )
        arguments.append(Argument(name, override.get("role", role), dtype_set(override.get("dtypes"))))
        forms |= {form} if form and arguments[-1].role != "attribute" else set()
    if len(forms) != 1:
        raise refusal("its arrays must all be annotated as dsl.Expr, or all as exprc.Tensor, or all as np.ndarray")
    return forms.pop(), tuple(arguments)


def _type_names(annotation: Any) -> Iterable[str]:
    """Of its classes and their bases, through unions and aliases, and any text that annotates it."""
    if isinstance(annotation, str):
        yield annotation
    elif isinstance(annotation, type):
        yield from (base.__name__ for base in annotation.__mro__)
    elif (origin := typing.get_origin(annotation)) is not None:
        for part in (getattr(origin, "__value__", origin), *typing.get_args(annotation)):
            yield from _type_names(part)
