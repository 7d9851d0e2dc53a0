"""A jitted function does what the plain one does, and traces only when it must."""

import collections
import copy
import functools
import inspect
import math

import numpy as np
import pytest

import exprc
from exprc import DeviceError, Tensor, dsl
from tests.helpers import (
    assert_agrees,
    assert_alike,
    assert_close,
    assert_equal,
    assert_same,
    call_at,
    floats,
    python_runs,
    refused,
    value,
    whole,
)

X = whole(6, 7)
SCALE = 2.0
WEIGHTS = np.ones(7, np.float32)


@pytest.fixture
def jit(engine):
    return exprc.jit(engine=engine)


def test_arrays_give_arrays_and_tensors_give_tensors(engine):
    double = exprc.jit(lambda x: x * 2)
    for _ in range(2):
        array, tensor = double(X), double(engine.from_matrix(X))
        assert type(array) is np.ndarray and array.flags.writeable and array.flags.c_contiguous
        assert type(tensor) is Tensor and tensor.engine is engine
        assert_same(array, X * 2)
        assert_same(tensor, X * 2)


def test_arguments_and_results_may_nest(jit):
    Pair = collections.namedtuple("Pair", "low high")

    @jit
    def describe(data, *, shift):
        x, (y, label) = data["x"], data["rest"]
        return {"range": Pair(x.min() + shift, y.max()), "items": [x, label, None, shift * 2]}

    for shift in (1.0, 2.5):
        result = describe({"x": X, "rest": [X * 2, "name"]}, shift=shift)
        assert (result["range"].low, result["range"].high) == (X.min() + shift, X.max() * 2)
        assert result["items"][0] is X and result["items"][1:] == ["name", None, shift * 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.add(x, 1), np.maximum(x, 0), np.fmin(x, 1), np.square(x), np.power(x, 2), np.logical_not(x)),
        lambda x: (np.where(x > 0, x, 0), np.where(x > 0, 1.0, 0.0) * x, np.clip(x, -2, 3), np.round(x / 7, 2)),
        lambda x: (np.sum(x, 0), np.max(x, axis=1, keepdims=True), np.argmin(x), np.any(x > 7), np.add.reduce(x)),
        lambda x: (np.concatenate([x, X], axis=1), np.stack([x, x]), np.pad(x, 1), np.flip(x, 0), np.expand_dims(x, 1)),
        lambda x: (np.dot(x, x.T), X.T @ x, np.matmul(x, x[0]), np.moveaxis(x[None], 0, -1), np.reshape(x, (7, 6))),
        lambda x: (np.zeros_like(x), np.full_like(x, 3, int), np.float64(2) * x, np.arange(np.shape(x)[1]) + x),
    ],
)
@pytest.mark.float64
def test_numpy_functions_work_on_expressions(jit, function):
    for actual, expected in zip(jit(function, fullgraph=True)(X), function(X), strict=True):
        assert_equal(actual, expected)
    assert not jit(function).explain(X).host_steps


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: np.sort(x), "np.sort"),
        (lambda x: np.linalg.inv(x[:, :6]), "np.linalg.inv"),
        (lambda x: np.gcd(x.astype(np.int32), 6), "np.gcd"),
        (lambda x: np.hypot.accumulate(x), "np.hypot.accumulate"),
        (lambda x: np.add(x, x, order="F"), "np.add"),
        (lambda x: np.pad(x, 1, "median"), "np.pad"),
    ],
)
def test_a_function_without_a_kernel_names_itself(engine, function, name):
    jitted = assert_agrees(function, X, level="replay", engine=engine)
    assert [step.name for step in jitted.explain(X).host_steps] == [name]


def _shifted(x, y):
    x[1:] = x[:-1]
    y[:, ::2] += x[:, ::2]


def _through_views(x, y):
    row, flat = x.T[2], y.reshape(-1)
    row *= 2
    flat[3:9] = row
    x += 1
    return row + y[:, 0]


def _through_copies(x, y):
    reshaped, picked, number, copy = x.T.reshape(-1), x[[0, 1]], x[0, 0], y.copy()
    reshaped[:] = 0
    picked += 1
    copy -= 1
    x[0, 0], x[0, 1] = x[0, 1], number
    return reshaped.sum() + picked.sum() + copy.sum()


def _old_value(x, y):
    old = x * 2
    x[...], y[...] = y * 1, x.T.sum(1, keepdims=True).T
    return old + x


def _temporary(x, y):
    total = alias = np.zeros_like(x)
    total[1:-1] = x[2:] - x[:-2]
    alias += y
    np.multiply(total, 2, out=y)
    return total


def _indexed(x, y):
    x[np.array([4, 0, 4])] += y[:3]
    y[:, [1, 5]] = x[:, :2]
    y[0] = 2.5


@pytest.mark.parametrize("function", [_shifted, _through_views, _through_copies, _old_value, _temporary, _indexed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_writes_do_what_they_do_in_numpy(jit, function, order):
    jitted = jit(function)
    ours, theirs = ([np.array(whole(6, 7, seed=seed), order=order) for seed in (0, 1)] for _ in range(2))
    for _ in range(2):
        result, expected = jitted(*ours), function(*theirs)
        assert result is None if expected is None else np.array_equal(result, expected)
        assert_equal(ours[0], theirs[0])
        assert_equal(ours[1], theirs[1])


def test_one_array_passed_twice_is_one_array(jit):
    @jit
    def bump(a, b):
        a += 1
        return b * 2

    x, y = X.copy(), X.copy()
    for _ in range(2):
        assert_equal(bump(x, y), y * 2)
        assert_equal(bump(x, x), x * 2)
    assert_equal(x, X + 4)
    result = call_at("rerun", bump, x[1:], x[:-1])
    assert_equal(x, np.vstack([X[:1] + 4, X[1:] + 5]))
    assert_equal(result, x[:-1] * 2)
    assert_equal(bump(x[:, 0], x[:, 1]), x[:, 1] * 2)


def test_overlapping_arguments_are_read_before_they_are_written(jit):
    @jit
    def add(a, b):
        a += b

    x, expected = whole(5000), whole(5000)
    add(x[1:].copy(), x[:-1])
    add(x[1:], x[:-1])
    expected[1:] += expected[:-1]
    assert_equal(x, expected)


def test_bad_writes_are_refused(jit):
    @jit
    def add(a, b):
        a += b

    ints = np.zeros((6, 7), np.int32)
    add(X.copy(), X)
    frozen = X.copy()
    frozen.flags.writeable = False
    for arguments, code in (
        ((ints, X), "dtype-conflict"),
        ((X[0].copy(), X), "shape-conflict"),
        ((frozen, X), "read-only-output"),
    ):
        with refused(exprc.ExprcError, code):
            add(*arguments)
    assert not ints.any()
    assert_equal(frozen, X)


def _untraced_sum(x):
    total = np.frombuffer(bytearray(x.nbytes), x.dtype).reshape(x.shape)
    total += x[0]
    return total


def _rebinds_item(state):
    state["w"] = state["w"] + 1


@pytest.mark.parametrize(
    ("function", "argument", "level"),
    [
        (lambda x: x if x.sum() > 0 else -x, X, "replay"),
        (lambda x: float(x.sum()), X, "rerun"),
        (_untraced_sum, X, "rerun"),
        (lambda x: np.reshape(x, -1, copy=False), X, "replay"),
        (_rebinds_item, {"w": X}, "replay"),
        (lambda x: np.array(dsl.compute(exprc.CpuEngine(), x)), X, "rerun"),
        (lambda x: {x.ndim}, X, "replay"),
        (lambda x: x, {1, 2}, "replay"),
        (lambda x: x, X.astype(complex), "replay"),
        (lambda x: x, np.ma.ones(3), "replay"),
        (len, functools.reduce(lambda inner, _: [inner], range(70), X), "replay"),
    ],
)
def test_what_is_no_formula_gives_pythons_result(engine, function, argument, level):
    assert_agrees(function, argument, level=level, engine=engine)


def test_a_global_array_may_be_rebound(jit, monkeypatch):
    @jit
    def add(x):
        global WEIGHTS
        WEIGHTS = WEIGHTS + x[0]

    monkeypatch.setitem(globals(), "WEIGHTS", WEIGHTS)
    add(X), call_at("replay", add, X)
    assert_alike(WEIGHTS, 1 + 2 * X[0])


def test_tensors_of_two_engines_are_refused(engine, new_engine):
    add = exprc.jit(lambda a, b: a + b)
    add(engine.from_matrix(X), engine.from_matrix(X))
    with refused(DeviceError, "wrong-engine"):
        add(engine.from_matrix(X), new_engine().from_matrix(X))


def test_floats_are_run_time_values_with_pythons_arithmetic(engine, jit):
    def step(x, rate, beta):
        assert isinstance(rate, float)
        return x * (1 - beta) / (1 - beta**3) - rate

    jitted, x = jit(step), floats(100)
    jitted(x, 0.1, 0.9)
    compiles = engine.stats().compiles
    for rate, beta in ((0.3, 0.999), (-0.0, 0.5), (math.inf, 1e-9)):
        assert_same(call_at("replay", jitted, x, rate, beta), x * (1 - beta) / (1 - beta**3) - rate)
    assert engine.stats().compiles == compiles


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * a if a > 0 else x - a,
        lambda x, a: x * math.copysign(2, a),
        lambda x, a: x[: int(abs(a))],
        lambda x, a: x * np.exp(a),
        lambda x, a: x * np.float32(a) + np.ones(7) * a,
        lambda x, a: x + (1 if a.is_integer() else max(a, 0.25)),
        lambda x, a: x + {1.0: 5}.get(a, 6) + len(f"{a}"),
        lambda x, a: x * (1 / a if a else 7),
    ],
)
@pytest.mark.float64
def test_a_float_that_python_looks_at_is_still_right(jit, function):
    jitted = jit(function)
    for a in (1.0, 2.5, -3.0, 0.0, -0.0, 1.0, np.float32(2), np.float64(-1.5)):
        assert_same(jitted(X, a), function(X, a))


def test_a_caught_error_among_floats_holds_only_for_them(jit):
    def shifted(x, a):
        try:
            return x + int(a)
        except (ValueError, OverflowError):
            return x

    for first in (np.nan, np.inf):
        jitted = jit(shifted)
        for a in (first, 3.0, first):
            assert_equal(jitted(X, a), shifted(X, a))


def test_python_errors_among_floats_still_happen(jit):
    scaled = jit(lambda x, a: x * (1 / a))
    scaled(X, 2.0)
    with pytest.raises(ZeroDivisionError):
        scaled(X, 0.0)


@pytest.mark.float64
def test_other_arguments_are_traced_by_value_and_type(jit):
    add, flags = jit(lambda x, k: x + (k or 0)), np.array([True, False])
    for calls in range(2):
        with python_runs() as runs:
            for k in (1, True, 1.0, 2, None, 1, True):
                assert_same(add(flags, k), flags + (k or 0))
        assert len(runs) == (0 if calls else 5)


def test_every_layout_and_dtype_gets_its_own_plan(jit):
    double = jit(lambda x: x + x)
    square = whole(7, 7)
    for x in (
        square,
        square.T,
        square[::-1],
        square.view(np.int32),
        square.astype(">f4"),
        square[:3],
        square[0],
        square,
    ):
        assert_same(double(x), x + x)


def test_a_changed_global_or_closure_value_is_used(jit, monkeypatch):
    shift = 1.0
    function = jit(lambda x: x * SCALE + shift)
    assert_equal(function(X), X * 2 + 1)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_equal(function(X), X * 3 + 1)
    shift = 5.0
    assert_equal(function(X), X * 3 + 5)


def test_captured_arrays_are_live(engine, jit, monkeypatch):
    monkeypatch.setitem(globals(), "WEIGHTS", np.ones(7, np.float32))
    bias, tensor, deeper = np.zeros(7, np.float32), engine.create_tensor(7), {"gain": np.ones(7, np.float32)}
    default = np.zeros(7, np.float32)
    function = jit(lambda x, extra=default: x * deeper["gain"] * (WEIGHTS * 2) - np.abs(bias) + tensor + extra * 2)
    assert_equal(function(X), X * 2)
    WEIGHTS[:], bias[:], deeper["gain"][:], default[:] = 3, -1, 2, 5
    engine.write(tensor, np.full(7, 4, np.float32))
    assert_equal(function(X), X * 12 + 13)
    bias = np.zeros(7, np.float32)
    assert_equal(function(X), X * 12 + 14)


def test_a_captured_array_may_be_updated_or_indexed(jit):
    total, table = np.zeros(7, np.float32), X.copy()

    @jit
    def add_row(ids):
        total[...] += table[ids].sum(0)

    for _ in range(3):
        add_row(np.array([1, 2]))
    assert_equal(total, 3 * (X[1] + X[2]))


def test_a_counter_that_the_function_advances_goes_on_counting(jit):
    step = 0

    @jit
    def scaled(x):
        nonlocal step
        step += 1
        return x * step

    assert [scaled(X)[0, 0] / X[0, 0] for _ in range(3)] == [1, 2, 3]
    assert_equal(call_at("replay", scaled, X), X * 4)


def test_jitted_functions_nest_and_work_as_methods(engine, jit):
    factor = 2.0
    inner = jit(lambda x, shift: x * factor + shift)

    class Layer:
        @jit
        def forward(self, x, shift):
            """Doc."""
            return inner(x, shift).sum(1)

    layer = Layer()
    assert_equal(layer.forward(X, 1.0), (X * 2 + 1).sum(1))
    factor = 3.0
    assert_equal(layer.forward(X, 1.0), (X * 3 + 1).sum(1))
    assert len(layer.forward.explain(X, 1.0).kernels) == 1
    assert Layer.forward.__doc__ == "Doc."
    assert_equal(value(engine, inner(dsl.leaf(X), 1.0)), X * 3 + 1)


def test_results_are_fresh_on_every_call(jit):
    function = jit(lambda x: (np.zeros(3), x + 0))
    first = function(X)
    for array in first:
        array += 1
    assert_close(function(X)[0], np.zeros(3))
    assert_equal(first[1], X + 1)


def test_deep_and_shared_joins_of_fortran_arrays():
    def joined(x):
        for step in range(17):
            x = np.concatenate([x, x], step % 2)
        return functools.reduce(lambda rows, _: np.vstack([rows, x[:1]]), range(400), x)

    report = exprc.jit(joined).explain(np.ones((2, 2), np.float32, order="F"))
    assert len(report.kernels) < 1000


def test_an_elementwise_result_or_a_join_keeps_fortran_order(engine):
    for function, follows in (
        (lambda x: x * 2 - x.sum(0), True),
        (lambda x: np.concatenate([x, x + 1]), True),
        (lambda x: np.concatenate([x, x + 1], 1), True),
        (lambda x: (x * 2).copy(), False),
    ):
        compiled = exprc.jit(function, engine=engine)
        for x in (X, np.asfortranarray(X)) * 2:
            assert_equal(result := compiled(x), function(x))
            assert result.flags.f_contiguous == (follows and x.flags.f_contiguous)


def test_a_jitted_method_is_like_any_other():
    class Scaler:
        gain = 2

        def plain(self, x):
            return x * self.gain

        scale = exprc.jit(plain)

    class Other:
        borrowed = exprc.jit(Scaler().plain)

    scaler = Scaler()
    assert scaler.scale == scaler.scale != Scaler().scale and len({scaler.scale, scaler.scale}) == 1
    assert (scaler.scale.__name__, scaler.scale.__self__) == ("plain", scaler)
    assert inspect.signature(scaler.scale) == inspect.signature(scaler.plain)
    assert Other().borrowed(np.ones(1)) == 2
    scaler.step = scaler.scale
    twin = copy.deepcopy(scaler)
    twin.gain = 3
    assert (scaler.step(np.ones(1)), twin.step(np.ones(1))) == (2, 3)


def test_a_set_of_constants_has_pythons_order():
    def weighted(x):
        return [x * weight for weight in list({40, 8, 24, -3, 16, 0, 56})]

    assert exprc.jit(weighted)(2.0) == weighted(2.0)
