"""Every random program starts with the text of this file, which holds its outside state and its helpers.

The program's function is appended to it. The last section is for the scripts that run between calls.
"""

import bisect  # noqa: F401  (the appended function uses these)
import collections
import contextlib
import copy  # noqa: F401
import functools  # noqa: F401
import math  # noqa: F401
import operator  # noqa: F401
import types

import numpy as np


class Layer:
    def apply(self, x):
        return x + 1


class Model(Layer):
    calls = 0

    def __init__(self):
        self.w = self.state = self.previous = None
        self.gain = 2.0
        self.steps = 0
        self.__offset = 1.0

    @property
    def offset(self):
        return self.__offset

    @offset.setter
    def offset(self, value):
        self.steps += 1
        self.__offset = value

    @property
    def doubled(self):
        return self.w * 2

    def apply(self, x):
        return super().apply(x) * self.gain

    def remember(self, x):
        self.state = np.maximum(self.state, x) - 1
        return self.state


class Slots:
    __slots__ = ("count", "values")


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __add__(self, other):
        return Pair(self.first + other.first, self.second - other.second)

    def __getitem__(self, position):
        return self.second if position else self.first


class Counting:
    """This context manager counts its uses, and swallows an IndexError."""

    def __enter__(self):
        tally["entered"] += 1

    def __exit__(self, kind, error, traceback):
        tally["failed"] += kind is not None
        return isinstance(error, IndexError)


Point = collections.namedtuple("Point", "x y")

WEIGHTS = carried = None
GAIN, COUNT, ENABLED = 0.5, 0, True
model, slots = Model(), Slots()
slots.count = 0
settings = types.SimpleNamespace(scale=2.0)
table, layers, history = {"rate": 2.0}, [], []
recent = collections.deque(maxlen=2)
tally = collections.Counter()
rates = iter([1.0, 2.0, 0.5, -1.0] * 50)
rng = np.random.default_rng(0)


def activate(x):
    return np.maximum(x, 0)


def shifted(x, by=1, *, scale=2):
    return x * scale + by


def bump(x):
    x += 1


def checked(x):
    if x.max() > 2:
        raise ValueError("too large")
    return x


def multiples(x):
    for factor in (1, 2):
        tally["yielded"] += 1
        yield x * factor


@contextlib.contextmanager
def raised(x):
    x += 1
    try:
        yield x
    finally:
        x -= 1


def make_accumulator():
    total = 0

    def add(x):
        nonlocal total
        total = total + x.max()
        return total

    return add, lambda: total


accumulate, get_total = make_accumulator()


def get_carried():
    return carried


def set_carried(value):
    global carried
    carried = value


# What follows is for the scripts, which patch helpers with the first two functions.


def clamp(x):
    return np.minimum(x, 1)


def subtract_gain(self, x):
    return x - self.gain


def array(seed, shape, dtype, layout="C"):
    """Returns small whole numbers, in C order, in Fortran order, or as every other element of a larger array."""
    values = np.array(np.random.default_rng(seed).integers(0 if dtype == "bool" else -3, 4, shape))
    if dtype.startswith("complex"):
        values = values + 1j * np.random.default_rng([seed, 1]).integers(-3, 4, shape)
    values = np.array(values % 2 if dtype == "bool" else values, dtype, order="F" if layout == "F" else "C")
    return values.repeat(2, -1)[..., ::2] if layout == "strided" and shape else values


def overlapping(seed, shape, dtype, layout):
    base = array(seed, (shape[0] + 1, *shape[1:]), dtype, layout)
    return base[:-1], base[1:]


def refill(x, seed):
    if isinstance(x, np.ndarray) and x.flags.writeable:
        x[...] = array(seed, x.shape, x.dtype.name)


def reset(seed, *form):
    """Binds every array of the outside state to a new one."""
    global WEIGHTS
    WEIGHTS, model.w, model.state, slots.values, table["bias"], first, *layers[:] = (
        array(seed + number, *form) for number in range(8)
    )
    set_carried(first)
    model.previous = None
    recent.clear()


def outside_state():
    """Returns all that a call may have changed, apart from its arguments."""
    return {
        "globals": {"WEIGHTS": WEIGHTS, "GAIN": GAIN, "COUNT": COUNT, "ENABLED": ENABLED},
        "cells": {"carried": get_carried(), "total": get_total()},
        "model": model,
        "Model.calls": Model.calls,
        "slots": {"count": slots.count, "values": slots.values},
        "settings": settings,
        "table": table,
        "layers": layers,
        "history": history,
        "recent": recent,
        "tally": tally,
        "rates left": rates.__length_hint__(),
        "rng": rng.bit_generator.state,
    }
