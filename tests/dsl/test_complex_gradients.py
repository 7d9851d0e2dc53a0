"""The gradient of a real loss for a complex `z = x + iy` is `dL/dx + i dL/dy`, as in PyTorch."""

import numpy as np
import pytest

from exprc import CpuEngine, custom_grad, dsl, grad, gradcheck, jit, stop_gradient
from exprc.array.expr import Expr
from exprc.ir.builders.elementwise import apply
from exprc.ir.graph.elementwise.complex_table import COMPLEX_RULES
from exprc.ir.graph.elementwise.op_table import OPS
from tests.helpers import assert_close, floats, refused
from tests.stacks import marked, sweep

Z, W, X = floats(3, 4) + 1j * floats(3, 4, seed=1), floats(4, seed=2) + 1j * floats(4, seed=3), floats(3, 4, seed=4)


def gives_numbers(name):
    return name != "where" and apply(name, *[Expr(apply("positive", 1j))._node] * OPS[name].arity).dtype.is_inexact


OPS_WITH_SLOPES = list(filter(gives_numbers, COMPLEX_RULES))


@pytest.mark.parametrize("name", marked(sweep, OPS_WITH_SLOPES, but=["imag", "absolute", "sign", "divide", "sqrt"]))
def test_every_op(name):
    """A real axis or a zero part is where a formula chooses between cases, so one operand lies on it."""
    operands = [np.append(Z[0], [0.5, 0.5j] if name != "arccosh" else 1.5).astype(complex), np.array(0.7 - 0.2j)]
    if name == "rint":
        operands[0] += 0.1 + 0.1j
    assert gradcheck(
        CpuEngine(), lambda *x: Expr(apply(name, *(each._node for each in x))), *operands[: OPS[name].arity]
    )


FUNCTIONS = {
    "mixed": lambda z, w, x: (np.exp(1j * x) * z / w, np.angle(z), x.astype(z.dtype) ** 3),
    "sums": lambda z, w, x: (z.mean(0) * w, z.var(1), np.linalg.norm(z), z.prod(1), (z * w).cumsum(1)),
    "products": lambda z, w, x: (z @ z.conj().T, z @ w, x.T @ z, np.vdot(w, z[0])),
    "moves": lambda z, w, x: (z[[2, 0, 2]] * w, np.concatenate([z, x]), np.where(x > 0, z.T.T, w), z.real * z.imag),
}


@pytest.mark.parametrize("name", marked(sweep, FUNCTIONS, but=["mixed"]))
def test_formulas(engine, name):
    assert gradcheck(engine, FUNCTIONS[name], Z, W, X)


def test_the_gradient_points_uphill(engine):
    gradient = grad(lambda z: (abs(z - W) ** 2).sum() + 3 * z.imag.sum())(engine.from_matrix(Z))
    assert gradient.dtype == np.complex64
    assert_close(gradient, 2 * (Z - W) + 3j)


def test_a_complex_number_and_writes_have_gradients():
    def loss(c, x):
        z = x * c
        z.imag *= 2
        z[x > 0] = z[x > 0].conj()
        return z.real.sum() + z.imag.sum()

    signs = np.where(X > 0, -2, 2)
    by_c, by_x = grad(loss, (0, 1))(2 + 3j, X)
    assert_close(by_c, X.sum() + 1j * (signs * X).sum())
    assert_close(by_x, 2 + 3 * signs)


def test_the_magnitude_is_flat_at_zero_and_dropped_elements_give_no_nan():
    z = np.array([0, 3 + 4j])
    assert_close(grad(lambda z: abs(z).sum())(z), [0, 0.6 + 0.8j])
    assert_close(grad(lambda z: np.where(z != 0, np.log(z), 0).real.sum())(z), [0, z[1] / 25])
    assert_close(grad(lambda z: (z * stop_gradient(z).conj()).real.sum())(z), z)
    assert_close(grad(lambda z: (z**1).real.sum())(z), [1, 1])


def test_a_second_derivative():
    """The gradient of |z|⁴ is 4|z|²z, and the real part of that is 4(x³ + xy²)."""
    first, (x, y) = grad(lambda z: (abs(z) ** 4).sum()), (W.real, W.imag)
    assert_close(grad(lambda z: first(z).real.sum())(W), 4 * (3 * x**2 + y**2) + 8j * x * y, 1e-4)


def test_a_squared_magnitude_is_smooth_at_zero():
    first = grad(lambda z: (abs(z) ** 2).sum())
    assert_close(grad(lambda z: first(z).imag.sum())(np.zeros(2, complex)), [2j, 2j])


def test_a_hand_written_backward_has_the_same_convention():
    right = custom_grad(lambda z: z * z * 1j, lambda g, z: g * (2j * z).conj())
    wrong = custom_grad(lambda z: z * z * 1j, lambda g, z: g * 2j * z)
    assert gradcheck(CpuEngine(), right, W) and gradcheck(CpuEngine(), right, X)
    assert not gradcheck(CpuEngine(), wrong, W, raise_exception=False)


def test_a_complex_loss_is_refused():
    with refused(TypeError, "not-differentiable", "real"):
        grad(lambda z: z.sum())(Z)


@pytest.mark.parametrize("start", [0.5j, pytest.param(W, marks=sweep)], ids=["number", "array"])
def test_a_scan_carries_complex_numbers(engine, start):
    def step(state, row, w):
        state = state * w[0] + row.sum()
        return state, abs(state)

    def resonate(z, w):
        return dsl.scan(lambda state, row: step(state, row, w), start, z)

    state, sizes = start, []
    for row in Z:
        state, size = step(state, row, W)
        sizes.append(size)
    last, stacked = jit(resonate, engine=engine)(Z, W)
    assert_close(last, state)
    assert_close(stacked, sizes)
    assert gradcheck(engine, resonate, Z, W)


def test_a_gradient_passes_through_pythons_complex_number_times_a_scalar():
    def loss(x):
        return (np.exp(1j * x.mean()) * W / (2j - x[0, 0])).real.sum()

    x, step = X.astype(np.float64), np.eye(1, 12).reshape(3, 4) * 1e-6
    assert grad(loss)(x)[0, 0] == pytest.approx((loss(x + step) - loss(x - step)) / 2e-6, rel=1e-6)
