"""Sliding windows are a view, however they are written, and their gradient scatters nothing."""

import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from exprc import CpuEngine, dsl, grad, jit
from exprc.errors import BoundsError, ShapeError
from tests.helpers import assert_close, assert_equal, floats, python_runs, refused, value, whole

# Each has the lengths of an image, and the windows' widths, steps and dilations.
GEOMETRIES = [
    ((9, 8), (3, 2), (2, 1), (1, 3)),
    *[
        pytest.param(*geometry, marks=pytest.mark.sweep)
        for geometry in [
            ((11,), (3,), (1,), (1,)),
            ((11,), (2,), (2,), (1,)),
            ((12,), (2,), (5,), (1,)),
            ((14,), (3,), (2,), (4,)),
            ((14,), (4,), (3,), (2,)),
            ((5,), (2,), (1,), (4,)),
            ((7, 7), (7, 1), (3, 2), (1, 1)),
            ((5, 6, 7), (2, 3, 3), (2, 1, 2), (1, 2, 1)),
        ]
    ],
]


def windows_in_numpy(x, widths, steps, dilations):
    spans = [(width - 1) * dilation + 1 for width, dilation in zip(widths, dilations, strict=True)]
    every = [slice(None, None, step) for step in (*steps, *dilations)]
    return sliding_window_view(x, spans, tuple(range(-len(widths), 0)))[(..., *every)]


def added_up(values, shape, *geometry):
    """Add each value to the element that its place of its window reads."""
    sums = np.zeros(np.prod(shape), values.dtype)
    np.add.at(sums, windows_in_numpy(np.arange(sums.size).reshape(shape), *geometry), values)
    return sums.reshape(shape)


@pytest.mark.parametrize(("lengths", "widths", "steps", "dilations"), GEOMETRIES)
def test_windows_and_their_first_two_derivatives(engine, lengths, widths, steps, dilations):
    x, geometry = whole(2, *lengths), (widths, steps, dilations)
    expected = windows_in_numpy(x, *geometry)
    assert_equal(value(engine, dsl.windows(x, *geometry)), expected)
    weights, direction = whole(*expected.shape, seed=1), whole(*x.shape, seed=2)

    def loss(x):
        windows = windows_in_numpy(x, *geometry)
        return (windows * windows * weights).sum()

    first = jit(grad(loss), engine=engine)
    assert_close(first(x), added_up(2 * expected * weights, x.shape, *geometry))
    second = jit(grad(lambda x: (grad(loss)(x) * direction).sum()), engine=engine)
    assert_close(second(x), added_up(2 * windows_in_numpy(direction, *geometry) * weights, x.shape, *geometry))
    assert "scatter" not in f"{first.explain(x)} {second.explain(x)}"


@pytest.mark.parametrize(("lengths", "widths", "steps", "dilations"), GEOMETRIES)
def test_the_gradient_of_windows_that_two_filters_read_stores_no_windows(engine, lengths, widths, steps, dilations):
    x, geometry, margins = whole(3, *lengths), (widths, steps, dilations), [(0, 0)] + [(1, 2)] * len(lengths)
    padded = np.pad(x, margins)
    windows = windows_in_numpy(padded, *geometry)
    filters = whole(3, 2, *[1] * len(lengths), *widths, seed=1)
    weights = whole(3, 2, *windows.shape[1 : x.ndim], *[1] * len(lengths), seed=2)

    def loss(x):
        return (windows_in_numpy(np.pad(x, margins), *geometry)[:, None] * filters * weights).sum()

    gradient = jit(grad(loss), engine=engine)
    expected = added_up((filters * weights).sum(1), padded.shape, *geometry)
    assert_close(gradient(x), expected[(slice(None), *[slice(1, -2)] * len(lengths))])
    assert f" {windows.size} × 2 " not in str(gradient.explain(x))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1:, 1::2, :-1:3, ::2, 1:],
        np.s_[0, ::-2, 2:, 1, ::-1],
        pytest.param(np.s_[:, 3:3], marks=pytest.mark.sweep),
        pytest.param(np.s_[..., 1:2, None, :1], marks=pytest.mark.sweep),
    ],
)
def test_a_slice_of_windows_has_numpys_elements(key):
    def sliced(x):
        return sliding_window_view(x, (3, 4), (1, 2))[key] + 1

    x = whole(3, 9, 12)
    assert_equal(jit(sliced)(x), sliced(x))


def test_an_array_of_window_indices_is_no_gather():
    def frames(x):
        return x[:, np.arange(1, 5)[:, None] * 3 + 2 * np.arange(4)]

    x = whole(2, 20, 3)
    assert_equal(jit(frames)(x), frames(x))
    gradient = jit(grad(lambda x: frames(x).sum()))
    assert_equal(gradient(x)[0, :, 0], np.bincount(frames(np.arange(20)[None]).ravel(), minlength=20).astype(x.dtype))
    assert "scatter" not in str(gradient.explain(x))
    with refused(BoundsError, "index-out-of-range"):
        jit(frames)(x[:, :18])


def test_indices_that_only_look_like_windows_are_gathered():
    def frames(x, step):
        places = np.arange(3)
        starts = [np.arange(4) * step, np.arange(4) - 2, np.arange(4) * np.arange(4), np.arange(1) + np.zeros(4, int)]
        return np.stack([x[each[:, None] + places] for each in starts])

    x, jitted = whole(40), jit(frames)
    for step in (2, 3, 5, 0):
        assert_equal(jitted(x, step), frames(x, step))


def test_a_nan_that_no_used_window_reads_reaches_no_gradient(engine):
    def loss(x, is_used):
        return np.where(is_used, dsl.windows(np.sqrt(x), 2, 3).sum(-1), 0).sum()

    x, is_used = np.array([1, 4, -1, -1, -1, -1, 4, 1, -1], np.float32), np.array([True, False, True])
    assert_close(jit(grad(loss), engine=engine)(x, is_used), np.array([0.5, 0.25, 0, 0, 0, 0, 0.25, 0.5, 0], x.dtype))


def test_windows_of_complex_numbers_have_a_gradient():
    z = (floats(9) + 1j * floats(9, seed=1)).astype(np.complex64)
    found = jit(grad(lambda z: (abs(dsl.windows(z, 3, 2)) ** 2).sum()))(z)
    assert_close(found, 2 * z * np.array([1, 1, 2, 1, 2, 1, 2, 1, 1], np.float32))


def test_one_plan_serves_windows_of_every_length():
    jitted = jit(lambda x: dsl.windows(x, 3, 2).max(-1), engine=CpuEngine())
    for number, length in enumerate((20, 23, 30, 41, 18)):
        with python_runs() as runs:
            found = jitted(floats(length))
        assert_equal(found, sliding_window_view(floats(length), 3)[::2].max(-1))
        assert number < 2 or not runs


def test_windows_cross_the_chunks_of_a_dask_array():
    x = whole(6, 20)
    found = jit(lambda x: dsl.windows(x, 4, 3).sum(-1))(da.from_array(x, (2, 7)))
    assert_equal(np.asarray(found), windows_in_numpy(x, (4,), (3,), (1,)).sum(-1))


def test_windows_in_the_step_of_a_scan():
    def step(total, row):
        return total + dsl.windows(row, 3, 2).sum(-1), None

    rows = whole(5, 9)
    found = jit(lambda rows: dsl.scan(step, np.zeros(4, np.float32), rows)[0])(rows)
    assert_equal(found, windows_in_numpy(rows, (3,), (2,), (1,)).sum((0, 2)))


@pytest.mark.parametrize("arguments", [(6,), (3, 1, 3), (2, 0), ((2, 2, 2),), ((2, 2), (1, 1, 1))])
def test_windows_that_do_not_fit_are_refused(arguments):
    with refused(ShapeError, "bad-length"):
        dsl.windows(floats(4, 5), *arguments)
