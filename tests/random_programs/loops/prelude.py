"""Each random program with loops starts with this text, which has its helpers and its outside state."""

import bisect  # noqa: F401
import collections  # noqa: F401
import heapq  # noqa: F401
import itertools  # noqa: F401
import math  # noqa: F401

import numpy as np


def array(seed, shape, dtype="float64", layout="C"):
    """Small multiples of a half, some of them negative."""
    random = np.random.default_rng(seed)
    values = random.integers(-8, 9, shape) / (2 if np.dtype(dtype).kind in "fc" else 1)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.integers(-2, 3, shape)
    values = values.astype(dtype) if np.dtype(dtype).kind != "u" else values.astype(np.int64).astype(dtype)
    if layout == "strided":
        return np.repeat(values, 2, axis=-1)[..., ::2]
    return values[::-1] if layout == "reversed" else np.asarray(values, order=layout)


def indices(seed, length):
    """Indices that are in range for an array of this length, half of them negative."""
    return np.random.default_rng(seed).integers(-length, max(length, 1), length)


def overlapping(seed, shape, dtype, layout):
    whole = array(seed, (shape[0] + 1, *shape[1:]), dtype, layout)
    return whole[1:], whole[:-1]


class Model:
    def __init__(self):
        self.rate, self.steps, self.offset = 0.5, 3, None
        self.counts = np.zeros(5, np.int64)
        self.field = None

    def scaled(self, value):
        return value * self.rate + self.steps


def reset(seed):
    global GAIN, COUNT, ENABLED, TABLE, LOG, SETTINGS, model, rng, numpy_state
    GAIN, COUNT, ENABLED, TABLE, LOG = 1.5, 3, True, array(seed, 7), []
    SETTINGS, model, rng = {"shift": 2, "bounds": (-1.0, 2)}, Model(), np.random.default_rng(seed)
    numpy_state = np.random.RandomState(seed).get_state()


def with_own_random_state(function):
    """Two imports of a program share `np.random`, so each call swaps its own state in."""

    def call(*arguments):
        global numpy_state
        np.random.set_state(numpy_state)  # noqa: NPY002
        try:
            return function(*arguments)
        finally:
            numpy_state = np.random.get_state()  # noqa: NPY002

    return call


def outside_state():
    draws = rng.bit_generator.state, numpy_state
    return {"globals": (GAIN, COUNT, ENABLED, TABLE, LOG, SETTINGS), "model": model, "generators": draws}


def bump(values, position):
    values[position] += 1
    return values[position]


def rotate(values):
    first = values[0]
    for position in range(1, len(values)):
        values[position - 1] = values[position]
    values[-1] = first
    return first


def grown(counts, number):
    counts[0] += 1
    number = number * 3_000_000_007 + 1
    counts[-1] -= 1
    return number


def find(values, limit):
    for position, value in enumerate(values):
        if value.real > limit:
            return position
    return None


def clamp(value, low=-4, *, high=4.0):
    if value < low:
        return low
    return high if value > high else value


def ordered(first, second):
    return (first, second) if first <= second else (second, first)


def take(items):
    return items.pop() if items else 0


def halved(values):
    values *= 0.5
    return values


def smoothed(values, weight=0.25):
    result = values.copy()
    result[1:-1] += weight * (values[2:] - values[:-2])
    return result


def opaque(value):
    """No kernel does this."""
    print(f"{value!r:.12}")
    return len(repr(value)) % 5
