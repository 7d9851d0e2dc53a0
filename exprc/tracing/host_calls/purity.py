"""Lists what is known about NumPy's callables: which only compute, which draw, and which give a shape that varies."""

import operator
import sys
import types
from typing import Any

import numpy as np

from exprc.tracing.values.introspection import calls_python
from exprc.tracing.values.proxies import Method, Property

# This is the type of NumPy's functions that take part in its `__array_function__` protocol.
DISPATCHED = type(np.sum)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _functions_and_methods(text: str) -> frozenset[Any]:
    return frozenset(callee for name in text.split() for callee in (getattr(np, name), Method(name)))


# The functions that take part in NumPy's protocol only compute, but for these.
_ACTING = _names(
    "put place putmask copyto fill_diagonal put_along_axis save savez savez_compressed savetxt array2string "
    "array_repr array_str shares_memory may_share_memory broadcast_arrays"
)
# Of its other functions and classes, these only compute.
_COMPUTING = _names(
    "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite require zeros ones empty full arange "
    "eye identity tri indices hanning hamming bartlett blackman kaiser triu_indices tril_indices diag_indices "
    "fftfreq rfftfreq dtype finfo iinfo issubdtype isdtype promote_types broadcast_shapes default_rng"
)
_COMPUTING_METHODS = _names(
    "all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy cumprod cumsum "
    "diagonal dot flatten max mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes "
    "take trace transpose var view item tolist"
)
# These methods of a random generator do more than draw, or something else.
_NOT_DRAWS = _names("shuffle get_state set_state spawn")
# What these give has a shape or a dtype that depends on the data, so a replay would seldom hold.
_VARYING = _names(
    "nonzero flatnonzero argwhere extract compress bincount trim_zeros unique unique_all unique_counts unique_inverse "
    "unique_values intersect1d union1d setdiff1d setxor1d roots poly eig eigvals lstsq real_if_close"
)
_AUGMENTED = _names("iadd iand iconcat ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor")
_WRITING_OPERATORS = frozenset(getattr(operator, name) for name in ("setitem", "delitem", *_AUGMENTED))
_NEVER_FAILING = (np.sort, np.argsort, np.cumprod, Method("argsort"))
# Subscripting one of these objects makes an array or an index.
_INDEX_MAKERS = (np.r_, np.c_, np.mgrid, np.ogrid, np.s_, np.index_exp)

# Of arrays in C order, these give one in C order, and a scalar where it has no axes.
REDUCTIONS = _functions_and_methods("sum prod mean var std max min any all argmax argmin")
# On booleans, these stop at the first element that decides.
SEARCHES = _functions_and_methods("any all argmax argmin")
# The results of these follow from shapes and dtypes alone, which a replay has guarded.
ABOUT_LAYOUT = frozenset((np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type))
# These are asked of NumPy only for `x[mask]`, whose shape the tracer does not know.
ABOUT_SHAPE = (len, Property("shape"), Property("size"))
# These give an array's values as Python's own numbers.
TO_PYTHON = (Method("item"), Method("tolist"))


def ufunc_of(function: Any) -> np.ufunc | None:
    """Return the ufunc that the callable is, or is a method of."""
    owner = function.__self__ if type(function) is types.BuiltinMethodType else function
    return owner if type(owner) is np.ufunc else None


def is_operator(function: Any) -> bool:
    return type(function) is types.BuiltinFunctionType and (function.__module__ == "_operator" or function is divmod)


def is_index_maker(value: Any) -> bool:
    return any(value is maker for maker in _INDEX_MAKERS)


def is_numpys(function: Any) -> bool:
    """Return whether it is one of NumPy's callables that may have a formula or be a host step."""
    kind = type(function)
    if kind is DISPATCHED or ufunc_of(function) or is_draw(function):
        return True
    if kind is type and issubclass(function, np.generic):
        return True
    is_named = kind in (types.BuiltinFunctionType, types.FunctionType, type) or function is np.dtype
    if not (is_named and function.__name__ in _COMPUTING):
        return False
    return any(getattr(module, function.__name__, None) is function for module in (np, sys.modules.get("numpy.fft")))


def _random() -> Any:
    """Return `numpy.random`, unless it has not been imported, or another thread has only begun to import it."""
    module = sys.modules.get("numpy.random")
    return module if hasattr(module, "test") else None  # The module defines `test` last.


def is_generator(value: Any) -> bool:
    random = _random()
    return random is not None and type(value) in (random.Generator, random.RandomState)


def global_generator() -> Any:
    """Return the generator behind functions such as `np.random.normal`."""
    return _random().normal.__self__


def generator_of(function: Any) -> Any:
    """Return the random generator that the callable draws from or seeds, if it is one of NumPy's."""
    if (random := _random()) is None:
        return None
    if function is random.seed:
        return global_generator()
    is_method = type(function) in (types.MethodType, types.BuiltinMethodType)
    return function.__self__ if is_method and is_generator(function.__self__) else None


def is_draw(function: Any) -> bool:
    """Return whether it may give another result each time, for the same arguments."""
    random = _random()
    return random is not None and (function is random.default_rng or generator_of(function) is not None)


def writes(function: Any) -> bool:
    """Return whether it is an operator that writes to its first operand."""
    return function in _WRITING_OPERATORS


def only_computes(function: Any) -> bool:
    """Return whether it changes nothing but a generator's state and arrays that it is given as outputs."""
    name = getattr(function, "__name__", "")
    if generator_of(function) is not None:
        return name not in _NOT_DRAWS and not name.startswith("_")
    if type(function) is Method:
        return name in _COMPUTING_METHODS
    if ufunc := ufunc_of(function):
        return name != "at" and not calls_python(ufunc)
    return not writes(function) and name not in _ACTING


def selects(function: Any) -> bool:
    """Return whether the shape of its result always depends on the data."""
    return getattr(function, "__name__", "") in _VARYING


def has_varying_shape(function: Any, arrays: list[Any], argument_count: int) -> bool:
    """Return whether the shape of this call's result depends on the data."""
    name = getattr(function, "__name__", "")
    if function is operator.getitem:
        return any(index.dtype.kind == "b" for index in arrays[1:])
    is_selecting = (name == "repeat" and len(arrays) > 1) or (name == "where" and argument_count == 1)
    return bool(arrays) and (selects(function) or is_selecting)


def cannot_fail(function: Any, arrays: list[Any], has_numbers: bool) -> bool:
    """Return whether it gives one shape and dtype, and never raises, for any values of arrays and traced numbers."""
    if function in _NEVER_FAILING:
        return not has_numbers
    has_integers = any(array.dtype.kind in "iu" for array in arrays[1:])  # They may be indices or exponents.
    is_elementwise = type(function) is np.ufunc or is_operator(function)
    return is_elementwise and not has_integers and not (has_numbers and function is operator.getitem)
