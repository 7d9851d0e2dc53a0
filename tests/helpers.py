"""What many test files need."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np
import pytest

from exprc import ExprcError, dsl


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
        text=True,
        env=os.environ | environment,
        timeout=seconds,
    )
    assert done.returncode == 0, done.stderr
    return done
