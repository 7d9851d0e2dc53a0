"""Registers the rules that take only some of the calls of one of NumPy's functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from exprc.tracing.array_calls import operations
from exprc.tracing.python.rules.registry import Rule, rule_for
from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def fast_path(function: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Return a decorator like `rule_for`. A call that the rule declines, or that does not fit it, is a host step.

    That gets the arguments as they were written, since another library's version may name or order them otherwise.
    """

    def register(rule: Rule) -> Rule:
        @rule_for(function)
        def try_rule(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
            result = rule(tracer, *args, **kwargs) if _fits(rule, (tracer, *args), kwargs) else MISSING
            return operations.apply(tracer, function, *args, **kwargs) if result is MISSING else result

        return rule

    return register


def _fits(rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
