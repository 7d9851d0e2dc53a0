"""PyTorch, eager and compiled, with its built-in fused operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.optim.adamw import adamw

from bench import formulas
from bench.contenders import Contender, aligned_copy
from bench.formulas import Array, Formulas


class Eager(Contender):
    def __init__(self, threads: int, target: str | None) -> None:
        super().__init__(threads, target)
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)

    def describe(self) -> str:
        return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"

    def build(self, name: str) -> Callable[..., Any]:
        return getattr(_EagerFormulas(), name)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(aligned_copy(array))


class Compiled(Eager):
    def build(self, name: str) -> Callable[..., Any]:
        return torch.compile(getattr(_Formulas(), name), fullgraph=True, dynamic=False)


class _Formulas(Formulas):
    def __init__(self) -> None:
        super().__init__(torch, torch.erf, torch.sigmoid)

    def gelu(self, x: Array) -> Array:
        return functional.gelu(x, approximate="tanh")

    def swiglu(self, gate: Array, up: Array) -> Array:
        return functional.silu(gate).mul_(up)

    def softmax(self, x: Array, axis: int = -1) -> Array:
        return torch.softmax(x, axis)

    def layer_norm(self, x: Array, weight: Array, bias: Array, axis: int = -1) -> Array:
        if axis == -1:
            return functional.layer_norm(x, weight.shape, weight, bias, formulas.NORM_EPSILON)
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) * torch.rsqrt(variance + formulas.NORM_EPSILON) * weight + bias

    def causal_attention(self, q: Array, k: Array, v: Array) -> Array:
        return functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]

    def linear_gelu(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.gelu(torch.addmm(bias, x, weight))


class _EagerFormulas(_Formulas):
    """Fused operations that the compiler does not need, because it fuses the plain formula."""

    def multiply_add(self, a: Array, b: Array, c: Array) -> Array:
        return torch.addcmul(c, a, b)

    def multiply_add_into(self, a: Array, b: Array, c: Array, out: Array) -> None:
        torch.addcmul(c, a, b, out=out)

    def layer_norm_first_axis(self, x: Array, weight: Array, bias: Array) -> Array:
        normalised = functional.batch_norm(x, None, None, training=True, eps=formulas.NORM_EPSILON)
        return torch.addcmul(bias, normalised, weight, out=normalised)

    def dot(self, x: Array, y: Array) -> Array:
        return torch.dot(x, y)

    def adamw(self, weight: Array, gradient: Array, mean: Array, square: Array) -> None:
        adamw(
            [weight],
            [gradient],
            [mean],
            [square],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), formulas.STEP - 1.0, device=weight.device)],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=formulas.MEAN_DECAY,
            beta2=formulas.SQUARE_DECAY,
            lr=formulas.LEARNING_RATE,
            weight_decay=formulas.WEIGHT_DECAY,
            eps=formulas.ADAM_EPSILON,
        )
