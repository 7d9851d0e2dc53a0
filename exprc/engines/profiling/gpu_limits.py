"""Measures the rates at which a GPU copies and multiplies, with two small shaders."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np

from exprc.codegen_spirv.limits.profiles import PUSHED_WORDS
from exprc.engines.gpu.backend import GpuBackend
from exprc.engines.gpu.runtime import FIRST_ARRAY_SLOT, BoundDispatch
from exprc.engines.profiling.limits import Limits
from exprc.ir.graph.dtypes import FLOAT32
from exprc.store.shader_jobs import SourceJob

_INVOCATIONS = 128  # Every device has workgroups of this size.
_VECTOR_BYTES = 16
_TRIES = 4

_SHADER = f"""#version 450
layout(local_size_x = {_INVOCATIONS}) in;
layout(binding = 0) readonly buffer Source {{ vec4 source[]; }};
layout(binding = 1) writeonly buffer Destination {{ vec4 destination[]; }};
void main() {{
    uint place = gl_GlobalInvocationID.x;
    BODY
}}
"""
_COPY = _SHADER.replace("BODY", "destination[place] = source[place];")

# Each invocation has four chains of four lanes. They start from memory, so that no compiler can work them out.
_STEPS = 1024
_FLOPS_PER_INVOCATION = 2 * 4 * 4 * _STEPS
_FMA = _SHADER.replace(
    "BODY",
    f"""vec4 k = source[place], a = k + 1.0, b = k + 2.0, c = k + 3.0, d = k + 4.0;
    for (int step = 0; step < {_STEPS // 8}; step++) {{
        {"a = fma(a, k, k); b = fma(b, k, k); c = fma(c, k, k); d = fma(d, k, k); " * 8}
    }}
    destination[place] = a + b + c + d;""",
)


@dataclass(frozen=True)
class GpuLimits(Limits):
    """One rate stands for all accesses: that of a copy which is too large for the device's caches."""

    flops_per_second: float
    bytes_per_second: float

    def fma(self) -> float:
        return self.flops_per_second

    def read(self, working_set: int) -> float:
        return self.bytes_per_second

    def copy(self, working_set: int, in_place: bool = False) -> float:
        return self.bytes_per_second


_measured: weakref.WeakKeyDictionary[GpuBackend, GpuLimits] = weakref.WeakKeyDictionary()


def gpu_limits(backend: GpuBackend) -> Limits:
    if backend not in _measured:
        # A card needs much work to fill it. A software device would take seconds over as much.
        copy_groups, fma_groups = (4096, 32) if backend.runtime.adapter.kind == "software" else (49152, 16384)
        most_groups = backend.limits.page_bytes // (_INVOCATIONS * _VECTOR_BYTES)
        _measured[backend] = GpuLimits(
            _FLOPS_PER_INVOCATION * _invocations_per_second(backend, _FMA, min(fma_groups, most_groups)),
            2 * _VECTOR_BYTES * _invocations_per_second(backend, _COPY, min(copy_groups, most_groups)),
        )
    return _measured[backend]


def _invocations_per_second(backend: GpuBackend, source: str, groups: int) -> float:
    shader = backend.store.get(SourceJob(source, backend.profile, backend.compiler.name, 2), "limits")
    assert shader is not None, "only a strict engine compiles nothing"
    floats = groups * _INVOCATIONS * _VECTOR_BYTES // FLOAT32.size
    arrays = [backend.allocate((floats,), FLOAT32) for _ in range(2)]
    backend.upload(arrays[0], np.full(floats, 0.5, np.float32))
    slots = FIRST_ARRAY_SLOT, FIRST_ARRAY_SLOT + 1
    dispatch = BoundDispatch(shader, "limits", np.zeros(PUSHED_WORDS, np.uint32), (groups, 1, 1), slots, slots[1:])
    with backend.driver.lock:
        # The shader binds none of the slots before its arrays, so any block will do for those.
        blocks = [backend.runtime.fault] * FIRST_ARRAY_SLOT + [array.pages[0] for array in arrays]
        return groups * _INVOCATIONS / min(backend.runtime.time(dispatch, blocks) for _ in range(_TRIES))
