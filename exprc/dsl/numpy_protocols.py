"""NumPy's ufuncs and functions on expressions. One that is not here raises and names itself; none runs in NumPy."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.dsl import functions, mutation
from exprc.dsl.expr import Expr, node_of, operand_of
from exprc.dsl.functions import expr_of
from exprc.errors import ArgumentError, DTypeError
from exprc.ir.build import elementwise, views
from exprc.ir.build.arguments import axes_of
from exprc.ir.ops import OPS

_SCIPY_OPS = {"erf": "erf", "expit": "sigmoid"}
_UFUNC_REDUCTIONS: dict[np.ufunc, Callable[..., Expr]] = {
    np.add: Expr.sum,
    np.multiply: Expr.prod,
    np.maximum: Expr.max,
    np.minimum: Expr.min,
    np.logical_or: Expr.any,
    np.logical_and: Expr.all,
}


def _unsupported(what: str) -> DTypeError:
    return DTypeError(
        "unsupported-function", f"{what} does not work on expressions. Call it outside the jitted function."
    )


def _strong(result: Expr) -> Expr:
    """What a NumPy function returns has a dtype of its own, even if it was given Python numbers."""
    return Expr(elementwise.promote_to(result._node, result._node.dtype))


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name, outs = ufunc.__name__, options.pop("out", ())
    if (method == "reduce" and ufunc in _UFUNC_REDUCTIONS) or (method == "accumulate" and ufunc is np.add):
        function = _UFUNC_REDUCTIONS[ufunc] if method == "reduce" else Expr.cumsum
        options = {"axis": 0} | {key: value for key, value in options.items() if key != "dtype" or value is not None}
        result = _call(f"np.{name}.{method}", function, (expr_of(inputs[0]),), options)
    elif method != "__call__" or options:
        raise _unsupported(f"np.{name}.{method}" if method != "__call__" else f"np.{name} with {', '.join(options)}=")
    elif ufunc is np.power:
        result = functions.pow(*inputs)
    elif ufunc is np.matmul:
        result = expr_of(inputs[0]) @ inputs[1]
    elif name in OPS and getattr(np, name, None) is ufunc:
        result = Expr(elementwise.apply(name, *map(operand_of, inputs)))
    elif name in _SCIPY_OPS and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        result = Expr(elementwise.apply(_SCIPY_OPS[name], node_of(inputs[0])))
    else:
        raise _unsupported(f"np.{name}")
    return _into(outs[0], result) if outs else result


def _into(out: Any, result: Expr) -> Expr:
    if not (isinstance(out, Expr) and mutation.is_tracing()):
        raise ArgumentError(
            "untraced-output",
            "cannot write an expression into an array that is not traced. Write `a = a + x` for `a += x`, "
            "or start from dsl.zeros, or pass the array to the jitted function.",
        )
    return mutation.update(out, result)


def call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
    if function not in _FUNCTIONS:
        raise _unsupported(name)
    out = kwargs.get("out")
    result = _call(name, _FUNCTIONS[function], args, {key: value for key, value in kwargs.items() if key != "out"})
    return result if out is None else _into(out, result)


def _call(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise _unsupported(f"{name} with these arguments ({mismatch})") from None
        raise


def _dot(a: Any, b: Any) -> Expr:
    left, right = expr_of(a), expr_of(b)
    if right.ndim > 2 and left.ndim > 1:
        raise _unsupported("np.dot with a second operand of over two axes")
    return left @ right if left.ndim and right.ndim else left * right


def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Expr:
    if mode != "constant":
        raise _unsupported(f"np.pad with mode={mode!r}")
    return functions.pad(array, pad_width, constant_values)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Expr:
    return expr_of(a).clip(min if a_min is None else a_min, max if a_max is None else a_max)


def _moveaxis(a: Expr, source: Any, destination: Any) -> Expr:
    moved = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in moved.values())
    return a.transpose([moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


def _flip(m: Expr, axis: Any = None) -> Expr:
    flipped = range(m.ndim) if axis is None else axes_of(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if k in flipped else None) for k in range(m.ndim)])]


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Expr:
    return functions.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


_METHODS = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "cumsum")
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(Expr, name) for name in (*_METHODS, "round", "ravel", "squeeze", "swapaxes", "copy")},
    np.amax: Expr.max,
    np.amin: Expr.min,
    np.around: Expr.round,
    np.astype: Expr.astype,
    np.where: lambda condition, x, y: _strong(functions.select(condition, x, y)),
    np.clip: _clip,
    np.dot: _dot,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.transpose: functions.transpose,
    np.matrix_transpose: lambda x: x.mT,
    np.moveaxis: _moveaxis,
    np.flip: _flip,
    np.expand_dims: lambda a, axis: a._view(views.expand_dims, axis),
    np.broadcast_to: lambda array, shape: array.broadcast_to(shape),
    np.concatenate: functions.concat,
    np.stack: functions.stack,
    np.pad: _pad,
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}
