"""The derivative column of the op table.

A rule takes `f`, whose attributes apply ops; `g`, the gradient at the result; `y`, the result; and the operands. It
gives what each operand receives, or None.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

Derivative: TypeAlias = Callable[..., tuple[Any, ...]]


def _nothing(f: Any, g: Any, y: Any, *operands: Any) -> tuple[None, ...]:
    return (None,) * len(operands)


def _extreme(beats: str, skips_nan: bool) -> Derivative:
    """A tie shares the gradient."""

    def share(f: Any, g: Any, a: Any, b: Any) -> Any:
        wins = f.logical_or(getattr(f, beats)(a, b), f.isnan(b if skips_nan else a))
        return f.where(wins, g, f.where(f.equal(a, b), 0.5 * g, 0.0))

    return lambda f, g, y, a, b: (share(f, g, a, b), share(f, g, b, a))


def _power(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    is_flat = f.logical_and(f.equal(a, 0.0), f.greater_equal(b, 0.0))
    return g * f.where(f.equal(b, 0.0), 0.0, b * f.power(a, b - 1.0)), g * f.where(is_flat, 0.0, y * f.log(a))


def _over_length(f: Any, length: Any, x: Any) -> Any:
    """0 at the origin, where a length has a corner."""
    return x / f.where(f.equal(length, 0.0), 1.0, length)


def _arctan2(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    length = f.hypot(a, b)
    return tuple([_over_length(f, length, g * _over_length(f, length, x)) for x in (b, -a)])


DERIVATIVES: dict[str, Derivative] = {
    "add": lambda f, g, y, a, b: (g, g),
    "subtract": lambda f, g, y, a, b: (g, -g),
    "multiply": lambda f, g, y, a, b: (g * b, g * a),
    "divide": lambda f, g, y, a, b: (g / b, -(g / b) * (a / b)),
    "remainder": lambda f, g, y, a, b: (g, -g * f.floor_divide(a, b)),
    "fmod": lambda f, g, y, a, b: (g, -g * f.rint((a - y) / b)),
    "power": _power,
    "negative": lambda f, g, y, x: (-g,),
    "positive": lambda f, g, y, x: (g,),
    **dict.fromkeys(("absolute", "fabs"), lambda f, g, y, x: (g * f.sign(x),)),
    "copysign": lambda f, g, y, a, b: (g * f.sign(a) * f.copysign(1.0, b), None),
    "square": lambda f, g, y, x: (g * (x + x),),
    "reciprocal": lambda f, g, y, x: (-g * y * y,),
    "sqrt": lambda f, g, y, x: (g / (y + y),),
    "norm_root": lambda f, g, y, x: (f.where(f.equal(y, 0.0), 0.0, g / (y + y)),),
    "rsqrt": lambda f, g, y, x: (-0.5 * g * y * y * y,),
    "exp": lambda f, g, y, x: (g * y,),
    "exp2": lambda f, g, y, x: (g * y * math.log(2),),
    "expm1": lambda f, g, y, x: (g * f.exp(x),),
    "log": lambda f, g, y, x: (g / x,),
    "log2": lambda f, g, y, x: (g / (x * math.log(2)),),
    "log10": lambda f, g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda f, g, y, x: (g / (x + 1.0),),
    "sin": lambda f, g, y, x: (g * f.cos(x),),
    "cos": lambda f, g, y, x: (-g * f.sin(x),),
    "tan": lambda f, g, y, x: (g * (y * y + 1.0),),
    "tanh": lambda f, g, y, x: (g * (1.0 - y * y),),
    "arcsin": lambda f, g, y, x: (g * f.rsqrt((1.0 - x) * (x + 1.0)),),
    "arccos": lambda f, g, y, x: (-g * f.rsqrt((1.0 - x) * (x + 1.0)),),
    "arctan": lambda f, g, y, x: (g / (x * x + 1.0),),
    "arctan2": _arctan2,
    "sinh": lambda f, g, y, x: (g * f.cosh(x),),
    "cosh": lambda f, g, y, x: (g * f.sinh(x),),
    "arcsinh": lambda f, g, y, x: (g / f.hypot(x, 1.0),),
    "arccosh": lambda f, g, y, x: (g * f.rsqrt(x - 1.0) * f.rsqrt(x + 1.0),),
    "arctanh": lambda f, g, y, x: (g / ((1.0 - x) * (x + 1.0)),),
    "hypot": lambda f, g, y, a, b: (g * _over_length(f, y, a), g * _over_length(f, y, b)),
    "cbrt": lambda f, g, y, x: (g / (3.0 * y * y),),
    "erf": lambda f, g, y, x: (g * f.exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda f, g, y, x: (g * y * (1.0 - y),),
    "maximum": _extreme("greater", skips_nan=False),
    "minimum": _extreme("less", skips_nan=False),
    "fmax": _extreme("greater", skips_nan=True),
    "fmin": _extreme("less", skips_nan=True),
    "where": lambda f, g, y, holds, a, b: (None, f.where(holds, g, 0.0), f.where(holds, 0.0, g)),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign", "floor_divide"), _nothing),
}
