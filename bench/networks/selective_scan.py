"""Mamba's selective scan, from its plain formula, against loops in PyTorch, JAX and Numba.

`x` and `delta` are (batch, time, channels), `a` is (channels, states), and `b` and `c` are (batch, time, states).
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import exprc
from bench.contenders import SUBJECT, Call, aligned_copy
from bench.networks.contenders import JAX, NUMBA
from bench.networks.expectations import Expected
from exprc import dsl


def selective_scan(library: Any, scan: Callable[..., Any], x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    def step(h: Any, rows: Any) -> Any:
        x, delta, b, c = rows
        h = library.exp(delta[:, :, None] * a) * h + (delta * x)[:, :, None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    start = library.zeros((len(x), *a.shape), dtype=x.dtype)
    return scan(step, start, [each.swapaxes(0, 1) for each in (x, delta, b, c)])[1].swapaxes(0, 1)


def _python_scan(library: Any, step: Callable[..., Any], carry: Any, arrays: list[Any]) -> tuple[Any, Any]:
    outputs = []
    for rows in zip(*arrays, strict=True):
        carry, output = step(carry, rows)
        outputs.append(output)
    return carry, library.stack(outputs)


def _in_a_python_loop(library: Any) -> Callable[..., Any]:
    return functools.partial(selective_scan, library, functools.partial(_python_scan, library))


def _with_exprc(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    return selective_scan(np, dsl.scan, x, delta, a, b, c)


def _with_numba(threads: int) -> Callable[..., np.ndarray]:
    import numba

    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def loop(x: np.ndarray, delta: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        batch, steps, channels = x.shape
        y = np.empty_like(x)
        for line in numba.prange(batch * channels):
            n, d = line // channels, line % channels
            h = np.zeros(a.shape[1], np.float32)
            for t in range(steps):
                rate, total = delta[n, t, d], np.float32(0)
                gain = rate * x[n, t, d]
                for s in range(len(h)):
                    h[s] = math.exp(rate * a[d, s]) * h[s] + gain * b[n, t, s]
                    total += h[s] * c[n, t, s]
                y[n, t, d] = total
        return y

    numba.set_num_threads(threads)
    return loop


def _inputs(batch: int, steps: int, channels: int, states: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    x, delta = rng.standard_normal((batch, steps, channels)), rng.uniform(0.001, 0.1, (batch, steps, channels))
    a, (b, c) = -rng.uniform(1, states, (channels, states)), rng.standard_normal((2, batch, steps, states))
    return [aligned_copy(each.astype(np.float32)) for each in (x, delta, a, b, c)]


def expect(folder: Path, *sizes: int) -> Expected:
    arrays = _inputs(*sizes)
    y = _in_a_python_loop(np)(*(each.astype(np.float64) for each in arrays))
    return Expected([y], 6 * math.prod(sizes), 4 * sum(each.size for each in (*arrays, y)))


def build(threads: int, target: str | None, contender: str, folder: Path, *sizes: int) -> Call:
    arrays = _inputs(*sizes)
    if contender == SUBJECT:
        function = exprc.jit(_with_exprc, engine=exprc.CpuEngine(threads, target), fullgraph=True)
        if len(kernels := function.explain(*arrays).kernels) != 1:
            raise AssertionError(f"the scan takes {len(kernels)} kernels, and should be one")
        return Call(function, arrays)
    if contender == NUMBA:
        return Call(_with_numba(threads), arrays)
    if contender == JAX:
        import jax

        jax.config.update("jax_cpu_enable_async_dispatch", False)
        compiled = jax.jit(functools.partial(selective_scan, jax.numpy, jax.lax.scan))
        return Call(lambda *operands: compiled(*operands).block_until_ready(), [*map(jax.device_put, arrays)])

    import torch

    torch.set_num_threads(threads)
    return Call(_in_a_python_loop(torch), [*map(torch.from_numpy, arrays)])
