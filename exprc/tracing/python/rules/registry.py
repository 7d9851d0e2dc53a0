"""What the tracer does for Python's built-in functions, which have no code to see into.

A model takes the tracer and the call's arguments. For a call that must be real it gives MISSING, having done nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

Rule = Callable[..., Any]

_models: dict[int, tuple[Any, Rule]] = {}  # by the function's identity, since not every callable can be hashed
_wrappers: list[type] = []


def find_rule(function: Any) -> Rule | None:
    entry = _models.get(id(function))
    return entry and entry[1]


def rule_for(*functions: Any) -> Callable[[Rule], Rule]:
    """A call that does not fit the model's own signature is left to the real function, which says what is wrong."""

    def register(model: Rule) -> Rule:
        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                return model(*args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                return MISSING

        for function in functions:
            assert id(function) not in _models, f"{function} has two rules, so the order of imports would pick one"
            _models[id(function)] = function, checked
        return model

    return register


def register_wrapper(kind: type) -> None:
    """A call of one of this class's objects is a call of its `_function`. Making one changes nothing else."""
    _wrappers.append(kind)
    rule_for(kind)(lambda tracer, *args, **kwargs: tracer.local_objects.add(kind(*args, **kwargs)))


def wrapped_function(tracer: Tracer, function: Any) -> Any:
    return tracer.attribute(function, "_function") if type(function) in _wrappers else None
