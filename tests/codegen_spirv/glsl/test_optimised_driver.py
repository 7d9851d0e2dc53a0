"""Most tests run lavapipe without its optimiser. Users have it on, and it has miscompiled functions that branch."""

from tests.helpers import run_python

PROGRAM = """
import numpy as np
from exprc import GpuEngine, dsl, jit

def gates(z):
    sigmoid = dsl.sigmoid
    return sigmoid(z) * np.tanh(sigmoid(z * 2) * np.tanh(z * 3) + sigmoid(z * 5))

z = np.random.default_rng(0).standard_normal((3, 32)).astype(np.float32)
s = lambda x: 1 / (1 + np.exp(-x))
expected = s(z) * np.tanh(s(z * 2) * np.tanh(z * 3) + s(z * 5))
np.testing.assert_allclose(np.asarray(jit(gates, engine=GpuEngine())(z)), expected, atol=1e-5)
"""


def test_a_tanh_of_gates(vulkan):
    run_python(PROGRAM, GALLIVM_PERF="")
