"""Each op on complex numbers has NumPy's special values, and is as accurate as docs/numerics.md says."""

import cmath
import itertools

import mpmath
import numpy as np
import pytest

from exprc import CpuEngine, DTypeError, dsl, jit
from exprc.ir.graph.elementwise.complex_table import COMPLEX_RULES
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.tracing.nests.scalars.ufuncs import COMPLEX_FUNCTIONS
from tests.helpers import assert_same, refused, value
from tests.stacks import flushes_subnormals, has_float64, marked, sweep, sweep_on_gpus, sweep_on_older_cpus

DTYPES = [np.dtype("complex64"), pytest.param(np.dtype("complex128"), marks=sweep)]
UFUNCS = [name for name in COMPLEX_RULES if isinstance(getattr(np, name, None), np.ufunc)]
MOST_EPSILONS = 4
# C leaves the sign of a zero or an infinity open where these give a NaN beside it, and NumPy's depends on the system.
OPEN_SIGN_BESIDE_NAN = ("exp", "exp2", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "power")
PRECISE = {
    **{name: getattr(mpmath, name) for name in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh")},
    **{f"arc{name}": getattr(mpmath, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "tanh": mpmath.tanh,
    "log2": lambda z: mpmath.log(z, 2),
    "absolute": abs,
    "sign": lambda z: z / abs(z),
    "square": lambda z: z * z,
    "reciprocal": lambda z: 1 / z,
}


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def from_parts(real, imag, dtype):
    result = np.empty(np.broadcast(real, imag).shape, dtype)
    result.real, result.imag = real, imag
    return result.ravel()


def special_values(dtype, sizes):
    parts = np.array([*sizes, *(-float(size) for size in sizes), np.nan], np.finfo(dtype).dtype)
    return from_parts(parts[:, None], parts, dtype)


def special_operands(engine, name, dtype):
    if OPS[name].arity == 2:
        values = special_values(dtype, [0, 0.5, 1, 2, 3, 5, np.inf])
        return np.repeat(values, len(values)), np.tile(values, len(values))
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, 1e-9, 1e9, 50, np.inf]
    if not flushes_subnormals(engine):
        sizes += [1e-20, 1e20, 89, 710, info.smallest_subnormal, info.tiny * 4, info.max / 3, info.max]
    return (special_values(dtype, sizes),)


def skip_without_float64(engine, dtype):
    if dtype == np.complex128 and not has_float64(engine):
        pytest.skip("this stack has no float64")


def assert_like_numpy(name, actual, expected, operands, flushes):
    """The same NaNs, infinities and signs, and nearly the same numbers. `test_accuracy` says how nearly."""
    assert actual.dtype == expected.dtype
    if expected.dtype == bool:
        return assert_same(actual, expected)
    info = np.finfo(expected.dtype)
    size = np.maximum(*(np.nan_to_num(abs(part), posinf=0) for part in (expected.real, expected.imag)))
    may_differ_in_sign = np.isnan(expected) & (name in OPEN_SIGN_BESIDE_NAN)
    if name == "power":  # A zero at an angle of NaN takes that NaN's sign, which x86 sets and a card does not.
        may_differ_in_sign |= (expected == 0) & np.isnan((operands[1] * np.log(operands[0])).imag) & (operands[0] != 0)
    for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
        is_near = abs(ours - theirs) <= 100 * info.eps * size + 4 * (info.tiny if flushes else info.smallest_subnormal)
        has_same_sign = (np.signbit(ours) == np.signbit(theirs)) | (is_near & (theirs != 0)) | may_differ_in_sign
        right = ((is_near | (abs(ours) == abs(theirs))) & has_same_sign) | (np.isnan(ours) & np.isnan(theirs))
        shown = [x[~right][:4] for x in (*operands, actual, expected)]
        assert right.all(), f"{name}: the operands, our result and NumPy's are {shown}"


@sweep_on_older_cpus
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", marked(sweep_on_gpus, UFUNCS, but=["multiply", "divide", "exp", "sqrt", "less"]))
def test_special_values_are_numpys(target_engine, name, dtype):
    skip_without_float64(target_engine, dtype)
    function, operands = getattr(np, name), special_operands(target_engine, name, dtype)
    if name == "square":  # Where a product overflows, the result depends on whether the CPU has an FMA.
        operands = [x[abs(np.nan_to_num(x, posinf=0, neginf=0)) < 1e18] for x in operands]
    actual = value(target_engine, function(*map(dsl.leaf, operands)))
    assert_like_numpy(name, actual, function(*operands), operands, flushes_subnormals(target_engine))


def samples(dtype, count):
    """Numbers of ordinary size, with parts of very different sizes, and near the unit circle and the branch points."""
    random = np.random.default_rng(0)
    ordinary = from_parts(*2 * random.normal(size=(2, count)), dtype)
    lopsided = from_parts(*random.normal(size=(2, count)) * 10 ** random.uniform(-12, 1.3, (2, count)), dtype)
    on_circle = np.exp(1j * random.normal(size=count)) * (1 + 1e-5 * random.normal(size=count))
    near_branch_points = random.choice([1, -1, 1j, -1j], count) + 1e-4 * ordinary
    return np.concatenate([ordinary, lopsided, on_circle, near_branch_points]).astype(dtype)


@sweep_on_gpus
@pytest.mark.parametrize("count", [pytest.param(12, marks=sweep), pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "dtype", marked(sweep, [np.dtype("complex64"), np.dtype("complex128")], [np.dtype("F")]), ids=str
)
@pytest.mark.parametrize("name", PRECISE)
def test_accuracy(engine, name, dtype, count):
    """The error is measured against the size of the whole result, since one part may cancel."""
    skip_without_float64(engine, dtype)
    z = samples(dtype, count)
    results = value(engine, getattr(np, name)(dsl.leaf(z)))
    with mpmath.workprec(200):
        exact = [PRECISE[name](mpmath.mpc(x)) for x in z.tolist()]
        worst = max(abs(ours - true) / abs(true) for ours, true in zip(results.tolist(), exact, strict=True))
    assert worst <= MOST_EPSILONS * float(np.finfo(dtype).eps)


@pytest.mark.parametrize("exponent", [1, 2, 3, 7, -1, -2, 0, 0.5, 2.0, 100], ids=repr)
def test_a_literal_exponent_takes_numpys_shortcuts(exponent):
    engine, z = CpuEngine(), special_values(np.dtype("complex128"), [0, 0.5, 1, 2, np.inf])
    for function in (pow, np.power):
        actual, expected = value(engine, function(dsl.leaf(z), exponent)), function(z, exponent)
        if exponent == 100:  # The angle is multiplied by 100, and so is its error.
            np.testing.assert_allclose(actual[np.isfinite(z)], expected[np.isfinite(z)], rtol=1e-13)
        else:
            assert_like_numpy("power", actual, expected, [z, np.full_like(z, exponent)], flushes=False)


def test_a_squared_magnitude_has_numpys_special_values():
    z = special_values(np.dtype("complex64"), [0, 3, 4, 1e-30, 1e30, np.inf])
    assert_like_numpy("absolute", value(CpuEngine(), abs(dsl.leaf(z)) ** 2), abs(z) ** 2, [z], flushes=False)


@pytest.mark.parametrize("function", [np.add, np.divide, np.power, np.equal, lambda a, b: np.where(True, a, b)])
def test_dtypes_promote_as_in_numpy(function):
    arrays = [np.ones(3, name) for name in ("?", "i1", "u2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")]
    numbers = [True, 1, 1.0, 1j, np.float32(1), np.float64(1), np.complex64(1), np.complex128(1)]
    for array, other in itertools.product(arrays, [*arrays, *numbers]):
        assert function(dsl.leaf(array), other).dtype == function(array, other).dtype
        assert function(other, dsl.leaf(array)).dtype == function(other, array).dtype


def test_casts_agree_with_numpy(engine):
    z = special_values(np.dtype("complex64"), [0, 1, 2.5, np.inf])
    sources = [z.real, z.real > 0, np.arange(len(z), dtype=np.int16), z.imag.astype(np.float16)]
    cases = [(z, bool), *((x, np.complex64) for x in sources)]
    if has_float64(engine):
        cases += [(z, np.complex128), (z * np.float64(1.1), np.complex64), (z.real, np.complex128)]
    results = dsl.compute(engine, [dsl.leaf(x).astype(dtype) for x, dtype in cases])
    for (x, dtype), result in zip(cases, results, strict=True):
        assert_same(np.asarray(result).real, x.astype(dtype).real)
        assert_same(np.asarray(result).imag, x.astype(dtype).imag)


@pytest.mark.parametrize(
    ("function", "code", "match"),
    [
        (lambda z: z.astype(np.float32), "unsupported-dtype", "imaginary part"),
        (lambda z: z.max(), "unsupported-dtype", "maximum"),
        (lambda z: z.argmin(), "unsupported-dtype", "minimum"),
        (lambda z: np.maximum(z, 0), "unsupported-dtype", "maximum"),
        (dsl.erf, "unsupported-dtype", "erf"),
        (lambda z: np.searchsorted(z, 1), "unsupported-function", "complex"),
        (np.floor, "dtype-conflict", "floor"),
    ],
)
def test_what_has_no_kernel_is_refused(function, code, match):
    with refused(DTypeError, code, match):
        function(dsl.leaf(np.ones(3, np.complex64)))


def _apply_to_each(function, z, out):
    for place in range(len(z)):
        out[place] = function(z[place])


@pytest.mark.parametrize("name", marked(sweep, COMPLEX_FUNCTIONS, but=["exp"]))
def test_a_loop_over_elements_has_the_same_functions(name):
    special = np.tile(special_values(np.dtype("complex128"), [0, 0.5, 1, 3, 50, np.inf]), 20)
    for function, z in ((getattr(np, name), special), (getattr(cmath, name), samples(np.dtype("complex128"), 1000))):
        jitted, actual = jit(_apply_to_each), np.empty_like(z)
        jitted(function, z, actual)
        assert_like_numpy(name, actual, np.array([*map(function, z)]), [z], flushes=False)
        explanation = jitted.explain(function, z, actual)
        assert [kernel.form for kernel in explanation.kernels] == ["serial"] and not explanation.host_steps


def test_cmath_raises_in_a_loop_after_the_earlier_writes():
    z, out = np.full(3000, 2j), np.zeros(3000, complex)
    z[2000] = 0
    with pytest.raises(ValueError, match="math domain error"):
        jit(_apply_to_each)(cmath.log, z, out)
    assert np.count_nonzero(out) == 2000
