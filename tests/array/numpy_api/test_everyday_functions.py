"""The benchmark's thirty functions, unchanged, against NumPy."""

import numpy as np
import pytest

from bench.everyday import functions
from exprc import CpuEngine, jit
from tests.helpers import assert_close, floats


def several(result):
    return result if isinstance(result, tuple) else (result,)


def by_kernels(function, engine, *inputs):
    """The results, none of which may come from NumPy itself."""
    jitted = jit(function, engine=engine, fullgraph=True)
    assert jitted.explain(*inputs).host_steps == ()
    return several(jitted(*inputs))


@pytest.mark.float64
@pytest.mark.parametrize("function", functions.INPUTS, ids=lambda x: x.__name__)
def test_a_function_runs_unchanged(engine, function):
    inputs = functions.inputs(function, small=True)
    for actual, expected in zip(by_kernels(function, engine, *inputs), several(function(*inputs)), strict=True):
        assert type(actual) is type(expected) and actual.dtype == expected.dtype
        assert_close(actual, expected, 1e-5 if expected.dtype == np.float32 else 1e-11)


def by_products(a, b):
    return ((a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1)).argmin(1)


@pytest.mark.parametrize(
    ("function", "count", "width", "most"),
    [
        (functions.nearest_neighbours, 20_000, 3, 1),
        (functions.nearest_neighbours, 6000, 40, 64),  # its distances would take 137 MiB
        pytest.param(functions.nearest_neighbours, 20_000, 40, 64, marks=pytest.mark.slow),
        (by_products, 20_000, 40, 64),
    ],
)
def test_nearest_neighbours_never_store_the_distances(function, count, width, most):
    engine, queries, points = CpuEngine(), floats(count, width), floats(count, width, seed=1)
    found = by_kernels(function, engine, queries, points)[0]
    assert engine.pool_stats().peak_bytes < most << 20
    some = slice(None, None, 401)
    assert_close(found[some], functions.nearest_neighbours(queries[some], points)[0], 0)


PAIRS = {
    "rows and columns": lambda d: (d.min(0), d.argmax(1), d.std()),
    "a softmax of each column": lambda d: (np.exp(-d) / np.exp(-d).sum(0)).sum(1),
    "a product": lambda d: (d - d.mean(1, keepdims=True)) @ d[0],
    "a transposed product": lambda d: d[0] @ (d - d.mean()).T,
    "the table too": lambda d: (d, d.max(1)),
    "a part": lambda d: d[3:, ::2].sum(1),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("width", [2, 50])
def test_tables_of_pairs_in_strips_and_unrolled(engine, monkeypatch, name, width):
    for constant, value in (
        ("SMALLEST_TABLE", 100),
        ("TABLE_GROWTH", 1),
        ("LARGEST_STORED", 10_000),
        ("STRIP_BYTES", 9000),
    ):
        monkeypatch.setattr(f"exprc.passes.rewrites.pairwise_tables.{constant}", value)
    monkeypatch.setattr("exprc.passes.driver.SMALLEST_REWRITTEN", 1)

    def function(a, b):
        return PAIRS[name](abs(a[:, None] - b).mean(-1))

    inputs = floats(71, width), floats(83, width)
    for actual, expected in zip(by_kernels(function, engine, *inputs), several(function(*inputs)), strict=True):
        assert_close(actual, expected, 1e-4)
