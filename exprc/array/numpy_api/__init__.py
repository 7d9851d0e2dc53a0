"""This package makes NumPy's functions work on expressions.

A *formula* says what one of NumPy's functions computes, in terms of simpler operations on expressions. The formulas
are sorted by topic into `elementwise`, `reductions`, `shapes`, `indexing`, `linear_algebra` and `signals`. `dispatch`
finds the formula when NumPy hands a call to an `Expr`. `creation` has the functions that NumPy never hands over, and
`selection` has `x[mask]`.

A ufunc may have a formula or a row in `ir/graph/elementwise/`, but not both. It needs a row only if it has a derivative
or an accuracy that its formula would not have, or if a code generator spells it.

To add a function, write its formula in the file of its topic:

    @formulas.implements(np.ptp)
    def _ptp(build: ExprBuilder, a: Expr, axis: Any = None, *, keepdims: bool = False) -> Expr:
        return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)

`build` offers the free functions, such as `build.select` and `build.concat` (see `array/builder.py`). The other
parameters have NumPy's names and order. `out=` is handled for the formula, and a call with a parameter that it leaves
out is refused. An argument arrives as the user wrote it, so convert one that may be an array, a list or a number with
`build.strong`.

Then add a case to `tests/array/numpy_api/test_functions.py`, and run `tools/write_coverage.py` to list the function in
the manual.
"""
