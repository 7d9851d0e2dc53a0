"""A jitted function keeps nothing of the user's alive, and serves many calls and many threads."""

import functools
import gc
import pickle
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from exprc import ExprcError, jit
from exprc.engines.runner import MAX_REPLAYED_GRAPHS, runner_of
from tests.helpers import assert_alike, assert_close, call_at, floats, refused
from tests.systems import resident_bytes

X = floats(3, 4)


def scaled(x, holder):
    return np.sort(x * holder.weight) + holder.activation(x)


def scaled_by_sign(x, holder):
    return scaled(x, holder) * (1 if float(x.sum()) > 0 else -1)


LEVELS = pytest.mark.parametrize(("level", "function"), [("replay", scaled), ("rerun", scaled_by_sign)])


class Holder:
    def __init__(self, seed=0):
        self.weight, self.activation = floats(4, seed=seed), np.tanh

    def method(self, x):
        return x * self.weight


def assert_dead(references):
    gc.collect()
    assert [name for name, reference in references.items() if reference() is not None] == []


def weakly(**values):
    return {name: weakref.ref(value) for name, value in values.items()}


@LEVELS
def test_no_argument_or_result_is_kept(engine, level, function):
    jitted, x, holder = jit(function, engine=engine), X.copy(), Holder()
    first, later = jitted(x, holder), call_at(level, jitted, x, holder)
    references = weakly(x=x, holder=holder, weight=holder.weight, first=first, later=later)
    del x, holder, first, later
    assert_dead(references)
    assert_close(call_at(level, jitted, X, Holder(1)), function(X, Holder(1)))


@LEVELS
def test_no_callback_is_kept_nor_what_it_captures(engine, level, function):
    jitted, holder, other = jit(function, engine=engine), Holder(), Holder(1)
    for make in (lambda other: other.method, lambda other: lambda x: x + other.weight):
        holder.activation = make(other)
        jitted(X, holder), call_at(level, jitted, X, holder)
    references = weakly(callback=holder.activation, other=other, weight=other.weight)
    holder.activation = other = None
    assert_dead(references)


def test_no_instance_of_a_jitted_method_is_kept(engine):
    class Model(Holder):
        method = jit(Holder.method, engine=engine)

    (model := Model()).method(X)
    call_at("replay", model.method, X)
    references = weakly(model=model, weight=model.weight)
    del model
    assert_dead(references)


def test_a_captured_array_that_is_replaced_is_not_kept(engine):
    table, settings = floats(4), {"bias": floats(4)}
    jitted = jit(lambda x: x * table + settings["bias"], engine=engine)
    jitted(X), call_at("replay", jitted, X)
    references = weakly(table=table, bias=settings["bias"])
    table, settings["bias"] = floats(4, seed=1), floats(4, seed=2)
    assert_dead(references)


def test_a_tensor_is_not_kept(engine):
    jitted, tensor = jit(lambda x: x * 2), engine.from_matrix(X)
    jitted(tensor), call_at("replay", jitted, tensor)
    references = weakly(tensor=tensor)
    del tensor
    assert_dead(references)


@LEVELS
def test_an_argument_dies_without_the_cycle_collector(level, function):
    jitted = jit(function)
    gc.disable()
    try:
        for _ in range(2):
            jitted(x := X.copy(), Holder())
            reference = weakref.ref(x)
            del x
            assert reference() is None
    finally:
        gc.enable()


@pytest.fixture
def programs(engine, monkeypatch):
    """Weak references to the programs that the engine loads."""
    load, references = runner_of(engine).load, []

    def watched_load(*arguments):
        references.append(weakref.ref(program := functools.partial(load(*arguments))))
        return program

    monkeypatch.setattr(runner_of(engine), "load", watched_load)
    return references


def test_a_dropped_functions_program_goes_unless_it_is_among_the_latest(engine, programs):
    kept = jit(lambda x: x * 3 + 0.125, engine=engine)
    kept(X)
    for size in range(2, 12 + MAX_REPLAYED_GRAPHS):
        jit(lambda x: x * 3 + 0.375, engine=engine)(floats(size))
    gc.collect()
    assert [x() is not None for x in programs] == [True] + [False] * 10 + [True] * MAX_REPLAYED_GRAPHS
    assert_close(call_at("replay", kept, X), X * 3 + 0.125)


def test_a_function_that_is_made_anew_for_each_call_is_planned_once(engine, programs):
    for _ in range(3):
        assert_close(jit(lambda x: x * 3 + 0.625, engine=engine)(X), X * 3 + 0.625)
    assert len(programs) == 1


def test_a_call_that_raised_keeps_nothing():
    jitted, x = jit(lambda x: (x * 2)[x.argmax() + 99]), X.copy()
    with refused(IndexError, "index-out-of-range"):
        jitted(x)
    references = weakly(x=x)
    del x
    assert_dead(references)


@LEVELS
def test_a_pickled_function_keeps_its_level(level, function):
    copy = pickle.loads(pickle.dumps(jit(function)))
    copy(X, Holder())
    assert_close(call_at(level, copy, X, Holder()), function(X, Holder()))


def test_a_pickled_function_keeps_fullgraph():
    with refused(ExprcError, "not-replayable"):
        pickle.loads(pickle.dumps(jit(scaled_by_sign, fullgraph=True)))(X, Holder())


@LEVELS
def test_many_threads_share_one_function(engine, level, function):
    def step(x, holder):
        holder.total = holder.total * 0.5 + function(x, holder)

    def work(call, seed):
        (holder := Holder(seed)).total = np.zeros((2 + seed % 2, 4), np.float32)
        if call is not step:
            start.wait(60)
        for number in range(15):
            call(floats(2 + seed % 2, 4, seed=number), holder)
        return holder

    jitted, start, interval = jit(step, engine=engine), threading.Barrier(6), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            holders = list(pool.map(work, [jitted] * 6, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert_alike(holders, [work(step, seed) for seed in range(6)])
    call_at(level, jitted, floats(2, 4), holders[0])


def test_a_thread_that_the_function_starts_gets_real_arrays(engine):
    def function(x):
        y = x * 2
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: (type(y), y + 1)).result()

    assert_alike(call_at("rerun", jit(function, engine=engine), X), function(X))


@pytest.mark.slow
@pytest.mark.parametrize(("level", "calls"), [("replay", 1_000_000), ("rerun", 100_000)])
def test_many_calls_leave_the_memory_flat(level, calls):
    def step(x, state, rate):
        state.calls += 1
        state.mean = state.mean * 0.5 + x * rate
        return -state.mean if level == "rerun" and float(state.mean.sum()) > 0 else state.mean

    def run(count):
        for _ in range(count):
            jitted(X.copy(), state, 1 / (1 + state.calls))
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes()

    jitted, state = jit(step), types.SimpleNamespace(calls=0, mean=X * 0)
    (blocks, resident), (later_blocks, later_resident) = run(5000), run(calls)
    assert later_blocks - blocks < 1000 and later_resident - resident < 2 << 20
    call_at(level, jitted, X, state, 0.5)


def test_a_long_text_is_not_kept():
    scale, text = jit(lambda x, text: x * len(text)), bytes(100_000)
    references = sys.getrefcount(text)
    assert scale(np.ones(1), text) == 100_000
    assert sys.getrefcount(text) == references
