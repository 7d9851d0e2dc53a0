"""Answers NumPy's two protocols, `__array_function__` and `__array_ufunc__`, for expressions.

This module finds a call's formula, and handles what all formulas share: `out=`, and a ufunc's methods and options.
A ufunc that is a row of the op table needs no formula. Any other function that has none raises.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array import requirements
from exprc.array.builder import ExprBuilder
from exprc.array.mutation import check_writable, write_output
from exprc.array.numpy_api.refusals import shape_depends_on_data, unsupported
from exprc.array.numpy_api.table import Formula
from exprc.array.operands import SelectionBase, node_of, operand_of, rounded_operand_of
from exprc.array.scipy_api import lookup as scipy_lookup
from exprc.errors import ShapeError
from exprc.ir.builders import indexing
from exprc.ir.builders.elementwise import apply, check_same_kind, promote_to
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.elementwise.dtype_rules import promote
from exprc.ir.graph.elementwise.op_table import OPS

if TYPE_CHECKING:
    from exprc.array.expr import Expr

# `ufunc.reduce` works for these ufuncs, by the formula of the function beside each.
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
# `ufunc.at` works for these ufuncs, by a scatter with the op beside each.
UPDATES: dict[Any, str] = {
    np.subtract: "add",
    **{getattr(np, op): op for op in ("add", "multiply", "maximum", "minimum")},
    **{getattr(np, f"{kind}_{op}"): f"bitwise_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor")},
}
# These functions accumulate in a type that holds `out` too. The number is the position of their argument `dtype`.
_DTYPE_POSITIONS: dict[Any, int] = {
    **dict.fromkeys((np.sum, np.prod, np.cumsum, np.mean, np.nansum, np.nanprod, np.nancumsum, np.nanmean), 2),
    **dict.fromkeys((np.cumprod, np.nancumprod, np.cumulative_prod, np.cumulative_sum), 2),
    np.trace: 4,
    np.einsum: sys.maxsize,
}
# These functions broadcast their result to `out`, as ufuncs do. Any other function's result must have its shape.
_BROADCAST_TO_OUT = (np.clip, np.round, np.around, np.fix, np.isposinf, np.isneginf, np.outer)
# These functions can have no formula, and their error says why.
_SHAPED_BY_DATA = (np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.extract, np.compress, np.bincount)
_OUTER_KEEPS_NUMBERS_WEAK = np.add.outer(np.int8(0), 0).dtype == np.int8  # It does from NumPy 2.6.


@functools.cache
def all_formulas() -> dict[Any, Formula]:
    """Return the formulas of all topics. They load on first use, so code with only ufuncs and methods starts sooner."""
    from exprc.array.numpy_api import (
        accumulations,
        complex_numbers,
        elementwise,
        indexing,
        linear_algebra,
        reductions,
        shapes,
        signals,
    )

    return {
        **elementwise.formulas,
        **reductions.formulas,
        **accumulations.formulas,
        **shapes.formulas,
        **indexing.formulas,
        **linear_algebra.formulas,
        **signals.formulas,
        **complex_numbers.formulas,
    }


def formula_of(function: Any) -> Formula | None:
    """Return the formula of one of NumPy's or SciPy's callables, if it has one."""
    return all_formulas().get(function) or scipy_lookup.formula_of(function)


# Functions


def call_function(
    build: ExprBuilder, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return what `function(*args, **kwargs)` gives on expressions."""
    name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
    if formula_of(function) is None:
        raise shape_depends_on_data(name) if function in _SHAPED_BY_DATA else unsupported(name)
    options = dict(kwargs)
    out = options.pop("out", None)
    return _call_with_output(build, name, function, args, options, out)


def _call_with_output(
    build: ExprBuilder, name: str, function: Any, args: tuple[Any, ...], options: dict[str, Any], out: Any
) -> Any:
    """Call a function's formula, and write the result to `out` unless that is None. Errors call the function `name`."""
    if out is None:
        return _call_formula(build, name, function, args, options)
    if function in _BROADCAST_TO_OUT:
        return write_output(out, _call_formula(build, name, function, args, options))
    result = _call_formula(build, name, function, args, options | _dtype_option(function, args, options, out))
    if result.shape != check_writable(out).shape:
        raise ShapeError("shape-conflict", f"{name} gives shape {result.shape}, and out= has {out.shape}.")
    return write_output(out, result)


def _dtype_option(function: Any, args: tuple[Any, ...], options: dict[str, Any], out: Any) -> dict[str, str]:
    """Return the option `dtype` that `out` implies for a sum or product, or no option if it implies none."""
    if function not in _DTYPE_POSITIONS:
        return {}
    has_dtype = len(args) > _DTYPE_POSITIONS[function] or options.get("dtype") is not None
    if has_dtype:
        return {}
    first_argument = args[0] if args else options["a"]
    terms = args[1:] if function is np.einsum else (first_argument,)
    common = promote([node_of(array).type for array in (*terms, check_writable(out))])
    is_mean_of_integers = function in (np.mean, np.nanmean) and not node_of(terms[0]).dtype.is_inexact
    return {} if is_mean_of_integers else {"dtype": common.name}


def _call_formula(build: ExprBuilder, name: str, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call a function's formula. Arguments that its signature does not take make the call unsupported."""
    from exprc.array.numpy_api.complex_numbers import TAKE_COMPLEX, holds_complex  # It loads with the formulas.

    if function not in TAKE_COMPLEX and holds_complex([*args, *options.values()]):
        raise unsupported(f"{name} of complex numbers")
    formula = formula_of(function)
    assert formula is not None
    try:
        return formula(build, *args, **options)
    except TypeError:
        try:
            inspect.signature(formula).bind(build, *args, **options)
        except TypeError as mismatch:
            raise unsupported(f"{name} with these arguments ({mismatch})") from None
        raise


# Ufuncs


def call_ufunc(
    build: ExprBuilder, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return what `ufunc.method(*inputs, **kwargs)` gives on expressions."""
    if any(isinstance(operand, SelectionBase) for operand in inputs):
        return NotImplemented
    name = f"np.{ufunc.__name__}.{method}".removesuffix(".__call__")
    options = dict(kwargs)
    outs = options.pop("out", (None,) * ufunc.nout)
    if "dtype" in options and options["dtype"] is None:
        del options["dtype"]
    match method:
        case "__call__":
            return _call_elementwise(build, name, ufunc, inputs, outs, **options)
        case "outer":
            return _call_elementwise(build, name, ufunc, _outer_operands(build, *inputs), outs, **options)
        case "at" if ufunc in UPDATES:
            _at(build, ufunc, *inputs)
            return None
        case "reduce" if ufunc in REDUCTIONS:
            function = REDUCTIONS[ufunc]
        case "accumulate" if ufunc is np.add:
            if options.get("axis", 0) is None and build.expr_of(inputs[0]).ndim > 1:
                raise unsupported(f"{name} over several axes")
            function = np.cumsum
        case "accumulate":
            return _accumulate(build, name, ufunc, inputs[0], outs[0], **options)
        case _:
            raise unsupported(name)
    return _call_with_output(build, name, function, (build.expr_of(inputs[0]),), {"axis": 0} | options, outs[0])


def _accumulate(build: ExprBuilder, name: str, ufunc: np.ufunc, array: Any, out: Any, **options: Any) -> Any:
    from exprc.array.numpy_api.accumulations import ACCUMULATED, accumulate  # It loads with the formulas.

    if ufunc not in ACCUMULATED:
        raise unsupported(name)
    result = accumulate(build, ufunc, array, **options)
    if out is None:
        return result
    if (result.shape, result.dtype) != (check_writable(out).shape, out.dtype):
        raise unsupported(f"{name} with an out= of another shape or dtype")
    return write_output(out, result)


def _outer_operands(build: ExprBuilder, first: Any, second: Any) -> tuple[Expr, Expr]:
    """Return two operands that broadcast to the result of `ufunc.outer`."""
    left, right = build.expr_of(first), build.expr_of(second)
    if not _OUTER_KEEPS_NUMBERS_WEAK:
        left, right = (side.astype(side.dtype) if side._node.type.weak else side for side in (left, right))
    if left.ndim:
        left = left[(..., *[None] * right.ndim)]
    return left, right


def _at(build: ExprBuilder, ufunc: np.ufunc, target: Any, key: Any, values: Any) -> None:
    """Do `ufunc.at(target, key, values)`. The values are converted to the target's dtype once, not at each step."""
    terms, dtype, op = build.expr_of(values), check_writable(target)._node.dtype, UPDATES[ufunc]
    if ufunc.__name__.startswith("logical"):
        converts_first = dtype.kind == "b"
    else:
        check_same_kind(terms._node, dtype)
        apply(op, target._node, target._node)  # This raises if the op is not defined for the dtype.
        wraps = dtype.is_integer and not terms._node.type.weak and not np.can_cast(terms.dtype, dtype.numpy)
        converts_first = not (wraps and op in ("maximum", "minimum")) and (dtype.kind != "c" or op == "add")
    if not converts_first:
        raise unsupported(f"np.{ufunc.__name__}.at of {terms.dtype} in {dtype}")
    if ufunc is np.subtract:  # The conversion comes first, because a negative number may not fit the values' own type.
        terms = -terms.astype(dtype.arithmetic.name)
    subscript = target._subscript(key)
    written = indexing.combine(op, target._node, subscript, terms._node)
    requirements.indices_in_range(build.from_node, target._node, subscript, written)
    write_output(target, build.from_node(written))


def _call_elementwise(
    build: ExprBuilder,
    name: str,
    ufunc: np.ufunc,
    inputs: tuple[Any, ...],
    outs: tuple[Any, ...],
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    **options: Any,
) -> Any:
    """Call a ufunc with its standard options. Only a generalized ufunc, such as `np.vecdot`, may have others."""
    if casting not in ("same_kind", "unsafe") or (options and ufunc.signature is None):
        raise unsupported(f"{name} with {', '.join(options) or 'casting'}=")
    if dtype is not None:
        inputs = _convert_inputs(build, ufunc, inputs, dtype, casting)
    results = _apply_ufunc(build, name, ufunc, inputs, options)
    if where is True and all(out is None for out in outs):
        return results
    if ufunc.nout == 1:
        return _finish_result(build, results, outs[0], where, casting)
    return tuple(
        [_finish_result(build, result, out, where, casting) for result, out in zip(results, outs, strict=True)]
    )


def _convert_inputs(
    build: ExprBuilder, ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: Any, casting: str
) -> tuple[Any, ...]:
    """Convert a ufunc's inputs as its option `dtype` asks."""
    is_predicate = "d" * ufunc.nin + "->?" in ufunc.types  # It has a loop from float64 to bool.
    if is_predicate and np.dtype(dtype) == bool:
        return inputs  # The option is about the result alone.
    if casting == "same_kind":
        for operand in inputs:
            check_same_kind(node_of(operand), as_dtype(dtype))
    if ufunc is np.ldexp:
        fraction, exponent = inputs
        return build.astype(fraction, dtype), exponent
    return tuple([build.astype(operand, dtype) for operand in inputs])


def _apply_ufunc(
    build: ExprBuilder, name: str, ufunc: np.ufunc, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    op = ufunc.__name__
    if ufunc is np.power:
        return build.power(*inputs)
    if op in OPS and getattr(np, op, None) is ufunc:
        to_operand = rounded_operand_of if OPS[op].jumps else operand_of
        return build.from_node(apply(op, *map(to_operand, inputs)))
    if formula_of(ufunc) is None:
        raise unsupported(name)
    return _call_formula(build, name, ufunc, inputs, options)


def _finish_result(build: ExprBuilder, result: Expr, out: Any, where: Any, casting: str) -> Expr:
    """Apply the options `where` and `out` to one of a ufunc's results."""
    if out is None:
        return result if where is True else build.select(where, result, False)
    if casting == "same_kind":
        strong_result = promote_to(result._node, result._node.dtype)  # It is weak if all inputs are Python numbers.
        check_same_kind(strong_result, check_writable(out)._node.dtype)
    if result.dtype != check_writable(out).dtype:
        result = result.astype(out.dtype)
    return write_output(out, result if where is True else build.select(where, result, out))
