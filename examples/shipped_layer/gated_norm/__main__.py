"""Runs the layer strictly, at sizes that it was not scanned at: python -m gated_norm [--gpu]"""

import sys

import numpy as np

import exprc
from exprc import dsl
from gated_norm import GatedNorm

engine = (exprc.GpuEngine if "--gpu" in sys.argv else exprc.CpuEngine)(strict=True)
for shape in ((1, 1), (1, 300), (77, 1), (513, 1023), (2, 5, 16)):
    x, gate = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    result = dsl.compute(engine, GatedNorm(shape[-1], engine=engine)(dsl.leaf(x), dsl.leaf(gate)))
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gate / (1 + np.exp(-gate))
    np.testing.assert_allclose(result, expected, rtol=1e-4)
print(f"Every size matches NumPy. {engine.stats()}")
