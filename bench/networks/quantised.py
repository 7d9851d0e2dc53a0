"""A vector times a square matrix of 8- or 4-bit integers with a scale for each group, as a user would write it."""

from pathlib import Path

import numpy as np

import exprc
from bench.contenders import Call
from bench.networks.contenders import FLOAT32
from bench.networks.expectations import Expected


def decode_int8(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    rows, groups = scales.shape
    return (codes.reshape(rows, groups, -1).astype(np.float32) * scales[:, :, None]).reshape(rows, -1)


def decode_int4(pairs: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Each byte holds two neighbours, the first in its low half."""
    rows, groups = scales.shape
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(rows, groups, -1)
    return ((codes.astype(np.float32) - 8) * scales[:, :, None]).reshape(rows, -1)


_DECODERS = {8: decode_int8, 4: decode_int4}


def _inputs(bits: int, width: int, group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    stored = rng.integers(0, 256, (width, width * bits // 8), np.uint8)
    scales = rng.uniform(0.5, 1.5, (width, width // group)).astype(np.float32) / 2**bits
    return rng.standard_normal((1, width), np.float32), stored.view(np.int8) if bits == 8 else stored, scales


def expect(folder: Path, bits: int, width: int, group: int) -> Expected:
    x, stored, scales = _inputs(bits, width, group)
    result = x.astype(np.float64) @ _DECODERS[bits](stored, scales).T
    return Expected([result], 2 * width * width, 2 * x.nbytes + stored.nbytes + scales.nbytes)


def build(threads: int, target: str | None, contender: str, folder: Path, bits: int, width: int, group: int) -> Call:
    jit = exprc.jit(engine=exprc.CpuEngine(threads, target), fullgraph=True)
    x, stored, scales = _inputs(bits, width, group)
    decode = _DECODERS[bits]
    if contender == FLOAT32:
        return Call(jit(lambda x, weight: x @ weight.T), (x, decode(stored, scales)))
    return Call(jit(lambda x, stored, scales: x @ decode(stored, scales).T), (x, stored, scales))
