"""Keeps the *rules*: the functions that the tracer calls in place of others, which it cannot or need not see into.

A rule takes the tracer and the call's arguments, and returns the call's result. It may *decline* by returning MISSING,
having done nothing, and the call then goes the way that it would without a rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

Rule = Callable[..., Any]

# Each function comes with its rule. They are by identity, since not every callable can be hashed.
_rules: dict[int, tuple[Any, Rule]] = {}
_wrappers: list[type] = []


def find_rule(function: Any) -> Rule | None:
    entry = _rules.get(id(function))
    return entry and entry[1]


def rule_for(*functions: Any) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule for these functions.

    A call that does not fit the rule's own signature is left to the real function, which says what is wrong.
    """

    def register(rule: Rule) -> Rule:
        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                return rule(*args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # The rule has been entered, so the call fits.
                    raise
                return MISSING

        for function in functions:
            assert id(function) not in _rules, f"{function} has two rules, so the order of imports would pick one"
            _rules[id(function)] = function, checked
        return rule

    return register


def register_wrapper(kind: type) -> None:
    """Declare that calling an object of this class means calling its `_function`, and making one has no effect."""
    _wrappers.append(kind)
    rule_for(kind)(lambda tracer, *args, **kwargs: tracer.local_objects.add(kind(*args, **kwargs)))


def is_wrapper(function: Any) -> bool:
    return type(function) in _wrappers


def wrapped_function(tracer: Tracer, function: Any) -> Any:
    """Return the function inside a registered wrapper, or None for any other callable."""
    return tracer.attribute(function, "_function") if is_wrapper(function) else None
