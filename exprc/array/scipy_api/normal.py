"""Holds the formulas of the methods of `scipy.stats.norm`, by their names. Each gives float64, as SciPy's does."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder
from exprc.array.numpy_api.table import Formula, FormulaTable

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _method(name: str, of_score: Formula) -> None:
    """Enter a method, given as a function of the standard score and the scale. Unless that is positive, it is NaN."""

    @formulas.implements(name)
    def formula(build: ExprBuilder, x: Any, loc: Any = 0, scale: Any = 1) -> Expr:
        # The defaults are left out of the arithmetic, where they would only change the dtype.
        is_centred, is_unscaled = type(loc) is int and loc == 0, type(scale) is int and scale == 1
        width = build.strong(scale)
        score = build.promote(x, np.float64) if is_centred else build.strong(x) - build.strong(loc)
        result: Expr = of_score(build, build.promote(score if is_unscaled else score / width, np.float64), width)
        return result if is_unscaled else build.select(width > 0, result, math.nan)


_method("cdf", lambda build, score, scale: build.op("ndtr", score))
_method("sf", lambda build, score, scale: build.op("ndtr", -score))
_method("logcdf", lambda build, score, scale: build.select(score == math.inf, 0, build.op("log_ndtr", score)))
_method("logsf", lambda build, score, scale: build.select(score == -math.inf, 0, build.op("log_ndtr", -score)))
_method("pdf", lambda build, score, scale: build.exp(score * score * -0.5) * (1 / _ROOT_TWO_PI) / scale)
_method("logpdf", lambda build, score, scale: score * score * -0.5 - math.log(_ROOT_TWO_PI) - build.op("log", scale))
