"""Reductions over sliding windows have NumPy's values in either layout, on every target, with their gradients."""

import numpy as np
import pytest

from exprc import CpuEngine, grad, jit
from tests.dsl.test_windows import added_up, windows_in_numpy
from tests.helpers import assert_close, assert_equal, assert_same, floats, whole

sweep = pytest.mark.sweep
# Each has the shape of the images, and the windows' widths, steps, dilations and padding.
CASES = [
    ((2, 19, 17, 21), (3, 3), (1, 1), (1, 1), (1, 1)),
    pytest.param((1, 35, 30, 41), (3, 3), (2, 2), (1, 1), (1, 1), marks=sweep),
    pytest.param((2, 16, 15, 16), (7, 5), (1, 2), (1, 1), (3, 0), marks=sweep),
    pytest.param((1, 18, 19, 50), (2, 4), (2, 3), (3, 2), (4, 2), marks=sweep),
    pytest.param((2, 3, 70, 300), (3, 3), (1, 1), (1, 1), (1, 1), marks=sweep),
    pytest.param((2, 20, 9, 40), (1, 5), (1, 4), (1, 1), (0, 2), marks=sweep),
    pytest.param((2, 20, 9, 40), (5, 1), (1, 1), (1, 1), (2, 0), marks=sweep),
    pytest.param((3, 17, 3, 20), (3, 3), (1, 1), (1, 1), (0, 1), marks=sweep),
    pytest.param((1, 40, 2, 2), (3, 3), (1, 1), (1, 1), (1, 1), marks=sweep),
    pytest.param((3, 17, 1100), (4,), (1,), (1,), (3,), marks=sweep),
    pytest.param((2, 17, 90), (31,), (2,), (1,), (15,), marks=sweep),
    pytest.param((2, 17, 6, 9, 18), (3, 2, 3), (1, 2, 1), (1, 1, 1), (1, 0, 1), marks=sweep),
]


def in_layout(x, channels_last):
    """Return the images with the channels last in memory if asked, and the axes that lead to that order."""
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    return np.ascontiguousarray(x.transpose(order)), order


def as_images(x, order):
    return x.transpose([order.index(axis) for axis in range(x.ndim)])


def padded(x, padding, value=0):
    return np.pad(x, [(0, 0), (0, 0), *[(width, width) for width in padding]], constant_values=value)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("shape", "widths", "steps", "dilations", "padding"), CASES)
def test_a_depthwise_convolution_and_its_gradients(
    target_engine, channels_last, shape, widths, steps, dilations, padding
):
    images, rank, geometry = whole(*shape), len(widths), (widths, steps, dilations)
    x, order = in_layout(images, channels_last)
    weight, bias = whole(shape[1], *[1] * rank, *widths), whole(shape[1], *[1] * rank)
    places = tuple(range(-rank, 0))

    def convolve(x, weight):
        windows = windows_in_numpy(padded(as_images(x, order), padding), *geometry)
        return np.maximum((windows * weight).sum(places) + bias + 0.5, 0).transpose(order).copy()

    expected = convolve(x, weight)
    assert_equal(jit(convolve, engine=target_engine)(x, weight), expected)

    cotangent = whole(*expected.shape, seed=1)
    loss = grad(lambda x, weight: (convolve(x, weight) * cotangent).sum(), (0, 1))
    by_x, by_weight = jit(loss, engine=target_engine)(x, weight)
    spread = as_images(cotangent * (expected > 0), order)[(..., *[None] * rank)]
    whole_images = padded(images, padding)
    inside = [slice(width, width + length) for width, length in zip(padding, shape[2:], strict=True)]
    assert_equal(by_x, added_up(spread * weight, whole_images.shape, *geometry)[(..., *inside)].transpose(order))
    terms = spread * windows_in_numpy(whole_images, *geometry)
    assert_equal(by_weight, terms.sum((0, *range(2, 2 + rank))).reshape(weight.shape))


@sweep
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(8, 88, 57, 53), (9, 1500, 13, 13)])
def test_results_that_bypass_the_cache(target_engine, channels_last, shape):
    def block(x, weight):
        images = as_images(x, order)
        windows = windows_in_numpy(padded(images, (1, 1)), (3, 3), (1, 1), (1, 1))
        return (np.einsum("bchwij,cij->bchw", windows, weight) + images).transpose(order).copy()

    (x, order), weight = in_layout(whole(*shape), channels_last), whole(shape[1], 3, 3)
    assert_equal(jit(block, engine=target_engine)(x, weight), block(x, weight))


@sweep
def test_a_large_window_is_summed_accurately(target_engine):
    x = np.full((2, 40, 60), 0.1, np.float32)
    sums = jit(lambda x: windows_in_numpy(x, (31, 31), (1, 1), (1, 1)).sum((-2, -1)), engine=target_engine)(x)
    np.testing.assert_allclose(sums, 961 * float(x.flat[0]), rtol=1e-6)


@pytest.mark.parametrize("axes", [pytest.param((-2, -1), marks=sweep), (1, 2)])
def test_an_infinity_times_a_masked_factor_is_nan(axes):
    def masked_sums(x, factors, is_used):
        return (factors * np.where(is_used, windows_in_numpy(x, (3, 3), (1, 1), (1, 1)), 0)).sum(axes)

    x, factors = whole(2, 20, 22), whole(2, 18, 20, 1, 1)
    is_used = factors > 0
    x[0, 0, 0], is_used[0, 0, 0] = np.inf, False
    factors[1, 5, 5], is_used[1, 5, 5] = np.inf, False
    with np.errstate(invalid="ignore"):
        assert_equal(jit(masked_sums)(x, factors, is_used), masked_sums(x, factors, is_used))


def test_a_convolution_with_its_padding_and_epilogue_is_one_kernel_that_stages_its_image():
    def block(x, weight, bias):
        windows = windows_in_numpy(padded(x, (1, 1)), (3, 3), (2, 2), (1, 1))
        return np.clip(np.einsum("bchwij,cij->bchw", windows, weight) + bias[:, None, None], 0, 6)

    report = jit(block, engine=CpuEngine()).explain(floats(2, 8, 32, 32), floats(8, 3, 3), floats(8))
    (kernel,) = report.kernels
    assert "llvm.prefetch" in kernel.source and "0 bytes of temporaries" in str(report)


@pytest.mark.parametrize("channels_last", [False, pytest.param(True, marks=sweep)])
@pytest.mark.parametrize(
    ("places", "step", "start"),
    [
        ([*np.ndindex(3, 3)], 1, 0),
        pytest.param([*np.ndindex(3, 5)], 2, 0.3, marks=sweep),
        pytest.param([(i, j) for j, i in np.ndindex(4, 3)], 1, None, marks=sweep),
        pytest.param([(2 - i, 2 * j) for i, j in np.ndindex(3, 3)], 1, None, marks=sweep),
        pytest.param([*np.ndindex(3, 4)][:-1], 1, 0, marks=sweep),
    ],
)
def test_a_sum_of_shifted_slices_keeps_numpys_bits(target_engine, channels_last, places, step, start):
    def convolve(x, weight):
        images = as_images(x, order)
        terms = [images[..., i : i + 30 : step, j : j + 34 : step] * weight[:, i, j, None, None] for i, j in places]
        total = sum(terms[1:], terms[0]) if start is None else sum(terms, start)
        return (total * 2).transpose(order).copy()

    (x, order), weight = in_layout(abs(floats(2, 20, 35, 40)), channels_last), floats(20, 5, 5)
    weight[3] = -0.0
    assert_same(jit(convolve, engine=target_engine)(x, weight), convolve(x, weight))


@pytest.mark.parametrize("channels_last", [pytest.param(False, marks=sweep), True])
@pytest.mark.parametrize(
    "dtype", [np.float32, *[pytest.param(each, marks=sweep) for each in (np.float64, np.float16, np.int8, bool)]]
)
@pytest.mark.float64
def test_a_maximum_over_windows_keeps_its_dtype_and_its_nans(target_engine, channels_last, dtype):
    x, order = in_layout(whole(2, 18, 21, 37).astype(dtype), channels_last)
    if x.dtype.kind == "f":
        x[1, 3, 4, 5] = np.nan

    def pool(x):
        images = padded(as_images(x, order), (1, 1), x.dtype.type(-9))
        return windows_in_numpy(images, (3, 3), (2, 2), (1, 1)).max((-2, -1)).transpose(order).copy()

    assert_equal(jit(pool, engine=target_engine)(x), pool(x))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, windows: windows.var((-2, -1)),
        pytest.param(lambda x, windows: np.exp(-((windows - x[..., None, None]) ** 2)).sum((-2, -1)), marks=sweep),
        pytest.param(lambda x, windows: np.where(windows > 0, windows * floats(3, 3), 2).sum((-2, -1)), marks=sweep),
        pytest.param(lambda x, windows: (windows * floats(3, 3) * (1 + 2j) * windows).sum((-2, -1)), marks=sweep),
        pytest.param(lambda x, windows: (windows[..., ::-1, ::-1] * floats(3, 3)).sum((-2, -1)), marks=sweep),
        pytest.param(lambda x, windows: (windows * floats(2, 1, 1, 3, 3)).sum((1, -2, -1)), marks=sweep),
        pytest.param(lambda x, windows: (windows * floats(19, 23, 3, 3)).sum((-2, -1)), marks=sweep),
    ],
)
@pytest.mark.parametrize("mode", ["constant", pytest.param("reflect", marks=sweep)])
def test_other_formulas_of_windows(target_engine, formula, mode):
    def filtered(x):
        return formula(x, windows_in_numpy(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], mode), (3, 3), (1, 1), (1, 1)))

    x = floats(3, 2, 19, 23)
    assert_close(jit(filtered, engine=target_engine)(x), filtered(x))


@pytest.mark.parametrize("channels_last", [False, pytest.param(True, marks=sweep)])
def test_an_infinity_reaches_only_the_gradients_that_it_is_a_term_of(channels_last):
    images, weight, geometry = whole(1, 16, 9, 20), whole(16, 1, 1, 3, 3), ((3, 3), (1, 1), (1, 1))
    images[0, 2, 4, 19] = weight[5, 0, 0, 0, 0] = np.inf
    x, order = in_layout(images, channels_last)

    def loss(x, weight):
        return (windows_in_numpy(as_images(x, order), *geometry) * weight).sum((-2, -1)).sum()

    by_x, by_weight = jit(grad(loss, (0, 1)))(x, weight)
    windows = windows_in_numpy(images, *geometry)
    assert_equal(by_x, added_up(np.broadcast_to(weight, windows.shape), images.shape, *geometry).transpose(order))
    assert_equal(by_weight, windows.sum((0, 2, 3)).reshape(weight.shape))
