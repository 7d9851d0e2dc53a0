"""Gives NumPy's exceptions exprc's error codes, so that one mistake raises the same in a traced and a plain call.

The exception that results belongs to both libraries. It has NumPy's class and text, so that the user's handlers work as
they do without `jit`, and it is also an `ExprcError` with a code.
"""

import functools
import re
from typing import Any, cast

from exprc import errors
from exprc.errors import ArgumentError, BoundsError, DTypeError, ExprcError, ShapeError, brief

# These codes report no mistake. They say only that exprc has no kernel for something that NumPy may well do.
UNSUPPORTED_CODES = frozenset(
    ("unsupported-function", "unsupported-dtype", "unsupported-array", "data-dependent", "not-an-array", "rank-limit")
)

# Where exprc has not tried the operation itself, the mistake is recognised by NumPy's message. Each row has NumPy's
# class and a pattern for its wording, and then exprc's class and code.
_NUMPY_MESSAGES: tuple[tuple[type[Exception], str, type[ExprcError], str], ...] = (
    (
        ValueError,
        r"^axis -?\d+ is out of bounds|axes don't match|repeated axis|duplicate value in 'axis'",
        errors.AxisError,
        "bad-axis",
    ),
    (ValueError, "cannot select an axis to squeeze", ShapeError, "bad-axis"),
    (
        ValueError,
        "could not (be )?broadcast|shape[ -]mismatch|mismatch in its core dimension|not aligned|non-broadcastable"
        "|input array.* (dimensions|same shape)|does not have enough dimensions|output parameter for reduction",
        ShapeError,
        "shape-conflict",
    ),
    (ValueError, "cannot reshape array|one unknown dimension", ShapeError, "bad-reshape"),
    (ValueError, "need at least one array to", ShapeError, "nothing-to-join"),
    (ValueError, "zero-size array to reduction|attempt to get arg|All-NaN slice", errors.EmptyError, "empty-reduction"),
    (ValueError, "array split does not|negative dimensions|window shape cannot", ShapeError, "bad-length"),
    (ValueError, "einstein sum", ArgumentError, "bad-subscripts"),
    (ValueError, "(destination|output array|array) is read-only", ArgumentError, "read-only-output"),
    (ValueError, "Integers to negative integer powers", ArgumentError, "negative-power"),
    (IndexError, r"index -?\d+ is out of bounds", BoundsError, "index-out-of-range"),
    (
        IndexError,
        "too many indices|boolean index did not match|only integers, slices|arrays used as ind",
        BoundsError,
        "bad-index",
    ),
    (OverflowError, r"Python integer -?\d+ out of bounds", errors.ScalarOverflowError, "scalar-overflow"),
    (
        TypeError,
        "^Cannot cast |^ufunc '.*' not supported|^numpy boolean|^The numpy boolean",
        DTypeError,
        "dtype-conflict",
    ),
    (RuntimeError, r"^Can't call numpy\(\) on Tensor", errors.SharingError, "needs-copy"),
    (TypeError, r"len\(\) of unsized object", DTypeError, "no-length"),
)


def with_code(error: BaseException, refusal: ExprcError | None = None, may_be_handled: bool = False) -> BaseException:
    """Return an exception of NumPy's class and text that is also an `ExprcError`, or the error itself if no code fits.

    `refusal` is the error that exprc raised for the same operation. If `may_be_handled`, the function's own handlers
    may see the exception. It then gains no built-in class that NumPy's lacks, so that the same handler takes it.
    """
    is_numpys = type(error).__module__.partition(".")[0] in ("builtins", "numpy")
    if isinstance(error, ExprcError) or not is_numpys:
        return error
    if refusal is None or refusal.code in UNSUPPORTED_CODES or not isinstance(error, Exception):
        refusal = _recognise(error)
    if refusal is None:
        return error
    built_in_bases = [base for base in type(refusal).__mro__ if base.__module__ == "builtins"]
    would_change_handler = may_be_handled and not all(isinstance(error, base) for base in built_in_bases)
    exprc_class = ExprcError if would_change_handler else type(refusal)
    coded = _make_error(exprc_class, type(error), refusal.code, refusal.message, str(error), error.args)
    vars(coded).update(vars(error))
    for name in getattr(type(error), "__slots__", ()):
        setattr(coded, name, getattr(error, name))
    if refusal.message != brief(error):
        coded.add_note(str(refusal))
    coded.__cause__, coded.__context__ = error.__cause__, error.__context__
    coded.__suppress_context__ = error.__suppress_context__
    return coded.with_traceback(error.__traceback__)


def _recognise(error: BaseException) -> ExprcError | None:
    """Return exprc's error for the mistake that NumPy's message describes, if it is a known one."""
    for numpy_class, wording, exprc_class, code in _NUMPY_MESSAGES:
        if isinstance(error, numpy_class) and re.search(wording, str(error)):
            return exprc_class(code, brief(error))
    return None


def _make_error(
    exprc_class: type[ExprcError],
    numpy_class: type[BaseException],
    code: str,
    message: str,
    text: str,
    args: tuple[Any, ...],
) -> ExprcError:
    """Return an exception of both classes that prints as `text`. Unpickling one calls this function again."""
    kind = _combined_class(cast(Any, exprc_class), cast(Any, numpy_class))
    error = kind.__new__(kind, *args)
    recipe = exprc_class, numpy_class, code, message, text, args
    vars(error).update(code=code, message=message, _text=text, _recipe=recipe)
    return error


@functools.cache
def _combined_class(exprc_class: Any, numpy_class: Any) -> type[ExprcError]:
    """Return a subclass of both that has the name of NumPy's, so that a traceback reads as it does without `jit`."""
    members = {
        "__str__": lambda self: self._text,
        "__reduce__": lambda self: (_make_error, self._recipe),
        "__module__": numpy_class.__module__,
    }
    bases = (exprc_class,) if issubclass(exprc_class, numpy_class) else (exprc_class, numpy_class)
    return type(numpy_class.__name__, bases, members)
