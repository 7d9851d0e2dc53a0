"""Pooling, resizing and GroupNorm give the values of their formulas, and refuse what does not fit."""

import numpy as np
import pytest

from exprc import jit, nn
from exprc.errors import ArgumentError, ShapeError
from tests.helpers import assert_close, floats, refused, value

sweep = pytest.mark.sweep
IMAGES = floats(2, 4, 5, 8)


def over_parts(reduce, rows, columns):
    """Reduce each rectangle of IMAGES that a pair of these slices makes."""
    parts = [[reduce(IMAGES[:, :, down, across], (2, 3)) for across in columns] for down in rows]
    return np.transpose(parts, (2, 3, 0, 1))


def interpolated(rows, columns):
    """Interpolate IMAGES linearly at these places along each length."""
    x = IMAGES
    for axis, places in ((2, rows), (3, columns)):
        x = np.apply_along_axis(lambda line, at=places: np.interp(at, np.arange(len(line)), line), axis, x)
    return x


def group_norm(x, groups):
    grouped = x.astype(np.float64).reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdims=True)
    return (centred / np.sqrt(grouped.var(-1, keepdims=True) + 1e-5)).reshape(x.shape)


ROWS, COLUMNS = np.s_[0:2, 1:4, 3:5], np.s_[0:2, 1:4, 3:6, 5:8, 7:8]  # of windows of 3, with a stride of 2, padded by 1
CASES = [
    (nn.MaxPool2d(3, 2, 1, ceil_mode=True), over_parts(np.max, ROWS, COLUMNS)),
    (nn.AvgPool2d(3, 2, 1, True, False), over_parts(np.mean, ROWS, COLUMNS)),
    (nn.AdaptiveAvgPool2d((3, None)), over_parts(np.mean, ROWS, [slice(k, k + 1) for k in range(8)])),
    (nn.Upsample(scale_factor=2, mode="bilinear"), interpolated(np.arange(10) / 2 - 0.25, np.arange(16) / 2 - 0.25)),
    *[
        pytest.param(*case, marks=sweep)
        for case in [
            (nn.AvgPool2d(3, 2, 1), over_parts(np.sum, ROWS, COLUMNS[:-1]) / 9),
            (nn.AvgPool2d(3, 2, 1, True), over_parts(np.sum, ROWS, COLUMNS) / [9, 9, 9, 9, 6]),
            (nn.AvgPool2d(3, 2, 1, divisor_override=2), over_parts(np.sum, ROWS, COLUMNS[:-1]) / 2),
            (nn.AdaptiveAvgPool2d(1), IMAGES.mean((2, 3), keepdims=True)),
            (nn.AdaptiveAvgPool2d((1, 2)), over_parts(np.mean, [slice(5)], np.s_[:4, 4:])),
            (nn.Upsample(scale_factor=(2, 3)), IMAGES.repeat(2, 2).repeat(3, 3)),
            (nn.Upsample((2, 4), mode="nearest-exact"), IMAGES[:, :, 1::2, 1::2]),
            (nn.Upsample(9, None, "bilinear", True), interpolated(np.linspace(0, 4, 9), np.linspace(0, 7, 9))),
        ]
    ],
]


@pytest.mark.parametrize(("layer", "expected"), CASES)
def test_a_layer_gives_its_formula(engine, layer, expected):
    assert_close(jit(layer, engine=engine)(IMAGES), expected)


@sweep
@pytest.mark.parametrize(("layer", "expected"), CASES)
def test_a_layer_keeps_a_narrow_float_outside_jit(engine, layer, expected):
    found = value(engine, layer(IMAGES.astype(np.float16)))
    assert found.dtype == np.float16
    assert_close(found, expected, 4e-3)


def test_group_norm_keeps_its_precision_far_from_zero(engine):
    x = IMAGES + np.float32(100)
    assert_close(jit(nn.GroupNorm(2, 4, engine=engine), engine=engine)(x), group_norm(x, 2), 5e-5)


@sweep
def test_the_layers_follow_images_of_changing_size():
    layers = [nn.AvgPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(2, 4)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(3))
    jitted = jit(model)
    for height, width in [(8, 8), (9, 12), (13, 7), (12, 15), (21, 10)]:
        x = floats(2, 4, height, width)
        assert_close(jitted(x), jit(lambda x: model(x))(x))


@pytest.mark.parametrize(
    ("call", "error", "code", "cause"),
    [
        (lambda: nn.GroupNorm(3, 4), ShapeError, "bad-size", "num_groups=3 does not divide num_channels=4"),
        (lambda: nn.GroupNorm(2, 6)(IMAGES), ShapeError, "shape-conflict", r"takes shape \(batch, 6"),
        (lambda: nn.AvgPool2d(6)(IMAGES), ShapeError, "shape-conflict", "window is larger than the image"),
        (lambda: nn.MaxPool2d(7, 2, ceil_mode=True)(IMAGES), ShapeError, "shape-conflict", "larger than the image"),
        (lambda: nn.AvgPool2d(3, padding=2), ShapeError, "bad-size", "at most half"),
        (lambda: nn.AdaptiveAvgPool2d((1, 2, 3)), ShapeError, "bad-size", "output_size"),
        (lambda: nn.MaxPool2d(2, 2, 0, 1, True), ArgumentError, "bad-option", "no indices"),
        (lambda: nn.Upsample(), ArgumentError, "bad-option", "either a size or a scale_factor"),
        (lambda: nn.Upsample(4, mode="lanczos"), ArgumentError, "bad-option", "mode must be one of"),
        (lambda: nn.Upsample(4, align_corners=True), ArgumentError, "bad-option", "align_corners"),
        (lambda: nn.Upsample(scale_factor=0), ArgumentError, "bad-option", "positive number"),
        (lambda: nn.Upsample(scale_factor=0.1)(IMAGES), ShapeError, "shape-conflict", "a length is 0"),
        (lambda: nn.Upsample(4, mode="linear")(IMAGES), ShapeError, "shape-conflict", "channels, length"),
    ],
)
def test_what_does_not_fit_is_refused(call, error, code, cause):
    with refused(error, code, cause):
        call()


def test_one_image_needs_no_batch_axis():
    image = IMAGES[0, :, :4, :4]
    blocks = image.reshape(-1, 2, 2, 2, 2)
    assert_close(jit(nn.MaxPool2d(2))(image), blocks.max((2, 4)))
    for layer in (nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2)):
        assert_close(jit(layer)(image), blocks.mean((2, 4)))
