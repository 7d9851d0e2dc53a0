"""Has the rules for those of SciPy's callables that have a formula, which `array/scipy_api/` lists.

They cannot be in the registry, because exprc does not import SciPy. Each rule declines while SciPy is set to warn or
raise, or where an object is not the standard one, and the call is then unseen code.
"""

from __future__ import annotations

import functools
import math
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.scipy_api import lookup
from exprc.engines.runner import runner_of
from exprc.tracing.array_calls import operations
from exprc.tracing.python import containers
from exprc.tracing.python.rules.registry import Rule
from exprc.tracing.values.introspection import MISSING
from exprc.tracing.values.proxies import ReplayConstant

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def find_rule(function: Any) -> Rule | None:
    """Return the rule for a ufunc or a function. A method comes unbound, and its rule takes the instance first."""
    if type(function) is not np.ufunc and not lookup.is_scipys(function):
        return None
    if lookup.formula_of(function):
        return functools.partial(_call, function)
    method = getattr(lookup.normal_distribution(), function.__name__, None)
    if not lookup.formula_of(method):
        return None
    assert method is not None
    if method.__func__ is function:
        return functools.partial(_call_on_distribution, method)
    is_frozen = function.__qualname__.partition(".")[0] in ("rv_frozen", "rv_continuous_frozen")
    return functools.partial(_call_on_frozen, function.__name__) if is_frozen else None


def _call(function: Any, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if "scipy.special" in sys.modules:
        if not _ignores_errors():
            return MISSING
        tracer.guard("{}()", ReplayConstant(_ignores_errors))
    return operations.apply(tracer, function, *args, **kwargs)


def _ignores_errors() -> bool:
    """Return whether SciPy says nothing of a pole or a domain error, as kernels do. Its `seterr` changes that."""
    actions = sys.modules["scipy.special"].geterr()
    actions.pop("memory", None)  # None of these functions needs any.
    return set(actions.values()) == {"ignore"}


def _call_on_distribution(method: types.MethodType, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method that all continuous distributions share, if this one is normal and kernels have float64."""
    if not (args and _is_normal(args[0]) and runner_of(tracer.engine()).backend.has_float64):
        return MISSING
    tracer.guard("{}({})", ReplayConstant(_is_normal), args[0])
    return _call(method, tracer, *args[1:], **kwargs)


def _is_normal(distribution: Any) -> bool:
    """Return whether it is `scipy.stats.norm` or a copy with the usual settings, such as a frozen one holds."""
    is_of_class = type(distribution) is type(lookup.normal_distribution())
    return (
        is_of_class and (distribution.a, distribution.b) == (-math.inf, math.inf) and math.isnan(distribution.badvalue)
    )


def _call_on_frozen(name: str, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Pass the call on to the distribution with the parameters that have been frozen, as SciPy does."""
    if len(args) != 2 or kwargs:
        return MISSING
    frozen, x = args
    method = tracer.attribute(tracer.attribute(frozen, "dist"), name)
    parameters, keywords = tracer.attribute(frozen, "args"), tracer.attribute(frozen, "kwds")
    return tracer.call(method, x, *tracer.listed(parameters), **containers.as_dict(tracer, keywords))
