"""What rolled loops start from: constants, Python's floats under a gradient, and a counter that is not yet bound."""

import numpy as np
import pytest

import exprc


def test_a_loop_may_start_from_constants_alone():
    def relax(steps):
        grid = np.linspace(0, 1, 6)
        u = np.sin(grid)
        for _ in range(steps):
            u = u / 2 + grid
        return u

    jitted = exprc.jit(relax, fullgraph=True)
    for steps in (40, 40, 12):
        np.testing.assert_allclose(jitted(steps), relax(steps), rtol=1e-12)


def oscillator(damping, stiffness, steps):
    x, v = 1.0, 0.0
    for step in range(steps):
        v -= 0.01 * (stiffness * x + damping * v)
        x += 0.01 * v if step % 3 else 0.02 * v
    return x


def test_the_gradient_of_a_loop_over_pythons_floats_does_not_grow_with_its_trips():
    gradient, h = exprc.grad(oscillator, (0, 1)), 1e-6
    expected = [
        (oscillator(0.3 + a, 2.0 + b, 200) - oscillator(0.3 - a, 2.0 - b, 200)) / (2 * h) for a, b in ((h, 0), (0, h))
    ]
    assert gradient(0.3, 2.0, 200) == pytest.approx(expected, rel=1e-6)
    assert len(gradient.explain(0.3, 2.0, 200).kernels) == len(gradient.explain(0.3, 2.0, 2000).kernels)


@pytest.mark.parametrize("appends", [False, True])
def test_a_float_that_a_gradient_passes_through_still_takes_an_arrays_dtype(appends):
    def compound(rate, x):
        value, history = 1.0, []
        for _ in range(20):
            value, x = value * rate, x + value
            if appends:
                history.append(value)
        result = x * (history[-1] if appends else value)
        return result.sum(), result

    x = np.zeros(4, np.float32)
    slope, result = exprc.grad(compound, has_aux=True)(1.0, x)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, 20)
    assert slope == pytest.approx(4 * (sum(range(20)) + 20 * 20))


def smooth_in_place(u, tolerance, most):
    for trip in range(most):  # noqa: B007
        new = 0.5 * u[1:-1] + 0.25 * (u[2:] + u[:-2])
        change = abs(new - u[1:-1]).max()
        u[1:-1] = new
        if change < tolerance:
            break
    return trip


def test_a_solver_that_works_in_place_and_returns_its_counter_replays():
    jitted = exprc.jit(smooth_in_place, fullgraph=True)
    for tolerance, most in ((1e-2, 50), (0.0, 50), (9.0, 50), (0.0, 30), (1e-2, 40)):
        u, expected = np.cos(np.arange(12.0) ** 2), np.cos(np.arange(12.0) ** 2)
        trips = jitted(u, tolerance, most)
        assert type(trips) is int and trips == smooth_in_place(expected, tolerance, most)
        np.testing.assert_allclose(u, expected, rtol=1e-12)
    for most in (0, -3):
        with pytest.raises(UnboundLocalError):
            jitted(u, 0.0, most)


def test_a_list_of_differentiated_floats_is_stacked_as_one_array():
    def total(rate, steps):
        value, history = 1.0, []
        for _ in range(steps):
            value *= rate
            history.append(value)
        return np.array(history).sum()

    gradient = exprc.grad(total)
    assert gradient(1.0, 100) == pytest.approx(sum(range(101)))
    assert len(gradient.explain(1.0, 100).kernels) == len(gradient.explain(1.0, 200).kernels)
