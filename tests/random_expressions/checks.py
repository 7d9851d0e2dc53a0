"""The ways to run a random program, each compared with what NumPy gave."""

import numpy as np

import exprc
from exprc import dsl
from exprc.ir.graph.interpreter import interpret
from tests.random_expressions.memory import Placed, random_layout


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
    np.testing.assert_array_equal(actual, expected)
    if expected.dtype.kind == "c":  # The comparison above takes any two numbers with a NaN for equal.
        np.testing.assert_array_equal([actual.real, actual.imag], [expected.real, expected.imag])


def _assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


def _assert_inputs(placed, expected):
    for each, values in zip(placed, expected, strict=True):
        assert_same(each.array, values)
        each.assert_gaps_untouched()


def _expressions(program, placed):
    return program.function()(*(dsl.leaf(each.array) for each in placed))


def check_interpreter(program):
    roots = [expr._node for expr in _expressions(program, program.place_inputs())]
    _assert_all_same(interpret(roots), program.expected)


def check_compute(program, engine):
    placed = program.place_inputs()
    _assert_all_same(dsl.compute(engine, _expressions(program, placed)), program.expected)
    _assert_inputs(placed, [program.values[name] for name in program.inputs])


def check_jit(program, engine):
    jitted = exprc.jit(program.function(), engine=engine)
    for _ in ("traced", "replayed"):
        placed = program.place_inputs()
        _assert_all_same(jitted(*(each.array for each in placed)), program.expected)
        _assert_inputs(placed, [program.values[name] for name in program.inputs])


def check_compute_into(program, engine):
    """Each result goes into a part of an input if one has room for it, and else into an array of its own."""
    random, placed = program.random, program.place_inputs()
    afterwards = [each.array.copy() for each in placed]
    free = [k for k, (_, layout) in enumerate(program.inputs.values()) if 0 not in (layout.steps or ())]
    expressions, outputs = _expressions(program, placed), []
    for expected in program.expected:
        windows = [(k, _window(random, placed[k].array, expected)) for k in free]
        if (windows := [pair for pair in windows if pair[1]]) and random.random() < 0.9:
            number, window = random.choice(windows)
            free.remove(number)
        else:
            number, window = len(placed), lambda x: x
            placed.append(Placed(np.ones_like(expected), random_layout(random, expected.ndim, writable=True)))
            afterwards.append(placed[-1].array.copy())
        outputs.append(window(placed[number].array))
        window(afterwards[number])[...] = expected
    dsl.compute_into(engine, expressions, tuple(outputs))
    _assert_inputs(placed, afterwards)


def _window(random, array, result):
    """A function that takes a view with the result's shape and dtype out of `array`, or None."""
    if array.dtype.name != result.dtype.name or array.ndim < result.ndim:
        return None
    shape = (1,) * (array.ndim - result.ndim) + result.shape
    order = random.sample(range(array.ndim), array.ndim) if random.random() < 0.3 else range(array.ndim)
    spare = [array.shape[axis] - length for axis, length in zip(order, shape, strict=True)]
    if min(spare, default=0) < 0:
        return None
    starts = [random.choice([0, min(room, 1), room]) for room in spare]
    key = [slice(start, start + length) for start, length in zip(starts, shape, strict=True)]
    flips = [slice(None, None, random.choice([1, 1, 1, 1, -1])) for _ in shape]
    return lambda x: x.transpose(order)[*key, ...][*flips, ...][*[0] * (array.ndim - result.ndim), ...]
