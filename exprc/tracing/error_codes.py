"""Gives NumPy's exceptions exprc's codes, so that one mistake raises the same at every level."""

import functools
import re
from typing import Any, cast

from exprc import errors
from exprc.errors import ArgumentError, BoundsError, DTypeError, ExprcError, ShapeError, brief

# The codes that say only that exprc has no kernel for something that NumPy may well do.
UNSUPPORTED_CODES = frozenset(
    ("unsupported-function", "unsupported-dtype", "unsupported-array", "data-dependent", "not-an-array", "rank-limit")
)

# For the plain level: NumPy's type and wording, then our type and code.
_MESSAGES: tuple[tuple[type[Exception], str, type[ExprcError], str], ...] = (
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
    """An exception of NumPy's type and text that is also an `ExprcError`, or else the error as it is.

    `refusal` is what exprc had to say about the same operation. If the function's own handlers may see the exception,
    it is of no built-in class that NumPy's is not, so that the same one takes it.
    """
    if isinstance(error, ExprcError) or type(error).__module__.partition(".")[0] not in ("builtins", "numpy"):
        return error
    if refusal is None or refusal.code in UNSUPPORTED_CODES or not isinstance(error, Exception):
        refusal = _recognised(error)
    if refusal is None:
        return error
    built_in = [base for base in type(refusal).__mro__ if base.__module__ == "builtins"]
    ours = ExprcError if may_be_handled and not all(isinstance(error, base) for base in built_in) else type(refusal)
    coded = _coded(ours, type(error), refusal.code, refusal.message, str(error), error.args)
    vars(coded).update(vars(error))
    for name in getattr(type(error), "__slots__", ()):
        setattr(coded, name, getattr(error, name))
    if refusal.message != brief(error):
        coded.add_note(str(refusal))
    coded.__cause__, coded.__context__ = error.__cause__, error.__context__
    coded.__suppress_context__ = error.__suppress_context__
    return coded.with_traceback(error.__traceback__)


def _recognised(error: BaseException) -> ExprcError | None:
    for theirs, wording, ours, code in _MESSAGES:
        if isinstance(error, theirs) and re.search(wording, str(error)):
            return ours(code, brief(error))
    return None


def _coded(
    ours: type[ExprcError], theirs: type[BaseException], code: str, message: str, text: str, args: tuple[Any, ...]
) -> ExprcError:
    kind = _both(cast(Any, ours), cast(Any, theirs))
    error = kind.__new__(kind, *args)
    vars(error).update(code=code, message=message, _recipe=(ours, theirs, code, message, text, args))
    return error


@functools.cache
def _both(ours: Any, theirs: Any) -> type[ExprcError]:
    members = {
        "__str__": lambda self: self._recipe[4],
        "__reduce__": lambda self: (_coded, self._recipe),
        "__module__": theirs.__module__,
    }
    return type(theirs.__name__, (ours,) if issubclass(ours, theirs) else (ours, theirs), members)
