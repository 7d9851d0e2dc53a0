"""Adds the primitive `abs_diff` both ways: in the DSL for any engine, and in GLSL. Run it with --gpu for both."""

import math
import sys

import numpy as np

import exprc
from exprc import dsl


@exprc.register_kernel("abs_diff")
def abs_diff(a: dsl.Expr, b: dsl.Expr, scale: float = 1.0) -> dsl.Expr:
    return abs(a - b) * scale


SOURCE = """#version 450
layout(local_size_x = 128) in;
layout(std430, binding = 0) readonly buffer A { float a[]; };
layout(std430, binding = 1) readonly buffer B { float b[]; };
layout(std430, binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Constants { uint count; float scale; };

void main() {
    for (uint i = gl_GlobalInvocationID.x; i < count; i += gl_NumWorkGroups.x * 128u) {
        result[i] = abs(a[i] - b[i]) * scale;
    }
}
"""


@exprc.register_kernel("abs_diff", backend="gpu", dtypes="float32", impl="glsl")
def abs_diff_in_glsl(a: exprc.Tensor, b: exprc.Tensor, scale: float = 1.0) -> exprc.Shader:
    if a.shape != b.shape:
        raise ValueError(f"abs_diff needs two equal shapes, not {a.shape} and {b.shape}")
    count = math.prod(a.shape)
    return exprc.Shader(SOURCE, min(math.ceil(count / 128), 65535), (count, float(scale)), exprc.Spec(a.shape))


if __name__ == "__main__":
    engine = exprc.GpuEngine() if "--gpu" in sys.argv else exprc.CpuEngine()
    x, y = np.random.default_rng(0).standard_normal((2, 300, 7), np.float32)
    for kernel in exprc.kernels():
        if kernel.name == "abs_diff" and kernel.backend in ("any", engine.device().value):
            np.testing.assert_allclose(engine.call("abs_diff", x, y, 0.5, impl=kernel.impl), np.abs(x - y) / 2)
            print(f"{kernel}: matches NumPy")
