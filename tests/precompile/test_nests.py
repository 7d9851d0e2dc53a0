"""A registry holds the serial kernel of a scalar nest, and a strict engine runs it at any size."""

import numpy as np

import exprc
from tests.helpers import call_at, floats
from tests.precompile.registry_folders import scanned_once

SOURCE = """
    @exprc.anchor(exprc.Spec((100_000,)), 0.5)
    def smooth(x, rate):
        y = np.zeros(len(x), x.dtype)
        for i in range(1, len(x)):
            y[i] = y[i - 1] if x[i] < 0 else rate * x[i] + (1 - rate) * y[i - 1]
        return y
"""


def smooth(x, rate):
    y = np.zeros(len(x), x.dtype)
    for i in range(1, len(x)):
        y[i] = y[i - 1] if x[i] < 0 else rate * x[i] + (1 - rate) * y[i - 1]
    return y


def test_a_strict_engine_runs_a_scanned_nest(new_process):
    registry = scanned_once(SOURCE)
    new_process()
    exprc.load_registry(registry)
    strict = exprc.CpuEngine(strict=True)
    for x in (floats(500), floats(3), floats(90)[::-2], floats(1)):
        jitted = exprc.jit(smooth, engine=strict)
        np.testing.assert_array_equal(jitted(x, 0.25), smooth(x, 0.25), strict=True)
        call_at("replay", jitted, x, 0.75)
    assert strict.stats().compiles == 0


def test_a_gpu_engine_leaves_a_scalar_nest_to_the_cpu_and_says_so(gpu):
    jitted, x = exprc.jit(smooth, engine=gpu, fullgraph=True), floats(500)
    np.testing.assert_array_equal(jitted(x, 0.25), smooth(x, 0.25), strict=True)
    assert "not GPU work" in jitted.explain(x, 0.25).kernels[0].reason
