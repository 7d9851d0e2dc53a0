"""Each covered function against NumPy. A case is source text, which is also its name."""

import re
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from exprc import BoundsError, CpuEngine, ExprcError, ShapeError, dsl, jit
from exprc.array.numpy_api.dispatch import all_formulas
from tests.helpers import assert_agrees, assert_same, floats
from tests.ir.graph.test_ops import is_subnormal, operands_for
from tests.stacks import flushes_subnormals

GAPS = np.where(floats(4, 6, seed=2) > 0.4, np.nan, floats(4, 6, seed=3))
GAPS[:, 1] = np.nan
ARRAYS = {
    "a": floats(4, 6),
    "b": floats(6, 5),
    "t": floats(2, 3, 4),
    "s": floats(5, 5),
    "v": floats(6),
    "w": floats(3),
    "g": GAPS,
    "i": np.int32([[3, 0, -1, 2, 2, 1], [0, 1, 2, 3, -4, 0]]),
    "m": floats(4, 6, seed=1) > 0,
}
CASES = {
    "elements": """
        np.deg2rad(a); np.radians(v); np.rad2deg(a); np.degrees(v); np.conjugate(i); np.divmod(a, 0.3); np.modf(g)
        np.logaddexp(a, v); np.logaddexp2(a, -np.inf); np.logaddexp(-np.inf * m.astype("f"), -np.inf)
        np.heaviside(np.trunc(g), 0.5); np.bitwise_count(i); np.ldexp(a[:2], i); np.frexp(a); np.nextafter(a, 0)
        np.spacing(a); np.select([a > 1, m], [a, -a], 3); np.where(m, a, 0); np.clip(a, -1, v); np.fix(a * 3)
        np.nan_to_num(g / (a > 0), posinf=7); np.isclose(a, a + 1e-5); np.isclose(g, g, equal_nan=True); np.sinc(a * m)
        np.array_equal(a, a); np.array_equal(a, v); np.multiply.outer(i.astype("u1"), 2); np.size(t, -1)
        np.select([i > 1, i > 0], [i, -1000], i.astype("u1")); np.select([i > 1, i > 0], [v, 0.1], i.astype("u1"))
        np.ldexp(a[:2], i, dtype="f"); v[:0][i[0, :0]].sum(); v[i[:0] + 9].sum(0); np.trace(a, 6)
        np.allclose(a, g); np.polyval(w, a); np.isposinf(a / m); np.isneginf(a / m); np.round(a, 1); np.around(a)
        np.angle(a); np.isreal(a); np.iscomplex(a)
        np.real(a); np.imag(a); np.astype(a, "f2"); np.copy(a); np.iscomplexobj(a); np.isrealobj(a); a.real
        a.astype(np.result_type(a, "i1")); np.add.outer(a, w); np.multiply(i, i, dtype="f"); np.fmax.reduce(g, 1)
        np.cumprod(a, 1); a.cumprod(0); np.nancumprod(a, 0); np.cumulative_prod(a, axis=0); np.maximum.accumulate(a)
        np.cumulative_sum(a, axis=1, include_initial=True)
        np.add.reduce(a); np.add.accumulate(a); np.logical_or.reduce(m, 1); abs(a) ** 1.5; a**-0.5; a**-1.5
    """,
    "statistics": """
        np.sum(a, 1, where=m, initial=2); np.prod(a, where=m[0]); np.max(a, 0, where=m, initial=-9); np.amax(a, 1)
        np.min(a[:0], 0, initial=3); np.amin(i, initial=-9); np.any(m, 0, where=a > 0); np.all(m, where=a > 1)
        np.argmax(a, 1); np.argmin(a); np.cumsum(a, axis=0); np.count_nonzero(i, 1); np.ptp(a, 0)
        np.mean(a, 1, where=m, keepdims=True); np.var(a, 0, where=m, ddof=1); np.std(a, correction=1); np.nansum(g, 0)
        np.nanprod(g, 1); np.nanmean(g, 0); np.nanvar(g, 0, ddof=2); np.nanstd(g, axis=1, keepdims=True)
        np.nanmax(g, 0); np.nanmin(g); np.nanmax(i, 1); np.nanargmax(g[:, 2:], 1); np.nanargmin(g); np.nancumsum(g, 1)
        np.average(a, 1, abs(v)); np.average(a, weights=a * a); np.average(t, (2, 0), abs(a[:, :2])); np.average(a)
    """,
    "shapes": """
        np.reshape(a, (3, 8)); np.ravel(a.T); np.squeeze(a[:1]); np.swapaxes(t, 0, 2); np.transpose(t, (1, 0, 2))
        np.matrix_transpose(t); np.expand_dims(a, 1); np.broadcast_to(v, (2, 6)); np.concatenate([a, b.T])
        np.stack([a, g], 1); np.append(v, w); np.shape(a); np.ndim(a); np.size(a, 1); np.moveaxis(t, 0, -1)
        np.flip(t, 1); np.flipud(a); np.fliplr(a); np.rot90(a); np.rot90(t, -1, (2, 1)); np.atleast_1d(a[0, 0])
        np.atleast_2d(v, a); np.atleast_3d(v, a, a[0, 0]); np.hstack([v, w]); np.hstack([a, g]); np.vstack([a, v])
        np.dstack([a, g]); np.column_stack([b, v]); np.unstack(t, axis=1); np.array_split(v, 4); np.split(a, [1, 4], 1)
        np.hsplit(a, 2); np.vsplit(a, 2); np.broadcast_arrays(a, v); np.meshgrid(v, w); np.tile(v, (2, 3))
        np.meshgrid(v, w, w, indexing="ij", sparse=True); np.tile(t, 2); np.repeat(a, 2, 0); a.repeat(3)
        np.repeat(w, [1, 0, 3]); np.roll(a, 7); np.roll(t, (1, -5), (0, 2)); np.roll(a, 0, 0); np.pad(a, 1)
        np.pad(a, (2, 1), "edge"); np.pad(a, 2, "reflect"); np.pad(w, (7, 0), "symmetric"); np.pad(a, 4, "wrap")
        np.pad(a, 1, constant_values=((1, 2), (3, 4))); np.full_like(i, 2.7); np.zeros_like(a, shape=3)
        np.ones_like(a, bool); np.empty_like(a).shape
    """,
    "indexing": """
        np.take(a, i, 1); a.take(3); np.take(v, 3 * i, mode="wrap"); np.take(v, 3 * i, mode="clip")
        np.take_along_axis(a, i, 0); np.take_along_axis(a, i[0], None); np.tril(a, 1); np.triu(t, -1); np.triu(i[0])
        np.diagonal(t, 1, 2, 0); np.trace(a, -1); np.diag(a, 3); np.diag(w, -1); np.diag(w, 2)
        np.searchsorted(np.cumsum(abs(v)), 3 * g); np.searchsorted(np.cumsum(abs(i[1])), 3 * i, side="right")
    """,
    "algebra": """
        np.einsum("ij,jk", a, b); np.einsum("ij,jk,kl->li", a, b, s); np.einsum("ii", s); np.einsum("ii->i", s)
        np.einsum("...i,...i", t, t); np.einsum("ijk->kj", t); np.einsum("ji", a); np.einsum("i,j", v, w)
        np.einsum("bij,bkj->bik", t, t); np.einsum("...k,kj->j...", t, a); np.einsum("ij,ij->j", a, a[:1])
        np.einsum("abc,abd->cd", t, t); np.einsum("ij,j", i, i[0]); np.einsum("ij,kj", m, m)
        np.einsum(",i", 2 * v[0], v)
        np.tensordot(t, a, 1); np.tensordot(t, t, ([2, 0], [2, 0])); np.tensordot(v, w, 0); np.dot(a, v); a.dot(b)
        np.dot(a.T, t.mT); np.inner(a, v); np.vecdot(a, a, axis=0); np.matmul(a, b); np.vdot(a, a); np.outer(a, w)
        np.linalg.multi_dot([a, b, s]); np.kron(a, w); np.cross(t, t[::-1], axis=1); np.cross(t[..., 1:], w)
        np.linalg.norm(t); np.linalg.norm(a, axis=0, keepdims=True); np.linalg.norm(a, 1); np.linalg.norm(a, np.inf)
        np.linalg.norm(a, "fro"); np.linalg.norm(v, -np.inf); np.linalg.norm(v, 0); np.linalg.norm(a, 3, 1)
        np.matvec(a, v); np.vecmat(v, b)
    """,
    "signals": """
        np.diff(a, 2, 0); np.diff(m); np.diff(a, prepend=v[0], append=g); np.gradient(a, 0.5); np.gradient(t, axis=1)
        np.trapezoid(a, v); np.trapezoid(a, dx=0.5, axis=0); sliding_window_view(a, (2, 3))
        sliding_window_view(t, 3, 1); sliding_window_view(v, (2, 2), (0, 0)); sliding_window_view(v, 1)
        np.convolve(v, w); np.convolve(w[:2], v, "same"); np.convolve(v, v, "same"); np.convolve(i[0], i[1], "valid")
        np.correlate(v, w); np.correlate(w[:2], v, "same"); np.correlate(w, v, "full"); np.convolve(v, w / (w > 0))
    """,
    "float64": """
        np.float_power(abs(a), v); np.cov(a); np.cov(a, g, False, ddof=0); np.cov(v); np.corrcoef(a)
        np.interp(3 * g, np.cumsum(abs(v)), v); np.interp(i, [0, 1, 3], w, -7, 7); np.interp(a, [0], [2], right=1)
        np.linalg.norm(i); np.mean(i, where=m[:2]); np.nanstd(i); np.gradient(i); np.sinc(i); np.logaddexp(i, 1)
    """,
    "constants": """
        np.linalg.inv(np.eye(3, dtype="f") * 2) @ w; v[np.nonzero(np.arange(6) % 2)]; v[: int(np.arange(3).sum())]
        [v[k] for k in np.arange(2)]; a.reshape(np.prod(np.array(a.shape))); np.array([v[0], w[1]])
        np.array(a, ndmin=3)
        np.asarray(i, "f"); np.ascontiguousarray(a.T); np.linspace(v[0], v[1], 5); np.hanning(5).astype("f")[i]
        a + np.asfortranarray(np.eye(4, 6, dtype="f")); a + np.require([2], "f")
        np.full((2, 2), v[0]); np.arange(1, 9, 3)[i % 3]; (np.arange(6) / 7).astype("f") * v; s[np.triu_indices(5)]
        isinstance(a, np.ndarray); isinstance(a.sum(), np.ndarray); np.isscalar(a.sum()); len(np.zeros(2, complex))
    """,
    "masks": """
        a[np.eye(4, 6, dtype=bool)]; a[:, np.arange(6) > 3]; np.amax(a[m].clip(0, 1).copy()); np.nanmean(g[m])
        np.count_nonzero(i[i < 2]); np.linalg.norm(a[m]); a.sum(1, where=m); a.max(initial=9); round(a[0, 0], 1)
        a[m].sum(); a[m].max(); np.mean(a[m] ** 2 - 3 * g[m]); a[v[:4] > 0].std(0); a[:, v > 0].min(1); m[m].all()
        t[t[..., 0] > 0].mean(0); (a.sum() * a[m]).var(ddof=1); np.where(a[m] > 0, 1, a[m]).prod()
        a[v[:4] > 0, 2].sum()
        np.abs(a[v[:4] > 0] - v).sum(1).max(); t[0, :, v[:4] > 0].sum(0); t[..., v[:4] > 0].sum(-1); i[i > 0].min()
    """,
}
STATEMENTS = """
    a[:, 0].ravel()[0] = 9; a[1:].ravel()[0] = 9; np.asarray(a.T, order="C")[0] = 1; a.conj()[0] = 1
    np.clip(a, 0, 1, a); a.T.ravel("F")[1] = 9; a.ravel("F")[1] = 9; a.flatten("F")[0] = 9
    a[:] = np.reshape(g.T, (4, 6), "F"); a[:] = a.T.ravel("F").reshape(4, 6, order="F").copy("F")
    a[:] = np.ones_like(a, order="C"); a[:] = np.add(a, -a, dtype=bool, casting="unsafe")
    a[:] = np.less(a, v, dtype=bool); np.einsum("ij,ij->j", m, m, out=i[0]); np.sum(m, 0, out=v)
    np.einsum("ij->j", i.astype("u1"), out=i[0]); np.add.reduce(i.astype("u1"), out=i[0]); np.cumsum(m, 1, out=a)
    np.prod(abs(a * 99).astype("f2"), 0, out=v); np.multiply.reduce(abs(a * 99).astype("f2"), out=v)
    a.clip(0, 1, out=g); a[np.arange(4) > 1] = g[:2]; x = y = np.where(v[0] > 0, v[1], 2) | x += 1 | v[0] = y
    a[m] = 0; a[m] += 2 * g[m]; a[a > 0] = np.sqrt(a[a > 0]); a[:, v > 0] = 1; a[v[:4] > 0] = v; i[i < 0] = 2.7
    t[t[..., 0] > 0, 1] = v[0]; a[v[:4] > 0] /= g[v[:4] > 0][:, :1]; a[1:][m[1:]] = 3; v[[True, False] * 3] = 0
    np.exp(g, out=a, where=m); np.divmod(a, 1, out=(a, g)); np.add(a[:2], 0, out=i, casting="unsafe"); a.fill(2)
    np.add.at(v, i, a[:2]); np.subtract.at(a, (i, i), 1); np.copyto(a, v, where=m); np.putmask(a, m, g)
    np.subtract.at(v, i, abs(i).astype("u1")); np.subtract.at(v, i, m[:2]); np.subtract.at(i, 0, np.int8(-128))
    np.put_along_axis(a, i[:1], 9, 0); np.fill_diagonal(a, 1); np.fill_diagonal(b, s[0]); np.nan_to_num(g, False)
    np.sum(a, 0, out=v); np.clip(a, 0, 1, out=a); np.split(a, 2)[1][0] = 5; a[v[:4].argmax()][1:] = 7
    np.asarray(a)[0] = 1; np.array(a)[0] = 1; np.ascontiguousarray(a.T)[0] = 1; np.ascontiguousarray(a[1:])[0] = 1
    x = np.zeros(6, "f") | x[1::2] = w | v += x; x = np.diagonal(s) | s += 1 | b[0] = x
    x = a[i[0, 0]] | a *= 2 | v[:] = x
    x = np.zeros((), "f") | np.add(v[0], 1, out=x) | v += x; x = np.eye(6, dtype="f") | x[i[0], 0] = 3 | v[:] = x @ v
"""


def check_each(check, text):
    failures = []
    for case in filter(None, map(str.strip, re.split("[;\n]", text))):
        try:
            check(case)
        except Exception as error:
            if getattr(error, "code", "") == "needs-float64" and text is CASES["float64"]:
                raise
            failures.append(f"{case}: {error!r}")
    assert not failures, "\n".join(failures)


def by_kernels(function, engine, *arguments):
    """The result, no part of which may come from NumPy itself."""
    jitted = jit(function, engine=engine, fullgraph=True)
    assert jitted.explain(*arguments).host_steps == ()
    return jitted(*arguments)


def defined(body):
    scope = {"np": np, "sliding_window_view": sliding_window_view}
    exec(f"def function({', '.join(ARRAYS)}):\n    {body}", scope)
    return scope["function"]


def compare(actual, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            compare(*pair)
    else:
        np.testing.assert_allclose(actual, expected, 2e-5, 2e-6, strict=True)


def in_numpy(function, *arguments):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments)


@pytest.mark.parametrize("topic", [pytest.param(x, marks=[pytest.mark.float64] * (x == "float64")) for x in CASES])
def test_functions_agree_with_numpy(engine, topic):
    def check(case):
        function = defined(f"return {case}")
        if topic == "constants":  # which NumPy may make
            actual = jit(function, engine=engine, fullgraph=True)(*ARRAYS.values())
        else:
            actual = by_kernels(function, engine, *ARRAYS.values())
        compare(actual, in_numpy(function, *ARRAYS.values()))

    check_each(check, CASES[topic])


def test_writes_agree_with_numpy(engine):
    def check(case):
        function = defined(case.replace(" | ", "; "))
        ours, theirs = ([x.copy() for x in ARRAYS.values()] for _ in range(2))
        by_kernels(function, engine, *ours), in_numpy(function, *theirs)
        compare(ours, theirs)

    check_each(check, STATEMENTS)


def test_every_covered_function_has_a_case():
    tested = set(re.findall(r"(\w+)\(", "".join([*CASES.values(), STATEMENTS])))
    assert {function.__name__ for function in all_formulas()} - tested == set()


@pytest.mark.parametrize("dtype", ["float16", "float32", pytest.param("float64", marks=pytest.mark.float64)])
@pytest.mark.parametrize("name", ["frexp", "modf", "nextafter", "spacing", "ldexp", "heaviside"])
def test_functions_of_a_floats_parts_are_exact(engine, name, dtype):
    ufunc = getattr(np, name)
    with np.errstate(all="ignore"):
        operands = operands_for("add", [np.dtype(dtype)] * ufunc.nin)
        if name == "ldexp":
            operands[1] = np.linspace(-2.3, 2.3, len(operands[0])).dot(np.finfo(dtype).maxexp).astype(np.int32)
        expected = np.array(ufunc(*operands), ndmin=2)
    if name == "frexp":  # C leaves this exponent open. It is 0 in Python and on Linux, and -1 in NumPy on Windows.
        expected[1, ~np.isfinite(operands[0])] = 0
    if (name, dtype) == ("spacing", "float16"):
        assert [step.name for step in jit(ufunc).explain(*operands).host_steps] == ["np.spacing"]
        assert_same(in_numpy(jit(ufunc, engine=engine, fullgraph=True), *operands), expected[0])
        return
    counted = np.ones(len(operands[0]), bool)
    steps = in_numpy(np.spacing, operands[0])  # Those toward zero may be half as long.
    for x in (*operands, *expected, steps, steps / 2) * flushes_subnormals(engine):
        counted &= np.logical_not(is_subnormal(x))
    if name == "ldexp" and flushes_subnormals(engine):  # A device may flush a product that would round up to a normal.
        exact = in_numpy(np.ldexp, abs(operands[0]).astype(np.longdouble), operands[1])
        counted &= (exact >= np.finfo(dtype).tiny) | (abs(expected[0]) != np.finfo(dtype).tiny)
    assert_same(np.array(by_kernels(ufunc, engine, *operands), ndmin=2)[:, counted], expected[:, counted])


def test_size_takes_several_axes_as_in_newer_numpy():
    assert np.size(dsl.leaf(ARRAYS["t"]), (0, 2)) == 8


@pytest.mark.parametrize("exponent", [1.5, -0.5, -1.5])
def test_half_powers_treat_special_values_as_pow_does(engine, exponent):
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -1, 4, 2.0**80, 2.0**-80])
    assert_same(by_kernels(lambda x: x**exponent, engine, x), in_numpy(np.power, x, np.full(9, exponent, "f")))


WITHOUT_FORMULA = {
    "replay": """
        np.sort(a); np.asfortranarray(a); np.require(a=a, requirements="F"); np.asarray_chkfinite(a)
        np.linalg.norm(a, 2); a.astype(np.clongdouble); a.ravel("K"); np.random.default_rng(0).normal(a)
        1 if a.sum() > 0 else 2; np.array_equal([a, a], [a, a]); np.where(m); np.unique(i); np.hypot.accumulate(a)
    """,
    "rerun": """
        a[m]; len(a[m]); a[m] + a[m]; float(a.sum())
        np.array_equal([a[m]], [a[m]]); np.asmatrix(a); a.sort(); f"{a.sum():.2f}"; np.array_equiv([v.sum()], 1)
    """,
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("level", WITHOUT_FORMULA)
def test_what_has_no_formula_gives_numpys_result(engine, level):
    def check(case):
        assert_agrees(defined(f"return {case}"), *ARRAYS.values(), level=level, engine=engine)

    check_each(check, WITHOUT_FORMULA[level])


@pytest.mark.parametrize(
    ("case", "error", "code"),
    [
        ("a[m] + a[~m]", ShapeError, "shape-conflict"),
        ("a[a > 0] + a[a > 1]", ShapeError, "shape-conflict"),
        ("a[m] + v", ShapeError, "shape-conflict"),
        ("a[m.T].sum()", BoundsError, "bad-index"),
        ("np.einsum('ij,jk', a, a)", ShapeError, "shape-conflict"),
        ("np.einsum('ij->k', a)", ValueError, "bad-subscripts"),
        ("np.sum(a, 0, out=a)", ShapeError, "shape-conflict"),
        ("np.min(i.astype('u1'), initial=256)", OverflowError, "scalar-overflow"),
        ("np.diagonal(s).fill(0)", ValueError, "read-only-output"),
        ("sliding_window_view(v, 7)", ShapeError, "bad-length"),
    ],
)
def test_a_mistake_has_its_code_and_numpys_type_and_text(case, error, code):
    function = defined(f"return {case}")
    with pytest.raises(Exception) as expected:
        function(*ARRAYS.values())
    with pytest.raises(error) as actual:
        jit(function)(*ARRAYS.values())
    assert isinstance(actual.value, expected.type) and str(actual.value) == str(expected.value)
    assert isinstance(actual.value, ExprcError) and actual.value.code == code


@pytest.mark.parametrize("case", ["a[a > 99].max()", "np.nanargmax(g, 0)"])
def test_an_extreme_of_no_elements_raises(engine, case):
    with pytest.raises(BoundsError):
        jit(defined(f"return {case}"), engine=engine)(*ARRAYS.values())


def test_windows_are_read_in_place():
    report = jit(lambda x: sliding_window_view(x, 9).sum(1), engine=CpuEngine()).explain(floats(999))
    assert len(report.kernels) == 1 and "gather" not in report.kernels[0].source
    costly = jit(lambda x: sliding_window_view(np.exp(x), 9).sum(1)).explain(floats(999))
    assert costly.kernels[0].reason == "overlapping windows read it many times"
