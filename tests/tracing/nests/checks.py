"""Compares a jitted function that must run as a serial kernel with the plain one, bit for bit unless told otherwise."""

import collections
import contextlib
import copy
import traceback
import warnings
from unittest import mock

import numpy as np

from exprc import jit
from exprc.tracing.nests.resuming import Resumption
from tests.helpers import python_runs


def assert_same(actual, expected, tolerance=0.0):
    assert type(actual) is type(expected), f"{actual!r} is not of the type of {expected!r}"
    if isinstance(expected, tuple | list | collections.deque):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, np.random.Generator):
        assert actual.bit_generator.state == expected.bit_generator.state
    elif isinstance(expected, np.ndarray | np.inexact | float | complex):
        if tolerance and np.asarray(expected).dtype.kind in "fc":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
        if isinstance(expected, np.ndarray):
            assert actual.flags.c_contiguous == expected.flags.c_contiguous
            assert actual.flags.writeable == expected.flags.writeable
    elif hasattr(expected, "__dict__") and not callable(expected):
        assert_same(list(vars(actual).items()), list(vars(expected).items()), tolerance)
    else:
        assert actual is expected or actual == expected


@contextlib.contextmanager
def resumptions():
    """Gives a list that has an item for each time that Python takes over from a kernel."""
    calls, original = [], Resumption.__call__

    def counted(self, *arguments):
        calls.append(self)
        return original(self, *arguments)

    with mock.patch.object(Resumption, "__call__", counted):
        yield calls


def _outcome(function, arguments):
    """The result, or the exception with the innermost line of a test file that it came from."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments), None, None
    except Exception as error:
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if "test_" in x.filename]
        return None, error, lines[-1]


def check(function, *arguments, resumes=False, tolerance=0.0, level="replay", jitted=None, make=None):
    """Three calls give Python's results, writes and errors. Python takes over from the kernel only if it `resumes`.

    `make` gives the arguments, where a copy would not keep what they share.
    """
    jitted, make = jitted or jit(function), make or (lambda: copy.deepcopy(arguments))
    for _ in range(3):
        ours, theirs = make(), make()
        expected, expected_error, expected_line = _outcome(function, theirs)
        with resumptions() as resumed, python_runs() as runs:
            actual, error, line = _outcome(jitted, ours)
        if expected_error is None and error is not None:
            raise error
        assert isinstance(error, type(expected_error)), error
        assert (str(error), line) == (str(expected_error), expected_line)
        assert_same((actual, ours), (expected, theirs), tolerance)
        assert bool(resumed) == resumes
    if expected_error is None:
        report = jitted.explain(*make())
        assert (report.level, "serial" in [kernel.form for kernel in report.kernels]) == (level, True), report
        assert runs == {"replay": [], "rerun": ["traced"]}[level]
    return jitted


def assert_same_as_python(function, make):
    """Three calls on the arguments from `make` give Python's results, writes and errors, at whatever level."""
    jitted = jit(function)
    for _ in range(3):
        ours, theirs = make(), make()
        (actual, error, line), (expected, expected_error, expected_line) = (
            _outcome(jitted, ours),
            _outcome(function, theirs),
        )
        assert (repr(error), line) == (repr(expected_error), expected_line)
        assert_same((actual, ours), (expected, theirs))


def ramp(*shape, dtype=np.float64):
    """Small whole numbers in no order, some negative, whose sums are exact."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)
