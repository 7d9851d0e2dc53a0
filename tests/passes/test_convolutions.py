"""However a convolution is written, it is one product that stores no columns, and so are both of its gradients."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from exprc import CpuEngine, grad, jit, nn
from exprc.codegen_cpu.matmul.gemm_schedule import schedule_gemm
from tests.helpers import assert_close, assert_equal, floats, whole

SAME = ((0, 0), (0, 0), (1, 1), (1, 1))


def windows(x, step=1):
    return sliding_window_view(np.pad(x, SAME), (3, 3), (2, 3))[:, :, ::step, ::step]


def by_einsum(x, w, step=1):
    return np.einsum("bchwij,ocij->bohw", windows(x, step), w)


def by_im2col(x, w, step=1):
    columns = windows(x, step).transpose(0, 2, 3, 4, 5, 1)
    matrix = columns.reshape(-1, w[0].size) @ w.transpose(2, 3, 1, 0).reshape(-1, len(w))
    return matrix.reshape(*columns.shape[:3], len(w)).transpose(0, 3, 1, 2)


def by_batched_columns(x, w, step=1):
    columns = windows(x, step).transpose(0, 1, 4, 5, 2, 3)
    matrices = w.reshape(len(w), -1) @ columns.reshape(len(x), w[0].size, -1)
    return matrices.reshape(len(x), len(w), *columns.shape[4:])


FORMULAS = {
    "einsum": by_einsum,
    "filters first": lambda x, w, step=1: np.einsum("ocij,bchwij->bohw", w, windows(x, step)),
    "tensordot": lambda x, w, step=1: np.tensordot(windows(x, step), w, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2),
    "im2col": by_im2col,
    "batched columns": by_batched_columns,
}
formulas = pytest.mark.parametrize("name", FORMULAS)


def gradients_in_numpy(x, w, gradient, step):
    of_padded = np.zeros_like(np.pad(x, SAME))
    for i, j in np.ndindex(3, 3):
        rows, columns = (
            slice(place, place + step * count, step) for place, count in zip((i, j), gradient.shape[2:], strict=True)
        )
        of_padded[:, :, rows, columns] += np.einsum("bohw,oc->bchw", gradient, w[:, :, i, j])
    return of_padded[:, :, 1:-1, 1:-1], np.einsum("bchwij,bohw->ocij", windows(x, step), gradient)


@formulas
def test_two_layers_are_two_products_with_their_epilogues(name):
    def block(x, w, bias):
        hidden = np.maximum(FORMULAS[name](x, w) + bias[:, None, None], 0)
        return FORMULAS[name](hidden, w) * 2 + x

    operands, jitted = (whole(2, 16, 7, 5), whole(16, 16, 3, 3), whole(16)), jit(block, fullgraph=True)
    assert_equal(jitted(*operands), block(*operands))
    report = jitted.explain(*operands)
    assert [kernel.form for kernel in report.kernels] == ["map", "matmul", "map", "matmul"]  # The maps pad.
    assert report.temporary_bytes < 4 * operands[0].nbytes


@pytest.mark.parametrize("step", [1, 2, pytest.param(3, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ["einsum", *[pytest.param(x, marks=pytest.mark.sweep) for x in list(FORMULAS)[1:]]])
def test_both_gradients_store_no_columns(engine, name, step):
    x, w = whole(2, 16, 11, 12), whole(17, 16, 3, 3)
    weights = whole(*by_einsum(x, w, step).shape)
    jitted = jit(grad(lambda x, w: (FORMULAS[name](x, w, step) * weights).sum(), (0, 1)), engine=engine)
    for actual, expected in zip(jitted(x, w), gradients_in_numpy(x, w, weights, step), strict=True):
        assert_equal(actual, expected)
    assert jitted.explain(x, w).temporary_bytes < 4 * x.nbytes


@pytest.mark.sweep
def test_the_second_derivative():
    x, w, direction = whole(1, 2, 5, 6), whole(3, 2, 3, 3), whole(1, 2, 5, 6, seed=1)
    first = grad(lambda x, w: (by_einsum(x, w, 2) ** 2).sum() / 2)
    of_x, of_w = jit(grad(lambda x, w: (first(x, w) * direction).sum(), (0, 1)))(x, w)
    along = gradients_in_numpy(x, w, by_einsum(direction, w, 2), 2)
    assert_close(of_x, along[0])
    assert_close(of_w, along[1] + gradients_in_numpy(direction, w, by_einsum(x, w, 2), 2)[1])


def test_a_nan_in_a_dropped_image_reaches_no_gradient(engine):
    x, w, is_used = whole(3, 2, 5, 5), whole(4, 2, 3, 3), np.array([True, False, True])[:, None, None, None]
    expected = gradients_in_numpy(x, w, np.broadcast_to(is_used, (3, 4, 5, 5)).astype(x.dtype), 1)
    x[1] = np.nan
    found = jit(grad(lambda x, w: np.where(is_used, by_einsum(x, w), 0).sum(), (0, 1)), engine=engine)(x, w)
    assert_equal(found[0], expected[0])
    assert_equal(found[1], expected[1])


def test_the_value_of_the_padding_has_a_gradient():
    def total(value, x, w):
        padded = np.pad(x, SAME, constant_values=value)
        return np.einsum("bchwij,ocij->bohw", sliding_window_view(padded, (3, 3), (2, 3)), w).sum()

    x, w = whole(1, 2, 4, 4), whole(3, 2, 3, 3)
    assert_close(jit(grad(total))(np.float32(5), x, w), total(1, x, w) - total(0, x, w))


@pytest.mark.parametrize(("image", "filters"), [("u1", "f4"), ("f4", "f8"), ("i4", "i4"), ("c8", "f4")])
def test_other_dtypes(image, filters):
    x, w = abs(whole(2, 3, 6, 7)).astype(image), whole(5, 3, 3, 3).astype(filters)
    assert_equal(jit(by_einsum, fullgraph=True)(x, w), by_einsum(x, w))


@formulas
@pytest.mark.sweep
def test_lengths_of_one_and_changing_sizes(name):
    jitted = jit(FORMULAS[name], engine=CpuEngine(), fullgraph=True)
    sizes = [(2, 3, 4, 5, 6), (3, 3, 4, 9, 7), (4, 3, 4, 8, 8), *np.ndindex(2, 2, 2, 2, 2)]
    for batch, channels, outputs, *lengths in sizes:
        x, w = whole(batch + 1, channels + 1, *[n + 1 for n in lengths]), whole(outputs + 1, channels + 1, 3, 3)
        assert_equal(jitted(x, w), by_einsum(x, w))


def test_channels_stay_last_through_pools_joins_and_padding():
    """Between the first layer and the last, no kernel reads or writes an image a lane at a time."""
    first, second = nn.Conv2d(3, 32, 3), nn.Conv2d(64, 32, 3, padding=1)

    def network(x):
        y = first(x)
        joined = np.concatenate([nn.MaxPool2d(2)(y), y[:, :, ::2, ::2] * 2], 1)
        return second(joined).mean((2, 3))

    engine, launches = first.weight.data.engine, []
    find = engine._cpu.loader._find_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._cpu.loader, "_find_kernel", lambda launch: launches.append(launch) or find(launch))
        jit(network)(floats(2, 3, 38, 42))
    for launch in launches:
        channels = [loop for nest in launch.nests[:3] for loop in nest if loop.length in (32, 64)]
        for store in launch.kernel.stores if channels else ():
            assert any(loop.strides[store.address] == 1 for loop in channels)
    assert sum(launch.kernel.form.value == "matmul" for launch in launches) == 2


@pytest.mark.parametrize("length", [6, pytest.param(68, marks=pytest.mark.sweep)])
def test_the_filters_gradient_before_a_pixel_shuffle_has_a_long_loop_for_its_lanes(monkeypatch, length):
    """The larger images make a product so deep that it is cut into chunks first."""

    def spy(product, *arguments):
        lengths.append(product.columns[-1].length)
        return schedule_gemm(product, *arguments)

    def shuffled(y):
        return y.reshape(2, 4, 2, 2, length, length).transpose(0, 1, 4, 2, 5, 3).reshape(2, 4, 2 * length, 2 * length)

    lengths = []
    monkeypatch.setattr("exprc.codegen_cpu.matmul.schedule.schedule_gemm", spy)
    x, w, gradient = whole(2, 8, length, length), whole(16, 8, 3, 3, seed=1), whole(2, 16, length, length, seed=2)
    of_filters = grad(lambda w, x, gradient: (shuffled(by_einsum(x, w)) * gradient).sum())
    found = jit(of_filters, engine=CpuEngine())(w, x, shuffled(gradient))
    assert_close(found, np.einsum("bchwij,bohw->ocij", windows(x), gradient))
    assert set(lengths) == {16}
