"""Holds the formulas of the ufuncs and the functions of `scipy.special`, by their names."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder, holds_floats
from exprc.array.numpy_api.refusals import unsupported
from exprc.array.numpy_api.table import Formula, FormulaTable
from exprc.array.operands import node_of
from exprc.ir.graph.elementwise.dtype_rules import promote, rule_of

if TYPE_CHECKING:
    from exprc.array.expr import Expr

ufunc_formulas = FormulaTable()  # Each gets its operands in the dtype of SciPy's own loop.
formulas = FormulaTable()

# Ufuncs


def call_ufunc(ufunc: np.ufunc, build: ExprBuilder, *operands: Any) -> Expr:
    """Convert the operands as SciPy would, and call the ufunc's formula."""
    *dtypes, _ = rule_of(ufunc)([node_of(operand).type for operand in operands])
    converted = [build.promote(operand, dtype) for operand, dtype in zip(operands, dtypes, strict=True)]
    result: Expr = ufunc_formulas[ufunc.__name__](build, *converted)
    return result


def _row(op: str) -> Formula:
    return lambda build, x: build.op(op, x)


ufunc_formulas.update({op: _row(op) for op in ("erf", "erfc", "erfcx", "ndtr", "log_ndtr", "logit", "log1p", "expm1")})
ufunc_formulas["expit"] = _row("sigmoid")


@ufunc_formulas.implements("gammaln")
def _gammaln(build: ExprBuilder, x: Expr) -> Expr:
    """Reflect a negative x, since |gamma(x)| is π / (|x sin(πx)| gamma(|x|)). For a tiny one, the two are equal."""
    direct, fraction = build.op("log_gamma", x), x - build.op("rint", x)
    reflected = -build.op("log", abs(x * build.sin(fraction * math.pi)) * (1 / math.pi)) - direct
    negative = build.select(fraction == 0, math.inf, build.select(build.isinf(x), x, reflected))
    return build.select(x < -(2.0**-60), negative, direct)


@ufunc_formulas.implements("log_expit")
def _log_expit(build: ExprBuilder, x: Expr) -> Expr:
    return build.select(x < 0, x, -0.0) - build.log1p(build.exp(build.select(x < 0, x, -x)))


@ufunc_formulas.implements("entr")
def _entr(build: ExprBuilder, x: Expr) -> Expr:
    return build.select(x == 0, 0, build.select(x < 0, -math.inf, -x * build.op("log", x)))


def _times_logarithm(build: ExprBuilder, x: Expr, y: Expr, logarithm: Expr) -> Expr:
    """Return `x * logarithm`, which is 0 where x is, unless y is NaN. Where the logarithm is finite, x has a slope."""
    is_undefined = (x == 0) & ~(build.isfinite(logarithm) | build.isnan(y))
    product = x * build.select(is_undefined, 0, logarithm)
    return build.select(x == 0, product + 0.0, product)


ufunc_formulas["xlogy"] = lambda build, x, y: _times_logarithm(build, x, y, build.op("log", y))
ufunc_formulas["xlog1py"] = lambda build, x, y: _times_logarithm(build, x, y, build.log1p(y))

# Functions along axes


def _with_elements(name: str, x: Expr) -> Expr:
    if not (x.ndim and x.size) or x._node.dtype.kind not in "fiu":
        raise unsupported(f"scipy.special.{name} of {x.dtype} in shape {x.shape}")
    return x


def _finite_peak(build: ExprBuilder, x: Expr, axis: Any) -> Expr:
    """Return what to subtract so that no exponential overflows, unless an element is infinite."""
    peak = x.max(axis, keepdims=True)
    return build.select(build.isfinite(peak), peak, 0)


@formulas.implements("softmax")
def _softmax(build: ExprBuilder, x: Any, axis: Any = None) -> Expr:
    scores = _with_elements("softmax", build.strong(x))
    weights = build.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@formulas.implements("log_softmax")
def _log_softmax(build: ExprBuilder, x: Any, axis: Any = None) -> Expr:
    scores = _with_elements("log_softmax", build.strong(x))
    shifted = scores - _finite_peak(build, scores, axis)
    return shifted - build.op("log", build.exp(shifted).sum(axis, keepdims=True))


@formulas.implements("logsumexp")
def _logsumexp(
    build: ExprBuilder, a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Expr | tuple[Expr, Expr]:
    given = [a] if b is None else [a, b]
    dtype = promote([node_of(operand).type for operand in given]) if any(map(holds_floats, given)) else np.float64
    exponents = _with_elements("logsumexp", build.promote(a, dtype))
    if b is None:
        result, total = _log_of_sum(build, exponents, axis)
    else:
        result, total = _log_of_weighted_sum(build, exponents, build.promote(b, dtype), axis, return_sign)
    if not keepdims:
        result, total = result.squeeze(axis).copy(), total.squeeze(axis)
    return (result, build.sign(total)) if return_sign else result


def _log_of_sum(build: ExprBuilder, exponents: Expr, axis: Any) -> tuple[Expr, Expr]:
    """Return the logarithm, and a number with the sum's sign.

    After the shift, the greatest terms are ones. They are summed apart from the rest, so that log1p keeps a tiny rest.
    """
    shift = _finite_peak(build, exponents, axis)
    ones = build.promote(exponents == shift, exponents.dtype)
    rest = (build.exp(exponents - shift) - ones).sum(axis, keepdims=True) + (ones.sum(axis, keepdims=True) - 1)
    return build.log1p(rest) + shift, rest + 1


def _log_of_weighted_sum(
    build: ExprBuilder, exponents: Expr, weights: Expr, axis: Any, ignores_sign: bool
) -> tuple[Expr, Expr]:
    """Do as `_log_of_sum` does. A weight of 0 hides even an infinity, unless the result is not finite anyway."""

    def logarithm(total: Expr) -> Expr:
        return build.op("log", abs(total) if ignores_sign else total)

    counted = build.select(weights == 0, -math.inf, exponents)
    shift = _finite_peak(build, counted, axis)
    ones, terms = build.promote(counted == shift, exponents.dtype), build.exp(exponents - shift)
    terms = build.select((weights == 0) & ~build.isfinite(terms), 0, terms)
    top, rest = (weights * ones).sum(axis, keepdims=True), (weights * (terms - ones)).sum(axis, keepdims=True)
    result = build.select((top == 1) & (rest > -1), build.log1p(rest + (top - 1)), logarithm(top + rest)) + shift
    unshifted = (weights * build.exp(exponents)).sum(axis, keepdims=True)
    is_finite = build.isfinite(result)
    return build.select(is_finite, result, logarithm(unshifted)), build.select(is_finite, top + rest, unshifted)
