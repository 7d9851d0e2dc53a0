"""Functions of complex arrays give NumPy's results and effects under `jit`, and run in kernels where they can."""

import cmath

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, dsl, jit
from exprc.array.numpy_api.complex_numbers import TAKE_COMPLEX
from exprc.array.numpy_api.shapes import formulas as shape_formulas
from tests.helpers import assert_agrees, assert_alike, assert_close, assert_equal, floats, python_runs, refused, value
from tests.precompile.registry_folders import scanned_once
from tests.stacks import has_float64, marked, sweep, sweep_on_older_cpus


def complexes(*shape, seed=0, dtype=np.complex64):
    return (floats(*shape, seed=seed) + 1j * floats(*shape, seed=seed + 100)).astype(dtype)


# Each line has expressions that become one function. z and w are complex matrices, v is a vector, and x is real.
FORMULAS = {
    "parts": "z.real; z.imag; np.real(z); np.imag(z.T); z.conj(); np.conj(x); abs(z); np.angle(z); np.angle(x, True)",
    "tests": "np.iscomplex(z * (x > 0)); np.isreal(z); np.isreal(x); np.iscomplexobj(z); np.isrealobj(z); z > w",
    "numbers": "x * 1j; (2 - 1j) / z; z * np.complex64(3j); x + np.complex64(1); z**2; z**-3; z**0.5; z * 2**70",
    "choices": "np.where(x > 0, z, 1j); np.where(z, x, w); np.select([x > 1, x < 0], [z, w]); np.tril(z); np.triu(w)",
    "closeness": "np.isclose(z, z + 1e-7j); np.allclose(z, w); np.array_equal(z, w); np.round(z, 1); z.round()",
    "special": "np.nan_to_num(z / (x > 0), posinf=3, neginf=-3); np.sinc(z / 4); np.polyval(v, z / 2)",
    "sums": "z.sum(); z.sum(0); np.sum(z, 1, where=x > 0); z.mean(1); z - z.mean(); x.sum(dtype='c8'); np.trace(z)",
    "spreads": "z.var(); np.std(z, 0, ddof=1); np.var(z, where=x > 0); np.average(z, 1, v); np.average(x, 1, v)",
    "products": "z.prod(0); np.prod(v); z.prod(1, keepdims=True); z[:0].prod(0); np.prod(z / 2, where=x > 0)",
    "running": "z.cumsum(1); np.cumsum(z); z.any(); np.all(z, 0); np.count_nonzero(z * (x > 0))",
    "nans": "np.nansum(z / (x > 0) * (x > 0)); np.nanmean(z / (x > -1) * (x > -1), 0); np.nanprod(v)",
    "more_nans": "np.nancumsum(v); np.nanstd(z); np.nanvar(z / (x > 0) * (x > 0))",
    "running_products": "z.cumprod(1); np.nancumprod(v); np.cumulative_prod(z, axis=0); np.cumulative_sum(z, axis=1)",
    "matrices": "z @ w.T; x.T @ z; z @ v; z[:, 0] @ w; v @ v; np.dot(z.T, w); np.matmul(z[None], w.T); x @ v",
    "conjugating": "np.vdot(z, w); np.vecdot(z, v); np.vecmat(v, z.T); np.matvec(z, v); np.correlate(v, v[:3], 'full')",
    "contractions": "np.einsum('ij,kj->ik', z, w); np.einsum('ij,ij', z, x); np.tensordot(z, w); np.inner(z, v)",
    "outer": "np.outer(v, v); np.kron(v, z); np.cross(z[:, :3], w[:, :3]); np.linalg.multi_dot([z, w.T, z])",
    "norms": "np.linalg.norm(z); np.linalg.norm(z, 1, 0); np.linalg.norm(v, 0); np.linalg.norm(v, 3)",
    "signals": "np.diff(z); np.gradient(v); np.trapezoid(z); np.convolve(v, v[:3]); np.correlate(v[:3], v, 'same')",
    "views": "z.T * 2; z[::-1, ::2] + 0; z.reshape(7, 5) * 1; np.roll(z, 2, 1); np.pad(v, 2); np.concatenate([z, x])",
    "gathers": "z[[3, 0, 3]]; z[:, (x[0] > 0) * 2]; np.take(v, [1, -1]); np.diag(v); z.diagonal() * 1; np.repeat(v, 2)",
    "masks": "z[x > 0].sum(); z[x > 0].real.max(); z[x > 0].conj().mean(); np.linalg.norm(z[x > 0]); z[x > 0].var()",
    "makers": "np.zeros(7, 'c8') + v; np.full(3, 2j, 'c8'); np.ones_like(z); np.array([v[0], 2 * v[1]]); z.copy()",
    "wide": "np.cov(z); np.float_power(z, 2); z.astype(complex) * 1j; np.linspace(x[0, 0], x[0, 1], 4, dtype=complex)",
}
WRITES = {
    "arithmetic": "z *= w; w[1:] -= z[:-1]; np.exp(v, out=v); np.multiply(z, 1j, out=z, where=x > 0)",
    "parts": "z.real = x; w.imag[1:, ::2] = 3; z.imag *= 2; np.real(v)[:3] += 1; w.T.real[0] = z.imag[:, 1]",
    "a_part_sees_writes": "part = z.imag; z += w; x[...] = part; part[[0, 0, 2]] = 5; w[...] = z; z.real = z.imag",
    "masks": "alive = abs(z) < 1; z[alive] = z[alive] ** 2 + 0.3j; w[x > 0] = 1j; w.real[x < -1] = 0; z[x > 1] *= 2",
    "scatters": "v[[1, 5, 1]] = z[0, :3]; np.add.at(z, [0, 0, 4], w[:3]); np.fill_diagonal(w, 1j); z[2, 3] = x[0, 0]",
    "overlaps": "z[:] = z[::-1].conj(); v[1:] = v[:-1]; np.copyto(w, x, where=x > 0); np.putmask(z, x < 0, 1j)",
}
WITHOUT_KERNELS = (
    "z.max(); np.argmin(z); np.sort(v); np.maximum(z, w); np.clip(z, 0, 1); np.corrcoef(z); np.ptp(z); np.nanmax(z); "
    "np.interp(x, np.arange(7.0), v); np.searchsorted(v, z); np.linalg.inv(z[:, :5]); z.view(np.float32) * 2"
)


def function_of(body, parameters="z, w, v, x"):
    scope = {"np": np}
    exec(f"def function({parameters}):\n    {body}", scope)
    return scope["function"]


def arguments(dtype=np.complex64):
    return complexes(5, 7, dtype=dtype), complexes(5, 7, seed=1, dtype=dtype), complexes(7, dtype=dtype), floats(5, 7)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.complex128, marks=sweep)])
@pytest.mark.parametrize("topic", marked(sweep, FORMULAS, but=["numbers", "sums", "conjugating"]))
def test_a_formula_gives_numpys_result(engine, topic, dtype):
    if (topic == "wide" or dtype is np.complex128) and not has_float64(engine):
        pytest.skip("this stack has no float64")
    function = function_of(f"return {FORMULAS[topic].replace(';', ',')}")
    assert_agrees(function, *arguments(dtype), level="replay", engine=engine, host_steps=[])


@pytest.mark.parametrize("topic", marked(sweep, WRITES, but=["parts", "masks"]))
def test_a_write_has_numpys_effect(engine, topic):
    assert_agrees(function_of(WRITES[topic]), *arguments(), level="replay", engine=engine, host_steps=[])


def test_every_formula_that_takes_complex_numbers_and_does_more_than_move_them_is_tried():
    tried = " ".join([*FORMULAS.values(), *WRITES.values()])
    moving = {"result_type", "around", "sliding_window_view", "take_along_axis", "put_along_axis"}
    names = {function.__name__ for function in TAKE_COMPLEX - shape_formulas.keys()} - moving
    assert [name for name in names if f".{name}(" not in tried] == []


@pytest.mark.parametrize("expression", WITHOUT_KERNELS.split("; "))
def test_numpy_does_what_has_no_kernel(expression):
    function = function_of(f"z = z * 2; return {expression}")
    assert_close(jit(function)(*arguments()), function(*arguments()))


@pytest.mark.parametrize("body", ["return (z * 2).astype(np.float32)", "x[...] = z * 2; return x"])
def test_dropping_the_imaginary_part_warns_as_in_numpy(body):
    jitted = jit(function_of(body))
    for _ in range(3):
        with pytest.warns(np.exceptions.ComplexWarning):
            assert_close(jitted(*arguments()), arguments()[0].real * 2)


@pytest.mark.parametrize(
    "body",
    [
        "x += z",
        "x.imag = 1",
        "x.imag[0] = 1",
        "v[0].real = 1",
        "return z // 2",
        "return round(z.sum(), 2)",
        "return float(z.sum().item())",
        "z.real = x[:2]",
    ],
)
def test_a_mistake_raises_as_in_numpy(body):
    with pytest.raises((TypeError, ValueError, AttributeError)) as expected:
        function_of(body)(*arguments())
    with pytest.raises(expected.type):
        jit(function_of(body))(*arguments())


def test_a_part_that_is_dropped_keeps_its_checks_and_its_kernels_form(engine):
    def function(z, x, rows):
        return (x[rows] + z[0]).imag, (z @ z.T).real, (z @ x.T).imag, z.cumsum(1).imag, (x.sum(1) + z[:, 0]).imag

    assert_agrees(function, complexes(5, 7), floats(5, 7), np.array([1, 4]), level="replay", engine=engine)
    with pytest.raises(IndexError):
        jit(lambda x, rows: (x[rows + 0] + 1j).imag, engine=engine)(floats(5), np.array([5]))


def test_the_parts_that_are_returned_are_views():
    z = complexes(6)
    real, imag = jit(lambda z: (z.real, np.imag(z[1:])))(z)
    real[0], imag[0] = 7, 8
    assert (z[0].real, z[1].imag) == (7, 8)


def test_pythons_complex_number_takes_a_float64_scalar_for_a_float():
    def function(x, z):
        total = 1j
        total += x[0]
        return 1j * x.sum() * z, x.sum() * 1j * z, total, (2j - x[1]).imag, 1j * x.astype(np.float32)[0], x[2] == 1j

    assert_agrees(function, np.arange(1.0, 5.0), complexes(3), level="replay")
    reciprocal = jit(lambda x: 1j / x.min())
    assert reciprocal(np.full(3, 2.0)) == 0.5j
    with pytest.raises(ZeroDivisionError):
        reciprocal(np.zeros(3))


@pytest.mark.parametrize("kind", [complex, np.complex64, np.complex128])
def test_a_complex_number_is_a_run_time_parameter(engine, kind):
    if kind is np.complex128 and not has_float64(engine):
        pytest.skip("this stack has no float64")

    def function(z, c, rate):
        return z * c + c.real * cmath.exp(1j * rate) - complex(rate, c.imag), c.conjugate() * 2

    jitted, z = jit(function, engine=engine), complexes(9)
    jitted(z, kind(1j), 0.5)
    compiled = engine.stats().compiles
    for c, rate in ((kind(2 - 3j), 0.25), (kind(-0.5), 2.0)):
        with python_runs() as runs:
            result = jitted(z, c, rate)
        assert_alike(result, function(z, c, rate))
        assert runs == []
    assert engine.stats().compiles == compiled


def test_a_branch_on_a_complex_number_is_guarded():
    jitted, z = jit(lambda z, c: z + c if c.imag > 0 and c != 2j else z * c), complexes(4)
    for c, expected in ((1j, z + 1j), (-1j, z * -1j), (2j, z * 2j), (3j, z + 3j)):
        assert_close(jitted(z, c), expected)


def test_the_result_of_a_host_step_feeds_a_kernel(engine):
    def filtered(x, response):
        spectrum = np.fft.fft(x * 2)
        return abs(np.fft.ifft(spectrum * response.conj())) ** 2

    assert_agrees(filtered, floats(4, 16), complexes(16), level="replay", engine=engine, host_steps=["fft", "ifft"])


def test_numpy_multiplies_narrow_complex_matrices_unless_a_kernel_is_needed(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT")
    a, b = complexes(5000, 4), complexes(4, 4)

    def power(a, b):
        return abs(a * 2 @ b) ** 2

    assert_agrees(power, a, b, level="replay", host_steps=["matmul"])
    assert not jit(power).explain(a.real.copy(), b.real.copy()).host_steps
    assert not jit(power, fullgraph=True).explain(a, b).host_steps
    assert_close(exprc.grad(lambda a: (a @ b).real.sum())(a), np.broadcast_to(b.sum(1).conj(), a.shape))


def test_tensors_hold_complex_numbers(engine):
    z, w = complexes(3, 50), complexes(50, seed=1)
    tensor, zeros = engine.from_matrix(z), engine.create_tensor(3, 50, dtype=np.complex64)
    assert_equal(zeros, np.zeros_like(z))
    dsl.compute_into(engine, dsl.leaf(tensor) * w + dsl.rparam(2j) * dsl.rparam(0.5), zeros)
    assert_close(zeros, z * w + 1j)
    total = jit(lambda z: (z * z.conj()).sum())(tensor)
    assert type(total) is exprc.Tensor and complex(total) == pytest.approx(np.vdot(z, z), 1e-5)
    with refused(TypeError, "not-a-number"):
        float(total)
    with refused(TypeError, "dtype-conflict"):
        dsl.compute_into(engine, dsl.leaf(tensor), np.zeros((3, 50), np.float32))


@sweep_on_older_cpus
@pytest.mark.parametrize("is_general", [False, True])
def test_every_layout_and_length_is_read_and_written_exactly(target_engine, only_general, is_general):
    """Whole numbers multiply exactly. What lies around the destination must stay as it was."""
    engine = only_general(target_engine) if is_general else target_engine
    random = np.random.default_rng(0)
    source = (random.integers(-9, 9, (3, 1300)) + 1j * random.integers(-9, 9, (3, 1300))).astype(np.complex64)
    for key in (*(np.s_[:, 1 : 1 + n] for n in (1, 7, 16, 33, 1200)), np.s_[:, ::2], np.s_[::-1, ::-1]):
        z, actual, expected = source[key], np.full_like(source, 5 - 5j), np.full_like(source, 5 - 5j)
        dsl.compute_into(engine, dsl.leaf(z) * z[0] + 1j, actual[key])
        expected[key] = z * z[0] + 1j
        assert_equal(actual, expected)
        assert_equal(value(engine, dsl.leaf(z).sum(1)), z.sum(1))


@sweep
def test_a_large_result_that_bypasses_the_cache_is_whole():
    z = complexes(600_001, dtype=np.complex128)
    for start in (0, 1):  # The second is aligned only to one part.
        memory = np.zeros(2 * len(z) + 1)
        out = memory[start : start + 2 * len(z)].view(np.complex128)
        assert_equal(dsl.compute_into(CpuEngine(), dsl.leaf(z).conj(), out), z.conj())


def test_both_parts_come_from_one_kernel_without_gathers():
    def impedance(w, resistance):
        z = resistance + 1j * w + 1 / (1j * w)
        return z, abs(z), np.angle(z)

    assert len(jit(impedance).explain(floats(1000), 50.0).kernels) == 1
    (kernel,) = dsl.explain(CpuEngine(), dsl.leaf(complexes(1000)) * complexes(1000, seed=1)).kernels
    assert "shufflevector" in kernel.source and "extractelement" not in kernel.source


@sweep
def test_a_registry_serves_complex_formulas_at_any_size(new_process, new_engine):
    body = "return np.exp(1j * z.real) * z / (z + 9), (z.conj().T @ z).sum(0), z @ z[0]"
    registry = scanned_once(f"""
        @exprc.anchor(exprc.Spec((4, 8), "complex64"))
        def formula(z):
            {body}
    """)
    new_process()
    exprc.load_registry(registry)
    strict, function = new_engine(strict=True), function_of(body, "z")
    for z in (complexes(4, 8), complexes(1, 70), complexes(40, 3)):
        assert_alike(jit(function, engine=strict)(z), function(z))
    assert strict.stats().compiles == 0 < strict.stats().registry_hits


@sweep
def test_dask_arrays_may_be_complex():
    function = function_of("return (z * x).conj().sum(0), z @ w.conj().T, z.cumsum(0), z.prod(0), z.var()")
    chunked = [pytest.importorskip("dask.array").from_array(array, 3) for array in arguments()]
    for actual, expected in zip(jit(function)(*chunked), function(*arguments()), strict=True):
        assert_close(actual.compute(), expected)


def test_a_layer_refuses_to_hold_complex_numbers():
    with refused(TypeError, "unsupported-dtype", "complex"):
        exprc.nn.Parameter(complexes(3))
    with refused(TypeError, "unsupported-dtype"):
        exprc.nn.Linear(3, 2)(complexes(4, 3))
