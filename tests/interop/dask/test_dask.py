"""Jitted functions on Dask arrays."""

import contextlib
import os
import time

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

from bench.everyday import functions
from exprc import ExprcError, grad, jit
from tests.array.numpy_api.test_everyday_functions import several
from tests.helpers import assert_close, call_at, floats, refused, softmax
from tests.stacks import sweep
from tests.systems import IS_WINE


def assigned(a, b, v):
    z = a.copy()
    z[1, ::-1], z[:0], z[8:2:-2, 3] = v, 1, b[0, :3]
    return z


FORMULAS = {
    "elementwise": lambda a, b, v: np.tanh(a * v + b.T) > 0,
    "reductions": lambda a, b, v: (a.sum(), a.max(0), b.var(1), a.argmin(1), a.argmax(), (a > 0).all(1)),
    "standardising": lambda a, b, v: (a - a.mean(0)) / a.std(0),
    "products": lambda a, b, v: (np.tanh(a @ b) @ a, a @ v, v @ b, np.einsum("ij,ji", a, b)),
    "attention": lambda a, b, v: softmax(a @ b) @ a,
    "views": lambda a, b, v: (
        a[2:, ::-2] * 2,
        a[3],
        np.concatenate([a, b.T]),
        (a + 1).reshape(7, 11),
        v[:4] * a[:, 1:5],
    ),
    "running sums": lambda a, b, v: (a.cumsum(0), (a * v).cumsum(1), a.cumsum()),
    "indices": lambda a, b, v: (np.triu(a), v[a.argmax(1)], a[[3, 0]], np.zeros_like(a), np.tile(v, (11, 1)) + a),
    "assignment": assigned,
    "narrow": lambda a, b, v: (a.astype("f2") * 3).sum(0),
    "gradient": lambda a, b, v: grad(lambda v: (np.tanh(a @ v) ** 2).sum())(v),
    "an argument": lambda a, b, v: (a, a.copy()),
}


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("chunks", [(4, 3), ((3, 0, 8), -1), pytest.param((-1, -1), marks=sweep)], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_results_are_lazy_and_equal_those_of_whole_arrays(name, chunks):
    a, b, v = floats(11, 7), floats(7, 11), floats(7)
    lazy = several(jit(FORMULAS[name])(da.from_array(a, chunks), da.from_array(b, (2, 5)), v))
    wanted = several((jit(FORMULAS[name]) if name == "gradient" else FORMULAS[name])(a, b, v))
    for result, expected in zip(lazy, wanted, strict=True):
        assert isinstance(result, da.Array) and (result.shape, result.dtype) == (expected.shape, expected.dtype)
        computed = result.compute()
        assert computed.dtype == expected.dtype
        assert_close(computed, expected, 2e-2 if name == "narrow" else 1e-4)


@pytest.mark.parametrize("function", functions.INPUTS, ids=lambda x: x.__name__)
def test_everyday_functions(function):
    inputs = functions.inputs(function, small=True)
    if function is not functions.mandelbrot:  # which takes no array
        lazy = [da.from_array(x, [n // 2 + 1 for n in x.shape]) if np.ndim(x) else x for x in inputs]
        results = dask.compute(*several(jit(function)(*lazy)))
        for actual, expected in zip(results, several(function(*inputs)), strict=True):
            assert_close(actual, expected, 1e-5)


def test_a_fused_kernel_is_one_task_for_each_chunk():
    x = da.from_array(floats(40, 9), (4, -1))
    assert len(jit(lambda x: softmax(np.sin(x) + 1))(x).dask) - len(x.dask) == 10


def test_what_cannot_be_lazy_is_refused():
    x = da.ones(8, chunks=2)
    for code, function, argument in (
        ("read-only-output", lambda x: np.exp(x, out=x), x),
        ("unknown-chunks", np.exp, x[x > 0]),
        ("unsupported-function", lambda x: np.put_along_axis(y := x * 2, np.arange(2), 1, 0) or y, x),
    ):
        with refused(ExprcError, code):
            jit(function)(argument)


def test_a_captured_dask_array_does_its_own_work():
    x = da.ones(8, chunks=2)
    result = jit(lambda y: y * 2 + x)(np.ones(8))
    assert isinstance(result, da.Array) and result.compute().tolist() == [3] * 8


@pytest.mark.parametrize(
    "look",
    [lambda y: bool(y.sum() > 0), lambda y: float(y[0]), lambda y: y.tolist(), lambda y: len(y[y > 0])],
)
def test_needing_a_value_is_refused_even_if_it_is_caught(look):
    def catching(x):
        with contextlib.suppress(Exception):
            look(x * 2)
        return x + 1

    for function in (lambda x: look(x * 2), catching):
        with refused(ExprcError, "data-dependent"):
            jit(function)(da.ones(8, chunks=2))


def test_outside_state_is_read_and_stored_on_every_call(monkeypatch):
    def step(x, state):
        state["calls"] += 1
        state["latest"] = x * state["calls"] + np.sort(state["shift"])
        return state["latest"].sum()

    monkeypatch.delenv("EXPRC_JIT")
    jitted, x, state = jit(step), floats(8), {"calls": 0, "shift": floats(8, seed=1)}
    for calls in (1, 2, 3):
        total = call_at("rerun", jitted, da.from_array(x, 3), state)
        assert isinstance(total, da.Array) and isinstance(state["latest"], da.Array) and state["calls"] == calls
        assert_close(state["latest"].compute(), x * calls + np.sort(state["shift"]))


@pytest.mark.skipif(
    IS_WINE, reason="wine lacks the coarse clock of Windows, and Dask's cluster waits for ever to see it"
)
def test_a_cluster_reduces_more_than_it_can_hold_and_survives_a_killed_worker(tmp_path):
    rows, columns, chunks, limit = 4096, 1024, 32, 400 << 20  # 1 GB in all

    def chunk(number):
        return np.random.default_rng(number).random((rows, columns)) * 3 + number

    def kurtosis(x):
        return (((x - x.mean(0)) / x.std(0)) ** 4).mean(0)

    x = da.concatenate([da.from_delayed(dask.delayed(chunk)(n), (rows, columns), float) for n in range(chunks)])
    assert x.nbytes > 2 * limit
    options = {"memory_limit": limit, "local_directory": str(tmp_path), "dashboard_address": None, "host": "127.0.0.1"}
    with (
        dask.config.set(scheduler=None),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        workers = client.run(os.getpid)
        future = client.compute(jit(kurtosis)(x))
        while not any(len(keys) > 2 for keys in client.has_what().values()):
            time.sleep(0.02)
        psutil.Process(workers[max(client.has_what().items(), key=lambda pair: len(pair[1]))[0]]).kill()
        assert not future.done()
        result = future.result(timeout=300)
    assert_close(result[::100], kurtosis(np.concatenate([chunk(n)[:, ::100].copy() for n in range(chunks)])), 1e-9)


def centred(y):
    y -= np.median(y, axis=1)[:, None]
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.median(x * 2, axis=1) + 1,
        lambda x: abs(np.fft.fft(x + 1, axis=1)),
        lambda x: centred(x * 2),
        lambda x: (x * 2).rechunk(2).map_blocks(np.sin) * len(x.chunks),
    ],
)
def test_what_has_no_formula_is_left_to_dask(function):
    x = da.from_array(floats(8, 4), (4, 4))
    result = jit(function)(x)
    assert isinstance(result, da.Array)
    assert_close(result.compute(), function(x).compute())
