"""When a call runs plain, what `fullgraph` refuses, and what `explain` says."""

import copy
import gc
import types

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, DTypeError, ExprcError, dsl, jit, nn
from tests.helpers import (
    assert_agrees,
    assert_alike,
    assert_close,
    call_at,
    floats,
    line_of,
    python_runs,
    refused,
    whole,
)

X = floats(3, 4)


@pytest.fixture
def by_default(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT")


def branching(x):
    y = np.exp(np.sin(x) * np.cos(x)) + np.tanh(x)
    return y if float(y.sum()) > 0 else -y


def test_tiny_arrays_that_cannot_replay_run_plain(by_default):
    jitted = assert_agrees(branching, X, level="plain", engine=(engine := CpuEngine()))
    before = engine.stats().launches
    jitted(X)
    assert engine.stats().launches == before


def test_tiny_arrays_still_replay(by_default):
    assert_agrees(lambda x: np.tanh(x) * 2 + 1, X, level="replay")


def test_large_arrays_rerun_after_tiny_ones_ran_plain(by_default):
    jitted, large = assert_agrees(branching, X, level="plain"), floats(1 << 19)
    assert_close(call_at("rerun", jitted, large), branching(large))


def test_what_only_kernels_can_do_never_runs_plain(by_default, engine):
    narrow = jit(branching, engine=engine)
    for x in (X.astype(np.float16), engine.from_matrix(X)):
        narrow(x)
        assert_close(call_at("rerun", narrow, x), branching(X), 5e-3)


def test_a_gpu_engine_never_runs_plain(by_default, gpu):
    assert_agrees(branching, X, level="rerun", engine=gpu)


def test_a_long_loop_turns_plain_midway_and_never_restarts(by_default):
    def relax(x, log):
        log.append(y := x * 2)
        for step in range(3000):
            x[step % 4] += 1
            y += {"even": x, "odd": -x}[("even", "odd")[step % 2]]  # A kernel has no dicts.
        log.append(x.sum())
        return y

    assert_agrees(relax, whole(4), [], level="plain")


@pytest.mark.parametrize("always", [False, True])
def test_errstate_that_raises_runs_plain(monkeypatch, always):
    def inside(x):
        with np.errstate(divide="raise"):
            return 1 / x

    if not always:
        monkeypatch.delenv("EXPRC_JIT")
    with pytest.raises(FloatingPointError):
        assert_agrees(inside, X, level="plain")(X * 0)
    outside = assert_agrees(lambda x: 1 / x, X, level="replay")
    with np.errstate(divide="raise"):
        assert_close(call_at("plain", outside, X), 1 / X)
        with pytest.raises(FloatingPointError):
            outside(X * 0)
    call_at("replay", outside, X)


def test_errstate_that_ignores_replays(engine):
    def quiet(x):
        with np.errstate(all="ignore"):
            return np.sqrt(x)

    assert_agrees(quiet, X, level="replay", engine=engine)


def test_a_plain_call_computes_the_expressions_that_it_meets(by_default):
    def function(x, layer):
        if float(x.sum()) > 0:
            return x * 2
        return x + 1 if layer is None else {"dsl": dsl.exp(x) + 1, "layer": layer(x)}

    jitted, layer = assert_agrees(function, abs(X), None, level="plain"), nn.Linear(4, 2)
    with python_runs() as runs:
        result = jitted(-abs(X), layer)
    weight, bias = (np.asarray(parameter.data) for parameter in layer.parameters())
    assert runs == ["plain"]
    assert_alike(result, {"dsl": np.exp(-abs(X)) + 1, "layer": -abs(X) @ weight.T + bias})


def test_a_plain_call_assigns_to_parameters(by_default):
    def function(x, parameter):
        if float(x.sum()) < 0:
            parameter[...] = parameter + x

    jitted, parameter = assert_agrees(function, abs(X), None, level="plain"), nn.Parameter(X)
    with python_runs() as runs:
        jitted(-abs(X), parameter)
    assert runs[0] == "plain"
    assert_close(parameter.data, X - abs(X))


def new_state():
    return types.SimpleNamespace(calls=0, log=[], generator=np.random.default_rng(0), total=np.zeros(4, np.float32))


def busy(x, state):
    state.calls += 1
    state.total += x[0]
    x *= 2
    state.log.append(ordered := np.sort(x + state.generator.random(4, np.float32)))
    return np.argsort(ordered, 1) + 1


def prints(x, state):
    y = busy(x, state)
    print(y)
    return y * 2


def branches(x, state):
    y = busy(x, state)
    if y.sum() > 0:
        state.calls += 1


def selects(x, state):
    y = busy(x, state)
    return y[y > 0]


def catches(x, state):
    try:
        return float(busy(x, state).sum())
    except Exception:
        state.calls += 1


@pytest.mark.parametrize("function", [prints, branches, selects, catches])
def test_fullgraph_names_the_line_and_changes_nothing(engine, capsys, function):
    jitted, arguments = jit(function, engine=engine, fullgraph=True), (X.copy(), new_state())
    for _ in range(2):
        with refused(ExprcError, "not-replayable", line_of(function, 2)):
            jitted(*arguments)
    assert_alike(arguments, (X, new_state()))
    assert capsys.readouterr().out == ""


def test_fullgraph_holds_back_the_writes_and_stores_before_a_branch(engine):
    def function(x, state):
        x *= 2
        state.total += x[0]
        state.calls += 1
        return bool(x.sum() > 0)

    with refused(ExprcError, "not-replayable", line_of(function, 4)):
        jit(function, engine=engine, fullgraph=True)(*(arguments := (X.copy(), new_state())))
    assert_alike(arguments, (X, new_state()))


def test_fullgraph_takes_stores_draws_and_host_steps(by_default, engine):
    jitted = jit(engine=engine, fullgraph=True)(busy)
    ours, theirs = ((X.copy(), new_state()) for _ in range(2))
    for _ in range(3):
        assert_alike((jitted(*ours), ours), (busy(*theirs), theirs))
    call_at("replay", jitted, *ours)


def test_fullgraph_refuses_a_later_call_that_takes_another_path():
    jitted = jit(lambda x, is_loud: print(x) if is_loud else x + 1, fullgraph=True)
    jitted(X, False)
    with refused(ExprcError, "not-replayable", "print"):
        jitted(X, True)


def test_fullgraph_is_a_bool():
    with refused(DTypeError, "bad-argument"):
        jit(np.exp, fullgraph="yes")


@pytest.mark.parametrize("function", [busy, prints, branches, selects, catches])
def test_explain_changes_nothing(engine, capsys, function):
    jitted, arguments = jit(function, engine=engine), (X.copy(), new_state())
    for _ in range(2):
        before = copy.deepcopy(arguments)
        jitted.explain(*arguments)
        assert_alike(arguments, before)
        assert capsys.readouterr().out == ""
        jitted(*arguments), capsys.readouterr()


def test_explain_leaves_a_models_parameters_alone(engine):
    model = nn.Linear(4, 2, engine=engine)
    before = np.array(model.weight.data)
    nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 1)).explain(X, floats(3, 2))
    assert np.array_equal(model.weight.data, before)


def test_explain_names_each_host_step_and_its_line():
    report = jit(busy).explain(X.copy(), new_state())
    assert (report.level, report.reason, report.line, report.is_complete) == ("replay", "", "", True)
    for step, (name, offset) in zip(report.host_steps, [("random", 4), ("sort", 4), ("argsort", 5)], strict=True):
        assert step.name.endswith(name) and step.line.endswith(line_of(busy, offset))
        assert f"host step: {step.name} at {step.line}" in repr(report)


@pytest.mark.parametrize(("function", "is_complete"), [(prints, False), (branches, True)])
def test_explain_names_the_line_that_prevents_a_replay(function, is_complete):
    report = jit(function).explain(X.copy(), new_state())
    assert (report.level, report.is_complete) == ("rerun", is_complete) and report.kernels
    assert report.line.endswith(line_of(function, 2)) and report.line in repr(report)
    assert ("print" in report.reason) == (function is prints)


def test_the_line_is_the_users_own():
    def forget(x, state):
        del state.log

    assert jit(forget).explain(X, new_state()).line.endswith(line_of(forget, 1))


def test_a_gradient_never_runs_plain(by_default):
    slope = exprc.grad(lambda x: (x * x).sum() if x.sum() > 0 else x.sum())
    slope(abs(X))
    assert_close(call_at("rerun", slope, abs(X)), 2 * abs(X))


def test_a_dry_run_does_not_finish_a_generator_for_real(capsys):
    state = {"open": 0}

    def batches(x):
        state["open"] += 1
        try:
            yield x
        finally:
            state["open"] -= 1

    def show(x):
        for number, _ in enumerate(batches(x)):
            print(number)

    jit(show).explain(np.ones(2))
    with refused(ExprcError, "not-replayable"):
        jit(show, fullgraph=True)(np.ones(2))
    gc.collect()
    assert state == {"open": 0} and capsys.readouterr().out == ""


def test_explain_ends_quietly_where_a_finally_block_misses_a_variable():
    def function(x):
        try:
            y = np.array(x.tolist())
        finally:
            z = y + 1
        return z

    assert not jit(function).explain(np.ones(2)).is_complete
