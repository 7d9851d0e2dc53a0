"""`exprc demo` runs these layers. Each is plain NumPy code, which serves as the kernel and as its reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ROWS, WIDTH = 2048, 768  # This is the size of GPT-2's activations for two full contexts.


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def rope(x: Any, cosine: Any, sine: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cosine + np.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sine


def adamw(weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return 0.9999 * weight - 1e-3 * mean / (np.sqrt(square) + 1e-8), mean, square


def linear_gelu(x: Any, weight: Any, bias: Any) -> Any:
    return gelu(x @ weight + bias)


@dataclass(frozen=True)
class Layer:
    name: str
    formula: Callable[..., Any]
    inputs: tuple[Any, ...]


def layers() -> list[Layer]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32)

    x, scale, shift, angles = normal(ROWS, WIDTH), normal(WIDTH), normal(WIDTH), normal(ROWS, 64)
    return [
        Layer("GELU", gelu, (x,)),
        Layer("softmax", softmax, (x,)),
        Layer("LayerNorm", layer_norm, (x, scale, shift)),
        Layer("RoPE", rope, (x.reshape(-1, ROWS, 64), np.cos(angles), np.sin(angles))),
        Layer("AdamW step", adamw, (x, normal(ROWS, WIDTH), normal(ROWS, WIDTH), normal(ROWS, WIDTH) ** 2)),
        # This comes last, because NumPy's BLAS threads spin on after a product and would slow what is timed next.
        Layer("linear + GELU", linear_gelu, (x[:512], normal(WIDTH, WIDTH) / math.sqrt(WIDTH), shift)),
    ]
