"""Answers NumPy's two protocols. A function that has no formula raises."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.array import functions, mutation, requirements
from exprc.array.expr import Expr, Partial, node_of, operand_of, tested
from exprc.array.functions import expr_of
from exprc.array.numpy_api.table import implementations, shape_depends_on_data, unsupported
from exprc.array.protocol import is_tracing
from exprc.errors import ArgumentError, ShapeError
from exprc.ir.builders import elementwise, indexing
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.elementwise.dtype_rules import promote
from exprc.ir.graph.elementwise.op_table import OPS

SCIPY_OPS = {"erf": "erf", "expit": "sigmoid"}
REDUCTIONS: dict[Any, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_or: np.any,
    np.logical_and: np.all,
}
# These add up in a type that holds `out` too. Each has the place of `dtype` among its positional arguments.
_TOTALS: dict[Any, int] = {
    **dict.fromkeys((np.sum, np.prod, np.cumsum, np.mean, np.nansum, np.nanprod, np.nancumsum, np.nanmean), 2),
    np.trace: 4,
    np.einsum: sys.maxsize,
}
# These broadcast their result to `out`, as ufuncs do. Any other function's must have its shape.
_BROADCASTING = (np.clip, np.round, np.around, np.fix, np.isposinf, np.isneginf, np.outer)
_OUTER_KEEPS_NUMBERS_WEAK = np.add.outer(np.int8(0), 0).dtype == np.int8  # as it does from NumPy 2.6
_RUNNING_SUM = np.add, "accumulate"
_SELECTING = (np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.extract, np.compress, np.bincount)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if any(isinstance(x, Partial) for x in inputs):
        return NotImplemented
    return _ufunc_method(ufunc, method, inputs, dict(options))


def call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
    if function not in implementations():
        raise (shape_depends_on_data if function in _SELECTING else unsupported)(name)
    result = _for_output(name, function, args, **kwargs)
    return result if kwargs.get("out") is None else into(kwargs["out"], result)


def _for_output(name: str, function: Any, args: tuple[Any, ...], /, out: Any = None, **options: Any) -> Any:
    """What the function would write to `out`."""
    if out is None or function in _BROADCASTING:
        return call(name, implementations()[function], args, options)
    if function in _TOTALS and len(args) <= _TOTALS[function] and options.get("dtype") is None:
        terms = args[1:] if function is np.einsum else args[:1] or [options["a"]]
        common = promote([node_of(x).type for x in (*terms, writable(out))])
        if function not in (np.mean, np.nanmean) or node_of(terms[0]).dtype.kind == "f":
            options["dtype"] = common.name
    result = call(name, implementations()[function], args, options)
    if result.shape != writable(out).shape:
        raise ShapeError("shape-conflict", f"{name} gives shape {result.shape}, and out= has {out.shape}.")
    return result


def call(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise unsupported(f"{name} with these arguments ({mismatch})") from None
        raise


def _ufunc_method(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = f"np.{ufunc.__name__}.{method}".removesuffix(".__call__")
    outs = options.pop("out", (None,) * ufunc.nout)
    if options.get("dtype", ...) is None:
        del options["dtype"]
    if method in ("__call__", "outer"):
        if method == "outer":
            left, right = map(expr_of, inputs)
            if not _OUTER_KEEPS_NUMBERS_WEAK:
                left, right = (x.astype(x.dtype) if x._node.type.weak else x for x in (left, right))
            inputs = left[(..., *[None] * right.ndim)] if left.ndim else left, right
        return _elementwise(name, ufunc, inputs, outs, **options)
    if method == "at" and ufunc in (np.add, np.subtract):
        target, key, steps = inputs
        steps, dtype = expr_of(steps), writable(target)._node.dtype
        elementwise.check_same_kind(steps._node, dtype)
        if ufunc is np.subtract:  # converted first, because a negative may not fit the steps' own type
            steps = -steps.astype(dtype.arithmetic.name)
        subscript = target._subscript(key)
        written = indexing.write(target._node, subscript, steps._node, accumulate=True)
        requirements.indices_in_range(target._node, subscript, written)
        into(target, Expr(written))
        return None
    function = REDUCTIONS.get(ufunc) if method == "reduce" else np.cumsum if (ufunc, method) == _RUNNING_SUM else None
    if function is None:
        raise unsupported(name)
    if method == "accumulate" and options.get("axis", 0) is None and expr_of(inputs[0]).ndim > 1:
        raise unsupported(f"{name} over several axes")
    result = _for_output(name, function, (expr_of(inputs[0]),), outs[0], **{"axis": 0} | options)
    return result if outs[0] is None else into(outs[0], result)


def _elementwise(
    name: str,
    ufunc: np.ufunc,
    inputs: tuple[Any, ...],
    outs: tuple[Any, ...],
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    **options: Any,
) -> Any:
    if casting not in ("same_kind", "unsafe") or (options and ufunc.signature is None):
        raise unsupported(f"{name} with {', '.join(options) or 'casting'}=")
    is_test = "d" * ufunc.nin + "->?" in ufunc.types  # whose dtype=bool is about the result alone
    if dtype is not None and not (is_test and np.dtype(dtype) == bool):
        for operand in inputs if casting == "same_kind" else ():
            elementwise.check_same_kind(node_of(operand), as_dtype(dtype))
        inputs = tuple([x if k and ufunc is np.ldexp else expr_of(x).astype(dtype) for k, x in enumerate(inputs)])
    results = _apply(name, ufunc, inputs, options)
    if where is True and all(out is None for out in outs):
        return results
    finished = []
    for result, out in zip(results if ufunc.nout > 1 else [results], outs, strict=True):
        if out is not None and casting == "same_kind":
            typed = elementwise.promote_to(result._node, result._node.dtype)  # even if all inputs are Python's numbers
            elementwise.check_same_kind(typed, writable(out)._node.dtype)
        if out is not None and result.dtype != writable(out).dtype:
            result = result.astype(out.dtype)
        if where is not True:
            result = functions.select(where, result, False if out is None else out)
        finished.append(result if out is None else into(out, result))
    return tuple(finished) if ufunc.nout > 1 else finished[0]


def _apply(name: str, ufunc: np.ufunc, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    own = ufunc.__name__
    if ufunc is np.power:
        return functions.pow(*inputs)
    if own in OPS and getattr(np, own, None) is ufunc:
        return Expr(elementwise.apply(own, *map(tested if own in functions.TESTS else operand_of, inputs)))
    if own in SCIPY_OPS and getattr(sys.modules.get("scipy.special"), own, None) is ufunc:
        return Expr(elementwise.apply(SCIPY_OPS[own], node_of(inputs[0])))
    if ufunc not in implementations():
        raise unsupported(name)
    return call(name, implementations()[ufunc], inputs, options)


def writable(out: Any) -> Expr:
    if not (isinstance(out, Expr) and is_tracing()) or mutation.is_number(out):
        raise ArgumentError(
            "untraced-output",
            "an expression can be written into an array only inside a jitted function. Write `a = a + x` for "
            "`a += x`, or use dsl.compute_into.",
        )
    return out


def into(out: Any, result: Expr) -> Expr:
    return mutation.update(writable(out), result)
