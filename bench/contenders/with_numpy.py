"""NumPy, with BLAS where it applies and temporaries reused."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from bench import formulas
from bench.contenders import Contender
from bench.formulas import Array, Formulas


class NumPy(Contender):
    def describe(self) -> str:
        extensions = np.show_config(mode="dicts")["SIMD Extensions"]
        return f"{np.__version__} ({[*extensions['baseline'], *extensions.get('found', ())][-1]})"

    def build(self, name: str) -> Callable[..., Any]:
        # NumPy's vectorised exp makes this faster than SciPy's scalar `expit`.
        return getattr(_Formulas(np, special.erf, lambda x: 1 / (1 + np.exp(-x))), name)


class _Formulas(Formulas):
    def multiply_add_into(self, a: Array, b: Array, c: Array, out: Array) -> None:
        np.multiply(a, b, out=out)
        out += c

    def gelu(self, x: Array) -> Array:
        out = x * x
        out *= formulas.GELU_SCALE * formulas.GELU_CUBIC
        out += formulas.GELU_SCALE
        out *= x
        np.tanh(out, out=out)
        out += 1
        out *= x
        out *= 0.5
        return out

    def softmax(self, x: Array, axis: int = -1) -> Array:
        out = x - x.max(axis, keepdims=True)
        np.exp(out, out=out)
        out /= out.sum(axis, keepdims=True)
        return out

    def layer_norm(self, x: Array, weight: Array, bias: Array, axis: int = -1) -> Array:
        out = x - x.mean(axis, keepdims=True)
        squares = np.einsum("ij,ij->j" if axis == 0 else "ij,ij->i", out, out)
        out /= np.expand_dims(np.sqrt(squares / x.shape[axis] + formulas.NORM_EPSILON), axis)
        out *= weight
        out += bias
        return out

    def dot(self, x: Array, y: Array) -> Array:
        return x @ y

    def adamw(self, weight: Array, gradient: Array, mean: Array, square: Array) -> None:
        scratch = gradient * (1 - formulas.MEAN_DECAY)
        mean *= formulas.MEAN_DECAY
        mean += scratch
        np.multiply(gradient, gradient, out=scratch)
        scratch *= 1 - formulas.SQUARE_DECAY
        square *= formulas.SQUARE_DECAY
        square += scratch
        np.sqrt(square, out=scratch)
        scratch /= formulas.ROOT_CORRECTION
        scratch += formulas.ADAM_EPSILON
        np.divide(mean, scratch, out=scratch)
        scratch *= formulas.STEP_SIZE
        weight *= formulas.WEIGHT_KEPT
        weight -= scratch

    def linear_gelu(self, x: Array, weight: Array, bias: Array) -> Array:
        out = x @ weight
        out += bias
        return self.gelu(out)
