"""numexpr. It has no erf and no matmul, and its reductions run on one thread, so it gets only the maps."""

from collections.abc import Callable
from typing import Any

import numexpr
import numpy as np

from bench import formulas
from bench.contenders import Contender
from bench.formulas import Array


class Numexpr(Contender):
    def describe(self) -> str:
        return str(numexpr.__version__)

    def build(self, name: str) -> Callable[..., Any] | None:
        return _FUNCTIONS.get(name)


def _float32(**constants: float) -> dict[str, np.float32]:
    """A float written in the expression would promote all of it to float64."""
    return {name: np.float32(value) for name, value in constants.items()}


_GELU = _float32(half=0.5, scale=formulas.GELU_SCALE, cubic=formulas.GELU_CUBIC)
_ADAMW = _float32(
    mean_decay=formulas.MEAN_DECAY,
    mean_gain=1 - formulas.MEAN_DECAY,
    square_decay=formulas.SQUARE_DECAY,
    square_gain=1 - formulas.SQUARE_DECAY,
    kept=formulas.WEIGHT_KEPT,
    step_size=formulas.STEP_SIZE,
    correction=formulas.ROOT_CORRECTION,
    epsilon=formulas.ADAM_EPSILON,
)


def multiply_add(a: Array, b: Array, c: Array) -> Array:
    return numexpr.evaluate("a*b + c", {"a": a, "b": b, "c": c})


def multiply_add_into(a: Array, b: Array, c: Array, out: Array) -> None:
    numexpr.evaluate("a*b + c", {"a": a, "b": b, "c": c}, out=out)


def gelu(x: Array) -> Array:
    return numexpr.evaluate("half * x * (1 + tanh(scale * (x + cubic * x * x * x)))", {"x": x, **_GELU})


def swiglu(gate: Array, up: Array) -> Array:
    return numexpr.evaluate("gate / (1 + exp(-gate)) * up", {"gate": gate, "up": up})


def adamw(weight: Array, gradient: Array, mean: Array, square: Array) -> None:
    names = {"weight": weight, "gradient": gradient, "mean": mean, "square": square, **_ADAMW}
    numexpr.evaluate("mean_decay * mean + mean_gain * gradient", names, out=mean)
    numexpr.evaluate("square_decay * square + square_gain * gradient * gradient", names, out=square)
    numexpr.evaluate("kept * weight - step_size * mean / (sqrt(square) / correction + epsilon)", names, out=weight)


_FUNCTIONS = {each.__name__: each for each in (multiply_add, multiply_add_into, gelu, swiglu, adamw)}
