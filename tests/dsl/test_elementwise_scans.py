"""A `dsl.scan` whose step is elementwise is one kernel. Expected values come from the Python loop that defines it."""

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, dsl
from tests.helpers import assert_close, floats
from tests.precompile.registry_folders import scanned_once

sweep = pytest.mark.sweep


def by_python(step, carry, *xs, reverse=False):
    ys = [None] * len(xs[0])
    for row in sorted(range(len(ys)), reverse=reverse):
        carry, ys[row] = step(carry, *[x[row] for x in xs])
    return carry, tuple(map(np.stack, zip(*ys, strict=True))) if isinstance(ys[0], tuple) else np.stack(ys)


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple) else [tree]


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def gated(scan, x, **options):
    def step(h, x):
        gate = 1 / (1 + np.exp(-x))
        h = gate * h + (1 - gate) * x
        return h, np.tanh(h)

    return scan(step, zeros(*x.shape[1:]), x, **options)


def backwards(scan, x):
    return gated(scan, x, reverse=True)


def swapped(scan, x):
    return scan(lambda c, x: ((c[1], c[0] / 2 + x), (c[0], c[1] > x)), (zeros(*x.shape[1:]), x[0]), x)


def broadcast_carries(scan, x):
    def step(carry, x):
        mean, count, peak = carry
        count, peak = count + 1, np.maximum(peak, x[:, 0])
        mean = mean + (x * peak[:, None] - mean) / count
        return (mean, count, peak), (mean, peak, count)

    return scan(step, (zeros(*x.shape[1:]), np.float32(0), zeros(x.shape[1])), x)


def selective(scan, x):
    rates = -np.abs(x[0].T @ x[0])[:, :3] / x.shape[1] - 0.5

    def step(h, x):
        h = np.exp(np.abs(x)[:, :, None] * rates) * h + x[:, :, None] * x[:, None, :3]
        return h, (h * x[:, None, 1:4]).sum(-1) + x

    return scan(step, zeros(*x.shape[1:], 3), x)


def state_and_its_sum(scan, x):
    return scan(lambda h, x: (h / 2 + x, (h, h.sum(0))), zeros(*x.shape[1:]), x)


def rotating(scan, x):
    return scan(lambda z, x: (z * np.exp(1j * x) / 2 + x, z), zeros(*x.shape[1:], dtype=np.complex64), x)


def other_dtypes(scan, x):
    def step(carry, x):
        seen, count, level = carry
        return (seen ^ (x > 0), count * 3 + seen, np.maximum(level, x.astype(np.float16))), (seen, count, level)

    return scan(step, tuple(zeros(*x.shape[1:], dtype=dtype) for dtype in (bool, np.int8, np.float16)), x)


def reduced_afterwards(scan, x):
    def step(carry, x):
        h = carry[0] / 2 + x
        return (h, carry[1] + (h * x).sum()), h.max()

    return scan(step, (zeros(*x.shape[1:]), np.float32(1)), x)


def transposed_carry(scan, x):
    return scan(lambda h, x: (h.T / 2 + x[:3, :3], h), zeros(3, 3), x)


def sum_in_the_chain(scan, x):
    return scan(lambda h, x: (x - h.sum(-1, keepdims=True) / 40, h), zeros(*x.shape[1:]), x)


def check(engine, program, x):
    """Compare with the Python loop, and return the forms of the kernels and whether any of them runs in a loop."""
    jitted = exprc.jit(lambda x: program(dsl.scan, x), engine=engine, fullgraph=True)
    for actual, expected in zip(leaves(jitted(x)), leaves(program(by_python, x)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)
    kernels = jitted.explain(x).kernels
    return [kernel.form for kernel in kernels], any(kernel.runs for kernel in kernels)


_ONE_KERNEL = (swapped, broadcast_carries, state_and_its_sum, rotating, other_dtypes)


@pytest.mark.parametrize("program", [backwards, *(pytest.param(f, marks=sweep) for f in (gated, *_ONE_KERNEL))])
def test_an_elementwise_step_is_one_kernel(engine, program):
    assert check(engine, program, floats(19, 3, 21)) == (["recurrence"], False)


def test_a_sum_over_the_state_is_part_of_the_kernel(engine):
    forms, has_loop = check(engine, selective, floats(11, 2, 18))
    assert forms[-1] == "recurrence" and "reduce" not in forms and not has_loop


@sweep
def test_other_reductions_run_after_the_kernel(engine):
    forms, has_loop = check(engine, reduced_afterwards, floats(9, 3, 5))
    assert forms.count("recurrence") == 1 and not has_loop


@sweep
@pytest.mark.parametrize("program", [transposed_carry, sum_in_the_chain])
def test_a_step_whose_lines_meet_stays_a_loop(engine, program):
    forms, has_loop = check(engine, program, floats(5, 3, 4))
    assert "recurrence" not in forms and has_loop


@sweep
@pytest.mark.parametrize("shape", [(1,), (300,), (300, 1), (131, 3), (1, 5), (9, 1100), (4, 0), (3, 2, 1, 7)])
@pytest.mark.parametrize("program", [gated, backwards, swapped, rotating])
def test_any_shape_and_layout_is_right(engine, program, shape):
    check(engine, program, floats(*shape))
    check(engine, program, np.asfortranarray(floats(*shape)))


@sweep
@pytest.mark.parametrize("program", [backwards, selective, *_ONE_KERNEL])
def test_the_general_variant_is_right(engine, only_general, program):
    only_general(engine)
    check(engine, program, floats(10, 3, 6))


@pytest.mark.parametrize(
    ("program", "shape"), [(swapped, (70_000,)), pytest.param(selective, (13_000, 1, 4), marks=sweep)]
)
def test_a_long_line_hands_its_carries_from_dispatch_to_dispatch(engine, program, shape):

    assert not check(engine, program, floats(*shape))[1]


@sweep
def test_a_scan_may_overwrite_its_own_input(engine):
    def update(x, scan=dsl.scan):
        x[...] = scan(lambda h, x: (h / 2 + x, h - x), x[0], x)[1]

    actual, expected = floats(20, 21), floats(20, 21)
    exprc.jit(update, engine=engine)(actual)
    update(expected, by_python)
    assert_close(actual, expected)


@sweep
def test_a_recurrence_may_feed_a_loop_and_run_inside_one(engine):
    def program(scan, x):
        last, ys = gated(scan, x)
        inner, _ = scan(lambda h, y: (gated(scan, x * h.T.sum())[0] * y, h), last, ys)
        return inner, ys, last

    assert check(engine, program, floats(4, 3, 5))[0].count("recurrence") == 2


@sweep
def test_no_bit_depends_on_the_threads():
    x = floats(40, 3, 700)
    for program in (gated, selective):
        one, several = (
            exprc.jit(lambda x, f=program: f(dsl.scan, x)[1], engine=CpuEngine(threads=n))(x) for n in (1, 3)
        )
        assert one.tobytes() == several.tobytes()


def decayed(rate, x):
    return (dsl.scan(lambda h, x: (np.tanh(h * rate + x),) * 2, zeros(*x.shape[1:]), x)[1] ** 2).sum()


def decayed_gradient(rate, x):
    """Return the gradient of `decayed` with respect to the rate, by forward differentiation."""
    h = slope = total = zeros(*x.shape[1:], dtype=np.float64)
    for row in x:
        before, h = h, np.tanh(h * rate + row)
        slope = (1 - h * h) * (slope * rate + before)
        total = total + 2 * h * slope
    return total.sum(0)


def test_the_gradient_is_a_second_kernel(engine):
    rate, x = floats(5, seed=1) / 2, floats(12, 3, 5)
    gradient = exprc.jit(exprc.grad(decayed), engine=engine)
    np.testing.assert_allclose(gradient(rate, x), decayed_gradient(rate, x), rtol=1e-4, atol=1e-5)
    kernels = gradient.explain(rate, x).kernels
    assert [kernel.form for kernel in kernels].count("recurrence") == 2 and not any(kernel.runs for kernel in kernels)


@sweep
@pytest.mark.parametrize("program", [backwards, broadcast_carries, selective, state_and_its_sum, reduced_afterwards])
def test_gradcheck_passes(program):
    def scan(step, init, *xs, **options):
        wide = tuple(np.float64(0) + x for x in init) if isinstance(init, tuple) else init.astype(np.float64)
        return dsl.scan(step, wide, *xs, **options)

    def loss(x):
        return sum((leaf * leaf).sum() for leaf in leaves(program(scan, x)))

    assert exprc.gradcheck(CpuEngine(), loss, floats(4, 2, 4).astype(np.float64))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [7, 40_000])
def test_a_registry_serves_the_kernels_in_strict_mode(new_process, new_engine, steps):
    source = """
        @exprc.anchor(exprc.Spec((5,)), exprc.Spec((12, 3, 5)))
        def both(rate, x):
            def loss(rate):
                start = np.zeros(x.shape[1:], np.float32)
                return (dsl.scan(lambda h, x: (np.tanh(h * rate + x),) * 2, start, x)[1] ** 2).sum()

            return exprc.grad(loss)(rate), np.maximum.accumulate(x)
    """
    registry = scanned_once(source)
    new_process()
    exprc.load_registry(registry)
    rate, x = floats(6, seed=1) / 2, floats(steps, 2, 6)
    both = exprc.jit(
        lambda rate, x: (exprc.grad(decayed)(rate, x), np.maximum.accumulate(x)), engine=new_engine(strict=True)
    )
    gradient, peaks = both(rate, x)
    np.testing.assert_allclose(gradient, decayed_gradient(rate, x), rtol=1e-3, atol=1e-4)
    assert np.array_equal(peaks, np.maximum.accumulate(x))
