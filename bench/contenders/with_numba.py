"""Numba: parallel loops written by hand. Its matmul is a call to BLAS, which NumPy's rows already time."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float32, prange

from bench import formulas
from bench.contenders import Call, Contender
from bench.formulas import Array
from bench.operations import Case

# Below this many elements, starting the threads costs more than they save.
_PARALLEL_FROM = 16384
_SCAN_BLOCK = 64
_OPTIONS = {"fastmath": True, "error_model": "numpy", "cache": True}
_serial = numba.njit(**_OPTIONS)
_parallel = numba.njit(parallel=True, **_OPTIONS)

# A Python float would promote the whole loop to float64.
ZERO, HALF, ONE = np.float32([0, 0.5, 1])
GELU_SCALE, GELU_CUBIC, NORM_EPSILON = np.float32([formulas.GELU_SCALE, formulas.GELU_CUBIC, formulas.NORM_EPSILON])
INTEREST_RATE, VOLATILITY, DRIFT, SQRT_HALF = np.float32(
    [formulas.INTEREST_RATE, formulas.VOLATILITY, formulas.DRIFT, formulas.SQRT_HALF]
)
MEAN_DECAY, MEAN_GAIN = np.float32([formulas.MEAN_DECAY, 1 - formulas.MEAN_DECAY])
SQUARE_DECAY, SQUARE_GAIN = np.float32([formulas.SQUARE_DECAY, 1 - formulas.SQUARE_DECAY])
WEIGHT_KEPT, STEP_SIZE, ROOT_CORRECTION, ADAM_EPSILON = np.float32(
    [formulas.WEIGHT_KEPT, formulas.STEP_SIZE, formulas.ROOT_CORRECTION, formulas.ADAM_EPSILON]
)


class Numba(Contender):
    def __init__(self, threads: int, target: str | None) -> None:
        super().__init__(threads, target)
        self._threads = threads

    def describe(self) -> str:
        return f"{numba.__version__} ({numba.config.CPU_NAME or 'native'})"

    def build(self, name: str) -> Callable[..., Any] | None:
        return {
            "multiply_add": _allocating(multiply_add),
            "multiply_add_into": multiply_add,
            "gelu": _allocating(gelu),
            "swiglu": _allocating(swiglu),
            "black_scholes": _allocating(black_scholes),
            "softmax": _allocating(softmax),
            "softmax_first_axis": _allocating(softmax_first_axis, self._threads),
            "layer_norm": _allocating(layer_norm),
            "layer_norm_first_axis": _allocating(layer_norm_first_axis, self._threads),
            "dot": lambda x, y: np.float32(dot(x, y)),
            "adamw": adamw,
            "prefix_scan": lambda *vectors: prefix_scan(*vectors, np.empty((5, *vectors[0].shape), np.float32)),
        }.get(name)

    def bind(self, case: Case) -> Call | None:
        if case.name == "multiply_add" and case.sizes["size"] < _PARALLEL_FROM:
            return Call(small_multiply_add, case.make_inputs())
        return super().bind(case)


def _allocating(kernel: Callable[..., None], *extra: int) -> Callable[..., Array]:
    """NumPy allocates the result, because it asks for huge pages and Numba does not."""

    def function(*inputs: Array) -> Array:
        out = np.empty_like(inputs[0])
        kernel(*inputs, out, *extra)
        return out

    return function


@_serial
def small_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


@_parallel
def multiply_add(a: Array, b: Array, c: Array, out: Array) -> None:
    for index in prange(len(out)):
        out[index] = a[index] * b[index] + c[index]


@_parallel
def gelu(x: Array, out: Array) -> None:
    for index in prange(len(out)):
        value = x[index]
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the C library's exp is much faster than its tanh.
        inner = GELU_SCALE * (value + GELU_CUBIC * value * value * value)
        out[index] = value / (ONE + math.exp(-(inner + inner)))


@_parallel
def swiglu(gate: Array, up: Array, out: Array) -> None:
    for index in prange(len(out)):
        out[index] = gate[index] / (ONE + math.exp(-gate[index])) * up[index]


@_parallel
def black_scholes(spot: Array, strike: Array, years: Array, out: Array) -> None:
    for index in prange(len(out)):
        spread = VOLATILITY * math.sqrt(years[index])
        upper = (math.log(spot[index] / strike[index]) + DRIFT * years[index]) / spread
        discounted = strike[index] * math.exp(-INTEREST_RATE * years[index])
        received = spot[index] * (ONE + math.erf(upper * SQRT_HALF))
        paid = discounted * (ONE + math.erf((upper - spread) * SQRT_HALF))
        out[index] = HALF * (received - paid)


@_parallel
def softmax(x: Array, out: Array) -> None:
    rows, cols = x.shape
    for row in prange(rows):
        largest = x[row, 0]
        for col in range(cols):
            largest = max(largest, x[row, col])
        total = ZERO
        for col in range(cols):
            weight = math.exp(x[row, col] - largest)
            out[row, col] = weight
            total += weight
        scale = ONE / total
        for col in range(cols):
            out[row, col] *= scale


@_parallel
def softmax_first_axis(x: Array, out: Array, threads: int) -> None:
    rows, cols = x.shape
    for thread in prange(threads):
        start, stop = thread * cols // threads, (thread + 1) * cols // threads
        largest = x[0, start:stop].copy()
        total = np.zeros_like(largest)
        for row in range(rows):
            values = x[row, start:stop]
            for col in range(len(values)):
                largest[col] = max(largest[col], values[col])
        for row in range(rows):
            values, weights = x[row, start:stop], out[row, start:stop]
            for col in range(len(values)):
                weights[col] = math.exp(values[col] - largest[col])
                total[col] += weights[col]
        scale = ONE / total
        for row in range(rows):
            weights = out[row, start:stop]
            for col in range(len(weights)):
                weights[col] *= scale[col]


@_parallel
def layer_norm(x: Array, weight: Array, bias: Array, out: Array) -> None:
    rows, cols = x.shape
    for row in prange(rows):
        total = ZERO
        for col in range(cols):
            total += x[row, col]
        mean = total / float32(cols)
        squares = ZERO
        for col in range(cols):
            squares += (x[row, col] - mean) * (x[row, col] - mean)
        scale = ONE / math.sqrt(squares / float32(cols) + NORM_EPSILON)
        for col in range(cols):
            out[row, col] = (x[row, col] - mean) * scale * weight[col] + bias[col]


@_parallel
def layer_norm_first_axis(x: Array, weight: Array, bias: Array, out: Array, threads: int) -> None:
    """Threads take whole rows and pool their partial sums, so that every pass reads memory in order."""
    rows, cols = x.shape
    partial = np.zeros((threads, cols), np.float32)
    for thread in prange(threads):
        totals = partial[thread]
        for row in range(thread * rows // threads, (thread + 1) * rows // threads):
            values = x[row]
            for col in range(cols):
                totals[col] += values[col]
    mean = _pool(partial, rows)
    for thread in prange(threads):
        squares = partial[thread]
        for row in range(thread * rows // threads, (thread + 1) * rows // threads):
            values = x[row]
            for col in range(cols):
                squares[col] += (values[col] - mean[col]) * (values[col] - mean[col])
    scale = _pool(partial, rows)
    for col in range(cols):
        scale[col] = ONE / math.sqrt(scale[col] + NORM_EPSILON)
    for row in prange(rows):
        gain, shift = weight[row, 0], bias[row, 0]
        for col in range(cols):
            out[row, col] = (x[row, col] - mean[col]) * scale[col] * gain + shift


@_serial
def _pool(partial: Array, count: int) -> Array:
    """The means that the partial sums add up to. Clears them for the next pass."""
    means = partial.sum(axis=0) / float32(count)
    partial[:] = ZERO
    return means


@_parallel
def dot(x: Array, y: Array) -> float:
    total = ZERO
    for index in prange(len(x)):
        total += x[index] * y[index]
    return total


@_parallel
def adamw(weight: Array, gradient: Array, mean: Array, square: Array) -> None:
    for index in prange(len(weight)):
        slope = gradient[index]
        new_mean = MEAN_DECAY * mean[index] + MEAN_GAIN * slope
        new_square = SQUARE_DECAY * square[index] + SQUARE_GAIN * slope * slope
        scale = math.sqrt(new_square) / ROOT_CORRECTION + ADAM_EPSILON
        weight[index] = WEIGHT_KEPT * weight[index] - STEP_SIZE * new_mean / scale
        mean[index] = new_mean
        square[index] = new_square


@_parallel
def prefix_scan(k: Array, v: Array, p: Array, r: Array, out: Array) -> Array:
    """Blocks of steps are transposed, and B is held both ways, so that the inner loop needs no sum across lanes."""
    batch, heads, dk, steps = k.shape
    for pair in prange(batch * heads):
        sample, head = pair // heads, pair % heads
        a, b, b_transposed = (
            np.zeros((dk, dk), np.float32),
            np.zeros((dk, dk), np.float32),
            np.zeros((dk, dk), np.float32),
        )
        given, made = np.empty((4, _SCAN_BLOCK, dk), np.float32), np.empty((5, _SCAN_BLOCK, dk), np.float32)
        for first in range(0, steps, _SCAN_BLOCK):
            count = min(_SCAN_BLOCK, steps - first)
            for number, source in enumerate((k, v, p, r)):
                for i in range(dk):
                    for t in range(count):
                        given[number, t, i] = source[sample, head, i, first + t]
            made[:] = ZERO
            for t in range(count):
                _scan_step(b_transposed, given[1, t], given[0, t], given[2, t], made[0, t])
                _scan_step(a, given[0, t], given[0, t], given[2, t], made[1, t])
                _scan_step(b, given[0, t], given[1, t], given[3, t], made[2, t])
                pap = rbp = ZERO
                for i in range(dk):
                    pap += given[2, t, i] * made[1, t, i]
                    rbp += given[3, t, i] * made[0, t, i]
                made[3, t], made[4, t] = pap, rbp
            for number in range(5):
                for i in range(dk):
                    for t in range(count):
                        out[number, sample, head, i, first + t] = made[number, t, i]
    return out


@_serial
def _scan_step(state: Array, across: Array, down: Array, weights: Array, sums: Array) -> None:
    for j in range(len(down)):
        row, factor, weight = state[j], down[j], weights[j]
        for i in range(len(across)):
            element = row[i] + factor * across[i]
            row[i] = element
            sums[i] += weight * element
