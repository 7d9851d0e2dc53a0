"""Recognises SciPy's callables, without importing SciPy."""

import functools
import sys
import types
from typing import Any

import numpy as np

from exprc.array.numpy_api.table import Formula


def formula_of(function: Any) -> Formula | None:
    """Return the formula of one of SciPy's ufuncs or functions, or of a bound method of `scipy.stats.norm`."""
    if type(function) is types.MethodType:
        if function.__self__ is not normal_distribution() or not is_scipys(function.__func__):
            return None
        from exprc.array.scipy_api import normal  # These load on first use, as NumPy's formulas do.

        return normal.formulas.get(function.__name__)
    if is_scipys(function) and _exported("scipy.ndimage", function.__name__) is function:
        from exprc.array.scipy_api import filters

        return filters.formulas.get(function.__name__)
    is_ufunc = type(function) is np.ufunc
    if not (is_ufunc or is_scipys(function)) or _exported("scipy.special", function.__name__) is not function:
        return None
    from exprc.array.scipy_api import special

    if is_ufunc and function.__name__ in special.ufunc_formulas:
        return functools.partial(special.call_ufunc, function)
    return special.formulas.get(function.__name__)


def is_scipys(function: Any) -> bool:
    """Return whether it is a Python function that SciPy defines. A wrapper that has taken such a name is not."""
    return type(function) is types.FunctionType and str(function.__globals__.get("__name__")).startswith("scipy.")


def normal_distribution() -> Any:
    """Return `scipy.stats.norm`, or None if the program has not imported it."""
    return _exported("scipy.stats", "norm")


def _exported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
