"""Convolutions as a user of NumPy would write them, against PyTorch's own operation.

The kinds are "depthwise", "dense", and "training", which takes both gradients of a loss on a dense one.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import exprc
from bench.contenders import SUBJECT, Call, aligned_copy
from bench.networks.contenders import TORCH_CHANNELS_LAST
from bench.networks.expectations import Expected


def _windows(x: np.ndarray, size: int) -> np.ndarray:
    margin = size // 2
    padded = np.pad(x, ((0, 0), (0, 0), (margin, margin), (margin, margin)))
    return sliding_window_view(padded, (size, size), axis=(2, 3))


def depthwise(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.einsum("nchwij,cij->nchw", _windows(x, weight.shape[-1]), weight)


def dense(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.einsum("nchwij,ocij->nohw", _windows(x, weight.shape[-1]), weight)


def _loss(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return (dense(x, weight) ** 2).sum()


def training(x: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return exprc.grad(_loss, argnums=(0, 1))(x, weight)


_FORMULAS = {"depthwise": depthwise, "dense": dense, "training": training}


def _with_torch(kind: str) -> Callable[..., Any]:
    import torch

    def convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1])

    def gradients(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        operands = tuple(each.detach().requires_grad_() for each in operands)
        result = convolve(*operands)
        return torch.autograd.grad(result, operands, 2 * result.detach())

    return gradients if kind == "training" else convolve


def _inputs(kind: str, shape: tuple[int, ...], window: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images and the weight, which has PyTorch's shape."""
    rng = np.random.default_rng(0)
    channels = shape[1]
    weight = rng.standard_normal((channels, 1 if kind == "depthwise" else channels, window, window), np.float32)
    return rng.standard_normal(shape, np.float32), weight / math.sqrt(weight[0].size)


def expect(folder: Path, kind: str, shape: tuple[int, ...], window: int) -> Expected:
    import torch

    x, weight = _inputs(kind, shape, window)
    returned = _with_torch(kind)(torch.from_numpy(x).double(), torch.from_numpy(weight).double())
    results = [each.numpy() for each in (returned if kind == "training" else [returned])]
    flops = 2 * x.size * weight[0].size * (3 if kind == "training" else 1)
    return Expected(results, flops, 4 * sum(each.size for each in (x, weight, *results)))


def build(
    threads: int, target: str | None, contender: str, folder: Path, kind: str, shape: tuple[int, ...], window: int
) -> Call:
    x, weight = _inputs(kind, shape, window)
    if contender == SUBJECT:
        function = exprc.jit(_FORMULAS[kind], engine=exprc.CpuEngine(threads, target), fullgraph=True)
        return Call(function, (x, weight[:, 0] if kind == "depthwise" else weight))

    import torch

    torch.set_num_threads(threads)
    layout = torch.channels_last if contender == TORCH_CHANNELS_LAST else torch.contiguous_format
    operands = [torch.from_numpy(aligned_copy(each)).to(memory_format=layout) for each in (x, weight)]
    return Call(_with_torch(kind), operands)
