"""The switches that give every library the same threads and instruction set. They are read at import."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    "PJRT_NPROC",
)

# XLA hands matmuls and reductions to YNNPACK, which ignores the cap and has none of its own.
_WITHOUT_YNNPACK = "--xla_cpu_experimental_ynn_fusion_type="

_INSTRUCTION_CAPS = {
    "x86-64-v2": {
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Nehalem",
        "ATEN_CPU_CAPABILITY": "default",
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v2",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "NUMBA_CPU_NAME": "x86-64-v2",
        "NUMBA_CPU_FEATURES": "",
        "XLA_FLAGS": f"--xla_cpu_max_isa=SSE4_2 {_WITHOUT_YNNPACK}",
    },
    "x86-64-v3": {
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Haswell",
        "ATEN_CPU_CAPABILITY": "avx2",
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "NUMBA_CPU_NAME": "x86-64-v3",
        "NUMBA_CPU_FEATURES": "",  # unset, it would add the host's features back
        "XLA_FLAGS": f"--xla_cpu_max_isa=AVX2 {_WITHOUT_YNNPACK}",
    },
}


def worker_environment(threads: int, held_to: str | None, cache: Path | None = None) -> dict[str, str]:
    """`held_to` caps the peers' instruction set. Compiled code is kept in `cache`, or else between runs."""
    # A folder for each target, so that code built for one is never loaded for another.
    cache = cache or ROOT / "build" / "bench" / (held_to or "native")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    return {
        **inherited,
        **dict.fromkeys(_THREAD_COUNTS, str(threads)),
        **_INSTRUCTION_CAPS.get(held_to or "", {}),
        # Unbound, two spinning OpenMP threads can land on one CPU, and each barrier then costs a time slice.
        "OMP_PROC_BIND": "spread",
        "JAX_PLATFORMS": "cpu",
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "EXPRC_CACHE_DIR": str(cache / "exprc"),
        "NUMBA_CACHE_DIR": str(cache / "numba"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        # Each graph here is one kernel, so a pool of compiler processes would only take seconds to start.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
