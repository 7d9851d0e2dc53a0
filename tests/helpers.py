"""What many test files need."""

import collections
import copy
import importlib
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from exprc import ExprcError, dsl, jit

CALLS = 3  # after each change. The second may trace again, once it has seen which integers vary


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def whole(*shape, seed=0, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-8, 9, shape).astype(dtype)


def value(engine, expr, *shape, **options):
    return np.asarray(dsl.compute(engine, expr, *shape, **options))


def assert_same(actual, expected):
    """Equal in shape, dtype and value, with NaN equal to NaN and -0.0 unequal to 0.0."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def assert_equal(actual, expected):
    """As `assert_same`, for sums, where the sign of a zero depends on the order."""
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


@contextmanager
def refused(error, code, match=None):
    with pytest.raises(error, match=match) as caught:
        yield
    assert isinstance(caught.value, ExprcError) and caught.value.code == code


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, gain, bias, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5) * gain + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def run_python(program, seconds=120, **environment):
    """Run a program in a new process, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONIOENCODING": "utf-8"} | environment,
        timeout=seconds,
    )
    assert done.returncode == 0, done.stderr
    return done


@contextmanager
def python_runs():
    """Lists each call that runs a jitted function's own Python, as "traced" or "plain". A replay adds nothing."""
    module, runs = importlib.import_module("exprc.tracing.dispatcher"), []
    trace, call_plain = module.trace, module.call_plain

    def counted_trace(tracer, *args):
        runs.append("traced")
        place, outcome = len(runs) - 1, trace(tracer, *args)
        if tracer.plain_reason is not None:  # it turned plain on the way
            runs[place] = "plain"
        return outcome

    def counted_plain(*args):
        runs.append("plain")
        return call_plain(*args)

    def counted_sized_trace(*args):
        outcome = trace(*args)
        runs.extend(["traced"] * (outcome.replay is not None))  # Without a replay, an ordinary trace follows.
        return outcome

    with (
        mock.patch.multiple(module, trace=counted_trace, call_plain=counted_plain),
        mock.patch("exprc.tracing.sizes.history.trace", counted_sized_trace),
    ):
        yield runs


def call_at(level, jitted, *arguments):
    """The result of one more call, which `explain` must put at this level, and which must then run at it."""
    explanation = jitted.explain(*arguments)
    assert explanation.level == level, explanation
    with python_runs() as runs:
        result = jitted(*arguments)
    assert runs[:1] == {"replay": [], "rerun": ["traced"], "plain": ["plain"]}[level], f"it ran as {runs}"
    return result


def assert_alike(actual, expected):
    """Of the same types at every depth, and with the same values but for rounding."""
    assert type(actual) is type(expected), f"{actual!r} is not of the type of {expected!r}"
    match expected:
        case np.ndarray() | np.generic() | float() if np.asarray(expected).dtype.kind in "fc":
            np.testing.assert_allclose(actual, expected, 2e-5, 2e-5, strict=True)
        case np.ndarray():
            np.testing.assert_array_equal(actual, expected, strict=True)
        case np.random.Generator():
            assert actual.bit_generator.state == expected.bit_generator.state
        case list() | tuple() | collections.deque():
            for pair in zip(actual, expected, strict=True):
                assert_alike(*pair)
        case dict():
            assert_alike(list(actual.items()), list(expected.items()))
        case _ if actual is not expected and hasattr(expected, "__dict__"):
            assert_alike(vars(actual), vars(expected))
        case _:
            assert actual is expected or actual == expected


def assert_agrees(function, *arguments, **options):
    """`assert_twins_agree` for a function whose state is all in its arguments."""
    return assert_twins_agree(lambda: (function, *copy.deepcopy(arguments)), **options)


def assert_twins_agree(build, *, level, engine=None, changes=(), host_steps=None):
    """A jitted function has the results and the effects of the plain one over several calls, and runs at this level.

    `build` gives a new function and its arguments, once for each side. Each of `changes` takes the arguments. Between
    calls the elements of each array argument move round, so that a replay of old values shows. `host_steps` are the
    last parts of their names.
    """
    (function, *ours), (plain, *theirs) = build(), build()
    jitted = jit(function, engine=engine)
    for change in (lambda *_: None, *changes):
        change(*ours), change(*theirs)
        for number in range(1, CALLS + 1):
            result = call_at(level, jitted, *ours) if number == CALLS else jitted(*ours)
            assert_alike((result, ours), (plain(*theirs), theirs))
            for array in (*ours, *theirs):
                if type(array) is np.ndarray and array.flags.writeable:
                    array[...] = np.roll(array, 1)
    if host_steps is not None:
        assert [step.name.rpartition(".")[2] for step in jitted.explain(*ours).host_steps] == host_steps
    return jitted


def line_of(function, offset):
    """How a report ends the place that is so many lines into a function."""
    return f"{os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno + offset}"


def is_rolled(jitted, *arguments):
    return any("trip" in kernel.runs for kernel in jitted.explain(*copy.deepcopy(arguments)).kernels)
