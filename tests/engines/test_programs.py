"""Loops, branches and host calls, built as nodes and run by each kind of backend."""

import threading

import numpy as np
import pytest

from exprc import BoundsError, CpuEngine, CustomEngine, dsl, value_and_grad
from exprc.array.expr import Expr
from exprc.ir.builders import control_flow
from exprc.ir.builders.control_flow import Carry
from exprc.ir.graph.dtypes import FLOAT32
from exprc.ir.graph.interpreter import interpret
from exprc.passes.driver import run_graph_passes
from tests.helpers import assert_close, assert_equal, floats, refused

X = floats(6)


class NumPyEngine(CustomEngine):
    upload = download = staticmethod(np.array)

    def compile(self, steps, results):
        def run(*buffers):
            values = list(buffers)
            for step in steps:
                values.append(step.evaluate(*[values[place] for place in step.operands]))
            return [values[place] for place in results]

        return run


@pytest.fixture(params=["engine", "custom", "interpreter"])
def run(request, new_engine):
    """Computes some expressions."""
    if request.param == "interpreter":
        return lambda *exprs: interpret(run_graph_passes([expr._node for expr in exprs]))
    engine = new_engine() if request.param == "engine" else NumPyEngine()
    return lambda *exprs: [*map(np.asarray, dsl.compute(engine, exprs))]


def loop(count, body, *initial, **options):
    """Return the number of trips and the last carries."""
    starts = [dsl.leaf(value)._node if isinstance(value, np.ndarray) else value._node for value in initial]
    current = [control_flow.placeholder(start.shape, start.dtype) for start in starts]
    counter = control_flow.new_counter()
    following = [value._node for value in body(Expr(counter), *map(Expr, current))]
    count = count._node if isinstance(count, Expr) else count
    outputs = control_flow.loop(count, counter, [*map(Carry, starts, current, following)], **options)
    return [*map(Expr, (outputs.trips, *outputs.carries))]


def branch(condition, if_true, if_false):
    arms = [[value._node for value in arm] for arm in (if_true, if_false)]
    return [*map(Expr, control_flow.branch(condition._node, *arms, ()))]


def on_host(function, x):
    return Expr(control_flow.host_call(function, "f", [x._node], [(x.shape, FLOAT32)])[0])


def sorted_list(x):
    return [np.sort(x)]


@pytest.mark.parametrize("count", [0, -3, 5])
def test_the_number_of_trips_may_come_from_an_array(run, count):
    trips, x = run(*loop(dsl.leaf(np.array([count], np.int32)).sum(), lambda i, x: [x + i], X))
    assert trips == max(count, 0)
    assert_close(x, X + sum(range(count)))


def test_a_loop_stops_when_its_first_carry_says_so(run):
    def halve(i, is_done, x):
        return abs(x).max() < 0.01, x / 2

    expected, count = X, 0
    while True:
        is_done, expected, count = abs(expected).max() < 0.01, expected / 2, count + 1
        if is_done:
            break
    trips, _, x = run(*loop(2**62, halve, np.array(False), X, stops=True))
    assert trips == count
    assert_equal(x, expected)


def test_only_the_chosen_arm_runs(run):
    def body(i, x, total):
        return branch(i < 6, [x, total + dsl.leaf(X)[i]], [x[::-1] * 2, total])

    _, x, total = run(*loop(9, body, X, np.array(0, np.float32)))
    assert_equal(x, 8 * X[::-1])
    assert_close(total, X.sum())


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_outside_a_loop_and_its_gradient(run, sign):
    def loss(x):
        return branch(x[0] * sign > 0, [np.sin(x)], [x * x])[0].sum()

    value, gradient = run(*value_and_grad(loss)(dsl.leaf(X)))
    assert_close(value, (np.sin(X) if X[0] * sign > 0 else X * X).sum())
    assert_close(gradient, np.cos(X) if X[0] * sign > 0 else 2 * X)


def test_numpy_is_called_between_kernels(run):
    expected = X
    for i in range(4):
        expected = np.sort(np.cos(expected * i))[::-1] + np.sort(X[::-1])
    invariant = on_host(sorted_list, dsl.leaf(X[::-1]))
    _, x = run(*loop(4, lambda i, x: [on_host(sorted_list, np.cos(x * i))[::-1] + invariant], X))
    assert_close(x, expected)


def refuse_large(x):
    if x.max() > 3:
        raise FloatingPointError("too large")
    return [x]


def test_an_error_of_the_host_is_raised(run):
    with pytest.raises(FloatingPointError, match="too large"):
        run(*loop(9, lambda i, x: [on_host(refuse_large, x) + 1], np.zeros(2, np.float32)))


@pytest.mark.parametrize("failing", ["index", "host", "inner loop"])
def test_a_resumable_loop_ends_before_the_trip_that_fails(run, failing):
    def body(i, x, shifted):
        term = {
            "index": lambda: dsl.leaf(np.ones(4, np.float32))[i],
            "host": lambda: on_host(refuse_large, x) * 0 + 1,
            "inner loop": lambda: loop(1, lambda j, y: [y * dsl.leaf(np.ones(4, np.float32))[i + j]], x * 0 + 1)[1],
        }[failing]()
        return x + term, np.roll(shifted, 1)

    trips, x, shifted = run(*loop(9, body, np.zeros(2, np.float32), X, resumable=True))
    assert trips == 4
    assert_equal(x, np.full(2, 4, np.float32))
    assert_equal(shifted, np.roll(X, 4))


def test_any_other_loop_raises_for_it(engine):
    with refused(BoundsError, "index-out-of-range"):
        np.asarray(dsl.compute(engine, loop(9, lambda i, x: [x + dsl.leaf(X)[i]], X)[1]))


@pytest.mark.parametrize("interruptible", [False, True])
def test_ctrl_c_ends_an_endless_loop_between_two_trips(interruptible, ctrl_c):
    engine, has_started = CpuEngine(), threading.Event()
    first, second = (engine.from_matrix(np.zeros(1000)) for _ in range(2))

    def start(x):
        has_started.set()
        return [x]

    ready = on_host(start, dsl.leaf(X))[0] * 0
    _, a, b = loop(
        2**62,
        lambda i, a, b: [a + 1, np.roll(b, 1) + 1],
        first + ready,
        dsl.leaf(second),
        resumable=True,
        interruptible=interruptible,
    )
    ctrl_c(has_started.wait)
    with pytest.raises(KeyboardInterrupt):
        dsl.compute_into(engine, (a, b), (first, second))
    trips = np.asarray(first)[0]
    assert (trips > 0) == interruptible
    assert_equal(np.concatenate([first, second]), np.full(2000, trips))


def test_the_passes_print_the_program(monkeypatch, capsys):
    monkeypatch.setenv("EXPRC_DEBUG", "passes,plan,values,nan,time")
    dsl.compute(CpuEngine(), loop(3, lambda i, x: branch(i < 1, [np.log(x)], [np.roll(x, 1)]), X)[1])
    printed = capsys.readouterr().err
    for text in (
        "= Loop(length=3",
        "= Branch",
        "below 3:",
        "  if $",
        "swap $",
        "3 trips, in a branch",
        "first NaN",
        "µs",
    ):
        assert text in printed
